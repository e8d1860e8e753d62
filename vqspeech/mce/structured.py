"""Maximum-likelihood covariances with a linear structure (Burg, Luenberger and Wenger, 1982).

This is rule (18) over a continuum of classes. For a sample covariance S, the cost of R is
log|R| + tr(R⁻¹ S). It is not convex, so Newton's method runs from many starting points. Call
overhead dominates small problems, so the solver's arrays have a row for each starting point.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import qr
from scipy.optimize import minimize

from vqspeech.arrays import Array, Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.validation import check_array, check_covariance, check_symmetric
from vqspeech.utils.validation import check_integer

# A sample far from the structure often has several optima, and the best may have a small basin.
_DEFAULT_START_COUNT = 64
# The cost is convex where R < 2S. Elsewhere it exceeds its value at R = S by at least this much,
# so a minimum with a smaller excess cost is the global one.
_GLOBAL_MINIMUM_EXCESS = np.log(2) - 0.5
_RANK_TOLERANCE = 1e-12
# A starting point is a random walk from the centre. Each step scales some variance by this ratio.
_WALK_STEP_COUNT, _WALK_VARIANCE_RATIO = 3, 0.1
# The maximum number of elements in the whitened bases of one batch of starting points.
_MAX_BATCH_ELEMENTS = 1 << 16
# Each start costs O(N⁴), so above this N the search stops if its first few minima are equal.
_EARLY_STOP_SIZE, _EARLY_STOP_START_COUNT, _EXCESS_TOLERANCE = 32, 3, 1e-7

# Gradient norms: the solver's target, and the largest accepted. The cost's error is their square.
_TARGET_GRADIENT_NORM, _MAX_GRADIENT_NORM = 1e-9, 1e-4
_MAX_NEWTON_STEPS = 300
# The multiples of the Newton step that the line search evaluates.
_STEP_SIZES = 2.0 ** np.arange(-8, 6.5, 0.5)
# Below this gradient norm, their costs differ by less than the rounding error.
_MIN_LINE_SEARCH_GRADIENT_NORM = 1e-5


def toeplitz_covariance(
    sample_covariance: ArrayLike, *, starts: int = _DEFAULT_START_COUNT
) -> Float64:
    """Return the Toeplitz matrix that maximises (18): the covariance of a stationary process."""
    lags = np.arange(len(check_symmetric("the sample covariance", sample_covariance)))
    diagonals = np.abs(lags[:, None] - lags) == lags[:, None, None]
    return structured_covariance(sample_covariance, diagonals, starts=starts)


def structured_covariance(
    sample_covariance: ArrayLike, basis: ArrayLike, *, starts: int = _DEFAULT_START_COUNT
) -> Float64:
    """Return the combination of the symmetric matrices `basis` [count, N, N] that maximises (18).

    Unless the first maximum is provably global, the result is the best from `starts` deterministic
    starting points. For N over 32, the search stops early if the first three give the same value.
    """
    sample = check_covariance("the sample covariance", sample_covariance)
    start_count = check_integer("starts", starts, 1)
    matrices = _select_independent_matrices(check_array("basis", basis, (None, *sample.shape)))
    best_weights, min_excess, excesses = None, np.inf, []
    for weights, excess in _iterate_minima(matrices, np.linalg.cholesky(sample), start_count):
        if excess < min_excess:
            best_weights, min_excess = weights, excess
        excesses.append(excess)
        can_stop_early = (
            len(sample) > _EARLY_STOP_SIZE
            and len(excesses) == _EARLY_STOP_START_COUNT
            and max(excesses) < min_excess + _EXCESS_TOLERANCE
        )
        if min_excess < _GLOBAL_MINIMUM_EXCESS or can_stop_early:
            break
    if best_weights is None:
        raise VQSpeechError(
            "the solver did not converge: the sample covariance is nearly singular; "
            "add a small constant to its diagonal"
        )
    return np.einsum("a,aij->ij", best_weights, matrices)


def _select_independent_matrices(basis: Float64) -> Float64:
    """Return a linearly independent subset that spans `basis`, each scaled to a maximum of 1."""
    symmetric = [check_symmetric(f"basis matrix {n}", matrix) for n, matrix in enumerate(basis)]
    scaled = np.array([matrix / np.abs(matrix).max() for matrix in symmetric if matrix.any()])
    if not scaled.size:
        raise VQSpeechError("the basis is all zero: pass matrices that can sum to a covariance")
    triangle, pivots = qr(scaled.reshape(len(scaled), -1).T, mode="r", pivoting=True)
    return scaled[pivots[: np.count_nonzero(np.abs(np.diag(triangle)) > _RANK_TOLERANCE)]]


def _find_feasible_weights(matrices: Float64) -> Float64:
    """Return the weights of a positive definite sum of `matrices`, penalising eigenvalues < 1."""
    (axes,), (triangle,) = _whiten_basis(np.eye(matrices.shape[1])[None], matrices)

    def compute_penalty_and_gradient(point: Float64) -> tuple[float, Float64]:
        values, vectors = np.linalg.eigh(np.tensordot(point, axes, 1))
        deficits = np.minimum(values - 1, 0)
        return deficits @ deficits / 2, np.tensordot(axes, (vectors * deficits) @ vectors.T)

    start = np.trace(axes, axis1=1, axis2=2)
    point = minimize(
        compute_penalty_and_gradient, start, jac=True, method="BFGS", options={"gtol": 1e-12}
    ).x
    if np.linalg.eigvalsh(np.tensordot(point, axes, 1))[0] < 0.5:
        raise VQSpeechError(
            "the structure is infeasible: no sum of the basis is positive definite; "
            "add a matrix such as the identity"
        )
    return np.linalg.solve(triangle, point)


def _iterate_minima(
    matrices: Float64, sample_cholesky: Array, start_count: int
) -> Iterator[tuple[Float64, float]]:
    """Yield the weights and excess cost from a central starting point, then from random ones."""
    generator = np.random.default_rng(0)
    centre = _find_feasible_weights(matrices)[None]
    yield from zip(*_find_local_minima(centre, matrices, sample_cholesky), strict=True)
    batch_size = max(_MAX_BATCH_ELEMENTS // matrices.size, 1)
    for offset in range(1, start_count, batch_size):
        starts = centre.repeat(min(batch_size, start_count - offset), axis=0)
        _apply_random_walk(starts, matrices, generator)
        yield from zip(*_find_local_minima(starts, matrices, sample_cholesky), strict=True)


def _apply_random_walk(weights: Float64, matrices: Float64, generator: np.random.Generator) -> None:
    """Move each row of `weights` in place towards the boundary of the positive definite cone."""
    walks = generator.standard_normal((len(weights), _WALK_STEP_COUNT, len(matrices)))
    for directions in walks.swapaxes(0, 1):
        inverses = _invert_cholesky_factors(weights, matrices)
        is_feasible = np.isfinite(inverses[:, 0, 0])
        axes, triangles = _whiten_basis(inverses[is_feasible], matrices)
        eigenvalues = np.linalg.eigvalsh(np.einsum("na,naij->nij", directions[is_feasible], axes))
        norms = np.maximum(-eigenvalues[:, :1], _WALK_VARIANCE_RATIO * eigenvalues[:, -1:])
        steps = directions[is_feasible] * (1 - _WALK_VARIANCE_RATIO) / norms
        weights[is_feasible] += np.linalg.solve(triangles, steps[..., None])[..., 0]


def _find_local_minima(
    starts: Float64, matrices: Float64, sample_cholesky: Float64
) -> tuple[Float64, Float64]:
    """Return the weights of a local minimum for each of `starts`, and its excess cost over R = S.

    The excess is inf without convergence. Steps are computed where R is whitened to I, since the
    cost along a line and the distance to the positive definite boundary have closed forms there.
    """
    weights, size = starts.copy(), len(sample_cholesky)
    excesses, last_norms = np.full((2, len(starts)), np.inf)
    active = np.arange(len(starts))
    for _ in range(_MAX_NEWTON_STEPS):
        inverses = _invert_cholesky_factors(weights[active], matrices)
        # Rounding can make a nearly singular matrix indefinite.
        if not (is_feasible := np.isfinite(inverses[:, 0, 0])).all():
            last_norms[active[~is_feasible]] = np.inf
            active, inverses = active[is_feasible], inverses[is_feasible]
        whitened = inverses @ sample_cholesky
        # The optimal overall scale has a closed form.
        scales = np.sqrt(np.einsum("nij,nij->n", whitened, whitened) / size)[:, None, None]
        weights[active] *= scales[:, 0] ** 2
        whitened /= scales
        excesses[active] = -2 * np.log(np.abs(whitened.diagonal(0, 1, 2))).sum(axis=1)
        axes, triangles = _whiten_basis(inverses / scales, matrices)
        samples = whitened @ whitened.mT
        gradients = np.einsum("naij,nij->na", axes, np.eye(size) - samples)
        norms = np.sqrt(np.vecdot(gradients, gradients))
        pending = (norms >= _TARGET_GRADIENT_NORM) & (
            (norms < last_norms[active]) | (norms >= _MAX_GRADIENT_NORM)
        )
        last_norms[active] = norms
        if not len(active := active[pending]):
            break
        steps = _compute_steps(axes[pending], samples[pending], gradients[pending], norms[pending])
        weights[active] += np.linalg.solve(triangles[pending], steps[..., None])[..., 0]
    return weights, np.where(last_norms < _MAX_GRADIENT_NORM, excesses, np.inf)


def _invert_cholesky_factors(weights: Float64, matrices: Float64) -> Array:
    """Return L⁻¹ for each R = L Lᵀ of `weights`, or NaN for an R that is not positive definite."""
    try:
        return np.linalg.inv(np.linalg.cholesky(np.einsum("na,aij->nij", weights, matrices)))
    except np.linalg.LinAlgError:
        if len(weights) == 1:
            return np.full_like(matrices[:1], np.nan)
        return np.concatenate(
            [_invert_cholesky_factors(half, matrices) for half in np.array_split(weights, 2)]
        )


def _whiten_basis(inverses: Float64, matrices: Float64) -> tuple[Float64, Float64]:
    """Return the QR factors of the matrices L⁻¹ B L⁻ᵀ, for each L⁻¹ in `inverses`.

    These are orthonormal axes, and the triangular matrix that maps weights to coordinates on them.
    """
    whitened = inverses[:, None] @ matrices @ inverses.mT[:, None]
    axes, triangles = np.linalg.qr(whitened.reshape(*whitened.shape[:2], matrices[0].size).mT)
    return axes.mT.reshape(whitened.shape), triangles


def _compute_steps(
    axes: Float64, samples: Float64, gradients: Float64, gradient_norms: Float64
) -> Float64:
    """Return a Newton step along `axes` for each row, scaled by a line search."""
    size = samples.shape[1]
    flat = axes.reshape(*gradients.shape, -1)
    hessians = flat @ (axes @ (2 * samples - np.eye(size))[:, None]).reshape(flat.shape).mT
    curvatures, principal_axes = np.linalg.eigh((hessians + hessians.mT) / 2)
    # This is a descent direction even near a saddle point, and its norm is at most 1.
    curvatures = np.maximum(abs(curvatures), gradient_norms[:, None])
    coordinates = np.einsum("na,nab->nb", gradients, principal_axes) / curvatures
    directions = -np.einsum("nab,nb->na", principal_axes, coordinates)

    eigenvalues, eigenvectors = np.linalg.eigh(np.einsum("na,naij->nij", directions, axes))
    powers = np.einsum("nik,nik->nk", eigenvectors, samples @ eigenvectors)
    # The step sizes are compressed so that even the largest keeps R positive definite.
    step_sizes = _STEP_SIZES / (1 + _STEP_SIZES * np.maximum(-eigenvalues[:, :1], 0))
    variances = 1 + eigenvalues[..., None] * step_sizes[:, None]
    traces = (powers[..., None] / variances).sum(axis=1)
    costs = np.log(variances).sum(axis=1) + size * np.log(traces)
    best = step_sizes[np.arange(len(step_sizes)), costs.argmin(axis=1)]
    is_unit_step = (gradient_norms < _MIN_LINE_SEARCH_GRADIENT_NORM) & (eigenvalues[:, 0] > -0.5)
    return directions * np.where(is_unit_step, 1, best)[:, None]
