"""A decoder for bare frames, which have no header or checksum, with output at any sample rate."""

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.container.bch import correct_errors
from vqspeech.core.decoder_tables import DecoderTables
from vqspeech.core.frame_format import (
    FrameFormat,
    FrameOptions,
    configure_frame_format,
    create_frame_format,
    has_integer_frame_samples,
)
from vqspeech.core.limits import MAX_FRAME_BYTES, count_max_frame_blocks
from vqspeech.core.status import Status
from vqspeech.dsp.parameters import BASE_STREAM_COUNT, BlockBuffer
from vqspeech.dsp.resampling import (
    ResamplerState,
    configure_resampler,
    create_resampler_state,
    resample_chunk,
)
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.payload.coding import read_frame
from vqspeech.payload.frames import (
    allocate_predictor_states,
    reconstruct_frame,
    substitute_concealed_block,
)
from vqspeech.payload.reconstruction import predict_band_spectra
from vqspeech.payload.symbols import SymbolBuffer, fill_values
from vqspeech.payload.tables import PayloadWorkspace
from vqspeech.synthesis.burst_limiter import INITIAL_PEAK_DB, limit_burst_power
from vqspeech.synthesis.crossfade import apply_crossfade
from vqspeech.synthesis.pipeline import (
    SynthesisState,
    SynthesisTables,
    create_synthesis_state,
    reset_synthesis,
    synthesize_blocks,
)
from vqspeech.synthesis.plc import (
    ConcealmentState,
    conceal_blocks,
    create_concealment_state,
    reset_concealment,
    update_history,
)
from vqspeech.synthesis.snapshot import copy_synthesis_state

# A second block of look-ahead for the enhancer gains almost nothing, and adds 40 ms of delay. A
# realtime codebook needs none, and spends that time on its post-filter.
_LOOKAHEAD_BLOCKS = 1
_RESAMPLER_DELAY_MS, _REALTIME_RESAMPLER_DELAY_MS = 10, 5
# A realtime codebook's networks recognize concealed blocks by this stage count, and improve them.
# Only the start of a gap has it, so that the rest fades out.
_LOST_STAGE_COUNT, _MAX_MARKED_BLOCKS = -1, 4


class GapEnd(Struct):
    """The last concealed block of a realtime stream, which the next frame replaces.

    Most of its samples are still within the post-filter's delay when that frame arrives. It is then
    interpolated towards the frame, and synthesized again.

    Attributes:
        synthesis: the decoder's state before the block.
        blocks: the interpolated block.
        continuation: scratch for the samples that would have followed the concealed block.
        sample_count: the samples that the concealed block gave.
    """

    synthesis: SynthesisState
    blocks: BlockBuffer
    continuation: Float32_1D
    sample_count: int = 0


class FrameDecoderState(Struct):
    """The state of one stream of bare frames.

    Attributes:
        payload: scratch for a frame during its error correction.
        blocks: the parameters of the latest frame.
        samples: scratch for synthesized samples at the codebook's rate.
        frame_bytes, frame_samples: as in `FrameFormat`.
        delay_samples: the output of the frames so far that is withheld.
        max_output_samples: the length that the output of `push_frame` or a flush needs.
        is_open: whether the decoder has been configured, and not flushed since.
        peak_db: the recent peak power in dBFS, which limits bursts.
        pending_sample_count: the samples of the frames so far that have not been synthesized.
        lost_block_count: the length so far of the current gap.
    """

    format: FrameFormat
    payload: UInt8_1D
    symbols: SymbolBuffer
    workspace: PayloadWorkspace
    predictor_states: Float32_2D
    blocks: BlockBuffer
    concealment: ConcealmentState
    synthesis: SynthesisState
    samples: Float32_1D
    resampler: ResamplerState
    gap_end: GapEnd | None
    frame_bytes: int = 0
    frame_samples: int = 0
    delay_samples: int = 0
    max_output_samples: int = 0
    is_open: bool = False
    peak_db: float = INITIAL_PEAK_DB
    pending_sample_count: int = 0
    lost_block_count: int = 0


def create_frame_decoder(codebook: Codebook) -> FrameDecoderState:
    """Return a state for `configure_frame_decoder` with the tables of `codebook`."""
    config, tables = codebook.config, codebook.synthesis_tables
    # Only a realtime codebook has a post-filter whose delay suits frames.
    config = config if config.realtime else config.drop_enhancement_layer()
    max_blocks = count_max_frame_blocks(config)
    workspace = PayloadWorkspace.allocate(codebook.payload_model.tables)
    gap_end = None
    if config.realtime:
        continuation = np.zeros(config.block_samples, np.float32)
        gap_end = GapEnd(
            create_synthesis_state(tables), BlockBuffer.allocate(config, 1), continuation
        )
    return FrameDecoderState(
        format=create_frame_format(),
        payload=np.zeros(MAX_FRAME_BYTES, np.uint8),
        symbols=SymbolBuffer.allocate(max_blocks),
        workspace=workspace,
        predictor_states=allocate_predictor_states(workspace),
        blocks=BlockBuffer.allocate(config, max_blocks),
        concealment=create_concealment_state(config),
        synthesis=create_synthesis_state(tables, has_postfilter=config.realtime),
        samples=np.zeros(max_blocks * config.block_samples + tables.flush_samples, np.float32),
        resampler=create_resampler_state(),
        gap_end=gap_end,
    )


@kernel
def configure_frame_decoder(
    tables: DecoderTables, state: FrameDecoderState, options: FrameOptions
) -> int:
    """Start a stream with the encoder's `options`, at any sample rate, and return a `Status`."""
    frame_format, codec_rate, rate = state.format, tables.sample_rate, options.sample_rate
    is_realtime, state.is_open = tables.payload.is_realtime, False
    if tables.payload.fixed_rate is not None:
        return Status.FIXED_RATE_MODEL
    delay_ms = _REALTIME_RESAMPLER_DELAY_MS if is_realtime else _RESAMPLER_DELAY_MS
    if configure_resampler(state.resampler, codec_rate, rate, delay_ms) < 0:
        return Status.INVALID_ARGUMENT
    status = configure_frame_format(frame_format, options, codec_rate, tables.block_samples)
    if status < 0:
        return status
    reset_concealment(state.concealment)
    lookahead_blocks = 0 if is_realtime else _LOOKAHEAD_BLOCKS
    reset_synthesis(tables.synthesis, state.synthesis, 0, 0, lookahead_blocks, is_realtime)
    clear_array(state.predictor_states)
    state.symbols.levels[0] = state.symbols.low_shelf = state.lost_block_count = 0
    delay = lookahead_blocks * tables.block_samples + state.synthesis.discard_count
    state.delay_samples = -(-(delay + state.resampler.delay) * rate // codec_rate)
    state.frame_bytes, state.frame_samples = frame_format.frame_bytes, frame_format.frame_samples
    state.max_output_samples = max(state.frame_samples, state.delay_samples + 1)
    state.is_open, state.peak_db, state.pending_sample_count = True, INITIAL_PEAK_DB, 0
    return Status.OK


@kernel
def _conceal_frame(tables: DecoderTables, state: FrameDecoderState) -> None:
    blocks, block_count = state.blocks, state.format.block_count
    conceal_blocks(tables.spectrum_scale, state.concealment, blocks, -1, blocks, block_count)
    if not tables.payload.is_realtime:
        return
    predict_band_spectra(tables.payload, blocks, 0, block_count, state.workspace)
    substitute_concealed_block(tables.payload, blocks, block_count - 1, state.predictor_states)
    for block in range(min(block_count, _MAX_MARKED_BLOCKS - state.lost_block_count)):
        fill_values(blocks.stage_counts[block, :BASE_STREAM_COUNT], _LOST_STAGE_COUNT)
    state.lost_block_count += block_count


@kernel
def _interpolate_gap_end(
    tables: DecoderTables, state: FrameDecoderState, blocks: BlockBuffer
) -> None:
    """Conceal the gap's last block again into `blocks`, now that `state.blocks` follow it."""
    state.concealment.lost_frame_count -= blocks.log_pitch.shape[1]
    conceal_blocks(tables.spectrum_scale, state.concealment, state.blocks, 0, blocks, 1)
    predict_band_spectra(tables.payload, blocks, 0, 1, state.workspace)
    if state.lost_block_count <= _MAX_MARKED_BLOCKS:
        fill_values(blocks.stage_counts[0, :BASE_STREAM_COUNT], _LOST_STAGE_COUNT)


@kernel
def decode_frame_parameters(
    tables: DecoderTables, state: FrameDecoderState, frame: UInt8_1D
) -> None:
    """Write the parameters of `frame` to `state.blocks`.

    They are concealed if `frame` is empty, or has more bit errors than its parity can correct.
    """
    blocks, block_count, scale = state.blocks, state.format.block_count, tables.spectrum_scale
    copy_array(state.payload, frame)
    size = correct_errors(state.format.code, state.payload[: len(frame)]) if len(frame) else 0
    payload = state.payload[:size]
    if read_frame(tables.payload, payload, block_count, state.workspace, state.symbols):
        states = state.predictor_states
        reconstruct_frame(tables.payload, state.symbols, states, state.workspace, blocks)
        state.peak_db = limit_burst_power(scale, blocks, block_count, state.peak_db)
        if state.lost_block_count and state.gap_end is not None:
            _interpolate_gap_end(tables, state, state.gap_end.blocks)
        update_history(state.concealment, blocks, 0, block_count)
        predict_band_spectra(tables.payload, blocks, 0, block_count, state.workspace)
        state.lost_block_count = 0
    else:
        _conceal_frame(tables, state)


@kernel
def _synthesize_lost_frame(
    tables: SynthesisTables, state: FrameDecoderState, gap_end: GapEnd
) -> int:
    """Fill `state.samples` and return their count, and keep the state before the last block."""
    synthesis, blocks, last = state.synthesis, state.blocks, state.format.block_count - 1
    count = synthesize_blocks(tables, synthesis, blocks, 0, last, state.samples)
    copy_synthesis_state(tables, gap_end.synthesis, synthesis)
    gap_end.sample_count = synthesize_blocks(
        tables, synthesis, blocks, last, last + 1, state.samples[count:]
    )
    return count + gap_end.sample_count


@kernel
def _synthesize_after_gap(
    tables: SynthesisTables, state: FrameDecoderState, gap_end: GapEnd
) -> int:
    """Fill `state.samples` and return their count, starting again from the gap's last block."""
    synthesis, blocks, samples = state.synthesis, state.blocks, state.samples
    continued_count = synthesize_blocks(tables, synthesis, blocks, 0, 1, gap_end.continuation)
    copy_synthesis_state(tables, synthesis, gap_end.synthesis)
    # The gap's block stays pending, so that the enhancer reads the frame as its look-ahead.
    synthesis.lookahead_blocks = 1
    synthesize_blocks(tables, synthesis, gap_end.blocks, 0, 1, samples)
    synthesis.lookahead_blocks = 0
    end = synthesize_blocks(tables, synthesis, blocks, 0, state.format.block_count, samples)
    copy_array(samples, samples[gap_end.sample_count : end])
    fade_count = min(continued_count, tables.vocoder.hop // 2)
    apply_crossfade(samples, 0, gap_end.continuation[:fade_count])
    return end - gap_end.sample_count


@kernel
def _write_output(state: FrameDecoderState, count: int, is_last: bool, output: Float32_1D) -> int:
    """Resample and clip the first `count` of `state.samples`, and return the output's length."""
    state.pending_sample_count -= count
    count = resample_chunk(state.resampler, state.samples[:count], is_last, output)
    for index in range(count):
        output[index] = min(max(output[index], np.float32(-1)), np.float32(1))
    return count


@kernel
def push_frame(
    tables: DecoderTables, state: FrameDecoderState, frame: UInt8_1D, output: Float32_1D
) -> int:
    """Write the samples that `frame` completes, and return their count or a negative `Status`.

    An empty `frame` is lost, and is concealed. Any bytes of a valid length decode, with their power
    limited to that of the preceding speech. `output` must hold `frame_samples`.
    """
    min_bytes = 1 if state.format.options.variable_size else state.frame_bytes
    if not state.is_open:
        return Status.INVALID_STATE
    if len(output) < state.frame_samples:
        return Status.BUFFER_TOO_SMALL
    if len(frame) and not min_bytes <= len(frame) <= state.frame_bytes:
        return Status.INVALID_ARGUMENT
    follows_gap = state.lost_block_count > 0
    decode_frame_parameters(tables, state, frame)
    blocks, block_count, gap_end = state.blocks, state.format.block_count, state.gap_end
    state.pending_sample_count += block_count * tables.block_samples
    if gap_end is not None and state.lost_block_count:
        count = _synthesize_lost_frame(tables.synthesis, state, gap_end)
    elif gap_end is not None and follows_gap:
        count = _synthesize_after_gap(tables.synthesis, state, gap_end)
    else:
        count = synthesize_blocks(
            tables.synthesis, state.synthesis, blocks, 0, block_count, state.samples
        )
    return _write_output(state, count, False, output)


@kernel
def decode_frame(
    tables: DecoderTables, state: FrameDecoderState, frame: UInt8_1D, output: Float32_1D
) -> int:
    """Run `push_frame`, but always write `frame_samples`: the stream starts with its delay."""
    if state.is_open and not has_integer_frame_samples(state.format.options):
        return Status.INVALID_ARGUMENT
    count = push_frame(tables, state, frame, output)
    if count < 0:
        return count
    copy_array(output[state.frame_samples - count :], output[:count])
    clear_array(output[: state.frame_samples - count])
    return state.frame_samples


@kernel
def flush_frame_decoder(tables: DecoderTables, state: FrameDecoderState, output: Float32_1D) -> int:
    """End the stream, write the delayed samples, and return their count or a negative `Status`."""
    if not state.is_open:
        return 0
    if len(output) < state.max_output_samples:
        return Status.BUFFER_TOO_SMALL
    state.is_open, count, end = False, 0, state.format.block_count
    while count < state.pending_sample_count:
        samples = state.samples[count:]
        count += synthesize_blocks(
            tables.synthesis, state.synthesis, state.blocks, end - 1, end, samples
        )
    return _write_output(state, state.pending_sample_count, True, output)
