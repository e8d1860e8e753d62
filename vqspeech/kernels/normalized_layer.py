"""A dense layer in 8 bits, for inputs that are RMS-normalized. It takes half the time of int16.

It sums as `matmul_int8.py` does. The norm of the inputs is known, so they need no scale of their
own. The outputs are accurate to about 2%.
"""

import numpy as np

from vqspeech.arrays import Array, Float32_1D, Float32_2D, Float32_3D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.matmul_int8 import (
    COLUMN_NORM,
    COLUMN_PEAK,
    LANE_BYTES,
    ROW_NORM,
    ROW_OFFSET,
    ROW_PEAK,
    convert_sums,
)
from vqspeech.kernels.nn import Layer
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    add_byte_products,
    load,
    maximum,
    minimum,
    store,
    store_int8,
)

_TILE_ROWS = 4
# An input is clipped at no less than this multiple of the RMS.
_MIN_CREST_FACTOR = 5.7


class NormalizedLayer(Struct):
    """The tables of `apply_normalized_layer`.

    Attributes:
        panels: for each `LANES` outputs, a row of initial sums and then the rows of weights.
        input_gain: the factor from a normalized input to its integer.
    """

    panels: Float32_3D
    scales: Float32_1D
    biases: Float32_1D
    input_gain: float
    input_count: int


def compute_input_gain(input_count: int) -> float:
    return float(min(ROW_NORM / np.sqrt(input_count), ROW_PEAK / _MIN_CREST_FACTOR))


def quantize_normalized_layer(weights: Array, biases: Array) -> Layer:
    """Quantize `weights` [inputs, outputs], so that no 16-bit sum can overflow."""
    half_norms = np.sqrt(np.square(weights).reshape(-1, 2, 2, len(biases)).sum(axis=(0, 2)))
    scales = np.maximum(half_norms.max(axis=0) / COLUMN_NORM, abs(weights).max(0) / COLUMN_PEAK)
    integers = np.round(weights / scales).astype(np.int8)
    return Layer(integers, scales.astype(np.float32), biases.astype(np.float32))


def build_normalized_layer(layer: Layer) -> NormalizedLayer:
    """Return the tables for a result of `quantize_normalized_layer`."""
    input_count, output_count = layer.weights.shape
    panel_count, lane_count = output_count // LANES, input_count // LANE_BYTES
    panels = allocate_aligned(panel_count, 1 + lane_count, LANES)
    weights = layer.weights.reshape(lane_count, LANE_BYTES, panel_count, LANES)
    panels[:, 1:, :, None].view(np.int8)[:] = weights.transpose(2, 0, 3, 1)
    half_sums = weights.sum(axis=0).reshape(2, 2, panel_count, LANES).sum(axis=1)
    panels[:, 0, :, None].view(np.int16)[:] = -ROW_OFFSET * half_sums.transpose(1, 2, 0)
    gain = compute_input_gain(input_count)
    return NormalizedLayer(panels, layer.scales / gain, layer.biases, gain, input_count)


@inline
def store_normalized_inputs(rows: Float32_2D, row: int, column: int, values: Vector) -> None:
    """Store `values`, which include the layer's `input_gain`, as the inputs from `column` on."""
    clipped = minimum(maximum(values, -ROW_PEAK), ROW_PEAK)
    store_int8(rows, (row, column // LANE_BYTES), clipped + ROW_OFFSET)


@kernel
def apply_normalized_layer(
    rows: Float32_2D, row_count: int, layer: NormalizedLayer, out: Float32_2D
) -> None:
    """Write the outputs for `row_count` of `rows`, rounded up to a multiple of 4, to `out`."""
    panels = layer.panels
    for panel in range(len(panels)):
        column = panel * LANES
        for row in range(0, row_count, _TILE_ROWS):
            w, x, y, z = rows[row], rows[row + 1], rows[row + 2], rows[row + 3]
            a = b = c = d = load(panels, (panel, 0, 0))
            for k in range(panels.shape[1] - 1):
                weights = load(panels, (panel, k + 1, 0))
                a, b = add_byte_products(a, w[k], weights), add_byte_products(b, x[k], weights)
                c, d = add_byte_products(c, y[k], weights), add_byte_products(d, z[k], weights)
            scales, biases = load(layer.scales, column), load(layer.biases, column)
            store(out, (row, column), convert_sums(a) * scales + biases)
            store(out, (row + 1, column), convert_sums(b) * scales + biases)
            store(out, (row + 2, column), convert_sums(c) * scales + biases)
            store(out, (row + 3, column), convert_sums(d) * scales + biases)
