"""Measurement and cancellation of up to `LANES` stationary sinusoids in a stream.

Each sinusoid has an integer number of cycles in a window. It therefore has the same complex
amplitude, or *phasor*, in every window, apart from a slow rotation when its frequency is off
nominal. Speech does not. A row of phasors holds one vector of cosine amplitudes, then one of sine
amplitudes, with a lane for each sinusoid.
"""

import numpy as np

from vqspeech.analysis.statistics import compute_mean, compute_variance, find_ranked_value
from vqspeech.arrays import Float32_1D, Float32_2D, Float64_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    cos_cycles,
    iota,
    load,
    maximum,
    minimum,
    reduce_sum,
    select_less,
    splat,
    sqrt,
    store,
)

# Fewer windows than this cannot distinguish a sinusoid from speech.
MIN_WINDOW_COUNT = 12
# A frequency is within this fraction of its nominal value.
MAX_FREQUENCY_ERROR = 0.004
# It also drifts, so each window's sinusoids are estimated from only this many windows on each side.
_SMOOTHING_RADIUS = 8
# A sinusoid is stationary if nearby windows predict this fraction of its power. Noise and speech
# score about 0 or less.
_MIN_PREDICTED_FRACTION = 0.5
# A stationary sinusoid above this power ratio to the loudest window may be a sustained note.
_MAX_POWER_RATIO = 0.1
# Below this ratio to the loudest window, a sinusoid is the rounding error of a tone or a DC offset.
_MIN_POWER_RATIO = 1e-8
# This fraction of a window's energy is added to its measured variation, to bound its weight.
_VARIATION_FLOOR_RATIO = 1e-3
# A window below this fraction of the estimated power has no such sinusoids, as after an edit.
# Subtracting the estimate there would add some.
_MIN_PRESENT_FRACTION = 0.1
# Phasors are measured in runs of this many samples, so that the basis fits in the L1 cache.
_RUN_SAMPLES = 64
_EPSILON = 1e-30


class SinusoidBank(Struct):
    """The phasors of the recent windows of a stream, and the workspace of their estimation.

    Attributes:
        cycles: each sinusoid's cycles per window, or 0 for an unused lane.
        basis: a row of cosines and sines for each sample of a run.
        phasors: a row for each window. The last may be incomplete.
        means, powers: the mean and the mean square of each window.
        derotated: `phasors` without the rotation of each sinusoid.
        estimates: the stationary part of `phasors`, with a further row for the incomplete window.
        weights, largest_weights: the reliability of each window, and the highest of them.
        start, end: the positions in the stream of the samples that the rows cover.
    """

    cycles: Float32_1D
    basis: Float32_2D
    phasors: Float32_2D
    means: Float64_1D
    powers: Float64_1D
    derotated: Float32_2D
    estimates: Float32_2D
    weights: Float32_1D
    largest_weights: Float32_1D
    window_length: int = 0
    start: int = 0
    end: int = 0


def create_sinusoid_bank(max_windows: int) -> SinusoidBank:
    """Return a bank whose estimate can span `max_windows` windows. It needs `tune_bank`."""
    row_count = max_windows + 3
    return SinusoidBank(
        cycles=np.zeros(LANES, np.float32),
        basis=allocate_aligned(_RUN_SAMPLES, 2 * LANES),
        phasors=allocate_aligned(row_count, 2 * LANES),
        means=np.zeros(row_count),
        powers=np.zeros(row_count),
        derotated=allocate_aligned(row_count, 2 * LANES),
        estimates=allocate_aligned(row_count, 2 * LANES),
        weights=np.zeros(row_count, np.float32),
        largest_weights=np.zeros(MIN_WINDOW_COUNT // 2, np.float32),
    )


@inline
def _load_row(rows: Float32_2D, index: int) -> tuple[Vector, Vector]:
    return load(rows, (index, 0)), load(rows, (index, LANES))


@inline
def _store_row(rows: Float32_2D, index: int, real: Vector, imag: Vector) -> None:
    store(rows, (index, 0), real)
    store(rows, (index, LANES), imag)


@inline
def compute_unit_phasors(cycles: Vector) -> tuple[Vector, Vector]:
    """Return the real and imaginary parts of exp(2πi·cycles)."""
    return cos_cycles(cycles), cos_cycles(cycles - 0.25)


@inline
def multiply_phasors(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, Vector]:
    """Return the real and imaginary parts of (a + bi)(c + di)."""
    return a * c - b * d, a * d + b * c


@kernel
def tune_bank(bank: SinusoidBank, window_length: int, position: int) -> None:
    """Restart `bank` at `position` in the stream, with its current `cycles` per `window_length`."""
    bank.window_length, bank.start, bank.end = window_length, position, position
    cycles = load(bank.cycles, 0)
    scales = select_less(0, cycles, 2 / window_length, 0)
    for n in range(_RUN_SAMPLES):
        cosines, sines = compute_unit_phasors(cycles * (n / window_length))
        _store_row(bank.basis, n, cosines * scales, sines * scales)


@kernel
def discard_windows(bank: SinusoidBank, position: int) -> None:
    """Remove the measured windows that end at or before `position`."""
    count = (min(position, bank.end) - bank.start) // bank.window_length
    if count > 0:
        row_count = (bank.end - bank.start) // bank.window_length + 1
        copy_array(bank.phasors, bank.phasors[count:row_count])
        copy_array(bank.means, bank.means[count:row_count])
        copy_array(bank.powers, bank.powers[count:row_count])
        bank.start += count * bank.window_length


@inline
def _correlate_run(basis: Float32_2D, run: Float32_1D) -> tuple[Vector, Vector]:
    """Return the sum of the rows of `basis`, weighted by the samples of `run`."""
    # Even and odd samples have separate sums, which halves the latency of the loop.
    real = imag = other_real = other_imag = splat(0)
    for n in range(len(run)):
        cosines, sines = _load_row(basis, n)
        real, other_real = other_real, real + run[n] * cosines
        imag, other_imag = other_imag, imag + run[n] * sines
    return real + other_real, imag + other_imag


@kernel
def _add_to_window(bank: SinusoidBank, row: int, first_index: int, samples: Float32_1D) -> None:
    """Add `samples`, which start at `first_index` within window `row`, to its measurements."""
    if first_index == 0:
        clear_array(bank.phasors[row])
        bank.means[row] = bank.powers[row] = 0.0
    bank.means[row] += compute_mean(samples) * len(samples) / bank.window_length
    bank.powers[row] += compute_variance(samples, 0.0) * len(samples) / bank.window_length
    frequencies = load(bank.cycles, 0) / bank.window_length
    real, imag = _load_row(bank.phasors, row)
    for start in range(0, len(samples), _RUN_SAMPLES):
        run_real, run_imag = _correlate_run(bank.basis, samples[start : start + _RUN_SAMPLES])
        cosines, sines = compute_unit_phasors(frequencies * (first_index + start))
        a, b = multiply_phasors(run_real, run_imag, cosines, sines)
        real, imag = real + a, imag + b
    _store_row(bank.phasors, row, real, imag)


@kernel
def measure_sinusoids(bank: SinusoidBank, samples: Float32_1D) -> None:
    """Append the measurements of `samples`, which continue the stream at `bank.end`."""
    start = 0
    while start < len(samples):
        row, index = divmod(bank.end - bank.start, bank.window_length)
        part = samples[start : start + bank.window_length - index]
        _add_to_window(bank, row, index, part)
        start += len(part)
        bank.end += len(part)


@kernel
def _compute_energy(rows: Float32_2D, index: int) -> float:
    real, imag = _load_row(rows, index)
    return reduce_sum(real * real + imag * imag)


@kernel
def _compute_weights(bank: SinusoidBank, window_count: int, min_energy: float) -> bool:
    """Fill `bank.weights`, from 0 to 1, and return whether enough windows exceed `min_energy`.

    A weight is inversely proportional to the difference from the more similar adjacent window.
    """
    weights, previous_difference = bank.weights[:window_count], np.inf
    for n in range(window_count):
        difference = np.inf
        if n + 1 < window_count:
            (a, b), (c, d) = _load_row(bank.phasors, n), _load_row(bank.phasors, n + 1)
            difference = reduce_sum((a - c) * (a - c) + (b - d) * (b - d))
        energy = _compute_energy(bank.phasors, n)
        variation = min(difference, previous_difference) + _VARIATION_FLOOR_RATIO * energy
        weights[n] = min_energy / variation if energy > min_energy else 0.0
        previous_difference = difference
    max_weight = find_ranked_value(weights, bank.largest_weights)
    if max_weight <= 0:
        return False
    for n in range(window_count):
        weights[n] = min(weights[n] / max_weight, 1.0)
    return True


@inline
def _compute_phases(real: Vector, imag: Vector, magnitudes: Vector) -> Vector:
    """Return the phases in cycles within 1%, by a Padé approximant in the tangent of a quarter."""
    sums = maximum(magnitudes + real, _EPSILON)
    tangents = minimum(maximum(imag / (sums + sqrt(2 * magnitudes * sums)), -1), 1)
    squares = tangents * tangents
    return tangents * (15 + 4 * squares) / (15 + 9 * squares) * (2 / np.pi)


@inline
def _estimate_rotations(bank: SinusoidBank, window_count: int, max_power: float) -> Vector:
    """Return each sinusoid's rotation in cycles per window, by least squares over rising lags."""
    weights, scale = bank.weights, np.float32(1 / max_power)
    max_rotations = load(bank.cycles, 0) * MAX_FREQUENCY_ERROR
    rotations = numerators = denominators = splat(0)
    for lag in range(1, 2 * _SMOOTHING_RADIUS + 1):
        real = imag = splat(0)
        for n in range(lag, window_count):
            (a, b), (c, d) = _load_row(bank.phasors, n), _load_row(bank.phasors, n - lag)
            weight = scale * weights[n] * weights[n - lag]
            real, imag = real + weight * (a * c + b * d), imag + weight * (b * c - a * d)
        cosines, sines = compute_unit_phasors(rotations * -lag)
        real, imag = multiply_phasors(real, imag, cosines, sines)
        magnitudes = sqrt(real * real + imag * imag) + _EPSILON
        errors = _compute_phases(real, imag, magnitudes)
        numerators = numerators + magnitudes * lag * (rotations * lag + errors)
        denominators = denominators + magnitudes * (lag * lag)
        rotations = minimum(maximum(numerators / denominators, 0 - max_rotations), max_rotations)
    return rotations


@inline
def _sum_neighbours(bank: SinusoidBank, n: int, window_count: int) -> tuple[Vector, Vector, float]:
    """Return the weighted sum of the derotated rows around row `n`, and the sum of the weights."""
    # A running sum would lose the small weights, since they span many orders of magnitude.
    real, imag, weight_sum = splat(0), splat(0), _EPSILON
    # At the end of a live stream's span, earlier windows make up for the missing later ones.
    end = min(n + _SMOOTHING_RADIUS + 1, window_count)
    for m in range(max(end - 2 * _SMOOTHING_RADIUS - 1, 0), end):
        if m != n:
            a, b = _load_row(bank.derotated, m)
            real, imag = real + bank.weights[m] * a, imag + bank.weights[m] * b
            weight_sum += bank.weights[m]
    return real, imag, weight_sum


@kernel
def _smooth_phasors(bank: SinusoidBank, window_count: int, max_power: float) -> None:
    """Fill `bank.estimates` with the smoothed phasors, or 0 for a sinusoid that is not steady."""
    step_real, step_imag = compute_unit_phasors(_estimate_rotations(bank, window_count, max_power))
    # Until the second loop, `estimates` holds each window's total rotation.
    cosines, sines = splat(1), splat(0)
    for n in range(window_count):
        a, b = _load_row(bank.phasors, n)
        _store_row(bank.derotated, n, a * cosines + b * sines, b * cosines - a * sines)
        _store_row(bank.estimates, n, cosines, sines)
        cosines, sines = multiply_phasors(cosines, sines, step_real, step_imag)
    error_powers = powers = real = imag = splat(0)
    for n in range(window_count):
        real, imag, weight_sum = _sum_neighbours(bank, n, window_count)
        (a, b), weight = _load_row(bank.derotated, n), bank.weights[n]
        error_real, error_imag = a - real * (1 / weight_sum), b - imag * (1 / weight_sum)
        error_powers = error_powers + weight * (error_real * error_real + error_imag * error_imag)
        powers = powers + weight * (a * a + b * b)
        scale = 1 / (weight_sum + weight) if weight > 0 else 0.0
        cosines, sines = _load_row(bank.estimates, n)
        real, imag = (real + weight * a) * scale, (imag + weight * b) * scale
        real, imag = multiply_phasors(real, imag, cosines, sines)
        _store_row(bank.estimates, n, real, imag)
    real, imag = multiply_phasors(real, imag, step_real, step_imag)
    _store_row(bank.estimates, window_count, real, imag)
    mask = select_less(error_powers, powers * (1 - _MIN_PREDICTED_FRACTION), 1, 0)
    for n in range(window_count + 1):
        real, imag = _load_row(bank.estimates, n)
        _store_row(bank.estimates, n, real * mask, imag * mask)


@kernel
def _estimate_sinusoids(bank: SinusoidBank, window_count: int) -> bool:
    """Fill `bank.estimates` with what should be subtracted, and return whether there is any."""
    max_power = max_variance = max_energy = 0.0
    for n in range(window_count):
        max_power = max(max_power, bank.powers[n])
        max_variance = max(max_variance, bank.powers[n] - bank.means[n] * bank.means[n])
    min_energy = _MIN_POWER_RATIO * max_power + _EPSILON
    if window_count < MIN_WINDOW_COUNT or not _compute_weights(bank, window_count, min_energy):
        return False
    _smooth_phasors(bank, window_count, max_power)
    for n in range(window_count):
        energy = _compute_energy(bank.estimates, n)
        max_energy = max(max_energy, energy)
        if _compute_energy(bank.phasors, n) < _MIN_PRESENT_FRACTION * energy:
            clear_array(bank.estimates[n])
    return 0 < max_energy / 2 <= _MAX_POWER_RATIO * max_variance


@kernel
def _subtract_window(
    bank: SinusoidBank, row: int, first_index: int, count: int, samples: Float32_1D
) -> None:
    """Subtract window `row`'s estimate from `samples[:count]`, which start at its `first_index`."""
    estimates, step = bank.estimates, 1 / bank.window_length
    before, after = max(row - 1, 0), min(row + 1, (bank.end - bank.start) // bank.window_length)
    for lane in range(LANES):
        real, imag = estimates[row, lane], estimates[row, LANES + lane]
        if real == 0 and imag == 0:
            continue
        # Amplitudes are interpolated within each window, because steps between windows would click.
        real_slope = (estimates[after, lane] - estimates[before, lane]) / (after - before)
        imag_slope = estimates[after, LANES + lane] - estimates[before, LANES + lane]
        imag_slope /= after - before
        frequency = bank.cycles[lane] * step
        cosines, sines = compute_unit_phasors((iota() + first_index) * frequency)
        step_real, step_imag = compute_unit_phasors(splat(LANES * frequency))
        for n in range(0, count, LANES):
            times = iota() * step + ((first_index + n) * step - 0.5)
            waveform = (real + real_slope * times) * cosines + (imag + imag_slope * times) * sines
            cosines, sines = multiply_phasors(cosines, sines, step_real, step_imag)
            store(samples, n, load(samples, n) - select_less(iota(), count - n, waveform, 0))


@kernel
def subtract_sinusoids(bank: SinusoidBank, samples: Float32_1D, count: int) -> None:
    """Subtract each stationary sinusoid from `samples[:count]`, the last samples measured.

    `samples` must have at least `LANES` further elements, which are not changed.
    """
    span_length, start = bank.end - bank.start, 0
    if not _estimate_sinusoids(bank, span_length // bank.window_length):
        return
    while start < count:
        row, index = divmod(span_length - count + start, bank.window_length)
        length = min(bank.window_length - index, count - start)
        _subtract_window(bank, row, index, length, samples[start:])
        start += length
