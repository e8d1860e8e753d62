import shutil
import subprocess
from dataclasses import replace

import librosa
import numpy as np
import pytest
from scipy import linalg, signal

import vqspeech
from vqspeech import VQSpeechError, study
from vqspeech.study.poles import compute_poles

needs_sptk = pytest.mark.skipif(not shutil.which("sptk"), reason="SPTK 3 is not installed")


@pytest.fixture
def run_sptk(tmp_path):
    """Return a function that runs an SPTK command on a stream of values."""

    def run_command(command, values, width=None):
        study.write_sptk(tmp_path / "in", values, force=True)
        with open(tmp_path / "out", "wb") as out:
            subprocess.run(
                ["sptk", *command.split(), "in"], stdout=out, cwd=tmp_path, check=True, timeout=60
            )
        return study.read_sptk(tmp_path / "out", width)

    return run_command


def extract_windowed_frames(features):
    """Return 30 ms frames centred on each analysis frame, under a window of unit energy."""
    padded = np.pad(features.samples.ravel().astype(float), 40)
    window = signal.get_window("hamming", 480)[1::2]
    frames = librosa.util.frame(padded, frame_length=240, hop_length=160, axis=0)
    return frames * window / np.linalg.norm(window)


def select_loud_frames(features):
    """Return a mask of the frames in which the analysis's spectral floor is negligible."""
    return features.power_db > features.level_db - 5


def test_analysis_matches_the_autocorrelation_method(classic_features):
    autocorrelations = librosa.autocorrelate(extract_windowed_frames(classic_features), max_size=11)
    autocorrelations[:, 0] += 10 ** (
        (classic_features.level_db - classic_features.config.floor_db) / 10
    )
    np.testing.assert_allclose(
        (classic_features.autocorrelations / autocorrelations[:, :1])[1:-1],
        (autocorrelations / autocorrelations[:, :1])[1:-1],
        atol=1e-4,
    )
    lpc = [linalg.solve_toeplitz(row[:-1], -row[1:]) for row in autocorrelations]
    np.testing.assert_allclose(classic_features.lpc[1:-1, 1:], lpc[1:-1], atol=1e-3)


@needs_sptk
def test_lpc_matches_sptk(classic_features, run_sptk):
    is_loud = select_loud_frames(classic_features)
    expected = run_sptk("lpc -l 240 -m 10", 32768 * extract_windowed_frames(classic_features), 11)[
        is_loud
    ]
    np.testing.assert_allclose(
        expected[:, 0] / 32768, study.gains(classic_features)[is_loud], rtol=1e-3
    )
    np.testing.assert_allclose(expected[:, 1:], classic_features.lpc[is_loud, 1:], atol=5e-3)


@needs_sptk
@pytest.mark.parametrize("config", ["classic", "default"])
def test_representations_match_sptk(sentence, run_sptk, config):
    features = vqspeech.features(*sentence, config=config)
    order = features.config.order
    models = np.column_stack([study.gains(features), features.lpc[:, 1:]])
    for command, actual in [
        ("lpc2par", np.column_stack([models[:, 0], study.reflections(features)])),
        ("lpc2lsp -n 2048 -p 20", np.column_stack([models[:, 0], study.lsf(features)])),
        ("lpc2c -M 40", study.cepstra(features, 40)),
    ]:
        expected = run_sptk(f"{command} -m {order}", models, actual.shape[1])
        np.testing.assert_allclose(actual, expected, atol=1e-3, err_msg=command)


def test_residual_matches_per_frame_inverse_filtering(classic_features):
    samples, residual = (
        classic_features.samples.ravel(),
        study.residual(classic_features).reshape(len(classic_features), -1),
    )
    for frame in 0, 40, len(classic_features) - 1:
        expected = signal.lfilter(classic_features.lpc[frame], 1, samples)[160 * frame :][:160]
        np.testing.assert_allclose(residual[frame], expected, atol=1e-6)
    assert residual.std() < 0.7 * samples.std()


def test_formants_match_a_synthetic_vowel():
    formant_hz, widths = np.array([600, 1400, 2500]), np.array([80, 100, 120])
    poles = np.exp((2j * formant_hz - widths) * np.pi / 8000)
    pulses = (np.arange(8000) % 80 == 0) / 100
    vowel = signal.lfilter([1], np.poly([*poles, *poles.conj(), 0.9]), pulses)
    frequencies, bandwidths = study.formants(vqspeech.features(vowel, 8000, config="classic"), 6)
    np.testing.assert_allclose(frequencies[25, :3], formant_hz, rtol=0.02)
    np.testing.assert_allclose(bandwidths[25, :3], widths, rtol=0.4)
    assert np.isnan(frequencies[:, 5]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "band_count"), [(8000, 40), (16000, 80), (11025, 23)])
def test_mel_features_match_librosa(talk, rate, band_count):
    config = replace(vqspeech.load_config("default"), sample_rate=rate)
    features, hop = vqspeech.features(talk, 8000, config=config), config.frame_samples
    samples = features.samples.ravel()[hop // 2 :]
    powers = librosa.feature.melspectrogram(
        y=samples, sr=rate, n_fft=round(0.032 * rate), hop_length=hop, n_mels=band_count
    )
    decibels = librosa.power_to_db(powers, top_db=None)
    actual = study.mel_spectrogram(features, band_count)
    np.testing.assert_allclose(actual[2:], decibels.T[2:], atol=0.01)
    cepstra = librosa.feature.mfcc(S=decibels, n_mfcc=13)
    np.testing.assert_allclose(study.mfcc(features, bands=band_count)[2:], cepstra.T[2:], atol=0.01)


@pytest.mark.parametrize("order", [1, 2, 11, 22, 48])
def test_poles_match_the_eigenvalues_of_the_companion_matrix(talk, order):
    config = replace(vqspeech.load_config("classic"), sample_rate=16000, order=order)
    samples = np.pad(talk[:16000], (4000, 0))
    filters = vqspeech.features(samples, 8000, config=config).lpc
    for poles, coefficients in zip(compute_poles(filters), filters, strict=True):
        distances = np.abs(poles[:, None] - np.roots(coefficients))
        assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) < 1e-6


@pytest.mark.parametrize("sample_count", [0, 500])
def test_representations_accept_silence_and_empty_input(sample_count):
    features = vqspeech.features(np.zeros(sample_count), 8000, config="classic")
    for function in study.gains, study.reflections, study.lsf, study.cepstra, study.mfcc:
        assert len(function(features)) == len(features)
        assert np.isfinite(function(features)).all()
    assert not study.residual(features).any()
    assert np.isnan(study.formants(features)).all()


@pytest.mark.parametrize("double", [False, True])
def test_sptk_stream_is_headerless_floats(tmp_path, double):
    path, values = tmp_path / "x.lsp", np.arange(12).reshape(3, 4).T / 4
    study.write_sptk(path, values, double=double)
    assert np.fromfile(path, "d" if double else "f").tolist() == values.ravel().tolist()
    np.testing.assert_array_equal(study.read_sptk(path, 3, double=double), values)
    for invalid_call, pattern in [
        (lambda: study.read_sptk(path, 5, double=double), "not a multiple of the frame size, 5"),
        (lambda: study.read_sptk(tmp_path / "none"), "cannot be read"),
        (lambda: study.write_sptk(path, values), "exists"),
        (lambda: study.write_sptk(tmp_path / "y", [np.nan]), "must be finite"),
    ]:
        with pytest.raises(VQSpeechError, match=pattern):
            invalid_call()


@pytest.mark.parametrize("function", [study.formants, study.lsf, study.gains])
def test_invalid_autocorrelations_are_rejected(classic_features, function):
    valid = classic_features.autocorrelations
    for invalid in valid[None], valid[0], valid * np.nan:
        with pytest.raises(vqspeech.VQSpeechError, match=r"features\.autocorrelations must"):
            function(replace(classic_features, autocorrelations=invalid))
