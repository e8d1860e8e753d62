"""Long-term prediction of a frame's low MDCT bins, along the base layer's pitch contour.

The predictor keeps the decoded low band as a signal at 8 kHz, whatever the codec's sample rate. The
first half of the next frame's window is known up to its aliasing. The signal is extended by whole
pitch periods, the extension cancels that aliasing, and the process is repeated.
"""

from typing import Self

import numpy as np

from vqspeech.arrays import Derived, Float32_1D, Float32_2D, Float32_3D
from vqspeech.kernels import Struct, inline, strict_kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, cos_cycles, iota, load, splat, store, truncate
from vqspeech.waveform.mdct import compute_window

# The bins below 1600 Hz. Above that, the decoded pitch is too inexact to predict a phase.
PREDICTED_BINS = 64
PREDICTOR_RATE = 8000
# The pitch contour has this many knots, 10 ms apart and centred on the frame.
PITCH_KNOT_COUNT = 6

# The hop exceeds the longest pitch period, so one hop of history is enough.
_HOP, _KNOT_SPACING = 160, 80
_PASS_COUNT = 3
_BASIS_SCALE = (2 / _HOP) ** 0.5
_COSINE, _SINE = range(2)
# The rows of the predictor's state. The signal is one complete hop, then one hop with aliasing.
_SIGNAL, _EXTENDED, _PREDICTION, _LAGS = range(4)


class PitchPredictorTables(Struct):
    """The windowed bases of the MDCT and the MDST.

    Attributes:
        analysis_basis: [2, samples, bins].
        synthesis_basis: [bins, samples], the transpose of the MDCT's.
    """

    window: Float32_1D
    analysis_basis: Derived[Float32_3D]
    synthesis_basis: Derived[Float32_2D]

    @classmethod
    def allocate(cls) -> Self:
        """Return tables that `prepare_pitch_predictor` completes."""
        return cls(
            compute_window(_HOP),
            allocate_aligned(2, 2 * _HOP, PREDICTED_BINS),
            allocate_aligned(PREDICTED_BINS, 2 * _HOP),
        )


def allocate_predictor_state() -> Float32_2D:
    """Return the state of a predictor whose past is silent. Zeroing it resets it."""
    return allocate_aligned(_LAGS + 1, 3 * _HOP)


@strict_kernel
def prepare_pitch_predictor(tables: PitchPredictorTables) -> None:
    """Fill the bases of `tables`."""
    period = 8 * _HOP
    for n in range(2 * _HOP):
        scale = tables.window[n] * np.float32(_BASIS_SCALE)
        for k in range(0, PREDICTED_BINS, LANES):
            phases = (2 * (iota() + k) + 1) * (2 * n + 1 + _HOP)
            cycles = (phases - truncate(phases / period) * period) / period
            store(tables.analysis_basis, (_COSINE, n, k), cos_cycles(cycles) * scale)
            store(tables.analysis_basis, (_SINE, n, k), cos_cycles(cycles - 0.25) * scale)
        for k in range(PREDICTED_BINS):
            tables.synthesis_basis[k, n] = tables.analysis_basis[_COSINE, n, k]


@inline
def _interpolate_sample(values: Float32_1D, position: np.float32) -> np.float32:
    index = np.uint32(np.int32(position))
    left, right = values[index], values[np.uint32(index + 1)]
    return left + (position - np.float32(index)) * (right - left)


@inline
def _interpolate_cubic(values: Float32_1D, position: np.float32) -> np.float32:
    """Evaluate a Catmull–Rom spline. A straight line would attenuate each repeated period."""
    index = np.int32(position)
    a, b = values[np.uint32(index - 1)], values[np.uint32(index)]
    c, d = values[np.uint32(index + 1)], values[np.uint32(index + 2)]
    t, start_slope, end_slope = position - np.float32(index), c - a, d - b
    cubic = np.float32(0.5) * (start_slope + end_slope) - np.float32(2) * (c - b)
    linear = np.float32(0.5) * start_slope
    return b + t * (linear + t * (c - b - linear - cubic + t * cubic))


@inline
def _interpolate_period(periods: Float32_1D, time: np.float32) -> np.float32:
    """Return the pitch period at `time` in samples from the start of the window."""
    position = time * np.float32(1 / _KNOT_SPACING) + np.float32(0.5)
    return _interpolate_sample(periods, max(position, np.float32(0)))


@strict_kernel
def _extend_signal(window: Float32_1D, periods: Float32_1D, state: Float32_2D) -> None:
    """Write the periodic extension over the next frame's window to `state[_PREDICTION]`."""
    signal, extended, lags = state[_SIGNAL], state[_EXTENDED], state[_LAGS]
    prediction = state[_PREDICTION]
    for n in range(2 * _HOP):
        midpoint = np.float32(n) - np.float32(0.5) * _interpolate_period(periods, np.float32(n))
        lags[n] = _interpolate_period(periods, midpoint)
    copy_array(extended, signal[:_HOP])
    for number in range(_PASS_COUNT):
        # Only the last pass needs the second half of the window.
        for n in range(2 * _HOP if number == _PASS_COUNT - 1 else _HOP):
            value = prediction[n] = _interpolate_cubic(extended, np.float32(_HOP + n) - lags[n])
            if number and n < _HOP:
                mirrored = window[_HOP - 1 - n] * prediction[_HOP - 1 - n]
                value = signal[_HOP + n] + window[n] * (window[n] * value - mirrored)
            extended[_HOP + n] = value


@strict_kernel
def predict_frame(
    tables: PitchPredictorTables,
    periods: Float32_1D,
    state: Float32_2D,
    cosines: Float32_1D,
    sines: Float32_1D,
) -> None:
    """Write the predicted MDCT to `cosines`, and its quadrature, the MDST, to `sines`.

    `periods` has the pitch period at each knot, in samples at `PREDICTOR_RATE`.
    """
    _extend_signal(tables.window, periods, state)
    for k in range(0, PREDICTED_BINS, LANES):
        cosine = sine = splat(0)
        for n in range(2 * _HOP):
            cosine += load(tables.analysis_basis, (_COSINE, n, k)) * state[_PREDICTION, n]
            sine += load(tables.analysis_basis, (_SINE, n, k)) * state[_PREDICTION, n]
        store(cosines, k, cosine)
        store(sines, k, sine)


@strict_kernel
def update_pitch_predictor(
    tables: PitchPredictorTables, coefficients: Float32_1D, state: Float32_2D
) -> None:
    """Advance `state` by one frame with the decoded MDCT `coefficients`."""
    signal = state[_SIGNAL]
    copy_array(signal, signal[_HOP : 2 * _HOP])
    clear_array(signal[_HOP:])
    for k in range(PREDICTED_BINS):
        coefficient = coefficients[k]
        if coefficient != 0:
            for n in range(0, 2 * _HOP, LANES):
                basis = load(tables.synthesis_basis, (k, n))
                store(signal, n, load(signal, n) + basis * coefficient)
