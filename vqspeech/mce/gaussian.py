"""Zero-mean Gaussians as an exponential family: Shore's example, (16) to (25)."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cho_solve

from vqspeech.arrays import Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.family import ExponentialFamily, Member
from vqspeech.mce.validation import (
    ROUNDING_TOLERANCE,
    check_array,
    check_covariance,
    check_symmetric,
)


class GaussianFamily(ExponentialFamily):
    """Zero-mean Gaussians, with the constraint functions x[i] x[j] for i ≤ j.

    `prior` is a covariance matrix, which is the identity in Shore's (19). `known` is a symmetric
    mask of the constrained entries, by default all. Expected values may be passed as a matrix,
    whose unconstrained entries are ignored.
    """

    def __init__(self, prior: ArrayLike, known: ArrayLike | None = None) -> None:
        self.prior = check_covariance("the prior covariance", prior)
        size = len(self.prior)
        mask = np.ones((size, size)) if known is None else check_symmetric("known", known, size)
        if not mask.any():
            raise VQSpeechError("known is all zero: set at least one entry")
        self._known = mask != 0
        self._rows, self._columns = np.nonzero(np.triu(mask))
        self.constraint_count = len(self._rows)
        self._prior_precision, self._prior_log_determinant = _invert_matrix(self.prior)

    def covariance(self, member: Member) -> Float64:
        """Return the covariance matrix of `member`."""
        return _invert_matrix(self._compute_precision(member.multipliers))[0]

    def statistics(self, samples: ArrayLike) -> Float64:
        x = self._check_samples(samples)
        return x[:, self._rows] * x[:, self._columns]

    def log_prior(self, samples: ArrayLike) -> Float64:
        x = self._check_samples(samples)
        squares = np.sum(x @ self._prior_precision * x, axis=1)
        return -(squares + self._prior_log_determinant + x.shape[1] * np.log(2 * np.pi)) / 2

    def offset(self, multipliers: Float64) -> float:
        try:
            _, log_determinant = _invert_matrix(self._compute_precision(multipliers))
        except np.linalg.LinAlgError:
            return np.inf
        return -(log_determinant + self._prior_log_determinant) / 2

    def moments(self, multipliers: Float64) -> tuple[Float64, Float64]:
        r, i, j = _invert_matrix(self._compute_precision(multipliers))[0], self._rows, self._columns
        # Isserlis's theorem gives the fourth moments.
        return r[i, j], r[np.ix_(i, i)] * r[np.ix_(j, j)] + r[np.ix_(i, j)] * r[np.ix_(j, i)]

    def feature_vector(self, expectations: ArrayLike) -> Float64:
        values = check_array("expectations", expectations)
        if values.ndim == 2:
            matrix = check_symmetric("the covariance", values, len(self.prior))
            return matrix[self._rows, self._columns]
        return super().feature_vector(values)

    def solve(self, target: Float64, start: Float64) -> Member:
        if not self._known.all():
            return super().solve(target, start)
        matrix = np.empty_like(self.prior)
        matrix[self._rows, self._columns] = matrix[self._columns, self._rows] = target
        precision, log_determinant = _invert_matrix(check_covariance("the covariance", matrix))
        if np.max(np.diag(matrix) / np.diag(self.prior)) * np.finfo(float).eps > ROUNDING_TOLERANCE:
            raise VQSpeechError(
                "the covariance is too large relative to the prior: use the same units for both"
            )
        # (21) and (22), where an off-diagonal multiplier covers both [i, j] and [j, i].
        difference = precision - self._prior_precision
        beta = (difference - np.diag(np.diag(difference)) / 2)[self._rows, self._columns]
        return Member(self, (log_determinant - self._prior_log_determinant) / 2, beta, target)

    def _compute_precision(self, multipliers: Float64) -> Float64:
        upper = np.zeros_like(self.prior)
        upper[self._rows, self._columns] = multipliers
        return self._prior_precision + upper + upper.T

    def _check_samples(self, samples: ArrayLike) -> Float64:
        return check_array("samples", samples, (None, len(self.prior)))


def covariance_score(sample_covariance: ArrayLike, candidate: ArrayLike) -> float:
    """Return −log|C| − tr(C⁻¹ R) of (18), for `sample_covariance` R and `candidate` C."""
    sample = check_covariance("the sample covariance", sample_covariance, allow_singular=True)
    return _score_candidate(sample, candidate, "the candidate")


def classify_covariance(sample_covariance: ArrayLike, candidates: ArrayLike) -> int:
    """Return the index of the covariance in `candidates` [classes, N, N] that maximises (18).

    `sample_covariance` is never inverted, so it may be estimated from fewer than N samples.
    """
    sample = check_covariance("the sample covariance", sample_covariance, allow_singular=True)
    matrices = check_array("candidates", candidates, (None, *sample.shape))
    scores = [_score_candidate(sample, c, f"candidate {n}") for n, c in enumerate(matrices)]
    return int(np.argmax(scores))


def _score_candidate(sample: Float64, candidate: ArrayLike, name: str) -> float:
    precision, log_determinant = _invert_matrix(check_covariance(name, candidate, len(sample)))
    return -log_determinant - float(np.sum(precision * sample))


def _invert_matrix(matrix: Float64) -> tuple[Float64, float]:
    """Return the inverse and log determinant, or raise LinAlgError if not positive definite."""
    cholesky = np.linalg.cholesky(matrix)
    inverse = cho_solve((cholesky, True), np.eye(len(matrix)), check_finite=False)
    return inverse, 2 * float(np.log(np.diag(cholesky)).sum())
