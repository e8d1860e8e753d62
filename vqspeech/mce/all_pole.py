"""The codec's exponential family: stationary Gaussian processes with given autocorrelations."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.fft import dct

from vqspeech.arrays import Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.distortion_names import ITAKURA_SAITO, check_distortion
from vqspeech.mce.distortions import DISTORTIONS, normalize_gain
from vqspeech.mce.family import ExponentialFamily, Member
from vqspeech.mce.lpc import MAX_REFLECTION, levinson, multipliers
from vqspeech.mce.validation import ROUNDING_TOLERANCE, check_array
from vqspeech.utils.validation import check_integer

Spectrum = Callable[[Float64], ArrayLike]


class AllPoleFamily(ExponentialFamily):
    """The spectra S = 1 / (1/P + 2 Σ β[k] cos kω), constrained by autocorrelations r[0 … order].

    Without a prior, the term 1/P is absent: the members are the maximum-entropy all-pole spectra
    g / |A|², and Levinson's recursion finds them exactly. `prior` gives P as a function of ω in
    radians; integrals are then sums over `points` frequencies. λ, β and cross-entropies are per
    sample of the signal, while each of the `samples` that the methods take is an entire frame.
    """

    def __init__(self, order: int, prior: Spectrum | None = None, *, points: int = 16384) -> None:
        self._point_count = check_integer("points", points, 1)
        order = check_integer("order", order, 0, (self._point_count - 1) // 2)
        if prior is not None and not callable(prior):
            raise VQSpeechError("prior must be a function from frequencies in radians to powers")
        self.constraint_count = order + 1
        self.prior = prior
        self._inverse_prior = self._evaluate_inverse_prior(_build_frequency_grid(self._point_count))
        self._mean_log_prior = 0.0 if prior is None else -np.log(self._inverse_prior).mean()

    def spectrum(self, member: Member, frequencies: ArrayLike) -> Float64:
        """Return the power spectrum of `member` at `frequencies` in radians."""
        omega = check_array("frequencies", frequencies)
        series = np.polynomial.chebyshev.chebval(np.cos(omega), 2 * member.multipliers)
        return 1 / (self._evaluate_inverse_prior(omega) + series)

    def statistics(self, samples: ArrayLike) -> Float64:
        return _estimate_autocorrelations(samples, self.constraint_count)

    def log_prior(self, samples: ArrayLike) -> Float64:
        r = _estimate_autocorrelations(samples, min(np.shape(samples)[-1], self._point_count))
        series = _compute_cosine_transform(self._inverse_prior)[: r.shape[1]]
        whitened_power = 2 * r @ series - r[:, 0] * series[0]
        return -(np.log(2 * np.pi) + self._mean_log_prior + whitened_power) / 2

    def log_density(self, member: Member, samples: ArrayLike) -> Float64:
        """Return each frame's log-likelihood in Whittle's approximation, without edge effects."""
        return super().log_density(member, samples) * np.shape(samples)[-1]

    def offset(self, multipliers: Float64) -> float:
        inverse = self._compute_inverse_spectrum(multipliers)
        if inverse.min() <= 0:
            return np.inf
        return -(np.log(inverse).mean() + self._mean_log_prior) / 2

    def moments(self, multipliers: Float64) -> tuple[Float64, Float64]:
        spectrum = 1 / self._compute_inverse_spectrum(multipliers)
        squares, lags = _compute_cosine_transform(spectrum**2), np.arange(self.constraint_count)
        covariance = squares[lags[:, None] + lags] + squares[abs(lags[:, None] - lags)]
        return _compute_cosine_transform(spectrum)[lags], covariance

    def member(self, multipliers: ArrayLike) -> Member:
        member = super().member(multipliers)
        # The sums approximate the integrals only if a finer grid gives the same result.
        finer = self.spectrum(member, _build_frequency_grid(2 * self._point_count))
        errors = _compute_cosine_transform(finer)[: self.constraint_count] - member.expectations
        if finer.min() <= 0 or np.abs(errors).max() > ROUNDING_TOLERANCE * member.expectations[0]:
            raise VQSpeechError(
                f"the spectrum is too sharp for {self._point_count} frequencies: increase points"
            )
        return member

    def solve(self, target: Float64, start: Float64) -> Member:
        offset, beta = _fit_all_pole("the expected values", target)
        if self.prior is None:
            return Member(self, float(offset) / 2, beta / 2, target)
        return super().solve(target, start)

    def _evaluate_inverse_prior(self, omega: Float64) -> Float64:
        if self.prior is None:
            return np.zeros_like(omega)
        return 1 / _check_powers("the prior spectrum", self.prior(omega), omega.shape)

    def _compute_inverse_spectrum(self, beta: Float64) -> Float64:
        # The DCT-III doubles every term except the first.
        return self._inverse_prior + beta[0] + dct(beta, type=3, n=self._point_count)


def itakura_saito(spectrum: ArrayLike, model: ArrayLike) -> Float64:
    """Return the mean of S/P − log(S/P) − 1 along the last axis.

    `spectrum` S and `model` P are powers at uniformly spaced frequencies.
    """
    spectrum, model = _check_powers("spectrum", spectrum), _check_powers("model", model)
    _check_broadcastable(spectrum, model)
    ratio = spectrum / model
    return np.mean(ratio - np.log(ratio) - 1, axis=-1)


def all_pole_distortion(autocorrelations: ArrayLike, model: ArrayLike) -> Float64:
    """Return the exact Itakura–Saito distortion of all-pole spectra: twice their cross-entropy.

    `autocorrelations` and `model` are both autocorrelations [..., p + 1]. Leading axes broadcast.
    """
    r, r_model = check_array("autocorrelations", autocorrelations), check_array("model", model)
    _check_broadcastable(r, r_model)
    frame_offset, _ = _fit_all_pole("the autocorrelations", r)
    offset, beta = _fit_all_pole("the model's autocorrelations", r_model)
    return np.maximum(offset + np.vecdot(beta, r) - frame_offset - 1, 0)


def distortion(autocorrelations: ArrayLike, model: ArrayLike, name: str) -> Float64:
    """Return the distortion `name` between all-pole spectra, given as for `all_pole_distortion`.

    `name` is any distortion that `cluster` accepts. Only "itakura-saito" depends on the gains.
    """
    if check_distortion(name) == ITAKURA_SAITO:
        return all_pole_distortion(autocorrelations, model)
    r, r_model = check_array("autocorrelations", autocorrelations), check_array("model", model)
    _check_broadcastable(r, r_model)
    frames, models = (normalize_gain(array.reshape(-1, r.shape[-1])) for array in (r, r_model))
    measure = DISTORTIONS[name]
    rows = measure.compute_rows(frames)
    codewords = measure.centroids_to_multipliers(measure.autocorrelations_to_centroids(models))
    scores = np.vecdot(rows.reshape(*r.shape[:-1], -1), codewords.reshape(*r_model.shape[:-1], -1))
    return np.maximum(scores - measure.compute_min_scores(rows).reshape(r.shape[:-1]), 0)


def _fit_all_pole(name: str, r: Float64) -> tuple[Float64, Float64]:
    """Return `multipliers` for `r`, or raise an error where `levinson` would clip a coefficient."""
    with np.errstate(all="ignore"):
        reflections, energy = levinson(r)
    if not (np.all(energy > 0) and np.all(np.abs(reflections) < MAX_REFLECTION)):
        raise VQSpeechError(
            f"{name} are infeasible: their Toeplitz matrix is singular or not positive definite; "
            "use the biased estimate, or add a small constant to r[0]"
        )
    return multipliers(reflections, np.log(energy))


def _build_frequency_grid(point_count: int) -> Float64:
    return (np.arange(point_count) + 0.5) * (np.pi / point_count)


def _compute_cosine_transform(values: Float64) -> Float64:
    """Return the mean of `values` × cos kω over the frequency grid, for every k."""
    return dct(values) / (2 * len(values))


def _estimate_autocorrelations(samples: ArrayLike, lag_count: int) -> Float64:
    frames = check_array("samples (frames × time)", samples, (None, None))
    length = frames.shape[1]
    powers = np.abs(np.fft.rfft(frames, length + lag_count)) ** 2
    return np.fft.irfft(powers, length + lag_count)[:, :lag_count] / length


def _check_powers(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Float64:
    powers = check_array(name, values, shape)
    if powers.min() <= 0:
        raise VQSpeechError(f"{name} must be positive powers, not dB: add a floor to any zero")
    return powers


def _check_broadcastable(first: Float64, second: Float64) -> None:
    lengths = zip(first.shape[::-1], second.shape[::-1], strict=False)
    is_last_axis_equal = first.ndim and first.shape[-1:] == second.shape[-1:]
    if not is_last_axis_equal or any(a != b and 1 not in (a, b) for a, b in lengths):
        raise VQSpeechError(
            f"shapes {first.shape} and {second.shape} do not match: "
            "the last axes must be equal, and the others must broadcast"
        )
