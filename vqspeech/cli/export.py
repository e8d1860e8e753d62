"""The `vqspeech export` command."""

from pathlib import Path

import click

from vqspeech.batch.codebook_resolver import load_or_extract_codebook
from vqspeech.cli import options, streams
from vqspeech.core.model_file import export_model


@click.command()
@click.argument("source", metavar="CODEBOOK", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, required=True, help="The .vqm file to write.")
@options.force_option
def export(source: Path, output: Path, force: bool) -> None:
    """Convert CODEBOOK to a model (.vqm) for the C library and the browser.

    CODEBOOK is a .vqb file, the name of a bundled codebook, or a .vqs file that embeds one. Keep
    it: a model serves only the version of the library that matches this program.
    """
    streams.check_output(output, force, [source])
    with streams.prefix_errors(source):
        codebook = load_or_extract_codebook(source)
    streams.write_chunks(output, [export_model(codebook)], force)
