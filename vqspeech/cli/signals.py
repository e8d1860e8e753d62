"""Handling of SIGINT, SIGTERM and SIGHUP: exit promptly, and leave no partial output file."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from vqspeech.cli import console

# The process is terminated if the stack has not unwound by then. It may be waiting for a thread
# that is coding a long file, or an LLVM callback may have swallowed the exception.
UNWIND_TIMEOUT_SECONDS = 1.0
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Unwind the stack on a termination signal, then re-raise it so that a shell loop stops too."""
    received: list[int] = []

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if not received:
            received.append(signal_number)
            console.print_message("interrupted")
            threading.Timer(UNWIND_TIMEOUT_SECONDS, _exit_immediately, [signal_number]).start()
            raise KeyboardInterrupt

    with _install_handler(raise_interrupt):
        try:
            yield
        finally:
            if received:
                _abort_outputs()
                signal.signal(received[0], signal.SIG_DFL)
                signal.raise_signal(received[0])


@contextmanager
def intercept_signals(try_handle: Callable[[int], bool]) -> Iterator[None]:
    """Pass each termination signal to `try_handle`, and if unhandled to the previous handler."""
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in _SIGNALS
    }

    def dispatch_signal(signal_number: int, frame: FrameType | None) -> None:
        if not try_handle(signal_number) and callable(handler := previous_handlers[signal_number]):
            handler(signal_number, frame)

    with _install_handler(dispatch_signal):
        yield


@contextmanager
def _install_handler(new_handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # A signal that the caller ignores, as nohup does, stays ignored.
    active_signals = [
        signal_number
        for signal_number in _SIGNALS
        if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, new_handler) for signal_number in active_signals
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _exit_immediately(signal_number: int) -> None:
    _abort_outputs()
    os._exit(128 + signal_number)


def _abort_outputs() -> None:
    # A top-level import would slow down `vqspeech --help`.
    from vqspeech.utils.atomic_files import abort_pending_outputs

    abort_pending_outputs()
