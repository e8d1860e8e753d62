"""Shore's identities, in each family, with data that comes from none of the classes."""

import numpy as np
import pytest
from scipy import signal, stats

from vqspeech import mce
from vqspeech.errors import VQSpeechError


def create_discrete_family(generator):
    family = mce.DiscreteFamily(generator.normal(size=(12, 3)), generator.dirichlet(np.ones(12)))
    return family, lambda: generator.choice(12, 200, p=generator.dirichlet(np.ones(12)))


def create_gaussian_family(generator, known=None):
    family = mce.GaussianFamily(np.cov(generator.normal(size=(4, 12))), known)
    return family, lambda: generator.laplace(size=(50, 4)) @ generator.normal(size=(4, 4))


def create_banded_gaussian_family(generator):
    return create_gaussian_family(generator, np.abs(np.subtract.outer(range(4), range(4))) < 2)


def create_all_pole_family(generator, prior=None):
    def draw_samples():
        noise = generator.uniform(-1, 1, (3, 200))
        return signal.lfilter(generator.normal(size=4), [1, generator.uniform(-0.8, 0.8)], noise)

    return mce.AllPoleFamily(4, prior, points=2048), draw_samples


def create_all_pole_family_with_prior(generator):
    return create_all_pole_family(generator, lambda omega: np.exp(np.cos(7 * omega)))


@pytest.fixture(
    params=[
        create_discrete_family,
        create_gaussian_family,
        create_banded_gaussian_family,
        create_all_pole_family,
        create_all_pole_family_with_prior,
    ]
)
def family_factory(request):
    return request.param


@pytest.fixture(params=range(4))
def problem(family_factory, request):
    family, draw_samples = family_factory(np.random.default_rng(request.param))
    classes = [family.posterior(family.sample_expectations(draw_samples())) for _ in range(5)]
    samples = draw_samples()
    return family, classes, samples, family.sample_expectations(samples)


def test_posterior_is_independent_of_prior_member(problem):
    family, classes, _, features = problem
    expected = mce.posterior(family, features)
    for member in classes:
        actual = family.member(mce.posterior(member, features).multipliers)
        np.testing.assert_allclose(actual.multipliers, expected.multipliers, rtol=1e-6, atol=1e-8)
        np.testing.assert_allclose(actual.expectations, features, rtol=1e-7, atol=1e-9)
        assert actual.offset == pytest.approx(expected.offset)


def test_rule_scores_differ_by_constants(problem):
    _, classes, samples, features = problem
    expected = mce.classify_by_multipliers(features, classes)
    count = samples.size if isinstance(classes[0].family, mce.AllPoleFamily) else len(samples)
    for decision, scale in [
        (mce.classify_by_cross_entropy(features, classes), 1),
        (mce.classify_by_least_change(features, classes), 1),
        (mce.classify_by_likelihood(samples, classes), count),
    ]:
        assert decision.index == expected.index
        assert np.ptp(decision.scores / scale - expected.scores) < 1e-7 * np.ptp(expected.scores)


def test_nearest_matches_rule_12(problem):
    _, classes, _, features = problem
    offsets, multipliers = zip(*[(c.offset, c.multipliers) for c in classes], strict=True)
    indices, _ = mce.nearest([features], offsets, multipliers)
    assert indices[0] == mce.classify_by_multipliers(features, classes).index


@pytest.mark.parametrize("seed", range(5))
def test_triangle_equality_holds_for_discrete_family(seed):
    generator = np.random.default_rng(seed)
    family, _ = create_discrete_family(generator)
    truth, other = generator.dirichlet(np.ones(12)), family.member(generator.normal(size=3))
    estimate = family.posterior(truth @ family.features)
    total, residual = (stats.entropy(truth, family.probabilities(q)) for q in (other, estimate))
    assert total == pytest.approx(residual + mce.cross_entropy(estimate, other))


@pytest.mark.parametrize("seed", range(5))
def test_triangle_equality_holds_for_gaussians(seed):
    generator = np.random.default_rng(seed)
    family, draw_samples = create_banded_gaussian_family(generator)
    truth, other = np.cov(draw_samples().T), family.posterior(np.cov(draw_samples().T))
    estimate = family.posterior(truth)
    ratios = [np.linalg.solve(family.covariance(q), truth) for q in (other, estimate)]
    total, residual = ((np.trace(ratio) - np.linalg.slogdet(ratio)[1] - 4) / 2 for ratio in ratios)
    assert total == pytest.approx(residual + mce.cross_entropy(estimate, other))


@pytest.mark.parametrize("seed", range(5))
def test_triangle_equality_holds_for_spectra(seed):
    generator = np.random.default_rng(seed)
    family, draw_samples = create_all_pole_family_with_prior(generator)
    omega = (np.arange(4096) + 0.5) * np.pi / 4096
    truth = np.exp(generator.normal(size=9) / 2 @ np.cos(np.outer(range(9), omega)))
    estimate = family.posterior(np.mean(truth * np.cos(np.outer(range(5), omega)), axis=1))
    other = family.posterior(family.sample_expectations(draw_samples()))
    total, residual = (
        mce.itakura_saito(truth, family.spectrum(q, omega)) for q in (other, estimate)
    )
    assert total / 2 == pytest.approx(residual / 2 + mce.cross_entropy(estimate, other))


def test_map_scores_match_bayes_rule():
    coin = mce.DiscreteFamily([0, 1])
    classes, flips = [coin.posterior(0.5), coin.posterior(0.8)], [1, 1, 1, 0, 1]
    decision = mce.classify_by_likelihood(flips, classes, [0.9, 0.1])
    np.testing.assert_allclose(np.exp(-decision.scores), [0.9 * 0.5**5, 0.1 * 0.8**4 * 0.2])
    assert (decision.index, mce.classify_by_likelihood(flips, classes).index) == (0, 1)


def test_rules_reject_impossible_samples_and_mixed_families():
    family = mce.DiscreteFamily([0, 1, 2], prior=[1, 1, 0])
    with pytest.raises(VQSpeechError, match="no class"):
        mce.classify_by_likelihood([2], [family.posterior(0.5)])
    with pytest.raises(VQSpeechError, match="different families"):
        mce.cross_entropy(family.posterior(0.5), mce.DiscreteFamily([0, 1]).posterior(0.5))
    with pytest.raises(VQSpeechError, match="one or more"):
        mce.classify_by_multipliers([0.5], [])
