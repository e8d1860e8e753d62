"""Decoding of time ranges, and of files that are concatenated byte by byte."""

import numpy as np
import pytest
from pystoi import stoi

import vqspeech
from vqspeech.codec import decode, decode_stream, describe, encode, read_segments, salvage
from vqspeech.codec.arguments import get_stream_info
from vqspeech.codec.decoder import StreamDecoder
from vqspeech.container.file_format import serialize_record
from vqspeech.container.segment import Segment
from vqspeech.errors import VQSpeechError


@pytest.fixture(scope="module")
def data(talk):
    return b"".join(vqspeech.encode_stream([talk], 8000, segment_ms=4000))


@pytest.fixture(scope="module")
def short_files(talk):
    first = b"".join(vqspeech.encode_stream([talk[:20001]], 8000, segment_ms=1000))
    return first, encode(talk[30000:50000], 8000, tags={"title": "Second"})


@pytest.mark.parametrize("rate", [8000, 16000])
def test_seek_matches_the_full_decode(talk, rate):
    data = encode(talk[: 16 * 8000], 8000, codebook="default" if rate == 8000 else "wideband-1")
    full_output, _ = decode(data)
    early, _ = decode(data, start=4.321, end=6)
    np.testing.assert_allclose(early, full_output[round(4.321 * rate) : 6 * rate], atol=1e-5)
    late, _ = decode(data, start=12.5, end=99)
    expected = full_output[round(12.5 * rate) :]
    assert len(late) == len(expected)
    # The harmonics' phases differ. An offset of one frame would score under 0.9.
    assert stoi(expected, late, rate) > 0.98
    for edge in (slice(rate // 10), slice(-rate // 10, None)):
        assert late[edge].std() == pytest.approx(expected[edge].std(), rel=0.1)


def create_vowel(seconds):
    """Return a vowel at 8 kHz with vibrato, in which every frame is voiced."""
    time = np.arange(seconds * 8000) / 8000
    phase = 2 * np.pi * 140 * time + np.sin(2 * np.pi * 5 * time)
    return sum(0.1 / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 20))


@pytest.mark.parametrize(
    ("codebook", "resets_phase"),
    [("wideband-1", True), ("narrowband-1", True), ("speech-1", False)],
)
def test_late_seek_is_sample_exact_after_the_first_unvoiced_frame(talk, codebook, resets_phase):
    # The seek lands at 12 s, inside a vowel. Noise from 13 to 13.25 s is followed by speech.
    noise = np.random.default_rng(0).normal(0, 0.02, 2000)
    samples = np.concatenate([np.zeros(10 * 8000), create_vowel(3), noise, talk[8000:24000]])
    data = encode(samples, 8000, codebook=codebook, denoise=False)
    full_output, rate = decode(data)
    actual, expected = decode(data, start=12)[0], full_output[12 * rate :]
    vowel, speech = slice(rate // 2), slice(rate + rate // 4, None)
    assert np.std(actual[vowel] - expected[vowel]) > 0.01 * np.std(expected[vowel])
    assert np.std(expected[speech]) > 0.01
    assert np.array_equal(actual[speech], expected[speech]) == resets_phase


def test_range_has_its_exact_length_for_any_chunking(data, split_randomly):
    rng = np.random.default_rng(0)
    for start, end in [(4, 8), (12, 12.0002), (23.99, 24), *np.sort(rng.uniform(10, 15, (4, 2)))]:
        samples, _ = decode(data, start=start, end=end)
        assert len(samples) == round(end * 8000) - round(start * 8000)
        stream = decode_stream(split_randomly(data, 40), start=start, end=end)
        np.testing.assert_allclose(np.concatenate(list(stream)), samples, atol=1e-6)
        assert stream.missing.complete
    assert len(decode(data, start=1, end=2, sample_rate=44100)[0]) == 44100


def test_seek_decodes_only_the_segments_of_its_range(data, monkeypatch):
    codebook, (segment, *_) = read_segments(data)
    records = (Segment(100 * index, 32000, index == 8999, segment.payload) for index in range(9000))
    long_file = b"".join(serialize_record(each, get_stream_info(codebook)) for each in records)
    decoded, decode_item = [], StreamDecoder._decode_item

    def record_item(decoder, item):
        decoded.append(item)
        return decode_item(decoder, item)

    monkeypatch.setattr(StreamDecoder, "_decode_item", record_item)
    assert len(decode(long_file, start=35990)[0]) == 80000
    assert sorted(each.start_block for each in decoded) == [899700, 899800, 899900]
    with pytest.raises(VQSpeechError, match="damaged after"):
        decode(long_file[:100_000] + long_file[100_001:], start=35990)


@pytest.mark.parametrize(
    ("time_range", "message"),
    [
        ({"start": -1}, "start must be a number of at least 0 seconds, not -1"),
        ({"start": "1:00"}, "start must be a number"),
        ({"end": float("nan")}, "end must be a number"),
        ({"start": 5, "end": 5}, "must come after"),
        ({"start": 24}, r"past the end of the recording \(24 s\)"),
        ({"start": 1e300}, "past the end"),
    ],
)
@pytest.mark.parametrize("function", [decode, vqspeech.trim])
def test_invalid_range_error_names_the_cause(data, function, time_range, message):
    with pytest.raises(VQSpeechError, match=message):
        function(data, **time_range)


def test_salvage_reports_only_the_gaps_within_the_range(data):
    damaged = bytearray(data)
    for fraction in (0.25, 0.6):
        damaged[int(fraction * len(data))] ^= 1
    samples, _, missing = salvage(damaged, start=14, end=18)
    assert (len(samples), missing.spans, missing.ended) == (32000, ((14, 16),), True)
    assert not samples[:15000].any() and samples[17000:].std() > 0.01
    assert len(decode(damaged, end=3)[0]) == 24000


def test_concatenated_files_decode_as_one(short_files, split_randomly):
    joined = b"".join([*short_files, encode(np.zeros(0), 8000), short_files[0]])
    expected, _ = decode(joined)
    separate = np.concatenate([decode(each)[0] for each in (*short_files, short_files[0])])
    crossfades = np.r_[20001:20081, 40001:40081]
    np.testing.assert_array_equal(*np.delete([expected, separate], crossfades, axis=1))
    for use_salvage in (False, True):
        stream = decode_stream(split_randomly(joined, 300), salvage=use_salvage)
        np.testing.assert_allclose(np.concatenate(list(stream)), expected, atol=1e-6)
        assert (stream.missing.complete, stream.damaged_bytes) == (True, 0)
    np.testing.assert_allclose(decode(joined, start=2, end=6)[0], expected[16000:48000], atol=1e-5)
    description = describe(joined)
    assert (description["parts"], description["samples"], description["tags"]) == (
        4,
        60002,
        {"title": "Second"},
    )


def test_concatenated_files_decode_at_the_highest_sample_rate(talk, short_files):
    wideband = encode(talk[:8000], 8000, codebook="wideband-1")
    samples, rate = decode(short_files[1] + wideband)
    assert (rate, len(samples)) == (16000, 56000)
    np.testing.assert_array_equal(samples[40160:], decode(wideband)[0][160:])
    with pytest.warns(UserWarning, match="later part is at 16000"):
        assert sum(map(len, decode_stream([short_files[1] + wideband]))) == 28000


def test_salvage_recovers_the_file_after_a_damaged_one(short_files):
    first, second = short_files
    expected = decode(second)[0][80:]
    for damaged in (first[:-5], first + b"stray\xd6", first[:-5] + bytes(5)):
        with pytest.raises(VQSpeechError, match="salvage"):
            decode(damaged + second)
        samples, _, missing = salvage(damaged + second)
        np.testing.assert_array_equal(samples[-len(expected) :], expected)
        assert missing.complete == damaged.startswith(first)


def test_every_bit_flip_and_truncation_of_concatenated_tagged_files_is_rejected(talk):
    part = encode(talk[8000:9000], 8000, tags={"a": "b"})
    data = part + part
    damaged = [data[:length] for length in range(len(data)) if length != len(part)]
    damaged += [
        (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))
    ]
    for each in damaged:
        for read_file in (decode, describe):
            with pytest.raises(VQSpeechError):
                read_file(each)
