import numpy as np
import pytest
from scipy import stats

from vqspeech import mce
from vqspeech.errors import VQSpeechError


def draw_covariances(generator, count):
    return [np.cov(generator.normal(size=(4, 9))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_rule_18_equals_maximum_likelihood(seed):
    generator = np.random.default_rng(seed)
    candidates, samples = draw_covariances(generator, 6), generator.laplace(size=(2 + 3 * seed, 4))
    likelihoods = [stats.multivariate_normal(cov=c).logpdf(samples).sum() for c in candidates]
    sample = samples.T @ samples / len(samples)
    assert mce.classify_covariance(sample, candidates) == np.argmax(likelihoods)
    score = mce.covariance_score(sample, candidates[0])
    assert (score - 4 * np.log(2 * np.pi)) * len(samples) / 2 == pytest.approx(likelihoods[0])


def test_member_density_matches_scipy():
    generator = np.random.default_rng(0)
    (prior, covariance), samples = draw_covariances(generator, 2), generator.normal(size=(5, 4))
    family = mce.GaussianFamily(prior)
    member = family.posterior(covariance)
    np.testing.assert_allclose(family.covariance(member), covariance)
    expected = stats.multivariate_normal(cov=covariance).logpdf(samples)
    np.testing.assert_allclose(member.log_density(samples), expected)


def test_posterior_completes_covariance_as_markov_chain():
    family = mce.GaussianFamily(np.eye(3), known=[[1, 1, 0], [1, 1, 1], [0, 1, 1]])
    member = family.posterior([[1, 0.9, 0], [0.9, 1, 0.8], [0, 0.8, 1]])
    assert family.covariance(member)[0, 2] == pytest.approx(0.9 * 0.8)


def test_posterior_rejects_entries_without_positive_definite_completion():
    cycle = np.eye(4, k=1) + np.eye(4, k=3)
    off_diagonal = 0.95 * (np.eye(4, k=1) - np.eye(4, k=3))
    with pytest.raises(VQSpeechError, match="infeasible"):
        mce.GaussianFamily(np.eye(4), np.eye(4) + cycle + cycle.T).posterior(
            np.eye(4) + off_diagonal + off_diagonal.T
        )


@pytest.mark.parametrize(
    ("sample", "candidates", "message"),
    [
        (np.eye(2), [np.eye(2), np.ones((2, 2))], "candidate 1 is singular"),
        (np.eye(2), [[[1, 2], [2, 1]]], "not positive definite"),
        ([[1, 2], [2, 1]], [np.eye(2)], "not positive definite"),
        (-1e-20 * np.eye(2), [np.eye(2)], "not positive definite"),
        ([[1, 0.5], [0.1, 1]], [np.eye(2)], "not symmetric"),
        (np.eye(2), [np.eye(3)], "shape"),
        (np.eye(2), [], "shape"),
        (np.ones((2, 3)), [np.eye(2)], "square"),
    ],
)
def test_classify_covariance_rejects_invalid_matrices(sample, candidates, message):
    with pytest.raises(VQSpeechError, match=message):
        mce.classify_covariance(sample, candidates)
