"""The filter bank that reapplies the channel low shelves that the encoder inverted.

The shelves filter the samples, because modulated harmonics would leak past a shelf in the envelope.
Each frame passes through its own shelf's filter, whose response then decays naturally, so a change
of shelf causes no click.
"""

import numpy as np

from vqspeech.arrays import Float32_1D, Float64_3D, Int32_1D
from vqspeech.dsp.filters import LOW_CUT_COUNT, apply_biquads, design_low_cut_filter
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import clear_array, copy_array, flatten_array

# The number of recent shelf indices that are kept. It exceeds the longest delay by at least 2.
_HISTORY_FRAMES = 16


class LowShelfTables(Struct):
    """The biquads `sections[s, : section_counts[s]]` of each shelf s. Shelf 0 has none."""

    sections: Float64_3D
    section_counts: Int32_1D


class LowShelfState(Struct):
    """The filters' states, and two scratch buffers of one hop.

    Attributes:
        shelf_indices: a ring buffer, since the samples lag their frames by `delay_frames`.
        ringing_mask: bit s is set while the state of shelf s has not decayed to zero.
    """

    filter_states: Float64_3D
    shelf_indices: Int32_1D
    unfiltered: Float32_1D
    filtered: Float32_1D
    delay_frames: int = 0
    frame_count: int = 0
    ringing_mask: int = 0


def build_low_shelf_tables(sample_rate: int) -> LowShelfTables:
    cascades = [design_low_cut_filter(index, sample_rate) for index in range(LOW_CUT_COUNT)]
    section_counts = np.array([len(cascade) for cascade in cascades], np.int32)
    sections = np.zeros((LOW_CUT_COUNT, section_counts.max(), cascades[-1].shape[1]))
    for padded, cascade in zip(sections, cascades, strict=True):
        padded[: len(cascade)] = cascade
    return LowShelfTables(sections, section_counts)


def create_low_shelf_state(tables: LowShelfTables, hop: int) -> LowShelfState:
    return LowShelfState(
        np.zeros((*tables.sections.shape[:2], 2)),
        np.zeros(_HISTORY_FRAMES, np.int32),
        np.zeros(hop, np.float32),
        np.zeros(hop, np.float32),
    )


@kernel
def reset_low_shelves(state: LowShelfState, delay_frames: int) -> None:
    """Start a signal whose first `delay_frames` hops precede its first frame, and are skipped."""
    clear_array(state.filter_states)
    state.delay_frames, state.frame_count, state.ringing_mask = delay_frames, 0, 0


@kernel
def _filter_hop(
    tables: LowShelfTables, state: LowShelfState, old: int, new: int, samples: Float32_1D
) -> None:
    """Filter one hop in place, whose input fades from the shelf `old` to the shelf `new`."""
    unfiltered, filtered = state.unfiltered, state.filtered
    copy_array(unfiltered, samples)
    clear_array(samples)
    active_mask, state.ringing_mask = state.ringing_mask | 1 << old | 1 << new, 0
    for shelf in range(LOW_CUT_COUNT):
        if not active_mask >> shelf & 1:
            continue
        weight = np.float32(shelf == old)
        slope = (np.float32(shelf == new) - weight) / np.float32(len(samples))
        for n in range(len(samples)):
            filtered[n] = unfiltered[n] * (weight + slope * np.float32(n))
        sections = tables.sections[shelf][: tables.section_counts[shelf]]
        apply_biquads(sections, state.filter_states[shelf], filtered)
        for n in range(len(samples)):
            samples[n] += filtered[n]
        for value in flatten_array(state.filter_states[shelf]):
            state.ringing_mask |= (value != 0) << shelf


@kernel
def apply_low_shelves(
    tables: LowShelfTables, state: LowShelfState, low_cuts: Int32_1D, samples: Float32_1D
) -> None:
    """Filter one hop of `samples` in place for each frame's shelf index in `low_cuts`."""
    hop, history = len(state.filtered), state.shelf_indices
    for index in range(len(low_cuts)):
        history[state.frame_count % _HISTORY_FRAMES] = low_cuts[index]
        frame = state.frame_count - state.delay_frames
        state.frame_count += 1
        old, new = history[max(frame - 1, 0) % _HISTORY_FRAMES], history[frame % _HISTORY_FRAMES]
        if frame >= 0 and old | new | state.ringing_mask:
            _filter_hop(tables, state, old, new, samples[index * hop : (index + 1) * hop])
