"""`ResidualConvNet` in torch, as the post-filter network is trained."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vqspeech.arrays import Array, Float32
from vqspeech.kernels.nn import Layer, Network, ResidualConvNet, Taps

_INITIAL_CONVOLUTION_SCALE = 0.3


def create_autocast_context(device: torch.device) -> torch.autocast:
    """Enable bfloat16 if `device` supports it, which halves the time of matrix products."""
    is_supported = device.type == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    # A CUDA graph cannot use the cache of converted weights.
    return torch.autocast(device.type, torch.bfloat16, enabled=is_supported, cache_enabled=False)


def initialize_convolutions(
    widths: list[list[int]],
    taps: Taps,
    input_scaling: tuple[Float32, Float32],
    outputs: Array | float,
    generator: np.random.Generator,
) -> ResidualConvNet:
    """Return a network with random hidden layers and constant `outputs`.

    `input_scaling` is its input means and scales.
    """
    scales = [1, *[_INITIAL_CONVOLUTION_SCALE] * len(taps), 0]
    layers = []
    for (rows, columns), scale in zip(widths, scales, strict=True):
        matrix = generator.standard_normal((rows, columns)) * scale * rows**-0.5
        layer = Layer.from_float(matrix, np.zeros(columns) + (0 if scale else outputs))
        layers.append(replace(Network.create_zeroed([rows, columns]), layers=(layer,)))
    first = Network(*input_scaling, layers[0].layers)
    return ResidualConvNet((first, *layers[1:]), taps)


class TorchConvolutions(nn.Module):
    """A trainable copy of the `ResidualConvNet` `start`."""

    def __init__(self, start: ResidualConvNet) -> None:
        super().__init__()
        first, layers = start.layers[0], [network.layers[0] for network in start.layers]
        self.matrices = nn.ParameterList([torch.tensor(layer.matrix) for layer in layers])
        self.biases = nn.ParameterList([torch.tensor(layer.biases) for layer in layers])
        self._means = nn.Buffer(torch.tensor(first.input_means))
        self._scales = nn.Buffer(torch.tensor(first.input_scales))
        self._start = start

    def export_network(self) -> ResidualConvNet:
        """Return the current weights in the quantized form that a codebook stores."""
        layers = []
        for old, matrix, biases in zip(self._start.layers, self.matrices, self.biases, strict=True):
            layer = Layer.from_float(matrix.numpy(force=True), biases.numpy(force=True))
            layers.append(replace(old, layers=(layer,)))
        return replace(self._start, layers=tuple(layers))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [batch, frames, features] to outputs [batch, frames, outputs]."""
        hidden = self._apply_layer(0, (inputs - self._means) * self._scales)
        for index, taps in enumerate(self._start.taps, start=1):
            padded = nn.functional.pad(hidden.relu(), (0, 0, -taps[0], taps[-1]))
            shifted = [padded.narrow(1, tap - taps[0], hidden.shape[1]) for tap in taps]
            hidden = hidden + self._apply_layer(index, torch.cat(shifted, dim=2))
        return self._apply_layer(len(self.matrices) - 1, hidden.relu())

    def _apply_layer(self, index: int, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self.matrices[index].T, self.biases[index])
