"""The kernels that write file records and packets, and that compute the sizes of their framing.

docs/formats.md and docs/packet-format.md specify the bytes.
"""

from vqspeech.arrays import UInt8_1D
from vqspeech.container.checksums import (
    compute_file_checksum,
    compute_packet_checksum,
    compute_record_seed,
)
from vqspeech.container.constants import (
    AT_START_FLAG,
    CHECKSUM_BYTES,
    DESCRIPTOR_BYTES,
    DIGEST_BYTES,
    HEADER_BYTES,
    IDENTITY_PREFIX_BYTES,
    LAST_FLAG,
    LAST_PACKET_FLAG,
    MAGIC_BYTES,
    MAGIC_VALUE,
    MAX_PACKETS,
    MAX_RECORD_PAYLOAD_BYTES,
    MAX_RECORD_SAMPLES,
    MAX_START_BLOCK,
    MESSAGE_ID_BYTES,
    MESSAGE_TAG_BYTES,
    OVERLAP_PACKET_FLAG,
    PACKET_CHECKSUM_BYTES,
    PACKET_KIND_COUNT,
    PARITY_KIND,
    POSITION_BYTES,
    RECORD_VERSION,
    SAMPLE_COUNT_BITS,
    SHORT_PACKET_FLAG,
)
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import copy_array

# The packet versions that are written: without a message ID, and with one.
DEFAULT_PACKET_VERSION, MESSAGE_ID_PACKET_VERSION = 2, 3
# The message tag, the blocks per packet and the checksum.
_FIXED_PACKET_BYTES = MESSAGE_TAG_BYTES + 1 + PACKET_CHECKSUM_BYTES
# A value for `last_sample_count` in a packet that does not end its message.
NOT_LAST = -1


class PacketHeader(Struct):
    """The fields of a speech packet or a parity packet.

    Attributes:
        message_id: −1 before version 3.
        blocks_before: the redundant blocks at the start of the payload.
        sample_count: the packet's sample count, or the message's in a parity packet.
        digest: in a parity packet, the checksum of all speech payloads.
        payload_offset: with `payload_bytes`, the range of the payload in a parsed packet.
    """

    version: int = 0
    tag: int = 0
    message_id: int = -1
    blocks_per_packet: int = 0
    sequence: int = 0
    is_parity: bool = False
    is_last: bool = False
    start_block: int = 0
    blocks_before: int = 0
    sample_count: int = 0
    digest: int = 0
    payload_offset: int = 0
    payload_bytes: int = 0


@kernel
def _write_uint(output: UInt8_1D, offset: int, value: int, byte_count: int) -> int:
    """Write `value` in big-endian order at `offset`, and return the next offset."""
    for index in range(byte_count):
        output[offset + index] = value >> 8 * (byte_count - 1 - index) & 0xFF
    return offset + byte_count


@kernel
def _count_varint_bytes(value: int) -> int:
    byte_count = 1
    while value >> 7 * byte_count > 0:
        byte_count += 1
    return byte_count


@kernel
def _write_varint(output: UInt8_1D, offset: int, value: int) -> int:
    """Write `value` as unsigned LEB128 at `offset`, and return the next offset."""
    byte_count = _count_varint_bytes(value)
    for index in range(byte_count):
        continuation_bit = 0x80 if index < byte_count - 1 else 0
        output[offset + index] = value >> 7 * index & 0x7F | continuation_bit
    return offset + byte_count


@kernel
def write_file_header(identity: UInt8_1D, version: int, output: UInt8_1D) -> None:
    """Write the `HEADER_BYTES` that start a stream of the codebook `identity`."""
    offset = _write_uint(output, 0, MAGIC_VALUE << 8 | version, MAGIC_BYTES + 1)
    copy_array(output[offset:], identity[:IDENTITY_PREFIX_BYTES])


@kernel
def compute_record_overhead(is_first: bool) -> int:
    """Return a record's size beyond its payload, including the file header if `is_first`."""
    return DESCRIPTOR_BYTES + CHECKSUM_BYTES + (HEADER_BYTES if is_first else POSITION_BYTES)


@kernel
def pack_record(
    identity: UInt8_1D,
    start_block: int,
    sample_count: int,
    is_last: bool,
    payload: UInt8_1D,
    output: UInt8_1D,
) -> int:
    """Write a version 1 record to `output`, and return its size or a negative `Status`.

    The file header precedes a record at block 0. `payload` may overlap `output`.
    """
    size = compute_record_overhead(start_block == 0) + len(payload)
    if start_block > MAX_START_BLOCK:
        return Status.TOO_LONG
    if sample_count > MAX_RECORD_SAMPLES or len(payload) > MAX_RECORD_PAYLOAD_BYTES:
        return Status.INVALID_ARGUMENT
    if size > len(output):
        return Status.BUFFER_TOO_SMALL
    payload_end, record_offset = size - CHECKSUM_BYTES, 0
    copy_array(output[payload_end - len(payload) :], payload)
    descriptor = len(payload) << SAMPLE_COUNT_BITS | sample_count | LAST_FLAG * is_last
    if start_block == 0:
        write_file_header(identity, RECORD_VERSION, output)
        descriptor, record_offset = descriptor | AT_START_FLAG, HEADER_BYTES
    else:
        _write_uint(output, DESCRIPTOR_BYTES, start_block, POSITION_BYTES)
    _write_uint(output, record_offset, descriptor, DESCRIPTOR_BYTES)
    seed = compute_record_seed(identity, RECORD_VERSION)
    checksum = compute_file_checksum(seed, output[record_offset:payload_end])
    return _write_uint(output, payload_end, checksum, CHECKSUM_BYTES)


@kernel
def select_packet_version(is_tag_unique: bool) -> int:
    """Return the packet version to write. If the tag may repeat, packets need a message ID."""
    return DEFAULT_PACKET_VERSION if is_tag_unique else MESSAGE_ID_PACKET_VERSION


@inline
def _count_message_id_bytes(version: int) -> int:
    return MESSAGE_ID_BYTES if version >= MESSAGE_ID_PACKET_VERSION else 0


@kernel
def compute_packet_overhead(
    version: int, sequence: int, is_short: bool, last_sample_count: int
) -> int:
    """Return the framing bytes of speech packet `sequence`.

    `last_sample_count` is the packet's sample count if it ends the message, or else `NOT_LAST`.
    """
    byte_count = _FIXED_PACKET_BYTES + _count_message_id_bytes(version) + is_short
    if last_sample_count != NOT_LAST:
        byte_count += _count_varint_bytes(last_sample_count)
    return byte_count + _count_varint_bytes(PACKET_KIND_COUNT * sequence)


@kernel
def compute_parity_overhead(version: int, sequence: int, sample_count: int) -> int:
    """Return the framing bytes of parity packet `sequence` in a message of `sample_count`."""
    return compute_packet_overhead(version, sequence, False, sample_count) + DIGEST_BYTES


@kernel
def is_short_packet(start: int, sample_count: int, is_last: bool, packet_samples: int) -> bool:
    """Return whether the packet at sample `start` has the short flag.

    A full packet holds `packet_samples`. Every packet after a short one is short.
    """
    return start % packet_samples > 0 or (sample_count != packet_samples and not is_last)


@kernel
def set_packet_segment(
    header: PacketHeader, start_block: int, sample_count: int, is_last: bool, blocks_before: int
) -> None:
    """Make `header`, which has the fields of a message, describe one of its speech packets."""
    header.sequence = -(-start_block // header.blocks_per_packet)
    header.start_block, header.sample_count = start_block, sample_count
    header.is_parity, header.is_last, header.blocks_before = False, is_last, blocks_before


@kernel
def pack_packet(
    identity: UInt8_1D,
    block_samples: int,
    header: PacketHeader,
    payload: UInt8_1D,
    output: UInt8_1D,
) -> int:
    """Write a packet of version 2 or 3 to `output`, and return its size or a negative `Status`.

    The `payload` of a parity packet is its shard. `payload` may overlap `output`.
    """
    version, sequence, sample_count = header.version, header.sequence, header.sample_count
    if sequence >= MAX_PACKETS:
        return Status.TOO_LONG
    if header.is_parity:
        kind, is_short = PARITY_KIND, False
        overhead = compute_parity_overhead(version, sequence, sample_count)
    else:
        start, is_last = header.start_block * block_samples, header.is_last
        packet_samples = header.blocks_per_packet * block_samples
        is_short = is_short_packet(start, sample_count, is_last, packet_samples)
        kind = LAST_PACKET_FLAG * is_last | SHORT_PACKET_FLAG * is_short
        kind |= OVERLAP_PACKET_FLAG * (header.blocks_before > 0)
        last_sample_count = sample_count if is_last else NOT_LAST
        overhead = compute_packet_overhead(version, sequence, is_short, last_sample_count)
    if overhead + len(payload) > len(output):
        return Status.BUFFER_TOO_SMALL
    copy_array(output[overhead - PACKET_CHECKSUM_BYTES :], payload)
    offset = _write_uint(output, 0, header.tag, MESSAGE_TAG_BYTES)
    offset = _write_uint(output, offset, header.message_id, _count_message_id_bytes(version))
    offset = _write_uint(output, offset, header.blocks_per_packet, 1)
    offset = _write_varint(output, offset, PACKET_KIND_COUNT * sequence + kind)
    if is_short:
        offset = _write_uint(output, offset, -header.start_block % header.blocks_per_packet, 1)
    if header.is_parity or header.is_last:
        offset = _write_varint(output, offset, sample_count)
    if header.is_parity:
        offset = _write_uint(output, offset, header.digest, DIGEST_BYTES)
    offset += len(payload)
    checksum = compute_packet_checksum(identity, version, output[:offset])
    return _write_uint(output, offset, checksum, PACKET_CHECKSUM_BYTES)


@kernel
def count_message_blocks(sample_count: int, block_samples: int) -> int:
    """Return the blocks of a message of `sample_count`. An empty message counts as one block."""
    return max(-(-sample_count // block_samples), 1)


@kernel
def count_even_packets(sample_count: int, blocks_per_packet: int, block_samples: int) -> int:
    """Return the number of speech packets in an evenly split message of `sample_count`."""
    return -(-count_message_blocks(sample_count, block_samples) // blocks_per_packet)


@kernel
def count_short_packets(sample_count: int, blocks_per_packet: int, block_samples: int) -> int:
    """Return how many final packets of an evenly split message are one block short."""
    return -count_message_blocks(sample_count, block_samples) % blocks_per_packet


@kernel
def compute_even_boundary(
    sample_count: int, blocks_per_packet: int, block_samples: int, sequence: int
) -> int:
    """Return the first sample of packet `sequence` in an evenly split message.

    Past the last packet, the result is `sample_count`.
    """
    first_short = count_even_packets(sample_count, blocks_per_packet, block_samples)
    first_short -= count_short_packets(sample_count, blocks_per_packet, block_samples)
    start_block = sequence * blocks_per_packet - max(sequence - first_short, 0)
    return min(start_block * block_samples, sample_count)
