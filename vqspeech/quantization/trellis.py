"""The search through the stages of one block.

A *node* is a path after some number of stages, and its *slot* is its index among that stage's
nodes. Every node may end the block, or be extended by a codeword of the next stage.
"""

import math

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D, Int32_2D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import copy_array, prefetch_array
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    absolute,
    approximate_exp,
    compare_less,
    exp,
    find_first_lane,
    iota,
    load,
    log,
    maximum,
    reduce_min,
    reduce_sum,
    round_up,
    select_less,
    splat,
    store,
)
from vqspeech.mce.search import SENTINEL_SCORE
from vqspeech.payload.entropy_model import TOKEN_STAGE_COUNT
from vqspeech.payload.stream import StreamModel, StreamTables
from vqspeech.quantization.codeword_scores import (
    MAX_BEAM_WIDTH,
    MAX_COST,
    ScoreTables,
    ScoreWorkspace,
    compute_logit,
    create_score_workspace,
    get_flag_symbol,
    load_path,
    score_codewords,
)
from vqspeech.quantization.rate_control import compute_penalty_bits

_LN_2 = math.log(2)
# A stage is searched only if removing some ratio of the distortion would be worth these bits.
_PRUNING_BITS = 5.0


class Trellis(Struct):
    """The nodes of the current block. The arrays of nodes are [stages + 1, `MAX_BEAM_WIDTH`]."""

    target: Float32_2D  # row 0 is the block's log spectra, and row 1 the weight of each value
    frame_weights: Float32_1D
    parents: Int32_2D  # the slot in the previous stage
    codewords: Int32_2D
    costs: Float32_2D  # of the earlier blocks, plus λ × this block's bits
    bits: Float32_2D  # since the start of the segment
    final_costs: Float32_2D  # with the distortion, and the flag that ends the block
    final_distortions: Float32_2D
    flag_bits: Float32_2D  # the code length of that flag
    # The next two are [stage modulo 2, slots, values], since only one stage is extended at a time.
    errors: Float32_3D  # log(target / reconstruction)
    contexts: Float32_3D  # the entropy model's context for this block
    distortions: Float32_1D  # of `errors`
    continuation_bits: Float32_1D  # of one more stage, before its codeword's logit is subtracted
    selection: Int32_2D  # the result of `select_minima`: rows, then lanes
    scores: ScoreWorkspace
    rd_lambda: float = 0.0
    # The bits from the start of the segment to the end of this block: as planned, and at most.
    planned_bits: float = 0.0
    max_bits: float = 0.0


def create_trellis(model: StreamModel) -> Trellis:
    node_shape, size = (len(model.stage_sizes) + 1, MAX_BEAM_WIDTH), round_up(model.shape.size)
    context_width = round_up(model.entropy_model.outcomes.shape[1] + 1)
    return Trellis(
        target=allocate_aligned(2, size),
        frame_weights=allocate_aligned(model.shape.frame_count),
        parents=np.zeros(node_shape, np.int32),
        codewords=np.zeros(node_shape, np.int32),
        costs=allocate_aligned(*node_shape),
        bits=allocate_aligned(*node_shape),
        final_costs=allocate_aligned(*node_shape),
        final_distortions=allocate_aligned(*node_shape),
        flag_bits=allocate_aligned(*node_shape),
        errors=allocate_aligned(2, MAX_BEAM_WIDTH, size),
        contexts=allocate_aligned(2, MAX_BEAM_WIDTH, context_width),
        distortions=allocate_aligned(MAX_BEAM_WIDTH),
        continuation_bits=allocate_aligned(MAX_BEAM_WIDTH),
        selection=np.zeros((2, MAX_BEAM_WIDTH), np.int32),
        scores=create_score_workspace(model),
    )


@inline
def _find_minimum(values: Vector) -> tuple[np.float32, int]:
    """Return the minimum of `values`, and the first lane that holds it."""
    value = reduce_min(values)
    return value, find_first_lane(~compare_less(value, values))


@inline
def _replace_lane(values: Vector, lane: int, value: float) -> Vector:
    return select_less(absolute(iota() - lane), 0.5, value, values)


@kernel
def select_minima(costs: Float32_2D, row_count: int, max_count: int, selection: Int32_2D) -> int:
    """Find the lowest of `costs[:row_count]`, which are lost, and return their count.

    There are 1 to `max_count`. Their rows and lanes are written to `selection`, in ascending order
    of cost. `row_count` is at most `LANES`.
    """
    row_minima = splat(SENTINEL_SCORE)
    for row in range(row_count):
        row_minima = _replace_lane(row_minima, row, reduce_min(load(costs, (row, 0))))
    # This selection stands if no cost is valid.
    selection[0, 0] = selection[1, 0] = 0
    for count in range(max_count):
        cost, row = _find_minimum(row_minima)
        if not cost < MAX_COST:
            return max(count, 1)
        values = load(costs, (row, 0))
        lane = find_first_lane(~compare_less(cost, values))
        selection[0, count], selection[1, count] = row, lane
        values = _replace_lane(values, lane, SENTINEL_SCORE)
        store(costs, (row, 0), values)
        row_minima = _replace_lane(row_minima, row, reduce_min(values))
    return max_count


@kernel
def load_target(
    trellis: Trellis, values: Float32_2D, weights: Float32_1D, next_weight: float
) -> None:
    """Make the block's target the first frames of `values`, which have `weights`.

    With a positive `next_weight`, the last frame is also matched to the frame after the block.
    """
    target, frame_count, band_count = trellis.target, len(weights), values.shape[1]
    copy_array(target, values[:frame_count])
    copy_array(trellis.frame_weights, weights)
    if next_weight > 0:
        trellis.frame_weights[-1] += next_weight
        fraction = np.float32(next_weight / trellis.frame_weights[-1])
        last_frame, next_frame = target[0, (frame_count - 1) * band_count :], values[frame_count]
        for band in range(band_count):
            last_frame[band] += fraction * (next_frame[band] - last_frame[band])
    for frame, weight in enumerate(trellis.frame_weights):
        band_weights = target[1, frame * band_count :]
        for band in range(band_count):
            band_weights[band] = weight / np.float32(band_count)


@kernel
def set_errors(
    trellis: Trellis, stage: int, slot: int, minuend: Float32_1D, subtrahend: Float32_1D
) -> None:
    """Set a node's errors to `minuend` − `subtrahend`, and its ratios and distortion to match."""
    errors, ratios, total = trellis.errors[stage & 1], trellis.scores.ratios, splat(0)
    target = trellis.target
    for k in range(0, errors.shape[1], LANES):
        error, weights = load(minuend, k) - load(subtrahend, k), load(target, (1, k))
        ratio = approximate_exp(error)
        store(errors, (slot, k), error)
        store(ratios, (slot, 0, k), weights * ratio)
        total = total + weights * (ratio - 1 - error)
    trellis.distortions[slot] = reduce_sum(total)


@kernel
def terminate_nodes(tables: ScoreTables, trellis: Trellis, stage: int, node_count: int) -> float:
    """Cost each node of `stage` as the end of its block, and return the minimum."""
    stop_bits, continuation_bits = splat(0), trellis.continuation_bits
    if stage < len(trellis.costs) - 1:
        symbol, contexts = get_flag_symbol(tables, stage), trellis.contexts[stage & 1]
        log_odds = splat(0)
        for slot in range(node_count):
            stop_logit = compute_logit(tables, symbol, contexts, slot)
            value = compute_logit(tables, symbol + 1, contexts, slot) - stop_logit
            log_odds = _replace_lane(log_odds, slot, value)
        stop_bits = maximum(log_odds, 0) + log(1 + exp(absolute(log_odds) * -_LN_2)) * (1 / _LN_2)
        store(continuation_bits, 0, stop_bits - log_odds)
    store(trellis.flag_bits, (stage, 0), stop_bits)
    store(trellis.final_distortions, (stage, 0), load(trellis.distortions, 0))
    bits = load(trellis.bits, (stage, 0)) + stop_bits
    penalty_bits = compute_penalty_bits(bits, trellis.planned_bits, trellis.max_bits)
    costs = load(trellis.costs, (stage, 0)) + load(trellis.distortions, 0)
    costs += (stop_bits + penalty_bits) * trellis.rd_lambda
    costs = select_less(iota(), node_count, costs, SENTINEL_SCORE)
    # A block with no stages is always allowed, because no block can take fewer bits.
    max_bits = trellis.max_bits if stage else SENTINEL_SCORE
    store(trellis.final_costs, (stage, 0), select_less(max_bits, bits, SENTINEL_SCORE, costs))
    return reduce_min(costs)


@inline
def may_improve(trellis: Trellis, stage: int, node_count: int, ratio: float) -> bool:
    """Return whether any node would gain from a stage that removed `ratio` of its distortion."""
    bits = load(trellis.continuation_bits, 0) - load(trellis.flag_bits, (stage, 0)) + _PRUNING_BITS
    mask = compare_less(bits * trellis.rd_lambda, load(trellis.distortions, 0) * ratio)
    mask &= compare_less(load(trellis.bits, (stage, 0)), trellis.max_bits)
    return bool(mask & compare_less(iota(), node_count))


@kernel
def score_extensions(tables: ScoreTables, trellis: Trellis, stage: int, node_count: int) -> None:
    """Write to `scores.min_costs` the costs of each node's best extensions by `stage`."""
    scores, rd_lambda = trellis.scores, trellis.rd_lambda
    for slot in range(node_count):
        load_path(tables, scores, stage, trellis.contexts[stage & 1], slot)
    score_codewords(tables, stage, trellis.frame_weights, rd_lambda, scores, node_count)
    partitions = splat(1)
    for slot in range(node_count):
        partitions = _replace_lane(partitions, slot, reduce_sum(load(scores.partitions, (slot, 0))))
    bits = load(trellis.continuation_bits, 0) + log(partitions) * (1 / _LN_2)
    store(trellis.continuation_bits, 0, bits)
    for slot in range(node_count):
        cost = trellis.costs[stage, slot] + trellis.distortions[slot]
        cost += rd_lambda * trellis.continuation_bits[slot]
        store(scores.min_costs, (slot, 0), load(scores.min_costs, (slot, 0)) + cost)


@kernel
def create_nodes(
    tables: ScoreTables, stream: StreamTables, trellis: Trellis, stage: int, node_count: int
) -> None:
    """Create the nodes that follow `stage` from the first `node_count` of `selection`."""
    errors, contexts = trellis.errors[stage & 1], trellis.contexts[stage & 1]
    next_contexts, embeddings = trellis.contexts[~stage & 1], stream.entropy.token_embeddings
    start, end = tables.stage_offsets[stage], tables.stage_offsets[stage + 1]
    first_symbol, log_spectra = (
        get_flag_symbol(tables, stage) + 2,
        stream.predictor.codewords.log_spectra,
    )
    # The tables exceed the CPU cache, so the rows of all nodes are requested before any is used.
    for slot in range(node_count):
        parent, lane = trellis.selection[0, slot], trellis.selection[1, slot]
        codeword = min(int(trellis.scores.min_codewords[parent, lane]), end - start - 1)
        trellis.parents[stage + 1, slot], trellis.codewords[stage + 1, slot] = parent, codeword
        prefetch_array(tables.embeddings[first_symbol + codeword])
        if stage < TOKEN_STAGE_COUNT:
            prefetch_array(embeddings[stream.entropy.token_offsets[stage] + codeword])
        prefetch_array(log_spectra[start + codeword])
    for slot in range(node_count):
        parent, codeword = trellis.parents[stage + 1, slot], trellis.codewords[stage + 1, slot]
        logit = compute_logit(tables, first_symbol + codeword, contexts, parent)
        bits = trellis.continuation_bits[parent] - logit
        trellis.bits[stage + 1, slot] = trellis.bits[stage, parent] + bits
        trellis.costs[stage + 1, slot] = trellis.costs[stage, parent] + trellis.rd_lambda * bits
        for k in range(0, contexts.shape[1], LANES):
            context = load(contexts, (parent, k))
            if stage < TOKEN_STAGE_COUNT:
                token = stream.entropy.token_offsets[stage] + codeword
                context = context + load(embeddings, (token, k))
            store(next_contexts, (slot, k), context)
        set_errors(trellis, stage + 1, slot, errors[parent], log_spectra[start + codeword])
