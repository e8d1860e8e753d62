"""The `vqspeech train` command."""

import csv
import io
import os
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

import click

from vqspeech import training
from vqspeech.audio import Corpus, find_audio
from vqspeech.batch.file_types import FileType
from vqspeech.cli import console, options, streams
from vqspeech.codebook import Codebook
from vqspeech.mce.distortion_names import DISTORTION_NAMES

# This is enough to show which types of file were skipped.
MAX_SKIPPED_SHOWN = 5


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--output",
    "-o",
    "target",
    required=True,
    metavar="FILE",
    type=options.PATH,
    help="The codebook to write (.vqb).",
)
@click.option(
    "--config",
    metavar="NAME|FILE",
    help="default, narrowband, classic, speaker, or a TOML file of overrides.",
)
@click.option(
    "--size", type=int, metavar="K", help="Codewords per stage.  [default: from --config]"
)
@click.option(
    "--distortion",
    type=click.Choice(DISTORTION_NAMES),
    help="Distortion measure of a fixed-rate codebook.  [default: from --config]",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Random seed.")
@click.option(
    "--from",
    "start",
    metavar="FILE",
    help="Adapt this codebook; `none` trains from nothing.  "
    "[default: the bundled one, unless --config or --size is given]",
)
@click.option(
    "--curve", metavar="FILE", type=options.PATH, help="Write the distortion by iteration, as CSV."
)
@options.channel_option
@options.scheduler_option
@options.threads_option
@options.force_option
@options.quiet_option
def train(
    paths: tuple[Path, ...],
    target: Path,
    config: str | None,
    size: int | None,
    distortion: str | None,
    seed: int,
    start: str | None,
    curve: Path | None,
    channel: int | None,
    scheduler: str | None,
    threads: int | None,
    force: bool,
    quiet: bool,
) -> None:
    """Train a codebook on the recordings in each PATH: a file, a directory or a file list.

    By default, this adapts the bundled codebook, and writes only the difference from it.
    To resume an interrupted run, repeat the same command.
    """
    checkpoint = None if streams.is_stream(target) else Path(f"{target}.checkpoint")
    reserved_paths = [os.path.realpath(path) for path in (target, checkpoint) if path]
    if curve is not None and os.path.realpath(curve) in reserved_paths:
        raise click.UsageError("--curve names the same file as --output, or its checkpoint")
    corpus = find_audio(paths)
    inputs = [*paths, *corpus.files, config, start]
    streams.check_output(target, force, inputs, FileType.CODEBOOK)
    if curve is not None:
        streams.check_output(curve, force, inputs)
    if not quiet:
        _print_corpus_summary(corpus)
    with console.show_run_progress(quiet) as progress:
        codebook = training.train(
            corpus,
            channel=channel,
            config=config,
            size=size,
            distortion=distortion,
            seed=seed,
            start=start,
            threads=threads,
            scheduler=scheduler,
            checkpoint=checkpoint,
            progress=progress,
        )
    if target == streams.STANDARD_STREAM:
        streams.write_chunks(target, [codebook.to_bytes()], force)
    else:
        codebook.save(target, force=force)
    if curve is not None:
        streams.write_chunks(curve, [_format_curve_csv(codebook.history)], force, durable=True)
    # Fixed-rate training has no checkpoint, so a file with that name belongs to another run.
    if checkpoint is not None and not codebook.config.fixed_rate:
        checkpoint.unlink(missing_ok=True)
    if not quiet:
        console.print_message(f"wrote {target}{_summarize_result(codebook)}")


def _summarize_result(codebook: Codebook) -> str:
    """Return the end of the last message: the gain of adaptation, or the held-out distortion."""
    savings = training.compute_bit_savings(codebook)
    if any(savings.values()):
        rates = ", ".join(f"{saving:.0%} at {rate} bit/s" for rate, saving in savings.items())
        size = f"{len(codebook.to_bytes()) / 1000:.0f} kB"
        return f", {size}; bits saved on held-out speech at equal distortion: {rates}"
    if savings:
        return "; 0% of bits saved on held-out speech, so it has the initial codebook's tables"
    held_out = [point.held_out for point in codebook.history if point.held_out is not None]
    return f"; held-out distortion {held_out[-1]:.4f}" if held_out else ""


def _print_corpus_summary(corpus: Corpus) -> None:
    unreported = [
        (path, reason) for path, reason in corpus.skipped if path not in corpus.unreadable
    ]
    for path, reason in unreported[:MAX_SKIPPED_SHOWN]:
        console.print_message(f"skipped {path}: {reason}")
    recording_count = console.format_count(len(corpus.files), "recording")
    console.print_message(
        f"{recording_count}, {console.format_count(len(corpus.skipped), 'file')} skipped"
    )


def _format_curve_csv(history: Sequence[training.CurvePoint]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(training.CurvePoint))
    writer.writerows(map(astuple, history))
    return text.getvalue().encode()
