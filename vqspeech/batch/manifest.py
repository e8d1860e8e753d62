"""The manifest of an output directory: the source and the settings that each output came from.

The file is an append-only log of statements about content hashes, which no later event makes
false. Concurrent runs therefore need no lock, and a lost or damaged line only leaves an output
unrecorded. It stores no file name, path or tag.
"""

import hashlib
import os
import re
import threading
import time
import unicodedata
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vqspeech.utils.atomic_files import HIDDEN_PREFIX

MANIFEST_NAME = f"{HIDDEN_PREFIX}manifest"

_HASH = rb" ([0-9a-f]{64})"
_OUTPUT_LINE = re.compile(rb"(output|unverified)" + _HASH * 4 + rb" (\d{1,19})")
_CACHE_LINE = re.compile(rb"cache" + _HASH * 2)
# A smaller file is hashed in full by every run.
MIN_CACHED_FILE_BYTES = 1 << 20
# A fingerprint includes this many evenly spaced blocks: more detect more, and cost more seeks.
_FINGERPRINT_BLOCK_COUNT = 8
_FINGERPRINT_BLOCK_BYTES = 1 << 13
# FAT has the coarsest timestamps.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class OutputRecord(NamedTuple):
    """The origin of one output.

    `is_verified` is False for an output that predates the manifest and only resembles its source.
    Its `settings_hash` is then that of the run that found it.
    """

    name_hash: str
    source_hash: str
    settings_hash: str
    output_hash: str
    output_size: int
    is_verified: bool = True


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's contents, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_name(path: Path) -> str:
    """Return a hash of the file's name that does not depend on its Unicode normalization."""
    return hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", path.name))).hexdigest()


class OutputManifest:
    """The records of the outputs directly in `directory`. It is safe to share between threads."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / MANIFEST_NAME
        self._lock = threading.Lock()
        self._read_offset = 0
        self._records_by_output_hash: dict[str, set[OutputRecord]] = defaultdict(set)
        self._latest_by_name_hash: dict[str, OutputRecord] = {}
        self._hashes_by_fingerprint: dict[str, str] = {}
        self._read_new_lines()

    def find_records(self, output_hash: str) -> set[OutputRecord]:
        """Return the records of the output with `output_hash`, under any file name."""
        with self._lock:
            if output_hash not in self._records_by_output_hash:
                # A concurrent run may have written the output since the last read.
                self._read_new_lines()
            return set(self._records_by_output_hash.get(output_hash, ()))

    def get_latest_record(self, path: Path) -> OutputRecord | None:
        """Return the last record under the name of `path`, whatever that file now contains."""
        return self._latest_by_name_hash.get(hash_name(path))

    def add_record(self, record: OutputRecord) -> None:
        if self._latest_by_name_hash.get(record.name_hash) == record:
            return
        *values, is_verified = record
        try:
            self._append_line("output" if is_verified else "unverified", *values)
        except OSError as error:
            warnings.warn(
                f"cannot write {self._path} ({error.strerror}), so a later update will not "
                "replace these outputs",
                stacklevel=1,
            )

    def get_content_hash(self, path: Path, *, refresh: bool = False) -> str:
        """Return `hash_file(path)`, cached by the file's fingerprint unless `refresh` is set."""
        with open(path, "rb") as file:
            fingerprint = _compute_fingerprint(path, file)
        if fingerprint is None:
            return hash_file(path)
        cached_hash = self._hashes_by_fingerprint.get(fingerprint)
        content_hash = hash_file(path) if refresh or cached_hash is None else cached_hash
        if content_hash != cached_hash:
            # A read-only archive can be checked without the cache.
            with suppress(OSError):
                self._append_line("cache", fingerprint, content_hash)
        return content_hash

    def _append_line(self, *values: object) -> None:
        # The leading newline terminates any line that a killed run left incomplete.
        line = f"\n{' '.join(map(str, values))}\n".encode()
        with self._lock:
            with open(self._path, "ab") as file:
                file.write(line)
            self._parse_line(line)

    def _read_new_lines(self) -> None:
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._read_offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._read_offset += len(line)
                self._parse_line(line)

    def _parse_line(self, line: bytes) -> None:
        if match := _OUTPUT_LINE.fullmatch(line.strip()):
            kind, name, source, settings, output, size = map(bytes.decode, match.groups())
            record = OutputRecord(name, source, settings, output, int(size), kind == "output")
            self._records_by_output_hash[output].add(record)
            self._latest_by_name_hash[name] = record
        elif match := _CACHE_LINE.fullmatch(line.strip()):
            self._hashes_by_fingerprint[match[1].decode()] = match[2].decode()


def _compute_fingerprint(path: Path, file: BinaryIO) -> str | None:
    """Hash the name, size, times and sampled blocks of a file, or return None to bypass the cache.

    The blocks are for FAT and Windows, where a write need not change `st_ctime`.
    """
    status = os.fstat(file.fileno())
    # A second write within the resolution of the timestamps would leave them unchanged.
    is_recent = abs(time.time_ns() - status.st_ctime_ns) < TIMESTAMP_RESOLUTION_NS
    if status.st_size < MIN_CACHED_FILE_BYTES or is_recent:
        return None
    identity = f"{hash_name(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    digest = hashlib.sha256(identity.encode())
    last_offset = status.st_size - _FINGERPRINT_BLOCK_BYTES
    for index in range(_FINGERPRINT_BLOCK_COUNT):
        file.seek(last_offset * index // (_FINGERPRINT_BLOCK_COUNT - 1))
        digest.update(file.read(_FINGERPRINT_BLOCK_BYTES))
    return digest.hexdigest()
