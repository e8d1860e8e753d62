"""A receiver of bare frames with sequence numbers, which an audio device's clock drives."""

from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codec.arguments import check_bytes
from vqspeech.codec.frame_decoding import FrameDecoder
from vqspeech.codec.playout import AccessUnit, Playout, PlayoutStatistics, check_read_size
from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import StateLock
from vqspeech.utils.validation import check_integer

_MIN_SEQUENCE_BITS, _MAX_SEQUENCE_BITS = 8, 32
# A frame whose number is further than this from the newest is not part of the current stream.
_MAX_SEQUENCE_STEP = 100
# A frame that is further ahead than this, or not part of the stream, may be stray or corrupted. It
# is used only once another confirms it, by following it within `_MAX_CONFIRMATION_STEP` numbers.
_MAX_UNCONFIRMED_STEP, _MAX_CONFIRMATION_STEP = 20, 4


class _NumberedFrame(NamedTuple):
    sequence: int
    data: bytes


class _FrameAdapter:
    """Presents a `FrameDecoder` as an `AccessUnitDecoder` whose block is one frame."""

    def __init__(self, decoder: FrameDecoder) -> None:
        self._decoder = decoder
        self.block_seconds = self.unit_seconds = decoder.frame_samples / decoder.sample_rate

    def decode_unit(self, unit: AccessUnit) -> Float32:
        return self._decoder.decode_frame(unit.content)

    def conceal_block(self) -> Float32:
        return self._decoder.decode_frame(None)

    def drain_samples(self) -> Float32:
        # The next stream continues with the same decoder, which then outputs the delayed samples.
        return np.zeros(0, np.float32)


class FrameReceiver:
    """An adaptive jitter buffer in front of `decoder`, which nothing else may then use.

    The link carries a sequence number with each frame. It starts at any value, increases by 1 for
    each frame, and wraps around at 2 ** `sequence_bits`. One thread may push as another reads.

        receiver = FrameReceiver(FrameDecoder(48000, frame_ms=40))
        speaker.start(callback=receiver.read)
        for sequence, frame in link:
            receiver.push(frame, sequence)
    """

    def __init__(self, decoder: FrameDecoder, *, sequence_bits: int = 16) -> None:
        if not isinstance(decoder, FrameDecoder):
            raise VQSpeechError(f"decoder must be a FrameDecoder, not {type(decoder).__name__}")
        limits = _MIN_SEQUENCE_BITS, _MAX_SEQUENCE_BITS
        self._modulus = 1 << check_integer("sequence_bits", sequence_bits, *limits)
        # If the decoder is unusable, this raises here and not in an audio callback.
        decoder.decode_frame(None)
        self.sample_rate = decoder.sample_rate
        self._decoder, self._playout = _FrameAdapter(decoder), Playout(self.sample_rate)
        # An index is a sequence number that does not wrap around.
        self._recent_frames: dict[int, bytes] = {}
        self._newest_index = 0
        self._unconfirmed: _NumberedFrame | None = None
        self._lock = StateLock()

    @property
    def statistics(self) -> PlayoutStatistics:
        """The state of the jitter buffer, and its totals."""
        return self._playout.get_statistics()

    def push(self, frame: bytes, sequence: int) -> None:
        """Add `frame`, which has just arrived. Frames may be reordered, repeated or missing."""
        sequence = check_integer("sequence", sequence, 0, self._modulus - 1)
        numbered = _NumberedFrame(sequence, check_bytes(frame, "a frame"))
        with self._lock:
            if not self._recent_frames:
                self._start_stream(numbered)
            elif not self._add_frame(numbered, _MAX_UNCONFIRMED_STEP):
                self._confirm_jump(numbered)

    def read(self, sample_count: int) -> Float32:
        """Return exactly `sample_count` samples without waiting, as `Decoder.read` does."""
        return self._playout.read(check_read_size(sample_count))

    def _get_step(self, start: int, end: int) -> int:
        """Return `end` − `start`, as the signed difference of least magnitude after wrap-around."""
        return (end - start + self._modulus // 2) % self._modulus - self._modulus // 2

    def _confirm_jump(self, frame: _NumberedFrame) -> None:
        """Continue from the unconfirmed frame if `frame` follows it, or else keep `frame`."""
        first, self._unconfirmed = self._unconfirmed, frame
        if first and 0 < self._get_step(first.sequence, frame.sequence) <= _MAX_CONFIRMATION_STEP:
            if not self._add_frame(first, _MAX_SEQUENCE_STEP):
                self._start_stream(first)
            self._add_frame(frame, _MAX_SEQUENCE_STEP)

    def _start_stream(self, frame: _NumberedFrame) -> None:
        self._playout.open_stream(self._decoder)
        self._recent_frames, self._newest_index = {}, frame.sequence
        self._add_frame(frame, 0)

    def _add_frame(self, frame: _NumberedFrame, max_step: int) -> bool:
        """Add `frame` unless it is a duplicate, and return whether it belongs to the stream."""
        step = self._get_step(self._newest_index, frame.sequence)
        index, recent = self._newest_index + step, self._recent_frames
        if index in recent or not -_MAX_SEQUENCE_STEP <= step <= max_step:
            return recent.get(index) == frame.data
        if step > 0:
            self._newest_index, self._unconfirmed = index, None
            for previous in range(index - step, index):
                recent.pop(previous - _MAX_SEQUENCE_STEP, None)
        recent[index] = frame.data
        self._playout.add_unit(AccessUnit(index, index + 1, frame.data))
        return True
