import numpy as np
import pytest
from scipy import linalg, signal

import vqspeech
from vqspeech import mce


def compute_lpc_spectra(autocorrelations):
    """Return g / |A|² at 2048 frequencies, computed with SciPy only."""
    lpcs = [np.append(1, -linalg.solve_toeplitz(r[:-1], r[1:])) for r in autocorrelations]
    return np.array(
        [
            (a @ r) * np.abs(signal.freqz([1], a, 2048, whole=True)[1]) ** 2
            for a, r in zip(lpcs, autocorrelations, strict=True)
        ]
    )


@pytest.mark.parametrize("size", [1, 7, 100])
def test_nearest_matches_brute_force_itakura_saito_search(talk, size):
    rows = vqspeech.features(talk, 8000, config="classic").normalized_autocorrelations
    frames, codewords = rows[1::6], rows[::12][:size]
    reflections, gains = mce.levinson(codewords)
    indices, scores = mce.nearest(frames, *mce.multipliers(reflections, np.log(gains)))
    models = compute_lpc_spectra(codewords)
    ratios = (spectrum / models for spectrum in compute_lpc_spectra(frames))
    distortions = np.array([np.mean(ratio - np.log(ratio) - 1, axis=1) for ratio in ratios])
    np.testing.assert_array_equal(indices, distortions.argmin(axis=1))
    np.testing.assert_allclose(scores - 1, distortions.min(axis=1), atol=1e-3)
