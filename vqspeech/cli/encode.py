"""The `vqspeech encode` command."""

from pathlib import Path

import click

from vqspeech import codec
from vqspeech.audio import check_sample_rate
from vqspeech.audio.metadata import Tags
from vqspeech.batch.encoding import EncodingJob
from vqspeech.batch.file_types import FileType
from vqspeech.cli import console, options, streams
from vqspeech.cli.live_input import open_input
from vqspeech.codebook import resolve_codebook
from vqspeech.core.limits import DEFAULT_BITRATE, KEEP_NOISE_BITRATE, MAX_BITRATE, MIN_BITRATE

# This trades latency against the bits that each segment spends on resetting the predictor.
LIVE_SEGMENT_MS = 500


@click.command()
@click.argument("source", metavar="IN", type=options.PATH)
@click.argument("target", metavar="OUT", type=options.PATH)
@click.option(
    "--bitrate",
    "-b",
    type=int,
    metavar="BIT/S",
    help=f"Maximum average bit rate, from {MIN_BITRATE} to {MAX_BITRATE}.  "
    f"[default: {DEFAULT_BITRATE}]",
)
@click.option(
    "--quality",
    type=float,
    metavar="1-10",
    help="Encode at this constant quality, so that pauses use few bits. Suits archives.",
)
@options.keep_noise_option
@click.option(
    "--remove-noise",
    is_flag=True,
    help=f"Remove noise at any bit rate.  [default: only below {KEEP_NOISE_BITRATE} bit/s]",
)
@click.option(
    "--max-bytes", type=int, metavar="N", help="Use the highest quality that fits in N bytes."
)
@click.option(
    "--packet-bytes",
    type=int,
    metavar="N",
    help="Write packets of at most N bytes, one file each, to the directory OUT.",
)
@click.option(
    "--max-packets", type=int, metavar="N", help="Use the highest quality that fits in N packets."
)
@click.option(
    "--loss",
    type=float,
    metavar="FRACTION",
    help="Use part of the bit rate for parity packets, for this packet loss rate, such as 0.2.",
)
@click.option(
    "--tag",
    type=int,
    metavar="N",
    help="Message ID of the packets, from 0 to 65535.  [default: generated]",
)
@click.option(
    "--track",
    type=click.IntRange(min=1),
    metavar="N",
    help="Encode only this audio track of a video or container, counting from 1.",
)
@options.channel_option
@click.option(
    "--raw",
    "raw_rate",
    type=int,
    metavar="RATE",
    help="IN is raw mono 16-bit little-endian PCM at RATE Hz, encoded as it arrives.",
)
@click.option(
    "--segment-ms",
    "--packet-ms",
    type=int,
    metavar="MS",
    help="Maximum duration of a segment or packet, at least 200 ms.  "
    f"[default: {LIVE_SEGMENT_MS} from pipe to pipe with --raw, else about 10 s]",
)
@options.meta_option
@click.option(
    "--copy-tags",
    metavar="KEYS",
    help="Always copy these tags of IN, such as title,comment; or all; or none.  "
    "[default: chapters, and title, date, speaker, album, track, disc, genre, language and "
    "copyright if their overhead is small]",
)
@options.codebook_option
@options.embed_option
@options.threads_option
@options.update_option
@options.force_option
@options.quiet_option
def encode(
    source: Path,
    target: Path,
    bitrate: int | None,
    quality: float | None,
    keep_noise: bool,
    remove_noise: bool,
    max_bytes: int | None,
    packet_bytes: int | None,
    max_packets: int | None,
    loss: float | None,
    tag: int | None,
    track: int | None,
    channel: int | None,
    raw_rate: int | None,
    segment_ms: int | None,
    tags: Tags,
    copy_tags: str | None,
    codebook: str | None,
    embed_codebook: bool,
    threads: int | None,
    update: bool,
    force: bool,
    quiet: bool,
) -> None:
    """Encode the recording IN to the file OUT (.vqs).

    IN may be in any common audio or video format. A directory is encoded to a directory with the
    same structure. Use - for standard input or output.
    """
    options.check_mutually_exclusive(keep_noise=keep_noise, remove_noise=remove_noise)
    options.check_mutually_exclusive(max_bytes=max_bytes, packet_bytes=packet_bytes)
    options.check_mutually_exclusive(max_bytes=max_bytes, max_packets=max_packets)
    options.check_mutually_exclusive(max_bytes=max_bytes, loss=loss)
    if packet_bytes is None and (max_packets, loss) != (None, None):
        packet_bytes = codec.DEFAULT_PACKET_BYTES
    options.check_mutually_exclusive(max_bytes=max_bytes, segment_ms=segment_ms)
    options.check_mutually_exclusive(raw=raw_rate, track=track)
    options.check_mutually_exclusive(raw=raw_rate, channel=channel)
    options.check_mutually_exclusive(packet_bytes=packet_bytes, meta=tags or None)
    options.check_mutually_exclusive(packet_bytes=packet_bytes, copy_tags=copy_tags)
    options.check_mutually_exclusive(packet_bytes=packet_bytes, embed_codebook=embed_codebook)
    if update and not source.is_dir():
        raise click.UsageError(f"--update requires a directory, and {source} is not one")
    if tag is not None and packet_bytes is None:
        raise click.UsageError("--tag applies to packets, so it requires --packet-bytes")
    if raw_rate is not None:
        check_sample_rate(raw_rate)
        is_live = streams.is_stream(source) and streams.is_stream(target)
        if is_live and segment_ms is None:
            segment_ms = LIVE_SEGMENT_MS
    # The default codebook depends on each recording's sample rate. Any other is loaded only once.
    loaded_codebook = None if codebook in (None, "default") else resolve_codebook(codebook)
    copied_keys = tuple(filter(None, map(str.strip, (copy_tags or "").lower().split(","))))
    denoise = remove_noise if keep_noise or remove_noise else None
    encoder_options = codec.EncoderOptions(
        codebook=loaded_codebook, bitrate=bitrate, quality=quality, denoise=denoise
    )
    job = EncodingJob(encoder_options, max_bytes, segment_ms, tags, copied_keys, embed_codebook)

    def encode_file(source: Path, target: Path, threads: int | None, force: bool) -> None:
        streams.check_output(target, force, [source, codebook], FileType.ENCODED)
        with open_input(source, raw_rate, track, channel) as audio:
            streams.write_chunks(target, job.encode_to_chunks(audio, threads), force)

    # Directories and packets import their modules here, so that encoding one file starts faster.
    if source.is_dir():
        from vqspeech.cli.batch_run import encode_directory

        if packet_bytes is not None or raw_rate is not None:
            raise click.UsageError(
                "--packet-bytes and --raw require one recording, not a directory"
            )
        job.check_settings()
        encode_directory(source, target, codebook, encode_file, update, force, threads, quiet)
    elif packet_bytes is not None:
        from vqspeech.batch.packet_directory import check_packet_directory, write_packets

        check_packet_directory(target, force=force)
        with open_input(source, raw_rate, track, channel) as audio:
            packets = job.encode_to_packets(audio, packet_bytes, max_packets, loss, tag, threads)
            packet_count = write_packets(target, packets, force=force)
        if not quiet:
            console.print_message(f"{console.format_count(packet_count, 'packet')} in {target}")
    else:
        encode_file(source, target, threads, force)
