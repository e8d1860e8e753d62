"""Small perceptrons that run at every frequency bin, with one bin or frame in each SIMD lane.

A network reads *planes*, which are equally shaped arrays of features. Each input is a *tap*: one
plane at a constant offset from the bin. The first layer is thus a sparse convolution.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Float32_3D, Int32_1D
from vqspeech.kernels import Struct, inline, kernel, strict_kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.simd import LANES, load, maximum, splat, store

# The outputs that are summed together. Every layer's width is a multiple of this.
TILE_OUTPUTS = 4
MAX_WIDTH = 128
_LOWEST_FLOAT = -3e38


class BinLayer(Struct):
    """A dense layer. `tiles` is [outputs / `TILE_OUTPUTS`, inputs × `TILE_OUTPUTS`]."""

    tiles: Float32_2D
    biases: Float32_1D


class BinNetwork(Struct):
    """A perceptron with ReLUs between its layers.

    Attributes:
        input_offsets, output_offsets: where each input is read and each output is written in the
            flattened planes, relative to the bin's index.
    """

    layers: tuple[BinLayer, ...]
    input_offsets: Int32_1D
    output_offsets: Int32_1D


def build_network(
    matrices: Sequence[Float32], input_offsets: Iterable[int], output_offsets: Iterable[int]
) -> BinNetwork:
    """Return the network of `matrices` [inputs + 1, outputs], whose last rows are the biases."""
    layers = []
    for matrix in matrices:
        tiles = matrix[:-1].reshape(len(matrix) - 1, -1, TILE_OUTPUTS).swapaxes(0, 1)
        layers.append(BinLayer(tiles.reshape(len(tiles), -1).copy(), matrix[-1].copy()))
    return BinNetwork(
        tuple(layers), np.fromiter(input_offsets, np.int32), np.fromiter(output_offsets, np.int32)
    )


def allocate_activations() -> Float32_3D:
    """Return the scratch memory of a network."""
    return allocate_aligned(2, MAX_WIDTH, LANES)


@inline
def _apply_layer(layer: BinLayer, inputs: Float32_2D, floor: float, outputs: Float32_2D) -> None:
    biases = layer.biases
    for tile in range(len(layer.tiles)):
        weights, first = layer.tiles[tile], tile * TILE_OUTPUTS
        a, b = splat(biases[first]), splat(biases[first + 1])
        c, d = splat(biases[first + 2]), splat(biases[first + 3])
        for row in range(len(weights) // TILE_OUTPUTS):
            x, k = load(inputs, (row, 0)), row * TILE_OUTPUTS
            a, b = a + x * weights[np.uint64(k)], b + x * weights[np.uint64(k + 1)]
            c, d = c + x * weights[np.uint64(k + 2)], d + x * weights[np.uint64(k + 3)]
        store(outputs, (first, 0), maximum(a, floor))
        store(outputs, (first + 1, 0), maximum(b, floor))
        store(outputs, (first + 2, 0), maximum(c, floor))
        store(outputs, (first + 3, 0), maximum(d, floor))


@inline
def _apply_layers(
    network: BinNetwork, planes: Float32_1D, start: int, stop: int, activations: Float32_3D
) -> None:
    layer_count = len(network.layers)
    for index in range(start, stop, LANES):
        for row, offset in enumerate(network.input_offsets):
            store(activations, (0, row, 0), load(planes, index + offset))
        for number in range(layer_count):
            floor = 0.0 if number < layer_count - 1 else _LOWEST_FLOAT
            inputs, outputs = activations[number % 2], activations[1 - number % 2]
            _apply_layer(network.layers[number], inputs, floor, outputs)
        for row, offset in enumerate(network.output_offsets):
            store(planes, index + offset, load(activations, (layer_count % 2, row, 0)))


@kernel
def apply_network(
    network: BinNetwork, planes: Float32_1D, start: int, stop: int, activations: Float32_3D
) -> None:
    """Evaluate `network` at the indices `start` to `stop` of the flattened `planes`."""
    _apply_layers(network, planes, start, stop, activations)


@strict_kernel
def apply_strict_network(
    network: BinNetwork, planes: Float32_1D, start: int, stop: int, activations: Float32_3D
) -> None:
    """Compute `apply_network` with the same bits on every target."""
    _apply_layers(network, planes, start, stop, activations)
