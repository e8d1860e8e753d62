"""Opus at its lower bit rates codes only up to 4 kHz, even when it is scored at 16 kHz."""

import pytest
from scipy import signal

import vqspeech
from vqspeech.evaluation import baselines
from vqspeech.evaluation.metrics import ENVELOPE_METRIC_KEYS
from vqspeech.evaluation.outputs import format_text


@pytest.fixture(scope="module")
def result(sample):
    return vqspeech.report(sample / "cards" / "001.wav", against="opus", pesq=False)


def test_reported_bandwidth_matches_decoded_spectrum(result):
    samples, rate = vqspeech.read_audio(result["files"][0]["file"])

    def compute_high_band_power(audio):
        frequencies, powers = signal.welch(audio, rate)
        return powers[frequencies > 5000].sum()

    for row in result["baselines"]:
        decoded, _ = baselines.round_trip_opus(samples, rate, row["bitrate"])
        power_ratio = compute_high_band_power(decoded) / compute_high_band_power(samples)
        assert row["bandwidth_hz"] == (8000 if power_ratio > 0.01 else 4000)


def test_envelope_differences_with_narrowband_opus_use_8_khz(result):
    differences = {row["measure"]: row for row in result["differences"]}
    assert len(differences) == len(result["differences"])
    for key, row in differences.items():
        assert row["sample_rate"] == (8000 if key in ENVELOPE_METRIC_KEYS else 16000)
    scores = {row["setting"]: row["itakura_saito"] for row in result["narrowband_files"]}
    actual = differences["itakura_saito"]["difference"]
    assert actual == pytest.approx(scores["default 1200"] - scores["Opus 6000"], abs=1e-5)
    assert abs(actual) < 5
    assert "above 4 kHz is empty in Opus 6000 and Opus 8000" in format_text(result)
