"""Discovery of the recordings among files, directories and file lists."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vqspeech.audio.file_list import LIST_SUFFIXES, NotAFileList, read_file_list
from vqspeech.audio.probe import resembles_recording
from vqspeech.audio.reader import find_open_error
from vqspeech.audio.recordings import (
    Recording,
    Source,
    find_source_rate,
    is_path,
    partition_sources,
)
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import StrPath
from vqspeech.utils.directories import walk_files

MAX_SKIP_WARNINGS = 10


@dataclass(frozen=True)
class Corpus:
    """The recordings that a search found.

    `skipped` holds each other file with the reason. `unreadable` holds the skipped files that
    appear to be recordings, and that therefore caused a warning. `in_memory` holds the recordings
    that were passed as arrays.
    """

    files: tuple[Path, ...]
    skipped: tuple[tuple[Path, str], ...] = ()
    unreadable: frozenset[Path] = frozenset()
    in_memory: tuple[Recording, ...] = ()

    def find_source_rate(self) -> int:
        """Return the first sample rate above 8 kHz, or 8 kHz if there is none."""
        return find_source_rate(chain(map(Recording.from_source, self.files), self.in_memory))


class _Candidate(NamedTuple):
    path: Path
    open_error: str | None
    is_from_directory: bool = False


def build_corpus(
    sources: Source | Iterable[Source], sample_rate: int | None = None, channel: int | None = None
) -> Corpus:
    """Run `find_audio` on the paths in `sources`, and add the arrays among them.

    An array is either in a (samples, rate) pair or at `sample_rate`. It is reduced to its
    `channel`, or else downmixed.
    """
    paths, recordings = partition_sources(sources, sample_rate, channel)
    if sample_rate is not None and not recordings:
        raise VQSpeechError(
            "sample_rate applies only to arrays, and there are none: "
            "the codebook's sample rate is set by the config"
        )
    corpus = find_audio(paths) if paths or not recordings else Corpus(())
    return replace(corpus, in_memory=tuple(recordings))


def find_audio(paths: StrPath | Iterable[StrPath]) -> Corpus:
    """Return the recordings in `paths`: files, directories (searched recursively) and file lists.

    Each recording appears once, in an order that is independent of the order of `paths`. A file
    that appears to be a recording but cannot be read is skipped with a warning.
    """
    input_paths = _check_paths(paths)
    candidates_by_real_path: dict[str, _Candidate] = {}
    for path in input_paths:
        for candidate in _iterate_candidates(path):
            candidates_by_real_path.setdefault(os.path.realpath(candidate.path), candidate)
    candidates = [candidates_by_real_path[key] for key in sorted(candidates_by_real_path)]
    files = tuple(path for path, error, _ in candidates if error is None)
    skipped = tuple((path, error) for path, error, _ in candidates if error is not None)
    if not files:
        if len(skipped) == 1:
            raise VQSpeechError("found no audio: {}: {}".format(*skipped[0]))
        location = input_paths[0] if len(input_paths) == 1 else f"{len(input_paths)} paths"
        raise VQSpeechError(
            f"found no audio in {location} ({len(skipped)} other files); "
            "pass recordings, directories of recordings or a file list"
        )
    unreadable = frozenset(candidate.path for candidate in candidates if _needs_warning(candidate))
    warn_of_skipped_files([(path, reason) for path, reason in skipped if path in unreadable])
    return Corpus(files, skipped, unreadable)


def expand_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Return the files in `paths`, in the given order and with duplicates.

    A file is omitted only if it was found in a directory and does not appear to be a recording.
    """
    files = []
    for path in _check_paths(paths):
        expanded_files = [
            file
            for file, open_error, is_from_directory in _iterate_candidates(path)
            if not (open_error and is_from_directory) or resembles_recording(file)
        ]
        if not expanded_files:
            raise VQSpeechError(f"found no audio in {path}; pass a directory of recordings")
        files += expanded_files
    return files


def warn_of_skipped_files(reasons: Sequence[tuple[StrPath, str]]) -> None:
    """Warn of the first `MAX_SKIP_WARNINGS` (path, reason) pairs, then of the count of the rest."""
    for path, reason in reasons[:MAX_SKIP_WARNINGS]:
        reason = reason.removeprefix(str(Path(path).absolute())).lstrip(": ")
        warnings.warn(f"skipped {path}: {reason}", stacklevel=3)
    if remaining_count := len(reasons[MAX_SKIP_WARNINGS:]):
        warnings.warn(f"skipped {remaining_count} more that cannot be read", stacklevel=3)


def _check_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    path_list = (
        list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    )
    for path in path_list:
        if not is_path(path):
            raise VQSpeechError(f"expected paths to recordings, not {type(path).__name__}")
    return list(map(Path, path_list))


def _needs_warning(candidate: _Candidate) -> bool:
    """Return whether `candidate` is skipped and appears to be a recording or a file list."""
    is_list = not candidate.is_from_directory and candidate.path.suffix.lower() in LIST_SUFFIXES
    return candidate.open_error is not None and (is_list or resembles_recording(candidate.path))


def _iterate_candidates(path: Path, *, is_list_entry: bool = False) -> Iterator[_Candidate]:
    """Yield `path`, or the files in it if it is a directory or a file list. Lists do not nest."""
    if os.path.isdir(path):
        for file in walk_files(path, skip_visited=True):
            yield _Candidate(file, find_open_error(file), is_from_directory=True)
        return
    if not os.path.exists(path):
        raise VQSpeechError(f"{path}: no such file or directory; check the name")
    has_list_suffix = not is_list_entry and path.suffix.lower() in LIST_SUFFIXES
    open_error = None if has_list_suffix else find_open_error(path)
    if is_list_entry or not (has_list_suffix or open_error):
        yield _Candidate(path, open_error)
        return
    try:
        entries = read_file_list(path)
    except NotAFileList as error:
        yield _Candidate(path, open_error or str(error))
        return
    for entry in entries:
        yield from _iterate_candidates(entry, is_list_entry=True)
