"""Linear prediction: all-pole spectra g / |A|², and their multipliers for rule (12).

Every function operates along the last axis. Leading axes are batch dimensions.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Float64, Float64_1D, Float64_2D
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import inline, kernel

# Keeps a filter stable when rounding has made its autocorrelations singular.
MAX_REFLECTION = 1 - 1e-9


def levinson(autocorrelations: ArrayLike) -> tuple[Float64, Float64]:
    """Return the reflection coefficients [..., p] and residual energy g [...] of r[..., p + 1].

    By the sign convention, the last coefficient of A equals the last reflection coefficient.
    All-zero autocorrelations give a flat filter and an energy of 0.
    """
    rows, shape = _flatten_batch("autocorrelations", autocorrelations, min_length=1)
    reflections, energies = np.empty((len(rows), rows.shape[1] - 1)), np.empty(len(rows))
    _solve_normal_equations(rows, np.empty(rows.shape[1]), reflections, energies)
    return reflections.reshape(*shape, rows.shape[1] - 1), energies.reshape(shape)[()]


def reflections_to_lpc(reflections: ArrayLike) -> Float64:
    """Return the coefficients [..., p + 1] of A, starting with 1, for `reflections` [..., p]."""
    rows, shape = _flatten_batch("reflections", reflections, min_length=0)
    lpc = np.empty((len(rows), rows.shape[1] + 1))
    _build_filters(rows, lpc)
    return lpc.reshape(*shape, lpc.shape[1])


def reflections_to_autocorrelations(reflections: ArrayLike, log_gains: ArrayLike) -> Float64:
    """Return r[..., p + 1] for `reflections` [..., p] and log g [...], inverting `levinson`."""
    rows, shape = _flatten_batch("reflections", reflections, min_length=0)
    r = np.empty((len(rows), rows.shape[1] + 1))
    _build_autocorrelations(rows, np.empty(r.shape[1]), r)
    return r.reshape(*shape, r.shape[1]) * np.exp(np.asarray(log_gains, np.float64))[..., None]


def multipliers(reflections: ArrayLike, log_gains: ArrayLike) -> tuple[Float64, Float64]:
    """Return λ [...] and β [..., p + 1] of the spectra with these `reflections` and `log_gains`.

    They are scaled so that λ + β·r − log(residual energy of r) − 1 is the Itakura–Saito distortion
    from autocorrelations r. β is also the cosine series of the inverse spectrum.
    """
    lpc, log_gains = reflections_to_lpc(reflections), np.asarray(log_gains, np.float64)
    beta = np.empty(lpc.shape)
    _compute_cosine_series(lpc.reshape(-1, lpc.shape[-1]), beta.reshape(-1, lpc.shape[-1]))
    return log_gains, beta * np.exp(-log_gains)[..., None]


def _flatten_batch(
    name: str, values: ArrayLike, min_length: int
) -> tuple[Float64, tuple[int, ...]]:
    """Return `values` as a contiguous matrix, and the shape of their leading axes."""
    array = np.asarray(values, np.float64, order="C")
    if not array.ndim or array.shape[-1] < min_length:
        raise VQSpeechError(f"{name} must have their coefficients along the last axis")
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]), array.shape[:-1]


@inline
def _apply_step_up(lpc: Float64, order: int, reflection: float) -> None:
    """Extend the filter `lpc` in place from `order` − 1 to `order`."""
    for i in range(1, order // 2 + 1):
        low, high = lpc[i], lpc[order - i]
        lpc[i], lpc[order - i] = low + reflection * high, high + reflection * low
    lpc[0], lpc[order] = 1, reflection


@inline
def _convolve_past(lpc: Float64, r: Float64, lag: int) -> float:
    """Return the sum of lpc[i] r[`lag` − i] for 0 < i < `lag`."""
    total = 0.0
    for i in range(1, lag):
        total += lpc[i] * r[lag - i]
    return total


@kernel
def _solve_normal_equations(
    rows: Float64_2D, lpc: Float64_1D, reflections: Float64_2D, energies: Float64_1D
) -> None:
    """Run Levinson's recursion on each of the autocorrelation `rows`. `lpc` is scratch."""
    for n in range(len(rows)):
        r, energy = rows[n], rows[n, 0]
        for m in range(1, len(r)):
            k = -(r[m] + _convolve_past(lpc, r, m)) / (energy if energy > 0 else 1.0)
            if abs(k) > MAX_REFLECTION:
                k = MAX_REFLECTION if k > 0 else -MAX_REFLECTION
            _apply_step_up(lpc, m, k)
            reflections[n, m - 1] = k
            energy *= 1 - k * k
        energies[n] = energy


@kernel
def _build_filters(reflections: Float64_2D, filters: Float64_2D) -> None:
    for n in range(len(filters)):
        filters[n, 0] = 1
        for m in range(1, filters.shape[1]):
            _apply_step_up(filters[n], m, reflections[n, m - 1])


@kernel
def _build_autocorrelations(reflections: Float64_2D, lpc: Float64_1D, rows: Float64_2D) -> None:
    """Write the autocorrelations for a residual energy of 1 to `rows`. `lpc` is scratch."""
    for n in range(len(rows)):
        r = rows[n]
        r[0] = 1
        for k in reflections[n]:
            r[0] /= 1 - k * k
        for m in range(1, len(r)):
            _apply_step_up(lpc, m, reflections[n, m - 1])
            r[m] = -(lpc[m] * r[0] + _convolve_past(lpc, r, m))


@kernel
def _compute_cosine_series(filters: Float64_2D, series: Float64_2D) -> None:
    """Write the cosine series of |A|² for each of `filters` to `series`."""
    for n in range(len(filters)):
        for lag in range(filters.shape[1]):
            total, delayed = 0.0, filters[n, lag:]
            for i in range(len(delayed)):
                total += filters[n, i] * delayed[i]
            series[n, lag] = 2 * total if lag else total
