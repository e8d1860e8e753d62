"""A differentiable torch version of the spectral post-filter.

A test checks that it equals the decoder's version. The formant post-filter is omitted, since the
networks would learn to cancel it.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vqspeech.config import Config
from vqspeech.dsp.stft import WINDOW_RADIUS_FRAMES, create_band_weights, get_stft_filter_bank
from vqspeech.kernels.nn import ResidualConvNet, compute_receptive_field
from vqspeech.payload.transform import get_max_log_spectrum
from vqspeech.synthesis.band_network import (
    INPUT_TAP_COUNT,
    PLANE_COUNT,
    POSITION_FEATURE_COUNT,
    compute_position_features,
)
from vqspeech.synthesis.frames import SCALAR_FEATURE_COUNT
from vqspeech.synthesis.postfilter import (
    PASS_MARGIN_FRAMES,
    compute_band_to_bin_weights,
    compute_postfilter_context,
    compute_synthesis_window,
    get_pass_count,
)
from vqspeech.synthesis.postfilter_gains import get_log_gain_range
from vqspeech.synthesis.postfilter_network import PostfilterWeights
from vqspeech.training.optimizer import MuonOptimizer
from vqspeech.training.torch_network import TorchConvolutions, create_autocast_context

# The frame network's outputs are small, so Adam's learning rate is this fraction of Muon's.
_ADAM_RATE_RATIO = 0.2
# Each weight of the band network is shared by all bands, so its gradient has little noise, and its
# learning rate is this many times larger.
_BAND_RATE_RATIO = 20


class TorchBandNetwork(TorchConvolutions):
    """A trainable copy of the band network `start`, for `band_count` bands."""

    def __init__(self, start: ResidualConvNet, band_count: int) -> None:
        super().__init__(start)
        self._positions = nn.Buffer(torch.tensor(compute_position_features(band_count)))

    def forward(self, planes: Tensor, scalars: Tensor) -> Tensor:  # type: ignore[override]
        """Map `planes` [batch, frames, bands, planes] and each frame's `scalars` to log gains."""
        matrix = self._scales[:, None] * self.matrices[0]
        plane_weights, scalar_weights, position_weights = matrix.split(
            [INPUT_TAP_COUNT * PLANE_COUNT, SCALAR_FEATURE_COUNT, POSITION_FEATURE_COUNT]
        )
        biases = self.biases[0] - self._means @ matrix + self._positions @ position_weights
        hidden = _convolve_bands(planes, plane_weights) + biases
        hidden = hidden + (scalars @ scalar_weights)[:, :, None]
        hidden = hidden + _convolve_bands(hidden.relu(), self.matrices[1]) + self.biases[1]
        return self._apply_layer(2, hidden.relu())[..., 0]


def _convolve_bands(planes: Tensor, matrix: Tensor) -> Tensor:
    """Convolve `planes` [batch, frames, bands, inputs] with `matrix` [taps × inputs, outputs]."""
    weights = matrix.unflatten(0, (-1, planes.shape[3])).permute(2, 1, 0)[:, :, None]
    padding = (0, weights.shape[3] // 2)
    outputs = nn.functional.conv2d(planes.permute(0, 3, 1, 2), weights, padding=padding)
    return outputs.permute(0, 2, 3, 1)


class TorchPostfilter(nn.Module):
    """The spectral post-filter, with a trainable copy of its `weights`.

    Attributes:
        pre_roll_frames: the number of frames at the start of a sequence that produce no output.
    """

    def __init__(self, weights: PostfilterWeights, config: Config) -> None:
        super().__init__()
        self.config, self._start = config, weights
        self.pre_roll_frames = compute_postfilter_context(config)[0] - WINDOW_RADIUS_FRAMES
        self.frame_network, self.band_network = TorchConvolutions(weights.frame_network), None
        if weights.band_network:
            self.band_network = TorchBandNetwork(weights.band_network, config.detail_bands)
        band_weights = create_band_weights(config)
        self._analysis_window = nn.Buffer(torch.tensor(get_stft_filter_bank(config).window))
        self._synthesis_window = nn.Buffer(torch.tensor(compute_synthesis_window(config)))
        self._bins_to_bands, self._bands_to_bins = (
            nn.Buffer(torch.tensor(matrix.astype(np.float32)))
            for matrix in (band_weights / band_weights.sum(0), compute_band_to_bin_weights(config))
        )

    def export_weights(self) -> PostfilterWeights:
        """Return the current weights in the quantized form that a codebook stores."""
        weights = replace(self._start, frame_network=self.frame_network.export_network())
        if self.band_network is None:
            return weights
        return replace(weights, band_network=self.band_network.export_network())

    def create_optimizer(self) -> MuonOptimizer:
        band_parameters = list(self.band_network.parameters()) if self.band_network else []
        return MuonOptimizer(
            self,
            list(self.frame_network.matrices)[:-1],
            _ADAM_RATE_RATIO,
            fast_parameters=(band_parameters, _BAND_RATE_RATIO),
        )

    def scale_output_power(self, ratio: float) -> None:
        """Multiply the output power by `ratio`, by adding to the bias of every band's offset."""
        offsets = self.frame_network.biases[-1].data[self.config.detail_bands :]
        offsets += self.config.power * math.log(ratio)

    def forward(self, inputs: Tensor, vocoded: Tensor, inverse_floors: Tensor) -> Tensor:
        """Return `vocoded` [batch, samples] filtered for `inputs` [batch, frames, features].

        `vocoded` starts at the centre of the first frame, and the result `pre_roll_frames` later.
        """
        lookback, lookahead = compute_receptive_field(self._start.frame_network.taps)
        valid, limits = (
            # The last frame's window extends past the end of `vocoded`.
            slice(lookback, inputs.shape[1] - max(lookahead, 1)),
            get_log_gain_range(self.config),
        )
        with create_autocast_context(inputs.device):
            outputs = self.frame_network(inputs)
        weights, offsets = outputs[:, valid].float().chunk(2, dim=2)
        inputs, inverse_floors = inputs[:, valid], inverse_floors[:, valid]
        first_gains = (weights * inputs[..., : weights.shape[2]] + offsets).clamp(*limits)
        vocoded = vocoded[:, (lookback - WINDOW_RADIUS_FRAMES) * self.config.frame_samples :]
        stft, measured = self._compute_band_spectra(vocoded, inverse_floors)
        targets, samples = measured + first_gains, self._apply_log_gains(stft, first_gains)
        if get_pass_count(self.config) == 1:
            return samples
        stft, measured = self._compute_band_spectra(samples, _trim_margins(inverse_floors))
        errors = _trim_margins(targets) - measured
        if self.band_network is not None:
            planes = _stack_planes(inputs, targets, first_gains, errors)
            scalars = _trim_margins(inputs)[..., -SCALAR_FEATURE_COUNT:]
            errors = errors + self.band_network(planes, scalars)
        return self._apply_log_gains(stft, errors.clamp(*limits))

    def _compute_band_spectra(
        self, samples: Tensor, inverse_floors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the STFT of `samples`, and its log band spectra relative to the floor."""
        config, window = self.config, self._analysis_window
        hop, size = config.frame_samples, len(window)
        frames = samples[:, WINDOW_RADIUS_FRAMES * hop - size // 2 :].unfold(1, size, hop)
        stft = torch.fft.rfft(frames[:, : inverse_floors.shape[1]] * window)
        densities = compute_powers(stft) @ self._bins_to_bands
        log_spectra = config.power * (densities * inverse_floors[..., None]).log1p()
        return stft, log_spectra.clamp(max=get_max_log_spectrum(config))

    def _apply_log_gains(self, stft: Tensor, log_gains: Tensor) -> Tensor:
        """Scale each band of `stft` by `log_gains`, and return the samples from overlap-add."""
        gains = (log_gains / (2 * self.config.power)).exp() @ self._bands_to_bins
        frames = torch.fft.irfft(stft * gains) * self._synthesis_window
        hop, (count, size) = self.config.frame_samples, frames.shape[1:]
        overlap, padding = 2 * WINDOW_RADIUS_FRAMES, WINDOW_RADIUS_FRAMES * hop - size // 2
        hops = nn.functional.pad(frames, (padding, padding)).split(hop, dim=2)
        aligned = [
            rows.narrow(1, overlap - 1 - n, count - overlap + 1) for n, rows in enumerate(hops)
        ]
        return torch.stack(aligned).sum(dim=0).flatten(1)


def compute_powers(spectra: Tensor) -> Tensor:
    """Return the squared magnitudes of the complex `spectra`."""
    return spectra.real.square() + spectra.imag.square()


def _trim_margins(rows: Tensor, shift: int = 0) -> Tensor:
    """Return the first pass's `rows` [batch, frames, ...] at the second's frames plus `shift`."""
    return rows[:, PASS_MARGIN_FRAMES + shift : shift - PASS_MARGIN_FRAMES]


def _stack_planes(inputs: Tensor, targets: Tensor, first_gains: Tensor, errors: Tensor) -> Tensor:
    """Return the band network's planes [batch, frames, bands, planes], in the decoder's order."""
    band_count, shifts = targets.shape[2], (-1, 0, 1)
    shortfalls = inputs[..., band_count : 2 * band_count] - targets
    before, centre, after = (_trim_margins(targets, shift) for shift in shifts)
    neighbours = [
        _trim_margins(rows, shift) for rows in (first_gains, shortfalls) for shift in shifts
    ]
    return torch.stack([errors, *neighbours, before - centre, centre, after - centre], dim=3)
