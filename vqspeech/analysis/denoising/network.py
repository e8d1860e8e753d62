"""The denoiser's recurrent network, as a streaming kernel.

The bands form groups of four. Sub-band blocks share their weights among the groups, and so
generalize to new noises. Between them, full-band blocks read all groups at once:

    features → embedding → encoder → merge → full band → split → decoder → head → gains
                                   └──────────────────────────┘

A block's only recurrence is a moving average whose rate depends on its input (minGRU: Feng and
others, 2024). The state is therefore bounded, and every matmul takes a batch of rows: the groups of
one frame, or up to LANES frames.
"""

from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import IO

import numpy as np

from vqspeech.analysis.denoising.features import BAND_COUNT, BAND_PADDING, FEATURE_COUNT
from vqspeech.arrays import Array, Float32_1D, Float32_2D, Float32_3D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned, matmul_int16_into
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.nn import DenseLayer, Layer, prepare_dense_layer
from vqspeech.kernels.normalized_layer import (
    NormalizedLayer,
    apply_normalized_layer,
    build_normalized_layer,
    store_normalized_inputs,
)
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    approximate_exp,
    load,
    maximum,
    minimum,
    reduce_sum,
    shuffle,
    splat,
    sqrt,
    store,
    store_int16,
)

GROUP_BANDS = 4
GROUP_COUNT = BAND_COUNT // GROUP_BANDS
# A group's embedding also reads the nearest bands of the adjacent groups.
EMBEDDED_BANDS = GROUP_BANDS + 2 * BAND_PADDING
# The longest time constant is 1.9 s, so a long stream reaches no state that training did not.
MIN_UPDATE_RATE = 1 / 128
NORM_EPSILON = 1e-4
# The inputs of a `DenseLayer` are clipped to this magnitude, and stored as int16 with this gain.
_MAX_INPUT, _INPUT_GAIN = 127, 256
# Beyond this logit, a sigmoid is within 1e-5 of 0 or 1.
_MAX_LOGIT = 12
# Joins the embedded bands of two features.
_FEATURE_PAIR_LANES = (*range(EMBEDDED_BANDS), *range(LANES, LANES + EMBEDDED_BANDS))


class RecurrentBlock(Struct):
    """`input` gives rate logits, values and gates, from one group or from three adjacent ones."""

    input: NormalizedLayer
    output: DenseLayer


class DenoiserNetwork(Struct):
    """The layers. `positions` [GROUP_COUNT, group width] is added to the embedding."""

    embedding: DenseLayer
    positions: Float32_2D
    encoder: tuple[RecurrentBlock, ...]
    merge: DenseLayer
    full_band: tuple[RecurrentBlock, ...]
    split: NormalizedLayer
    decoder: tuple[RecurrentBlock, ...]
    head: DenseLayer


class Activations(Struct):
    """The state of the sub-band or the full-band blocks, and their workspace for one batch of rows.

    `means` is [blocks, groups, width]. `inputs` holds integers, and `scales` has one for each row.
    """

    means: Float32_3D
    hidden: Float32_2D
    scales: Float32_1D
    inputs: Float32_2D
    outputs: Float32_2D


class NetworkState(Struct):
    """`encoded` is the encoder's output, with the groups of each frame in one row."""

    subband: Activations
    full_band: Activations
    encoded: Float32_2D


def build_network(arrays: Mapping[str, Array]) -> DenoiserNetwork:
    """Return the network whose layers `arrays` holds, as `NAME.FIELD` for each field of `Layer`."""

    def get_layer(name: str) -> Layer:
        return Layer(*(arrays[f"{name}.{field}"] for field in ("weights", "scales", "biases")))

    def build_layer(name: str) -> DenseLayer:
        return get_layer(name).build_tables(use_int16=True)

    def build_blocks(name: str) -> tuple[RecurrentBlock, ...]:
        count = sum(key.startswith(name) and key.endswith("input.biases") for key in arrays)
        return tuple(
            RecurrentBlock(
                build_normalized_layer(get_layer(f"{name}.{n}.input")),
                build_layer(f"{name}.{n}.output"),
            )
            for n in range(count)
        )

    return DenoiserNetwork(
        embedding=build_layer("embedding"),
        positions=arrays["positions"],
        encoder=build_blocks("encoder"),
        merge=build_layer("merge"),
        full_band=build_blocks("full_band"),
        split=build_normalized_layer(get_layer("split")),
        decoder=build_blocks("decoder"),
        head=build_layer("head"),
    )


def write_weights(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write `arrays` as the fields of one .npy record, which loads faster than an .npz file."""
    fields = [(name, array.dtype, array.shape) for name, array in arrays.items()]
    np.save(file, np.array(tuple(arrays.values()), np.dtype(fields, align=True)))


def read_weights(file: IO[bytes]) -> dict[str, Array]:
    record = np.load(file)
    return {name: record[name] for name in record.dtype.names}


def read_bundled_weights() -> dict[str, Array]:
    with (resources.files(__package__) / "weights.npy").open("rb") as file:
        return read_weights(file)


@cache
def load_bundled_network() -> DenoiserNetwork:
    return build_network(read_bundled_weights())


def create_network_state(network: DenoiserNetwork) -> NetworkState:
    def allocate(block_count: int, group_count: int, width: int, max_width: int) -> Activations:
        return Activations(
            means=allocate_aligned(block_count, group_count, width),
            hidden=allocate_aligned(LANES, width),
            scales=allocate_aligned(LANES),
            inputs=allocate_aligned(LANES, max_width // 2),
            outputs=allocate_aligned(LANES, max_width),
        )

    group_width, (flat_width, full_width) = network.positions.shape[1], network.merge.weights.shape
    subband_count = len(network.encoder) + len(network.decoder)
    return NetworkState(
        subband=allocate(subband_count, GROUP_COUNT, group_width, 3 * group_width),
        full_band=allocate(len(network.full_band), 1, full_width, max(3 * full_width, flat_width)),
        encoded=allocate_aligned(LANES, flat_width),
    )


@kernel
def prepare_network(network: DenoiserNetwork) -> None:
    """Fill the derived arrays of every layer."""
    for layer in network.embedding, network.merge, network.head:
        prepare_dense_layer(layer)
    for blocks in network.encoder, network.full_band, network.decoder:
        for block in blocks:
            prepare_dense_layer(block.output)


@inline
def _compute_sigmoid(x: Vector) -> Vector:
    return 1 / (1 + approximate_exp(minimum(0 - x, _MAX_LOGIT)))


@inline
def _store_inputs(inputs: Float32_2D, row: int, column: int, values: Vector) -> None:
    """Store `values` as the inputs of a `DenseLayer`, from `column` on."""
    clipped = minimum(maximum(values, -_MAX_INPUT), _MAX_INPUT)
    store_int16(inputs, (row, column // 2), clipped * _INPUT_GAIN)


@kernel
def _store_input_rows(inputs: Float32_2D, rows: Float32_2D) -> None:
    for row in range(len(rows)):
        for k in range(0, rows.shape[1], LANES):
            _store_inputs(inputs, row, k, load(rows, (row, k)))


@kernel
def _add_layer_outputs(layer: DenseLayer, row_count: int, activations: Activations) -> None:
    """Add the outputs of `layer` for `activations.inputs` to `activations.hidden`."""
    hidden, sums = activations.hidden, activations.outputs
    matmul_int16_into(activations.inputs, row_count, layer.panels, sums)
    for k in range(0, hidden.shape[1], LANES):
        scales, biases = load(layer.scales, k) * (1 / _INPUT_GAIN), load(layer.biases, k)
        for row in range(row_count):
            store(hidden, (row, k), load(hidden, (row, k)) + load(sums, (row, k)) * scales + biases)


@kernel
def _apply_to_hidden(layer: NormalizedLayer, row_count: int, activations: Activations) -> None:
    """Fill `outputs` from the RMS-normalized `hidden`, of which `layer` reads one row or three."""
    hidden, scales, inputs = activations.hidden, activations.scales, activations.inputs
    width = hidden.shape[1]
    for row in range(row_count):
        squares = splat(0)
        for k in range(0, width, LANES):
            squares = squares + load(hidden, (row, k)) * load(hidden, (row, k))
        scales[row] = reduce_sum(squares)
    store(scales, 0, layer.input_gain / sqrt(load(scales, 0) * (1 / width) + NORM_EPSILON))
    centre = (layer.input_count - width) // 2
    for k in range(0, width, LANES):
        for row in range(row_count):
            values = load(hidden, (row, k)) * scales[row]
            store_normalized_inputs(inputs, row, centre + k, values)
            if centre and row > 0:
                store_normalized_inputs(inputs, row - 1, centre + width + k, values)
            if centre and row < row_count - 1:
                store_normalized_inputs(inputs, row + 1, k, values)
        if centre:
            store_normalized_inputs(inputs, 0, k, splat(0))
            store_normalized_inputs(inputs, row_count - 1, centre + width + k, splat(0))
    apply_normalized_layer(inputs, row_count, layer, activations.outputs)


@kernel
def _run_block(
    block: RecurrentBlock, block_index: int, row_count: int, activations: Activations
) -> None:
    """Add the block's output to `activations.hidden`, and advance its moving averages."""
    means, inputs, outputs = activations.means[block_index], activations.inputs, activations.outputs
    group_count, width = means.shape
    _apply_to_hidden(block.input, row_count, activations)
    for row in range(row_count):
        group = min(row, group_count - 1)
        for k in range(0, width, LANES):
            rate = _compute_sigmoid(load(outputs, (row, k))) * (1 - MIN_UPDATE_RATE)
            mean, gate = load(means, (group, k)), load(outputs, (row, 2 * width + k))
            mean = mean + (rate + MIN_UPDATE_RATE) * (load(outputs, (row, width + k)) - mean)
            store(means, (group, k), mean)
            _store_inputs(inputs, row, k, mean * gate * _compute_sigmoid(gate))
    _add_layer_outputs(block.output, row_count, activations)


@kernel
def _encode_frame(network: DenoiserNetwork, features: Float32_2D, subband: Activations) -> None:
    """Write the encoder's output for one frame's `features` to `subband.hidden`."""
    for group in range(GROUP_COUNT):
        for feature in range(0, FEATURE_COUNT, 2):
            first = load(features, (feature, group * GROUP_BANDS))
            second = load(features, (feature + 1, group * GROUP_BANDS))
            values = shuffle(first, second, _FEATURE_PAIR_LANES)
            _store_inputs(subband.inputs, group, feature * EMBEDDED_BANDS, values)
    copy_array(subband.hidden, network.positions)
    _add_layer_outputs(network.embedding, GROUP_COUNT, subband)
    for n in range(len(network.encoder)):
        _run_block(network.encoder[n], n, GROUP_COUNT, subband)


@kernel
def _run_full_band(network: DenoiserNetwork, frame_count: int, state: NetworkState) -> None:
    """Write the output of `network.split` for `state.encoded` to `state.full_band.outputs`."""
    full_band = state.full_band
    _store_input_rows(full_band.inputs, state.encoded[:frame_count])
    clear_array(full_band.hidden[:frame_count])
    _add_layer_outputs(network.merge, frame_count, full_band)
    for n in range(len(network.full_band)):
        _run_block(network.full_band[n], n, frame_count, full_band)
    _apply_to_hidden(network.split, frame_count, full_band)


@kernel
def _decode_frame(
    network: DenoiserNetwork, state: NetworkState, frame: int, logits: Float32_2D
) -> None:
    """Write the logits of the gains of `frame` to its lane of `logits`."""
    subband, head, split = state.subband, network.head, state.full_band.outputs
    for k in range(0, state.encoded.shape[1], LANES):
        store(subband.hidden, (0, k), load(state.encoded, (frame, k)) + load(split, (frame, k)))
    for n in range(len(network.decoder)):
        _run_block(network.decoder[n], len(network.encoder) + n, GROUP_COUNT, subband)
    _store_input_rows(subband.inputs, subband.hidden)
    sums = subband.outputs
    matmul_int16_into(subband.inputs, GROUP_COUNT, head.panels, sums)
    for column in range(GROUP_BANDS):
        scale, bias = head.scales[column] / np.float32(_INPUT_GAIN), head.biases[column]
        for group in range(GROUP_COUNT):
            logits[group * GROUP_BANDS + column, frame] = sums[group, column] * scale + bias


@kernel
def compute_gains(
    network: DenoiserNetwork,
    state: NetworkState,
    features: Float32_3D,
    frame_count: int,
    logit_offsets: Float32_1D,
    gains: Float32_2D,
) -> None:
    """Write the amplitude gains of up to LANES frames to the lane array `gains`.

    `logit_offsets` has a value for each frame, which is added to the logits of its gains.
    """
    for frame in range(frame_count):
        _encode_frame(network, features[frame], state.subband)
        copy_array(state.encoded[frame], state.subband.hidden)
    _run_full_band(network, frame_count, state)
    for frame in range(frame_count):
        _decode_frame(network, state, frame, gains)
    for band in range(BAND_COUNT):
        store(gains, (band, 0), _compute_sigmoid(load(gains, (band, 0)) + load(logit_offsets, 0)))
