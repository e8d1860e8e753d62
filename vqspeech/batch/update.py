"""Incremental batch conversion, which decides from the manifest which outputs to replace.

Without `force`, an output is replaced only if it is unedited and its source still exists.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.audio.chunks import rechunk_samples
from vqspeech.audio.reader import open_audio
from vqspeech.batch.convert import ConversionOutcome
from vqspeech.batch.manifest import (
    TIMESTAMP_RESOLUTION_NS,
    OutputManifest,
    OutputRecord,
    hash_file,
    hash_name,
)
from vqspeech.batch.overwrite_policy import DecodedFileRegistry
from vqspeech.batch.verification import verify_file
from vqspeech.codebook import Codebook
from vqspeech.codec import DecodedStream
from vqspeech.codec.file_reader import FileReader
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import install_commit_hook

_ANALYSIS_RATE = 8000
_FRAME_SAMPLES = 320
# Resampling and encoder padding change a length by less than this.
_MAX_LENGTH_DIFFERENCE_SAMPLES = 8
# On clips of 1 and 3 s, copies with other settings score at least 0.93, and others at most 0.76.
MIN_ENVELOPE_CORRELATION = 0.85

OutputWriter = Callable[[Path, Path, int, bool], None]


@dataclass(frozen=True)
class TrackedConversion:
    """The conversion that a batch run applies to each file, recorded in the manifests.

    Attributes:
        write_output: called as (source, target, threads, force). It must use `atomic_output`.
        settings_hash: identifies every setting that changes an output.
        codebooks: for .vqs outputs, those they may need besides the bundled ones; otherwise None.
        registry: for audio outputs, distinguishes decoded files from originals.
    """

    write_output: OutputWriter
    settings_hash: str
    update: bool
    force: bool
    codebooks: tuple[Codebook, ...] | None = None
    registry: DecodedFileRegistry | None = None
    _manifests: dict[Path, OutputManifest] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def convert_file(self, source: Path, target: Path, threads: int) -> ConversionOutcome:
        """Bring `target` up to date. A conflict raises VQSpeechError and leaves it unchanged."""
        with self._lock:
            if target.parent not in self._manifests:
                self._manifests[target.parent] = OutputManifest(target.parent)
        try:
            return _FileUpdate(self, self._manifests[target.parent], source, target).run(threads)
        except OSError as error:
            path = error.filename or source
            raise VQSpeechError(f"{path}: cannot be read ({error.strerror})") from error


class _OutputRetained(Exception):
    """Raised to discard a finished conversion and keep the existing output."""

    def __init__(self, outcome: ConversionOutcome) -> None:
        self.outcome = outcome


class _FileUpdate:
    """The state of the update of one output from its source."""

    def __init__(
        self, conversion: TrackedConversion, manifest: OutputManifest, source: Path, target: Path
    ) -> None:
        self._conversion, self._manifest = conversion, manifest
        self._source, self._target = source, target
        self._source_status = source.stat()
        self._source_hash = ""
        self._outcome = ConversionOutcome.CONVERTED

    def run(self, threads: int) -> ConversionOutcome:
        conversion, target = self._conversion, self._target
        if not self._source.is_file():
            # Hashing a named pipe would consume its data.
            raise VQSpeechError(f"{self._source}: not a regular file")
        exists = target.is_file()
        if exists and conversion.update:
            self._source_hash = self._manifest.get_content_hash(self._source)
            if outcome := self._get_recorded_outcome():
                return outcome
        # Neither a new record nor a replacement relies on the cache.
        self._source_hash = self._manifest.get_content_hash(self._source, refresh=True)
        if exists and (conversion.force or not conversion.update):
            self._check_not_original()
        try:
            with install_commit_hook(self._prepare_commit):
                may_replace = conversion.force or (conversion.update and exists)
                conversion.write_output(self._source, target, threads, may_replace)
        except _OutputRetained as retained:
            return retained.outcome
        if conversion.registry:
            conversion.registry.add(target)
        self._copy_timestamps()
        return self._outcome

    def _get_recorded_outcome(self) -> ConversionOutcome | None:
        """Return the outcome if the manifest shows that no conversion is needed."""
        records = self._manifest.find_records(self._manifest.get_content_hash(self._target))
        if matching := list(filter(self._has_same_inputs, records)):
            record = max(matching, key=lambda record: record.is_verified)
            # The output may have been renamed.
            self._manifest.add_record(record._replace(name_hash=hash_name(self._target)))
            return (
                ConversionOutcome.UP_TO_DATE if record.is_verified else ConversionOutcome.UNVERIFIED
            )
        latest = self._manifest.get_latest_record(self._target)
        if not records and latest and self._has_same_inputs(latest) and not self._is_damaged():
            warnings.warn(f"kept {self._target}, which was modified after conversion", stacklevel=1)
            return ConversionOutcome.MODIFIED
        return None

    def _prepare_commit(self, new_output: Path) -> None:
        """Record `new_output` before it is renamed to the target, or raise to discard it.

        The decision is made here because the target may have changed during the conversion.
        """
        is_touched = _get_version(self._source.stat()) != _get_version(self._source_status)
        if is_touched and hash_file(self._source) != self._source_hash:
            raise VQSpeechError(f"{self._source} changed while it was being read; run again")
        record = OutputRecord(
            name_hash=hash_name(self._target),
            source_hash=self._source_hash,
            settings_hash=self._conversion.settings_hash,
            output_hash=hash_file(new_output),
            output_size=new_output.stat().st_size,
        )
        if self._conversion.update and not self._conversion.force and self._target.is_file():
            self._check_replacement(new_output, record)
        self._manifest.add_record(record)

    def _check_replacement(self, new_output: Path, new_record: OutputRecord) -> None:
        """Return only if replacing the target with `new_output` loses nothing."""
        source, target = self._source, self._target
        existing_hash = hash_file(target)
        if existing_hash == new_record.output_hash:
            self._manifest.add_record(new_record)
            raise _OutputRetained(ConversionOutcome.UP_TO_DATE)
        records = self._manifest.find_records(existing_hash)
        if any(each.is_verified and each.source_hash == self._source_hash for each in records):
            self._outcome = ConversionOutcome.RECONVERTED
            return
        latest = self._manifest.get_latest_record(target)
        is_damaged = not records and self._is_damaged()
        if is_damaged and self._is_damaged_copy(new_output, latest):
            return
        self._check_not_original()
        if is_damaged:
            reason = "is damaged, and may be an edit or the only copy of a recording"
        elif any(record.source_hash == self._source_hash for record in records):
            reason = "predates the manifest, so it may be an edit, and the settings have changed"
        elif records:
            reason = f"may be the only copy of an earlier recording, since {source} has changed"
        elif latest:
            reason = f"was modified after conversion, and {source} or the settings have changed"
        elif self._resembles_target(new_output):
            self._manifest.add_record(
                new_record._replace(
                    output_hash=existing_hash, output_size=target.stat().st_size, is_verified=False
                )
            )
            raise _OutputRetained(ConversionOutcome.UNVERIFIED)
        else:
            reason = "is not in the manifest, and may be an edit or the only copy of a recording"
        raise VQSpeechError(
            f"conflict: {target} {reason}; rename it to keep it, or replace it with `force=True`"
        )

    def _has_same_inputs(self, record: OutputRecord) -> bool:
        same_source = record.source_hash == self._source_hash
        return same_source and record.settings_hash == self._conversion.settings_hash

    def _is_damaged(self) -> bool:
        """Return whether the target is empty, or is a .vqs file that fails verification.

        Audio files have no checksum, so other damage to them is indistinguishable from an edit.
        """
        if not self._target.stat().st_size:
            return True
        if self._conversion.codebooks is None:
            return False
        result = verify_file(self._target, self._conversion.codebooks)
        return result.error is not None and result.missing_codebook is None

    def _is_damaged_copy(self, new_output: Path, latest: OutputRecord | None) -> bool:
        """Return whether the damaged target is a truncated or corrupted output of this source."""
        size = self._target.stat().st_size
        expected = (self._source_hash, size, True)
        if latest and (latest.source_hash, latest.output_size, latest.is_verified) == expected:
            return True
        with open(new_output, "rb") as file:
            return file.read(size) == self._target.read_bytes()

    def _resembles_target(self, new_output: Path) -> bool:
        # A source that is newer than its output may have an edit too small for the comparison.
        age_ns = self._source_status.st_mtime_ns - self._target.stat().st_mtime_ns
        return age_ns <= TIMESTAMP_RESOLUTION_NS and _contain_same_recording(
            self._target, new_output, self._conversion.codebooks
        )

    def _check_not_original(self) -> None:
        if registry := self._conversion.registry:
            records = self._manifest.find_records(hash_file(self._target))
            if not any(record.is_verified for record in records):
                registry.check_not_original(self._target)

    def _copy_timestamps(self) -> None:
        status = self._source_status
        try:
            os.utime(self._target, ns=(status.st_atime_ns, status.st_mtime_ns))
        except OSError as error:
            warnings.warn(
                f"cannot set modification times in {self._target.parent} ({error.strerror})",
                stacklevel=1,
            )


def _get_version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _contain_same_recording(
    first_path: Path, second_path: Path, codebooks: tuple[Codebook, ...] | None
) -> bool:
    """Return whether two files have the same duration and a similar amplitude envelope.

    Both are .vqs files encoded with one of `codebooks`, or audio files if `codebooks` is None.
    """
    try:
        first_envelope, first_length = _read_envelope(first_path, codebooks)
        second_envelope, second_length = _read_envelope(second_path, codebooks)
    except VQSpeechError:
        return False
    if abs(first_length - second_length) > _MAX_LENGTH_DIFFERENCE_SAMPLES:
        return False
    frame_count = min(len(first_envelope), len(second_envelope))
    envelopes = np.stack([first_envelope[:frame_count], second_envelope[:frame_count]])
    return bool(envelopes.std(axis=1).all()) and (
        np.corrcoef(envelopes)[0, 1] >= MIN_ENVELOPE_CORRELATION
    )


def _read_envelope(path: Path, codebooks: tuple[Codebook, ...] | None) -> tuple[Array, int]:
    if codebooks is None:
        with open_audio(path) as audio:
            return _compute_envelope(audio.resampled_chunks(_ANALYSIS_RATE))
    return _compute_envelope(
        DecodedStream(FileReader([path.read_bytes()], codebooks), _ANALYSIS_RATE, 1)
    )


def _compute_envelope(chunks: Iterable[Float32]) -> tuple[Array, int]:
    """Return the norm of each frame, and the total number of samples."""
    norms, sample_count = [], 0
    for frame in rechunk_samples(chunks, _FRAME_SAMPLES):
        norms.append(np.linalg.norm(frame))
        sample_count += len(frame)
    return np.array(norms), sample_count
