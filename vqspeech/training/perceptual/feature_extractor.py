"""Perceptual features of speech: the hidden activations of Whisper's encoder."""

import torch
from torch import Tensor, nn
from transformers import WhisperModel

from vqspeech.config import Config
from vqspeech.dsp.mel import create_mel_filters
from vqspeech.errors import VQSpeechError
from vqspeech.training.perceptual.torch_postfilter import compute_powers

_MODEL_NAME = "openai/whisper-tiny"
# Whisper's front end: a Hann window every 10 ms, 80 mel bands to 8 kHz, then (log₁₀ + 4) / 4.
_SAMPLE_RATE, _WINDOW_SECONDS, _HOP_SECONDS, _MEL_BANDS, _LOG_RANGE = 16000, 0.025, 0.01, 80, 4
# The speech level at Whisper's input.
_LEVEL_DB = -20.0
# The features extend this far below the codec's floor, so that the loss also covers that range.
_FLOOR_MARGIN_DB = 15.0


class PerceptualFeatureExtractor(nn.Module):
    """Whisper's frozen encoder, with a differentiable front end for `config.sample_rate`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        try:
            # For sequences this short, eager attention is faster.
            model = WhisperModel.from_pretrained(_MODEL_NAME, attn_implementation="eager")
        except OSError as error:
            raise VQSpeechError(
                f"training the post-filter network needs {_MODEL_NAME}, which could not be "
                "downloaded: connect to huggingface.co, or set corrector_width = 0"
            ) from error
        self._encoder = model.encoder.eval().requires_grad_(False)
        window = torch.hann_window(round(_WINDOW_SECONDS * config.sample_rate))
        self._window = nn.Buffer(window / window.norm())
        self._hop = round(_HOP_SECONDS * config.sample_rate)
        size = round(_WINDOW_SECONDS * _SAMPLE_RATE)
        filters = torch.tensor(create_mel_filters(_SAMPLE_RATE, size, _MEL_BANDS))
        floor = (
            10 ** ((_LEVEL_DB - config.floor_db - _FLOOR_MARGIN_DB) / 10)
            * torch.hann_window(size).square().sum()
        )
        self._log_floors = nn.Buffer((filters.sum(dim=0) * floor).log10())
        self._mel_weights = nn.Buffer(filters / filters.sum(dim=0) * 10 ** (_FLOOR_MARGIN_DB / 10))

    def compute_log_mels(self, samples: Tensor) -> Tensor:
        """Return log₁₀ mel spectra [batch, frames, bands], relative to the extractor's floor.

        `samples` [batch, time] are scaled so that the codec's floor has a power density of 1.
        """
        spectra = torch.fft.rfft(samples.unfold(1, len(self._window), self._hop) * self._window)
        bin_count = min(spectra.shape[2], len(self._mel_weights))
        powers = compute_powers(spectra)[..., :bin_count]
        return (1 + powers @ self._mel_weights[:bin_count]).log10()

    def compute_activations(self, log_mels: Tensor) -> list[Tensor]:
        """Return the output of each encoder layer for `log_mels` [batch, frames, bands]."""
        encoder, gelu = self._encoder, nn.functional.gelu
        inputs = ((log_mels + self._log_floors) / _LOG_RANGE + 1).transpose(1, 2)
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(inputs)))).transpose(1, 2)
        activations = []
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]].to(hidden.dtype)
        for layer in encoder.layers:
            activations.append(hidden := layer(hidden, None))
        return activations
