"""Incremental verification and salvage of the records of one chained stream."""

from typing import NamedTuple

from vqspeech.codec.file_headers import SALVAGE_HINT, is_stream_start
from vqspeech.codec.seeking import ALL_SAMPLES
from vqspeech.container.checksums import compute_record_seed
from vqspeech.container.constants import HEADER_BYTES, METADATA_PREFIX_BYTES, RECORD_VERSION
from vqspeech.container.file_format import pack_header
from vqspeech.container.record_parsing import (
    RecordHeader,
    find_sync_offset,
    is_valid_record,
    parse_record,
    skip_records,
)
from vqspeech.container.segment import Segment, StreamInfo, compute_max_gap_samples
from vqspeech.errors import VQSpeechError


class StreamPosition(NamedTuple):
    """The totals of the streams that precede a position in a file."""

    seconds: float = 0.0
    gap_seconds: float = 0.0
    read_bytes: int = 0


FILE_START = StreamPosition()


class RecordParser:
    """Parses one stream, starting at its header. The result does not depend on the chunking.

    Segments that end before `sample_range` are verified but not returned. After that range or the
    last segment, the parser sets `stopped` and leaves the following bytes in `unread`.

    The first error raises, unless `salvage` is set. In that case, bytes that start no valid record
    are skipped and counted in `damaged_bytes`, until a metadata header or one of `known_headers`
    starts another stream.
    """

    def __init__(
        self,
        info: StreamInfo,
        *,
        salvage: bool = False,
        sample_range: range = ALL_SAMPLES,
        known_headers: tuple[bytes, ...] = (),
        start_position: StreamPosition = FILE_START,
    ) -> None:
        self.unread = b""
        self.read_bytes = self.damaged_bytes = 0
        self.end_sample = self.gap_samples = 0
        self.ended = self.stopped = False
        self._info, self._salvage, self._sample_range = info, salvage, sample_range
        self._known_headers, self._start_position = known_headers, start_position
        self._seed = compute_record_seed(info.identity, RECORD_VERSION)
        self._record = RecordHeader()

    def push(self, data: bytes, *, final: bool = False) -> list[Segment]:
        """Return the segments that `data` completes. `final` means that no more bytes follow."""
        data, offset, record = self.unread + data, 0, self._record
        if self.read_bytes == 0:
            if len(data) < HEADER_BYTES and not final:
                self.unread = data
                return []
            if data.startswith(pack_header(RECORD_VERSION, self._info.identity)):
                offset = HEADER_BYTES
            elif not self._salvage:
                raise self._create_error(may_be_truncated=False)
        segments = []
        while not self.stopped and (offset := self._parse_next_record(data, offset)) < len(data):
            if record.end > len(data) and not final:
                break
            if self._is_acceptable(data):
                segment = self._accept_record(data)
                if self.end_sample >= self._sample_range.start:
                    segments.append(segment)
                offset = record.end
            elif not self._salvage:
                raise self._create_error(may_be_truncated=record.end > len(data))
            elif offset + METADATA_PREFIX_BYTES > len(data) and not final:
                break
            elif self.read_bytes + offset and is_stream_start(data, offset, self._known_headers):
                self.stopped = True
            else:
                offset = self._skip_damage(data, offset, final)
        if final and not self.stopped and not self._salvage:
            raise self._create_error(may_be_truncated=True)
        self.stopped |= final
        self.unread = data[offset:]
        self.read_bytes += offset
        return segments

    def _parse_next_record(self, data: bytes, offset: int) -> int:
        """Parse the record after any valid ones before the sample range, and return its offset."""
        record, start, block_samples = (
            self._record,
            self._sample_range.start,
            self._info.block_samples,
        )
        parse_record(data, offset, record)
        if 0 < self.end_sample < start:
            self.end_sample = skip_records(
                data, record, self._seed, block_samples, self.end_sample, start
            )
        return record.offset

    def _is_acceptable(self, data: bytes) -> bool:
        """Return whether the parsed record is valid, and starts where the next segment may."""
        info, record, start_sample = self._info, self._record, self.end_sample
        if self._salvage:
            start, start_sample = self._start_position, record.start_block * info.block_samples
            received_bytes = start.read_bytes + self.read_bytes + record.offset
            limit = compute_max_gap_samples(received_bytes, info.sample_rate)
            earlier_gap_samples = self.gap_samples + start.gap_seconds * info.sample_rate
            if not 0 <= start_sample - self.end_sample <= max(limit - earlier_gap_samples, 0):
                return False
        return is_valid_record(data, record, self._seed, info.block_samples, start_sample)

    def _accept_record(self, data: bytes) -> Segment:
        record = self._record
        start_sample = record.start_block * self._info.block_samples
        self.gap_samples += start_sample - self.end_sample
        self.end_sample = start_sample + record.sample_count
        self.ended = record.is_last
        self.stopped = record.is_last or self.end_sample >= self._sample_range.stop
        payload = data[record.payload_offset : record.payload_end]
        return Segment(record.start_block, record.sample_count, record.is_last, payload)

    def _skip_damage(self, data: bytes, offset: int, final: bool) -> int:
        """Return the first offset after `offset` at which a record or a header may start."""
        end = find_sync_offset(
            data, offset + 1, self._record, self._seed, self._info.block_samples, final
        )
        self.damaged_bytes += end - offset
        return end

    def _create_error(self, *, may_be_truncated: bool) -> VQSpeechError:
        seconds = self._start_position.seconds + self.end_sample / self._info.sample_rate
        state = "truncated or damaged" if may_be_truncated else "damaged"
        return VQSpeechError(f"the file is {state} after {seconds:.1f} s: {SALVAGE_HINT}")
