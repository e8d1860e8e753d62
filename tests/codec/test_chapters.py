"""Chapters in a .vqs file, and the removal of a speaker's name."""

import numpy as np
import pytest

from vqspeech.codec import describe, encode, encode_stream, join, trim
from vqspeech.container.file_format import MetadataHeader
from vqspeech.errors import VQSpeechError


def create_chapters(*rows):
    return [dict(zip(("start", "end", "title"), row, strict=True)) for row in rows]


def create_cue_points(count, seconds):
    times = [round(seconds * index / count, 3) for index in range(count)]
    return create_chapters(*((time, time, f"Question {time}, asked again") for time in times))


CHAPTERS = create_chapters((0, 2.01, "Intro"), (1, 1, "cough"), (2.01, 6, "東京\n=x"), (6, 6, ""))


@pytest.fixture(scope="module")
def data(talk):
    return encode(talk[:48000], 8000, chapters=CHAPTERS)


def test_chapters_are_stored_within_the_bit_rate(data):
    description = describe(data)
    assert (description["chapters"], description["tags"]) == (CHAPTERS, {})
    assert 1100 < description["bitrate"] <= 1200
    assert "=c0+2010 Intro\0=c1000 cough\0=c2010+3990 東京\n=x\0=c6000 ".encode() in data


def test_chapters_are_stored_in_every_encoding_mode(talk, fixed_rate_codebook):
    samples, stream_options = talk[:48000], {"segment_ms": 500, "chapters": CHAPTERS}
    limited = encode(samples, 8000, chapters=CHAPTERS, max_bytes=500)
    assert len(limited) <= 500
    for data in (limited, b"".join(encode_stream([samples], 8000, **stream_options))):
        assert describe(data)["chapters"] == CHAPTERS
    unchecked = encode(samples, 8000, chapters=CHAPTERS, codebook=fixed_rate_codebook)
    assert describe(unchecked)["chapters"] == [{"part": 1, **each} for each in CHAPTERS]
    cue_points = create_cue_points(1, 1)
    assert describe(encode(talk[:4000], 8000, chapters=cue_points))["chapters"] == cue_points


@pytest.mark.slow
def test_long_recording_stores_more_chapters_than_its_lookahead_budget():
    chapters = create_cue_points(60, 400)
    data = encode(np.zeros(8000 * 400, np.float32), 8000, chapters=chapters, bitrate=400)
    assert describe(data)["chapters"] == chapters


@pytest.mark.parametrize("limit", [{"bitrate": 1200}, {"max_bytes": 2400}])
def test_chapters_do_not_displace_the_source_tags(talk, limit):
    chapters, tags = create_cue_points(10, 16), {"title": "Tape 1", "speaker": "Ann"}
    data = encode(talk[: 16 * 8000], 8000, chapters=chapters, source_tags=tags, **limit)
    assert (describe(data)["chapters"], describe(data)["tags"]) == (chapters, tags)
    assert len(data) <= 2400


@pytest.mark.parametrize("limit", [{"bitrate": 1200}, {"max_bytes": 900}])
def test_excess_chapters_lose_their_titles_first_with_a_warning(talk, limit):
    chapters = create_cue_points(12, 6)
    with pytest.warns(UserWarning, match="left out the titles of 12 chapter"):
        data = encode(talk[:48000], 8000, chapters=chapters, **limit)
    assert describe(data)["chapters"] == [each | {"title": ""} for each in chapters]
    with pytest.warns(UserWarning, match="left out 300 chapter"):
        data = encode(talk[:48000], 8000, chapters=create_cue_points(300, 6), **limit)
    assert data == encode(talk[:48000], 8000, **limit)


@pytest.mark.parametrize(
    ("time_range", "expected"),
    [
        ({"end": 1}, [(0, 1, "Intro")]),
        ({"start": 1, "end": 3}, [(0, 1.01, "Intro"), (0, 0, "cough"), (1.01, 2, "東京\n=x")]),
        ({"start": 2.01}, [(0.01, 4, "東京\n=x"), (4, 4, "")]),
    ],
)
def test_trim_keeps_and_shifts_only_the_chapters_in_its_range(data, time_range, expected):
    assert describe(trim(data, **time_range))["chapters"] == create_chapters(*expected)


def test_join_offsets_chapters_by_the_earlier_parts(data):
    joined = join([trim(data, start=3, end=5), trim(data, start=0.6, end=1.6)])
    expected = create_chapters((0, 2, "東京\n=x"), (2, 3, "Intro"), (2.4, 2.4, "cough"))
    assert describe(joined)["chapters"] == expected
    assert describe(trim(joined, start=2.2))["chapters"][1]["start"] == 0.2
    assert describe(join([joined], tags={"chapters": ""}))["chapters"] == []


def test_removing_the_speaker_removes_the_name_from_every_part(talk):
    clip = encode(talk[:4000], 8000, chapters=[{"start": 0, "title": "ANN's school"}])
    tags = {"speaker": "Ann Lee", "composer": "Bo", "title": "lee_1", "album": "Annual leeks"}
    named = MetadataHeader(tags).pack() + encode(talk[:4000], 8000)
    with pytest.warns(UserWarning, match="speaker's name"):
        description = describe(join([clip, named], tags={"speaker": ""}))
    assert description["part_tags"] == [{"part": 2, "tags": {"album": "Annual leeks"}}]
    assert description["chapters"] == create_chapters((0, 0, ""))


@pytest.mark.parametrize(
    ("chapters", "message"),
    [
        ({"start": 1}, "list of dicts"),
        ([(1, "a")], "dict with a start"),
        ([{"start": -1}], "start=-1"),
        ([{"start": 2, "end": 1}], "end=1"),
        ([{"start": float("nan")}], "start=nan"),
        ([{"start": "1:00"}], "start='1:00'"),
        ([{"start": 0, "title": "a\0=c5 b"}], "NUL"),
    ],
)
def test_invalid_chapters_error_names_the_cause(talk, chapters, message):
    with pytest.raises(VQSpeechError, match=message):
        encode(talk[:800], 8000, chapters=chapters)
