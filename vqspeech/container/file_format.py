"""The byte layout of .vqs files. A released version never changes.

Version 1 is a header followed by one record for each segment. Version 2 is a metadata header
followed by a version 1 file, and is written only when there is metadata to store.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from vqspeech.audio.metadata import Chapter
from vqspeech.container.checksums import compute_file_checksum
from vqspeech.container.constants import (
    CHECKSUM_BYTES,
    HEADER_BYTES,
    MAX_START_BLOCK,
    MAX_TAG_BYTES,
    METADATA_MAGIC,
)
from vqspeech.container.framing import compute_record_overhead, pack_record, write_file_header
from vqspeech.container.segment import Segment, StreamInfo
from vqspeech.core.status import Status
from vqspeech.errors import VQSpeechError

_METADATA_FIELDS = struct.Struct(">3sHHI")


def serialize_record(segment: Segment, info: StreamInfo) -> bytes:
    """Return the record of `segment`, preceded by the file header if it starts at block 0."""
    output = np.empty(compute_record_overhead(True) + len(segment.payload), np.uint8)
    position = segment.start_block, segment.sample_count, segment.is_last
    size = pack_record(info.identity, *position, segment.payload, output)
    if size == Status.TOO_LONG:
        hours = MAX_START_BLOCK * info.block_samples // (3600 * info.sample_rate)
        raise VQSpeechError(f"a file holds at most {hours} hours: split the recording")
    assert size > 0, "the segment exceeds the limits of a record"
    return output[:size].tobytes()


@dataclass(frozen=True)
class MetadataHeader:
    """The optional header of a chained stream, which version 2 adds.

    Attributes:
        tags: text metadata, by lower-case key.
        preroll_blocks: the blocks at the start of the first segment that are not output.
        codebook: the bytes of an embedded .vqb file of any version, or none.
        chapters: their times count from the end of the pre-roll.
        following_stream_count: set by `join` in its first stream, to detect a missing one.
        preceding_stream_count: set by `join` in its last stream, for the same purpose.
    """

    tags: Mapping[str, str] = field(default_factory=dict)
    preroll_blocks: int = 0
    codebook: bytes = b""
    chapters: tuple[Chapter, ...] = ()
    following_stream_count: int = 0
    preceding_stream_count: int = 0

    def pack_entries(self) -> bytes:
        """Return the tag block without its checksum."""
        entries = [f"{key}={value}" for key, value in self.tags.items()]
        for start_ms, end_ms, title in self.chapters:
            duration = f"+{end_ms - start_ms}" if end_ms > start_ms else ""
            entries.append(f"=c{start_ms}{duration} {title}")
        counts = {"f": self.following_stream_count, "p": self.preceding_stream_count}
        entries += [f"={code}{count}" for code, count in counts.items() if count]
        return "\0".join(entries).encode()

    def pack(self) -> bytes:
        """Return the serialized header, which is empty if every field has its default."""
        if self == EMPTY_METADATA:
            return b""
        entries = self.pack_entries()
        if len(entries) > MAX_TAG_BYTES:
            raise VQSpeechError(
                f"the tags take {len(entries)} bytes, and a file holds {MAX_TAG_BYTES}: "
                "shorten them"
            )
        prefix = _METADATA_FIELDS.pack(
            METADATA_MAGIC, self.preroll_blocks, len(entries), len(self.codebook)
        )
        return append_checksum(prefix) + (entries and append_checksum(entries)) + self.codebook


EMPTY_METADATA = MetadataHeader()


def pack_header(version: int, identity: bytes) -> bytes:
    """Return the file header of a stream of `version` and of the codebook `identity`."""
    header = np.empty(HEADER_BYTES, np.uint8)
    write_file_header(identity, version, header)
    return header.tobytes()


def append_checksum(data: bytes) -> bytes:
    return data + compute_file_checksum(0, data).to_bytes(CHECKSUM_BYTES)
