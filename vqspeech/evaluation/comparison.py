"""`compare`: pairing, alignment and scoring of recordings that any codec has processed."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from vqspeech.arrays import Float32
from vqspeech.audio import find_audio
from vqspeech.audio.recordings import Recording, Source, is_path
from vqspeech.batch.file_types import FILE_SUFFIX
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation.alignment import (
    MAX_DELAY_SECONDS,
    Alignment,
    align_recordings,
    find_loudest_span,
    slice_with_padding,
)
from vqspeech.evaluation.excerpts import EXCERPT_SECONDS, Clip
from vqspeech.evaluation.inputs import Transcripts, attach_transcripts, list_skipped_files
from vqspeech.evaluation.metrics import (
    ReportData,
    Row,
    group_by_band,
    select_scoring_rate,
    summarize_rows,
)
from vqspeech.evaluation.outputs import OutputFiles
from vqspeech.evaluation.report_text import build_conclusions
from vqspeech.evaluation.runner import Runner
from vqspeech.evaluation.scorer import RecordingScorer, select_metric_keys
from vqspeech.utils.atomic_files import StrPath
from vqspeech.utils.progress import Progress, ignore_progress

_SETTING_LABEL = "degraded"
_UNALIGNED_REASON = (
    f"the recordings match at no delay up to {MAX_DELAY_SECONDS} s, "
    "so they were scored without alignment"
)

# A reference recording and its degraded version.
RecordingPair = tuple[Recording, Recording]


def compare(
    reference: Source,
    degraded: Source,
    *,
    sample_rate: int | None = None,
    channel: int | None = None,
    pesq: bool = True,
    judges: bool = False,
    transcripts: Transcripts = None,
    json: StrPath | None = None,
    csv: StrPath | None = None,
    html: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ReportData:
    """Align `degraded` with `reference` and score it: two recordings, or two directories.

    A recording is a path, an array at `sample_rate`, or `(samples, rate)`. Files in directories
    are paired by relative path. `channel` selects one channel of `reference` only. The other
    options are those of `report`, and so are the result's `conclusions`, `summary`, `files` and
    `skipped`. Each file's `delay_ms`, `jumps` and `drift_percent` are the timing errors that the
    alignment removed.

    >>> compare("memo.wav", decode(data))["summary"][0]["estoi"]
    """
    metric_keys = select_metric_keys(pesq=pesq, neural=judges)
    skipped: list[Row] = []
    source_pairs = _pair_sources(reference, degraded, sample_rate, channel, skipped)
    originals, copies = zip(*source_pairs, strict=True)
    output_files = OutputFiles(json, csv, html, force)
    sources = [*(recording.source for recording in (*originals, *copies)), transcripts]
    output_files.check_paths([source for source in sources if is_path(source)])
    table_candidates = [row["file"] for row in skipped]
    references = attach_transcripts(originals, metric_keys, transcripts, table_candidates)
    pairs = {pair[0].name: pair for pair in zip(references, copies, strict=True)}
    runner = Runner(threads, scheduler, progress or ignore_progress)
    scores = runner.score_files(partial(_score_pair, metric_keys), list(pairs.items()), skipped)
    file_rows = [
        {"file": name, "degraded": pairs[name][1].name, "setting": _SETTING_LABEL} | row
        for name, row in scores
    ]
    summaries = [_summarize_band(rows) for rows in group_by_band(file_rows).values()]
    result: ReportData = {"summary": summaries, "files": file_rows, "skipped": skipped}
    result = {"conclusions": build_conclusions(result)} | result
    input_paths = [source for source in (reference, degraded) if is_path(source)]
    output_files.write_report(result, partial(_create_clips, pairs), {}, input_paths)
    return result


def _pair_sources(
    reference: Any, degraded: Any, sample_rate: int | None, channel: int | None, skipped: list[Row]
) -> list[RecordingPair]:
    sources = {"reference": reference, _SETTING_LABEL: degraded}
    for path in filter(is_path, sources.values()):
        if not os.path.exists(path):
            raise VQSpeechError(f"{path} does not exist: check the path")
    is_directory = [is_path(source) and os.path.isdir(source) for source in sources.values()]
    if all(is_directory):
        return [
            (Recording.from_source(original, channel=channel), Recording.from_source(copy))
            for original, copy in _pair_files(Path(reference), Path(degraded), skipped)
        ]
    if any(is_directory):
        raise VQSpeechError(
            "cannot compare a file with a directory: give two files or two directories"
        )
    original, copy = (
        Recording.from_source(source, "" if is_path(source) else name, sample_rate, each_channel)
        for (name, source), each_channel in zip(sources.items(), (channel, None), strict=True)
    )
    return [(original, copy)]


def _pair_files(reference: Path, degraded: Path, skipped: list[Row]) -> list[tuple[Path, Path]]:
    """Pair the files of two directories by relative path, and append the rest to `skipped`."""
    originals, copies = _index_directory(reference, skipped), _index_directory(degraded, skipped)
    matches = match_names(list(originals), list(copies))
    if not matches:
        raise VQSpeechError(
            f"no recording in {reference} has a counterpart in {degraded}: "
            "use the same file names and subdirectories in both"
        )
    for files, matched_names, other_directory in (
        (originals, set(matches), degraded),
        (copies, set(matches.values()), reference),
    ):
        skipped += (
            {"file": str(file), "reason": f"no counterpart in {other_directory}"}
            for name, file in files.items()
            if name not in matched_names
        )
    return [(file, copies[matches[name]]) for name, file in originals.items() if name in matches]


def _index_directory(directory: Path, skipped: list[Row]) -> dict[Path, Path]:
    """Return the audio files under `directory`, keyed by relative path."""
    corpus = find_audio(directory)
    skipped += list_skipped_files(corpus)
    return {Path(os.path.relpath(file, directory)): file for file in corpus.files}


def match_names(originals: Sequence[Path], copies: Sequence[Path]) -> dict[Path, Path]:
    """Map each of `originals` to its file among `copies`, if the match is unambiguous.

    The match for memo.wav is, in order of preference: that name plus a suffix, as memo.wav.flac;
    memo.wav itself; or memo with another suffix, if that stem is unique in both sequences.
    """
    stem_counts = Counter(map(_strip_suffix, originals))
    unmatched_stem_counts = stem_counts.copy()
    copies_by_stem: dict[Path, list[Path]] = defaultdict(list)
    for copy in copies:
        stem = _strip_suffix(copy)
        # Batch decoding names the output of memo.vqs as memo.vqs.wav if memo.wav would collide.
        if stem not in stem_counts and stem.suffix == FILE_SUFFIX:
            stem = _strip_suffix(stem)
        copies_by_stem[stem].append(copy)
    matches: dict[Path, Path] = {}
    unmatched_copies = set(copies)

    def match_if_unique(original: Path, candidates: Sequence[Path]) -> None:
        candidates = [copy for copy in candidates if copy in unmatched_copies]
        if len(candidates) > 1:
            candidates = [copy for copy in candidates if copy.suffix == original.suffix]
        if len(candidates) == 1 and original not in matches:
            matches[original] = candidates[0]
            unmatched_copies.remove(candidates[0])
            unmatched_stem_counts[_strip_suffix(original)] -= 1

    # Longest first, since memo.wav.flac belongs to memo.wav.mp3 unless that has another match.
    for original in sorted(originals, key=lambda path: -len(path.name)):
        if unmatched_stem_counts[original] == (not original.suffix):
            match_if_unique(original, copies_by_stem[original])
    for original in originals:
        match_if_unique(original, [original])
    for original in originals:
        stem = _strip_suffix(original)
        if stem_counts[stem] == len(copies_by_stem[stem]) == 1:
            match_if_unique(original, copies_by_stem[stem])
    return matches


def _strip_suffix(path: Path) -> Path:
    return path.with_suffix("")


def _read_aligned(
    reference: Float32, degraded: Recording, sample_rate: int
) -> tuple[Float32, Alignment | None]:
    """Return `degraded` at the length of `reference`, and its alignment if one was found."""
    samples = degraded.read(sample_rate)
    if alignment := align_recordings(reference, samples, sample_rate):
        return alignment.samples, alignment
    return slice_with_padding(samples, 0, len(reference)), None


def _score_pair(metric_keys: Collection[str], pair: RecordingPair) -> Row:
    rate = select_scoring_rate(recording.sample_rate for recording in pair)
    scorer = RecordingScorer(pair[0], metric_keys)
    reference = scorer.read_samples(rate)
    degraded, alignment = _read_aligned(reference, pair[1], rate)
    row = scorer.score(degraded, rate, rate)
    if alignment is None:
        row["not_available"]["delay_ms"] = _UNALIGNED_REASON
    return {
        "seconds": len(reference) / rate,
        "delay_ms": alignment and 1000 * alignment.delay / rate,
        "drift_percent": alignment and round(100 * alignment.drift, 4),
        "jumps": [
            {"at_seconds": round(position / rate, 2), "delay_change_ms": 1000 * change / rate}
            for position, change in (alignment.jumps if alignment else [])
        ],
    } | row


def _summarize_band(rows: Sequence[Row]) -> Row:
    delays = [row["delay_ms"] for row in rows if row["delay_ms"] is not None]
    fields: Row = {"setting": _SETTING_LABEL, "delay_ms": median(delays) if delays else None}
    return fields | summarize_rows(rows)


def _create_clips(pairs: Mapping[str, RecordingPair], name: str) -> Iterator[Clip]:
    """Yield the loudest excerpt of reference `name`, then the aligned degraded excerpt."""
    rate = select_scoring_rate(recording.sample_rate for recording in pairs[name])
    reference = pairs[name][0].read(rate)
    span = find_loudest_span(reference, EXCERPT_SECONDS * rate)
    yield Clip(None, reference[span], rate)
    yield Clip(_SETTING_LABEL, _read_aligned(reference, pairs[name][1], rate)[0][span], rate)
