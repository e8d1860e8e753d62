"""Reading of the headers that start each chained stream of a .vqs file, and their errors."""

from collections.abc import Iterable
from dataclasses import replace

from vqspeech.audio.metadata import Chapter
from vqspeech.codebook import CODEBOOK_MAGIC
from vqspeech.codec.peekable_reader import PeekableReader
from vqspeech.container.checksums import has_file_checksum
from vqspeech.container.constants import (
    IDENTITY_PREFIX_BYTES,
    METADATA_MAGIC,
    METADATA_PREFIX_BYTES,
    METADATA_VERSION,
    RECORD_VERSION,
)
from vqspeech.container.file_format import EMPTY_METADATA, MetadataHeader
from vqspeech.container.file_parsing import (
    EntryKind,
    MetadataEntry,
    PartHeader,
    count_remaining_parts,
    is_expected_part,
    matches_file_magic,
    parse_file_header,
    parse_metadata_entry,
    parse_metadata_prefix,
    parse_part_counts,
)
from vqspeech.errors import VQSpeechError

SALVAGE_HINT = "get a complete copy, or recover the rest with `salvage()`"
DAMAGED_HEADER_MESSAGE = "the file's header is damaged: recover it with `salvage()`"


class StreamCounter:
    """Checks a file's streams against the counts that `join` wrote, and raises if one is missing.

    With `salvage`, it only maintains `remaining_count`.
    """

    def __init__(self, *, salvage: bool = False) -> None:
        self._salvage = salvage
        self.remaining_count = 0

    def add_stream(self, metadata: MetadataHeader) -> None:
        counts = metadata.following_stream_count, metadata.preceding_stream_count
        if not self._salvage and not is_expected_part(self.remaining_count, *counts):
            raise VQSpeechError(f"some of the file's joined parts are missing: {SALVAGE_HINT}")
        self.remaining_count = count_remaining_parts(self.remaining_count, *counts)

    def check_end(self) -> None:
        if self.remaining_count and not self._salvage:
            raise VQSpeechError(
                f"the file is truncated, and lacks its last {self.remaining_count} joined part(s): "
                f"{SALVAGE_HINT}"
            )


def read_metadata_header(
    reader: PeekableReader, *, salvage: bool = False
) -> tuple[MetadataHeader, int]:
    """Return the next metadata header, or an empty one, and the count of bytes that were skipped.

    Only `salvage` skips bytes. An embedded codebook has its own checksum, which is verified when
    it is loaded.
    """
    if reader.peek(len(METADATA_MAGIC)) != METADATA_MAGIC:
        return EMPTY_METADATA, 0
    part = PartHeader()
    if not parse_metadata_prefix(reader.peek(METADATA_PREFIX_BYTES), 0, part):
        if salvage:
            return EMPTY_METADATA, 0
        raise VQSpeechError(f"the file's header is truncated or damaged: {SALVAGE_HINT}")
    reader.read(part.tags_offset)
    tag_block = reader.read(part.codebook_offset - part.tags_offset)
    codebook = reader.read(part.codebook_bytes)
    if not salvage and not reader.peek(1):
        raise VQSpeechError("the file is truncated before its speech: get a complete copy")
    if tag_block and not has_file_checksum(0, tag_block, 0, len(tag_block)):
        if not salvage:
            raise VQSpeechError(f"the file's tags are damaged: {SALVAGE_HINT}")
        return MetadataHeader({}, part.preroll_blocks, codebook), len(tag_block)
    metadata = parse_tags(tag_block[: part.tag_bytes])
    return replace(metadata, preroll_blocks=part.preroll_blocks, codebook=codebook), 0


def parse_tags(data: bytes) -> MetadataHeader:
    """Parse the result of `MetadataHeader.pack_entries`. Unknown entries are ignored."""

    def decode_text(offset: int, byte_count: int) -> str:
        return data[offset : offset + byte_count].decode(errors="replace")

    tags, chapters, entry, offset = {}, [], MetadataEntry(), 0
    while offset < len(data):
        offset = parse_metadata_entry(data, offset, entry)
        key = decode_text(entry.key_offset, entry.key_bytes)
        value = decode_text(entry.value_offset, entry.value_bytes)
        # The kernel rejects only the ASCII characters that are blank or unprintable.
        if entry.kind == EntryKind.TAG and key.isprintable():
            tags[key] = value
        elif entry.kind == EntryKind.CHAPTER:
            chapters.append(Chapter(entry.start_ms, entry.end_ms, value))
    part = PartHeader()
    parse_part_counts(data, part)
    return MetadataHeader(tags, 0, b"", tuple(chapters), part.following_count, part.preceding_count)


def check_file_header(header: bytes) -> bytes:
    """Return the prefix of the codebook's identity in `header`, or raise if that is not valid."""
    part = PartHeader()
    if not header:
        raise VQSpeechError("the input is empty: pass a .vqs file")
    if header.startswith(CODEBOOK_MAGIC):
        raise VQSpeechError("this is a codebook, not a .vqs file: pass it with `codebook=`")
    if not matches_file_magic(header, 0):
        raise VQSpeechError(
            "not a .vqs file, or its header is damaged: pass the output of the encoder"
        )
    if not parse_file_header(header, 0, part):
        raise VQSpeechError("the file is truncated within its header: get a complete copy")
    if part.version > METADATA_VERSION:
        raise VQSpeechError(
            f"the file is of a newer format (version {part.version}, not {METADATA_VERSION}), "
            "or its header is damaged: upgrade vqspeech"
        )
    if part.version != RECORD_VERSION:
        raise VQSpeechError(DAMAGED_HEADER_MESSAGE)
    return part.identity_prefix.to_bytes(IDENTITY_PREFIX_BYTES)


def is_stream_start(data: bytes, offset: int, headers: tuple[bytes, ...]) -> bool:
    """Return whether `data` has a metadata header or one of the file `headers` at `offset`."""
    return data.startswith(headers, offset) or parse_metadata_prefix(data, offset, PartHeader())


def merge_tags(headers: Iterable[MetadataHeader]) -> dict[str, str]:
    """Return the tags of all `headers`, with the first value of each key."""
    tags: dict[str, str] = {}
    for header in headers:
        tags |= {key: value for key, value in header.tags.items() if key not in tags}
    return tags
