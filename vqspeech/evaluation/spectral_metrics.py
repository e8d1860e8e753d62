"""Frame-level analysis for the spectral, level and pitch metrics.

The LPC analysis and the pitch tracker (YIN) are independent of the codec's own, so that
the metrics are not biased towards the codec.
"""

from dataclasses import dataclass
from functools import cache
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, signal

from vqspeech.arrays import Array, Float32, Float64
from vqspeech.audio import resample
from vqspeech.evaluation.yin import estimate_pitch
from vqspeech.mce.lpc import levinson, multipliers

HOP_MS = 10
WINDOW_MS = 25
FFT_SIZE = 512
# Relative to the frame's power. It keeps the LPC filter of a pure tone stable.
WHITE_NOISE_CORRECTION = 1e-6
POWER_FLOOR = 1e-14
# The speech level is the power of the 20th loudest frame, so that a click does not determine it.
SPEECH_LEVEL_RANK = 20
SPEECH_RANGE_DB = 35.0
SILENCE_DB = -85.0
# A frame that is decoded as digital silence would otherwise have an unbounded error.
MAX_LEVEL_ERROR_DB = 40.0

# The low harmonics determine the pitch, and YIN's run time grows with the sample rate.
PITCH_SAMPLE_RATE = 4000
_PITCH_FRAME_SAMPLES = 192
_PITCH_HOP_SAMPLES = PITCH_SAMPLE_RATE * HOP_MS // 1000
# A median filter of this length removes YIN's isolated octave errors.
_PITCH_MEDIAN_FRAMES = 5
# A frame between the thresholds is unclassified, so that noise near either is no voicing error.
_VOICED_CORRELATION, _UNVOICED_CORRELATION = 0.7, 0.5
# Low-frequency noise is correlated at every short lag, and would be classified as voiced.
_HIGHPASS_FILTER = signal.butter(3, 80, "highpass", fs=PITCH_SAMPLE_RATE)


@dataclass(frozen=True)
class FrameDistortions:
    """Per-frame distortions. The two spectral ones compare gain-normalized LPC spectra."""

    itakura_saito: Float64
    log_spectral_db: Float64
    level_error_db: Float64


class PitchContour(NamedTuple):
    """Per-frame pitch in Hz, and two voicing masks. An ambiguous frame is in neither mask."""

    hz: Array
    voiced: Array
    unvoiced: Array


def extract_frames(samples: Float32, sample_rate: int, mask: Array | EllipsisType = ...) -> Float64:
    """Return the frames that `mask` selects, with shape (frames, window length).

    Each has its DC removed and a unit-energy Hamming window applied, so its squares sum to its
    power.
    """
    length = sample_rate * WINDOW_MS // 1000
    if len(samples) < length:
        return np.zeros((0, length))
    hop_length = sample_rate * HOP_MS // 1000
    frames = sliding_window_view(samples, length)[::hop_length][mask].astype(np.float64)
    frames -= frames.mean(axis=1, keepdims=True)
    window = np.hamming(length)
    frames *= window / np.linalg.norm(window)
    return frames


def compute_power_db(frames: Float64) -> Float64:
    """Return the power in dB of each of the windowed `frames`."""
    return 10 * np.log10(np.einsum("nk,nk->n", frames, frames) + POWER_FLOOR)


def compute_speech_threshold_db(frame_powers_db: Array) -> float:
    """Return the power in dB above which a frame of this recording is classified as speech."""
    loudest = np.sort(frame_powers_db)[-SPEECH_LEVEL_RANK:]
    return max(SILENCE_DB, loudest[0] - SPEECH_RANGE_DB) if len(loudest) else SILENCE_DB


def compute_frame_distortions(
    reference: Float64, degraded: Float64, sample_rate: int
) -> FrameDistortions:
    """Compare two arrays of windowed frames by their LPC spectra, of order 10 at 8 kHz."""
    order = sample_rate // 1000 + 2
    autocorrelations = [compute_autocorrelations(frames, order) for frames in (degraded, reference)]
    ratio = np.divide(*_compute_inverse_spectra(np.stack(autocorrelations)), dtype=np.float32)
    log_ratio = np.log(ratio)
    return FrameDistortions(
        itakura_saito=_average_over_frequency(ratio - log_ratio - 1),
        log_spectral_db=10 / np.log(10) * np.sqrt(_average_over_frequency(log_ratio**2)),
        level_error_db=np.minimum(
            np.abs(compute_power_db(reference) - compute_power_db(degraded)), MAX_LEVEL_ERROR_DB
        ),
    )


def compute_autocorrelations(frames: Float64, order: int) -> Float64:
    """Return lags 0 to `order` of each of the windowed `frames`, with white-noise correction."""
    length = frames.shape[1]
    lags = [np.vecdot(frames[:, lag:], frames[:, : length - lag]) for lag in range(order + 1)]
    lags[0] += WHITE_NOISE_CORRECTION * lags[0] + POWER_FLOOR
    return np.stack(lags, axis=1)


def _compute_inverse_spectra(autocorrelations: Float64) -> Float64:
    """Return |A|² of each frame's LPC polynomial A, from DC to the Nyquist frequency."""
    cosine_basis = _build_cosine_basis(autocorrelations.shape[-1] - 1)
    return multipliers(levinson(autocorrelations)[0], 0)[1] @ cosine_basis


@cache
def _build_cosine_basis(order: int) -> Float64:
    return np.cos(np.outer(np.arange(order + 1), np.linspace(0, np.pi, FFT_SIZE // 2 + 1)))


def _average_over_frequency(half_spectra: Array) -> Float64:
    """Return the mean of each two-sided spectrum, given its bins from DC to Nyquist."""
    edge_bins = half_spectra[:, 0] + half_spectra[:, -1]
    return (2 * half_spectra.sum(axis=1, dtype=np.float64) - edge_bins) / FFT_SIZE


def track_pitch(samples: Float32, sample_rate: int, frame_count: int) -> PitchContour:
    """Return the pitch and voicing at the centre of each frame of `extract_frames`."""
    lowband = resample(samples - samples.mean(), sample_rate, PITCH_SAMPLE_RATE)
    lowband = signal.lfilter(*_HIGHPASS_FILTER, lowband).astype(np.float32)
    left_padding = (_PITCH_FRAME_SAMPLES - PITCH_SAMPLE_RATE * WINDOW_MS // 1000) // 2
    length = (frame_count - 1) * _PITCH_HOP_SAMPLES + _PITCH_FRAME_SAMPLES
    lowband = np.pad(lowband, (left_padding, _PITCH_FRAME_SAMPLES))[:length]
    hz = estimate_pitch(lowband, PITCH_SAMPLE_RATE, _PITCH_FRAME_SAMPLES, _PITCH_HOP_SAMPLES)
    hz = ndimage.median_filter(hz, _PITCH_MEDIAN_FRAMES)
    # YIN assigns a pitch to every frame, so voicing needs a separate test.
    periodicity = _compute_periodicity(lowband, np.rint(PITCH_SAMPLE_RATE / hz).astype(int))
    return PitchContour(hz, periodicity > _VOICED_CORRELATION, periodicity < _UNVOICED_CORRELATION)


def _compute_periodicity(samples: Float32, periods: Array) -> Array:
    """Return the normalized correlation at each frame's centre, at a lag of `periods` samples."""
    window_length = _PITCH_FRAME_SAMPLES // 2
    windows = sliding_window_view(samples, window_length)
    starts = np.arange(len(periods)) * _PITCH_HOP_SAMPLES + (window_length - periods) // 2
    earlier, later = windows[starts].astype(np.float64), windows[starts + periods]
    norms = np.linalg.norm(earlier, axis=1) * np.linalg.norm(later, axis=1)
    return np.einsum("nk,nk->n", earlier, later) / (norms + np.finfo(float).tiny)
