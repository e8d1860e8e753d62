"""Music, alarms and tones: kept on their own, and removed where they compete with speech."""

import numpy as np
from numpy.random import Generator

from vqspeech.analysis.denoising.features import TRAINING_RATE as RATE
from vqspeech.arrays import Array
from vqspeech.training.denoising.noises import create_impact
from vqspeech.training.denoising.signals import (
    RecordingSet,
    create_colored_noise,
    create_random_curve,
    draw_log_uniform,
    normalize_rms,
    synthesize_harmonics,
)

_MAJOR_SCALE_SEMITONES = (0, 2, 4, 5, 7, 9, 11)


def create_recorded_music(music: RecordingSet, sample_count: int, rng: Generator) -> Array:
    """Return a recording at another speed, sometimes layered with another or distorted."""
    samples = music.draw_excerpt(sample_count, rng, draw_log_uniform(rng, 0.6, 1.7))
    if rng.random() < 0.25:
        samples += rng.random() * music.draw_excerpt(sample_count, rng)
    return np.tanh(samples * rng.uniform(0.5, 4)) if rng.random() < 0.15 else samples


def create_synthetic_music(sample_count: int, rng: Generator) -> Array:
    """Return one to five instruments in one key, with up to two drums."""
    samples, tonic_hz = np.zeros(sample_count), draw_log_uniform(rng, 60, 400)
    beat_samples = round(RATE * draw_log_uniform(rng, 0.12, 0.8))
    for _ in range(rng.integers(1, 6)):
        seconds = np.arange(beat_samples * 2 ** rng.integers(4)) / RATE
        orders = np.arange(1, rng.integers(2, 25))
        amplitudes = rng.lognormal(0, 0.5, len(orders)) * orders ** -rng.uniform(0.5, 2)
        envelope = np.minimum(seconds / draw_log_uniform(rng, 0.003, 0.08), seconds[::-1] / 0.02)
        envelope = np.minimum(envelope, 1) * np.exp(-seconds / draw_log_uniform(rng, 0.15, 8))
        for start in range(0, sample_count, len(seconds)):
            note_hz = tonic_hz * 2 ** (rng.integers(3) + rng.choice(_MAJOR_SCALE_SEMITONES) / 12)
            audible = amplitudes[: int(RATE / 2 / note_hz)]
            note = synthesize_harmonics(seconds * note_hz, audible, rng) * envelope
            samples[start : start + len(note)] += note[: sample_count - start]
    for drum_index in range(rng.integers(3)):
        beat = np.pad(create_impact(rng), (0, beat_samples))[:beat_samples]
        track = np.resize(beat * draw_log_uniform(rng, 0.5, 4), sample_count)
        samples += np.roll(track, drum_index * beat_samples // 2)
    return samples


def create_bell(sample_count: int, rng: Generator) -> Array:
    """Return a mechanical alarm: a hammer that strikes a bell many times a second."""
    seconds = np.arange(sample_count) / RATE
    strike_seconds = seconds % (1 / draw_log_uniform(rng, 8, 45))
    hammer = create_colored_noise(sample_count, rng) * draw_log_uniform(rng, 0.05, 1)
    samples = hammer * np.exp(-strike_seconds / draw_log_uniform(rng, 0.005, 0.05))
    for _ in range(rng.integers(2, 10)):
        partial = synthesize_harmonics(seconds * rng.uniform(800, 7500), np.ones(1), rng)
        envelope = np.exp(-strike_seconds / draw_log_uniform(rng, 0.02, 0.5))
        samples += draw_log_uniform(rng, 0.1, 1) * partial * envelope
    return samples


def create_alarm(sample_count: int, rng: Generator) -> Array:
    """Return a steady, swept, stepped or whistled tone, which may be keyed on and off."""
    cycles = np.arange(sample_count) / RATE * draw_log_uniform(rng, 0.2, 12) + rng.random()
    steps = rng.uniform(-1, 1, rng.choice([2, 2, 3, 16]))
    modulation = (
        np.zeros(sample_count),
        np.sin(2 * np.pi * cycles),
        2 * (cycles % 1) - 1,
        steps[cycles.astype(int) % len(steps)],
        create_random_curve(sample_count, draw_log_uniform(rng, 1, 6), rng) / 2,
    )[rng.choice(5, p=[0.55, 0.1, 0.08, 0.19, 0.08])]
    centre_hz = np.exp(rng.triangular(np.log(80), np.log(2200), np.log(7000)))
    frequencies_hz = centre_hz * np.exp(rng.uniform(0.03, 0.45) * modulation)
    orders = np.arange(1, max(int(RATE / 2 / frequencies_hz.max()), 1) + 1)
    amplitudes = rng.lognormal(0, 0.7, len(orders)) * orders ** -rng.uniform(0, 3)
    amplitudes = amplitudes[: 1 if rng.random() < 0.45 else None]
    samples = np.zeros(sample_count)
    for ratio in [1, *rng.uniform(0.4, 1, rng.choice([0, 0, 0, 1, 1, 4]))]:
        samples += synthesize_harmonics(np.cumsum(frequencies_hz) * ratio / RATE, amplitudes, rng)
    if rng.random() < 0.55:
        samples *= cycles % 1 < rng.uniform(0.15, 0.85)
        samples *= cycles % rng.integers(3, 9) < rng.integers(3, 12)
    elif rng.random() < 0.25:
        samples *= np.exp(-rng.uniform(1, 4) * (cycles % 1))
    return normalize_rms(samples)
