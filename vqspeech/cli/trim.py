"""The `vqspeech trim` command."""

from pathlib import Path

import click

from vqspeech import codec
from vqspeech.audio.metadata import Tags
from vqspeech.batch.codebook_resolver import read_encoded_file
from vqspeech.batch.file_types import FileType
from vqspeech.cli import console, options, streams


@click.command()
@click.argument("source", metavar="IN", type=options.PATH)
@click.argument("target", metavar="OUT", type=options.PATH)
@options.start_option
@options.end_option
@click.option(
    "--exact",
    is_flag=True,
    help="Keep the speech before --start as muted pre-roll, so that prediction is exact.",
)
@options.meta_option
@options.embed_option
@options.codebook_option
@options.force_option
@options.quiet_option
def trim(
    source: Path,
    target: Path,
    start: float | None,
    end: float | None,
    exact: bool,
    tags: Tags,
    embed_codebook: bool,
    codebook: str | None,
    force: bool,
    quiet: bool,
) -> None:
    """Copy a time range of the encoded file IN to OUT without re-encoding, to within a block."""
    streams.check_output(target, force, [source, codebook], FileType.ENCODED)
    data, resolved_codebook = read_encoded_file(streams.read_chunks(source), codebook)
    with streams.prefix_errors(source):
        data = codec.trim(
            data,
            start=start,
            end=end,
            exact=exact,
            tags=tags,
            codebook=resolved_codebook,
            embed_codebook=embed_codebook,
        )
    streams.write_chunks(target, [data], force)
    if (
        exact
        and not quiet
        and (muted_seconds := codec.describe(data, codebook=resolved_codebook).get("muted_seconds"))
    ):
        console.print_message(
            f"{target} contains {muted_seconds:.1f} s of muted speech as pre-roll for prediction; "
            "omit --exact if that speech is private"
        )
