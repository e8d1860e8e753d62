"""Selection of excerpts from a corpus: a sample for estimates, and clips for the HTML report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio.recordings import Recording
from vqspeech.evaluation.alignment import find_loudest_span
from vqspeech.evaluation.metrics import ReportData, group_files_by_band
from vqspeech.evaluation.runner import Runner
from vqspeech.utils.progress import ignore_progress

# A player takes at most 0.5 MB at 16 kHz, with its spectrogram. These limits bound the page size.
EXCERPT_SECONDS = 10
MAX_PLAYERS = 32
MAX_VERSIONS = 15
_WORST_FILE_CAPTIONS = ("the worst", "second worst", "third worst")
_SAMPLE_FILE_COUNT, _SAMPLE_TOTAL_SECONDS = 8, 32


@dataclass(frozen=True)
class Clip:
    """An excerpt as decoded with the setting labelled `setting`, or the original if it is None."""

    setting: str | None
    samples: Float32
    sample_rate: int


# Maps a file name to that file's clips, with the original first.
ClipFactory = Callable[[str], Iterable[Clip]]


@dataclass(frozen=True)
class Selection:
    """A file to play. `settings` has the labels of the settings to include, or None for all."""

    file: str
    caption: str
    settings: frozenset[str] | None = None


def sample_excerpts(
    recordings: Sequence[Recording], sample_rate: int, runner: Runner
) -> list[Recording]:
    """Return the loudest excerpt of each of up to 8 evenly spaced `recordings`, 32 s in total."""
    count = min(len(recordings), _SAMPLE_FILE_COUNT)
    selected = [recordings[i] for i in np.linspace(0, len(recordings), count, False, dtype=int)]
    length = _SAMPLE_TOTAL_SECONDS * sample_rate // max(count, 1)
    read_excerpt = partial(_read_excerpt, length, sample_rate)
    return replace(runner, progress=ignore_progress).map_ignoring_errors("", read_excerpt, selected)


def _read_excerpt(length: int, sample_rate: int, recording: Recording) -> Recording:
    samples = recording.read(sample_rate)
    excerpt = samples[find_loudest_span(samples, length)].copy()
    return Recording(recording.name, (excerpt, sample_rate))


def select_examples(result: ReportData) -> list[Selection]:
    """Select the median file and the worst ones overall, then each setting's worst in each band.

    The median and the worst files include every setting. `MAX_PLAYERS` limits their number.
    """
    ranked = _rank_files(result)
    if len(ranked) < 2:
        return [Selection(file, "") for file in ranked]
    version_count = min(len({row["setting"] for row in result["files"]}), MAX_VERSIONS)
    median_index = len(ranked) // 2
    worst = ranked[: min(median_index, MAX_PLAYERS // (1 + version_count) - 1)]
    selections = [Selection(ranked[median_index], "typical")]
    selections += map(Selection, worst, _WORST_FILE_CAPTIONS)
    selected_files = {selection.file for selection in selections}
    return selections + [
        Selection(file, "the worst for these settings", frozenset(settings))
        for file, settings in _find_worst_files(result).items()
        if file not in selected_files
    ]


def _rank_files(result: ReportData) -> list[str]:
    """Return the files by ascending mean ESTOI over the summary's settings."""
    ranked_settings = {row["setting"] for row in result["summary"]}
    scores = defaultdict(list)
    for row in result["files"]:
        if row["estoi"] is not None and row["setting"] in ranked_settings:
            scores[row["file"]].append(row["estoi"])
    return sorted(scores, key=lambda file: fmean(scores[file]))


def _find_worst_files(result: ReportData) -> dict[str, set[str]]:
    """Map each file to the settings for which it has the lowest ESTOI of a band."""
    settings_by_file = defaultdict(set)
    for rows in group_files_by_band(result).values():
        worst_files: dict[str, str] = {}
        scored_rows = (row for row in rows if row["estoi"] is not None)
        for row in sorted(scored_rows, key=lambda row: row["estoi"]):
            worst_files.setdefault(row["setting"], row["file"])
        for setting, file in worst_files.items():
            settings_by_file[file].add(setting)
    return settings_by_file


def shorten_clips(clips: Sequence[Clip], player_count: int) -> list[Clip]:
    """Trim one file's `clips` so that `player_count` players fit the budget of `MAX_PLAYERS`."""
    if player_count <= MAX_PLAYERS:
        return list(clips)
    rate = clips[0].sample_rate
    span = find_loudest_span(clips[0].samples, EXCERPT_SECONDS * rate * MAX_PLAYERS // player_count)
    return [
        replace(clip, samples=clip.samples[rescale_span(span, rate, clip.sample_rate)])
        for clip in clips
    ]


def rescale_span(span: slice, input_rate: int, output_rate: int) -> slice:
    """Convert `span` from sample indices at `input_rate` to sample indices at `output_rate`."""
    return slice(span.start * output_rate // input_rate, span.stop * output_rate // input_rate)
