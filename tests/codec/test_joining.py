"""Joined files: the crossfade, missing parts, and memory."""

import tracemalloc
from itertools import accumulate

import numpy as np
import pytest
from scipy.signal import butter, sosfiltfilt

from vqspeech import read_audio
from vqspeech.codec import decode, describe, encode, join, salvage, trim
from vqspeech.codec.description import describe_unchecked
from vqspeech.errors import VQSpeechError

SAMPLE_RATE = 16000
CLIP_NAMES = ["reader/0870.wav", "reader/0890.wav", "cards/002.wav"]


def filter_samples(samples, cutoff_hz, filter_type):
    return sosfiltfilt(butter(8, cutoff_hz, filter_type, fs=SAMPLE_RATE, output="sos"), samples)


def measure_click_db(samples, boundary):
    """Return the peak level above 4 kHz at `boundary`, relative to the 50 ms on each side."""
    energy = np.convolve(filter_samples(samples, 4000, "high") ** 2, np.ones(32), "same")
    before, at_boundary, after = np.split(energy[boundary - 800 : boundary + 800], [720, 1000])
    return 10 * np.log10(at_boundary.max() / max(before.max(), after.max()))


@pytest.mark.parametrize("name", CLIP_NAMES)
def test_boundary_inside_a_vowel_has_no_click(sample, name):
    samples = read_audio(sample / name, SAMPLE_RATE)[0][: 4 * SAMPLE_RATE]
    energy = np.convolve(filter_samples(samples, 900, "low") ** 2, np.ones(1600), "same")
    boundary = int(energy.argmax()) // 640 * 640
    first, second = (encode(half, SAMPLE_RATE) for half in np.split(samples, [boundary]))
    narrowband = encode(samples[:boundary], SAMPLE_RATE, codebook="narrowband-1")
    unsplit, seconds = encode(samples, SAMPLE_RATE), boundary / SAMPLE_RATE
    trimmed = join([trim(unsplit, end=seconds), trim(unsplit, start=seconds)])
    for data in (join([first, second]), first + second, trimmed, narrowband + second):
        decoded, _ = decode(data)
        assert len(decoded) == len(samples)
        assert measure_click_db(decoded, boundary) < 6


def test_range_starting_at_a_boundary_matches_the_full_decode(talk):
    data = join([encode(half, 8000) for half in np.split(talk[:16000], 2)])
    expected = decode(data)[0][8000:]
    np.testing.assert_allclose(decode(data, start=1)[0], expected, atol=1e-6)


@pytest.fixture(scope="module")
def clip(talk):
    return encode(talk[8000:9600], 8000)


@pytest.fixture(scope="module")
def joined_parts(clip):
    data = join([clip] * 4)
    ends = list(accumulate(len(header) + len(clip) for header in data.split(clip)[:-1]))
    assert ends[-1] == len(data)
    return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@pytest.mark.parametrize("indices", [[0], [0, 1], [0, 1, 2], [0, 1, 3], [2, 3], [0, 0, 1, 2, 3]])
def test_join_with_a_missing_part_is_rejected_and_can_be_salvaged(joined_parts, indices):
    data = b"".join(joined_parts[index] for index in indices)
    for read_file in (decode, describe, trim, lambda data: describe_unchecked(data, ())):
        with pytest.raises(VQSpeechError, match="joined part"):
            read_file(data)
    samples, _, missing = salvage(data)
    assert (len(samples), missing.ended) == (1600 * len(indices), indices[-1] == 3)


def test_appended_file_does_not_hide_a_truncated_join(joined_parts, clip):
    with pytest.raises(VQSpeechError, match="joined parts are missing"):
        describe(b"".join(joined_parts[:3]) + clip)


def test_joins_can_be_concatenated_joined_and_trimmed(clip):
    pair = join([clip, clip])
    assert describe(clip + pair + pair + clip)["parts"] == 6
    assert join([pair, clip + pair]) == join([clip] * 5)
    assert trim(pair, end=0.2) == join([clip]) == clip


def test_describe_uses_little_memory_for_each_part(clip):
    data = clip * 2000
    describe(clip)
    tracemalloc.start()
    try:
        assert describe(data)["parts"] == 2000
        assert tracemalloc.get_traced_memory()[1] < 2000 * 2000
    finally:
        tracemalloc.stop()
