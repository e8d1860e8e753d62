"""A streaming polyphase resampler for any pair of rates, with a short, fixed delay.

soxr buffers up to 160 ms of input, which is too much for live use, and C and JavaScript lack it.
The filter is designed by a kernel, so that one state of a fixed size serves every pair of rates.
"""

import math

import numpy as np

from vqspeech.arrays import Float32, Float32_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, load, reduce_sum, round_up, splat

_MIN_RATE, _MAX_RATE = 4_000, 768_000
_MIN_DELAY_MS, _MAX_DELAY_MS = 1.0, 20.0
# The filter is a windowed sinc. At this radius, in samples at the lower rate, it matches soxr:
# 92% of the band passes, and aliases are 80 dB down. A shorter delay widens the transition band.
_MAX_RADIUS, _CUTOFF_RATIO = 80, 0.957
# The window is exp(β(√(1 − x²) − 1)), which is close to Kaiser's and needs no Bessel function.
_WINDOW_BETA = 8.4
# These hold every phase between the usual rates, and the input of the longest filter.
_FILTER_CAPACITY, _BUFFER_CAPACITY = 80 << 10, 32 << 10


class ResamplerState(Struct):
    """The filter and the buffered input of one stream.

    Attributes:
        filters: `phase_count` + 1 rows of `tap_count` taps, for delays from 0 to 1 input sample.
            Adjacent rows are interpolated if there are fewer than `output_step` phases.
        buffer: the input from position `buffer_start` to `buffer_end`.
        input_step, output_step: the two rates, divided by their greatest common divisor.
        radius, delay: the input samples that the filter reads ahead, and that are withheld.
    """

    filters: Float32_1D
    buffer: Float32_1D
    input_step: int = 1
    output_step: int = 1
    radius: int = 0
    delay: int = 0
    tap_count: int = 0
    phase_count: int = 0
    buffer_start: int = 0
    buffer_end: int = 0
    input_count: int = 0
    output_count: int = 0


def create_resampler_state() -> ResamplerState:
    """Return a state for `configure_resampler`."""
    return ResamplerState(
        np.zeros(_FILTER_CAPACITY, np.float32), np.zeros(_BUFFER_CAPACITY, np.float32)
    )


@kernel
def _design_filters(state: ResamplerState) -> None:
    bandwidth = _CUTOFF_RATIO * min(state.output_step / state.input_step, 1.0)
    for phase in range(state.phase_count + 1):
        taps = state.filters[phase * state.tap_count :][: state.tap_count]
        for n in range(len(taps)):
            time = n - (len(taps) - 1 - state.radius) - phase / state.phase_count
            taps[n] = 0
            if abs(time) < state.radius:
                semicircle = math.sqrt(max(1 - (time / state.radius) ** 2, 0.0))
                angle = math.pi * bandwidth * time
                sinc = math.sin(angle) / angle if angle else 1.0
                taps[n] = bandwidth * sinc * math.exp(_WINDOW_BETA * (semicircle - 1))


@kernel
def configure_resampler(
    state: ResamplerState, from_rate: int, to_rate: int, delay_ms: float
) -> int:
    """Start a stream, and return 0, or -1 if an argument is out of range.

    Rates are from 4000 to 768000 Hz. The last `delay_ms` of the input, from 1 to 20, are withheld
    until more follows. Equal rates have no delay.
    """
    if min(from_rate, to_rate) < _MIN_RATE or max(from_rate, to_rate) > _MAX_RATE:
        return -1
    if not _MIN_DELAY_MS <= delay_ms <= _MAX_DELAY_MS:
        return -1
    divisor, remainder = from_rate, to_rate
    while remainder:
        divisor, remainder = remainder, divisor % remainder
    state.input_step, state.output_step = from_rate // divisor, to_rate // divisor
    state.input_count = state.output_count = state.delay = 0
    if from_rate != to_rate:
        state.delay = round(delay_ms * from_rate / 1000)
        state.radius = min(_MAX_RADIUS * max(from_rate, to_rate) // to_rate, state.delay)
        state.tap_count = round_up(2 * state.radius, LANES)
        state.phase_count = min(state.output_step, _FILTER_CAPACITY // state.tap_count - 1)
        _design_filters(state)
        state.buffer_start, state.buffer_end = -state.tap_count, 0
        clear_array(state.buffer[: state.tap_count])
    return 0


@kernel
def count_resampled_samples(state: ResamplerState, input_count: int, is_last: bool) -> int:
    """Return the number of samples that `resample_chunk` writes for `input_count` more samples."""
    input_count += state.input_count
    if is_last:
        total = (2 * input_count * state.output_step + state.input_step) // (2 * state.input_step)
    else:
        total = (input_count - state.delay) * state.output_step // state.input_step
    return max(total - state.output_count, 0)


@inline
def _apply_taps(taps: Float32_1D, samples: Float32_1D, tap_count: int) -> float:
    # Two sums halve the latency of the loop.
    sums = other_sums = splat(0)
    for n in range(0, tap_count, LANES):
        sums, other_sums = other_sums, sums + load(taps, n) * load(samples, n)
    return reduce_sum(sums + other_sums)


@kernel
def _filter_buffer(state: ResamplerState, output: Float32_1D) -> int:
    """Write as much of `output` as the buffer allows, release its used input, and count it."""
    tap_count, count = state.tap_count, 0
    while True:
        position, remainder = divmod(state.output_count * state.input_step, state.output_step)
        end = position + state.radius + 1
        samples = state.buffer[end - tap_count - state.buffer_start :]
        if count == len(output) or end > state.buffer_end:
            copy_array(state.buffer, samples[: state.buffer_end - end + tap_count])
            state.buffer_start = end - tap_count
            return count
        phase, fraction = divmod(remainder * state.phase_count, state.output_step)
        value = _apply_taps(state.filters[phase * tap_count :], samples, tap_count)
        if fraction:
            next_value = _apply_taps(state.filters[(phase + 1) * tap_count :], samples, tap_count)
            value += (next_value - value) * np.float32(fraction / state.output_step)
        output[count] = value
        count += 1
        state.output_count += 1


@kernel
def resample_chunk(
    state: ResamplerState, samples: Float32_1D, is_last: bool, output: Float32_1D
) -> int:
    """Append `samples`, write the output that they complete, and return its length.

    The output is aligned in time with the input, and does not depend on the chunk sizes. `is_last`
    ends the stream, whose length is rounded to the nearest sample. If `output` is too short, the
    result is -1 and the state does not change.
    """
    total_count = count_resampled_samples(state, len(samples), is_last)
    if total_count > len(output):
        return -1
    state.input_count += len(samples)
    if state.input_step == state.output_step:
        copy_array(output, samples)
        state.output_count += total_count
        return total_count
    consumed_count = count = 0
    while consumed_count < len(samples) or count < total_count:
        free = state.buffer[state.buffer_end - state.buffer_start :]
        chunk = samples[consumed_count:][: len(free)]
        if len(chunk):
            copy_array(free, chunk)
            state.buffer_end += len(chunk)
            consumed_count += len(chunk)
        else:
            clear_array(free)
            state.buffer_end += len(free)
        count += _filter_buffer(state, output[count:total_count])
    return count


class LowLatencyResampler:
    """Resamples a mono stream, and withholds only its last `delay_ms` if the rates differ."""

    def __init__(self, from_rate: int, to_rate: int, delay_ms: float = 10) -> None:
        self._state = None
        if from_rate != to_rate:
            self._state = create_resampler_state()
            if configure_resampler(self._state, from_rate, to_rate, delay_ms) < 0:
                raise ValueError(f"cannot resample {from_rate} to {to_rate} Hz in {delay_ms} ms")

    def push(self, samples: Float32, *, is_last: bool = False) -> Float32:
        """Append `samples`, and return the output that they complete. `is_last` ends the stream."""
        samples = np.ascontiguousarray(samples, np.float32)
        if self._state is None:
            return samples
        output = np.empty(count_resampled_samples(self._state, len(samples), is_last), np.float32)
        resample_chunk(self._state, samples, is_last, output)
        return output
