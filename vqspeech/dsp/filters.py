"""Butterworth biquad cascades, and the low-shelf filters that model a recording's channel.

The filters are designed here because importing SciPy would slow every start.

A payload's *low cut* is the index of a low-shelf filter that models a telephone channel or a
microphone with little bass. The spectral envelope is too smooth to represent so steep a slope, and
would fill the stop band with spurious harmonics. The encoder therefore inverts the filter, and the
decoder applies it again. Each shelf has Butterworth poles at its corner frequency and Butterworth
zeros below it, so its inverse is also stable.
"""

from functools import lru_cache

import numpy as np

from vqspeech.arrays import Array, Float32_1D, Float64, Float64_2D
from vqspeech.kernels import kernel

# A filter state below this is flushed to zero before it decays into slow denormal numbers.
FILTER_STATE_THRESHOLD = 1e-12

# Each entry is (order, attenuation in dB, corner frequency in Hz). Index 0 is a flat response.
_LOW_CUTS = (
    (0, 0, 0),
    (4, 10, 300),
    (4, 20, 300),
    (8, 20, 300),
    (8, 30, 300),
    (8, 40, 300),
    (12, 30, 320),
    (12, 40, 320),
)
LOW_CUT_COUNT = len(_LOW_CUTS)


def compute_low_shelf_responses(frequencies_hz: Float64) -> Float64:
    """Return the power response [low cuts, frequencies] of each shelf's analogue prototype."""
    responses = np.ones((LOW_CUT_COUNT, len(frequencies_hz)))
    for low_cut, (order, attenuation_db, corner_hz) in enumerate(_LOW_CUTS[1:], 1):
        ratios = (frequencies_hz / corner_hz) ** (2 * order)
        responses[low_cut] = (ratios + 10 ** (-attenuation_db / 10)) / (ratios + 1)
    return responses


def compute_butterworth_poles(order: int, corner_hz: float, sample_rate: int) -> Float64:
    """Return each pole pair's polynomial in 1/z as [order / 2, 3], by the bilinear transform.

    With the numerator (1 − 1/z)², a row is a high-pass section with unit gain at Nyquist.
    """
    k = np.tan(np.pi * corner_hz / sample_rate)
    damping = 2 * k * np.sin(np.pi * np.arange(1, order, 2) / (2 * order))
    coefficients = np.broadcast_arrays(1 + damping + k * k, 2 * (k * k - 1), 1 - damping + k * k)
    return np.column_stack(coefficients)


def create_biquads(numerators: Float64, denominators: Float64) -> Float64:
    """Return normalized rows (b0, b1, b2, a1, a2) for polynomials of shape [sections, 3]."""
    return np.column_stack([numerators, denominators[:, 1:]]) / denominators[:, :1]


@kernel
def apply_biquads(sections: Float64_2D, state: Float64_2D, samples: Float32_1D) -> None:
    """Filter `samples` in place, updating `state` [sections, 2] for the next call."""
    is_idle = False
    for n in range(len(samples)):
        value = np.float64(samples[n])
        is_silent = value == 0
        if is_idle and is_silent:
            continue
        for k in range(len(sections)):
            output = sections[k, 0] * value + state[k, 0]
            state[k, 0] = sections[k, 1] * value + state[k, 1] - sections[k, 3] * output
            state[k, 1] = sections[k, 2] * value - sections[k, 4] * output
            value = output
        samples[n], is_idle = value, is_silent
        if is_silent:
            for k in range(len(sections)):
                is_idle &= abs(state[k, 0]) + abs(state[k, 1]) < FILTER_STATE_THRESHOLD
        if is_idle:
            for k in range(len(sections)):
                state[k, 0] = state[k, 1] = 0.0


@lru_cache(maxsize=4 * LOW_CUT_COUNT)
def design_low_cut_filter(low_cut: int, sample_rate: int, *, inverse: bool = False) -> Float64:
    """Return the biquads of the low-shelf filter with index `low_cut`, or of its inverse."""
    order, attenuation_db, corner_hz = _LOW_CUTS[low_cut]
    zero_hz = corner_hz * 10 ** (-attenuation_db / 20 / max(order, 1))
    zeros = compute_butterworth_poles(order, zero_hz, sample_rate)
    poles = compute_butterworth_poles(order, corner_hz, sample_rate)
    return create_biquads(poles, zeros) if inverse else create_biquads(zeros, poles)


def compute_low_cut_responses(frequencies_hz: Array, sample_rate: int) -> Float64:
    """Return the power response of every low-shelf filter as [LOW_CUT_COUNT, frequencies]."""
    delays = np.exp(-2j * np.pi * np.outer(np.arange(3), frequencies_hz) / sample_rate)
    cascades = (design_low_cut_filter(low_cut, sample_rate) for low_cut in range(LOW_CUT_COUNT))
    responses = [
        np.prod(sections[:, :3] @ delays / (1 + sections[:, 3:] @ delays[1:]), axis=0)
        for sections in cascades
    ]
    return np.abs(responses) ** 2
