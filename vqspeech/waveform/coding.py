"""The waveform layer's symbols, which follow the other layers' in a payload.

In units of its step, a coefficient is its pitch prediction plus a *residual*. That is a linear
prediction from the two residuals below it, plus an integer *innovation*. Innovations are
trellis-coded: the state selects one of two quantizers, with the even or the odd integers and zero,
and the parity of each index selects the next state. Every `code_…` kernel works in both directions.
"""

import numpy as np

from vqspeech.arrays import Float32_2D, Int32_1D, UInt8_1D
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.entropy.range_coder import (
    RangeCoder,
    accumulate_frequencies,
    code_interval,
    code_symbol,
    code_uniform,
    peek_frequency,
)
from vqspeech.kernels import inline, kernel, strict_kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.waveform.buffers import WaveformBlocks, WaveformWorkspace
from vqspeech.waveform.context import (
    MAX_STEP_INDEX,
    MAX_STEPS,
    MIN_STEPS,
    finish_band,
    finish_frame,
    predict_band,
    start_frame,
)
from vqspeech.waveform.model import (
    FREQUENCY_TOTAL,
    LEVELS_PER_OCTAVE,
    MIN_SCALE_EXPONENT,
    SCALE_LEVEL_COUNT,
    SYMBOL_COUNT,
)
from vqspeech.waveform.planes import MARGIN_BINS
from vqspeech.waveform.planes import CoderPlane as Plane
from vqspeech.waveform.tables import WaveformTables

STATE_COUNT = 8
ESCAPE_SYMBOL = SYMBOL_COUNT - 1
# Each block starts with a change of the step index, or with the symbol that ends the layer.
STEP_CHANGES = (-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, 32)
END_SYMBOL = len(STEP_CHANGES)
_STEP_CHANGE_TABLE = accumulate_frequencies([1, 1, 2, 3, 8, 224, 8, 3, 2, 1, 1, 1, 1])
_FIRST_BLOCK_FLAG_TABLE = accumulate_frequencies([7, 1])

# The parity-check polynomials of Ungerboeck's code with 8 states, without their lowest bits.
_QUANTIZER_FEEDBACK, _PARITY_FEEDBACK = 0o13 >> 1, 0o04 >> 1
# A float32's exponent and two highest mantissa bits are a logarithm with four levels per octave.
_LEVEL_SHIFT, _FIRST_LEVEL = 21, (127 + MIN_SCALE_EXPONENT) * LEVELS_PER_OCTAVE
_MAX_SHIFT, _MAX_ESCAPE_BITS = 10, 15


@inline
def advance_state(state: int, magnitude: int) -> int:
    """Return the trellis state after an index of `magnitude`."""
    return (state >> 1) ^ ((state & 1) * _QUANTIZER_FEEDBACK) ^ ((magnitude & 1) * _PARITY_FEEDBACK)


@inline
def dequantize_magnitude(state: int, magnitude: int) -> int:
    """Return the innovation of an index of `magnitude`, which is at least 0."""
    return max(2 * magnitude - (state & 1), 0)


@inline
def select_context(state: int, scale: np.float32) -> tuple[int, int]:
    """Return the context for `scale`, and the number of a magnitude's low bits that bypass it."""
    level = max((int(np.float32(scale).view(np.int32)) >> _LEVEL_SHIFT) - _FIRST_LEVEL, 0)
    shift = min(max((level - SCALE_LEVEL_COUNT) // LEVELS_PER_OCTAVE + 1, 0), _MAX_SHIFT)
    level = min(level - shift * LEVELS_PER_OCTAVE, SCALE_LEVEL_COUNT - 1)
    return (state & 1) * SCALE_LEVEL_COUNT + level, shift


@inline
def compute_mean_and_scale(
    planes: Float32_2D, k: int, first: np.float32, second: np.float32
) -> tuple[np.float32, np.float32]:
    """Return the distribution of the residual of bin `k`, given the two below it."""
    column = np.uint64(MARGIN_BINS + k)
    mean = planes[Plane.FIRST_MEAN_WEIGHT.value, column] * first
    mean += planes[Plane.SECOND_MEAN_WEIGHT.value, column] * second
    scale = planes[Plane.SCALE.value, column]
    scale += planes[Plane.FIRST_SCALE_WEIGHT.value, column] * abs(first)
    return mean, scale + planes[Plane.SECOND_SCALE_WEIGHT.value, column] * abs(second)


@inline
def _code_table_symbol(coder: RangeCoder, data: UInt8_1D, cumulative: Int32_1D, symbol: int) -> int:
    """Code `symbol` with a linear search, since most symbols are 0."""
    if coder.is_decoding:
        target, symbol = peek_frequency(coder, FREQUENCY_TOTAL), 0
        while cumulative[symbol + 1] <= target:
            symbol += 1
    start = cumulative[symbol]
    code_interval(coder, data, start, cumulative[symbol + 1] - start, FREQUENCY_TOTAL)
    return symbol


@kernel
def _code_escape(coder: RangeCoder, data: UInt8_1D, excess: int) -> int:
    """Code `excess`, which is at least 0, in an exponential Golomb code."""
    bit_count = 0
    while bit_count < _MAX_ESCAPE_BITS and code_uniform(
        coder, data, 2, int(excess + 1 >= 2 << bit_count)
    ):
        bit_count += 1
    first = (1 << bit_count) - 1
    return first + code_uniform(coder, data, 1 << bit_count, excess - first)


@strict_kernel
def code_band(
    tables: WaveformTables,
    workspace: WaveformWorkspace,
    band: int,
    coder: RangeCoder,
    data: UInt8_1D,
) -> None:
    """Code the indices of `band` after `predict_band`, and reconstruct its coefficients."""
    planes, state = workspace.planes, workspace.trellis_state
    start, stop = tables.band_edges[band], tables.band_edges[band + 1]
    indices, residuals = planes[Plane.INDEX.value, MARGIN_BINS:], planes[Plane.RESIDUAL.value]
    limit = np.float32(MAX_STEPS)
    contexts, symbols = (
        planes[Plane.CONTEXT.value, MARGIN_BINS:],
        planes[Plane.SYMBOL.value, MARGIN_BINS:],
    )
    first, second = residuals[MARGIN_BINS + start - 1], residuals[MARGIN_BINS + start - 2]
    for k in range(start, stop):
        mean, scale = compute_mean_and_scale(planes, k, first, second)
        context, shift = select_context(state, scale)
        magnitude, cumulative = int(abs(indices[k])), tables.cumulative_frequencies[context]
        symbol = _code_table_symbol(coder, data, cumulative, min(magnitude >> shift, ESCAPE_SYMBOL))
        contexts[k], symbols[k] = context, symbol
        if symbol == ESCAPE_SYMBOL:
            symbol += _code_escape(coder, data, (magnitude >> shift) - ESCAPE_SYMBOL)
        low_bits = code_uniform(coder, data, 1 << shift, magnitude % (1 << shift)) if shift else 0
        magnitude = symbol << shift | low_bits
        innovation = dequantize_magnitude(state, magnitude)
        if magnitude and code_uniform(coder, data, 2, int(indices[k] < 0)):
            innovation = -innovation
        residual = min(max(mean + np.float32(innovation), -limit), limit)
        first, second = residual if abs(residual) >= MIN_STEPS else np.float32(0), first
        residuals[MARGIN_BINS + k], state = first, advance_state(state, magnitude)
    workspace.trellis_state = state
    finish_band(planes, start, stop)


@kernel
def code_header(
    workspace: WaveformWorkspace, block_count: int, coder: RangeCoder, data: UInt8_1D
) -> None:
    """Code the first block and step index of `workspace`, and clear its history."""
    if code_symbol(coder, data, _FIRST_BLOCK_FLAG_TABLE, int(workspace.first_block > 0)):
        workspace.first_block = 1 + code_uniform(
            coder, data, block_count, workspace.first_block - 1
        )
    else:
        workspace.first_block = 0
    workspace.step_index = code_uniform(coder, data, MAX_STEP_INDEX + 1, workspace.step_index)
    clear_array(workspace.planes)
    clear_array(workspace.predictor)


@kernel
def code_step_change(
    workspace: WaveformWorkspace, symbol: int, coder: RangeCoder, data: UInt8_1D
) -> bool:
    """Code the `symbol` that starts a block, and return whether the layer continues."""
    symbol = code_symbol(coder, data, _STEP_CHANGE_TABLE, symbol)
    if symbol == END_SYMBOL:
        return False
    workspace.step_index = min(max(workspace.step_index + STEP_CHANGES[symbol], 0), MAX_STEP_INDEX)
    return True


@strict_kernel
def read_waveform(
    tables: WaveformTables,
    workspace: WaveformWorkspace,
    blocks: BlockBuffer,
    block_count: int,
    coder: RangeCoder,
    data: UInt8_1D,
    out: WaveformBlocks,
) -> None:
    """Read the layer of a segment, whose base layer is the first `block_count` of `blocks`.

    `coder` has read the preceding fields of the payload `data`. Any bytes are valid.
    """
    clear_array(out.is_coded[:block_count])
    if not block_count:
        return
    code_header(workspace, block_count, coder, data)
    planes, bins = workspace.planes, slice(MARGIN_BINS, MARGIN_BINS + tables.bin_count)
    for block in range(workspace.first_block, block_count):
        if not blocks.levels[block]:
            continue
        if not code_step_change(workspace, 0, coder, data):
            return
        out.is_coded[block], out.step_indices[block] = True, workspace.step_index
        out.levels[block] = blocks.levels[block]
        for frame in range(block * tables.block_frames, (block + 1) * tables.block_frames):
            start_frame(tables, workspace, blocks, block_count, frame)
            for band in range(len(tables.band_edges) - 1):
                predict_band(tables, workspace, band)
                code_band(tables, workspace, band, coder, data)
            finish_frame(tables, workspace)
            copy_array(out.coefficients[frame], planes[Plane.COEFFICIENT.value, bins])
            copy_array(out.relative_steps[frame], planes[Plane.RELATIVE_STEP.value, bins])
            copy_array(out.scales[frame], planes[Plane.SCALE.value, bins])
