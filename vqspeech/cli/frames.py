"""The `vqspeech frames encode` and `vqspeech frames decode` commands."""

from collections.abc import Callable
from pathlib import Path

import click

from vqspeech import codec
from vqspeech.audio import write_audio
from vqspeech.audio.samples import convert_to_int16
from vqspeech.audio.writer import OUTPUT_FORMATS
from vqspeech.batch.file_types import CODEBOOK_SUFFIX, FILE_SUFFIX, PACKET_SUFFIX, FileType
from vqspeech.batch.frames import decode_frames, encode_frames
from vqspeech.cli import options, streams
from vqspeech.codebook import Codebook
from vqspeech.codec.frame_settings import (
    FRAME_CODEBOOK,
    resolve_frame_codebook,
    resolve_frame_settings,
)
from vqspeech.core.limits import DEFAULT_BITRATE, DEFAULT_FRAME_MS
from vqspeech.errors import VQSpeechError

_NON_FRAME_SUFFIXES = (FILE_SUFFIX, PACKET_SUFFIX, CODEBOOK_SUFFIX, *OUTPUT_FORMATS)


def _add_frame_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        options.force_option,
        click.option(
            "--raw",
            "raw_rate",
            type=int,
            metavar="RATE",
            help="The audio is raw mono 16-bit little-endian PCM at RATE Hz.",
        ),
        click.option(
            "--bit-error-rate",
            metavar="FRACTION",
            default=0.0,
            help="Spend part of each frame on correcting this fraction of flipped bits.",
        ),
        click.option(
            "--codebook",
            metavar="FILE",
            default=FRAME_CODEBOOK,
            show_default=True,
            help="A codebook file from `train`, or a bundled codebook's name.",
        ),
        click.option(
            "--frame-ms",
            metavar="MS",
            default=DEFAULT_FRAME_MS,
            show_default=True,
            help="Frame duration: a multiple of 40, up to 400.",
        ),
        click.option(
            "--bitrate",
            "-b",
            metavar="BIT/S",
            default=DEFAULT_BITRATE,
            show_default=True,
            help="Bit rate, rounded down to an integer number of bytes per frame.",
        ),
        click.argument("target", metavar="OUT", type=options.PATH),
        click.argument("source", metavar="IN", type=options.PATH),
    ):
        command = option(command)
    return command


def _resolve_codebook(source: str, bitrate: int, frame_ms: int, bit_error_rate: float) -> Codebook:
    """Validate the settings before any file is opened, and return the codebook of `source`."""
    codebook = resolve_frame_codebook(source)
    rate = codebook.config.sample_rate
    return resolve_frame_settings(codebook, rate, bitrate, frame_ms, False, bit_error_rate)[0]


@click.group()
def frames() -> None:
    """Encode or decode fixed-size, headerless frames, for a link that has its own framing.

    Both ends must use the same --bitrate, --frame-ms, --codebook and --bit-error-rate. Use - for
    standard input or output.
    """


@frames.command()
@_add_frame_options
@options.keep_noise_option
def encode(
    source: Path,
    target: Path,
    bitrate: int,
    frame_ms: int,
    codebook: str,
    bit_error_rate: float,
    raw_rate: int | None,
    force: bool,
    keep_noise: bool,
) -> None:
    """Encode the audio IN, and write each frame to OUT as soon as it is complete."""
    # This imports the encoder's analysis, which `decode` does not need.
    from vqspeech.cli.live_input import open_input

    resolved_codebook = _resolve_codebook(codebook, bitrate, frame_ms, bit_error_rate)
    streams.check_output(target, force, [source, codebook])
    with open_input(source, raw_rate) as audio:
        encoder = codec.FrameEncoder(
            audio.sample_rate,
            bitrate,
            frame_ms,
            codebook=resolved_codebook,
            denoise=not keep_noise,
            bit_error_rate=bit_error_rate,
        )

        streams.write_chunks(target, encode_frames(audio.chunks(), encoder), force)


@frames.command()
@_add_frame_options
def decode(
    source: Path,
    target: Path,
    bitrate: int,
    frame_ms: int,
    codebook: str,
    bit_error_rate: float,
    raw_rate: int | None,
    force: bool,
) -> None:
    """Decode the frames IN to the audio file OUT, or to streamed raw PCM with --raw."""
    resolved_codebook = _resolve_codebook(codebook, bitrate, frame_ms, bit_error_rate)
    rate = resolved_codebook.config.sample_rate if raw_rate is None else raw_rate
    decoder = codec.FrameDecoder(
        rate, bitrate, frame_ms, codebook=resolved_codebook, bit_error_rate=bit_error_rate
    )
    streams.check_output(target, force, [source, codebook], FileType.RECORDING)
    # Any bytes decode as frames, so a file of another type would raise no error.
    if source.suffix.lower() in _NON_FRAME_SUFFIXES:
        raise VQSpeechError(f"{source} has the suffix of another file type; expected frames")
    chunks = decode_frames(streams.read_chunks(source), decoder)
    if raw_rate is None:
        write_audio(streams.get_audio_target(target), chunks, rate, force)
    else:
        pcm_chunks = (convert_to_int16(chunk).astype("<i2").tobytes() for chunk in chunks)
        streams.write_chunks(target, pcm_chunks, force)
