"""The `vqspeech compile` command."""

import click

from vqspeech.cli import console, options
from vqspeech.kernels.object_files import Variant, build_objects, import_all_kernels
from vqspeech.kernels.targets import get_host_target


@click.command()
@options.quiet_option
def compile(quiet: bool) -> None:
    """Compile any kernels that are missing for this machine.

    Installation compiles them all, so this has work to do only after an edit of the source.
    """
    build_objects(import_all_kernels(), [Variant(get_host_target())])
    if not quiet:
        console.print_message("ready")
