"""A directory that stores one message, with one file per packet.

File systems cannot replace several files atomically. A new message is therefore written to a hidden
subdirectory whose name records the state of the replacement, so that one complete message is
readable at every step.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vqspeech.batch.file_types import PACKET_SUFFIX, is_encoded_file, is_packet_file
from vqspeech.batch.overwrite_policy import check_output_directory, create_directory
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import (
    HIDDEN_PREFIX,
    commit_lock,
    create_locked_file,
    remove_stale_files,
    sync_directory,
    sync_file,
)
from vqspeech.utils.directories import walk_files

# This is far above the largest packet size, and limits the cost of reading a file of another type.
MAX_PACKET_FILE_BYTES = 1 << 20

_LOCK_FILE_NAME = f"{HIDDEN_PREFIX}packets.part"
# The new message is being written, and the old one is still current.
_WRITING_DIRECTORY = f"{HIDDEN_PREFIX}writing"
# The new message is complete and current, and the old one is being deleted.
_READY_DIRECTORY = f"{HIDDEN_PREFIX}ready"
# The old message is deleted, and the new one is being moved to the parent directory.
_MOVING_DIRECTORY = f"{HIDDEN_PREFIX}moving"


def check_packet_directory(directory: Path, *, force: bool) -> None:
    """Raise VQSpeechError if `directory` is a file, or contains packets and `force` is not set."""
    check_output_directory(directory)
    if not force and directory.is_dir() and list_packet_files(directory):
        raise VQSpeechError(
            f"{directory} already contains packets; use `force=True` to replace them"
        )


def write_packets(directory: Path, packets: Iterable[bytes], *, force: bool) -> int:
    """Write `packets` as numbered files in `directory`, and return the packet count.

    All existing packets are removed, because those of a longer message would mix with the new ones.
    """
    check_output_directory(directory)
    try:
        with _lock_directory(directory):
            _resolve_pending_replacement(directory)
            check_packet_directory(directory, force=force)
            is_replacing = bool(list_packet_files(directory))
            packet_list = list(packets)
            with commit_lock:
                try:
                    _stage_packets(directory, packet_list, durable=is_replacing)
                    _resolve_pending_replacement(directory)
                except BaseException:
                    _resolve_pending_replacement(directory)
                    raise
    except OSError as error:
        raise VQSpeechError(f"cannot write to {directory}: {error.strerror}") from error
    return len(packet_list)


def list_packet_files(directory: Path) -> list[Path]:
    """Return the packet files of the current message in `directory`, even after a crash."""
    if (directory / _READY_DIRECTORY).is_dir():
        return _list_directory_packets(directory / _READY_DIRECTORY)
    moving = (
        _list_directory_packets(directory / _MOVING_DIRECTORY)
        if (directory / _MOVING_DIRECTORY).is_dir()
        else []
    )
    return _list_directory_packets(directory) + moving


def contains_packets(path: Path) -> bool:
    """Return whether `path` is a packet file, or a directory that directly contains one."""
    return bool(list_packet_files(path)) if path.is_dir() else path.suffix.lower() == PACKET_SUFFIX


def find_unrelated_encoded_file(paths: Sequence[Path]) -> Path | None:
    """Return the first .vqs file or nested packet file under `paths`, or None."""
    for directory in filter(Path.is_dir, paths):
        with suppress(VQSpeechError):
            for file in walk_files(directory, skip_visited=True):
                nested_packet = is_packet_file(file) and file.parent not in paths
                if nested_packet or is_encoded_file(file):
                    return file
    return None


def find_packet_files(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by its packet files.

    A directory without .vqp files contributes all of its non-hidden files.
    """
    files = []
    for path in paths:
        if path.is_dir():
            visible = (file for file in path.iterdir() if not file.name.startswith("."))
            files += list_packet_files(path) or sorted(filter(Path.is_file, visible))
        else:
            files.append(path)
    return files


def read_packet(path: Path) -> bytes:
    """Return the contents of the file at `path`, up to MAX_PACKET_FILE_BYTES."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_PACKET_FILE_BYTES)
    except OSError as error:
        raise VQSpeechError(f"{path}: cannot be read ({error.strerror})") from error


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. On exit, remove it if it was created here and is empty."""
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    create_directory(directory)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, created_directories)
        remove_stale_files(directory)
        try:
            stack.enter_context(create_locked_file(directory / _LOCK_FILE_NAME))
        except FileExistsError:
            raise VQSpeechError(
                f"another run is writing packets to {directory}, and holds {_LOCK_FILE_NAME} "
                "there; use one directory per message, or remove that file if no run is active"
            ) from None
        yield


def _remove_if_empty(directories: Iterable[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def _stage_packets(directory: Path, packets: Sequence[bytes], *, durable: bool) -> None:
    staging = directory / _WRITING_DIRECTORY
    staging.mkdir()
    for index, packet in enumerate(packets):
        with open(staging / f"{index:05}{PACKET_SUFFIX}", "xb") as file:
            file.write(packet)
            if durable:
                sync_file(file)
    sync_directory(staging)
    staging.rename(directory / _READY_DIRECTORY)
    sync_directory(directory)


def _resolve_pending_replacement(directory: Path) -> None:
    """Roll back an incompletely staged message, or finish installing a completely staged one."""
    shutil.rmtree(directory / _WRITING_DIRECTORY, ignore_errors=True)
    ready, moving = directory / _READY_DIRECTORY, directory / _MOVING_DIRECTORY
    if ready.is_dir():
        for file in _list_directory_packets(directory):
            file.unlink(missing_ok=True)
        ready.rename(moving)
    if moving.is_dir():
        for file in _list_directory_packets(moving):
            file.replace(directory / file.name)
        shutil.rmtree(moving)


def _list_directory_packets(directory: Path) -> list[Path]:
    return sorted(
        file for file in directory.iterdir() if is_packet_file(file) and not file.is_dir()
    )
