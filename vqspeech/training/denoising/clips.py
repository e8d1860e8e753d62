"""An endless supply of augmented voice, noise and tonal clips, made in worker processes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import soxr
from numpy.random import Generator
from torch.utils.data import Dataset

from vqspeech.analysis.denoising.features import TRAINING_HOP
from vqspeech.analysis.denoising.features import TRAINING_RATE as RATE
from vqspeech.arrays import Array, Float32
from vqspeech.training.augmentation import add_reverberation, convert_to_whisper
from vqspeech.training.denoising import noises, tonal_sounds, vocalizations
from vqspeech.training.denoising.signals import RecordingSet, draw_log_uniform, normalize_rms

# 7.2 s, which is several times the network's longest time constant.
CLIP_FRAMES = 480
CLIP_SAMPLES = CLIP_FRAMES * TRAINING_HOP
_MIN_SECTION_SAMPLES = RATE // 2
_VOCALIZATION_PROBABILITIES = {
    vocalizations.SINGING: 0.03,
    vocalizations.CRYING: 0.035,
    vocalizations.LAUGHTER: 0.08,
    vocalizations.COUGHING: 0.025,
    None: 0.83,
}

Choice = TypeVar("Choice")


def _draw_choice(probabilities: Mapping[Choice, float], rng: Generator) -> Choice:
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


@dataclass(frozen=True)
class ClipDataset(Dataset[tuple[Float32, ...]]):
    """Item n holds voice, noise and tonal clips of unit power, determined by `seed` and n.

    `clip_counts` gives the number of each kind in an item.
    """

    speech: RecordingSet
    noise: RecordingSet
    music: RecordingSet | None
    clip_counts: tuple[int, ...]
    seed: int

    def __getitem__(self, index: int) -> tuple[Float32, ...]:
        rng = np.random.default_rng([self.seed, index])
        factories = self._create_voice_clip, self._create_noise_clip, self._create_tonal_clip
        return tuple(
            np.stack([create_clip(rng) for _ in range(count)])
            for create_clip, count in zip(factories, self.clip_counts, strict=True)
        )

    def _create_voice_section(self, sample_count: int, rng: Generator) -> Float32:
        # Small changes of speed give other adults, and large ones children and shouts.
        log_speed = rng.triangular(-0.2, 0, 0.2) if rng.random() < 0.93 else rng.uniform(-0.3, 0.65)
        samples = self.speech.draw_excerpt(sample_count, rng, np.exp(log_speed))
        if style := _draw_choice(_VOCALIZATION_PROBABILITIES, rng):
            samples = vocalizations.create_vocalization(style, samples, rng)
        elif rng.random() < 0.16:
            samples = convert_to_whisper(samples, RATE, rng)
        elif rng.random() < 0.03:
            samples += draw_log_uniform(rng, 0.4, 1) * self.speech.draw_excerpt(sample_count, rng)
        if rng.random() < 0.07:
            # At a low sample rate, the distortion aliases among the harmonics.
            rate = RATE // int(rng.integers(1, 3))
            limit = np.abs(samples).max() * draw_log_uniform(rng, 0.03, 0.6)
            clipped = np.clip(soxr.resample(samples, RATE, rate), -limit, limit)
            samples = np.resize(soxr.resample(clipped, rate, RATE), sample_count)
        return normalize_rms(samples)

    def _create_voice_clip(self, rng: Generator) -> Float32:
        """Return up to three talkers in turn, with pauses and at different levels."""
        samples = np.zeros(CLIP_SAMPLES, np.float32)
        turns = np.sort(rng.integers(CLIP_SAMPLES, size=rng.choice([0, 0, 0, 0, 1, 1, 2])))
        for start, end in pairwise([0, *turns, CLIP_SAMPLES]):
            start += int(draw_log_uniform(rng, 0.1, 2) * RATE) * (rng.random() < 0.3)
            if end - start >= _MIN_SECTION_SAMPLES:
                gain_db = rng.uniform(-28, 0) if rng.random() < 0.15 else rng.normal(0, 2)
                # Normalizing a short section alone would amplify a pause to the level of speech.
                section = self._create_voice_section(CLIP_SAMPLES, rng)[: end - start]
                samples[start:end] = section * 10 ** (gain_db / 20)
        return normalize_rms(
            add_reverberation(samples, RATE, rng) if rng.random() < 0.18 else samples
        )

    def _create_noise_clip(self, rng: Generator) -> Float32:
        probabilities: dict[Callable[[int, Generator], Array], float] = {
            partial(noises.create_recorded_noise, self.noise): 0.57,
            partial(noises.create_granular_noise, self.noise): 0.07,
            partial(noises.create_babble, self.speech): 0.11,
            noises.create_clatter: 0.07,
            noises.create_applause: 0.04,
            noises.create_wind: 0.08,
            noises.create_engine: 0.03,
            noises.create_fan: 0.03,
        }
        return _create_clip(probabilities, rng)

    def _create_tonal_clip(self, rng: Generator) -> Float32:
        probabilities: dict[Callable[[int, Generator], Array], float] = {
            tonal_sounds.create_alarm: 0.33,
            tonal_sounds.create_bell: 0.12,
            tonal_sounds.create_synthetic_music: 0.12 if self.music else 0.55,
        }
        if self.music:
            probabilities[partial(tonal_sounds.create_recorded_music, self.music)] = 0.43
        return _create_clip(probabilities, rng)


def _create_clip(
    probabilities: Mapping[Callable[[int, Generator], Array], float], rng: Generator
) -> Float32:
    """Return the output of one factory, reverberated up to twice."""
    samples = normalize_rms(_draw_choice(probabilities, rng)(CLIP_SAMPLES, rng))
    for _ in range(rng.choice(3, p=[0.65, 0.25, 0.1])):
        samples = add_reverberation(samples, RATE, rng)
    return normalize_rms(samples)
