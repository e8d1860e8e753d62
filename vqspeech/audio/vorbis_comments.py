"""Vorbis comments, the tag block of FLAC (RFC 9639), Ogg Vorbis and Ogg Opus (RFC 7845)."""

import io
import re
import shutil
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import BinaryIO, NamedTuple

from vqspeech.audio.metadata import Chapter, Tags
from vqspeech.errors import VQSpeechError

# The chapter extension numbers its fields with three digits.
MAX_CHAPTER_COUNT = 1000

_VENDOR = b"vqspeech"
_FIELD_NAMES = {"track": "tracknumber", "disc": "discnumber", "album_artist": "albumartist"}
_VALID_KEY = re.compile(r"(?!chapter[0-9]+(name)?$)[ -}]+")
_FLAC_MAGIC = b"fLaC"
_FLAC_COMMENT_TYPE, _FLAC_LAST_FLAG = 4, 0x80
_MAX_FLAC_BLOCK_BYTES = 2**24 - 1
_OGG_MAGIC = b"OggS\0"
# Magic and version, flags, granule position, serial number, sequence number, CRC, segment count.
_OGG_HEADER = struct.Struct("<5sBqIIIB")
_OGG_CRC_OFFSET = 22
_OGG_CONTINUED_FLAG = 1
_MAX_SEGMENT_BYTES = _MAX_PAGE_SEGMENTS = 255
# What precedes and what follows the comments in each codec's second packet.
_OGG_FRAMING = {b"OpusTags": b"", b"\x03vorbis": b"\x01"}
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    flags: int
    granule_position: int
    serial_number: int
    segments: Sequence[bytes]


def pack_comments(tags: Tags, chapters: Sequence[Chapter]) -> bytes:
    """Return the comment block. A tag whose key is an invalid field name goes into `comment`."""
    fields = {key: value for key, value in tags.items() if _VALID_KEY.fullmatch(key)}
    if lines := [f"{key}={value}" for key, value in tags.items() if key not in fields]:
        fields["comment"] = "\n".join(filter(None, [fields.get("comment"), *lines]))
    entries = [f"{_FIELD_NAMES.get(key, key).upper()}={value}" for key, value in fields.items()]
    for index, chapter in enumerate(chapters):
        minutes, time_ms = divmod(chapter.start_ms, 60_000)
        timestamp = f"{minutes // 60:02}:{minutes % 60:02}:{time_ms / 1000:06.3f}"
        entries.append(f"CHAPTER{index:03}={timestamp}")
        if chapter.title:
            entries.append(f"CHAPTER{index:03}NAME={chapter.title}")
    strings = b"".join(_pack_string(entry.encode()) for entry in entries)
    return _pack_string(_VENDOR) + len(entries).to_bytes(4, "little") + strings


def read_comments(source: BinaryIO) -> tuple[str, list[tuple[str, str]]]:
    """Return the vendor and the fields of a FLAC or single-stream Ogg file, surrogate-escaped.

    Keys are in lower case. Any other file has no fields.
    """
    block = io.BytesIO(_read_comment_block(source))

    def read_string() -> str:
        return block.read(int.from_bytes(block.read(4), "little")).decode(errors="surrogateescape")

    vendor, count = read_string(), int.from_bytes(block.read(4), "little")
    entries = (entry.partition("=") for entry in islice(iter(read_string, ""), count))
    return vendor, [(key.lower(), value) for key, _, value in entries]


def copy_flac(source: BinaryIO, target: BinaryIO, comments: bytes) -> None:
    """Copy a FLAC file, with `comments` as its comment block."""
    if len(comments) > _MAX_FLAC_BLOCK_BYTES:
        raise VQSpeechError(
            f"the tags take {len(comments)} bytes, and FLAC holds {_MAX_FLAC_BLOCK_BYTES}"
        )
    target.write(source.read(len(_FLAC_MAGIC)))
    blocks = [block for block in _read_flac_blocks(source) if block[0] != _FLAC_COMMENT_TYPE]
    for block_type, body in [*blocks, (_FLAC_COMMENT_TYPE | _FLAC_LAST_FLAG, comments)]:
        target.write(bytes([block_type]) + len(body).to_bytes(3) + body)
    shutil.copyfileobj(source, target)


def copy_ogg(source: BinaryIO, target: BinaryIO, comments: bytes) -> None:
    """Copy libsndfile's Ogg output, replacing its short comment packet with `comments`."""
    pages = _read_pages(source)
    first_page, comment_page = next(pages), next(pages)
    prefix = next(magic for magic in _OGG_FRAMING if comment_page.segments[0].startswith(magic))
    packet = prefix + comments + _OGG_FRAMING[prefix]
    starts = range(0, len(packet) + 1, _MAX_SEGMENT_BYTES)
    segments = [packet[start : start + _MAX_SEGMENT_BYTES] for start in starts]
    # In Vorbis, the setup packet follows on the same page.
    segments += comment_page.segments[_find_packet_ends(comment_page.segments)[0] :]
    header_pages = [first_page]
    for start in range(0, len(segments), _MAX_PAGE_SEGMENTS):
        page_segments = segments[start : start + _MAX_PAGE_SEGMENTS]
        is_continued = start > 0 and len(segments[start - 1]) == _MAX_SEGMENT_BYTES
        flags = _OGG_CONTINUED_FLAG * is_continued
        granule_position = 0 if _find_packet_ends(page_segments) else -1
        header_pages.append(_Page(flags, granule_position, first_page.serial_number, page_segments))
    for sequence_number, page in enumerate(chain(header_pages, pages)):
        target.write(_pack_page(page, sequence_number))


def _pack_string(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data


def _read_comment_block(source: BinaryIO) -> bytes:
    if source.read(len(_FLAC_MAGIC)) == _FLAC_MAGIC:
        blocks = _read_flac_blocks(source)
        return next((body for block_type, body in blocks if block_type == _FLAC_COMMENT_TYPE), b"")
    source.seek(0)
    segments: list[bytes] = []
    for page in islice(_read_pages(source), 1, None):
        packet_ends = _find_packet_ends(page.segments)
        segments += page.segments[: packet_ends[0]] if packet_ends else page.segments
        if packet_ends:
            break
    packet = b"".join(segments)
    return next((packet[len(magic) :] for magic in _OGG_FRAMING if packet.startswith(magic)), b"")


def _read_flac_blocks(source: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each metadata block."""
    while header := source.read(4):
        yield header[0] & ~_FLAC_LAST_FLAG, source.read(int.from_bytes(header[1:]))
        if header[0] & _FLAC_LAST_FLAG:
            return


def _read_pages(source: BinaryIO) -> Iterator[_Page]:
    while len(header := source.read(_OGG_HEADER.size)) == _OGG_HEADER.size:
        magic, flags, granule_position, serial_number, _, _, count = _OGG_HEADER.unpack(header)
        if magic != _OGG_MAGIC:
            return
        sizes = source.read(count)
        body = io.BytesIO(source.read(sum(sizes)))
        yield _Page(flags, granule_position, serial_number, list(map(body.read, sizes)))


def _find_packet_ends(segments: Sequence[bytes]) -> list[int]:
    """Return the index after each segment that ends a packet."""
    return [
        end for end, segment in enumerate(segments, start=1) if len(segment) < _MAX_SEGMENT_BYTES
    ]


def _pack_page(page: _Page, sequence_number: int) -> bytes:
    header = _OGG_HEADER.pack(_OGG_MAGIC, *page[:3], sequence_number, 0, len(page.segments))
    data = header + bytes(map(len, page.segments)) + b"".join(page.segments)
    # Ogg's CRC is zlib's with the bit order reversed, and with no initial or final inversion.
    crc = zlib.crc32(data.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    crc_bytes = crc.to_bytes(4).translate(_REVERSED_BITS)
    return data[:_OGG_CRC_OFFSET] + crc_bytes + data[_OGG_CRC_OFFSET + len(crc_bytes) :]
