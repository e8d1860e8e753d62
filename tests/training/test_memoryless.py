"""Training with `prediction = false`, and the greedy search of the resulting codebook."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vqspeech
from vqspeech import Codebook, VQSpeechError
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.quantization.memoryless import quantize_stream
from vqspeech.quantization.targets import Target

TOKENS_CONFIG = vqspeech.load_config(Path(__file__).parents[2] / "configs" / "tokens.toml")
SMALL_CONFIG = replace(TOKENS_CONFIG, size=16, stages=3, rounds=2)


@pytest.fixture(scope="module")
def codebook(sample):
    trained = vqspeech.train(sample / "cards", config=SMALL_CONFIG, threads=1)
    return Codebook.from_bytes(trained.to_bytes())


@pytest.mark.slow
def test_block_decodes_to_the_sum_of_its_own_codewords(codebook):
    generator = np.random.default_rng(0)
    for stream in codebook.payload_model.streams:
        indices = generator.integers(16, size=(20, len(stream.stage_sizes)))
        expected = sum(
            codewords.compute_log_spectra(stream.shape.band_count)[column]
            for codewords, column in zip(stream.stages, indices.T, strict=True)
        )
        decoded = reconstruct_blocks(stream.predictor_tables, indices)
        np.testing.assert_allclose(decoded.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.slow
def test_each_stage_minimizes_the_weighted_itakura_saito_distortion(codebook):
    generator, stream = np.random.default_rng(0), codebook.payload_model.envelope
    spectra = [codewords.compute_log_spectra(48) for codewords in stream.stages]
    values = sum(stage[generator.integers(16, size=50)] for stage in spectra)
    weights = generator.uniform(0.2, 1, (50, 4)).astype(np.float32)
    indices = quantize_stream(Target(values, weights), stream, 3)
    for stage, column in zip(spectra, indices.T, strict=True):
        errors = values[:, None].astype(np.float64) - stage
        distortions = np.einsum("nkfb,nf->nk", np.exp(errors) - errors - 1, weights)
        np.testing.assert_array_equal(column, distortions.argmin(axis=1))
        values = values - stage[column]


@pytest.mark.slow
def test_resumed_run_on_other_threads_gives_the_same_file(codebook, sample, tmp_path):
    def interrupt_second_round(step, completed_count, total):
        if step.startswith("round 2"):
            raise KeyboardInterrupt

    options = {"config": SMALL_CONFIG, "checkpoint": tmp_path / "checkpoint", "threads": 2}
    with pytest.raises(KeyboardInterrupt):
        vqspeech.train(sample / "cards", progress=interrupt_second_round, **options)
    assert vqspeech.train(sample / "cards", **options).to_bytes() == codebook.to_bytes()


@pytest.mark.slow
def test_networks_train_from_nothing_at_another_sample_rate(sample):
    config = replace(vqspeech.load_config("narrowband"), prediction=False, stages=2, rounds=2)
    codebook = vqspeech.train(sample / "cards", config=replace(config, refiner_width=32))
    assert codebook.stage_sizes == (16, 16)
    assert codebook.parameter_enhancer.layers[-1].weights.any()
    assert np.isfinite(codebook.describe()["held_out_distortion"])


@pytest.mark.slow
def test_invalid_training_raises_a_specific_error(codebook, sample):
    cards = sample / "cards"
    for source, options, pattern in [
        (cards, {"config": TOKENS_CONFIG}, "1024 codewords need at least 82 s"),
        (cards, {"config": SMALL_CONFIG, "size": 1}, "size of at least 2"),
        (cards, {"config": replace(SMALL_CONFIG, order=20)}, "need order = 22, not 20"),
        (cards, {"start": codebook}, "cannot be adapted"),
        ([(np.zeros(80_000), 16000)], {"config": SMALL_CONFIG}, "as many voiced blocks"),
    ]:
        with pytest.raises(VQSpeechError, match=pattern):
            vqspeech.train(source, **options)


@pytest.mark.parametrize(
    ("base", "changes", "pattern"),
    [
        ("classic", {"prediction": False}, "needs fixed_rate = false"),
        ("default", {"prediction": False, "realtime": True}, "needs prediction = true"),
        ("default", {"networks_from": 1}, "must be a string"),
    ],
)
def test_invalid_config_is_rejected(base, changes, pattern):
    with pytest.raises(VQSpeechError, match=pattern):
        replace(vqspeech.load_config(base), **changes)
