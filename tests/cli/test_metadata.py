"""Tests that tags and chapters propagate from a source through a .vqs file to decoded audio."""

import json
import struct
from pathlib import Path

import av
import pytest
import soundfile

import vqspeech
from vqspeech.audio.metadata import SourceMetadata

CHAPTERS = [
    {"start": 0, "end": 2.5, "title": "Ann at home"},
    {"start": 2.5, "end": 4, "title": "東京"},
]


def pack_chunk(name, body):
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def write_wav(name, samples, *chunks):
    soundfile.write(name, samples, 8000)
    Path(name).write_bytes(pack_chunk(b"RIFF", Path(name).read_bytes()[8:] + b"".join(chunks)))


def describe_file(name):
    return vqspeech.describe(Path(name).read_bytes())


def read_ffmpeg_chapters(name):
    with av.open(name) as container:
        return [
            (float(each["start"] * each["time_base"]), each["metadata"].get("title", ""))
            for each in container.chapters()
        ]


@pytest.fixture
def tagged_source(talk):
    tags = {"speaker": "Ann Lee", "album_artist": "Ann Lee", "composer": "A. Lee", "genre": "Talk"}
    tags |= {"copyright": "1998 Lee, Ann", "comment": "51.507, -0.128"}
    vqspeech.write_audio("in.flac", talk[:32000], 8000, tags=tags, chapters=CHAPTERS)


def test_removing_the_speaker_leaves_no_name_in_the_file(run_cli, tagged_source):
    log = run_cli("encode in.flac out.vqs --copy-tags all --meta speaker=").log
    assert "removed the tag copyright" in log
    assert describe_file("out.vqs")["tags"] == {"genre": "Talk", "comment": "51.507, -0.128"}
    assert not any(name in Path("out.vqs").read_bytes() for name in (b"Ann", b"Lee"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", CHAPTERS),
        ("--copy-tags none", []),
        ("--copy-tags none,chapters", CHAPTERS),
        ("--meta chapters=", []),
    ],
)
def test_options_select_the_chapters(run_cli, tagged_source, options, expected):
    assert run_cli(f"encode in.flac out.vqs {options}").log == ""
    description = describe_file("out.vqs")
    assert (description["chapters"], description["tags"]) == (expected, {})


@pytest.mark.parametrize("suffix", ["wav", "flac", "opus", "ogg", "mp3"])
def test_a_decoded_span_has_its_chapters(run_cli, tagged_source, suffix):
    run_cli("encode in.flac out.vqs")
    assert run_cli(f"decode out.vqs out.{suffix} --start 1").log == ""
    assert read_ffmpeg_chapters(f"out.{suffix}") == [(0, "Ann at home"), (1.5, "東京")]
    assert vqspeech.read_chapters(f"out.{suffix}")[0]["end"] == 1.5
    assert soundfile.info(f"out.{suffix}").frames == 24000


def test_aiff_markers_are_written_and_read(run_cli, tagged_source):
    run_cli("encode in.flac out.vqs")
    assert run_cli("decode out.vqs out.aiff").log == ""
    table = b"\0\2" + struct.pack(">HI12p", 1, 0, b"Ann at home")
    table += struct.pack(">HI8p", 2, 20000, "東京".encode())
    assert Path("out.aiff").read_bytes().endswith(b"MARK" + struct.pack(">I", len(table)) + table)
    expected = [each | {"end": each["start"]} for each in CHAPTERS]
    assert vqspeech.read_chapters("out.aiff") == expected
    assert len(vqspeech.read_audio("out.aiff")[0]) == 32000


def test_a_format_without_chapters_warns(run_cli, tagged_source):
    run_cli("encode in.flac out.vqs")
    assert "2 of 2 chapters were not written" in run_cli("decode out.vqs out.au").log


def test_wav_cue_points_and_regions_are_shown_by_info(run_cli, talk):
    points = (
        struct.pack("<II4sIII", *row)
        for row in [(9, 0, b"data", 0, 0, 20000), (7, 0, b"data", 0, 0, 4004)]
    )
    labels = pack_chunk(b"ltxt", struct.pack("<II12x", 9, 8000))
    labels += pack_chunk(b"labl", b"\7\0\0\0door\x1b\0")
    cue_chunk = pack_chunk(b"cue ", struct.pack("<I", 2) + b"".join(points))
    write_wav("in.wav", talk[:32000], pack_chunk(b"LIST", b"adtl" + labels), cue_chunk)
    assert run_cli("encode in.wav out.vqs").log == ""
    expected = "chapters:\n  0:00:00.500  door\\x1b\n  0:00:02.500 to 0:00:03.500\n"
    assert run_cli("info out.vqs").stdout.endswith(expected)


def test_info_shows_the_tags_of_every_part(run_cli, talk):
    tag_sets = [{"title": "One"}, {}, {"title": "Ann Lee, 1 Dock St"}]
    clips = [vqspeech.encode(talk[:800], 8000, tags=tags) for tags in tag_sets]
    Path("all.vqs").write_bytes(vqspeech.join(clips))
    assert "  part 3:\n    title: Ann Lee, 1 Dock St" in run_cli("info all.vqs").stdout
    assert json.loads(run_cli("info all.vqs --json").stdout)["part_tags"] == [
        {"part": 1, "tags": tag_sets[0]},
        {"part": 3, "tags": tag_sets[2]},
    ]


def test_verify_fails_on_a_join_truncated_between_parts(run_cli, talk):
    clip = vqspeech.encode(talk[:800], 8000)
    data = vqspeech.join([clip, clip])
    Path("cut.vqs").write_bytes(data[: data.index(clip) + len(clip)])
    assert "lacks its last 1 joined part" in run_cli("verify cut.vqs -q").error


def test_undecodable_tag_warns_and_preserves_its_bytes(run_cli, talk):
    title = "会議、録音".encode("shift_jis")
    write_wav(
        "in.wav", talk[:800], pack_chunk(b"LIST", b"INFO" + pack_chunk(b"INAM", title + b"\0"))
    )
    assert run_cli("encode in.wav bare.vqs --copy-tags none").log == ""
    log = run_cli("encode in.wav out.vqs --copy-tags title").log
    assert "in.wav: the tag title cannot be decoded" in log
    stored = describe_file("out.vqs")["tags"]["title"]
    assert (
        b"".join(each.encode("cp1252", "ignore") or each.encode("latin-1") for each in stored)
        == title
    )


def test_tag_misdecoded_as_latin_1_emits_warning():
    metadata = SourceMetadata("in.mp3", {"title": "会議".encode("shift_jis").decode("latin-1")})
    with pytest.warns(UserWarning, match="in.mp3: the tag title cannot be decoded"):
        metadata.select_tags()


@pytest.mark.parametrize("title", ["会議あ", "会議ゅ"])
def test_shift_jis_id3_title_keeps_a_last_byte_that_is_latin_1_whitespace(talk, title):
    title_bytes = title.encode("shift_jis")
    frame = b"TIT2" + struct.pack(">IHB", 1 + len(title_bytes), 0, 0) + title_bytes
    soundfile.write("bare.mp3", talk[:8000], 8000)
    tag = b"ID3\x03\0\0" + struct.pack(">I", len(frame)) + frame
    Path("in.mp3").write_bytes(tag + Path("bare.mp3").read_bytes())
    with pytest.warns(UserWarning, match="the tag title cannot be decoded"):
        assert vqspeech.read_tags("in.mp3")["title"].encode("latin-1") == title_bytes


def test_info_shows_a_trailing_no_break_space_in_a_chapter_title(run_cli, talk):
    chapters = [{"start": 0, "title": "a\xa0"}]
    Path("in.vqs").write_bytes(vqspeech.encode(talk[:32000], 8000, chapters=chapters))
    assert run_cli("info in.vqs").stdout.endswith("  a\\xa0\n")
