"""Options and parameter types that several commands share."""

import re
from pathlib import Path

import click

from vqspeech.audio.metadata import Tags, check_tags
from vqspeech.audio.samples import MAX_CHANNELS
from vqspeech.utils.threads import MAX_THREADS

# The code that opens a file checks existence and permissions, and gives a more specific error.
PATH = click.Path(path_type=Path, readable=False)
# Only the first field may exceed 59.
_TIME_PATTERN = re.compile(r"(\d+((:[0-5]?\d){1,2})?(\.\d*)?|\.\d+)", re.ASCII)


class TimeType(click.ParamType):
    """Parses a time such as 90, 1:30 or 1:02:03.5 to seconds."""

    name = "time"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if not _TIME_PATTERN.fullmatch(text := value.strip()):
            self.fail(f"{value!r} is not a time such as 90, 1:30 or 1:02:03.5", param, ctx)
        return sum(float(field) * 60**power for power, field in enumerate(text.split(":")[::-1]))


codebook_option = click.option(
    "--codebook",
    metavar="FILE",
    help="A codebook file from `train`, or a bundled codebook's name.  [default: automatic]",
)
channel_option = click.option(
    "--channel",
    type=click.IntRange(1, MAX_CHANNELS),
    metavar="N",
    help="Use only this channel, counting from 1: 1 is left, 2 is right.  [default: mix all]",
)
keep_noise_option = click.option(
    "--keep-noise", is_flag=True, help="Disable noise removal, which also removes music."
)
force_option = click.option("--force", "-f", is_flag=True, help="Replace existing output.")
quiet_option = click.option("--quiet", "-q", is_flag=True, help="Show no progress or summary.")
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(1, MAX_THREADS),
    metavar="N",
    help="Number of threads. It does not affect the output.  [default: one per core]",
)
start_option = click.option(
    "--start", type=TimeType(), metavar="TIME", help="Start time, in seconds or as 1:02:03."
)
end_option = click.option(
    "--end", type=TimeType(), metavar="TIME", help="End time, in seconds or as 1:02:03."
)
embed_option = click.option(
    "--embed-codebook", is_flag=True, help="Embed the codebook to make the file self-contained."
)
update_option = click.option(
    "--update",
    "-u",
    is_flag=True,
    help="In a directory, convert only files that are new or whose settings changed.",
)


def _parse_tags(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> Tags:
    if invalid := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"expected KEY=VALUE, not {invalid[0]!r}")
    return check_tags(dict(pair.split("=", 1) for pair in pairs))


meta_option = click.option(
    "--meta",
    "tags",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_tags,
    help="Set a tag, such as title, date or speaker. KEY= removes the tag. Repeatable.",
)


def check_mutually_exclusive(**values: object) -> None:
    """Raise a usage error if more than one of the options in `values`, keyed by name, is set."""
    used = [name for name, value in values.items() if value is not None and value is not False]
    if len(used) > 1:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in used)
        raise click.UsageError(f"{flags} cannot be used together", click.get_current_context())
