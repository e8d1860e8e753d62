"""Pitch, time and envelope modification of features, as input to `synthesize`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.analysis.feature_validation import check_column, check_features
from vqspeech.analysis.frontend import EditableFeatures
from vqspeech.arrays import Array, Float32
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import Features
from vqspeech.dsp.scales import LOG_PER_DB
from vqspeech.dsp.stft import convert_to_log_spectra
from vqspeech.errors import VQSpeechError
from vqspeech.mce.lpc import (
    MAX_REFLECTION,
    levinson,
    reflections_to_autocorrelations,
    reflections_to_lpc,
)
from vqspeech.mce.lpc_conversions import lpc_to_reflections
from vqspeech.mce.validation import check_array
from vqspeech.study.validation import check_output_length
from vqspeech.utils.validation import check_number

MAX_SEMITONES, MAX_STRETCH_FACTOR = 48, 100
# Each band averages this many frequencies, so that a sharp peak between centres keeps its power.
_POINTS_PER_BAND = 8
_BATCH_FRAMES = 256


def shift_pitch(features: Features, semitones: float) -> Features:
    """Return `features` with the pitch shifted by `semitones`, keeping formants and timing."""
    features = check_features(features)
    ratio = 2 ** (check_number("semitones", semitones, -MAX_SEMITONES, MAX_SEMITONES) / 12)
    return replace(features, pitch_hz=features.pitch_hz * ratio, samples=None)


def stretch(features: Features, factor: float) -> Features:
    """Return `features` with the duration multiplied by `factor`, keeping pitch and formants."""
    features = apply_autocorrelation_edits(features)
    factor = check_number("factor", factor, 1 / MAX_STRETCH_FACTOR, MAX_STRETCH_FACTOR)
    frame_count = round(len(features) * factor)
    check_output_length(frame_count * features.config.frame_samples, features.config)
    positions = np.clip((np.arange(frame_count) + 0.5) / factor - 0.5, 0, len(features) - 1)
    nearest = np.rint(positions).astype(int)
    neighbour = nearest + np.sign(positions - nearest).astype(int)
    weights = np.abs(positions - nearest).astype(np.float32)

    def interpolate_frames(values: Array, weights: Float32) -> Array:
        # A neighbour of weight 0 is not read, since it may be NaN.
        neighbour_values = values[np.where(weights > 0, neighbour, nearest)]
        return values[nearest] + ((neighbour_values - values[nearest]).T * weights).T

    stretched = replace(features, samples=None)[nearest]
    # An unvoiced frame has no pitch to interpolate, and each spectrum is relative to its own level.
    both_voiced = features.voiced[nearest] & features.voiced[neighbour]
    same_level = features.levels[nearest] == features.levels[neighbour]
    autocorrelations = features.autocorrelations
    if autocorrelations is not None:
        autocorrelations = interpolate_frames(autocorrelations, weights)
    return _commit_edits(
        stretched,
        log_spectra=interpolate_frames(features.log_spectra, weights * same_level),
        power_db=interpolate_frames(features.power_db, weights),
        pitch_hz=interpolate_frames(features.pitch_hz, weights * both_voiced),
        autocorrelations=autocorrelations,
    )


def join(parts: Iterable[Features]) -> Features:
    """Concatenate `parts`, which may be edited and must have the same front end."""
    checked = list(map(check_features, parts))
    if not checked or not all(
        each.config.has_same_front_end(checked[0].config) for each in checked
    ):
        raise VQSpeechError("`parts` must be one or more features of one config")
    if any(each.samples is None for each in checked):
        checked = [replace(each, samples=None) for each in checked]
    return Features.join(checked)


def with_lpc(features: Features, lpc: ArrayLike) -> Features:
    """Return `features` with the envelope of the stable filters 1/A in `lpc` [frames, order + 1].

    The order is arbitrary, and pitch and power are unchanged. Like `features.lpc`, the filters
    describe the signal after the config's pre-emphasis.
    """
    features = check_features(features)
    config, filters = features.config, check_array("lpc", lpc, (len(features), None))
    if filters.shape[1] > config.frame_samples:
        raise VQSpeechError(f"lpc must be frames × (order + 1), not of shape {filters.shape}")
    reflections = lpc_to_reflections(filters)
    log_power = check_column(features, "power_db") * LOG_PER_DB
    log_gains = log_power + np.log1p(-np.square(reflections)).sum(axis=1)
    # Trailing reflection coefficients of 0 extend the autocorrelations to the config's order.
    padded = np.pad(reflections, ((0, 0), (0, max(config.order - reflections.shape[1], 0))))
    autocorrelations = reflections_to_autocorrelations(padded, log_gains)[:, : config.order + 1]
    spectra = _compute_log_spectra(filters, features)
    return _commit_edits(features, log_spectra=spectra, autocorrelations=autocorrelations)


def apply_autocorrelation_edits(features: Features) -> Features:
    """Validate `features`, and recompute `log_spectra` where `autocorrelations` were edited."""
    features = check_features(features)
    if not isinstance(features, EditableFeatures):
        return features
    current, original = features.autocorrelations, features.original_autocorrelations
    if current is None or original is None:
        return features
    if original.shape != current.shape:
        raise VQSpeechError(
            "the arrays were replaced with a different number of frames: index the features instead"
        )
    if not len(edited := np.flatnonzero((current != original).any(axis=1))):
        return features
    reflections, energies = levinson(current[edited])
    if len(invalid := edited[(energies <= 0) | (abs(reflections) >= MAX_REFLECTION).any(axis=1)]):
        raise VQSpeechError(
            f"features.autocorrelations[{invalid[0]}] corresponds to no spectrum: "
            "its Toeplitz matrix must be positive definite"
        )
    spectra = features.log_spectra.copy()
    spectra[edited] = _compute_log_spectra(reflections_to_lpc(reflections), features[edited])
    return _commit_edits(features, log_spectra=spectra)


def _commit_edits(features: Features, **changes: Any) -> Features:
    """Apply `changes`, drop the samples, and mark the autocorrelations as matching the spectra."""
    changed = replace(features, **changes, samples=None)
    if isinstance(changed, EditableFeatures) and changed.autocorrelations is not None:
        return replace(changed, original_autocorrelations=changed.autocorrelations.copy())
    return changed


def _compute_log_spectra(lpc: Array, features: Features) -> Float32:
    """Return the log spectra [frames, bands] of the filters `lpc`, at each frame's power."""
    powers = np.exp(check_column(features, "power_db") * LOG_PER_DB).astype(np.float32)
    densities = _compute_normalized_spectra(lpc, features) * powers[:, None]
    return convert_to_log_spectra(densities, features.levels, features.config)


def _compute_normalized_spectra(lpc: Array, features: Features) -> Float32:
    """Return the mean of 1 / |A|² in each band [frames, bands], scaled to unit power."""
    bands = get_band_grid(features.config)
    point_count = _POINTS_PER_BAND if features.config.bands else 1
    positions = (np.arange(bands.count * point_count) + 0.5) / point_count
    frequencies = np.interp(positions, np.arange(bands.count + 1), bands.edges)
    basis = np.exp(-2j * np.pi * np.outer(np.arange(lpc.shape[1]), frequencies))
    spectra = np.empty((len(lpc), bands.count), np.float32)
    for start in range(0, len(lpc), _BATCH_FRAMES):
        batch = lpc[start : start + _BATCH_FRAMES]
        inverse_spectra = np.square(batch @ basis.real) + np.square(batch @ basis.imag)
        means = (1 / inverse_spectra).reshape(len(batch), bands.count, point_count).mean(axis=2)
        spectra[start : start + _BATCH_FRAMES] = means / (means @ bands.width_fractions)[:, None]
    return spectra
