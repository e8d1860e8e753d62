"""The correlations between short segments of band envelopes, which are STOI and ESTOI."""

import math
import sys

from vqspeech.arrays import Float64, Float64_1D, Float64_2D
from vqspeech.kernels import inline, kernel

_EPSILON = sys.float_info.epsilon


@kernel
def compute_mean_correlations(
    reference: Float64_2D,
    degraded: Float64_2D,
    clip_ratio: float,
    x_scratch: Float64_2D,
    y_scratch: Float64_2D,
    scores: Float64_1D,
) -> None:
    """Write STOI and ESTOI to `scores`, as means over all segments of two band envelopes.

    The scratch arrays have the shape of a segment, [bands, frames]. For STOI, `degraded` is limited
    to `clip_ratio` times `reference`.
    """
    band_count, frame_count = x_scratch.shape
    segment_count = reference.shape[1] - frame_count + 1
    stoi = estoi = 0.0
    for start in range(segment_count):
        end = start + frame_count
        for band in range(band_count):
            x, y = reference[band, start:end], degraded[band, start:end]
            gain = math.sqrt(_dot(x, x)) / (math.sqrt(_dot(y, y)) + _EPSILON)
            for k in range(frame_count):
                y_scratch[band, k] = min(gain * y[k], clip_ratio * x[k])
            _normalize_vector(x, x_scratch[band])
            _normalize_vector(y_scratch[band], y_scratch[band])
            stoi += _dot(x_scratch[band], y_scratch[band])
            _normalize_vector(y, y_scratch[band])
        for k in range(frame_count):
            _normalize_vector(x_scratch[:, k], x_scratch[:, k])
            _normalize_vector(y_scratch[:, k], y_scratch[:, k])
            estoi += _dot(x_scratch[:, k], y_scratch[:, k])
    scores[0] = stoi / (segment_count * band_count)
    scores[1] = estoi / (segment_count * frame_count)


@inline
def _normalize_vector(values: Float64, out: Float64) -> None:
    """Write `values` to `out` with zero mean and unit norm."""
    mean = 0.0
    for k in range(len(values)):
        mean += values[k] / len(values)
    for k in range(len(values)):
        out[k] = values[k] - mean
    scale = 1 / (math.sqrt(_dot(out, out)) + _EPSILON)
    for k in range(len(out)):
        out[k] *= scale


@inline
def _dot(x: Float64, y: Float64) -> float:
    total = 0.0
    for k in range(len(x)):
        total += x[k] * y[k]
    return total
