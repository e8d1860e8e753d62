"""Sample rate conversion that preserves the duration and adds no delay."""

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio.samples import check_sample_rate


def resample(mono: Float32, from_rate: int, to_rate: int) -> Float32:
    """Resample `mono` from `from_rate` to `to_rate`, rounding the length to the nearest sample."""
    resampler = Resampler(from_rate, to_rate)
    head, tail = resampler.push(mono), resampler.flush()
    return np.concatenate([head, tail]) if len(tail) else head


class Resampler:
    """The streaming form of `resample`. Its output does not depend on chunk boundaries."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._from_rate = check_sample_rate(from_rate)
        self._to_rate = check_sample_rate(to_rate)
        self._stream = None
        if self._from_rate != self._to_rate:
            import soxr

            self._stream = soxr.ResampleStream(self._from_rate, self._to_rate, 1)
        self._input_count = self._output_count = 0

    def push(self, mono: Float32) -> Float32:
        """Return the output samples available so far, or `mono` itself if the rates are equal."""
        mono = np.ascontiguousarray(mono, np.float32)
        if self._stream is None:
            return mono
        output = self._stream.resample_chunk(mono)
        self._input_count += len(mono)
        self._output_count += len(output)
        return output

    def flush(self) -> Float32:
        """Return the buffered output samples, and reset the state for a new recording."""
        # soxr computes the length in floating point, and can be off by one sample.
        expected_count = (
            self._input_count * self._to_rate + self._from_rate // 2
        ) // self._from_rate
        tail = np.zeros(expected_count - self._output_count, np.float32)
        if self._stream is not None:
            buffered = self._stream.resample_chunk(np.empty(0, np.float32), last=True)[: len(tail)]
            tail[: len(buffered)] = buffered
            self._stream.clear()
        self._input_count = self._output_count = 0
        return tail
