from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech.kernels.nn import Network
from vqspeech.training.learners import LearningRates, NetworkLearner, StreamLearner
from vqspeech.training.statistics import allocate_cell_sums, collect_stream_statistics


def test_network_learner_fits_linear_map_of_correlated_inputs():
    generator = np.random.default_rng(0)
    sources = generator.standard_normal((6000, 8), np.float32)
    # The target is the weakest direction of the inputs, in which plain Adam converges slowly.
    inputs = sources[:, :1] + np.float32(0.05) * sources
    targets = 2 * (inputs[:, 1:3] - inputs[:, 3:5])
    dataset = {"inputs": inputs, "targets": targets, "weights": np.ones((6000, 1, 1), np.float32)}
    learner = NetworkLearner(Network.create_zeroed([8, 32, 2]), [2])
    for rate in np.linspace(0.05, 0.001, 30):
        learner.update(dataset, rate, generator)
    assert np.var(targets - learner.network(inputs)) < 0.05 * np.var(targets)


def test_network_learner_ignores_empty_dataset():
    start = Network.create_zeroed([3, 4, 2])
    learner = NetworkLearner(start, [2])
    learner.update({"inputs": np.zeros((0, 3), np.float32)}, 0.1, np.random.default_rng(0))
    assert learner.network is start


@pytest.fixture(scope="module")
def encode_envelope(talk):
    """Return narrowband-1's envelope, and a function from a stream to its statistics on speech."""
    quantizer = vqspeech.Codebook.load("narrowband-1").quantizer
    features = vqspeech.features(talk[:64000], 8000, config=quantizer.config)

    def encode(stream):
        segment = replace(quantizer, envelope=stream).quantize_segment(features, 600)
        cell_sums = allocate_cell_sums(stream.model)
        return collect_stream_statistics(stream.model, segment.envelope, cell_sums), cell_sums

    return quantizer.envelope, encode


def test_stream_learner_reduces_distortion_at_equal_bits(encode_envelope):
    start, encode = encode_envelope
    learner, generator = StreamLearner(start), np.random.default_rng(0)
    for _ in range(5):
        learner.update(*encode(learner.stream), LearningRates(0.001, 0.01, 0.1), generator)
    before, after = (encode(each)[0]["distortion_sums"][:, 0] for each in (start, learner.stream))
    assert after.sum() < 0.8 * before.sum()


def test_codewords_do_not_drift_without_data(encode_envelope):
    """Refitting an all-pole model to its own sampled spectrum would move it at every batch."""
    start, encode = encode_envelope
    learner, (dataset, cell_sums) = StreamLearner(start), encode(start)
    for _ in range(3):
        learner.update(dataset, 0 * cell_sums, LearningRates(0, 0, 0.1), np.random.default_rng(0))
    expected = start.model.codewords.reflections
    np.testing.assert_allclose(learner.stream.model.codewords.reflections, expected, atol=1e-4)
