"""Writing of mono samples to audio files."""

import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
import soundfile

from vqspeech.arrays import Array, Float32
from vqspeech.audio.chunks import rechunk_samples
from vqspeech.audio.downmix import convert_to_mono
from vqspeech.audio.limiter import LIMITED_PEAK, limit_peaks
from vqspeech.audio.metadata import (
    Chapter,
    ChapterDicts,
    Tags,
    check_tags,
    drop_empty_tags,
    parse_chapters,
)
from vqspeech.audio.metadata_io import (
    TAG_WRITERS,
    map_tags_to_sndfile_fields,
    select_writable_chapters,
)
from vqspeech.audio.riff import append_cue_points, append_markers
from vqspeech.audio.samples import check_sample_rate, compute_peak_amplitude, convert_to_int16
from vqspeech.audio.sndfile import open_sndfile
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import (
    StrPath,
    check_free_space,
    open_atomic_output,
    open_temporary_file,
    translate_tmpdir_errors,
)

# Half a 16-bit quantization step: smaller amplitudes round to zero.
_HALF_STEP = 2.0**-16
# An isolated peak above full scale reduces the precision of at most this many samples.
_LOUD_BLOCK_SAMPLES = 1 << 11
OUTPUT_FORMATS = {
    ".wav": ("WAV", "PCM_16"),
    ".flac": ("FLAC", "PCM_16"),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
    ".aiff": ("AIFF", "PCM_16"),
    ".aif": ("AIFF", "PCM_16"),
    ".au": ("AU", "PCM_16"),
    ".caf": ("CAF", "PCM_16"),
    ".w64": ("W64", "PCM_16"),
}
_COMPRESSED_CONTAINERS = ("FLAC", "OGG", "MP3")
# If the limiter would remove more power than this, the entire signal is attenuated instead.
MAX_LIMITING_DB = 1.5
# libsndfile's Vorbis encoder overflows the stack on a large write.
_WRITE_SAMPLES = 1 << 16
_SPOOL_MEMORY_BYTES = 1 << 24
# The largest data size that a 32-bit size field can hold, allowing for the header.
_MAX_32_BIT_BYTES = 2**32 - 4096
# libvorbis crashes above this sample rate instead of returning an error.
_MAX_VORBIS_RATE = 192_000


class Spool:
    """Buffers blocks of samples in `storage` until the peak of the entire signal is known.

    Samples are stored as int16, or as float32 if `floating`, so the spool is never larger than an
    uncompressed output. Silent blocks take no space.
    """

    def __init__(self, storage: IO[bytes], *, floating: bool) -> None:
        self.peak = 0.0
        self.sample_count = 0
        self._storage = storage
        self._floating = floating
        self._dtype = np.dtype(np.float32 if floating else np.int16)
        # (length, scale factor) of each block. A scale of 0 marks a silent block, which is not
        # stored.
        self._blocks: list[tuple[int, float]] = []

    def append(self, block: Float32) -> None:
        peak = compute_peak_amplitude(block)
        if peak > 1 and len(block) > _LOUD_BLOCK_SAMPLES:
            for half in np.array_split(block, 2):
                self.append(half)
            return
        self.peak = max(self.peak, peak)
        self.sample_count += len(block)
        if self._floating:
            scale = float(peak > 0)
        elif peak <= _HALF_STEP:
            scale = 0.0
        else:
            # Scale a block above full scale to fit int16, at the cost of its lowest bits.
            scale = 1.0 if peak <= 1 else peak * 32768 / 32767
        if scale:
            scaled = block if scale == 1 else block / scale
            self._storage.write((scaled if self._floating else convert_to_int16(scaled)).data)
        self._blocks.append((len(block), scale))

    def __iter__(self) -> Iterator[Float32]:
        self._storage.seek(0)
        for length, scale in self._blocks:
            if scale:
                stored = np.frombuffer(
                    self._storage.read(length * self._dtype.itemsize), self._dtype
                )
                yield stored * np.float32(scale if self._floating else scale / 32768)
            else:
                yield np.zeros(length, np.float32)


def write_audio(
    target: StrPath | BinaryIO,
    samples: Array | Iterable[Array],
    sample_rate: int,
    force: bool = False,
    *,
    floating: bool = False,
    sample_count: int | None = None,
    tags: Tags | None = None,
    chapters: ChapterDicts | None = None,
) -> None:
    """Write `samples`, an array or an iterable of chunks, as a mono file in bounded memory.

    A path is written atomically, and its suffix selects the format. With no suffix, or for a binary
    file, the format is WAV. `force` allows replacing an existing file.

    With `floating`, samples are written unchanged as float32. Otherwise they are 16-bit: isolated
    peaks above full scale are limited, and a signal that is too loud throughout is attenuated, with
    a warning.

    `sample_count` is the length, if known in advance: an output too large for the disk is then
    rejected immediately. `tags` are written to every format except AU and Wave64, and `chapters` to
    every format except those and CAF.
    """
    sample_rate, tags = check_sample_rate(sample_rate), drop_empty_tags(check_tags(tags))
    chapter_list = parse_chapters(chapters)
    name = str(target) if isinstance(target, str | os.PathLike) else "<output>"
    container, subtype = get_output_format(name, floating=floating)
    chunks = [samples] if isinstance(samples, np.ndarray) else samples
    # A compressed file's size is not known until it is written.
    sample_bytes = 0 if container in _COMPRESSED_CONTAINERS else 4 if floating else 2
    with _open_seekable_output(target, force) as file, _open_spool_file(file) as storage:
        check_free_space(file, (sample_count or 0) * sample_bytes)
        # The gain depends on the peak, which is known only at the end.
        spool = Spool(storage, floating=floating)
        for block in rechunk_samples(map(convert_to_mono, chunks), _WRITE_SAMPLES):
            spool.append(block)
            check_free_space(file, spool.sample_count * sample_bytes)
        gain = 1.0
        if spool.peak > 1 and not floating and _is_too_loud_to_limit(spool, sample_rate):
            gain = LIMITED_PEAK / spool.peak
        if spool.sample_count == 0 and container in _COMPRESSED_CONTAINERS:
            # libsndfile would write a file that nothing can open.
            raise VQSpeechError(f"{name}: this format cannot hold zero samples; use .wav")
        container = _select_container_for_size(container, spool.sample_count * sample_bytes)
        chapter_list = select_writable_chapters(chapter_list, container, sample_rate, name)
        with _open_tagged_encoder(
            file, sample_rate, container, subtype, tags, chapter_list, name
        ) as sound_file:
            scaled = (chunk * np.float32(gain) for chunk in spool)
            for chunk in scaled if floating else limit_peaks(scaled, sample_rate):
                sound_file.write(convert_to_int16(chunk) if subtype == "PCM_16" else chunk)
    if gain < 1:
        warnings.warn(
            f"{name}: attenuated by {-20 * math.log10(gain):.1f} dB to stay within full scale; "
            "`floating=True` keeps the level",
            stacklevel=2,
        )


def get_output_format(path: StrPath, *, floating: bool = False) -> tuple[str, str]:
    """Return libsndfile's (container, subtype) names for the suffix of `path`."""
    suffix = Path(path).suffix.lower() or ".wav"
    if suffix not in OUTPUT_FORMATS:
        raise VQSpeechError(f"cannot write {suffix} audio; use one of {', '.join(OUTPUT_FORMATS)}")
    container, subtype = OUTPUT_FORMATS[suffix]
    if floating and not soundfile.check_format(container, "FLOAT"):
        raise VQSpeechError(f"{suffix} cannot hold floating-point samples; use .wav")
    return container, "FLOAT" if floating else subtype


def _is_too_loud_to_limit(spool: Spool, sample_rate: int) -> bool:
    """Return whether the limiter would reduce the signal's power by more than `MAX_LIMITING_DB`."""

    def compute_energy(chunks: Iterable[Float32]) -> float:
        return sum(float(np.square(chunk).sum()) for chunk in chunks)

    limited_energy = compute_energy(limit_peaks(spool, sample_rate))
    return compute_energy(spool) > limited_energy * 10 ** (MAX_LIMITING_DB / 10)


def _select_container_for_size(container: str, data_bytes: int) -> str:
    """Return `container`, or its 64-bit variant if `data_bytes` requires that."""
    if data_bytes <= _MAX_32_BIT_BYTES or container not in ("WAV", "AIFF", "AU"):
        return container
    if container == "WAV":
        return "RF64"
    raise VQSpeechError(f"{container} files hold at most 4 GB; use .wav or .flac")


@contextmanager
def _open_seekable_output(target: StrPath | BinaryIO, force: bool) -> Iterator[BinaryIO]:
    """Yield a seekable file for `target`, since libsndfile seeks back to complete the header."""
    if not isinstance(target, str | os.PathLike):
        with open_temporary_file() as file:
            with translate_tmpdir_errors():
                yield file
            file.seek(0)
            shutil.copyfileobj(file, target)
        return
    with open_atomic_output(target, force=force) as output:
        if output.name != os.fspath(target):  # A partial file, not a device.
            yield output
        else:
            with _open_seekable_output(output, force) as file:
                yield file


def _open_spool_file(output_file: BinaryIO) -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(
        _SPOOL_MEMORY_BYTES, dir=_get_scratch_directory(output_file)
    )


def _get_scratch_directory(output_file: BinaryIO) -> str | None:
    """Return the directory of `output_file`, since the temporary directory may be in memory."""
    return os.path.dirname(output_file.name) if isinstance(output_file.name, str) else None


@contextmanager
def _open_tagged_encoder(
    file: BinaryIO,
    sample_rate: int,
    container: str,
    subtype: str,
    tags: Tags,
    chapters: Sequence[Chapter],
    name: str,
) -> Iterator[soundfile.SoundFile]:
    if (tags or chapters) and (copy_with_tags := TAG_WRITERS.get(container)):
        with tempfile.TemporaryFile(buffering=0, dir=_get_scratch_directory(file)) as untagged_file:
            with _open_encoder(untagged_file, sample_rate, container, subtype) as sound_file:
                yield sound_file
            untagged_file.seek(0)
            copy_with_tags(untagged_file, file, tags, chapters)
    else:
        with _open_encoder(file, sample_rate, container, subtype) as sound_file:
            for field, text in map_tags_to_sndfile_fields(tags, container, name).items():
                setattr(sound_file, field, text)
            yield sound_file
        if chapters and container == "AIFF":
            append_markers(file, chapters, sample_rate)
        elif chapters:
            append_cue_points(file, chapters, sample_rate, is_rf64=container == "RF64")


@contextmanager
def _open_encoder(
    file: BinaryIO, sample_rate: int, container: str, subtype: str
) -> Iterator[soundfile.SoundFile]:
    sample_rate_error = VQSpeechError(
        f"{subtype if container == 'OGG' else container} cannot hold audio at {sample_rate} Hz; "
        "use .wav, or `sample_rate=48000`"
    )
    if subtype == "VORBIS" and sample_rate > _MAX_VORBIS_RATE:
        raise sample_rate_error
    try:
        with open_sndfile(
            file.fileno(), "w", sample_rate, 1, subtype, format=container
        ) as sound_file:
            yield sound_file
    except (soundfile.LibsndfileError, AssertionError) as error:
        _raise_if_disk_full(file)
        raise sample_rate_error from error
    _raise_if_disk_full(file)


def _raise_if_disk_full(file: BinaryIO) -> None:
    """Raise the OSError of a full disk by writing one byte, since libsndfile hides that error."""
    end = os.lseek(file.fileno(), 0, os.SEEK_END)
    os.write(file.fileno(), b"\0")
    os.ftruncate(file.fileno(), end)
