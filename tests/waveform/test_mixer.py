from dataclasses import replace

import numpy as np
import pytest

from vqspeech.config import load_config
from vqspeech.errors import VQSpeechError
from vqspeech.waveform.mixer import MixerState, mix_samples, push_waveform_blocks, reset_mixer
from vqspeech.waveform.model import WaveformModel, create_initial_model, supports_waveform_layer
from vqspeech.waveform.tables import build_waveform_tables


def mix_in_chunks(tables, layer, vocoded, chunk_blocks, lag=0):
    """Return the output of each call, for a vocoder that is `lag` samples behind the blocks."""
    state, outputs, position = MixerState.allocate(tables, chunk_blocks), [], 0
    reset_mixer(state)
    block_count, block_samples = len(layer.is_coded), tables.block_frames * tables.bin_count
    for start in range(0, block_count, chunk_blocks):
        stop = min(start + chunk_blocks, block_count)
        push_waveform_blocks(tables, state, layer, start, stop)
        end = len(vocoded) if stop == block_count else max(stop * block_samples - lag, 0)
        samples = np.pad(vocoded[position:end], (0, tables.mixer_delay_samples))
        count = mix_samples(tables, state, samples, end - position, stop == block_count)
        outputs.append(samples[:count])
        position = end
    return outputs


@pytest.fixture
def layer(segment):
    return segment.decode(segment.encode(2000)[0])


@pytest.fixture
def vocoded(segment):
    return 0.01 * np.random.default_rng(0).standard_normal(len(segment.samples), np.float32)


@pytest.mark.parametrize(("chunk_blocks", "lag"), [(1, 0), (1, 777), (4, 1500), (11, 100)])
def test_output_does_not_depend_on_chunks(segment, layer, vocoded, chunk_blocks, lag):
    layer.is_coded[[5, 6, 20]] = 0
    (expected,) = mix_in_chunks(segment.tables, layer, vocoded, len(layer.is_coded))
    outputs = mix_in_chunks(segment.tables, layer, vocoded, chunk_blocks, lag)
    assert len(expected) == len(vocoded)
    np.testing.assert_array_equal(np.concatenate(outputs), expected)


def test_uncoded_blocks_pass_unchanged_and_without_delay(segment, layer, vocoded):
    layer.is_coded[:20], hop = 0, segment.tables.bin_count
    outputs = mix_in_chunks(segment.tables, layer, vocoded, 10, lag=hop)
    np.testing.assert_array_equal(np.concatenate(outputs[:2]), vocoded[: 39 * hop])


def test_untrained_mixer_outputs_the_decoded_signal_if_the_vocoder_is_silent(segment):
    config = load_config("default", 50 * segment.tables.bin_count)
    segment = segment._replace(tables=build_waveform_tables(config, create_initial_model()))
    layer, hop = segment.decode(segment.encode(12_000)[0]), segment.tables.bin_count
    (output,) = mix_in_chunks(segment.tables, layer, np.zeros_like(segment.samples), 100)
    errors = (output - segment.samples)[hop:-hop]
    assert np.linalg.norm(errors) < 0.02 * np.linalg.norm(segment.samples)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("frequencies", lambda array: array + 1),
        ("frequencies", lambda array: array[1:]),
        ("step_shape", lambda array: array * np.nan),
        ("context_0", lambda array: array[1:]),
        ("context_2", lambda array: array[:, :4]),
        ("mixer_1", lambda array: array.astype(np.float64)),
        ("mixer_2", lambda array: array + 1e9),
    ],
)
def test_invalid_array_is_refused_by_name(random_model, name, damage):
    arrays = random_model.get_format_arrays() | random_model.get_decoder_arrays()
    WaveformModel.from_arrays(arrays)
    with pytest.raises(VQSpeechError, match=name):
        WaveformModel.from_arrays(arrays | {name: damage(arrays[name])})


def test_layer_needs_a_variable_rate_and_whole_frames():
    config = load_config("default")
    assert supports_waveform_layer(config)
    assert not supports_waveform_layer(load_config("classic"))
    assert not supports_waveform_layer(replace(config, block_frames=3, waveform_layer=False))
