"""Products of a row and a matrix in 8 bits, for searches that only rank candidates.

They take half the time and memory of int16 products. The error is about 0.2% of the product of the
two vectors' norms.

A lane holds four consecutive elements of a column, and two int16 sums: one for the first pair of
each four, and one for the second. Each of these halves of a row or a column is scaled to a bounded
norm, so its sum fits. The processor multiplies unsigned bytes by signed ones, so a row is offset
by 128, and each sum starts at the value that cancels that offset.
"""

import numpy as np

from vqspeech.arrays import Float32_2D, Float32_3D
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    absolute,
    add_byte_products,
    add_pair_products,
    convert_int32_to_float,
    iota,
    load,
    maximum,
    reduce_min,
    reduce_sum,
    reinterpret_as_float,
    round_up,
    select_less,
    splat,
    store_int8,
    store_int16,
    truncate,
)

# The values of one row and one panel.
Tile = tuple[Vector, Vector, Vector, Vector]
TILE_COLUMNS = 4 * LANES

LANE_BYTES, ROW_OFFSET = 4, 128
# The rows of a panel: each column's initial sums, its quantization step, and then its elements.
_INITIAL_SUMS, _STEPS, _ELEMENTS = range(3)
# The product of the two norms is below 2¹⁵, with a margin for rounding.
ROW_NORM, COLUMN_NORM = 205, 145
# A pair of products is at most 2 × 255 × 64, which also fits in int16.
ROW_PEAK, COLUMN_PEAK = 127, 64
_MIN_STEP = 1e-20
_INT16_PAIR_OF_ONES = 0x10001


@inline
def _count_lanes(element_count: int) -> int:
    return (element_count + LANE_BYTES - 1) // LANE_BYTES


def allocate_int8_panels(inner_dimension: int, panel_count: int) -> Float32_3D:
    """Return zeroed storage for `panel_count` × `TILE_COLUMNS` columns of `inner_dimension`."""
    return allocate_aligned(panel_count, _ELEMENTS + _count_lanes(inner_dimension), TILE_COLUMNS)


def allocate_int8_rows(row_count: int, inner_dimension: int) -> Float32_2D:
    """Return zeroed storage for `row_count` results of `quantize_int8_row`."""
    return allocate_aligned(row_count, round_up(inner_dimension) // LANE_BYTES + 1)


@inline
def _load_masked(rows: Float32_2D, row: int, start: int, count: int) -> Vector:
    return select_less(iota(), count - start, load(rows, (row, start)), 0)


@inline
def _sum_halves(values: Vector) -> tuple[np.float32, np.float32]:
    """Return the sum of lanes 0, 1, 4, 5 ... of `values`, and the sum of the other lanes."""
    position = iota() - LANE_BYTES * truncate(iota() / LANE_BYTES)
    first = select_less(position, LANE_BYTES // 2, values, 0)
    return reduce_sum(first), reduce_sum(values - first)


@inline
def _select_step(rows: Float32_2D, row: int, count: int, norm: int, peak: int) -> np.float32:
    """Return the finest quantization step that keeps `rows[row, :count]` in `norm` and `peak`."""
    squares = magnitudes = splat(0)
    for k in range(0, count, LANES):
        values = _load_masked(rows, row, k, count)
        squares, magnitudes = squares + values * values, maximum(magnitudes, absolute(values))
    norm_step = np.sqrt(max(_sum_halves(squares))) / np.float32(norm)
    peak_step = reduce_min(0 - magnitudes) / np.float32(-peak)
    return max(norm_step, peak_step, np.float32(_MIN_STEP))


@kernel
def pack_int8_column(values: Float32_2D, count: int, panels: Float32_3D, column: int) -> None:
    """Store `values[0, :count]` as `column` of `panels`. Row 0 is padded to `LANES`, and lost."""
    step, totals = _select_step(values, 0, count, COLUMN_NORM, COLUMN_PEAK), splat(0)
    for k in range(0, count, LANES):
        shifted = _load_masked(values, 0, k, count) * (1 / step) + (ROW_OFFSET + 0.5)
        integers = truncate(shifted) - ROW_OFFSET
        totals = totals + integers
        store_int8(values, (0, k // LANE_BYTES), integers)
    panel, lane = panels[column // TILE_COLUMNS], column % TILE_COLUMNS
    for k in range(_count_lanes(count)):
        panel[_ELEMENTS + k, lane] = values[0, k]
    first, second = _sum_halves(totals)
    store_int16(values, (0, 0), select_less(iota(), 1, first, second) * -ROW_OFFSET)
    panel[_INITIAL_SUMS, lane], panel[_STEPS, lane] = values[0, 0], step


@inline
def quantize_int8_row(
    rows: Float32_2D, row: int, count: int, out: Float32_2D, out_row: int
) -> None:
    """Store `rows[row, :count]` in `out[out_row]`, whose last column takes the step."""
    step = _select_step(rows, row, count, ROW_NORM, ROW_PEAK)
    out[out_row, out.shape[1] - 1], scale = step, np.float32(1) / step
    for k in range(0, count, LANES):
        values = _load_masked(rows, row, k, count) * scale + ROW_OFFSET
        store_int8(out, (out_row, k // LANE_BYTES), values)


@inline
def load_tile(panels: Float32_3D, panel: int, row: int) -> Tile:
    return (
        load(panels, (panel, row, 0)),
        load(panels, (panel, row, LANES)),
        load(panels, (panel, row, 2 * LANES)),
        load(panels, (panel, row, 3 * LANES)),
    )


@inline
def convert_sums(sums: Vector) -> Vector:
    ones = reinterpret_as_float(splat(_INT16_PAIR_OF_ONES))
    return convert_int32_to_float(add_pair_products(splat(0), sums, ones))


@inline
def add_int8_product(
    tile: Tile, rows: Float32_2D, row: int, count: int, panels: Float32_3D, panel: int
) -> Tile:
    """Return `tile` plus the product of the quantized `rows[row, :count]` and `panels[panel]`."""
    a, b, c, d = load_tile(panels, panel, _INITIAL_SUMS)
    for k in range(_ELEMENTS, _ELEMENTS + _count_lanes(count)):
        left, (w, x, y, z) = rows[row, np.uint64(k - _ELEMENTS)], load_tile(panels, panel, k)
        a, b = add_byte_products(a, left, w), add_byte_products(b, left, x)
        c, d = add_byte_products(c, left, y), add_byte_products(d, left, z)
    step, (w, x, y, z) = rows[row, rows.shape[1] - 1], load_tile(panels, panel, _STEPS)
    return (
        tile[0] + convert_sums(a) * w * step,
        tile[1] + convert_sums(b) * x * step,
        tile[2] + convert_sums(c) * y * step,
        tile[3] + convert_sums(d) * z * step,
    )
