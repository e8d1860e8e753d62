import base64
import html
import io
import re
import shutil

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.codebook import resolve_codebook
from vqspeech.evaluation import excerpts, page
from vqspeech.evaluation.page.rendering import _compute_short_names

MARKUP_FILE_NAME = '<img src=x onerror=alert(1)> $\\bad{$ & "é".wav'


@pytest.fixture(scope="module")
def page_html(tmp_path_factory, sample):
    directory = tmp_path_factory.mktemp("page")
    shutil.copy(sample / "reader" / "0880.wav", directory / MARKUP_FILE_NAME)
    shutil.copy(sample / "reader" / "0930.wav", directory / "plain.wav")
    (directory / "<script>.txt").write_text("not audio")
    (directory / "cut.wav").write_bytes(b"RIFF")
    soundfile.write(directory / "nan.wav", np.full(800, np.nan), 8000, "FLOAT")
    vqspeech.report(directory, bitrates=[400, 1200], html=directory / "page.html")
    return (directory / "page.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_page_is_self_contained_and_escapes_file_names(page_html, tmp_path_factory):
    assert str(tmp_path_factory.getbasetemp()) not in page_html
    assert "<li>nan.wav: a sample is NaN" in page_html
    assert set(re.findall(r'(?:src|href)="([^#:"]+)', page_html)) == {"data"}
    assert "<script>" not in page_html
    assert "<img src=x" not in page_html
    assert MARKUP_FILE_NAME in html.unescape(page_html)


@pytest.mark.slow
def test_players_contain_original_and_decoded_audio(page_html, sample):
    wav_files = re.findall(r'data:audio/wav;base64,([^"]*)', page_html)
    signals = [soundfile.read(io.BytesIO(base64.b64decode(wav)))[0] for wav in wav_files]
    original = vqspeech.read_audio(sample / "reader" / "0880.wav")[0]
    encoded = [vqspeech.encode(original, 16000, bitrate=n, denoise=False) for n in (400, 1200)]
    decoded = [vqspeech.decode(data)[0] for data in encoded]
    versions = [samples for samples in signals if len(samples) == len(original)]
    for actual, expected in zip(versions, [original, *decoded], strict=True):
        assert np.corrcoef(actual, expected)[0, 1] > 0.9999


@pytest.mark.slow
def test_page_omits_absolute_codebook_and_file_paths(fixed_rate_codebook, sentence, tmp_path):
    fixed_rate_codebook.save(tmp_path / "own.vqb")
    for name in ("a/one.wav", "a/lone.wav", "a/bad.wav", "b/one.wav", "b/bad.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, sentence[:16000], 8000)
    soundfile.write(tmp_path / "b/bad.wav", np.full(800, np.nan), 8000, "FLOAT")
    codebooks = ["default", tmp_path / "own.vqb"]
    vqspeech.report(tmp_path / "a/one.wav", codebooks=codebooks, html=tmp_path / "report.html")
    vqspeech.compare(tmp_path / "a", tmp_path / "b", html=tmp_path / "compare.html")
    report, comparison = (
        (tmp_path / f"{n}.html").read_text("utf-8") for n in ("report", "compare")
    )
    assert tmp_path.name not in report + comparison
    assert "Codebook own.vqb: too small" in report
    assert "lone.wav: no counterpart in b<" in comparison


def test_short_names_are_relative_and_unique(tmp_path):
    names = ["in/a/1.wav", "in/a/2.wav", "x/memo.wav", "y/memo.wav", "y/other.wav"]
    short_names = _compute_short_names([str(tmp_path / name) for name in names], [tmp_path / "in"])
    assert list(short_names.values()) == [
        "a/1.wav",
        "a/2.wav",
        "x/memo.wav",
        "y/memo.wav",
        "other.wav",
    ]


@pytest.mark.slow
def test_worst_file_of_each_setting_has_player_within_size_limit(sample):
    rates = range(300, 300 + excerpts.MAX_VERSIONS)
    result = vqspeech.report(sample / "cards" / "001.wav", bitrates=rates, pesq=False)
    result["files"] = [
        row | {"file": f"{number}.wav", "estoi": 0.1 if number == index else 0.9 - number / 100}
        for number in range(50)
        for index, row in enumerate(result["files"])
    ]
    noise = np.random.default_rng(0).uniform(-1, 1, excerpts.EXCERPT_SECONDS * 16000)
    labels = [None, *(row["setting"] for row in result["summary"])]
    clips = [excerpts.Clip(label, noise.astype(np.float32), 16000) for label in labels]
    page_html = page.render_html(
        result, lambda name: clips, {"default": resolve_codebook(None)}, []
    )
    for index, rate in enumerate(rates):
        assert f'<audio controls aria-label="{index}.wav, default {rate}"' in page_html
    assert len(page_html.encode()) < 20e6


@pytest.mark.slow
def test_largest_page_is_under_20_mb_and_lists_omitted_players(sample, tmp_path):
    rates = range(300, 301 + excerpts.MAX_VERSIONS)
    result = vqspeech.report(sample / "cards" / "001.wav", bitrates=rates, pesq=False)
    result["files"] = [row | {"file": f"{n}.wav"} for n in range(100) for row in result["files"]]
    result["skipped"] = [{"file": f"{n}.txt", "reason": "not audio"} for n in range(1000)]
    noise = np.random.default_rng(0).uniform(-1, 1, excerpts.EXCERPT_SECONDS * 16000)
    labels = [None, *(row["setting"] for row in result["summary"][:-1])]
    clips = [excerpts.Clip(label, noise.astype(np.float32), 16000) for label in labels]
    page_html = page.render_html(
        result, lambda name: clips, {"default": resolve_codebook(None)}, []
    )
    assert page_html.count("<audio") == excerpts.MAX_PLAYERS
    assert len(page_html.encode()) < 20e6
    assert f"have no player: default {rates[-1]}." in page_html
