"""Parsing of file lists and transcript tables, as editors, shells and spreadsheets save them."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

from vqspeech.audio.probe import AUDIO_SUFFIXES
from vqspeech.errors import VQSpeechError

# Enough for half a million long paths.
MAX_TEXT_BYTES = 1 << 26
DELIMITERS = "\t;,"
# The rows used to detect the delimiter and columns, which avoids a file lookup for every cell.
SAMPLE_ROW_COUNT = 100
# Bounds the search for a closing quote.
_MAX_CONTINUATION_LINES = 100
_FILE_SUFFIX = re.compile(r"\w\.[a-z0-9][a-z]\w{0,2}$", re.IGNORECASE)

# Both are keyed by line number, from 1.
Lines = dict[int, str]
Rows = dict[int, list[str]]

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
MAX_LINE_CHARACTERS = 1 << 16
# The first separator never occurs in text, so it treats each line as one cell. It wins ties.
_SEPARATORS = f"\x1f{DELIMITERS}"
# The headings accepted above a single column. Any other could be a misspelled directory name.
_HEADING = re.compile(r"(\w+[ _])?(file|path|name|file ?name|file ?path)s?|sep=.?", re.IGNORECASE)


class TextFormatError(VQSpeechError):
    """The file is not UTF-8 text of at most `MAX_TEXT_BYTES`. The message omits the path."""


def read_text(path: Path, description: str) -> str:
    """Return the content of a UTF-8 file. Error messages refer to it as `description`."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise TextFormatError(
                f"the {description} must be a file of at most {MAX_TEXT_BYTES >> 20} MB"
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TextFormatError(f"not UTF-8 text; save the {description} as UTF-8") from error
    except OSError as error:
        raise VQSpeechError(f"{path}: cannot be read ({error.strerror})") from error


def read_lines(path: Path, description: str) -> Lines:
    """Return the lines of the table at `path`, without empty rows and comments."""
    return {
        line_number: line
        for line_number, line in enumerate(read_text(path, description).split("\n"), start=1)
        if line.strip(f'{DELIMITERS}" ') and not _is_comment(line.strip(), path.parent)
    }


def split_rows(lines: Lines, delimiter: str, path: Path) -> Rows:
    """Return the cells of each row, without surrounding whitespace. `path` is the table's.

    A quoted cell may span lines, but never a line that names a file. If the quote does not
    close before such a line, it is literal text, so it cannot consume the following rows.
    """
    line_numbers, texts = list(lines), list(lines.values())
    rows: Rows = {}
    index = 0
    while index < len(texts):
        continuation = takewhile(
            lambda line: not _contains_file_name(line, path.parent),
            texts[index + 1 : index + 1 + _MAX_CONTINUATION_LINES],
        )
        try:
            cells, line_count = _parse_row(texts[index], continuation, delimiter)
        except csv.Error as error:
            raise VQSpeechError(f"{path}, line {line_numbers[index]}: {error}") from None
        rows[line_numbers[index]] = [cell.strip() for cell in cells]
        index += line_count
    return rows


def find_path(name: str, directory: Path, *, allow_directory: bool = False) -> Path | None:
    """Return the existing path for `name`, relative to `directory` or the working directory.

    `name` is tried as written, then with forward slashes, then in Unicode forms NFC and NFD.
    """
    posix_name = name.replace("\\", "/")
    spellings = (
        name,
        posix_name,
        *(unicodedata.normalize(form, posix_name) for form in ("NFC", "NFD")),
    )
    for spelling in filter(None, dict.fromkeys(spellings)):
        for base in (directory, Path()):
            candidate = base / os.path.expanduser(spelling)
            if os.path.isfile(candidate) or (allow_directory and os.path.isdir(candidate)):
                return candidate
    return None


def describe_missing_file(line_number: int, name: str) -> str:
    cause = f"there is no {name[:200]!r}" if name else "the column of files is empty"
    return f"line {line_number}: {cause}; correct the line, or put # before it"


def _parse_row(line: str, continuation: Iterator[str], delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the row that starts with `line`, and the number of lines in it."""
    is_unclosed = False

    def iterate_lines() -> Iterator[str]:
        nonlocal is_unclosed
        yield from (f"{text}\n" for text in chain([line], continuation))
        # The reader requests a further line only from within a quoted cell.
        is_unclosed = True

    reader = csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True)
    cells = next(reader)
    if is_unclosed:
        return [cell.strip('" ') for cell in line.split(delimiter)], 1
    return cells, reader.line_num


def _split_unquoted(line: str) -> list[str]:
    """Return the text between any two delimiters, for use before the row is parsed."""
    return [cell.strip('" ') for cell in re.split(f"[{DELIMITERS}]", line)]


def _contains_file_name(line: str, directory: Path) -> bool:
    cells = _split_unquoted(line)
    return any(_FILE_SUFFIX.search(cell) or find_path(cell, directory) for cell in cells)


def _is_comment(line: str, directory: Path) -> bool:
    return line.startswith("#") and not any(
        find_path(name, directory) for name in (line, _split_unquoted(line)[0])
    )


class NotAFileList(VQSpeechError):
    """The file lists no existing path, as with a README among the recordings."""


def read_file_list(path: Path) -> list[Path]:
    """Return the paths in a UTF-8 list: one per line, or in one column of a table.

    A relative path is resolved against the list's directory, then the working directory. Headings
    and comments are skipped. Any other line that names no existing path is an error.
    """
    try:
        lines = {
            line_number: line[:MAX_LINE_CHARACTERS]
            for line_number, line in read_lines(path, "list").items()
        }
    except TextFormatError as error:
        raise NotAFileList(str(error)) from error
    sample_lines = dict(islice(lines.items(), SAMPLE_ROW_COUNT))
    path_counts = {
        candidate: _count_paths_by_column(split_rows(sample_lines, candidate, path), path.parent)
        for candidate in _SEPARATORS
    }
    separator = max(
        path_counts, key=lambda candidate: max(path_counts[candidate].values(), default=0)
    )
    if not path_counts[separator]:
        raise NotAFileList(_describe_invalid_list(lines))
    rows = split_rows(lines, separator, path)
    column = _find_file_column(rows, set(path_counts[separator]), path)
    # A table's first multi-cell row may be a heading row, and title lines may precede it.
    last_heading_line = next(
        (line_number for line_number, row in rows.items() if not _has_single_cell(row)), 0
    )

    entries: list[Path] = []
    for line_number, row in rows.items():
        name = row[column] if column < len(row) else ""
        if entry := find_path(name, path.parent, allow_directory=_has_single_cell(row)):
            entries.append(entry)
        elif (
            entries
            or _has_audio_suffix(name)
            or not (line_number <= last_heading_line or _HEADING.fullmatch(name))
        ):
            raise VQSpeechError(f"{path}, {describe_missing_file(line_number, name)}")
    return entries


def _count_paths_by_column(rows: Rows, directory: Path) -> Counter[int]:
    """Return the number of existing paths in each column of `rows`."""
    return Counter(
        column
        for row in rows.values()
        for column, name in enumerate(row)
        if find_path(name, directory, allow_directory=_has_single_cell(row))
    )


def _find_file_column(rows: Rows, existing_columns: set[int], path: Path) -> int:
    """Return the only column with audio file names, or else the only one in `existing_columns`."""
    counts = Counter(
        column
        for row in rows.values()
        for column, name in enumerate(row)
        if _has_audio_suffix(name)
    )
    # A transcript occasionally ends in an audio suffix, as in "example.com.au".
    audio_columns = {
        column for column, count in counts.items() if 2 * count >= max(counts.values())
    }
    first_column, *other_columns = sorted(audio_columns or existing_columns)
    if other_columns:
        raise VQSpeechError(
            f"{path} is ambiguous: columns {first_column + 1} and {other_columns[0] + 1} "
            "both name files; keep only one of them"
        )
    return first_column


def _describe_invalid_list(lines: dict[int, str]) -> str:
    messages = (
        describe_missing_file(line_number, line.strip())
        for line_number, line in lines.items()
        if _has_audio_suffix(line.strip())
    )
    return next(messages, "neither audio nor a list of existing files")


def _has_single_cell(row: list[str]) -> bool:
    """Return whether `row` has at most one non-empty cell.

    Only such a row may name a directory: beside other cells, the name would be a speaker label.
    """
    return sum(map(bool, row)) <= 1


def _has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)
