"""An adaptive jitter buffer that an audio device's clock drives, for both packets and frames.

The count of samples read is the only clock. Arrivals are timed by it, so clock drift appears as a
slow change in their transit time, and the output depends only on the order of the calls. The
*delay* is the clock time at which an access unit is decoded, minus its position in the stream.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codec.delay_estimation import DelayEstimator
from vqspeech.dsp.time_scaling import SPLICE_WINDOW_SECONDS, TimeScaler
from vqspeech.utils.threads import StateLock
from vqspeech.utils.validation import check_integer

MAX_READ_SAMPLES = 1 << 24
# These bound the memory while nothing is read. The oldest is discarded.
_MAX_UNITS, _MAX_STREAMS = 4096, 32
# The read size is the maximum over this many calls, since some devices vary it.
_READ_HISTORY_SIZE = 16
# The target delay includes this, which clock drift uses up while a splice is awaited.
_MARGIN_SECONDS = 0.005
# The delay may exceed its target by this many seconds, plus this fraction of the jitter. It rises
# with each peak of the estimate and then stays, so its mean excess is about half of that.
_DEADBAND_SECONDS, _DEADBAND_JITTER_FRACTION = 0.012, 0.1
# Delay errors of these sizes allow a splice of distortion 1. Too little delay is the more urgent.
_EXPANSION_ERROR_SECONDS, _COMPRESSION_ERROR_SECONDS = 0.2, 0.8
# The allowed distortion grows by its initial value in this time, for speech that has no pauses.
_URGENCY_SECONDS = 2.0
# A greater excess delay is removed by discarding audio.
_MAX_EXCESS_SECONDS = 1.0
# After this much concealment, which by then is comfort noise, the output is silent.
_MAX_CONCEALMENT_SECONDS = 5.0


@dataclass
class PlayoutStatistics:
    """The state and the running totals of a receiver that `read` drives.

    Attributes:
        position_seconds: the stream's position at the next sample, plus the decoder's own delay.
        buffered_seconds: the audio from there to the end of the newest packet or frame.
        concealed_seconds: the output that concealed lost or late audio.
        inserted_seconds, removed_seconds: the effect of time scaling.
        discarded_seconds: the received audio that was too late, skipped, or over a memory limit.
    """

    position_seconds: float = 0.0
    buffered_seconds: float = 0.0
    concealed_seconds: float = 0.0
    inserted_seconds: float = 0.0
    removed_seconds: float = 0.0
    discarded_seconds: float = 0.0


class AccessUnit(NamedTuple):
    """A packet or a frame, which codes the blocks from `start` to `end`: a *unit*, for short.

    Attributes:
        is_recovered: whether it starts with the redundancy for a missing packet.
    """

    start: int
    end: int
    content: Any
    is_last: bool = False
    is_recovered: bool = False


class AccessUnitDecoder(Protocol):
    """A decoder with a constant delay: each call outputs the duration of its input.

    Attributes:
        block_seconds: the duration of one concealment, and the unit of positions.
        unit_seconds: the nominal duration of an `AccessUnit`.
    """

    block_seconds: float
    unit_seconds: float

    def decode_unit(self, unit: AccessUnit) -> Float32: ...

    def conceal_block(self) -> Float32: ...

    def drain_samples(self) -> Float32:
        """Return the delayed samples at the end of a stream. A second call returns none."""


def check_read_size(sample_count: int) -> int:
    """Return `sample_count` as an int, if it is from 0 to `MAX_READ_SAMPLES`."""
    return check_integer("sample_count", sample_count, 0, MAX_READ_SAMPLES)


class PlayoutStream:
    """The buffered units of one timeline. All times are in seconds on the reader's clock.

    Attributes:
        is_live: whether excess delay is removed. If not, the stream may arrive at any speed.
        is_complete: whether the end of the input has arrived, so that the delay no longer matters.
        is_closed: whether the stream ends when its buffered units have been played.
        is_finished: whether all its samples have been read.
    """

    def __init__(
        self, decoder: AccessUnitDecoder, sample_rate: int, totals: PlayoutStatistics, is_live: bool
    ) -> None:
        self._decoder, self._sample_rate, self._totals = decoder, sample_rate, totals
        self._block_seconds = decoder.block_seconds
        self._estimator, self._scaler = (
            DelayEstimator(decoder.unit_seconds),
            TimeScaler(sample_rate),
        )
        self._units: dict[int, AccessUnit] = {}
        self._decoded = np.zeros(0, np.float32)
        # `_position` is past `_decoded_end` by the blocks that have been concealed since.
        self._position = self._decoded_end = self._received_end = 0
        self._newest_transit_time = self._error_duration = 0.0
        self._is_playing, self.is_live = False, is_live
        self.is_complete = self.is_closed = self.is_finished = False

    def add_unit(self, unit: AccessUnit, now: float) -> None:
        """Buffer `unit`, unless it or a later one has been decoded."""
        transit_time = now - unit.start * self._block_seconds
        if unit.is_recovered:
            self._estimator.add_recovery()
        else:
            self._estimator.add_transit_time(transit_time)
        if unit.end >= self._received_end:
            self._received_end, self._newest_transit_time = unit.end, transit_time
        self.is_complete |= unit.is_last
        if unit.start < self._decoded_end:
            self._totals.discarded_seconds += self._decoder.unit_seconds
            return
        self._units[unit.start] = unit
        if len(self._units) > _MAX_UNITS:
            self.discard_before(min(self._units) + 1)

    def discard_before(self, position: float) -> None:
        """Discard the buffered units that start before the block `position`."""
        for start in [each for each in self._units if each < position]:
            del self._units[start]
            self._totals.discarded_seconds += self._decoder.unit_seconds

    def get_positions(self) -> tuple[float, float]:
        """Return the stream positions of the next sample and of the newest unit's end."""
        position = self._position if self._is_playing else min(self._units, default=self._position)
        decoded_seconds = len(self._decoded) / self._sample_rate
        seconds = self._block_seconds
        return position * seconds - decoded_seconds, self._received_end * seconds

    def generate_samples(self, now: float, read_seconds: float) -> Float32:
        """Return the next window of output, which plays at `now`. It is empty while buffering."""
        min_delay, max_delay = self._get_delay_range(read_seconds)
        if not len(self._decoded):
            if self._units and not self._is_playing:
                self._position = min(self._units)
                self._is_playing = self.is_closed or self._get_delay(now) >= min_delay
            if self._units and self._is_playing:
                self._select_position(now, max_delay)
            self._decoded = self._decode_next()
        return self._take_window(self._get_delay(now), min_delay, max_delay)

    def _get_delay(self, now: float) -> float:
        return now + len(self._decoded) / self._sample_rate - self._position * self._block_seconds

    def _get_delay_range(self, read_seconds: float) -> tuple[float, float]:
        """Return the limits within which the delay needs no correction."""
        if self.is_complete:
            # There is no live stream to catch up with, and a stored message must play in full.
            return -math.inf, math.inf
        # Arrivals are timed by reads, so even without jitter, drift moves them by a whole read.
        min_delay = self._estimator.get_target_delay(read_seconds) + _MARGIN_SECONDS
        if not self.is_live:
            return min_delay, math.inf
        deadband = _DEADBAND_SECONDS + _DEADBAND_JITTER_FRACTION * self._estimator.jitter
        return min_delay, max(min_delay, self._newest_transit_time) + deadband

    def _select_position(self, now: float, max_delay: float) -> None:
        """Move back to a late unit, or forward over excess delay."""
        # A late unit is played after its concealment, so that no word is lost.
        self._position = min(self._position, *self._units)
        excess = self._get_delay(now) - max_delay
        if excess > 0:
            target = self._position + int(excess / self._block_seconds)
            if excess > _MAX_EXCESS_SECONDS:
                self.discard_before(max((s for s in self._units if s <= target), default=0))
            # Shortening a gap loses nothing.
            self._position = min(target, *self._units)

    def _decode_next(self) -> Float32:
        """Return the samples of the unit at the position, or of a concealed block, or none."""
        if self._is_playing and (unit := self._units.get(self._position)):
            # A unit that was recovered from redundancy overlaps the one that carried it.
            for start in range(unit.start, unit.end):
                self._units.pop(start, None)
            self._position = self._decoded_end = unit.end
            self.is_closed |= unit.is_last
            return self._decoder.decode_unit(unit)
        if self.is_closed and not self._units:
            samples = self._decoder.drain_samples()
            self.is_finished = not len(samples)
            return samples
        gap_seconds = (self._position - self._decoded_end) * self._block_seconds
        if gap_seconds >= _MAX_CONCEALMENT_SECONDS:
            self._is_playing = False
        if not self._is_playing:
            return self._decoded
        self._position += 1
        self._totals.concealed_seconds += self._block_seconds
        return self._decoder.conceal_block()

    def _take_window(self, delay: float, min_delay: float, max_delay: float) -> Float32:
        """Return the next window of decoded samples, scaled so as to bring `delay` into range."""
        length = math.ceil(SPLICE_WINDOW_SECONDS * self._sample_rate)
        length = length if len(self._decoded) >= 2 * length else len(self._decoded)
        window, self._decoded = self._decoded[:length], self._decoded[length:]
        max_change = error = 0.0
        if delay < min_delay:
            max_change, error = max_delay - delay, (min_delay - delay) / _EXPANSION_ERROR_SECONDS
        elif delay > max_delay:
            max_change, error = min_delay - delay, (delay - max_delay) / _COMPRESSION_ERROR_SECONDS
        self._error_duration = self._error_duration + length / self._sample_rate if error else 0.0
        max_distortion = error * (1 + self._error_duration / _URGENCY_SECONDS)
        scaled = self._scaler.scale_window(window, max_change, max_distortion)
        change = (len(scaled) - length) / self._sample_rate
        self._totals.inserted_seconds += max(change, 0.0)
        self._totals.removed_seconds += max(-change, 0.0)
        return scaled


class Playout:
    """Plays one stream after another at `sample_rate`. Two threads may add and read at once."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self._streams: deque[PlayoutStream] = deque()
        self._unread = np.zeros(0, np.float32)
        self._read_sizes = deque([0], maxlen=_READ_HISTORY_SIZE)
        self._clock_samples = 0
        self._totals = PlayoutStatistics()
        self._lock = StateLock()

    def open_stream(self, decoder: AccessUnitDecoder, is_live: bool = True) -> PlayoutStream:
        """Close the newest stream, and return one that plays after it."""
        stream = PlayoutStream(decoder, self.sample_rate, self._totals, is_live)
        with self._lock:
            if self._streams:
                self._streams[-1].is_closed = True
            if len(self._streams) == _MAX_STREAMS:
                self._streams.popleft().discard_before(math.inf)
            self._streams.append(stream)
        return stream

    def end_input(self) -> None:
        """End the newest stream after all its buffered units have been played."""
        with self._lock:
            if self._streams:
                self._streams[-1].is_closed = self._streams[-1].is_complete = True

    def add_unit(self, unit: AccessUnit) -> None:
        """Add `unit`, which has just arrived and is not a duplicate, to the newest stream."""
        with self._lock:
            if self._streams:
                self._streams[-1].add_unit(unit, self._clock_samples / self.sample_rate)

    def get_statistics(self) -> PlayoutStatistics:
        with self._lock:
            if not self._streams:
                return replace(self._totals)
            position, end = self._streams[0].get_positions()
            position -= len(self._unread) / self.sample_rate
            buffered = max(end - position, 0.0)
            return replace(self._totals, position_seconds=position, buffered_seconds=buffered)

    def read(self, sample_count: int) -> Float32:
        """Return the next `sample_count` samples, which are zeros while no stream is playing."""
        output, count = np.zeros(sample_count, np.float32), 0
        with self._lock:
            self._read_sizes.append(sample_count)
            while count < sample_count and self._streams:
                if not self._refill(self._clock_samples + count):
                    # A stream that is buffering may reach its target delay within a long read.
                    count += math.ceil(SPLICE_WINDOW_SECONDS * self.sample_rate)
                    continue
                chunk = self._unread[: sample_count - count]
                output[count : count + len(chunk)] = chunk
                self._unread, count = self._unread[len(chunk) :], count + len(chunk)
            self._clock_samples += sample_count
        return np.clip(output, -1, 1, out=output)

    def _refill(self, clock_samples: int) -> bool:
        """Generate samples for `clock_samples` if none are unread. Return whether there are any."""
        while self._streams and not len(self._unread):
            stream, rate = self._streams[0], self.sample_rate
            self._unread = stream.generate_samples(
                clock_samples / rate, max(self._read_sizes) / rate
            )
            if not stream.is_finished:
                break
            self._streams.popleft()
        return len(self._unread) > 0
