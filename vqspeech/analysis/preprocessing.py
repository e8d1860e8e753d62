"""The sequential phase of the front end: hum removal, channel estimation and denoising.

`push_samples` only buffers. `extract_segment` preprocesses what a segment adds to the stream, so
the results depend on the segment boundaries, and not on the sizes of the input chunks. Positions
are counted in samples from the start of the recording.
"""

import numpy as np

from vqspeech.analysis.channel import (
    ChannelEstimator,
    create_channel_estimator,
    detect_low_cut,
    measure_channel,
)
from vqspeech.analysis.denoising.stream import (
    DenoiserState,
    create_denoiser_state,
    denoise_samples,
    preview_samples,
    reset_denoiser,
)
from vqspeech.analysis.hum import (
    HumCanceller,
    create_hum_canceller,
    remove_hum,
    reset_hum_canceller,
)
from vqspeech.analysis.statistics import compute_mean, compute_variance
from vqspeech.analysis.tables import AnalysisTables, get_analysis_tables
from vqspeech.arrays import Float32_1D
from vqspeech.config import Config
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.kernels.simd import LANES

# Samples are clipped here: above any real level, but low enough for a float32 spectrum.
_MAX_SAMPLE = 4e9
# With this much spare capacity, short segments do not each move the history to the buffer's start.
_SPARE_SECONDS = 1.0
# A segment counts as removed below this output-to-input power ratio. Speech at 0 dB SNR has 0.5.
_MIN_RETAINED_POWER_RATIO = 0.2
# Input below −45 dBFS is background noise, and removing it needs no warning.
_MIN_REMOVED_POWER = 10**-4.5


class Preprocessor(Struct):
    """The state of one stream's sequential phase.

    Attributes:
        samples: the input from position `offset` to `input_count`.
        hum_free: the same without hum, up to position `processed_count`.
        denoised: the same without noise, later by the denoiser's delay.
        denoise: whether to remove noise.
        equalize: whether to detect a channel low shelf, which the analysis then inverts.
        origin: the position at which the stream started.
        retained_start: the earliest position that later segments need.
        segment_end: the end of the segment that was extracted last.
    """

    samples: Float32_1D
    hum_free: Float32_1D
    denoised: Float32_1D
    hum: HumCanceller
    channel: ChannelEstimator
    denoiser: DenoiserState
    denoise: bool
    equalize: bool
    origin: int = 0
    offset: int = 0
    retained_start: int = 0
    segment_end: int = 0
    processed_count: int = 0
    input_count: int = 0


class SegmentSignal(Struct):
    """A preprocessed segment with its margins, which any thread can analyse, more than once.

    Attributes:
        samples: the signal from position `offset`, in its first `length` elements.
        start, end: the positions of the segment itself.
        previous_end: the `end` of the stream's previous segment, which this one may overlap.
        low_cut: the index of the channel low shelf to invert, or 0.
        needs_fade_in: whether the signal starts with the recording, and is to be encoded.
        is_removed: whether the segment is audible, and the denoiser removed most of its power.
    """

    samples: Float32_1D
    offset: int = 0
    length: int = 0
    start: int = 0
    end: int = 0
    previous_end: int = 0
    low_cut: int = 0
    needs_fade_in: bool = False
    is_removed: bool = False


def create_preprocessor(config: Config, max_samples: int, *, denoise: bool = True) -> Preprocessor:
    """Return the state of a stream that starts at position 0.

    It can hold `max_samples` from the start of the next segment on.
    """
    tables = get_analysis_tables(config)
    capacity = tables.warm_up_samples + max_samples + round(_SPARE_SECONDS * config.sample_rate)
    state = Preprocessor(
        samples=np.zeros(capacity + LANES, np.float32),
        hum_free=np.zeros(capacity + LANES, np.float32),
        denoised=np.zeros(capacity + tables.denoiser.delay_samples, np.float32),
        hum=create_hum_canceller(tables.hum, capacity),
        channel=create_channel_estimator(tables.channel),
        denoiser=create_denoiser_state(tables.denoiser),
        denoise=denoise,
        equalize=not config.fixed_rate,
    )
    reset_preprocessor(tables, state, 0)
    return state


def create_segment_signal(config: Config, max_samples: int) -> SegmentSignal:
    """Return a buffer for a segment of up to `max_samples` samples."""
    tables = get_analysis_tables(config)
    capacity = tables.look_back_samples + max_samples
    return SegmentSignal(np.zeros(capacity + tables.look_ahead_samples, np.float32))


@kernel
def reset_preprocessor(tables: AnalysisTables, state: Preprocessor, position: int) -> None:
    """Start a new stream, whose first sample is at `position`. The options are kept."""
    state.origin = state.offset = state.retained_start = state.segment_end = position
    state.processed_count = state.input_count = position
    reset_hum_canceller(tables.hum, state.hum, position)
    state.channel.window_count, state.channel.position = 0, position
    reset_denoiser(state.denoiser)


@kernel
def push_samples(state: Preprocessor, samples: Float32_1D) -> int:
    """Append as many of `samples` as fit, and return that count. NaN is stored as 0."""
    capacity = len(state.samples) - LANES
    if state.input_count + len(samples) > state.offset + capacity:
        start = state.retained_start - state.offset
        copy_array(state.samples, state.samples[start : state.input_count - state.offset])
        copy_array(state.hum_free, state.hum_free[start : state.processed_count - state.offset])
        if state.denoise:
            copy_array(state.denoised, state.denoised[start : state.processed_count - state.offset])
        state.offset = state.retained_start
    destination = state.samples[state.input_count - state.offset : capacity][: len(samples)]
    limit = np.float32(_MAX_SAMPLE)
    for n in range(len(destination)):
        sample = samples[n]
        destination[n] = min(max(sample, -limit), limit) if sample == sample else np.float32(0)
    state.input_count += len(destination)
    return len(destination)


@kernel
def _process_until(tables: AnalysisTables, state: Preprocessor, end: int) -> None:
    """Run each sequential step on the input from `state.processed_count` to position `end`."""
    offset = state.offset
    remove_hum(tables.hum, state.hum, state.samples, state.hum_free, offset, end)
    if state.equalize:
        unmeasured = state.hum_free[state.channel.position - offset : end - offset]
        measure_channel(tables.channel, state.channel, unmeasured)
    if state.denoise:
        start = state.processed_count - offset
        noisy = state.hum_free[start : end - offset]
        denoise_samples(tables.denoiser, state.denoiser, noisy, state.denoised[start:])
    state.processed_count = end


@kernel
def _is_mostly_removed(noisy: Float32_1D, denoised: Float32_1D) -> bool:
    """Return whether `noisy` is audible, and `denoised` has only a small part of its power."""
    input_power = compute_variance(noisy, compute_mean(noisy))
    output_power = compute_variance(denoised, compute_mean(denoised))
    is_audible = input_power > _MIN_REMOVED_POWER
    return is_audible and output_power < _MIN_RETAINED_POWER_RATIO * input_power


@kernel
def _copy_signal(tables: AnalysisTables, state: Preprocessor, signal: SegmentSignal) -> None:
    """Fill `signal.samples` and `signal.is_removed`, given the signal's offset and length."""
    index = signal.offset - state.offset
    source = noisy = state.hum_free[index:][: signal.length]
    signal.is_removed = False
    if state.denoise:
        # Waiting for the denoiser's last samples would add its delay to the look-ahead.
        pending = state.denoised[state.processed_count - state.offset :]
        preview_samples(tables.denoiser, state.denoiser, pending)
        source = state.denoised[index + tables.denoiser.delay_samples :][: signal.length]
        signal.is_removed = _is_mostly_removed(noisy, source)
    copy_array(signal.samples, source)


@kernel
def extract_segment(
    tables: AnalysisTables,
    state: Preprocessor,
    start: int,
    end: int,
    look_ahead: int,
    next_start: int,
    signal: SegmentSignal,
) -> None:
    """Preprocess the input up to `end + look_ahead`, and copy `start` to `end` to `signal`.

    Call it for each segment in order, once that input has been pushed or the stream has ended.
    `look_ahead` is at most `tables.look_ahead_samples`. Segments may overlap, but the next one
    must not start before `next_start`, since the input before that is released.
    """
    signal_end = min(end + min(look_ahead, tables.look_ahead_samples), state.input_count)
    if signal_end > state.processed_count:
        _process_until(tables, state, signal_end)
    signal.offset = max(start - tables.look_back_samples, state.origin)
    signal.needs_fade_in = state.equalize and signal.offset == state.origin
    signal.length = max(signal_end - signal.offset, 0)
    _copy_signal(tables, state, signal)
    signal.start, signal.end, signal.previous_end = start, end, state.segment_end
    signal.low_cut = detect_low_cut(tables.channel, state.channel) if state.equalize else 0

    history_start = min(next_start, state.processed_count) - tables.warm_up_samples
    state.retained_start, state.segment_end = max(history_start, state.retained_start), end
