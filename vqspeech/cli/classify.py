"""The `vqspeech classify` command."""

import json
from pathlib import Path

import click

from vqspeech import classification
from vqspeech.audio.corpus import expand_paths
from vqspeech.cli import console, options, streams
from vqspeech.utils.text import format_aligned_table


@click.command()
@click.argument("paths", metavar="REC...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--codebook",
    "codebooks",
    multiple=True,
    required=True,
    metavar="FILE",
    help="One codebook per class, from `train --config speaker`. The file stem is the label.",
)
@click.option(
    "--json",
    "target",
    metavar="FILE",
    type=options.PATH,
    help="Write the rows as JSON; `-` prints them instead of the table.",
)
@options.channel_option
@options.threads_option
@options.force_option
@options.quiet_option
def classify(
    paths: tuple[Path, ...],
    codebooks: tuple[str, ...],
    target: Path | None,
    channel: int | None,
    threads: int | None,
    force: bool,
    quiet: bool,
) -> None:
    """Label each recording with the codebook that quantizes it with the lowest distortion.

    Each REC is a file, a directory or a file list.
    """
    files = expand_paths(paths)
    if target not in (None, streams.STANDARD_STREAM):
        streams.check_output(target, force, [*paths, *files, *codebooks])
    with console.show_progress(quiet or len(files) == 1) as progress:
        rows = classification.classify_files(files, codebooks, threads, progress, channel)
    if target is not None:
        text = json.dumps(list(map(console.translate_row, rows)), indent=2)
        streams.write_chunks(target, [text.encode(), b"\n"], force)
    if target != streams.STANDARD_STREAM and (labelled := [row for row in rows if row["label"]]):
        lines = [
            [row["file"], row["label"], *(f"{score:.4f}" for score in row["scores"].values())]
            for row in labelled
        ]
        click.echo(format_aligned_table([["file", "label", *labelled[0]["scores"]], *lines]))
    if failed := [row for row in rows if row["error"]]:
        for row in failed:
            console.print_error(f"{row['file']}: {row['error']}")
        raise click.exceptions.Exit(1)
