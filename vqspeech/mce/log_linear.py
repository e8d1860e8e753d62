"""Log-linear models fitted by maximum likelihood, which is the dual of maximum entropy.

These have dense weights and are solved to convergence. `low_rank` scales to millions of events.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax

from vqspeech.arrays import Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.discrete import DiscreteFamily, entropy
from vqspeech.mce.validation import check_array, check_indices
from vqspeech.utils.validation import check_number

# A Markov network is solved exactly, over a table of joint states × features.
_MAX_TABLE_SIZE, _MAX_FEATURE_COUNT = 1 << 24, 1024
# Errors in the mean of a standardised feature: the solver's target, and the largest accepted.
_TARGET_ERROR, _TOLERANCE = 1e-10, 1e-6


@dataclass(frozen=True, eq=False)
class LogLinearModel:
    """The Gibbs distribution exp(features @ weights) / Z.

    At the maximum-likelihood fit, `entropy` equals −`mean_log_likelihood`.
    """

    probabilities: Float64
    weights: Float64  # θ, which is −β
    entropy: float
    mean_log_likelihood: float


@dataclass(frozen=True, eq=False)
class MarkovNetwork:
    """A joint distribution that factorises over cliques, with an axis for each variable."""

    probabilities: Float64
    cliques: tuple[tuple[int, ...], ...]
    log_potentials: tuple[Float64, ...]  # for each clique, with an axis for each of its variables
    entropy: float
    mean_log_likelihood: float


@dataclass(frozen=True, eq=False)
class ConditionalModel:
    """The conditional distribution P(k | x) ∝ exp(biases[k] + x · weights[:, k])."""

    weights: Float64  # [features, outcomes]
    biases: Float64  # [outcomes]

    def log_probabilities(self, features: ArrayLike) -> Float64:
        """Return log P(k | x) as [N, outcomes], for `features` [N, features]."""
        x = check_array("features", features, (None, len(self.weights)))
        return log_softmax(x @ self.weights + self.biases, axis=1)

    def log_likelihoods(self, features: ArrayLike, outcomes: ArrayLike) -> Float64:
        """Return log P(outcome | x) of each event, for `features` [N, features], `outcomes` [N]."""
        log_probabilities = self.log_probabilities(features)
        event_count, outcome_count = log_probabilities.shape
        labels = check_indices("outcomes", outcomes, (event_count,), outcome_count)
        return log_probabilities[np.arange(event_count), labels]


def fit_log_linear(features: ArrayLike, samples: ArrayLike) -> LogLinearModel:
    """Fit the weights of `features` [outcomes, constraints] to the observed outcomes `samples`."""
    family = DiscreteFamily(features)
    outcomes = check_indices("samples", samples, (None,), len(family.features))
    frequencies = np.bincount(outcomes, minlength=len(family.features)) / len(outcomes)
    # The dual that this minimises is the negative mean log-likelihood, up to a constant.
    member = family.posterior(frequencies @ family.features)
    probabilities = family.probabilities(member)
    likelihood = float(np.log(probabilities[outcomes]).mean())
    return LogLinearModel(probabilities, -member.multipliers, entropy(probabilities), likelihood)


def fit_markov_network(
    samples: ArrayLike, cliques: Sequence[Sequence[int]], state_counts: Sequence[int]
) -> MarkovNetwork:
    """Fit a Markov network to `samples` [M, variables], with a full table for each clique.

    Variable v takes the states 0 … state_counts[v] − 1. Each of `cliques` lists variable indices.
    """
    shape = tuple(check_indices("state_counts", state_counts, (None,), _MAX_TABLE_SIZE).tolist())
    rows = check_indices("samples", samples, (None, len(shape)), max(shape))
    if np.any(rows >= shape):
        raise VQSpeechError(f"a sample has a state outside state_counts {shape}: states start at 0")
    scopes = tuple(
        tuple(check_indices("a clique", clique, (None,), len(shape)).tolist()) for clique in cliques
    )
    if not scopes or any(len(set(scope)) < len(scope) for scope in scopes):
        raise VQSpeechError("pass at least one clique, and no variable twice in a clique")
    table_shapes = [[shape[variable] for variable in scope] for scope in scopes]
    sizes = [math.prod(table_shape) for table_shape in table_shapes]
    if math.prod(shape) * sum(sizes) > _MAX_TABLE_SIZE or sum(sizes) > _MAX_FEATURE_COUNT:
        raise VQSpeechError(
            f"{math.prod(shape)} joint states × {sum(sizes)} clique states is too large to solve "
            f"exactly: the limits are {_MAX_TABLE_SIZE} for the product and {_MAX_FEATURE_COUNT} "
            "for the clique states"
        )
    states = np.indices(shape).reshape(len(shape), -1)
    indicators = [
        np.ravel_multi_index(tuple(states[list(scope)]), table_shape)[:, None] == np.arange(size)
        for scope, table_shape, size in zip(scopes, table_shapes, sizes, strict=True)
    ]
    model = fit_log_linear(np.hstack(indicators), np.ravel_multi_index(tuple(rows.T), shape))
    weights = np.split(model.weights, np.cumsum(sizes)[:-1])
    potentials = tuple(map(np.reshape, weights, table_shapes))
    joint = model.probabilities.reshape(shape)
    return MarkovNetwork(joint, scopes, potentials, model.entropy, model.mean_log_likelihood)


def fit_conditional(
    features: ArrayLike,
    outcomes: ArrayLike,
    outcome_count: int,
    *,
    weight_decay: float = 0.0,
    max_steps: int = 500,
) -> ConditionalModel:
    """Maximise Σ log P(outcome | x) − weight_decay × |weights|² / 2 over N events.

    `features` is [N, features], and `outcomes` is [N]. Without weight decay, the result has the
    maximum conditional entropy among the models that match each outcome's count and feature sums.
    """
    x = check_array("features", features, (None, None))
    labels = check_indices("outcomes", outcomes, x.shape[:1], outcome_count)
    weight_decay = check_number("weight_decay", weight_decay, 0)
    event_count, centre = len(x), x.mean(axis=0)
    scale = np.sqrt(x.var(axis=0) + weight_decay / event_count)
    scale[np.ptp(x, axis=0) == 0] = np.inf
    design = np.column_stack([(x - centre) / scale, np.ones(event_count)])
    decay = np.append(weight_decay / event_count / scale**2, 0)[:, None]
    shape = design.shape[1], outcome_count

    @lru_cache(maxsize=2)
    def predict_outcomes(point: bytes) -> tuple[Float64, Float64]:
        log_probabilities = log_softmax(design @ np.frombuffer(point).reshape(shape), axis=1)
        return log_probabilities[np.arange(event_count), labels], np.exp(log_probabilities)

    def compute_loss_and_gradient(point: Float64) -> tuple[float, Float64]:
        weights = point.reshape(shape)
        log_likelihoods, probabilities = predict_outcomes(point.tobytes())
        errors = probabilities - (labels[:, None] == np.arange(outcome_count))
        loss = np.sum(decay * weights**2) / 2 - log_likelihoods.mean()
        return loss, (design.T @ errors / event_count + decay * weights).ravel()

    def multiply_by_hessian(point: Float64, vector: Float64) -> Float64:
        probabilities, direction = predict_outcomes(point.tobytes())[1], vector.reshape(shape)
        logits = design @ direction
        logits -= np.vecdot(probabilities, logits)[:, None]
        return (design.T @ (probabilities * logits) / event_count + decay * direction).ravel()

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(shape).ravel(),
        jac=True,
        hessp=multiply_by_hessian,
        method="trust-ncg",
        options={"gtol": _TARGET_ERROR, "maxiter": max_steps},
    )
    if not np.abs(result.jac).max() < _TOLERANCE:
        raise VQSpeechError("the solver did not converge: increase weight_decay or max_steps")
    solution = result.x.reshape(shape)
    weights = solution[:-1] / scale[:, None]
    return ConditionalModel(weights, solution[-1] - centre @ weights)
