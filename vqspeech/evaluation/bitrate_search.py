"""Quality as a function of bit rate: the estimated ESTOI curve, and the search for a target."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from vqspeech.arrays import Array
from vqspeech.audio.recordings import Recording
from vqspeech.codebook import Codebook
from vqspeech.core.limits import MAX_BITRATE, MAX_PARAMETRIC_BITRATE, MIN_BITRATE
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation.metrics import (
    DECIMALS,
    INTELLIGIBLE_ESTOI,
    METRICS,
    Row,
    compute_mean_score,
    summarize_rows,
)
from vqspeech.evaluation.runner import CodecRun, Runner
from vqspeech.evaluation.settings import CodebookSetting
from vqspeech.utils.validation import check_number

CURVE_BITRATES = (MIN_BITRATE, 400, 600, 900, 1400, 2400, MAX_PARAMETRIC_BITRATE, 9000, MAX_BITRATE)
# An ESTOI gain below this, per doubling of the bit rate, saves only 1 or 2% of word errors.
KNEE_ESTOI_GAIN = 0.04
# Two significant digits, which a binary search resolves in eight passes.
TARGET_BITRATES = [
    *range(MIN_BITRATE, 1000, 10),
    *range(1000, 10_000, 100),
    *range(10_000, MAX_BITRATE + 1, 1000),
]
_CURVE_KEYS = ("estoi", "estoi_p10")


def estimate_curve(
    summaries: Sequence[Row],
    codebook: Codebook,
    excerpts: Sequence[Recording],
    source_rate: int,
    runner: Runner,
) -> list[Row]:
    """Return `estoi` and `estoi_p10` at the bit rates of `summaries` and at `CURVE_BITRATES`.

    The mean ESTOI of `excerpts` gives the shape of both curves, which pass through `summaries`.
    """
    name = summaries[0]["codebook"]
    measured = {row["bitrate"]: row for row in summaries if row["estoi"] is not None}
    curve_bitrates = _select_supported(CURVE_BITRATES, codebook)
    settings = [CodebookSetting(name, bitrate, codebook) for bitrate in curve_bitrates]
    run = CodecRun(settings, ["estoi"], source_rate)
    results = runner.map_ignoring_errors("sampling other rates", run, excerpts) if excerpts else []
    rows_by_bitrate = zip(*(result.rows for result in results), strict=True)
    excerpt_scores = [compute_mean_score(rows, "estoi") for rows in rows_by_bitrate]
    points = measured
    if measured and excerpt_scores and None not in excerpt_scores:
        points = _fit_curve(curve_bitrates, np.array(excerpt_scores), measured) | measured
    return [
        {"codebook": name, "bitrate": bitrate}
        | {key: points[bitrate][key] for key in _CURVE_KEYS}
        | {"measured": bitrate in measured}
        for bitrate in sorted(points)
    ]


def _select_supported(bitrates: Sequence[int], codebook: Codebook) -> list[int]:
    """Return those of `bitrates` that `codebook` can use in full."""
    limit = MAX_BITRATE if codebook.waveform_model else MAX_PARAMETRIC_BITRATE
    return [bitrate for bitrate in bitrates if bitrate <= limit]


def _fit_curve(
    curve_bitrates: Sequence[int], excerpt_scores: Array, measured: dict[int, Row]
) -> dict[int, Row]:
    """Fit `excerpt_scores`, one for each of `curve_bitrates`, to the `measured` summaries."""
    bitrates = sorted(measured)
    means, percentiles = (
        np.array([measured[bitrate][key] for bitrate in bitrates]) for key in _CURVE_KEYS
    )
    offsets = means - _interpolate_scores(bitrates, curve_bitrates, excerpt_scores)
    curve_offsets = _interpolate_scores(curve_bitrates, bitrates, offsets)
    curve_means = np.clip(excerpt_scores + curve_offsets, 0, 1)
    # The variance over files grows at low bit rates, so the percentile's distance from 1 is scaled.
    ratios = (1 - percentiles) / np.maximum(1 - means, 10.0**-DECIMALS)
    curve_ratios = _interpolate_scores(curve_bitrates, bitrates, ratios)
    curve_percentiles = np.clip(1 - (1 - curve_means) * curve_ratios, 0, 1)
    points = zip(curve_bitrates, curve_means.tolist(), curve_percentiles.tolist(), strict=True)
    return {
        bitrate: {"estoi": round(mean, DECIMALS), "estoi_p10": round(percentile, DECIMALS)}
        for bitrate, mean, percentile in points
    }


def find_min_intelligible_bitrate(points: Sequence[Row]) -> int | None:
    """Return the bit rate from which `estoi_p10` stays at `INTELLIGIBLE_ESTOI` or more."""
    bitrates, scores = _resample_curve(points, "estoi_p10")
    index = np.flatnonzero(scores < INTELLIGIBLE_ESTOI).max(initial=-1) + 1
    return int(bitrates[index]) if index < len(bitrates) else None


def find_knee_bitrate(points: Sequence[Row]) -> int | None:
    """Return the bit rate from which every doubling gains under `KNEE_ESTOI_GAIN`.

    The result is None if no such bit rate can be doubled within the range of `points`.
    """
    bitrates, scores = _resample_curve(points, "estoi")
    doubled = 2 * bitrates[2 * bitrates <= bitrates[-1]]
    gains = _interpolate_scores(doubled, bitrates, scores) - scores[: len(doubled)]
    index = np.flatnonzero(gains >= KNEE_ESTOI_GAIN).max(initial=-1) + 1
    return int(bitrates[index]) if index < len(doubled) else None


def _resample_curve(points: Sequence[Row], score_key: str) -> tuple[Array, Array]:
    """Return bit rates and scores at `points`, and at steps of 50 or 100 bit/s between them."""
    known_bitrates, scores = ([point[key] for point in points] for key in ("bitrate", score_key))
    grid = np.r_[0:1000:50, 1000:MAX_BITRATE:100]
    grid = grid[(grid > known_bitrates[0]) & (grid < known_bitrates[-1])]
    bitrates = np.union1d(known_bitrates, grid)
    return bitrates, _interpolate_scores(bitrates, known_bitrates, scores)


def _interpolate_scores(
    bitrates: Sequence[int] | Array,
    known_bitrates: Sequence[int] | Array,
    known_scores: Sequence[float] | Array,
) -> Array:
    """Return the scores at `bitrates`, by linear interpolation on a logarithmic bit rate axis."""
    return np.interp(np.log(bitrates), np.log(known_bitrates), known_scores)


def validate_targets(target: Any) -> dict[str, float]:
    """Return the `target` argument of `report` as a mapping of metric keys to finite scores."""
    if not isinstance(target, Mapping | None):
        raise VQSpeechError('target must map each measure to a score, as in {"estoi": 0.8}')
    for key, score in (target or {}).items():
        if key not in METRICS:
            raise VQSpeechError(f"there is no measure {key!r}: choose from {', '.join(METRICS)}")
        check_number(f"the target for {key}", score)
    return {key: float(score) for key, score in (target or {}).items()}


def meets_targets(row: Row, targets: Mapping[str, float]) -> bool:
    """Return whether every score in `row` is at least as good as its entry in `targets`."""
    return all(METRICS[key].meets_target(row[key], target) for key, target in targets.items())


def find_target_bitrate(
    name: str,
    codebook: Codebook,
    targets: Mapping[str, float],
    recordings: Sequence[Recording],
    source_rate: int,
    runner: Runner,
) -> Row:
    """Return a `targets` row with the lowest bit rate whose mean scores meet `targets`.

    Each step of the binary search scores all `recordings`. If no bit rate meets the targets,
    `reached` is false and `bitrate` is the maximum.
    """
    bitrates: Sequence[int | None] = (
        [None] if codebook.config.fixed_rate else _select_supported(TARGET_BITRATES, codebook)
    )

    @cache
    def score_bitrate(bitrate: int | None) -> Row:
        setting = CodebookSetting(name, bitrate, codebook)
        run = CodecRun([setting], list(targets), source_rate)
        results = list(runner.map_items(f"trying {setting.label}", run, recordings))
        if not (rows := [result.rows[0] for result in results if not isinstance(result, str)]):
            raise VQSpeechError(f"no file could be scored: {results[-1]}")
        summary = summarize_rows(rows)
        for key, reason in summary["not_available"].items():
            raise VQSpeechError(f"cannot target {key}, because no file has that score: {reason}")
        scored_rows = [row for row in rows if all(row[key] is not None for key in targets)]
        missed_count = sum(not meets_targets(row, targets) for row in scored_rows)
        return summary | {"files": len(scored_rows), "files_missing_target": missed_count}

    def is_sufficient(bitrate: int | None) -> bool:
        return meets_targets(score_bitrate(bitrate), targets)

    bitrate = bitrates[bisect_left(bitrates, True, hi=len(bitrates) - 1, key=is_sufficient)]
    summary = score_bitrate(bitrate)
    return {
        "codebook": name,
        "target": dict(targets),
        "reached": meets_targets(summary, targets),
        "bitrate": bitrate,
        "scores": {key: summary[key] for key in targets},
        **{key: summary[key] for key in ("sample_rate", "files", "files_missing_target")},
    }
