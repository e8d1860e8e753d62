from itertools import pairwise

import numpy as np
import pytest

from vqspeech.kernels.nn import Layer, Network
from vqspeech.training import backprop

ROWS, FRAMES, GROUP_WIDTHS = 9, 2, [3, 1]
OUTPUTS = FRAMES * sum(GROUP_WIDTHS)


def compute_distortion(errors):
    """Return the Itakura–Saito distortion, extended linearly above a ratio of 2."""
    clipped = np.minimum(errors, np.log(2))
    return np.exp(clipped) - clipped - 1 + (errors - clipped)


def compute_errors(parameters, network, inputs, targets):
    values = (inputs.astype(float) - network.input_means) * network.input_scales
    for index, layer in enumerate(network.layers):
        rows, columns = layer.weights.shape
        matrix, biases, parameters = np.split(parameters, [rows * columns, (rows + 1) * columns])
        values = (np.maximum(values, 0) if index else values) @ matrix.reshape(rows, -1) + biases
    return targets - values.reshape(targets.shape)


@pytest.mark.parametrize("hidden", [[], [7], [7, 6]], ids=str)
def test_gradient_matches_finite_differences(hidden, monkeypatch):
    generator = np.random.default_rng(0)

    def draw_normal(*shape):
        return generator.normal(size=shape).astype(np.float32)

    widths = [5, *hidden, OUTPUTS]
    layers = (Layer.from_float(draw_normal(a, b) / 2, draw_normal(b)) for a, b in pairwise(widths))
    network = Network(draw_normal(5), np.exp(draw_normal(5) / 2), tuple(layers))
    inputs, targets = draw_normal(ROWS, 5), draw_normal(ROWS, FRAMES, sum(GROUP_WIDTHS))
    weights = np.abs(draw_normal(ROWS, FRAMES, len(GROUP_WIDTHS)))
    calls = []
    monkeypatch.setattr(
        backprop, "minimize_with_adam", lambda *arguments, **_: calls.append(arguments)
    )
    settings = {"epochs": 1, "learning_rate": 1, "weight_decay": 0, "threads": 1}
    backprop.fit_network(
        network, inputs, targets, weights, GROUP_WIDTHS, generator=generator, **settings
    )
    [(parameters, _, add_gradient, _)] = calls

    batch, gradient = np.array([7, 0, 3, 4, 8]), np.zeros_like(parameters)
    add_gradient(batch, gradient)

    def compute_loss(point):
        errors = compute_errors(point, network, inputs[batch], targets[batch])
        return (weights[batch][..., [0, 0, 0, 1]] * compute_distortion(errors)).sum()

    clipped = compute_errors(parameters, network, inputs[batch], targets[batch]) > np.log(2)
    assert clipped.any() and not clipped.all()
    steps = 1e-6 * np.eye(len(parameters))
    expected = [
        (compute_loss(parameters + step) - compute_loss(parameters - step)) / 2e-6 for step in steps
    ]
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5)
