"""Backups of overwritten codebooks, since a coded file decodes only with its own codebook."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path

from vqspeech.codebook.vqb import CODEBOOK_MAGIC
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import StrPath, copy_permissions, open_atomic_output

# Enough hexadecimal digits of an identity to be unique in a directory, and few enough to type.
_IDENTITY_DIGITS = 8


def save_with_backup(
    path: StrPath, data: bytes, *, force: bool, compute_identity: Callable[[bytes], bytes]
) -> None:
    """Write the codebook `data` to `path` atomically, after backing up a different one there.

    `compute_identity` returns the identity of a codebook from its file's bytes.
    """
    with open_atomic_output(path, force=force, durable=True) as file:
        file.write(data)
        file.flush()
        previous_data = _read_codebook_bytes(path) if force else None
        if previous_data is None or previous_data == data:
            return
        backup_path = _write_backup(_resolve_symlink(path), previous_data, compute_identity)
    warnings.warn(
        f"the earlier {path} is kept as {backup_path}; files encoded with it need it to decode",
        stacklevel=3,
    )


def list_backup_paths(path: StrPath) -> list[Path]:
    """Return the backups of the codebook at `path`, the most recent first."""
    target = _resolve_symlink(path)
    stem, suffix = re.escape(target.stem), re.escape(target.suffix)
    pattern = re.compile(rf"{stem}\.[0-9a-f]{{{_IDENTITY_DIGITS}}}(-\d+)?{suffix}")
    try:
        matches = [entry for entry in target.parent.iterdir() if pattern.fullmatch(entry.name)]
        return sorted(filter(Path.is_file, matches), key=os.path.getmtime, reverse=True)
    except OSError:
        return []


def _resolve_symlink(path: StrPath) -> Path:
    """Return the path of the file that writing to `path` replaces."""
    return Path(os.path.realpath(path) if os.path.islink(path) else path)


def _read_codebook_bytes(path: StrPath) -> bytes | None:
    """Return the contents of `path`, or None if it is not a codebook file."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        magic = file.read(len(CODEBOOK_MAGIC))
        return magic + file.read() if magic == CODEBOOK_MAGIC else None


def _write_backup(path: Path, data: bytes, compute_identity: Callable[[bytes], bytes]) -> Path:
    """Write `data` beside `path` unless an identical backup exists, and return the backup path."""
    try:
        identity = compute_identity(data)
    except VQSpeechError:
        # The file may have a newer format, which the release that wrote it can still read.
        identity = hashlib.sha256(data).digest()
    stem = f"{path.stem}.{identity.hex()[:_IDENTITY_DIGITS]}"
    backup_path = path.with_name(stem + path.suffix)
    counter = count(2)
    while os.path.lexists(backup_path):
        if _read_codebook_bytes(backup_path) == data:
            return backup_path
        backup_path = path.with_name(f"{stem}-{next(counter)}{path.suffix}")
    with open_atomic_output(backup_path, force=False, durable=True) as file:
        copy_permissions(path, file.name)
        file.write(data)
    return backup_path
