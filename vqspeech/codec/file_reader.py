"""The reader of .vqs files: from chunks of bytes to chained streams of verified segments.

`encode` writes one stream, and `cat` and `join` chain several. Messages and reports call each one
a part. `FileReader` finds each stream's metadata and codebook, `ChainedStream` maps the requested
time range to its samples, and `RecordParser` verifies its records.
"""

import operator
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from vqspeech.codebook import (
    BUNDLED_CODEBOOKS,
    BUNDLED_IDENTITIES,
    CODEBOOK_MAGIC,
    Codebook,
    CodebookSource,
    find_bundled_codebook,
    resolve_codebook,
)
from vqspeech.codebook.vqb import MAX_FILE_BYTES
from vqspeech.codec.chained_stream import ChainedStream
from vqspeech.codec.file_headers import (
    SALVAGE_HINT,
    StreamCounter,
    check_file_header,
    is_stream_start,
    read_metadata_header,
)
from vqspeech.codec.peekable_reader import READ_BYTES, PeekableReader
from vqspeech.codec.record_parser import FILE_START
from vqspeech.codec.seeking import FULL_RANGE, VERIFY_ONLY, TimeRange
from vqspeech.container.constants import (
    FILE_MAGIC,
    HEADER_BYTES,
    MAX_CODEBOOK_OFFSET,
    METADATA_MAGIC,
    METADATA_PREFIX_BYTES,
    RECORD_VERSION,
)
from vqspeech.container.file_format import EMPTY_METADATA, MetadataHeader, pack_header
from vqspeech.container.segment import Segment
from vqspeech.errors import VQSpeechError

# How far salvage searches for a first segment, so that a large file of another type fails quickly.
MAX_SEARCH_BYTES = 1 << 18
# The offsets that salvage tries as the end of an embedded codebook. The first three bytes of a
# header occur by chance only once in 16 MB.
MAX_CODEBOOK_END_CANDIDATES = 32

# One codebook as a caller specifies it, or a tuple of those to try besides the bundled ones.
CodebookCandidates = CodebookSource | tuple[Codebook, ...]

# The files of a directory mostly embed the same codebook, whose tables are built on first use.
_load_embedded_codebook = lru_cache(maxsize=2)(Codebook.from_bytes)


class MissingCodebookError(VQSpeechError):
    """No available codebook has an identity that starts with `identity_prefix`."""

    def __init__(self, identity_prefix: bytes) -> None:
        super().__init__(identity_prefix)
        self.identity_prefix = identity_prefix

    def __str__(self) -> str:
        return (
            "the file was made with another codebook (its identity begins "
            f"{self.identity_prefix.hex()}), or its header is damaged: "
            "pass that codebook with `codebook=`"
        )


class FileReader:
    """Reads a .vqs file once, up to the end of `time_range`.

    The constructor reads as far as is needed to find the codebook of `first_stream`.
    """

    def __init__(
        self,
        chunks: Iterable[bytes],
        codebook: CodebookCandidates,
        *,
        salvage: bool = False,
        time_range: TimeRange = FULL_RANGE,
    ) -> None:
        # A bundled codebook is loaded only when a stream names it, or when salvage must try it.
        self._accepts_bundled = isinstance(codebook, tuple) or codebook in (None, "default")
        self._codebooks: tuple[Codebook, ...] = ()
        if isinstance(codebook, tuple):
            self._codebooks = codebook
        elif not self._accepts_bundled:
            self._codebooks = (resolve_codebook(codebook),)
        self._reader = PeekableReader(chunks)
        self._salvage, self._time_range = salvage, time_range
        self._position = FILE_START
        self.damaged_bytes = 0
        self.stream_counter = StreamCounter(salvage=salvage)
        self.first_stream = (
            self._salvage_first_stream() if salvage else self._open_stream(is_first=True)
        )

    def read_streams(self) -> Iterator[ChainedStream]:
        """Yield each stream in order. Records that the caller does not read are still verified."""
        stream: ChainedStream | None = self.first_stream
        while stream is not None:
            self.stream_counter.add_stream(stream.metadata)
            yield stream
            for _ in stream.read_batches():
                pass
            self._close_stream(stream)
            if stream.reaches_range_end:
                return
            stream = self._open_next_stream()
        self.stream_counter.check_end()
        start, duration = self._time_range.start, self._position.seconds
        if start and start >= duration and self._time_range is not VERIFY_ONLY:
            raise VQSpeechError(
                f"start ({start:g} s) is past the end of the recording ({duration:g} s)"
            )

    def _open_stream(self, *, is_first: bool) -> ChainedStream:
        """Open a stream without salvage. Only the first must match the caller's codebook."""
        metadata = self._read_metadata()
        identity_prefix = check_file_header(self._reader.peek(HEADER_BYTES))
        codebook = self._find_codebook(identity_prefix, is_first=is_first)
        return ChainedStream(
            self._reader, metadata, codebook, self._time_range, self._position, None
        )

    def _find_codebook(self, identity_prefix: bytes, *, is_first: bool) -> Codebook:
        """Return the codebook that a stream's header names, or raise `MissingCodebookError`."""
        for codebook in self._codebooks:
            if codebook.identity.startswith(identity_prefix):
                return codebook
        accepts_bundled = self._accepts_bundled or not is_first
        if accepts_bundled and (bundled := find_bundled_codebook(identity_prefix)) is not None:
            return bundled
        raise MissingCodebookError(identity_prefix)

    def _open_next_stream(self) -> ChainedStream | None:
        while magic := self._reader.peek(len(FILE_MAGIC)):
            if not self._salvage:
                if magic != FILE_MAGIC:
                    raise VQSpeechError(f"other bytes follow the end of the file: {SALVAGE_HINT}")
                return self._open_stream(is_first=False)
            metadata = self._read_metadata()
            if stream := self._probe_stream(metadata, self._list_all_codebooks()):
                return stream
            self._skip_to_next_stream()
        return None

    def _close_stream(self, stream: ChainedStream) -> None:
        self._reader.unread(stream.parser.unread)
        # Callers keep their streams, and each would otherwise retain up to READ_BYTES.
        stream.parser.unread = b""
        self.damaged_bytes += stream.parser.damaged_bytes
        self._position = stream.get_end_position()

    def _read_metadata(self) -> MetadataHeader:
        metadata, damaged_bytes = read_metadata_header(self._reader, salvage=self._salvage)
        self.damaged_bytes += damaged_bytes
        if metadata.codebook:
            self._add_embedded_codebook(metadata.codebook)
        return metadata

    def _add_embedded_codebook(self, data: bytes) -> None:
        try:
            embedded = _load_embedded_codebook(data)
        except VQSpeechError as error:
            if not self._salvage:
                raise VQSpeechError(f"within the file, {error}") from error
            self.damaged_bytes += len(data)
        else:
            if all(codebook.identity != embedded.identity for codebook in self._codebooks):
                self._codebooks = (embedded, *self._codebooks)

    def _list_all_codebooks(self) -> tuple[Codebook, ...]:
        return tuple(dict.fromkeys((*self._codebooks, *BUNDLED_CODEBOOKS)))

    def _list_first_codebooks(self) -> tuple[Codebook, ...]:
        return self._list_all_codebooks() if self._accepts_bundled else self._codebooks

    def _list_known_headers(self) -> tuple[bytes, ...]:
        identities = [codebook.identity for codebook in self._codebooks]
        identities += BUNDLED_IDENTITIES.values()
        return tuple(pack_header(RECORD_VERSION, identity) for identity in identities)

    def _salvage_first_stream(self) -> ChainedStream:
        metadata = self._read_metadata()
        if metadata == EMPTY_METADATA:
            self._salvage_embedded_codebook()
        header = self._reader.peek(HEADER_BYTES)
        while not (stream := self._probe_stream(metadata, self._list_first_codebooks())):
            next_bytes = self._reader.peek(METADATA_PREFIX_BYTES)
            if not is_stream_start(next_bytes, 0, self._list_known_headers()):
                self._find_codebook(check_file_header(header), is_first=True)
                raise VQSpeechError("no undamaged segment was found in the file: get another copy")
            metadata = self._read_metadata()
        return stream

    def _probe_stream(
        self, metadata: MetadataHeader, codebooks: tuple[Codebook, ...]
    ) -> ChainedStream | None:
        """Open a stream with the codebook under which a checksum first matches.

        The header may be damaged, so it only sets the order in which they are tried. Return None
        if another stream starts first, or if nothing matches within `MAX_SEARCH_BYTES`.
        """
        header, headers = self._reader.peek(HEADER_BYTES), self._list_known_headers()
        candidates = [
            ChainedStream(self._reader, metadata, each, self._time_range, self._position, headers)
            for each in sorted(
                codebooks, key=lambda each: pack_header(RECORD_VERSION, each.identity) != header
            )
        ]
        parsers = [candidate.parser for candidate in candidates]
        while not all(parser.stopped or parser.read_bytes > MAX_SEARCH_BYTES for parser in parsers):
            chunk = self._reader.read_chunk()
            for candidate in candidates:
                candidate.parse_chunk(chunk)
                if candidate.parser.end_sample or candidate.parser.ended:
                    return candidate
        self._close_stream(candidates[0])
        return None

    def _salvage_embedded_codebook(self) -> None:
        """Load the codebook, if any, from a metadata header whose prefix is damaged."""
        header = self._reader.peek(HEADER_BYTES)
        if header not in self._list_known_headers() and _resembles_metadata_magic(header):
            window = self._reader.peek(MAX_CODEBOOK_OFFSET + len(CODEBOOK_MAGIC))
            if (offset := window.find(CODEBOOK_MAGIC)) > 0:
                self.damaged_bytes += len(self._reader.read(offset))
                length = _find_codebook_end(self._reader.peek(MAX_FILE_BYTES + HEADER_BYTES))
                self._add_embedded_codebook(self._reader.read(length))

    def _skip_to_next_stream(self) -> None:
        headers = self._list_known_headers()
        while (data := self._reader.peek(READ_BYTES)) and not is_stream_start(data, 0, headers):
            # The last byte is kept, since it may be the first byte of the magic.
            count = offset if (offset := data.find(FILE_MAGIC, 1)) > 0 else max(len(data) - 1, 1)
            self.damaged_bytes += len(self._reader.read(count))


def read_segments(data: bytes, codebook: CodebookSource = None) -> tuple[Codebook, list[Segment]]:
    """Return the codebook and the verified segments of a file that is not joined or trimmed."""
    streams = FileReader([data], codebook).read_streams()
    (stream, segments), *others = ((stream, stream.read_segments()) for stream in streams)
    if others or stream.preroll_samples:
        raise VQSpeechError("the file is joined or trimmed, so it is not one sequence of segments")
    return stream.codebook, segments


def _resembles_metadata_magic(data: bytes) -> bool:
    """Return whether the start of `data` differs from `METADATA_MAGIC` in at most one byte."""
    return sum(map(operator.eq, data, METADATA_MAGIC)) >= len(METADATA_MAGIC) - 1


def _find_codebook_end(data: bytes) -> int:
    """Return the length of the codebook that starts `data` and precedes a header, or else 0."""
    pattern = re.escape(FILE_MAGIC + bytes([RECORD_VERSION]))
    for match in islice(re.finditer(pattern, data), MAX_CODEBOOK_END_CANDIDATES):
        with suppress(VQSpeechError):
            _load_embedded_codebook(data[: match.start()])
            return match.start()
    return 0
