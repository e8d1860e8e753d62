"""Reassembly of a message that is given as a whole: ordering, and recovery from parity."""

from vqspeech.arrays import Int32_1D, UInt8_1D, UInt8_2D
from vqspeech.container.fec import compute_digest, compute_shard_weights, interpolate_shard
from vqspeech.container.framing import (
    PacketHeader,
    compute_even_boundary,
    count_even_packets,
    pack_packet,
    set_packet_segment,
)
from vqspeech.container.packet_parsing import parse_packet
from vqspeech.container.segment import compute_max_gap_samples
from vqspeech.core.decoder_tables import DecoderTables
from vqspeech.core.packet_decoder import (
    PacketDecoderState,
    check_message_key,
    count_redundant_blocks,
    reset_packet_decoder,
)
from vqspeech.core.status import Status
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import clear_array, copy_array

ANY_TAG = -1
# Recovery needs a sequence number, a weight and a coefficient for each shard.
SCRATCH_VALUES_PER_PACKET = 3


@inline
def _parse_row(
    tables: DecoderTables, packets: UInt8_2D, sizes: Int32_1D, row: int, header: PacketHeader
) -> bool:
    return parse_packet(tables.identity, tables.block_samples, packets[row][: sizes[row]], header)


@kernel
def _sort_rows(rows: Int32_1D, sequences: Int32_1D) -> None:
    """Sort `rows` by their `sequences`, with Shell's method and Knuth's strides."""
    stride = 1
    while 3 * stride < len(rows):
        stride = 3 * stride + 1
    while stride > 0:
        for start in range(stride, len(rows)):
            row, index = rows[start], start
            while index >= stride and sequences[rows[index - stride]] > sequences[row]:
                rows[index] = rows[index - stride]
                index -= stride
            rows[index] = row
        stride //= 3


@inline
def _is_equal(left: UInt8_1D, right: UInt8_1D) -> bool:
    index = 0
    while index < min(len(left), len(right)) and left[index] == right[index]:
        index += 1
    return index == len(left) == len(right)


@kernel
def _select_rows(
    tables: DecoderTables,
    state: PacketDecoderState,
    packets: UInt8_2D,
    sizes: Int32_1D,
    tag: int,
    order: Int32_1D,
    sequences: Int32_1D,
) -> int:
    """List the message's distinct valid rows in `order`, and return their count or a `Status`."""
    valid_count = distinct_count = 0
    for row in range(len(sizes)):
        if not 0 <= sizes[row] <= packets.shape[1]:
            return Status.INVALID_ARGUMENT
        is_valid = _parse_row(tables, packets, sizes, row, state.header)
        if is_valid and tag in (ANY_TAG, state.header.tag):
            if not check_message_key(state):
                return Status.OTHER_MESSAGE
            order[valid_count], sequences[row] = row, state.header.sequence
            valid_count += 1
    _sort_rows(order[:valid_count], sequences)
    for index in range(valid_count):
        row, previous = order[index], order[max(distinct_count - 1, 0)]
        if index == 0 or sequences[row] != sequences[previous]:
            order[distinct_count] = row
            distinct_count += 1
        elif not _is_equal(packets[row][: sizes[row]], packets[previous][: sizes[previous]]):
            return Status.OTHER_MESSAGE
    if distinct_count == 0:
        return Status.INVALID_PACKET
    return distinct_count


@kernel
def _count_speech_rows(
    tables: DecoderTables, header: PacketHeader, packets: UInt8_2D, sizes: Int32_1D, rows: Int32_1D
) -> int:
    """Return how many of the sorted `rows` are speech, or a `Status` if they contradict `header`.

    `header` is that of the last row, a parity packet, both before and after the call.
    """
    sample_count, digest, shard_bytes = header.sample_count, header.digest, header.payload_bytes
    packet_count = count_even_packets(sample_count, header.blocks_per_packet, tables.block_samples)
    speech_count = 0
    for row in rows:
        _parse_row(tables, packets, sizes, row, header)
        if header.is_parity:
            fields = header.sample_count, header.digest, header.payload_bytes
            if fields != (sample_count, digest, shard_bytes):
                return Status.OTHER_MESSAGE
        elif header.sequence >= packet_count or header.payload_bytes > shard_bytes:
            return Status.OTHER_MESSAGE
        else:
            speech_count += 1
    return speech_count


@kernel
def _assign_shards(
    rows: Int32_1D, speech_count: int, sequences: Int32_1D, shard_sequences: Int32_1D
) -> None:
    """Reorder `rows` so that a parity row stands at the index of each lost speech packet.

    `shard_sequences` has one element for each speech packet, and receives the rows' `sequences`.
    """
    speech_index, parity_index = 0, speech_count
    for sequence in range(len(shard_sequences)):
        if speech_index < speech_count and sequences[rows[speech_index]] == sequence:
            shard_sequences[sequence] = rows[speech_index]
            speech_index += 1
        else:
            shard_sequences[sequence] = rows[parity_index]
            parity_index += 1
    for sequence in range(len(shard_sequences)):
        rows[sequence] = shard_sequences[sequence]
        shard_sequences[sequence] = sequences[rows[sequence]]


@kernel
def _recover_rows(
    tables: DecoderTables,
    header: PacketHeader,
    packets: UInt8_2D,
    sizes: Int32_1D,
    rows: Int32_1D,
    shards: UInt8_2D,
    shard_sequences: Int32_1D,
    scratch: Int32_1D,
) -> int:
    """Overwrite each parity row among `rows` with the packet that it replaces, and verify all.

    `header` is that of a parity packet, and `scratch` has two values per row. Return a `Status`.
    """
    sample_count, digest, shard_bytes = header.sample_count, header.digest, header.payload_bytes
    blocks_per_packet, block_samples = header.blocks_per_packet, tables.block_samples
    for sequence, row in enumerate(rows):
        _parse_row(tables, packets, sizes, row, header)
        payload_end = header.payload_offset + header.payload_bytes
        clear_array(shards[sequence])
        copy_array(shards[sequence], packets[row][header.payload_offset : payload_end])
    weights, coefficients = scratch[: len(rows)], scratch[len(rows) :]
    compute_shard_weights(shard_sequences, weights)
    for sequence, row in enumerate(rows):
        if shard_sequences[sequence] != sequence:
            output = packets[row][:shard_bytes]
            interpolate_shard(shards, shard_sequences, weights, coefficients, sequence, output)
    for sequence, row in enumerate(rows):
        if shard_sequences[sequence] != sequence:
            shard = shards[sequence][:shard_bytes]
            copy_array(shard, packets[row][:shard_bytes])
            start = compute_even_boundary(sample_count, blocks_per_packet, block_samples, sequence)
            end = compute_even_boundary(
                sample_count, blocks_per_packet, block_samples, sequence + 1
            )
            set_packet_segment(header, start // block_samples, end - start, end == sample_count, 0)
            # The packet fits, because parity has more framing. The shard's padding changes nothing,
            # because the range decoder reads zeros past the end of a payload.
            sizes[row] = pack_packet(tables.identity, block_samples, header, shard, packets[row])
    return Status.OK if compute_digest(shards, shard_bytes) == digest else Status.OTHER_MESSAGE


@kernel
def _apply_parity(
    tables: DecoderTables,
    header: PacketHeader,
    packets: UInt8_2D,
    sizes: Int32_1D,
    rows: Int32_1D,
    shards: UInt8_2D,
    scratch: Int32_1D,
) -> int:
    """Return the count of speech packets that start `rows` after any recovery, or a `Status`.

    `header` is that of the last row, and `scratch` starts with the sequence number of each packet.
    """
    count = count_even_packets(header.sample_count, header.blocks_per_packet, tables.block_samples)
    speech_count = _count_speech_rows(tables, header, packets, sizes, rows)
    if speech_count < 0 or len(rows) < count:
        return speech_count
    shard_sequences = scratch[2 * len(sizes) :][:count]
    _assign_shards(rows, speech_count, scratch, shard_sequences)
    status = _recover_rows(
        tables, header, packets, sizes, rows[:count], shards[:count], shard_sequences, scratch
    )
    return status if status < 0 else count


@kernel
def _measure_message(
    tables: DecoderTables, header: PacketHeader, packets: UInt8_2D, sizes: Int32_1D, rows: Int32_1D
) -> int:
    """Return the output length of the speech packets in `rows`, or a negative `Status`."""
    block_samples, has_ended = tables.block_samples, False
    end_sample = gap_blocks = payload_bytes = 0
    for row in rows:
        is_speech = _parse_row(tables, packets, sizes, row, header) and not header.is_parity
        if has_ended or not is_speech or header.start_block * block_samples < end_sample:
            return Status.OTHER_MESSAGE
        end_block = end_sample // block_samples
        gap_blocks += header.start_block - end_block - count_redundant_blocks(header, end_block)
        payload_bytes += header.payload_bytes
        end_sample = header.start_block * block_samples + header.sample_count
        has_ended = header.is_last
    max_gap_samples = compute_max_gap_samples(payload_bytes, tables.sample_rate)
    if len(rows) == 0 or gap_blocks * block_samples > max_gap_samples:
        return Status.TOO_FEW_PACKETS
    return end_sample


@kernel
def reassemble_message(
    tables: DecoderTables,
    state: PacketDecoderState,
    packets: UInt8_2D,
    sizes: Int32_1D,
    tag: int,
    order: Int32_1D,
    shards: UInt8_2D,
    scratch: Int32_1D,
) -> int:
    """List in `order` the rows to push, and return their count or a negative `Status`.

    Packet n is `packets[n, :sizes[n]]`, in any order. Damaged packets count as lost, and so do
    those of another `tag` unless it is `ANY_TAG`. Recovered packets overwrite parity rows.
    `order` needs one element for each packet, `scratch` `SCRATCH_VALUES_PER_PACKET`, and `shards`
    the shape of `packets`. This resets `state` for the message, whose gaps keep their length.
    """
    row_count, header = len(sizes), state.header
    max_rows = min(len(packets), len(shards), len(order), len(scratch) // SCRATCH_VALUES_PER_PACKET)
    if max_rows < row_count or shards.shape[1] < packets.shape[1]:
        return Status.BUFFER_TOO_SMALL
    reset_packet_decoder(tables, state)
    sequences = scratch[:row_count]
    count = _select_rows(tables, state, packets, sizes, tag, order, sequences)
    if count < 0:
        return count
    _parse_row(tables, packets, sizes, order[count - 1], header)
    if header.is_parity:
        count = _apply_parity(tables, header, packets, sizes, order[:count], shards, scratch)
        if count < 0:
            return count
    sample_count = _measure_message(tables, header, packets, sizes, order[:count])
    if sample_count < 0:
        return sample_count
    state.message_sample_count, state.shortens_gaps = sample_count, False
    return count
