"""A decoder for the packets of one message, which are pushed in ascending order.

A gap is filled from the next packet's redundancy, or else is concealed. The host reorders packets,
or passes a whole message to `reassemble_message`.
"""

from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.container.framing import PacketHeader
from vqspeech.container.packet_parsing import parse_packet
from vqspeech.core.decoder_tables import DecoderTables
from vqspeech.core.limits import MAX_LEADING_LOST_PACKETS, MAX_LIVE_GAP_SECONDS
from vqspeech.core.segment_decoder import (
    BlockQueue,
    SegmentDecoderState,
    create_segment_decoder,
    decode_segment,
    flush_segment_decoder,
    is_queue_empty,
    reset_segment_decoder,
    synthesize_chunk,
    take_samples,
)
from vqspeech.core.status import Status
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.payload.reconstruction import predict_band_spectra
from vqspeech.synthesis.plc import (
    MAX_GAP_CHUNK_SAMPLES,
    ConcealmentState,
    conceal_blocks,
    count_gap_chunk_blocks,
    create_concealment_state,
    reset_concealment,
    update_history,
)

_NO_MESSAGE = -1


class PacketDecoderState(Struct):
    """The position in one message.

    Attributes:
        concealed: the current chunk of a gap.
        header: the fields of the packet that was parsed last.
        message_key: the header fields that all the message's packets share.
        end_block: the end of the last packet that was accepted.
        gap_blocks: the blocks to conceal before that packet, after those in `concealed`.
        shortens_gaps: whether a gap is limited to `MAX_LIVE_GAP_SECONDS`, and the gap before a
            late listener's first packet is omitted.
        has_ended: whether the last packet was accepted, or the decoder was flushed.
        is_flushed: whether synthesis has output the end of the message.
        message_sample_count: the length of the output, which `reassemble_message` sets.
    """

    segment: SegmentDecoderState
    concealment: ConcealmentState
    concealed: BlockQueue
    header: PacketHeader
    message_key: int = _NO_MESSAGE
    next_sequence: int = 0
    end_block: int = 0
    gap_blocks: int = 0
    shortens_gaps: bool = True
    has_ended: bool = False
    is_flushed: bool = False
    message_sample_count: int = 0


def create_packet_decoder(codebook: Codebook) -> PacketDecoderState:
    """Return a state for `reset_packet_decoder` with the tables of `codebook`."""
    config = codebook.config
    concealed = BlockBuffer.allocate(config, MAX_GAP_CHUNK_SAMPLES // config.block_samples)
    return PacketDecoderState(
        create_segment_decoder(codebook),
        create_concealment_state(config),
        BlockQueue(concealed),
        PacketHeader(),
    )


@kernel
def reset_packet_decoder(tables: DecoderTables, state: PacketDecoderState) -> int:
    """Start a new message, and return `Status.OK`."""
    reset_segment_decoder(tables, state.segment, 0)
    reset_concealment(state.concealment)
    state.concealed.start = state.concealed.stop = 0
    state.message_key, state.shortens_gaps = _NO_MESSAGE, True
    state.next_sequence = state.end_block = state.gap_blocks = state.message_sample_count = 0
    state.has_ended = state.is_flushed = False
    return Status.OK


@kernel
def check_message_key(state: PacketDecoderState) -> bool:
    """Return whether `state.header` belongs to the message, which the first header defines."""
    header = state.header
    key = (header.version << 16 | header.tag) << 16 | header.message_id & 0xFFFF
    key = key << 8 | header.blocks_per_packet
    if state.message_key == _NO_MESSAGE:
        state.message_key = key
    return state.message_key == key


@inline
def count_redundant_blocks(header: PacketHeader, end_block: int) -> int:
    """Return how many blocks of the gap after `end_block` the redundancy of `header` fills."""
    return min(header.blocks_before, header.start_block - end_block)


@kernel
def queue_packet(tables: DecoderTables, state: PacketDecoderState, payload: UInt8_1D) -> int:
    """Add the speech packet of `state.header`, and return 1 or a negative `Status`.

    `read_packet_samples` must have returned all the earlier samples.
    """
    segment, header, block_samples = state.segment, state.header, tables.block_samples
    if header.start_block < state.end_block:
        return Status.OTHER_MESSAGE
    redundant_blocks = count_redundant_blocks(header, state.end_block)
    state.gap_blocks = header.start_block - redundant_blocks - state.end_block
    if state.shortens_gaps:
        max_blocks = int(MAX_LIVE_GAP_SECONDS * tables.sample_rate / block_samples + 0.5)
        state.gap_blocks = min(state.gap_blocks, max_blocks)
        if state.next_sequence == 0 and header.sequence > MAX_LEADING_LOST_PACKETS:
            state.gap_blocks = 0
    segment.pending_sample_count += state.gap_blocks * block_samples
    sample_count = header.blocks_before * block_samples + header.sample_count
    decode_segment(tables, segment, payload, sample_count, header.blocks_before - redundant_blocks)
    state.end_block = header.start_block + header.sample_count // block_samples
    state.next_sequence, state.has_ended = header.sequence + 1, header.is_last
    return 1


@kernel
def queue_concealment(tables: DecoderTables, state: PacketDecoderState, block_count: int) -> None:
    """Add `block_count` blocks of a gap whose end is not known, as when a packet is overdue."""
    state.gap_blocks += block_count
    state.end_block += block_count
    state.segment.pending_sample_count += block_count * tables.block_samples


@kernel
def push_packet(tables: DecoderTables, state: PacketDecoderState, data: UInt8_1D) -> int:
    """Add a packet, and return 1, or 0 if it is late, repeated or parity, or a negative `Status`.

    `read_packet_samples` must have returned all the earlier samples. After an error the state is
    still usable.
    """
    segment, header, block_samples = state.segment, state.header, tables.block_samples
    if not is_queue_empty(segment.queue):
        return Status.INVALID_STATE
    if not parse_packet(tables.identity, block_samples, data, header):
        return Status.INVALID_PACKET
    if not check_message_key(state):
        return Status.OTHER_MESSAGE
    if header.is_parity or header.sequence < state.next_sequence or state.has_ended:
        return 0
    payload = data[header.payload_offset : header.payload_offset + header.payload_bytes]
    return queue_packet(tables, state, payload)


@kernel
def _conceal_chunk(tables: DecoderTables, state: PacketDecoderState) -> None:
    """Fill `state.concealed` with the next blocks of the gap."""
    queue, blocks = state.segment.queue, state.concealed.blocks
    count = count_gap_chunk_blocks(state.gap_blocks, tables.block_samples)
    state.gap_blocks -= count
    following = queue.start if state.gap_blocks == 0 and not is_queue_empty(queue) else -1
    conceal_blocks(tables.spectrum_scale, state.concealment, queue.blocks, following, blocks, count)
    predict_band_spectra(tables.payload, blocks, 0, count, state.segment.workspace)
    state.concealed.start, state.concealed.stop = 0, count


@kernel
def read_packet_samples(
    tables: DecoderTables, state: PacketDecoderState, output: Float32_1D
) -> int:
    """Decode the next samples to `output`, and return their count.

    The count is less than `len(output)` only if the packets so far complete no more samples.
    """
    segment, queue = state.segment, state.segment.queue
    count = take_samples(segment, output)
    while count < len(output):
        if not is_queue_empty(state.concealed):
            synthesize_chunk(tables, segment, state.concealed)
        elif state.gap_blocks > 0:
            _conceal_chunk(tables, state)
        elif not is_queue_empty(queue):
            start = queue.start
            synthesize_chunk(tables, segment, queue)
            update_history(state.concealment, queue.blocks, start, queue.start)
        elif state.has_ended and not state.is_flushed:
            flush_segment_decoder(tables, segment)
            state.is_flushed = True
        else:
            break
        count += take_samples(segment, output[count:])
    return count


@kernel
def flush_packet_decoder(tables: DecoderTables, state: PacketDecoderState) -> int:
    """End the message without its last packet, so that its remaining samples can be read."""
    state.has_ended = True
    return Status.OK
