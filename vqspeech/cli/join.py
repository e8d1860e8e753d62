"""The `vqspeech join` command."""

from collections.abc import Iterator
from pathlib import Path

import click

from vqspeech.audio.metadata import Tags
from vqspeech.batch.codebook_resolver import read_encoded_file
from vqspeech.batch.file_types import FileType
from vqspeech.cli import options, streams
from vqspeech.codec.editing import join_named_files


@click.command()
@click.argument("sources", metavar="IN...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--output",
    "-o",
    "target",
    required=True,
    metavar="OUT",
    type=options.PATH,
    help="The file to write.",
)
@options.meta_option
@options.embed_option
@options.codebook_option
@options.force_option
def join(
    sources: tuple[Path, ...],
    target: Path,
    tags: Tags,
    embed_codebook: bool,
    codebook: str | None,
    force: bool,
) -> None:
    """Concatenate the encoded files IN, which must share a codebook, without re-encoding."""
    streams.check_output(target, force, [*sources, codebook], FileType.ENCODED)
    first_data, resolved_codebook = read_encoded_file(streams.read_chunks(sources[0]), codebook)

    def read_named_files() -> Iterator[tuple[str, bytes]]:
        yield str(sources[0]), first_data
        for source in sources[1:]:
            yield str(source), b"".join(streams.read_chunks(source))

    data = join_named_files(
        read_named_files(), tags=tags, codebook=resolved_codebook, embed_codebook=embed_codebook
    )
    streams.write_chunks(target, [data], force)
