"""The metadata header of a .vqs file: tags and embedded codebooks."""

import zlib

import numpy as np
import pytest

from vqspeech.codec import decode, describe, encode, encode_stream, salvage
from vqspeech.container.file_format import MetadataHeader
from vqspeech.errors import VQSpeechError

TAGS = {"title": "Interview: Zoë, 東京", "date": "1998-04-02", "note": "a=b\nc"}


def test_packed_bytes_match_the_specification():
    def append_checksum(data):
        return data + (zlib.crc32(data) % 2**24).to_bytes(3)

    expected = append_checksum(bytes.fromhex("d653 02 0005 000c 00000003")) + append_checksum(
        b"title=A\0x=\xc3\xa9"
    )
    assert MetadataHeader({"title": "A", "x": "é"}, 5, b"vqb").pack() == expected + b"vqb"


def test_file_without_metadata_has_no_metadata_header(talk):
    plain = encode(talk[:24000], 8000)
    assert plain[:3] == b"\xd6S\x01"
    assert len(plain) == describe(plain)["payload_bytes"] + 12
    extras = {"tags": {"title": ""}, "source_tags": TAGS, "embed_codebook": True}
    assert encode(talk[:24000], 8000, **extras) == plain


@pytest.mark.parametrize(
    ("seconds", "bitrate", "segment_ms"), [(2, 1200, None), (3, 600, 500), (17, 250, None)]
)
def test_tags_round_trip_within_the_bit_rate(talk, split_randomly, seconds, bitrate, segment_ms):
    samples = talk[: seconds * 8000]
    settings = {"bitrate": bitrate, "tags": TAGS, "segment_ms": segment_ms}
    data = b"".join(encode_stream([samples], 8000, threads=1, **settings))
    assert describe(data)["tags"] == TAGS
    assert 0.85 * bitrate < describe(data)["bitrate"] <= bitrate
    assert data == b"".join(encode_stream(split_randomly(samples, 30), 8000, threads=3, **settings))


def test_source_tags_are_limited_by_size_and_overridden_by_explicit_tags(talk):
    source_tags = {"title": "Old", "essay": "word " * 100, "speaker": "Ann", "album": "Tapes"}
    for limit in ({"bitrate": 1200}, {"max_bytes": 3600}):
        data = encode(
            talk, 8000, tags={"TITLE": "New", "album": ""}, source_tags=source_tags, **limit
        )
        assert describe(data)["tags"] == {"title": "New", "speaker": "Ann"}
        assert len(data) <= 3600


@pytest.mark.slow
def test_long_recording_accumulates_budget_for_long_tags():
    silence, long_tags = np.zeros(8000 * 600, np.float32), {"essay": "word " * 500}
    assert describe(encode(silence, 8000, source_tags=long_tags))["tags"] == long_tags
    assert describe(encode(silence, 8000, tags=long_tags, bitrate=250))["tags"] == long_tags


def test_tags_count_towards_max_bytes(talk):
    data = encode(talk[:32000], 8000, max_bytes=340, tags=TAGS, source_tags={"a": "b"})
    assert (describe(data)["tags"], 320 < len(data) <= 340) == (TAGS, True)
    both = encode(talk[:32000], 8000, max_bytes=9000, bitrate=600, tags=TAGS)
    assert len(both) <= 300


def test_short_clip_stores_tags_in_addition_to_its_payload(talk):
    for sample_count in (0, 4000):
        plain = encode(talk[:sample_count], 8000)
        assert encode(talk[:sample_count], 8000, tags=TAGS) == MetadataHeader(TAGS).pack() + plain


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tags": TAGS, "bitrate": 250}, "the tags take 73 bytes"),
        ({"tags": TAGS, "max_bytes": 100}, "the tags will take 73"),
        ({"tags": {"a": "x" * 70000}}, "a file holds 65535"),
        ({"tags": {"a=b": "c"}}, "key"),
        ({"tags": {"year": 1998}}, "must be text"),
        ({"tags": {"a": "b\0"}}, "NUL"),
        ({"tags": ["title"]}, "dict"),
    ],
)
def test_invalid_tags_error_names_the_cause(talk, settings, message):
    with pytest.raises(VQSpeechError, match=message):
        encode(talk[:24000], 8000, **settings)


def test_fixed_rate_file_stores_tags_in_addition_to_its_payload(talk, fixed_rate_codebook):
    plain = encode(talk[:24000], 8000, codebook=fixed_rate_codebook)
    tagged = encode(talk[:24000], 8000, codebook=fixed_rate_codebook, tags=TAGS)
    assert tagged == MetadataHeader(TAGS).pack() + plain
    with pytest.raises(VQSpeechError, match="cannot make room"):
        encode(talk[:24000], 8000, codebook=fixed_rate_codebook, tags=TAGS, bitrate=1200)


def test_embedded_codebook_decodes_without_a_codebook_argument(talk, fixed_rate_codebook):
    settings = {"codebook": fixed_rate_codebook}
    expected, _ = decode(encode(talk[:8000], 8000, **settings), **settings)
    data = encode(talk[:8000], 8000, embed_codebook=True, **settings)
    np.testing.assert_array_equal(decode(data)[0], expected)
    assert describe(data)["embedded_bytes"] == len(fixed_rate_codebook.to_bytes())
    with pytest.raises(VQSpeechError, match=f"at least {len(data)} bytes, of which the codebook"):
        encode(talk[:8000], 8000, embed_codebook=True, max_bytes=len(data) - 1, **settings)

    damaged = data[:100] + bytes([data[100] ^ 1]) + data[101:]
    with pytest.raises(VQSpeechError, match="within the file, the codebook is damaged"):
        decode(damaged)
    np.testing.assert_array_equal(salvage(damaged, **settings)[0], expected)


def test_salvage_recovers_all_speech_after_a_damaged_metadata_header(talk, fixed_rate_codebook):
    for settings in ({}, {"codebook": fixed_rate_codebook, "embed_codebook": True}):
        data = encode(talk[:4000], 8000, tags=TAGS, **settings)
        expected, _ = decode(data)
        for offset in (0, 2, 3, 6, 12, 20, 72):
            damaged = bytearray(data)
            damaged[offset] ^= 3
            np.testing.assert_array_equal(salvage(damaged)[0], expected)


def test_live_output_is_delayed_only_until_the_budget_covers_the_tags(talk):
    chunks = iter(np.split(talk, 240))
    next(encode_stream(chunks, 8000, segment_ms=500, tags={"title": "Live"}))
    assert len(list(chunks)) >= 228
