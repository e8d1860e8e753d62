"""The metadata chunks of WAV and AIFF files: tags, cue points and markers.

They are parsed here because libsndfile's Python binding has no access to cue points or markers.
"""

import io
import os
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Literal

from vqspeech.audio.metadata import MAX_CHAPTER_SECONDS, Chapter
from vqspeech.audio.probe import RandomAccessFile

MAX_CUE_SAMPLE = 2**32 - 1

# AIFF has the same chunks as WAV, but big-endian.
_ByteOrder = Literal["big", "little"]
_TAG_CHUNKS = (b"bext", b"id3 ", b"ID3 ")
_SOFTWARE_CHUNK = b"ISFT"
# More than any recorder writes. Without a limit, silence after a header that has no length would
# parse as millions of empty chunks.
_MAX_CHUNKS = 256
# More than the metadata of a .vqs file can hold.
_MAX_CUE_POINTS = 1 << 16
_MAX_LABEL_BYTES = 1 << 16
# ID, play position, chunk name, chunk start, block start, sample offset.
_CUE_POINT = struct.Struct("<II4sIII")
# ID, length in samples, purpose, and four unused language fields.
_REGION = struct.Struct("<II4s8x")
# In RF64, the ds64 chunk holds the sizes of the file and of the data chunk.
_RF64_FILE_SIZE_OFFSET, _RF64_DATA_SIZE_OFFSET = 20, 28

# An AIFF marker is a cue point with a short name. Its ID is a positive 16-bit integer.
MAX_MARKER_COUNT = 2**15 - 1
MAX_NAME_BYTES = 255
# ID, position in samples, and the length of the name that follows.
_MARKER = struct.Struct(">HIB")
_MAX_CHUNK_BYTES = 1 << 24
# In COMM, the sample rate is an 80-bit float: a biased exponent, and a 64-bit mantissa.
_RATE_OFFSET, _EXPONENT_BIAS, _MAX_RATE_EXPONENT = 8, 16383, 31


def is_untagged_wav(file: RandomAccessFile) -> bool:
    """Return whether `file` is a WAV file with no tag except the name of its software."""
    if not _is_wav(file):
        return False
    if any(name in _TAG_CHUNKS for name, _ in _iterate_chunks(file, range(12, file.size))):
        return False
    return all(name == _SOFTWARE_CHUNK for name, _ in _iterate_list(file, b"INFO"))


def read_cue_points(file: RandomAccessFile) -> list[Chapter]:
    """Return the cue points and regions of `file`, with surrogate-escaped titles."""
    chunks = dict(_iterate_chunks(file, range(12, file.size))) if _is_wav(file) else {}
    if b"cue " not in chunks or b"fmt " not in chunks:
        return []
    sample_rate = max(file.read_uint(chunks[b"fmt "].start + 4, 4, "little"), 1)
    titles, lengths = {}, {}
    for name, body in _iterate_list(file, b"adtl"):
        cue_id = file.read_uint(body.start, 4, "little")
        if name == b"labl":
            text = file.read(body.start + 4, len(body[4:][:_MAX_LABEL_BYTES]))
            titles[cue_id] = text.partition(b"\0")[0].decode(errors="surrogateescape")
        elif name == b"ltxt":
            lengths[cue_id] = file.read_uint(body.start + 4, 4, "little")
    body = chunks[b"cue "]
    count = min(file.read_uint(body.start, 4, "little"), _MAX_CUE_POINTS)
    table = file.read(body.start + 4, len(body[4:][: count * _CUE_POINT.size]))
    table = table[: len(table) - len(table) % _CUE_POINT.size]
    return [
        Chapter(
            round(1000 * start / sample_rate),
            round(1000 * (start + lengths.get(cue_id, 0)) / sample_rate),
            titles.get(cue_id, ""),
        ).clamp(0, 1000 * MAX_CHAPTER_SECONDS)
        for cue_id, *_, start in _CUE_POINT.iter_unpack(table)
    ]


def append_cue_points(
    file: BinaryIO, chapters: Sequence[Chapter], sample_rate: int, *, is_rf64: bool
) -> None:
    """Append `chapters` to the complete WAV or RF64 `file`, and update its size field."""
    table, labels = [len(chapters).to_bytes(4, "little")], [b"adtl"]
    for cue_id, chapter in enumerate(chapters, start=1):
        start = round(chapter.start_ms * sample_rate / 1000)
        table.append(_CUE_POINT.pack(cue_id, start, b"data", 0, 0, start))
        label = cue_id.to_bytes(4, "little") + chapter.title.encode() + b"\0"
        labels.append(_pack_chunk(b"labl", label))
    # After all the labels, since FFmpeg stops at the first chunk of another type.
    for cue_id, chapter in enumerate(chapters, start=1):
        if length := round((chapter.end_ms - chapter.start_ms) * sample_rate / 1000):
            labels.append(_pack_chunk(b"ltxt", _REGION.pack(cue_id, length, b"rgn ")))
    file.seek(0, os.SEEK_END)
    file.write(_pack_chunk(b"cue ", b"".join(table)) + _pack_chunk(b"LIST", b"".join(labels)))
    size = file.tell() - 8
    file.seek(_RF64_FILE_SIZE_OFFSET if is_rf64 else 4)
    file.write(size.to_bytes(8 if is_rf64 else 4, "little"))
    file.flush()


def read_markers(file: RandomAccessFile) -> list[Chapter]:
    """Return the markers of `file`, with surrogate-escaped titles."""
    if file.read(0, 4) != b"FORM":
        return []
    chunks = dict(_iterate_chunks(file, range(12, file.size), byte_order="big"))
    if b"MARK" not in chunks or b"COMM" not in chunks:
        return []
    rate_start, body = chunks[b"COMM"].start + _RATE_OFFSET, chunks[b"MARK"]
    exponent = min(file.read_uint(rate_start, 2) - _EXPONENT_BIAS, _MAX_RATE_EXPONENT)
    sample_rate = max(file.read_uint(rate_start + 2, 8) >> (63 - exponent), 1)
    table, markers = io.BytesIO(file.read(body.start, min(len(body), _MAX_CHUNK_BYTES))), []
    for _ in range(int.from_bytes(table.read(2))):
        if len(header := table.read(_MARKER.size)) < _MARKER.size:
            break
        _, position, length = _MARKER.unpack(header)
        # The name is padded so that the marker has an even size.
        title = table.read(length | 1)[:length].partition(b"\0")[0].decode(errors="surrogateescape")
        time_ms = min(round(1000 * position / sample_rate), 1000 * MAX_CHAPTER_SECONDS)
        markers.append(Chapter(time_ms, time_ms, title))
    return markers


def append_markers(file: BinaryIO, chapters: Sequence[Chapter], sample_rate: int) -> None:
    """Append the starts of `chapters` to the complete AIFF `file`, and update its size field."""
    table = [len(chapters).to_bytes(2)]
    for marker_id, chapter in enumerate(chapters, start=1):
        name, position = chapter.title.encode(), round(chapter.start_ms * sample_rate / 1000)
        table.append(
            _MARKER.pack(marker_id, position, len(name)) + name.ljust(len(name) | 1, b"\0")
        )
    file.seek(0, os.SEEK_END)
    file.write(_pack_chunk(b"MARK", b"".join(table), "big"))
    size = file.tell() - 8
    file.seek(4)
    file.write(size.to_bytes(4))
    file.flush()


def _pack_chunk(name: bytes, body: bytes, byte_order: _ByteOrder = "little") -> bytes:
    return name + len(body).to_bytes(4, byte_order) + body + bytes(len(body) % 2)


def _is_wav(file: RandomAccessFile) -> bool:
    return file.read(0, 4) in (b"RIFF", b"RF64", b"BW64") and file.read(8, 4) == b"WAVE"


def _iterate_list(file: RandomAccessFile, list_type: bytes) -> Iterator[tuple[bytes, range]]:
    for name, body in _iterate_chunks(file, range(12, file.size)):
        if name == b"LIST" and file.read(body.start, 4) == list_type:
            yield from _iterate_chunks(file, body[4:], 3 * _MAX_CUE_POINTS)


def _iterate_chunks(
    file: RandomAccessFile,
    byte_range: range,
    max_count: int = _MAX_CHUNKS,
    byte_order: _ByteOrder = "little",
) -> Iterator[tuple[bytes, range]]:
    """Yield the name and the body's byte range of each chunk in `byte_range`, up to `max_count`."""
    start = byte_range.start
    for _ in range(max_count):
        if start + 8 > min(byte_range.stop, file.size):
            return
        name, size = file.read(start, 4), file.read_uint(start + 4, 4, byte_order)
        if name == b"data" and file.read(12, 4) == b"ds64":
            size = min(file.read_uint(_RF64_DATA_SIZE_OFFSET, 8, "little"), file.size)
        yield name, range(start + 8, start + 8 + size)
        start += 8 + size + size % 2
