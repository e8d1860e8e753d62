"""Demultiplexing of packets into messages, with tag collision detection and bounded memory."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import suppress

from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook, CodebookSource
from vqspeech.codec.arguments import check_bytes, get_candidate_codebooks
from vqspeech.codec.decoder import Missing
from vqspeech.codec.packet_decoding import decode_message, stream_message
from vqspeech.codec.reassembly import ReassemblyBuffer, get_stream_key, try_parse_packet
from vqspeech.container.packet_format import Packet, Parity
from vqspeech.core.limits import DEFAULT_PACKET_BYTES
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer

# This holds about 12 hours of speech at the default packet size and bit rate.
DEFAULT_MAX_BYTES = 1 << 25
_MAX_BYTES_RANGE = 1 << 16, 1 << 60
# These slightly overestimate the Python objects of a packet, apart from its data, and of a message.
_PACKET_OVERHEAD_BYTES, _MESSAGE_OVERHEAD_BYTES = 800, 2000
# A packet is compared with at most this many of the latest messages that have its tag.
_MAX_CANDIDATE_MESSAGES = 32


class Received:
    """The packets received for one message. Its `Inbox` adds to them as more arrive."""

    def __init__(self, buffer: ReassemblyBuffer, sender: Hashable) -> None:
        self._buffer, self.sender, self.tag = buffer, sender, buffer.message_tag
        self._memory_bytes = 0
        self._last_sequence = -1
        self._is_in_order = True
        # These are the index of its latest push, and the number of consecutive pushes up to that.
        self._last_push_index = self._run_length = 0

    def __repr__(self) -> str:
        return f"<Received message {self.tag}, {'whole' if self.whole else 'partial'}>"

    @property
    def whole(self) -> bool:
        """Whether the message is complete: it has no gap and is not ambiguous."""
        return self._buffer.is_complete

    @property
    def missing(self) -> Missing:
        """The gaps in the message, as `missing_spans` reports them."""
        return self._buffer.get_missing()

    def request(self, max_bytes: int = DEFAULT_PACKET_BYTES) -> bytes:
        """Return a retransmission request for the sender's `packets_to_resend`.

        The request for a complete message lists no packets. If the missing packets do not all fit
        in `max_bytes`, it lists the earliest.
        """
        return self._buffer.create_request(max_bytes)

    def decode(
        self, *, sample_rate: int | None = None, threads: int | None = None
    ) -> tuple[Float32, int]:
        """Return mono float32 samples and their rate, as `decode_packets` does."""
        return decode_message(self._buffer, sample_rate, threads)

    def stream(
        self, *, sample_rate: int | None = None, threads: int | None = None
    ) -> tuple[Iterator[Float32], int]:
        """Return the samples of `decode` as lazily decoded chunks, and their rate."""
        return stream_message(self._buffer, sample_rate, threads)[:2]


class Inbox:
    """Reassembles messages from packets in any order, ignoring duplicates and unrelated bytes.

    It uses at most about `max_bytes` of memory. Above that it evicts messages, the least recently
    updated first: taken ones, then partial ones, then complete ones. The last two cause a warning.
    `foreign` counts the pushes that were not valid packets.

    A message whose packets may belong to another with the same tag is never whole: see
    `Missing.ambiguous`. Pass `ordered=False` if packets are not pushed in order of arrival, as
    with files, so that the order is not used as evidence of where a message ends.

        inbox = Inbox()
        for data in link:
            if message := inbox.push(data):
                play(*inbox.take(message).decode())
    """

    def __init__(
        self,
        *,
        codebook: CodebookSource = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
        ordered: bool = True,
    ) -> None:
        self._codebooks = get_candidate_codebooks(codebook)
        self._max_bytes = check_integer("max_bytes", max_bytes, *_MAX_BYTES_RANGE, "bytes")
        self._by_sender_and_tag: dict[tuple[Hashable, int], list[Received]] = {}
        # These are ordered sets, each with its least recently updated message first.
        self._taken: dict[Received, None] = {}
        self._partial: dict[Received, None] = {}
        self._complete: dict[Received, None] = {}
        self._is_ordered = ordered
        self._memory_bytes = self._push_count = self.foreign = 0

    @property
    def whole(self) -> list[Received]:
        """The complete messages that have not been taken."""
        return list(self._complete)

    @property
    def partial(self) -> list[Received]:
        """The incomplete messages that have not been taken, the least recently updated first."""
        return list(self._partial)

    def push(self, data: bytes, sender: Hashable = None) -> Received | None:
        """Add any received bytes, and return the message that they complete, or None.

        Pass `sender` if the link identifies one: packets from two senders are never combined.
        """
        data = check_bytes(data, "a packet")
        parsed = try_parse_packet(data, self._codebooks)
        if parsed is None or not self._is_within_capacity(parsed[1]):
            self.foreign += 1
            return None
        packet = parsed[1]
        same_tag = self._by_sender_and_tag.setdefault((sender, packet.tag), [])
        recent = same_tag[: -_MAX_CANDIDATE_MESSAGES - 1 : -1]
        if any(each._buffer.has_packet(*parsed) for each in recent):
            return None
        stream_key = get_stream_key(*parsed)
        candidates = [each for each in recent if each._buffer.stream_key == stream_key]
        candidates.sort(key=lambda each: _rank_candidate(each, packet))
        previously_complete = [each for each in candidates if each.whole]
        open_candidates = list(filter(self._is_open, candidates))
        received = next((each for each in candidates if _try_add_packet(each, *parsed)), None)
        if received is None:
            received = Received(ReassemblyBuffer(*parsed), sender)
            same_tag.append(received)
            # Packets that were assigned before this message appeared may be its own.
            colliding = [each for each in open_candidates if _has_compatible_packet(each, received)]
        elif received in open_candidates or isinstance(packet, Parity):
            colliding = [each for each in open_candidates if each._buffer.is_compatible(*parsed)]
        else:
            # A closed message has reopened, so newer ones may hold its retransmissions.
            colliding = [each for each in candidates if each not in self._taken]
        if set(colliding) - {received}:
            for each in (received, *colliding):
                self._record_collision(each)
        self._record_arrival(received, packet.sequence)
        was_complete = received in previously_complete and received.whole
        if not was_complete:
            self._move_message(received, self._complete if received.whole else self._partial)
        self._account_memory(received, len(data))
        return received if received.whole and not was_complete else None

    def take(self, message: Received) -> Received:
        """Remove `message` from `whole` or `partial`, and return it.

        Its duplicates are still ignored. A partial message is listed again if a new packet arrives.
        """
        if message in self._complete or message in self._partial:
            self._move_message(message, self._taken)
        return message

    def _is_open(self, received: Received) -> bool:
        """Return whether the packets of `received` may be interleaved with a new message's."""
        buffer = received._buffer
        ended_in_order = self._is_ordered and received._is_in_order and buffer.is_filled
        return not (received in self._taken or buffer.is_verified or ended_in_order)

    def _record_collision(self, received: Received) -> None:
        received._buffer.has_collision = True
        if received in self._complete and not received.whole:
            self._move_message(received, self._partial)

    def _record_arrival(self, received: Received, sequence: int) -> None:
        follows_own_packet = received._last_push_index == self._push_count
        self._push_count += 1
        received._run_length = received._run_length + 1 if follows_own_packet else 1
        received._is_in_order &= sequence > received._last_sequence
        received._last_sequence, received._last_push_index = sequence, self._push_count

    def _is_within_capacity(self, packet: Packet | Parity) -> bool:
        """Return whether the message of `packet` could fit, which also bounds its list of gaps."""
        return packet.sequence * _PACKET_OVERHEAD_BYTES < self._max_bytes

    def _move_message(self, received: Received, target: dict[Received, None]) -> None:
        for each in (self._taken, self._partial, self._complete):
            each.pop(received, None)
        target[received] = None

    def _account_memory(self, received: Received, packet_bytes: int) -> None:
        """Count a new packet of `received`, and evict messages until the total fits `max_bytes`."""
        # Each buffered packet lets parity recover at most one more, so reserve that memory now.
        added_bytes = (packet_bytes + _PACKET_OVERHEAD_BYTES) * (
            2 if received._buffer.parity else 1
        )
        added_bytes += 0 if received._memory_bytes else _MESSAGE_OVERHEAD_BYTES
        received._memory_bytes += added_bytes
        self._memory_bytes += added_bytes
        while self._memory_bytes > self._max_bytes:
            self._evict_message()

    def _evict_message(self) -> None:
        queue = self._taken or self._partial or self._complete
        oldest = next(iter(queue))
        del queue[oldest]
        key = oldest.sender, oldest.tag
        self._by_sender_and_tag[key].remove(oldest)
        if not self._by_sender_and_tag[key]:
            del self._by_sender_and_tag[key]
        self._memory_bytes -= oldest._memory_bytes
        if queue is not self._taken:
            state = "whole" if queue is self._complete else "partial"
            warnings.warn(
                f"the inbox is full, so a {state} message is dropped: call `take` on messages "
                "sooner, or increase `max_bytes`",
                stacklevel=4,
            )


def _rank_candidate(received: Received, packet: Packet | Parity) -> tuple[bool, int]:
    """Return a sort key that puts the most likely owner of `packet` first.

    That is a message whose sequence `packet` continues: the latest if its packets arrive in a
    burst, or else the least recently updated, since interleaved messages alternate.
    """
    is_next_packet = packet.sequence == received._last_sequence + 1
    is_interleaved = is_next_packet and received._run_length == 1
    return not is_next_packet, received._last_push_index * (1 if is_interleaved else -1)


def _has_compatible_packet(source: Received, target: Received) -> bool:
    """Return whether any speech packet of `source` could also belong to `target`."""
    buffer, packets = target._buffer, source._buffer.packets.values()
    return any(buffer.is_compatible(buffer.codebook, packet) for packet in packets)


def _try_add_packet(received: Received, codebook: Codebook, packet: Packet | Parity) -> bool:
    """Add `packet` to `received` if it can belong to it, and return whether it was added."""
    with suppress(VQSpeechError):
        received._buffer.add_packet(codebook, packet)
        return True
    return False
