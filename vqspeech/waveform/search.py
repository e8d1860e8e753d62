"""The waveform layer's encoder, and its rate control.

A histogram of the remaining coefficients, relative to their steps, estimates their bits at any step
index. Each block takes the index at which that estimate, calibrated by the blocks before it, meets
the remaining budget. One pass thus fills the budget with a nearly constant step.
"""

import math
from typing import Self

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D, UInt8_1D
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.entropy.range_coder import RangeCoder, copy_coder, count_coded_bits, finish_encoding
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned, matmul_into
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, absolute, load, log, maximum, minimum, store
from vqspeech.waveform.buffers import WaveformWorkspace
from vqspeech.waveform.coding import (
    STEP_CHANGES,
    code_band,
    code_header,
    code_step_change,
)
from vqspeech.waveform.context import (
    LOG_PER_STEP_INDEX,
    MAX_STEP_INDEX,
    compute_steps,
    finish_frame,
    predict_band,
    start_frame,
)
from vqspeech.waveform.mdct import fold_frame
from vqspeech.waveform.planes import MARGIN_BINS
from vqspeech.waveform.planes import CoderPlane as Plane
from vqspeech.waveform.tables import WaveformTables
from vqspeech.waveform.trellis import Trellis, compute_symbol_costs, search_band

# The `step_index` that spends the whole budget, and the result if not even the header fits.
FILL_BUDGET = NO_FIT = -1

# A coefficient's *size* is the step index at which it equals one step.
_SIZE_COUNT = 192
# The estimated bits of a coefficient, by its size minus the step index plus `MAX_STEP_INDEX`.
_SIZE_RATIOS = np.exp(LOG_PER_STEP_INDEX * np.arange(-MAX_STEP_INDEX, _SIZE_COUNT))
_SIZE_BITS = np.round(0.22 * np.log2(1 + (1.8 * _SIZE_RATIOS) ** 6), 4).astype(np.float32)
# The calibration starts as if this fraction of the budget had been estimated exactly.
_CALIBRATION_PRIOR_FRACTION = 0.25
# The step index changes only if the estimate then comes this much closer to the budget.
_STEP_CHANGE_PENALTY = 0.02
# The bits that the end symbol and the message's termination can take.
_END_BITS = 9
# A block must leave the later ones this fraction of their estimated bits at its own step index.
_MIN_RESERVE_FRACTION = 0.7
_MIN_RATIO = 1e-6


class WaveformSearch(Struct):
    """One thread's memory for encoding.

    Attributes:
        coefficients: the segment's MDCT [frames, bins].
        sizes: [frames, bins], each coefficient's size.
        histogram: the count of each size among the blocks that are not yet coded.
        saved_planes, saved_predictor, saved_coder: the state before the current block.
        trace: for training, receives `workspace.planes` of as many frames as it has room for.
    """

    workspace: WaveformWorkspace
    trellis: Trellis
    window_samples: Float32_1D
    folded: Float32_2D
    coefficients: Float32_2D
    sizes: Float32_2D
    histogram: Float32_1D
    saved_planes: Float32_2D
    saved_predictor: Float32_2D
    saved_coder: RangeCoder
    trace: Float32_3D

    @classmethod
    def allocate(cls, tables: WaveformTables, max_blocks: int) -> Self:
        """Return the memory for segments of up to `max_blocks`."""
        workspace, bin_count = WaveformWorkspace.allocate(tables), tables.bin_count
        return cls(
            workspace,
            Trellis.allocate(tables),
            np.zeros(2 * bin_count, np.float32),
            allocate_aligned(tables.block_frames, bin_count),
            allocate_aligned(max_blocks * tables.block_frames, bin_count),
            allocate_aligned(max_blocks * tables.block_frames, bin_count),
            np.zeros(_SIZE_COUNT, np.float32),
            np.zeros_like(workspace.planes),
            np.zeros_like(workspace.predictor),
            RangeCoder(),
            np.zeros((0, *workspace.planes.shape), np.float32),
        )


@kernel
def _transform_block(
    tables: WaveformTables, search: WaveformSearch, samples: Float32_1D, origin: int, block: int
) -> None:
    """Write the MDCT of `block` to `search.coefficients`. `samples` is 0 beyond its ends."""
    hop, first_frame = tables.bin_count, block * tables.block_frames
    for index in range(tables.block_frames):
        start = origin + (first_frame + index) * hop - hop // 2
        available = samples[max(start, 0) : max(start + 2 * hop, 0)]
        clear_array(search.window_samples)
        copy_array(search.window_samples[max(-start, 0) :], available)
        fold_frame(tables.mdct.window, search.window_samples, search.folded[index])
    out = search.coefficients[first_frame:]
    matmul_into(search.folded, tables.block_frames, tables.mdct.panels, out)


@kernel
def _count_sizes(tables: WaveformTables, search: WaveformSearch, block: int, count: float) -> None:
    """Add `count` to the histogram for each coefficient of `block`."""
    for frame in range(block * tables.block_frames, (block + 1) * tables.block_frames):
        for size in search.sizes[frame]:
            # Size 0 takes no bits at a usual step.
            if size >= 1:
                search.histogram[int(size)] += np.float32(count)


@kernel
def _measure_sizes(
    tables: WaveformTables, search: WaveformSearch, blocks: BlockBuffer, block_count: int
) -> None:
    """Fill `search.sizes` and the histogram."""
    workspace = search.workspace
    steps = workspace.planes[Plane.STEP.value, MARGIN_BINS:]
    clear_array(search.histogram)
    # Any index would do, but one in the middle keeps the steps from being clipped.
    workspace.step_index = MAX_STEP_INDEX // 2
    for block in range(workspace.first_block, block_count):
        if not blocks.levels[block]:
            continue
        for frame in range(block * tables.block_frames, (block + 1) * tables.block_frames):
            compute_steps(tables, workspace, blocks, block_count, frame)
            for k in range(0, tables.bin_count, LANES):
                ratios = absolute(load(search.coefficients, (frame, k))) / load(steps, k)
                sizes = log(ratios + _MIN_RATIO) / LOG_PER_STEP_INDEX + (workspace.step_index + 0.5)
                store(search.sizes, (frame, k), minimum(maximum(sizes, 0), _SIZE_COUNT - 1))
        _count_sizes(tables, search, block, 1.0)


@kernel
def _estimate_bits(histogram: Float32_1D, step_index: int) -> float:
    bits, total = _SIZE_BITS[MAX_STEP_INDEX - step_index :], np.float32(0)
    for size in range(len(histogram)):
        total += histogram[size] * bits[size]
    return float(total)


@kernel
def _estimate_block_bits(tables: WaveformTables, search: WaveformSearch, block: int) -> float:
    """Return the estimate for `block` at the current step index."""
    bits, total = _SIZE_BITS[MAX_STEP_INDEX - search.workspace.step_index :], np.float32(0)
    for frame in range(block * tables.block_frames, (block + 1) * tables.block_frames):
        for size in search.sizes[frame]:
            total += bits[int(size)]
    return float(total)


@inline
def _select_step_index(histogram: Float32_1D, min_step_index: int, bits: float) -> int:
    """Return the lowest step index from `min_step_index` whose estimate is within `bits`."""
    step_index = min_step_index
    while step_index < MAX_STEP_INDEX and _estimate_bits(histogram, step_index) > bits:
        step_index += 1
    return step_index


@kernel
def _select_step_change(
    histogram: Float32_1D, step_index: int, min_step_index: int, bits: float
) -> int:
    """Return the symbol whose change of `step_index` brings the estimate closest to `bits`."""
    best_symbol, best_error = 0, math.inf
    for symbol, change in enumerate(STEP_CHANGES):
        index = min(step_index + change, MAX_STEP_INDEX)
        if index >= min_step_index:
            error = abs(math.log((_estimate_bits(histogram, index) + 1) / (max(bits, 0.0) + 1)))
            error += _STEP_CHANGE_PENALTY * (change != 0)
            if error < best_error:
                best_symbol, best_error = symbol, error
    return best_symbol


@kernel
def _encode_frame(
    tables: WaveformTables, search: WaveformSearch, frame: int, coder: RangeCoder, data: UInt8_1D
) -> None:
    """Quantize and write `frame`, after `start_frame`."""
    workspace, edges = search.workspace, tables.band_edges
    steps = workspace.planes[Plane.STEP.value, MARGIN_BINS:]
    targets = workspace.planes[Plane.TARGET.value, MARGIN_BINS:]
    for k in range(0, tables.bin_count, LANES):
        store(targets, k, load(search.coefficients, (frame, k)) / load(steps, k))
    for band in range(len(edges) - 1):
        predict_band(tables, workspace, band)
        search_band(search.trellis, workspace, edges[band], edges[band + 1])
        code_band(tables, workspace, band, coder, data)
    finish_frame(tables, workspace)
    if frame < len(search.trace):
        copy_array(search.trace[frame], workspace.planes)


@kernel
def _encode_block(
    tables: WaveformTables,
    search: WaveformSearch,
    blocks: BlockBuffer,
    block_count: int,
    block: int,
    symbol: int,
    coder: RangeCoder,
    data: UInt8_1D,
) -> bool:
    """Write `block` with the step change `symbol`, or a larger one if it leaves too few bits.

    The histogram has only the later blocks. If no change fits, end the layer and return False.
    """
    workspace, step_index = search.workspace, search.workspace.step_index
    max_bits = 8 * len(data) - (_END_BITS if block < block_count - 1 else 0)
    copy_array(search.saved_planes, workspace.planes)
    copy_array(search.saved_predictor, workspace.predictor)
    copy_coder(search.saved_coder, coder)
    while code_step_change(workspace, symbol, coder, data):
        for frame in range(block * tables.block_frames, (block + 1) * tables.block_frames):
            start_frame(tables, workspace, blocks, block_count, frame)
            _encode_frame(tables, search, frame, coder, data)
        later_bits = _estimate_bits(search.histogram, workspace.step_index)
        if count_coded_bits(coder) + _MIN_RESERVE_FRACTION * later_bits <= max_bits:
            return True
        copy_array(workspace.planes, search.saved_planes)
        copy_array(workspace.predictor, search.saved_predictor)
        copy_coder(coder, search.saved_coder)
        workspace.step_index, symbol = step_index, symbol + 1
    return False


@kernel
def encode_waveform(
    tables: WaveformTables,
    search: WaveformSearch,
    blocks: BlockBuffer,
    first_block: int,
    block_count: int,
    samples: Float32_1D,
    origin: int,
    step_index: int,
    coder: RangeCoder,
    data: UInt8_1D,
) -> int:
    """Append the layer to the payload `data`, and return the payload's size or `NO_FIT`.

    `coder` has written the preceding fields, whose base layer is the first `block_count` of
    `blocks`. Block 0 starts at `samples[origin]`, and blocks before `first_block` are left out.
    The step index is `step_index`, or higher where the length of `data` requires it.
    """
    if not 0 <= first_block < block_count:
        return NO_FIT
    workspace, histogram = search.workspace, search.histogram
    workspace.first_block, min_step_index = first_block, min(max(step_index, 0), MAX_STEP_INDEX)
    for block in range(first_block, block_count):
        _transform_block(tables, search, samples, origin, block)
    budget = 8 * len(data) - count_coded_bits(coder)
    _measure_sizes(tables, search, blocks, block_count)
    workspace.step_index = _select_step_index(histogram, min_step_index, budget)
    code_header(workspace, block_count, coder, data)
    if count_coded_bits(coder) > 8 * len(data) - _END_BITS:
        return NO_FIT
    compute_symbol_costs(tables, search.trellis)
    estimated_bits = actual_bits = _CALIBRATION_PRIOR_FRACTION * budget
    for block in range(first_block, block_count):
        if not blocks.levels[block]:
            continue
        bits_before = count_coded_bits(coder)
        bits = (8 * len(data) - bits_before) * estimated_bits / actual_bits
        symbol = _select_step_change(histogram, workspace.step_index, min_step_index, bits)
        _count_sizes(tables, search, block, -1.0)
        if not _encode_block(tables, search, blocks, block_count, block, symbol, coder, data):
            break
        actual_bits += count_coded_bits(coder) - bits_before
        estimated_bits += _estimate_block_bits(tables, search, block)
    size = finish_encoding(coder, data)
    return size if size <= len(data) else NO_FIT
