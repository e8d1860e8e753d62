"""Cancellation of mains hum and stationary tones, which would be coded as voicing in every pause.

A 100 ms window contains an integer number of cycles of 50 Hz, 60 Hz and their harmonics, so one
`SinusoidBank` cancels them all. Another tone, such as a radio's squelch tone, is found in the
spectrum, and cancelled by a second bank with a window length that suits its frequency.
"""

import math

import numpy as np

from vqspeech.analysis.sinusoids import (
    MAX_FREQUENCY_ERROR,
    MIN_WINDOW_COUNT,
    SinusoidBank,
    compute_unit_phasors,
    create_sinusoid_bank,
    discard_windows,
    measure_sinusoids,
    multiply_phasors,
    subtract_sinusoids,
    tune_bank,
)
from vqspeech.analysis.statistics import compute_mean, compute_variance
from vqspeech.arrays import Float32_1D, Float32_2D
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.fft import (
    FftPlan,
    FftWorkspace,
    create_fft_workspace,
    get_fft_plan,
    transform_lanes,
)
from vqspeech.kernels.lanes import copy_frames_to_lanes
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, iota, load, reduce_sum, splat, store

# The tone search spans the new samples, extended by earlier ones to at least this duration.
_HISTORY_SECONDS = 2.5
# The same holds for each bank's estimate. It needs no samples, so it can span more.
_ESTIMATE_SECONDS = 6.0
_WINDOWS_PER_SECOND = 10
# These are the mains harmonics, in cycles per window.
_MAINS_CYCLES = (5, 6, 10, 12, 15, 18, 20, 24, 25, 30, 35, 36, 42, 45, 54)
# Squelch tones are in this range, which is searched after decimation to about this sample rate.
_MIN_TONE_HZ, _MAX_TONE_HZ, _TONE_SAMPLE_RATE = 62.0, 260.0, 1000
_TONE_WINDOW_LENGTH = _TONE_SAMPLE_RATE // _WINDOWS_PER_SECOND
# A tone has this many times the median power of the frequencies within this radius.
_MIN_TONE_PROMINENCE, _TONE_RADIUS_HZ = 40, 12
# The search is repeated at this interval, or for each segment if those are longer.
_TONE_SEARCH_SECONDS = 1.0
# Its transform has `LANES` times one of these sizes, and this many points for each sample.
_TONE_FFT_SIZES, _TONE_ZERO_PADDING = (256, 512, 1024), 1.6
_MAX_TONE_WINDOWS = int(LANES * _TONE_FFT_SIZES[-1] / _TONE_ZERO_PADDING) // _TONE_WINDOW_LENGTH
# Twiddle factors follow a recurrence, which restarts after this many bins to bound its error.
_TWIDDLE_RUN_BINS = 64
_EPSILON = 1e-30


class HumTables(Struct):
    """The FFT plans of the tone search, and the history's length in samples."""

    plans: tuple[FftPlan, ...]
    sample_rate: int
    history_samples: int


class HumCanceller(Struct):
    """The state of `remove_hum`.

    Attributes:
        spectrum: the decimated signal of the tone search, and then its power spectrum.
        has_tone: whether the bank `tone` is in use.
        origin: the position at which the stream started.
        next_search: the position from which the tone search is due.
    """

    mains: SinusoidBank
    tone: SinusoidBank
    fft: FftWorkspace
    spectrum: Float32_1D
    has_tone: bool = False
    origin: int = 0
    next_search: int = 0


def build_hum_tables(sample_rate: int) -> HumTables:
    """Return the tables for a signal at `sample_rate`."""
    plans = tuple(map(get_fft_plan, _TONE_FFT_SIZES))
    return HumTables(plans, sample_rate, round(_HISTORY_SECONDS * sample_rate))


def create_hum_canceller(tables: HumTables, max_samples: int) -> HumCanceller:
    """Return a state for up to `max_samples` new samples a call. It needs `reset_hum_canceller`."""
    max_seconds = max(max_samples / tables.sample_rate, _ESTIMATE_SECONDS)
    # A tone's window is shorter than that of the mains by up to one cycle.
    max_windows = math.ceil(max_seconds / (1 / _WINDOWS_PER_SECOND - 1 / _MIN_TONE_HZ))
    return HumCanceller(
        mains=create_sinusoid_bank(max_windows),
        tone=create_sinusoid_bank(max_windows),
        fft=create_fft_workspace(_TONE_FFT_SIZES[-1]),
        spectrum=np.zeros(LANES * _TONE_FFT_SIZES[-1], np.float32),
    )


@kernel
def reset_hum_canceller(tables: HumTables, state: HumCanceller, position: int) -> None:
    """Start a new stream at `position`."""
    for lane in range(len(_MAINS_CYCLES)):
        state.mains.cycles[lane] = _MAINS_CYCLES[lane]
    tune_bank(state.mains, round(tables.sample_rate / _WINDOWS_PER_SECOND), position)
    state.has_tone, state.origin, state.next_search = False, position, position


@kernel
def _decimate_samples(
    samples: Float32_1D, decimation: int, length: int, lanes: Float32_2D, output: Float32_1D
) -> None:
    """Write `length` sums of `decimation` samples to `output`, with each window normalized.

    That keeps loud speech from masking the tone. `lanes` is scratch space.
    """
    for n in range(0, length, LANES):
        count, sums = min(length - n, LANES), splat(0)
        copy_frames_to_lanes(samples[n * decimation :], decimation, count, decimation, lanes)
        for row in range(decimation):
            sums = sums + load(lanes, (row, 0))
        store(output, n, sums)
    for start in range(0, length, _TONE_WINDOW_LENGTH):
        window = output[start : start + _TONE_WINDOW_LENGTH]
        mean = np.float32(compute_mean(window))
        scale = np.float32(1 / (math.sqrt(compute_variance(window, mean)) + _EPSILON))
        for n in range(len(window)):
            window[n] = (window[n] - mean) * scale


@kernel
def _compute_power_spectrum(plan: FftPlan, state: HumCanceller, start: int, end: int) -> None:
    """Replace `state.spectrum` by bins `start` to `end` of its transform of `LANES` × `plan.size`.

    Each lane transforms one polyphase component, and a twiddle factor for each lane combines them.
    """
    size, spectra = plan.size, state.fft.spectrum
    copy_array(state.fft.signal, state.spectrum[: LANES * size])
    transform_lanes(plan, state.fft)
    cycles = iota() * (-1 / (LANES * size))
    cosines, sines = step_real, step_imag = compute_unit_phasors(cycles)
    for k in range(start, end):
        cosines, sines = multiply_phasors(cosines, sines, step_real, step_imag)
        if (k - start) % _TWIDDLE_RUN_BINS == 0:
            cosines, sines = compute_unit_phasors(cycles * k)
        index = k & (size - 1)
        sign, row = (1, 2 * index) if 2 * index <= size else (-1, 2 * (size - index))
        real, imag = load(spectra, (row, 0)), load(spectra, (row + 1, 0)) * sign
        real, imag = multiply_phasors(real, imag, cosines, sines)
        a, b = reduce_sum(real), reduce_sum(imag)
        state.spectrum[k] = a * a + b * b


@kernel
def _detect_tone(tables: HumTables, state: HumCanceller, samples: Float32_1D) -> float:
    """Return the frequency in Hz of the most prominent stationary tone, or 0 if there is none."""
    decimation, spectrum = round(tables.sample_rate / _TONE_SAMPLE_RATE), state.spectrum
    window_count = min(len(samples) // (decimation * _TONE_WINDOW_LENGTH), _MAX_TONE_WINDOWS)
    length, plan_index = window_count * _TONE_WINDOW_LENGTH, 0
    while LANES * tables.plans[plan_index].size < _TONE_ZERO_PADDING * length:
        plan_index += 1
    plan = tables.plans[plan_index]
    _decimate_samples(samples, decimation, length, state.fft.signal, spectrum)
    clear_array(spectrum[length : LANES * plan.size])

    bins_per_hz = LANES * plan.size * decimation / tables.sample_rate
    low, high = round(_MIN_TONE_HZ * bins_per_hz), round(_MAX_TONE_HZ * bins_per_hz)
    radius, peak, weak_count = round(_TONE_RADIUS_HZ * bins_per_hz), low, 0
    _compute_power_spectrum(plan, state, low - radius, high + radius)
    for k in range(low, high):
        if spectrum[k] > spectrum[peak]:
            peak = k
    for power in spectrum[peak - radius : peak + radius]:
        weak_count += _MIN_TONE_PROMINENCE * power < spectrum[peak]
    return peak / bins_per_hz if weak_count > radius else 0.0


@kernel
def _update_tone(tables: HumTables, state: HumCanceller, span: Float32_1D, position: int) -> None:
    """Tune `state.tone` to the tone in `span`, which starts at `position`, or disable it."""
    tone_hz = _detect_tone(tables, state, span)
    # The history still has the hum from before its detection, which must not be subtracted twice.
    for mains_cycles in _MAINS_CYCLES:
        if abs(tone_hz / (mains_cycles * _WINDOWS_PER_SECOND) - 1) < MAX_FREQUENCY_ERROR:
            tone_hz = 0.0
    if tone_hz:
        bank, cycles = state.tone, int(tone_hz / _WINDOWS_PER_SECOND)
        window_length = round(cycles * tables.sample_rate / tone_hz)
        if not (
            state.has_tone and bank.cycles[0] == cycles and bank.window_length == window_length
        ):
            bank.cycles[0] = cycles
            tune_bank(bank, window_length, position)
    state.has_tone = tone_hz > 0


@kernel
def remove_hum(
    tables: HumTables,
    state: HumCanceller,
    samples: Float32_1D,
    output: Float32_1D,
    offset: int,
    end: int,
) -> None:
    """Write the stream from the previous call's `end` to position `end` to `output`, without hum.

    Index 0 of `samples` and `output` is at position `offset`, and both have at least `LANES`
    elements after `end`. The mains hum is also subtracted from `samples`, which must keep
    `tables.history_samples` of that history for the tone search.
    """
    start = state.mains.end
    span_start = max(min(start, end - tables.history_samples), state.origin)
    estimate_start = min(start, end - int(_ESTIMATE_SECONDS * tables.sample_rate))
    new_samples = samples[start - offset : end - offset]
    discard_windows(state.mains, estimate_start)
    measure_sinusoids(state.mains, new_samples)
    subtract_sinusoids(state.mains, samples[start - offset :], end - start)
    copy_array(output[start - offset :], new_samples)

    if (
        end >= state.next_search
        and end - span_start >= MIN_WINDOW_COUNT * state.mains.window_length
    ):
        state.next_search = end + int(_TONE_SEARCH_SECONDS * tables.sample_rate)
        _update_tone(tables, state, samples[span_start - offset : end - offset], span_start)
    if state.has_tone:
        discard_windows(state.tone, estimate_start)
        measure_sinusoids(state.tone, samples[state.tone.end - offset : end - offset])
        subtract_sinusoids(state.tone, output[start - offset :], end - start)
