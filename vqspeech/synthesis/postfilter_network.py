"""The post-filter's stored weights, and its frame network as a streaming kernel.

The frame network has residual convolutions in time between two dense layers. Each convolution keeps
the last rows of its input, so no row is computed twice.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from vqspeech.arrays import Float32_2D, Float32_3D, Int32_2D
from vqspeech.config import Config
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import copy_array
from vqspeech.kernels.nn import (
    Network,
    Perceptron,
    PerceptronWorkspace,
    ResidualConvNet,
    Taps,
    apply_perceptron,
    compute_layer_widths,
    prepare_perceptron,
)
from vqspeech.kernels.simd import LANES, load, store
from vqspeech.kernels.sparse import (
    ActiveInputs,
    SparseLayer,
    add_sparse_products,
    allocate_activations,
    allocate_active_inputs,
    apply_sparse_layer,
    build_sparse_layer,
    find_active_inputs,
    prepare_sparse_layer,
)
from vqspeech.synthesis.band_network import BAND_TAPS, get_band_network_widths
from vqspeech.synthesis.frames import SCALAR_FEATURE_COUNT

# The frame offsets that each convolution reads. Positive ones add to the delay of live decoding.
_CAUSAL_TAPS = ((-2, -1, 0), (-2, -1, 0), (-3, -2, 0), (-8, -4, 0), (-2, -1, 0))
_TAPS = ((-1, 0, 1), (-1, 0, 1), *_CAUSAL_TAPS[2:])
_HISTORY_ROWS = max(taps[-1] - taps[0] for taps in _TAPS)


@dataclass(frozen=True, eq=False, repr=False)
class PostfilterWeights:
    """The network that sets each frame's target, and any that corrects the second pass."""

    frame_network: ResidualConvNet
    band_network: ResidualConvNet | None = None

    @classmethod
    def from_layers(cls, layers: Iterable[Network], config: Config) -> Self:
        """Group `layers`, which have the widths of `get_postfilter_widths`, into the networks."""
        taps, layers = get_postfilter_taps(config), tuple(layers)
        frame_layers, band_layers = layers[: len(taps) + 2], layers[len(taps) + 2 :]
        band_network = ResidualConvNet(band_layers, BAND_TAPS) if band_layers else None
        return cls(ResidualConvNet(frame_layers, taps), band_network)

    @property
    def layers(self) -> tuple[Network, ...]:
        return self.frame_network.layers + (self.band_network.layers if self.band_network else ())


class PostfilterNetwork(Struct):
    """The tables of a `ResidualConvNet`, whose ascending frame offsets are the rows of `taps`."""

    input_layer: Perceptron
    convolutions: tuple[SparseLayer, ...]
    taps: Int32_2D
    output_layer: SparseLayer


class PostfilterNetworkState(Struct):
    """The `histories` [convolutions, rows, width] of the convolutions' inputs, and scratch rows.

    Attributes:
        hidden: two buffers, for a layer's input and output. New rows follow the history's.
    """

    histories: Float32_3D
    hidden: Float32_3D
    active: ActiveInputs
    workspace: PerceptronWorkspace


def get_postfilter_taps(config: Config) -> Taps:
    """Return the frame offsets of each convolution. With `config.realtime`, none is positive."""
    return _CAUSAL_TAPS if config.realtime else _TAPS


def count_postfilter_inputs(band_count: int) -> int:
    """Return the input width: two band spectra, the pitch, the voicing and the stage counts."""
    return 2 * band_count + SCALAR_FEATURE_COUNT


def get_frame_network_widths(config: Config) -> list[list[int]]:
    """Return the widths of each layer of the frame network."""
    input_width, taps = count_postfilter_inputs(config.detail_bands), get_postfilter_taps(config)
    return compute_layer_widths(input_width, config.corrector_width, 2 * config.detail_bands, taps)


def get_postfilter_widths(config: Config) -> list[list[int]]:
    """Return the widths of each of `PostfilterWeights.layers`."""
    return get_frame_network_widths(config) + get_band_network_widths(config)


def build_postfilter_network(network: ResidualConvNet) -> PostfilterNetwork:
    input_layer, *convolutions, output_layer = network.layers
    taps = np.array(network.taps, np.int32)
    return PostfilterNetwork(
        input_layer.build_tables(use_int16=True),
        tuple(build_sparse_layer(layer.layers[0], taps.shape[1]) for layer in convolutions),
        taps,
        build_sparse_layer(output_layer.layers[0]),
    )


@kernel
def prepare_postfilter_network(network: PostfilterNetwork) -> None:
    prepare_perceptron(network.input_layer)
    for index in range(len(network.convolutions)):
        prepare_sparse_layer(network.convolutions[index])
    prepare_sparse_layer(network.output_layer)


def create_network_state(network: PostfilterNetwork, batch_rows: int) -> PostfilterNetworkState:
    """Return a state for calls with up to `batch_rows` rows."""
    width, row_count = len(network.convolutions[0].biases), _HISTORY_ROWS + batch_rows
    return PostfilterNetworkState(
        allocate_aligned(len(network.convolutions), _HISTORY_ROWS, width),
        allocate_activations(2 * row_count, width).reshape(2, row_count, width),
        allocate_active_inputs(row_count, width),
        PerceptronWorkspace.allocate(max(len(network.input_layer.input_means), width)),
    )


@kernel
def _apply_convolution(
    network: PostfilterNetwork, state: PostfilterNetworkState, index: int, row_count: int
) -> None:
    """Compute `hidden + convolution(relu(hidden))` for layer `index`, late by its last tap."""
    layer, taps = network.convolutions[index], network.taps[index]
    span = taps[-1] - taps[0]
    rows = state.hidden[index % 2][_HISTORY_ROWS - span :]
    out = state.hidden[1 - index % 2][_HISTORY_ROWS : _HISTORY_ROWS + row_count]
    copy_array(rows, state.histories[index][:span])
    copy_array(state.histories[index], rows[row_count : row_count + span])
    for row in range(row_count):
        for k in range(0, out.shape[1], LANES):
            store(out, (row, k), load(rows, (row - taps[0], k)) + load(layer.biases, k))
    find_active_inputs(layer, rows, span + row_count, state.active)
    for tap in range(len(taps)):
        add_sparse_products(layer, tap, state.active, taps[tap] - taps[0], out)


@kernel
def apply_postfilter_network(
    network: PostfilterNetwork,
    state: PostfilterNetworkState,
    inputs: Float32_2D,
    row_count: int,
    out: Float32_2D,
) -> None:
    """Consume `row_count` rows of `inputs`, and write as many, late by the look-ahead."""
    hidden = state.hidden[0][_HISTORY_ROWS:]
    apply_perceptron(network.input_layer, inputs, row_count, state.workspace, hidden)
    for index in range(len(network.convolutions)):
        _apply_convolution(network, state, index, row_count)
    hidden = state.hidden[len(network.convolutions) % 2][_HISTORY_ROWS:]
    apply_sparse_layer(network.output_layer, hidden, row_count, state.active, out)
