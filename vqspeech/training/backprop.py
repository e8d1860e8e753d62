"""Training of a multilayer perceptron on the Itakura–Saito distortion of its outputs."""

from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from vqspeech.arrays import Array, Float32
from vqspeech.kernels.nn import Layer, Network
from vqspeech.mce.adam import minimize_with_adam

_SHARD_COUNT, _MAX_BATCH_SIZE = 2, 1024
_MAX_SCALING_ROWS = 20_000
# Limits the scale of inputs that are nearly constant in the training data.
_MIN_INPUT_DEVIATION = 0.01


def compute_input_scaling(inputs: Array) -> tuple[Float32, Float32]:
    """Return the means and scales that standardise each column of `inputs` [N, features]."""
    subset = inputs[:: len(inputs) // _MAX_SCALING_ROWS + 1].astype(np.float32)
    return subset.mean(axis=0), 1 / np.maximum(subset.std(axis=0), np.float32(_MIN_INPUT_DEVIATION))


def initialize_network(widths: list[int], inputs: Array, generator: np.random.Generator) -> Network:
    """Return a network scaled for `inputs`, with random hidden layers and a zero output layer."""
    if not len(inputs):
        return Network.create_zeroed(widths)
    hidden = [
        Layer.from_float(generator.standard_normal(shape) * shape[0] ** -0.5, np.zeros(shape[1]))
        for shape in pairwise(widths[:-1])
    ]
    output = Network.create_zeroed(widths[-2:]).layers
    return Network(*compute_input_scaling(inputs), (*hidden, *output))


def _split_layers(flat: Float32, widths: list[int]) -> list[tuple[Float32, Float32]]:
    """Return views of `flat` as each layer's matrix and biases."""
    layers, start = [], 0
    for rows, columns in pairwise(widths):
        table = flat[start : start + (rows + 1) * columns].reshape(rows + 1, columns)
        layers.append((table[:-1], table[-1]))
        start += table.size
    return layers


def run_backpropagation(
    layers: list[tuple[Float32, Float32]], inputs: Float32, targets: Array, weights: Float32
) -> list[tuple[Float32, Float32]]:
    """Return the inputs of each of `layers`, and the loss's gradient at its outputs.

    `inputs` [N, features] are scaled. `targets` and their loss `weights` have N rows of outputs.
    """
    activations = [inputs]
    for matrix, biases in layers:
        out = activations[-1] @ matrix
        out += biases
        is_hidden = len(activations) < len(layers)
        activations.append(np.maximum(out, 0, out=out) if is_hidden else out)
    errors = targets.reshape(out.shape) - activations.pop()
    # The distortion's derivative is clipped so that outliers do not dominate the gradient.
    gradients = [1 - np.exp(np.minimum(errors, np.float32(np.log(2))))]
    gradients[0] *= weights.reshape(out.shape)
    for index in range(len(layers) - 1, 0, -1):
        gradients.insert(0, gradients[0] @ layers[index][0].T)
        gradients[0] *= activations[index] > 0
    return list(zip(activations, gradients, strict=True))


def fit_network(
    start: Network,
    inputs: Array,
    targets: Array,
    weights: Float32,
    group_widths: list[int],
    *,
    epochs: int,
    learning_rate: float,
    weight_decay: float,
    generator: np.random.Generator,
    threads: int | None,
) -> Network:
    """Return `start` after training, under a Gaussian prior around it of precision `weight_decay`.

    Each frame's outputs form groups of `group_widths`, and `weights` is [N, frames, groups].
    """
    widths = start.widths
    tables = [np.vstack([layer.matrix, layer.biases]).ravel() for layer in start.layers]
    parameters = np.concatenate(tables, dtype=np.float32)
    layers = _split_layers(parameters, widths)

    def add_gradient(rows: Array, gradient: Float32) -> None:
        scaled = (inputs[rows] - start.input_means) * start.input_scales
        output_weights = np.repeat(weights[rows], group_widths, axis=2)
        factors = run_backpropagation(layers, scaled, targets[rows], output_weights)
        for (activations, errors), out in zip(
            factors, _split_layers(gradient, widths), strict=True
        ):
            np.matmul(activations.T, errors, out=out[0])
            errors.sum(axis=0, out=out[1])

    # The shards already run in parallel, and single-threaded BLAS has a fixed summation order.
    with threadpool_limits(1, "blas"):
        minimize_with_adam(
            parameters,
            parameters.copy(),
            add_gradient,
            len(inputs),
            epochs=epochs,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            shard_count=_SHARD_COUNT,
            max_batch_size=_MAX_BATCH_SIZE,
            generator=generator,
            threads=threads,
        )
    quantized = tuple(Layer.from_float(matrix, biases) for matrix, biases in layers)
    return Network(start.input_means, start.input_scales, quantized)
