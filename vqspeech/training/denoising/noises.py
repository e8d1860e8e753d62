"""Background noise for training: transformed recordings, and synthetic kinds."""

import numpy as np
from numpy.random import Generator

from vqspeech.analysis.denoising.features import TRAINING_RATE as RATE
from vqspeech.arrays import Array
from vqspeech.training.denoising.signals import (
    RecordingSet,
    create_colored_noise,
    create_random_curve,
    draw_log_uniform,
    normalize_rms,
    synthesize_harmonics,
)


def create_recorded_noise(noise: RecordingSet, sample_count: int, rng: Generator) -> Array:
    """Return a recording at another speed, sometimes reversed or amplitude-modulated."""
    samples = noise.draw_excerpt(sample_count, rng, np.exp(rng.triangular(-0.7, 0, 0.7)))
    if rng.random() < 0.15:
        samples = samples[::-1]
    if rng.random() < 0.2:
        curve = create_random_curve(sample_count, draw_log_uniform(rng, 0.3, 8), rng)
        samples = samples * np.exp(rng.uniform(0.2, 0.9) * curve)
    return samples


def create_babble(speech: RecordingSet, sample_count: int, rng: Generator) -> Array:
    """Return so many talkers that none is intelligible. One or two would be speech to keep."""
    talker_count = round(draw_log_uniform(rng, 5, 24))
    talkers = (speech.draw_excerpt(sample_count, rng) for _ in range(talker_count))
    return sum((talker * rng.uniform(0.5, 1) for talker in talkers), np.zeros(1, np.float32))


def create_wind(sample_count: int, rng: Generator) -> Array:
    """Return colored noise with gusts, or stationary noise where their depth is drawn as 0."""
    gusts = create_random_curve(sample_count, draw_log_uniform(rng, 0.2, 6), rng)
    return create_colored_noise(sample_count, rng) * np.exp(max(rng.uniform(-0.7, 0.8), 0) * gusts)


def create_engine(sample_count: int, rng: Generator) -> Array:
    """Return an engine, or mains hum, whose fundamental is lower than a voice's."""
    drift = max(rng.uniform(-0.05, 0.1), 0) * create_random_curve(sample_count, 0.4, rng)
    phase_cycles = np.cumsum(draw_log_uniform(rng, 8, 62) * np.exp(drift)) / RATE
    orders = np.arange(1, 60)
    amplitudes = rng.lognormal(size=len(orders)) * orders ** -rng.uniform(0.3, 1.5)
    modulation = 1 + 0.7 * rng.random() * synthesize_harmonics(phase_cycles, np.ones(1), rng)
    noise = create_colored_noise(sample_count, rng) * modulation * draw_log_uniform(rng, 0.05, 2)
    return synthesize_harmonics(phase_cycles, amplitudes, rng) + noise


def create_fan(sample_count: int, rng: Generator) -> Array:
    """Return stationary noise with a few tones that do not dominate it."""
    seconds = np.arange(sample_count) / RATE
    samples = create_colored_noise(sample_count, rng)
    for _ in range(rng.integers(1, 6)):
        tone = synthesize_harmonics(seconds * draw_log_uniform(rng, 45, 6000), np.ones(1), rng)
        samples += draw_log_uniform(rng, 0.03, 0.7) * tone
    return samples


def create_impact(rng: Generator, max_decay_seconds: float = 0.15) -> Array:
    """Return a noise burst with up to seven decaying resonances."""
    decay_seconds = draw_log_uniform(rng, 0.003, max_decay_seconds)
    seconds = np.arange(round(6 * decay_seconds * RATE / 256 + 1) * 256, dtype=np.float32) / RATE
    burst_seconds = min(decay_seconds, draw_log_uniform(rng, 0.002, 0.1))
    samples = create_colored_noise(len(seconds), rng) * np.exp(-seconds / burst_seconds)
    min_hz = draw_log_uniform(rng, 70, 2500)
    for _ in range(rng.integers(8)):
        resonance = np.sin(2 * np.pi * draw_log_uniform(rng, min_hz, 7800) * seconds)
        envelope = np.exp(-seconds / (decay_seconds * rng.uniform(0.3, 1)))
        samples += rng.random() * resonance * envelope
    return samples


def _scatter_events(
    events: list[Array], sample_count: int, events_per_second: float, rng: Generator
) -> Array:
    """Return `events` repeated at random times and gains, over weak colored noise."""
    samples = np.zeros(sample_count, np.float32)
    event_count = int(sample_count / RATE * events_per_second) + 1
    starts, gains = rng.integers(sample_count, size=event_count), 0.1 ** rng.random(event_count)
    for start, gain, index in zip(starts, gains, rng.choice(len(events), event_count), strict=True):
        event = events[index][: sample_count - start]
        samples[start : start + len(event)] += event * float(gain)
    noise_gain = draw_log_uniform(rng, 0.003, 0.5)
    return normalize_rms(samples) + noise_gain * create_colored_noise(sample_count, rng)


def create_clatter(sample_count: int, rng: Generator) -> Array:
    """Return dishes, keys or footsteps: a few objects, each struck repeatedly."""
    impacts = [create_impact(rng) for _ in range(rng.integers(1, 9))]
    return _scatter_events(impacts, sample_count, draw_log_uniform(rng, 1, 20), rng)


def create_applause(sample_count: int, rng: Generator) -> Array:
    """Return many short impacts, as of claps or raindrops."""
    impacts = [create_impact(rng, 0.012) for _ in range(rng.integers(3, 16))]
    return _scatter_events(impacts, sample_count, draw_log_uniform(rng, 5, 150), rng)


def create_granular_noise(noise: RecordingSet, sample_count: int, rng: Generator) -> Array:
    """Return short decaying excerpts of recordings, as new events."""
    grains = []
    for _ in range(rng.integers(2, 9)):
        length = round(draw_log_uniform(rng, 0.03, 0.8) * RATE)
        excerpt = noise.draw_excerpt(length, rng, draw_log_uniform(rng, 0.5, 2))
        grains.append(excerpt * np.linspace(1, 0, length, dtype=np.float32) ** rng.uniform(1, 5))
    return _scatter_events(grains, sample_count, draw_log_uniform(rng, 1, 15), rng)
