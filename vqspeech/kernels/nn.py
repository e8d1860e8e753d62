"""Inference for small neural networks: multilayer perceptrons and residual convolutions.

`Layer` and `Network` are the stored forms. `DenseLayer` and `Perceptron` are the same weights in
the layout that the kernels read.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from vqspeech.arrays import (
    Array,
    Derived,
    Float32,
    Float32_1D,
    Float32_2D,
    Float32_3D,
    Int8_2D,
)
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.matmul import (
    BATCH_ROWS,
    PANEL_COLUMNS,
    allocate_aligned,
    allocate_panels,
    allocate_quantization_scratch,
    matmul_int16_into,
    matmul_into,
    pack_int16_pair,
    quantize_rows,
)
from vqspeech.kernels.simd import LANES, load, load_partial, maximum, round_up, store
from vqspeech.utils.fork_safety import cached_property

# The `min_output` of a layer with no ReLU.
NO_RELU = -1e30
# The row offsets that each convolution reads, relative to its output row.
Taps = tuple[tuple[int, ...], ...]


class DenseLayer(Struct):
    """A layer for `apply_dense_layer`: outputs = (inputs @ weights) × scales + biases.

    `scales` and `biases` are padded to full panels. Either type of panel holds `weights` exactly,
    but `use_int16` quantizes the inputs, which is faster and accurate to about four digits.
    """

    weights: Int8_2D  # [inputs, outputs]
    scales: Float32_1D
    biases: Float32_1D
    use_int16: bool
    panels: Derived[Float32_3D]


class Perceptron(Struct):
    """A `Network` for `apply_perceptron`."""

    input_means: Float32_1D
    input_scales: Float32_1D
    layers: tuple[DenseLayer, ...]


class PerceptronWorkspace(Struct):
    """The scratch memory of `apply_perceptron`."""

    activations: Float32_3D  # [2, rows, width]: a layer's inputs and outputs, alternately
    quantized: Float32_2D

    @classmethod
    def allocate(cls, max_width: int, row_count: int = BATCH_ROWS) -> Self:
        """Return a workspace for layers of up to `max_width` inputs and outputs.

        It serves any number of rows, in batches of at most `row_count`.
        """
        quantized = allocate_quantization_scratch(max_width, max(row_count, 1))
        width = round_up(max_width, PANEL_COLUMNS)
        return cls(allocate_aligned(2, len(quantized), width), quantized)


@kernel
def prepare_dense_layer(layer: DenseLayer) -> None:
    """Fill `layer.panels` from `layer.weights`."""
    weights, panels = layer.weights, layer.panels
    for k in range(panels.shape[1]):
        for panel in range(len(panels)):
            start, out = panel * PANEL_COLUMNS, panels[panel, k]
            column_count = min(weights.shape[1] - start, PANEL_COLUMNS)
            if not layer.use_int16:
                values = weights[k, start:]
                for column in range(column_count):
                    out[column] = values[column]
            else:
                # An odd last row is repeated, and is multiplied by the inputs' zero padding.
                even = weights[2 * k, start:]
                odd = weights[min(2 * k + 1, len(weights) - 1), start:]
                for column in range(column_count):
                    out[column] = pack_int16_pair(even[column], odd[column])


@kernel
def prepare_perceptron(network: Perceptron) -> None:
    """Fill the panels of every layer of `network`."""
    for layer in network.layers:
        prepare_dense_layer(layer)


@kernel
def apply_dense_layer(
    rows: Float32_2D,
    row_count: int,
    layer: DenseLayer,
    min_output: float,
    scratch: Float32_2D,
    out: Float32_2D,
) -> None:
    """Write the outputs of `layer` for `row_count` of `rows` to `out`, at least `min_output`.

    `out` needs `len(layer.biases)` columns. `scratch`, from `allocate_quantization_scratch`, is
    used only by an int16 layer.
    """
    scales, biases, use_int16 = layer.scales, layer.biases, layer.use_int16
    for start in range(0, row_count, BATCH_ROWS):
        sums, batch_size = out[start:], min(row_count - start, BATCH_ROWS)
        if use_int16:
            quantize_rows(rows[start:], batch_size, len(layer.weights), scratch)
            matmul_int16_into(scratch, batch_size, layer.panels, sums)
        else:
            matmul_into(rows[start:], batch_size, layer.panels, sums)
        for row in range(batch_size):
            row_scale = scratch[row, -1] if use_int16 else np.float32(1)
            for k in range(0, len(biases), LANES):
                values = load(sums, (row, k)) * row_scale * load(scales, k) + load(biases, k)
                store(sums, (row, k), maximum(values, min_output))


@kernel
def apply_perceptron(
    network: Perceptron,
    inputs: Float32_2D,
    row_count: int,
    workspace: PerceptronWorkspace,
    out: Float32_2D,
) -> None:
    """Write the outputs of `network` for the first `row_count` rows of `inputs` to `out`.

    `out` needs as many columns as the last layer has biases.
    """
    means, scales, activations = network.input_means, network.input_scales, workspace.activations
    for start in range(0, row_count, activations.shape[1]):
        batch_size = min(row_count - start, activations.shape[1])
        for row in range(batch_size):
            for k in range(0, len(means), LANES):
                count = len(means) - k
                values = load_partial(inputs, (start + row, k), count)
                values = (values - load_partial(means, k, count)) * load_partial(scales, k, count)
                store(activations, (0, row, k), values)
        for index in range(len(network.layers)):
            is_last = index == len(network.layers) - 1
            apply_dense_layer(
                activations[index % 2],
                batch_size,
                network.layers[index],
                NO_RELU if is_last else 0.0,
                workspace.quantized,
                out[start:] if is_last else activations[1 - index % 2],
            )


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """A dense layer: outputs = inputs @ (weights × scales) + biases.

    `weights` is int8 [inputs, outputs], which keeps files small. The field names are stored keys.
    """

    weights: Array
    scales: Float32
    biases: Float32

    @classmethod
    def from_float(cls, weights: Array, biases: Array) -> Self:
        """Quantize `weights` [inputs, outputs] to int8, with one scale per output."""
        scales = (np.abs(weights).max(axis=0) / 127 + 1e-12).astype(np.float32)
        return cls(np.round(weights / scales).astype(np.int8), scales, biases.astype(np.float32))

    @property
    def matrix(self) -> Float32:
        return self.weights * self.scales

    def build_tables(self, *, use_int16: bool) -> DenseLayer:
        """Return this layer, prepared for the kernels."""
        input_count, output_count = self.weights.shape
        scales, biases = allocate_aligned(2, round_up(output_count, PANEL_COLUMNS))
        scales[:output_count], biases[:output_count] = self.scales, self.biases
        panels = allocate_panels(input_count, output_count, use_int16=use_int16)
        layer = DenseLayer(np.ascontiguousarray(self.weights), scales, biases, use_int16, panels)
        prepare_dense_layer(layer)
        return layer


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A ReLU multilayer perceptron whose input is (inputs − input_means) × input_scales."""

    input_means: Float32
    input_scales: Float32
    layers: tuple[Layer, ...]

    @property
    def widths(self) -> list[int]:
        return [len(self.input_means), *(len(layer.biases) for layer in self.layers)]

    @classmethod
    def create_zeroed(cls, widths: list[int]) -> Self:
        """Return a network with the layer sizes `widths`, whose output is always zero."""
        layers = (
            Layer.from_float(np.zeros(shape), np.zeros(shape[1])) for shape in pairwise(widths)
        )
        return cls(np.zeros(widths[0], np.float32), np.ones(widths[0], np.float32), tuple(layers))

    def build_tables(self, *, use_int16: bool) -> Perceptron:
        """Return this network, prepared for the kernels."""
        return Perceptron(
            np.ascontiguousarray(self.input_means, np.float32),
            np.ascontiguousarray(self.input_scales, np.float32),
            tuple(layer.build_tables(use_int16=use_int16) for layer in self.layers),
        )

    @cached_property
    def _tables(self) -> Perceptron:
        return self.build_tables(use_int16=False)

    def __call__(self, inputs: Array) -> Float32:
        """Return the outputs [rows, widths[-1]] for `inputs` [rows, widths[0]]."""
        row_count, widths = len(inputs), self.widths
        if inputs.shape[1] != widths[0]:
            raise ValueError(f"the network has {widths[0]} inputs, not {inputs.shape[1]}")
        out = np.empty((row_count, round_up(widths[-1], PANEL_COLUMNS)), np.float32)
        apply_perceptron(
            self._tables,
            np.ascontiguousarray(inputs, np.float32),
            row_count,
            PerceptronWorkspace.allocate(max(widths), row_count),
            out,
        )
        return out[:, : widths[-1]]


def compute_layer_widths(
    input_width: int, hidden_width: int, output_width: int, taps: Taps
) -> list[list[int]]:
    """Return [inputs, outputs] for the input layer, each convolution and the output layer."""
    return [
        [input_width, hidden_width],
        *([len(offsets) * hidden_width, hidden_width] for offsets in taps),
        [hidden_width, output_width],
    ]


def compute_receptive_field(taps: Taps) -> tuple[int, int]:
    """Return the number of rows before and after an output row that affect it."""
    return -sum(offsets[0] for offsets in taps), sum(offsets[-1] for offsets in taps)


@dataclass(frozen=True, eq=False, repr=False)
class ResidualConvNet:
    """A network over time: a dense layer, residual convolutions, and another dense layer.

    Each of `layers` is a one-layer network with the widths from `compute_layer_widths`. The hidden
    width must be a multiple of `LANES`.
    """

    layers: tuple[Network, ...]
    taps: Taps
