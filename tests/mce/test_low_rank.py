import numpy as np
import pytest
from scipy.special import log_softmax

from vqspeech.errors import VQSpeechError
from vqspeech.mce.low_rank import LowRankModel, fit_low_rank

SIZES = (2, 37, 1, 16)
SHAPE = {"feature_count": 60, "group_sizes": SIZES, "rank": 6}


def create_random_model(scale=0.6):
    generator = np.random.default_rng(0)
    shapes = (60, 3), (sum(SIZES), 3), (sum(SIZES),)
    return LowRankModel(*(generator.normal(0, scale, s).astype("f4") for s in shapes), SIZES)


def compute_dense_log_probabilities(model, active, groups):
    contexts = (model.feature_vectors[active].astype(float) * (active >= 0)[..., None]).sum(1)
    logits = contexts @ model.outcome_vectors.T + model.biases
    in_group = np.repeat(np.arange(len(SIZES)), SIZES) == groups[:, None]
    return log_softmax(np.where(in_group, logits, -np.inf), axis=1)


def draw_events(model, count, seed):
    generator = np.random.default_rng(seed)
    active, groups = generator.integers(-1, 60, (count, 4)), generator.integers(0, 4, count)
    log_probabilities = compute_dense_log_probabilities(model, active, groups)
    chosen = np.argmax(log_probabilities + generator.gumbel(size=log_probabilities.shape), axis=1)
    return active, groups, chosen - np.cumsum((0, *SIZES))[groups]


def compute_held_out_likelihood(model):
    return model.log_likelihoods(*draw_events(create_random_model(), 10_000, 99)).mean()


@pytest.mark.parametrize("scale", [0.6, 5.0])
def test_likelihoods_equal_dense_softmax(scale):
    model = create_random_model(scale)
    active, groups, outcomes = draw_events(create_random_model(), 9001, 1)
    log_probabilities = compute_dense_log_probabilities(model, active, groups)
    expected = log_probabilities[
        np.arange(len(log_probabilities)), np.cumsum((0, *SIZES))[groups] + outcomes
    ]
    actual = model.log_likelihoods(active, groups, outcomes)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-4)


def test_fit_approaches_generating_model():
    model = fit_low_rank(*draw_events(create_random_model(), 60_000, 1), **SHAPE, epochs=2)
    assert (
        compute_held_out_likelihood(model)
        > compute_held_out_likelihood(create_random_model()) - 0.02
    )


def test_warm_start_improves_likelihood_without_mutating_start():
    first = model = fit_low_rank(*draw_events(create_random_model(), 4000, 0), **SHAPE)
    before = first.feature_vectors.copy()
    for seed in range(1, 6):
        model = fit_low_rank(*draw_events(create_random_model(), 4000, seed), **SHAPE, start=model)
    assert compute_held_out_likelihood(model) > compute_held_out_likelihood(first) + 0.02
    np.testing.assert_array_equal(first.feature_vectors, before)


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_fit_does_not_overfit_few_events(count):
    events = draw_events(create_random_model(), count, 1)
    frequencies = fit_low_rank(*events, **SHAPE, learning_rate=1e-9)
    assert (
        compute_held_out_likelihood(fit_low_rank(*events, **SHAPE, epochs=4))
        > compute_held_out_likelihood(frequencies) - 0.01
    )


def test_fit_is_independent_of_thread_count():
    events = draw_events(create_random_model(), 5000, 1)
    one, three = (fit_low_rank(*events, **SHAPE, threads=threads) for threads in (1, 3))
    for name in ("feature_vectors", "outcome_vectors", "biases"):
        np.testing.assert_array_equal(getattr(one, name), getattr(three, name))


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (([[60]], [0], [0]), "active features"),
        (([[0]], [4], [0]), "groups must"),
        (([[0]], [0], [2]), "outside its group"),
        (([[0.5]], [0], [0]), "integers"),
        (([[0]], [0, 0], [0]), "slots"),
    ],
)
def test_fit_rejects_invalid_events(events, message):
    with pytest.raises(VQSpeechError, match=message):
        fit_low_rank(*events, **SHAPE)


def test_fit_rejects_start_with_different_rank():
    with pytest.raises(VQSpeechError, match="rank"):
        fit_low_rank([[0]], [0], [0], **SHAPE, start=create_random_model())
