"""The `vqspeech report` command, and the options and output that `compare` shares with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from vqspeech import evaluation
from vqspeech.cli import console, options, streams
from vqspeech.core.limits import DEFAULT_BITRATE
from vqspeech.evaluation.outputs import format_csv, format_json, format_text
from vqspeech.evaluation.settings import BASELINE_CODECS

_file_option = partial(click.option, metavar="FILE", type=options.PATH)
_EVALUATION_OPTIONS = (
    click.option(
        "--judges",
        is_flag=True,
        help="Add the neural metrics: word error rate, naturalness and speaker similarity. "
        "Requires the `judges` extra.",
    ),
    _file_option("--transcripts", help="A table of `path` and `transcript`, for word error rate."),
    click.option("--pesq/--no-pesq", default=True, help="Compute PESQ, the slowest signal metric."),
    _file_option(
        "--json", help="Write all results as JSON; `-` prints them instead of the tables."
    ),
    _file_option("--csv", help="Write a row for each file and setting; `-` prints them."),
    _file_option(
        "--html", help="Write a self-contained HTML report, which embeds some recordings."
    ),
    options.scheduler_option,
    options.threads_option,
    options.force_option,
    options.quiet_option,
)


def add_evaluation_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_EVALUATION_OPTIONS):
        command = option(command)
    return command


def _parse_targets(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, float]:
    try:
        pairs = [text.split("=") for text in texts]
        return {key.strip().lower(): float(score) for key, score in pairs}
    except ValueError:
        raise click.BadParameter("expected a metric and a number, such as estoi=0.8") from None


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--bitrate",
    "bitrates",
    type=int,
    multiple=True,
    metavar="N",
    help=f"Bit rate in bit/s. Repeat it for a curve.  [default: {DEFAULT_BITRATE}]",
)
@click.option(
    "--codebook",
    "codebooks",
    multiple=True,
    metavar="FILE",
    help="Repeat it to compare other codebooks with the first; `default` is the bundled one.",
)
@click.option(
    "--against",
    type=click.Choice(BASELINE_CODECS),
    multiple=True,
    help="Also run this baseline codec. Repeatable.",
)
@click.option(
    "--target",
    multiple=True,
    callback=_parse_targets,
    metavar="METRIC=SCORE",
    help="Find the lowest bit rate that reaches this score, such as estoi=0.8. Repeatable.",
)
@options.channel_option
@add_evaluation_options
def report(**arguments: Any) -> None:
    """Encode and decode the recordings in each PATH, and measure the quality of the output.

    Each PATH is a file, a directory or a file list.
    """
    # Only the text summary needs the rate-quality curve, so machine-readable output skips it.
    shows_text = not arguments["quiet"] and streams.STANDARD_STREAM not in (
        arguments["json"],
        arguments["csv"],
    )
    run_evaluation(evaluation.report, curve=shows_text, **arguments)


def run_evaluation(evaluate: Callable[..., dict[str, Any]], quiet: bool, **arguments: Any) -> None:
    """Call `evaluate` with `arguments`, and print its result as text, JSON or CSV."""
    stdout_formats = [
        output_format
        for output_format in ("json", "csv", "html")
        if arguments[output_format] == streams.STANDARD_STREAM
    ]
    if stdout_formats not in ([], ["json"], ["csv"]):
        raise click.UsageError(
            "`-` is allowed for only one of --json and --csv; other outputs need a file",
            click.get_current_context(),
        )
    with console.show_progress(quiet) as progress:
        result = evaluate(**arguments | dict.fromkeys(stdout_formats), progress=progress)
    if stdout_formats:
        text = format_json(result) if stdout_formats == ["json"] else format_csv(result)
        streams.write_chunks(
            streams.STANDARD_STREAM, [text.encode(errors="backslashreplace")], False
        )
    elif not quiet:
        click.echo(format_text(result))
