import numpy as np
import pytest
from scipy import stats

from vqspeech import mce
from vqspeech.errors import VQSpeechError


class ExponentialDistributions(mce.ExponentialFamily):
    """Exponential densities with a prior of rate 1, so that β must be greater than −1."""

    constraint_count = 1

    def statistics(self, samples):
        return np.reshape(samples, (-1, 1))

    def log_prior(self, samples):
        return -np.asarray(samples)

    def offset(self, multipliers):
        return -np.log1p(multipliers[0]) if multipliers[0] > -1 else np.inf

    def moments(self, multipliers):
        mean = 1 / (1 + multipliers)
        return mean, np.outer(mean, mean)


@pytest.mark.parametrize("mean", [1e-9, 0.3, 1, 40, 1e5])
def test_custom_family_posterior_matches_scipy(mean):
    samples = mean * np.array([0.1, 1, 5])
    actual = ExponentialDistributions().posterior([mean]).log_density(samples)
    np.testing.assert_allclose(actual, stats.expon(scale=mean).logpdf(samples), atol=1e-8)


@pytest.mark.parametrize("mean", [-1, 0])
def test_solver_raises_without_convergence(mean):
    with pytest.raises(VQSpeechError, match="did not converge"):
        ExponentialDistributions().posterior([mean])


def test_member_rejects_divergent_multipliers():
    with pytest.raises(VQSpeechError, match="diverges"):
        ExponentialDistributions().member([-2])
