"""The streaming decoder on threads that files, packets and `study` share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio import Resampler, check_sample_rate
from vqspeech.codebook import Codebook
from vqspeech.codec.seeking import ALL_SAMPLES
from vqspeech.codec.waveform_layer import WaveformMixer, WaveformRun, decode_payload
from vqspeech.config import Config
from vqspeech.container.segment import Gap, Segment, StreamInfo
from vqspeech.dsp.parameters import DecodedParameters
from vqspeech.errors import VQSpeechError
from vqspeech.payload.protocol import SILENT_PAYLOAD
from vqspeech.synthesis.pipeline import SynthesisTables
from vqspeech.synthesis.plc import LossConcealer, count_gap_chunk_blocks
from vqspeech.synthesis.synthesizer import Synthesizer
from vqspeech.utils.threads import map_ordered

# A batch of this size keeps the threads busy and needs a few tens of megabytes.
BATCH_SAMPLES = 1 << 21
# The maximum length of one input to the resampler.
MAX_CHUNK_SAMPLES = 1 << 16
# Two gigabytes of float32, or 18 hours at 8 kHz.
MAX_ARRAY_SAMPLES = 1 << 29

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Missing:
    """The gaps in what has been received.

    Attributes:
        spans: the (start, end) of each gap, in seconds.
        ended: whether the end has been received. If not, everything after `heard_seconds` is
            missing too, which for packets is every number from `next_packet` on.
        packets: the sequence numbers, from 0, of the packets that would fill `spans`.
        ambiguous: whether some packets may belong to another message with the same tag.
    """

    spans: tuple[tuple[float, float], ...] = ()
    ended: bool = False
    heard_seconds: float = 0.0
    packets: tuple[int, ...] = ()
    next_packet: int = 0
    ambiguous: bool = False

    @property
    def complete(self) -> bool:
        return self.ended and not self.spans and not self.ambiguous


class GapTracker:
    """Records the gaps between segments that are added in ascending order, in samples."""

    def __init__(self, info: StreamInfo | Config) -> None:
        self._sample_rate, self._block_samples = info.sample_rate, info.block_samples
        self.gaps: list[tuple[int, int]] = []
        self.end_sample = 0
        self.ended = False

    def add(self, segment: Segment) -> int:
        """Record `segment`, and return the length in samples of the gap before it."""
        start_sample = segment.start_block * self._block_samples
        gap_samples = start_sample - self.end_sample
        if gap_samples:
            self.gaps.append((self.end_sample, start_sample))
        self.end_sample, self.ended = start_sample + segment.sample_count, segment.is_last
        return gap_samples

    def get_missing(self, packet_blocks: int | None = None) -> Missing:
        """Return the gaps so far, with sequence numbers if packets hold `packet_blocks` blocks."""
        rate = self._sample_rate
        spans = tuple((start / rate, end / rate) for start, end in self.gaps)
        if packet_blocks is None:
            return Missing(spans, self.ended, self.end_sample / rate)
        packet_samples = packet_blocks * self._block_samples

        def to_sequence(sample: int) -> int:
            # Packet n starts less than one packet length before n × packet_samples.
            return -(-sample // packet_samples)

        packets = tuple(chain.from_iterable(range(*map(to_sequence, gap)) for gap in self.gaps))
        next_packet = max(to_sequence(self.end_sample), 1)
        return Missing(spans, self.ended, self.end_sample / rate, packets, next_packet)


class DecoderModel(NamedTuple):
    """The parts of a `Codebook` that synthesis uses, for a decoder of parameters alone.

    The post-filter runs only if `config` has an enhancement layer.
    """

    config: Config
    synthesis_tables: SynthesisTables


class StreamDecoder:
    """Decodes one stream of segments or parameters to mono float32 samples, in bounded memory.

    The stages are payload decoding, loss concealment, synthesis, the waveform layer's mixer and
    resampling. The output lags the input by their look-ahead, and `flush` returns the remainder.

    Attributes:
        sample_rate: the output rate in Hz.
        gap_tracker: the gaps between the segments decoded so far.
        continuation: after `flush`, the samples synthesized past the end, at the model's rate.
    """

    def __init__(
        self,
        model: Codebook | DecoderModel,
        sample_rate: int | None = None,
        threads: int | None = None,
        *,
        conceal: bool = False,
        synthesis_range: range = ALL_SAMPLES,
    ) -> None:
        """Create a decoder whose output is at `sample_rate`, by default that of `model`.

        A gap is silent unless `conceal` is set. Of each segment, only the blocks within the samples
        `synthesis_range` are synthesized.
        """
        config = self._config = model.config
        self.sample_rate = (
            config.sample_rate if sample_rate is None else check_sample_rate(sample_rate)
        )
        self.gap_tracker = GapTracker(config)
        self.continuation = np.zeros(0, np.float32)
        self._codebook = model if isinstance(model, Codebook) else None
        self._threads = threads
        self._synthesis_range = synthesis_range
        self._concealer = None
        if conceal:
            assert self._codebook is not None
            self._concealer = LossConcealer(config, self._codebook.payload_model.tables)
        self._synthesizer = Synthesizer(
            model.synthesis_tables,
            threads,
            synthesis_range.start,
            use_postfilter=config.detail_bands > 0,
        )
        # The first batch of segments creates this, since parameters alone have no waveform layer.
        self._mixer: WaveformMixer | None = None
        self._resampler = Resampler(config.sample_rate, self.sample_rate)
        # Samples that the input so far accounts for, and that have not been output.
        self._pending_sample_count = 0
        self._is_flushed = False

    def decode_segments(self, segments: Iterable[Segment]) -> Iterator[Float32]:
        """Yield the samples that `segments`, in ascending order, complete.

        The last segment of a recording flushes the decoder.
        """
        for batch in _split_batches(self._insert_gaps(segments), _count_samples):
            yield from self._resample(self._decode_batch(list(chain.from_iterable(batch))))
        if self.gap_tracker.ended:
            yield from self.flush()

    def decode_to_array(self, segments: Sequence[Segment]) -> Float32:
        """Return the samples of all the `segments` of a recording as one array, and flush."""
        last = segments[-1]
        sample_count = last.start_block * self._config.block_samples + last.sample_count
        return self._collect_output(self.decode_segments(segments), sample_count)

    def synthesize_to_array(
        self, parameters: Iterable[DecodedParameters], sample_count: int
    ) -> Float32:
        """Synthesize all the `parameters` of a recording as one array, and flush.

        `sample_count` is the recording's length at the model's rate, without the padding of its
        last block. Only one batch of `parameters` is held at a time.
        """
        self._pending_sample_count = sample_count
        batches = _split_batches(parameters, lambda part: len(part) * self._config.block_samples)
        chunks = (chunk for batch in batches for chunk in self._resample(self._synthesize(batch)))
        return self._collect_output(chunks, sample_count)

    def flush(self) -> Iterator[Float32]:
        """Yield the samples that were delayed for look-ahead. A second call yields nothing."""
        if not self._is_flushed:
            self._is_flushed = True
            samples = self._synthesizer.flush()
            if self._mixer:
                samples = self._mixer.flush(samples)
            self.continuation = samples[self._pending_sample_count :]
            yield from self._resample(self._take_pending(samples))
            yield self._resampler.flush()

    def _insert_gaps(self, segments: Iterable[Segment]) -> Iterator[list[Segment | Gap]]:
        """Yield `segments` and the gaps between them, in groups that must share a batch.

        The end of a gap is grouped with the next segment, which concealment interpolates towards.
        """
        block_samples = self._config.block_samples
        for segment in segments:
            gap_blocks = self.gap_tracker.add(segment) // block_samples
            while (chunk_blocks := count_gap_chunk_blocks(gap_blocks, block_samples)) < gap_blocks:
                yield [Gap(chunk_blocks * block_samples)]
                gap_blocks -= chunk_blocks
            yield [Gap(gap_blocks * block_samples), segment] if gap_blocks else [segment]

    def _decode_batch(self, items: list[Segment | Gap]) -> Float32:
        """Return the samples that those of `items` in the synthesis range complete."""
        assert self._codebook is not None
        items = list(filter(self._select_samples, items))
        self._pending_sample_count += sum(len(self._select_samples(item)) for item in items)
        results = list(map_ordered(self._decode_item, items, self._threads))
        parameters = [each for each, _ in results]
        if self._concealer is not None:
            is_gap = [isinstance(item, Gap) for item in items]
            parameters = self._concealer.conceal_gaps(parameters, is_gap)
        samples = self._synthesizer.push(parameters)
        if tables := self._codebook.waveform_tables:
            self._mixer = self._mixer or WaveformMixer(tables, self._threads)
            samples = self._mixer.push([run for _, run in results], samples)
        return self._take_pending(samples)

    def _select_samples(self, item: Segment | Gap) -> range:
        """Return the samples of `item` to synthesize, counted from its start."""
        samples, limits = range(item.sample_count), self._synthesis_range
        if isinstance(item, Gap):
            return samples
        start = item.start_block * self._config.block_samples
        return samples[max(limits.start - start, 0) : max(limits.stop - start, 0)]

    def _decode_item(self, item: Segment | Gap) -> tuple[DecodedParameters, WaveformRun]:
        """Return the layers of the selected blocks of `item`. Those of a gap are silent."""
        codebook, count_blocks = self._codebook, self._config.count_blocks
        assert codebook is not None
        samples = self._select_samples(item)
        start, stop = count_blocks(samples.start), count_blocks(samples.stop)
        if isinstance(item, Gap) or item.payload == SILENT_PAYLOAD:
            silence = codebook.payload_model.decode(SILENT_PAYLOAD, 1)
            return silence[np.zeros(stop - start, int)], WaveformRun(None, range(start, stop))
        start, stop = item.blocks_before + start, item.blocks_before + stop
        block_count = item.blocks_before + count_blocks(item.sample_count) + item.blocks_after
        parameters, layer = decode_payload(codebook, item.payload, block_count)
        return parameters[start:stop], WaveformRun(layer, range(start, stop))

    def _synthesize(self, parameters: list[DecodedParameters]) -> Float32:
        return self._take_pending(self._synthesizer.push(parameters))

    def _take_pending(self, samples: Float32) -> Float32:
        """Return `samples` without any that lie past the end of the input."""
        samples = samples[: self._pending_sample_count]
        self._pending_sample_count -= len(samples)
        return samples

    def _resample(self, samples: Float32) -> Iterator[Float32]:
        for start in range(0, len(samples), MAX_CHUNK_SAMPLES):
            yield self._resampler.push(samples[start : start + MAX_CHUNK_SAMPLES])

    def _collect_output(self, chunks: Iterable[Float32], sample_count: int) -> Float32:
        """Return `chunks` and the flushed remainder, `sample_count` samples before resampling."""
        model_rate = self._config.sample_rate
        output_count = (sample_count * self.sample_rate + model_rate // 2) // model_rate
        return concatenate_chunks(chain(chunks, self.flush()), output_count, self.sample_rate)


def concatenate_chunks(chunks: Iterable[Float32], max_samples: int, sample_rate: int) -> Float32:
    """Copy `chunks`, of at most `max_samples` in total, into an array that is allocated once."""
    if max_samples > MAX_ARRAY_SAMPLES:
        raise VQSpeechError(
            f"{max_samples / sample_rate / 3600:.1f} hours at {sample_rate} Hz are too long for "
            "one array: decode in chunks, with decode_stream or a Decoder"
        )
    samples = np.empty(max_samples, np.float32)
    offset = 0
    for chunk in chunks:
        samples[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return samples[:offset]


def _count_samples(items: list[Segment | Gap]) -> int:
    return sum(item.sample_count for item in items)


def _split_batches(
    items: Iterable[_Item], count_samples: Callable[[_Item], int]
) -> Iterator[list[_Item]]:
    """Yield `items` in lists of at least `BATCH_SAMPLES` samples, except for the last list."""
    batch, sample_count = [], 0
    for item in items:
        batch.append(item)
        sample_count += count_samples(item)
        if sample_count >= BATCH_SAMPLES:
            yield batch
            batch, sample_count = [], 0
    if batch:
        yield batch
