"""The workers' half of realtime training: speech is sent as bare frames over a lossy link."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vqspeech.analysis.feature_buffer import convert_to_feature_buffer
from vqspeech.arrays import Array, Float32
from vqspeech.codebook import Codebook
from vqspeech.core.decoder_tables import build_decoder_tables
from vqspeech.core.frame_coder import create_frame_coder, encode_frame_features, reset_frame_coder
from vqspeech.core.frame_decoder import (
    configure_frame_decoder,
    create_frame_decoder,
    decode_frame_parameters,
)
from vqspeech.core.frame_format import FrameOptions, configure_frame_format
from vqspeech.core.limits import MAX_FRAME_BYTES, MIN_FRAME_BYTES
from vqspeech.core.segment_encoder import build_encoder_tables
from vqspeech.dsp.parameters import (
    BASE_STREAM_COUNT,
    BlockBuffer,
    DecodedParameters,
    EncoderFeatures,
    copy_blocks,
)
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOG_PER_DB
from vqspeech.dsp.stft import WINDOW_RADIUS_FRAMES
from vqspeech.payload.coding import build_conditioning
from vqspeech.payload.symbols import Field
from vqspeech.quantization.frame_search import FRAME_LOOK_BACK_BLOCKS
from vqspeech.quantization.stream import QuantizedStream
from vqspeech.quantization.tables import create_quantizer_workspace
from vqspeech.quantization.targets import Target
from vqspeech.synthesis.enhancer import allocate_frames, create_enhancer_state, enhance_blocks
from vqspeech.training.perceptual.buffer import build_buffer_dataset
from vqspeech.training.sampling import Augmentation, Task, analyse_task
from vqspeech.training.statistics import Dataset, concatenate_datasets

BITRATE_RANGE = 650.0, 2200.0
# Each chunk draws one of each: the blocks in a frame, the fraction of lost frames, and the mean
# length of a burst of losses.
_BLOCK_COUNTS, _LOSS_RATES, _BURST_LENGTHS = (1, 1, 1, 2, 2), (0, 0.1, 0.2, 0.3), (1, 1, 1, 2.5)
_VARIABLE_SIZE_PROBABILITY = 0.6
# A narrower beam than the encoder's saves time, and gives similar statistics.
_BEAM = 4, 2
# Makes the link's random numbers independent of those of the augmentation.
_SEED_STREAM = 1


class Transmission(NamedTuple):
    """One chunk of speech at both ends of a link.

    Attributes:
        features: those of the source, relative to the levels of the frames.
        block_count: the blocks in a frame.
        streams: the search results of the envelope and the pitch.
        bits: the code length [streams, blocks], divided equally within each frame.
        is_lost: for each frame.
        blocks: the parameters that the decoder received, concealed or interpolated.
        states: the decoder's predictor states [frames, streams, values] before each frame.
    """

    features: EncoderFeatures
    bitrate: float
    block_count: int
    streams: list[QuantizedStream]
    bits: Array
    is_lost: Array
    blocks: DecodedParameters
    states: Float32


def _draw_losses(frame_count: int, generator: np.random.Generator) -> Array:
    """Return a mask of the frames that a Gilbert channel loses. The first frame arrives."""
    loss_rate, burst_length = generator.choice(_LOSS_RATES), generator.choice(_BURST_LENGTHS)
    probabilities = loss_rate / burst_length, max(1 - 1 / burst_length, loss_rate)
    is_lost = [False]
    for draw in generator.random(frame_count - 1):
        is_lost.append(bool(draw < probabilities[is_lost[-1]]))
    return np.array(is_lost)


def _convert_levels(features: EncoderFeatures, block_levels: Array) -> EncoderFeatures:
    """Return `features` with spectra that are relative to `block_levels`."""
    power, levels = features.config.power, block_levels.repeat(features.config.block_frames)
    gains = np.exp(LEVEL_STEP_DB * LOG_PER_DB * (features.levels - levels)) * (levels > 0)
    spectra = power * np.log1p(np.expm1(features.log_spectra / power) * gains[:, None])
    return replace(features, log_spectra=spectra.astype(np.float32), levels=levels)


class _Link:
    """The frame encoder's quantizer and the frame decoder, without analysis and synthesis."""

    def __init__(self, codebook: Codebook) -> None:
        self._config, capacity = codebook.config, FRAME_LOOK_BACK_BLOCKS + max(_BLOCK_COUNTS)
        self._tables, self._decoder_tables = (
            build_encoder_tables(codebook),
            build_decoder_tables(codebook),
        )
        self._workspace = create_quantizer_workspace(codebook.quantizer, capacity)
        self._coder = create_frame_coder(self._config, self._workspace)
        for settings in self._coder.search.settings:
            settings.beam_width, settings.max_survivors = _BEAM
        self._decoder = create_frame_decoder(codebook)
        self._stage_counts = [len(each.model.stage_sizes) for each in codebook.quantizer.streams]

    def transmit(
        self, features: EncoderFeatures, options: FrameOptions, is_lost: Array
    ) -> Transmission:
        """Send `features` as frames with `options`, and lose those of the mask `is_lost`."""
        config, coder, decoder = self._config, self._coder, self._decoder
        configure_frame_format(coder.format, options, config.sample_rate, config.block_samples)
        reset_frame_coder(coder)
        configure_frame_decoder(self._decoder_tables, decoder, options)
        count, buffer = coder.format.block_count, convert_to_feature_buffer(features)
        blocks = BlockBuffer.allocate(config, count * len(is_lost))
        frame, results, states, levels = np.empty(MAX_FRAME_BYTES, np.uint8), [], [], []
        for index, is_frame_lost in enumerate(is_lost):
            row = index * count * config.block_frames
            size = encode_frame_features(self._tables, self._workspace, coder, buffer, row, frame)
            results.append([self._read_stream(stream) for stream in range(BASE_STREAM_COUNT)])
            states.append(decoder.predictor_states.copy())
            levels.append(coder.level)
            received = frame[: 0 if is_frame_lost else size]
            decode_frame_parameters(self._decoder_tables, decoder, received)
            copy_blocks(blocks, index * count, decoder.blocks, 0, count)
            if index and is_lost[index - 1] and not is_frame_lost and decoder.gap_end:
                copy_blocks(blocks, index * count - 1, decoder.gap_end.blocks, 0, 1)
        columns = [
            list(map(np.concatenate, zip(*rows, strict=True)))
            for rows in zip(*results, strict=True)
        ]
        streams = [QuantizedStream(Target(*each[:2]), *each[2:-1]) for each in columns]
        return Transmission(
            _convert_levels(features, np.repeat(levels, count).astype(np.int32)),
            options.bitrate,
            count,
            streams,
            np.array([each[-1] for each in columns]),
            is_lost,
            blocks.to_parameters(),
            np.array(states),
        )

    def _read_stream(self, stream: int) -> tuple[Array, ...]:
        """Return the latest frame's arrays of a `QuantizedStream`, and then its bits."""
        symbols, search = self._workspace.symbols, self._workspace.streams[stream]
        count, frame_count = symbols.block_count, self._config.block_frames
        build_conditioning(self._tables.payload, symbols, stream)
        # The pitch takes the bits that the envelope leaves, so it has no λ of its own.
        rd_lambda = 0.0 if stream else self._coder.search.rd_lambda
        return (
            search.values[: count * frame_count].reshape(count, frame_count, -1).copy(),
            search.weights[: count * frame_count].reshape(count, -1) * (symbols.levels[0] > 0),
            symbols.conditioning[:count].copy(),
            symbols.indices[stream, :count, : self._stage_counts[stream]].copy(),
            np.full(count, rd_lambda or search.rd_lambdas[0] or 1.0),
            np.full(count, symbols.field_bits[Field.ENVELOPE + stream] / count),
        )


def transmit_chunks(
    chunks: Iterable[tuple[float, list[EncoderFeatures]]], codebook: Codebook, seed: int
) -> Iterator[Transmission]:
    """Send each of `chunks`, a bit rate and its segments, with random settings and losses."""
    config, link = codebook.config, _Link(codebook)
    generator = np.random.default_rng([seed, _SEED_STREAM])
    for bitrate, segments in chunks:
        features, block_count = EncoderFeatures.join(segments), generator.choice(_BLOCK_COUNTS)
        frame_ms = round(1000 * block_count * config.block_seconds)
        is_variable = generator.random() < _VARIABLE_SIZE_PROBABILITY
        is_variable |= bitrate * frame_ms < 8000 * MIN_FRAME_BYTES
        settings = FrameOptions(config.sample_rate, int(bitrate), frame_ms, is_variable)
        frame_count, remainder = divmod(len(features), block_count * config.block_frames)
        if frame_count:
            is_lost = _draw_losses(frame_count, generator)
            yield link.transmit(features[: len(features) - remainder], settings, is_lost)


def collect_frame_buffer(
    task: Task, codebook: Codebook, augmentation: Augmentation
) -> list[Dataset]:
    """Return what `collect_buffer` does, for speech that was sent as frames."""
    tables, datasets = codebook.synthesis_tables.enhancer, []
    chunks = analyse_task(task, codebook.config, augmentation, BITRATE_RANGE, keep_samples=True)
    for transmission in transmit_chunks(chunks, codebook, task.seed):
        source, count = transmission.features, transmission.block_count
        # A frame of digital silence has no spectral floor that the buffer could be scaled to.
        if len(source) <= 2 * WINDOW_RADIUS_FRAMES or not transmission.blocks.levels.all():
            continue
        state, blocks = (
            create_enhancer_state(tables),
            BlockBuffer.from_parameters(transmission.blocks),
        )
        frames = allocate_frames(tables, len(blocks.levels))
        for start in range(0, len(blocks.levels), count):
            output = frames.slice_frames(start * tables.block_frames, len(source))
            enhance_blocks(tables, state, blocks, start, start + count, 0, output)
        datasets.append(build_buffer_dataset(source, frames, codebook))
    return [concatenate_datasets(datasets)] if datasets else []
