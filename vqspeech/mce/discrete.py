"""Exponential families over a finite set of outcomes, and maximum-entropy distributions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linprog
from scipy.special import entr, logsumexp, softmax

from vqspeech.arrays import Array, Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.dual import NOT_CONVERGED_MESSAGE, TOLERANCE, solve_by_newton
from vqspeech.mce.family import ExponentialFamily, Member
from vqspeech.mce.validation import check_array, check_distribution, check_indices

# A combination of features with less relative variation than this is treated as constant.
_RANK_TOLERANCE = 1e-12
_MAX_ITERATIONS = 30
_INFEASIBLE_MESSAGE = (
    "the constraints are infeasible: no distribution over the outcomes that the prior "
    "allows has these expected values; check them against the features"
)


class DiscreteFamily(ExponentialFamily):
    """Distributions over the outcomes 0 … K−1, with `features` [K, constraints].

    `prior` [K] is uniform by default.
    """

    def __init__(self, features: ArrayLike, prior: ArrayLike | None = None) -> None:
        table = check_array("features", features, allow_empty=True)
        self.features = table[:, None] if table.ndim == 1 else table
        if self.features.ndim != 2 or not len(table):
            raise VQSpeechError(f"features must be outcomes × constraints, not shape {table.shape}")
        outcome_count, self.constraint_count = self.features.shape
        weights = np.ones(outcome_count) if prior is None else prior
        self.prior = check_distribution("prior", weights, outcome_count)
        with np.errstate(divide="ignore"):
            self._log_prior = np.log(self.prior)

    def probabilities(self, member: Member) -> Float64:
        """Return the probability of each outcome under `member`."""
        return softmax(self._log_prior - self.features @ member.multipliers)

    def statistics(self, samples: ArrayLike) -> Float64:
        return self.features[self._check_outcomes(samples)]

    def log_prior(self, samples: ArrayLike) -> Float64:
        return self._log_prior[self._check_outcomes(samples)]

    def offset(self, multipliers: Float64) -> float:
        return float(logsumexp(self._log_prior - self.features @ multipliers))

    def moments(self, multipliers: Float64) -> tuple[Float64, Float64]:
        probabilities = softmax(self._log_prior - self.features @ multipliers)
        mean = probabilities @ self.features
        centred = self.features - mean
        return mean, (centred.T * probabilities) @ centred

    def feature_vector(self, expectations: ArrayLike) -> Float64:
        return super().feature_vector(
            np.atleast_1d(check_array("expectations", expectations, allow_empty=True))
        )

    def solve(self, target: Float64, start: Float64) -> Member:
        """Return the member with the expected values `target`, from the multipliers `start`.

        The solver uses linearly independent combinations of the normalised features, so units and
        duplicate features have no effect. On the boundary of the feasible set the exact multipliers
        are infinite: the result has finite ones, which give excluded outcomes a probability near 0.
        """
        support = self.features[self.prior > 0]
        centre = support.mean(axis=0)
        ranges = np.ptp(support, axis=0)
        ranges = np.where(ranges > _RANK_TOLERANCE * np.abs(centre), ranges, np.abs(centre) + 1)
        rows, mean = (support - centre) / ranges, (target - centre) / ranges
        _, singular_values, axes = np.linalg.svd(rows, full_matrices=False)
        axes = axes[singular_values > _RANK_TOLERANCE * singular_values.max(initial=1)].T
        if np.any(np.abs(mean) > 1) or np.any(np.abs(mean - axes @ (mean @ axes)) > TOLERANCE):
            raise VQSpeechError(_INFEASIBLE_MESSAGE)
        if not axes.size:
            return self.member(start)
        reduced, initial = DiscreteFamily(rows @ axes, self.prior[self.prior > 0]), start * ranges
        # Errors are relative to the features' range, since their variance is 0 on the boundary.
        solution = solve_by_newton(
            reduced, mean @ axes, initial @ axes, max_iterations=_MAX_ITERATIONS, min_scale=1
        )
        if solution is None:
            is_feasible = _is_in_convex_hull(mean, rows)
            raise VQSpeechError(NOT_CONVERGED_MESSAGE if is_feasible else _INFEASIBLE_MESSAGE)
        return self.member(axes @ solution / ranges)

    def _check_outcomes(self, samples: ArrayLike) -> Array:
        return check_indices("samples", samples, (None,), len(self.features))


@dataclass(frozen=True, eq=False)
class MaximumEntropy:
    """A solution of the form (2): probabilities = prior × exp(−offset − features @ multipliers)."""

    probabilities: Float64
    multipliers: Float64
    offset: float
    entropy: float  # in nats


def maximum_entropy(
    features: ArrayLike, expectations: ArrayLike, prior: ArrayLike | None = None
) -> MaximumEntropy:
    """Return the maximum-entropy distribution under which `features` have the means `expectations`.

    `features` is [outcomes, constraints]. With a `prior` [outcomes], the result is the distribution
    at minimum cross-entropy from it.
    """
    family = DiscreteFamily(features, prior)
    member = family.posterior(expectations)
    probabilities = family.probabilities(member)
    return MaximumEntropy(probabilities, member.multipliers, member.offset, entropy(probabilities))


def entropy(probabilities: ArrayLike) -> float:
    """Return −Σ p log p in nats, where p is `probabilities` normalised to a sum of 1."""
    return float(entr(check_distribution("probabilities", probabilities)).sum())


def _is_in_convex_hull(point: Float64, rows: Float64) -> bool:
    """Return whether some distribution over `rows` has the mean `point`."""
    equations = np.vstack([rows.T, np.ones(len(rows))])
    options = {"primal_feasibility_tolerance": TOLERANCE}
    result = linprog(np.zeros(len(rows)), A_eq=equations, b_eq=np.append(point, 1), options=options)
    return bool(result.success)
