"""The selection of a bare frame's level, from the recent peaks of voiced speech."""

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Float32_1D
from vqspeech.config import Config
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOWEST_LEVEL_DB
from vqspeech.kernels import Struct, kernel
from vqspeech.payload.side_info import FRAME_LEVELS, MAX_REALTIME_LEVEL

# The level is this far below the peak of the most recent voiced speech of this duration, so it does
# not change during a pause.
_LEVEL_BELOW_PEAK_DB, _PEAK_HISTORY_MS = 3.0, 2000
# This peak is assumed until the first voiced frame.
_INITIAL_PEAK_DB = -24.0
# A realtime frame has levels 3 dB apart. A change costs bits, so it waits for an error of this many
# steps, and an unvoiced sound may exceed the peak by this much.
_HYSTERESIS_STEPS, _UNVOICED_HEADROOM_DB = 1.5, 9.0


class FrameLevelTracker(Struct):
    """A ring buffer of `history_length` peaks, to which `peak_count` have been written.

    `level` is the latest result for a realtime frame.
    """

    peaks_db: Float32_1D
    history_length: int = 0
    peak_count: int = 0
    level: int = 0


def create_frame_level_tracker(config: Config) -> FrameLevelTracker:
    """Return a tracker for bare frames of one block or more."""
    max_length = config.count_blocks(_PEAK_HISTORY_MS * config.sample_rate // 1000) + 1
    return FrameLevelTracker(np.zeros(max_length, np.float32))


@kernel
def reset_frame_level_tracker(tracker: FrameLevelTracker, frame_ms: int) -> None:
    """Start a new stream of bare frames of `frame_ms`."""
    tracker.history_length, tracker.peak_count = round(_PEAK_HISTORY_MS / frame_ms), 0
    tracker.level = 0


@kernel
def select_frame_level(
    tracker: FrameLevelTracker,
    features: FeatureBuffer,
    first_row: int,
    end_row: int,
    is_realtime: bool,
) -> int:
    """Add the rows `first_row` to `end_row` of `features` to the history, and return their level.

    Unless `is_realtime`, it is one of `FRAME_LEVELS`.
    """
    peak_db, is_voiced = float(features.power_db[first_row]), True
    for row in range(first_row, end_row):
        peak_db = max(peak_db, features.power_db[row])
        is_voiced = is_voiced and features.voiced[row]
    if peak_db < LOWEST_LEVEL_DB:
        return 0
    if is_voiced:
        tracker.peaks_db[tracker.peak_count % tracker.history_length] = peak_db
        tracker.peak_count += 1
    elif is_realtime:
        peak_db -= _UNVOICED_HEADROOM_DB
    if not tracker.peak_count:
        peak_db = max(peak_db, _INITIAL_PEAK_DB)
    for index in range(min(tracker.peak_count, tracker.history_length)):
        peak_db = max(peak_db, tracker.peaks_db[index])
    target_level = (peak_db - _LEVEL_BELOW_PEAK_DB - LOWEST_LEVEL_DB) / LEVEL_STEP_DB
    if is_realtime:
        if not tracker.level or abs(target_level - tracker.level) > _HYSTERESIS_STEPS:
            tracker.level = min(max(round(target_level), FRAME_LEVELS[1]), MAX_REALTIME_LEVEL)
        return tracker.level
    best_level = FRAME_LEVELS[1]
    for level in FRAME_LEVELS[2:]:
        if abs(level - target_level) < abs(best_level - target_level):
            best_level = level
    return best_level
