import importlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import vqspeech
from vqspeech.kernels.object_files import Variant, build_objects, import_all_kernels
from vqspeech.kernels.targets import get_host_target

SAMPLE = Path(__file__).parents[1] / "corpora" / "sample"


def pytest_configure(config):
    """Compile the kernels, and fill librosa's numba cache, before xdist starts its workers.

    Two processes that fill that cache at once can store a function and a wrapper that do not match.
    """
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        build_objects(import_all_kernels(), [Variant(get_host_target())])
        for module in "librosa.core.pitch", "librosa.feature.spectral":
            importlib.import_module(module)


@pytest.fixture(scope="session")
def sample():
    return SAMPLE


@pytest.fixture(scope="session")
def talk():
    """Return 24 s of one speaker at 8 kHz, as a read-only array."""
    clips = [vqspeech.read_audio(path, 8000)[0] for path in sorted(SAMPLE.glob("reader/*.wav"))]
    samples = np.concatenate(clips)[: 24 * 8000]
    samples.flags.writeable = False
    return samples


@pytest.fixture(scope="session")
def fixed_rate_codebook():
    return vqspeech.train(SAMPLE / "reader", config="classic", size=16)


@pytest.fixture(scope="session")
def small_config():
    """Return the narrowband config, reduced so that it trains in a few seconds."""
    return replace(vqspeech.load_config("narrowband"), size=16, stages=4, prior_width=128, rounds=1)


@pytest.fixture(scope="session")
def small_codebook(small_config):
    return vqspeech.train(SAMPLE / "reader", config=small_config)


@pytest.fixture(scope="session")
def split_randomly():
    """Return a function that splits samples or bytes at seeded random indices.

    The last index is repeated, so at least one chunk is empty.
    """

    def split(sequence, count, seed=0):
        indices = np.sort(np.random.default_rng(seed).integers(0, len(sequence), count))
        boundaries = [0, *indices, *indices[-1:], len(sequence)]
        return [sequence[start:end] for start, end in pairwise(boundaries)]

    return split
