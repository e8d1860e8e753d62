"""The two drivers of the encoder core: one for threads, and one for live input."""

from collections.abc import Iterable, Iterator

import numpy as np

from vqspeech.analysis.noise_monitor import NoiseRemovalMonitor
from vqspeech.analysis.preprocessing import push_samples
from vqspeech.arrays import Array, Float32
from vqspeech.codec.input_conversion import InputConverter
from vqspeech.codec.options import EncoderSettings
from vqspeech.container.constants import MAX_PACKETS
from vqspeech.core.encoder_state import EncoderState, configure_encoder, create_encoder_state
from vqspeech.core.layout import SegmentLayout
from vqspeech.core.segment_encoder import (
    Segmenter,
    SegmentInput,
    count_missing_samples,
    create_segment_input,
    create_segment_workspace,
    create_segmenter,
    encode_payload,
    extract_segment_input,
    has_complete_segment,
    reset_segmenter,
)
from vqspeech.core.status import Status
from vqspeech.core.stream_encoder import (
    encode_extracted_segment,
    end_encoder_input,
    get_max_output_bytes,
    write_encoder_input,
)
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.simd import round_up
from vqspeech.utils.pools import borrow_workspace
from vqspeech.utils.threads import map_ordered

# Packets of similar durations then share a pool of workspaces.
_CAPACITY_STEP_BLOCKS = 64


class SegmentEncoder:
    """Encodes one recording at `sample_rate` as the segments of `layout`, which do not overlap.

    `split_stream` is sequential, and turns samples into `SegmentInput`s. `encode_payloads` uses
    threads, and can process an input more than once. The caller chooses each segment's byte budget
    and its framing.
    """

    def __init__(self, settings: EncoderSettings, sample_rate: int, layout: SegmentLayout) -> None:
        self._settings, config = settings, settings.codebook.config
        self._converter = InputConverter(sample_rate, config.sample_rate, channel=settings.channel)
        self._max_blocks = config.count_blocks(layout.segment_samples + layout.tail_samples - 1)
        self._layout, self._capacity = layout, round_up(self._max_blocks, _CAPACITY_STEP_BLOCKS)
        self._monitor = NoiseRemovalMonitor(config.sample_rate)

    def split_stream(self, chunks: Iterable[Array]) -> Iterator[list[SegmentInput]]:
        """Yield the inputs of the segments that each of `chunks` completes, and then the rest."""
        settings = self._settings
        with borrow_workspace(create_segmenter, settings.codebook, self._capacity) as pooled:
            segmenter = pooled.replace(layout=self._layout, denoising=settings.denoising)
            reset_segmenter(settings.tables, segmenter, settings.quality)
            for chunk in chunks:
                yield self._push_samples(segmenter, self._converter.push(chunk))
            inputs = self._push_samples(segmenter, self._converter.flush())
            segmenter.has_ended = True
            inputs += self._extract_inputs(segmenter)
        yield inputs

    def encode_payloads(
        self, jobs: Iterable[tuple[SegmentInput, int]]
    ) -> Iterator[tuple[SegmentInput, bytes]]:
        """Encode each (input, maximum payload bytes) in `jobs`, and yield (input, payload)."""
        return map_ordered(self._encode_payload, jobs, self._settings.threads)

    def _push_samples(self, segmenter: Segmenter, samples: Float32) -> list[SegmentInput]:
        inputs: list[SegmentInput] = []
        while len(samples):
            samples = samples[push_samples(segmenter.preprocessor, samples) :]
            inputs += self._extract_inputs(segmenter)
        return inputs

    def _extract_inputs(self, segmenter: Segmenter) -> Iterator[SegmentInput]:
        while has_complete_segment(self._settings.tables, segmenter):
            segment = create_segment_input(self._settings.codebook, self._max_blocks)
            extract_segment_input(self._settings.tables, segmenter, segment)
            self._monitor.add_segment(segment.signal, *segment.sample_range)
            yield segment

    def _encode_payload(self, job: tuple[SegmentInput, int]) -> tuple[SegmentInput, bytes]:
        (segment, max_bytes), settings = job, self._settings
        tables, payload = settings.tables, np.empty(max_bytes, np.uint8)
        with borrow_workspace(
            create_segment_workspace, settings.codebook, self._capacity
        ) as workspace:
            size = encode_payload(tables, workspace, segment, settings.quality, 0.0, payload)
        return segment, payload[:size].tobytes()


class LiveEncoder:
    """Feeds input at `sample_rate` to the packet stream that was started in `state`."""

    def __init__(self, settings: EncoderSettings, state: EncoderState, sample_rate: int) -> None:
        codec_rate = settings.codebook.config.sample_rate
        self._settings, self._tables, self._state = settings, settings.tables, state
        self._converter = InputConverter(sample_rate, codec_rate, settings.channel)
        self._monitor = NoiseRemovalMonitor(codec_rate)
        self._output = np.empty(get_max_output_bytes(state), np.uint8)
        self._buffered_chunks: list[Float32] = []
        self._missing_samples = count_missing_samples(settings.tables, state.segmenter)
        self.is_flushed = False

    def push(self, chunk: Array) -> list[bytes]:
        """Append `chunk`, and return the packets that it completes."""
        samples = self._converter.push(chunk)
        if len(samples):
            self._buffered_chunks.append(samples)
            self._missing_samples -= len(samples)
        # A kernel call costs more than buffering a short chunk, so it waits for a whole segment.
        return self._write_buffered_chunks() if self._missing_samples <= 0 else []

    def flush(self) -> list[bytes]:
        """End the stream, and return its remaining packets."""
        if self.is_flushed:
            return []
        self.is_flushed = True
        self._buffered_chunks.append(self._converter.flush())
        outputs = self._write_buffered_chunks()
        end_encoder_input(self._tables, self._state)
        return outputs + self._read_outputs()

    def _write_buffered_chunks(self) -> list[bytes]:
        samples, outputs = np.concatenate(self._buffered_chunks), []
        self._buffered_chunks.clear()
        while len(samples):
            samples = samples[write_encoder_input(self._tables, self._state, samples) :]
            outputs += self._read_outputs()
        self._missing_samples = count_missing_samples(self._tables, self._state.segmenter)
        return outputs

    def _read_outputs(self) -> list[bytes]:
        tables, state, outputs = self._tables, self._state, []
        while has_complete_segment(tables, state.segmenter):
            extract_segment_input(tables, state.segmenter, state.segment)
            self._monitor.add_segment(state.segment.signal, *state.segment.sample_range)
            size = check_packet_size(encode_extracted_segment(tables, state, self._output))
            outputs.append(self._output[:size].tobytes())
        return outputs


def create_configured_state(settings: EncoderSettings, max_blocks: int) -> EncoderState:
    """Return a state with the options of `settings`, for segments of up to `max_blocks`."""
    state = create_encoder_state(settings.codebook, max_blocks)
    configure_encoder(
        settings.tables, state, settings.bitrate, settings.quality, settings.denoising
    )
    return state


def check_packet_size(size: int) -> int:
    """Return the `size` that a kernel gave for a packet, or raise if the message is too long."""
    if size == Status.TOO_LONG:
        raise VQSpeechError(f"a message holds at most {MAX_PACKETS} packets: start a new message")
    return size
