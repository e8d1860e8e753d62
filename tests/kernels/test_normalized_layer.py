"""The 8-bit dense layer, against integer and float products in numpy."""

import numpy as np
import pytest

from vqspeech.kernels.normalized_layer import (
    apply_normalized_layer,
    build_normalized_layer,
    quantize_normalized_layer,
)


@pytest.mark.parametrize("input_count", [32, 96, 128, 512])
def test_layer_matches_numpy_without_overflow(input_count):
    rng = np.random.default_rng(input_count)
    weights, biases = rng.normal(size=(input_count, 48)), rng.normal(size=48)
    # A sum is largest if its inputs are parallel to its weights, and all in one half of the lanes.
    worst_cases = weights.T[:4] * (np.arange(input_count) % 4 < 2) * [[1], [1], [-1], [-1]]
    inputs = np.concatenate([rng.normal(size=(8, input_count)), worst_cases])
    inputs /= np.sqrt(np.mean(inputs**2, axis=1, keepdims=True))
    stored = quantize_normalized_layer(weights, biases)
    layer = build_normalized_layer(stored)
    integers = np.round(inputs * layer.input_gain).clip(-127, 127)
    actual = np.empty((len(inputs), 48), np.float32)
    rows = (integers + 128).astype(np.uint8).view(np.float32)
    apply_normalized_layer(rows, len(rows), layer, actual)
    expected = integers / layer.input_gain @ stored.matrix + biases
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert np.std(actual - inputs @ weights - biases) < 0.05 * np.sqrt(input_count)
