"""Rate control: the Lagrange multiplier λ is set per block, so that one pass meets a bit budget.

A block's *complexity* is a cheap measure of its difference from the previous block. A stream's
*rate model*, fitted in training, gives the bits that a block takes at each log(complexity / λ).
Each block uses the λ at which the remaining blocks are predicted to take the remaining bits.
Near the end of the budget λ would change quickly, so a block also pays for leaving its plan.
"""

import math

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float64_1D, Float64_2D
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import Vector, maximum

LOG_LAMBDA_STEP = 0.5
# The values of log(complexity / λ) at which a rate model is tabulated.
_GRID_START = -2.0
RATE_MODEL_GRID = np.arange(_GRID_START, 16.1, LOG_LAMBDA_STEP)
# Bits are predicted at this many values of λ.
_MIN_LOG_LAMBDA, LAMBDA_COUNT = -14.0, 32
# The rate model's observed error gets half its weight when this fraction of the budget is spent.
_FEEDBACK_SMOOTHING_FRACTION = 0.15
# A short segment cannot recover from overspending early. Its log complexity is therefore tilted
# towards its end, and reduced in its first block, which is measured against silence.
_SHORT_SEGMENT_TILT, _SHORT_SEGMENT_FIRST_BLOCK_OFFSET = 0.4, 1.0
_MIN_HEADROOM_BITS = 0.05


@inline
def compute_block_complexity(
    values: Float32_2D, weights: Float32_1D, previous: Float32_1D, has_previous: bool
) -> float:
    """Return the log complexity of the block that has `weights`, at the start of `values`."""
    total, scale = 1e-9, np.float32(has_previous)
    for frame in range(len(weights)):
        squares, row = np.float32(0), values[frame]
        for band in range(len(row)):
            squares += (row[band] - scale * previous[band]) ** 2
        total += weights[frame] * math.sqrt(squares / len(row) + 1e-6)
    return math.log(total)


@kernel
def compute_log_complexity(values: Float32_2D, weights: Float32_1D, out: Float64_1D) -> None:
    """Write each block's log complexity to `out` [blocks], for `values` [frames, bands].

    That is the RMS difference of each frame from the last frame of the previous block, summed with
    `weights` [frames].
    """
    frame_count = len(values) // len(out)
    for block in range(len(out)):
        start = block * frame_count
        previous, block_weights = values[max(start - 1, 0)], weights[start : start + frame_count]
        out[block] = compute_block_complexity(values[start:], block_weights, previous, block > 0)


@inline
def tilt_log_complexity(log_complexity: Float64_1D) -> None:
    """Apply the correction for a short segment to `log_complexity` [blocks]."""
    last_block = max(len(log_complexity) - 1, 1)
    for block in range(len(log_complexity)):
        log_complexity[block] += _SHORT_SEGMENT_TILT * (2 * block / last_block - 1)
    log_complexity[0] -= _SHORT_SEGMENT_FIRST_BLOCK_OFFSET


@kernel
def predict_remaining_bits(
    log_complexity: Float64_1D, rate_model: Float32_1D, out: Float64_2D
) -> None:
    """Write to `out` [blocks + 1, λ values] the bits from each block to the segment's end."""
    clear_array(out[len(log_complexity)])
    max_position = len(rate_model) - 1.001
    for block in range(len(log_complexity) - 1, -1, -1):
        start = (log_complexity[block] - _MIN_LOG_LAMBDA - _GRID_START) / LOG_LAMBDA_STEP
        for column in range(LAMBDA_COUNT):
            # This form also maps NaN to a valid index.
            position = min(start - column, max_position) if start > column else 0.0
            low = int(position)
            bits = rate_model[low] + (position - low) * (rate_model[low + 1] - rate_model[low])
            out[block, column] = out[block + 1, column] + bits


@inline
def _interpolate_columns(values: Float64_1D, column: float) -> float:
    low = min(int(column), LAMBDA_COUNT - 2)
    return values[low] + (column - low) * (values[low + 1] - values[low])


@kernel
def find_lambda_column(predicted_bits: Float64_1D, bits: float) -> float:
    """Return the fractional column at which a row of `predict_remaining_bits` equals `bits`."""
    low = 0
    while low < LAMBDA_COUNT - 2 and predicted_bits[low + 1] > bits:
        low += 1
    bits_at_low_lambda, bits_at_high_lambda = predicted_bits[low], predicted_bits[low + 1]
    fraction = (bits_at_low_lambda - bits) / (bits_at_low_lambda - bits_at_high_lambda + 1e-9)
    return low + (min(fraction, 1.0) if fraction > 0 else 0.0)


@inline
def column_to_lambda(column: float) -> float:
    return math.exp(_MIN_LOG_LAMBDA + LOG_LAMBDA_STEP * column)


@inline
def predict_bits(predicted_bits: Float64_1D, rd_lambda: float) -> float:
    """Return the value of a row of `predict_remaining_bits` at `rd_lambda`."""
    column = (math.log(rd_lambda) - _MIN_LOG_LAMBDA) / LOG_LAMBDA_STEP
    return _interpolate_columns(predicted_bits, min(max(column, 0.0), LAMBDA_COUNT - 1.0))


@kernel
def calibrate_remaining_bits(table: Float64_2D, column: float, block_bits: Float64_1D) -> None:
    """Scale each block's part of a `predict_remaining_bits` table to `block_bits` at `column`."""
    for block in range(len(block_bits)):
        for k in range(LAMBDA_COUNT):
            table[block, k] -= table[block + 1, k]
    for block in range(len(block_bits) - 1, -1, -1):
        scale = block_bits[block] / (_interpolate_columns(table[block], column) + 1e-9)
        for k in range(LAMBDA_COUNT):
            table[block, k] = scale * table[block, k] + table[block + 1, k]


@kernel
def allocate_at_equal_lambda(
    first: Float64_1D, second: Float64_1D, bits: float, total: Float64_1D
) -> float:
    """Return the fraction of `bits` that the first of two streams takes when both use the same λ.

    `first` and `second` are row 0 of each stream's `predict_remaining_bits`. `total` is scratch.
    """
    for k in range(LAMBDA_COUNT):
        total[k] = first[k] + second[k]
    column = find_lambda_column(total, bits)
    return _interpolate_columns(first, column) / (_interpolate_columns(total, column) + 1e-9)


@inline
def select_lambda(
    remaining_bits: Float64_2D, block: int, budget: float, spent_bits: float, predicted_bits: float
) -> tuple[float, float, float]:
    """Return the λ for `block`, its predicted bits at that λ, and those bits after correction.

    `remaining_bits` is the table of `predict_remaining_bits`. `spent_bits` and `predicted_bits`
    are totals over the earlier blocks, and their ratio corrects the rate model.
    """
    smoothing = _FEEDBACK_SMOOTHING_FRACTION * budget + 1
    correction = (spent_bits + smoothing) / (predicted_bits + smoothing)
    row, next_row = remaining_bits[block], remaining_bits[block + 1]
    column = find_lambda_column(row, (budget - spent_bits) / correction)
    bits = _interpolate_columns(row, column) - _interpolate_columns(next_row, column)
    return column_to_lambda(column), bits, correction * bits


@inline
def compute_penalty_bits(bits: Vector, planned_bits: float, max_bits: float) -> Vector:
    """Return the additional cost, in bits, of ending a block with a total of `bits`.

    The distortion of the later blocks is about inversely proportional to the bits left for them.
    λ is its slope at `planned_bits`, and this is its excess over that tangent. In the last block,
    where the plan is `max_bits`, the penalty cancels the cost of the bits.
    """
    excess_bits = bits - planned_bits
    return excess_bits * excess_bits / maximum(max_bits - bits, _MIN_HEADROOM_BITS)
