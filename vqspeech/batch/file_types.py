"""Detection of a file's type from its contents or its suffix."""

import os
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from vqspeech.audio.probe import AUDIO_SUFFIXES, resembles_recording
from vqspeech.audio.reader import find_open_error
from vqspeech.codebook import CODEBOOK_MAGIC
from vqspeech.container.constants import FILE_MAGIC

FILE_SUFFIX = ".vqs"
PACKET_SUFFIX = ".vqp"
CODEBOOK_SUFFIX = ".vqb"


class FileType(Enum):
    """The types of file that are protected from overwriting. Values appear in error messages."""

    RECORDING = "a recording"
    ENCODED = "encoded speech"
    PACKET = "a packet"
    CODEBOOK = "a codebook"


def detect_file_type(path: Path) -> FileType | None:
    """Return the type of the file at `path`, or None if it is missing, empty or of no known type.

    The suffix is the fallback, because a damaged file may still be recoverable.
    """
    if not path.is_file() or not path.stat().st_size:
        return None
    if is_packet_file(path):
        return FileType.PACKET
    if _has_magic(path, CODEBOOK_MAGIC):
        return FileType.CODEBOOK
    if _has_magic(path, FILE_MAGIC):
        return FileType.ENCODED
    if resembles_recording(path) or is_audio_file(path):
        return FileType.RECORDING
    return {FILE_SUFFIX: FileType.ENCODED, CODEBOOK_SUFFIX: FileType.CODEBOOK}.get(
        path.suffix.lower()
    )


def is_audio_file(path: Path) -> bool:
    """Return whether `path` can be opened as audio or has an audio suffix.

    The suffix counts so that an unreadable recording is reported instead of skipped.
    """
    return _has_suffix(path, AUDIO_SUFFIXES) or find_open_error(path) is None


def is_encoded_file(path: Path) -> bool:
    """Return whether `path` has the .vqs suffix or starts with the .vqs magic bytes."""
    return _has_suffix(path, (FILE_SUFFIX,)) or (
        not is_packet_file(path) and _has_magic(path, FILE_MAGIC)
    )


def is_codebook_file(path: Path) -> bool:
    """Return whether `path` has the .vqb suffix or starts with the .vqb magic bytes."""
    return _has_suffix(path, (CODEBOOK_SUFFIX,)) or _has_magic(path, CODEBOOK_MAGIC)


def is_packet_file(path: Path) -> bool:
    """Return whether `path` has the .vqp suffix. Packets have no magic bytes."""
    return _has_suffix(path, (PACKET_SUFFIX,))


def _has_suffix(path: Path, suffixes: Sequence[str]) -> bool:
    # macOS creates a hidden "._name.wav" metadata file for each file that it copies.
    return path.suffix.lower() in suffixes and not path.name.startswith(".")


def _has_magic(path: Path, magic: bytes) -> bool:
    try:
        # Opening a named pipe would block indefinitely.
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return file.read(len(magic)) == magic
    except OSError:
        return False
