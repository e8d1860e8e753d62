"""`cluster`: Lloyd's algorithm on an array of autocorrelations."""

import math

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float32, Float32_2D, Float64, Float64_2D
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import kernel
from vqspeech.mce.distortion_names import ITAKURA_SAITO, check_distortion
from vqspeech.mce.distortions import DISTORTIONS, Distortion, normalize_gain
from vqspeech.training.lloyd import (
    LloydTrainer,
    compute_frame_min_scores,
    count_distinct_rows,
    run_lloyd_iteration,
)
from vqspeech.utils.threads import map_ordered
from vqspeech.utils.validation import check_integer

MAX_CELLS, MAX_LAGS = 1 << 16, 257
# More rows per cell than this cost time and barely change the centroids.
_SUBSET_ROWS_PER_CELL, _MIN_SUBSET_ROWS = 256, 32768
_MAX_EMPTY_CELL_ITERATIONS = 50
_TASK_ROWS, _NORMALIZATION_TASK_ROWS = 65536, 4096
# The search is in float32, which must represent the inverse of the lowest power.
_MAX_POWER_RATIO = 1e20


def cluster(
    autocorrelations: ArrayLike,
    size: int,
    *,
    distortion: str = ITAKURA_SAITO,
    seed: int = 0,
    threads: int | None = None,
) -> Float64:
    """Cluster frames by Lloyd's algorithm.

    Args:
        autocorrelations: r[0..p] of each frame, N × (p + 1). To cluster spectral shape alone,
            divide each row by its residual energy, as `Features.normalized_autocorrelations` does.
        size: the number of cells.
        distortion: "itakura-saito", or a gain-independent measure: "likelihood-ratio", "cepstral"
            or "weighted-lsf".
        seed: the random seed. The result does not depend on the number of `threads`.

    Returns:
        size × (p + 1) autocorrelations. Under Itakura–Saito they are the mean of each cell's rows,
        not renormalised; otherwise those of its centroid, with a residual energy of 1.
    """
    size = check_integer("size", size, 1, MAX_CELLS)
    frames = _check_autocorrelations(autocorrelations, size)
    generator = np.random.default_rng(check_integer("seed", seed, 0))
    measure = DISTORTIONS[check_distortion(distortion)]
    rows, scale = _build_scaled_rows(frames, threads)
    is_gain_dependent = distortion == ITAKURA_SAITO
    if not is_gain_dependent:
        rows, scale = _build_normalized_rows(frames, measure, threads), 1

    subset_size = min(len(rows), max(_SUBSET_ROWS_PER_CELL * size, _MIN_SUBSET_ROWS))
    subset = rows.take(generator.choice(len(rows), subset_size, replace=False), 0)
    if count_distinct_rows(subset, size) < size:
        subset = generator.permutation(np.unique(rows, axis=0))
        if len(subset) < size:
            raise VQSpeechError(
                f"{size} cells need at least {size} distinct frames, and there are {len(subset)}: "
                "give more speech, or a smaller size"
            )
    if is_gain_dependent:
        min_scores = compute_frame_min_scores(subset[:, 1:], threads)
    else:
        min_scores = measure.compute_min_scores(subset)
    weight_count = measure.get_weight_count(frames.shape[1] - 1)
    trainer = LloydTrainer(subset, min_scores, weight_count, generator, threads, measure)
    trainer.fit_on_subsets(size)
    for _ in range(_MAX_EMPTY_CELL_ITERATIONS):
        if not trainer.has_empty_cells:
            partition = run_lloyd_iteration(rows, trainer.centroids, threads, measure=measure)
            if partition.counts.all():
                return measure.centroids_to_autocorrelations(partition.centroids) * scale
        trainer.run_iteration()
    raise VQSpeechError(f"the frames are too similar to fill {size} cells: give a smaller size")


def _check_autocorrelations(autocorrelations: ArrayLike, size: int) -> Array:
    frames = np.asarray(autocorrelations)
    if frames.ndim != 2 or frames.dtype.kind not in "fiu" or not 0 < frames.shape[1] <= MAX_LAGS:
        raise VQSpeechError(
            f"autocorrelations must be numbers, N × (p + 1) with p up to {MAX_LAGS - 1}, "
            f"not {frames.dtype} of shape {frames.shape}"
        )
    if len(frames) < size:
        raise VQSpeechError(
            f"{size} cells need at least {size} frames, and there are {len(frames)}: "
            "give more speech, or a smaller size"
        )
    return frames


@kernel
def _fill_rows(frames: Float64_2D, factor: float, rows: Float32_2D) -> int:
    """Write `frames` × `factor` to `rows`. Return the index of the first invalid frame, or −1."""
    for n in range(len(frames)):
        limit, is_valid = frames[n, 0] * (1 + 1e-5), True
        rows[n, 0] = 1
        for k in range(frames.shape[1]):
            # This comparison is also false for NaN.
            is_valid &= abs(frames[n, k]) <= limit
            rows[n, k + 1] = frames[n, k] * factor
        if not (is_valid and limit < np.inf):
            return n
    return -1


def _build_scaled_rows(frames: Array, threads: int | None) -> tuple[Float32, float]:
    """Validate `frames`, and return their rows and the power of two by which they were divided."""
    powers = frames[:, 0].astype(np.float64)
    scale = 2.0 ** (math.frexp(powers.max())[1] - 1)
    rows = np.empty((len(frames), frames.shape[1] + 1), np.float32)

    def fill_chunk(start: int) -> None:
        chunk = slice(start, start + _TASK_ROWS)
        invalid = _fill_rows(np.ascontiguousarray(frames[chunk], float), 1 / scale, rows[chunk])
        if invalid >= 0:
            raise VQSpeechError(
                f"row {start + invalid} is not an autocorrelation sequence: "
                "r[0] must be finite and have the largest magnitude"
            )

    list(map_ordered(fill_chunk, range(0, len(frames), _TASK_ROWS), threads))
    if powers.min() <= powers.max() / _MAX_POWER_RATIO:
        row = int(powers.argmin())
        raise VQSpeechError(f"row {row} is silent, so it has no spectrum: remove silent frames")
    return rows, scale


def _build_normalized_rows(frames: Array, measure: Distortion, threads: int | None) -> Float32:
    def build_chunk(start: int) -> Float32:
        normalized = normalize_gain(frames[start : start + _NORMALIZATION_TASK_ROWS])
        return measure.compute_rows(normalized).astype(np.float32)

    starts = range(0, len(frames), _NORMALIZATION_TASK_ROWS)
    return np.concatenate(list(map_ordered(build_chunk, starts, threads)))
