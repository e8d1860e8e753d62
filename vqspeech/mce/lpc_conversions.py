"""Conversions of A(z) = 1 + Σ a[k] z⁻ᵏ to and from LSFs, cepstra and reflection coefficients.

Every function operates along the last axis. Leading axes are batch dimensions.
"""

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float64, Float64_2D
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import inline, kernel
from vqspeech.mce.validation import ROUNDING_TOLERANCE, check_array
from vqspeech.utils.validation import check_integer

MAX_CEPSTRUM_ORDER = 4096

_MAX_NEWTON_STEPS = 100
# Newton's method squares the error, so after a step this small only rounding error remains.
_NEWTON_STEP_TOLERANCE = 1e-9


def lpc_to_reflections(lpc: ArrayLike) -> Float64:
    """Return the reflection coefficients [..., p] of the stable filters `lpc` [..., p + 1]."""
    reflections = compute_reflections(_check_lpc(lpc))
    if len(unstable := np.flatnonzero(~is_stable(reflections))):
        raise VQSpeechError(
            f"filter {unstable[0]} is unstable: every root of A must lie inside the unit circle"
        )
    return reflections


def lpc_to_lsf(lpc: ArrayLike) -> Float64:
    """Return the line spectral frequencies [..., p] of the stable filters `lpc` [..., p + 1].

    They are in radians, in ascending order between 0 and π.
    """
    lpc_to_reflections(lpc)
    return compute_lsf(_check_lpc(lpc))


def lsf_to_lpc(lsf: ArrayLike) -> Float64:
    """Return the filters [..., p + 1] with the line spectral frequencies `lsf` [..., p] in radians.

    A(z) is the mean of the symmetric and antisymmetric polynomials that have these roots.
    """
    angles = _check_coefficients("lsf", lsf)
    if (np.diff(angles, prepend=0, append=np.pi) <= 0).any():
        raise VQSpeechError(
            "line spectral frequencies must increase from 0 to π: pass them sorted, in radians"
        )
    order = angles.shape[-1]
    # Multiplied on the unit circle, since the coefficients of partial products grow and cancel.
    fft_size = 2 * (order // 2 + 1)
    omega = 2 * np.pi * np.arange(fft_size // 2 + 1) / fft_size
    delay = np.exp(-1j * omega)
    response = np.zeros((*angles.shape[:-1], len(omega)), complex)
    real_root_factors = (1, 1 - delay**2) if order % 2 else (1 + delay, 1 - delay)
    for parity, factor in enumerate(real_root_factors):
        cosines = np.moveaxis(np.cos(angles[..., parity::2]), -1, 0)
        product = np.ones(response.shape)
        for cosine in cosines:
            product *= 2 * (np.cos(omega) - cosine[..., None])
        response += product * (factor * delay ** len(cosines) / 2)
    lpc = np.fft.irfft(response, fft_size)[..., : order + 1]
    return lpc / lpc[..., :1]


def lpc_to_cepstrum(lpc: ArrayLike, order: int | None = None) -> Float64:
    """Return the cepstrum c[0 … order] of 1/A, so that log(1/A) = Σ c[n] z⁻ⁿ and c[0] is 0.

    `lpc` is [..., p + 1], and `order` defaults to p.
    """
    a = np.moveaxis(_check_lpc(lpc), -1, 0).copy()
    order = check_integer("order", len(a) - 1 if order is None else order, 0, MAX_CEPSTRUM_ORDER)
    weighted = np.zeros((order + 1, *a.shape[1:]))  # n c[n]
    for n in range(1, len(weighted)):
        end = min(n, len(a))
        weighted[n] = -np.einsum("i...,i...->...", a[1:end], weighted[n - 1 : n - end : -1])
        if n < len(a):
            weighted[n] -= n * a[n]
    return np.moveaxis(weighted, 0, -1) / np.maximum(np.arange(len(weighted)), 1)


def cepstrum_to_lpc(cepstrum: ArrayLike) -> Float64:
    """Return the filters [..., p + 1] whose cepstra begin with c[1 … p]. They may be unstable."""
    c = _check_coefficients("cepstrum", cepstrum)
    weighted = np.moveaxis(c * np.arange(c.shape[-1]), -1, 0).copy()
    a = np.ones_like(weighted)
    for n in range(1, len(a)):
        a[n] = -np.einsum("i...,i...->...", a[:n], weighted[n:0:-1]) / n
    return np.moveaxis(a, 0, -1)


def compute_reflections(lpc: Float64) -> Float64:
    """Return reflection coefficients [..., p] by the step-down recursion, without validation."""
    a = np.moveaxis(lpc, -1, 0).copy()
    with np.errstate(all="ignore"):
        for m in range(len(a) - 1, 1, -1):
            a[1:m] = (a[1:m] - a[m] * a[m - 1 : 0 : -1]) / (1 - a[m] ** 2)
    return np.moveaxis(a[1:], 0, -1)


def is_stable(reflections: Float64) -> Array:
    """Return whether each filter's `reflections` [..., p] all have magnitudes under 1."""
    return np.asarray((np.abs(reflections) < 1).all(axis=-1))


def compute_lsf(lpc: Float64) -> Float64:
    """Return the LSFs [..., p] in radians of the stable filters `lpc`, without validation.

    They are the roots of A(z) ± z⁻ᵖ⁻¹ A(1/z), which interlace on the unit circle. In x = cos ω each
    polynomial is a Chebyshev series with only real roots, so Newton's method converges from a root
    of one to the next root of the other. Unlike a grid search, it misses no close pair.
    """
    order = lpc.shape[-1] - 1
    filters = np.require(lpc.reshape(-1, order + 1), np.float64, ["C", "W"])
    cosines = np.empty((len(filters), order))
    find_lsf_cosines(filters, np.empty((2, order // 2 + 2)), cosines)
    return np.arccos(np.clip(cosines, -1, 1)).reshape(*lpc.shape[:-1], order)


@inline
def _build_chebyshev_series(a: Float64, series: Float64) -> None:
    """Write the first half of both polynomials to `series`, with their roots at z = ±1 removed."""
    order = len(a) - 1
    series[0, 0] = series[1, 0] = 1
    for k in range(1, (order + 1) // 2 + 1):
        series[0, k], series[1, k] = a[k] + a[order + 1 - k], a[k] - a[order + 1 - k]
        if order % 2 == 0:
            series[0, k] -= series[0, k - 1]
            series[1, k] += series[1, k - 1]
        elif k > 1:
            series[1, k] += series[1, k - 2]


@inline
def _evaluate_chebyshev_series(series: Float64, degree: int, x: float) -> tuple[float, float]:
    """Return the value and the derivative of `series` at `x`, by Clenshaw's recurrence."""
    b1 = b2 = d1 = d2 = 0.0
    for k in range(degree):
        b1, b2, d1, d2 = series[k] + 2 * x * b1 - b2, b1, 2 * (b1 + x * d1) - d2, d1
    return series[degree] / 2 + x * b1 - b2, b1 + x * d1 - d2


@kernel
def find_lsf_cosines(filters: Float64_2D, series: Float64_2D, out: Float64_2D) -> None:
    """Write the cosines of each filter's LSFs to `out` [filters, p]. `series` is scratch."""
    order = out.shape[1]
    for n in range(len(filters)):
        _build_chebyshev_series(filters[n], series)
        x = 1.0
        for root in range(order):
            parity = root % 2
            for _ in range(_MAX_NEWTON_STEPS):
                value, slope = _evaluate_chebyshev_series(
                    series[parity], (order + 1 - parity) // 2, x
                )
                # Maehly's correction deflates the earlier roots with no loss of precision.
                for earlier in range(parity, root, 2):
                    slope -= value / (x - out[n, earlier])
                step = value / slope
                if not step > 0:
                    break
                x -= step
                if step < _NEWTON_STEP_TOLERANCE:
                    break
            out[n, root] = x


def _check_coefficients(name: str, values: ArrayLike) -> Float64:
    array = check_array(name, values, allow_empty=True)
    if not array.ndim or not array.shape[-1]:
        raise VQSpeechError(f"{name} must have its coefficients along the last axis")
    return array


def _check_lpc(lpc: ArrayLike) -> Float64:
    array = _check_coefficients("lpc", lpc)
    if (np.abs(array[..., 0] - 1) > ROUNDING_TOLERANCE).any():
        raise VQSpeechError("each filter must begin with 1: SPTK has the gain there, so replace it")
    return array
