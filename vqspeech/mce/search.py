"""A SIMD search by Shore's rule (12), for the class s with the minimum λ[s] + β[s]·F."""

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D, Float64, Int32, Int32_1D
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    get_tile_vector_count,
    load,
    select_less,
    splat,
    store,
)
from vqspeech.utils.threads import map_ordered

# Larger than any real score, but still finite after it is weighted and summed.
SENTINEL_SCORE = 1e30

_TASK_ROWS = 8192
_TILE_ROWS = 4 * LANES


@inline
def _update_minima(state: Float32, column: int, even: Vector, odd: Vector, index: int) -> None:
    """Merge the scores `even` and `odd` of classes `index` and `index` + 1 into `state`.

    state[0] holds the minimum scores so far, and state[1] their class indices.
    """
    score, best = select_less(odd, even, odd, even), select_less(odd, even, index + 1, index)
    minimum = load(state, (0, column))
    store(state, (1, column), select_less(score, minimum, best, load(state, (1, column))))
    store(state, (0, column), select_less(score, minimum, score, minimum))


@kernel
def classify_tiles(
    features: Float32_2D,
    offsets: Float32_1D,
    betas: Float32_2D,
    tile: Float32_2D,
    state: Float32_2D,
    out: Int32_1D,
) -> None:
    """Write the best class of each row of `features` to `out`. `tile` and `state` are scratch.

    Each row has its own lane, so no score matrix is stored and each tile reads the classes once.
    """
    for start in range(0, len(features), _TILE_ROWS):
        rows = features[start : start + _TILE_ROWS]
        for row in range(len(rows)):
            state[0, row], state[1, row] = np.inf, 0
            for k in range(rows.shape[1]):
                tile[k, row] = rows[row, k]
        for pair in range(len(offsets) // 2):
            s = 2 * pair
            for column in range(0, _TILE_ROWS, 2 * get_tile_vector_count() * LANES):
                a0 = b0 = c0 = d0 = splat(offsets[s])
                a1 = b1 = c1 = d1 = splat(offsets[s + 1])
                for k in range(len(tile)):
                    x, y, base = betas[s, k], betas[s + 1, k], k * _TILE_ROWS + column
                    a, b = load(tile, (0, base)), load(tile, (0, base + LANES))
                    # With one vector per tile, c and d are unused, and only repeat a and b.
                    base += 2 * LANES * (get_tile_vector_count() - 1)
                    c, d = load(tile, (0, base)), load(tile, (0, base + LANES))
                    a0, b0, c0, d0 = a0 + a * x, b0 + b * x, c0 + c * x, d0 + d * x
                    a1, b1, c1, d1 = a1 + a * y, b1 + b * y, c1 + c * y, d1 + d * y
                _update_minima(state, column, a0, a1, s)
                _update_minima(state, column + LANES, b0, b1, s)
                if get_tile_vector_count() == 2:
                    _update_minima(state, 2 * LANES, c0, c1, s)
                    _update_minima(state, 3 * LANES, d0, d1, s)
        for row in range(len(rows)):
            out[start + row] = state[1, row]


def pad_classes(offsets: Array, multipliers: Array) -> tuple[Float32, Float32]:
    """Return the classes for `classify_tiles`, in float32. An odd count repeats the last."""
    if len(offsets) % 2:
        offsets, multipliers = (np.concatenate([a, a[-1:]]) for a in (offsets, multipliers))
    return np.ascontiguousarray(offsets, np.float32), np.ascontiguousarray(multipliers, np.float32)


def allocate_tiles(feature_count: int) -> tuple[Float32, Float32]:
    """Return the `tile` and `state` of `classify_tiles`."""
    return allocate_aligned(feature_count, _TILE_ROWS), allocate_aligned(2, _TILE_ROWS)


def classify_rows(features: Array, offsets: Array, multipliers: Array) -> Int32:
    """Return the best class of each row of `features`, on one thread. Ties take the first."""
    rows, indices = np.ascontiguousarray(features, np.float32), np.empty(len(features), np.int32)
    classify_tiles(
        rows, *pad_classes(offsets, multipliers), *allocate_tiles(rows.shape[1]), indices
    )
    return indices


def nearest(
    features: ArrayLike, offsets: ArrayLike, multipliers: ArrayLike, threads: int | None = None
) -> tuple[Int32, Float64]:
    """Apply rule (12) to `features` [N, d], given the `offsets` λ [K] and `multipliers` β [K, d].

    Returns each row's class index and that class's score. The search runs in float32, so scores
    that are equal to about six digits count as tied. The returned scores are float64.
    """
    rows = np.asarray(features)
    lam, beta = np.asarray(offsets, np.float64), np.asarray(multipliers, np.float64)
    if rows.ndim != 2 or lam.ndim != 1 or not lam.size or beta.shape != (lam.size, rows.shape[1]):
        raise VQSpeechError(
            f"features {rows.shape}, offsets {lam.shape} and multipliers {beta.shape} do not "
            "match: the shapes must be (N, d), (K,) and (K, d)"
        )
    if not (np.isfinite(lam).all() and np.isfinite(beta).all()):
        raise VQSpeechError("offsets and multipliers must be finite: remove any NaN or inf")

    def search_chunk(start: int) -> tuple[Int32, Float64]:
        chunk = rows[start : start + _TASK_ROWS]
        indices = classify_rows(chunk, lam, beta)
        return indices, lam[indices] + np.einsum("nd,nd->n", chunk, beta[indices])

    results = list(map_ordered(search_chunk, range(0, max(len(rows), 1), _TASK_ROWS), threads))
    scores = np.concatenate([result[1] for result in results])
    if not np.isfinite(scores).all():
        raise VQSpeechError("features must be finite: remove any NaN or inf")
    return np.concatenate([result[0] for result in results]), scores
