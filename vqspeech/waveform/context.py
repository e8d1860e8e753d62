"""The step size of each MDCT coefficient, and its mean and scale given everything decoded before.

All of this drives the range coder, so every kernel is strict.
"""

import math

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOWEST_LEVEL_DB, NEUTRAL_PITCH_HZ
from vqspeech.kernels import inline, strict_kernel
from vqspeech.kernels.memory import flatten_array
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    absolute,
    cos_cycles,
    exp,
    iota,
    load,
    log,
    maximum,
    minimum,
    reduce_sum,
    select_less,
    splat,
    sqrt,
    store,
    truncate,
)
from vqspeech.waveform.buffers import ENVELOPE_KNOT_COUNT, WaveformWorkspace
from vqspeech.waveform.network import apply_strict_network
from vqspeech.waveform.pitch_prediction import (
    PITCH_KNOT_COUNT,
    PREDICTED_BINS,
    PREDICTOR_RATE,
    predict_frame,
    update_pitch_predictor,
)
from vqspeech.waveform.planes import MARGIN_BINS
from vqspeech.waveform.planes import CoderPlane as Plane
from vqspeech.waveform.tables import BIN_HZ, WaveformTables

# The step doubles every 8 indices. Index 0 is 2⁻¹⁰ of the level's amplitude.
MAX_STEP_INDEX, LOG_PER_STEP_INDEX = 127, math.log(2) / 8
_MIN_LOG_STEP = -80 * LOG_PER_STEP_INDEX
# No coefficient exceeds this many steps, so that no payload can overflow the recursion.
MAX_STEPS = 2.0**15
# A smaller coefficient is 0, so that a prediction does not decay into denormal numbers.
MIN_STEPS = 2.0**-8
# The limits of the network's outputs.
MAX_LOG_SCALE, MAX_PREDICTION_GAIN = 10.0, 1.5
# The offsets that give an output of 0 a useful meaning.
LOG_SCALE_OFFSET, LOG_SCALE_WEIGHT_OFFSET = -0.7, -2.5

_LOG_PER_DB = 0.2302585092994046
# The range of the envelope's log power relative to the level, and of the step's log amplitude.
_MIN_LOG_POWER, _MAX_LOG_POWER, _MAX_RELATIVE_LOG_STEP = -24.0, 12.0, 12.0
# The magnitude in steps that is added before a logarithm, and the average's rate per frame.
_MAGNITUDE_FLOOR, _AVERAGING_RATE = 0.25, 0.125
_SMOOTHING_RADIUS, _MAX_HARMONIC_DISTANCE_BINS = 4, 3.0


@inline
def get_log_amplitude(level: int) -> float:
    """Return the natural logarithm of the RMS amplitude of the index `level`."""
    return (LOWEST_LEVEL_DB + LEVEL_STEP_DB * level) * (_LOG_PER_DB / 2)


@inline
def _load_plane(planes: Float32_2D, plane: Plane, k: int) -> Vector:
    return load(planes, (plane.value, MARGIN_BINS + k))


@inline
def _store_plane(planes: Float32_2D, plane: Plane, k: int, values: Vector) -> None:
    store(planes, (plane.value, MARGIN_BINS + k), values)


@inline
def _clip_magnitudes(values: Vector, limit: float) -> Vector:
    return minimum(maximum(values, -limit), limit)


@inline
def _sum_neighbours(planes: Float32_2D, plane: Plane, k: int, radius: int) -> Vector:
    total = splat(0)
    for offset in range(-radius, radius + 1):
        total += _load_plane(planes, plane, k + offset)
    return total


@inline
def _compress_magnitudes(magnitudes: Vector) -> Vector:
    return log(magnitudes + _MAGNITUDE_FLOOR)


@inline
def _locate_knot(
    tables: WaveformTables, block_count: int, frame: int, knot: int, knot_count: int
) -> tuple[int, int]:
    """Return the block, and the base layer's frame in it, of one of the knots around `frame`."""
    block_samples = tables.block_frames * tables.bin_count
    position = (4 * frame + 3 + 2 * knot - knot_count) * tables.bin_count // 4
    position = min(max(position, 0), block_count * block_samples - 1)
    return position // block_samples, position % block_samples // tables.envelope.frame_samples


@strict_kernel
def _interpolate_envelopes(
    tables: WaveformTables, blocks: BlockBuffer, block_count: int, frame: int, out: Float32_2D
) -> None:
    """Write each knot's log power, relative to the level of `frame`, to a row of `out`."""
    mapping, level = tables.envelope, blocks.levels[frame // tables.block_frames]
    band_count = blocks.log_spectra.shape[1] // blocks.log_pitch.shape[1]
    bands, fractions, upper = mapping.bands, mapping.fractions, int(band_count > 1)
    for knot in range(ENVELOPE_KNOT_COUNT):
        block, index = _locate_knot(tables, block_count, frame, knot, ENVELOPE_KNOT_COUNT)
        if not blocks.levels[block]:
            # A muted block's envelope says nothing about this frame.
            block, index = _locate_knot(tables, block_count, frame, 0, 1)
        spectrum, row = blocks.log_spectra[block, index * band_count :], out[knot]
        for k in range(len(row)):
            low, high = spectrum[np.uint64(bands[k])], spectrum[np.uint64(bands[k] + upper)]
            row[k] = low + fractions[k] * (high - low)
        gain = 2 * (get_log_amplitude(blocks.levels[block]) - get_log_amplitude(level))
        for k in range(0, len(row), LANES):
            offsets = load(mapping.offsets, (blocks.low_cuts[block], k)) + gain
            log_powers = load(row, k) * mapping.scale + offsets
            store(row, k, minimum(maximum(log_powers, _MIN_LOG_POWER), _MAX_LOG_POWER))


@inline
def _average_envelopes(envelopes: Float32_2D, k: int) -> Vector:
    outer = load(envelopes, (0, k)) + load(envelopes, (3, k))
    return 0.125 * outer + 0.375 * (load(envelopes, (1, k)) + load(envelopes, (2, k)))


@strict_kernel
def compute_steps(
    tables: WaveformTables,
    workspace: WaveformWorkspace,
    blocks: BlockBuffer,
    block_count: int,
    frame: int,
) -> None:
    """Fill the planes of the step size and the envelope, for `frame` of a segment's `blocks`."""
    planes, envelopes = workspace.planes, workspace.envelopes
    _interpolate_envelopes(tables, blocks, block_count, frame, envelopes)
    powers = splat(0)
    for k in range(0, tables.bin_count, LANES):
        powers += exp(_average_envelopes(envelopes, k))
    log_power = log(splat(reduce_sum(powers) / np.float32(tables.bin_count)))
    gain = _MIN_LOG_STEP + LOG_PER_STEP_INDEX * workspace.step_index
    gains = log_power * tables.step_exponents[1] + gain
    log_amplitude = get_log_amplitude(blocks.levels[frame // tables.block_frames])
    for k in range(0, tables.bin_count, LANES):
        average = _average_envelopes(envelopes, k)
        log_steps = average * tables.step_exponents[0] + load(tables.step_offsets, k)
        log_steps = _clip_magnitudes(log_steps + gains, _MAX_RELATIVE_LOG_STEP)
        _store_plane(planes, Plane.RELATIVE_STEP, k, log_steps)
        _store_plane(planes, Plane.STEP, k, exp(log_steps + log_amplitude))
        _store_plane(planes, Plane.LOG_ENVELOPE, k, 0.5 * average - log_steps)
        _store_plane(planes, Plane.EARLIER_ENVELOPE, k, load(envelopes, (0, k)) - average)
        _store_plane(
            planes, Plane.ENVELOPE_SLOPE, k, load(envelopes, (2, k)) - load(envelopes, (1, k))
        )
        _store_plane(planes, Plane.LATER_ENVELOPE, k, load(envelopes, (3, k)) - average)


@strict_kernel
def _compute_pitch_features(planes: Float32_2D, bin_count: int, log_pitch: Float32_1D) -> None:
    """Describe the harmonics, given the log pitch at each knot."""
    first, second = log_pitch[PITCH_KNOT_COUNT // 2 - 1], log_pitch[PITCH_KNOT_COUNT // 2]
    mean, slope = splat(first + second) * 0.5, absolute(splat(second - first))
    pitch_bins, log_slope = exp(mean) * (NEUTRAL_PITCH_HZ / BIN_HZ), log(slope + 0.004)
    for k in range(0, bin_count, LANES):
        bins = iota() + (k + 0.5)
        harmonics = bins / pitch_bins
        offsets = harmonics - maximum(truncate(harmonics + 0.5), 1)
        distances = minimum(absolute(offsets) * pitch_bins, _MAX_HARMONIC_DISTANCE_BINS)
        _store_plane(planes, Plane.FREQUENCY, k, log(bins + 4))
        _store_plane(planes, Plane.PITCH, k, mean)
        _store_plane(planes, Plane.PITCH_SLOPE, k, log_slope)
        _store_plane(planes, Plane.COMB_COSINE, k, cos_cycles(offsets))
        _store_plane(planes, Plane.COMB_SINE, k, cos_cycles(offsets - 0.25))
        _store_plane(planes, Plane.HARMONIC_DISTANCE, k, distances)


@strict_kernel
def _compute_history_features(planes: Float32_2D, bin_count: int) -> None:
    """Describe the earlier frames and the pitch prediction, in units of this frame's step."""
    for k in range(0, bin_count, LANES):
        scales = 1 / _load_plane(planes, Plane.STEP, k)
        smoothed = _sum_neighbours(planes, Plane.MAGNITUDE, k, _SMOOTHING_RADIUS)
        second = _sum_neighbours(planes, Plane.SECOND_MAGNITUDE, k, 1)
        average = _load_plane(planes, Plane.AVERAGE_MAGNITUDE, k)
        _store_plane(
            planes,
            Plane.PREVIOUS,
            k,
            _compress_magnitudes(_load_plane(planes, Plane.MAGNITUDE, k) * scales),
        )
        _store_plane(planes, Plane.PREVIOUS_SMOOTHED, k, _compress_magnitudes(smoothed * scales))
        _store_plane(planes, Plane.SECOND_PREVIOUS, k, _compress_magnitudes(second * scales))
        _store_plane(planes, Plane.AVERAGE, k, _compress_magnitudes(4 * average * scales))
        if k >= PREDICTED_BINS:
            continue
        cosines = _clip_magnitudes(_load_plane(planes, Plane.PREDICTION, k) * scales, MAX_STEPS)
        sines = _clip_magnitudes(_load_plane(planes, Plane.QUADRATURE, k) * scales, MAX_STEPS)
        _store_plane(planes, Plane.PREDICTION, k, cosines)
        _store_plane(planes, Plane.QUADRATURE, k, sines)
        _store_plane(planes, Plane.PREDICTED, k, log(1 + 4 * absolute(cosines)))
        magnitudes = sqrt(cosines * cosines + sines * sines)
        _store_plane(planes, Plane.PREDICTED_MAGNITUDE, k, log(1 + 4 * magnitudes))
        weights = _sum_neighbours(planes, Plane.WEIGHT_TERM, k, _SMOOTHING_RADIUS) + 1
        correlations = _sum_neighbours(planes, Plane.CORRELATION_TERM, k, _SMOOTHING_RADIUS)
        quadratures = _sum_neighbours(planes, Plane.QUADRATURE_TERM, k, _SMOOTHING_RADIUS)
        _store_plane(planes, Plane.PREVIOUS_CORRELATION, k, correlations / weights)
        _store_plane(planes, Plane.PREVIOUS_QUADRATURE, k, quadratures / weights)


@strict_kernel
def start_frame(
    tables: WaveformTables,
    workspace: WaveformWorkspace,
    blocks: BlockBuffer,
    block_count: int,
    frame: int,
) -> None:
    """Compute the steps of `frame`, and the features that do not depend on its own symbols."""
    planes, knots = workspace.planes, workspace.pitch_knots
    compute_steps(tables, workspace, blocks, block_count, frame)
    for knot in range(len(knots)):
        block, index = _locate_knot(tables, block_count, frame, knot, PITCH_KNOT_COUNT)
        knots[knot] = blocks.log_pitch[block, index]
    _compute_pitch_features(planes, tables.bin_count, knots)
    store(knots, 0, exp(0 - load(knots, 0)) * (PREDICTOR_RATE / NEUTRAL_PITCH_HZ))
    cosines, sines = (
        planes[Plane.PREDICTION.value, MARGIN_BINS:],
        planes[Plane.QUADRATURE.value, MARGIN_BINS:],
    )
    predict_frame(tables.pitch_predictor, knots, workspace.predictor, cosines, sines)
    _compute_history_features(planes, tables.bin_count)
    workspace.trellis_state = 0


@inline
def _sum_lanes(values: Vector) -> Vector:
    return splat(reduce_sum(values))


@strict_kernel
def _compute_band_features(planes: Float32_2D, lower_start: int, start: int, stop: int) -> None:
    """Describe the decoded bins `lower_start` to `start`, in the planes from `start` to `stop`."""
    correlation = quadrature = cosine = sine = splat(0)
    weight = magnitude = envelope = residual = splat(1 / LANES)
    for k in range(lower_start, start, LANES):
        magnitudes = absolute(_load_plane(planes, Plane.DECODED, k))
        correlation += _load_plane(planes, Plane.CORRELATION_TERM, k)
        quadrature += _load_plane(planes, Plane.QUADRATURE_TERM, k)
        weight += _load_plane(planes, Plane.WEIGHT_TERM, k)
        magnitude += magnitudes
        envelope += exp(_load_plane(planes, Plane.LOG_ENVELOPE, k))
        residual += absolute(_load_plane(planes, Plane.RESIDUAL, k))
        cosine += magnitudes * _load_plane(planes, Plane.COMB_COSINE, k)
        sine += magnitudes * _load_plane(planes, Plane.COMB_SINE, k)
    weight, magnitude = _sum_lanes(weight), _sum_lanes(magnitude)
    correlation, quadrature = _sum_lanes(correlation) / weight, _sum_lanes(quadrature) / weight
    cosine, sine = _sum_lanes(cosine) / magnitude, _sum_lanes(sine) / magnitude
    gain, residual = log(magnitude / _sum_lanes(envelope)), log(_sum_lanes(residual))
    for k in range(start, stop, LANES):
        _store_plane(planes, Plane.BAND_CORRELATION, k, correlation)
        _store_plane(planes, Plane.BAND_QUADRATURE, k, quadrature)
        _store_plane(planes, Plane.BAND_GAIN, k, gain)
        _store_plane(planes, Plane.BAND_RESIDUAL, k, residual)
        _store_plane(planes, Plane.BAND_COMB_COSINE, k, cosine)
        _store_plane(planes, Plane.BAND_COMB_SINE, k, sine)


@strict_kernel
def predict_band(tables: WaveformTables, workspace: WaveformWorkspace, band: int) -> None:
    """Compute the means, scales and neighbours' weights of `band`, once those below are decoded."""
    planes, edges = workspace.planes, tables.band_edges
    start, stop = edges[band], edges[band + 1]
    _compute_band_features(planes, edges[max(band - 1, 0)], start, stop)
    first, end, activations = MARGIN_BINS + start, MARGIN_BINS + stop, workspace.activations
    apply_strict_network(tables.context_network, flatten_array(planes), first, end, activations)
    for k in range(start, stop, LANES):
        log_scales = _load_plane(planes, Plane.SCALE, k) + _load_plane(
            planes, Plane.LOG_ENVELOPE, k
        )
        _store_plane(
            planes,
            Plane.SCALE,
            k,
            exp(_clip_magnitudes(log_scales + LOG_SCALE_OFFSET, MAX_LOG_SCALE)),
        )
        for plane in (Plane.FIRST_SCALE_WEIGHT, Plane.SECOND_SCALE_WEIGHT):
            log_weights = _load_plane(planes, plane, k) + LOG_SCALE_WEIGHT_OFFSET
            _store_plane(planes, plane, k, exp(minimum(maximum(log_weights, -MAX_LOG_SCALE), 0)))
        # The weights' magnitudes add up to less than 1, so the filter along frequency is stable.
        first = _load_plane(planes, Plane.FIRST_MEAN_WEIGHT, k)
        second = _load_plane(planes, Plane.SECOND_MEAN_WEIGHT, k)
        totals = 1 + absolute(first) + absolute(second)
        _store_plane(planes, Plane.FIRST_MEAN_WEIGHT, k, first / totals)
        _store_plane(planes, Plane.SECOND_MEAN_WEIGHT, k, second / totals)
        gains = _clip_magnitudes(_load_plane(planes, Plane.PREDICTION_GAIN, k), MAX_PREDICTION_GAIN)
        means = gains * _load_plane(planes, Plane.PREDICTION, k)
        gains = _clip_magnitudes(_load_plane(planes, Plane.QUADRATURE_GAIN, k), MAX_PREDICTION_GAIN)
        _store_plane(
            planes, Plane.MEAN, k, means + gains * _load_plane(planes, Plane.QUADRATURE, k)
        )


@strict_kernel
def finish_band(planes: Float32_2D, start: int, stop: int) -> None:
    """Scale the decoded bins `start` to `stop`, and measure how well they were predicted."""
    for k in range(start, stop, LANES):
        values = _clip_magnitudes(
            _load_plane(planes, Plane.MEAN, k) + _load_plane(planes, Plane.RESIDUAL, k), MAX_STEPS
        )
        values = select_less(absolute(values), MIN_STEPS, 0, values)
        _store_plane(planes, Plane.DECODED, k, values)
        _store_plane(planes, Plane.COEFFICIENT, k, values * _load_plane(planes, Plane.STEP, k))
        cosines, sines = (
            _load_plane(planes, Plane.PREDICTION, k),
            _load_plane(planes, Plane.QUADRATURE, k),
        )
        powers = values * values + 0.5 * (cosines * cosines + sines * sines)
        # Each term is compressed, so that the strongest harmonic does not decide a sum alone.
        scales = 1 / sqrt(1 + powers)
        _store_plane(planes, Plane.CORRELATION_TERM, k, 2 * values * cosines * scales)
        _store_plane(planes, Plane.QUADRATURE_TERM, k, 2 * values * sines * scales)
        _store_plane(planes, Plane.WEIGHT_TERM, k, powers * scales)


@strict_kernel
def finish_frame(tables: WaveformTables, workspace: WaveformWorkspace) -> None:
    """Add the decoded frame to the history."""
    planes = workspace.planes
    for k in range(0, tables.bin_count, LANES):
        magnitudes = absolute(_load_plane(planes, Plane.COEFFICIENT, k))
        # The floor keeps the average from decaying into denormal numbers.
        floored = magnitudes + MIN_STEPS * _load_plane(planes, Plane.STEP, k)
        average = _load_plane(planes, Plane.AVERAGE_MAGNITUDE, k)
        _store_plane(
            planes, Plane.AVERAGE_MAGNITUDE, k, average + _AVERAGING_RATE * (floored - average)
        )
        _store_plane(planes, Plane.SECOND_MAGNITUDE, k, _load_plane(planes, Plane.MAGNITUDE, k))
        _store_plane(planes, Plane.MAGNITUDE, k, magnitudes)
    coefficients = planes[Plane.COEFFICIENT.value, MARGIN_BINS:]
    update_pitch_predictor(tables.pitch_predictor, coefficients, workspace.predictor)
