import numpy as np
import pytest
from scipy import linalg, optimize

from vqspeech import mce
from vqspeech.errors import VQSpeechError


def draw_ill_conditioned_covariance(seed, size):
    generator = np.random.default_rng(seed)
    samples = generator.normal(size=(size + 2, size)) * np.exp(1.5 * generator.normal(size=size))
    return samples.T @ samples / len(samples)


def find_max_score_by_grid_search(sample):
    """Return the best score of a 3 × 3 Toeplitz matrix, over its two reflection coefficients."""

    def compute_cost(angles):
        first, second = np.tanh(angles)
        r = np.stack([first**0, first, first**2 + second * (1 - first**2)], axis=-1)
        matrices = r[..., linalg.toeplitz(range(3))]
        scale = np.sum(np.linalg.inv(matrices) * sample, axis=(-2, -1)) / 3
        return np.linalg.slogdet(matrices)[1] + 3 * np.log(scale) + 3

    grid = np.mgrid[-5:5:120j, -5:5:120j].reshape(2, -1)
    start = grid[:, compute_cost(grid).argmin()]
    return -optimize.minimize(compute_cost, start, method="Nelder-Mead", tol=1e-10).fun


@pytest.mark.parametrize("seed", range(6))
def test_toeplitz_estimate_reaches_global_maximum(seed):
    sample = draw_ill_conditioned_covariance(seed, 3)
    actual = mce.toeplitz_covariance(sample)
    np.testing.assert_array_equal(actual, linalg.toeplitz(actual[0]))
    assert mce.covariance_score(sample, actual) == pytest.approx(
        find_max_score_by_grid_search(sample), abs=1e-8
    )


def test_multiple_starts_escape_local_maximum():
    # By symmetry, the first start is a stationary point, but not the best one.
    sample = np.diag([1.0, 30, 1])
    scores = [
        mce.covariance_score(sample, mce.toeplitz_covariance(sample, starts=n)) for n in (1, 64)
    ]
    assert scores[0] < scores[1] - 0.1
    assert scores[1] == pytest.approx(find_max_score_by_grid_search(sample), abs=1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_toeplitz_estimate_preserves_toeplitz_sample(scale):
    sample = scale * linalg.toeplitz(np.cos(0.4 * np.arange(12)) + 1e-7 * np.eye(12)[0])
    actual = mce.toeplitz_covariance(sample)
    assert mce.covariance_score(sample, actual) > mce.covariance_score(sample, sample) - 1e-6


def test_circulant_estimate_averages_wrapped_diagonals():
    sample = draw_ill_conditioned_covariance(0, 5)
    shifts = [np.roll(np.eye(5), k, axis=0) for k in range(5)]
    actual = mce.structured_covariance(sample, [s + s.T for s in shifts], starts=2)
    np.testing.assert_allclose(actual, sum(s @ sample @ s.T for s in shifts) / 5)


def test_estimate_accepts_basis_without_identity():
    shape, sample = linalg.toeplitz(0.99 ** np.arange(4)), draw_ill_conditioned_covariance(1, 4)
    actual = mce.structured_covariance(sample, [-shape], starts=2)
    np.testing.assert_allclose(actual, shape * np.trace(np.linalg.solve(shape, sample)) / 4)


@pytest.mark.parametrize(
    ("sample", "basis", "message"),
    [
        (np.ones((2, 2)), [np.eye(2)], "singular"),
        ([[1, 0.5], [0, 1]], [np.eye(2)], "not symmetric"),
        (np.eye(2), [[[1, 1], [0, 1]]], "basis matrix 0 is not symmetric"),
        (np.eye(2), [np.diag([1, -1])], "infeasible"),
        (np.eye(2), [np.ones((2, 2))], "infeasible"),
        (np.eye(2), [np.zeros((2, 2))], "all zero"),
        (np.eye(2), [np.eye(3)], "shape"),
    ],
)
def test_structured_covariance_rejects_invalid_arguments(sample, basis, message):
    with pytest.raises(VQSpeechError, match=message):
        mce.structured_covariance(sample, basis)
