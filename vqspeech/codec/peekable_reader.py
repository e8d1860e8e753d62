"""A reader with look-ahead, over chunks of bytes that arrive from a file or a pipe."""

from collections.abc import Iterable, Iterator

from vqspeech.codec.arguments import check_bytes

READ_BYTES = 1 << 16


class PeekableReader:
    """Reads bytes from `chunks` of any size, with look-ahead.

    It requests a chunk only when one is needed, so it never blocks on live input unnecessarily.
    """

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = _split_chunks(chunks)
        self._buffer = b""
        self._received_bytes = 0

    @property
    def position(self) -> int:
        """The offset of the next byte in the input."""
        return self._received_bytes - len(self._buffer)

    def peek(self, count: int) -> bytes:
        """Return the next `count` bytes, or fewer at the end, without consuming them."""
        if len(self._buffer) < count:
            chunks, size = [self._buffer], len(self._buffer)
            while size < count and (chunk := self._fetch_chunk()):
                chunks.append(chunk)
                size += len(chunk)
            self._buffer = b"".join(chunks)
        return self._buffer[:count]

    def read(self, count: int) -> bytes:
        data = self.peek(count)
        self._buffer = self._buffer[count:]
        return data

    def read_chunk(self) -> bytes:
        """Return the buffered bytes, or else the next chunk. It is empty only at the end."""
        data, self._buffer = self._buffer or self._fetch_chunk(), b""
        return data

    def unread(self, data: bytes) -> None:
        self._buffer = data + self._buffer

    def _fetch_chunk(self) -> bytes:
        chunk = next(self._chunks, b"")
        self._received_bytes += len(chunk)
        return chunk


def _split_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks` in non-empty chunks of at most `READ_BYTES`."""
    for chunk in chunks:
        data = check_bytes(chunk, "a .vqs file")
        for start in range(0, len(data), READ_BYTES):
            yield data[start : start + READ_BYTES]
