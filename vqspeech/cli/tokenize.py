"""The `vqspeech tokenize` command."""

import io
from pathlib import Path

import click
import numpy as np

from vqspeech import study
from vqspeech.batch.convert import plan_encoding
from vqspeech.batch.update import TrackedConversion
from vqspeech.cli import options, streams
from vqspeech.cli.batch_run import hash_settings, run_conversion
from vqspeech.cli.live_input import open_input
from vqspeech.study.token_format import TOKEN_CODEBOOK, resolve_token_codebook
from vqspeech.study.tokenizing import check_code_depth

CODES_SUFFIX = ".npy"


@click.command()
@click.argument("source", metavar="IN", type=options.PATH)
@click.argument("target", metavar="OUT", type=options.PATH)
@click.option(
    "--depth",
    type=int,
    metavar="N",
    help=f"Tokens per frame, from 1 to 8 for {TOKEN_CODEBOOK}.  [default: all]",
)
@click.option(
    "--codebook",
    metavar="FILE",
    default=TOKEN_CODEBOOK,
    show_default=True,
    help="A codebook that was trained with prediction = false.",
)
@options.keep_noise_option
@options.channel_option
@options.threads_option
@options.update_option
@options.force_option
@options.quiet_option
def tokenize(
    source: Path,
    target: Path,
    depth: int | None,
    codebook: str,
    keep_noise: bool,
    channel: int | None,
    threads: int | None,
    update: bool,
    force: bool,
    quiet: bool,
) -> None:
    """Convert the recording IN to tokens for a sequence model, in the file OUT (.npy).

    OUT is an int16 array of the shape (codebooks, frames). A directory is converted to a directory
    with the same structure. Use - for standard input or output.
    """
    if update and not source.is_dir():
        raise click.UsageError(f"--update requires a directory, and {source} is not one")
    loaded_codebook = resolve_token_codebook(codebook)
    depth = check_code_depth(depth, loaded_codebook)

    def tokenize_file(source: Path, target: Path, threads: int | None, force: bool) -> None:
        streams.check_output(target, force, [source, codebook])
        with open_input(source, None, channel=channel) as audio:
            samples, sample_rate = audio.read(loaded_codebook.config.sample_rate)
        tokens = study.tokenize(
            samples,
            sample_rate,
            depth=depth,
            codebook=loaded_codebook,
            denoise=not keep_noise,
            threads=threads,
        )
        np.save(buffer := io.BytesIO(), tokens.to_codes(loaded_codebook).astype("<i2"))
        streams.write_chunks(target, [buffer.getvalue()], force)

    if source.is_dir():
        plan = plan_encoding(source, target, CODES_SUFFIX)
        conversion = TrackedConversion(tokenize_file, hash_settings(), update, force)
        run_conversion(plan, conversion.convert_file, "tokenized", threads, quiet)
    else:
        tokenize_file(source, target, threads, force)
