"""The search for the indices of a stream that minimise distortion + λ × bits.

Each stage applies rule (12) of `docs/theory.md` to the residual of the predictor and the earlier
stages. A beam of paths runs through the stages of a block and on into the next block, so that a
codeword's cost includes its effect on the predictor state and on the entropy model's context.
The paths that reach the end of a block are its *survivors*.
"""

import numpy as np

from vqspeech.arrays import (
    Float32_1D,
    Float32_2D,
    Float32_3D,
    Float64_1D,
    Float64_2D,
    Float64_3D,
    Int16_3D,
    Int32_2D,
)
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, load, round_up, store
from vqspeech.mce.search import SENTINEL_SCORE
from vqspeech.payload.entropy_model import (
    LAG_COUNT,
    add_codeword_token,
    add_stage_count_token,
    advance_context,
    embed_conditioning,
)
from vqspeech.payload.predictor import (
    PredictorWorkspace,
    add_row,
    extrapolate_block,
    predict_corrections,
    update_predictor_state,
)
from vqspeech.payload.stream import StreamModel, StreamTables
from vqspeech.quantization.codeword_scores import (
    MAX_BEAM_WIDTH,
    ScoreTables,
    allocate_score_tables,
    prepare_score_tables,
)
from vqspeech.quantization.rate_control import (
    LAMBDA_COUNT,
    compute_log_complexity,
    predict_remaining_bits,
    select_lambda,
    tilt_log_complexity,
)
from vqspeech.quantization.trellis import (
    Trellis,
    create_nodes,
    create_trellis,
    load_target,
    may_improve,
    score_extensions,
    select_minima,
    set_errors,
    terminate_nodes,
)

# A finite value, because the kernels assume that no number is infinite.
UNLIMITED_BITS = 1e9

# The bits reserved for each later block, since even a block with no stages sends a flag.
_RESERVED_BITS_PER_BLOCK = 0.2
# The columns of a survivor's metrics, which are totals since the start of the segment.
_BITS, _DISTORTION, _METRIC_COUNT = range(3)
# Each pair is for a spectrum and for the pitch. The first two are the highest ratio of the
# distortion that is expected of the first stage with its predictor, and of each later stage.
_FIRST_PRUNING_RATIOS, _PRUNING_RATIOS = (0.5, 1.0), (0.2, 1.0)
# The next block is predicted from this block's last frame. Matching that frame partly to the next
# one saves more there than it loses here, as a wider beam would find.
_LOOK_AHEAD_WEIGHTS = (0.25, 0.15)


class SearchTables(Struct):
    """What the search needs of a stream, beside the payload's `StreamTables`."""

    scores: ScoreTables
    rate_model: Float32_1D
    first_pruning_ratio: float
    pruning_ratio: float
    look_ahead_weight: float


class SearchSettings(Struct):
    """The arguments of `search_stream` that vary between calls."""

    budget: float = UNLIMITED_BITS
    rd_lambda: float = 0.0  # a nonzero value replaces the rate control
    beam_width: int = 1  # the paths that are kept after each stage
    max_survivors: int = 1  # and after each block, which cost the most to extend
    use_look_ahead: bool = False  # whether `look_ahead_weight` applies
    use_all_stages: bool = False  # whether every block sends every stage
    keep_state: bool = False  # whether the caller has put a predictor state in `states[0, 0]`


class SearchWorkspace(Struct):
    """A stream's target, and the buffers of its search."""

    values: Float32_2D  # the target's log spectra [frames, bands]
    weights: Float32_1D  # of each frame's distortion
    log_complexity: Float64_1D
    remaining_bits: Float64_2D
    rd_lambdas: Float64_1D  # a result: the λ of each block
    block_bits: Float64_1D  # a result: the code length of each block
    # For each block and survivor: its metrics, and its indices followed by its rank in the previous
    # block.
    metrics: Float64_3D
    traceback: Int16_3D
    # The unclipped reconstruction [survivors, blocks, values], for as many survivors as it has room
    # for. If that is all of them, row 0 is finally the result's.
    reconstructions: Float32_3D
    # The next two are [2, survivors, values]: at the end of the previous block, and then advanced
    # to the start of the current block.
    states: Float32_3D
    contexts: Float32_3D
    initial_context: Float32_2D
    predictor: PredictorWorkspace  # its `corrections` are those of each survivor
    trellis: Trellis
    distortion: float = 0.0  # a result: the total of the best path


def allocate_search_tables(model: StreamModel, rate_model: Float32_1D) -> SearchTables:
    """Return the tables of `model`, for `prepare_search_tables` to complete."""
    kind = int(model.shape.band_count == 1)
    return SearchTables(
        allocate_score_tables(model),
        rate_model,
        _FIRST_PRUNING_RATIOS[kind],
        _PRUNING_RATIOS[kind],
        _LOOK_AHEAD_WEIGHTS[kind],
    )


def create_search_workspace(
    model: StreamModel, max_blocks: int, saved_survivors: int = 0
) -> SearchWorkspace:
    """Return a workspace whose `reconstructions` hold `saved_survivors` paths."""
    shape, trellis = model.shape, create_trellis(model)
    max_frames, context_width = max_blocks * shape.frame_count, trellis.contexts.shape[2]
    return SearchWorkspace(
        np.zeros((max_frames, shape.band_count), np.float32),
        np.zeros(max_frames, np.float32),
        np.zeros(max_blocks),
        np.zeros((max_blocks + 1, LAMBDA_COUNT)),
        np.zeros(max_blocks),
        np.zeros(max_blocks),
        np.zeros((max_blocks + 1, MAX_BEAM_WIDTH, _METRIC_COUNT)),
        np.zeros((max_blocks, MAX_BEAM_WIDTH, len(model.stage_sizes) + 1), np.int16),
        np.zeros((saved_survivors, max_blocks, shape.size), np.float32),
        allocate_aligned(2, MAX_BEAM_WIDTH, round_up(shape.state_size)),
        allocate_aligned(2, MAX_BEAM_WIDTH, LAG_COUNT * context_width),
        allocate_aligned(1, context_width),
        PredictorWorkspace.allocate([model.predictor_tables], MAX_BEAM_WIDTH),
        trellis,
    )


@kernel
def prepare_search_tables(tables: SearchTables, stream: StreamTables) -> None:
    """Fill the derived arrays of `tables`, given the prepared `stream`."""
    prepare_score_tables(tables.scores, stream.predictor.codewords.log_spectra)


@kernel
def plan_rate(
    tables: SearchTables, workspace: SearchWorkspace, block_count: int, is_short: bool
) -> None:
    """Predict the bits of the target's first `block_count` blocks, for the rate control.

    `is_short` applies the correction for short segments.
    """
    end = block_count * tables.scores.frame_count
    log_complexity = workspace.log_complexity[:block_count]
    compute_log_complexity(workspace.values[:end], workspace.weights[:end], log_complexity)
    if is_short:
        tilt_log_complexity(log_complexity)
    predict_remaining_bits(log_complexity, tables.rate_model, workspace.remaining_bits)


@kernel
def _start_block(
    stream: StreamTables, workspace: SearchWorkspace, block: int, survivor_count: int
) -> None:
    """Make each survivor a node of `block` with no stages."""
    shape, trellis = stream.predictor.shape, workspace.trellis
    states, contexts, metrics = workspace.states[1], workspace.contexts[1], workspace.metrics[block]
    copy_array(states, workspace.states[0, :survivor_count])
    copy_array(contexts, workspace.contexts[0, :survivor_count])
    for slot in range(survivor_count):
        advance_context(contexts, slot, workspace.initial_context[0])
        for k in range(0, trellis.contexts.shape[2], LANES):
            store(trellis.contexts, (0, slot, k), load(contexts, (slot, k)))
        extrapolate_block(shape, states, slot)
        set_errors(trellis, 0, slot, trellis.target[0], states[slot])
        # Earlier bits count at the current λ, because they reduce the same budget.
        extra_bits = metrics[slot, _BITS] - metrics[0, _BITS]
        extra_distortion = metrics[slot, _DISTORTION] - metrics[0, _DISTORTION]
        trellis.costs[0, slot] = extra_distortion + trellis.rd_lambda * extra_bits
        trellis.bits[0, slot] = metrics[slot, _BITS]


@kernel
def _search_stages(
    tables: SearchTables,
    stream: StreamTables,
    settings: SearchSettings,
    workspace: SearchWorkspace,
    node_count: int,
) -> int:
    """Extend the `node_count` initial nodes stage by stage, and return the last stage reached."""
    trellis, previous_cost = workspace.trellis, SENTINEL_SCORE
    last_stage, corrections = len(trellis.costs) - 1, workspace.predictor.corrections
    for stage in range(last_stage + 1):
        cost = terminate_nodes(tables.scores, trellis, stage, node_count)
        if stage == last_stage:
            break
        ratio = tables.pruning_ratio if stage else tables.first_pruning_ratio
        if settings.use_all_stages:
            store(trellis.final_costs, (stage, 0), SENTINEL_SCORE)
        elif cost >= previous_cost or not may_improve(trellis, stage, node_count, ratio):
            return stage
        if stage:
            previous_cost = cost
        else:
            predict_corrections(
                stream.predictor, workspace.states[0, :node_count], workspace.predictor
            )
            for slot in range(node_count):
                set_errors(trellis, 0, slot, trellis.errors[0, slot], corrections[slot])
        score_extensions(tables.scores, trellis, stage, node_count)
        costs = trellis.scores.min_costs
        node_count = select_minima(costs, node_count, settings.beam_width, trellis.selection)
        create_nodes(tables.scores, stream, trellis, stage, node_count)
    return last_stage


@kernel
def _create_survivor(
    stream: StreamTables,
    workspace: SearchWorkspace,
    block: int,
    rank: int,
    stage_count: int,
    slot: int,
) -> None:
    """Make the node `slot` after `stage_count` stages the survivor `rank` of `block`."""
    trellis, predictor = workspace.trellis, stream.predictor
    indices, metrics = workspace.traceback[block, rank], workspace.metrics[block + 1, rank]
    flag_bits, distortion = (
        trellis.flag_bits[stage_count, slot],
        trellis.final_distortions[stage_count, slot],
    )
    metrics[_BITS] = trellis.bits[stage_count, slot] + flag_bits
    for stage in range(stage_count, len(indices) - 1):
        indices[stage] = -1
    for stage in range(stage_count, 0, -1):
        indices[stage - 1], slot = trellis.codewords[stage, slot], trellis.parents[stage, slot]
    indices[-1] = slot
    metrics[_DISTORTION] = workspace.metrics[block, slot, _DISTORTION] + distortion

    states, contexts, log_spectra = (
        workspace.states[0],
        workspace.contexts[0],
        predictor.codewords.log_spectra,
    )
    copy_array(states[rank], workspace.states[1, slot])
    copy_array(contexts[rank], workspace.contexts[1, slot])
    if stage_count:
        add_row(states, rank, workspace.predictor.corrections, slot, log_spectra.shape[1])
    for stage in range(stage_count):
        codeword = predictor.stage_offsets[stage] + indices[stage]
        add_row(states, rank, log_spectra, codeword, log_spectra.shape[1])
        add_codeword_token(stream.entropy, stage, indices[stage], contexts, rank)
    if rank < len(workspace.reconstructions):
        values = workspace.reconstructions[rank, block]
        copy_array(values, states[rank, : len(values)])
    update_predictor_state(predictor.shape, states, rank, stage_count)
    add_stage_count_token(stream.entropy, stage_count, contexts, rank)


@inline
def _trace_best_path(workspace: SearchWorkspace, indices: Int32_2D) -> None:
    rank, traceback = 0, workspace.traceback
    stage_count = traceback.shape[2] - 1
    for block in range(len(indices) - 1, -1, -1):
        for stage in range(indices.shape[1]):
            indices[block, stage] = traceback[block, rank, stage] if stage < stage_count else -1
        if rank < len(workspace.reconstructions):
            copy_array(workspace.reconstructions[0, block], workspace.reconstructions[rank, block])
        bits, rank = workspace.metrics[block + 1, rank, _BITS], traceback[block, rank, stage_count]
        workspace.block_bits[block] = bits - workspace.metrics[block, rank, _BITS]


@kernel
def search_stream(
    tables: SearchTables,
    stream: StreamTables,
    settings: SearchSettings,
    workspace: SearchWorkspace,
    conditioning: Int32_2D,
    indices: Int32_2D,
) -> float:
    """Quantize the target in `workspace` to `indices` [blocks, stages], and return the distortion.

    `conditioning` [blocks, features] is that of the entropy model. Unless `settings` has a λ,
    `plan_rate` must have run. A stage that is not sent has the index −1.
    """
    trellis, frame_count = workspace.trellis, tables.scores.frame_count
    budget, survivor_count, predicted_bits = max(settings.budget, 0.0), 1, 0.0
    if not settings.keep_state:
        clear_array(workspace.states[0, 0])
    clear_array(workspace.contexts[0, 0])
    for block in range(len(indices)):
        trellis.rd_lambda, spent_bits = settings.rd_lambda, workspace.metrics[block, 0, _BITS]
        trellis.max_bits = budget - _RESERVED_BITS_PER_BLOCK * (len(indices) - 1 - block)
        block_bits = planned_bits = 0.0
        if not settings.rd_lambda:
            trellis.rd_lambda, block_bits, planned_bits = select_lambda(
                workspace.remaining_bits, block, budget, spent_bits, predicted_bits
            )
        trellis.planned_bits = min(spent_bits + planned_bits, trellis.max_bits)
        workspace.rd_lambdas[block] = trellis.rd_lambda
        predicted_bits += block_bits
        embed_conditioning(
            stream.entropy, conditioning[block : block + 1], workspace.initial_context
        )
        start, end = block * frame_count, (block + 1) * frame_count
        has_look_ahead = settings.use_look_ahead and block + 1 < len(indices)
        next_weight = tables.look_ahead_weight * workspace.weights[end] if has_look_ahead else 0.0
        load_target(trellis, workspace.values[start:], workspace.weights[start:end], next_weight)
        _start_block(stream, workspace, block, survivor_count)
        last_stage = _search_stages(tables, stream, settings, workspace, survivor_count)
        # A vector holds the minimum of each stage, so at most `LANES` stages compete.
        first_stage = max(last_stage + 1 - LANES, 0)
        costs, selection = trellis.final_costs[first_stage:], trellis.selection
        survivor_count = select_minima(
            costs, last_stage + 1 - first_stage, settings.max_survivors, selection
        )
        for rank in range(survivor_count):
            stage_count, slot = first_stage + selection[0, rank], selection[1, rank]
            _create_survivor(stream, workspace, block, rank, stage_count, slot)
    _trace_best_path(workspace, indices)
    workspace.distortion = workspace.metrics[len(indices), 0, _DISTORTION]
    return workspace.distortion
