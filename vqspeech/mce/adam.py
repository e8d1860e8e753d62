"""Minibatch Adam, for data sets that are too large for SciPy's solvers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D
from vqspeech.kernels import kernel
from vqspeech.utils.threads import resolve_thread_count

# Every step updates all the weights, so the batch size grows to keep the step count near this.
_STEPS_PER_EPOCH, _MIN_BATCH_SIZE = 256, 32
# The learning rate rises over this fraction of the steps, while the moment estimates converge.
_WARM_UP_FRACTION = 0.05
_BETA1, _BETA2 = 0.9, 0.99


@kernel
def _apply_adam_step(
    weights: Float32_1D,
    gradients: Float32_2D,
    moments: Float32_2D,
    prior_mean: Float32_1D,
    settings: Float32_1D,
) -> None:
    """Update `weights` by the sum of `gradients` [shards, weights], and zero the gradients."""
    rate, decay, mean_rate, square_rate = settings[0], settings[1], settings[2], settings[3]
    total, mean, square, epsilon = gradients[0], moments[0], moments[1], settings[4]
    for shard in range(1, len(gradients)):
        for i in range(len(weights)):
            total[i] += gradients[shard, i]
            gradients[shard, i] = 0
    for i in range(len(weights)):
        gradient = total[i] + decay * (weights[i] - prior_mean[i])
        total[i] = 0
        mean[i] += mean_rate * (gradient - mean[i])
        square[i] += square_rate * (gradient * gradient - square[i])
        weights[i] -= rate * mean[i] / (np.sqrt(square[i]) + epsilon)


class AdamOptimizer:
    """Adam's moment estimates for `weight_count` weights."""

    def __init__(self, weight_count: int, epsilon: float = 1e-8) -> None:
        self._moments, self._epsilon = np.zeros((2, weight_count), np.float32), epsilon
        self.step_count = 0

    def step(
        self,
        weights: Float32,
        gradients: Float32,
        rate: float,
        decay: float = 0.0,
        prior_mean: Float32 | None = None,
    ) -> None:
        """Update the flat `weights` by the sum of `gradients`, one or more copies of their size.

        The gradients are zeroed. `decay` is the precision of a Gaussian prior at `prior_mean`.
        """
        self.step_count += 1
        # These update rates include Adam's bias correction.
        rates = [(1 - beta) / (1 - beta**self.step_count) for beta in (_BETA1, _BETA2)]
        settings = np.array([rate, decay, *rates, self._epsilon], np.float32)
        prior_mean = weights if prior_mean is None else prior_mean
        shards = gradients.reshape(-1, len(weights))
        _apply_adam_step(weights, shards, self._moments, prior_mean, settings)


def minimize_with_adam(
    weights: Float32,
    prior_mean: Float32,
    add_gradient: Callable[[Array, Float32], object],
    event_count: int,
    *,
    epochs: int,
    learning_rate: float,
    weight_decay: float,
    epsilon: float = 1e-8,
    shard_count: int,
    max_batch_size: int,
    generator: np.random.Generator,
    threads: int | None,
) -> None:
    """Minimise Σ loss + ½ weight_decay |weights − prior_mean|², updating `weights` in place.

    `add_gradient(rows, gradient)` adds the gradient of those events' loss to a zeroed array. Each
    batch is split into `shard_count` shards for any number of `threads`, so the order of summation
    is fixed. The learning rate decays linearly to zero.
    """
    batch_count = max(
        min(_STEPS_PER_EPOCH, event_count // _MIN_BATCH_SIZE), event_count // max_batch_size + 1
    )
    orders = (generator.permutation(event_count) for _ in range(epochs))
    batches = (batch for order in orders for batch in np.array_split(order, batch_count))
    gradients = np.zeros((shard_count, len(weights)), np.float32)
    optimizer = AdamOptimizer(len(weights), epsilon)
    with ThreadPoolExecutor(min(resolve_thread_count(threads), shard_count)) as pool:
        for step, batch in enumerate(batches, start=1):
            list(pool.map(add_gradient, np.array_split(batch, shard_count), gradients))
            progress = (step - 0.5) / (epochs * batch_count)
            rate = learning_rate * min(progress / _WARM_UP_FRACTION, 1 - progress)
            optimizer.step(weights, gradients, rate, weight_decay / batch_count, prior_mean)
