"""Unbuffered keyboard input from a terminal."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Takes a timeout in seconds, and returns the names of the keys pressed since the last call.
KeyReader = Callable[[float], list[str]]

if sys.platform == "win32":
    import msvcrt
    import time

    _ARROW_KEYS = {"H": "up", "P": "down", "M": "right", "K": "left"}

    @contextmanager
    def open_keyboard() -> Iterator[KeyReader | None]:
        def read_keys(timeout_seconds: float) -> list[str]:
            time.sleep(timeout_seconds)
            pressed = []
            while msvcrt.kbhit():
                key = msvcrt.getwch()
                pressed.append(_ARROW_KEYS.get(msvcrt.getwch(), "") if key in "\0\xe0" else key)
            return pressed

        yield read_keys if sys.stdin.isatty() else None

else:
    import select
    import termios
    import tty

    _ARROW_KEYS = {"A": "up", "B": "down", "C": "right", "D": "left"}
    _KEY_PATTERN = re.compile(r"\x1b[\[O][\d;]*(.)|(.)", re.DOTALL)

    @contextmanager
    def open_keyboard() -> Iterator[KeyReader | None]:
        """Yield a KeyReader, or None unless this is the foreground job of a terminal on stdin."""
        if not sys.stdin.isatty() or _is_in_background(descriptor := sys.stdin.fileno()):
            yield None
            return

        def read_keys(timeout_seconds: float) -> list[str]:
            if not select.select([descriptor], [], [], timeout_seconds)[0]:
                return []
            # After a hangup every read is empty, so treat that as the quit key.
            text = os.read(descriptor, 1024).decode(errors="replace") or "q"
            return [
                character or _ARROW_KEYS.get(final_byte, "")
                for final_byte, character in _KEY_PATTERN.findall(text)
            ]

        original_settings = termios.tcgetattr(descriptor)
        tty.setcbreak(descriptor)
        try:
            yield read_keys
        finally:
            termios.tcsetattr(descriptor, termios.TCSAFLUSH, original_settings)

    def _is_in_background(descriptor: int) -> bool:
        try:
            return os.tcgetpgrp(descriptor) != os.getpgrp()
        except OSError:
            # It is not this process's controlling terminal, so no job control applies.
            return False
