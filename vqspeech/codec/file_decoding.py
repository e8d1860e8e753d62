"""Decoding of .vqs files: one `StreamDecoder` for each chained stream, with crossfades between."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio import Resampler, check_sample_rate
from vqspeech.codebook import CodebookSource
from vqspeech.codec.chained_stream import ChainedStream, compute_output_seconds, get_max_sample_rate
from vqspeech.codec.decoder import Missing, StreamDecoder, concatenate_chunks
from vqspeech.codec.file_reader import FileReader
from vqspeech.codec.seeking import TimeRange
from vqspeech.container.segment import Segment
from vqspeech.synthesis.crossfade import apply_crossfade, count_crossfade_samples
from vqspeech.utils.threads import resolve_thread_count

_NO_SAMPLES = np.zeros(0, np.float32)
_SegmentBatches = Iterable[list[Segment]]


def decode(
    data: bytes,
    *,
    codebook: CodebookSource = None,
    sample_rate: int | None = None,
    threads: int | None = None,
    start: float | None = None,
    end: float | None = None,
) -> tuple[Float32, int]:
    """Decode the bytes of a .vqs file, and return mono float32 samples and their rate in Hz.

    `sample_rate` defaults to the codebook's. A bundled or embedded codebook is found by its
    identity. `start` and `end`, in seconds, select a range, and `end` is clamped to the length of
    the recording. Any damage before `end` raises `VQSpeechError`; `salvage` recovers the rest.

        samples, sample_rate = decode(data)
        minute, sample_rate = decode(data, start=3600, end=3660)
    """
    stream = decode_stream(
        [data], codebook=codebook, sample_rate=sample_rate, threads=threads, start=start, end=end
    )
    return stream.decode_to_array(), stream.sample_rate


def salvage(
    data: bytes,
    *,
    codebook: CodebookSource = None,
    sample_rate: int | None = None,
    threads: int | None = None,
    start: float | None = None,
    end: float | None = None,
) -> tuple[Float32, int, Missing]:
    """Decode like `decode`, with silence for damaged segments, and also return what is missing."""
    time_range = TimeRange.from_arguments(start, end)
    reader = FileReader([data], codebook, salvage=True, time_range=time_range)
    stream = DecodedStream(reader, sample_rate, threads)
    return stream.decode_to_array(), stream.sample_rate, stream.missing


def decode_stream(
    chunks: Iterable[bytes],
    *,
    codebook: CodebookSource = None,
    sample_rate: int | None = None,
    threads: int | None = None,
    salvage: bool = False,
    start: float | None = None,
    end: float | None = None,
) -> "DecodedStream":
    """Decode a .vqs file from `chunks` of bytes, in bounded memory.

    The header is read immediately. Each segment's samples are yielded before the next chunk is
    requested, so damage raises `VQSpeechError` only when iteration reaches it.

        with open("talk.vqs", "rb") as file:
            for samples in decode_stream(iter(file.read1, b"")):
                play(samples)
    """
    time_range = TimeRange.from_arguments(start, end)
    reader = FileReader(chunks, codebook, salvage=salvage, time_range=time_range)
    return DecodedStream(reader, sample_rate, threads)


class DecodedStream:
    """A single-use iterable of chunks of float32 samples at `sample_rate`.

    After iteration, `missing` and `damaged_bytes` report what salvage skipped. If one of several
    concatenated files is truncated, its entry in `missing.spans` has zero length.
    """

    def __init__(self, reader: FileReader, sample_rate: int | None, threads: int | None) -> None:
        self._reader, self._threads = reader, resolve_thread_count(threads)
        # The default rate must be reported before any later chained stream has been read.
        self._is_rate_provisional = sample_rate is None
        self.sample_rate = (
            reader.first_stream.info.sample_rate
            if sample_rate is None
            else check_sample_rate(sample_rate)
        )
        self.missing = Missing()
        # The previous stream's synthesis past its end, at that stream's rate.
        self._continuation = _NO_SAMPLES

    def __iter__(self) -> Iterator[Float32]:
        streams = self._reader.read_streams()
        return self._decode_streams((stream, stream.read_batches()) for stream in streams)

    def decode_to_array(self) -> Float32:
        """Return all the samples as one array. Every checksum is verified before decoding."""
        streams = {stream: [stream.read_segments()] for stream in self._reader.read_streams()}
        if self._is_rate_provisional:
            self.sample_rate, self._is_rate_provisional = get_max_sample_rate(streams), False
        # Rounding may add one sample for each group of streams that share a rate.
        max_samples = round(compute_output_seconds(streams) * self.sample_rate) + len(streams)
        chunks = self._decode_streams(streams.items())
        return concatenate_chunks(chunks, max_samples, self.sample_rate)

    @property
    def damaged_bytes(self) -> int:
        return self._reader.damaged_bytes

    def _decode_streams(
        self, streams: Iterable[tuple[ChainedStream, _SegmentBatches]]
    ) -> Iterator[Float32]:
        """Yield the samples of all `streams` at the output rate, and then set `missing`."""
        gaps: list[tuple[float, float]] = []
        previous, resampler = None, _CrossfadingResampler(self.sample_rate, self.sample_rate)
        for rate, group in groupby(streams, lambda item: item[0].info.sample_rate):
            if rate > self.sample_rate and self._is_rate_provisional:
                warnings.warn(
                    f"a later part is at {rate} Hz, and is decoded at the first part's "
                    f"{self.sample_rate} Hz: set `sample_rate=` to {rate} to keep its bandwidth",
                    stacklevel=1,
                )
            # Across a change of rate, the crossfade runs at the output rate.
            tail, continuation = resampler.flush(self._continuation)
            if previous:
                yield tail
            resampler = _CrossfadingResampler(rate, self.sample_rate, continuation)
            self._continuation = _NO_SAMPLES
            for stream, batches in group:
                if previous and previous.output_range and not previous.parser.ended:
                    gaps.append((stream.start_seconds, stream.start_seconds))
                yield from map(resampler.push, self._decode_stream(stream, batches, gaps))
                previous = stream
        yield resampler.flush(_NO_SAMPLES)[0]
        assert previous is not None
        has_last_stream = not self._reader.stream_counter.remaining_count
        ended = (previous.parser.ended and has_last_stream) or previous.reaches_range_end
        end_seconds = previous.sample_to_seconds(previous.output_range.stop)
        self.missing = Missing(tuple(gaps), ended, end_seconds)

    def _decode_stream(
        self, stream: ChainedStream, batches: _SegmentBatches, gaps: list[tuple[float, float]]
    ) -> Iterator[Float32]:
        """Yield the requested samples of `stream` at its own rate, and append to `gaps`."""
        batches = filter(None, batches)
        if (first_batch := next(batches, None)) is None:
            return
        continuation = self._continuation[: count_crossfade_samples(stream.info.sample_rate)]
        requested, position = stream.requested_range, stream.synthesis_range.start
        decoder = StreamDecoder(
            stream.codebook, threads=self._threads, synthesis_range=stream.synthesis_range
        )
        # The segments that seeking skipped must not count as a gap.
        first_sample = first_batch[0].start_block * stream.info.block_samples
        decoder.gap_tracker.end_sample = min(first_sample, position)
        chunks = chain.from_iterable(map(decoder.decode_segments, chain([first_batch], batches)))
        for chunk in chain(chunks, decoder.flush()):
            apply_crossfade(chunk, position - stream.preroll_samples, continuation)
            yield chunk[max(requested.start - position, 0) : max(requested.stop - position, 0)]
            position += len(chunk)
        if position > stream.preroll_samples:
            self._continuation = decoder.continuation
        for start, end in decoder.gap_tracker.gaps:
            start, end = max(start, requested.start), min(end, requested.stop)
            if start < end:
                gaps.append((stream.sample_to_seconds(start), stream.sample_to_seconds(end)))


class _CrossfadingResampler:
    """Resamples consecutive streams of one rate, and crossfades into them from `continuation`."""

    def __init__(self, from_rate: int, to_rate: int, continuation: Float32 = _NO_SAMPLES) -> None:
        self._resampler = Resampler(from_rate, to_rate)
        self._from_rate, self._to_rate = from_rate, to_rate
        self._continuation = continuation[: count_crossfade_samples(to_rate)]
        self._input_count = self._output_count = 0

    def push(self, samples: Float32) -> Float32:
        self._input_count += len(samples)
        resampled = self._resampler.push(samples)
        apply_crossfade(resampled, self._output_count, self._continuation)
        self._output_count += len(resampled)
        return resampled

    def flush(self, continuation: Float32) -> tuple[Float32, Float32]:
        """Return the remaining samples, and their `continuation` at the output rate."""
        if not self._input_count:
            return _NO_SAMPLES, _NO_SAMPLES
        total_count = (self._input_count * self._to_rate + self._from_rate // 2) // self._from_rate
        resampled = np.concatenate([self._resampler.push(continuation), self._resampler.flush()])
        tail, surplus = np.split(resampled, [total_count - self._output_count])
        apply_crossfade(tail, self._output_count, self._continuation)
        return tail, surplus
