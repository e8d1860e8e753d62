"""The training phase of the waveform layer, which leaves the rest of a codebook unchanged."""

from functools import partial
from itertools import chain

import numpy as np

from vqspeech.analysis.feature_buffer import convert_to_feature_buffer
from vqspeech.analysis.frontend import compute_features, preprocess_segment
from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook
from vqspeech.quantization.segment import encode_segment
from vqspeech.quantization.tables import create_quantizer_workspace
from vqspeech.synthesis.synthesizer import Synthesizer
from vqspeech.training.augmentation import augment_speech
from vqspeech.training.sampling import CorpusIndex, Task, TaskRunner, read_selection
from vqspeech.training.waveform.examples import Clip
from vqspeech.training.waveform.fitting import (
    fit_context_network,
    fit_frequencies,
    fit_mixer_network,
)

# Each iteration codes this much new speech, whose examples must fit in memory.
_ITERATION_SECONDS = 600.0
# The context network reads its own decoded past, so its examples are renewed in each iteration.
_CONTEXT_STEPS, _MIXER_STEPS = 2000, 1500
_BITRATE_RANGE = (2600, 16_000)
_AUGMENTATION_PROBABILITY = 0.2
# Two voices at once teach the networks not to trust the pitch. The second is up to 10 dB weaker.
_SECOND_TALKER_PROBABILITY, _SECOND_TALKER_GAINS = 0.1, (0.3, 1.0)
# Signalling tones are far narrower than any envelope.
_TONE_PROBABILITY, _TONE_HZ, _BURST_SECONDS = 0.03, (300, 3000), (0.04, 0.4)


def _generate_tones(length: int, sample_rate: int, generator: np.random.Generator) -> Float32:
    """Return bursts of one to three steady tones, with pauses between them."""
    samples, start = np.zeros(length, np.float32), 0
    while start < length:
        burst_samples, pause_samples = sample_rate * generator.uniform(*_BURST_SECONDS, 2)
        burst = samples[start : start + round(burst_samples)]
        low, high = np.log(_TONE_HZ)
        for hertz in np.exp(generator.uniform(low, high, generator.integers(1, 4))):
            burst += 0.1 * np.sin(2 * np.pi * hertz / sample_rate * np.arange(len(burst)))
        start += round(burst_samples + pause_samples)
    return samples


def _code_clip(codebook: Codebook, samples: Float32, bitrate: float) -> Clip | None:
    """Return `samples` with their other layers at `bitrate`, if it allows a waveform layer."""
    config, quantizer = codebook.config, codebook.get_variable_rate_quantizer()
    signal = preprocess_segment(samples, 0, len(samples), config, equalize=True)
    features = compute_features(signal, config, stft_spectra=bool(config.detail_bands))
    workspace = create_quantizer_workspace(quantizer, config.count_blocks(len(samples)))
    payload = np.empty(round(bitrate * len(samples) / config.sample_rate / 8), np.uint8)
    tables, buffer = (quantizer.tables, quantizer.model.tables), convert_to_feature_buffer(features)
    size = encode_segment(
        *tables, workspace, buffer, 0, len(features), True, 0, np.empty(0, np.float32), payload
    )
    if size <= 0 or not workspace.symbols.has_waveform:
        return None
    parameters = quantizer.model.decode(payload[:size].tobytes(), workspace.symbols.block_count)
    synthesizer = Synthesizer(codebook.synthesis_tables, 1)
    vocoded = np.concatenate([synthesizer.push([parameters]), synthesizer.flush()])
    original = signal.samples[: len(samples)]
    return Clip(
        original - original.mean(), parameters, vocoded[: len(samples)], len(payload) - size
    )


def _code_task(task: Task, codebook: Codebook) -> list[Clip]:
    generator, sample_rate = np.random.default_rng(task.seed), codebook.config.sample_rate
    chunks = [*chain.from_iterable(read_selection(each, sample_rate) for each in task.selections)]
    clips = []
    for chunk in chunks:
        if generator.random() < _TONE_PROBABILITY:
            chunk = _generate_tones(len(chunk), sample_rate, generator)
        elif generator.random() < _SECOND_TALKER_PROBABILITY:
            other = np.resize(chunks[generator.integers(len(chunks))], len(chunk))
            gain = generator.uniform(*_SECOND_TALKER_GAINS) * chunk.std() / (other.std() + 1e-20)
            chunk = chunk + np.float32(gain) * other
        if generator.random() < _AUGMENTATION_PROBABILITY:
            speed_only = not codebook.config.augment
            chunk = augment_speech(chunk, sample_rate, generator, speed_only=speed_only)
        clips.append(
            _code_clip(codebook, chunk, np.exp(generator.uniform(*np.log(_BITRATE_RANGE))))
        )
    return [clip for clip in clips if clip]


def refit_waveform_layer(
    codebook: Codebook, index: CorpusIndex, seed: int, runner: TaskRunner
) -> Codebook:
    """Return `codebook` with its waveform model after its config's `waveform_rounds` iterations."""
    config, model, generator = codebook.config, codebook.waveform_model, np.random.default_rng(seed)
    assert model is not None
    for iteration in range(1, config.waveform_rounds + 1):
        tasks = index.draw_training_tasks(min(_ITERATION_SECONDS, 10 * index.seconds), generator)
        iteration_runner = runner.select_iteration(iteration - 1, config.waveform_rounds)
        coder, context, mixer = iteration_runner.split_progress(1, 2, 2)
        results = coder.map_tasks(
            f"waveform round {iteration}", partial(_code_task, codebook=codebook), tasks
        )
        if clips := [*chain.from_iterable(results)]:
            model, _ = fit_context_network(
                model, config, clips, _CONTEXT_STEPS, generator, context.progress
            )
            model = fit_frequencies(model, config, clips)
            model, _ = fit_mixer_network(
                model, config, clips, _MIXER_STEPS, generator, mixer.progress
            )
    return codebook.add_waveform_layer(model)
