"""The optimizer, learning-rate schedule and CUDA graphs for training in torch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vqspeech.arrays import Array

# The rate rises over these steps, and falls to zero over this fraction of all steps.
_WARM_UP_STEPS, _DECAY_FRACTION = 30, 0.7
# A rare example, such as one across a change of level, must not steer the fit.
_MAX_GRADIENT_NORM = 1.0
# Muon's constants: Jordan and others (2024), with the step size of Liu and others (2025).
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
_MOMENTUM, _ADAM_STEP_SIZE = 0.95, 0.2
_GRAPH_WARM_UP_CALLS = 2


def compute_learning_rates(step_count: int, peak_rate: float) -> Array:
    """Return the learning rate of each step: a warm-up, a plateau and a linear decay."""
    steps = np.arange(step_count)
    decay = (1 - steps / step_count) / _DECAY_FRACTION
    return peak_rate * np.minimum(np.minimum((steps + 1) / _WARM_UP_STEPS, decay), 1)


def record_cuda_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Return a replay of the kernels of `function`, which take longer to launch than to run."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_GRAPH_WARM_UP_CALLS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # A data loader's thread may pin memory during the recording.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        function()
    return graph.replay


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with each singular value near 1, by the Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix, (linear, cubic, quintic) = matrix / (matrix.norm() + 1e-7), _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


class MuonOptimizer:
    """Muon for the hidden layers' `matrices`, and Adam for the model's other parameters.

    Adam's learning rate is `adam_rate_ratio` times Muon's. `weight_decay` applies to `matrices`.
    `fast_parameters` are some of Adam's, and a further factor on their learning rate.
    torch's own Muon works in bfloat16, which is ten times slower on a processor without it.
    """

    def __init__(
        self,
        model: nn.Module,
        matrices: Sequence[Tensor],
        adam_rate_ratio: float,
        weight_decay: float = 0,
        fast_parameters: tuple[Sequence[Tensor], float] = ((), 1),
    ) -> None:
        self._model, self._matrices = model, matrices
        self._weight_decay = weight_decay
        self._momenta = list(map(torch.zeros_like, matrices))
        fast, factor = fast_parameters
        others = [
            each for each in model.parameters() if id(each) not in map(id, [*matrices, *fast])
        ]
        groups = [
            {"params": others, "rate_ratio": adam_rate_ratio},
            {"params": list(fast), "rate_ratio": adam_rate_ratio * factor},
        ]
        is_cuda = others[0].is_cuda
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=is_cuda, capturable=is_cuda)

    def step(self, loss: Tensor, rate: float | Tensor) -> None:
        """Backpropagate `loss` and update the model. In a CUDA graph, `rate` must be a tensor."""
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), _MAX_GRADIENT_NORM)
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = _orthogonalize_matrix(matrix.grad.lerp(momentum, _MOMENTUM))
            step_size = _ADAM_STEP_SIZE * max(matrix.shape) ** 0.5
            matrix.data -= rate * (step_size * direction + self._weight_decay * matrix.data)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["rate_ratio"]
        self._adam.step()
        self._model.zero_grad()
