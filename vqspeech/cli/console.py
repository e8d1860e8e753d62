"""Terminal interaction: messages, progress display, and adaptation to the Windows console.

Messages and progress go to standard error, which leaves standard output for data.
"""

import glob
import io
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from vqspeech.cli.flags import translate_flags
from vqspeech.utils.progress import Progress, RemainingTimeEstimator, ignore_progress
from vqspeech.utils.text import escape_control_characters

LOG_INTERVAL_SECONDS = 10.0

_arguments: list[str] = []


def set_arguments(arguments: Sequence[str]) -> None:
    """Record the command-line `arguments`, which messages must quote unchanged."""
    _arguments[:] = arguments


def print_message(text: str) -> None:
    """Print `text` as one line, escaping any control characters from file names."""
    # The line may contain a progress bar.
    clear_line = "\r\033[K" if sys.stderr.isatty() else ""
    with suppress(OSError, RuntimeError):
        sys.stderr.write(f"{clear_line}vqspeech: {escape_control_characters(text)}\n")
        sys.stderr.flush()


def print_error(text: str) -> None:
    print_message(f"error: {translate_flags(text, _arguments)}")


def print_warning(text: str) -> None:
    print_message(f"warning: {translate_flags(text, _arguments)}")


def show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    """Print `message` as `warnings.showwarning` does, but without the source location."""
    print_warning(str(message))


def translate_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the JSON `row` whose "error" value names command-line flags."""
    return {**row, "error": row["error"] and translate_flags(row["error"], _arguments)}


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    return f"{count} {noun}" + "s" * (count != 1)


def format_duration(seconds: float) -> str:
    """Return `seconds`, rounded down, as H:MM:SS."""
    minutes, remainder = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remainder:02}"


@contextmanager
def show_progress(quiet: bool = False) -> Iterator[Progress]:
    """Yield a progress callback that draws a bar on a terminal, or else prints periodic lines."""
    if quiet:
        yield ignore_progress
    elif sys.stderr.isatty():
        bar = _ProgressBar()
        try:
            yield bar.update
        finally:
            bar.close()
    else:
        yield _ProgressLog().update


@contextmanager
def show_run_progress(quiet: bool = False) -> Iterator[Progress]:
    """Like `show_progress`, for counts that span all steps: one bar, with the time left."""
    if quiet:
        yield ignore_progress
        return
    display = _RunProgress()
    try:
        yield display.update
    finally:
        display.close()


class _RunProgress:
    def __init__(self) -> None:
        self._estimator = RemainingTimeEstimator(time.monotonic())
        self._next_log_time = 0.0
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            bar_format = "{percentage:3.0f}% |{bar:30}| {desc}"
            self._bar = tqdm(total=1, leave=False, bar_format=bar_format, dynamic_ncols=True)

    def update(self, step: str, done: int, total: int) -> None:
        now, fraction = time.monotonic(), done / total
        seconds = self._estimator.estimate_seconds(now, fraction)
        text = step if seconds is None else f"{format_duration(seconds)} left, {step}"
        if self._bar is not None:
            self._bar.n = fraction
            self._bar.set_description_str(text)
        elif now >= self._next_log_time:
            print_message(f"{fraction:.0%}, {text}")
            self._next_log_time = now + LOG_INTERVAL_SECONDS

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _ProgressBar:
    def __init__(self) -> None:
        self._step: str | None = None
        self._bar: Any = None

    def update(self, step: str, done: int, total: int) -> None:
        if step != self._step:
            from tqdm import tqdm

            self.close()
            self._step, self._bar = step, tqdm(desc=step, total=total, leave=False, unit="")
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _ProgressLog:
    def __init__(self) -> None:
        self._logged_steps: set[str] = set()
        self._next_log_time = 0.0

    def update(self, step: str, done: int, total: int) -> None:
        if step not in self._logged_steps or time.monotonic() >= self._next_log_time:
            print_message(f"{step}: {done}/{total}")
            self._logged_steps.add(step)
            self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS


def expand_wildcards(args: Sequence[str]) -> list[str]:
    """Replace each argument that contains * or ? with its sorted matches, if it has any.

    Windows shells do not expand wildcards, and Windows file names cannot contain either character.
    Names can contain brackets, so those match literally.
    """
    expanded = []
    for arg in args:
        is_pattern = not arg.startswith("-") and ("*" in arg or "?" in arg)
        expanded += (is_pattern and sorted(glob.glob(arg.replace("[", "[[]")))) or [arg]
    return expanded


def escape_unencodable_output() -> None:
    """Make standard output escape the characters that its encoding lacks.

    On Windows, redirected output uses a code page that cannot represent most of Unicode.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
