import numpy as np
import pytest
from scipy import stats

from vqspeech.evaluation.metrics import METRICS, compute_paired_differences, summarize_rows


def create_rows(values):
    return [dict.fromkeys(METRICS, value) | {"sample_rate": 8000} for value in values]


def test_interval_matches_paired_t_test_on_commonly_scored_files():
    rng = np.random.default_rng(0)
    other_scores = rng.uniform(size=12)
    scores = other_scores + rng.normal(0.1, 0.05, 12)
    differences = compute_paired_differences(
        create_rows([*scores, None, 9]), create_rows([*other_scores, 9, None])
    )
    by_metric = {row["measure"]: row for row in differences}
    estoi = by_metric["estoi"]
    expected = stats.ttest_rel(scores, other_scores).confidence_interval()
    assert (estoi["low"], estoi["high"]) == pytest.approx(expected, abs=1e-6)
    assert (estoi["files"], estoi["verdict"]) == (12, "better")
    assert by_metric["lsd_db"]["verdict"] == "worse"


def test_single_file_or_mixed_differences_are_unclear():
    single = next(compute_paired_differences(create_rows([2]), create_rows([1])))
    assert (single["difference"], single["low"], single["verdict"]) == (1, None, "unclear")
    assert (
        next(compute_paired_differences(create_rows([2, 0, 2]), create_rows([1, 1, 1])))["verdict"]
        == "unclear"
    )


def test_summary_weights_bitrate_by_duration_and_word_error_by_word_count():
    files = [
        row | {"seconds": seconds, "true_bitrate": rate, "words": 2 * seconds}
        for row, seconds, rate in zip(
            create_rows([1, None, 2]), (1, 1, 8), (100, 200, 1000), strict=True
        )
    ]
    summary = summarize_rows(files)
    assert (summary["estoi"], summary["files_scored"]["estoi"]) == (1.5, 2)
    assert summary["true_bitrate"] == 830
    assert summary["word_error_percent"] == pytest.approx((1 * 2 + 2 * 16) / 18)
