"""The inputs of a report: recordings, as files or arrays, and their transcripts."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vqspeech.audio import (
    Corpus,
    find_audio,
)
from vqspeech.audio.file_list import (
    DELIMITERS,
    SAMPLE_ROW_COUNT,
    Lines,
    TextFormatError,
    describe_missing_file,
    find_path,
    read_lines,
    read_text,
    split_rows,
)
from vqspeech.audio.recordings import Recording, Source, is_path, is_samples_with_rate
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation.metrics import Row
from vqspeech.utils.atomic_files import StrPath

Sources = Source | Iterable[Source] | Mapping[str, Source]
Transcripts = StrPath | Mapping[str, str] | None

_TABLE_SUFFIXES = (".csv", ".tsv")
# In order of priority, in lower case and without spaces, hyphens or underscores.
_FILE_HEADINGS = ("path", "filepath", "file", "filename", "audio")
_TEXT_HEADINGS = ("transcript", "transcription", "text", "sentence")


@dataclass(frozen=True)
class ReportInputs:
    """The `recordings` to score, the `paths` given by the user, and the files `skipped` in them."""

    recordings: list[Recording]
    paths: list[StrPath]
    skipped: list[Row]

    @property
    def files(self) -> list[Path]:
        return [each.source for each in self.recordings if isinstance(each.source, Path)]


class _TableHeader(NamedTuple):
    """The position and layout of a transcript table's heading row."""

    line_number: int
    delimiter: str
    column_count: int
    file_column: int
    text_column: int


@dataclass
class _TranscriptIndex:
    """`texts` is keyed by `_make_key`. `unresolved` has a message for each unknown name."""

    texts: dict[str, str] = field(default_factory=dict)
    unresolved: list[str] = field(default_factory=list)


def collect_inputs(
    sources: Any, sample_rate: int | None, channel: int | None = None
) -> ReportInputs:
    """Return the recordings in `sources`: files first, then arrays, which are numbered from 1.

    If `sources` is a mapping, its keys name the recordings. `channel` selects one channel of each.
    """
    paths: list[StrPath] = []
    if isinstance(sources, Mapping):
        named_sources = [(str(name), source) for name, source in sources.items()]
    else:
        is_single = isinstance(sources, np.ndarray) or is_samples_with_rate(sources)
        source_list = [sources] if is_single else to_list(sources)
        paths = list(filter(is_path, source_list))
        arrays = (source for source in source_list if not is_path(source))
        named_sources = [(f"array {number}", array) for number, array in enumerate(arrays, 1)]
    named = [
        Recording.from_source(source, name, sample_rate, channel) for name, source in named_sources
    ]
    corpus = find_audio(paths) if paths or not named else Corpus(())
    recordings = [Recording.from_source(path, channel=channel) for path in corpus.files] + named
    return ReportInputs(recordings, paths, list_skipped_files(corpus))


def list_skipped_files(corpus: Corpus) -> list[Row]:
    """Return a `skipped` row for each file that `corpus` excluded."""
    return [{"file": str(path), "reason": reason} for path, reason in corpus.skipped]


def to_list(value: Any) -> list[Any]:
    """Return None as an empty list, an iterable as a list, and a scalar or string as one item."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def attach_transcripts(
    recordings: Sequence[Recording],
    metric_keys: Collection[str],
    transcripts: Transcripts,
    table_candidates: Iterable[StrPath],
) -> list[Recording]:
    """Return `recordings` with their transcripts, if `metric_keys` includes the word error rate.

    In order of priority, a transcript comes from `transcripts`, from a table among
    `table_candidates`, or from a text file in the recording's directory.
    """
    if "word_error_percent" not in metric_keys:
        if transcripts is not None:
            raise VQSpeechError(
                "transcripts are used only for the word error rate: add `judges=True`"
            )
        return list(recordings)
    recording_keys = {_make_key(recording.name) for recording in recordings}
    explicit_texts = (
        {} if transcripts is None else _load_explicit_transcripts(transcripts, recording_keys)
    )
    texts: dict[str, str] = {}
    for path in dict.fromkeys(map(Path, table_candidates)):
        is_explicit = is_path(transcripts) and _make_key(transcripts) == _make_key(path)
        if path.suffix.lower() in _TABLE_SUFFIXES and path.is_file() and not is_explicit:
            texts |= _load_discovered_table(path, recording_keys)
    read_chapters = cache(_read_librispeech_chapters)

    def find_transcript(recording: Recording) -> str | None:
        key, path = _make_key(recording.name), recording.source
        if (text := explicit_texts.get(key) or texts.get(key)) or not isinstance(path, Path):
            return text
        if (sidecar := path.with_suffix(".txt")).is_file():
            return _read_transcript(sidecar)
        return read_chapters(path.parent).get(path.stem)

    return [replace(recording, transcript=find_transcript(recording)) for recording in recordings]


def _load_explicit_transcripts(
    transcripts: StrPath | Mapping[str, str], recording_keys: set[str]
) -> dict[str, str]:
    """Return the transcripts that the caller supplied.

    An unknown name is an error while any recording lacks an entry, since it may be misspelt.
    Otherwise it cannot change a score, as in the manifest of a larger corpus, and is a warning.
    """
    index: _TranscriptIndex | None
    if isinstance(transcripts, Mapping):
        index = _index_mapping(transcripts, recording_keys)
    elif (index := _index_table(Path(transcripts), recording_keys)) is None:
        raise VQSpeechError(
            f"{transcripts}: no row has the headings `path` and `transcript`; add one"
        )
    if recording_keys.isdisjoint(index.texts):
        hint = next(iter(index.unresolved), "each needs its path and a non-empty transcript")
        raise VQSpeechError(f"the transcripts name none of the recordings: {hint}")
    if index.unresolved and not recording_keys <= index.texts.keys():
        raise VQSpeechError(index.unresolved[0])
    _warn_of_unresolved(index)
    return index.texts


def _load_discovered_table(path: Path, recording_keys: set[str]) -> dict[str, str]:
    """Return the transcripts in a discovered table. Errors only warn: it may be unrelated."""
    try:
        index = _index_table(path, recording_keys) or _TranscriptIndex()
    except VQSpeechError as error:
        warnings.warn(f"not used for transcripts: {error}", stacklevel=1)
        return {}
    _warn_of_unresolved(index)
    return index.texts


def _warn_of_unresolved(index: _TranscriptIndex) -> None:
    if count := len(index.unresolved):
        warnings.warn(f"{count} transcript(s) not used: {index.unresolved[0]}", stacklevel=1)


def _make_key(name: StrPath) -> str:
    return unicodedata.normalize("NFC", os.path.realpath(name))


def _resolve_name(name: str, directory: Path, recording_keys: set[str]) -> str | None:
    """Return the key for `name`, or None if it is neither a file nor a recording's name."""
    if path := find_path(name, directory):
        return _make_key(path)
    try:
        key = _make_key(name)
    except ValueError:
        # The name contains NUL, or a character that the file system's encoding lacks.
        return None
    return key if key in recording_keys else None


def _index_mapping(texts: Mapping[str, str], recording_keys: set[str]) -> _TranscriptIndex:
    index = _TranscriptIndex()
    for name, text in texts.items():
        if key := _resolve_name(str(name), Path(), recording_keys):
            index.texts[key] = text
        else:
            index.unresolved.append(f"transcripts: there is no recording {str(name)!r}")
    return index


def _index_table(path: Path, recording_keys: set[str]) -> _TranscriptIndex | None:
    """Return the transcripts in the table at `path`, or None if it lacks the headings."""
    try:
        lines = read_lines(path, "table")
    except TextFormatError as error:
        raise VQSpeechError(f"{path}: {error}") from None
    if not (header := _find_header(lines, path)):
        return None
    index = _TranscriptIndex()
    for line_number, name, text in _parse_entries(lines, header, path):
        if not (key := _resolve_name(name, path.parent, recording_keys)):
            index.unresolved.append(f"{path}, {describe_missing_file(line_number, name)}")
        elif text and index.texts.setdefault(key, text) != text:
            raise VQSpeechError(
                f"{path}, line {line_number}: {name!r} has a different transcript "
                "on an earlier line; keep only one"
            )
    return index


def _find_header(lines: Lines, path: Path) -> _TableHeader | None:
    """Return the first row with a file heading and a text heading. A title may precede it."""
    for line_number, line in islice(lines.items(), SAMPLE_ROW_COUNT):
        for delimiter in DELIMITERS:
            cells = split_rows({line_number: line}, delimiter, path)[line_number]
            headings = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
            file_columns, text_columns = (
                [headings.index(name) for name in names if name in headings]
                for names in (_FILE_HEADINGS, _TEXT_HEADINGS)
            )
            if file_columns and text_columns:
                column_count = _count_cells(cells)
                return _TableHeader(
                    line_number, delimiter, column_count, file_columns[0], text_columns[0]
                )
    return None


def _parse_entries(
    lines: Lines, header: _TableHeader, path: Path
) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, file name and transcript of each row below `header`."""
    body = {number: line for number, line in lines.items() if number > header.line_number}
    for line_number, cells in split_rows(body, header.delimiter, path).items():
        if (cell_count := _count_cells(cells)) <= header.column_count:
            cells += [""] * header.column_count
            yield line_number, cells[header.file_column], cells[header.text_column]
        elif header.column_count == 2 and not any("\n" in cell for cell in cells):
            # The transcript contains unquoted delimiters: it is the line without the file name.
            name = cells[0 if header.file_column == 0 else cell_count - 1]
            partition = str.partition if header.file_column == 0 else str.rpartition
            before, _, after = partition(body[line_number], name or header.delimiter)
            yield line_number, name, (before + after).strip(f'{header.delimiter}" ')
        else:
            raise VQSpeechError(
                f"{path}, line {line_number}: {cell_count} cells under {header.column_count} "
                f"headings; put double quotes around a cell that contains {header.delimiter!r}"
            )


def _count_cells(cells: Sequence[str]) -> int:
    """Return the number of cells, excluding trailing empty ones."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _read_librispeech_chapters(directory: Path) -> dict[str, str]:
    """Return the lines of `*.trans.txt` in `directory`: a recording's stem, then its words."""
    texts = map(_read_transcript, directory.glob("*.trans.txt"))
    return dict(line.partition(" ")[::2] for text in texts for line in text.splitlines())


def _read_transcript(path: Path) -> str:
    try:
        return read_text(path, "transcript")
    except TextFormatError as error:
        raise VQSpeechError(f"{path}: {error}") from None
