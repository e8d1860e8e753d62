"""An ID3v2.4 tag for an MP3 file, with the chapter frames of the ID3v2 chapter addendum."""

import re
import struct
from collections.abc import Sequence
from itertools import count

from vqspeech.audio.metadata import Chapter, Tags

MAX_CHAPTER_MS = 2**32 - 1

_UTF8 = b"\x03"
_NUMBER = r"[0-9]+(/[0-9]+)?"
_TIMESTAMP = (
    r"[0-9]{4}(-(0[1-9]|1[0-2])(-(0[1-9]|[12][0-9]|3[01])(T[0-2][0-9](:[0-5][0-9]){0,2})?)?)?"
)
# Each key's frame, and the syntax that it requires. Any other text goes into a TXXX frame.
_TEXT_FRAMES = {
    "title": (b"TIT2", ".*"),
    "artist": (b"TPE1", ".*"),
    "album": (b"TALB", ".*"),
    "album_artist": (b"TPE2", ".*"),
    "performer": (b"TPE3", ".*"),
    "composer": (b"TCOM", ".*"),
    "publisher": (b"TPUB", ".*"),
    "genre": (b"TCON", ".*"),
    "copyright": (b"TCOP", ".*"),
    "language": (b"TLAN", "[a-z]{3}"),
    "track": (b"TRCK", _NUMBER),
    "disc": (b"TPOS", _NUMBER),
    "date": (b"TDRC", _TIMESTAMP),
}
_MAX_TOC_ENTRIES = 255
_ORDERED_FLAG, _TOP_LEVEL_FLAG = 1, 2
_NO_BYTE_OFFSETS = b"\xff" * 8


def pack_tag(tags: Tags, chapters: Sequence[Chapter]) -> bytes:
    """Return an ID3v2.4 tag that holds `tags` and `chapters`."""
    frames = [_pack_text_frame(key, value) for key, value in tags.items()]
    element_ids = [b"ch%d\0" % index for index in range(len(chapters))]
    for element_id, chapter in zip(element_ids, chapters, strict=True):
        times = struct.pack(">II", chapter.start_ms, chapter.end_ms) + _NO_BYTE_OFFSETS
        title = _pack_text_frame("title", chapter.title) if chapter.title else b""
        frames.append(_pack_frame(b"CHAP", element_id + times + title))
    body = b"".join(frames + (_pack_table_of_contents(element_ids) if chapters else []))
    return b"ID3\x04\0\0" + _pack_size(len(body)) + body


def _pack_table_of_contents(element_ids: list[bytes]) -> list[bytes]:
    """Return CTOC frames for `element_ids`, nested if one frame cannot list them all."""
    frames, table_ids = [], (b"toc%d\0" % index for index in count())

    def add_table(entries: list[bytes], flags: int) -> bytes:
        header = (table_id := next(table_ids)) + bytes([flags, len(entries)])
        frames.append(_pack_frame(b"CTOC", header + b"".join(entries)))
        return table_id

    while len(element_ids) > _MAX_TOC_ENTRIES:
        element_ids = [
            add_table(element_ids[start : start + _MAX_TOC_ENTRIES], _ORDERED_FLAG)
            for start in range(0, len(element_ids), _MAX_TOC_ENTRIES)
        ]
    add_table(element_ids, _ORDERED_FLAG | _TOP_LEVEL_FLAG)
    return frames


def _pack_text_frame(key: str, value: str) -> bytes:
    if key == "comment":
        # An unknown language, and an empty description.
        return _pack_frame(b"COMM", _UTF8 + b"XXX\0" + value.encode())
    if key in _TEXT_FRAMES and re.fullmatch(_TEXT_FRAMES[key][1], value, re.DOTALL):
        return _pack_frame(_TEXT_FRAMES[key][0], _UTF8 + value.encode())
    return _pack_frame(b"TXXX", _UTF8 + f"{key}\0{value}".encode())


def _pack_frame(frame_id: bytes, body: bytes) -> bytes:
    return frame_id + _pack_size(len(body)) + b"\0\0" + body


def _pack_size(size: int) -> bytes:
    """Return `size` as a synchsafe integer: 7 bits in each of 4 bytes."""
    return bytes(size >> shift & 0x7F for shift in (21, 14, 7, 0))
