"""Metric definitions, and statistics over report rows: means and paired differences."""

import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from scipy import stats

# One JSON object of a report, such as a file's scores. A "summary" is a row of means over files.
Row = dict[str, Any]
# The return value of `report` and `compare`.
ReportData = dict[str, Any]

NARROWBAND_RATE = 8000
WIDEBAND_RATE = 16000
PESQ_MODES = {NARROWBAND_RATE: "nb", WIDEBAND_RATE: "wb"}
DECIMALS = 6
CONFIDENCE = 0.95
# At this ESTOI the word error rate is about 1 in 8: see docs/benchmarks.md.
INTELLIGIBLE_ESTOI = 0.75
# A setting is intelligible only if at most this percentage of files is under that ESTOI.
MAX_UNINTELLIGIBLE_PERCENT = 10
BITRATE_COMPONENTS = ("envelope", "detail", "waveform", "pitch", "level", "overhead")
_BITRATE_KEYS = ("true_bitrate", *(f"{component}_bitrate" for component in BITRATE_COMPONENTS))


@dataclass(frozen=True)
class Metric:
    """A metric's key in report rows, and the text and precision with which it is displayed."""

    key: str
    title: str
    decimals: int
    description: str
    higher_is_better: bool = False

    @property
    def better_direction(self) -> str:
        return "higher" if self.higher_is_better else "lower"

    @property
    def heading(self) -> str:
        return f"{self.title}\N{NO-BREAK SPACE}{'↑' if self.higher_is_better else '↓'}"

    def meets_target(self, score: float | None, target: float) -> bool:
        """Return whether `score` exists and is at least as good as `target`."""
        return score is not None and (score >= target if self.higher_is_better else score <= target)


METRICS = {
    metric.key: metric
    for metric in (
        Metric("estoi", "ESTOI", 3, "predicted intelligibility, 0 to 1", True),
        Metric("stoi", "STOI", 3, "ESTOI's less strict predecessor, 0 to 1", True),
        Metric("pesq", "PESQ", 2, "predicted quality, 1 to 4.6", True),
        Metric("word_error_percent", "word error %", 1, "speech recognition errors, from 0"),
        Metric("naturalness", "naturalness", 2, "predicted opinion score, 1 to 5", True),
        Metric("voice", "voice", 3, "predicted speaker similarity, 0 to 1", True),
        Metric("itakura_saito", "Itakura-Saito", 3, "spectral envelope error, from 0"),
        Metric("lsd_db", "LSD dB", 2, "log-spectral distortion, from 0"),
        Metric("lsd_over_2db_percent", ">2 dB %", 1, "frames with LSD over 2 dB, 0 to 100"),
        Metric("lsd_over_4db_percent", ">4 dB %", 1, "frames with LSD over 4 dB, 0 to 100"),
        Metric("level_error_db", "level dB", 2, "frame power error, 0 to 40"),
        Metric("pitch_error_cents", "pitch cents", 1, "pitch error; 100 is a semitone"),
        Metric("gross_pitch_error_percent", "gross pitch %", 1, "frames 20% off pitch, 0 to 100"),
        Metric("voicing_error_percent", "voicing %", 1, "frames with wrong voicing, 0 to 100"),
    )
}
NEURAL_METRIC_KEYS = ("word_error_percent", "naturalness", "voice")
SIGNAL_METRIC_KEYS = tuple(key for key in METRICS if key not in NEURAL_METRIC_KEYS)
# These compare spectral envelopes over the full scored band, so an empty band dominates them.
ENVELOPE_METRIC_KEYS = ("itakura_saito", "lsd_db", "lsd_over_2db_percent", "lsd_over_4db_percent")
# These predict what a listener perceives. The other metrics are diagnostic.
PRIMARY_METRIC_KEYS = ("estoi", "pesq", *NEURAL_METRIC_KEYS)
# The metrics in the tables of paired differences, and in the plots against bit rate.
COMPARED_METRIC_KEYS = (*PRIMARY_METRIC_KEYS, "lsd_db", "itakura_saito")


def get_metric_keys(row: Row) -> list[str]:
    """Return the metric keys that `row` contains, in display order."""
    return [key for key in METRICS if key in row]


@cache
def load_reference_scores(sample_rate: int) -> dict[str, Row]:
    """Return the scores of common channels at `sample_rate`, from benchmarks/landmarks.py."""
    text = (resources.files("vqspeech.evaluation") / "landmarks.toml").read_text("utf-8")
    return tomllib.loads(text)[str(sample_rate)]


def select_scoring_rate(sample_rates: Iterable[int]) -> int:
    """Return 16 kHz if all `sample_rates` exceed 8 kHz, and otherwise 8 kHz."""
    return WIDEBAND_RATE if min(sample_rates) > NARROWBAND_RATE else NARROWBAND_RATE


def get_band_fields(sample_rate: int) -> Row:
    """Return the row fields that identify scores computed at `sample_rate`."""
    return {"sample_rate": sample_rate, "pesq_mode": PESQ_MODES[sample_rate]}


def is_band_limited(summary: Row) -> bool:
    """Return whether the setting of `summary` codes less bandwidth than it was scored in."""
    return "bandwidth_hz" in summary and 2 * summary["bandwidth_hz"] < summary["sample_rate"]


def group_by_band(rows: Iterable[Row]) -> dict[int, list[Row]]:
    """Return `rows` keyed by scoring sample rate, in descending order."""
    bands = defaultdict(list)
    for row in rows:
        bands[row["sample_rate"]].append(row)
    return dict(sorted(bands.items(), reverse=True))


def group_summaries_by_band(result: ReportData) -> dict[int, list[Row]]:
    """Return all summaries, rescored ones included, keyed by descending sample rate."""
    return group_by_band(
        [*result.get("narrowband", []), *result["summary"], *result.get("baselines", [])]
    )


def group_files_by_band(result: ReportData) -> dict[int, list[Row]]:
    """Return the per-file rows, rescored ones included, keyed by descending sample rate."""
    return group_by_band([*result.get("narrowband_files", []), *result["files"]])


def group_by_codec(summaries: Iterable[Row]) -> dict[str, list[Row]]:
    """Return `summaries` keyed by codebook or baseline codec, by ascending measured bit rate."""
    groups = defaultdict(list)
    for row in summaries:
        groups[row["codebook"]].append(row)
    return {
        name: sorted(rows, key=lambda row: row["true_bitrate"]) for name, rows in groups.items()
    }


def group_differences_by_pair(result: ReportData) -> dict[tuple[str, str], dict[str, Row]]:
    """Return the paired differences, keyed by the two setting labels and then by metric key."""
    pairs: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in result.get("differences", []):
        pairs[row["setting"], row["against"]][row["measure"]] = row
    return pairs


def summarize_rows(rows: Sequence[Row]) -> Row:
    """Return each metric's mean over the per-file `rows`, which must share one sample rate.

    Missing scores are excluded. Bit rates are weighted by duration, and word error by word count.
    """
    keys = get_metric_keys(rows[0])
    summary: Row = {"files": len(rows), "seconds": round(sum(row["seconds"] for row in rows), 3)}
    summary |= get_band_fields(rows[0]["sample_rate"])
    for key in _BITRATE_KEYS:
        if key in rows[0]:
            summary[key] = _compute_mean(rows, key, weight_key="seconds")
    summary |= {key: compute_mean_score(rows, key) for key in keys}
    if "estoi" in keys:
        summary |= _summarize_intelligibility(rows)
    summary["files_scored"] = {key: sum(row[key] is not None for row in rows) for key in keys}
    summary["not_available"] = {
        key: rows[0]["not_available"][key] for key in keys if summary[key] is None
    }
    return summary


def _summarize_intelligibility(rows: Sequence[Row]) -> Row:
    """Return the 10th percentile of ESTOI, and the number of files under `INTELLIGIBLE_ESTOI`."""
    scores = sorted(row["estoi"] for row in rows if row["estoi"] is not None)
    return {
        "estoi_p10": scores[len(scores) * MAX_UNINTELLIGIBLE_PERCENT // 100] if scores else None,
        "unintelligible_files": sum(score < INTELLIGIBLE_ESTOI for score in scores),
    }


def compute_mean_score(rows: Sequence[Row], key: str) -> float | None:
    """Return the mean of metric `key` over the `rows` that have a score, or None if none has."""
    return _compute_mean(rows, key, weight_key="words" if key == "word_error_percent" else None)


def _compute_mean(rows: Sequence[Row], key: str, weight_key: str | None) -> float | None:
    scored_rows = [row for row in rows if row[key] is not None]
    if not scored_rows:
        return None
    weights = [row[weight_key] for row in scored_rows] if weight_key else None
    return round(float(np.average([row[key] for row in scored_rows], weights=weights)), DECIMALS)


def select_comparison_pairs(
    summaries: Sequence[Row], baseline_summaries: Sequence[Row]
) -> Iterator[tuple[str, str]]:
    """Yield the labels of the settings to compare, matched by measured bit rate.

    Each setting in `summaries` is paired with the nearest setting of the first codebook, unless
    it uses that codebook, and with one mode of each baseline codec.
    """
    first_codebook_rows = group_by_codec(summaries)[summaries[0]["codebook"]]
    for row in summaries:
        bitrate = row["true_bitrate"]
        if row not in first_codebook_rows:
            distances = [abs(other["true_bitrate"] - bitrate) for other in first_codebook_rows]
            yield row["setting"], first_codebook_rows[distances.index(min(distances))]["setting"]
        for modes in group_by_codec(baseline_summaries).values():
            # The baseline gets at least as many bits, so that the pairing is not biased against it.
            mode = next((mode for mode in modes if mode["true_bitrate"] >= bitrate), modes[-1])
            yield row["setting"], mode["setting"]


def compute_paired_differences(rows: Sequence[Row], other_rows: Sequence[Row]) -> Iterator[Row]:
    """Yield, for each metric, the mean of `rows` minus `other_rows` over the files scored in both.

    The confidence interval is Student's t, since a bootstrap is too narrow with few files.
    """
    for key in get_metric_keys(rows[0]):
        pairs = [(row[key], other[key]) for row, other in zip(rows, other_rows, strict=True)]
        differences = np.array([a - b for a, b in pairs if None not in (a, b)])
        if not (file_count := len(differences)):
            continue
        mean = float(differences.mean())
        low = high = None
        verdict = "unclear"
        if file_count > 1:
            t_quantile = stats.t.ppf((1 + CONFIDENCE) / 2, file_count - 1)
            half_width = float(stats.sem(differences) * t_quantile)
            low, high = round(mean - half_width, DECIMALS), round(mean + half_width, DECIMALS)
            if low > 0 or high < 0:
                verdict = "better" if (mean > 0) == METRICS[key].higher_is_better else "worse"
        yield {
            "measure": key,
            "files": file_count,
            "difference": round(mean, DECIMALS),
            "low": low,
            "high": high,
            "verdict": verdict,
        }
