import numpy as np
import pytest
from scipy import linalg, signal, stats

from vqspeech import mce
from vqspeech.errors import VQSpeechError

OMEGA = (np.arange(8192) + 0.5) * np.pi / 8192


def draw_ar_process(seed, order=6):
    generator = np.random.default_rng(seed)
    poles = generator.uniform(0.3, 0.95, order // 2) * np.exp(3j * generator.random(order // 2))
    lpc, gain = np.poly([*poles, *poles.conj()]), generator.uniform(0.1, 10)
    spectrum = gain * np.abs(signal.freqz(1, lpc, OMEGA)[1]) ** 2
    return spectrum, compute_autocorrelations(spectrum, order)


def compute_autocorrelations(spectrum, order):
    return np.mean(spectrum * np.cos(np.outer(range(order + 1), OMEGA)), axis=1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("prior", [None, np.ones_like])
def test_posterior_recovers_known_filter(seed, prior):
    spectrum, r = draw_ar_process(seed)
    family = mce.AllPoleFamily(6, prior)
    np.testing.assert_allclose(family.spectrum(family.posterior(r), OMEGA), spectrum, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_cross_entropy_equals_half_itakura_saito(seed):
    (spectrum, r), (model, r_model) = draw_ar_process(seed), draw_ar_process(seed + 10)
    expected = np.mean(spectrum / model - np.log(spectrum / model) - 1)
    family = mce.AllPoleFamily(6)
    actual = mce.cross_entropy(family.posterior(r), family.posterior(r_model))
    assert 2 * actual == pytest.approx(expected)
    assert mce.itakura_saito(spectrum, model) == pytest.approx(expected)
    np.testing.assert_allclose(mce.all_pole_distortion(r, [r_model, r]), [expected, 0], 1e-6, 1e-7)


def test_posterior_preserves_prior_fine_structure():
    def evaluate_prior(omega):
        return np.exp(2 * np.cos(11 * omega))

    family, r = mce.AllPoleFamily(2, evaluate_prior), [3, 1.5, 0.2]
    spectrum = family.spectrum(family.posterior(r), OMEGA)
    np.testing.assert_allclose(compute_autocorrelations(spectrum, 2), r)
    difference = compute_autocorrelations(1 / spectrum - 1 / evaluate_prior(OMEGA), 30)
    np.testing.assert_allclose(difference[3:], 0, atol=1e-10)


@pytest.mark.parametrize("prior", [None, lambda omega: 2 + np.cos(omega)])
def test_whittle_likelihood_approximates_exact_likelihood(prior):
    frame = np.random.default_rng(0).normal(size=400)
    family = mce.AllPoleFamily(1, prior)
    member = family.posterior([2, 0.6])
    covariance = linalg.toeplitz(compute_autocorrelations(family.spectrum(member, OMEGA), 399))
    exact = stats.multivariate_normal(cov=covariance).logpdf(frame)
    assert member.log_density([frame])[0] == pytest.approx(exact, abs=0.5)


@pytest.mark.parametrize("r", [[1, 1, 1], [1, 0.9, -0.9], [0, 0, 0], [-1, 0, 0]])
def test_posterior_rejects_infeasible_autocorrelations(r):
    with pytest.raises(VQSpeechError, match="infeasible"):
        mce.AllPoleFamily(2).posterior(r)


def test_posterior_rejects_coarse_frequency_grid():
    with pytest.raises(VQSpeechError, match="too sharp"):
        mce.AllPoleFamily(1, np.ones_like, points=64).posterior([1, 0.99])


@pytest.mark.parametrize(
    ("model", "message"), [([1, 0], "positive"), ([1, 1, 1], "match"), (np.ones((3, 2)), "match")]
)
def test_itakura_saito_rejects_invalid_spectra(model, message):
    with pytest.raises(VQSpeechError, match=message):
        mce.itakura_saito(np.ones((2, 2)), model)
