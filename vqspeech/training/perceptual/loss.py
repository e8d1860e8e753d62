"""The post-filter's loss: a distance in Whisper's activations, and one in compressed spectra."""

import numpy as np
import torch
from torch import Tensor, nn

from vqspeech.config import Config
from vqspeech.dsp.stft import create_band_weights, get_stft_filter_bank
from vqspeech.training.perceptual.feature_extractor import PerceptualFeatureExtractor
from vqspeech.training.perceptual.torch_postfilter import compute_powers
from vqspeech.training.torch_network import create_autocast_context

# The weight of the spectral distance beside the perceptual ones. More gives higher intelligibility
# and lower naturalness.
_SPECTRAL_WEIGHT = 0.5
_LOUDNESS_EXPONENT = 0.2
# The hop of the spectra in frames. At 1, the post-filter could fit its own frames at the expense of
# the signal between them.
_HOP_FRAMES = 1.2
_EPSILON = 1e-4


class PostfilterLoss(nn.Module):
    """Compares signals [batch, samples] in which the codec's floor has a power density of 1."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        weights = create_band_weights(config)
        self._extractor = PerceptualFeatureExtractor(config)
        self._hop = round(_HOP_FRAMES * config.frame_samples)
        self._window = nn.Buffer(torch.tensor(get_stft_filter_bank(config).window))
        self._filters = nn.Buffer(torch.tensor((weights / weights.sum(axis=0)).astype(np.float32)))

    def forward(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss to minimize, and the mean distance at the last encoder layer."""
        perceptual = self._compute_perceptual_distances(output, target)
        spectral = self._compute_spectral_distances(output, target)
        loss = (
            _normalize_distances(perceptual).mean()
            + _SPECTRAL_WEIGHT * _normalize_distances(spectral).mean()
        )
        return loss, perceptual[:, -1].detach().mean()

    def _compute_perceptual_distances(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the L1 distances [batch, layers] between the encoder's activations."""
        log_mels = [self._extractor.compute_log_mels(samples) for samples in (output, target)]
        with create_autocast_context(output.device):
            pairs = zip(*map(self._extractor.compute_activations, log_mels), strict=True)
        return torch.stack([(a - b).abs().mean(dim=(1, 2)).float() for a, b in pairs], dim=1)

    def _compute_spectral_distances(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the RMS differences [batch] between compressed STFT band spectra."""
        differences = self._compute_loudness(output) - self._compute_loudness(target)
        return (differences.square().mean(dim=(1, 2)) + _EPSILON).sqrt()

    def _compute_loudness(self, samples: Tensor) -> Tensor:
        spectra = torch.fft.rfft(samples.unfold(1, len(self._window), self._hop) * self._window)
        return (1 + compute_powers(spectra) @ self._filters) ** _LOUDNESS_EXPONENT


def _normalize_distances(distances: Tensor) -> Tensor:
    """Scale `distances` [batch, ...], so that all layers and bit rates have similar weights."""
    magnitudes = distances.detach()
    return distances / (magnitudes + magnitudes.mean(dim=0) + _EPSILON)
