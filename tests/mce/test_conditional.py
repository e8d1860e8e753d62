import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from vqspeech import mce
from vqspeech.errors import VQSpeechError


@pytest.fixture
def events():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(400, 5))
    logits = features @ generator.normal(size=(5, 4))
    return features, np.argmax(logits + generator.gumbel(size=logits.shape), axis=1)


def test_fit_matches_scikit_learn(events):
    expected = LogisticRegression(C=0.5, tol=1e-10).fit(*events).predict_log_proba(events[0])
    model = mce.fit_conditional(*events, 4, weight_decay=2)
    np.testing.assert_allclose(model.log_probabilities(events[0]), expected, atol=1e-4)


def test_conditional_entropy_equals_negative_log_likelihood_at_any_scale(events):
    features = np.column_stack([events[0] * [1e-6, 1, 1e6, 1, 1] + 3, np.full(400, 0.1)])
    model = mce.fit_conditional(features, events[1], 4)
    log_probabilities = model.log_probabilities(features)
    likelihood = model.log_likelihoods(features, events[1]).sum()
    assert np.sum(np.exp(log_probabilities) * log_probabilities) == pytest.approx(likelihood)


def test_fit_raises_without_convergence(events):
    with pytest.raises(VQSpeechError, match="did not converge"):
        mce.fit_conditional(*events, 4, max_steps=1)


def test_fit_rejects_out_of_range_outcomes(events):
    with pytest.raises(VQSpeechError, match="from 0 to 2"):
        mce.fit_conditional(*events, 3)
