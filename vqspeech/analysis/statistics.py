"""Sums and order statistics of arrays, as kernels."""

import math

import numpy as np

from vqspeech.arrays import Float32_1D
from vqspeech.kernels import kernel
from vqspeech.kernels.simd import LANES, load, reduce_sum, splat


@kernel
def compute_mean(values: Float32_1D) -> float:
    """Return the mean of `values`, or 0 if there are none."""
    vector_end, sums = len(values) - len(values) % LANES, splat(0)
    for n in range(0, vector_end, LANES):
        sums = sums + load(values, n)
    total = np.float64(reduce_sum(sums))
    for n in range(vector_end, len(values)):
        total += values[n]
    return total / max(len(values), 1)


@kernel
def compute_variance(values: Float32_1D, mean: float) -> float:
    """Return the mean squared difference of `values` from `mean`, or 0 if there are none."""
    vector_end, sums = len(values) - len(values) % LANES, splat(0)
    for n in range(0, vector_end, LANES):
        differences = load(values, n) - mean
        sums = sums + differences * differences
    total = np.float64(reduce_sum(sums))
    for n in range(vector_end, len(values)):
        total += (values[n] - mean) * (values[n] - mean)
    return total / max(len(values), 1)


@kernel
def find_ranked_value(values: Float32_1D, largest: Float32_1D) -> float:
    """Return the value whose rank is `len(largest)`, where the maximum of `values` has rank 1.

    `largest` receives the values up to that rank, in descending order.
    """
    for index in range(len(largest)):
        largest[index] = -math.inf
    for value in values:
        index = len(largest) - 1
        if value > largest[index]:
            while index and value > largest[index - 1]:
                largest[index] = largest[index - 1]
                index -= 1
            largest[index] = value
    return largest[len(largest) - 1]
