"""The Viterbi search for a band's indices, which minimizes squared error + λ × bits.

A bin's distribution depends on the two residuals before it, so each path carries its own.
"""

import math
from typing import Self

import numpy as np

from vqspeech.arrays import Float32_2D, Float32_3D, Int32_2D, UInt8_2D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.waveform.buffers import WaveformWorkspace
from vqspeech.waveform.coding import (
    ESCAPE_SYMBOL,
    STATE_COUNT,
    advance_state,
    compute_mean_and_scale,
    dequantize_magnitude,
    select_context,
)
from vqspeech.waveform.context import MAX_STEPS, MIN_STEPS
from vqspeech.waveform.model import FREQUENCY_TOTAL, SYMBOL_COUNT
from vqspeech.waveform.planes import MARGIN_BINS
from vqspeech.waveform.planes import CoderPlane as Plane
from vqspeech.waveform.tables import WaveformTables

_UNREACHED = 1e30
# Below this scale and residual no index repays its bits, so a band's last such bins are skipped.
_QUIET_SCALE, _QUIET_RESIDUAL = 0.2, 1.2
# The prediction from the last residual before them has decayed after this many bins.
_DECAY_BINS = 8
# The typical length of the code after an escape.
_ESCAPE_BITS = 5
# The fields of a path: its cost, and its last two residuals.
_COST, _FIRST, _SECOND = range(3)


class Trellis(Struct):
    """The memory of the search.

    Attributes:
        symbol_costs: [contexts, symbols], λ × the bits of each symbol and its sign.
        paths: [2, fields, states], before and after a bin.
        predecessors, indices: the traceback [bins, states].
        rd_lambda: λ in squared steps per bit.
    """

    symbol_costs: Float32_2D
    paths: Float32_3D
    predecessors: UInt8_2D
    indices: Int32_2D
    rd_lambda: float = 0.3

    @classmethod
    def allocate(cls, tables: WaveformTables) -> Self:
        return cls(
            np.zeros((len(tables.cumulative_frequencies), SYMBOL_COUNT), np.float32),
            np.zeros((2, _SECOND + 1, STATE_COUNT), np.float32),
            np.zeros((tables.bin_count, STATE_COUNT), np.uint8),
            np.zeros((tables.bin_count, STATE_COUNT), np.int32),
        )


@kernel
def compute_symbol_costs(tables: WaveformTables, trellis: Trellis) -> None:
    """Fill `trellis.symbol_costs`."""
    for context, cumulative in enumerate(tables.cumulative_frequencies):
        for symbol in range(SYMBOL_COUNT):
            bits = math.log2(FREQUENCY_TOTAL / (cumulative[symbol + 1] - cumulative[symbol]))
            bits += (symbol > 0) + _ESCAPE_BITS * (symbol == ESCAPE_SYMBOL)
            trellis.symbol_costs[context, symbol] = trellis.rd_lambda * bits


@inline
def _extend_paths(
    trellis: Trellis, planes: Float32_2D, k: int, paths: Float32_2D, extended: Float32_2D
) -> None:
    """Extend each of `paths` to bin `k`, with the best index of each parity."""
    target = planes[Plane.TARGET.value, MARGIN_BINS + k] - planes[Plane.MEAN.value, MARGIN_BINS + k]
    limit = np.float32(MAX_STEPS)
    for state in range(STATE_COUNT):
        extended[_COST, state] = _UNREACHED
    for state in range(STATE_COUNT):
        first = paths[_FIRST, state]
        mean, scale = compute_mean_and_scale(planes, k, first, paths[_SECOND, state])
        context, shift = select_context(state, scale)
        costs, size = trellis.symbol_costs[np.uint64(context)], min(abs(target - mean), limit)
        # A run of zeros must not decay into denormal numbers.
        mean = mean if abs(mean) >= np.float32(MIN_STEPS) else np.float32(0)
        sign = -1 if target < mean else 1
        base_cost = paths[_COST, state] + np.float32(trellis.rd_lambda) * np.float32(shift)
        lower = (int(size) + (state & 1)) >> 1
        for magnitude in (lower, lower + 1):
            error = size - np.float32(dequantize_magnitude(state, magnitude))
            cost = error * error + costs[np.uint64(min(magnitude >> shift, ESCAPE_SYMBOL))]
            if magnitude == 2 and size * size + costs[0] < cost:
                magnitude, cost = 0, size * size + costs[0]
            following = np.uint64(advance_state(state, magnitude))
            if base_cost + cost < extended[_COST, following]:
                extended[_COST, following], extended[_SECOND, following] = base_cost + cost, first
                innovation = np.float32(sign * dequantize_magnitude(state, magnitude))
                extended[_FIRST, following] = mean + innovation
                trellis.predecessors[k, following] = state
                trellis.indices[k, following] = sign * magnitude


@kernel
def search_band(trellis: Trellis, workspace: WaveformWorkspace, start: int, stop: int) -> None:
    """Write the best indices for the target's bins `start` to `stop`, after `predict_band`."""
    planes, paths = workspace.planes, trellis.paths
    for state in range(STATE_COUNT):
        paths[start % 2, _COST, state] = 0 if state == workspace.trellis_state else _UNREACHED
        paths[start % 2, _FIRST, state] = planes[Plane.RESIDUAL.value, MARGIN_BINS + start - 1]
        paths[start % 2, _SECOND, state] = planes[Plane.RESIDUAL.value, MARGIN_BINS + start - 2]
    indices = planes[Plane.INDEX.value, MARGIN_BINS:]
    scales = planes[Plane.SCALE.value, MARGIN_BINS:]
    targets = planes[Plane.TARGET.value, MARGIN_BINS:]
    means = planes[Plane.MEAN.value, MARGIN_BINS:]
    quiet_start = stop
    while quiet_start > start and scales[quiet_start - 1] < _QUIET_SCALE:
        if abs(targets[quiet_start - 1] - means[quiet_start - 1]) > _QUIET_RESIDUAL:
            break
        quiet_start -= 1
        indices[quiet_start] = 0
    stop = min(quiet_start + _DECAY_BINS, stop)
    for k in range(start, stop):
        _extend_paths(trellis, planes, k, paths[k % 2], paths[1 - k % 2])
    best, costs = 0, paths[stop % 2, _COST]
    for state in range(STATE_COUNT):
        best = state if costs[state] < costs[best] else best
    for k in range(stop - 1, start - 1, -1):
        indices[k], best = trellis.indices[k, best], trellis.predecessors[k, best]
