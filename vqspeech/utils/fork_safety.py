"""Fork safety: a child process gets a working codec, whatever other threads were doing.

A child inherits each held lock without the thread that would release it. A fork therefore waits
until no other thread is loading a kernel or importing a module for the codec.
"""

import _imp

# This module and `logging`, which it imports, hold locks across a fork that the awaited threads
# may need. The handlers registered last run first, so theirs must be registered before ours.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from types import FrameType
from typing import Any, Generic, Self, TypeVar, overload

# Longer than any compilation. After it, the other thread is assumed to be blocked on this one.
_FORK_LOCK_TIMEOUT_SECONDS = 120.0
_RETRY_INTERVAL_SECONDS = 0.005
# (module name, attribute path) of each lock, in the order in which the loader acquires them.
_LOADER_LOCKS = (
    ("vqspeech.kernels.loader", "LOADER_LOCK"),
    ("llvmlite.binding.ffi", "lib._lock._lock"),
)
Value = TypeVar("Value")


class _HeldLocks(threading.local):
    def __init__(self) -> None:
        self.locks = ExitStack()


_held = _HeldLocks()


def register_fork_handlers() -> None:
    """Install the handlers that run around `os.fork`, on platforms that have it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_acquire_fork_locks,
            after_in_parent=_release_fork_locks,
            after_in_child=_reset_child_locks,
        )


def _acquire_fork_locks() -> None:
    """Acquire the loader and import locks at a moment when no other thread is importing."""
    deadline = time.monotonic() + _FORK_LOCK_TIMEOUT_SECONDS
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        with ExitStack() as acquired:
            locks = _get_loader_locks()
            for lock in locks:
                if not lock.acquire(timeout=remaining_seconds):
                    return
                acquired.callback(lock.release)
            # The global import lock prevents any new import from starting.
            _imp.acquire_lock()
            acquired.callback(_imp.release_lock)
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            if not any(map(_is_importing, frames.values())) and locks == _get_loader_locks():
                _held.locks = acquired.pop_all()
                return
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _release_fork_locks() -> None:
    _held.locks.close()


def _reset_child_locks() -> None:
    _release_fork_locks()
    # This lock is held while a file opens, which can block forever on a pipe. It is therefore
    # replaced in the child instead of acquired before the fork.
    if sound_file := _get_loaded_attribute("soundfile", "SoundFile"):
        sound_file._sf_error_lock = threading.Lock()


def _get_loader_locks() -> list[Any]:
    return [lock for location in _LOADER_LOCKS if (lock := _get_loaded_attribute(*location))]


def _get_loaded_attribute(module: str, path: str) -> Any:
    """Return the attribute at the dotted `path` in `module`, or None if it is not yet imported."""
    names = path.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(module))


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether the stack at `frame` is in an import of vqspeech, or one made by vqspeech.

    Other imports are ignored, because an entire program may run inside one.
    """
    inside_import = False
    while frame:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            inside_import, module = True, frame.f_locals.get("name")
        if inside_import and isinstance(module, str) and module.partition(".")[0] == "vqspeech":
            return True
        frame = frame.f_back
    return False


class cached_property(Generic[Value]):
    """A `functools.cached_property` without Python 3.11's lock, which a fork can leave held.

    Racing threads may each compute the value. All of them receive the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...

    def __get__(self, instance: object, owner: type | None = None) -> Self | Value:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._compute(instance))
