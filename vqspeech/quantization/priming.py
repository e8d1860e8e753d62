"""The indices that prime a stream's predictor in place of the blocks that a trim removes."""

import numpy as np

from vqspeech.arrays import Float32, Int32
from vqspeech.kernels.simd import round_up
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.quantization.codeword_scores import MAX_BEAM_WIDTH
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.quantization.targets import Target

# Blocks older than this have a negligible weight in the predictor's running mean.
_MAX_PRIMING_BLOCKS = 64
_PRIMING_LAMBDA, _PITCH_PRIMING_LAMBDA = 1e-5, 1e-8
# Errors in the blocks that set the mean average out, so they weigh less than the last block's.
_PRIMING_MEAN_WEIGHT = 0.3
# Each pass adds this fraction of the running mean's error to the target of the next.
_PRIMING_PASSES, _PRIMING_CORRECTION_GAIN = 5, 0.6
# The highest RMS error of a copied block's log values, which is about 9 dB in a spectrum.
_MAX_BLOCK_ERROR = 0.5


def compute_priming_indices(quantizer: StreamQuantizer, indices: Int32, start: int) -> Int32:
    """Return a replacement for `indices` [blocks, stages] before `start`, without their speech.

    A block is predicted from the previous block and a running mean. A run of that mean, followed
    by the last coded block, therefore leaves the predictor in nearly the same state as `indices`
    did, and the indices that follow still decode correctly. Where the predictor would amplify the
    difference instead, the result also replaces those indices.
    """
    shape, coded_blocks = quantizer.model.shape, np.flatnonzero(indices[:start, 0] >= 0)
    priming = indices.copy()
    priming[:start] = -1
    if not len(coded_blocks):
        return priming[:start]
    block_count, last = min(len(coded_blocks), _MAX_PRIMING_BLOCKS), coded_blocks[-1]
    states = np.empty((len(indices), shape.state_size), np.float32)
    decoded = reconstruct_blocks(quantizer.model.predictor_tables, indices, states)
    last_block = np.clip(decoded[last], shape.min_value, shape.max_value)
    values = np.empty((block_count, shape.frame_count, shape.band_count), np.float32)
    mean_columns = slice(round_up(shape.size), round_up(shape.size) + shape.band_count)
    values[:-1] = expected_mean = states[last, mean_columns].copy()
    values[-1] = last_block.reshape(shape.frame_count, -1)
    weights = np.full(values.shape[:2], _PRIMING_MEAN_WEIGHT, np.float32)
    weights[-1] = 1
    # A constant pitch would send no stages, and a block with no stages does not update the mean.
    is_pitch = shape.band_count == 1
    rd_lambda, candidates = _PITCH_PRIMING_LAMBDA if is_pitch else _PRIMING_LAMBDA, []
    for _ in range(_PRIMING_PASSES):
        priming[last + 1 - block_count : last + 1] = quantizer.search_at_lambda(
            Target(values, weights), rd_lambda, MAX_BEAM_WIDTH, use_all_stages=is_pitch
        )
        primed = reconstruct_blocks(quantizer.model.predictor_tables, priming, states)
        mean_error = expected_mean - states[last, mean_columns]
        candidates.append((np.sum((primed[start:] - decoded[start:]) ** 2), priming.copy(), primed))
        values[:-1] += _PRIMING_CORRECTION_GAIN * mean_error
    _, priming, primed = min(candidates, key=lambda candidate: candidate[0])
    block_errors = np.mean((primed[start:] - decoded[start:]) ** 2, axis=1)
    if block_errors.max(initial=0) <= _MAX_BLOCK_ERROR**2:
        return priming[:start]
    return _requantize_blocks(quantizer, priming, np.concatenate([primed[:start], decoded[start:]]))


def _requantize_blocks(quantizer: StreamQuantizer, indices: Int32, values: Float32) -> Int32:
    """Return new indices for `values` [blocks, size], in the blocks where `indices` has stages."""
    frame_count = quantizer.model.shape.frame_count
    weights = np.repeat(indices[:, :1] >= 0, frame_count, axis=1).astype(np.float32)
    target = Target(values.reshape(len(values), frame_count, -1), weights)
    return quantizer.search_at_lambda(target, _PRIMING_LAMBDA, MAX_BEAM_WIDTH, use_all_stages=False)
