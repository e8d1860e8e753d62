"""Checks on output paths. Even with `force`, an output replaces only a file of its own type."""

import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

from vqspeech.batch.file_types import FileType, detect_file_type
from vqspeech.batch.manifest import hash_file
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import HIDDEN_PREFIX, StrPath, check_not_an_input, check_output

DECODED_REGISTRY_NAME = f"{HIDDEN_PREFIX}decoded"


def check_output_file(
    path: StrPath, *, force: bool, inputs: Iterable[StrPath], output_type: FileType | None = None
) -> None:
    """Raise VQSpeechError unless `path` is a safe, writable output for a file of `output_type`.

    `path` must not be one of `inputs` or an existing file of another FileType, and may exist only
    if `force` is set.
    """
    check_not_an_input(path, inputs)
    # If a shell glob matches several files, its last match becomes the output argument.
    if (existing_type := detect_file_type(Path(path))) and existing_type is not output_type:
        raise VQSpeechError(
            f"{path} is {existing_type.value}, which this output never replaces; "
            "choose another name"
        )
    check_output(path, force=force)


def check_output_directory(path: Path) -> None:
    """Raise VQSpeechError unless `path` is a directory or does not exist."""
    if str(path) == "-" or (path.exists() and not path.is_dir()):
        raise VQSpeechError(f"{path} is not a directory; multiple outputs require a directory")


def create_directory(path: Path) -> None:
    """Create the directory `path` and its parents, or raise VQSpeechError."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VQSpeechError(f"cannot create the directory {path}: {error.strerror}") from error


class DecodedFileRegistry:
    """The SHA-256 of each file that batch decoding has written to a directory, one per line.

    It distinguishes decoded files from original recordings. A file that was edited after decoding
    has another hash, and is therefore treated as an original.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / DECODED_REGISTRY_NAME
        self._lock = threading.Lock()
        # An earlier run may have registered these files in a parent directory.
        resolved = directory.resolve()
        self._digests = {
            line for ancestor in (resolved, *resolved.parents) for line in _read_registry(ancestor)
        }

    def check_not_original(self, path: Path) -> None:
        """Raise VQSpeechError if `path` is a recording that is not in the registry."""
        if (
            detect_file_type(path) is FileType.RECORDING
            and _try_hash_file(path) not in self._digests
        ):
            raise VQSpeechError(
                f"{path} may be an original, which batch decoding never replaces; "
                "move it, or decode into another directory"
            )

    def add(self, path: Path) -> None:
        """Append the hash of the decoded file at `path`, and warn if that fails."""
        digest = _try_hash_file(path) if path.is_file() else None
        with self._lock:
            if digest is None or digest in self._digests:
                return
            self._digests.add(digest)
            try:
                with open(self._path, "ab") as file:
                    file.write(digest + b"\n")
            except OSError as error:
                warnings.warn(
                    f"cannot write {self._path} ({error.strerror}), so a later run will not "
                    "replace these outputs",
                    stacklevel=1,
                )


def _read_registry(directory: Path) -> list[bytes]:
    path = directory / DECODED_REGISTRY_NAME
    try:
        return path.read_bytes().split() if path.is_file() else []
    except OSError:
        return []


def _try_hash_file(path: Path) -> bytes | None:
    try:
        return hash_file(path).encode()
    except OSError:
        return None
