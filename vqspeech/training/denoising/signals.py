"""Random signals and recordings, from which the training sounds are built."""

from collections.abc import Sequence

import numpy as np
import soxr
from numpy.random import Generator

from vqspeech.analysis.denoising.features import TRAINING_RATE as RATE
from vqspeech.arrays import Array, Float32

_WAVETABLE_SIZE = 8192
# Under 1, so that a few long recordings do not crowd out the many short ones.
_LENGTH_EXPONENT = 0.75


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def normalize_rms(samples: Array) -> Float32:
    return np.asarray(samples / (samples.std() + 1e-9), np.float32)


def create_random_curve(sample_count: int, knot_hz: float, rng: Generator) -> Array:
    """Return a line through standard normal values, of which there are `knot_hz` a second."""
    knots = rng.standard_normal(int(sample_count * knot_hz / RATE) + 2)
    return np.interp(np.arange(sample_count) * (knot_hz / RATE), np.arange(len(knots)), knots)


def create_colored_noise(sample_count: int, rng: Generator) -> Float32:
    """Return Gaussian noise of unit power, with a random corner frequency and slope."""
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / RATE)
    gains = (1 + frequencies_hz / draw_log_uniform(rng, 30, 2000)) ** -rng.uniform(-0.3, 1.8)
    spectrum = rng.standard_normal(2 * len(gains), np.float32).view(np.complex64)
    return normalize_rms(np.fft.irfft(spectrum * gains.astype(np.float32), sample_count))


def synthesize_harmonics(phase_cycles: Array, amplitudes: Array, rng: Generator) -> Array:
    """Return harmonics of unit total power with random phases, read from a wavetable."""
    coefficients = np.append(0, amplitudes * np.exp(2j * np.pi * rng.random(len(amplitudes))))
    wavetable = normalize_rms(np.fft.irfft(coefficients, _WAVETABLE_SIZE))
    return wavetable[(phase_cycles * _WAVETABLE_SIZE).astype(int) % _WAVETABLE_SIZE]


class RecordingSet:
    """Recordings at RATE, drawn with a probability that grows with their length."""

    def __init__(self, recordings: Sequence[Float32]) -> None:
        self._recordings = recordings
        weights = np.array(list(map(len, recordings))) ** _LENGTH_EXPONENT
        self._cumulative_weights = np.cumsum(weights) / weights.sum()

    def draw_recording(self, rng: Generator) -> Float32:
        return self._recordings[int(np.searchsorted(self._cumulative_weights[:-1], rng.random()))]

    def draw_excerpt(self, sample_count: int, rng: Generator, speed: float = 1) -> Float32:
        """Return `sample_count` samples at `speed` times the original, looping where needed."""
        recording = self.draw_recording(rng)
        source_count = round(sample_count * speed) + 8
        start = rng.integers(len(recording))
        excerpt = recording[start : start + source_count]
        excerpt = np.append(excerpt, np.resize(recording, source_count - len(excerpt)))
        if speed != 1:
            excerpt = soxr.resample(excerpt, RATE * speed, RATE, "MQ")
        return normalize_rms(excerpt[:sample_count])
