import numpy as np
import pytest

from vqspeech import VQSpeechError, mce


def draw_stable_filters(order):
    reflections = np.random.default_rng(order).uniform(-1, 1, (2, 10, order))
    reflections *= 0.99 / np.sqrt(np.arange(1, order + 1))
    return reflections, mce.reflections_to_lpc(reflections)


@pytest.mark.parametrize("order", [1, 2, 3, 10, 23, 48])
def test_conversions_round_trip(order):
    reflections, lpc = draw_stable_filters(order)
    np.testing.assert_allclose(mce.lpc_to_reflections(lpc), reflections, atol=1e-9)
    np.testing.assert_allclose(mce.lsf_to_lpc(mce.lpc_to_lsf(lpc)), lpc, atol=1e-7)
    np.testing.assert_allclose(mce.cepstrum_to_lpc(mce.lpc_to_cepstrum(lpc)), lpc, atol=1e-9)


@pytest.mark.parametrize("order", [1, 2, 11, 24])
def test_lsf_and_cepstrum_match_polynomial_roots(order):
    for lpc in draw_stable_filters(order)[1][0]:
        a, n = np.append(lpc, 0), np.arange(1, 41)
        angles = np.angle([*np.roots(a + a[::-1]), *np.roots(a - a[::-1])])
        lsf = np.sort(angles[(angles > 1e-6) & (angles < np.pi - 1e-6)])
        np.testing.assert_allclose(mce.lpc_to_lsf(lpc), lsf, atol=1e-8)
        cepstrum = (np.roots(lpc)[:, None] ** n).sum(axis=0).real / n
        np.testing.assert_allclose(mce.lpc_to_cepstrum(lpc, 40)[1:], cepstrum, atol=1e-9)


@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (mce.lpc_to_lsf, [[1, 0.5], [1, 1.5]], "filter 1 is unstable"),
        (mce.lpc_to_cepstrum, [0.02, 0.5], "SPTK has the gain there"),
        (mce.lsf_to_lpc, [300, 900], "in radians"),
        (mce.lpc_to_reflections, [1, np.nan], "finite"),
    ],
)
def test_conversions_reject_invalid_filters(function, values, message):
    with pytest.raises(VQSpeechError, match=message):
        function(values)
