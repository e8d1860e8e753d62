"""Kyutai's Mimi, the neural codec that serves as the wideband baseline."""

from functools import cache
from typing import Any

import torch
from judges import WIDEBAND_RATE
from scoring import disk_cache

from vqspeech.arrays import Array, Float32
from vqspeech.audio import resample

MODEL, MIMI_RATE = "kyutai/mimi", 24000
# The number of quantizer stages at each bit rate. The bit rates exclude framing overhead.
STAGE_COUNTS = {550: 4, 1100: 8, 2200: 16}


@cache
def _load_model() -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.MimiModel.from_pretrained(MODEL).eval()


@torch.inference_mode()
def encode(samples: Float32, bitrate: int) -> Array:
    waveform = torch.tensor(resample(samples, WIDEBAND_RATE, MIMI_RATE))[None, None]
    return _load_model().encode(waveform, num_quantizers=STAGE_COUNTS[bitrate]).audio_codes.numpy()


@torch.inference_mode()
def decode(codes: Array) -> Float32:
    samples = _load_model().decode(torch.tensor(codes)).audio_values[0, 0].numpy()
    return resample(samples, MIMI_RATE, WIDEBAND_RATE)


@disk_cache
def _encode_all_stages(samples: Float32) -> Array:
    return encode(samples, max(STAGE_COUNTS))


@disk_cache
def round_trip(samples: Float32, bitrate: int) -> Float32:
    """Encode and decode `samples` at `bitrate`.

    The quantizer is residual, so the codes of a lower rate are a prefix of those of a higher rate.
    """
    return decode(_encode_all_stages(samples)[:, : STAGE_COUNTS[bitrate]])[: len(samples)]
