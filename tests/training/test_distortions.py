import numpy as np
import pytest
from scipy import linalg

import vqspeech
from vqspeech import Codebook, VQSpeechError, mce
from vqspeech.mce.distortion_names import DISTORTION_NAMES


@pytest.fixture(scope="module")
def features(talk):
    return vqspeech.features(talk, 8000, config="classic")


@pytest.fixture(scope="module")
def frames(features):
    return features.normalized_autocorrelations[features.active]


def test_distortions_match_textbook_formulas(frames):
    r, model = frames[100], frames[300]
    a, b = (np.append(1, linalg.solve_toeplitz(x[:-1], -x[1:])) for x in (r, model))
    cepstra = [np.fft.irfft(-np.log(abs(np.fft.rfft(x, 8192)) ** 2))[1:11] for x in (a, b)]
    lsf = mce.lpc_to_lsf([a, b])
    inverse_spacings = 1 / np.diff([0, *lsf[0], np.pi])
    expected = {
        "likelihood-ratio": b @ linalg.toeplitz(r) @ b / (a @ linalg.toeplitz(r) @ a) - 1,
        "cepstral": np.sum((cepstra[0] - cepstra[1]) ** 2),
        "weighted-lsf": (inverse_spacings[:-1] + inverse_spacings[1:]) @ (lsf[0] - lsf[1]) ** 2,
    }
    for name, value in expected.items():
        assert mce.distortion(3 * r, model / 5, name) == pytest.approx(value)


@pytest.fixture(scope="module")
def centroids(frames):
    return {name: vqspeech.cluster(frames, 16, distortion=name) for name in DISTORTION_NAMES}


@pytest.mark.parametrize("name", DISTORTION_NAMES)
def test_clustering_minimizes_its_own_distortion(frames, centroids, name):
    means = {
        trained: mce.distortion(frames[:, None], codewords, name).min(axis=1).mean()
        for trained, codewords in centroids.items()
    }
    # Itakura–Saito and the likelihood ratio differ only in the gain, so their results are close.
    assert means[name] < 1.02 * min(means.values())
    assert means[name] < 0.95 * max(means.values())


@pytest.mark.parametrize("name", DISTORTION_NAMES)
def test_codebook_from_centroids_selects_nearest_centroid(talk, features, centroids, name):
    created = Codebook.from_centroids(centroids[name], distortion=name)
    codebook = Codebook.from_bytes(created.to_bytes())
    frames = features.normalized_autocorrelations
    nearest = mce.distortion(frames[:, None], centroids[name], name).argmin(axis=1)
    assert np.mean(codebook.quantize(features)[:, 0] == nearest) > 0.99
    data = vqspeech.encode(talk[:40_000], 8000, codebook=codebook)
    decoded, _ = vqspeech.decode(data, codebook=codebook)
    decoded_frames = vqspeech.features(decoded, 8000, config="classic").normalized_autocorrelations
    errors = [
        mce.distortion(frames[:250], x, "cepstral").mean()
        for x in (decoded_frames, decoded_frames[::-1])
    ]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize(("config", "warped"), [("default", False), ("speaker", True)])
@pytest.mark.slow
def test_codebook_from_centroids_supports_other_front_ends(sample, config, warped):
    samples, rate = vqspeech.read_audio(sample / "reader" / "0870.wav")
    features = vqspeech.features(samples, rate, config=config)
    name = "normalized_warped_autocorrelations" if warped else "autocorrelations"
    codewords = vqspeech.cluster(getattr(features, name)[features.active], 64)
    codebook = Codebook.from_centroids(codewords, features.config, warped=warped)
    decoded = vqspeech.decode(vqspeech.encode(samples, rate, codebook=codebook), codebook=codebook)
    source, decoded_frames = (
        vqspeech.features(*x, config="classic").autocorrelations for x in ((samples, rate), decoded)
    )
    errors = [
        mce.distortion(source, x, "cepstral").mean() for x in (decoded_frames, decoded_frames[::-1])
    ]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("name", DISTORTION_NAMES[1:])
@pytest.mark.slow
def test_classic_config_trains_adapts_and_classifies_with_each_distortion(talk, sample, name):
    reader = vqspeech.train(talk, 8000, config="classic", size=16, distortion=name)
    assert reader.config.distortion == name
    assert reader.history[-1].distortion < reader.history[0].distortion / 2
    cards = vqspeech.train(sample / "cards", start=reader)
    rows = vqspeech.classify(sample / "cards", {"reader": reader, "cards": cards})
    assert {row["label"] for row in rows} == {"cards"}


def test_invalid_distortions_and_centroids_raise_errors(frames, talk):
    for invalid_call, message in [
        (lambda: vqspeech.cluster(frames, 4, distortion="euclid"), "must be one of itakura-saito"),
        (lambda: vqspeech.train(talk, 8000, distortion="cepstral"), "needs a fixed rate"),
        (lambda: Codebook.from_centroids(frames[:4], "speaker"), "of order 10"),
        (lambda: Codebook.from_centroids(frames[:4, ::-1]), "no autocorrelation"),
        (lambda: Codebook.from_centroids([[1, 0.9, -0.9, *[0] * 8]] * 2), "no spectral shape"),
        (lambda: Codebook.from_centroids(np.tile(frames, (9, 1))), "at most 4096"),
    ]:
        with pytest.raises(VQSpeechError, match=message):
            invalid_call()
