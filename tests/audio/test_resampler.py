from fractions import Fraction

import numpy as np
import pytest

from vqspeech.audio import Resampler, resample

RATES = [(48000, 8000), (44100, 8000), (11025, 8000), (24000, 8000), (8000, 44100), (8000, 8000)]


def generate_tone(frequency_hz, rate):
    return np.sin(2 * np.pi * frequency_hz * np.arange(rate) / rate).astype(np.float32)


@pytest.mark.parametrize(("from_rate", "to_rate"), RATES)
def test_duration_is_preserved_within_half_a_sample(from_rate, to_rate):
    for length in (0, 1, 2, 3, 9, 100, 441, 53760, 53763):
        result = resample(np.ones(length, np.float32), from_rate, to_rate)
        assert abs(len(result) - Fraction(length * to_rate, from_rate)) <= Fraction(1, 2)


@pytest.mark.parametrize(("from_rate", "to_rate"), RATES)
def test_tone_amplitude_and_phase_are_preserved(from_rate, to_rate):
    result = resample(generate_tone(3300, from_rate), from_rate, to_rate)
    np.testing.assert_allclose(
        result[2000:-2000], generate_tone(3300, to_rate)[2000:-2000], atol=5e-3
    )


def test_tone_above_nyquist_does_not_alias():
    assert np.abs(resample(generate_tone(4200, 48000), 48000, 8000)[500:-500]).max() < 1e-4


@pytest.mark.parametrize(("from_rate", "to_rate"), RATES)
def test_output_is_independent_of_chunk_boundaries(from_rate, to_rate):
    rng = np.random.default_rng(from_rate)
    noise = rng.normal(size=200_000).astype(np.float32)
    resampler = Resampler(from_rate, to_rate)
    for count in (2, 2000):
        chunks = np.split(noise, np.sort(rng.integers(0, len(noise), count)))
        result = np.concatenate([*map(resampler.push, chunks), resampler.flush()])
        np.testing.assert_array_equal(result, resample(noise, from_rate, to_rate))
