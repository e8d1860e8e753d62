"""Reading and writing of path arguments, where `-` is standard input or standard output."""

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from vqspeech.audio.probe import UNKNOWN_FORMAT_MESSAGE
from vqspeech.batch.file_types import FileType
from vqspeech.batch.overwrite_policy import check_output_file
from vqspeech.errors import VQSpeechError
from vqspeech.utils import atomic_files

STANDARD_STREAM = Path("-")
READ_BYTES = 1 << 17


def is_stream(path: Path) -> bool:
    """Return whether `path` is `-`, a pipe or a device."""
    return path == STANDARD_STREAM or atomic_files.is_stream(path)


def check_output(
    target: Path,
    force: bool,
    inputs: Iterable[Path | str | None],
    output_type: FileType | None = None,
) -> None:
    """Raise VQSpeechError if `target` is a terminal or an input, or fails `check_output_file`."""
    paths = ["/dev/stdin" if path == STANDARD_STREAM else path for path in inputs if path]
    if target != STANDARD_STREAM:
        check_output_file(target, force=force, inputs=paths, output_type=output_type)
    elif sys.stdout.isatty():
        raise VQSpeechError("standard output is a terminal; redirect it, or specify a file")
    else:
        atomic_files.check_not_an_input(atomic_files.STANDARD_OUTPUT, paths)


def read_chunks(source: Path) -> Iterator[bytes]:
    """Yield the bytes of the file or pipe `source`, each chunk as soon as it is available."""
    with open_source(source) as file, convert_read_errors(source):
        while chunk := file.read(READ_BYTES):
            yield chunk


def open_source(source: Path) -> FileIO:
    """Open `source` for unbuffered reading."""
    with convert_read_errors(source):
        return FileIO(0, closefd=False) if source == STANDARD_STREAM else FileIO(source)


@contextmanager
def convert_read_errors(source: Path) -> Iterator[None]:
    """Convert an OSError into a VQSpeechError that names `source`."""
    try:
        yield
    except OSError as error:
        if source == STANDARD_STREAM and error.errno == errno.EBADF:
            raise VQSpeechError(
                "standard input is closed; redirect it, or specify a file"
            ) from error
        raise VQSpeechError(f"{source}: cannot be read ({error.strerror})") from error


def append_raw_hint(message: str) -> str:
    """Return the error `message`, with a hint about --raw if it reports an unknown format."""
    if message.endswith(UNKNOWN_FORMAT_MESSAGE):
        return f"{message}; only `encode --raw RATE` reads headerless PCM"
    return message


def get_audio_target(target: Path) -> Path | BinaryIO:
    """Return the argument for `write_audio` that corresponds to `target`."""
    return sys.stdout.buffer if target == STANDARD_STREAM else target


def write_chunks(
    target: Path, chunks: Iterable[bytes], force: bool, *, durable: bool = False, size: int = 0
) -> None:
    """Write `chunks` to a file atomically, or to a pipe with a flush after each chunk.

    If `size` is not 0, the disk is first checked for that many free bytes. If `durable` is set, the
    file is synced to disk.
    """
    with _open_target(target, force, durable) as file:
        if size and not is_stream(target):
            atomic_files.check_free_space(file, size)
        for chunk in chunks:
            file.write(chunk)
            file.flush()


@contextmanager
def prefix_errors(source: Path) -> Iterator[None]:
    """Prefix the message of a VQSpeechError with `source`, unless it already names that path."""
    try:
        yield
    except VQSpeechError as error:
        if source == STANDARD_STREAM or str(source) in str(error):
            raise
        raise VQSpeechError(f"{source}: {error}") from error


@contextmanager
def _open_target(target: Path, force: bool, durable: bool) -> Iterator[BinaryIO]:
    if target == STANDARD_STREAM:
        yield sys.stdout.buffer
    else:
        with atomic_files.open_atomic_output(target, force=force, durable=durable) as file:
            yield file
