"""Matrix multiplication in float32 and int16, used by every codebook search and network.

Kernels multiply four rows at a time, a size at which a BLAS call's overhead exceeds the work. Each
output element is also summed in one fixed order, whatever the batch size or thread count.

The quantized (int16) form is accurate to about four digits. Each row is scaled to the same norm,
so no accumulator can overflow and a row's result is independent of other rows.
"""

import ctypes
import math

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_2D, Float32_3D
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import CACHE_LINE_BYTES
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    add_pair_products,
    convert_int32_to_float,
    get_tile_vector_count,
    load,
    load_partial,
    reduce_sum,
    round_up,
    splat,
    store,
    store_int16,
)

_TILE_ROWS = 4
PANEL_COLUMNS = 2 * LANES
# This many rows fit in the CPU cache together with one panel.
BATCH_ROWS = 48

# The accumulators of one row and one panel. The second is unused if the CPU has too few registers.
_Accumulators = tuple[Vector, Vector]

# The Euclidean norm of a quantized row. Every element then fits in int16.
_QUANTIZED_NORM = 32_000
_EPSILON = 1e-30


def allocate_aligned(*shape: int) -> Float32:
    """Return a zeroed float32 array of `shape` that starts on a cache line boundary."""
    element_count = math.prod(shape)
    buffer = np.zeros(element_count + LANES, np.float32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    offset = -address % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + element_count].reshape(shape)


def allocate_panels(inner_dimension: int, column_count: int, *, use_int16: bool) -> Float32:
    """Return zeroed panels for a matrix [`inner_dimension`, `column_count`].

    An element of an int16 panel holds the values of an even row and of the following row.
    """
    row_count = -(-inner_dimension // 2) if use_int16 else inner_dimension
    return allocate_aligned(-(-column_count // PANEL_COLUMNS), row_count, PANEL_COLUMNS)


def pack_matrix(matrix: Array) -> Float32:
    """Pack `matrix` [inner, columns] into panels of shape [panels, inner, `PANEL_COLUMNS`].

    The last panel is padded with zero columns.
    """
    panels = allocate_panels(*matrix.shape, use_int16=False)
    for index, panel in enumerate(panels):
        columns = matrix[:, index * PANEL_COLUMNS : (index + 1) * PANEL_COLUMNS]
        panel[:, : columns.shape[1]] = columns
    return panels


@inline
def pack_int16_pair(even: int, odd: int) -> np.float32:
    """Return the element of an int16 panel that holds the values `even` and `odd`."""
    return np.int32((even & 0xFFFF) | (odd << 16)).view(np.float32)


@inline
def _accumulate_products(
    sums: _Accumulators, value: float, low: Vector, high: Vector, is_int16: bool
) -> _Accumulators:
    if is_int16:
        return add_pair_products(sums[0], value, low), add_pair_products(sums[1], value, high)
    return sums[0] + value * low, sums[1] + value * high


@inline
def _store_accumulators(
    out: Float32, row: int, column: int, sums: _Accumulators, is_int16: bool
) -> None:
    store(out, (row, column), convert_int32_to_float(sums[0]) if is_int16 else sums[0])
    if get_tile_vector_count() == 2:
        store(out, (row, column + LANES), convert_int32_to_float(sums[1]) if is_int16 else sums[1])


@inline
def _store_panel_row(
    out: Float32, row: int, panel: int, sums: _Accumulators, is_int16: bool
) -> None:
    _store_accumulators(out, row, panel * PANEL_COLUMNS, sums, is_int16)
    if get_tile_vector_count() == 1:
        _store_accumulators(out, row, panel * PANEL_COLUMNS + LANES, sums[::-1], is_int16)


@inline
def _multiply_single_row(
    rows: Float32, row: int, panels: Float32, out: Float32, is_int16: bool
) -> None:
    """Multiply `rows[row]` by two panels at a time, which read the memory in order."""
    for first in range(0, len(panels), 2):
        second = min(first + 1, len(panels) - 1)
        a = b = splat(0), splat(0)
        for k in range(panels.shape[1]):
            value = rows[row, k]
            low, high = load(panels, (first, k, 0)), load(panels, (first, k, LANES))
            a = _accumulate_products(a, value, low, high, is_int16)
            low, high = load(panels, (second, k, 0)), load(panels, (second, k, LANES))
            b = _accumulate_products(b, value, low, high, is_int16)
        _store_panel_row(out, row, first, a, is_int16)
        _store_panel_row(out, row, second, b, is_int16)


@inline
def _multiply_two_rows(
    rows: Float32, row: int, panels: Float32, out: Float32, is_int16: bool
) -> None:
    """Multiply `rows[row]` and the next row by one panel at a time."""
    for panel in range(len(panels)):
        a = b = splat(0), splat(0)
        for k in range(panels.shape[1]):
            low, high = load(panels, (panel, k, 0)), load(panels, (panel, k, LANES))
            a = _accumulate_products(a, rows[row, k], low, high, is_int16)
            b = _accumulate_products(b, rows[row + 1, k], low, high, is_int16)
        _store_panel_row(out, row, panel, a, is_int16)
        _store_panel_row(out, row + 1, panel, b, is_int16)


@inline
def _multiply_tiles(
    rows: Float32, row_count: int, panels: Float32, out: Float32, is_int16: bool
) -> None:
    if row_count % _TILE_ROWS == 1:
        row_count -= 1
        _multiply_single_row(rows, row_count, panels, out, is_int16)
    elif row_count % _TILE_ROWS == 2:
        row_count -= 2
        _multiply_two_rows(rows, row_count, panels, out, is_int16)
    for panel in range(len(panels)):
        for column in range(0, PANEL_COLUMNS, get_tile_vector_count() * LANES):
            for row in range(0, row_count, _TILE_ROWS):
                # An incomplete tile repeats its last row.
                third, fourth = row + 2, min(row + 3, row_count - 1)
                w, x, y, z = rows[row], rows[row + 1], rows[third], rows[fourth]
                a = b = c = d = splat(0), splat(0)
                for k in range(panels.shape[1]):
                    low, high = load(panels, (panel, k, column)), load(panels, (panel, k, LANES))
                    a = _accumulate_products(a, w[k], low, high, is_int16)
                    b = _accumulate_products(b, x[k], low, high, is_int16)
                    c = _accumulate_products(c, y[k], low, high, is_int16)
                    d = _accumulate_products(d, z[k], low, high, is_int16)
                _store_accumulators(out, row, panel * PANEL_COLUMNS + column, a, is_int16)
                _store_accumulators(out, row + 1, panel * PANEL_COLUMNS + column, b, is_int16)
                _store_accumulators(out, third, panel * PANEL_COLUMNS + column, c, is_int16)
                _store_accumulators(out, fourth, panel * PANEL_COLUMNS + column, d, is_int16)


@kernel
def matmul_into(rows: Float32_2D, row_count: int, panels: Float32_3D, out: Float32_2D) -> None:
    """Compute `out[:row_count] = rows[:row_count] @ matrix` for a matrix packed as `panels`.

    `rows` may have more columns than the matrix has rows. `out` needs every column of the panels.
    """
    _multiply_tiles(rows, row_count, panels, out, False)


@kernel
def matmul_int16_into(
    rows: Float32_2D, row_count: int, panels: Float32_3D, out: Float32_2D
) -> None:
    """Compute `matmul_into` for `rows` and `panels` that hold int16 pairs. `out` is float32."""
    _multiply_tiles(rows, row_count, panels, out, True)


def matmul(rows: Array, panels: Float32) -> Float32:
    """Return `rows @ matrix` for a matrix packed as `panels`, including its padding columns."""
    if rows.shape[1] != panels.shape[1]:
        raise ValueError(f"cannot multiply {rows.shape[1]} columns by {panels.shape[1]} rows")
    out = np.empty((len(rows), len(panels) * PANEL_COLUMNS), np.float32)
    matmul_into(np.ascontiguousarray(rows, np.float32), len(rows), panels, out)
    return out


def allocate_quantization_scratch(inner_dimension: int, row_count: int = BATCH_ROWS) -> Float32:
    """Return a scratch buffer for `row_count` quantized rows of up to `inner_dimension` values.

    It has at most `BATCH_ROWS` rows. The last column holds each row's quantization step.
    """
    return allocate_aligned(min(row_count, BATCH_ROWS), round_up(inner_dimension) // 2 + LANES)


@inline
def quantize_row(
    rows: Float32, row: int, inner_dimension: int, scale: float, scratch: Float32
) -> None:
    """Store `rows[row, :inner_dimension] * scale` in `scratch[row]` as int16, padded with zeros."""
    for k in range(0, inner_dimension, LANES):
        values = load_partial(rows, (row, k), inner_dimension - k)
        store_int16(scratch, (row, k // 2), values * scale)


@kernel
def quantize_rows(
    rows: Float32_2D, row_count: int, inner_dimension: int, scratch: Float32_2D
) -> None:
    """Store `row_count` of `rows` in `scratch` as int16, with their steps in the last column."""
    for row in range(row_count):
        squares = splat(0)
        for k in range(0, inner_dimension, LANES):
            values = load_partial(rows, (row, k), inner_dimension - k)
            squares = squares + values * values
        norm = np.sqrt(reduce_sum(squares) + np.float32(_EPSILON))
        scratch[row, -1] = norm * np.float32(1 / _QUANTIZED_NORM)
    # A second pass lets the square roots and divisions of different rows overlap.
    for row in range(row_count):
        quantize_row(rows, row, inner_dimension, np.float32(1) / scratch[row, -1], scratch)
