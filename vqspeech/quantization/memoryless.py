"""Quantization without prediction, whose indices serve as the tokens of a sequence model.

Three choices make the indices stable. The recording is scaled to a fixed level, so its gain has no
effect. Each block is quantized alone, so a change does not propagate. The search is greedy, so a
stage does not depend on the number of stages after it.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from vqspeech.arrays import Float32, Int32
from vqspeech.dsp.bands import compute_cosine_basis
from vqspeech.dsp.parameters import EncoderFeatures
from vqspeech.dsp.scales import LEVEL_COUNT, LEVEL_STEP_DB, LOG_PER_DB, LOWEST_LEVEL_DB
from vqspeech.kernels.matmul import matmul, pack_matrix
from vqspeech.mce.distortions import ItakuraSaito
from vqspeech.mce.search import classify_rows
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.side_info import SideInfo
from vqspeech.payload.stream import StreamModel
from vqspeech.payload.variable_rate import VariableRateModel
from vqspeech.quantization.enhancement import compute_enhancement_targets
from vqspeech.quantization.targets import Target, compute_loudness_weights, compute_targets

# The level to which every recording is scaled: −21 dBFS in loud syllables.
NOMINAL_LEVEL = 33
# The pitch index of a block that has no voiced frame.
UNVOICED_INDEX = 0

_NOMINAL_LEVEL_DB = LOWEST_LEVEL_DB + LEVEL_STEP_DB * NOMINAL_LEVEL
# A quieter recording is probably background noise, so its gain is no higher than at this level.
_MIN_LEVEL_DB = -54.0
# The level is measured in windows of this length. Power counts only if it lasts this many windows.
_LEVEL_WINDOW_SECONDS, _SUSTAINED_WINDOWS = 0.02, 3
# The level of `analysis/level.py` exceeds the power-weighted mean by about this much.
_LEVEL_OFFSET_DB = 3.0
_POWER_EPSILON = 1e-30
# The weight of an unvoiced frame's interpolated pitch, relative to the block's highest weight.
_MIN_PITCH_WEIGHT = 0.02


def measure_level_db(samples: Float32, sample_rate: int) -> float:
    """Return the speech level of mono `samples` in dBFS, which is at least `_MIN_LEVEL_DB`.

    It is a power-weighted mean, so that it ignores pauses and is continuous in the samples.
    """
    length = min(round(_LEVEL_WINDOW_SECONDS * sample_rate), len(samples))
    if not length:
        return _MIN_LEVEL_DB
    powers = samples[: len(samples) // length * length].reshape(-1, length).var(axis=1)
    runs = np.lib.stride_tricks.sliding_window_view(powers, min(_SUSTAINED_WINDOWS, len(powers)))
    powers = runs.min(axis=1).astype(np.float64) + _POWER_EPSILON
    level_db = np.average(np.log(powers), weights=powers) / LOG_PER_DB + _LEVEL_OFFSET_DB
    return max(float(level_db), _MIN_LEVEL_DB)


def normalize_level(samples: Float32, sample_rate: int) -> tuple[Float32, int]:
    """Return mono `samples` scaled to `NOMINAL_LEVEL`, and the level nearest to their own."""
    level_db = measure_level_db(samples, sample_rate)
    level = min(round((level_db - LOWEST_LEVEL_DB) / LEVEL_STEP_DB), LEVEL_COUNT - 1)
    return samples * np.float32(10 ** ((_NOMINAL_LEVEL_DB - level_db) / 20)), level


def convert_to_nominal_level(features: EncoderFeatures, gain_db: float = 0.0) -> EncoderFeatures:
    """Return `features`, amplified by `gain_db`, with their spectra relative to `NOMINAL_LEVEL`."""
    power, level_steps = np.float32(features.config.power), features.levels[:, None] - NOMINAL_LEVEL
    scales = np.exp((level_steps * LEVEL_STEP_DB + gain_db) * LOG_PER_DB, dtype=np.float32)

    def convert_spectra(spectra: Float32) -> Float32:
        return power * np.log1p(np.expm1(spectra / power) * scales)

    stft_spectra = features.stft_spectra
    return replace(
        features,
        log_spectra=convert_spectra(features.log_spectra),
        stft_spectra=None if stft_spectra is None else convert_spectra(stft_spectra),
        levels=np.full_like(features.levels, NOMINAL_LEVEL),
    )


def compute_base_targets(features: EncoderFeatures) -> tuple[Target, Target]:
    """Return the envelope and pitch targets. Only an unvoiced block has pitch weights of 0."""
    envelope, (log_pitch, weights) = compute_targets(features)
    min_weights = np.float32(_MIN_PITCH_WEIGHT) * weights.max(axis=1, keepdims=True)
    return envelope, Target(log_pitch, np.maximum(weights, min_weights))


def compute_rows(target: Target, order: int) -> Float32:
    """Return each block's frame weights, followed by each frame's weighted autocorrelations."""
    values, weights = target
    band_count = values.shape[2]
    lags = matmul(np.exp(values).reshape(-1, band_count), _get_lag_basis(band_count, order))
    weighted = lags[:, : order + 1] * weights.reshape(-1, 1)
    return np.concatenate([weights, weighted.reshape(len(weights), -1)], axis=1)


class Stage(NamedTuple):
    """One stage's codewords, as the multipliers of rule (12) and as log spectra."""

    order: int
    multipliers: Float32  # [codewords, frames + frames × (order + 1)]
    log_spectra: Float32  # [codewords, frames, bands]

    @classmethod
    def from_codewords(cls, codewords: Codewords, band_count: int) -> Self:
        reflections = codewords.reflections.astype(np.float64)
        multipliers = ItakuraSaito().compute_multipliers(
            reflections, codewords.log_gains.astype(np.float64)
        )
        log_spectra = codewords.compute_log_spectra(band_count)
        return cls(reflections.shape[-1], multipliers.astype(np.float32), log_spectra)

    def quantize(self, target: Target, first_index: int = 0) -> tuple[Int32, Target]:
        """Return each block's best codeword from `first_index` on, and the residual target."""
        rows, multipliers = compute_rows(target, self.order), self.multipliers[first_index:]
        indices = first_index + classify_rows(rows, np.zeros(len(multipliers)), multipliers)
        return indices, Target(target.values - self.log_spectra[indices], target.weights)


def quantize_stream(target: Target, model: StreamModel, stage_count: int) -> Int32:
    """Return the indices [blocks, `stage_count`] of `target`, selecting one stage at a time."""
    indices = np.empty((len(target.values), stage_count), np.int32)
    for column, stage in enumerate(_get_stages(model)[:stage_count]):
        indices[:, column], target = stage.quantize(target)
    return indices


def quantize_base_layer(
    features: EncoderFeatures, model: VariableRateModel, stage_count: int
) -> tuple[Int32, Int32]:
    """Return the indices of the envelope [blocks, `stage_count`] and of the pitch [blocks, 1]."""
    envelope, pitch = compute_base_targets(features)
    pitch_indices, _ = _get_stages(model.pitch)[0].quantize(pitch, UNVOICED_INDEX + 1)
    pitch_indices[~pitch.weights.any(axis=1)] = UNVOICED_INDEX
    return quantize_stream(envelope, model.envelope, stage_count), pitch_indices[:, None]


def quantize_layers(
    features: EncoderFeatures, model: VariableRateModel, stage_counts: list[int]
) -> list[Int32]:
    """Return the indices [blocks, stages] of the streams of `model`, given their `stage_counts`."""
    envelope_count, pitch_count, *enhancement_counts = stage_counts
    envelope, pitch = quantize_base_layer(features, model, envelope_count)
    indices = [envelope, pitch[:, :pitch_count]]
    if model.enhancement and any(enhancement_counts):
        blocks = model.reconstruct_base_layer(create_side_info(len(pitch)), *indices)
        weights = compute_loudness_weights(features)
        targets = compute_enhancement_targets(
            features, blocks, model.enhancement.predictor, weights
        )
        indices += map(quantize_stream, targets, model.enhancement.streams, enhancement_counts)
    return indices


def create_side_info(block_count: int) -> SideInfo:
    """Return the fixed side information: the nominal level, no voicing modes and no low cut."""
    levels = np.full(block_count, NOMINAL_LEVEL, np.int32)
    return SideInfo(levels, np.zeros_like(levels), low_shelf=0, rate_class=0)


@lru_cache(maxsize=8)
def _get_lag_basis(band_count: int, order: int) -> Float32:
    return pack_matrix(compute_cosine_basis(band_count, order) / band_count)


@lru_cache(maxsize=8)
def _get_stages(model: StreamModel) -> list[Stage]:
    return [Stage.from_codewords(codewords, model.shape.band_count) for codewords in model.stages]
