"""The encoder of a complete recording as packets, with parity if loss is expected.

Each kernel returns the packet count or a negative `Status`. An option of 0 selects its default.
"""

from vqspeech.arrays import Float32_1D, Int32_1D, UInt8_2D
from vqspeech.container.constants import MAX_MESSAGE_TAG, MAX_PACKET_BLOCKS, MAX_PACKETS
from vqspeech.container.framing import select_packet_version
from vqspeech.core.encoder_state import EncoderMode, EncoderState, select_encoder_bitrate
from vqspeech.core.layout import count_segments
from vqspeech.core.limits import DEFAULT_PACKET_BYTES, MAX_BITRATE
from vqspeech.core.packet_assembly import pack_message, start_message
from vqspeech.core.packet_planning import compute_planned_bytes, needs_packet_plan, plan_packets
from vqspeech.core.segment_encoder import (
    EncoderTables,
    encode_payload,
    extract_from_recording,
    reset_segmenter,
)
from vqspeech.core.status import Status
from vqspeech.core.stream_encoder import encode_extracted_segment, start_packet_stream
from vqspeech.kernels import kernel


@kernel
def plan_message(
    tables: EncoderTables,
    state: EncoderState,
    sample_count: int,
    packet_bytes: int,
    packet_ms: int,
    max_packets: int,
    loss: float,
    tag: int,
    is_tag_unique: bool,
) -> int:
    """End any stream, and plan the message `tag` of `sample_count` samples for `encode_message`.

    `loss` is the expected fraction of lost packets. Packets have a message ID unless
    `is_tag_unique`.
    """
    state.mode, layout = EncoderMode.IDLE, state.segmenter.layout
    if sample_count < 0 or not 0 <= tag <= MAX_MESSAGE_TAG:
        return Status.INVALID_ARGUMENT
    if sample_count > MAX_PACKETS * MAX_PACKET_BLOCKS * tables.layout.block_samples:
        return Status.TOO_LONG
    limits, plan = state.limits, state.plan
    limits.sample_count, limits.max_packets, limits.loss = sample_count, max_packets, loss
    limits.packet_bytes, limits.packet_ms = packet_bytes or DEFAULT_PACKET_BYTES, packet_ms
    limits.bitrate = select_encoder_bitrate(tables, state, MAX_BITRATE if max_packets else 0)
    limits.packet_version = select_packet_version(is_tag_unique)
    if needs_packet_plan(limits):
        result = plan_packets(tables.layout, limits, plan, layout)
    else:
        result = start_packet_stream(
            tables, state, packet_bytes, packet_ms, 0.0, tag, is_tag_unique
        )
    if result < 0:
        return result
    if not needs_packet_plan(limits):
        plan.speech_count, plan.parity_count = count_segments(layout, sample_count), 0
    if plan.speech_count > MAX_PACKETS:
        return Status.TOO_LONG
    start_message(tables, layout, tag, state.header)
    state.mode = EncoderMode.PLANNED_MESSAGE
    return plan.speech_count + plan.parity_count


@kernel
def encode_message(
    tables: EncoderTables,
    state: EncoderState,
    samples: Float32_1D,
    packets: UInt8_2D,
    sizes: Int32_1D,
) -> int:
    """Encode mono `samples` at the codebook's rate as the message that `plan_message` planned.

    Packet n is written to `packets[n, : sizes[n]]`. A row must hold `packet_bytes`.
    """
    if state.mode != EncoderMode.PLANNED_MESSAGE:
        return Status.INVALID_STATE
    if len(samples) != state.limits.sample_count:
        return Status.INVALID_ARGUMENT
    layout, plan, segment = state.segmenter.layout, state.plan, state.segment
    packet_count = plan.speech_count + plan.parity_count
    if min(len(packets), len(sizes)) < packet_count or packets.shape[1] < layout.max_bytes:
        return Status.BUFFER_TOO_SMALL
    is_planned = needs_packet_plan(state.limits)
    reset_segmenter(tables, state.segmenter, state.quality)
    for sequence in range(plan.speech_count):
        extract_from_recording(tables, state.segmenter, samples, segment)
        if is_planned:
            budget = compute_planned_bytes(tables.layout, plan, layout, segment.start, segment.end)
            payload = packets[sequence][:budget]
            size = encode_payload(tables, state.workspace, segment, state.quality, 0.0, payload)
        else:
            size = encode_extracted_segment(tables, state, packets[sequence])
        sizes[sequence] = size
    if is_planned:
        pack_message(tables, layout, plan, state.header, state.parity_scratch, packets, sizes)
    return packet_count
