"""Speech level tracking, which follows a change of talker but ignores clicks and pauses."""

import math

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Bool_2D, Float32_1D, Float64_1D, Int32_1D
from vqspeech.dsp.scales import LEVEL_COUNT, LEVEL_STEP_DB, LOWEST_LEVEL_DB
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array

# A click covers at most three frames, so power that is sustained for four is not a click.
_MIN_SUSTAINED_FRAMES = 4
# A block is in a syllable if it is within `_SYLLABLE_RANGE_DB` of the maximum power in this
# radius, and more than that above the minimum.
_CONTEXT_RADIUS_SECONDS = 0.4
_SYLLABLE_RANGE_DB = 10.0
# A block this far under an adjacent peak holds only the decay of that burst.
_BURST_DECAY_DB = 20.0
# Costs are in dB × seconds. A level change needs about half a second of speech to outweigh this.
_TRANSITION_COST = 2.5
_TOLERANCE_DB = 4.0
# An error within the tolerance has this small weight, which centres the level.
_TOLERATED_ERROR_WEIGHT = 0.2
_WHISPER_WEIGHT = 0.15
_OVERLOAD_WEIGHT = 2.0
# Short bursts far above the level decode too quietly. Their cost is low and bounded, so that a
# series of them, as in a giggle, raises the level and a single click does not.
_BURST_WEIGHT, _BURST_TOLERANCE_DB, _MAX_BURST_COST_DB = 0.5, 12.0, 15.0
# Without speech, this small cost for headroom lowers the level to the loudest sound.
_HEADROOM_WEIGHT, _MAX_HEADROOM_DB = 0.01, 30
# With less speech than this, the level is set `_BURST_MARGIN_DB` below the loudest frame.
_MIN_SPEECH_SECONDS, _BURST_MARGIN_DB = 0.03, 3.0
# A burst may exceed the speech level by this much and still be within the quantizer's range.
_MAX_BURST_DB = 40


class LevelWorkspace(Struct):
    """The measurements of each block, and the Viterbi search over the levels.

    Attributes:
        max_db: the power of the block's loudest frame.
        sustained_db: the same, without peaks that are too short to be speech.
        peak_db: the maximum of `sustained_db` in the block's context.
        speech_weights: the evidence that the block is speech, from 0 to 1.
        path_metrics: the cost of the best path that ends at each level.
        best_levels: the level with the lowest path metric after each block.
        is_transition: whether the best path to [block, level] changes level at that block.
    """

    max_db: Float32_1D
    sustained_db: Float32_1D
    peak_db: Float32_1D
    speech_weights: Float32_1D
    path_metrics: Float64_1D
    best_levels: Int32_1D
    is_transition: Bool_2D


def create_level_workspace(max_blocks: int) -> LevelWorkspace:
    """Return a workspace for segments of up to `max_blocks` blocks."""
    return LevelWorkspace(
        max_db=np.zeros(max_blocks, np.float32),
        sustained_db=np.zeros(max_blocks, np.float32),
        peak_db=np.zeros(max_blocks, np.float32),
        speech_weights=np.zeros(max_blocks, np.float32),
        path_metrics=np.zeros(LEVEL_COUNT),
        best_levels=np.zeros(max_blocks, np.int32),
        is_transition=np.zeros((max_blocks, LEVEL_COUNT), bool),
    )


@inline
def _find_range(values: Float32_1D) -> tuple[float, float]:
    lowest = highest = values[0]
    for value in values:
        lowest, highest = min(lowest, value), max(highest, value)
    return lowest, highest


@kernel
def _measure_blocks(workspace: LevelWorkspace, power_db: Float32_1D, block_frames: int) -> None:
    """Fill `max_db` and `sustained_db`. The second is a morphological opening of `power_db`."""
    for block in range(len(power_db) // block_frames):
        start, end = block * block_frames, (block + 1) * block_frames
        sustained_db = -math.inf
        for frame in range(max(start - _MIN_SUSTAINED_FRAMES + 1, 0), end):
            lowest_db, _ = _find_range(power_db[frame : frame + _MIN_SUSTAINED_FRAMES])
            sustained_db = max(sustained_db, lowest_db)
        workspace.sustained_db[block] = sustained_db
        _, workspace.max_db[block] = _find_range(power_db[start:end])


@kernel
def _detect_syllables(
    workspace: LevelWorkspace, features: FeatureBuffer, block_frames: int, radius: int
) -> float:
    """Fill `peak_db` and `speech_weights` from `radius` blocks of context, and sum the weights."""
    sustained_db, weight_sum = workspace.sustained_db[: features.frame_count // block_frames], 0.0
    max_db = workspace.max_db[: len(sustained_db)]
    for block in range(len(sustained_db)):
        trough_db, peak_db = _find_range(sustained_db[max(block - radius, 0) : block + radius + 1])
        _, burst_db = _find_range(max_db[max(block - 1, 0) : block + 2])
        threshold_db = max(peak_db - _SYLLABLE_RANGE_DB, trough_db + _SYLLABLE_RANGE_DB)
        weight = 0.0
        if sustained_db[block] > max(threshold_db, burst_db - _BURST_DECAY_DB):
            for frame in range(block * block_frames, (block + 1) * block_frames):
                weight = max(weight, 1.0 if features.voiced[frame] else _WHISPER_WEIGHT)
        workspace.peak_db[block], workspace.speech_weights[block] = peak_db, weight
        weight_sum += weight
    return weight_sum


@inline
def _compute_cost(workspace: LevelWorkspace, block: int, level_db: float) -> float:
    """Return the cost in dB of coding `block` at `level_db`."""
    error_db = abs(workspace.peak_db[block] - level_db)
    headroom_db = level_db - workspace.sustained_db[block]
    burst_excess_db = workspace.max_db[block] - level_db - _BURST_TOLERANCE_DB
    error_cost = max(error_db - _TOLERANCE_DB, _TOLERATED_ERROR_WEIGHT * error_db)
    cost = workspace.speech_weights[block] * error_cost
    cost += _OVERLOAD_WEIGHT * max(-headroom_db - _TOLERANCE_DB, 0.0)
    cost += _BURST_WEIGHT * min(max(burst_excess_db, 0.0), _MAX_BURST_COST_DB)
    # The clipping keeps digital silence from affecting the level, and limits the effect of pauses.
    return cost + _HEADROOM_WEIGHT * min(max(headroom_db, 0.0), _MAX_HEADROOM_DB)


@kernel
def _search_levels(
    workspace: LevelWorkspace, block_count: int, block_seconds: float, lowest: int, highest: int
) -> None:
    """Run the Viterbi recursion over the levels from `lowest` to `highest`, inclusive."""
    path_metrics, min_metric = workspace.path_metrics, 0.0
    clear_array(path_metrics)
    for block in range(block_count):
        transition_metric, min_metric = min_metric + _TRANSITION_COST, math.inf
        for level in range(lowest, highest + 1):
            workspace.is_transition[block, level] = transition_metric < path_metrics[level]
            cost = _compute_cost(workspace, block, LOWEST_LEVEL_DB + LEVEL_STEP_DB * level)
            path_metrics[level] = min(path_metrics[level], transition_metric) + cost * block_seconds
            if path_metrics[level] < min_metric:
                min_metric, workspace.best_levels[block] = path_metrics[level], level


@kernel
def track_level(
    workspace: LevelWorkspace, features: FeatureBuffer, block_frames: int, block_seconds: float
) -> None:
    """Fill `features.levels`, given `features.power_db` and `features.voiced`."""
    block_count = features.frame_count // block_frames
    _measure_blocks(workspace, features.power_db[: features.frame_count], block_frames)
    _, max_db = _find_range(workspace.max_db[:block_count])
    if max_db < LOWEST_LEVEL_DB:
        clear_array(features.levels[: features.frame_count])
        return
    radius = round(_CONTEXT_RADIUS_SECONDS / block_seconds)
    speech_seconds = _detect_syllables(workspace, features, block_frames, radius) * block_seconds
    if speech_seconds < _MIN_SPEECH_SECONDS:
        for block in range(block_count):
            workspace.peak_db[block] = max(workspace.peak_db[block], max_db - _BURST_MARGIN_DB)

    lowest_db, highest_db = _find_range(workspace.peak_db[:block_count])
    highest_steps = (max(highest_db, max_db - _MAX_BURST_DB) - LOWEST_LEVEL_DB) / LEVEL_STEP_DB
    highest = min(max(int(highest_steps + 1), 1), LEVEL_COUNT - 1)
    lowest = min(max(int((lowest_db - LOWEST_LEVEL_DB) / LEVEL_STEP_DB), 1), highest)
    _search_levels(workspace, block_count, block_seconds, lowest, highest)
    level = workspace.best_levels[block_count - 1]
    for block in range(block_count - 1, -1, -1):
        for frame in range(block * block_frames, (block + 1) * block_frames):
            features.levels[frame] = level
        if workspace.is_transition[block, level]:
            level = workspace.best_levels[block - 1]
