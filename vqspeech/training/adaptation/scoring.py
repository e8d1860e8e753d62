"""The held-out distortion of a codebook, and the bits that adaptation saves at equal distortion.

Clips pass through the public encoder and decoder, so every layer and network is measured.
"""

from functools import cache, partial
from itertools import product

import numpy as np

from vqspeech.arrays import Float32, Float64
from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.codec import decode, encode
from vqspeech.dsp.bands import create_warped_bands
from vqspeech.dsp.stft import compute_stft, create_triangular_filters, get_hop_length
from vqspeech.training.adaptation.speech import split_into_tasks
from vqspeech.training.sampling import TaskRunner

# Bit rates that use only the base layer, also the enhancement layer, and also the waveform layer.
BASE_BITRATE, ENHANCEMENT_BITRATE, _WAVEFORM_BITRATE = 600, 1600, 6000
# The initial codebook is also scored at this multiple of each, for its rate-distortion curve.
SLOPE_BITRATE_RATIO = 1.5
# The steps of the rows of `Codebook.history` whose `size` is a bit rate.
START_STEP, CHECK_STEP, RESULT_STEP = "start", "check", "adapted"
LOUDNESS_EXPONENT = 0.2

_BAND_COUNT = 64
# Band powers are measured above this fraction of a clip's mean band power.
_RELATIVE_FLOOR = 1e-5
# Where more bits barely lower the distortion, a slope this steep keeps the saving finite.
_MIN_LOG_SLOPE = 0.1
# The curve extends to this log ratio of bit rates, far beyond any that was scored.
_MAX_LOG_RATIO = 10
_CLIPS_PER_TASK = 3

# The log distortion of each held-out clip, by bit rate.
Scores = dict[int, Float64]


def select_bitrates(codebook: Codebook) -> list[int]:
    """Return a bit rate for each layer of `codebook`, in ascending order."""
    has_layer = {
        BASE_BITRATE: True,
        ENHANCEMENT_BITRATE: codebook.config.detail_bands > 0,
        _WAVEFORM_BITRATE: codebook.waveform_model is not None,
    }
    return [bitrate for bitrate, is_used in has_layer.items() if is_used]


def score_codebook(
    codebook: Codebook, clips: list[Float32], bitrates: list[int], step: str, runner: TaskRunner
) -> Scores:
    """Return the scores of `clips` at each of `bitrates`, reporting progress as `step`."""
    groups = split_into_tasks(clips, _CLIPS_PER_TASK)
    tasks = list(product(bitrates, groups))
    results = runner.map_tasks(step, partial(_score_clips, codebook=codebook), tasks)
    rows = np.concatenate(list(results)).reshape(len(bitrates), len(clips))
    return dict(zip(bitrates, rows, strict=True))


def _score_clips(task: tuple[int, list[Float32]], codebook: Codebook) -> Float64:
    """Return the log mean squared difference of each clip's loudness spectrogram after coding."""
    bitrate, clips = task
    sample_rate, scores = codebook.config.sample_rate, np.empty(len(clips))
    filters = _get_band_filters(sample_rate, codebook.config.warp)
    for index, clip in enumerate(clips):
        data = encode(
            clip, sample_rate, bitrate=bitrate, codebook=codebook, denoise=False, threads=1
        )
        decoded, _ = decode(data, codebook=codebook, threads=1)
        powers = np.square(np.abs([compute_stft(each, sample_rate) for each in (clip, decoded)]))
        powers = np.einsum("sfk,kb->sfb", powers, filters)
        loudness = (1 + powers / (_RELATIVE_FLOOR * powers[0].mean())) ** LOUDNESS_EXPONENT
        scores[index] = np.log(np.mean(np.square(loudness[1] - loudness[0])))
    return scores


@cache
def _get_band_filters(sample_rate: int, warp: float) -> Float32:
    size = 2 * get_hop_length(sample_rate)
    filters = create_triangular_filters(create_warped_bands(_BAND_COUNT, warp).centres * size, size)
    return (filters / filters.sum(axis=0)).astype(np.float32)


def create_score_points(step: str, iteration: int, scores: Scores) -> list[CurvePoint]:
    """Return a row of the history for each bit rate of `scores`, with its geometric mean."""
    return [
        CurvePoint(step, bitrate, iteration, float(np.exp(values.mean())), None)
        for bitrate, values in scores.items()
    ]


def compute_bit_savings(codebook: Codebook) -> dict[int, float]:
    """Return the fraction of the bits that adaptation saved on held-out speech, by bit rate.

    A saving of 0.25 at 600 bit/s means that the initial codebook needs 800 bit/s for the same
    distortion, by interpolation between the bit rates at which that was scored. The result is empty
    unless `codebook` is a variable-rate one that was adapted.
    """
    start, result = (
        {point.size: np.log(point.distortion) for point in codebook.history if point.step == step}
        for step in (START_STEP, RESULT_STEP)
    )
    return {
        bitrate: _compute_saving(start, bitrate, start[bitrate] - log_distortion)
        for bitrate, log_distortion in result.items()
    }


def _compute_saving(curve: dict[int, float], bitrate: int, gain: float) -> float:
    """Return the fraction of `bitrate` that is worth a decrease of the log distortion by `gain`.

    `curve` has the log distortion by bit rate. Its first and last segments are extended.
    """
    bitrates = sorted(curve)
    log_ratios = np.log(np.divide(bitrates, bitrate))
    slopes = -np.diff([curve[each] for each in bitrates]) / np.diff(log_ratios)
    slopes = np.pad(np.maximum(slopes, _MIN_LOG_SLOPE), 1, "edge")
    log_ratios = np.r_[-_MAX_LOG_RATIO, log_ratios, _MAX_LOG_RATIO]
    gains = np.cumsum([0, *slopes * np.diff(log_ratios)])
    gains -= gains[1 + bitrates.index(bitrate)]
    return float(1 - np.exp(-np.interp(gain, gains, log_ratios)))
