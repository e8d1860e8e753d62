"""The value range of each stream, and the envelope's companding and liftering."""

import math
from functools import lru_cache

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D
from vqspeech.config import ModelConfig
from vqspeech.dsp.bands import compute_cosine_basis, create_warped_bands
from vqspeech.dsp.scales import LOG_PER_DB, MAX_PITCH_HZ, MIN_PITCH_HZ, NEUTRAL_PITCH_HZ
from vqspeech.kernels import Struct, kernel, strict_kernel
from vqspeech.kernels.simd import (
    LANES,
    exp,
    load_partial,
    log,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store_partial,
)
from vqspeech.payload.predictor import BlockShape

_HEADROOM_DB = 30.0
_DECAY_DB_PER_SECOND = 5.0
# The points (Hz, dB relative to the talker's level) at which companding has unit slope. They follow
# the typical speech spectrum, but are higher at both ends, which matter less to intelligibility.
_COMPANDING_PIVOTS = (
    (0, 5),
    (150, -1),
    (300, -7),
    (500, -9),
    (1000, -21),
    (2000, -26),
    (3500, -30),
    (5000, -22),
)


class EnvelopeTransform(Struct):
    """The mapping between log spectra and the values that a stream codes."""

    lifter_basis: Float32_2D  # [2, bands]: unit vectors along a spectrum's mean and its tilt
    gain_weight: float
    tilt_weight: float
    companding: float
    companding_scales: Float32_1D  # [bands]; unused if `companding` is 0
    max_log_spectrum: float


def get_max_log_spectrum(config: ModelConfig) -> float:
    """Return the maximum value of a coded log spectrum."""
    return (config.floor_db + _HEADROOM_DB) * config.power * LOG_PER_DB


def get_envelope_shape(config: ModelConfig) -> BlockShape:
    decay = _DECAY_DB_PER_SECOND * config.block_seconds * config.power * LOG_PER_DB
    max_value = get_max_log_spectrum(config)
    if config.companding:
        max_scale = float(get_envelope_transform(config).companding_scales.max())
        max_value = max_scale * math.expm1(config.companding * max_value)
    return BlockShape(config.block_frames, config.bands, -max_value, max_value, decay)


def get_pitch_shape(config: ModelConfig) -> BlockShape:
    min_value, max_value = (math.log(hz / NEUTRAL_PITCH_HZ) for hz in (MIN_PITCH_HZ, MAX_PITCH_HZ))
    return BlockShape(config.block_frames, 1, min_value, max_value, 0.0)


@lru_cache(maxsize=16)
def get_envelope_transform(config: ModelConfig) -> EnvelopeTransform:
    weights = config.gain_weight, config.tilt_weight
    return _create_transform(config, config.bands, config.companding, *weights)


@lru_cache(maxsize=16)
def get_band_spectrum_transform(config: ModelConfig) -> EnvelopeTransform:
    """Return the transform of the enhancement layer's STFT band spectra, which has no lifter."""
    return _create_transform(config, config.detail_bands, config.detail_companding, 1.0, 1.0)


def _create_transform(
    config: ModelConfig, band_count: int, companding: float, gain_weight: float, tilt_weight: float
) -> EnvelopeTransform:
    basis = compute_cosine_basis(band_count, 1)
    centres_hz = create_warped_bands(band_count, config.warp).centres * config.sample_rate
    pivots_db = np.interp(centres_hz, *np.transpose(_COMPANDING_PIVOTS))
    pivots = (config.floor_db + pivots_db) * config.power * LOG_PER_DB
    return EnvelopeTransform(
        np.ascontiguousarray((basis / np.linalg.norm(basis, axis=0)).T, np.float32),
        gain_weight,
        tilt_weight,
        companding,
        (np.exp(-companding * pivots) / (companding or 1)).astype(np.float32),
        get_max_log_spectrum(config),
    )


@strict_kernel
def _apply_lifter(
    basis: Float32_2D, gain_scale: float, tilt_scale: float, frame: Float32_1D
) -> None:
    """Scale the mean and the tilt of the spectrum at the start of `frame`, in place."""
    band_count, gains, tilts = basis.shape[1], splat(0), splat(0)
    for k in range(0, band_count, LANES):
        values = load_partial(frame, k, band_count - k)
        gains = gains + values * load_partial(basis, (0, k), band_count - k)
        tilts = tilts + values * load_partial(basis, (1, k), band_count - k)
    gain, tilt = reduce_sum(gains) * (gain_scale - 1), reduce_sum(tilts) * (tilt_scale - 1)
    for k in range(0, band_count, LANES):
        count = band_count - k
        values = load_partial(frame, k, count) + gain * load_partial(basis, (0, k), count)
        store_partial(frame, k, count, values + tilt * load_partial(basis, (1, k), count))


@kernel
def apply_envelope_transform(transform: EnvelopeTransform, spectra: Float32_2D) -> None:
    """Compand and lifter `spectra` in place. Each row has one or more frames of log spectra.

    Companding expands the peaks, and compresses the valleys, where errors are less audible.
    """
    scales, basis = transform.companding_scales, transform.lifter_basis
    for row in range(len(spectra)):
        for start in range(0, spectra.shape[1], len(scales)):
            frame = spectra[row, start:]
            for k in range(0, len(scales) if transform.companding else 0, LANES):
                count = len(scales) - k
                values = exp(load_partial(frame, k, count) * transform.companding) - 1
                store_partial(frame, k, count, values * load_partial(scales, k, count))
            _apply_lifter(basis, transform.gain_weight, transform.tilt_weight, frame)


@strict_kernel
def invert_envelope_transform(transform: EnvelopeTransform, values: Float32_2D) -> None:
    """Invert `apply_envelope_transform` in place, and clip the log spectra to the coded range."""
    scales, basis = transform.companding_scales, transform.lifter_basis
    for row in range(len(values)):
        for start in range(0, values.shape[1], len(scales)):
            frame = values[row, start:]
            _apply_lifter(basis, 1 / transform.gain_weight, 1 / transform.tilt_weight, frame)
            for k in range(0, len(scales), LANES):
                count = len(scales) - k
                spectrum = maximum(load_partial(frame, k, count), 0)
                if transform.companding:
                    spectrum = log(1 + spectrum / load_partial(scales, k, count))
                    spectrum = spectrum * (1 / transform.companding)
                store_partial(frame, k, count, minimum(spectrum, transform.max_log_spectrum))


def transform_envelope(log_spectra: Array, config: ModelConfig) -> Float32:
    """Return the envelope stream's values for `log_spectra` [..., bands]."""
    values = np.array(log_spectra, np.float32, order="C")
    apply_envelope_transform(get_envelope_transform(config), values.reshape(-1, config.bands))
    return values


def inverse_transform_envelope(values: Array, config: ModelConfig) -> Float32:
    """Return the log spectra of the envelope stream's `values`, clipped to the coded range."""
    spectra = np.array(values, np.float32, order="C")
    invert_envelope_transform(get_envelope_transform(config), spectra.reshape(-1, config.bands))
    return spectra
