"""Packets as Python objects, and retransmission requests. docs/packet-format.md specifies both."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from vqspeech.container.checksums import compute_packet_checksum, has_packet_checksum
from vqspeech.container.constants import MESSAGE_ID_BYTES, MESSAGE_TAG_BYTES, PACKET_CHECKSUM_BYTES
from vqspeech.container.framing import PacketHeader
from vqspeech.container.packet_parsing import NO_MESSAGE_ID, parse_packet
from vqspeech.container.segment import Segment, StreamInfo

# The minimum holds one run of sequence numbers, at any position in a message.
MIN_REQUEST_BYTES, MAX_REQUEST_BYTES = 16, 65535

# This replaces the version in a request's checksum, so that a request never parses as a packet.
_REQUEST_VERSION = 0x81


@dataclass(frozen=True)
class Packet:
    """A segment of the message `tag`, whose packets nominally hold `blocks_per_packet` blocks.

    The final packets may hold one block fewer, and the last any number. Fewer than
    `blocks_per_packet` of those before the last are short. From version 3, `message_id`
    distinguishes messages that share a tag.
    """

    tag: int
    blocks_per_packet: int
    segment: Segment
    version: int = field(default=0, compare=False)
    message_id: bytes = b""

    @property
    def sequence(self) -> int:
        return -(-self.segment.start_block // self.blocks_per_packet)

    @property
    def short_packet_count(self) -> int:
        """The number of earlier packets that hold one block fewer than `blocks_per_packet`."""
        return -self.segment.start_block % self.blocks_per_packet


@dataclass(frozen=True)
class Parity:
    """An erasure-code packet, which can replace any one packet of a message.

    `sample_count` is the message's length, `sequence` continues the numbering of the speech
    packets, and `digest` is a checksum of all their payloads.
    """

    tag: int
    blocks_per_packet: int
    sequence: int
    sample_count: int
    digest: int
    symbols: bytes
    version: int = field(default=0, compare=False)
    message_id: bytes = b""


class _ThreadState(threading.local):
    """Each thread reuses a header, since creating one takes longer than parsing a packet."""

    def __init__(self) -> None:
        self.header = PacketHeader()


_thread_state = _ThreadState()


def unpack_packet(data: bytes, stream: StreamInfo) -> Packet | Parity | None:
    """Parse `data`, or return None if it is damaged or was encoded with another codebook."""
    header = _thread_state.header
    if not parse_packet(stream.identity, stream.block_samples, data, header):
        return None
    payload = data[header.payload_offset : header.payload_offset + header.payload_bytes]
    has_id = header.message_id != NO_MESSAGE_ID
    message_id = header.message_id.to_bytes(MESSAGE_ID_BYTES) if has_id else b""
    if header.is_parity:
        fields = header.sequence, header.sample_count, header.digest, payload
        return Parity(header.tag, header.blocks_per_packet, *fields, header.version, message_id)
    segment = Segment(
        header.start_block, header.sample_count, header.is_last, payload, header.blocks_before
    )
    return Packet(header.tag, header.blocks_per_packet, segment, header.version, message_id)


class RetransmissionRequest(NamedTuple):
    """A request for half-open runs of sequence numbers.

    `boundaries` is increasing, and alternates between the start and the end of a run. A final
    start without an end requests all remaining packets.
    """

    message_tag: int
    boundaries: Sequence[int]

    @classmethod
    def from_sequences(
        cls, message_tag: int, sequences: Iterable[int], open_run_start: int | None
    ) -> Self:
        """Request `sequences`, and all packets from `open_run_start` on unless that is None."""
        boundaries: set[int] = set() if open_run_start is None else {open_run_start}
        for sequence in sequences:
            boundaries ^= {sequence, sequence + 1}
        return cls(message_tag, sorted(boundaries))


def pack_request(request: RetransmissionRequest, identity: bytes, max_bytes: int) -> bytes:
    """Serialize as many of the earliest runs of `request` as fit in `max_bytes`."""
    codes = [_encode_elias_gamma(high - low) for low, high in pairwise([-1, *request.boundaries])]
    capacity_bits = 8 * (max_bytes - MESSAGE_TAG_BYTES - PACKET_CHECKSUM_BYTES)
    code_count = sum(length <= capacity_bits for length in accumulate(map(len, codes)))
    bits = "".join(codes if code_count == len(codes) else codes[: code_count - code_count % 2])
    runs = bytes(int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8))
    body = request.message_tag.to_bytes(MESSAGE_TAG_BYTES) + runs
    checksum = compute_packet_checksum(identity, _REQUEST_VERSION, body)
    return body + checksum.to_bytes(PACKET_CHECKSUM_BYTES)


def unpack_request(data: bytes, identity: bytes) -> RetransmissionRequest | None:
    """Parse `data`, or return None if it is not a valid request for the codebook `identity`."""
    if not MESSAGE_TAG_BYTES + PACKET_CHECKSUM_BYTES <= len(data) <= MAX_REQUEST_BYTES:
        return None
    if not has_packet_checksum(identity, _REQUEST_VERSION, data):
        return None
    body = data[:-PACKET_CHECKSUM_BYTES]
    bits, offset, boundaries = "".join(f"{byte:08b}" for byte in body[MESSAGE_TAG_BYTES:]), 0, [-1]
    while (leading_one := bits.find("1", offset)) >= 0:
        offset = 2 * leading_one - offset + 1
        if offset > len(bits):
            return None
        boundaries.append(boundaries[-1] + int(bits[leading_one:offset], 2))
    return RetransmissionRequest(int.from_bytes(body[:MESSAGE_TAG_BYTES]), boundaries[1:])


def _encode_elias_gamma(value: int) -> str:
    """Return the binary digits of `value`, preceded by one zero for each digit but the first."""
    return f"{value:0{2 * value.bit_length() - 1}b}"
