"""Decoding of .vqs files and packet files with settings that a whole run shares."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from vqspeech import codec
from vqspeech.arrays import Float32
from vqspeech.audio.metadata import ChapterDicts, Tags
from vqspeech.batch.codebook_resolver import CodebookResolver
from vqspeech.batch.packet_directory import read_packet
from vqspeech.codebook import CodebookSource
from vqspeech.codec.chained_stream import (
    collect_chapters,
    compute_output_seconds,
    get_max_sample_rate,
    select_output_streams,
)
from vqspeech.codec.file_headers import merge_tags
from vqspeech.codec.file_reader import FileReader
from vqspeech.codec.seeking import TimeRange
from vqspeech.errors import VQSpeechError

# This is far above the size of a real packet directory. It also bounds the duration that one
# packet can declare.
MAX_INBOX_BYTES = 1 << 30


class OutputInfo(NamedTuple):
    """The properties of decoded audio that are known before decoding.

    `seconds` includes any gaps, and is None for a live stream.
    """

    sample_rate: int
    seconds: float | None = None
    tags: Tags | None = None
    chapters: ChapterDicts | None = None


class FilePreview(NamedTuple):
    """The properties of a time range of a .vqs file. `seconds` includes any salvaged gaps."""

    sample_rate: int
    seconds: float
    tags: Tags
    chapters: ChapterDicts


def preview_file(
    chunks: Iterator[bytes], codebook: CodebookSource, time_range: TimeRange, *, salvage: bool
) -> tuple[FilePreview, Iterator[bytes]]:
    """Return the preview of `time_range`, and an iterator that replays `chunks` from the start.

    A few bytes can declare hours of audio, so callers check the duration before decoding.
    """
    chunks, chunks_copy = tee(chunks)
    reader = FileReader(chunks_copy, codebook, salvage=salvage, time_range=time_range)
    streams = list(reader.read_streams())
    tags = merge_tags(stream.metadata for stream in select_output_streams(streams))
    seconds = compute_output_seconds(streams)
    preview = FilePreview(get_max_sample_rate(streams), seconds, tags, collect_chapters(streams))
    return preview, chunks


class DecodingJob(NamedTuple):
    """The decoder settings for every input of one run. `sample_rate` is None for no resampling."""

    resolver: CodebookResolver
    time_range: TimeRange
    sample_rate: int | None
    salvage: bool

    def open_file(
        self, chunks: Iterator[bytes], threads: int | None, *, is_live: bool
    ) -> tuple[codec.DecodedStream, OutputInfo]:
        """Return a lazy decoder for the .vqs file in `chunks`, and the properties of its output.

        Unless `is_live` is set, the file is first parsed to find its duration and metadata.
        """
        codebook, chunks = self.resolver.resolve_for_file(chunks, salvage=self.salvage)
        sample_rate, preview = self.sample_rate, None
        if not is_live:
            preview, chunks = preview_file(chunks, codebook, self.time_range, salvage=self.salvage)
            sample_rate = sample_rate or preview.sample_rate
        reader = FileReader(chunks, codebook, salvage=self.salvage, time_range=self.time_range)
        stream = codec.DecodedStream(reader, sample_rate, threads)
        if preview is None:
            return stream, OutputInfo(stream.sample_rate)
        return stream, OutputInfo(
            stream.sample_rate, preview.seconds, preview.tags, preview.chapters
        )

    def decode_packet_files(
        self, files: Sequence[Path], tag: int | None, threads: int | None
    ) -> tuple[Iterable[Float32], int, codec.Missing]:
        """Return the sample chunks, the sample rate and the gaps of the one message in `files`."""
        from vqspeech.codec.packet_decoding import stream_packets

        packets = [read_packet(file) for file in files]
        return stream_packets(
            packets,
            codebook=self.resolver.resolve_for_packets(packets, tag),
            tag=tag,
            skip_damaged=self.salvage,
            sample_rate=self.sample_rate,
            threads=threads,
        )

    def reassemble_messages(
        self, files: Sequence[Path], tag: int | None
    ) -> dict[str, "codec.Received"]:
        """Return the messages in `files`, or only those with the message ID `tag`, by file stem.

        The stem is the message ID. Further messages with the same ID get a numeric suffix.
        """
        packets = [read_packet(file) for file in files]
        codebook = self.resolver.resolve_for_packets(packets, tag)
        inbox = codec.Inbox(codebook=codebook, max_bytes=MAX_INBOX_BYTES, ordered=False)
        for packet in packets:
            inbox.push(packet)
        messages = [each for each in (*inbox.whole, *inbox.partial) if tag in (None, each.tag)]
        if not messages:
            qualifier = "" if tag is None else f" with tag {tag}"
            raise VQSpeechError(
                f"found no valid packet{qualifier}; pass the sender's codebook with `codebook=`"
            )
        if inbox.foreign:
            warnings.warn(
                f"skipped {inbox.foreign} {'file' if inbox.foreign == 1 else 'files'}: damaged, "
                "or not a packet of this codebook",
                stacklevel=1,
            )
        messages_by_stem, id_counts = {}, Counter[int]()
        for message in sorted(messages, key=lambda each: each.tag):
            id_counts[message.tag] += 1
            suffix = f"-{id_counts[message.tag]}" if id_counts[message.tag] > 1 else ""
            messages_by_stem[f"{message.tag:05}{suffix}"] = message
        return messages_by_stem
