"""Live decoding of packets: their assignment to messages, each of which has a jitter buffer."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio import check_sample_rate
from vqspeech.codebook import Codebook, CodebookSource
from vqspeech.codec.arguments import check_bytes, get_candidate_codebooks
from vqspeech.codec.decoder import Missing
from vqspeech.codec.jitter_buffer import ArrivalDrivenBuffer, ClockDrivenBuffer, JitterBuffer
from vqspeech.codec.message_tags import check_message_tag
from vqspeech.codec.playout import Playout, PlayoutStatistics, check_read_size
from vqspeech.codec.reassembly import ReassemblyBuffer, parse_packet
from vqspeech.container.packet_format import Packet, Parity
from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import StateLock, resolve_thread_count
from vqspeech.utils.validation import check_integer

MAX_REORDER_PACKETS = 1 << 16
# A history of messages distinguishes a duplicate from a new message.
MESSAGE_HISTORY_SIZE = 8


class Decoder:
    """Decodes packets to mono float32 samples at `sample_rate`, for `read` or as they arrive.

    An audio device calls `read`, while another thread pushes the packets:

        decoder = Decoder(sample_rate=48000)
        speaker.start(callback=decoder.read)
        for packet in link:
            decoder.push(packet)

    Until the first `read`, `push` returns the samples instead:

        decoder = Decoder()
        for packet in link:
            play(decoder.push(packet))
        play(decoder.flush())

    `push` decodes a packet immediately if it is in order, or if its redundancy fills the gap before
    it. Otherwise up to `reorder` packets are buffered while the missing one is awaited. The gap is
    then concealed, and its packet is dropped if it arrives later. The default is 4, but while short
    packets arrive in real time it is the reordering seen recently, and gaps are shortened to 0.4 s.
    A late listener's output starts at the first packet, and any gap is shortened to a minute. In
    all other respects the samples equal those of `decode_packets`.

    With `tag`, packets of other messages are ignored. Without it, the first packet of a new
    message ends the previous one, and `missing` and `ended` then refer to the new message. Decoding
    runs on the caller's thread, whatever `threads` is.
    """

    def __init__(
        self,
        *,
        codebook: CodebookSource = None,
        tag: int | None = None,
        reorder: int | None = None,
        sample_rate: int | None = None,
        threads: int | None = None,
    ) -> None:
        self._candidates = get_candidate_codebooks(codebook)
        self._message_tag = None if tag is None else check_message_tag(tag)
        if reorder is not None:
            reorder = check_integer("reorder", reorder, 0, MAX_REORDER_PACKETS, "packets")
        self._max_pending = reorder
        self._sample_rate = None if sample_rate is None else check_sample_rate(sample_rate)
        resolve_thread_count(threads)
        self._current: JitterBuffer | None = None
        self._history: deque[JitterBuffer] = deque(maxlen=MESSAGE_HISTORY_SIZE)
        self._playout: Playout | None = None
        self._is_flushed = False
        self._lock = StateLock()

    @property
    def sample_rate(self) -> int:
        """The output rate in Hz: the requested one, or else that of the first packet's codebook.

        It never changes. If it is read, or `read` is called, before any packet arrives, it is the
        default codebook's rate, and all audio is resampled to it.
        """
        return self._sample_rate or self._resolve_sample_rate(self._candidates[0])

    @property
    def missing(self) -> Missing:
        """The gaps in the audio decoded so far, and whether the message has ended."""
        return self._current.get_missing() if self._current else Missing()

    @property
    def ended(self) -> bool:
        """Whether all samples of the message's last packet have been returned."""
        return self._current is not None and self._current.has_ended

    @property
    def statistics(self) -> PlayoutStatistics:
        """The state of the jitter buffer that `read` drives, and its totals over all messages."""
        return self._playout.get_statistics() if self._playout else PlayoutStatistics()

    def push(self, packet: bytes) -> Float32:
        """Add `packet`, and return the samples that are now ready: none once `read` is in use.

        A damaged packet, or one of another codebook, raises `VQSpeechError`. The decoder remains
        usable.
        """
        with self._lock:
            if self._is_flushed:
                raise VQSpeechError("this Decoder has been flushed: create a new one")
            parsed = parse_packet(check_bytes(packet, "a packet"), self._candidates)
            return _concatenate_chunks(self._route_packet(*parsed))

    def read(self, sample_count: int) -> Float32:
        """Return exactly `sample_count` samples, without waiting for a packet.

        The calls are the clock of an adaptive jitter buffer, so they must come at the pace of an
        audio device. Lost and late audio is concealed, and the output between messages is silent.
        From the first call on, which may be `read(0)`, only this method returns samples.
        """
        sample_count = check_read_size(sample_count)
        return (self._playout or self._start_playout()).read(sample_count)

    def skip(self) -> Float32:
        """Stop waiting for late packets, as on a timeout, and return the buffered ones' samples."""
        with self._lock:
            return _concatenate_chunks(self._current.release_packets(0) if self._current else [])

    def flush(self) -> Float32:
        """End the message, even without its last packet, and return the remaining samples."""
        with self._lock:
            self._is_flushed = True
            if self._playout:
                self._playout.end_input()
            return _concatenate_chunks(self._current.flush() if self._current else [])

    def _resolve_sample_rate(self, codebook: Codebook) -> int:
        self._sample_rate = self._sample_rate or codebook.config.sample_rate
        return self._sample_rate

    def _start_playout(self) -> Playout:
        """Create the playout, and pass it the recent packets of the current message."""
        with self._lock:
            if self._playout is None:
                self._playout = Playout(self.sample_rate)
                if self._current:
                    self._current = ClockDrivenBuffer(self._current.buffer, self._playout)
                    self._current.release_packets(None)
                if self._is_flushed:
                    self._playout.end_input()
            return self._playout

    def _route_packet(self, codebook: Codebook, packet: Packet | Parity) -> Iterable[Float32]:
        """Assign `packet` to the current, an earlier or a new message, and return ready chunks."""
        if self._message_tag not in (None, packet.tag):
            return []
        current = self._current
        if current and (self._message_tag is not None or current.is_compatible(codebook, packet)):
            try:
                current.add_packet(codebook, packet)
            except VQSpeechError:
                current.record_collision(codebook, packet)
                raise
            return current.release_packets(self._max_pending)
        for earlier in self._history:
            if earlier.is_compatible(codebook, packet):
                if current and not earlier.buffer.has_packet(codebook, packet):
                    current.record_collision(codebook, packet)
                earlier.drop_late_packet(packet)
                return []
        flushed_chunks = []
        if current:
            flushed_chunks = current.flush()
            self._history.append(current)
        buffer = ReassemblyBuffer(codebook, packet)
        if self._playout:
            self._current = ClockDrivenBuffer(buffer, self._playout)
        else:
            self._current = ArrivalDrivenBuffer(buffer, self._resolve_sample_rate(codebook))
        return [*flushed_chunks, *self._current.release_packets(self._max_pending)]


def _concatenate_chunks(chunks: Iterable[Float32]) -> Float32:
    return np.concatenate([np.zeros(0, np.float32), *chunks])
