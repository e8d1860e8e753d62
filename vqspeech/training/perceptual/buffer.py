"""The post-filter's training buffer: vocoder output, network inputs and the original speech.

This module does not import torch, so Dask workers do not need it.
"""

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook
from vqspeech.dsp.parameters import DecodedParameters, EncoderFeatures
from vqspeech.dsp.stft import WINDOW_RADIUS_FRAMES, compute_inverse_floors
from vqspeech.payload.protocol import SILENT_PAYLOAD
from vqspeech.synthesis.enhancer import ENHANCER_CONTEXT_BLOCKS, enhance_parameters
from vqspeech.synthesis.excitation import PhaseAccumulator, accumulate_phase
from vqspeech.synthesis.frames import FrameBuffer
from vqspeech.synthesis.postfilter import compute_band_spectra
from vqspeech.synthesis.postfilter_gains import build_postfilter_inputs
from vqspeech.synthesis.postfilter_network import count_postfilter_inputs
from vqspeech.synthesis.vocoder import create_vocoder_state, reset_vocoder, vocode_frames
from vqspeech.training.sampling import Augmentation, Task, analyse_task, compute_payload_bytes
from vqspeech.training.statistics import Dataset, concatenate_datasets

_BITRATE_RANGE = 280.0, 4800.0
# Keeps the samples within the range of float16.
_MAX_AMPLITUDE = 60_000


def collect_buffer(task: Task, codebook: Codebook, augmentation: Augmentation) -> list[Dataset]:
    """Encode and vocode `task`. Return a list with one dataset, or none if the audio is silent.

    Each frame has the network's `inputs`, its `inverse_floors`, and the `vocoded` and `target`
    samples from its centre to the next frame's. Powers are relative to each chunk's highest floor.
    """
    config, quantizer, datasets = codebook.config, codebook.quantizer, []
    options = {"stft_spectra": True, "keep_samples": True}
    for bitrate, segments in analyse_task(task, config, augmentation, _BITRATE_RANGE, **options):
        source = EncoderFeatures.join(segments)
        if len(source) <= 2 * WINDOW_RADIUS_FRAMES or not source.levels.any():
            continue
        blocks = []
        for features in segments:
            payload = quantizer.encode(features, compute_payload_bytes(bitrate, features))
            block_count = len(features) // config.block_frames
            blocks.append(codebook.payload_model.decode(payload or SILENT_PAYLOAD, block_count))
        decoded = DecodedParameters.join(blocks)
        padded = decoded[np.pad(np.arange(len(decoded)), ENHANCER_CONTEXT_BLOCKS, "edge")]
        frames = enhance_parameters(padded, codebook.parameter_enhancer, config)
        datasets.append(build_buffer_dataset(source, frames, codebook))
    return [concatenate_datasets(datasets)] if datasets else []


def build_buffer_dataset(
    source: EncoderFeatures, frames: FrameBuffer, codebook: Codebook
) -> Dataset:
    """Vocode the enhanced `frames` of `source`, and return their rows of the buffer."""
    config, hop = codebook.config, codebook.config.frame_samples
    vocoded = _vocode_frames(frames, codebook)
    levels = frames.levels[WINDOW_RADIUS_FRAMES:-WINDOW_RADIUS_FRAMES]
    inputs = np.empty((len(levels), count_postfilter_inputs(config.detail_bands)), np.float32)
    spectra = compute_band_spectra(vocoded, levels, config)
    build_postfilter_inputs(frames, WINDOW_RADIUS_FRAMES, spectra, inputs)
    power_scale = compute_inverse_floors(source.levels, config).min()
    dataset: Dataset = {
        "inputs": inputs.astype(np.float16),
        "inverse_floors": compute_inverse_floors(levels, config) / power_scale,
    }
    assert source.samples is not None
    signals = {"vocoded": vocoded, "target": source.samples.ravel()[hop // 2 :]}
    for name, samples in signals.items():
        rows = samples[WINDOW_RADIUS_FRAMES * hop :][: len(inputs) * hop].reshape(-1, hop)
        rows = np.clip(rows * np.sqrt(power_scale), -_MAX_AMPLITUDE, _MAX_AMPLITUDE)
        dataset[name] = rows.astype(np.float16)
    return dataset


def _vocode_frames(frames: FrameBuffer, codebook: Codebook) -> Float32:
    """Return the samples of `frames`, from the first one's centre to the last one's."""
    config, hop = codebook.config, codebook.config.frame_samples
    frame_count, tables = len(frames.levels), codebook.synthesis_tables.vocoder
    accumulator = PhaseAccumulator(config.sample_rate, hop, config.phase_restarts)
    accumulate_phase(accumulator, frames, frame_count)
    state, samples = create_vocoder_state(tables), np.empty(frame_count * hop, np.float32)
    reset_vocoder(state, hop // 2 - hop)
    vocode_frames(tables, state, frames, 0, frame_count, samples)
    return samples[hop:]
