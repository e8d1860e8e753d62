"""The `vqspeech verify` command."""

import json
from collections import Counter
from pathlib import Path

import click

from vqspeech.batch.verification import VerificationResult, scan_archive, verify_archive
from vqspeech.cli import console, options


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--codebook",
    "codebooks",
    multiple=True,
    metavar="FILE",
    help="A codebook that is not under any PATH. Repeatable.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a row for each file, as JSON.")
@options.quiet_option
def verify(paths: tuple[Path, ...], codebooks: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Verify every encoded file and codebook under each PATH, without decoding.

    The exit status is 1 if any file is corrupt or unreadable, or its codebook is missing.
    """
    archive = scan_archive(paths)
    results: list[VerificationResult] = []
    with console.show_progress(quiet or len(archive) == 1) as progress:
        for result in verify_archive(archive, codebooks):
            results.append(result)
            if result.error:
                console.print_error(f"{result.file}: {result.error}")
            progress("files", len(results), len(archive))
    if as_json:
        click.echo(
            json.dumps(
                [console.translate_row(result._asdict()) for result in results],
                indent=2,
                default=str,
            )
        )
    failed_count = sum(bool(result.error) for result in results)
    if not quiet:
        missing_codebook_counts = Counter(
            filter(None, (result.missing_codebook for result in results))
        )
        for identity_prefix, count in missing_codebook_counts.items():
            file_count = console.format_count(count, "file")
            console.print_message(f"the codebook {identity_prefix}... is missing, for {file_count}")
        duration = console.format_duration(sum(result.seconds for result in results))
        console.print_message(
            f"{console.format_count(len(results) - failed_count, 'file')} intact ({duration}), "
            f"{failed_count - missing_codebook_counts.total()} failed, "
            f"{missing_codebook_counts.total()} without a codebook, "
            f"{archive.skipped_count} skipped"
        )
    if failed_count:
        raise click.exceptions.Exit(1)
