"""Detection of the low shelf that a recording's channel applied, from the long-term spectrum."""

import math

import numpy as np

from vqspeech.analysis.statistics import compute_mean, find_ranked_value
from vqspeech.arrays import Float32_1D, Float32_2D
from vqspeech.dsp.filters import compute_low_cut_responses
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.fft import (
    FftPlan,
    FftWorkspace,
    compute_lane_powers,
    create_fft_workspace,
    get_fft_plan,
    transform_frames,
)
from vqspeech.kernels.lanes import copy_lanes_to_rows
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import LANES, load, round_up, store

# The spectrum is a mean over this many recent windows, which are spread over a longer segment.
_WINDOW_SECONDS, _WINDOW_COUNT = 0.064, 48
# The bass band and the stop band start at the same frequency.
_LOWEST_HZ, _BASS_END_HZ, _STOP_END_HZ, _PASS_BAND_HZ = 45.0, 160.0, 290.0, (300.0, 3400.0)
# A shelf is accepted if the stop band stays below this mask after inversion, in dB relative to the
# pass band. Below the fundamental there is only noise, such as a companded line's quantization
# noise, and amplifying it would disrupt pitch tracking.
_MASK_HZ, _MASK_DB = (45.0, 110.0), (-6.0, 15.0)
# A loud beep, whistle or hiss must not set the pass band's reference power. So windows are limited
# to the energy of the quietest ones that together hold this fraction of the bass power, and the
# reference is the bin with this rank in descending order of power.
_TYPICAL_BASS_FRACTION, _REFERENCE_BIN_RANK = 0.3, 16
# Bass at this ratio to the reference power rules out a shelf, however little rumble there is.
_MAX_BASS_RATIO = 0.8
_POWER_EPSILON = 1e-30


class ChannelTables(Struct):
    """The transform, each shelf's mask [shelves, stop band bins], and the FFT bins of the bands."""

    plan: FftPlan
    window: Float32_1D
    masks: Float32_2D
    lowest_bin: int
    bass_end: int
    pass_start: int
    pass_end: int


class ChannelEstimator(Struct):
    """The power spectra of a stream's recent windows.

    Attributes:
        powers: a ring buffer of spectra [windows, bins], which ends with the pass band.
        pass_powers, bass_powers: the mean of each of those spectra in two bands.
        spectrum, largest_powers: their weighted sum, and its highest bins in the pass band.
        window_count: the number of windows measured so far.
        position: the start of the next window in the stream.
    """

    fft: FftWorkspace
    powers: Float32_2D
    pass_powers: Float32_1D
    bass_powers: Float32_1D
    spectrum: Float32_1D
    largest_powers: Float32_1D
    window_count: int = 0
    position: int = 0


def build_channel_tables(sample_rate: int) -> ChannelTables:
    """Return the tables for a signal at `sample_rate`."""
    fft_size = 2 * round(_WINDOW_SECONDS * sample_rate / 2)
    frequencies_hz = np.arange(fft_size // 2) * (sample_rate / fft_size)
    edges_hz = _LOWEST_HZ, _BASS_END_HZ, _STOP_END_HZ, *_PASS_BAND_HZ
    lowest_bin, bass_end, stop_end, *pass_bins = np.searchsorted(frequencies_hz, edges_hz).tolist()
    stop_band_hz = frequencies_hz[lowest_bin:stop_end]
    mask = 10 ** (np.interp(stop_band_hz, _MASK_HZ, _MASK_DB) / 10)
    masks = mask * compute_low_cut_responses(stop_band_hz, sample_rate)
    # A periodic Hann window confines a DC offset to the first two bins.
    window = np.hanning(fft_size + 1)[:-1].astype(np.float32)
    plan = get_fft_plan(fft_size)
    return ChannelTables(plan, window, masks.astype(np.float32), lowest_bin, bass_end, *pass_bins)


def create_channel_estimator(tables: ChannelTables) -> ChannelEstimator:
    """Return the state of a stream that starts at position 0."""
    return ChannelEstimator(
        fft=create_fft_workspace(tables.plan.size),
        powers=allocate_aligned(_WINDOW_COUNT, round_up(tables.pass_end)),
        pass_powers=np.zeros(_WINDOW_COUNT, np.float32),
        bass_powers=np.zeros(_WINDOW_COUNT, np.float32),
        spectrum=np.zeros(round_up(tables.pass_end), np.float32),
        largest_powers=np.zeros(_REFERENCE_BIN_RANK, np.float32),
    )


@kernel
def measure_channel(tables: ChannelTables, state: ChannelEstimator, samples: Float32_1D) -> None:
    """Add the complete windows of `samples`, which start at `state.position`, and advance that."""
    size = tables.plan.size
    available_count = len(samples) // size
    stride = available_count // (_WINDOW_COUNT + 1) + 1
    index = 0
    while index < available_count:
        first_row = state.window_count % _WINDOW_COUNT
        count = min((available_count - index - 1) // stride + 1, LANES, _WINDOW_COUNT - first_row)
        frames, fft = samples[index * size :], state.fft
        transform_frames(tables.plan, fft, frames, stride * size, count, tables.window)
        compute_lane_powers(tables.plan, fft, fft.signal)
        copy_lanes_to_rows(fft.signal, count, tables.pass_end, state.powers[first_row:])
        for row in range(first_row, first_row + count):
            pass_power = compute_mean(state.powers[row][tables.pass_start : tables.pass_end])
            bass_power = compute_mean(state.powers[row][tables.lowest_bin : tables.bass_end])
            state.pass_powers[row] = pass_power + _POWER_EPSILON
            state.bass_powers[row] = bass_power + _POWER_EPSILON
        state.window_count += count
        index += count * stride
    state.position += available_count * size


@kernel
def _find_typical_power(pass_powers: Float32_1D, bass_powers: Float32_1D) -> float:
    """Return the lowest of `pass_powers` up to which the windows hold enough of the bass power."""
    min_bass_power = _TYPICAL_BASS_FRACTION * compute_mean(bass_powers) * len(bass_powers)
    typical_power = math.inf
    for candidate in pass_powers:
        if candidate < typical_power:
            bass_power = 0.0
            for row in range(len(pass_powers)):
                bass_power += bass_powers[row] * (pass_powers[row] <= candidate)
            if bass_power >= min_bass_power:
                typical_power = candidate
    return typical_power


@kernel
def detect_low_cut(tables: ChannelTables, state: ChannelEstimator) -> int:
    """Return the highest shelf index consistent with the long-term spectrum, or 0 for none."""
    row_count, spectrum = min(state.window_count, _WINDOW_COUNT), state.spectrum
    typical_power = _find_typical_power(
        state.pass_powers[:row_count], state.bass_powers[:row_count]
    )
    clear_array(spectrum)
    for row in range(row_count):
        weight = min(typical_power / state.pass_powers[row], 1.0)
        for k in range(0, len(spectrum), LANES):
            store(spectrum, k, load(spectrum, k) + weight * load(state.powers, (row, k)))
    pass_band = spectrum[tables.pass_start : tables.pass_end]
    reference_power = find_ranked_value(pass_band, state.largest_powers)
    for power in spectrum[tables.lowest_bin : tables.bass_end]:
        if power >= _MAX_BASS_RATIO * reference_power:
            return 0
    for low_cut in range(len(tables.masks) - 1, 0, -1):
        is_consistent, mask = True, tables.masks[low_cut]
        for k in range(len(mask)):
            is_consistent &= spectrum[tables.lowest_bin + k] < mask[k] * reference_power
        if is_consistent:
            return low_cut
    return 0
