"""The section of speed.py that compares `cluster` with faiss and with plain Lloyd iterations."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy.linalg import solve_toeplitz
from scoring import SAMPLE_RATE, disk_cache
from timing import BenchmarkContext, Rows

import vqspeech
from vqspeech.arrays import Array
from vqspeech.audio import read_audio
from vqspeech.evaluation import spectral_metrics
from vqspeech.mce import levinson

LPC_ORDER = 16
CLUSTER_COUNT = 1024
CLUSTER_ROWS = 1_000_000
HELD_OUT_ROWS = 100_000
LLOYD_ROWS = 262_144
LLOYD_ITERATIONS = 25


@disk_cache
def compute_normalized_autocorrelations(files: Sequence[Path], count: int) -> Array:
    """Return `count` LPC autocorrelation vectors, each divided by its residual energy."""
    batches = []
    for file in files:
        frames = spectral_metrics.extract_frames(read_audio(file, SAMPLE_RATE)[0], SAMPLE_RATE)
        active_frames = frames[
            spectral_metrics.compute_power_db(frames) > spectral_metrics.SILENCE_DB
        ]
        autocorrelations = spectral_metrics.compute_autocorrelations(active_frames, LPC_ORDER)
        batches.append(autocorrelations / levinson(autocorrelations)[1][:, None])
        if sum(map(len, batches)) >= count:
            return np.concatenate(batches)[:count].astype(np.float32)
    sys.exit(f"clustering needs {count / 360_000:.1f} hours of speech")


def find_nearest_centroids(rows: Array, centroids: Array) -> tuple[Array, Array]:
    """Return each row's nearest centroid and Itakura–Saito distortion, using SciPy and NumPy."""
    lpc = np.array([[1, *-solve_toeplitz(r[:-1], r[1:])] for r in centroids.astype(float)])
    gains = np.einsum("kp,kp->k", lpc, centroids)
    weights = np.array([np.correlate(a, a, "full")[LPC_ORDER:] for a in lpc]) / gains[:, None]
    weights[:, 1:] *= 2
    nearest, distortions = [], []
    for chunk in np.array_split(rows, len(rows) // 256):
        scores = chunk @ weights.T + (np.log(gains) - 1)
        nearest.append(scores.argmin(axis=1))
        distortions.append(scores[np.arange(len(chunk)), nearest[-1]])
    return np.concatenate(nearest), np.concatenate(distortions)


@disk_cache
def run_reference_lloyd(rows: Array) -> Array:
    rows = np.random.default_rng(0).choice(rows, LLOYD_ROWS, replace=False).astype(float)
    centroids = rows[:CLUSTER_COUNT].copy()
    for _ in range(LLOYD_ITERATIONS):
        nearest = find_nearest_centroids(rows, centroids)[0]
        sums = np.stack([np.bincount(nearest, column, CLUSTER_COUNT) for column in rows.T], axis=1)
        counts = np.bincount(nearest, minlength=CLUSTER_COUNT)[:, None]
        np.divide(sums, counts, out=centroids, where=counts > 0)
    return centroids


def benchmark_clustering(context: BenchmarkContext) -> Rows:
    import faiss

    frames = compute_normalized_autocorrelations(context.files, CLUSTER_ROWS + HELD_OUT_ROWS)
    rows, held_out = frames[:CLUSTER_ROWS], frames[CLUSTER_ROWS:]
    centroids = vqspeech.cluster(rows, CLUSTER_COUNT)
    run_faiss = partial(lambda: faiss.Kmeans(LPC_ORDER + 1, CLUSTER_COUNT).train(rows))
    for cores, ours, baseline in context.time_by_core_count(
        partial(vqspeech.cluster, rows, CLUSTER_COUNT), run_faiss
    ):
        yield [
            "`cluster`, 1M × 17 into 1024",
            cores,
            f"{ours:.2f} s",
            f"`faiss.Kmeans`: {baseline:.2f} s",
            f"{baseline / ours:.2f} × as fast",
        ]
    ours, baseline = (
        find_nearest_centroids(held_out, c)[1].mean()
        for c in (centroids, run_reference_lloyd(rows))
    )
    baseline_cell = f"{LLOYD_ITERATIONS} plain Lloyd passes: {baseline:.4f}"
    yield ["its held-out distortion", "", f"{ours:.4f}", baseline_cell, f"{ours / baseline:.3f} ×"]
