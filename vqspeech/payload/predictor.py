"""Block prediction, and the reconstruction of a stream from its codeword indices.

The encoder, the decoder and the trainer all run these steps. A predictor *state* is one row: the
previous block's log spectra (padded to full SIMD vectors), the running mean spectrum, the weight of
that mean, and the previous block's stage count.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Int32, Int32_1D, Int32_2D
from vqspeech.kernels import Struct, inline, kernel, strict_kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import (
    LANES,
    load,
    load_partial,
    maximum,
    minimum,
    round_up,
    store,
    store_partial,
)
from vqspeech.kernels.sparse import (
    ActiveInputs,
    SparseLayer,
    allocate_activations,
    allocate_active_inputs,
    apply_strict_layer,
    find_active_inputs,
)
from vqspeech.payload.codewords import CodewordTables
from vqspeech.payload.symbols import count_block_stages

# The time constant of the running mean, in coded blocks.
_MEAN_TIME_CONSTANT_BLOCKS = 32.0


class BlockShape(Struct):
    """The dimensions of a stream's block, and the range of its log values."""

    frame_count: int
    band_count: int
    min_value: float
    max_value: float
    # A block with no stages repeats the previous frame this much closer to 0, so pauses fade out.
    decay: float

    @property
    def size(self) -> int:
        return self.frame_count * self.band_count

    @property
    def state_size(self) -> int:
        return round_up(self.size) + self.band_count + 2


class PredictorTables(Struct):
    """A stream's predictor network and codewords, in the memory layout that the kernels read.

    The predictor is recursive, and on a sustained sound it can amplify any rounding error. So the
    search and the decoder compute the same bits, with strict sparse layers.
    """

    shape: BlockShape
    input_means: Float32_1D
    input_scales: Float32_1D
    hidden_layer: SparseLayer
    output_layer: SparseLayer
    codewords: CodewordTables
    stage_offsets: Int32_1D


class PredictorWorkspace(Struct):
    """The scratch memory of a stream's reconstruction, with one row for each path."""

    states: Float32_2D
    hidden: Float32_2D
    corrections: Float32_2D
    all_inputs: ActiveInputs  # lists every column, because the hidden layer's input has no ReLU
    active_hidden: ActiveInputs

    @classmethod
    def allocate(cls, predictors: Sequence[PredictorTables], row_count: int = 1) -> Self:
        """Return a workspace that serves each of `predictors`."""
        width = max((max(each.hidden_layer.weights.shape) for each in predictors), default=0)
        states, hidden, corrections = (allocate_activations(row_count, width) for _ in range(3))
        all_inputs, active_hidden = (allocate_active_inputs(row_count, width) for _ in range(2))
        all_inputs.columns[:] = np.arange(width)
        return cls(states, hidden, corrections, all_inputs, active_hidden)


@strict_kernel
def predict_corrections(
    tables: PredictorTables, states: Float32_2D, workspace: PredictorWorkspace
) -> None:
    """Write the network's output for each row of `states` to `workspace.corrections`."""
    means, scales, row_count = tables.input_means, tables.input_scales, len(states)
    for row in range(row_count):
        state, inputs = states[row], workspace.all_inputs.values[row]
        for k in range(len(means)):
            inputs[k] = (state[k] - means[k]) * scales[k]
        workspace.all_inputs.counts[row // 2] = len(means)
    hidden, corrections = workspace.hidden[:row_count], workspace.corrections[:row_count]
    apply_strict_layer(tables.hidden_layer, workspace.all_inputs, hidden)
    find_active_inputs(tables.output_layer, hidden, row_count, workspace.active_hidden)
    apply_strict_layer(tables.output_layer, workspace.active_hidden, corrections)


@strict_kernel
def extrapolate_block(shape: BlockShape, states: Float32_2D, row: int) -> None:
    """Fill the block in `states[row]` with its last frame, moved towards 0 by `shape.decay`."""
    band_count, decay = shape.band_count, np.float32(shape.decay)
    last_offset = (shape.frame_count - 1) * band_count
    for band in range(0, band_count, LANES):
        values = load_partial(states, (row, last_offset + band), band_count - band)
        values = values - minimum(maximum(values, -decay), decay)
        for frame in range(shape.frame_count):
            store_partial(states, (row, frame * band_count + band), band_count - band, values)


@inline
def add_row(states: Float32, row: int, table: Float32, table_row: int, size: int) -> None:
    """Add the first `size` log values of `table[table_row]` to the block in `states[row]`."""
    for k in range(0, size, LANES):
        store(states, (row, k), load(states, (row, k)) + load(table, (table_row, k)))


@strict_kernel
def update_predictor_state(
    shape: BlockShape, states: Float32_2D, row: int, stage_count: int
) -> None:
    """Clip the finished block in `states[row]`, and update its running mean and stage count."""
    band_count, frame_count = shape.band_count, shape.frame_count
    mean_offset = round_up(frame_count * band_count)
    # Every range includes 0, so the padding does not change.
    for k in range(0, mean_offset, LANES):
        values = maximum(load(states, (row, k)), shape.min_value)
        store(states, (row, k), minimum(values, shape.max_value))
    if stage_count:
        # The mean starts as a cumulative average: `weight` takes the values 1/2, 2/3, 3/4 ...
        weight = states[row, mean_offset + band_count]
        step = np.float32(max(1 - weight, 1 / _MEAN_TIME_CONSTANT_BLOCKS))
        for band in range(0, band_count, LANES):
            count = band_count - band
            mean = load_partial(states, (row, mean_offset + band), count)
            mean = mean - step * mean
            for frame in range(frame_count):
                values = load_partial(states, (row, frame * band_count + band), count)
                mean = mean + step / np.float32(frame_count) * values
            store_partial(states, (row, mean_offset + band), count, mean)
        states[row, mean_offset + band_count] = 1 / (2 - weight)
    states[row, mean_offset + band_count + 1] = stage_count


@strict_kernel
def reconstruct_block(
    tables: PredictorTables, indices: Int32_1D, workspace: PredictorWorkspace, out: Float32_1D
) -> None:
    """Write the unclipped values of one block's `indices` to `out`, and advance the state.

    `workspace.states` must be cleared before a stream's first block.
    """
    states, spectra = workspace.states, tables.codewords.log_spectra
    stage_count = count_block_stages(indices)
    if stage_count:
        predict_corrections(tables, states, workspace)
    extrapolate_block(tables.shape, states, 0)
    if stage_count:
        add_row(states, 0, workspace.corrections, 0, spectra.shape[1])
    for stage in range(stage_count):
        add_row(states, 0, spectra, tables.stage_offsets[stage] + indices[stage], spectra.shape[1])
    copy_array(out, states[0, : tables.shape.frame_count * tables.shape.band_count])
    update_predictor_state(tables.shape, states, 0, stage_count)


@strict_kernel
def reconstruct_stream(
    tables: PredictorTables, indices: Int32_2D, workspace: PredictorWorkspace, out: Float32_2D
) -> None:
    """Write the unclipped values of `indices` [blocks, stages] to the rows of `out`."""
    clear_array(workspace.states)
    for block in range(len(indices)):
        reconstruct_block(tables, indices[block], workspace, out[block])


@kernel
def _reconstruct_with_states(
    tables: PredictorTables,
    indices: Int32_2D,
    workspace: PredictorWorkspace,
    states: Float32_2D,
    out: Float32_2D,
) -> None:
    for block in range(len(indices)):
        copy_array(states[block], workspace.states[0, : states.shape[1]])
        reconstruct_block(tables, indices[block], workspace, out[block])


def reconstruct_blocks(
    tables: PredictorTables, indices: Int32, states: Float32 | None = None
) -> Float32:
    """Return the unclipped log spectra [blocks, frames × bands] of `indices` [blocks, stages].

    If `states` [blocks, state size] is given, it receives the predictor state before each block.
    """
    out = np.empty((len(indices), tables.shape.size), np.float32)
    indices = np.ascontiguousarray(indices, np.int32)
    workspace = PredictorWorkspace.allocate([tables])
    if states is None:
        reconstruct_stream(tables, indices, workspace, out)
    else:
        _reconstruct_with_states(tables, indices, workspace, states, out)
    return out
