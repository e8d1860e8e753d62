"""Report output: JSON, CSV and terminal text, and the writing of output files."""

import csv
import io
import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vqspeech.batch.overwrite_policy import check_output_file
from vqspeech.codebook import Codebook
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation import report_text
from vqspeech.evaluation.excerpts import ClipFactory
from vqspeech.evaluation.metrics import (
    BITRATE_COMPONENTS,
    COMPARED_METRIC_KEYS,
    CONFIDENCE,
    METRICS,
    ReportData,
    Row,
    get_metric_keys,
    group_differences_by_pair,
    group_summaries_by_band,
    load_reference_scores,
)
from vqspeech.evaluation.report_text import (
    format_band,
    format_interval,
    format_list,
    format_number,
    format_score,
)
from vqspeech.utils.atomic_files import StrPath, open_atomic_output
from vqspeech.utils.text import escape_control_characters, format_aligned_table

# A spreadsheet evaluates a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_WRAP_COLUMNS = 88


@dataclass(frozen=True)
class OutputFiles:
    """The output paths of a report, each None if not requested. `force` allows overwriting."""

    json: StrPath | None
    csv: StrPath | None
    html: StrPath | None
    force: bool

    def check_paths(self, input_paths: Sequence[StrPath]) -> None:
        """Raise `VQSpeechError` if an output cannot be written, so that no work is wasted."""
        paths = [path for path in (self.json, self.csv, self.html) if path is not None]
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise VQSpeechError("two outputs have the same name: give each a different path")
        for path in paths:
            check_output_file(path, force=self.force, inputs=input_paths)

    def write_report(
        self,
        result: ReportData,
        create_clips: ClipFactory,
        codebooks: Mapping[str, Codebook],
        input_paths: Sequence[StrPath],
    ) -> None:
        """Write `result` in each requested format. The HTML has paths relative to `input_paths`."""
        if self.json is not None:
            self._write_text(self.json, format_json(result))
        if self.csv is not None:
            self._write_text(self.csv, format_csv(result))
        if self.html is not None:
            # Only HTML output needs matplotlib, which is slow to import.
            from vqspeech.evaluation.page import render_html

            self._write_text(self.html, render_html(result, create_clips, codebooks, input_paths))

    def _write_text(self, path: StrPath, text: str) -> None:
        with open_atomic_output(path, force=self.force) as file:
            file.write(text.encode(errors="backslashreplace"))


def format_json(result: ReportData) -> str:
    """Return `result` as indented JSON."""
    return json.dumps(result, indent=2, allow_nan=False) + "\n"


def format_csv(result: ReportData) -> str:
    """Return CSV with a row for each file and setting. A missing score is an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(result["files"][0]))
    writer.writeheader()
    for row in result["files"]:
        cells = row | {"not_available": "; ".join(report_text.describe_missing_scores(row))}
        if "jumps" in row:
            cells["jumps"] = "; ".join(report_text.describe_jumps(row["jumps"]))
        writer.writerow({key: _escape_formula(value) for key, value in cells.items()})
    return text.getvalue()


def format_text(result: ReportData) -> str:
    """Return the terminal output: the conclusions, then the tables, then the notes."""
    sections = ["\n".join(map(_wrap_text, result["conclusions"]))]
    sections.append(report_text.describe_corpus(result))
    bands = list(group_summaries_by_band(result).values())
    for summaries in bands:
        caption = escape_control_characters(report_text.describe_band(summaries, result))
        sections.append(f"{caption}\n{_format_summary_table(summaries)}")
        sections.append(_wrap_text(report_text.describe_band_limits(summaries)))
    sections.append(_wrap_text(report_text.describe_transcript_sources(result)))
    sections.append(_format_reference_table(bands[0][0]))
    if "baselines" in result:
        sections.append(_format_bitrate_table(result["summary"]))
    if result.get("differences"):
        sections.append(_format_difference_table(result))
    for health in result.get("health", []):
        diagnosis = _wrap_text(report_text.describe_diagnosis(health))
        sections.append(f"{diagnosis}\n{_format_usage_table(health)}")
    for title, lines in report_text.build_notes(result).items():
        sections.append("\n  ".join([f"{title}:", *map(escape_control_characters, lines)]))
    return "\n\n".join(filter(None, sections))


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def _wrap_text(text: str) -> str:
    text = escape_control_characters(text)
    return textwrap.fill(text, _WRAP_COLUMNS, break_long_words=False, break_on_hyphens=False)


def _format_summary_table(summaries: Sequence[Row]) -> str:
    """Return a table with a column per setting, since there are fewer settings than metrics."""
    table = [["", *(row["setting"] for row in summaries)]]
    if "true_bitrate" in summaries[0]:
        table.append(["bit/s", *(format_number(row["true_bitrate"]) for row in summaries)])
    for key in get_metric_keys(summaries[0]):
        table.append([METRICS[key].title, *(format_score(row, key) for row in summaries)])
    return format_aligned_table(table)


def _format_reference_table(summary: Row) -> str:
    """Return the description of each metric in `summary`, with the reference channels' scores."""
    channels = load_reference_scores(summary["sample_rate"])
    table = [[f"Reference scores at {format_band(summary)}, on read English", "better", *channels]]
    for key in get_metric_keys(summary):
        metric = METRICS[key]
        scores = (format_score(channel, key) for channel in channels.values())
        table.append([f"{metric.title}: {metric.description}", metric.better_direction, *scores])
    legend = format_list(
        f'"{key}" is {channel["name"]} ({channel["codec"]})' for key, channel in channels.items()
    )
    return f"{format_aligned_table(table)}\n{_wrap_text(f'Here {legend}.')}"


def _format_bitrate_table(summaries: Sequence[Row]) -> str:
    table = [["bit/s", *BITRATE_COMPONENTS]]
    for row in summaries:
        bitrates = (format_number(row[f"{name}_bitrate"]) for name in BITRATE_COMPONENTS)
        table.append([row["setting"], *bitrates])
    return format_aligned_table(table)


def _format_difference_table(result: ReportData) -> str:
    table = [["Paired difference", "scored at", "mean", f"{CONFIDENCE:.0%} interval", ""]]
    for (label, other_label), rows in group_differences_by_pair(result).items():
        table.append([f"{label} against {other_label}", "", "", "", ""])
        for row in (rows[key] for key in COMPARED_METRIC_KEYS if key in rows):
            metric = METRICS[row["measure"]]
            mean = format_number(row["difference"], metric.decimals, "+")
            cells = [format_band(row), mean, format_interval(row), row["verdict"]]
            table.append([f"  {metric.title}", *cells])
    return format_aligned_table(table)


def _format_usage_table(health: Row) -> str:
    title = f"at {health['bitrate']} bit/s" if health["bitrate"] else ""
    table = [
        ["", "", "", "unused by", "entropy", "blocks", "distortion", "distortion"],
        [title, "codewords", "unused", "chance", "bits", "%", "removed", "left"],
    ]
    table += (
        [
            f"stage {stage['stage']}",
            *(format_number(stage[key]) for key in ("words", "dead_words", "dead_words_if_even")),
            format_number(stage["entropy_bits"], 2),
            format_number(stage["blocks_percent"]),
            format_number(stage["distortion_removed"], 4),
            format_number(stage["distortion"], 4),
        ]
        for stage in health["stages"]
    )
    return format_aligned_table(table)
