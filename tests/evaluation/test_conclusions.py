import sys

import numpy as np
import pytest

import vqspeech
from vqspeech import VQSpeechError
from vqspeech.evaluation.bitrate_search import (
    KNEE_ESTOI_GAIN,
    find_knee_bitrate,
    find_min_intelligible_bitrate,
)
from vqspeech.evaluation.metrics import (
    INTELLIGIBLE_ESTOI,
    compute_paired_differences,
    select_comparison_pairs,
    summarize_rows,
)
from vqspeech.evaluation.report_text import build_conclusions


def create_curve(compute_estoi, rates=range(250, 4801, 50)):
    return [
        {"bitrate": rate, "estoi": compute_estoi(rate), "estoi_p10": compute_estoi(rate)}
        for rate in rates
    ]


def build_result(codec_scores, baseline_scores=None, baseline_sample_rate=16000):
    """Return a report's result from two mappings of bit rate to each file's ESTOI."""
    rows_by_setting = {}

    def summarize_codec(name, scores_by_rate, sample_rate):
        for rate, scores in scores_by_rate.items():
            common = {"seconds": 1, "true_bitrate": rate, "sample_rate": sample_rate}
            rows = rows_by_setting[f"{name} {rate}"] = [common | {"estoi": x} for x in scores]
            fields = {"setting": f"{name} {rate}", "codebook": name, "bitrate": rate}
            yield fields | summarize_rows(rows)

    summary = list(summarize_codec("codec", codec_scores, 16000))
    baselines = list(summarize_codec("baseline", baseline_scores or {}, baseline_sample_rate))
    differences = [
        {"setting": label, "against": other_label, "sample_rate": baseline_sample_rate} | row
        for label, other_label in select_comparison_pairs(summary, baselines)
        for row in compute_paired_differences(rows_by_setting[label], rows_by_setting[other_label])
    ]
    result = {"summary": summary, "baselines": baselines, "differences": differences}
    return result | {"curve": summary, "targets": [], "health": []}


def create_scores(failure_count):
    """Return 20 scores whose mean is over the threshold, with `failure_count` under it."""
    return [0.7] * failure_count + [0.9] * (20 - failure_count)


@pytest.mark.parametrize(
    ("failure_count", "verdict"),
    [
        (2, "stay intelligible"),
        (3, "be hard to understand in some files"),
        (7, "be hard to understand in some files"),
    ],
)
def test_setting_is_intelligible_only_if_90_percent_of_files_are(failure_count, verdict):
    (sentence,) = build_conclusions(build_result({400: create_scores(failure_count)}))
    assert f"predicted to {verdict} at 400 bit/s" in sentence
    assert f"under 0.75 in {failure_count} of 20 files" in sentence


def test_intelligibility_conclusions_use_percentile_not_mean():
    scores = {400: create_scores(7), 1200: create_scores(0)}
    result = build_result(scores, scores)
    codec, baseline, *_ = build_conclusions(result)
    # The 10th percentile reaches 0.75 a quarter of the way up a log axis, at 526 bit/s.
    assert "down to about 550 bit/s" in codec
    assert "7 of 20 files at 400 bit/s; 0 of 20 files at 1200 bit/s" in codec
    assert baseline.endswith("90% of files at 1200 bit/s.")


def test_min_intelligible_bitrate_exceeds_every_failing_bitrate():
    assert (
        find_min_intelligible_bitrate(create_curve(lambda rate: 0.7 if rate == 600 else 0.8)) == 650
    )


def test_conclusions_include_both_worse_and_better_verdicts():
    scores = {400: [0.6] * 3, 1200: [0.7] * 3, 4800: [0.9] * 3}
    assert build_conclusions(build_result(scores, {6000: [0.8] * 3}))[-2:] == [
        "Compared with baseline at 6000 bit/s, codec at 400 and 1200 bit/s "
        "is worse in ESTOI (-0.200 to -0.100).",
        "Compared with baseline at 6000 bit/s, codec at 4800 bit/s is better in ESTOI (+0.100).",
    ]


def test_conclusions_state_band_when_bands_differ():
    result = build_result({1200: [0.8] * 3}, {1200: [0.9] * 3}, baseline_sample_rate=8000)
    result["targets"] = [
        {"codebook": "codec", "target": {"estoi": 0.8}, "reached": True, "bitrate": 1200}
        | {"scores": {"estoi": 0.8}, "sample_rate": 16000, "files": 3, "files_missing_target": 0}
    ]
    target, codec, baseline, comparison = build_conclusions(result)
    assert "at 8 kHz cannot be compared with the codebook's at 16 kHz" in target
    assert "scored at 16 kHz" in codec
    assert "scored at 8 kHz" in baseline and "both scored at 8 kHz" in comparison


def test_min_and_knee_bitrates_match_closed_forms():
    # Doubling from r adds 48 / r.
    curve = create_curve(lambda rate: 0.9 - 96 / rate)
    assert 0 <= find_min_intelligible_bitrate(curve) - 96 / (0.9 - INTELLIGIBLE_ESTOI) <= 50
    assert 0 <= find_knee_bitrate(curve) - 48 / KNEE_ESTOI_GAIN <= 100


def test_inconclusive_curve_gives_no_bitrate():
    assert find_min_intelligible_bitrate(create_curve(lambda rate: 0.5)) is None
    assert find_knee_bitrate(create_curve(lambda rate: 0.1 * np.log2(rate / 200))) is None
    assert find_knee_bitrate(create_curve(lambda rate: 0.8, [1000, 1500])) is None


def test_curve_includes_measured_point_and_predicts_other_bitrates(talk):
    options = {"paths": np.split(talk[:96_000], 3), "sample_rate": 8000, "pesq": False}
    result = vqspeech.report(**options, curve=True)
    (measured,) = (point for point in result["curve"] if point["measured"])
    assert (measured["bitrate"], measured["estoi"]) == (1200, result["summary"][0]["estoi"])
    lowest = find_min_intelligible_bitrate(result["curve"])
    assert f"about {lowest} bit/s" in result["conclusions"][0]
    (summary,) = vqspeech.report(**options, bitrates=lowest)["summary"]
    assert summary["estoi_p10"] == pytest.approx(INTELLIGIBLE_ESTOI, abs=0.03)


def test_target_search_finds_lowest_sufficient_bitrate(sentence):
    options = {"paths": sentence, "sample_rate": 8000, "pesq": False}
    target_estoi = vqspeech.report(**options, bitrates=600)["summary"][0]["estoi"]
    result = vqspeech.report(**options, target={"estoi": target_estoi})
    (target_row,), (row,) = result["targets"], result["summary"]
    assert target_row["reached"] and row["estoi"] >= target_estoi
    assert target_row["bitrate"] == row["bitrate"] == pytest.approx(600, abs=100)
    assert f"is {row['bitrate']} bit/s" in result["conclusions"][0]
    assert (
        vqspeech.report(**options, bitrates=row["bitrate"] - 10)["summary"][0]["estoi"]
        < target_estoi
    )


@pytest.mark.slow
def test_unreachable_target_reports_maximum_bitrate(sentence, fixed_rate_codebook):
    codebooks = ["default", fixed_rate_codebook]
    result = vqspeech.report((sentence, 8000), codebooks=codebooks, target={"lsd_db": 0.1})
    assert [(row["reached"], row["bitrate"]) for row in result["targets"]] == [
        (False, 16_000),
        (False, None),
    ]
    assert "missed in 1 of 1 file." in result["conclusions"][0]
    assert "does not reach LSD dB 0.1 even at 16000 bit/s" in result["conclusions"][0]


def test_unavailable_target_metric_raises(sentence, monkeypatch):
    monkeypatch.setitem(sys.modules, "pesq", None)
    with pytest.raises(VQSpeechError, match="`pesq` extra"):
        vqspeech.report((sentence, 8000), target={"pesq": 3})


def test_silent_input_gives_no_speech_conclusion(tmp_path):
    result = vqspeech.report((np.zeros(8000), 8000), html=tmp_path / "page.html")
    assert result["conclusions"] == ["No file contains enough speech to score."]
    assert "unknown" in result["health"][0]["reason"]
