"""Tests of the HTML report in an offline Chromium."""

import json
import shutil

import pytest
from scipy import stats

import vqspeech
from vqspeech.codebook import resolve_codebook
from vqspeech.evaluation import excerpts
from vqspeech.evaluation.page import render_html

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.slow

MARKUP_FILE_NAME = '<script>alert("é")<!-- & a_long_name_without_any_space_to_break_the_line_at.wav'
FILE_COUNT = 10_000
WORST_AT_1200 = "take 9000.wav"
TRIAL_COUNT = 12
PLAYBACK_TIMEOUT_MS = 30_000
# Speeds up the blind test's audio, which is not in the document, and keeps it for inspection.
TRACK_PLAYBACK = """const play = Audio.prototype.play;
    Audio.prototype.play = function () {
        if (!this.isConnected) this.playbackRate = 16;
        window.lastAudio = this;
        return play.call(this);
    }"""
GET_PLAYING_INDICES = """[...document.querySelectorAll('audio')]
    .flatMap((audio, index) => audio.paused ? [] : [index])"""
FIND_OVERFLOWING_ELEMENTS = """
    [document.documentElement, ...document.querySelectorAll('.scroll, td')]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.outerHTML)"""


@pytest.fixture(scope="module")
def one_file_result(talk):
    return vqspeech.report((talk[:24_000], 8000), bitrates=[400, 1200], against="opus")


@pytest.fixture(scope="module")
def small_page_url(tmp_path_factory, talk, one_file_result):
    return write_page(one_file_result, talk, tmp_path_factory.mktemp("browser"))


@pytest.fixture(scope="module")
def large_page_url(tmp_path_factory, talk, one_file_result):
    """Return the URL of a page with `FILE_COUNT` files, whose ESTOI rises with their index."""
    result = dict(one_file_result)
    names = [MARKUP_FILE_NAME, *(f"take {n}.wav" for n in range(1, FILE_COUNT))]
    result["files"] = [
        row | {"file": name, "estoi": n / FILE_COUNT if n != 7 else None}
        for n, name in enumerate(names)
        for row in result["files"]
    ]
    # This file is the worst at one setting, and far from the worst on average.
    for row in result["files"]:
        if (row["file"], row["setting"]) == (WORST_AT_1200, "default 1200"):
            row["estoi"] = -0.01
    return write_page(result, talk, tmp_path_factory.mktemp("browser"))


def write_page(result, talk, output_directory):
    labels = (None, "default 400", "default 1200")
    # Each version has its own gain, so that a test can identify it by its audio.
    clips = [excerpts.Clip(label, talk[:64_000] / (1 + n), 8000) for n, label in enumerate(labels)]
    path = output_directory / "page.html"
    text = render_html(result, lambda name: clips, {"default": resolve_codebook(None, 8000)}, [])
    path.write_text(text, "utf-8")
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=executable)
        yield launched
        launched.close()


@pytest.fixture
def blank_page(browser):
    context = browser.new_context(offline=True)
    context.add_init_script(TRACK_PLAYBACK)
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    page.on("request", lambda each: each.url.startswith("http") and errors.append(each.url))
    yield page
    context.close()
    assert errors == []


@pytest.fixture
def page(blank_page, large_page_url):
    blank_page.goto(large_page_url)
    return blank_page


@pytest.fixture
def small_page(blank_page, small_page_url):
    blank_page.goto(small_page_url)
    return blank_page


def get_playback_position(page, player):
    return page.locator("audio").nth(player).evaluate("audio => audio.currentTime")


def test_layout_has_no_overflow_and_all_media_loads(page):
    page.locator("summary").click()
    for width in (320, 390, 768, 1024, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FIND_OVERFLOWING_ELEMENTS) == [], width
    assert page.evaluate("[...document.images].every(each => each.naturalWidth > 100 && each.alt)")
    for audio in page.locator("audio").all():
        expect(audio).to_have_js_property("duration", 8)


def test_theme_follows_preferred_color_scheme(page):
    for scheme, background in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(24, 31, 44)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("#listen")).to_have_css("background-color", background)


def test_playback_is_exclusive_and_versions_share_position(page):
    first, second = page.locator(".example").all()[:2]
    seek_bar = first.get_by_role("slider")
    for _ in range(4):
        seek_bar.press("ArrowRight")
    assert get_playback_position(page, 0) == pytest.approx(2, abs=0.01)
    seek_bar.press(" ")
    assert page.evaluate(GET_PLAYING_INDICES) == [0]
    expect(first.locator(".clock")).not_to_have_text("2.0 s")
    seek_bar.press(" ")
    paused_position = get_playback_position(page, 0)
    first.get_by_role("button", name="default 1200").press("Enter")
    assert page.evaluate(GET_PLAYING_INDICES) == [2]
    assert 2 < paused_position <= get_playback_position(page, 2) + 0.01
    second.locator("img").nth(1).click()
    assert page.evaluate(GET_PLAYING_INDICES) == [4]
    assert get_playback_position(page, 4) > 3.9
    expect(first.locator(".toggle")).to_have_text("Play")


def test_file_table_supports_search_sort_and_paging(page):
    files = page.locator("#files")
    status, names = files.get_by_role("status"), files.locator("tbody th span")
    expect(status).to_contain_text(f"Files 1 to 25 of {FILE_COUNT}, by ESTOI, worst first.")
    expect(names.first).to_have_text(MARKUP_FILE_NAME)
    files.get_by_role("button", name="Next").click()
    expect(names.first).to_have_text("take 26.wav")
    files.get_by_role("searchbox").fill("TAKE 7")
    files.get_by_role("button", name="ESTOI").press("Enter")
    expect(status).to_contain_text("Files 1 to 25 of 1111, by ESTOI, best first.")
    expect(files.locator("[data-heading=ESTOI]").first).to_have_text("0.800")
    files.get_by_role("button", name="file", exact=True).click()
    expect(names.nth(1)).to_have_text("take 70.wav")
    expect(files.locator("[data-heading=ESTOI]").first).to_have_text("n/a")
    files.get_by_role("combobox").select_option("default 1200")
    assert 1000 < int(files.locator("[data-heading='bit/s']").first.text_content()) <= 1200


def test_controls_match_table_after_back_navigation(page, tmp_path):
    files = page.locator("#files")
    files.get_by_role("combobox").select_option("default 1200")
    files.get_by_role("searchbox").fill("take 77")
    (tmp_path / "other.html").write_text("<p>Another page</p>")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    # Chromium restores form controls in a task after the load event.
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    bitrate = int(files.locator("[data-heading='bit/s']").first.text_content())
    assert (
        files.get_by_role("combobox").input_value() == f"default {400 if bitrate <= 400 else 1200}"
    )
    query = files.get_by_role("searchbox").input_value()
    expect(files.get_by_role("status")).to_contain_text(f"of {111 if query else FILE_COUNT},")


def test_play_button_of_worst_row_plays_selected_setting(page):
    page.locator("#files").get_by_role("combobox").select_option("default 1200")
    page.locator("#files tbody tr").first.get_by_role("button", name="Play").click()
    (index,) = page.evaluate(GET_PLAYING_INDICES)
    label = page.locator("audio").nth(index).get_attribute("aria-label")
    assert label == f"{WORST_AT_1200}, default 1200"


def test_table_and_players_show_one_labelled_band(blank_page, sample, tmp_path):
    page = blank_page
    path = tmp_path / "page.html"
    codebooks = ["default", resolve_codebook(None, 8000)]
    result = vqspeech.report(sample / "cards" / "001.wav", codebooks=codebooks, html=path)
    (wide, narrow), (rescored,) = result["summary"], result["narrowband"]
    page.goto(path.as_uri())
    files = page.locator("#files")
    estoi = files.locator("[data-heading=ESTOI]")
    for band, rows in (("8 kHz", [rescored, narrow]), ("16 kHz", [wide])):
        expect(files.locator(".band")).to_have_value("8 kHz")
        files.locator(".band").select_option(band)
        expect(files.locator(".setting option")).to_have_text([row["setting"] for row in rows])
        for row in rows:
            files.locator(".setting").select_option(row["setting"])
            expect(files.get_by_role("status")).to_contain_text(f"scored at {band}")
            expect(estoi).to_have_text(f"{row['estoi']:.3f}")
    expect(page.locator(".example h3")).to_contain_text("scored at 8 kHz")
    expect(page.locator(".example figcaption").nth(1)).to_contain_text(f"{rescored['estoi']:.3f}")


def start_blind_test(page):
    blind = page.locator("#blind")
    blind.get_by_role("combobox").first.select_option("default 400")
    blind.get_by_role("button", name="Start").click()
    return blind


def play_version(page, name):
    """Play A or B for a second of audio, and return the label of the player with that audio."""
    return page.evaluate(
        """async ([name, timeoutMs]) => {
            document.querySelector(`[data-play=${name}]`).click();
            const deadline = performance.now() + timeoutMs;
            while (lastAudio.currentTime < 1) {
                if (performance.now() > deadline) throw new Error(`playback of ${name} timed out`);
                await new Promise((resolve) => setTimeout(resolve, 10));
            }
            const players = [...document.querySelectorAll("audio")];
            const player = players.find((each) => each.src === lastAudio.src);
            lastAudio.pause();
            lastAudio.currentTime = 0;
            return player.closest("figure").dataset.label;
        }""",
        [name, PLAYBACK_TIMEOUT_MS],
    )


def cast_vote(page, preferred):
    """Play both versions, and vote for the one whose audio is that of `preferred`, if any."""
    names = {play_version(page, name): name for name in "AB"}
    page.locator(f"[data-vote='{names.get(preferred, '')}']").click()


def download_results(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    return json.loads(download.value.path().read_text("utf-8"))


def test_vote_requires_playback_of_both_versions(small_page):
    blind = start_blind_test(small_page)
    enabled_votes = blind.locator("[data-vote]:enabled")
    for name in "AB":
        expect(enabled_votes).to_have_count(0)
        play_version(small_page, name)
    expect(enabled_votes).to_have_count(3)
    assert small_page.evaluate(GET_PLAYING_INDICES) == []
    assert "default" not in blind.inner_text()
    enabled_votes.first.click()
    expect(enabled_votes).to_have_count(0)
    blind.get_by_role("button", name="Stop early").click()
    expect(blind.get_by_role("status")).to_contain_text("1 of 12 trials, so there is no verdict")
    (test,) = download_results(small_page)
    assert (test["complete"], test["chance"], len(test["trials"])) == (False, None, 1)


def test_blind_test_ends_after_12_trials_and_persists_across_reloads(small_page):
    status = start_blind_test(small_page).get_by_role("status")
    for index, preferred in enumerate([None, "default 400", *["default 1200"] * 10]):
        if index == 2:
            small_page.reload()
        expect(status).to_contain_text(f"Trial {index + 1} of {TRIAL_COUNT}")
        cast_vote(small_page, preferred)
    small_page.reload()
    expect(status).to_contain_text("You prefer default 1200")
    (test,) = download_results(small_page)
    assert (test["wins"], test["ties"]) == ([1, 10], 1)
    assert test["chance"] == pytest.approx(stats.binomtest(1, 11).pvalue)


def test_blind_test_warns_and_continues_if_storage_is_full(small_page):
    small_page.evaluate(
        "() => { Storage.prototype.setItem = () => { throw new DOMException('full') } }"
    )
    blind = start_blind_test(small_page)
    cast_vote(small_page, None)
    expect(blind.get_by_role("alert")).to_be_visible()
    expect(blind.get_by_role("status")).to_contain_text("Trial 2 of")
