"""The sentences of a report, for both the terminal and HTML: conclusions, captions and notes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median

from vqspeech.evaluation.bitrate_search import (
    KNEE_ESTOI_GAIN,
    find_knee_bitrate,
    find_min_intelligible_bitrate,
    meets_targets,
)
from vqspeech.evaluation.metrics import (
    INTELLIGIBLE_ESTOI,
    MAX_UNINTELLIGIBLE_PERCENT,
    METRICS,
    PRIMARY_METRIC_KEYS,
    ReportData,
    Row,
    get_metric_keys,
    group_by_band,
    group_by_codec,
    group_differences_by_pair,
    is_band_limited,
    load_reference_scores,
)

_MAX_NOTE_LINES = 20
_MAX_LISTED_JUMPS = 5
_TITLES = {key: metric.title for key, metric in METRICS.items()} | {"delay_ms": "delay"}
_PESQ_TITLES = {"nb": "narrowband PESQ (P.862.1)", "wb": "wideband PESQ (P.862.2)"}
_CRITERION = (
    f"an ESTOI of {INTELLIGIBLE_ESTOI} in at least {100 - MAX_UNINTELLIGIBLE_PERCENT}% of files"
)


def format_number(value: float | None, decimals: int = 0, sign: str = "") -> str:
    """Return `value` in fixed-point notation, or "n/a". `sign` is a format option, such as "+"."""
    return "n/a" if value is None else f"{value:{sign}.{decimals}f}"


def format_score(row: Row, key: str) -> str:
    """Return the score of metric `key` in `row`, at that metric's display precision."""
    return format_number(row.get(key), METRICS[key].decimals)


def format_interval(difference: Row) -> str:
    """Return the confidence interval of a `differences` row, as in "-0.010 to +0.020"."""
    bounds = [difference["low"], difference["high"]]
    if None in bounds:
        return "n/a"
    decimals = METRICS[difference["measure"]].decimals
    return " to ".join(format_number(bound, decimals, "+") for bound in bounds)


def format_band(row: Row) -> str:
    """Return the sample rate at which `row` was scored, as in "16 kHz"."""
    return f"{row['sample_rate'] // 1000} kHz"


def format_list(items: Iterable[str]) -> str:
    """Return one or more `items` in the form "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _format_file_count(count: int) -> str:
    return f"{count} file{'s' * (count != 1)}"


def _format_bitrate(summary: Row) -> str:
    return f"{summary['true_bitrate']:.0f} bit/s"


def _format_failure_count(summary: Row) -> str:
    total = _format_file_count(summary["files_scored"]["estoi"])
    return f"{summary['unintelligible_files']} of {total}"


def build_conclusions(result: ReportData) -> list[str]:
    """Return the `conclusions` of a result of `report` or `compare`, one string per paragraph."""
    if all(row["estoi"] is None for row in result["summary"]):
        return ["No file contains enough speech to score."]
    return list(_describe_report(result) if "baselines" in result else _describe_comparison(result))


def _describe_report(result: ReportData) -> Iterator[str]:
    codebooks, baselines = group_by_codec(result["summary"]), group_by_codec(result["baselines"])
    has_two_bands = len(group_by_band(result["summary"] + result["baselines"])) > 1

    def format_band_note(row: Row) -> str:
        return f" (scored at {format_band(row)})" * has_two_bands

    for row in result["targets"]:
        yield _describe_target(row, baselines)
    for name, rows in codebooks.items():
        points = [point for point in result["curve"] if point["codebook"] == name]
        prefix = f"With {name}, this" if len(codebooks) > 1 else "This"
        subject = f"{prefix} speech{format_band_note(rows[0])}"
        if len(points) > 1:
            yield (
                f"{subject} {_describe_min_bitrate(points)}. Intelligible means {_CRITERION}. "
                f"{_describe_failures(rows)} {_describe_knee(points)}"
            )
        else:
            bitrate_text = f" at {_format_bitrate(rows[0])}"
            yield f"{subject} {_describe_intelligibility(rows[0], bitrate_text)}."
    for name, rows in baselines.items():
        outcome = _describe_first_match(rows, _is_intelligible, _CRITERION)
        yield f"{name}{format_band_note(rows[0])} {outcome}."
    yield from _describe_differences(result, has_two_bands)
    yield from (describe_diagnosis(row) for row in result["health"] if row["faults"])


def _describe_min_bitrate(points: Sequence[Row]) -> str:
    min_bitrate = find_min_intelligible_bitrate(points)
    if min_bitrate is None:
        return (
            "is not predicted to stay intelligible, "
            f"even at {points[-1]['bitrate']} bit/s, the highest rate tried"
        )
    if min_bitrate == points[0]["bitrate"]:
        return (
            f"is predicted to stay intelligible even at {min_bitrate} bit/s, the lowest rate tried"
        )
    return f"is predicted to stay intelligible down to about {min_bitrate} bit/s"


def _describe_failures(summaries: Sequence[Row]) -> str:
    """State how many files are under the threshold at each bit rate, with equal counts merged."""
    bitrates_by_count = defaultdict(list)
    for row in sorted(summaries, key=lambda row: row["bitrate"]):
        bitrates_by_count[_format_failure_count(row)].append(str(row["bitrate"]))
    counts = (
        f"{count} at {format_list(bitrates)} bit/s" for count, bitrates in bitrates_by_count.items()
    )
    return f"The measured ESTOI is under {INTELLIGIBLE_ESTOI} in {'; '.join(counts)}."


def _describe_knee(points: Sequence[Row]) -> str:
    if bitrate := find_knee_bitrate(points):
        return (
            f"Above about {bitrate} bit/s, a higher rate helps little: "
            f"doubling it adds less than {KNEE_ESTOI_GAIN} to the mean ESTOI."
        )
    return f"The results up to {points[-1]['bitrate']} bit/s do not show where ESTOI levels off."


def _is_intelligible(summary: Row) -> bool:
    return METRICS["estoi"].meets_target(summary["estoi_p10"], INTELLIGIBLE_ESTOI)


def _describe_intelligibility(summary: Row, bitrate_text: str = "") -> str:
    if _is_intelligible(summary):
        prediction = "stay intelligible"
    else:
        is_partial = summary["unintelligible_files"] < summary["files_scored"]["estoi"]
        prediction = "be hard to understand" + " in some files" * is_partial
    return (
        f"is predicted to {prediction}{bitrate_text}: "
        f"ESTOI averages {format_score(summary, 'estoi')}, "
        f"and is under {INTELLIGIBLE_ESTOI} in {_format_failure_count(summary)}"
    )


def _describe_first_match(
    summaries: Sequence[Row], predicate: Callable[[Row], bool], target_text: str
) -> str:
    """State the lowest bit rate in `summaries` that satisfies `predicate`, or that none does."""
    first = next(filter(predicate, summaries), None)
    if first is None:
        return f"does not reach {target_text} even at {_format_bitrate(summaries[-1])}"
    suffix = ", the lowest rate tried for it" * (first is summaries[0])
    return f"reaches {target_text} at {_format_bitrate(first)}{suffix}"


def _describe_target(row: Row, baselines: dict[str, list[Row]]) -> str:
    targets, name, bitrate = row["target"], row["codebook"], row["bitrate"]
    target_text = format_list(f"{METRICS[key].title} {score:g}" for key, score in targets.items())
    means_text = format_list(format_score(row["scores"], key) for key in targets)
    if row["reached"] and bitrate:
        outcome = f"The lowest rate at which {name} reaches {target_text} is {bitrate} bit/s"
    else:
        bitrate_text = f"even at {bitrate} bit/s" if bitrate else "at its fixed rate"
        verb = "reaches" if row["reached"] else "does not reach"
        outcome = f"Codebook {name} {verb} {target_text} {bitrate_text}"
    missed = f"{row['files_missing_target']} of {_format_file_count(row['files'])}"
    sentences = [f"{outcome}, with a mean of {means_text}. The target is missed in {missed}."]
    for codec, summaries in baselines.items():
        outcome = _describe_first_match(
            summaries, lambda summary: meets_targets(summary, targets), "the target"
        )
        if summaries[0]["sample_rate"] != row["sample_rate"]:
            outcome += (
                f", but its scores at {format_band(summaries[0])} cannot be compared "
                f"with the codebook's at {format_band(row)}"
            )
        sentences.append(f"{codec} {outcome}.")
    return " ".join(sentences)


def _describe_differences(result: ReportData, has_two_bands: bool) -> Iterator[str]:
    """Yield every paired comparison, merging bit rates with equal verdicts against one setting."""
    summaries = {row["setting"]: row for row in result["summary"] + result["baselines"]}
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for (label, other_label), row_by_metric in group_differences_by_pair(result).items():
        rows = [row_by_metric[key] for key in PRIMARY_METRIC_KEYS if key in row_by_metric]
        verdicts = [(row["measure"], row["verdict"]) for row in rows]
        for row in rows:
            groups[summaries[label]["codebook"], other_label, *verdicts].append(row)
    labels = list(summaries)
    for rows in sorted(groups.values(), key=lambda rows: labels.index(rows[0]["against"])):
        summary, other = summaries[rows[0]["setting"]], summaries[rows[0]["against"]]
        bitrates = sorted({round(summaries[row["setting"]]["true_bitrate"]) for row in rows})
        band_note = f" (both scored at {format_band(rows[0])})" * has_two_bands
        yield (
            f"Compared with {other['codebook']} at {_format_bitrate(other)}{band_note}, "
            f"{summary['codebook']} at {format_list(map(str, bitrates))} bit/s "
            f"is {_describe_verdicts(rows)}."
        )


def _describe_verdicts(differences: Sequence[Row]) -> str:
    """List each metric under its verdict, with the range of its `differences`."""
    values_by_metric = defaultdict(list)
    for row in differences:
        values_by_metric[row["verdict"], METRICS[row["measure"]]].append(row["difference"])
    texts_by_verdict = defaultdict(list)
    for (verdict, metric), values in values_by_metric.items():
        bounds = (format_number(x, metric.decimals, "+") for x in (min(values), max(values)))
        texts_by_verdict[verdict].append(f"{metric.title} ({' to '.join(dict.fromkeys(bounds))})")
    return ", but ".join(
        f"{verdict.replace('unclear', 'not clearly different')} in {format_list(texts)}"
        for verdict, texts in sorted(texts_by_verdict.items())
    )


def describe_diagnosis(health: Row) -> str:
    """Return the verdict and the reason of one `health` row."""
    return f"Codebook {health['codebook']}: {health['verdict']}. {health['reason']}"


def _describe_comparison(result: ReportData) -> Iterator[str]:
    for row in result["summary"]:
        band_text = f" at {format_band(row)}" * (len(result["summary"]) > 1)
        if row["estoi"] is not None:
            yield f"The degraded speech{band_text} {_describe_intelligibility(row)}."
        if row.get("pesq") is not None:
            pesq = format_score(row, "pesq")
            yield f"Its predicted quality, a PESQ of {pesq}, is {_describe_pesq_rank(row)}."
    yield _describe_delay(result)
    changes = list(filter(None, map(_describe_delay_changes, result["files"])))
    if len(result["files"]) == len(changes) == 1:
        yield f"The delay varied, which was corrected before scoring: {changes[0]}."
    elif changes:
        file_count = _format_file_count(len(changes))
        yield f"The delay jumped or drifted in {file_count}, which was corrected before scoring."


def _describe_pesq_rank(row: Row) -> str:
    """Name the reference channels whose PESQ is nearest below and above that of `row`."""
    channels = sorted(load_reference_scores(row["sample_rate"]).values(), key=lambda c: c["pesq"])
    lower = [channel for channel in channels if channel["pesq"] <= row["pesq"]]
    neighbours = [("above", channel) for channel in lower[-1:]]
    neighbours += [("below", channel) for channel in channels[len(lower) :][:1]]
    return format_list(
        f"{relation} that of {channel['name']} ({format_score(channel, 'pesq')})"
        for relation, channel in neighbours
    )


def _describe_delay(result: ReportData) -> str:
    delays = [row["delay_ms"] for row in result["files"] if row["delay_ms"] is not None]
    if not delays:
        return "Delay: n/a."
    range_text = f" (median; from {min(delays):.1f} to {max(delays):.1f})" * (len(delays) > 1)
    return f"Delay: {median(delays):.1f} ms{range_text}, removed before scoring."


def describe_jumps(jumps: Sequence[Row]) -> list[str]:
    """Return a phrase for each of `jumps`, as in "60 ms dropped at 12.5 s"."""
    return [
        f"{abs(change):.0f} ms {'added' if change > 0 else 'dropped'} at {jump['at_seconds']:.1f} s"
        for jump in jumps
        for change in [jump["delay_change_ms"]]
    ]


def _describe_delay_changes(row: Row) -> str:
    """Return the drift and the jumps of a per-file `row`, or "" if its delay is constant."""
    jumps = describe_jumps(row.get("jumps", []))
    changes = _truncate_list(jumps, _MAX_LISTED_JUMPS, "{} more jumps")
    if drift := row.get("drift_percent"):
        changes.insert(0, f"played {abs(drift):.2g}% {'slow' if drift > 0 else 'fast'}")
    return format_list(changes) if changes else ""


def describe_corpus(result: ReportData) -> str:
    """Return the number of files, their total duration and the number skipped."""
    durations = {row["file"]: row["seconds"] for row in result["files"]}
    seconds = sum(durations.values())
    duration = f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"
    skipped = f", {len(result['skipped'])} skipped" if result["skipped"] else ""
    return f"{_format_file_count(len(durations))}, {duration}{skipped}"


def describe_band(summaries: Sequence[Row], result: ReportData) -> str:
    """Return the caption for the `summaries` of one band: the sample rate and the PESQ mode."""
    first = summaries[0]
    caption = f"Scored at {format_band(first)}"
    if first.get("pesq") is not None:
        caption += f", with {_PESQ_TITLES[first['pesq_mode']]}"
    if rescored := [row for row in summaries if row in result.get("narrowband", [])]:
        narrowband = dict.fromkeys(row["codebook"] for row in summaries if row not in rescored)
        band_limited = [row["setting"] for row in result["baselines"] if is_band_limited(row)]
        names = format_list([*narrowband, *band_limited])
        caption += f", to match the bandwidth of {names}"
    elif "delay_ms" in first and len(result["summary"]) > 1:
        caption += f": {_format_file_count(first['files'])}"
    return caption


def describe_band_limits(summaries: Sequence[Row]) -> str:
    """Return a note on the settings in `summaries` that lack part of the scored band, or ""."""
    if not (labels := [row["setting"] for row in summaries if is_band_limited(row)]):
        return ""
    return (
        f"The band above 4 kHz is empty in {format_list(labels)}. That dominates Itakura-Saito and "
        "LSD at 16 kHz, so compare those measures at 8 kHz."
    )


def describe_transcript_sources(result: ReportData) -> str:
    """Return a note on the reference text for word error, or "" if that was not computed."""
    counts = Counter({row["file"]: row.get("words_from") for row in result["files"]}.values())
    names = {"transcript": "a transcript", "recogniser": "the words recognised in the original"}
    sources = [f"{names[key]} in {_format_file_count(counts[key])}" for key in names if counts[key]]
    if not sources:
        return ""
    return (
        f"Word errors are counted against {format_list(sources)}. "
        "The speech recogniser supports only English."
    )


def describe_missing_scores(row: Row) -> Iterator[str]:
    """Yield one line for each reason in `row["not_available"]`, with the affected metrics."""
    titles_by_reason = defaultdict(list)
    for key, reason in row["not_available"].items():
        titles_by_reason[reason].append(_TITLES[key])
    for reason, titles in titles_by_reason.items():
        affects_all = len(titles) >= len(get_metric_keys(row))
        yield f"{'every measure' if affects_all else ', '.join(titles)}: {reason}"


def build_notes(result: ReportData) -> dict[str, list[str]]:
    """Return the non-empty lists of notes at the end of a report, keyed by title."""
    files = result["files"]
    delays = [f"{row['file']}: {text}" for row in files if (text := _describe_delay_changes(row))]
    skipped = [
        row["reason"] if row["file"] in row["reason"] else f"{row['file']}: {row['reason']}"
        for row in result["skipped"]
    ]
    notes = {
        "Delay changes, corrected before scoring": delays if len(files) > 1 else [],
        "Missing scores, excluded from the means": _list_missing_scores(files),
        "Skipped": skipped,
    }
    return {
        title: _truncate_list(lines, _MAX_NOTE_LINES, "and {} more, all listed in the JSON")
        for title, lines in notes.items()
        if lines
    }


def _list_missing_scores(rows: Sequence[Row]) -> list[str]:
    """Return a line per file and reason, or a single line for a reason common to all `rows`."""
    notes = [(row["file"], note) for row in rows for note in describe_missing_scores(row)]
    counts = Counter(note for _, note in notes)
    lines = (note if counts[note] == len(rows) else f"{file}: {note}" for file, note in notes)
    return list(dict.fromkeys(lines))


def _truncate_list(lines: list[str], max_count: int, template: str) -> list[str]:
    """Return `max_count` of `lines`, then `template` formatted with the number omitted, if any."""
    return lines[:max_count] + [template.format(len(lines) - max_count)] * (len(lines) > max_count)
