"""The `vqspeech compare` command."""

from typing import Any

import click

from vqspeech import evaluation
from vqspeech.cli import options
from vqspeech.cli.report import add_evaluation_options, run_evaluation


@click.command()
@click.argument("reference", type=options.PATH)
@click.argument("degraded", type=options.PATH)
@options.channel_option
@add_evaluation_options
def compare(**arguments: Any) -> None:
    """Time-align DEGRADED with REFERENCE and score it.

    Both are recordings, or both are directories with the same structure. --channel applies only to
    REFERENCE.
    """
    run_evaluation(evaluation.compare, **arguments)
