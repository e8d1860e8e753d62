"""Exponential families (2), their posteriors p∘I, cross-entropy (4) and classification rules.

Shore's three rules and maximum likelihood all select the same class.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.dual import solve_by_continuation
from vqspeech.mce.validation import check_array, check_distribution


@dataclass(frozen=True, eq=False)
class Member:
    """One density of an exponential family: q(x) = p(x) exp(−λ − β·f(x))."""

    family: "ExponentialFamily"
    offset: float  # λ, the log-partition function
    multipliers: Float64  # β
    expectations: Float64  # F, the mean of f under q (5)

    def log_density(self, samples: ArrayLike) -> Float64:
        """Return log q(x) of each of `samples`."""
        return self.family.log_density(self, samples)


class ExponentialFamily(ABC):
    """The densities (2) that have the same prior p and constraint functions f.

    A subclass sets `constraint_count` and defines the four abstract methods.
    """

    constraint_count: int

    @abstractmethod
    def statistics(self, samples: ArrayLike) -> Float64:
        """Return f(x) of each of `samples`, shaped [samples, constraints]."""

    @abstractmethod
    def log_prior(self, samples: ArrayLike) -> Float64:
        """Return log p(x) of each of `samples`."""

    @abstractmethod
    def offset(self, multipliers: Float64) -> float:
        """Return λ = log ∫ p exp(−β·f) for the `multipliers` β, or inf if the integral diverges."""

    @abstractmethod
    def moments(self, multipliers: Float64) -> tuple[Float64, Float64]:
        """Return the mean of f, which is −∇λ, and its covariance, which is the Hessian of λ."""

    def member(self, multipliers: ArrayLike) -> Member:
        """Return the member with the `multipliers` β [constraints]. All zeros give the prior."""
        beta = check_array("multipliers", multipliers, (self.constraint_count,))
        offset = float(self.offset(beta))
        if not np.isfinite(offset):
            raise VQSpeechError("these multipliers define no density: its integral diverges")
        mean, covariance = self.moments(beta)
        check_array("the covariance from moments()", covariance, beta.shape * 2)
        return Member(self, offset, beta, check_array("the mean from moments()", mean, beta.shape))

    def posterior(self, expectations: ArrayLike) -> Member:
        """Return p∘I: the density with `expectations` at minimum cross-entropy from p (3)."""
        return self.solve(self.feature_vector(expectations), np.zeros(self.constraint_count))

    def sample_expectations(self, samples: ArrayLike) -> Float64:
        """Return the feature vector F [constraints], the mean of f over `samples` (13)."""
        return self._compute_statistics(samples).mean(axis=0)

    def feature_vector(self, expectations: ArrayLike) -> Float64:
        """Validate `expectations`, and return them as the vector F [constraints]."""
        return check_array("expectations", expectations, (self.constraint_count,))

    def log_density(self, member: Member, samples: ArrayLike) -> Float64:
        """Return the log density of each of `samples` under `member`."""
        exponent = member.offset + self._compute_statistics(samples) @ member.multipliers
        return self.log_prior(samples) - exponent

    def solve(self, target: Float64, start: Float64) -> Member:
        """Return the member with the expected values `target`, from the multipliers `start`.

        This minimises the convex dual λ(β) + β·F. A family with a closed form overrides it.
        """
        return self.member(solve_by_continuation(self, target, self.member(start).multipliers))

    def _compute_statistics(self, samples: ArrayLike) -> Float64:
        shape = None, self.constraint_count
        return check_array("the samples' statistics", self.statistics(samples), shape)


@dataclass(frozen=True, eq=False)
class Decision:
    """The score of every class, and the index of the first class with the minimum score."""

    index: int
    scores: Float64


def posterior(prior: ExponentialFamily | Member, expectations: ArrayLike) -> Member:
    """Return prior∘I for `expectations`, where `prior` is a family or one of its members.

    By (11), the result is the same for a family and for all of its members.
    """
    if isinstance(prior, Member):
        return prior.family.solve(prior.family.feature_vector(expectations), prior.multipliers)
    return prior.posterior(expectations)


def cross_entropy(density: Member, reference: Member) -> float:
    """Return H(q, r) = ∫ q log(q / r) in nats (4), for the members `density` q, `reference` r."""
    _check_common_family([density, reference])
    difference = reference.multipliers - density.multipliers
    return max(float(reference.offset - density.offset + difference @ density.expectations), 0.0)


def classify_by_cross_entropy(expectations: ArrayLike, classes: Sequence[Member]) -> Decision:
    """Select the class q with the minimum H(p∘I, q), by rule (8)."""
    estimate = _check_common_family(classes).posterior(expectations)
    return _select_minimum([cross_entropy(estimate, member) for member in classes])


def classify_by_least_change(expectations: ArrayLike, classes: Sequence[Member]) -> Decision:
    """Select the class q with the minimum H(q∘I, q), by rule (10), which takes q as the prior."""
    _check_common_family(classes)
    scores = [cross_entropy(posterior(member, expectations), member) for member in classes]
    return _select_minimum(scores)


def classify_by_multipliers(expectations: ArrayLike, classes: Sequence[Member]) -> Decision:
    """Select the class with the minimum λ + β·F, by rule (12), which needs no solver.

    `nearest` applies the same rule to many feature vectors F at once.
    """
    features = _check_common_family(classes).feature_vector(expectations)
    return _select_minimum([member.offset + member.multipliers @ features for member in classes])


def classify_by_likelihood(
    samples: ArrayLike, classes: Sequence[Member], class_probabilities: ArrayLike | None = None
) -> Decision:
    """Select the class with the minimum −log p(`samples` | class), by rule (6).

    With `class_probabilities`, the score is −log p(`samples`, class), which gives the MAP class.
    """
    _check_common_family(classes)
    scores = np.array([-member.log_density(samples).sum() for member in classes])
    if class_probabilities is not None:
        probabilities = check_distribution("class_probabilities", class_probabilities, len(classes))
        with np.errstate(divide="ignore"):
            scores -= np.log(probabilities)
    return _select_minimum(scores)


def _select_minimum(values: ArrayLike) -> Decision:
    scores = np.asarray(values, np.float64)
    if not np.isfinite(scores.min()):
        raise VQSpeechError(
            "no class gives the data a nonzero probability: use a prior that allows every sample"
        )
    return Decision(int(scores.argmin()), scores)


def _check_common_family(members: Sequence[Member]) -> ExponentialFamily:
    """Return the family of `members`, which must all belong to the same one."""
    if not len(members) or not all(isinstance(member, Member) for member in members):
        raise VQSpeechError("pass one or more members of a family, as from family.posterior(...)")
    if any(member.family is not members[0].family for member in members):
        raise VQSpeechError("the members belong to different families: create them all from one")
    return members[0].family
