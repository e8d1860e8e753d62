"""Access to libsndfile by file descriptor, and classification of a file's trailing data.

The bytes after the samples that a header declares may be tags, more samples or damage. libsndfile
and FFmpeg either silently ignore all of them or decode all of them as samples.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile

from vqspeech.arrays import Array
from vqspeech.audio.probe import RandomAccessFile, read_wav_end

_WAV_FORMATS = ("WAV", "WAVEX", "RF64")
# Trailing data up to this size is padding or an incomplete last block.
_PADDING_BYTES = 1 << 12
# Optional padding byte, then an end-of-file tag, or a chunk's name and size.
_TAG = re.compile(rb"\0?(?:ID3|APETAGEX|[\w ]{4}(.{4}))", re.DOTALL)
# Text and compressed data, read as samples, exceed this RMS level. Speech rarely does.
_NON_AUDIO_RMS = 0.25
# A recording may be that loud throughout, so the level must also rise by this factor.
_NON_AUDIO_RMS_RATIO = 2.0
_PROBE_BYTES = 1 << 16
_PROBE_FRAMES = 1 << 14
# About the length of a short tag.
_BURST_SAMPLES = 64
_MAX_RIFF_BYTES = 2**32


class _UnsyncedSoundFile(soundfile.SoundFile):
    def flush(self) -> None:
        """Skip the fsync of `close`. An atomic output is synced once, when it is complete."""


@contextmanager
def open_sndfile(descriptor: int, *args: Any, **kwargs: Any) -> Iterator[soundfile.SoundFile]:
    """Open a SoundFile on a duplicate of `descriptor`.

    A Python file object is avoided because libsndfile would treat Ctrl-C in a callback as the end
    of the file. The descriptor is duplicated because some versions close it when they reject a
    file. The duplicate is closed here because on Windows libsndfile uses the underlying handle, and
    cannot free the descriptor itself.
    """
    duplicate = os.dup(descriptor)
    try:
        with _UnsyncedSoundFile(duplicate, *args, closefd=False, **kwargs) as sound_file:
            yield sound_file
    finally:
        with suppress(OSError):
            if os.path.sameopenfile(duplicate, descriptor):
                os.close(duplicate)


class TrailingData(NamedTuple):
    are_samples: bool = False
    """True if the header is outdated: the recorder crashed, wrote to a pipe or exceeded 4 GB."""
    damaged_bytes: int = 0


def classify_trailing_data(sound_file: soundfile.SoundFile, file: RandomAccessFile) -> TrailingData:
    """Classify the bytes after a WAV file's declared samples, and rewind `sound_file`."""
    if sound_file.format not in _WAV_FORMATS or not sound_file.seekable():
        return TrailingData()
    # The descriptor shares its file position with libsndfile's duplicate.
    sound_file.seek(0, soundfile.SEEK_END)
    samples_end = os.lseek(file.descriptor, 0, os.SEEK_CUR)
    chunks_end = _skip_chunks(file, samples_end, "big" if sound_file.endian == "BIG" else "little")
    if file.size - chunks_end <= _PADDING_BYTES * bool(sound_file.frames):
        trailing_data = TrailingData()
    elif chunks_end == samples_end and (
        not sound_file.frames or _has_trailing_samples(sound_file, file, samples_end)
    ):
        trailing_data = TrailingData(are_samples=True)
    else:
        trailing_data = TrailingData(damaged_bytes=file.size - chunks_end)
    sound_file.seek(0)
    return trailing_data


def count_unread_bytes(file: RandomAccessFile) -> int:
    """Return the bytes after the current position, or 0 if they are few enough to be padding."""
    unread = file.size - os.lseek(file.descriptor, 0, os.SEEK_CUR)
    return unread if unread > _PADDING_BYTES else 0


def _skip_chunks(file: RandomAccessFile, start: int, byte_order: Literal["big", "little"]) -> int:
    """Return the offset after the complete chunks and tags that begin at offset `start`."""
    while tag := _TAG.match(file.read(start, 9)):
        end = (
            file.size if tag[1] is None else start + tag.end() + int.from_bytes(tag[1], byte_order)
        )
        if end > file.size:
            break
        start = end
    return start


def _has_trailing_samples(
    sound_file: soundfile.SoundFile, file: RandomAccessFile, end: int
) -> bool:
    """Return whether the bytes from offset `end` appear to be further samples."""
    # An outdated header declares a file size that ends with its samples.
    declares_trailing_chunks = (
        end + _PADDING_BYTES < read_wav_end(file, 0) and file.size < _MAX_RIFF_BYTES
    )
    if not soundfile.check_format("RAW", sound_file.subtype):
        return not declares_trailing_chunks
    trailing_samples, _ = soundfile.read(
        io.BytesIO(file.read(end, _PROBE_BYTES)),
        samplerate=sound_file.samplerate,
        channels=1,
        format="RAW",
        subtype=sound_file.subtype,
        endian="BIG" if sound_file.endian == "BIG" else "LITTLE",
    )
    if declares_trailing_chunks:
        # Where the header declares a chunk, a single loud burst is enough evidence of one.
        bursts = np.array_split(trailing_samples, len(trailing_samples) // _BURST_SAMPLES)
        return max(map(_compute_clipped_rms, bursts)) <= _NON_AUDIO_RMS
    sound_file.seek(max(sound_file.frames - _PROBE_FRAMES, 0))
    return _compute_clipped_rms(trailing_samples) <= max(
        _NON_AUDIO_RMS, _NON_AUDIO_RMS_RATIO * _compute_clipped_rms(sound_file.read())
    )


def _compute_clipped_rms(samples: Array) -> float:
    """Return the RMS level, counting NaN and values above full scale as full scale."""
    return float(np.linalg.norm(np.fmin(np.abs(samples), 1))) / max(samples.size, 1) ** 0.5
