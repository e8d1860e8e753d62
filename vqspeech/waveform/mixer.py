"""The last step of synthesis, which mixes the waveform layer into the vocoder's output.

The mixer takes the STFT of both signals in the MDCT's frames. Each coded frame adds a correction to
the vocoder's samples, so the samples away from coded frames pass unchanged and without delay.
"""

import math
from typing import Self

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D, Int32_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.fft import (
    FftWorkspace,
    create_fft_workspace,
    overlap_add_frames,
    transform_frames,
)
from vqspeech.kernels.lanes import copy_rows_to_lanes
from vqspeech.kernels.matmul import allocate_aligned, matmul_into
from vqspeech.kernels.memory import clear_array, copy_array, flatten_array
from vqspeech.kernels.simd import LANES
from vqspeech.waveform.buffers import WaveformBlocks
from vqspeech.waveform.context import get_log_amplitude
from vqspeech.waveform.mdct import add_unfolded_frame
from vqspeech.waveform.mixer_gains import compute_corrections, compute_mixer_features
from vqspeech.waveform.network import allocate_activations, apply_network
from vqspeech.waveform.planes import MARGIN_BINS, MixerPlane
from vqspeech.waveform.tables import WaveformTables

# The first and the last lane of a batch are only context.
BATCH_FRAMES = LANES - 2
# A stream starts with this many uncoded frames, whose windows cover its first samples.
LEAD_FRAMES = 2
# The state's capacity for the frames by which the vocoder lags, and for the mixer's own margins.
_SPARE_FRAMES = 64
# A frame needs the next frame's decoded signal, which the frame after that completes.
_LOOK_AHEAD_FRAMES = 2


class MixerBatch(Struct):
    """The scratch memory of up to `BATCH_FRAMES` frames, and one more on each side.

    Attributes:
        scales, weights: for each lane, the inverse amplitude of its level, and the factor of its
            correction.
    """

    decoded: FftWorkspace
    vocoded: FftWorkspace
    planes: Float32_3D
    activations: Float32_3D
    scales: Float32_1D
    weights: Float32_1D


class MixerState(Struct):
    """The state of one stream. Frame j's window starts at index j × hop of each signal.

    Attributes:
        levels: each frame's level, or 0 if it is not coded.
        relative_steps, scales: [frames, bins], as in `WaveformBlocks`.
        frame_count, next_frame: the frames that have been pushed, and the first not yet mixed.
        input_count, output_count: the vocoded samples that have been received, and returned.
    """

    batch: MixerBatch
    folded: Float32_2D
    levels: Int32_1D
    relative_steps: Float32_2D
    scales: Float32_2D
    decoded: Float32_1D
    vocoded: Float32_1D
    corrections: Float32_1D
    frame_count: int = 0
    next_frame: int = 0
    input_count: int = 0
    output_count: int = 0

    @classmethod
    def allocate(cls, tables: WaveformTables, max_blocks: int) -> Self:
        """Return a state that takes up to `max_blocks` between calls of `mix_samples`."""
        hop, capacity = tables.bin_count, max_blocks * tables.block_frames + _SPARE_FRAMES
        batch = MixerBatch(
            create_fft_workspace(2 * hop),
            create_fft_workspace(2 * hop),
            allocate_aligned(len(MixerPlane), tables.plane_length, LANES),
            allocate_activations(),
            *allocate_aligned(2, LANES),
        )
        return cls(
            batch,
            allocate_aligned(tables.block_frames, hop),
            np.zeros(capacity + _LOOK_AHEAD_FRAMES, np.int32),
            *np.zeros((2, capacity, hop), np.float32),
            *np.zeros((3, (capacity + _LOOK_AHEAD_FRAMES) * hop), np.float32),
        )


@kernel
def reset_mixer(state: MixerState) -> None:
    """Start a stream, whose first block and first sample come next."""
    hop = state.scales.shape[1]
    for signal in (state.decoded, state.vocoded, state.corrections):
        clear_array(signal[: max((state.frame_count + 1) * hop, state.input_count)])
    clear_array(state.levels)
    state.frame_count = state.next_frame = LEAD_FRAMES
    state.input_count = state.output_count = LEAD_FRAMES * hop + hop // 2


@kernel
def push_uncoded_blocks(tables: WaveformTables, state: MixerState, block_count: int) -> None:
    """Append `block_count` blocks without the layer."""
    frame_count = state.frame_count + block_count * tables.block_frames
    state.frame_count = min(frame_count, len(state.scales))


@kernel
def push_waveform_blocks(
    tables: WaveformTables, state: MixerState, layer: WaveformBlocks, start: int, stop: int
) -> None:
    """Append the blocks `start` to `stop` of `layer`."""
    count = tables.block_frames
    for block in range(start, stop):
        first, source = state.frame_count, block * count
        if layer.is_coded[block] and first + count <= len(state.scales):
            matmul_into(layer.coefficients[source:], count, tables.mdct.panels, state.folded)
            copy_array(state.relative_steps[first:], layer.relative_steps[source : source + count])
            copy_array(state.scales[first:], layer.scales[source : source + count])
            for index in range(count):
                state.levels[first + index] = layer.levels[block]
                samples = state.decoded[(first + index) * tables.bin_count :]
                add_unfolded_frame(tables.mdct.window, state.folded[index], samples)
        push_uncoded_blocks(tables, state, 1)


@kernel
def analyse_batch(tables: WaveformTables, state: MixerState, first: int, count: int) -> None:
    """Put the spectra and features of `count` frames from `first` in lanes 1 on of the batch."""
    batch, hop, plan, window = state.batch, tables.bin_count, tables.mixer_plan, tables.mixer_window
    start, levels = (first - 1) * hop, state.levels
    transform_frames(plan, batch.decoded, state.decoded[start:], hop, count + 2, window)
    transform_frames(plan, batch.vocoded, state.vocoded[start:], hop, count + 1, window)
    clear_array(batch.weights)
    for lane in range(count + 2):
        frame = first + lane - 1
        batch.weights[lane] = (0 < lane <= count and levels[frame] > 0) / plan.size
        # An uncoded frame is the context of a coded neighbour, and takes its level.
        level = levels[frame] or max(levels[frame - 1], levels[frame + 1])
        batch.scales[lane] = math.exp(-get_log_amplitude(level)) / math.sqrt(hop) if level else 0
    clear_array(batch.scales[count + 2 :])
    steps = batch.planes[MixerPlane.RELATIVE_STEP.value, MARGIN_BINS:]
    copy_rows_to_lanes(state.relative_steps[first - 1 :], count + 1, hop, steps)
    scales = batch.planes[MixerPlane.LOG_SCALE.value, MARGIN_BINS:]
    copy_rows_to_lanes(state.scales[first - 1 :], count + 1, hop, scales)
    spectra = batch.decoded.spectrum, batch.vocoded.spectrum
    compute_mixer_features(spectra[0], spectra[1], batch.scales, batch.planes)


@kernel
def _mix_batch(tables: WaveformTables, state: MixerState, first: int, count: int) -> None:
    """Add the corrections of `count` frames from `first` to `state.corrections`."""
    batch, hop = state.batch, tables.bin_count
    analyse_batch(tables, state, first, count)
    start, stop = MARGIN_BINS * LANES, (MARGIN_BINS + hop) * LANES
    apply_network(tables.mixer_network, flatten_array(batch.planes), start, stop, batch.activations)
    compute_corrections(batch.planes, batch.decoded.spectrum, batch.weights, batch.vocoded.spectrum)
    corrections = state.corrections[(first - 1) * hop :]
    overlap_add_frames(
        tables.mixer_plan, batch.vocoded, tables.mixer_window, hop, count + 1, corrections
    )


@inline
def _shift_array(values: Float32_1D, offset: int, length: int) -> None:
    """Remove `offset` elements from the start of the first `length` of `values`."""
    copy_array(values, values[offset:length])
    clear_array(values[length - offset : length])


@kernel
def _discard_frames(state: MixerState, count: int) -> None:
    """Remove the first `count` frames and hops from `state`."""
    hop, frame_count = state.scales.shape[1], state.frame_count
    _shift_array(state.levels, count, frame_count)
    copy_array(state.relative_steps, state.relative_steps[count:frame_count])
    copy_array(state.scales, state.scales[count:frame_count])
    for signal in (state.decoded, state.vocoded, state.corrections):
        _shift_array(signal, count * hop, max((frame_count + 1) * hop, state.input_count))
    state.frame_count, state.next_frame = frame_count - count, state.next_frame - count
    state.input_count -= count * hop
    state.output_count -= count * hop


@kernel
def mix_samples(
    tables: WaveformTables, state: MixerState, samples: Float32_1D, count: int, is_final: bool
) -> int:
    """Consume the vocoder's next `count` of `samples`, write the output there, and count that.

    The blocks of those samples must have been pushed. `samples` needs room for
    `tables.mixer_delay_samples` more than `count`. With `is_final`, nothing is held back.
    """
    hop = tables.bin_count
    count = min(count, len(state.vocoded) - state.input_count)
    copy_array(state.vocoded[state.input_count :], samples[:count])
    state.input_count += count
    ready_count = min(state.frame_count - _LOOK_AHEAD_FRAMES, state.input_count // hop - 1)
    ready_count = state.frame_count if is_final else ready_count
    while state.next_frame < state.frame_count:
        batch_count = 1
        if state.levels[state.next_frame]:
            batch_count = min(ready_count - state.next_frame, BATCH_FRAMES)
            if batch_count <= 0:
                break
            _mix_batch(tables, state, state.next_frame, batch_count)
        state.next_frame += batch_count
    start = state.output_count
    stop = state.input_count if is_final else min(state.input_count, state.next_frame * hop)
    count = min(max(stop - start, 0), len(samples))
    vocoded, corrections = state.vocoded[start:], state.corrections[start:]
    for n in range(count):
        samples[n] = vocoded[n] + corrections[n]
    state.output_count += count
    _discard_frames(state, min(state.next_frame, state.output_count // hop) - LEAD_FRAMES)
    return count
