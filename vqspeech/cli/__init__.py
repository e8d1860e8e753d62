"""The command-line entry point: command dispatch, error reporting and exit statuses."""

import errno
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from vqspeech.cli import console
from vqspeech.cli.signals import handle_termination_signals
from vqspeech.errors import VQSpeechError

# The summary of each command. A command's module has its name, and is imported only when it runs.
COMMANDS = {
    "encode": "Encode a recording, a directory or a live stream.",
    "decode": "Decode encoded files or packets to audio.",
    "play": "Play an encoded file.",
    "trim": "Extract a time range of an encoded file without re-encoding.",
    "join": "Concatenate encoded files without re-encoding.",
    "verify": "Verify the checksums of encoded files and codebooks.",
    "frames": "Encode or decode fixed-size frames, such as for a radio link.",
    "tokenize": "Convert recordings to tokens for a sequence model.",
    "train": "Train a codebook on recordings.",
    "info": "Describe an encoded file, a packet or a codebook.",
    "export": "Convert a codebook to a model for C and the browser.",
    "classify": "Find the best-matching codebook for each recording.",
    "report": "Measure the codec's quality on recordings.",
    "compare": "Score a degraded recording against its reference.",
    "compile": "Compile any kernels that are missing after an edit.",
}
# The exit status that a shell reports for a process terminated by SIGPIPE.
CLOSED_PIPE_STATUS = 141


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vqspeech", message="vqspeech %(version)s")
def cli() -> None:
    """Speech at very low bit rates, by minimum-cross-entropy vector quantization."""


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `args` and exit. Report a user error in one line."""
    _reopen_closed_streams()
    console.escape_unencodable_output()
    if args is None:
        args = console.expand_wildcards(sys.argv[1:]) if sys.platform == "win32" else sys.argv[1:]
    console.set_arguments(args)
    with handle_termination_signals(), warnings.catch_warnings():
        warnings.showwarning = console.show_warning
        status = _run_command(list(args))
    if status:
        # A traceback can reference a resampler, and soxr prints a warning if one is never freed.
        gc.collect()
    sys.exit(status)


def _reopen_closed_streams() -> None:
    """Open the null device for each closed standard stream, so no file reuses its descriptor.

    Standard input and output get the opposite access mode, so that using them still fails.
    """
    standard_streams = (
        ("stdin", os.O_WRONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    )
    for name, access, mode in standard_streams:
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, access)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def _run_command(args: list[str]) -> int:
    try:
        with cli.make_context("vqspeech", args) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "vqspeech"
        console.print_error(f"{error.format_message()} (see {command} --help)")
        return error.exit_code
    except (click.ClickException, VQSpeechError) as error:
        console.print_error(str(error))
        return 1
    except MemoryError:
        console.print_error("out of memory; close other programs, or use a smaller input")
        return 1
    except OSError as error:
        # Python flushes standard output as it exits, which would fail again with a message.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return CLOSED_PIPE_STATUS
        if error.errno == errno.EBADF and error.filename is None:
            console.print_error("standard output is closed; redirect it, or specify a file")
        else:
            console.print_error(f"{error.filename or 'system error'}: {error.strerror or error}")
        return 1
    return 0
