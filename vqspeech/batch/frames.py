"""Encoding and decoding of a stream of bare frames."""

import warnings
from collections.abc import Iterable, Iterator

from vqspeech import codec
from vqspeech.arrays import Float32


def encode_frames(chunks: Iterable[Float32], encoder: "codec.FrameEncoder") -> Iterator[bytes]:
    """Yield each frame of the sample `chunks` as soon as `encoder` completes it."""
    for chunk in chunks:
        yield from encoder.push(chunk)
    yield from encoder.flush()


def decode_frames(chunks: Iterable[bytes], decoder: "codec.FrameDecoder") -> Iterator[Float32]:
    """Split `chunks` into frames and yield the samples of each. Warn if the last is incomplete."""
    frame_bytes, buffered = decoder.frame_bytes, b""
    for chunk in chunks:
        buffered += chunk
        end = len(buffered) - len(buffered) % frame_bytes
        for offset in range(0, end, frame_bytes):
            yield decoder.push(buffered[offset : offset + frame_bytes])
        buffered = buffered[end:]
    yield decoder.flush()
    if buffered:
        warnings.warn(
            f"the input ends within a frame of {frame_bytes} bytes; check that `bitrate=` and "
            "`frame_ms=` match those of the encoder",
            stacklevel=1,
        )
