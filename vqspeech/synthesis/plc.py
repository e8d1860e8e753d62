"""Packet loss concealment: parameters for the blocks that were not received.

A gap is interpolated between the frames at its two edges. The spectrum of each edge decays to the
speaker's mean spectrum, which fades to the background noise. The result has no syllabic
modulation, so it cannot form a word. The parameter enhancer then smooths it into the neighbouring
blocks and infers its voicing.
"""

import math

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters, VoicingMode
from vqspeech.dsp.spectral_gain import (
    SpectrumScale,
    apply_spectral_gain,
    build_spectrum_scale,
    compute_relative_power_db,
    convert_to_level,
)
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.payload.reconstruction import predict_band_spectra
from vqspeech.payload.tables import PayloadTables, PayloadWorkspace

# A longer gap is concealed in several chunks, so that memory is bounded.
MAX_GAP_CHUNK_SAMPLES = 1 << 16
# The time constants of an edge's spectrum, of its pitch, and of the fade to the background.
_SPECTRUM_DECAY_SECONDS, _PITCH_DECAY_SECONDS, _FADE_SECONDS = 0.1, 0.15, 0.2
# The distance to the end of a gap that has not ended. It exceeds the length of any gap.
_UNKNOWN_END_SECONDS = 1e12
# The length of the received history from which the mean and the background are estimated.
_HISTORY_SECONDS = 3.0
# The background is the mean of this fraction of the history's frames, those of least power.
_BACKGROUND_FRACTION = 0.1
# This exceeds the sum of any log spectrum, and excludes a frame from the search for the minimum.
_EXCLUDED_SUM = 1e30
# Speech without pauses shows no background, so the estimate is limited relative to the level.
_MAX_BACKGROUND_DB = -30.0
# The stage count that the networks are given for a concealed block near an edge.
_MAX_STAGE_COUNT = 1


class GapEdge(Struct):
    """The received frame next to a gap, and the side information of its block."""

    log_spectrum: Float32_1D
    log_pitch: float = 0.0
    level: int = 0
    low_cut: int = 0
    voicing_mode: int = 0
    envelope_stage_count: int = 0
    pitch_stage_count: int = 0


class ConcealmentState(Struct):
    """The history of received blocks, and the statistics of the current gap.

    Attributes:
        history: a ring buffer of log spectra [blocks × frames, bands].
        history_levels: the level of each row of `history`.
        converted: scratch for `history` at the gap's level, whose row sums are `row_sums`.
        start_spectrum: the log spectrum of `previous` at the gap's level.
        received_frame_count: the number of frames ever added to `history`.
        lost_frame_count: the number of frames concealed so far in the current gap.
    """

    history: Float32_2D
    history_levels: Int32_1D
    converted: Float32_2D
    row_sums: Float32_1D
    mean: Float32_1D
    background: Float32_1D
    start_spectrum: Float32_1D
    previous: GapEdge
    following: GapEdge
    frame_seconds: float
    received_frame_count: int = 0
    lost_frame_count: int = 0


def create_concealment_state(config: Config) -> ConcealmentState:
    """Return a state whose history is silence."""
    frame_count = round(_HISTORY_SECONDS / config.block_seconds) * config.block_frames
    band_count = get_band_grid(config).count
    return ConcealmentState(
        history=np.zeros((frame_count, band_count), np.float32),
        history_levels=np.zeros(frame_count, np.int32),
        converted=np.zeros((frame_count, band_count), np.float32),
        row_sums=np.zeros(frame_count, np.float32),
        mean=np.zeros(band_count, np.float32),
        background=np.zeros(band_count, np.float32),
        start_spectrum=np.zeros(band_count, np.float32),
        previous=GapEdge(np.zeros(band_count, np.float32)),
        following=GapEdge(np.zeros(band_count, np.float32)),
        frame_seconds=config.frame_seconds,
    )


@kernel
def reset_concealment(state: ConcealmentState) -> None:
    """Make the history one frame of silence."""
    state.received_frame_count = state.lost_frame_count = 0
    state.history_levels[0] = 0
    edge = state.previous
    edge.log_pitch = 0.0
    edge.level = edge.low_cut = edge.voicing_mode = 0
    edge.envelope_stage_count = edge.pitch_stage_count = 0


@kernel
def count_gap_chunk_blocks(remaining_blocks: int, block_samples: int) -> int:
    """Return the length of a gap's next chunk, given the gap's `remaining_blocks`.

    Only the last chunk is interpolated towards the following block, so it is as long as possible.
    """
    max_blocks = MAX_GAP_CHUNK_SAMPLES // block_samples
    if remaining_blocks <= max_blocks:
        return remaining_blocks
    return min(remaining_blocks - max_blocks, max_blocks)


@kernel
def _capture_edge(edge: GapEdge, blocks: BlockBuffer, block: int, frame: int) -> None:
    band_count = len(edge.log_spectrum)
    copy_array(edge.log_spectrum, blocks.log_spectra[block][frame * band_count :][:band_count])
    edge.log_pitch = blocks.log_pitch[block, frame]
    edge.level, edge.low_cut = blocks.levels[block], blocks.low_cuts[block]
    edge.voicing_mode = blocks.voicing_modes[block]
    edge.envelope_stage_count = blocks.stage_counts[block, 0]
    edge.pitch_stage_count = blocks.stage_counts[block, 1]


@kernel
def update_history(state: ConcealmentState, blocks: BlockBuffer, start: int, stop: int) -> None:
    """Append the received `blocks` from `start` to `stop` to the history, which ends any gap."""
    block_frames = blocks.log_pitch.shape[1]
    for block in range(start, stop):
        first_row = state.received_frame_count % len(state.history)
        copy_array(state.history[first_row:], blocks.log_spectra[block])
        for row in range(first_row, first_row + block_frames):
            state.history_levels[row] = blocks.levels[block]
        state.received_frame_count += block_frames
    if start < stop:
        _capture_edge(state.previous, blocks, stop - 1, block_frames - 1)
        state.lost_frame_count = 0


@kernel
def _estimate_statistics(scale: SpectrumScale, state: ConcealmentState, level: int) -> None:
    """Set the history's `mean` and `background` log spectra, relative to `level`."""
    spectra, sums, mean, background = state.converted, state.row_sums, state.mean, state.background
    row_count = min(max(state.received_frame_count, 1), len(spectra))
    clear_array(mean)
    clear_array(background)
    for row in range(row_count):
        copy_array(spectra[row], state.history[row])
        convert_to_level(spectra[row], state.history_levels[row], level, scale.power)
        total = 0.0
        for band in range(len(mean)):
            total += spectra[row, band]
            mean[band] += spectra[row, band] / np.float32(row_count)
        sums[row] = total
    quiet_count = max(int(_BACKGROUND_FRACTION * row_count + 0.5), 1)
    for _ in range(quiet_count):
        quietest = 0
        for row in range(row_count):
            if sums[row] < sums[quietest]:
                quietest = row
        sums[quietest] = _EXCLUDED_SUM
        for band in range(len(background)):
            background[band] += spectra[quietest, band] / np.float32(quiet_count)
    headroom_db = _MAX_BACKGROUND_DB - compute_relative_power_db(scale, background)
    apply_spectral_gain(background, min(headroom_db, 0.0), scale.power)


@inline
def _compute_edge_weights(
    elapsed: float, remaining: float, time_constant: float
) -> tuple[float, float]:
    """Return the weights of a gap's edges in the expected path of a first-order Markov process.

    They apply to deviations from the mean, `elapsed` seconds after the first edge and `remaining`
    seconds before the second.
    """
    left, right = math.exp(-elapsed / time_constant), math.exp(-remaining / time_constant)
    divisor = 1 - (left * right) ** 2
    return left * (1 - right**2) / divisor, right * (1 - left**2) / divisor


@kernel
def _conceal_spectrum(
    state: ConcealmentState, elapsed: float, remaining: float, log_spectrum: Float32_1D
) -> float:
    """Write one frame's `log_spectrum`, and return the weight of speech over background in it."""
    start_weight, end_weight = _compute_edge_weights(elapsed, remaining, _SPECTRUM_DECAY_SECONDS)
    speech_weight = math.exp(-((min(elapsed, remaining) / _FADE_SECONDS) ** 2))
    for band in range(len(log_spectrum)):
        mean, background = state.mean[band], state.background[band]
        speech = mean + start_weight * (state.start_spectrum[band] - mean)
        speech += end_weight * (state.following.log_spectrum[band] - mean)
        log_spectrum[band] = max(background + speech_weight * (speech - background), 0.0)
    return speech_weight


@inline
def _copy_side_info(edge: GapEdge, is_near_edge: bool, blocks: BlockBuffer, block: int) -> None:
    max_stage_count = _MAX_STAGE_COUNT if is_near_edge else 0
    blocks.stage_counts[block, 0] = min(edge.envelope_stage_count, max_stage_count)
    blocks.stage_counts[block, 1] = min(edge.pitch_stage_count, max_stage_count)
    blocks.low_cuts[block], blocks.voicing_modes[block] = edge.low_cut, edge.voicing_mode
    if edge.voicing_mode == VoicingMode.VOICED and not is_near_edge:
        blocks.voicing_modes[block] = VoicingMode.NONE.value


@kernel
def conceal_blocks(
    scale: SpectrumScale,
    state: ConcealmentState,
    received: BlockBuffer,
    following_block: int,
    blocks: BlockBuffer,
    block_count: int,
) -> None:
    """Write the base layer of a gap's next `block_count` blocks to the start of `blocks`.

    If the gap ends there, `following_block` is the index in `received` of the next block.
    Otherwise it is −1, and `received` is not read.
    """
    previous, following = state.previous, state.following
    level, end_pitch = previous.level, previous.log_pitch
    if following_block >= 0:
        _capture_edge(following, received, following_block, 0)
        level, end_pitch = max(level, following.level), following.log_pitch
        convert_to_level(following.log_spectrum, following.level, level, scale.power)
    copy_array(state.start_spectrum, previous.log_spectrum)
    convert_to_level(state.start_spectrum, previous.level, level, scale.power)
    _estimate_statistics(scale, state, level)

    block_frames, band_count = blocks.log_pitch.shape[1], len(state.mean)
    mean_pitch = (previous.log_pitch + end_pitch) / 2
    for index in range(block_count * block_frames):
        block, frame = index // block_frames, index % block_frames
        state.lost_frame_count += 1
        elapsed, remaining = state.lost_frame_count * state.frame_seconds, _UNKNOWN_END_SECONDS
        if following_block >= 0:
            remaining = (block_count * block_frames - index) * state.frame_seconds
        log_spectrum = blocks.log_spectra[block][frame * band_count :][:band_count]
        speech_weight = _conceal_spectrum(state, elapsed, remaining, log_spectrum)
        start_weight, end_weight = _compute_edge_weights(elapsed, remaining, _PITCH_DECAY_SECONDS)
        pitch_offset = (end_weight - start_weight) * (end_pitch - mean_pitch)
        blocks.log_pitch[block, frame] = mean_pitch + pitch_offset
        if frame == 0:
            nearest = following if elapsed > remaining else previous
            _copy_side_info(nearest, speech_weight > 0.5, blocks, block)
            # After silence there is no background. A nonzero level would sound the spectral floor.
            is_silent = previous.level == 0 and remaining > 2 * _FADE_SECONDS
            blocks.levels[block] = 0 if is_silent else level


class LossConcealer:
    """Runs the concealment kernels on `DecodedParameters`."""

    def __init__(self, config: Config, payload_tables: PayloadTables) -> None:
        self._config, self._payload_tables = config, payload_tables
        self._workspace = PayloadWorkspace.allocate(payload_tables)
        self._scale, self._state = build_spectrum_scale(config), create_concealment_state(config)

    def conceal_gaps(
        self, parts: list[DecodedParameters], is_lost: list[bool]
    ) -> list[DecodedParameters]:
        """Return `parts`, with each one that `is_lost` replaced by as many concealed blocks."""
        concealed = list(parts)
        for index, part in enumerate(parts):
            if is_lost[index]:
                ends_gap = is_lost[index + 1 : index + 2] == [False]
                following = parts[index + 1] if ends_gap else part[:0]
                concealed[index] = self._conceal_gap(len(part), following)
            else:
                update_history(self._state, BlockBuffer.from_parameters(part), 0, len(part))
        return concealed

    def _conceal_gap(self, block_count: int, following: DecodedParameters) -> DecodedParameters:
        """Return `block_count` concealed blocks. `following` is empty unless the gap ends there."""
        blocks = BlockBuffer.allocate(self._config, block_count)
        received, index = BlockBuffer.from_parameters(following), 0 if len(following) else -1
        conceal_blocks(self._scale, self._state, received, index, blocks, block_count)
        predict_band_spectra(self._payload_tables, blocks, 0, block_count, self._workspace)
        return blocks.to_parameters()
