"""Network layers that skip the inputs that a ReLU has set to zero.

In the decoder's networks half to nine tenths of the hidden units are zero in any row, and adjacent
rows have similar zeros. A layer lists the inputs that are positive in either row of a pair, and
sums only their weights. Each weight that is loaded then serves only two products, so the weights
are held as bfloat16 to save bandwidth. That type holds the stored int8 values exactly.

The sums are float32. Adding a zero product is exact, so a row's result does not depend on its pair.
"""

import numpy as np

from vqspeech.arrays import Derived, Float32_1D, Float32_2D, Int8_3D, Int32_1D, Int32_3D, UInt16_2D
from vqspeech.kernels import Struct, inline, kernel, strict_kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import flatten_array, prefetch_array
from vqspeech.kernels.nn import Layer
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    compare_less,
    find_first_lane,
    load,
    load_bfloat16_pairs,
    maximum,
    round_up,
    splat,
    store,
)

# A panel's row is one vector of words, each with two weights.
_PANEL_COLUMNS = 2 * LANES
# The inputs whose signs fill one 64-bit mask. Rows are padded to a multiple of this.
_MASK_COLUMNS = 4 * LANES


class SparseLayer(Struct):
    """A dense layer or a convolution, with a ReLU on its input.

    Attributes:
        weights: [taps, inputs, outputs]. A dense layer has one tap.
        scales: the factor of each output's weights. It and `biases` are padded with zeros.
        panels: [taps × panels, inputs, words]. Word j holds column j of the panel in its high half,
            and the column half a panel later in its low half.
    """

    weights: Int8_3D
    scales: Float32_1D
    biases: Float32_1D
    panels: Derived[Int32_3D]


class ActiveInputs(Struct):
    """A layer's input rows, of which 2p and 2p + 1 are zero outside `columns[p, : counts[p]]`."""

    values: Float32_2D
    columns: UInt16_2D
    counts: Int32_1D


def build_sparse_layer(layer: Layer, tap_count: int = 1) -> SparseLayer:
    """Return the prepared tables of `layer`, whose inputs are `tap_count` concatenated rows."""
    weights = np.ascontiguousarray(layer.weights).reshape(tap_count, -1, len(layer.biases))
    scales, biases = np.zeros((2, round_up(len(layer.biases), _MASK_COLUMNS)), np.float32)
    scales[: len(layer.scales)], biases[: len(layer.biases)] = layer.scales, layer.biases
    panel_count = tap_count * len(biases) // _PANEL_COLUMNS
    panels = allocate_aligned(panel_count, weights.shape[1], LANES).view(np.int32)
    sparse_layer = SparseLayer(weights, scales, biases, panels)
    prepare_sparse_layer(sparse_layer)
    return sparse_layer


def allocate_activations(row_count: int, width: int) -> Float32_2D:
    """Return zeroed rows that can be the inputs or the outputs of layers up to `width` wide."""
    return allocate_aligned(row_count, round_up(width, _MASK_COLUMNS))


def allocate_active_inputs(row_count: int, width: int) -> ActiveInputs:
    pair_count = -(-row_count // 2)
    return ActiveInputs(
        allocate_activations(2 * pair_count, width),
        np.zeros((pair_count, width), np.uint16),
        np.zeros(pair_count, np.int32),
    )


@kernel
def prepare_sparse_layer(layer: SparseLayer) -> None:
    """Fill `layer.panels` from `layer.weights`."""
    tap_count, input_count, _ = layer.weights.shape
    panel_count = len(layer.panels) // tap_count
    for panel in range(len(layer.panels)):
        weights = layer.weights[panel // panel_count]
        column = panel % panel_count * _PANEL_COLUMNS
        for row in range(input_count):
            words, high = layer.panels[panel, row], weights[row][column : column + LANES]
            low = weights[row][column + LANES : column + _PANEL_COLUMNS]
            for j in range(len(high)):
                words[j] = np.float32(high[j]).view(np.int32)
            for j in range(len(low)):
                words[j] |= np.float32(low[j]).view(np.uint32) >> np.uint32(16)


@strict_kernel
def find_active_inputs(
    layer: SparseLayer, rows: Float32_2D, row_count: int, active: ActiveInputs
) -> None:
    """List the positive inputs of `layer` in each of the first `row_count` of `rows`."""
    input_count = layer.weights.shape[1]
    for row in range(0, row_count, 2):
        columns, count, next_row = active.columns[row // 2], 0, min(row + 1, row_count - 1)
        for start in range(0, input_count, _MASK_COLUMNS):
            mask = 0
            for k in range(0, _MASK_COLUMNS, LANES):
                first = maximum(load(rows, (row, start + k)), 0)
                second = maximum(load(rows, (next_row, start + k)), 0)
                store(active.values, (row, start + k), first)
                store(active.values, (row + 1, start + k), second)
                mask |= compare_less(0, first + second) << k
            if input_count - start < _MASK_COLUMNS:
                mask &= (1 << (input_count - start)) - 1
            while mask:
                columns[np.uint64(count)] = start + find_first_lane(mask)
                mask &= mask - 1
                count += 1
        active.counts[row // 2] = count


@inline
def _add_scaled(
    scales: Float32_1D, sums: tuple[Vector, Vector], row: int, column: int, out: Float32_2D
) -> None:
    """Add one panel's `sums` times their `scales` to `out`, if it has that `row`."""
    if 0 <= row < len(out):
        store(out, (row, column), load(out, (row, column)) + sums[0] * load(scales, column))
        column += LANES
        store(out, (row, column), load(out, (row, column)) + sums[1] * load(scales, column))


@inline
def _prefetch_weights(layer: SparseLayer, panel: int, row: int) -> None:
    """Request a `row` of a later `panel`. The CPU cannot predict which rows are active."""
    prefetch_array(layer.panels[np.uint64(min(panel, len(layer.panels) - 1)), row, :1])


@inline
def _add_single_row(
    layer: SparseLayer, tap: int, active: ActiveInputs, row: int, out: Float32_2D
) -> None:
    """Compute `_add_products` for one row, with two panels in place of two rows."""
    values, inputs, scales = active.values[row], active.columns[row // 2], layer.scales
    for column in range(0, len(scales), 2 * _PANEL_COLUMNS):
        panel = (tap * len(scales) + column) // _PANEL_COLUMNS
        first, second = flatten_array(layer.panels[panel]), flatten_array(layer.panels[panel + 1])
        a = b = c = d = splat(0)
        for j in range(active.counts[row // 2]):
            k = inputs[j]
            _prefetch_weights(layer, panel + 2, k)
            _prefetch_weights(layer, panel + 3, k)
            high, low = load_bfloat16_pairs(first, np.int64(k) * LANES)
            a, b = a + high * values[k], b + low * values[k]
            high, low = load_bfloat16_pairs(second, np.int64(k) * LANES)
            c, d = c + high * values[k], d + low * values[k]
        _add_scaled(scales, (a, b), 0, column, out)
        _add_scaled(scales, (c, d), 0, column + _PANEL_COLUMNS, out)


@inline
def _add_products(
    layer: SparseLayer, tap: int, active: ActiveInputs, first_row: int, out: Float32_2D
) -> None:
    if len(out) == 1:
        _add_single_row(layer, tap, active, first_row, out)
        return
    values, columns, counts, scales = active.values, active.columns, active.counts, layer.scales
    panel_count = len(scales) // _PANEL_COLUMNS
    for panel in range(panel_count):
        words = flatten_array(layer.panels[tap * panel_count + panel])
        for pair in range(first_row // 2, (first_row + len(out) + 1) // 2):
            first, second, inputs = values[2 * pair], values[2 * pair + 1], columns[pair]
            a = b = c = d = splat(0)
            for j in range(counts[pair]):
                k = inputs[j]
                _prefetch_weights(layer, tap * panel_count + panel + 1, k)
                high, low = load_bfloat16_pairs(words, np.int64(k) * LANES)
                a, b = a + high * first[k], b + low * first[k]
                c, d = c + high * second[k], d + low * second[k]
            _add_scaled(scales, (a, b), 2 * pair - first_row, panel * _PANEL_COLUMNS, out)
            _add_scaled(scales, (c, d), 2 * pair + 1 - first_row, panel * _PANEL_COLUMNS, out)


@inline
def _store_biases(layer: SparseLayer, out: Float32_2D) -> None:
    for row in range(len(out)):
        for k in range(0, len(layer.biases), LANES):
            store(out, (row, k), load(layer.biases, k))


@kernel
def add_sparse_products(
    layer: SparseLayer, tap: int, active: ActiveInputs, first_row: int, out: Float32_2D
) -> None:
    """Add row `first_row` + r of `active` times the weights of `tap` to each row r of `out`."""
    _add_products(layer, tap, active, first_row, out)


@strict_kernel
def apply_strict_layer(layer: SparseLayer, active: ActiveInputs, out: Float32_2D) -> None:
    """Compute `out = active.values @ matrix + biases`, with the same bits on every target."""
    _store_biases(layer, out)
    _add_products(layer, 0, active, 0, out)


@kernel
def apply_sparse_layer(
    layer: SparseLayer, rows: Float32_2D, row_count: int, active: ActiveInputs, out: Float32_2D
) -> None:
    """Compute `out = max(rows, 0) @ matrix + biases` for the first `row_count` rows."""
    _store_biases(layer, out[:row_count])
    find_active_inputs(layer, rows, row_count, active)
    add_sparse_products(layer, 0, active, 0, out[:row_count])
