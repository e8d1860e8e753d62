import numpy as np
import pytest
from scipy import optimize, special, stats

from vqspeech import mce
from vqspeech.errors import VQSpeechError

FACES = np.arange(1.0, 7)[:, None]
JAYNES_PROBABILITIES = [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749]


def test_maximum_entropy_solves_jaynes_die():
    die = mce.maximum_entropy(FACES, [4.5])
    np.testing.assert_allclose(die.probabilities, JAYNES_PROBABILITIES, atol=1e-5)
    np.testing.assert_allclose(np.exp(-die.offset - FACES @ die.multipliers) / 6, die.probabilities)
    assert die.entropy == pytest.approx(stats.entropy(die.probabilities))


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e12, 0), (1, 1e6)])
def test_solution_is_invariant_to_scale_and_shift(scale, shift):
    die = mce.maximum_entropy(FACES * scale + shift, [4.5 * scale + shift])
    np.testing.assert_allclose(die.probabilities, JAYNES_PROBABILITIES, atol=1e-5)


def test_solver_ignores_redundant_constraints():
    die = mce.maximum_entropy(np.hstack([FACES, 2 * FACES + 1, FACES**0]), [4.5, 10, 1])
    np.testing.assert_allclose(die.probabilities, JAYNES_PROBABILITIES, atol=1e-5)


def test_unconstrained_solution_equals_prior():
    result = mce.maximum_entropy(np.empty((3, 0)), [], prior=[1, 1, 2])
    np.testing.assert_allclose(result.probabilities, [0.25, 0.25, 0.5])


@pytest.mark.parametrize("seed", range(5))
def test_solution_matches_scipy_primal_solution(seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(8, 3))
    prior, truth = generator.dirichlet(np.full(8, 4), 2)
    equations = np.vstack([features.T, np.ones(8)])
    primal = optimize.minimize(
        lambda q: special.rel_entr(q, prior).sum(),
        truth,
        bounds=[(1e-9, 1)] * 8,
        constraints=optimize.LinearConstraint(equations, equations @ truth, equations @ truth),
        tol=1e-14,
    )
    actual = mce.maximum_entropy(features, truth @ features, prior)
    np.testing.assert_allclose(actual.probabilities, primal.x, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_ill_conditioned_solutions_satisfy_constraints(seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(30, 6)) * 10.0 ** generator.integers(-4, 5, 6)
    prior, truth = generator.dirichlet(np.full(30, 0.05), 2)
    actual = mce.maximum_entropy(features, truth @ features, prior + 1e-30)
    assert np.abs((actual.probabilities - truth) @ features / features.std(axis=0)).max() < 1e-8


@pytest.mark.parametrize(
    ("features", "expectations", "expected"),
    [
        (FACES, [6], [0, 0, 0, 0, 0, 1]),
        (np.hstack([FACES, FACES**2]), [3.5, 12.5], [0, 0, 0.5, 0.5, 0, 0]),
    ],
)
def test_solver_reaches_feasible_set_boundary(features, expectations, expected):
    actual = mce.maximum_entropy(features, expectations)
    np.testing.assert_allclose(actual.probabilities, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FACES, [6.000001]), "constraints are infeasible"),
        ((FACES, [1e300]), "constraints are infeasible"),
        ((np.hstack([FACES, FACES**2]), [3.5, 12.4]), "constraints are infeasible"),
        ((np.hstack([FACES, FACES]), [3, 4]), "constraints are infeasible"),
        ((FACES, [5.5], [1, 1, 1, 1, 1, 0]), "constraints are infeasible"),
        ((FACES, [3, 4]), "shape"),
        ((FACES.T, [4.5]), "shape"),
        ((FACES, [np.nan]), "finite"),
        ((FACES, [3], [1, 1]), "shape"),
        ((FACES, [3], [1, 1, 1, 1, 1, -1]), "negative"),
        (([[1], [2, 3]], [3]), "rectangular"),
        ((FACES * 1j, [3]), "real"),
    ],
)
def test_maximum_entropy_rejects_invalid_arguments(arguments, message):
    with pytest.raises(VQSpeechError, match=message):
        mce.maximum_entropy(*arguments)
