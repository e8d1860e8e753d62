"""The jitter buffers of one message, in front of the core's packet decoder.

One is driven by the arrival of packets, and the other by an audio device's clock.
"""

import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio import Resampler
from vqspeech.codebook import Codebook
from vqspeech.codec.decoder import GapTracker, Missing
from vqspeech.codec.playout import AccessUnit, Playout
from vqspeech.codec.reassembly import ReassemblyBuffer, get_stream_key, warn_of_ambiguity
from vqspeech.container.framing import set_packet_segment
from vqspeech.container.packet_format import Packet, Parity
from vqspeech.container.segment import Segment
from vqspeech.core.decoder_tables import build_decoder_tables
from vqspeech.core.limits import MAX_LEADING_LOST_PACKETS
from vqspeech.core.packet_decoder import (
    create_packet_decoder,
    flush_packet_decoder,
    queue_concealment,
    queue_packet,
    read_packet_samples,
    reset_packet_decoder,
)
from vqspeech.dsp.resampling import LowLatencyResampler

DEFAULT_REORDER_PACKETS = 4
# A history of decoded packets distinguishes a duplicate from a new message.
PACKET_HISTORY_SIZE = 256
# A message is live once this many consecutive packets have arrived at the interval of their audio,
# within this fraction of it.
_REAL_TIME_INTERVALS, _REAL_TIME_TOLERANCE = 2, 0.4
# Longer packets carry stored messages, whose link may have any pace.
_MAX_LIVE_PACKET_SECONDS = 0.5
# The time of a live message's gap has already passed, so concealing it all would only add delay.
_MAX_REAL_TIME_GAP_SECONDS = 0.4
_RESAMPLER_DELAY_MS = 10


class JitterBuffer(ABC):
    """The packets of one message in `buffer`, and the state of their decoder."""

    def __init__(self, buffer: ReassemblyBuffer) -> None:
        codebook, self.buffer = buffer.codebook, buffer
        self._tables, self._state = build_decoder_tables(codebook), create_packet_decoder(codebook)
        self._reset_decoder()
        self.block_seconds = codebook.config.block_seconds
        self.unit_seconds = buffer.blocks_per_packet * self.block_seconds
        self._may_be_live = self.unit_seconds <= _MAX_LIVE_PACKET_SECONDS
        self._next_sequence = 0
        self._has_warned = False

    @property
    def has_ended(self) -> bool:
        return self._gap_tracker.ended

    @abstractmethod
    def release_packets(self, max_pending: int | None) -> list[Float32]:
        """Pass on the packets that are ready, and return any samples that `push` should return."""

    @abstractmethod
    def flush(self) -> list[Float32]:
        """End the message, and return any samples that `Decoder.flush` should return."""

    def add_packet(self, codebook: Codebook, packet: Packet | Parity) -> None:
        self.buffer.add_packet(codebook, packet)

    def get_missing(self) -> Missing:
        blocks_per_packet = self.buffer.blocks_per_packet if self._next_sequence else None
        missing = self._gap_tracker.get_missing(blocks_per_packet)
        return replace(missing, ambiguous=self.buffer.is_ambiguous)

    def record_collision(self, codebook: Codebook, packet: Packet | Parity) -> None:
        """Mark the message as ambiguous if `packet`, of another message, has the same header."""
        buffer = self.buffer
        is_open = not (self.has_ended or buffer.has_collision)
        if is_open and get_stream_key(codebook, packet) == buffer.stream_key:
            buffer.has_collision = True
            warn_of_ambiguity(buffer.message_tag)

    def is_compatible(self, codebook: Codebook, packet: Packet | Parity) -> bool:
        """Return whether `packet` fits this message and is not older than the packet history."""
        is_recent = packet.sequence >= self._next_sequence - PACKET_HISTORY_SIZE
        return is_recent and self.buffer.is_compatible(codebook, packet)

    def drop_late_packet(self, packet: Packet | Parity) -> None:
        """Warn once if `packet`, which arrived after another message began, has undecoded audio."""
        is_undecoded = isinstance(packet, Packet) and packet.sequence >= self._next_sequence
        if is_undecoded and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the rest of message {packet.tag} is dropped, since another has begun: "
                "to decode both, create a Decoder for each tag",
                stacklevel=4,
            )

    def _reset_decoder(self) -> None:
        reset_packet_decoder(self._tables, self._state)
        self._state.header.blocks_per_packet = self.buffer.blocks_per_packet
        self._gap_tracker = GapTracker(self.buffer.codebook.config)

    def _decode_segment(self, segment: Segment, redundant_segment: Segment | None) -> Float32:
        """Return the samples of `segment`, and of the gap after the state's `end_block`.

        `redundant_segment` is the end of that gap, if `segment` has redundancy for it.
        """
        for each in filter(None, (redundant_segment, segment)):
            self._gap_tracker.add(each)
        fields = segment.start_block, segment.sample_count, segment.is_last, segment.blocks_before
        set_packet_segment(self._state.header, *fields)
        queue_packet(self._tables, self._state, segment.payload)
        return self._read_samples()

    def _read_samples(self) -> Float32:
        samples = np.empty(self._state.segment.pending_sample_count, np.float32)
        return samples[: read_packet_samples(self._tables, self._state, samples)]


class ArrivalDrivenBuffer(JitterBuffer):
    """Decodes packets in sequence order as they arrive, to samples at `sample_rate`.

    A gap's packet may be lost or reordered, and only the arrival times tell which. Waiting costs a
    stored message nothing, but stalls a live one, whose audio would then come in a burst.
    """

    def __init__(self, buffer: ReassemblyBuffer, sample_rate: int) -> None:
        super().__init__(buffer)
        self._resampler = Resampler(buffer.codebook.config.sample_rate, sample_rate)
        self._newest_sequence = max(buffer.packets, default=0)
        self._newest_arrival_time = time.monotonic()
        self._real_time_count = 0
        # For each recent packet, how far its sequence number was behind the newest.
        self._reorder_distances = deque([0], maxlen=PACKET_HISTORY_SIZE)

    def add_packet(self, codebook: Codebook, packet: Packet | Parity) -> None:
        is_new = isinstance(packet, Packet) and not self.buffer.has_packet(codebook, packet)
        super().add_packet(codebook, packet)
        if is_new:
            self._record_arrival(packet.sequence)

    def release_packets(self, max_pending: int | None) -> list[Float32]:
        """Decode packets in order, skipping a gap only while over `max_pending` wait behind it."""
        is_live = max_pending is None and self._real_time_count >= _REAL_TIME_INTERVALS
        if max_pending is None:
            max_pending = DEFAULT_REORDER_PACKETS
        if is_live:
            max_pending = min(max(self._reorder_distances), max_pending)
        packets, redundant_segments = self.buffer.packets, self.buffer.redundant_segments
        pending = sorted((each for each in packets if each >= self._next_sequence), reverse=True)
        chunks = []
        while pending:
            sequence = pending[-1]
            redundant = redundant_segments.get(sequence - 1)
            redundant = redundant if sequence > self._next_sequence else None
            has_gap = sequence - bool(redundant) > self._next_sequence
            if (
                has_gap
                and len(pending) <= max_pending
                and not self._is_late_join(sequence, max_pending)
            ):
                break
            segment = packets[pending.pop()].segment
            if is_live:
                max_gap_blocks = round(_MAX_REAL_TIME_GAP_SECONDS / self.block_seconds)
                min_end_block = (redundant or segment).start_block - max_gap_blocks
                self._state.end_block = max(self._state.end_block, min_end_block)
            chunks.append(self._resampler.push(self._decode_segment(segment, redundant)))
            self._next_sequence = sequence + 1
        self.buffer.discard_before(self._next_sequence - PACKET_HISTORY_SIZE)
        return [*chunks, self._resampler.flush()] if self.has_ended else chunks

    def flush(self) -> list[Float32]:
        chunks = self.release_packets(0)
        flush_packet_decoder(self._tables, self._state)
        return [*chunks, self._resampler.push(self._read_samples()), self._resampler.flush()]

    def _is_late_join(self, sequence: int, max_pending: int) -> bool:
        """Return whether the earliest packet, `sequence`, is where a late listener should start.

        It needs a successor, since a single packet may have overtaken the start of the message.
        """
        is_distant = sequence > max(max_pending, MAX_LEADING_LOST_PACKETS)
        return self._next_sequence == 0 and is_distant and sequence + 1 in self.buffer.packets

    def _record_arrival(self, sequence: int) -> None:
        step = sequence - self._newest_sequence
        self._reorder_distances.append(max(-step, 0))
        if step <= 0:
            return
        now = time.monotonic()
        pace = (now - self._newest_arrival_time) / (step * self.unit_seconds)
        self._newest_sequence, self._newest_arrival_time = sequence, now
        if abs(pace - 1) < _REAL_TIME_TOLERANCE and self._may_be_live:
            self._real_time_count += 1
        elif self._real_time_count < _REAL_TIME_INTERVALS:
            self._real_time_count = 0


class ClockDrivenBuffer(JitterBuffer):
    """Passes each packet to a new stream of `playout`, and is that stream's `AccessUnitDecoder`.

    The methods of that protocol run on the reader's thread, and only they use the decoder's state.
    """

    def __init__(self, buffer: ReassemblyBuffer, playout: Playout) -> None:
        super().__init__(buffer)
        self._playout, self._released_sequences = playout, set[int]()
        self._surplus = np.zeros(0, np.float32)
        rate = self._tables.sample_rate
        self._resampler = LowLatencyResampler(rate, playout.sample_rate, _RESAMPLER_DELAY_MS)
        # With its delay filled, the resampler outputs the duration of each input.
        self._resampler.push(np.zeros(round(_RESAMPLER_DELAY_MS * rate / 1000), np.float32))
        self._load_kernels()
        self._stream = playout.open_stream(self, is_live=self._may_be_live)

    @property
    def has_ended(self) -> bool:
        return self._gap_tracker.ended and self._stream.is_finished

    def release_packets(self, max_pending: int | None) -> list[Float32]:
        buffer, config = self.buffer, self.buffer.codebook.config
        for sequence in sorted(buffer.packets.keys() - self._released_sequences):
            segment = buffer.packets[sequence].segment
            end = segment.start_block + max(config.count_blocks(segment.sample_count), 1)
            unit = AccessUnit(segment.start_block, end, (segment, None), segment.is_last)
            if redundant := buffer.redundant_segments.get(sequence - 1):
                start, content = redundant.start_block, (segment, redundant)
                recovered = unit._replace(start=start, content=content, is_recovered=True)
                self._playout.add_unit(recovered)
            self._playout.add_unit(unit)
            self._next_sequence = max(self._next_sequence, sequence + 1)
        buffer.discard_before(self._next_sequence - PACKET_HISTORY_SIZE)
        self._released_sequences = set(buffer.packets)
        return []

    def flush(self) -> list[Float32]:
        # The playout ends the stream, when it opens another or when its input ends.
        return []

    def decode_unit(self, unit: AccessUnit) -> Float32:
        # The playout has already concealed or skipped any gap.
        self._state.end_block = unit.start
        samples = self._decode_segment(*unit.content)
        if unit.is_last:
            self._surplus = np.append(self._surplus, samples)
            return self.drain_samples()
        return self._output_blocks(samples, unit.end - unit.start)

    def conceal_block(self) -> Float32:
        queue_concealment(self._tables, self._state, 1)
        return self._output_blocks(self._read_samples(), 1)

    def drain_samples(self) -> Float32:
        flush_packet_decoder(self._tables, self._state)
        samples, self._surplus = np.append(self._surplus, self._read_samples()), self._surplus[:0]
        return self._resampler.push(samples, is_last=True)

    def _output_blocks(self, samples: Float32, block_count: int) -> Float32:
        """Append the decoded `samples`, and return exactly `block_count` blocks, resampled.

        Leading silence takes the place of the samples that the decoder withholds for look-ahead.
        """
        count = block_count * self._tables.block_samples
        padding = np.zeros(max(count - len(self._surplus) - len(samples), 0), np.float32)
        samples = np.concatenate([padding, self._surplus, samples])
        self._surplus = samples[count:]
        return self._resampler.push(samples[:count])

    def _load_kernels(self) -> None:
        """Run each kernel once, since loading one is too slow for an audio callback."""
        self._decode_segment(Segment(0, 0, False, b""), None)
        queue_concealment(self._tables, self._state, 0)
        flush_packet_decoder(self._tables, self._state)
        self._reset_decoder()
