"""The poles of all-pole filters, by Aberth's iteration, which refines all roots together."""

import numpy as np

from vqspeech.arrays import Array, Complex128_2D, Float64, Float64_2D
from vqspeech.kernels import inline, kernel

# Speech has most of its poles near this radius. The angles avoid the real axis and conjugate pairs,
# which the iteration could not leave.
_INITIAL_RADIUS, _INITIAL_ANGLE_OFFSET = 0.93, 0.37
# Convergence is cubic, so after a step this small only rounding error remains.
_STEP_TOLERANCE = 1e-6
# Only a repeated root, to which convergence is linear, needs this many.
_MAX_ITERATIONS = 200
_EPSILON = 1e-300


def compute_poles(lpc: Float64) -> Array:
    """Return the complex poles [frames, order] of the filters `lpc` [frames, order + 1]."""
    order = lpc.shape[1] - 1
    angles = 2 * np.pi * (np.arange(order) + _INITIAL_ANGLE_OFFSET) / order
    poles = np.tile(_INITIAL_RADIUS * np.exp(1j * angles), (len(lpc), 1))
    _refine_poles(np.ascontiguousarray(lpc, np.float64), poles)
    return poles


@inline
def _square_magnitude(value: complex) -> float:
    return value.real * value.real + value.imag * value.imag


@inline
def _compute_reciprocal(value: complex) -> complex:
    """Return 1 / `value`, or 0 for 0."""
    scale = 1 / (_square_magnitude(value) + _EPSILON)
    return complex(value.real * scale, -value.imag * scale)


@inline
def _compute_step(coefficients: Float64, roots: Array, index: int) -> complex:
    """Return Newton's step for `roots[index]`, on the polynomial divided by its other roots."""
    root, value, slope, reciprocal_sum = roots[index], 0j, 0j, 0j
    for coefficient in coefficients:
        value, slope = value * root + coefficient, slope * root + value
    for other in roots:
        reciprocal_sum += _compute_reciprocal(root - other)
    return value * _compute_reciprocal(slope - value * reciprocal_sum)


@kernel
def _refine_poles(filters: Float64_2D, poles: Complex128_2D) -> None:
    """Move each row of `poles` from distinct initial values to the roots of its filter."""
    for frame in range(len(filters)):
        degree = poles.shape[1]
        while degree and filters[frame, degree] == 0:
            degree -= 1
            poles[frame, degree] = 0
        coefficients, roots = filters[frame, : degree + 1], poles[frame, :degree]
        for _ in range(_MAX_ITERATIONS):
            max_square_step = 0.0
            for index in range(degree):
                step = _compute_step(coefficients, roots, index)
                roots[index] -= step
                max_square_step = max(max_square_step, _square_magnitude(step))
            if max_square_step < _STEP_TOLERANCE**2:
                break
