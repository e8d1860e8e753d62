"""The encoder's selection of each block's level and voicing mode."""

import math

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer, convert_to_feature_buffer
from vqspeech.arrays import Bool_1D, Float32_2D, Int32, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.parameters import Features, VoicingMode
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOG_PER_DB, LOWEST_LEVEL_DB
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import LANES, absolute, load, reduce_min, reduce_sum, splat
from vqspeech.payload.side_info import find_run_end

# A shorter silence does not justify the bits of the two level changes that make it exact.
_MIN_SILENCE_SECONDS = 0.5
_INAUDIBLE_DB = 0.5
# A frame is active if its power is within this range of the talker's level.
_ACTIVE_RANGE_DB = 20.0

_MIN_VOICED_RUN_SECONDS = 0.2
_MIN_VOICED_RUN_CORRELATION = 0.85
_MIN_TYPICAL_PITCH_HZ, _MAX_TYPICAL_PITCH_HZ = 70.0, 420.0
# The bands of a stationary sound change by less than this from block to block, on average.
_STATIONARY_CHANGE_DB = 1.0
# Noise through a sharp formant can appear periodic, but not at this correlation for this long.
_MIN_PERIODIC_CORRELATION, _MIN_PERIODIC_SECONDS = 0.7, 0.06

# A whisper lasts at least this long, or for the entire segment.
_MIN_WHISPER_SECONDS = 2.0
# Bounds on the fraction of a whisper's frames that are active, and of those that appear voiced.
_MIN_WHISPER_ACTIVE_FRACTION, _MAX_WHISPER_VOICED_FRACTION = 0.2, 0.3

_MIN_BACKGROUND_SECONDS = 1.0
# A background's deviation from its mean, after averaging over blocks and over groups of bands.
_MAX_BACKGROUND_DEVIATION_DB = 4.0
_BACKGROUND_SMOOTHING_BLOCKS, _BACKGROUND_BAND_GROUPS = 3, 8


class ModeTables(Struct):
    """The durations above in a config's blocks and frames, and the scale of its log spectra."""

    block_frames: int
    log_per_db: float
    has_unvoiced_modes: bool
    min_silence_blocks: int
    min_voiced_blocks: int
    min_periodic_frames: int
    min_whisper_blocks: int
    min_background_blocks: int


class ModeWorkspace(Struct):
    block_mask: Bool_1D
    frame_mask: Bool_1D
    group_levels_db: Float32_2D  # [blocks, LANES], with one column for each group of bands


def build_mode_tables(config: Config) -> ModeTables:
    return ModeTables(
        config.block_frames,
        LOG_PER_DB * config.power,
        config.unvoiced_runs,
        math.ceil(_MIN_SILENCE_SECONDS / config.block_seconds),
        round(_MIN_VOICED_RUN_SECONDS / config.block_seconds),
        round(_MIN_PERIODIC_SECONDS / config.frame_seconds),
        math.ceil(_MIN_WHISPER_SECONDS / config.block_seconds),
        round(_MIN_BACKGROUND_SECONDS / config.block_seconds),
    )


def create_mode_workspace(config: Config, max_blocks: int) -> ModeWorkspace:
    return ModeWorkspace(
        np.zeros(max_blocks, bool),
        np.zeros(max_blocks * config.block_frames, bool),
        np.zeros((max_blocks, LANES), np.float32),
    )


def select_levels_and_modes(features: Features) -> tuple[Int32, Int32]:
    """Return the level and the `VoicingMode` to send for each block of `features`."""
    config = features.config
    levels, modes = np.empty((2, len(features) // config.block_frames), np.int32)
    tables, workspace = build_mode_tables(config), create_mode_workspace(config, len(levels))
    select_side_info(tables, workspace, convert_to_feature_buffer(features), 0, levels, modes)
    return levels, modes


@kernel
def _clear_short_runs(mask: Bool_1D, min_length: int) -> None:
    start = 0
    while start < len(mask):
        end = find_run_end(mask, start, mask[start])
        if end - start < min_length:
            clear_array(mask[start:end])
        start = end


@inline
def _is_active(features: FeatureBuffer, frame: int) -> bool:
    level_db = LOWEST_LEVEL_DB + LEVEL_STEP_DB * features.levels[frame]
    return features.power_db[frame] > level_db - _ACTIVE_RANGE_DB


@inline
def _is_inaudible(tables: ModeTables, spectra: Float32_2D) -> bool:
    for spectrum in spectra:
        for value in spectrum:
            if not value < _INAUDIBLE_DB * tables.log_per_db:
                return False
    return True


@kernel
def _is_stationary(tables: ModeTables, spectra: Float32_2D, frame: int) -> bool:
    """Return whether `spectra[frame]` differs little from the spectrum one block before it."""
    if not tables.block_frames <= frame < len(spectra):
        return False
    change, current, previous = np.float32(0), spectra[frame], spectra[frame - tables.block_frames]
    for band in range(len(current)):
        change += abs(current[band] - previous[band])
    return bool(change < _STATIONARY_CHANGE_DB * tables.log_per_db * len(current))


@kernel
def detect_voiced_runs(
    tables: ModeTables, features: FeatureBuffer, first_frame: int, mask: Bool_1D
) -> None:
    """Set `mask` [blocks] in long periodic runs that are stationary or of extreme pitch."""
    block_frames = tables.block_frames
    spectra = features.log_spectra[first_frame : first_frame + len(mask) * block_frames]
    for block in range(len(mask)):
        count = 0
        for row in range(block * block_frames, (block + 1) * block_frames):
            frame = first_frame + row
            is_periodic = features.voicing[frame] > _MIN_VOICED_RUN_CORRELATION
            if is_periodic and _is_active(features, frame):
                count += (
                    not _MIN_TYPICAL_PITCH_HZ <= features.pitch_hz[frame] <= _MAX_TYPICAL_PITCH_HZ
                    or _is_stationary(tables, spectra, row)
                    or _is_stationary(tables, spectra, row + block_frames)
                )
        mask[block] = 2 * count >= block_frames
    _clear_short_runs(mask, tables.min_voiced_blocks)


@kernel
def _detect_unvoiced_runs(
    tables: ModeTables,
    workspace: ModeWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    modes: Int32_1D,
) -> None:
    """Set `workspace.block_mask` in the aperiodic runs that are long enough to signal."""
    is_unvoiced = workspace.block_mask[: len(modes)]
    is_periodic = workspace.frame_mask[: len(modes) * tables.block_frames]
    for row in range(len(is_periodic)):
        is_periodic[row] = features.voicing[first_frame + row] > _MIN_PERIODIC_CORRELATION
    _clear_short_runs(is_periodic, tables.min_periodic_frames)
    for block in range(len(modes)):
        is_unvoiced[block] = modes[block] == VoicingMode.NONE
        for row in range(block * tables.block_frames, (block + 1) * tables.block_frames):
            is_unvoiced[block] &= not is_periodic[row]
    _clear_short_runs(is_unvoiced, min(tables.min_background_blocks, len(modes)))


@inline
def _is_whisper(features: FeatureBuffer, start: int, end: int) -> bool:
    active_count = voiced_count = 0
    for frame in range(start, end):
        if features.levels[frame] > 0 and _is_active(features, frame):
            active_count += 1
            voiced_count += features.voiced[frame]
    is_loud = active_count / (end - start) >= _MIN_WHISPER_ACTIVE_FRACTION
    return is_loud and voiced_count <= _MAX_WHISPER_VOICED_FRACTION * active_count


@kernel
def _measure_band_groups(tables: ModeTables, spectra: Float32_2D, out: Float32_2D) -> None:
    """Write each block's mean of `spectra` in each group of bands to `out`, in dB."""
    size, larger_count = divmod(spectra.shape[1], _BACKGROUND_BAND_GROUPS)
    clear_array(out)
    for frame in range(len(spectra)):
        for group in range(_BACKGROUND_BAND_GROUPS):
            start, width = group * size + min(group, larger_count), size + (group < larger_count)
            total, divisor = 0.0, width * tables.block_frames * tables.log_per_db
            for band in range(start, start + width):
                total += spectra[frame, band]
            out[frame // tables.block_frames, group] += total / divisor


@kernel
def _count_background_blocks(groups_db: Float32_2D, levels: Int32_1D, mean_blocks: int) -> int:
    """Return how many blocks keep the first level, and the mean of the first `mean_blocks`."""
    total = splat(0)
    for block in range(mean_blocks):
        total = total + load(groups_db, (block, 0))
    mean = total / mean_blocks
    for block in range(len(levels)):
        deviation = load(groups_db, (block, 0)) - mean
        peak_db = abs(reduce_sum(deviation)) / _BACKGROUND_BAND_GROUPS
        if 0 < block < len(levels) - 1:
            deviation += (
                load(groups_db, (block - 1, 0)) + load(groups_db, (block + 1, 0)) - 2 * mean
            )
            group_peak_db = -reduce_min(0 - absolute(deviation)) / _BACKGROUND_SMOOTHING_BLOCKS
            peak_db = max(peak_db, group_peak_db)
        if levels[block] != levels[0] or not peak_db < _MAX_BACKGROUND_DEVIATION_DB:
            return block
    return len(levels)


@kernel
def _mark_background(
    tables: ModeTables,
    workspace: ModeWorkspace,
    spectra: Float32_2D,
    levels: Int32_1D,
    modes: Int32_1D,
) -> None:
    """Set `modes` in stationary runs at one level, with a block between runs."""
    min_blocks = max(tables.min_background_blocks, _BACKGROUND_SMOOTHING_BLOCKS)
    groups_db, start = workspace.group_levels_db[: len(levels)], 0
    _measure_band_groups(tables, spectra, groups_db)
    while start + min_blocks <= len(levels):
        end = start + _count_background_blocks(groups_db[start:], levels[start:], min_blocks)
        if end - start >= min_blocks and levels[start] > 0:
            for block in range(start, end):
                modes[block] = VoicingMode.BACKGROUND
        start = end + 1


@kernel
def _mark_unvoiced_runs(
    tables: ModeTables,
    workspace: ModeWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    levels: Int32_1D,
    modes: Int32_1D,
) -> None:
    """Set `modes` in whispers and in steady backgrounds."""
    _detect_unvoiced_runs(tables, workspace, features, first_frame, modes)
    is_unvoiced, start = workspace.block_mask[: len(modes)], 0
    while start < len(modes):
        end = find_run_end(is_unvoiced, start, is_unvoiced[start])
        if is_unvoiced[start]:
            start_frame = first_frame + start * tables.block_frames
            end_frame = first_frame + end * tables.block_frames
            is_long = end - start >= min(tables.min_whisper_blocks, len(modes))
            if is_long and _is_whisper(features, start_frame, end_frame):
                for block in range(start, end):
                    modes[block] = VoicingMode.WHISPERED
            spectra = features.log_spectra[start_frame:end_frame]
            _mark_background(tables, workspace, spectra, levels[start:end], modes[start:end])
        start = end


@kernel
def select_side_info(
    tables: ModeTables,
    workspace: ModeWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    levels: Int32_1D,
    modes: Int32_1D,
) -> None:
    """Write `levels` and voicing `modes` [blocks] for the blocks that start at `first_frame`.

    The level is 0 in long runs that stay far below the spectral floor.
    """
    mask, block_frames = workspace.block_mask[: len(levels)], tables.block_frames
    for block in range(len(levels)):
        start = first_frame + block * block_frames
        mask[block] = _is_inaudible(tables, features.log_spectra[start : start + block_frames])
    _clear_short_runs(mask, tables.min_silence_blocks)
    for block in range(len(levels)):
        levels[block] = 0 if mask[block] else features.levels[first_frame + block * block_frames]
    detect_voiced_runs(tables, features, first_frame, mask)
    for block in range(len(modes)):
        modes[block] = VoicingMode.VOICED if mask[block] else VoicingMode.NONE
    if tables.has_unvoiced_modes:
        _mark_unvoiced_runs(tables, workspace, features, first_frame, levels, modes)
