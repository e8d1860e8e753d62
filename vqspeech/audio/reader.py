"""Reading of audio files and pipes as chunks of mono samples.

The format is detected from the content. libsndfile decodes the formats that it handles reliably,
and FFmpeg, which is slower to import, decodes the rest.
"""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile

from vqspeech.arrays import Array, Float32
from vqspeech.audio.chunks import downmix_and_resample
from vqspeech.audio.metadata import SourceMetadata
from vqspeech.audio.metadata_io import read_metadata
from vqspeech.audio.probe import (
    MP3,
    MP3_FRAME,
    RandomAccessFile,
    detect_format,
    find_concatenated_files,
    has_single_ogg_audio_page,
)
from vqspeech.audio.samples import check_channel, check_sample_rate, check_track, select_channel
from vqspeech.audio.sndfile import (
    TrailingData,
    classify_trailing_data,
    count_unread_bytes,
    open_sndfile,
)
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import COPY_BYTES, StrPath, open_temporary_file

CHUNK_FRAMES = 1 << 16
# The length that libsndfile reports when the header has none, as for FLAC written to a pipe.
_UNKNOWN_LENGTH = 2**63 - 1


class _Selection(NamedTuple):
    """The audio track and the channel to read, counting from 1. None selects the downmix."""

    track: int | None = None
    channel: int | None = None


@contextmanager
def _open_decoder(
    file: RandomAccessFile, name: str, selection: _Selection
) -> Iterator[tuple[int, Iterator[Array]]]:
    """Yield the sample rate and an iterator of [frames, channels] chunks.

    Warnings are deferred until the chunks are read.
    """
    with ExitStack() as stack:
        rate, frames = _select_decoder(file, name, selection, stack)
        yield (
            check_sample_rate(rate),
            map(partial(select_channel, channel=selection.channel), frames),
        )


def _select_decoder(
    file: RandomAccessFile, name: str, selection: _Selection, stack: ExitStack
) -> tuple[int, Iterator[Array]]:
    if file.size == 0:
        raise VQSpeechError("the input is empty; specify a recording")
    sound_file = _open_with_sndfile(file, stack)
    trailing_data = (
        TrailingData() if sound_file is None else classify_trailing_data(sound_file, file)
    )
    if (
        sound_file is not None
        and not trailing_data.are_samples
        and _is_sndfile_reliable(sound_file, file)
    ):
        check_track(selection.track, 1)
        return sound_file.samplerate, _read_sndfile_chunks(
            sound_file, file, name, trailing_data.damaged_bytes
        )

    from vqspeech.audio.ffmpeg import open_tracks

    # The file object has no name, so FFmpeg cannot guess a format and sample rate from a suffix.
    unnamed_file = stack.enter_context(open(file.descriptor, "rb", buffering=0, closefd=False))  # noqa: SIM115
    try:
        return open_tracks(
            unnamed_file,
            name,
            selection.track,
            stack,
            ignore_length=trailing_data.are_samples,
            can_mix=selection.channel is None,
        )
    except VQSpeechError:
        if sound_file is None or sound_file.frames or trailing_data.are_samples:
            raise
        check_track(selection.track, 1)
        return sound_file.samplerate, iter(())


def _open_with_sndfile(file: RandomAccessFile, stack: ExitStack) -> soundfile.SoundFile | None:
    # Even opening an MP3 file makes libsndfile's decoder print warnings to stderr.
    if detect_format(file, 0) in (MP3, MP3_FRAME):
        return None
    os.lseek(file.descriptor, 0, os.SEEK_SET)
    try:
        return stack.enter_context(open_sndfile(file.descriptor))
    except soundfile.LibsndfileError:
        return None


def _is_sndfile_reliable(sound_file: soundfile.SoundFile, file: RandomAccessFile) -> bool:
    # FFmpeg miscounts the end padding of a Vorbis stream with one audio page by up to a block.
    is_short_vorbis = sound_file.subtype == "VORBIS" and has_single_ogg_audio_page(file)
    # libsndfile corrupts variable-rate MP3 that is read in blocks, reads only one track of an Ogg
    # file, and trusts the zero size that an interrupted recorder leaves in the header.
    return (
        (sound_file.format not in ("MP3", "OGG") or is_short_vorbis)
        and not sound_file.subtype.startswith("MPEG")
        and 0 < sound_file.frames < _UNKNOWN_LENGTH
    )


def _read_sndfile_chunks(
    sound_file: soundfile.SoundFile, file: RandomAccessFile, name: str, damaged_bytes: int
) -> Iterator[Array]:
    # NumPy converts 16-bit samples several times faster than libsndfile does.
    dtype = "int16" if sound_file.subtype == "PCM_16" else "float32"
    while len(frames := sound_file.read(CHUNK_FRAMES, dtype)):
        yield frames
    if sound_file.format == "FLAC":
        damaged_bytes = count_unread_bytes(file)
    if damaged_bytes:
        warnings.warn(
            f"{name}: ignored {damaged_bytes} bytes after the audio, "
            "which appear to be neither samples nor a complete tag",
            stacklevel=1,
        )


@dataclass(frozen=True, eq=False)
class AudioSource:
    """An open recording. Its samples can be read only once."""

    name: str
    sample_rate: int
    _frames: Iterator[Array]
    _read_metadata: Callable[[], SourceMetadata] = SourceMetadata

    def read_metadata(self) -> SourceMetadata:
        with _translate_read_errors(self.name):
            return self._read_metadata()

    def chunks(self) -> Iterator[Float32]:
        """Yield mono float32 chunks at the recording's `sample_rate`, in bounded memory."""
        return self.resampled_chunks(self.sample_rate)

    def resampled_chunks(self, sample_rate: int) -> Iterator[Float32]:
        """Yield mono float32 chunks resampled to `sample_rate`, in bounded memory."""
        sample_rate = check_sample_rate(sample_rate)
        with _translate_read_errors(self.name):
            yield from downmix_and_resample(self._frames, self.sample_rate, sample_rate)

    def read(self, sample_rate: int | None = None) -> tuple[Float32, int]:
        """Return (all mono float32 samples, sample rate), resampled if `sample_rate` is given."""
        rate = self.sample_rate if sample_rate is None else check_sample_rate(sample_rate)
        return np.concatenate(list(self.resampled_chunks(rate))), rate


@contextmanager
def open_audio(
    source: StrPath | BinaryIO, *, track: int | None = None, channel: int | None = None
) -> Iterator[AudioSource]:
    """Open a path or a binary file in any common format. A pipe is first read to its end.

    Audio tracks are mixed, unless they are marked as alternatives or `track` selects one, counting
    from 1. Channels are mixed unless `channel` selects one, also counting from 1. Concatenated
    files are read in sequence, at the sample rate of the first.
    """
    selection = _Selection(track, check_channel(channel))
    is_path = isinstance(source, str | os.PathLike)
    name = str(source if is_path else getattr(source, "name", "the input"))
    with ExitStack() as stack:
        with _translate_read_errors(name):
            file = RandomAccessFile.from_file(_open_seekable_file(source, stack))
            parts = list(find_concatenated_files(file))
            if len(parts) > 1:
                with _open_byte_range(file, parts[0], name, selection) as (rate, frames):
                    frames = stack.enter_context(
                        closing(_read_concatenated_files(file, parts, name, selection, rate))
                    )
            else:
                rate, frames = stack.enter_context(_open_decoder(file, name, selection))
        yield AudioSource(name, rate, frames, partial(read_metadata, file, track, name))


def check_readable(path: StrPath) -> None:
    """Raise the error that `open_audio` would. A valid file is not searched for concatenation."""
    try:
        with (
            _translate_read_errors(""),
            open(path, "rb") as file,
            _open_decoder(RandomAccessFile.from_file(file), "", _Selection()),
        ):
            return
    except VQSpeechError:
        with open_audio(path):
            return


def find_open_error(path: Path) -> str | None:
    """Return the reason that `path` cannot be opened as audio, or None if it can."""
    # Opening a named pipe would block until it has a writer.
    if not path.is_file():
        return "not a regular file"
    try:
        check_readable(path)
    except VQSpeechError as error:
        return str(error).removeprefix(f"{path}: ")
    return None


def read_audio(
    source: StrPath | BinaryIO,
    sample_rate: int | None = None,
    *,
    track: int | None = None,
    channel: int | None = None,
) -> tuple[Float32, int]:
    """Return (mono float32 samples, sample rate), resampled if `sample_rate` is given.

    `source`, `track` and `channel` are as for `open_audio`.
    """
    with open_audio(source, track=track, channel=channel) as audio:
        return audio.read(sample_rate)


def read_tags(
    source: StrPath | BinaryIO, *, also: Iterable[str] = (), track: int | None = None
) -> dict[str, str]:
    """Return a recording's title, date, speaker, album, track, disc, genre, language and copyright.

    Any other tag, a comment included, is returned only if `also` has its key, or "all".
    """
    with open_audio(source, track=track) as audio:
        return audio.read_metadata().select_tags([also] if isinstance(also, str) else also)


def read_chapters(source: StrPath | BinaryIO) -> list[dict[str, Any]]:
    """Return a recording's chapters or cue points: `start` and `end` in seconds, and `title`."""
    with open_audio(source) as audio:
        return audio.read_metadata().select_chapters()


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    """Convert any read failure to a VQSpeechError whose message starts with `name`."""
    try:
        yield
    except VQSpeechError as error:
        raise VQSpeechError(f"{name}: {error}") from error
    except soundfile.LibsndfileError as error:
        reason = error.error_string.removeprefix("Error : ").rstrip(".")
        raise VQSpeechError(f"{name}: damaged or truncated ({reason}); use another copy") from error
    except OSError as error:
        raise VQSpeechError(f"{name}: cannot be read ({error.strerror or error})") from error


def _open_seekable_file(source: StrPath | BinaryIO, stack: ExitStack) -> BinaryIO:
    """Return `source` as a seekable file, copying a pipe or a file object to a temporary file.

    M4A stores its index at the end, and both libsndfile and FFmpeg may need to open the file.
    """
    if isinstance(source, str | os.PathLike):
        source = stack.enter_context(open(source, "rb", buffering=0))  # noqa: SIM115
        if source.seekable():
            return source
    elif not hasattr(source, "read"):
        raise VQSpeechError(f"expected a path or a binary file, not {type(source).__name__}")
    return stack.enter_context(open_temporary_file(iter(partial(source.read, COPY_BYTES), b"")))


@contextmanager
def _open_byte_range(
    file: RandomAccessFile, part: range, name: str, selection: _Selection
) -> Iterator[tuple[int, Iterator[Array]]]:
    label = f"the file concatenated at byte {part.start}"
    # The range is copied because libsndfile cannot be restricted to a part of a file.
    contents = (
        file.read(offset, min(COPY_BYTES, part.stop - offset)) for offset in part[::COPY_BYTES]
    )
    with (
        _translate_read_errors(label),
        open_temporary_file(contents) as part_file,
        _open_decoder(
            RandomAccessFile.from_file(part_file), f"{name}: {label}", selection
        ) as decoder,
    ):
        yield decoder


def _read_concatenated_files(
    file: RandomAccessFile, parts: list[range], name: str, selection: _Selection, rate: int
) -> Generator[Float32, None, None]:
    for part in parts:
        with _open_byte_range(file, part, name, selection) as (part_rate, frames):
            yield from downmix_and_resample(frames, part_rate, rate)
