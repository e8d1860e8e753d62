"""Reassembly of one message from its packets, with FEC recovery and retransmission requests."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from vqspeech.codebook import Codebook, CodebookSource
from vqspeech.codec.arguments import check_bytes, get_candidate_codebooks, get_stream_info
from vqspeech.codec.decoder import GapTracker, Missing
from vqspeech.container.fec import recover_packets
from vqspeech.container.framing import count_even_packets, count_short_packets
from vqspeech.container.packet_format import (
    MAX_REQUEST_BYTES,
    MIN_REQUEST_BYTES,
    Packet,
    Parity,
    RetransmissionRequest,
    pack_request,
    unpack_packet,
    unpack_request,
)
from vqspeech.container.segment import Segment
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer

_TAG_COLLISION_ERROR = (
    "the packets belong to two messages with the same tag: give each message its own tag"
)


class _MessageBounds(NamedTuple):
    """The inclusive (min, max) of three properties of a message, which each packet narrows."""

    packet_count: tuple[float, float] = (0, math.inf)
    first_short_sequence: tuple[float, float] = (0, math.inf)
    max_payload_bytes: tuple[float, float] = (0, math.inf)


def try_parse_packet(
    data: bytes, candidates: Sequence[Codebook]
) -> tuple[Codebook, Packet | Parity] | None:
    """Return the codebook and the packet in `data`, or None if no candidate's checksum matches."""
    for codebook in candidates:
        if packet := unpack_packet(data, get_stream_info(codebook)):
            return codebook, packet
    return None


def parse_packet(data: bytes, candidates: Sequence[Codebook]) -> tuple[Codebook, Packet | Parity]:
    """Return the codebook and the packet in `data`, or raise `VQSpeechError`."""
    if (parsed := try_parse_packet(data, candidates)) is None:
        raise VQSpeechError(
            "the packet is damaged, or was made with another codebook or a newer format: "
            "drop it, or pass the sender's codebook"
        )
    return parsed


def check_packet_list(packets: Iterable[bytes]) -> list[bytes]:
    """Return `packets` as a list of bytes, or raise if it is not an iterable of bytes objects."""
    if isinstance(packets, bytes | bytearray | memoryview) or not isinstance(packets, Iterable):
        raise VQSpeechError(f"packets must be a list of bytes, not {type(packets).__name__}")
    return [check_bytes(data, "a packet") for data in packets]


def get_stream_key(codebook: Codebook, packet: Packet | Parity) -> Hashable:
    """Return the header fields that are equal in all packets of one message."""
    return codebook, packet.version, packet.tag, packet.message_id, packet.blocks_per_packet


def warn_of_ambiguity(message_tag: int) -> None:
    warnings.warn(
        f"two messages have tag {message_tag} and their packets cannot be distinguished, so the "
        "audio may contain parts of both: give each message its own tag",
        stacklevel=4,
    )


class ReassemblyBuffer:
    """The received and the recovered packets of one message, keyed by sequence number."""

    def __init__(self, codebook: Codebook, first_packet: Packet | Parity) -> None:
        self.codebook = codebook
        self.message_tag = first_packet.tag
        self.blocks_per_packet = first_packet.blocks_per_packet
        self.stream_key = get_stream_key(codebook, first_packet)
        self.packets: dict[int, Packet] = {}
        self.parity: dict[int, Parity] = {}
        # These stand in for missing packets, and come from the redundancy in the next packet.
        self.redundant_segments: dict[int, Segment] = {}
        # A receiver sets this when it sees another message that could own some of these packets.
        self.has_collision = False
        self._bounds = _MessageBounds()
        self.add_packet(codebook, first_packet)

    @property
    def packet_count(self) -> int | None:
        """The number of speech packets, or None until the last packet or any parity arrives."""
        min_count, max_count = self._bounds.packet_count
        return int(min_count) if min_count == max_count else None

    @property
    def is_filled(self) -> bool:
        """Whether every sequence number has a packet or a redundant segment."""
        return len(self.packets) + len(self.redundant_segments) == self.packet_count

    @property
    def is_verified(self) -> bool:
        """Whether the digest in a parity packet has confirmed all the payloads."""
        return bool(self.parity) and len(self.packets) == self.packet_count

    @property
    def is_ambiguous(self) -> bool:
        return self.has_collision and not self.is_verified

    @property
    def is_complete(self) -> bool:
        return self.is_filled and not self.is_ambiguous

    def has_packet(self, codebook: Codebook, packet: Packet | Parity) -> bool:
        """Return whether `packet` is a duplicate of a buffered packet."""
        buffered = self.parity if isinstance(packet, Parity) else self.packets
        return codebook is self.codebook and buffered.get(packet.sequence) == packet

    def is_compatible(self, codebook: Codebook, packet: Packet | Parity) -> bool:
        """Return whether the framing of `packet` is consistent with all buffered packets."""
        if get_stream_key(codebook, packet) != self.stream_key:
            return False
        if any(low > high for low, high in self._intersect_bounds(packet)):
            return False
        if isinstance(packet, Packet):
            return packet == self.packets.get(packet.sequence, packet)
        if packet != self.parity.get(packet.sequence, packet):
            return False
        return _get_parity_key(packet) == _get_parity_key(next(iter(self.parity.values()), packet))

    def add_packet(self, codebook: Codebook, packet: Packet | Parity) -> None:
        """Buffer `packet`, and any packets that parity can now recover.

        A packet of another message raises `VQSpeechError` and leaves the buffer unchanged.
        """
        if packet.tag != self.message_tag:
            low, high = sorted((packet.tag, self.message_tag))
            raise VQSpeechError(
                f"the packets have mixed tags, {low} and {high}: select one message by its tag"
            )
        if not self.is_compatible(codebook, packet):
            raise VQSpeechError(_TAG_COLLISION_ERROR)
        if self.has_packet(codebook, packet):
            return
        bounds = self._intersect_bounds(packet)
        for each in (packet, *self._recover_packets(packet, bounds.packet_count[1])):
            self._store_packet(each)
        self._bounds = bounds

    def discard_before(self, sequence: int) -> None:
        """Free the speech packets and redundant segments numbered below `sequence`."""
        for buffered in (self.packets, self.redundant_segments):
            for key in [each for each in buffered if each < sequence]:
                del buffered[key]

    def get_segments(self) -> dict[int, Segment]:
        """Return the primary segment, or else the redundant one, of each sequence in order."""
        primary_segments = {sequence: packet.segment for sequence, packet in self.packets.items()}
        return dict(sorted((primary_segments | self.redundant_segments).items()))

    def get_missing(self) -> Missing:
        """Return the gaps between the buffered segments."""
        tracker = GapTracker(get_stream_info(self.codebook))
        for segment in self.get_segments().values():
            tracker.add(segment)
        has_segments = tracker.end_sample or tracker.ended
        missing = tracker.get_missing(self.blocks_per_packet if has_segments else None)
        return replace(missing, ambiguous=self.is_ambiguous)

    def create_request(self, max_bytes: int) -> bytes:
        """Return a request of at most `max_bytes` for the fewest packets that fill all gaps."""
        limits = MIN_REQUEST_BYTES, MAX_REQUEST_BYTES
        max_bytes = check_integer("max_bytes", max_bytes, *limits, "bytes")
        segments, packet_count = self.get_segments(), self.packet_count
        end = max(segments) + 1 if packet_count is None else packet_count
        missing = [sequence for sequence in range(end) if sequence not in segments]
        # Each buffered parity packet replaces any one missing packet.
        required = missing[: max(len(missing) - len(self.parity), 0)]
        if self.is_ambiguous and self.is_filled:
            # An empty request would acknowledge the message.
            required = [0]
        open_run_start = end if packet_count is None else None
        request = RetransmissionRequest.from_sequences(self.message_tag, required, open_run_start)
        return pack_request(request, self.codebook.identity, max_bytes)

    def _intersect_bounds(self, packet: Packet | Parity) -> _MessageBounds:
        pairs = zip(self._bounds, self._infer_bounds(packet), strict=True)
        return _MessageBounds(*[(max(old[0], new[0]), min(old[1], new[1])) for old, new in pairs])

    def _infer_bounds(self, packet: Packet | Parity) -> _MessageBounds:
        """Return the bounds that `packet` alone implies for its message."""
        block_samples = self.codebook.config.block_samples
        if isinstance(packet, Parity):
            split = packet.sample_count, packet.blocks_per_packet, block_samples
            count, short_count = count_even_packets(*split), count_short_packets(*split)
            first_short = count - short_count
            return _MessageBounds(
                (count, count), (first_short, first_short), (0, len(packet.symbols))
            )
        segment, sequence = packet.segment, packet.sequence
        count_bounds = (sequence + 1, sequence + 1) if segment.is_last else (sequence + 2, math.inf)
        is_full = segment.sample_count == packet.blocks_per_packet * block_samples
        short_bounds = (sequence + is_full, math.inf)
        if packet.short_packet_count or not (is_full or segment.is_last):
            first_short = sequence - packet.short_packet_count
            short_bounds = (first_short, first_short)
        return _MessageBounds(count_bounds, short_bounds, (len(segment.payload), math.inf))

    def _recover_packets(self, new_packet: Packet | Parity, packet_count: float) -> list[Packet]:
        """Return the packets that parity recovers once `new_packet` is added.

        The first time that there are enough packets, this also verifies the digest.
        """
        has_parity = isinstance(new_packet, Parity) or self.parity
        has_enough_packets = len(self.packets) + len(self.parity) + 1 >= packet_count
        was_verified = bool(self.parity) and len(self.packets) == packet_count
        if was_verified or not (has_enough_packets and has_parity):
            return []
        received = [*self.packets.values(), *self.parity.values(), new_packet]
        recovered = recover_packets(
            [each for each in received if isinstance(each, Packet)],
            [each for each in received if isinstance(each, Parity)],
            self.codebook.config.block_samples,
            self.codebook.payload_model.get_min_bytes,
        )
        if recovered is None:
            raise VQSpeechError(_TAG_COLLISION_ERROR)
        return recovered

    def _store_packet(self, packet: Packet | Parity) -> None:
        if isinstance(packet, Parity):
            self.parity[packet.sequence] = packet
            return
        sequence, segment, config = packet.sequence, packet.segment, self.codebook.config
        self.packets[sequence] = packet
        self.redundant_segments.pop(sequence, None)
        if segment.blocks_before and sequence - 1 not in self.packets:
            self.redundant_segments[sequence - 1] = replace(
                segment,
                start_block=segment.start_block - segment.blocks_before,
                sample_count=segment.blocks_before * config.block_samples,
                is_last=False,
                blocks_before=0,
                blocks_after=config.count_blocks(segment.sample_count),
            )


def _get_parity_key(parity: Parity) -> tuple[int, int, int]:
    """Return the fields that are equal in all parity packets of one message."""
    return parity.sample_count, parity.digest, len(parity.symbols)


def packets_to_resend(
    packets: Iterable[bytes], request: bytes, *, codebook: CodebookSource = None
) -> list[bytes]:
    """Return the `packets` that a receiver's `request` lists, which is none for a complete message.

    `packets` may belong to many messages. If `request` is not a valid request for one of them, this
    raises `VQSpeechError`.

        for packet in packets_to_resend(sent, link.receive()):
            link.send(packet)
    """
    request, candidates = check_bytes(request, "a request"), get_candidate_codebooks(codebook)
    for candidate in candidates:
        if parsed_request := unpack_request(request, candidate.identity):
            break
    else:
        raise VQSpeechError(
            "the request is damaged, or is for another codebook's packets: drop it, or pass "
            "the packets' codebook"
        )
    message_tag, boundaries = parsed_request.message_tag, parsed_request.boundaries
    speech_packets = [
        (parsed[1].sequence, data)
        for data in check_packet_list(packets)
        if (parsed := try_parse_packet(data, (candidate,)))
        and isinstance(parsed[1], Packet)
        and parsed[1].tag == message_tag
    ]
    if not speech_packets:
        raise VQSpeechError(
            f"the request is for message {message_tag}, which is not among the packets"
        )
    return [data for sequence, data in speech_packets if bisect_right(boundaries, sequence) % 2]
