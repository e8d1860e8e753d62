"""A recording given as a path or as an array, with one interface for reading either."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeGuard

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.audio.chunks import rechunk_samples
from vqspeech.audio.downmix import convert_to_mono
from vqspeech.audio.reader import open_audio, read_audio
from vqspeech.audio.resampler import resample
from vqspeech.audio.samples import check_channel, check_sample_rate
from vqspeech.config import NARROWBAND_RATE, is_narrowband
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import StrPath
from vqspeech.utils.validation import is_number

# A path, samples, or samples with their rate as `decode` and `read_audio` return them.
Source = StrPath | Array | tuple[Array, int]


@dataclass(frozen=True, eq=False)
class Recording:
    """A named recording on disk or in memory.

    `source` is (mono samples, sample rate) or a path. The path is absolute, because a cluster's
    worker has its own working directory. `channel` selects one channel of that file.
    """

    name: str
    source: Path | tuple[Float32, int] = field(repr=False)
    transcript: str | None = None
    channel: int | None = None

    @classmethod
    def from_source(
        cls, source: Any, name: str = "", sample_rate: int | None = None, channel: int | None = None
    ) -> Self:
        """Validate a path, a (samples, rate) pair or an array at `sample_rate`.

        `name` prefixes any error message. For a path, it defaults to the path as given.
        `channel`, counting from 1, selects one channel in place of the downmix.
        """
        channel = check_channel(channel)
        if is_path(source):
            return cls(name or str(Path(source)), Path(source).absolute(), channel=channel)
        try:
            return cls(name, _check_array_source(source, sample_rate, channel))
        except VQSpeechError as error:
            raise VQSpeechError(f"{name}: {error}" if name else str(error)) from None

    @property
    def sample_rate(self) -> int:
        """The source's sample rate in Hz. For a path, each access opens the file."""
        if isinstance(self.source, tuple):
            return self.source[1]
        with open_audio(self.source) as audio:
            return audio.sample_rate

    def read(self, sample_rate: int) -> Float32:
        """Return all mono samples, resampled to `sample_rate`."""
        if isinstance(self.source, tuple):
            return resample(*self.source, sample_rate)
        return read_audio(self.source, sample_rate, channel=self.channel)[0]

    def resample(self, sample_rate: int) -> Self:
        """Return an in-memory copy of this recording at `sample_rate`."""
        return replace(self, source=(self.read(sample_rate), sample_rate))


def is_path(source: object) -> TypeGuard[StrPath]:
    return isinstance(source, str | os.PathLike)


def is_samples_with_rate(source: Any) -> bool:
    """Return whether `source` is a (samples, sample rate) pair."""
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    return is_pair and is_number(source[1]) and not is_number(source[0])


def partition_sources(
    sources: Source | Iterable[Source], sample_rate: int | None, channel: int | None
) -> tuple[list[StrPath], list[Recording]]:
    """Split `sources` into paths and in-memory recordings. Bare arrays are at `sample_rate`."""
    is_single = isinstance(sources, str | np.ndarray) or is_samples_with_rate(sources)
    source_list: list[Any] = (
        list(sources) if isinstance(sources, Iterable) and not is_single else [sources]
    )
    paths: list[StrPath] = []
    recordings: list[Recording] = []
    for index, source in enumerate(source_list):
        if is_path(source):
            paths.append(source)
        elif isinstance(source, np.ndarray) and source.dtype.kind in "UO":
            # A data frame's column of file names is an array of strings or objects.
            nested_paths, nested_recordings = partition_sources(
                source.tolist(), sample_rate, channel
            )
            paths += nested_paths
            recordings += nested_recordings
        else:
            name = "" if is_single else f"recording {index}"
            recordings.append(Recording.from_source(source, name, sample_rate, channel))
    return paths, recordings


def find_source_rate(recordings: Iterable[Recording]) -> int:
    """Return the first sample rate above 8 kHz among `recordings`, or 8 kHz if there is none."""
    sample_rates = (recording.sample_rate for recording in recordings)
    return next((rate for rate in sample_rates if not is_narrowband(rate)), NARROWBAND_RATE)


def read_fixed_chunks(
    source: StrPath | Recording, sample_rate: int, chunk_samples: int
) -> Iterator[Float32]:
    """Yield chunks of `chunk_samples` mono samples at `sample_rate`, in bounded memory.

    The last chunk is shorter, and may be empty.
    """
    contents = source.source if isinstance(source, Recording) else source
    channel = source.channel if isinstance(source, Recording) else None
    if isinstance(contents, tuple):
        yield from rechunk_samples([resample(*contents, sample_rate)], chunk_samples)
        return
    with open_audio(contents, channel=channel) as audio:
        yield from rechunk_samples(audio.resampled_chunks(sample_rate), chunk_samples)


def _check_array_source(
    source: Any, sample_rate: int | None, channel: int | None
) -> tuple[Float32, int]:
    """Return (mono samples, sample rate) for a (samples, rate) pair or a bare array."""
    if is_samples_with_rate(source):
        source, sample_rate = source
    elif not hasattr(source, "__array__") or not np.ndim(source):
        raise VQSpeechError(f"expected a path or a NumPy array, not {type(source).__name__}")
    if sample_rate is None:
        raise VQSpeechError("an array needs its rate: pass sample_rate, or (samples, rate)")
    return convert_to_mono(source, channel), check_sample_rate(sample_rate)
