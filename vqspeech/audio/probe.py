"""Format detection by signature, and the boundaries of concatenated files.

Given files concatenated as by `cat`, libsndfile and FFmpeg either stop after the first or decode
the next header as samples. The boundaries are therefore found here, before decoding.
"""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Self

import numpy as np

from vqspeech.utils.atomic_files import is_stream

UNKNOWN_FORMAT_MESSAGE = "not audio in a known format, or truncated"
# Used only to distinguish an unreadable recording from another file, never to choose a decoder.
AUDIO_SUFFIXES = (
    *(".wav", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".mp3", ".ogg"),
    *(".opus", ".spx", ".m4a", ".aac", ".3gp", ".amr", ".wma", ".webm", ".mp4", ".mov", ".mkv"),
    *(".mka", ".m4b", ".oga", ".rf64"),
)

# Enough for any signature.
_SIGNATURE_BYTES = 48
_MAX_TAG_PADDING_BYTES = 1 << 12
_ID3 = re.compile(rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}", re.DOTALL)
# Layer III's bit rates in kbit/s: for MPEG-1, then for the half and quarter sample rates.
_MP3_KBITS = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
)
_MIN_CONSECUTIVE_FRAMES = 4
_OGG_FIRST_PAGE_FLAG = 2
_OGG_LAST_PAGE_FLAG = 4
_MP3_SYNC = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
# Small enough to stay in the CPU cache.
_SEARCH_BYTES = 1 << 16
_ID3V1_BYTES = 128
# Headerless samples have no signature.
RAW_SUFFIXES = (".raw", ".pcm", ".sln", ".s16", ".sw", ".ul", ".al", ".ulaw", ".alaw", ".gsm")
_RECORDING_SUFFIXES = frozenset(
    (
        *AUDIO_SUFFIXES,
        *RAW_SUFFIXES,
        # Dictation machines and voice recorders.
        *(".dss", ".ds2", ".dvf", ".msv", ".dct", ".act", ".zvr", ".sc4", ".vy4", ".oma", ".aa3"),
        # Telephony and messengers.
        *(".vox", ".g722", ".g723", ".g726", ".g729", ".ilbc", ".lbc", ".awb", ".qcp", ".silk"),
        *(".slk", ".sln16", ".3ga", ".3g2", ".3gpp", ".c2"),
        # Other audio formats.
        *(".wave", ".bwf", ".snd", ".voc", ".nist", ".shn", ".ape", ".wv", ".tta", ".tak", ".mpc"),
        *(".mp2", ".mpga", ".ac3", ".eac3", ".dsf", ".dff", ".ra", ".weba", ".m4p", ".aa", ".aax"),
        # Audio editors' projects that contain the samples.
        ".aup3",
        # Video.
        *(".avi", ".wmv", ".asf", ".flv", ".m4v", ".mpg", ".mpeg", ".m2ts", ".ogv", ".rm", ".mxf"),
    )
)
# Signatures that are not in `FORMATS`, which lists only the formats that can be concatenated.
_OTHER_SIGNATURES = re.compile(
    rb"[\x01-\x08](dss|ds2)"  # Digital Speech Standard, after a version byte
    rb"|MS_VOICE"  # Sony voice recorders
    rb"|\x02?#!(SILK|iLBC|AMR)"
    rb"|RIFF.{4}(QLCM|AVI )"
    rb"|Creative Voice File|wvpk|TTA1|ajkg|\.ra\xfd|\.RMF",
    re.DOTALL,
)


class RandomAccessFile(NamedTuple):
    """Random access to an open file. Each read moves the descriptor's position."""

    descriptor: int
    size: int

    @classmethod
    def from_file(cls, file: BinaryIO) -> Self:
        return cls(file.fileno(), os.fstat(file.fileno()).st_size)

    def read(self, start: int, count: int) -> bytes:
        os.lseek(self.descriptor, min(start, self.size), os.SEEK_SET)
        return os.read(self.descriptor, count)

    def read_uint(
        self, start: int, width: int, byte_order: Literal["big", "little"] = "big"
    ) -> int:
        return int.from_bytes(self.read(start, width), byte_order)


def read_wav_end(file: RandomAccessFile, start: int) -> int:
    """Return the end offset that the WAV header at offset `start` declares."""
    name = file.read(start, 4)
    if name in (b"RF64", b"BW64"):
        return start + 8 + file.read_uint(start + 20, 8, "little")
    return start + 8 + file.read_uint(start + 4, 4, "big" if name == b"RIFX" else "little")


def _read_wave64_end(file: RandomAccessFile, start: int) -> int:
    return start + file.read_uint(start + 16, 8, "little")


def _read_aiff_end(file: RandomAccessFile, start: int) -> int:
    return start + 8 + file.read_uint(start + 4, 4)


def _read_au_end(file: RandomAccessFile, start: int) -> int:
    return start + file.read_uint(start + 4, 4) + file.read_uint(start + 8, 4)


def _read_caf_end(file: RandomAccessFile, start: int) -> int:
    end = start + 8
    while end < file.size and (size := file.read_uint(end + 4, 8)) <= file.size - end - 12:
        end += 12 + size
    return end


def _read_mp4_end(file: RandomAccessFile, start: int) -> int:
    end = start + file.read_uint(start, 4)
    while re.fullmatch(rb"(?!ftyp)[a-z]{4}", file.read(end + 4, 4)):
        size = file.read_uint(end, 4)
        end += max(file.read_uint(end + 8, 8) if size == 1 else size, 8)
    return end


def _read_matroska_end(file: RandomAccessFile, start: int) -> int:
    end = start
    for _ in ("header", "segment"):
        # A 4-byte element ID is followed by a size, whose leading zero bits encode its width.
        width = 9 - file.read_uint(end + 4, 1).bit_length()
        end += 4 + width + file.read_uint(end + 4, width) % (1 << 7 * width)
    return end


def _read_ogg_pages(file: RandomAccessFile, start: int) -> Iterator[tuple[bytes, int]]:
    """Yield the fixed header and the end offset of each consecutive page from offset `start`."""
    end = start
    while len(page := file.read(end, 27 + 255)) >= 27 and page.startswith(b"OggS"):
        end += 27 + page[26] + sum(page[27 : 27 + page[26]])
        yield page[:27], end


def _read_ogg_end(file: RandomAccessFile, start: int) -> int:
    """Return the end offset of the Ogg file at `start`.

    The first pages of all streams precede any other page, so a later first page starts a new file.
    """
    end, is_past_first_pages = start, False
    for header, page_end in _read_ogg_pages(file, start):
        is_first_page = header[5] & _OGG_FIRST_PAGE_FLAG
        if is_first_page and is_past_first_pages:
            break
        is_past_first_pages, end = not is_first_page, page_end
    return end


def has_single_ogg_audio_page(file: RandomAccessFile) -> bool:
    """Return whether an Ogg file has one logical stream, whose first audio page is its last."""
    for index, (header, _) in enumerate(_read_ogg_pages(file, 0)):
        if index and header[5] & _OGG_FIRST_PAGE_FLAG:
            return False
        # The granule position is 0 on header pages, and -1 where no packet ends.
        if int.from_bytes(header[6:14], "little", signed=True) > 0:
            return bool(header[5] & _OGG_LAST_PAGE_FLAG)
    return False


class Format(NamedTuple):
    """Describes how to recognize a file format, and how to find where a file ends."""

    signature: bytes
    """A regular expression for a file's first bytes."""
    search_keys: tuple[tuple[bytes, int], ...] = ()
    """Three-byte strings to search for, each with its offset in the signature."""
    read_declared_end: Callable[[RandomAccessFile, int], int] | None = None
    body_marker: bytes = b""
    """The bytes that follow the headers, for a format whose headers may hold another signature."""


MP3 = Format(
    # The frame that declares a file's length. VBRI is Fraunhofer's variant.
    _MP3_SYNC + rb".{4}(\0{7}|\0{15}|\0{30})(Xing|Info|VBRI)",
    (*((name, offset) for name in (b"Xin", b"Inf") for offset in (13, 21, 36)), (b"VBR", 36)),
)
# These two signatures match the start of every frame, and often match other data by chance.
MP3_FRAME = Format(_MP3_SYNC + rb"[\x10-\xeb]")
AAC_FRAME = Format(rb"\xff[\xf0\xf1\xf8\xf9]")
FORMATS = (
    Format(rb"(RIF[FX]|RF64|BW64).{4}WAVE", ((b"RIF", 0), (b"RF6", 0), (b"BW6", 0)), read_wav_end),
    Format(rb"OggS\0\x02\0{8}", ((b"Ogg", 0),), _read_ogg_end, b"OggS\0\0"),
    Format(rb"riff\x2e\x91\xcf\x11", ((b"rif", 0),), _read_wave64_end),
    Format(rb"FORM.{4}AIF[FC]", ((b"FOR", 0),), _read_aiff_end),
    Format(rb"\.snd\0\0.{6}\0\0\0[\x01-\x1b]", ((b".sn", 0),), _read_au_end),
    Format(rb"caff\0\x01\0\0desc", ((b"caf", 0),), _read_caf_end),
    Format(rb"NIST_1A\n", ((b"NIS", 0),)),
    Format(rb"fLaC[\0\x80]\0\0\x22", ((b"fLa", 0),)),
    Format(rb"#!AMR(-WB)?\n", ((b"#!A", 0),)),
    # Exclude the image formats that use the same box structure.
    Format(rb"\0\0\0.ftyp(?!hei|avi|mif|msf|crx)", ((b"fty", 4),), _read_mp4_end),
    Format(
        rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",
        ((b"\x1a\x45\xdf", 0),),
        _read_matroska_end,
        b"\x1f\x43\xb6\x75",
    ),
    # WMA.
    Format(rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", ((b"\x30\x26\xb2", 0),)),
    MP3,
    MP3_FRAME,
    AAC_FRAME,
)


def skip_id3_tags(file: RandomAccessFile, start: int) -> int:
    """Return the offset after any ID3v2 tags at offset `start`."""
    while _ID3.match(header := file.read(start, 10)):
        footer = 10 * bool(header[5] & 0x10)
        start += 10 + footer + sum(byte << 7 * index for index, byte in enumerate(header[:5:-1]))
        # Some tag editors add padding beyond the declared size.
        padding = file.read(start, _MAX_TAG_PADDING_BYTES)
        start += len(padding) - len(padding.lstrip(b"\0"))
    return start


def detect_format(file: RandomAccessFile, start: int) -> Format | None:
    """Return the format of a file at offset `start`, after any ID3v2 tags, or None if unknown."""
    signature = file.read(skip_id3_tags(file, start), _SIGNATURE_BYTES)
    return next(
        (candidate for candidate in FORMATS if re.match(candidate.signature, signature, re.DOTALL)),
        None,
    )


def is_file_start(file: RandomAccessFile, start: int) -> bool:
    """Return whether the bytes at `start` match a signature too specific to occur by chance."""
    file_format = detect_format(file, start)
    return file_format is not None and (
        bool(file_format.search_keys) or skip_id3_tags(file, start) > start
    )


def is_frame_sequence_start(file: RandomAccessFile, start: int) -> bool:
    """Return whether several consecutive MP3 or AAC frames begin at offset `start`."""
    file_format = detect_format(file, start)
    for _ in range(_MIN_CONSECUTIVE_FRAMES):
        header = file.read(start, 6)
        if file_format not in (MP3_FRAME, AAC_FRAME) or not re.match(file_format.signature, header):
            return False
        frame_bytes = (
            _parse_mp3_frame_size(header)
            if file_format is MP3_FRAME
            else _parse_aac_frame_size(header)
        )
        if not frame_bytes:
            return False
        start += frame_bytes
    return True


def _parse_mp3_frame_size(header: bytes) -> int:
    rate_shift = {3: 0, 2: 1, 0: 2}[header[1] >> 3 & 3]
    sample_rate = (44100, 48000, 32000, 0)[header[2] >> 2 & 3] >> rate_shift
    sample_count, kbits = 576 if rate_shift else 1152, _MP3_KBITS[bool(rate_shift)][header[2] >> 4]
    return sample_count * kbits * 125 // sample_rate + (header[2] >> 1 & 1) if sample_rate else 0


def _parse_aac_frame_size(header: bytes) -> int:
    return int.from_bytes(header[3:6]) >> 5 & 0x1FFF


# (search key, offset from the start of a file). An ID3v1 tag ends the preceding file.
_SEARCH_KEYS = [
    *(key for file_format in FORMATS for key in file_format.search_keys),
    (b"ID3", 0),
    (b"TAG", -_ID3V1_BYTES),
]
_KEY_OFFSETS = {
    name: [offset for other, offset in _SEARCH_KEYS if other == name] for name, _ in _SEARCH_KEYS
}
# At any alignment, two bytes of a three-byte key form an aligned 16-bit word. This table marks
# those words.
_IS_KEY_WORD = np.zeros(1 << 16, bool)
_IS_KEY_WORD[np.frombuffer(b"".join(name[:2] + name[1:] for name in _KEY_OFFSETS), np.uint16)] = (
    True
)


def find_concatenated_files(file: RandomAccessFile) -> Iterator[range]:
    """Yield the byte range of each concatenated file in `file`. Usually there is only one."""
    start = 0
    while start < file.size:
        end = _find_file_end(file, start)
        yield range(skip_id3_tags(file, start), end)
        start = end


def _find_file_end(file: RandomAccessFile, start: int) -> int:
    """Return the end offset of the concatenated file that begins at offset `start`."""
    file_format = detect_format(file, start)
    if file_format is None:
        return file.size
    start = skip_id3_tags(file, start)
    declared_end = (
        file_format.read_declared_end(file, start) if file_format.read_declared_end else start
    )
    if declared_end > start:
        for end in (declared_end, declared_end + 1):  # Allow one byte of padding.
            if end == file.size or is_file_start(file, end) or is_frame_sequence_start(file, end):
                return end
    # The length is missing or wrong: the file was piped, truncated or tagged later.
    headers = (
        file.read(start, _SEARCH_BYTES).partition(file_format.body_marker)[0]
        if file_format.body_marker
        else b""
    )
    for file_start in _find_file_starts(file, start + len(headers)):
        next_format = detect_format(file, file_start)
        # Broadcast AAC has tags between its frames, and FFmpeg reads through them.
        is_inline_tag = file_format is next_format is AAC_FRAME
        # A container may embed MP3 frames that are identical to those of a standalone file.
        is_embedded = next_format in (MP3, MP3_FRAME) and file_start < declared_end
        if not is_inline_tag and not is_embedded:
            return file_start
    return file.size


def _find_file_starts(file: RandomAccessFile, start: int) -> Iterator[int]:
    """Yield the offsets after `start` at which a file appears to begin."""
    for base in range(start, file.size, _SEARCH_BYTES):
        data = file.read(base, _SEARCH_BYTES + 2)
        words = np.frombuffer(data, np.uint16, len(data) // 2)
        for word_index in np.flatnonzero(_IS_KEY_WORD.take(words)).tolist():
            for index in (2 * word_index - 1, 2 * word_index):
                key = data[index : index + 3]
                for offset in _KEY_OFFSETS.get(key, ()):
                    file_start = base + index - offset
                    if file_start > start and (
                        is_file_start(file, file_start)
                        or (key == b"TAG" and detect_format(file, file_start) is MP3_FRAME)
                    ):
                        yield file_start


def resembles_recording(path: Path) -> bool:
    """Return whether `path` has the suffix or the signature of a recording."""
    # macOS stores a file's extended attributes under its name, with this prefix.
    if path.name.startswith("._") or is_stream(path):
        return False
    if path.suffix.lower() in _RECORDING_SUFFIXES:
        return True
    try:
        with open(path, "rb") as file:
            contents = RandomAccessFile.from_file(file)
            return (
                _OTHER_SIGNATURES.match(contents.read(0, _SIGNATURE_BYTES)) is not None
                or is_file_start(contents, 0)
                or is_frame_sequence_start(contents, 0)
            )
    except OSError:
        return False
