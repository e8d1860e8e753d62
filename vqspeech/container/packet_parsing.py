"""The kernels that parse packets of versions 1 to 3, as specified in docs/packet-format.md."""

from vqspeech.arrays import UInt8_1D
from vqspeech.container.checksums import has_packet_checksum, read_uint
from vqspeech.container.constants import (
    DIGEST_BYTES,
    LAST_PACKET_FLAG,
    MAX_PACKET_BYTES,
    MAX_PACKETS,
    MAX_PACKETS_WITH_PARITY,
    MAX_VARINT_BYTES,
    MESSAGE_ID_BYTES,
    MESSAGE_TAG_BYTES,
    OVERLAP_PACKET_FLAG,
    PACKET_CHECKSUM_BYTES,
    PACKET_KIND_COUNT,
    PARITY_KIND,
    SHORT_PACKET_FLAG,
)
from vqspeech.container.framing import (
    MESSAGE_ID_PACKET_VERSION,
    PacketHeader,
    count_even_packets,
    count_short_packets,
)
from vqspeech.kernels import inline, kernel

NO_MESSAGE_ID = -1
# The version is not transmitted, so each is tried in this order until the checksum matches.
_VERSIONS = (2, 3, 1)

_V1_POSITION_OFFSET, _V1_POSITION_BYTES = 2, 3
# In version 1, the last packet has the message length in place of its sequence number, which
# follows from the length. A longer message (17 minutes at 8 kHz) ends in a long form with both.
_V1_LENGTH_FLAG, _V1_LONG_END_FLAG = 1 << 23, 1 << 22
_V1_LONG_END_BYTES = 3


@kernel
def parse_packet(
    identity: UInt8_1D, block_samples: int, data: UInt8_1D, header: PacketHeader
) -> bool:
    """Parse `data`, or return False if it is damaged or is not of the codebook `identity`."""
    if len(data) > MAX_PACKET_BYTES or block_samples < 1:
        return False
    for version in _VERSIONS:
        if has_packet_checksum(identity, version, data):
            body = data[: len(data) - PACKET_CHECKSUM_BYTES]
            header.version, header.message_id = version, NO_MESSAGE_ID
            header.is_parity = header.is_last = False
            header.start_block = header.blocks_before = header.digest = 0
            if version == 1:
                is_valid = _parse_v1_body(body, block_samples, header)
            else:
                is_valid = _parse_v2_body(body, block_samples, header)
            header.payload_bytes = len(body) - header.payload_offset
            if is_valid and header.payload_bytes >= 0:
                return True
    return False


@kernel
def _parse_v1_body(body: UInt8_1D, block_samples: int, header: PacketHeader) -> bool:
    header.tag, header.blocks_per_packet = read_uint(body, 0, 1), read_uint(body, 1, 1)
    if header.blocks_per_packet == 0:
        return False
    packet_samples = header.blocks_per_packet * block_samples
    position = read_uint(body, _V1_POSITION_OFFSET, _V1_POSITION_BYTES)
    header.payload_offset = _V1_POSITION_OFFSET + _V1_POSITION_BYTES
    if position & _V1_LENGTH_FLAG:
        end_sample = position - _V1_LENGTH_FLAG
        header.sequence = max(end_sample - 1, 0) // packet_samples
        header.sample_count = end_sample - header.sequence * packet_samples
    elif position & _V1_LONG_END_FLAG:
        header.sequence = position - _V1_LONG_END_FLAG
        header.sample_count = read_uint(body, header.payload_offset, _V1_LONG_END_BYTES)
        header.payload_offset += _V1_LONG_END_BYTES
    else:
        header.sequence, header.sample_count = position, packet_samples
    header.is_last = position >= _V1_LONG_END_FLAG
    header.start_block = header.sequence * header.blocks_per_packet
    return header.sample_count <= packet_samples


@kernel
def _parse_v2_body(body: UInt8_1D, block_samples: int, header: PacketHeader) -> bool:
    """Parse version 2, or version 3, which only adds the message ID."""
    header.payload_offset = 0
    header.tag = _take_uint(body, header, MESSAGE_TAG_BYTES)
    if header.version == MESSAGE_ID_PACKET_VERSION:
        header.message_id = _take_uint(body, header, MESSAGE_ID_BYTES)
    header.blocks_per_packet = _take_uint(body, header, 1)
    position = _take_varint(body, header)
    header.sequence, kind = position // PACKET_KIND_COUNT, position % PACKET_KIND_COUNT
    if header.blocks_per_packet == 0 or header.sequence >= MAX_PACKETS or kind > PARITY_KIND:
        return False
    if kind == PARITY_KIND:
        return _parse_parity_fields(body, block_samples, header)
    return _parse_speech_fields(body, block_samples, kind, header)


@inline
def _parse_parity_fields(body: UInt8_1D, block_samples: int, header: PacketHeader) -> bool:
    header.is_parity = True
    header.sample_count = _take_varint(body, header)
    header.digest = _take_uint(body, header, DIGEST_BYTES)
    count = count_even_packets(header.sample_count, header.blocks_per_packet, block_samples)
    short_count = count_short_packets(header.sample_count, header.blocks_per_packet, block_samples)
    has_complete_symbols = (len(body) - header.payload_offset) % 2 == 0
    return has_complete_symbols and short_count < count <= header.sequence < MAX_PACKETS_WITH_PARITY


@inline
def _parse_speech_fields(
    body: UInt8_1D, block_samples: int, kind: int, header: PacketHeader
) -> bool:
    max_blocks, short_count = header.blocks_per_packet, 0
    if kind & SHORT_PACKET_FLAG:
        max_blocks, short_count = max_blocks - 1, _take_uint(body, header, 1)
    max_samples = max_blocks * block_samples
    header.is_last = kind & LAST_PACKET_FLAG != 0
    header.sample_count = _take_varint(body, header) if header.is_last else max_samples
    header.start_block = header.sequence * header.blocks_per_packet - short_count
    header.blocks_before = header.blocks_per_packet if kind & OVERLAP_PACKET_FLAG else 0
    is_only_packet = header.is_last and header.sequence == 0
    return (
        short_count <= header.sequence
        and header.blocks_before <= header.start_block
        and header.sample_count <= max_samples
        and (header.sample_count > short_count * block_samples or is_only_packet)
    )


@inline
def _take_uint(body: UInt8_1D, header: PacketHeader, byte_count: int) -> int:
    """Return the integer at `header.payload_offset`, and advance that, even past the end."""
    header.payload_offset += byte_count
    return read_uint(body, header.payload_offset - byte_count, byte_count)


@kernel
def _take_varint(body: UInt8_1D, header: PacketHeader) -> int:
    """Return the next LEB128 integer. One that is too long moves the offset past the end."""
    value = 0
    for index in range(MAX_VARINT_BYTES):
        byte = _take_uint(body, header, 1)
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value
    header.payload_offset = len(body) + 1
    return 0
