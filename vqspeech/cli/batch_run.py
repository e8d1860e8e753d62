"""The commands' conversion of a directory, with its progress, summary and settings hash."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path

import click

from vqspeech.batch.convert import (
    ConversionOutcome,
    ConversionPlan,
    FileConverter,
    convert_files,
    plan_decoding,
    plan_encoding,
)
from vqspeech.batch.manifest import hash_file
from vqspeech.batch.overwrite_policy import DecodedFileRegistry
from vqspeech.batch.update import OutputWriter, TrackedConversion
from vqspeech.batch.verification import load_named_codebooks
from vqspeech.cli import console, streams
from vqspeech.codebook import BUNDLED_NAMES

# Every other option counts as a setting, so a new option cannot be missed.
_OPTIONS_WITHOUT_EFFECT_ON_OUTPUT = ("--threads", "--update", "--force", "--quiet")


def encode_directory(
    source: Path,
    target: Path,
    codebook: str | None,
    encode_file: OutputWriter,
    update: bool,
    force: bool,
    threads: int | None,
    quiet: bool,
) -> None:
    """Call `encode_file` for each recording under `source`, with an output under `target`."""
    plan = plan_encoding(source, target)
    codebooks = load_named_codebooks([codebook] if codebook and update else [])
    conversion = TrackedConversion(encode_file, hash_settings(), update, force, codebooks=codebooks)
    run_conversion(plan, conversion.convert_file, "encoded", threads, quiet)


def decode_directory(
    source: Path,
    target: Path,
    suffix: str,
    decode_file: OutputWriter,
    update: bool,
    force: bool,
    threads: int | None,
    quiet: bool,
) -> None:
    """Call `decode_file` for each encoded file under `source`, with an output under `target`."""
    plan = plan_decoding(source, target, suffix)
    registry = DecodedFileRegistry(target)
    conversion = TrackedConversion(decode_file, hash_settings(), update, force, registry=registry)
    run_conversion(plan, conversion.convert_file, "decoded", threads, quiet)


def hash_settings() -> str:
    """Return a hash of the current command and of its options that change an output.

    Unset options are omitted, so adding an option to a command leaves stored hashes valid.
    """
    context = click.get_current_context()
    settings = {}
    for option in context.command.params:
        flag, value = max(option.opts, key=len), context.params.get(option.name or "")
        is_setting = flag.startswith("--") and flag not in _OPTIONS_WITHOUT_EFFECT_ON_OUTPUT
        if is_setting and value is not False and value not in (None, {}, ()):
            settings[flag] = value
    codebook = settings.get("--codebook")
    if codebook and codebook not in BUNDLED_NAMES and os.path.isfile(codebook):
        settings["--codebook"] = hash_file(Path(codebook))
    text = json.dumps([context.command.name, settings], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def run_conversion(
    plan: ConversionPlan,
    convert: FileConverter,
    past_tense_verb: str,
    threads: int | None,
    quiet: bool,
) -> None:
    """Convert every file in `plan` and report each failure. Exit with status 1 if any failed."""
    outcomes = Counter[ConversionOutcome]()
    errors = Counter[str]()
    with console.show_progress(quiet) as progress:
        progress("files", 0, len(plan))
        for done_count, result in enumerate(convert_files(plan, convert, threads), start=1):
            if isinstance(result, ConversionOutcome):
                outcomes[result] += 1
            else:
                # Files whose output names collide share one error message.
                if result not in errors:
                    console.print_error(streams.append_raw_hint(result))
                errors[result] += 1
            progress("files", done_count, len(plan))
    if unverified_count := outcomes[ConversionOutcome.UNVERIFIED]:
        console.print_warning(
            f"kept {console.format_count(unverified_count, 'output')} from before the "
            "manifest, with the right recording but unknown settings; to apply this run's "
            "settings, use --force without --update"
        )
    if not quiet:
        if reconverted_count := outcomes[ConversionOutcome.RECONVERTED]:
            output_count = console.format_count(reconverted_count, "output")
            console.print_message(f"replaced {output_count} that had other settings")
        converted_count = outcomes[ConversionOutcome.CONVERTED] + reconverted_count
        summary = (
            f"{console.format_count(converted_count, 'file')} {past_tense_verb}, "
            f"{errors.total()} failed, {plan.skipped_count} skipped"
        )
        if outcomes[ConversionOutcome.UP_TO_DATE]:
            summary += f", {outcomes[ConversionOutcome.UP_TO_DATE]} up to date"
        if kept_count := outcomes[ConversionOutcome.MODIFIED] + unverified_count:
            summary += f", {kept_count} kept"
        console.print_message(summary)
    if errors:
        raise click.exceptions.Exit(1)
