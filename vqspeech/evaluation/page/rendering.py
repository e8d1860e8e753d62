"""Rendering of the HTML report from its Jinja templates."""

import base64
import hashlib
import io
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from itertools import cycle
from pathlib import Path, PurePath

import jinja2
import numpy as np
import soundfile

from vqspeech.arrays import Float32
from vqspeech.audio import resample
from vqspeech.codebook import Codebook
from vqspeech.evaluation import figures, metrics, report_text
from vqspeech.evaluation.excerpts import (
    Clip,
    ClipFactory,
    Selection,
    select_examples,
    shorten_clips,
)
from vqspeech.evaluation.metrics import METRICS, ReportData, Row
from vqspeech.utils.atomic_files import StrPath

_MAX_PLOTTED_CODEBOOKS = 6
_PLAYBACK_PEAK = 0.9
# These are concatenated into one module, in which the later ones use the first one's functions.
_SCRIPT_NAMES = ("players.js", "blind_test.js", "file_table.js")
# The title and the decimals of each column of the file table that is not a metric.
_EXTRA_COLUMNS = {
    "seconds": ("seconds", 1),
    "true_bitrate": ("bit/s", 0),
    "delay_ms": ("delay ms", 1),
    "drift_percent": ("drift %", 2),
}


def render_html(
    result: ReportData,
    create_clips: ClipFactory,
    codebooks: Mapping[str, Codebook],
    input_paths: Sequence[StrPath],
) -> str:
    """Return the page for `result`, with audio from `create_clips` and all assets inlined."""
    selections = select_examples(result)
    # The page may be shared, so it must not disclose the user's directory structure.
    result, short_names = _shorten_paths(result, input_paths)
    codebooks = {short_names[name]: codebook for name, codebook in codebooks.items()}
    baseline_names = dict.fromkeys(row["codebook"] for row in result.get("baselines", []))
    colors = dict(zip(codebooks, cycle(figures.COLORS), strict=False))
    colors |= zip(baseline_names, cycle(figures.BASELINE_COLORS), strict=False)
    summaries = {row["setting"]: row for row in result["summary"] + result.get("baselines", [])}
    examples = list(_build_examples(selections, create_clips, short_names, result))
    playable = {version["setting"] for example in examples for version in example["versions"]}
    package = resources.files(__package__)
    script = "\n".join((package / name).read_text("utf-8") for name in _SCRIPT_NAMES)
    return _load_template().render(
        result=result,
        summaries=summaries,
        colors=colors,
        metric_keys=metrics.get_metric_keys(result["files"][0]),
        estoi_chart=_plot_estoi_chart(result.get("curve", []), colors),
        bands=[
            {"rows": rows, "charts": list(_plot_metric_charts(rows, colors))}
            for rows in metrics.group_summaries_by_band(result).values()
        ],
        examples=examples,
        settings_without_player=[label for label in summaries if label not in playable],
        blind_test_defaults=_select_blind_test_defaults(result, playable),
        file_table=_build_file_table(result),
        storage_key=_hash_examples(examples),
        codebook_charts=[
            _plot_codebook_charts(row, codebooks[row["codebook"]], colors[row["codebook"]])
            for row in result.get("health", [])[:_MAX_PLOTTED_CODEBOOKS]
        ],
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        metrics=metrics,
        report_text=report_text,
        METRICS=METRICS,
        format_number=report_text.format_number,
        format_score=report_text.format_score,
        format_band=report_text.format_band,
        get_headings=lambda keys: [METRICS[key].heading for key in keys],
    )
    return environment.get_template("page.html")


def _shorten_paths(
    result: ReportData, input_paths: Sequence[StrPath]
) -> tuple[ReportData, dict[str, str]]:
    """Return `result` with paths relative to `input_paths`, and a map of old to new names."""
    directories = [Path(os.path.abspath(path)) for path in input_paths if os.path.isdir(path)]
    file_paths = (row["file"] for row in result["files"] + result["skipped"])
    files = _compute_short_names(file_paths, directories)
    codebooks = _compute_short_names((row["codebook"] for row in result.get("health", [])), [])
    settings = {
        row["setting"]: codebooks[name] + row["setting"].removeprefix(name)
        for row in result["summary"]
        if (name := row.get("codebook")) in codebooks
    }
    names = {"file": files, "codebook": codebooks, "setting": settings, "against": settings}

    def shorten_row(row: Row) -> Row:
        return row | {key: names[key].get(row[key], row[key]) for key in names.keys() & row}

    shortened = {
        key: list(map(shorten_row, rows)) for key, rows in result.items() if key != "conclusions"
    }
    for row, original in zip(shortened["skipped"], result["skipped"], strict=True):
        row["reason"] = _replace_paths(row["reason"], [original["file"], *input_paths], files)
    conclusions = report_text.build_conclusions(shortened)
    return shortened | {"conclusions": conclusions}, files | codebooks | settings


def _compute_short_names(paths: Iterable[str], directories: Sequence[Path]) -> dict[str, str]:
    """Map each of `paths` to its path relative to one of `directories`, or else to its base name.

    Names that would collide keep as many parent directories as make them unique.
    """
    parts_by_path = {path: Path(os.path.abspath(path)).parts for path in paths}
    roots = {directory.parts for directory in directories}
    part_counts = {
        path: next((len(parts) - i for i in range(len(parts)) if parts[:i] in roots), 1)
        for path, parts in parts_by_path.items()
    }
    while True:
        suffixes = {path: parts_by_path[path][-count:] for path, count in part_counts.items()}
        suffix_counts = Counter(suffixes.values())
        colliding = [
            path
            for path, suffix in suffixes.items()
            if suffix_counts[suffix] > 1 and suffix != parts_by_path[path]
        ]
        if not colliding:
            return {path: PurePath(*suffix).as_posix() for path, suffix in suffixes.items()}
        for path in colliding:
            part_counts[path] += 1


def _replace_paths(message: str, paths: Iterable[StrPath], short_names: Mapping[str, str]) -> str:
    """Return `message` with each of `paths` replaced by its short name, or else its base name."""
    for path in map(Path, paths):
        name = short_names.get(str(path), os.path.basename(os.path.abspath(path)))
        for spelling in (str(path.absolute()), str(path)):
            if name and len(PurePath(spelling).parts) > 1:
                message = message.replace(spelling, name)
    return message


def _group_series(rows: Sequence[Row], colors: Mapping[str, str]) -> list[figures.Series]:
    """Return a series for each codec in `colors` that has any `rows`."""
    groups = ((color, [r for r in rows if r["codebook"] == name]) for name, color in colors.items())
    return [(color, codec_rows) for color, codec_rows in groups if codec_rows]


def _plot_estoi_chart(points: Sequence[Row], colors: Mapping[str, str]) -> bytes | None:
    if len(points) < 2:
        return None
    return figures.plot_intelligibility_curves(_group_series(points, colors))


def _plot_metric_charts(
    summaries: Sequence[Row], colors: Mapping[str, str]
) -> Iterator[tuple[str, bytes]]:
    """Yield the key and the chart of each compared metric that has at least two points."""
    for key in metrics.COMPARED_METRIC_KEYS:
        is_envelope = key in metrics.ENVELOPE_METRIC_KEYS
        rows = [row for row in summaries if not (is_envelope and metrics.is_band_limited(row))]
        if colors and sum(row.get(key) is not None for row in rows) > 1:
            yield key, figures.plot_rate_curves(_group_series(rows, colors), key)


def _plot_codebook_charts(health: Row, codebook: Codebook, color: str) -> Row:
    return {
        "spectra": figures.plot_codeword_spectra(codebook, health["stages"][0]["counts"]),
        "growth": figures.plot_growth_curve(codebook, color),
        "usage": figures.plot_codeword_usage(health["stages"], color),
    }


def _build_examples(
    selections: Sequence[Selection],
    create_clips: ClipFactory,
    short_names: Mapping[str, str],
    result: ReportData,
) -> Iterator[Row]:
    """Yield each selection's players. `short_names` maps its names to those in `result`."""
    clips_by_selection = {
        selection: [
            clip
            for clip in create_clips(selection.file)
            if selection.settings is None or clip.setting in {None, *selection.settings}
        ]
        for selection in selections
    }
    player_count = sum(map(len, clips_by_selection.values()))
    all_rows = result["files"] + result.get("narrowband_files", [])
    for selection, clips in clips_by_selection.items():
        if len(clips) == 1:
            continue
        name = short_names[selection.file]
        rows = [row for row in all_rows if row["file"] == name]
        # The narrowest band is the only one in which every version has a score.
        sample_rate = min(row["sample_rate"] for row in rows)
        row_by_setting = {row["setting"]: row for row in rows if row["sample_rate"] == sample_rate}
        players = _build_players(shorten_clips(clips, player_count))
        for version in players["versions"]:
            setting = short_names.get(version["setting"], version["setting"])
            version |= {"row": row_by_setting.get(setting), "setting": setting}
        yield players | {
            "caption": selection.caption,
            "name": name,
            "file_seconds": rows[0]["seconds"],
            "sample_rate": sample_rate,
        }


def _build_players(clips: Sequence[Clip]) -> Row:
    """Return the audio, spectrograms and axis ticks of one file's `clips`.

    The clips share one gain and one colour scale, so that level differences are preserved.
    """
    rate = clips[0].sample_rate
    signals = [resample(clip.samples, clip.sample_rate, rate) for clip in clips]
    gain = _PLAYBACK_PEAK / max(float(np.abs(samples).max()) for samples in signals)
    signals = [gain * samples for samples in signals]
    spectrograms = figures.plot_spectrograms(signals, rate)
    seconds = len(signals[0]) / rate
    return {
        "seconds": seconds,
        "nyquist_khz": rate // 2000,
        "time_ticks": figures.compute_time_ticks(seconds),
        "frequency_ticks": figures.compute_frequency_ticks(rate),
        "versions": [
            {"setting": clip.setting, "spectrogram": jpeg, "wav": _encode_wav(samples, rate)}
            for clip, samples, jpeg in zip(clips, signals, spectrograms, strict=True)
        ],
    }


def _encode_wav(samples: Float32, sample_rate: int) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, sample_rate, "PCM_16", format="WAV")
    return buffer.getvalue()


def _hash_examples(examples: Sequence[Row]) -> str:
    """Return a digest of the names and audio, under which a browser stores this page's votes."""
    digest = hashlib.sha256()
    for example in examples:
        for version in example["versions"]:
            digest.update(ascii((example["name"], version["setting"])).encode() + version["wav"])
    return digest.hexdigest()


def _select_blind_test_defaults(
    result: ReportData, playable: Collection[str]
) -> tuple[str | None, str | None]:
    """Return the first compared pair of `playable` settings, else None (the original) and one."""
    pairs = [(row["setting"], row["against"]) for row in result.get("differences", [])]
    pairs += [(None, row["setting"]) for row in reversed(result["summary"])]
    return next((pair for pair in pairs if all(label in playable for label in pair)), (None, None))


def _build_file_table(result: ReportData) -> Row:
    """Return the data of the file table: for each band and setting, a row for each file.

    A row is the index of its name, then its values. Rows are in ascending order of the unrounded
    ESTOI, so that the first is the worst file even where the displayed values are equal.
    """
    all_columns = _EXTRA_COLUMNS | {key: (m.title, m.decimals) for key, m in METRICS.items()}
    columns = {key: column for key, column in all_columns.items() if key in result["files"][0]}
    names = dict.fromkeys(row["file"] for row in result["files"])
    name_indices = {name: index for index, name in enumerate(names)}
    bands = []
    for _, rows in sorted(metrics.group_files_by_band(result).items()):
        tables_by_setting: dict[str, list[list[float]]] = {row["setting"]: [] for row in rows}
        for row in sorted(rows, key=lambda row: (row["estoi"] is None, row["estoi"])):
            values = [row[key] and round(row[key], digits) for key, (_, digits) in columns.items()]
            tables_by_setting[row["setting"]].append([name_indices[row["file"]], *values])
        settings = [{"label": label, "rows": table} for label, table in tables_by_setting.items()]
        bands.append({"label": report_text.format_band(rows[0]), "settings": settings})
    return {
        "names": list(names),
        "columns": [
            {
                "key": key,
                "title": title,
                "decimals": decimals,
                "betterDirection": METRICS[key].better_direction if key in METRICS else None,
            }
            for key, (title, decimals) in columns.items()
        ],
        "bands": bands,
    }
