"""STOI (Taal et al., 2011), ESTOI (Jensen and Taal, 2016) and PESQ, with input checks.

STOI and ESTOI use pystoi's constants and resampler, and equal its scores. They are computed here
in one pass, because pystoi computes each separately with a Python loop, several times slower.
"""

from functools import cache
from importlib.util import find_spec

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pystoi.stoi import BETA, DYN_RANGE, FS, N_FRAME, NFFT, NUMBAND, OBM, N
from pystoi.utils import EPS, resample_oct
from scipy import fft

from vqspeech.arrays import Array, Float32, Float64
from vqspeech.evaluation.envelope_correlation import compute_mean_correlations
from vqspeech.evaluation.metrics import PESQ_MODES
from vqspeech.evaluation.pesq_worker import run_pesq

# PESQ overflows a buffer at 50 utterances, and an utterance with its pause lasts at least 0.39 s.
PESQ_MAX_SECONDS = 18
NO_UTTERANCE_REASON = "PESQ finds no utterance"
# Relative to the reference's peak, and far below the noise floor of any recording.
DITHER_AMPLITUDE = 1e-7

_HOP_LENGTH = N_FRAME // 2
_WINDOW = np.hanning(N_FRAME + 2)[1:-1]
_CLIP_RATIO = 1 + 10 ** (-BETA / 20)
# A block must exceed the half-length of the resampling filter, which is at most 4.6 ms.
_RESAMPLER_BLOCKS_PER_SECOND = 200


class MetricUnavailableError(Exception):
    """The metric is undefined for this input. The message is the reason shown in the report."""


def add_dither(degraded: Float32, reference: Float32) -> Float64:
    """Return `degraded` plus faint fixed noise, since digital silence causes division by zero."""
    noise = np.random.default_rng(0).standard_normal(len(degraded))
    return degraded + DITHER_AMPLITUDE * float(np.abs(reference).max()) * noise


def compute_pesq(reference: Float32, degraded: Float32, sample_rate: int) -> float:
    """Return the MOS-LQO by P.862.1 at 8 kHz, or by P.862.2 at 16 kHz.

    The signals must not be longer than `PESQ_MAX_SECONDS`.
    """
    if not find_spec("pesq"):
        raise MetricUnavailableError("the `pesq` extra is not installed")
    dithered = add_dither(degraded, reference)
    if (score := run_pesq(sample_rate, reference, dithered, PESQ_MODES[sample_rate])) is None:
        raise MetricUnavailableError(NO_UTTERANCE_REASON)
    return score


class StoiScorer:
    """Computes STOI and ESTOI against `reference`, which is analysed once."""

    def __init__(self, reference: Float32, sample_rate: int) -> None:
        self._reference, self._sample_rate = reference, sample_rate
        self._is_speech, self._envelopes = np.zeros(0, bool), None
        if len(samples := _resample_for_stoi(reference, sample_rate)) > N_FRAME:
            frames = _extract_frames(samples)
            levels_db = 20 * np.log10(np.linalg.norm(frames, axis=1) + EPS)
            self._is_speech = levels_db > levels_db.max() - DYN_RANGE
            if np.count_nonzero(self._is_speech) > N:
                self._envelopes = _compute_band_envelopes(frames[self._is_speech])

    def compute_scores(self, degraded: Float32) -> tuple[float, float]:
        """Return the STOI and the ESTOI of `degraded`, which is aligned and of equal length.

        Raises `MetricUnavailableError` if the speech does not fill one segment of `N` frames.
        """
        if self._envelopes is None:
            raise MetricUnavailableError("under 0.4 s of speech")
        samples = _resample_for_stoi(add_dither(degraded, self._reference), self._sample_rate)
        envelopes = _compute_band_envelopes(_extract_frames(samples)[self._is_speech])
        scores, scratch = np.empty(2), np.empty((2, NUMBAND, N))
        compute_mean_correlations(self._envelopes, envelopes, _CLIP_RATIO, *scratch, scores)
        return float(scores[0]), float(scores[1])


def compute_stoi_and_estoi(
    reference: Float32, degraded: Float32, sample_rate: int
) -> tuple[float, float]:
    """Return the result of `StoiScorer.compute_scores` for one pair of signals."""
    return StoiScorer(reference, sample_rate).compute_scores(degraded)


def _resample_for_stoi(samples: Array, sample_rate: int) -> Float64:
    """Return the output of pystoi's `resample_oct`, computed as one matrix product."""
    block_length = sample_rate // _RESAMPLER_BLOCKS_PER_SECOND
    padded = np.zeros(len(samples) + 3 * block_length)
    padded[block_length : block_length + len(samples)] = samples
    blocks = np.ascontiguousarray(sliding_window_view(padded, 3 * block_length)[::block_length])
    output_length = -(-len(samples) * FS // sample_rate)
    return (blocks @ _build_resampling_matrix(sample_rate)).ravel()[:output_length]


@cache
def _build_resampling_matrix(sample_rate: int) -> Float64:
    """Return the matrix that maps three consecutive input blocks to the middle output block."""
    impulses = np.eye(3 * sample_rate // _RESAMPLER_BLOCKS_PER_SECOND)
    return np.split(resample_oct(impulses, FS, sample_rate), 3)[1].T.copy()


def _extract_frames(samples: Float64) -> Float64:
    """Return windowed frames. As in the authors' code, no frame includes the last sample."""
    return sliding_window_view(samples[:-1], N_FRAME)[::_HOP_LENGTH] * _WINDOW


def _compute_band_envelopes(speech_frames: Float64) -> Float64:
    """Return the third-octave magnitudes [bands, frames] of the overlap-added `speech_frames`."""
    hops = np.zeros((len(speech_frames) + 1, _HOP_LENGTH))
    hops[:-1] = speech_frames[:, :_HOP_LENGTH]
    hops[1:] += speech_frames[:, _HOP_LENGTH:]
    spectra = fft.rfft(_extract_frames(hops.ravel()).astype(np.float32), NFFT)
    return np.sqrt(OBM @ (np.abs(spectra) ** 2).T)
