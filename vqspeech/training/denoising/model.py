"""The denoiser's features and network in torch, for training. Tensors have frames first."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vqspeech.analysis.denoising.features import (
    BAND_PADDING,
    BIN_COUNT,
    FAST_FRAMES,
    FEATURE_COUNT,
    LEVEL_DECAY,
    MIN_LEVEL,
    MINIMUM_FRAMES,
    POWER_FLOOR,
    SLOW_FRAMES,
    compute_band_weights,
)
from vqspeech.analysis.denoising.network import (
    EMBEDDED_BANDS,
    GROUP_BANDS,
    GROUP_COUNT,
    MIN_UPDATE_RATE,
    NORM_EPSILON,
)
from vqspeech.arrays import Array
from vqspeech.kernels.nn import Layer
from vqspeech.kernels.normalized_layer import quantize_normalized_layer

# The kernel reads these sizes from the weights. Each width must be a multiple of 32.
_GROUP_WIDTH, _FULL_WIDTH, _FULL_DEPTH = 32, 128, 3
# For each sub-band block, the number of adjacent groups that it reads: 1 or 3.
_ENCODER_TAPS, _DECODER_TAPS = (1,), (3,)
# The scan runs within all chunks at once and then across them, which takes few kernel launches.
_SCAN_CHUNK_FRAMES = 24


def _scan_in_place(decays: Tensor, values: Tensor, *, reverse: bool) -> Tensor:
    """Compute values[t] += decays[t] × values[t − 1], or t + 1. Both arguments are overwritten."""
    products, sums = (each.unflatten(0, (-1, _SCAN_CHUNK_FRAMES)) for each in (decays, values))
    step, last = (-1, 0) if reverse else (1, -1)
    for index in range(_SCAN_CHUNK_FRAMES)[::step][1:]:
        sums[:, index].addcmul_(products[:, index], sums[:, index - step])
        products[:, index] *= products[:, index - step]
    for index in range(len(sums))[::step][1:]:
        sums[index].addcmul_(products[index], sums[index - step, last])
    return values


class _MovingAverage(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rates: Tensor, values: Tensor) -> Tensor:
        states = _scan_in_place(1 - rates, rates * values, reverse=False)
        context.save_for_backward(rates, values, states)
        return states

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, Tensor]:
        rates, values, states = context.saved_tensors
        totals = _scan_in_place(1 - rates.roll(-1, 0), gradients.float().clone(), reverse=True)
        rate_gradients = totals * values
        rate_gradients[1:].addcmul_(totals[1:], states[:-1], value=-1)
        return rate_gradients, (totals * rates).to(values.dtype)


def compute_moving_average(rates: Tensor, values: Tensor) -> Tensor:
    """Return state[t] = state[t − 1] + rates[t] × (values[t] − state[t − 1]), from a state of zero.

    The number of frames must be a multiple of _SCAN_CHUNK_FRAMES.
    """
    return _MovingAverage.apply(rates, values)


def _compute_running_minimum(values: Tensor) -> Tensor:
    """Return the minimum of the latest MINIMUM_FRAMES frames, which is a power of 2."""
    for exponent in range(MINIMUM_FRAMES.bit_length() - 1):
        shift = 2**exponent
        values = torch.cat([values[:shift], values[shift:].minimum(values[:-shift])])
    return values


class FeatureExtractor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.band_weights = nn.Buffer(torch.tensor(compute_band_weights()).float())
        self.bin_signs = nn.Buffer((-1.0) ** torch.arange(BIN_COUNT))

    def compute_band_powers(self, spectra: Tensor) -> Tensor:
        return (spectra.real.square() + spectra.imag.square()) @ self.band_weights

    def forward(self, spectra: Tensor) -> Tensor:
        """Return features shaped [frames, examples, FEATURE_COUNT, BAND_COUNT]."""
        powers = self.compute_band_powers(spectra)
        frames = torch.arange(len(spectra), device=spectra.device)[:, None, None]
        log_decays = frames * math.log(LEVEL_DECAY)
        log_totals = powers.sum(dim=2, keepdim=True).clamp(min=MIN_LEVEL).log()
        levels = ((log_totals - log_decays).cummax(dim=0).values + log_decays).exp()
        powers = powers + POWER_FLOOR * levels
        loudness = powers.sqrt().sqrt()
        means, smoothed = (
            compute_moving_average(
                (1 / (frames + 1)).clamp(min=1 / count).expand_as(loudness), loudness
            )
            for count in (SLOW_FRAMES, FAST_FRAMES)
        )
        features = [(powers / levels).log() / 4 + 2]
        references = means, smoothed, _compute_running_minimum(smoothed)
        features += [8 * loudness / (loudness + reference) - 4 for reference in references]

        previous, next_bins = spectra.roll(1, 0), spectra.roll(-1, 2)
        previous[0].zero_()
        next_bins[..., -1].zero_()
        for other, signs in (previous, self.bin_signs), (next_bins, 1):
            cross_spectra = spectra * other.conj() * signs
            scales = 4 / (powers + self.compute_band_powers(other))
            parts = cross_spectra.real, cross_spectra.imag
            features += [(part @ self.band_weights) * scales for part in parts]
        return torch.stack(features, dim=2)


def _normalize_rms(values: Tensor) -> Tensor:
    return nn.functional.rms_norm(values, values.shape[-1:], eps=NORM_EPSILON)


def _gather_neighbors(groups: Tensor, tap_count: int) -> Tensor:
    """Return the concatenation of `tap_count` adjacent groups for each group, with zero padding."""
    padded = nn.functional.pad(groups, (0, 0, tap_count // 2, tap_count // 2))
    return torch.cat([padded[:, :, tap : tap + GROUP_COUNT] for tap in range(tap_count)], dim=3)


class RecurrentBlock(nn.Module):
    """A residual block around a gated moving average, which reads `tap_count` adjacent groups."""

    def __init__(self, width: int, tap_count: int = 1) -> None:
        super().__init__()
        self.tap_count = tap_count
        self.input, self.output = nn.Linear(tap_count * width, 3 * width), nn.Linear(width, width)
        # The initial time constants range from one frame to about a second.
        self.input.bias.data[:width] = torch.linspace(-4.5, 2, width)

    def forward(self, hidden: Tensor) -> Tensor:
        inputs = _normalize_rms(hidden)
        if self.tap_count > 1:
            inputs = _gather_neighbors(inputs, self.tap_count)
        rate_logits, values, gates = self.input(inputs).chunk(3, dim=-1)
        rates = rate_logits.float().sigmoid() * (1 - MIN_UPDATE_RATE) + MIN_UPDATE_RATE
        states = compute_moving_average(rates, values)
        return hidden + self.output(states.to(gates.dtype) * nn.functional.silu(gates))


class DenoiserModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(FEATURE_COUNT * EMBEDDED_BANDS, _GROUP_WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(GROUP_COUNT, _GROUP_WIDTH))
        self.encoder = nn.Sequential(
            *(RecurrentBlock(_GROUP_WIDTH, count) for count in _ENCODER_TAPS)
        )
        self.merge = nn.Linear(GROUP_COUNT * _GROUP_WIDTH, _FULL_WIDTH)
        self.full_band = nn.Sequential(*(RecurrentBlock(_FULL_WIDTH) for _ in range(_FULL_DEPTH)))
        self.split = nn.Linear(_FULL_WIDTH, GROUP_COUNT * _GROUP_WIDTH)
        self.decoder = nn.Sequential(
            *(RecurrentBlock(_GROUP_WIDTH, count) for count in _DECODER_TAPS)
        )
        self.head = nn.Linear(_GROUP_WIDTH, GROUP_BANDS)

    def forward(self, features: Tensor) -> Tensor:
        """Return each band's gain, shaped [frames, examples, BAND_COUNT]."""
        padded = nn.functional.pad(features, (BAND_PADDING, BAND_PADDING))
        windows = padded.unfold(3, EMBEDDED_BANDS, GROUP_BANDS)
        groups = self.embedding(windows.transpose(2, 3).flatten(3))
        groups = self.encoder(groups + self.positions.to(groups.dtype))
        full_band = self.full_band(self.merge(groups.flatten(2)))
        groups = self.decoder(groups + self.split(_normalize_rms(full_band)).view_as(groups))
        return self.head(groups).flatten(2).float().sigmoid()

    def get_hidden_matrices(self) -> list[Tensor]:
        layers = (each for each in self.modules() if isinstance(each, nn.Linear))
        return [layer.weight for layer in layers if layer is not self.head]

    def get_normalized_layers(self) -> list[nn.Linear]:
        """Return the layers whose inputs are RMS-normalized, which the kernel rounds to 8 bits."""
        blocks = (each for each in self.modules() if isinstance(each, RecurrentBlock))
        return [self.split, *(block.input for block in blocks)]

    def export_arrays(self) -> dict[str, Array]:
        """Return the arrays that `build_network` reads, with the weights rounded to int8."""
        arrays = {"positions": self.positions.numpy(force=True)}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                weights, biases = (each.numpy(force=True) for each in (module.weight, module.bias))
                is_normalized = module in self.get_normalized_layers()
                quantize = quantize_normalized_layer if is_normalized else Layer.from_float
                layer = quantize(weights.T, biases)
                arrays |= {f"{name}.{field}": array for field, array in vars(layer).items()}
        return arrays

    def import_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Set the parameters from the result of `export_arrays`."""
        parameters = {"positions": arrays["positions"]}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                matrix = arrays[f"{name}.weights"] * arrays[f"{name}.scales"]
                parameters |= {f"{name}.weight": matrix.T, f"{name}.bias": arrays[f"{name}.biases"]}
        self.load_state_dict({name: torch.tensor(array) for name, array in parameters.items()})
