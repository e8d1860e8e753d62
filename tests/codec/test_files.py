import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import pytest
from pystoi import stoi

from vqspeech.audio import resample
from vqspeech.codec import decode, decode_stream, describe, encode, encode_stream, read_segments
from vqspeech.errors import VQSpeechError


@pytest.fixture(scope="module")
def data(talk):
    return encode(talk, 8000)


def test_round_trip_is_aligned_intelligible_and_within_bitrate(talk, data):
    decoded, rate = decode(data)
    assert (rate, decoded.dtype, len(decoded)) == (8000, np.float32, len(talk))
    assert stoi(talk, decoded, 8000, extended=True) > 0.7
    assert 0.9 * 3600 < len(data) <= 3600


@pytest.mark.parametrize("length", [0, 1, 100, 319, 320, 321, 119_999, 120_000])
def test_round_trip_preserves_length(talk, length):
    assert len(decode(encode(talk[:length], 8000))[0]) == length


@pytest.mark.parametrize(("rate", "length"), [(11025, 22051), (24000, 53760), (44100, 88203)])
def test_resampled_input_preserves_duration_and_meets_bitrate(talk, rate, length):
    data = encode(resample(talk[:24000], 8000, rate)[:length], rate, bitrate=400)
    assert 8 * len(data) <= 400 * length / rate
    assert len(decode(data)[0]) == round(length * 16000 / rate)
    decoded, decoded_rate = decode(data, sample_rate=rate)
    assert decoded_rate == rate
    assert abs(len(decoded) - length) <= rate / 16000 + 0.5


def test_short_clip_is_audible_at_low_bitrate(talk):
    clip = talk[8000:10400]
    decoded, _ = decode(encode(clip, 8000, bitrate=300))
    assert 0.5 < decoded.std() / clip.std() < 2


def test_encoding_is_independent_of_chunks_and_threads(talk, split_randomly):
    stereo = np.stack([resample(talk, 8000, 22050)] * 2, axis=1)
    records = encode_stream(split_randomly(stereo, 300), 22050, threads=1)
    assert b"".join(records) == encode(stereo, 22050, threads=3)


def test_decoding_is_independent_of_chunks_and_threads(data, split_randomly):
    stream = decode_stream(split_randomly(data, 200), sample_rate=11025, threads=1)
    expected, rate = decode(data, sample_rate=11025, threads=3)
    assert stream.sample_rate == rate
    np.testing.assert_array_equal(np.concatenate(list(stream)), expected)
    assert stream.missing.complete


def test_concurrent_calls_match_sequential_calls(talk):
    def run_round_trip(start):
        return decode(encode(talk[start : start + 16000], 8000))[0]

    starts = range(0, 64000, 16000)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(run_round_trip, starts)), [*map(run_round_trip, starts)]
        )


def test_live_stream_latency_is_bounded(talk):
    decoded_count, lags = 0, []

    def generate_chunks():
        for start in range(0, 32000, 160):
            lags.append(start - decoded_count)
            yield talk[start : start + 160]

    for samples in decode_stream(encode_stream(generate_chunks(), 8000, segment_ms=400, threads=4)):
        decoded_count += len(samples)
    assert decoded_count == 32000
    assert max(lags) <= 8 * (400 + 300)


@pytest.mark.slow
def test_stream_decoding_memory_is_bounded():
    def measure_peak_bytes(minutes):
        data = b"".join(encode_stream(repeat(np.zeros(480_000, np.int16), minutes), 8000))
        tracemalloc.start()
        assert sum(map(len, decode_stream([data], threads=1))) == minutes * 480_000
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak_bytes(40) < 1.25 * measure_peak_bytes(20)


def test_fixed_rate_codebook_round_trips(talk, fixed_rate_codebook):
    data = encode(talk, 8000, codebook=fixed_rate_codebook)
    assert data == encode(talk, 8000, codebook=fixed_rate_codebook, bitrate=1200)
    decoded, _ = decode(data, codebook=fixed_rate_codebook)
    assert stoi(talk, decoded, 8000) > 0.6


def test_describe_reports_file_properties(data):
    codebook, segments = read_segments(data)
    description = describe(data)
    assert [segment.sample_count for segment in segments] == [80000, 112000]
    assert (description["codebook"], description["checked"]) == (codebook.identity.hex(), True)
    assert (description["seconds"], description["bitrate"]) == (24, len(data) / 3)
    assert description["payload_bytes"] == len(data) - 22


def test_describe_without_codebook_reports_unchecked(talk, fixed_rate_codebook):
    data = encode(talk[:9000], 8000, codebook=fixed_rate_codebook)
    description = describe(data)
    assert (description["checked"], description["samples"]) == (False, 9000)
    assert fixed_rate_codebook.identity.hex().startswith(description["codebook"])
    with pytest.raises(VQSpeechError, match="truncated"):
        describe(data[:-1])


@pytest.mark.parametrize("value", ["talk.vqs", None, np.zeros(4)])
def test_decode_rejects_non_bytes(value):
    with pytest.raises(VQSpeechError, match="must be bytes"):
        decode(value)
