import numpy as np
import pytest

import vqspeech
from vqspeech import mce
from vqspeech.errors import VQSpeechError
from vqspeech.training.lloyd import LloydTrainer, build_weighted_rows, compute_frame_min_scores


@pytest.fixture(scope="module")
def frames(talk):
    return vqspeech.features(talk, 8000, config="classic").normalized_autocorrelations


def compute_distortions(frames, centroids):
    return mce.all_pole_distortion(frames[:, None], centroids)


@pytest.mark.parametrize("seed", range(3))
def test_lloyd_distortion_decreases_monotonically(frames, seed):
    generator = np.random.default_rng(seed)
    weights = generator.uniform(0.1, 1, (len(frames), 1))
    min_scores = compute_frame_min_scores(frames, 1) * weights[:, 0]
    trainer = LloydTrainer(
        build_weighted_rows(frames[:, None], weights), min_scores, 1, generator, None
    )
    trainer.set_centroids(generator.choice(frames, 32, replace=False)[:, None])
    curve = []
    for _ in range(25):
        expected = np.mean(
            weights[:, 0] * compute_distortions(frames, trainer.centroids[:, 0]).min(axis=1)
        )
        curve.append(trainer.run_iteration())
        assert curve[-1] == pytest.approx(expected, rel=2e-3)
    assert np.diff(curve).max() <= 1e-9
    assert curve[-1] < 0.8 * curve[0]


def test_lloyd_refills_empty_cells(frames):
    rows = build_weighted_rows(frames[:, None], np.ones((len(frames), 1)))
    trainer = LloydTrainer(rows, np.ones(len(rows)), 1, np.random.default_rng(0), None)
    trainer.set_centroids(np.repeat(frames[:1, None], 8, axis=0))
    for _ in range(5):
        trainer.run_iteration()
    assert len(set(compute_distortions(frames, trainer.centroids[:, 0]).argmin(axis=1))) == 8


def test_centroids_equal_means_of_known_cells():
    generator = np.random.default_rng(0)
    lags = np.arange(5)
    cells = [
        gain
        * generator.uniform(0.9, 1.1, (300, 1))
        * generator.normal(pole, 0.01, (300, 1)) ** lags
        for gain, pole in [(1, 0.8), (1, -0.8), (50, 0.8), (1e-4, 0.1)]
    ]
    actual = vqspeech.cluster(np.concatenate(cells), 4)
    expected = np.array([cell.mean(axis=0) for cell in cells])
    np.testing.assert_allclose(*(x[np.argsort(x[:, 1])] for x in (actual, expected)), rtol=1e-5)


def test_cluster_matches_reference_lloyd_distortion(frames):
    centroids = np.random.default_rng(0).choice(frames, 32, replace=False)
    for _ in range(25):
        cells = compute_distortions(frames, centroids).argmin(axis=1)
        centroids = np.array([frames[cells == cell].mean(axis=0) for cell in range(32)])
    actual, reference = (
        compute_distortions(frames, candidate).min(axis=1).mean()
        for candidate in (vqspeech.cluster(frames, 32), centroids)
    )
    assert actual <= 1.01 * reference


def test_cluster_depends_on_seed_but_not_thread_count(frames):
    rows = np.tile(frames, (30, 1)) * np.linspace(1, 2, 30 * len(frames))[:, None]
    rows.flags.writeable = False
    one, three = (vqspeech.cluster(rows, 24, threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(one, three)
    assert not np.array_equal(one, vqspeech.cluster(rows, 24, seed=1))


def test_cluster_assigns_one_cell_per_distinct_frame(frames):
    actual = vqspeech.cluster(np.tile(frames[::60], (50, 1)), 20)
    np.testing.assert_allclose(np.sort(actual[:, 0]), np.sort(frames[::60, 0]), rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "size", "message"),
    [
        ([[1, 0.5]] * 100, 2, "distinct frames"),
        ([[1, 0.5]], 2, "at least 2 frames"),
        ([[1, 0.5], [np.nan, 0]], 1, "row 1"),
        ([[1, 0.5], [1, 2]], 1, "row 1"),
        ([[1, 0.5], [0, 0]], 1, "row 1 is silent"),
        ([1, 0.5], 1, "shape"),
        ([[1, 0.5]], 0, "size"),
    ],
)
def test_cluster_rejects_invalid_frames(rows, size, message):
    with pytest.raises(VQSpeechError, match=message):
        vqspeech.cluster(rows, size)
