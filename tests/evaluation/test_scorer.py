import sys

import numpy as np
import pystoi
import pytest
from scipy import linalg, signal

from vqspeech.audio import resample
from vqspeech.evaluation import spectral_metrics
from vqspeech.evaluation.metrics import METRICS, SIGNAL_METRIC_KEYS
from vqspeech.evaluation.scorer import SignalScorer

RATE = 8000


@pytest.fixture(scope="module")
def noisy_sentence(sentence):
    noise = np.random.default_rng(0).standard_normal(len(sentence))
    return (sentence + 0.2 * sentence.std() * noise).astype(np.float32)


def synthesize_harmonics(pitch_hz, seconds=2):
    harmonics = np.arange(1, 3000 // pitch_hz)[:, None]
    phases = 2 * np.pi * pitch_hz * harmonics * np.arange(seconds * RATE) / RATE
    return (0.1 * (np.cos(phases) / harmonics).sum(axis=0)).astype(np.float32)


def test_identical_signal_has_perfect_scores(sentence):
    scores = SignalScorer(sentence, RATE).score(sentence)
    for key in SIGNAL_METRIC_KEYS:
        if key != "pesq":
            assert scores[key] == pytest.approx(int(METRICS[key].higher_is_better), abs=1e-4), key


def test_gain_change_affects_only_level_error(sentence):
    scores = SignalScorer(sentence, RATE).score(sentence / 2)
    assert scores["level_error_db"] == pytest.approx(20 * np.log10(2), abs=1e-3)
    assert scores["lsd_db"] == pytest.approx(0, abs=1e-2)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_stoi_and_estoi_match_pystoi(sentence, noisy_sentence, rate):
    pair = [resample(each[:-7], RATE, rate) for each in (sentence, noisy_sentence)]
    scores = SignalScorer(pair[0], rate).score(pair[1], ["stoi", "estoi"])
    assert scores["stoi"] == pytest.approx(pystoi.stoi(*pair, rate), abs=1e-5)
    assert scores["estoi"] == pytest.approx(pystoi.stoi(*pair, rate, True), abs=1e-5)


@pytest.mark.parametrize(("rate", "mode"), [(8000, "nb"), (16000, "wb")])
def test_pesq_matches_pesq_library(sentence, noisy_sentence, rate, mode):
    pair = [resample(each, RATE, rate) for each in (sentence, noisy_sentence)]
    expected = pytest.importorskip("pesq").pesq(rate, *pair, mode)
    assert SignalScorer(pair[0], rate).score(pair[1])["pesq"] == pytest.approx(expected, abs=1e-3)


def test_one_pole_distortion_matches_closed_form():
    pole = 0.6
    impulse = signal.unit_impulse((1, 200))
    frames = spectral_metrics.compute_frame_distortions(
        signal.lfilter([1], [1, -pole], impulse), impulse, RATE
    )
    cepstrum = pole ** np.arange(1, 100) / np.arange(1, 100)
    assert frames.itakura_saito == pytest.approx(pole**2 / (1 - pole**2), rel=1e-4)
    expected_db = 10 / np.log(10) * np.sqrt(2 * (cepstrum**2).sum())
    assert frames.log_spectral_db == pytest.approx(expected_db, rel=1e-4)


def test_spectral_metrics_match_scipy_reference():
    rng = np.random.default_rng(1)
    reference = (0.1 * rng.standard_normal(RATE)).astype(np.float32)
    degraded = reference.copy()
    degraded[2500:] = signal.lfilter([1], [1, -0.45], reference[2500:])
    degraded[6000:] = signal.lfilter([1], [1, -0.6], degraded[6000:])

    def compute_lpc_spectrum(frame):
        frame = (frame - frame.mean()) * signal.get_window("hamming", 200, fftbins=False)
        r = np.correlate(frame, frame, "full")[199:210]
        lpc = np.r_[1, -linalg.solve_toeplitz(r[:-1], r[1:])]
        return np.abs(signal.freqz(1, lpc, 1024, whole=True)[1]) ** 2

    spans = [slice(i, i + 200) for i in range(0, RATE - 199, 80)]
    ratios = np.array(
        [
            compute_lpc_spectrum(reference[span]) / compute_lpc_spectrum(degraded[span])
            for span in spans
        ]
    )
    lsd = np.sqrt(np.mean((10 * np.log10(ratios)) ** 2, axis=1))
    scores = SignalScorer(reference, RATE).score(degraded)
    assert scores["itakura_saito"] == pytest.approx(np.mean(ratios - np.log(ratios) - 1), rel=1e-3)
    assert scores["lsd_db"] == pytest.approx(lsd.mean(), rel=1e-3)
    assert scores["lsd_over_2db_percent"] == pytest.approx(100 * np.mean(lsd > 2))
    assert scores["lsd_over_4db_percent"] == pytest.approx(100 * np.mean(lsd > 4))
    assert 0 < scores["lsd_over_4db_percent"] < scores["lsd_over_2db_percent"] < 100


def test_pitch_metrics_recover_injected_errors():
    scorer = SignalScorer(synthesize_harmonics(120), RATE)
    semitone = scorer.score(synthesize_harmonics(120 * 2 ** (1 / 12)))
    assert semitone["pitch_error_cents"] == pytest.approx(100, abs=3)
    assert semitone["gross_pitch_error_percent"] < 2
    assert scorer.score(synthesize_harmonics(180))["gross_pitch_error_percent"] > 98
    noise = (0.1 * np.random.default_rng(0).standard_normal(RATE)).astype(np.float32)
    half_voiced = scorer.score(np.concatenate([synthesize_harmonics(120, 1), noise]))
    assert half_voiced["voicing_error_percent"] == pytest.approx(50, abs=5)


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        (np.zeros(16000), "silent"),
        (np.full(16000, 0.3), "silent"),
        (synthesize_harmonics(120)[:2000], "under 0.3 s of speech"),
        (np.pad(synthesize_harmonics(120)[:1000], 20000), "under 0.3 s of speech"),
        (synthesize_harmonics(120)[:1], "under 0.3 s of speech"),
    ],
)
def test_insufficient_speech_gives_reason_and_no_scores(samples, reason):
    samples = samples.astype(np.float32)
    scores = SignalScorer(samples, RATE).score(samples)
    assert scores == dict.fromkeys(SIGNAL_METRIC_KEYS) | {
        "not_available": dict.fromkeys(SIGNAL_METRIC_KEYS, reason)
    }


@pytest.mark.filterwarnings("error")
def test_estoi_is_valid_or_none_near_minimum_length():
    clips = [synthesize_harmonics(120)[:length] for length in range(3100, 3500, 50)]
    scores = [SignalScorer(clip, RATE).score(clip)["estoi"] for clip in clips]
    assert scores[0] is None
    assert scores[-1] is not None
    assert all(score is None or score > 0.9 for score in scores)


def test_silent_output_has_low_deterministic_scores(sentence):
    scorer = SignalScorer(sentence, RATE)
    scores = scorer.score(np.zeros_like(sentence))
    assert abs(scores["estoi"]) < 0.1
    assert scores == scorer.score(np.zeros_like(sentence))


def test_pesq_scores_long_recording_in_chunks(sentence):
    pytest.importorskip("pesq")
    samples = np.tile(np.pad(sentence[8000:12000], (0, 2400)), 80)
    scores = SignalScorer(samples, RATE).score(samples)
    assert scores["pesq"] == pytest.approx(4.55, abs=0.01)
    assert scores["estoi"] == pytest.approx(1, abs=0.01)


def test_pesq_is_unavailable_without_extra(sentence, monkeypatch):
    monkeypatch.setitem(sys.modules, "pesq", None)
    scores = SignalScorer(sentence, RATE).score(sentence)
    assert scores["not_available"] == {"pesq": "the `pesq` extra is not installed"}
