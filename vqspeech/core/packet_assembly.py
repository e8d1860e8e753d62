"""Assembly of payloads into the packets of a message, with its tag, message ID and parity."""

from vqspeech.arrays import Int32_1D, Int32_2D, UInt8_1D, UInt8_2D
from vqspeech.container.constants import MESSAGE_ID_BYTES
from vqspeech.container.fec import (
    SYMBOL_BYTES,
    compute_digest,
    compute_shard_weights,
    interpolate_shard,
)
from vqspeech.container.framing import PacketHeader, pack_packet, set_packet_segment
from vqspeech.core.layout import SegmentLayout, count_blocks, find_segment_end
from vqspeech.core.packet_planning import PacketPlan
from vqspeech.core.segment_encoder import EncoderTables, SegmentInput
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import clear_array

# A message ID is a 32-bit FNV-1a hash, folded in half. A CRC would be correlated with the digest.
_HASH_BASIS, _HASH_PRIME, _HASH_MASK = 0x811C9DC5, 0x01000193, (1 << 32) - 1
_MESSAGE_ID_BITS = 8 * MESSAGE_ID_BYTES
# Samples are hashed as integers, at a scale that resolves the quietest background.
_HASHED_SAMPLE_SCALE = 2.0**30


@inline
def _update_hash(state: int, value: int) -> int:
    return ((state ^ value) & _HASH_MASK) * _HASH_PRIME & _HASH_MASK


@inline
def _fold_hash(state: int) -> int:
    return (state >> _MESSAGE_ID_BITS ^ state) & (1 << _MESSAGE_ID_BITS) - 1


@kernel
def _hash_bytes(state: int, data: UInt8_1D) -> int:
    for index in range(len(data)):
        state = _update_hash(state, data[index])
    return state


@kernel
def start_message(
    tables: EncoderTables, layout: SegmentLayout, tag: int, header: PacketHeader
) -> None:
    """Set the fields of `header` that all packets of the message `tag` share, except its ID."""
    header.version, header.tag = layout.packet_version, tag
    header.blocks_per_packet = count_blocks(tables.layout, layout.segment_samples)


@kernel
def pack_live_packet(
    tables: EncoderTables,
    header: PacketHeader,
    segment: SegmentInput,
    payload: UInt8_1D,
    output: UInt8_1D,
) -> int:
    """Write the packet of `segment`, and return its size or a negative `Status`.

    The first segment of a message sets `header.message_id`. `payload` may overlap `output`.
    """
    block_samples = tables.layout.block_samples
    if segment.start == 0:
        # The ID also hashes the signal, since many messages start with the same payload.
        state = _HASH_BASIS
        for sample in segment.signal.samples[: segment.signal.length]:
            state = _update_hash(state, int(sample * _HASHED_SAMPLE_SCALE))
        header.message_id = _fold_hash(_hash_bytes(state, payload))
    start_block, sample_count = segment.start // block_samples, segment.end - segment.start
    set_packet_segment(header, start_block, sample_count, segment.is_last, segment.overlap_blocks)
    return pack_packet(tables.identity, block_samples, header, payload, output)


@kernel
def _pad_to_shards(payloads: UInt8_2D, sizes: Int32_1D) -> int:
    """Pad each row of `payloads` with zeros to one even size, and return that size."""
    shard_bytes = 0
    for row in range(len(payloads)):
        shard_bytes = max(shard_bytes, sizes[row] + sizes[row] % SYMBOL_BYTES)
    for row in range(len(payloads)):
        clear_array(payloads[row][sizes[row] : shard_bytes])
    return shard_bytes


@kernel
def _pack_parity_packets(
    tables: EncoderTables,
    plan: PacketPlan,
    header: PacketHeader,
    scratch: Int32_2D,
    packets: UInt8_2D,
    sizes: Int32_1D,
) -> None:
    """Write the parity packets after the rows of `packets` that hold the speech payloads."""
    speech_count, block_samples = plan.speech_count, tables.layout.block_samples
    shards = packets[:speech_count]
    shard_bytes = _pad_to_shards(shards, sizes)
    sequences, weights = scratch[0][:speech_count], scratch[1][:speech_count]
    for sequence in range(speech_count):
        sequences[sequence] = sequence
    compute_shard_weights(sequences, weights)
    header.is_parity, header.digest = True, compute_digest(shards, shard_bytes)
    for sequence in range(speech_count, speech_count + plan.parity_count):
        packet, header.sequence = packets[sequence], sequence
        shard = packet[:shard_bytes]
        interpolate_shard(shards, sequences, weights, scratch[2], sequence, shard)
        sizes[sequence] = pack_packet(tables.identity, block_samples, header, shard, packet)


@kernel
def pack_message(
    tables: EncoderTables,
    layout: SegmentLayout,
    plan: PacketPlan,
    header: PacketHeader,
    scratch: Int32_2D,
    packets: UInt8_2D,
    sizes: Int32_1D,
) -> None:
    """Convert the payloads of a planned message to packets in place, and append its parity.

    Row n of `packets` [packet count, `layout.max_bytes`] holds `sizes[n]` bytes: a payload before
    the call, and a packet after it. `scratch` is [3, speech packets].
    """
    sample_count, block_samples = layout.message_samples, tables.layout.block_samples
    state = _HASH_BASIS
    for sequence in range(plan.speech_count):
        state = _hash_bytes(state, packets[sequence][: sizes[sequence]])
    header.message_id, header.sample_count, end = _fold_hash(state), sample_count, 0
    if plan.parity_count:
        _pack_parity_packets(tables, plan, header, scratch, packets, sizes)
    for sequence in range(plan.speech_count):
        start, end = end, find_segment_end(tables.layout, layout, end, sample_count)
        set_packet_segment(header, start // block_samples, end - start, end == sample_count, 0)
        packet = packets[sequence]
        payload = packet[: sizes[sequence]]
        sizes[sequence] = pack_packet(tables.identity, block_samples, header, payload, packet)
