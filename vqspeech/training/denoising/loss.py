"""The denoiser's training loss, on compressed band powers."""

import torch
from torch import Tensor, nn

from vqspeech.analysis.denoising.features import BAND_COUNT, TRAINING_RATE, compute_band_weights

# Powers are raised to this exponent, over a floor 80 dB under the speech.
_COMPRESSION, _POWER_FLOOR = 0.16, 1e-8
# Consonants carry words but little power, so the weight of a band's power rises with its frequency
# from this corner to this limit. It is 1 at the reference.
_EMPHASIS_CORNER_HZ, _EMPHASIS_LIMIT_HZ, _EMPHASIS_REFERENCE_HZ = 600, 3000, 500
# Speech that is removed costs this many times as much as noise that is left.
_OVERSUPPRESSION_WEIGHT = 1.7
# The codec sends the spectral envelope, so the error is also taken in this many wider bands.
_ENVELOPE_BANDS = 20
# The weight of each frame's total power, without which a tone fills too few bands to count.
_FRAME_POWER_WEIGHT = 0.3


class DenoiserLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        centres = torch.linspace(1, BAND_COUNT - 2, _ENVELOPE_BANDS)
        distances = (torch.arange(BAND_COUNT)[:, None] - centres).abs() / (centres[1] - centres[0])
        self.envelope_weights = nn.Buffer((1 - distances).relu())
        weights = torch.tensor(compute_band_weights()).float()
        band_hz = torch.linspace(0, TRAINING_RATE / 2, len(weights)) @ weights / weights.sum(dim=0)
        emphasis = _EMPHASIS_CORNER_HZ + band_hz.clamp(max=_EMPHASIS_LIMIT_HZ)
        self.emphasis = nn.Buffer(emphasis / (_EMPHASIS_CORNER_HZ + _EMPHASIS_REFERENCE_HZ))

    def _compute_error(self, output_powers: Tensor, target_powers: Tensor) -> Tensor:
        """Return each example's mean squared error in compressed power."""
        output, target = (
            (each + _POWER_FLOOR) ** _COMPRESSION for each in (output_powers, target_powers)
        )
        weights = torch.where(output < target, _OVERSUPPRESSION_WEIGHT, 1)
        return (weights * (output - target).square()).mean(dim=(0, 2))

    def forward(self, gains: Tensor, noisy_powers: Tensor, target_powers: Tensor) -> Tensor:
        """Return the loss for tensors [frames, examples, BAND_COUNT]."""
        noisy_powers, target_powers = noisy_powers * self.emphasis, target_powers * self.emphasis
        powers = gains.square() * noisy_powers, target_powers.minimum(noisy_powers)
        envelopes = (each @ self.envelope_weights for each in powers)
        output_totals, target_totals = (each.sum(dim=2, keepdim=True) for each in powers)
        # Only lost power counts here, since the band errors already cover residual noise.
        frame_errors = self._compute_error(output_totals.minimum(target_totals), target_totals)
        errors = self._compute_error(*powers) + self._compute_error(*envelopes)
        # The root makes a clean example, whose error is small, count beside a noisy one.
        return (errors + _FRAME_POWER_WEIGHT * frame_errors + 1e-5).sqrt().mean()
