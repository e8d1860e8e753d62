"""Conversion of an encoder's input to mono samples at the codebook's sample rate."""

from collections.abc import Iterable

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.audio import Downmixer, check_sample_rate
from vqspeech.audio.samples import check_frames, select_channel
from vqspeech.dsp.resampling import LowLatencyResampler

# A shorter delay widens the transition band of the resampler.
RESAMPLER_DELAY_MS = 10
# A complete recording is also processed in chunks, so that it is never copied all at once.
_CHUNK_SAMPLES = 1 << 17


class InputConverter:
    """Downmixes and resamples a stream. The output does not depend on the chunk sizes.

    If the rates differ, the resampler withholds the last `RESAMPLER_DELAY_MS` of the input. A
    `channel`, counting from 1, replaces the downmix.
    """

    def __init__(self, from_rate: int, to_rate: int, channel: int | None = None) -> None:
        self._downmixer, self._channel = Downmixer(), channel
        self._resampler = LowLatencyResampler(
            check_sample_rate(from_rate), to_rate, RESAMPLER_DELAY_MS
        )

    def push(self, chunk: Array) -> Float32:
        """Validate `chunk`, and return the output that it completes."""
        return self._resampler.push(self._downmixer.push(select_channel(chunk, self._channel)))

    def flush(self) -> Float32:
        """End the stream, and return the remaining output."""
        return self._resampler.push(self._downmixer.flush(), is_last=True)


def split_into_chunks(samples: Array) -> list[Array]:
    """Validate `samples`, and return consecutive views of it for a streaming encoder."""
    frames = check_frames(samples)
    starts = range(0, len(frames), _CHUNK_SAMPLES)
    return [frames[start : start + _CHUNK_SAMPLES] for start in starts]


def concatenate_chunks(
    chunks: Iterable[Array], from_rate: int, to_rate: int, channel: int | None = None
) -> Float32:
    """Return all of `chunks` as one mono signal, resampled from `from_rate` to `to_rate`."""
    converter = InputConverter(from_rate, to_rate, channel=channel)
    return np.concatenate([*map(converter.push, chunks), converter.flush()])
