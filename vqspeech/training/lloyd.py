"""The generalised Lloyd algorithm, for any distortion measure in the form of rule (12).

A *row* represents one block: the weight w of each frame, then each frame's weighted features w·F.
Rule (12) scores a row with one dot product, and a cell's centroid is Σ w·F / Σ w.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vqspeech.arrays import (
    Array,
    Float32,
    Float32_2D,
    Float64,
    Float64_1D,
    Float64_2D,
    Int32,
    Int32_1D,
    Int64_1D,
    UInt32_2D,
)
from vqspeech.kernels import inline, kernel
from vqspeech.mce.distortions import Distortion, ItakuraSaito
from vqspeech.mce.lpc import levinson
from vqspeech.mce.search import classify_rows
from vqspeech.utils.threads import map_ordered

_TASK_ROWS = 16384
_ITAKURA_SAITO = ItakuraSaito()
# A split places the new centroid at this fraction of the way from its parent to a row of its cell.
_SPLIT_FRACTION = 0.1
# (rows per cell, iterations). Early iterations make large updates, for which few rows suffice.
_GROWTH_SCHEDULE = (64, 2)
_REFINEMENT_SCHEDULE = ((128, 3), (256, 1))


@dataclass(frozen=True)
class Partition:
    """The result of one Lloyd iteration."""

    centroids: Float64  # [cells, frames, lags], of the rows assigned to each cell
    counts: Array  # [cells]
    indices: Int32  # each row's cell
    scores: Float64  # each row's score against its cell's codeword


def build_weighted_rows(autocorrelations: Array, weights: Array) -> Float32:
    """Return the rows for `autocorrelations` [N, frames, lags] and `weights` [N, frames]."""
    weighted = (autocorrelations * weights[..., None]).reshape(len(weights), -1)
    return np.concatenate([weights, weighted], axis=1, dtype=np.float32)


@inline
def _score_row(row: Float32, codeword: Float64) -> float:
    # Rows are too short for the compiler to vectorise, so two accumulators hide the latency.
    low, high, half = 0.0, 0.0, np.uint64(len(row) // 2)
    for k in range(half):
        low, high = low + row[k] * codeword[k], high + row[k + half] * codeword[k + half]
    return low + high + (row[-1] * codeword[-1] if len(row) % 2 else 0.0)


@kernel
def _accumulate_cells(
    rows: Float32_2D,
    codewords: Float64_2D,
    old: Int32_1D,
    new: Int32_1D,
    scores: Float64_1D,
    sums: Float64_2D,
) -> None:
    """Score each row against its `new` cell, and add the row to that cell's `sums`."""
    for n in range(len(rows)):
        score = _score_row(rows[n], codewords[new[n]])
        # The search is in float32. Confirming each move in float64 keeps the distortion monotonic.
        if len(old) and old[n] != new[n]:
            old_score = _score_row(rows[n], codewords[old[n]])
            if old_score <= score:
                score, new[n] = old_score, old[n]
        scores[n] = score
        row, cell = rows[n], sums[new[n]]
        for k in range(len(row)):
            cell[k] += row[k]


def run_lloyd_iteration(
    rows: Float32,
    centroids: Float64,
    threads: int | None,
    previous_indices: Int32 | None = None,
    *,
    measure: Distortion = _ITAKURA_SAITO,
) -> Partition:
    """Assign `rows` to the nearest `centroids`, and update those of the non-empty cells."""
    codewords = np.ascontiguousarray(measure.centroids_to_multipliers(centroids))
    offsets, search_codewords = np.zeros(len(codewords), np.float32), codewords.astype(np.float32)
    indices, scores = np.empty(len(rows), np.int32), np.empty(len(rows))

    def assign_chunk(start: int) -> Float64:
        chunk, sums = slice(start, start + _TASK_ROWS), np.zeros_like(codewords)
        chunk_rows = np.ascontiguousarray(rows[chunk])
        indices[chunk] = classify_rows(chunk_rows, offsets, search_codewords)
        old = indices[:0] if previous_indices is None else previous_indices[chunk]
        _accumulate_cells(chunk_rows, codewords, old, indices[chunk], scores[chunk], sums)
        return sums

    starts = range(0, len(rows), _TASK_ROWS)
    sums = sum(map_ordered(assign_chunk, starts, threads), np.zeros_like(codewords))
    frame_count = centroids.shape[1]
    weights, totals = sums[:, :frame_count, None], sums[:, frame_count:].reshape(centroids.shape)
    means = np.divide(totals, weights, out=centroids.copy(), where=weights > 0)
    return Partition(means, np.bincount(indices, minlength=len(codewords)), indices, scores)


class LloydTrainer:
    """A codebook that is grown by splitting and refined by Lloyd iterations.

    `rows` must be in random order, and each starts with `weight_count` weights. A row's distortion
    is its score minus its entry in `min_scores`.
    """

    def __init__(
        self,
        rows: Float32,
        min_scores: Array,
        weight_count: int,
        generator: np.random.Generator,
        threads: int | None,
        measure: Distortion = _ITAKURA_SAITO,
    ) -> None:
        self._rows, self._min_scores, self._weight_count = rows, min_scores, weight_count
        self._generator, self._threads, self._measure = generator, threads, measure
        flat = np.zeros((1, weight_count, rows.shape[1] // weight_count - 1))
        flat[..., 0] = 1
        partition = run_lloyd_iteration(rows[:_TASK_ROWS], flat, threads, measure=measure)
        self.set_centroids(partition.centroids)

    def set_centroids(self, centroids: Float64) -> None:
        """Replace the codebook with `centroids` [cells, frames, lags]."""
        self.centroids = centroids
        self._partition: Partition | None = None

    def run_iteration(self, row_count: int | None = None) -> float:
        """Update the centroids on the first `row_count` rows, by default all.

        The centroids of empty cells move to the rows with the highest distortion. Returns the mean
        distortion before the update.
        """
        rows, last = self._rows[:row_count], self._partition
        previous_indices = last.indices if last and len(last.indices) == len(rows) else None
        partition = self._partition = run_lloyd_iteration(
            rows, self.centroids, self._threads, previous_indices, measure=self._measure
        )
        self.centroids = partition.centroids
        distortions = self._compute_distortions(partition)
        if len(empty := np.flatnonzero(partition.counts == 0)):
            # `unique` also drops duplicate rows, which could fill only one cell.
            worst = np.unique(-distortions, return_index=True)[1][: len(empty)]
            self.centroids[empty[: len(worst)]] = self._rows_to_centroids(worst, partition)
        return float(distortions.mean())

    @property
    def has_empty_cells(self) -> bool:
        return self._partition is None or not self._partition.counts.all()

    def grow_codebook(
        self, size: int, rows_per_cell: int | None, iteration_count: int
    ) -> Iterator[float]:
        """Split cells until there are `size`, and yield the mean distortion at each size."""
        while True:
            for _ in range(iteration_count if len(self.centroids) > 1 else 1):
                distortion = self.run_iteration(
                    rows_per_cell and rows_per_cell * max(len(self.centroids), 32)
                )
            yield distortion
            if len(self.centroids) >= size:
                return
            self._split_cells(size)

    def fit_on_subsets(self, size: int) -> None:
        """Grow the codebook to `size` and refine it, using only as many rows as each step needs."""
        for _ in self.grow_codebook(size, *_GROWTH_SCHEDULE):
            pass
        for rows_per_cell, iteration_count in _REFINEMENT_SCHEDULE:
            # A small codebook needs more iterations to converge, and each costs less.
            for _ in range(iteration_count if size > 256 else 4 * iteration_count):
                self.run_iteration(rows_per_cell * max(size, 128))

    def _split_cells(self, size: int) -> None:
        """Split the cells with the highest distortion: all up to `size` / 8 cells, then half."""
        assert self._partition is not None
        partition, count = self._partition, len(self.centroids)
        distortions = np.maximum(self._compute_distortions(partition), 0)
        parents = np.argsort(-np.bincount(partition.indices, distortions, count), kind="stable")
        parents = parents[: min(size - count, (count + 1) // 2 if count > size // 8 else count)]
        # Draw one row from each cell, with a probability proportional to its distortion.
        order = np.argsort(distortions / self._generator.exponential(size=len(distortions)))
        drawn = np.zeros(count, np.int64)
        drawn[partition.indices[order]] = order
        targets = self._rows_to_centroids(drawn[parents], partition)
        children = self.centroids[parents] + _SPLIT_FRACTION * (targets - self.centroids[parents])
        self.centroids = np.concatenate([self.centroids, children])

    def _compute_distortions(self, partition: Partition) -> Float64:
        return partition.scores - self._min_scores[: len(partition.scores)]

    def _rows_to_centroids(self, row_indices: Array, partition: Partition) -> Float64:
        """Return the rows' unweighted features. A zero-weight frame takes its cell's centroid."""
        rows = self._rows[row_indices].astype(np.float64)
        centroids = self.centroids[partition.indices[row_indices]]
        weights = rows[:, : self._weight_count, None]
        totals = rows[:, self._weight_count :].reshape(centroids.shape)
        return np.divide(totals, weights, out=centroids, where=weights > 0)


@kernel
def _hash_rows(bits: UInt32_2D, out: Int64_1D) -> None:
    for n in range(len(bits)):
        for k in range(bits.shape[1]):
            out[n] = (out[n] ^ (out[n] >> 29) ^ bits[n, k]) * 0x1E3779B97F4A7C15


def count_distinct_rows(rows: Float32, limit: int) -> int:
    """Return the number of distinct `rows`. A result of `limit` or more is only a lower bound."""
    for subset in (rows[: 4 * limit], rows):
        hashes = np.zeros(len(subset), np.int64)
        _hash_rows(subset.view(np.uint32), hashes)
        if (count := len(np.unique(hashes))) >= limit:
            break
    return count


def compute_frame_min_scores(autocorrelations: Array, threads: int | None) -> Float64:
    """Return 1 + log(residual energy) of `autocorrelations` [N, lags]: each frame's own score."""

    def score_chunk(start: int) -> Float64:
        energies = levinson(autocorrelations[start : start + _TASK_ROWS // 4])[1]
        return np.log(np.maximum(energies, 1e-30)) + 1

    starts = range(0, max(len(autocorrelations), 1), _TASK_ROWS // 4)
    return np.concatenate(list(map_ordered(score_chunk, starts, threads)))
