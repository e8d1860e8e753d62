"""The `vqspeech info` command."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from vqspeech.batch.inspection import describe_file
from vqspeech.cli import console, options, streams
from vqspeech.utils.text import escape_control_characters


@click.command()
@click.argument("source", metavar="FILE", type=options.PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.codebook_option
def info(source: Path, as_json: bool, codebook: str | None) -> None:
    """Verify and describe an encoded file (.vqs), a packet (.vqp) or a codebook (.vqb).

    FILE may be - for standard input, or the name of a bundled codebook, such as `default`.
    """
    with streams.prefix_errors(source):
        description = describe_file(source, streams.read_chunks(source), codebook)
    click.echo(
        json.dumps(description, indent=2)
        if as_json
        else "\n".join(_format_description(description))
    )


def _format_description(description: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of `description`. A joined file's tags are listed for each part."""
    fields = dict(description)
    chapters, part_tags = fields.pop("chapters", ()), fields.pop("part_tags", ())
    if part_tags and fields["parts"] > 1:
        fields["tags"] = {f"part {each['part']}": each["tags"] for each in part_tags}
    yield from _format_fields(fields)
    if chapters:
        yield "chapters:"
    for each in chapters:
        part = f"part {each['part']}, " if "part" in each else ""
        times = " to ".join(map(_format_time, sorted({each["start"], each["end"]})))
        yield escape_control_characters(f"  {part}{times}  {each['title']}".rstrip(" "))


def _format_time(seconds: float) -> str:
    return f"{console.format_duration(seconds)}.{round(1000 * seconds) % 1000:03}"


def _format_fields(description: Mapping[str, object], indent: str = "") -> Iterator[str]:
    width = max(map(len, description), default=0) + 1
    for key, value in description.items():
        if isinstance(value, Mapping):
            if value:
                yield f"{indent}{key}:"
                yield from _format_fields(value, indent + "  ")
        else:
            yield escape_control_characters(f"{indent}{key + ':':{width}} {_format_value(value)}")


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value))
    if isinstance(value, bool | None):
        return json.dumps(value)
    return str(round(value, 4) if isinstance(value, float) else value)
