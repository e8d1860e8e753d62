import numpy as np
import pytest
from scipy import optimize, special

from vqspeech import mce
from vqspeech.errors import VQSpeechError


@pytest.mark.parametrize("seed", range(5))
def test_maximum_likelihood_equals_maximum_entropy(seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(15, 4))
    samples = generator.choice(15, 300, p=generator.dirichlet(np.ones(15)))
    best = optimize.minimize(
        lambda weights: -special.log_softmax(features @ weights)[samples].mean(), np.zeros(4)
    )
    model = mce.fit_log_linear(features, samples)
    np.testing.assert_allclose(model.weights, best.x, atol=1e-3)
    assert model.entropy == pytest.approx(best.fun)
    assert model.entropy == pytest.approx(-model.mean_log_likelihood, abs=1e-10)


@pytest.mark.parametrize("count", [8, 500])
def test_chain_matches_closed_form_with_unseen_states(count):
    samples = np.random.default_rng(0).integers(0, [2, 2, 3], (count, 3))
    frequencies = np.histogramdd(samples, [range(3), range(3), range(4)])[0] / count
    left, right = frequencies.sum(2, keepdims=True), frequencies.sum(0, keepdims=True)
    network = mce.fit_markov_network(samples, [(0, 1), (2, 1)], [2, 2, 3])
    np.testing.assert_allclose(network.probabilities, left * right / left.sum(0), atol=1e-9)
    first, second = network.log_potentials
    rebuilt = special.softmax(first[:, :, None] + second.T)
    np.testing.assert_allclose(rebuilt, network.probabilities, atol=1e-12)


def test_cycle_matches_marginals_and_satisfies_duality():
    samples = np.random.default_rng(1).integers(0, 2, (200, 4))
    network = mce.fit_markov_network(samples, [(0, 1), (1, 2), (2, 3), (3, 0)], [2] * 4)
    joint_frequency = np.mean(samples[:, 0] & samples[:, 3])
    assert network.probabilities[1, :, :, 1].sum() == pytest.approx(joint_frequency)
    assert network.entropy == pytest.approx(-np.log(network.probabilities[*samples.T]).mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 2]], [(0, 1)], [3, 2]), "outside"),
        (([[0, 1]], [(0, 2)], [2, 2]), "clique"),
        (([[0, 1]], [(0, 0)], [2, 2]), "twice"),
        (([[0] * 30], [(0, 1)], [2] * 30), "too large"),
    ],
)
def test_fit_markov_network_rejects_invalid_arguments(arguments, message):
    with pytest.raises(VQSpeechError, match=message):
        mce.fit_markov_network(*arguments)
