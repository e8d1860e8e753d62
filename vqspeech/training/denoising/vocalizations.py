"""Singing, crying, laughter and coughs, which speech corpora lack.

Each is a source-filter model: a series of calls, through the formants of real speech.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from vqspeech.analysis.denoising.features import TRAINING_RATE as RATE
from vqspeech.arrays import Array, Float32
from vqspeech.dsp.stft import compute_istft, compute_stft
from vqspeech.training.augmentation import compute_log_envelopes
from vqspeech.training.denoising.signals import (
    create_random_curve,
    draw_log_uniform,
    normalize_rms,
    synthesize_harmonics,
)

Range = tuple[float, float]


@dataclass(frozen=True)
class CallStyle:
    """The ranges of one kind of vocalization. Each is sampled uniformly in its logarithm."""

    pitch_hz: Range
    call_seconds: Range
    gap_seconds: Range
    attack_seconds: Range
    decay_seconds: Range
    aspiration_ratio: Range  # noise to harmonics, in amplitude
    formant_ratio: Range
    glide: float  # the deviation of the log pitch within a call
    vibrato: float  # the greatest depth, in log pitch


SINGING = CallStyle(
    (80, 800), (0.2, 5), (1e-3, 0.1), (1e-3, 0.1), (2, 50), (0.005, 0.2), (0.9, 1.2), 0.01, 0.05
)
CRYING = CallStyle(
    (220, 1100), (0.2, 2.5), (0.03, 0.6), (0.01, 0.3), (0.5, 20), (0.02, 0.8), (1, 2), 0.15, 0.04
)
LAUGHTER = CallStyle(
    (110, 750), (0.02, 0.2), (0.04, 0.2), (5e-3, 0.04), (0.04, 1), (0.08, 5), (0.9, 1.4), 0.12, 0
)
COUGHING = CallStyle(
    (110, 450), (0.15, 0.5), (0.08, 0.9), (4e-3, 0.04), (0.06, 0.4), (0.4, 8), (0.9, 1.4), 0.2, 0
)


def _draw_calls(style: CallStyle, sample_count: int, rng: Generator) -> tuple[Array, Array]:
    """Return the amplitude and the pitch in Hz at each sample."""
    amplitude, log_pitch = np.zeros(sample_count), np.zeros(sample_count)
    pitch_hz, call_seconds, gap_seconds, attack_seconds, decay_seconds = (
        draw_log_uniform(rng, *bounds)
        for bounds in (
            style.pitch_hz,
            style.call_seconds,
            style.gap_seconds,
            style.attack_seconds,
            style.decay_seconds,
        )
    )
    contour, start = rng.normal(0, style.glide, 2), 0
    while start < sample_count:
        seconds = np.arange(round(call_seconds * rng.lognormal(0, 0.25) * RATE)) / RATE
        ramp = np.minimum(np.minimum(seconds, seconds[::-1]) / attack_seconds, 1)
        envelope = np.sin(np.pi / 2 * ramp) ** 2 * np.exp(-seconds / decay_seconds)
        slope, curvature = contour + rng.normal(0, style.glide / 2, 2)
        progress = np.linspace(-1, 1, len(seconds))
        call = slice(start, start + len(seconds))
        log_pitch[start:] = rng.normal(0, 0.15)
        log_pitch[call] += (slope * progress - abs(curvature) * progress**2)[: sample_count - start]
        amplitude[call] = envelope[: sample_count - start] * rng.lognormal(0, 0.25)
        start += len(seconds) + round(gap_seconds * rng.lognormal(0, 0.3) * RATE)
    vibrato = np.sin(2 * np.pi * rng.uniform(4.5, 8) / RATE * np.arange(sample_count))
    log_pitch += max(rng.uniform(-0.5, 1), 0) * style.vibrato * vibrato
    for knot_hz, max_depth in (8, 0.02), (200, 0.005 + style.glide / 4):
        log_pitch += max_depth * rng.random() ** 2 * create_random_curve(sample_count, knot_hz, rng)
    amplitude *= np.exp(rng.uniform(0, 0.6) * create_random_curve(sample_count, 1.5, rng))
    return amplitude, pitch_hz * np.exp(log_pitch)


def _draw_formants(style: CallStyle, speech: Float32, frame_count: int, rng: Generator) -> Array:
    """Return magnitude envelopes that move slowly through the loudest frames of `speech`."""
    log_envelopes = compute_log_envelopes(speech, RATE)
    peaks = log_envelopes.max(axis=1, keepdims=True)
    vowels = (log_envelopes - peaks)[peaks[:, 0] >= np.quantile(peaks, 0.7)]
    positions = np.arange(frame_count) * draw_log_uniform(rng, 0.01, 0.4)
    indices, fractions = positions.astype(int), positions[:, None] % 1
    before, after = (vowels[(indices + step) % len(vowels)] for step in (0, 1))
    bins = np.arange(vowels.shape[1])
    source_bins = np.minimum(bins / draw_log_uniform(rng, *style.formant_ratio), bins[-1])
    # A louder voice has a flatter spectrum.
    tilt = (1 + np.minimum(bins, 90) / 10) ** rng.uniform(0, 1.8)
    return np.exp((before + fractions * (after - before))[:, source_bins.astype(int)]) * tilt


def create_vocalization(style: CallStyle, speech: Float32, rng: Generator) -> Float32:
    """Return a vocalization as long as `speech`, which supplies its formants."""
    sample_count = len(speech)
    amplitude, pitch_hz = _draw_calls(style, sample_count, rng)
    phase_cycles = np.cumsum(pitch_hz) / RATE
    harmonic_count = max(int(RATE / 2 / np.quantile(pitch_hz, 0.9)), 1)
    harmonics = synthesize_harmonics(phase_cycles, rng.lognormal(0, 0.3, harmonic_count), rng)
    if style.glide > SINGING.glide:
        subharmonic_depth = np.clip(create_random_curve(sample_count, 4, rng) - 0.5, 0, 1)
        harmonics = harmonics * (1 + subharmonic_depth * np.cos(np.pi * phase_cycles))
    mean_aspiration = draw_log_uniform(rng, *style.aspiration_ratio)
    aspiration = mean_aspiration * np.exp(0.6 * create_random_curve(sample_count, 8, rng))
    # Breath goes on between the calls.
    breath = rng.uniform(0, 0.3) * np.maximum(create_random_curve(sample_count, 5, rng), 0)
    amplitude /= np.sqrt(1 + aspiration**2)
    noise = rng.standard_normal(sample_count)
    noise *= amplitude * aspiration + breath * np.minimum(2 * aspiration, 1)
    spectra = compute_stft((amplitude * harmonics + noise).astype(np.float32), RATE)
    spectra *= _draw_formants(style, speech, len(spectra), rng)
    return normalize_rms(compute_istft(spectra)[:sample_count])
