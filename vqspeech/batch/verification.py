"""Verification of every checksum in an archive, without decoding."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vqspeech.batch.file_types import is_codebook_file, is_encoded_file
from vqspeech.codebook import BUNDLED_CODEBOOKS, Codebook
from vqspeech.codebook.backup import list_backup_paths
from vqspeech.codec.description import describe_unchecked
from vqspeech.codec.file_reader import FileReader, MissingCodebookError
from vqspeech.codec.peekable_reader import READ_BYTES
from vqspeech.codec.seeking import VERIFY_ONLY
from vqspeech.errors import VQSpeechError
from vqspeech.utils.directories import walk_files


class VerificationResult(NamedTuple):
    """The result for one file. `missing_codebook` is a hexadecimal prefix of its identity."""

    file: Path
    seconds: float = 0.0
    error: str | None = None
    missing_codebook: str | None = None


@dataclass(frozen=True)
class ArchiveIndex:
    """The files to verify. `skipped_count` is the number of files of other types."""

    encoded_files: Sequence[Path]
    codebooks: Sequence[Path]
    skipped_count: int

    def __len__(self) -> int:
        return len(self.encoded_files) + len(self.codebooks)


def scan_archive(paths: Sequence[Path]) -> ArchiveIndex:
    """List the .vqs and .vqb files under `paths`. A file in `paths` is listed whatever its type."""
    encoded, codebooks, skipped = [], [], 0
    for path in paths:
        for file in walk_files(path, skip_visited=True) if path.is_dir() else [path]:
            if is_codebook_file(file):
                codebooks.append(file)
            elif file == path or is_encoded_file(file):
                encoded.append(file)
            else:
                skipped += 1
    if not encoded and not codebooks:
        raise VQSpeechError(f"found no .vqs or .vqb files in {', '.join(map(str, paths))}")
    return ArchiveIndex(encoded, codebooks, skipped)


def load_named_codebooks(names: Iterable[str]) -> tuple[Codebook, ...]:
    """Return the codebooks in `names`, and their readable backups."""
    available = []
    for name in names:
        available.append(Codebook.load(name))
        for path in list_backup_paths(name):
            with suppress(VQSpeechError):
                available.append(Codebook.load(path))
    return tuple(available)


def verify_archive(
    archive: ArchiveIndex, named_codebooks: Iterable[str]
) -> Iterator[VerificationResult]:
    """Yield a result for each codebook in `archive`, then for each encoded file.

    An encoded file may use a bundled codebook, one of `named_codebooks` or one in the archive.
    """
    available = list(load_named_codebooks(named_codebooks))
    for path in archive.codebooks:
        try:
            available.append(Codebook.load(path.absolute()))
        except VQSpeechError as error:
            yield VerificationResult(path, error=str(error).removeprefix(f"{path.absolute()}: "))
        else:
            yield VerificationResult(path)
    codebooks = tuple(available)
    for path in archive.encoded_files:
        yield verify_file(path, codebooks)


def verify_file(path: Path, codebooks: tuple[Codebook, ...]) -> VerificationResult:
    """Verify the checksums of the .vqs file at `path`, and return its duration or the error."""
    try:
        try:
            with open(path, "rb", buffering=0) as file:
                chunks = iter(lambda: file.read(READ_BYTES), b"")
                *_, last_stream = FileReader(
                    chunks, codebooks, time_range=VERIFY_ONLY
                ).read_streams()
            return VerificationResult(path, last_stream.get_end_position().seconds)
        except MissingCodebookError as missing:
            # The framing can be checked without the codebook, and may reveal corruption.
            describe_unchecked(path.read_bytes(), (*BUNDLED_CODEBOOKS, *codebooks))
            return VerificationResult(
                path, error=str(missing), missing_codebook=missing.identity_prefix.hex()
            )
    except VQSpeechError as error:
        return VerificationResult(path, error=str(error))
    except OSError as error:
        return VerificationResult(path, error=f"cannot be read ({error.strerror})")
