"""Validation of array arguments. Each function returns a copy, or raises an error with `name`."""

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float64
from vqspeech.errors import VQSpeechError

# The largest relative error that is attributed to rounding, including that of float32.
ROUNDING_TOLERANCE = 1e-6
# With a smaller eigenvalue, a correlation matrix's inverse has fewer than four significant digits.
_MIN_EIGENVALUE = 1e-12

Shape = tuple[int | None, ...]


def check_array(
    name: str, values: ArrayLike, shape: Shape | None = None, *, allow_empty: bool = False
) -> Float64:
    """Return `values` as a finite float64 array of `shape`, in which None matches any length.

    An empty array is accepted only if `allow_empty` is set or `shape` contains 0.
    """
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise VQSpeechError(f"{name} must be a rectangular array of real numbers") from None
    if shape is not None and (
        array.ndim != len(shape)
        or any(size not in (None, actual) for size, actual in zip(shape, array.shape, strict=True))
    ):
        expected = str(shape).replace("None", "any")
        raise VQSpeechError(f"{name} must have shape {expected}, not {array.shape}")
    if not (array.size or allow_empty or 0 in (shape or ())):
        raise VQSpeechError(f"{name} must not be empty")
    if not np.isfinite(array).all():
        raise VQSpeechError(f"{name} must be finite: remove any NaN or inf")
    return array


def check_indices(name: str, values: ArrayLike, shape: Shape, count: int) -> Array:
    """Return `values` as an array of `shape` that holds integers from 0 to `count` − 1."""
    array = check_array(name, values, shape)
    if np.any((array < 0) | (array >= count) | (array % 1 != 0)):
        raise VQSpeechError(f"{name} must be integers from 0 to {count - 1}")
    return array.astype(np.intp)


def check_distribution(name: str, values: ArrayLike, length: int | None = None) -> Float64:
    """Return the non-negative weights `values` [length], normalised to a sum of 1."""
    weights = check_array(name, values, (length,))
    if weights.min() < 0 or weights.max() == 0:
        raise VQSpeechError(f"{name} must have no negative value, and not be all zero")
    return weights / weights.sum()


def check_symmetric(name: str, values: ArrayLike, size: int | None = None) -> Float64:
    """Return `values` [size, size] as an exactly symmetric matrix, allowing for rounding errors."""
    matrix = check_array(name, values, (size, size))
    if matrix.shape != matrix.T.shape:
        raise VQSpeechError(f"{name} must be a square matrix, not of shape {matrix.shape}")
    deviations = np.sqrt(np.abs(np.diag(matrix)))
    scale = np.maximum(np.outer(deviations, deviations), np.abs(matrix))
    if np.any(np.abs(matrix - matrix.T) > ROUNDING_TOLERANCE * scale):
        raise VQSpeechError(f"{name} is not symmetric: to symmetrise it, pass (R + R.T) / 2")
    return (matrix + matrix.T) / 2


def check_covariance(
    name: str, values: ArrayLike, size: int | None = None, *, allow_singular: bool = False
) -> Float64:
    """Return `values` [size, size] if it is positive definite, or semidefinite if `allow_singular`.

    The test uses the correlation matrix, so it does not depend on the units of the variables.
    """
    matrix = check_symmetric(name, values, size)
    deviations = np.sqrt(np.abs(np.diag(matrix)))
    deviations[deviations == 0] = 1
    min_eigenvalue = np.linalg.eigvalsh(matrix / np.outer(deviations, deviations))[0]
    if min_eigenvalue < -ROUNDING_TOLERANCE:
        raise VQSpeechError(
            f"{name} is not positive definite: estimate it from M samples as X.T @ X / M"
        )
    if min_eigenvalue < _MIN_EIGENVALUE and not allow_singular:
        raise VQSpeechError(
            f"{name} is singular: use more samples, or add a small constant to its diagonal"
        )
    return matrix
