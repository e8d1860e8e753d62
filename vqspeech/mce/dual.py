"""Newton's method on the convex dual λ(β) + β·F, whose minimiser β has the expected values F."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Protocol

import numpy as np
from scipy.optimize import minimize

from vqspeech.arrays import Float64
from vqspeech.errors import VQSpeechError

# The largest relative error of an expected value in a successful solution.
TOLERANCE = 1e-9
# The solver stops at this relative error, unless rounding stalls it first.
_TARGET_ERROR = 1e-13
_MAX_CONTINUATION_STEPS, _ITERATIONS_PER_CONTINUATION_STEP = 40, 6
# After this many steps the whitening transform is out of date, and is computed again.
_MAX_TRUST_REGION_STEPS = 12
# Below this gradient norm, a step's gain is lost to rounding in the trust region's ratio test.
_MIN_GRADIENT_NORM = 1e-5
_MIN_CURVATURE, _MIN_DEVIATION_RATIO = 1e-15, 1e-3
_TINY = np.finfo(float).tiny

NOT_CONVERGED_MESSAGE = (
    "the solver did not converge: the expected values are infeasible, or too near the boundary of "
    "the feasible set; check them, or use a prior that is nearer to them"
)

# A function's value, gradient and Hessian, or None outside its domain.
_Expansion = tuple[float, Float64, Float64] | None


class LogPartition(Protocol):
    """The log-partition function λ(β) and its derivatives, as in `ExponentialFamily`."""

    def offset(self, multipliers: Float64) -> float: ...

    def moments(self, multipliers: Float64) -> tuple[Float64, Float64]: ...


def solve_by_continuation(family: LogPartition, target: Float64, start: Float64) -> Float64:
    """Return the multipliers for the expected values `target`, from the multipliers `start`.

    Newton's method converges slowly once a long step has ended near the boundary of λ's domain.
    Intermediate targets avoid that: convex combinations of feasible expected values are feasible.
    """
    beta, fraction = start, 1.0
    for _ in range(_MAX_CONTINUATION_STEPS):
        intermediate = fraction * target + (1 - fraction) * family.moments(beta)[0]
        solution = solve_by_newton(
            family, intermediate, beta, max_iterations=_ITERATIONS_PER_CONTINUATION_STEP
        )
        if solution is None:
            fraction /= 4
        elif fraction == 1:
            return solution
        else:
            beta, fraction = solution, min(4 * fraction, 1)
    raise VQSpeechError(NOT_CONVERGED_MESSAGE)


def solve_by_newton(
    family: LogPartition,
    target: Float64,
    start: Float64,
    *,
    max_iterations: int,
    min_scale: float = _TINY,
) -> Float64 | None:
    """Return the multipliers for the expected values `target`, or None without convergence.

    Each error is divided by |target| + its feature's standard deviation + `min_scale`.
    """
    beta = best = start
    min_error = np.inf
    for _ in range(max_iterations):
        mean, covariance = family.moments(beta)
        deviations = np.sqrt(np.diag(covariance))
        error = np.max(np.abs(mean - target) / (np.abs(target) + deviations + min_scale))
        has_stalled = min_error < TOLERANCE and error >= min_error
        if error < min_error:
            best, min_error = beta, error
        if error < _TARGET_ERROR or has_stalled:
            break
        # The damping bounds the step for a feature that has little variance and a large error.
        damping = np.diag((_MIN_DEVIATION_RATIO * (mean - target)) ** 2)
        axes = _compute_whitening(covariance + damping)
        objective = partial(_evaluate_dual, family, target, beta, axes)
        beta = beta + axes @ _run_trust_region(objective, len(beta))
    return best if min_error < TOLERANCE else None


def _evaluate_dual(
    family: LogPartition, target: Float64, origin: Float64, axes: Float64, step: Float64
) -> _Expansion:
    beta = origin + axes @ step
    offset = family.offset(beta)
    if not np.isfinite(offset):
        return None
    mean, covariance = family.moments(beta)
    return offset + float(beta @ target), (target - mean) @ axes, axes.T @ covariance @ axes


def _compute_whitening(covariance: Float64) -> Float64:
    """Return the matrix W for which Wᵀ `covariance` W is the identity, up to rounding errors."""
    deviations = np.sqrt(np.diag(covariance))
    deviations[deviations < np.sqrt(_TINY)] = 1
    values, vectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    return vectors / np.sqrt(np.maximum(values, _MIN_CURVATURE)) / deviations[:, None]


# Trial steps may overflow, as may an unbounded problem. The caller checks the result.
@np.errstate(all="ignore")
def _run_trust_region(objective: Callable[[Float64], _Expansion], dimension: int) -> Float64:
    """Return a step from the origin towards the minimum of `objective`, whose Hessian is near I."""

    @lru_cache(maxsize=2)
    def evaluate_cached(point: bytes) -> tuple[float, Float64, Float64]:
        expansion = objective(np.frombuffer(point))
        if expansion is None or not all(np.isfinite(term).all() for term in expansion):
            return np.inf, np.zeros(dimension), np.eye(dimension)
        return expansion

    origin = np.zeros(dimension)
    _, gradient, hessian = evaluate_cached(origin.tobytes())
    if np.linalg.norm(gradient) < _MIN_GRADIENT_NORM:
        step: Float64 = np.negative(np.linalg.lstsq(hessian, gradient)[0])
        return step if np.isfinite(evaluate_cached(step.tobytes())[0]) else origin
    return minimize(
        lambda point: evaluate_cached(point.tobytes())[:2],
        origin,
        jac=True,
        hess=lambda point: evaluate_cached(point.tobytes())[2],
        method="trust-exact",
        options={"gtol": _MIN_GRADIENT_NORM, "maxiter": _MAX_TRUST_REGION_STEPS},
    ).x
