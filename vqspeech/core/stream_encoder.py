"""The streaming encoder: samples in, and file records, live packets or bare frames out.

Call a `start_…` kernel, and then `write_encoder_input` and `read_encoder_output` alternately. After
`end_encoder_input`, read until the result is 0. Each returns a count or a negative `Status`, and an
option of 0 selects its default.
"""

from vqspeech.analysis.frontend import analyse_signal
from vqspeech.analysis.preprocessing import push_samples
from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.container.constants import MAX_MESSAGE_TAG
from vqspeech.container.framing import compute_record_overhead, pack_record, select_packet_version
from vqspeech.core.budget import check_budget, compute_payload_bytes
from vqspeech.core.encoder_state import EncoderMode, EncoderState, select_encoder_bitrate
from vqspeech.core.frame_coder import encode_frame_features, reset_frame_coder
from vqspeech.core.frame_format import FrameOptions, configure_frame_format
from vqspeech.core.layout import Framing, reset_layout, set_file_layout, set_live_packet_layout
from vqspeech.core.limits import DEFAULT_BITRATE, DEFAULT_FRAME_MS, DEFAULT_PACKET_BYTES
from vqspeech.core.packet_assembly import pack_live_packet, start_message
from vqspeech.core.packet_planning import MAX_LOSS
from vqspeech.core.segment_encoder import (
    EncoderTables,
    encode_payload,
    extract_segment_input,
    has_complete_segment,
    reset_segmenter,
)
from vqspeech.core.status import Status
from vqspeech.kernels import kernel
from vqspeech.quantization.frame_search import FRAME_LOOK_BACK_BLOCKS

# Distortion in the redundant blocks is weighted by the loss rate raised to this power.
_REDUNDANCY_WEIGHT_EXPONENT = 0.55
# This is half of the longest analysis window, which is all that a frame's last 10 ms need.
FRAME_LOOK_AHEAD_MS = 20


@kernel
def get_max_output_bytes(state: EncoderState) -> int:
    """Return the size that `read_encoder_output` needs for its output in the current stream."""
    layout = state.segmenter.layout
    if layout.framing == Framing.RECORD:
        return layout.max_bytes + compute_record_overhead(True)
    return layout.max_bytes


@kernel
def get_segment_samples(state: EncoderState) -> int:
    """Return the number of samples in each output of the current stream, except the last."""
    return state.segmenter.layout.segment_samples


@kernel
def _start_stream(tables: EncoderTables, state: EncoderState, redundancy_weight: float) -> int:
    reset_segmenter(tables, state.segmenter, state.quality)
    state.mode, state.redundancy_weight = EncoderMode.STREAM, redundancy_weight
    return get_max_output_bytes(state)


@kernel
def start_file_stream(tables: EncoderTables, state: EncoderState, segment_ms: int) -> int:
    """Start a file whose segments last at most `segment_ms`, and return the maximum record size."""
    state.mode, layout = EncoderMode.IDLE, state.segmenter.layout
    bitrate = select_encoder_bitrate(tables, state, 0)
    status = set_file_layout(tables.layout, layout, bitrate, segment_ms)
    status = status or check_budget(tables.layout, layout)
    return status or _start_stream(tables, state, 0.0)


@kernel
def start_packet_stream(
    tables: EncoderTables,
    state: EncoderState,
    packet_bytes: int,
    packet_ms: int,
    loss: float,
    tag: int,
    is_tag_unique: bool,
) -> int:
    """Start the live message `tag`, and return the maximum packet size.

    If the expected fraction `loss` of lost packets is positive, each packet also codes the previous
    one's speech. Packets have a message ID unless `is_tag_unique`.
    """
    state.mode, layout = EncoderMode.IDLE, state.segmenter.layout
    if not (0 <= loss <= MAX_LOSS and 0 <= tag <= MAX_MESSAGE_TAG):
        return Status.INVALID_ARGUMENT
    status = set_live_packet_layout(
        tables.layout,
        layout,
        select_encoder_bitrate(tables, state, 0),
        packet_bytes or DEFAULT_PACKET_BYTES,
        packet_ms,
        select_packet_version(is_tag_unique),
        loss > 0,
    )
    status = status or check_budget(tables.layout, layout)
    if status < 0:
        return status
    start_message(tables, layout, tag, state.header)
    return _start_stream(tables, state, loss**_REDUNDANCY_WEIGHT_EXPONENT)


@kernel
def start_formatted_frames(
    tables: EncoderTables, state: EncoderState, options: FrameOptions
) -> int:
    """Start a stream of bare frames with `options`, and return their maximum size."""
    state.mode, segmenter, frame_format = EncoderMode.IDLE, state.segmenter, state.frames.format
    sample_rate, block_samples = tables.layout.sample_rate, tables.layout.block_samples
    if tables.layout.is_fixed_rate:
        return Status.FIXED_RATE_MODEL
    status = configure_frame_format(frame_format, options, sample_rate, block_samples)
    if status < 0:
        return status
    layout, frame_samples = segmenter.layout, frame_format.block_count * block_samples
    frame_bytes = frame_format.frame_bytes
    reset_layout(layout, Framing.BARE_FRAME, frame_samples, frame_bytes, options.bitrate)
    layout.overlap_samples = FRAME_LOOK_BACK_BLOCKS * block_samples
    reset_frame_coder(state.frames)
    _start_stream(tables, state, 0.0)
    segmenter.look_ahead_samples = FRAME_LOOK_AHEAD_MS * sample_rate // 1000
    return frame_bytes


@kernel
def start_frame_stream(tables: EncoderTables, state: EncoderState, frame_ms: int) -> int:
    """Start a stream of bare frames of `frame_ms`, with no parity, and return the size of each."""
    state.mode, options = EncoderMode.IDLE, state.frames.format.options
    if state.quality != 0:
        return Status.INVALID_ARGUMENT
    options.sample_rate, options.frame_ms = tables.layout.sample_rate, frame_ms or DEFAULT_FRAME_MS
    options.bitrate = state.requested_bitrate or DEFAULT_BITRATE
    options.variable_size, options.bit_error_rate = False, 0.0
    return start_formatted_frames(tables, state, options)


@kernel
def write_encoder_input(tables: EncoderTables, state: EncoderState, samples: Float32_1D) -> int:
    """Append mono `samples` at the codebook's rate, and return how many were consumed.

    If that is not all of them, an output is ready, and reading it frees space for more.
    """
    if state.mode != EncoderMode.STREAM or state.segmenter.has_ended:
        return Status.INVALID_STATE
    return push_samples(state.segmenter.preprocessor, samples)


@kernel
def end_encoder_input(tables: EncoderTables, state: EncoderState) -> int:
    """End the recording, which completes its remaining segments."""
    if state.mode != EncoderMode.STREAM:
        return Status.INVALID_STATE
    state.segmenter.has_ended = True
    return Status.OK


@kernel
def _encode_bare_frame(tables: EncoderTables, state: EncoderState, output: UInt8_1D) -> int:
    workspace, features = state.workspace, state.workspace.features
    workspace.analysis.skip_stft = True
    analyse_signal(tables.analysis, workspace.analysis, state.segment.signal, True, features)
    row = state.segment.overlap_blocks * tables.block_frames
    return encode_frame_features(tables, workspace.quantizer, state.frames, features, row, output)


@kernel
def encode_extracted_segment(tables: EncoderTables, state: EncoderState, output: UInt8_1D) -> int:
    """Encode `state.segment` with its framing, and return the size. `output` must be big enough."""
    layout, segment = state.segmenter.layout, state.segment
    if layout.framing == Framing.BARE_FRAME:
        return _encode_bare_frame(tables, state, output)
    start, end, is_last = segment.start, segment.end, segment.is_last
    payload = output[: compute_payload_bytes(tables.layout, layout, start, end, is_last)]
    size = encode_payload(
        tables, state.workspace, segment, state.quality, state.redundancy_weight, payload
    )
    if layout.framing == Framing.PACKET:
        return pack_live_packet(tables, state.header, segment, payload[:size], output)
    start_block = start // tables.layout.block_samples
    return pack_record(tables.identity, start_block, end - start, is_last, payload[:size], output)


@kernel
def read_encoder_output(tables: EncoderTables, state: EncoderState, output: UInt8_1D) -> int:
    """Encode one record, packet or frame, and return its size, or 0 if none is complete."""
    if state.mode != EncoderMode.STREAM:
        return Status.INVALID_STATE
    if len(output) < get_max_output_bytes(state):
        return Status.BUFFER_TOO_SMALL
    if not has_complete_segment(tables, state.segmenter):
        return 0
    extract_segment_input(tables, state.segmenter, state.segment)
    return encode_extracted_segment(tables, state, output)
