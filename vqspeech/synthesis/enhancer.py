"""The parameter enhancer: a network that corrects each decoded block and infers its voicing.

Without a network, the parameters are unchanged and voicing follows the coded modes.
"""

import numpy as np

from vqspeech.arrays import Float32, Float32_2D, Float32_3D
from vqspeech.config import Config
from vqspeech.dsp.bands import VOICING_BAND_COUNT, compute_cosine_basis, get_band_grid
from vqspeech.dsp.filters import LOW_CUT_COUNT
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters, VoicingMode
from vqspeech.dsp.scales import LEVEL_COUNT, LEVEL_STEP_DB, LOG_PER_DB
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import PANEL_COLUMNS, allocate_aligned, matmul_into, pack_matrix
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.nn import (
    Network,
    Perceptron,
    PerceptronWorkspace,
    apply_perceptron,
    prepare_perceptron,
)
from vqspeech.kernels.simd import round_up
from vqspeech.kernels.sparse import (
    ActiveInputs,
    SparseLayer,
    allocate_activations,
    allocate_active_inputs,
    apply_sparse_layer,
    build_sparse_layer,
    prepare_sparse_layer,
)
from vqspeech.synthesis.frames import BASE_STREAM_COUNT, FrameBuffer, copy_frames

# The blocks that the network reads on each side, which is also the decoder's look-ahead.
ENHANCER_CONTEXT_BLOCKS = 2
# Pitch errors are far smaller than spectral errors, so this equalizes the outputs' ranges.
PITCH_OUTPUT_SCALE = 0.1
# The blocks that share one pass over the network's weights.
BATCH_BLOCKS = 32

_WINDOW_BLOCKS = 2 * ENHANCER_CONTEXT_BLOCKS + 1
# A block's last features: its two stage counts, whether its envelope is coded, and its level.
_SCALAR_FEATURE_COUNT = 4
# The band correlations of a frame that is known only to be voiced: high bands are noisier.
_VOICED_CORRELATIONS = np.array([0.9, 0.8, 0.6, 0.4], np.float32)
# Corrections fade out within this distance of the floor, so that silence stays silent.
_CORRECTION_FADE_DB = 2.0
_MAX_LEVEL_DIFFERENCE_STEPS = 6


class EnhancerNetwork(Struct):
    """The network's three layers. All are float32, since the phase integrates each pitch error."""

    input_layer: Perceptron
    hidden_layer: SparseLayer
    output_layer: SparseLayer


class EnhancerTables(Struct):
    """The enhancer's constants. `log_per_db` converts decibels to the units of the log spectra."""

    block_frames: int
    band_count: int
    stft_band_count: int
    cepstrum_length: int
    log_per_db: float
    voicing_gain: float
    cepstral_basis: Float32_3D
    network: EnhancerNetwork | None


class EnhancerState(Struct):
    """The blocks that await their look-ahead, and the network's scratch buffers.

    Attributes:
        frames: the frames of the pending blocks.
        features: a row for each of the `ENHANCER_CONTEXT_BLOCKS` blocks before the pending ones,
            and then for each of those.
        has_started: False before the first block, which is repeated as its own context.
    """

    frames: FrameBuffer
    features: Float32_2D
    cepstra: Float32_2D
    inputs: Float32_2D
    hidden: Float32_2D
    outputs: Float32_2D
    active: ActiveInputs
    workspace: PerceptronWorkspace
    pending_block_count: int = 0
    has_started: bool = False


def get_enhancer_widths(config: Config) -> list[int]:
    """Return the widths of the network's input, its two hidden layers and its output."""
    input_width = _WINDOW_BLOCKS * _count_block_features(config.block_frames, config.order + 1) + 1
    output_width = config.block_frames * (config.bands + 1 + VOICING_BAND_COUNT)
    return [input_width, config.refiner_width, config.refiner_width, output_width]


def _count_block_features(block_frames: int, cepstrum_length: int) -> int:
    return block_frames * (cepstrum_length + 1) + _SCALAR_FEATURE_COUNT


def build_enhancer_tables(config: Config, network: Network | None) -> EnhancerTables:
    band_count, layers = get_band_grid(config).count, None
    if network is not None:
        first, *rest = network.layers
        input_layer = Network(network.input_means, network.input_scales, (first,))
        layers = EnhancerNetwork(
            input_layer.build_tables(use_int16=False), *map(build_sparse_layer, rest)
        )
    return EnhancerTables(
        config.block_frames,
        band_count,
        config.detail_bands,
        config.order + 1,
        LOG_PER_DB * config.power,
        config.voicing_gain,
        pack_matrix(compute_cosine_basis(band_count, config.order) / band_count),
        layers,
    )


@kernel
def prepare_enhancer_tables(tables: EnhancerTables) -> None:
    if tables.network is not None:
        prepare_perceptron(tables.network.input_layer)
        prepare_sparse_layer(tables.network.hidden_layer)
        prepare_sparse_layer(tables.network.output_layer)


def allocate_frames(tables: EnhancerTables, block_count: int) -> FrameBuffer:
    """Return a buffer for the frames of `block_count` blocks."""
    frame_count = block_count * tables.block_frames
    return FrameBuffer.allocate(frame_count, tables.band_count, tables.stft_band_count)


def create_enhancer_state(tables: EnhancerTables, batch_size: int = BATCH_BLOCKS) -> EnhancerState:
    """Return the state of an enhancer that has received no blocks."""
    feature_count = _count_block_features(tables.block_frames, tables.cepstrum_length)
    capacity, input_width = batch_size + ENHANCER_CONTEXT_BLOCKS, _WINDOW_BLOCKS * feature_count + 1
    layer_width = 0
    if network := tables.network:
        layer_width = max(*network.hidden_layer.weights.shape, len(network.output_layer.biases))
    return EnhancerState(
        allocate_frames(tables, capacity),
        np.zeros((capacity + ENHANCER_CONTEXT_BLOCKS, feature_count), np.float32),
        allocate_aligned(tables.block_frames, round_up(tables.cepstrum_length, PANEL_COLUMNS)),
        allocate_aligned(capacity, input_width),
        allocate_activations(capacity, layer_width),
        allocate_activations(capacity, layer_width),
        allocate_active_inputs(capacity, layer_width),
        PerceptronWorkspace.allocate(max(input_width, layer_width)),
    )


@inline
def _clamp_integer(value: int, minimum: int, maximum: int) -> int:
    return min(max(value, minimum), maximum)


@kernel
def _expand_block(blocks: BlockBuffer, block: int, frames: FrameBuffer, offset: int) -> None:
    """Write the frames of `blocks[block]` to `frames` from `offset`, with their coded voicing."""
    frame_count, mode = blocks.log_pitch.shape[1], blocks.voicing_modes[block]
    copy_array(frames.log_spectra[offset:], blocks.log_spectra[block : block + 1])
    copy_array(frames.log_pitch[offset:], blocks.log_pitch[block])
    if blocks.stft_spectra.shape[1] == frame_count * frames.stft_spectra.shape[1]:
        copy_array(frames.stft_spectra[offset:], blocks.stft_spectra[block : block + 1])
    for frame in range(offset, offset + frame_count):
        frames.levels[frame] = _clamp_integer(blocks.levels[block], 0, LEVEL_COUNT - 1)
        frames.low_cuts[frame] = _clamp_integer(blocks.low_cuts[block], 0, LOW_CUT_COUNT - 1)
        frames.voicing_modes[frame] = mode
        clear_array(frames.stage_counts[frame])
        copy_array(frames.stage_counts[frame], blocks.stage_counts[block])
        for band in range(VOICING_BAND_COUNT):
            is_voiced = mode == VoicingMode.VOICED
            frames.band_voicing[frame, band] = _VOICED_CORRELATIONS[band] if is_voiced else 0


@kernel
def _append_blocks(
    tables: EnhancerTables, state: EnhancerState, blocks: BlockBuffer, start: int, stop: int
) -> None:
    """Add blocks `start` to `stop` to the pending ones, and compute their features."""
    frames, frame_count, length = state.frames, tables.block_frames, tables.cepstrum_length
    for block in range(start, stop):
        offset = state.pending_block_count * frame_count
        features = state.features[ENHANCER_CONTEXT_BLOCKS + state.pending_block_count]
        _expand_block(blocks, block, frames, offset)
        matmul_into(frames.log_spectra[offset:], frame_count, tables.cepstral_basis, state.cepstra)
        for frame in range(frame_count):
            copy_array(features[frame * length :], state.cepstra[frame][:length])
        copy_array(features[frame_count * length :], blocks.log_pitch[block])
        scalars = features[len(features) - _SCALAR_FEATURE_COUNT :]
        for stream in range(BASE_STREAM_COUNT):
            scalars[stream] = frames.stage_counts[offset, stream]
        scalars[BASE_STREAM_COUNT], scalars[-1] = scalars[0] > 0, frames.levels[offset]
        if not state.has_started:
            for row in range(ENHANCER_CONTEXT_BLOCKS):
                copy_array(state.features[row], features)
        state.pending_block_count, state.has_started = state.pending_block_count + 1, True


@kernel
def _build_inputs(tables: EnhancerTables, state: EnhancerState, block_count: int) -> None:
    """Fill a row of `state.inputs` for each of the first `block_count` pending blocks.

    A row holds the features of each block in its window, and then the centre's mean log pitch.
    Gain and pitch are relative to the centre. The newest block is repeated to fill the window.
    """
    frame_count, length = tables.block_frames, tables.cepstrum_length
    pitch_start, feature_count = frame_count * length, state.features.shape[1]
    last_row = ENHANCER_CONTEXT_BLOCKS + state.pending_block_count - 1
    for block in range(block_count):
        centre, mean_pitch = state.features[block + ENHANCER_CONTEXT_BLOCKS], np.float32(0)
        for frame in range(frame_count):
            mean_pitch += centre[pitch_start + frame]
        mean_pitch /= np.float32(frame_count)
        state.inputs[block, -1] = mean_pitch
        for index in range(_WINDOW_BLOCKS):
            row = state.inputs[block][index * feature_count : (index + 1) * feature_count]
            copy_array(row, state.features[min(block + index, last_row)])
            limit = _MAX_LEVEL_DIFFERENCE_STEPS
            row[-1] = _clamp_integer(int(row[-1] - centre[-1]), -limit, limit) if row[-1] else 0
            for frame in range(frame_count):
                row[frame * length] += row[-1] * np.float32(LEVEL_STEP_DB * tables.log_per_db)
                row[pitch_start + frame] -= mean_pitch


@kernel
def _apply_corrections(tables: EnhancerTables, state: EnhancerState, block_count: int) -> None:
    """Apply `state.outputs` to the frames of the first `block_count` pending blocks."""
    frames, band_count = state.frames, tables.band_count
    fade_sum = np.float32(_CORRECTION_FADE_DB * tables.log_per_db * band_count)
    for frame in range(block_count * tables.block_frames):
        block, index = divmod(frame, tables.block_frames)
        outputs = state.outputs[block][index * (band_count + 1 + VOICING_BAND_COUNT) :]
        spectrum, voicing = frames.log_spectra[frame], frames.band_voicing[frame]
        total = np.float32(0)
        for band in range(band_count):
            total += spectrum[band]
        weight = min(total / fade_sum, np.float32(1))
        for band in range(band_count):
            spectrum[band] += outputs[band] * weight
        if frames.voicing_modes[frame] != VoicingMode.VOICED:
            frames.log_pitch[frame] += outputs[band_count] * np.float32(PITCH_OUTPUT_SCALE)
        if frames.voicing_modes[frame] <= VoicingMode.VOICED:
            for band in range(VOICING_BAND_COUNT):
                estimate = outputs[band_count + 1 + band] * np.float32(tables.voicing_gain)
                voicing[band] = max(voicing[band], estimate)


@kernel
def _emit_blocks(
    tables: EnhancerTables, state: EnhancerState, kept_count: int, frames: FrameBuffer, offset: int
) -> int:
    """Enhance all but `kept_count` pending blocks into `frames` at `offset`; count their frames."""
    network, block_frames, hidden = tables.network, tables.block_frames, state.hidden
    count = max(state.pending_block_count - kept_count, 0)
    if network is not None:
        _build_inputs(tables, state, count)
        apply_perceptron(network.input_layer, state.inputs, count, state.workspace, state.outputs)
        apply_sparse_layer(network.hidden_layer, state.outputs, count, state.active, hidden)
        apply_sparse_layer(network.output_layer, hidden, count, state.active, state.outputs)
        _apply_corrections(tables, state, count)
    feature_stop = ENHANCER_CONTEXT_BLOCKS + state.pending_block_count
    copy_array(state.features, state.features[count:feature_stop])
    state.pending_block_count -= count
    frame_count = count * block_frames
    copy_frames(frames, offset, state.frames, 0, frame_count)
    copy_frames(
        state.frames, 0, state.frames, frame_count, state.pending_block_count * block_frames
    )
    return frame_count


@kernel
def enhance_blocks(
    tables: EnhancerTables,
    state: EnhancerState,
    blocks: BlockBuffer,
    start: int,
    stop: int,
    lookahead_blocks: int,
    frames: FrameBuffer,
) -> int:
    """Consume blocks `start` to `stop`, write enhanced `frames`, and return their count.

    The last `lookahead_blocks` blocks, from 0 to `ENHANCER_CONTEXT_BLOCKS`, stay pending.
    """
    frame_count = 0
    for first in range(start, stop, BATCH_BLOCKS):
        end = min(first + BATCH_BLOCKS, stop)
        _append_blocks(tables, state, blocks, first, end)
        kept_count = lookahead_blocks if end == stop else ENHANCER_CONTEXT_BLOCKS
        frame_count += _emit_blocks(tables, state, kept_count, frames, frame_count)
    return frame_count


@kernel
def repeat_last_block(
    tables: EnhancerTables,
    state: EnhancerState,
    count: int,
    lookahead_blocks: int,
    frames: FrameBuffer,
) -> int:
    """Run `enhance_blocks` on `count` ≤ `BATCH_BLOCKS` copies of the last block, if any."""
    last, block_frames = state.pending_block_count - 1, tables.block_frames
    if last < 0:
        return 0
    features = state.features[ENHANCER_CONTEXT_BLOCKS:]
    for block in range(last + 1, last + 1 + count):
        copy_array(features[block], features[last])
        copy_frames(
            state.frames, block * block_frames, state.frames, last * block_frames, block_frames
        )
    state.pending_block_count += count
    return _emit_blocks(tables, state, lookahead_blocks, frames, 0)


def build_enhancer_inputs(blocks: DecodedParameters, config: Config) -> Float32:
    """Return the input row of each of `blocks`, except `ENHANCER_CONTEXT_BLOCKS` at each end."""
    tables = build_enhancer_tables(config, None)
    state = create_enhancer_state(tables, len(blocks))
    _append_blocks(tables, state, BlockBuffer.from_parameters(blocks), 0, len(blocks))
    _build_inputs(tables, state, len(blocks))
    return state.inputs[ENHANCER_CONTEXT_BLOCKS : len(blocks) - ENHANCER_CONTEXT_BLOCKS]


def enhance_parameters(
    blocks: DecodedParameters, network: Network | None, config: Config
) -> FrameBuffer:
    """Return the frames of `blocks`, except those of `ENHANCER_CONTEXT_BLOCKS` at each end."""
    tables, buffer = build_enhancer_tables(config, network), BlockBuffer.from_parameters(blocks)
    state = create_enhancer_state(tables)
    frames = allocate_frames(tables, len(blocks))
    count = enhance_blocks(tables, state, buffer, 0, len(blocks), ENHANCER_CONTEXT_BLOCKS, frames)
    return frames.slice_frames(ENHANCER_CONTEXT_BLOCKS * config.block_frames, count)
