"""The quantization targets of the base layer, their perceptual weights, and the distortion."""

import math
from typing import NamedTuple

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer, convert_to_feature_buffer
from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D, Int32, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.parameters import Features, VoicingMode
from vqspeech.dsp.scales import LOG_PER_DB, NEUTRAL_PITCH_HZ
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import LANES, exp, iota, load_partial, reduce_sum, select_less, splat
from vqspeech.payload.side_info import COMFORT_NOISE_CODED_BLOCKS, find_run_end
from vqspeech.payload.stream import StreamModel
from vqspeech.payload.transform import get_max_log_spectrum, transform_envelope

# A frame's weight is its power raised to these exponents. Higher ones take bits from consonants.
_ENVELOPE_WEIGHT_EXPONENT, _PITCH_WEIGHT_EXPONENT = 0.12, 0.3
# The coded blocks of a background run set the spectrum of the whole run, so they weigh this much.
_COMFORT_NOISE_WEIGHT = 4.0


class Target(NamedTuple):
    """The values that a stream should reconstruct, and the weight of each frame's distortion."""

    values: Float32  # log domain, [blocks, frames, bands]
    weights: Float32  # [blocks, frames]


class TargetTables(Struct):
    """The settings of a config that the targets depend on."""

    power: float
    log_floor: float  # the log power of the talker's level, relative to the spectral floor
    companding: float
    max_log_spectrum: float


def build_target_tables(config: Config) -> TargetTables:
    log_floor = config.floor_db * LOG_PER_DB
    return TargetTables(config.power, log_floor, config.companding, get_max_log_spectrum(config))


@kernel
def clip_spectra(tables: TargetTables, spectra: Float32_2D, out: Float32_2D) -> None:
    """Write the log `spectra` [frames, bands] to `out`, clipped to the coded range."""
    max_value = np.float32(tables.max_log_spectrum)
    for frame in range(len(spectra)):
        for band in range(spectra.shape[1]):
            out[frame, band] = min(spectra[frame, band], max_value)


@kernel
def compute_weights(
    tables: TargetTables,
    spectra: Float32_2D,
    voicing: Float32_1D,
    loudness: Float32_1D,
    envelope: Float32_1D,
    pitch: Float32_1D,
) -> None:
    """Write the `loudness`, `envelope` and `pitch` weights of each of the clipped `spectra`.

    They are capped at 1, so that clicks get no more bits than speech.
    """
    band_count = spectra.shape[1]
    for frame in range(len(spectra)):
        total = splat(0)
        for k in range(0, band_count, LANES):
            powers = exp(load_partial(spectra, (frame, k), band_count - k))
            total = total + select_less(iota(), band_count - k, powers, 0)
        log_power = math.log(reduce_sum(total) / band_count) / tables.power
        log_power = min(log_power - tables.log_floor, 0.0)
        loudness[frame] = math.exp(_ENVELOPE_WEIGHT_EXPONENT * log_power)
        # Companding also emphasises loud frames, so the exponent is reduced to compensate.
        exponent = _ENVELOPE_WEIGHT_EXPONENT * (1 - 2 * tables.companding)
        envelope[frame] = math.exp(exponent * log_power)
        pitch[frame] = math.exp(_PITCH_WEIGHT_EXPONENT * log_power) * voicing[frame] ** 2


@kernel
def interpolate_log_pitch(features: FeatureBuffer, first_frame: int, out: Float32_2D) -> None:
    """Write the log pitch of the frames from `first_frame` on to `out` [frames, 1].

    Unvoiced frames have zero weight, so their pitch is free; interpolation keeps it smooth.
    """
    start, previous = 0, 0.0
    for frame in range(len(out)):
        if features.voiced[first_frame + frame]:
            value = math.log(features.pitch_hz[first_frame + frame] / NEUTRAL_PITCH_HZ)
            slope = (value - previous) / (frame + 1 - start) if start else 0.0
            for row in range(start, frame + 1):
                out[row, 0] = value - slope * (frame - row)
            start, previous = frame + 1, value
    for row in range(start, len(out)):
        out[row, 0] = previous


@kernel
def _replace_with_mean(values: Float32_2D) -> None:
    for band in range(values.shape[1]):
        total = 0.0
        for frame in range(len(values)):
            total += values[frame, band]
        for frame in range(len(values)):
            values[frame, band] = total / len(values)


@kernel
def mask_targets(
    modes: Int32_1D, envelope: Float32_2D, envelope_weights: Float32_1D, pitch_weights: Float32_1D
) -> None:
    """Give zero weight to the values that the voicing `modes` [blocks] override."""
    block_frames, block = len(envelope) // len(modes), 0
    while block < len(modes):
        end_block = find_run_end(modes, block, modes[block])
        start, end = block * block_frames, end_block * block_frames
        if modes[block] > VoicingMode.VOICED:
            clear_array(pitch_weights[start:end])
        if modes[block] == VoicingMode.BACKGROUND:
            _replace_with_mean(envelope[start:end])
            coded_end = start + COMFORT_NOISE_CODED_BLOCKS * block_frames
            for frame in range(start, end):
                envelope_weights[frame] *= _COMFORT_NOISE_WEIGHT if frame < coded_end else 0
        block = end_block


def clip_to_blocks(spectra: Float32, config: Config) -> Float32:
    """Return the log `spectra` [frames, bands] as blocks, clipped to the coded range."""
    out = np.empty(spectra.shape, np.float32)
    clip_spectra(build_target_tables(config), np.ascontiguousarray(spectra, np.float32), out)
    return out.reshape(-1, config.block_frames, spectra.shape[1])


def compute_target_spectra(features: Features) -> Float32:
    """Return the log spectra [blocks, frames, bands] of `features`, clipped to the coded range."""
    return clip_to_blocks(features.log_spectra, features.config)


def _compute_all_weights(features: Features, spectra: Float32) -> Float32:
    """Return the results of `compute_weights` as [3, blocks, frames]."""
    weights = np.empty((3, len(features)), np.float32)
    voicing = np.ascontiguousarray(features.voicing, np.float32)
    rows = spectra.reshape(-1, spectra.shape[2])
    compute_weights(build_target_tables(features.config), rows, voicing, *weights)
    return weights.reshape(3, *spectra.shape[:2])


def compute_loudness_weights(features: Features) -> Float32:
    """Return the loudness weights [blocks, frames] of `features`."""
    return _compute_all_weights(features, compute_target_spectra(features))[0]


def compute_targets(features: Features) -> tuple[Target, Target]:
    """Return the envelope and pitch targets of `features`."""
    spectra, log_pitch = compute_target_spectra(features), np.empty((len(features), 1), np.float32)
    _, envelope_weights, pitch_weights = _compute_all_weights(features, spectra)
    interpolate_log_pitch(convert_to_feature_buffer(features), 0, log_pitch)
    return (
        Target(transform_envelope(spectra, features.config), envelope_weights),
        Target(log_pitch.reshape(*pitch_weights.shape, 1), pitch_weights),
    )


def compute_itakura_saito(log_ratios: Array) -> Array:
    """Return each spectrum's distortion from `log_ratios` [..., bands], log(target / decoded)."""
    return (np.exp(log_ratios) - log_ratios - 1).mean(axis=-1)


def get_stage_contribution(model: StreamModel, indices: Int32, stage: int) -> Float32:
    """Return the log spectra [blocks, frames × bands] that `stage` adds, 0 where it is not sent."""
    rows = model.stage_offsets[stage] + indices[:, stage]
    return model.codeword_log_spectra[rows, : model.shape.size] * (indices[:, stage, None] >= 0)
