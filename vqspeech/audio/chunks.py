"""Operations on streams of sample chunks: downmixing, resampling, rechunking and raw PCM."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.audio.downmix import Downmixer, convert_to_mono
from vqspeech.audio.limiter import limit_peaks
from vqspeech.audio.resampler import Resampler
from vqspeech.audio.samples import compute_peak_amplitude, convert_to_int16

# Higher than any peak that decoding produces from a recording within full scale.
_OVERLOAD_PEAK = 2.0


def downmix_and_resample(
    frames: Iterable[Array], from_rate: int, to_rate: int
) -> Iterator[Float32]:
    """Yield mono chunks at `to_rate` for `frames`, which are [frames, channels] at `from_rate`."""
    downmixer, resampler = Downmixer(), Resampler(from_rate, to_rate)
    for chunk in frames:
        yield resampler.push(downmixer.push(chunk))
    yield resampler.push(downmixer.flush())
    yield resampler.flush()


def rechunk_samples(chunks: Iterable[Float32], chunk_samples: int) -> Iterator[Float32]:
    """Yield chunks of `chunk_samples` samples. The last is shorter, and may be empty."""
    buffered = np.zeros(0, np.float32)
    for chunk in chunks:
        # The remainder is copied below, so the producer may reuse its buffer.
        buffered = np.concatenate([buffered, chunk]) if len(buffered) else chunk
        while len(buffered) >= chunk_samples:
            yield buffered[:chunk_samples]
            buffered = buffered[chunk_samples:]
        buffered = buffered.copy()
    yield buffered


def decode_raw_pcm(byte_chunks: Iterable[bytes]) -> Iterator[Float32]:
    """Yield the samples of mono 16-bit little-endian PCM. A chunk may end within a sample."""
    buffered = b""
    for byte_chunk in byte_chunks:
        data = buffered + byte_chunk
        buffered = data[len(data) & ~1 :]
        yield convert_to_mono(np.frombuffer(data, "<i2", len(data) // 2))
    if buffered:
        warnings.warn("the input ends in half a sample; check that it is 16-bit", stacklevel=1)


def encode_raw_pcm(chunks: Iterable[Float32], sample_rate: int) -> Iterator[bytes]:
    """Yield `chunks` as 16-bit little-endian PCM, limiting the peaks above full scale.

    A live stream cannot be normalized, because its peak is not known in advance.
    """
    for chunk in limit_peaks(_warn_if_overloaded(chunks), sample_rate):
        yield convert_to_int16(chunk).astype("<i2").tobytes()


def _warn_if_overloaded(chunks: Iterable[Float32]) -> Iterator[Float32]:
    has_warned = False
    for chunk in chunks:
        if not has_warned and compute_peak_amplitude(chunk) > _OVERLOAD_PEAK:
            warnings.warn(
                "the audio far exceeds full scale, and is attenuated where it does", stacklevel=1
            )
            has_warned = True
        yield chunk
