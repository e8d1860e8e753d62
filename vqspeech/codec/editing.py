"""Trimming and joining of .vqs files. Indices are copied, so there is no generation loss.

Only the waveform layer of a segment that a trim divides has to be coded again.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vqspeech.arrays import Float32, Int32
from vqspeech.audio.metadata import MetadataFilter, Tags, check_tags, drop_empty_tags
from vqspeech.codebook import Codebook, CodebookSource
from vqspeech.codebook.bundled_files import find_bundled_name
from vqspeech.codec.arguments import get_stream_info, serialize_embedded_codebook
from vqspeech.codec.chained_stream import ChainedStream
from vqspeech.codec.decoder import StreamDecoder
from vqspeech.codec.file_reader import FileReader, MissingCodebookError
from vqspeech.codec.seeking import TimeRange
from vqspeech.codec.waveform_layer import decode_payload
from vqspeech.container.constants import MAX_RECORD_PAYLOAD_BYTES
from vqspeech.container.file_format import MetadataHeader, serialize_record
from vqspeech.container.segment import Segment
from vqspeech.core.seeking import compute_context_start, compute_context_stop
from vqspeech.errors import VQSpeechError
from vqspeech.payload.protocol import SILENT_PAYLOAD
from vqspeech.payload.variable_rate import VariableRateModel


@dataclass(frozen=True)
class _OutputStream:
    """A chained stream that is to be written. `pack` renumbers its segments from block 0."""

    codebook: Codebook
    metadata: MetadataHeader
    segments: Sequence[Segment]

    def pack(self) -> Iterator[bytes]:
        yield self.metadata.pack()
        info, start_block = get_stream_info(self.codebook), 0
        for number, segment in enumerate(self.segments, start=1):
            is_last = number == len(self.segments)
            yield serialize_record(
                Segment(start_block, segment.sample_count, is_last, segment.payload), info
            )
            start_block += segment.sample_count // info.block_samples


def trim(
    data: bytes,
    *,
    start: float | None = None,
    end: float | None = None,
    exact: bool = False,
    tags: Tags | None = None,
    codebook: CodebookSource = None,
    embed_codebook: bool = False,
) -> bytes:
    """Return the range of a .vqs file from `start` to `end` seconds, rounded to blocks, as a file.

    No speech outside the range remains. Blocks are predicted from earlier ones, so the blocks that
    precede `start` in its segment are replaced by a muted pre-roll, which gives nearly the same
    prediction. With `exact`, the original blocks are the muted pre-roll, and their speech could be
    recovered. `tags` are added to the file's own, and an empty value removes one. Chapters that
    overlap the range are kept and shifted.

        excerpt = trim(data, start=62, end=95.5)
    """
    tag_changes, time_range = check_tags(tags), TimeRange.from_arguments(start, end)
    reader = FileReader([data], codebook, time_range=time_range)
    inputs = {stream: stream.read_segments() for stream in reader.read_streams()}
    exact = exact or not time_range.start
    outputs = [output for item in inputs.items() if (output := _trim_stream(*item, exact))]
    if not outputs:
        block_ms = 1000 * list(inputs)[-1].codebook.config.block_seconds
        raise VQSpeechError(f"start and end enclose no block; a block lasts {block_ms:g} ms")
    return _pack_file(outputs, tag_changes, [stream.metadata for stream in inputs], embed_codebook)


def join(
    files: Iterable[bytes],
    *,
    tags: Tags | None = None,
    codebook: CodebookSource = None,
    embed_codebook: bool = False,
) -> bytes:
    """Concatenate .vqs `files` that share one codebook, without changing any payload.

    Each keeps its tags and chapters. `tags` are added to them, and an empty value removes one.

        joined = join([side_a, side_b], tags={"title": "Both sides"})
    """
    if isinstance(files, bytes | bytearray | memoryview | str):
        raise VQSpeechError("files must be a list with the bytes of each .vqs file to join")
    named = ((f"file {number}", data) for number, data in enumerate(files, start=1))
    return join_named_files(named, tags=tags, codebook=codebook, embed_codebook=embed_codebook)


def join_named_files(
    files: Iterable[tuple[str, bytes]],
    *,
    tags: Tags | None,
    codebook: CodebookSource,
    embed_codebook: bool,
) -> bytes:
    """Join `files` of (name, data) like `join`. The names identify the files in error messages."""
    tag_changes = check_tags(tags)
    outputs: list[_OutputStream] = []
    for name, data in files:
        try:
            reader = FileReader([data], outputs[0].codebook if outputs else codebook)
            for stream in reader.read_streams():
                if outputs and stream.codebook.identity != outputs[0].codebook.identity:
                    raise MissingCodebookError(stream.codebook.identity)
                segments = stream.read_segments()
                outputs.append(_OutputStream(stream.codebook, stream.metadata, segments))
        except VQSpeechError as error:
            if outputs and isinstance(error, MissingCodebookError):
                actual, expected = map(
                    _name_codebook, (error.identity_prefix, outputs[0].codebook.identity)
                )
                raise VQSpeechError(
                    f"{name} was made with another codebook than the preceding input "
                    f"({actual}, not {expected}): "
                    "encode all the recordings with the same `codebook=`"
                ) from None
            raise VQSpeechError(f"{name}: {error}") from error
    if not outputs:
        raise VQSpeechError("there is nothing to join: pass at least one .vqs file")
    return _pack_file(outputs, tag_changes, [output.metadata for output in outputs], embed_codebook)


def _name_codebook(identity_prefix: bytes) -> str:
    """Return the name of the bundled codebook with `identity_prefix`, or else four hex digits."""
    return find_bundled_name(identity_prefix) or identity_prefix.hex()[:4]


def _trim_stream(
    stream: ChainedStream, segments: list[Segment], exact: bool
) -> _OutputStream | None:
    """Return the blocks of `stream` that are nearest to its output range, or None if none is."""
    selected, block_samples = stream.output_range, stream.info.block_samples
    start, end = (
        (sample + block_samples // 2) // block_samples * block_samples
        for sample in (selected.start, selected.stop)
    )
    if selected.stop == stream.parser.end_sample or end > stream.parser.end_sample:
        end = stream.parser.end_sample
    if not selected or end <= start:
        return None
    kept_segments, preroll_blocks = [], 0
    for segment in segments:
        offset = segment.start_block * block_samples
        samples = range(segment.sample_count)[max(start - offset, 0) : max(end - offset, 0)]
        if samples:
            decode_samples = partial(_decode_samples, stream, segments, range(start, end), offset)
            trimmed, muted_blocks = _trim_segment(
                segment, samples, stream.codebook, exact, decode_samples
            )
            kept_segments.append(trimmed)
            preroll_blocks += muted_blocks
    start_ms, end_ms = stream.sample_to_ms(start), stream.sample_to_ms(end)
    chapters = tuple(
        chapter.clamp(start_ms, end_ms).shift(-start_ms) for chapter in stream.select_chapters()
    )
    metadata = MetadataHeader(stream.metadata.tags, preroll_blocks, chapters=chapters)
    return _OutputStream(stream.codebook, metadata, kept_segments)


def _trim_segment(
    segment: Segment,
    samples: range,
    codebook: Codebook,
    exact: bool,
    decode_samples: Callable[[range], Float32],
) -> tuple[Segment, int]:
    """Return a segment that ends with `samples` of `segment`, and its pre-roll in blocks.

    `decode_samples` returns the trimmed stream's output in a range that counts from `segment`.
    """
    config, model, original = codebook.config, codebook.payload_model, segment.payload
    if len(samples) == segment.sample_count or original == SILENT_PAYLOAD:
        return replace(segment, sample_count=len(samples)), 0
    block_count = config.count_blocks(segment.sample_count)
    blocks = range(config.count_blocks(samples.start), config.count_blocks(samples.stop))
    priming = [] if exact else _create_preroll(original, block_count, blocks, codebook)
    if layer := codebook.waveform_model and decode_payload(codebook, original, block_count)[1]:
        if exact and blocks.stop == block_count:
            return replace(segment, sample_count=samples.stop), blocks.start
        # Imported here for the same reason as the search in `_create_preroll`.
        from vqspeech.codec.transcoding import transcode_waveform

        assert isinstance(model, VariableRateModel)
        symbols = model.trim_symbols(original, block_count, blocks, priming)
        if payload := transcode_waveform(codebook, symbols, layer, blocks, decode_samples):
            return replace(segment, sample_count=samples.stop, payload=payload), blocks.start
    payload, preroll_blocks = model.trim_payload(original, block_count, blocks, priming)
    if len(payload) > MAX_RECORD_PAYLOAD_BYTES:
        # Muting the pre-roll costs a few bytes, for which a full record has no capacity.
        payload, _ = model.trim_payload(original, block_count, range(blocks.stop), priming)
    sample_count = preroll_blocks * config.block_samples + len(samples)
    return replace(segment, sample_count=sample_count, payload=payload), preroll_blocks


def _decode_samples(
    stream: ChainedStream, segments: list[Segment], kept: range, offset: int, samples: range
) -> Float32:
    """Return the output in the range `samples` after `offset`. It is 0 outside `kept`."""
    block_samples, output = stream.info.block_samples, np.zeros(len(samples), np.float32)
    start, stop = max(offset + samples.start, kept.start), min(offset + samples.stop, kept.stop)
    first_sample = segments[0].start_block * block_samples
    context_start = max(compute_context_start(start, block_samples, math.inf, 0), first_sample)
    context = range(context_start, compute_context_stop(stop, block_samples))
    decoder = StreamDecoder(stream.codebook, threads=1, synthesis_range=context)
    decoder.gap_tracker.end_sample = first_sample
    decoded = np.concatenate([*decoder.decode_segments(segments), *decoder.flush()])
    output[start - offset - samples.start :][: stop - start] = decoded[start - context_start :][
        : stop - start
    ]
    return output


def _create_preroll(
    payload: bytes, block_count: int, kept_blocks: range, codebook: Codebook
) -> list[Int32]:
    """Return priming indices for the blocks before `kept_blocks`, in each predicted stream."""
    if codebook.config.fixed_rate:
        return []
    # Imported here, so that `join` and exact trims do not load the codebook search.
    from vqspeech.quantization.priming import compute_priming_indices

    contents = codebook.payload_model.read_contents(payload, block_count)
    streams = contents.envelope_indices, contents.pitch_indices, *contents.enhancement_indices
    quantizers = codebook.get_variable_rate_quantizer().streams
    return [
        compute_priming_indices(quantizer, indices[: kept_blocks.stop], kept_blocks.start)
        for quantizer, indices in zip(quantizers, streams, strict=True)
    ]


def _pack_file(
    streams: list[_OutputStream],
    tag_changes: Tags,
    input_headers: list[MetadataHeader],
    embed_codebook: bool,
) -> bytes:
    """Serialize `streams`. If any of `input_headers` embeds a codebook, each is embedded once."""
    embed_codebook = embed_codebook or any(header.codebook for header in input_headers)
    metadata_filter = MetadataFilter(tag_changes, (header.tags for header in input_headers))
    seen_identities = set()
    chunks: list[bytes] = []
    last_index = len(streams) - 1
    for index, stream in enumerate(streams):
        should_embed = embed_codebook and stream.codebook.identity not in seen_identities
        seen_identities.add(stream.codebook.identity)
        tags = {**metadata_filter.filter_tags(stream.metadata.tags), **tag_changes}
        metadata = MetadataHeader(
            tags=drop_empty_tags(tags),
            preroll_blocks=stream.metadata.preroll_blocks,
            codebook=serialize_embedded_codebook(stream.codebook) if should_embed else b"",
            chapters=metadata_filter.filter_chapters(stream.metadata.chapters),
            following_stream_count=last_index if index == 0 else 0,
            preceding_stream_count=last_index if index == last_index else 0,
        )
        chunks += replace(stream, metadata=metadata).pack()
    return b"".join(chunks)
