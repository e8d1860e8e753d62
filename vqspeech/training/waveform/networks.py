"""The waveform layer's networks in torch, and their losses.

The losses repeat how `waveform/context.py` and `waveform/mixer_gains.py` use a network's outputs.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from vqspeech.arrays import Float32
from vqspeech.dsp.bands import create_warped_bands
from vqspeech.waveform.context import (
    LOG_SCALE_OFFSET,
    LOG_SCALE_WEIGHT_OFFSET,
    MAX_LOG_SCALE,
    MAX_PREDICTION_GAIN,
)
from vqspeech.waveform.mixer_gains import (
    BOOST_FADE_END,
    BOOST_FADE_START,
    LOG_BOOST_RANGE,
    LOG_GAIN_RANGE,
    LOGIT_OFFSET,
    LOGIT_RANGE,
    RAMP_GAIN_RANGE,
)
from vqspeech.waveform.model import FRAMES_PER_SECOND
from vqspeech.waveform.planes import CODER_TAPS, MARGIN_BINS, MIXER_TAPS, CoderPlane, MixerPlane

# This is added to the variance of each principal component of the standardized inputs.
_WHITENING_FLOOR = 0.01
_MIN_DEVIATION = 0.05
# Half the width in steps of the cell that stands for the quantizer in the context network's loss.
_CELL_RADIUS = 1.0
_MIN_PROBABILITY = 1e-9

# The mixer's loss compares loudness, the fourth root of power, in each of these spectrograms:
# (window in MDCT hops, bands at 16 kHz or 0 for every bin, weight).
_SPECTROGRAMS = ((1.6, 64, 1.0), (0.8, 20, 0.5), (1.6, 0, 0.3))
_WARP, _WIDEBAND_RATE = 0.58, 16000
# The power density, relative to the level, below which differences do not count.
_DENSITY_FLOOR = 3e-6
# The loss is quadratic below this difference of loudness, and linear above.
_HUBER_THRESHOLD = 0.1
# A missing component is less audible than an added one, and its error is scaled by this.
_DEFICIT_WEIGHT = 0.5


class TorchNetwork(nn.Module):
    """A trainable `BinNetwork`, whose first layer is parameterized for whitened inputs."""

    def __init__(
        self, matrices: Sequence[Float32], hidden_widths: Sequence[int], inputs: Tensor
    ) -> None:
        """Start from `matrices` if they have `hidden_widths`. `inputs` [rows, taps] is a sample."""
        super().__init__()
        means, deviations = inputs.mean(0), inputs.std(0).clamp(min=_MIN_DEVIATION)
        variances, axes = torch.linalg.eigh(((inputs - means) / deviations).T.cov())
        whitening = (axes * (variances + _WHITENING_FLOOR).rsqrt()) @ axes.T / deviations[:, None]
        self._means, self._whitening = means, whitening
        weights = [torch.tensor(matrix[:-1]) for matrix in matrices]
        biases = [torch.tensor(matrix[-1]) for matrix in matrices]
        biases[0] += means @ weights[0]
        weights[0] = torch.linalg.solve(whitening, weights[0])
        if [len(each) for each in biases[:-1]] != list(hidden_widths):
            shapes = list(pairwise([len(means), *hidden_widths, len(biases[-1])]))
            generator = torch.Generator().manual_seed(0)
            weights = [
                torch.randn(shape, generator=generator) * shape[0] ** -0.5 for shape in shapes
            ]
            biases = [torch.zeros(columns) for _, columns in shapes]
            weights[-1].zero_()
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)

    def _get_layers(self) -> list[tuple[Tensor, Tensor]]:
        first = self._whitening @ self.weights[0]
        (_, biases), *later = zip(self.weights, self.biases, strict=True)
        return [(first, biases - self._means @ first), *later]

    def export_matrices(self) -> tuple[Float32, ...]:
        """Return the network as `WaveformModel` stores it."""
        return tuple(torch.vstack(layer).detach().numpy() for layer in self._get_layers())

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [taps, rows] to outputs [outputs, rows]."""
        for index, (weights, biases) in enumerate(self._get_layers()):
            inputs = torch.addmm(biases[:, None], weights.T, inputs.relu_() if index else inputs)
        return inputs


def _compute_tail(deviations: Tensor) -> Tensor:
    """Return the probability above `deviations` of Student's t with 4 degrees of freedom."""
    root = (4 + deviations**2).sqrt()
    # This is 1 − |deviations| / root, without its cancellation.
    gaps = 4 / (root * (root + deviations.abs()))
    tails = gaps**2 * (3 - gaps) / 4
    return torch.where(deviations < 0, 1 - tails, tails)


def compute_context_loss(network: TorchNetwork, rows: Tensor) -> Tensor:
    """Return the mean code length in bits of `rows` from `collect_context_examples`."""
    inputs, signals = rows.T.contiguous().tensor_split([len(CODER_TAPS)])
    targets, predictions, residuals, weights = signals[0], signals[1:3], signals[3:5], signals[5]
    outputs = network(inputs)
    envelopes = inputs[CODER_TAPS.index((CoderPlane.LOG_ENVELOPE, 0))]
    scales = (outputs[0] + envelopes + LOG_SCALE_OFFSET).clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
    scale_weights = (outputs[1:3] + LOG_SCALE_WEIGHT_OFFSET).clamp(-MAX_LOG_SCALE, 0).exp()
    scales = scales + (scale_weights * residuals.abs()).sum(0)
    means = (outputs[3:5] * residuals).sum(0) / (1 + outputs[3:5].abs().sum(0))
    gains = outputs[5:7].clamp(-MAX_PREDICTION_GAIN, MAX_PREDICTION_GAIN)
    errors = (targets - means - (gains * predictions).sum(0)).abs()
    lower, upper = _compute_tail(
        torch.stack([errors - _CELL_RADIUS, errors + _CELL_RADIUS]) / scales
    )
    return -(weights * (lower - upper + _MIN_PROBABILITY).log2()).mean()


def gather_mixer_inputs(planes: Tensor) -> Tensor:
    """Return the taps [taps, examples, frames, bins] of `MixerExample.planes`, stacked."""
    planes = planes.permute(1, 0, 3, 2).float().contiguous()
    frame_count, bin_count = planes.shape[2] - 2, planes.shape[3] - 2 * MARGIN_BINS
    taps = [
        planes[plane].narrow(1, 1 + frames, frame_count).narrow(2, MARGIN_BINS + bins, bin_count)
        for plane, bins, frames in MIXER_TAPS
    ]
    return torch.stack(taps)


def mix_signals(network: TorchNetwork, planes: Tensor, decoded: Tensor, vocoded: Tensor) -> Tensor:
    """Return the mixer's output [examples, samples], without the signals' first and last hop."""
    inputs = gather_mixer_inputs(planes)
    hop, outputs = inputs.shape[-1], network(inputs.flatten(1)).view(-1, *inputs.shape[1:])
    window = torch.sin(torch.pi / 2 * (torch.arange(2 * hop) + 0.5) / hop)
    y, v = (torch.fft.rfft(each.unfold(1, 2 * hop, hop) * window) for each in (decoded, vocoded))
    ramped = (torch.cat([y[..., :1], y[..., :-2]], dim=2) - y[..., 1:]) / 2j
    log_ratios = (
        inputs[MIXER_TAPS.index((MixerPlane.DECODED_SMOOTHED, 0, 0))]
        - inputs[MIXER_TAPS.index((MixerPlane.VOCODED_SMOOTHED, 0, 0))]
    )
    log_gains, logits, ramp_gains, log_boosts = outputs[..., None]
    fade = ((BOOST_FADE_END - torch.arange(hop)) / (BOOST_FADE_END - BOOST_FADE_START)).clamp(0, 1)
    a, c = log_gains.clamp(*LOG_GAIN_RANGE).exp(), ramp_gains.clamp(*RAMP_GAIN_RANGE)
    b = torch.sigmoid(logits.clamp(*LOGIT_RANGE) + LOGIT_OFFSET - log_ratios[..., None])
    b = b * (log_boosts.clamp(*LOG_BOOST_RANGE) * fade[:, None]).exp()
    y, ramped, low_v = map(torch.view_as_real, (y[..., :-1], ramped, v[..., :-1]))
    spectra = torch.cat([torch.view_as_complex(a * (y + c * ramped) + b * low_v), v[..., -1:]], 2)
    frames = torch.fft.irfft(spectra) * window
    return (frames[:, :-1, hop:] + frames[:, 1:, :hop]).flatten(1)


@cache
def _build_band_filters(size: int, band_count: int, sample_rate: int) -> Tensor:
    """Return those triangular filters [bins, bands] that lie below the Nyquist frequency."""
    centres = create_warped_bands(band_count, _WARP).centres * _WIDEBAND_RATE / sample_rate
    centres, frequencies = centres[centres < 0.5], np.fft.rfftfreq(size)
    filters = [np.interp(frequencies, centres, row) for row in np.eye(len(centres))]
    return torch.tensor(np.transpose(filters), dtype=torch.float32)


@cache
def _build_loss_window(size: int) -> Tensor:
    window = torch.hann_window(size)
    return window / window.norm()


def _compute_loudness(signals: Tensor, hop: int) -> list[Tensor]:
    """Return each of `_SPECTROGRAMS` for `signals` [examples, samples]."""
    densities, results = {}, []
    for hops, band_count, _ in _SPECTROGRAMS:
        size = round(hops * hop)
        if size not in densities:
            spectra = torch.fft.rfft(signals.unfold(1, size, size // 2) * _build_loss_window(size))
            densities[size] = spectra.real**2 + spectra.imag**2 + _DENSITY_FLOOR
        powers = densities[size]
        if band_count:
            powers = powers @ _build_band_filters(size, band_count, hop * FRAMES_PER_SECOND)
        results.append(powers.sqrt().sqrt())
    return results


def compute_mixer_loss(network: TorchNetwork, planes: Tensor, signals: Tensor) -> Tensor:
    """Return the loudness error of the mixer, for the stacked fields of `MixerExample`s."""
    hop, (original, decoded, vocoded) = planes.shape[2] - 2 * MARGIN_BINS, signals.unbind(1)
    actual = _compute_loudness(mix_signals(network, planes, decoded, vocoded), hop)
    expected = _compute_loudness(original[:, hop:-hop], hop)
    losses = []
    for (*_, weight), loudness, target in zip(_SPECTROGRAMS, actual, expected, strict=True):
        errors = nn.functional.leaky_relu(loudness - target, _DEFICIT_WEIGHT)
        zeros = torch.zeros_like(errors)
        losses.append(weight * nn.functional.smooth_l1_loss(errors, zeros, beta=_HUBER_THRESHOLD))
    return torch.stack(losses).sum()
