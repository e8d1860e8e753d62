"""Pitch tracking by a Viterbi search over the peaks of the normalized cross-correlation."""

import math

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D
from vqspeech.dsp.scales import MAX_PITCH_HZ, MIN_PITCH_HZ, NEUTRAL_PITCH_HZ
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    absolute,
    compare_less,
    find_first_lane,
    iota,
    load,
    log,
    minimum,
    select_less,
    shuffle,
    splat,
    sqrt,
    store,
)

# A frame has a state for "unvoiced", and then one for each of its best peaks. Each of these rows
# has a lane for every state. The search turns costs into path metrics.
_UNVOICED_STATE, _STATE_COUNT = 0, 8
_COST, _LOG_LAG, _PEAK, _PREDECESSOR = range(4)
_ROW_COUNT = _PREDECESSOR + 1
_UNUSED_COST = 1e9
# These give each lane its neighbours. The first and the last lane cannot be peaks.
_LEFT_LANES, _RIGHT_LANES = (0, *range(LANES - 1)), (*range(1, LANES), LANES - 1)

# The correlation window is the longer of these: long enough to be stable, and short enough to
# track a pitch glide.
_WINDOW_SECONDS, _WINDOW_PERIODS = 0.012, 1.0
_MIN_PEAK_CORRELATION = 0.25
# Multiples of the period also correlate, so each octave of lag adds this cost.
_OCTAVE_COST = 0.04
_UNVOICED_COST = 0.45
# Creaky voice jumps by octaves. Tracking the jumps would cost bits and disrupt the phase.
_JUMP_COST = 2.5
_VOICING_TRANSITION_COST = 0.3
# `_JUMP_COST` applies at this frame interval, and is scaled for others.
_JUMP_REFERENCE_SECONDS = 0.01
# The search extends this far beyond each end of a segment, whose outer frames would otherwise be
# decided without context. That is at most this many frames.
_CONTEXT_SECONDS, _MAX_CONTEXT_FRAMES = 0.02, 4
# The pitch band has little energy above 1 kHz. So it is decimated to at least this rate, which
# sets the spacing of the lags, and each sum skips every other sample.
_MIN_LAG_RATE, _SUM_STRIDE = 8000, 2


class PitchWorkspace(Struct):
    """The Viterbi search over a segment's frames.

    Attributes:
        states: the rows of each frame, as [frames, rows, LANES], from `_MAX_CONTEXT_FRAMES` before
            the segment.
        peaks: the same rows for one vector of lags.
    """

    states: Float32_3D
    peaks: Float32_2D


def create_pitch_workspace(max_frames: int) -> PitchWorkspace:
    """Return a workspace for up to `max_frames` frames."""
    return PitchWorkspace(
        states=allocate_aligned(max_frames + 2 * _MAX_CONTEXT_FRAMES, _ROW_COUNT, LANES),
        peaks=allocate_aligned(_ROW_COUNT, LANES),
    )


@inline
def _correlate_lags(signal: Float32_1D, start: int, length: int, lag: int) -> Vector:
    """Return the normalized correlation of `length` samples from `start` at `LANES` lags."""
    cross_a = cross_b = lagged_energy_a = lagged_energy_b = splat(0)
    energy = np.float32(0)
    for n in range(start, start + length, 2 * _SUM_STRIDE):
        a, b = signal[np.uint64(n)], signal[np.uint64(n + _SUM_STRIDE)]
        lagged_a, lagged_b = load(signal, n + lag), load(signal, n + _SUM_STRIDE + lag)
        cross_a, cross_b = cross_a + a * lagged_a, cross_b + b * lagged_b
        lagged_energy_a = lagged_energy_a + lagged_a * lagged_a
        lagged_energy_b = lagged_energy_b + lagged_b * lagged_b
        energy += a * a + b * b
    norm = sqrt(lagged_energy_a + lagged_energy_b) * math.sqrt(energy) + 1e-20
    return (cross_a + cross_b) / norm


@inline
def _find_peaks(workspace: PitchWorkspace, centres: Vector, lag: int, neutral_lag: float) -> int:
    """Return a mask of the peaks in the correlations `centres`, whose first lane is at `lag`.

    Their lanes of `workspace.peaks` are interpolated by a parabola.
    """
    lefts, rights = shuffle(centres, centres, _LEFT_LANES), shuffle(centres, centres, _RIGHT_LANES)
    mask = compare_less(lefts, centres) & ~compare_less(centres, rights)
    mask &= compare_less(_MIN_PEAK_CORRELATION, centres) & ((1 << LANES - 1) - 2)
    if mask:
        shifts = (lefts - rights) * 0.5 / minimum(lefts + rights - 2 * centres, -1e-9)
        peaks = minimum(centres - (lefts - rights) * shifts * 0.25, 1)
        log_lags = log(absolute(iota() + lag + shifts) * (1 / neutral_lag))
        store(workspace.peaks, (_COST, 0), 1 - peaks + log_lags * (_OCTAVE_COST / math.log(2)))
        store(workspace.peaks, (_LOG_LAG, 0), log_lags)
        store(workspace.peaks, (_PEAK, 0), peaks)
    return mask


@inline
def _insert_peak(states: Float32_2D, state_count: int, peaks: Float32_2D, lane: int) -> int:
    """Add `lane` of `peaks` to a frame's `states`, which keep the best, and return their count."""
    state = state_count
    if state_count == _STATE_COUNT:
        state = _UNVOICED_STATE + 1
        for other in range(state + 1, _STATE_COUNT):
            state = other if states[_COST, other] > states[_COST, state] else state
        if peaks[_COST, lane] >= states[_COST, state]:
            return state_count
    for row in range(_PREDECESSOR):
        states[row, state] = peaks[row, lane]
    return max(state_count, state + 1)


@kernel
def _find_candidates(
    workspace: PitchWorkspace, signal: Float32_1D, centre: int, rate: float, states: Float32_2D
) -> None:
    """Fill the `states` of the frame at `signal[centre]` with its best correlation peaks."""
    clear_array(states)
    store(states, (_COST, 0), select_less(_UNVOICED_STATE, iota(), _UNUSED_COST, _UNVOICED_COST))
    state_count = 1
    # Vectors of lags overlap by two lanes, because a peak needs a neighbour on each side.
    for lag in range(int(rate / MAX_PITCH_HZ) - 1, int(rate / MIN_PITCH_HZ), LANES - 2):
        centre_lag = lag + LANES // 2
        length = int(max(_WINDOW_SECONDS * rate, _WINDOW_PERIODS * centre_lag))
        correlations = _correlate_lags(signal, centre - (length + centre_lag) // 2, length, lag)
        mask = _find_peaks(workspace, correlations, lag, rate / NEUTRAL_PITCH_HZ)
        while mask:
            state_count = _insert_peak(states, state_count, workspace.peaks, find_first_lane(mask))
            mask &= mask - 1


@kernel
def _extend_paths(previous: Float32_2D, current: Float32_2D, jump_cost: float) -> None:
    """Add to each cost of `current` the best path metric from the states of `previous`."""
    log_lags, unvoiced_metric = load(current, (_LOG_LAG, 0)), previous[_COST, _UNVOICED_STATE]
    min_metrics = select_less(_UNVOICED_STATE, iota(), _VOICING_TRANSITION_COST, 0)
    predecessors = splat(_UNVOICED_STATE)
    for source in range(_UNVOICED_STATE + 1, _STATE_COUNT):
        jump_costs = absolute(log_lags - previous[_LOG_LAG, source]) * jump_cost
        transitions = select_less(_UNVOICED_STATE, iota(), jump_costs, _VOICING_TRANSITION_COST)
        # Path metrics are relative to the unvoiced state, so that they stay small.
        metrics = transitions + (previous[_COST, source] - unvoiced_metric)
        predecessors = select_less(metrics, min_metrics, source, predecessors)
        min_metrics = minimum(metrics, min_metrics)
    store(current, (_COST, 0), load(current, (_COST, 0)) + min_metrics)
    store(current, (_PREDECESSOR, 0), predecessors)


@kernel
def _trace_back(
    states: Float32_3D, context: int, first_frame: int, features: FeatureBuffer
) -> None:
    """Write the minimum-cost path through `states` to `features`, from row `first_frame` on.

    `states` starts with frame 0, and has `context` frames after the last of `features`.
    """
    last_frame = features.frame_count + context - 1
    state, path_metrics = 0, states[last_frame, _COST]
    for other in range(_STATE_COUNT):
        if path_metrics[other] < path_metrics[state]:
            state = other
    for frame in range(last_frame, first_frame - 1, -1):
        if frame < features.frame_count:
            pitch_hz = NEUTRAL_PITCH_HZ * math.exp(-states[frame, _LOG_LAG, state])
            features.pitch_hz[frame] = min(max(pitch_hz, MIN_PITCH_HZ), MAX_PITCH_HZ)
            features.voicing[frame] = states[frame, _PEAK, state]
            features.voiced[frame] = state != _UNVOICED_STATE
        state = int(states[frame, _PREDECESSOR, state])


@kernel
def track_pitch(
    workspace: PitchWorkspace,
    pitch_band: Float32_1D,
    sample_rate: int,
    hop: int,
    first_centre: int,
    first_frame: int,
    features: FeatureBuffer,
) -> None:
    """Fill `pitch_hz`, `voicing` and `voiced` of `features`, from row `first_frame` on.

    That frame is centred on `pitch_band[first_centre]`. If it is not the first, the search
    continues from the states of the preceding frame. `pitch_band` is overwritten.
    """
    decimation, states = sample_rate // _MIN_LAG_RATE, workspace.states
    if decimation > 1:
        for n in range(len(pitch_band) // decimation):
            pitch_band[n] = pitch_band[np.uint64(n * decimation)]
    jump_cost = _JUMP_COST * _JUMP_REFERENCE_SECONDS * sample_rate / hop
    context = int(_CONTEXT_SECONDS * sample_rate) // hop
    for frame in range(first_frame if first_frame else -context, features.frame_count + context):
        centre = (first_centre + (frame - first_frame) * hop) // decimation
        current = states[_MAX_CONTEXT_FRAMES + frame]
        _find_candidates(workspace, pitch_band, centre, sample_rate / decimation, current)
        if frame > -context:
            _extend_paths(states[_MAX_CONTEXT_FRAMES + frame - 1], current, jump_cost)
    _trace_back(states[_MAX_CONTEXT_FRAMES:], context, first_frame, features)


@kernel
def keep_pitch_states(workspace: PitchWorkspace, frame: int, new_frame: int) -> None:
    """Move the states of `frame` to `new_frame`, so that `track_pitch` can continue after it."""
    states = workspace.states[_MAX_CONTEXT_FRAMES:]
    copy_array(states[new_frame], states[frame])
