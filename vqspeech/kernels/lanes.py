"""Lane arrays, which hold one signal in each SIMD lane.

A *lane array* is float32 [length, `LANES`], and its column l is signal l. Scalar algorithms such as
the FFT then run on 16 signals at once, and a signal's result does not depend on its lane.
"""

import numpy as np

from vqspeech.arrays import Array, Float32_1D, Float32_2D, Int32_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import flatten_array
from vqspeech.kernels.simd import (
    LANES,
    QUAD_LANES,
    Vector,
    load,
    load_quads,
    shuffle,
    splat,
    store,
    store_quad,
)

# Within each quad, these take the first or the last two lanes of two vectors, singly or in pairs.
_LOW_SINGLES, _HIGH_SINGLES, _LOW_PAIRS, _HIGH_PAIRS = (
    tuple(start + lane for start in range(0, LANES, QUAD_LANES) for lane in lanes)
    for lanes in (
        (0, LANES, 1, LANES + 1),
        (2, LANES + 2, 3, LANES + 3),
        (0, 1, LANES, LANES + 1),
        (2, 3, LANES + 2, LANES + 3),
    )
)


class BandedMatrix(Struct):
    """A matrix [inputs, outputs] in which the nonzero weights of each output are consecutive.

    Attributes:
        first_inputs: [outputs], the input of each output's first weight.
        offsets: [outputs + 1], the range of each output in `weights`.
    """

    first_inputs: Int32_1D
    offsets: Int32_1D
    weights: Float32_1D


def pack_banded_matrix(matrix: Array) -> BandedMatrix:
    """Return `matrix` [inputs, outputs] without the leading and trailing zeros of each column."""
    is_nonzero = matrix.T != 0
    has_started = np.logical_or.accumulate(is_nonzero, axis=1)
    is_kept = has_started & np.logical_or.accumulate(is_nonzero[:, ::-1], axis=1)[:, ::-1]
    return BandedMatrix(
        is_nonzero.argmax(axis=1).astype(np.int32),
        np.append(0, np.cumsum(is_kept.sum(axis=1))).astype(np.int32),
        matrix.T[is_kept].astype(np.float32),
    )


@kernel
def multiply_banded(matrix: BandedMatrix, inputs: Float32_2D, outputs: Float32_2D) -> None:
    """Write the product of each signal in the lane array `inputs` with `matrix` to `outputs`."""
    for output in range(len(matrix.first_inputs)):
        weights = matrix.weights[matrix.offsets[output] : matrix.offsets[output + 1]]
        first_input, total = matrix.first_inputs[output], splat(0)
        for k in range(len(weights)):
            total = total + load(inputs, (first_input + k, 0)) * weights[k]
        store(outputs, (output, 0), total)


@inline
def _transpose_quads(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, ...]:
    """Transpose each 4 × 4 matrix whose rows are the corresponding quads of the four vectors."""
    low_ab, low_cd = shuffle(a, b, _LOW_SINGLES), shuffle(c, d, _LOW_SINGLES)
    high_ab, high_cd = shuffle(a, b, _HIGH_SINGLES), shuffle(c, d, _HIGH_SINGLES)
    return (
        shuffle(low_ab, low_cd, _LOW_PAIRS),
        shuffle(low_ab, low_cd, _HIGH_PAIRS),
        shuffle(high_ab, high_cd, _LOW_PAIRS),
        shuffle(high_ab, high_cd, _HIGH_PAIRS),
    )


@inline
def _load_frame_quads(
    samples: Float32_1D, offset: int, hop: int, frame: int, last_frame: int
) -> Vector:
    """Load four samples from `offset` in each of the frames `frame` + 0, 4, 8 and 12."""
    return load_quads(
        samples,
        offset + hop * min(frame, last_frame),
        offset + hop * min(frame + QUAD_LANES, last_frame),
        offset + hop * min(frame + 2 * QUAD_LANES, last_frame),
        offset + hop * min(frame + 3 * QUAD_LANES, last_frame),
    )


@kernel
def copy_frames_to_lanes(
    samples: Float32_1D, hop: int, frame_count: int, length: int, lanes: Float32_2D
) -> None:
    """Copy `samples[f * hop :][:length]` to lane f of `lanes`, for 1 to `LANES` frames.

    The lanes from `frame_count` on repeat the last frame.
    """
    last_frame, tiled_length = frame_count - 1, length - length % QUAD_LANES
    for n in range(0, tiled_length, QUAD_LANES):
        a, b, c, d = _transpose_quads(
            _load_frame_quads(samples, n, hop, 0, last_frame),
            _load_frame_quads(samples, n, hop, 1, last_frame),
            _load_frame_quads(samples, n, hop, 2, last_frame),
            _load_frame_quads(samples, n, hop, 3, last_frame),
        )
        store(lanes, (n, 0), a)
        store(lanes, (n + 1, 0), b)
        store(lanes, (n + 2, 0), c)
        store(lanes, (n + 3, 0), d)
    for n in range(tiled_length, length):
        for lane in range(LANES):
            lanes[n, lane] = samples[min(lane, last_frame) * hop + n]


@inline
def _store_frame_quads(
    samples: Float32_1D, offset: int, hop: int, frame: int, frame_count: int, vector: Vector
) -> None:
    """Invert `_load_frame_quads` for the frames below `frame_count`."""
    for quad in range(LANES // QUAD_LANES):
        if frame + quad * QUAD_LANES < frame_count:
            store_quad(samples, offset + hop * (frame + quad * QUAD_LANES), vector, quad)


@kernel
def copy_lanes_to_frames(
    lanes: Float32_2D, frame_count: int, length: int, samples: Float32_1D, hop: int
) -> None:
    """Invert `copy_frames_to_lanes`, for a `hop` of at least `length`."""
    tiled_length = length - length % QUAD_LANES
    for n in range(0, tiled_length, QUAD_LANES):
        a, b, c, d = _transpose_quads(
            load(lanes, (n, 0)),
            load(lanes, (n + 1, 0)),
            load(lanes, (n + 2, 0)),
            load(lanes, (n + 3, 0)),
        )
        _store_frame_quads(samples, n, hop, 0, frame_count, a)
        _store_frame_quads(samples, n, hop, 1, frame_count, b)
        _store_frame_quads(samples, n, hop, 2, frame_count, c)
        _store_frame_quads(samples, n, hop, 3, frame_count, d)
    for n in range(tiled_length, length):
        for lane in range(frame_count):
            samples[lane * hop + n] = lanes[n, lane]


@inline
def copy_rows_to_lanes(rows: Float32_2D, row_count: int, length: int, lanes: Float32_2D) -> None:
    """Transpose `rows[:row_count, :length]` into `lanes`, for 1 to `LANES` rows."""
    copy_frames_to_lanes(flatten_array(rows), rows.shape[1], row_count, length, lanes)


@inline
def copy_lanes_to_rows(lanes: Float32_2D, row_count: int, length: int, rows: Float32_2D) -> None:
    """Transpose `lanes[:length, :row_count]` into `rows`."""
    copy_lanes_to_frames(lanes, row_count, length, flatten_array(rows), rows.shape[1])
