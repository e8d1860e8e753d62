"""Batch conversion of a directory tree to an output tree with the same structure.

The output of memo.wav has the short name memo.vqs, or the long name memo.wav.vqs if another input,
such as memo.mp3, has the same stem. An existing output keeps its name when inputs are added or
removed, because a new name would create a duplicate.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from vqspeech.audio.probe import resembles_recording
from vqspeech.audio.reader import find_open_error
from vqspeech.batch.file_types import FILE_SUFFIX, is_audio_file, is_encoded_file, is_packet_file
from vqspeech.batch.overwrite_policy import check_output_directory, create_directory
from vqspeech.errors import VQSpeechError
from vqspeech.utils.directories import walk_files
from vqspeech.utils.threads import map_ordered, resolve_thread_count


class ConversionOutcome(Enum):
    """The result of a batch conversion for one input that did not fail."""

    CONVERTED = auto()
    # The output was replaced because the settings have changed.
    RECONVERTED = auto()
    UP_TO_DATE = auto()
    # The output was kept because it has been edited.
    MODIFIED = auto()
    # The output was kept because it resembles its source, although its settings are unknown.
    UNVERIFIED = auto()


# Called as (source, target, threads).
FileConverter = Callable[[Path, Path, int], ConversionOutcome]


@dataclass(frozen=True)
class ConversionPlan:
    """The inputs of a batch conversion.

    `pairs` contains (source, target) paths, and `errors` a message for each input that cannot be
    converted. `skipped_count` is the number of files that are not inputs.
    """

    pairs: tuple[tuple[Path, Path], ...]
    errors: tuple[str, ...]
    skipped_count: int

    def __len__(self) -> int:
        return len(self.pairs) + len(self.errors)


def plan_encoding(source: Path, target: Path, suffix: str = FILE_SUFFIX) -> ConversionPlan:
    """Plan a file with `suffix` under `target` for each recording under `source`."""
    files = _list_input_files(source, target, is_audio_file)
    plan = _create_plan(files, source, target, suffix, is_audio_file)
    # These get no output name, so memo.dss does not compete with its conversion, memo.wav.
    unsupported = tuple(
        f"{file}: not encoded: {find_open_error(file)}"
        for file in files
        if resembles_recording(file) and not is_audio_file(file)
    )
    plan = ConversionPlan(
        plan.pairs, plan.errors + unsupported, plan.skipped_count - len(unsupported)
    )
    if not plan:
        raise VQSpeechError(f"found no audio in {source}; specify a directory of recordings")
    return plan


def plan_decoding(source: Path, target: Path, suffix: str) -> ConversionPlan:
    """Plan an audio file with `suffix` under `target` for each .vqs file under `source`."""
    files = _list_input_files(source, target, is_encoded_file)
    candidates = [file for file in files if not is_packet_file(file)]
    plan = _create_plan(candidates, source, target, suffix, is_encoded_file)
    packet_errors = tuple(
        f"{directory} contains packets, which batch decoding skips; "
        "decode them separately with `decode_packets()`"
        for directory in dict.fromkeys(file.parent for file in filter(is_packet_file, files))
    )
    if not plan and not packet_errors:
        raise VQSpeechError(
            f"found no encoded files in {source}; for packets, use `decode_packets()`"
        )
    return ConversionPlan(plan.pairs, plan.errors + packet_errors, plan.skipped_count)


def convert_files(
    plan: ConversionPlan, convert: FileConverter, threads: int | None
) -> Iterator[ConversionOutcome | str]:
    """Run `convert` on each pair, and yield each input's outcome or error message."""
    thread_count = resolve_thread_count(threads)
    # A short file has too few segments to occupy every thread, so files run in parallel.
    threads_per_file = max(1, thread_count // max(1, len(plan.pairs)))

    def convert_pair(pair: tuple[Path, Path]) -> ConversionOutcome | str:
        source, target = pair
        try:
            create_directory(target.parent)
            return convert(source, target, threads_per_file)
        except VQSpeechError as error:
            return str(error) if str(source) in str(error) else f"{source}: {error}"

    yield from plan.errors
    yield from map_ordered(convert_pair, plan.pairs, thread_count)


def _list_input_files(source: Path, target: Path, is_input: Callable[[Path], bool]) -> list[Path]:
    """Return the files under `source`, excluding those under `target` if it is a subdirectory."""
    check_output_directory(target)
    files = list(walk_files(source))
    real_target = _resolve_path(target)
    if _resolve_path(source).is_relative_to(real_target):
        return files
    parents = {file.parent for file in files}
    output_directories = {
        directory for directory in parents if _resolve_path(directory).is_relative_to(real_target)
    }
    if skipped_input := next(
        (file for file in files if file.parent in output_directories and is_input(file)), None
    ):
        warnings.warn(
            f"{target} is the output, so the files in it are not read, such as {skipped_input}",
            stacklevel=1,
        )
    return [file for file in files if file.parent not in output_directories]


def _create_plan(
    files: list[Path], source: Path, target: Path, suffix: str, is_input: Callable[[Path], bool]
) -> ConversionPlan:
    mirrored_paths = {file: target / file.relative_to(source) for file in files if is_input(file)}
    outputs, errors = assign_output_paths(mirrored_paths, suffix)
    # If `source` is also `target`, a symbolic link can produce the same pair twice.
    pairs: dict[tuple[Path, Path], tuple[Path, Path]] = {}
    for file, output in outputs.items():
        pairs.setdefault((_resolve_path(file), _resolve_path(output)), (file, output))
    return ConversionPlan(
        tuple(pairs.values()), tuple(errors.values()), len(files) - len(mirrored_paths)
    )


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def assign_output_paths(
    mirrored_paths: Mapping[Path, Path], suffix: str
) -> tuple[dict[Path, Path], dict[Path, str]]:
    """Return the output path of each input, and an error message for each input that has none.

    `mirrored_paths` maps each input to the path with the same file name in the output tree.
    """
    short_paths = {
        file: path.with_name(path.stem + suffix) for file, path in mirrored_paths.items()
    }
    long_paths = {file: path.with_name(path.name + suffix) for file, path in mirrored_paths.items()}
    files_by_short_path = _group_by_output(mirrored_paths, short_paths.__getitem__)
    outputs: dict[Path, Path] = {}
    errors: dict[Path, str] = {}
    for files in files_by_short_path.values():
        if len(files) == 1:
            (file,) = files
            # If memo.wav.mp3 exists, memo.wav.vqs is its output and not that of memo.wav.
            is_long_path_taken = _casefold_path(long_paths[file]) in files_by_short_path
            if is_long_path_taken or not os.path.exists(long_paths[file]):
                outputs[file] = short_paths[file]
                continue
        if ambiguous := _find_ambiguous_output(files, short_paths, long_paths):
            errors |= dict.fromkeys(files, _format_ambiguity_error(ambiguous, files, long_paths))
        else:
            outputs |= {file: long_paths[file] for file in files}
    for files in _group_by_output(outputs, outputs.__getitem__).values():
        if len(files) > 1:
            reason = (
                f"{_join_names(files, 'and')} would share {outputs[files[0]]}; rename one of them"
            )
            errors |= dict.fromkeys(files, reason)
    return {file: output for file, output in outputs.items() if file not in errors}, errors


def _find_ambiguous_output(
    files: list[Path], short_paths: Mapping[Path, Path], long_paths: Mapping[Path, Path]
) -> Path | None:
    """Return an existing output that has the short name of `files`, which need long names."""
    expected_outputs = {long_paths[file] for file in files}
    # An input with no suffix has equal short and long names, which is unambiguous only if the
    # outputs of all `files` exist.
    all_exist = all(map(os.path.exists, expected_outputs))
    for file in files:
        if os.path.exists(short_paths[file]) and not (
            all_exist and short_paths[file] in expected_outputs
        ):
            return short_paths[file]
    return None


def _format_ambiguity_error(
    output: Path, files: list[Path], long_paths: Mapping[Path, Path]
) -> str:
    if len(files) == 1:
        return (
            f"{output} and {long_paths[files[0]]} may both come from {files[0]}; remove one of them"
        )
    names = [long_paths[file].name for file in files if long_paths[file] != output]
    return (
        f"{output} may come from {_join_names(files, 'or')}; "
        f"rename it to {_join_names(names, 'or')}, or remove it"
    )


def _group_by_output(
    files: Iterable[Path], get_output: Callable[[Path], Path]
) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[_casefold_path(get_output(file))].append(file)
    return groups


def _casefold_path(path: Path) -> str:
    # The output tree may be on, or be copied to, a case-insensitive file system.
    return str(path).casefold()


def _join_names(names: Iterable[object], conjunction: str) -> str:
    return f" {conjunction} ".join(map(str, names))
