"""The `vqspeech decode` command."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from vqspeech import codec
from vqspeech.arrays import Float32
from vqspeech.audio import check_sample_rate, encode_raw_pcm, write_audio
from vqspeech.audio.probe import RAW_SUFFIXES
from vqspeech.audio.writer import OUTPUT_FORMATS, get_output_format
from vqspeech.batch.codebook_resolver import CodebookResolver
from vqspeech.batch.decoding import DecodingJob, OutputInfo
from vqspeech.batch.file_types import FileType
from vqspeech.batch.overwrite_policy import DecodedFileRegistry, check_output_directory
from vqspeech.batch.packet_directory import (
    contains_packets,
    find_packet_files,
    find_unrelated_encoded_file,
)
from vqspeech.cli import console, options, streams
from vqspeech.codec.seeking import FULL_RANGE, TimeRange

# This keeps the warning that lists the gaps readable.
MAX_GAPS_SHOWN = 20
RAW_SAMPLE_BYTES = 2


@click.command()
@click.argument("sources", metavar="IN...", nargs=-1, required=True, type=options.PATH)
@click.argument("target", metavar="OUT", type=options.PATH)
@options.start_option
@options.end_option
@click.option(
    "--sample-rate", type=int, metavar="HZ", help="Resample the output.  [default: the codebook's]"
)
@click.option(
    "--raw",
    "raw_rate",
    type=int,
    metavar="RATE",
    help="Stream raw mono 16-bit little-endian PCM at RATE Hz.",
)
@click.option(
    "--format",
    "suffix",
    type=click.Choice([suffix[1:] for suffix in OUTPUT_FORMATS], case_sensitive=False),
    help="Audio format of the files in an output directory.  [default: wav]",
)
@click.option("--float", "floating", is_flag=True, help="Write 32-bit floats, not 16-bit samples.")
@click.option("--salvage", is_flag=True, help="Decode the intact segments, and list the gaps.")
@click.option("--packets", is_flag=True, help="Treat IN as packets, whatever their suffix.")
@click.option("--tag", type=int, metavar="N", help="Decode only packets with this message ID.")
@options.codebook_option
@options.threads_option
@options.update_option
@options.force_option
@options.quiet_option
def decode(
    sources: tuple[Path, ...],
    target: Path,
    start: float | None,
    end: float | None,
    sample_rate: int | None,
    raw_rate: int | None,
    suffix: str | None,
    floating: bool,
    salvage: bool,
    packets: bool,
    tag: int | None,
    codebook: str | None,
    threads: int | None,
    update: bool,
    force: bool,
    quiet: bool,
) -> None:
    """Decode IN to the audio file OUT, whose suffix selects the format.

    A directory of encoded files is decoded to a directory with the same structure. Use - for
    standard input or output. Packets, given as files or as their directory, are decoded to one
    recording, or to one recording per message if OUT is a directory.
    """
    options.check_mutually_exclusive(raw=raw_rate, sample_rate=sample_rate)
    options.check_mutually_exclusive(raw=raw_rate, float=floating)
    options.check_mutually_exclusive(raw=raw_rate, format=suffix)
    is_raw = raw_rate is not None
    output_rate = raw_rate if is_raw else sample_rate
    job = DecodingJob(
        resolver=CodebookResolver(codebook),
        time_range=TimeRange.from_arguments(start, end),
        sample_rate=None if output_rate is None else check_sample_rate(output_rate),
        salvage=salvage,
    )
    writer = _OutputWriter(job, is_raw, floating, force)

    def decode_file(source: Path, target: Path, threads: int | None, force: bool) -> None:
        streams.check_output(target, force, [source, codebook], FileType.RECORDING)
        writer._replace(force=force).write_file(source, target, threads)

    packets = packets or tag is not None or _detect_packet_input(sources, target)
    if len(sources) > 1 and not packets:
        raise click.UsageError(
            "expected one encoded file or directory; only packets can be combined, "
            "so concatenate files with `join` first"
        )
    if packets and job.time_range != FULL_RANGE:
        raise click.UsageError("--start and --end are for .vqs files, not for packets")
    if update and (packets or not sources[0].is_dir()):
        raise click.UsageError("--update requires a directory of .vqs files")
    has_many_outputs = _is_directory_target(target, is_raw) if packets else sources[0].is_dir()
    if not has_many_outputs:
        if suffix is not None:
            raise click.UsageError("--format is for directories; the suffix of OUT sets its format")
        if not packets:
            return decode_file(sources[0], target, threads, force)
        files = find_packet_files(sources)
        streams.check_output(target, force, [*files, codebook], FileType.RECORDING)
        return writer.write_message(*job.decode_packet_files(files, tag, threads), target)

    suffix = ".raw" if is_raw else f".{suffix or 'wav'}"
    if not is_raw:
        get_output_format(f"any{suffix}", floating=floating)
    if packets:
        files = find_packet_files(sources)
        return _decode_all_messages(writer, files, tag, target, suffix, threads, quiet)
    # This is imported late, so that decoding one file starts faster.
    from vqspeech.cli.batch_run import decode_directory

    decode_directory(sources[0], target, suffix, decode_file, update, force, threads, quiet)


class _OutputWriter(NamedTuple):
    """Writes the audio that `job` decodes, and warns about its gaps."""

    job: DecodingJob
    is_raw: bool
    floating: bool
    force: bool

    def write_file(self, source: Path, target: Path, threads: int | None) -> None:
        """Decode the .vqs file `source` to `target`."""
        # Live output needs no disk space, and must not wait for the end of the input.
        is_live = self.is_raw and streams.is_stream(target)
        with streams.prefix_errors(source):
            stream, info = self.job.open_file(streams.read_chunks(source), threads, is_live=is_live)

        def generate_chunks() -> Iterator[Float32]:
            with streams.prefix_errors(source):
                yield from stream

        self._write_samples(generate_chunks(), info, target)
        if stream.damaged_bytes:
            byte_count = console.format_count(stream.damaged_bytes, "damaged byte")
            console.print_warning(f"{source}: skipped {byte_count}")
        _warn_about_gaps(source, stream.missing)

    def write_message(
        self, chunks: Iterable[Float32], sample_rate: int, missing: codec.Missing, target: Path
    ) -> None:
        """Write the decoded `chunks` of one message to `target`."""
        self._write_samples(chunks, OutputInfo(sample_rate, missing.heard_seconds), target)
        _warn_about_gaps(target, missing)

    def _write_samples(self, chunks: Iterable[Float32], info: OutputInfo, target: Path) -> None:
        sample_count = None if info.seconds is None else round(info.seconds * info.sample_rate)
        if self.is_raw:
            pcm_chunks = encode_raw_pcm(chunks, info.sample_rate)
            size = (sample_count or 0) * RAW_SAMPLE_BYTES
            streams.write_chunks(target, pcm_chunks, self.force, size=size)
        else:
            write_audio(
                streams.get_audio_target(target),
                chunks,
                info.sample_rate,
                self.force,
                floating=self.floating,
                sample_count=sample_count,
                tags=info.tags,
                chapters=info.chapters,
            )


def _decode_all_messages(
    writer: _OutputWriter,
    files: Sequence[Path],
    tag: int | None,
    directory: Path,
    suffix: str,
    threads: int | None,
    quiet: bool,
) -> None:
    """Decode each message in the packet `files` to its own file in `directory`."""
    from vqspeech.batch.convert import ConversionOutcome, ConversionPlan
    from vqspeech.cli.batch_run import run_conversion

    check_output_directory(directory)
    messages = {
        directory / f"{stem}{suffix}": message
        for stem, message in writer.job.reassemble_messages(files, tag).items()
    }
    registry = DecodedFileRegistry(directory)

    def decode_message(source: Path, target: Path, threads: int) -> ConversionOutcome:
        registry.check_not_original(target)
        streams.check_output(target, writer.force, [], FileType.RECORDING)
        message = messages[target]
        chunks, sample_rate = message.stream(sample_rate=writer.job.sample_rate, threads=threads)
        writer.write_message(chunks, sample_rate, message.missing, target)
        registry.add(target)
        return ConversionOutcome.CONVERTED

    pairs = tuple((Path(f"message {message.tag}"), target) for target, message in messages.items())
    run_conversion(ConversionPlan(pairs, (), 0), decode_message, "decoded", threads, quiet)


def _is_directory_target(target: Path, is_raw: bool) -> bool:
    """Return whether `target` is a directory. A new path with no suffix is one, unless `is_raw`."""
    is_file = is_raw or target.suffix or target.exists() or target == streams.STANDARD_STREAM
    return target.is_dir() or not is_file


def _detect_packet_input(sources: Sequence[Path], target: Path) -> bool:
    """Return whether to decode `sources` as packets, and warn if that skips other encoded files.

    A single directory that contains both is decoded as packets only if `target` is an audio file.
    """
    if not all(map(contains_packets, sources)):
        return False
    if (unrelated_file := find_unrelated_encoded_file(sources)) is None:
        return True
    has_audio_suffix = target.suffix.lower() in (*OUTPUT_FORMATS, *RAW_SUFFIXES)
    is_audio_file = has_audio_suffix and not target.is_dir()
    if len(sources) == 1 and not (is_audio_file or streams.is_stream(target)):
        return False
    console.print_warning(
        f"only one message is decoded, and {unrelated_file} is skipped; decode it separately"
    )
    return True


def _warn_about_gaps(path: Path, missing: codec.Missing) -> None:
    gaps = [
        f"{start:.2f} to {end:.2f} s" if end > start else f"the end of a part, at {start:.2f} s"
        for start, end in missing.spans[:MAX_GAPS_SHOWN]
    ]
    if len(missing.spans) > MAX_GAPS_SHOWN:
        gaps.append(console.format_count(len(missing.spans) - MAX_GAPS_SHOWN, "more gap"))
    if not missing.ended:
        gaps.append(f"everything after {missing.heard_seconds:.2f} s")
    if gaps:
        console.print_warning(f"{path}: missing {', '.join(gaps)}")
