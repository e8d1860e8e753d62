"""The properties of a .vqs file that can be read without decoding its payloads."""

from collections.abc import Sequence
from typing import Any

from vqspeech.codebook import BUNDLED_CODEBOOKS, Codebook, CodebookSource
from vqspeech.codec.arguments import check_bytes
from vqspeech.codec.chained_stream import (
    collect_chapters,
    compute_output_seconds,
    get_max_sample_rate,
)
from vqspeech.codec.file_headers import (
    DAMAGED_HEADER_MESSAGE,
    StreamCounter,
    check_file_header,
    merge_tags,
    read_metadata_header,
)
from vqspeech.codec.file_reader import FileReader, MissingCodebookError
from vqspeech.codec.peekable_reader import PeekableReader
from vqspeech.container.checksums import compute_record_seed, has_file_checksum
from vqspeech.container.constants import HEADER_BYTES, METADATA_VERSION, RECORD_VERSION
from vqspeech.container.file_format import EMPTY_METADATA, MetadataHeader
from vqspeech.container.file_parsing import PartHeader
from vqspeech.container.record_parsing import RecordHeader, measure_records, parse_record
from vqspeech.errors import VQSpeechError


def describe(data: bytes, *, codebook: CodebookSource = None) -> dict[str, Any]:
    """Return the properties of the .vqs file `data`, including its `tags` and `chapters`.

    If its codebook is not passed, bundled or embedded, `checked` is false and the properties that
    need the codebook are omitted. A joined file reports its first part's codebook and the highest
    sample rate of its parts. `tags` has the first value of each key, and `part_tags` has the tags
    of each part.
    """
    data = check_bytes(data, "a .vqs file")
    streams, segment_count, payload_bytes = [], 0, 0
    try:
        for stream in FileReader([data], codebook).read_streams():
            streams.append(stream)
            for batch in stream.read_batches():
                segment_count += len(batch)
                payload_bytes += sum(len(segment.payload) for segment in batch)
    except MissingCodebookError:
        if codebook is not None:
            raise
        return describe_unchecked(data, BUNDLED_CODEBOOKS)
    seconds, sample_rate = compute_output_seconds(streams), get_max_sample_rate(streams)
    headers = [stream.metadata for stream in streams]
    preroll_seconds = sum(stream.preroll_samples / stream.info.sample_rate for stream in streams)
    return _describe_container(data, headers) | {
        "codebook": streams[0].codebook.identity.hex(),
        "checked": True,
        "segments": segment_count,
        "samples": round(seconds * sample_rate),
        "sample_rate": sample_rate,
        "seconds": seconds,
        "muted_seconds": preroll_seconds,
        "bitrate": 8 * len(data) / seconds if seconds else None,
        "payload_bytes": payload_bytes,
        **_describe_tags(headers),
        "chapters": collect_chapters(streams),
    }


def describe_unchecked(data: bytes, known_codebooks: Sequence[Codebook]) -> dict[str, Any]:
    """Return the properties that the framing of `data` gives without a codebook.

    `samples` includes the pre-roll of a trim. The sample rate is unknown, so each chapter has its
    `part` number and times within that part. `known_codebooks` serve to detect a damaged header.
    """
    reader, stream_counter = PeekableReader([data]), StreamCounter()
    headers, identity_prefixes, segment_count, sample_count = [], [], 0, 0
    while reader.peek(1):
        metadata, _ = read_metadata_header(reader)
        stream_counter.add_stream(metadata)
        identity_prefix = check_file_header(reader.peek(HEADER_BYTES))
        part, first_record = (
            PartHeader(records_offset=reader.position + HEADER_BYTES),
            RecordHeader(),
        )
        if (end := measure_records(data, part)) > len(data):
            raise VQSpeechError("the file is truncated or damaged: get a complete copy")
        parse_record(data, part.records_offset, first_record)
        for codebook in known_codebooks:
            seed = compute_record_seed(codebook.identity, RECORD_VERSION)
            matches = has_file_checksum(seed, data, first_record.offset, first_record.end)
            if matches and not codebook.identity.startswith(identity_prefix):
                raise VQSpeechError(DAMAGED_HEADER_MESSAGE)
        headers.append(metadata)
        identity_prefixes.append(identity_prefix)
        segment_count += part.record_count
        sample_count += part.sample_count
        reader.read(end - reader.position)
    stream_counter.check_end()
    return _describe_container(data, headers) | {
        "codebook": identity_prefixes[0].hex(),
        "checked": False,
        "segments": segment_count,
        "samples": sample_count,
        **_describe_tags(headers),
        "chapters": [
            {"part": number, **chapter.to_dict()}
            for number, header in enumerate(headers, start=1)
            for chapter in header.chapters
        ],
    }


def _describe_container(data: bytes, headers: Sequence[MetadataHeader]) -> dict[str, Any]:
    has_metadata = any(header != EMPTY_METADATA for header in headers)
    return {
        "format_version": METADATA_VERSION if has_metadata else RECORD_VERSION,
        "bytes": len(data),
        "parts": len(headers),
        "embedded_bytes": sum(len(header.codebook) for header in headers),
    }


def _describe_tags(headers: Sequence[MetadataHeader]) -> dict[str, Any]:
    part_tags = [
        {"part": number, "tags": dict(header.tags)}
        for number, header in enumerate(headers, start=1)
        if header.tags
    ]
    return {"tags": merge_tags(headers), "part_tags": part_tags}
