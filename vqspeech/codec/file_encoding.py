"""Encoding of samples as a .vqs file, at a bit rate or within a byte budget."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Unpack

import numpy as np

from vqspeech.arrays import Array
from vqspeech.audio import check_sample_rate
from vqspeech.audio.metadata import ChapterDicts, Tags
from vqspeech.codec.arguments import get_stream_info
from vqspeech.codec.budget import create_file_layout
from vqspeech.codec.encoder import SegmentEncoder
from vqspeech.codec.input_conversion import split_into_chunks
from vqspeech.codec.metadata_budget import (
    DEFAULT_TAG_FRACTION,
    MAX_CHAPTER_FRACTION,
    MetadataBitBudget,
    MetadataRequest,
)
from vqspeech.codec.options import EncoderOptions, EncoderSettings
from vqspeech.container.file_format import serialize_record
from vqspeech.container.segment import Segment
from vqspeech.core.budget import compute_min_total_bytes
from vqspeech.core.layout import SegmentLayout, compute_total_overhead
from vqspeech.core.segment_encoder import SegmentInput
from vqspeech.core.size_allocation import create_size_allocation, start_first_pass, start_next_pass
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer

_MAX_BUDGET_BYTES = 10**12


def encode(
    samples: Array,
    sample_rate: int,
    *,
    max_bytes: int | None = None,
    tags: Tags | None = None,
    source_tags: Tags | None = None,
    chapters: ChapterDicts | None = None,
    embed_codebook: bool = False,
    **options: Unpack[EncoderOptions],
) -> bytes:
    """Encode a recording, and return the bytes of a .vqs file.

    `samples` are int16, int32 or floats, either mono or frames × channels. The `options` are
    `bitrate`, `quality`, `denoise`, `channel`, `codebook` and `threads`. `bitrate` is the maximum
    bit rate of the whole file in bit/s, for a recording of 2 s or more. It defaults to 1200, or to
    the rate of a fixed-rate codebook. `quality`, from 1 to 10, selects a constant quality at a
    variable bit rate. `max_bytes` gives the best file of at most that size. If several limits are
    given, all of them apply. `denoise` selects whether noise is removed; by default it is, below
    4800 bit/s. The channels are mixed unless `channel` selects one, counting from 1.

    `tags` are stored within those limits. `source_tags`, as returned by `read_tags`, are stored
    only if they cost little and the recording lasts at least 15 s. `chapters`, as returned by
    `read_chapters`, may use up to a quarter of the bytes. `embed_codebook` stores a custom codebook
    in the file, which counts towards `max_bytes` but not towards the bit rate.

        data = encode(samples, 16000, bitrate=600)
    """
    chunks = split_into_chunks(samples)
    if max_bytes is None:
        records = encode_stream(
            chunks,
            sample_rate,
            tags=tags,
            source_tags=source_tags,
            chapters=chapters,
            embed_codebook=embed_codebook,
            **options,
        )
        return b"".join(records)
    max_bytes = check_integer("`max_bytes=`", max_bytes, 0, _MAX_BUDGET_BYTES, "bytes")
    settings = EncoderSettings.from_options(options, sample_rate)
    codec_rate = settings.codebook.config.sample_rate
    sample_count = sum(map(len, chunks)) * codec_rate // check_sample_rate(sample_rate)
    # A `max_bytes` of 0 is a limit too, which `_encode_within_size` rejects.
    layout = create_file_layout(settings, max_bytes=max(max_bytes, 1), sample_count=sample_count)
    embedded_codebook = settings.codebook if embed_codebook else None
    request = MetadataRequest.from_arguments(tags, source_tags, chapters, embedded_codebook)
    return _encode_within_size(chunks, sample_rate, settings, layout, request, max_bytes)


def encode_stream(
    chunks: Iterable[Array],
    sample_rate: int,
    *,
    segment_ms: int | None = None,
    tags: Tags | None = None,
    source_tags: Tags | None = None,
    chapters: ChapterDicts | None = None,
    embed_codebook: bool = False,
    **options: Unpack[EncoderOptions],
) -> Iterator[bytes]:
    """Encode `chunks` of samples in bounded memory, and yield consecutive parts of a .vqs file.

    By default the output equals that of `encode`, and the threads read a few segments ahead. For
    live input, pass `segment_ms`: each segment is then yielded before the next chunk is requested.
    With metadata, the first segments are buffered until enough bytes are allocated to it.
    """
    settings = EncoderSettings.from_options(options, sample_rate)
    layout, is_live = create_file_layout(settings, segment_ms), segment_ms is not None
    encoder = SegmentEncoder(settings, sample_rate, layout)
    embedded_codebook = settings.codebook if embed_codebook else None
    request = MetadataRequest.from_arguments(tags, source_tags, chapters, embedded_codebook)
    metadata_budget = MetadataBitBudget(request, settings, layout)

    def generate_records() -> Iterator[bytes]:
        batches = metadata_budget.plan_allocation(encoder.split_stream(chunks), is_live=is_live)
        # The threads only read ahead within a batch, so input that is not live is one batch.
        for batch in batches if is_live else [chain.from_iterable(batches)]:
            jobs = (
                (each, metadata_budget.allocate_payload_bytes(each.sample_range)) for each in batch
            )
            yield from _serialize_records(encoder.encode_payloads(jobs), settings)

    return metadata_budget.prepend_header(generate_records())


def _encode_within_size(
    chunks: Iterable[Array],
    sample_rate: int,
    settings: EncoderSettings,
    layout: SegmentLayout,
    request: MetadataRequest,
    max_bytes: int,
) -> bytes:
    """Return the best file within both `layout.bitrate` and `max_bytes`, including its metadata."""
    encoder = SegmentEncoder(settings, sample_rate, layout)
    inputs = list(chain.from_iterable(encoder.split_stream(chunks)))
    tables, sample_count = settings.tables.layout, inputs[-1].end
    min_speech_bytes = compute_min_total_bytes(tables, layout, sample_count)
    min_header_bytes = len(request._replace(chapters=()).pack_header(0))
    if max_bytes < (min_bytes := min_speech_bytes + min_header_bytes):
        contents = "codebook" if request.codebook else "tags"
        raise VQSpeechError(
            f"the byte budget is too small: allow at least {min_bytes} bytes"
            + (
                f", of which the {contents} will take {min_header_bytes}"
                if min_header_bytes
                else ""
            )
            + ", or shorten the recording"
        )
    request = request.fit_chapters(MAX_CHAPTER_FRACTION * (max_bytes - min_bytes))
    surplus = max_bytes - min_speech_bytes - len(request.codebook)
    tag_capacity = DEFAULT_TAG_FRACTION * surplus + request.compute_chapter_cost()
    metadata_budget = MetadataBitBudget(request.fit_optional_tags(tag_capacity), settings, layout)
    metadata_budget.plan_allocation(iter([inputs]), is_live=False)
    payload_limits = [metadata_budget.allocate_payload_bytes(each.sample_range) for each in inputs]
    header = metadata_budget.pack_header()
    capacity = max_bytes - len(header) - compute_total_overhead(tables, layout, sample_count)
    payloads = _fit_payloads(encoder, inputs, payload_limits, capacity)
    return header + b"".join(_serialize_records(zip(inputs, payloads, strict=True), settings))


def _fit_payloads(
    encoder: SegmentEncoder,
    inputs: Sequence[SegmentInput],
    payload_limits: Sequence[int],
    capacity: int,
) -> list[bytes]:
    """Encode `inputs` in `capacity` bytes in total, each within its `payload_limits` entry."""
    allocation, payloads = create_size_allocation(len(inputs)), [b""] * len(inputs)
    allocation.limits[:] = payload_limits
    start_first_pass(allocation, len(inputs), capacity)
    while True:
        pending = np.flatnonzero(allocation.is_pending).tolist()
        jobs = ((inputs[index], allocation.budgets[index]) for index in pending)
        for index, (_, payload) in zip(pending, encoder.encode_payloads(jobs), strict=True):
            payloads[index], allocation.sizes[index] = payload, len(payload)
        if not start_next_pass(allocation):
            return payloads


def _serialize_records(
    payloads: Iterable[tuple[SegmentInput, bytes]], settings: EncoderSettings
) -> Iterator[bytes]:
    info = get_stream_info(settings.codebook)
    for segment_input, payload in payloads:
        start, end, is_last = segment_input.sample_range
        segment = Segment(start // info.block_samples, end - start, is_last, payload)
        yield serialize_record(segment, info)
