from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech.codebook import Codebook
from vqspeech.config import load_config
from vqspeech.waveform.mixer import (
    BATCH_FRAMES,
    MixerState,
    mix_samples,
    push_waveform_blocks,
    reset_mixer,
)
from vqspeech.waveform.model import create_initial_model
from vqspeech.waveform.tables import build_waveform_tables

torch = pytest.importorskip("torch")

from vqspeech.training.waveform import examples, fitting, networks, trainer  # noqa: E402


@pytest.fixture
def clip(segment):
    noise = np.random.default_rng(0).standard_normal(len(segment.samples), np.float32)
    vocoded = np.roll(segment.samples, 7) + 0.002 * noise
    return examples.Clip(segment.samples, segment.blocks.to_parameters(), vocoded, 700)


def test_torch_mixer_matches_the_kernels(segment, clip, random_model):
    tables, hop, block_count = segment.tables, segment.tables.bin_count, len(clip.parameters)
    state, actual = MixerState.allocate(tables, block_count), clip.vocoded.copy()
    reset_mixer(state)
    layer = segment.decode(segment.encode(clip.byte_count)[0])
    push_waveform_blocks(tables, state, layer, 0, block_count)
    mix_samples(tables, state, actual, len(actual), True)
    actual = actual[BATCH_FRAMES * hop + hop // 2 :][: (BATCH_FRAMES - 1) * hop]

    example = examples.collect_mixer_examples(tables, clip)[1]
    planes, (_, decoded, vocoded) = torch.tensor(example.planes[None]), example.signals[:, None]
    inputs = networks.gather_mixer_inputs(planes).flatten(1).T
    network = networks.TorchNetwork(random_model.mixer_network, (4, 4), inputs)
    with torch.no_grad():
        expected = networks.mix_signals(network, planes, *map(torch.tensor, (decoded, vocoded)))
    # An example is relative to its level.
    expected = expected[0].numpy() * actual.std() / expected.std().item()
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(actual)


def test_fitting_the_context_network_lowers_the_step_at_equal_size(segment, clip):
    config, model = load_config("default", 50 * segment.tables.bin_count), create_initial_model()
    fitted, _ = fitting.fit_context_network(model, config, [clip], 40, np.random.default_rng(0))
    step_indices = []
    for each in (model, fitted):
        coded = segment._replace(tables=build_waveform_tables(config, each))
        step_indices.append(coded.decode(coded.encode(clip.byte_count)[0]).step_indices.mean())
    assert step_indices[1] < step_indices[0] - 1


@pytest.mark.slow
def test_train_adds_and_refits_the_layer(sample, small_config, talk, monkeypatch):
    monkeypatch.setattr(trainer, "_ITERATION_SECONDS", 40.0)
    monkeypatch.setattr(trainer, "_CONTEXT_STEPS", 30)
    monkeypatch.setattr(trainer, "_MIXER_STEPS", 10)
    config = replace(small_config, waveform_layer=True, waveform_rounds=1)
    codebook = Codebook.from_bytes(vqspeech.train(sample / "reader", config=config).to_bytes())
    samples = talk[:24_000]
    data = vqspeech.encode(samples, 8000, bitrate=12_000, codebook=codebook)
    errors = vqspeech.decode(data, codebook=codebook)[0] - (samples - samples.mean())
    assert np.linalg.norm(errors) < 0.3 * np.linalg.norm(samples)
