"""One chained stream of a .vqs file: the samples, times and chapters in a requested range."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from vqspeech.audio.metadata import Chapter
from vqspeech.codebook import Codebook
from vqspeech.codec.arguments import get_stream_info
from vqspeech.codec.peekable_reader import PeekableReader
from vqspeech.codec.record_parser import RecordParser, StreamPosition
from vqspeech.codec.seeking import TimeRange
from vqspeech.container.file_format import MetadataHeader
from vqspeech.container.segment import Segment


class ChainedStream:
    """One stream of a file, as it is being read. Sample indices include its pre-roll.

    Attributes:
        start_seconds: the time in the file at which its output starts.
        requested_range: its samples within the requested time range, possibly past its end.
        synthesis_range: `requested_range` with the context that synthesis needs.
    """

    def __init__(
        self,
        reader: PeekableReader,
        metadata: MetadataHeader,
        codebook: Codebook,
        time_range: TimeRange,
        start_position: StreamPosition,
        salvage_headers: tuple[bytes, ...] | None,
    ) -> None:
        """`salvage_headers` are the headers that end a damaged stream. With None, damage raises."""
        self.metadata, self.codebook = metadata, codebook
        info = self.info = get_stream_info(codebook)
        self.start_seconds = start_position.seconds
        self.preroll_samples = metadata.preroll_blocks * info.block_samples
        self.requested_range = time_range.to_sample_range(
            self.start_seconds, info.sample_rate, self.preroll_samples
        )
        self.synthesis_range = time_range.add_context(
            self.requested_range, self.start_seconds, info.block_samples
        )
        self.parser = RecordParser(
            info,
            salvage=salvage_headers is not None,
            sample_range=self.synthesis_range,
            known_headers=salvage_headers or (),
            start_position=start_position,
        )
        self._reader, self._start_position = reader, start_position
        self._segments: list[Segment] = []

    @property
    def output_range(self) -> range:
        """The samples of `requested_range` that have been read so far."""
        requested = self.requested_range
        return range(requested.start, min(requested.stop, self.parser.end_sample))

    @property
    def reaches_range_end(self) -> bool:
        return self.parser.end_sample >= self.requested_range.stop

    def parse_chunk(self, chunk: bytes) -> None:
        """Parse `chunk` and queue its segments. An empty `chunk` marks the end of the file."""
        self._segments += self.parser.push(chunk, final=not chunk)

    def read_batches(self) -> Iterator[list[Segment]]:
        """Yield lists of the segments that overlap `synthesis_range`, as their bytes arrive."""
        while self._segments or not self.parser.stopped:
            if self._segments:
                batch, self._segments = self._segments, []
                yield batch
            else:
                self.parse_chunk(self._reader.read_chunk())

    def read_segments(self) -> list[Segment]:
        return list(chain.from_iterable(self.read_batches()))

    def sample_to_seconds(self, sample: int) -> float:
        """Return the time of `sample` from the start of the file."""
        return self.start_seconds + max(sample - self.preroll_samples, 0) / self.info.sample_rate

    def sample_to_ms(self, sample: int) -> int:
        """Return the time of `sample` from the end of this stream's pre-roll."""
        return round(1000 * max(sample - self.preroll_samples, 0) / self.info.sample_rate)

    def select_chapters(self) -> list[Chapter]:
        """Return the chapters that overlap `output_range`, clamped to it. Read the stream first."""
        output = self.output_range
        if not output and self.requested_range.start > self.preroll_samples:
            return []
        start_ms, end_ms = self.sample_to_ms(output.start), self.sample_to_ms(output.stop)
        # A chapter at or past the end of the stream belongs to its last sample.
        includes_end = self.parser.ended and output.stop == self.parser.end_sample
        return [
            chapter.clamp(start_ms, end_ms)
            for chapter in self.metadata.chapters
            if (chapter.start_ms >= start_ms or chapter.end_ms > start_ms)
            and (chapter.start_ms < end_ms or includes_end)
        ]

    def get_end_position(self) -> StreamPosition:
        """Return the file's totals, including what has been read of this stream."""
        start, parser = self._start_position, self.parser
        return StreamPosition(
            self.sample_to_seconds(parser.end_sample),
            start.gap_seconds + parser.gap_samples / self.info.sample_rate,
            start.read_bytes + parser.read_bytes,
        )


def compute_output_seconds(streams: Iterable[ChainedStream]) -> float:
    return sum(len(stream.output_range) / stream.info.sample_rate for stream in streams)


def get_max_sample_rate(streams: Collection[ChainedStream]) -> int:
    """Return the highest sample rate among the `streams` that produce output."""
    return max(stream.info.sample_rate for stream in select_output_streams(streams))


def select_output_streams(streams: Collection[ChainedStream]) -> Collection[ChainedStream]:
    """Return the `streams` that have samples in the time range, or all of them if none has."""
    return [stream for stream in streams if stream.output_range] or streams


def collect_chapters(streams: Iterable[ChainedStream]) -> list[dict[str, Any]]:
    """Return the chapters in the output of `streams`, with times from the start of that output."""
    chapters, seconds = [], 0.0
    for stream in streams:
        offset_ms = round(1000 * seconds) - stream.sample_to_ms(stream.output_range.start)
        chapters += [chapter.shift(offset_ms).to_dict() for chapter in stream.select_chapters()]
        seconds += compute_output_seconds([stream])
    return chapters
