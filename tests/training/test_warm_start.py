from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pystoi import stoi

import vqspeech
from vqspeech.codebook.serialization import TableReader
from vqspeech.training.warm_start import load_initial_codebook


@pytest.fixture(scope="module")
def source():
    return vqspeech.Codebook.load("wideband-1")


@pytest.fixture
def config(source):
    return replace(source.config, networks_from="wideband-1")


def test_equal_config_keeps_identity_and_postfilter(source, config):
    codebook = load_initial_codebook(config)
    assert (codebook.identity, codebook.history) == (source.identity, ())
    assert codebook.postfilter_network is source.postfilter_network


@pytest.mark.parametrize("stage_count", [2, 10])
def test_truncated_enhancement_streams_keep_code_lengths(source, config, stage_count):
    codebook = load_initial_codebook(replace(config, detail_stages=stage_count))
    new = vqspeech.Codebook.from_bytes(codebook.to_bytes()).payload_model.streams[2]
    old, generator = source.payload_model.streams[2], np.random.default_rng(0)
    indices, conditioning = generator.integers(256, size=(40, 16)), np.full((40, 1), 3)
    indices[np.arange(16) >= generator.integers(stage_count, size=(40, 1))] = -1
    np.testing.assert_array_equal(
        new.compute_code_lengths(conditioning, indices[:, :stage_count]),
        old.compute_code_lengths(conditioning, indices)[:, : 2 * stage_count],
    )


def test_enhancement_layer_of_other_size_is_dropped(config):
    codebook = load_initial_codebook(replace(config, detail_bands=48))
    assert codebook.payload_model.enhancement is None and codebook.postfilter_network is None


def test_mismatched_key_is_named(config):
    with pytest.raises(vqspeech.VQSpeechError, match="wideband-1 need order = 22, not 20"):
        load_initial_codebook(replace(config, order=20))


def test_compact_codewords_are_stored_exactly_in_fewer_bytes(source, config):
    codebook = load_initial_codebook(replace(config, compact_detail=True))
    loaded = vqspeech.Codebook.from_bytes(codebook.to_bytes())
    assert len(codebook.to_bytes()) < len(source.to_bytes()) - 1_000_000
    assert replace(loaded).to_bytes() == codebook.to_bytes()
    original, rounded, stored = (
        each.payload_model.streams[3].codewords for each in (source, codebook, loaded)
    )
    np.testing.assert_array_equal(stored.reflections, rounded.reflections)
    mantissas, shifts = stored.to_compact()
    np.testing.assert_array_equal(stored.reflections, mantissas / 2.0 ** shifts[:, None, None])
    peaks = np.abs(original.reflections).max(axis=(1, 2), keepdims=True)
    assert np.all(np.abs(stored.reflections - original.reflections) <= peaks / 126 + 2**-15)


@pytest.mark.parametrize(("mantissa", "shift"), [(-128, 7), (1, 6), (1, 15)])
def test_compact_codeword_out_of_range_is_rejected(mantissa, shift):
    reader = TableReader(memoryview(np.int8([mantissa, shift, 0, 0]).tobytes()))
    with pytest.raises(ValueError, match="out of range"):
        reader.read_compact_codewords(1, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wideband", "narrowband"])
def test_recipe_trains_codebook_with_sizes_of_bundled_one(sample, name, tmp_path):
    recipe = vqspeech.load_config(Path(__file__).parents[2] / "configs" / f"{name}.toml")
    config = replace(recipe, rounds=1, detail_rounds=1, corrector_width=0, waveform_rounds=0)
    trained = vqspeech.train(sample / "reader", config=config, checkpoint=tmp_path / "checkpoint")
    loaded = vqspeech.Codebook.from_bytes(trained.to_bytes())
    assert [point.step for point in loaded.history] == ["round", "detail"]
    assert loaded.stage_sizes == vqspeech.Codebook.load(f"{name}-2").stage_sizes
    samples, rate = vqspeech.read_audio(sample / "cards" / "005.wav", recipe.sample_rate)
    data = vqspeech.encode(samples, rate, bitrate=1600, codebook=trained)
    decoded = vqspeech.decode(data, codebook=loaded)[0]
    np.testing.assert_array_equal(decoded, vqspeech.decode(data, codebook=trained)[0])
    assert stoi(samples, decoded, rate, extended=True) > 0.7
