"""Atomic output files, and the partial and temporary files behind them.

An output is written to a hidden partial file, and renamed when it is complete. The writing process
locks the partial file. The operating system releases the lock however the process ends, so an
unlocked partial file is stale, and the next run removes it.
"""

import errno
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from vqspeech.errors import VQSpeechError

StrPath = str | os.PathLike[str]

STANDARD_OUTPUT = "/dev/stdout"
COPY_BYTES = 1 << 20
# The name prefix of every file that vqspeech writes for its own use.
HIDDEN_PREFIX = ".vqspeech-"
_PARTIAL_NAME_PATTERN = re.compile(re.escape(HIDDEN_PREFIX) + r"\w+\.part")
# Windows protects a file only while it is open, and a file is briefly closed to be renamed.
_WINDOWS_STALE_AGE_SECONDS = 10

# The locked files of all threads, for a process that must exit without unwinding their stacks.
_locked_paths: set[Path] = set()
_aborted = threading.Event()
# Held during a multi-step commit, so that the process does not exit in the middle of it.
commit_lock = threading.RLock()
_commit_hook: ContextVar[Callable[[Path], None] | None] = ContextVar("commit_hook", default=None)

# The errors that FAT, SMB, MTP and FUSE mounts return for a call that they do not implement.
_UNSUPPORTED_ERRNOS = frozenset(
    (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.EACCES)
)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def open_partial_file(directory: Path) -> Iterator[BinaryIO]:
    """Open a new hidden file in `directory`. It is removed on exit, unless it was renamed."""
    remove_stale_files(directory)
    with create_locked_file(directory / f"{HIDDEN_PREFIX}{os.urandom(8).hex()}.part") as file:
        yield file


@contextmanager
def create_locked_file(path: Path) -> Iterator[BinaryIO]:
    """Create and lock `path`, and remove it on exit.

    Raises FileExistsError if a running process has it locked.
    """
    if _aborted.is_set():
        raise VQSpeechError("interrupted")
    _remove_if_unlocked(path)
    with ExitStack() as locks:
        file = open(path, "xb")  # noqa: SIM115
        try:
            _locked_paths.add(path)
            while not _lock_file(file, path, locks):
                # Another process removed the file as stale before this one had locked it.
                _locked_paths.discard(path)
                file.close()
                file = open(path, "xb")  # noqa: SIM115
                _locked_paths.add(path)
            yield file
        finally:
            with suppress(OSError):
                file.close()
            _remove_own_file(path)


# Cached so that a run that writes many files lists each directory only once.
@lru_cache(maxsize=1024)
def remove_stale_files(directory: Path) -> None:
    """Remove the partial files that killed processes left in `directory`."""
    with suppress(OSError):
        for name in filter(_PARTIAL_NAME_PATTERN.fullmatch, os.listdir(directory)):
            _remove_if_unlocked(directory / name)


def abort_pending_outputs() -> None:
    """Remove every partial output and reject new ones, because the process is about to exit."""
    with commit_lock:
        _aborted.set()
        for path in _locked_paths.copy():
            _remove_own_file(path)


def _remove_own_file(path: Path) -> None:
    if path in _locked_paths:
        _locked_paths.discard(path)
        with suppress(OSError):
            path.unlink()


if sys.platform == "win32":

    def _lock_file(file: BinaryIO, path: Path, locks: ExitStack) -> bool:
        return True

    def _remove_if_unlocked(path: Path) -> None:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _WINDOWS_STALE_AGE_SECONDS:
                path.unlink()

else:
    import fcntl

    def _lock_file(file: BinaryIO, path: Path, locks: ExitStack) -> bool:
        """Lock `file` until `locks` closes, and return whether `path` still refers to it."""
        descriptor = os.dup(file.fileno())
        locks.callback(os.close, descriptor)
        # On a file system without locks, no file is ever removed as stale.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return _is_same_file(descriptor, path)

    def _remove_if_unlocked(path: Path) -> None:
        # NFS grants an exclusive lock only on a descriptor that is open for writing. A file without
        # write permission accepts an exclusive lock on a local disk, but only a shared one on NFS.
        for access_mode, lock_type in (
            (os.O_WRONLY, fcntl.LOCK_EX),
            (os.O_RDONLY, fcntl.LOCK_EX),
            (os.O_RDONLY, fcntl.LOCK_SH),
        ):
            try:
                return _lock_and_remove(path, access_mode, lock_type)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EBADF):
                    return

    def _lock_and_remove(path: Path, access_mode: int, lock_type: int) -> None:
        descriptor = os.open(path, access_mode | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, lock_type | fcntl.LOCK_NB)
            if _is_same_file(descriptor, path):
                path.unlink()
        finally:
            os.close(descriptor)

    def _is_same_file(descriptor: int, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), path.lstat())
        except FileNotFoundError:
            return False


def check_output(path: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Raise VQSpeechError if `path` is not writable, is in `inputs`, or exists without `force`."""
    if os.path.isdir(path):
        raise VQSpeechError(f"{path} is a directory; specify a file name")
    check_not_an_input(path, inputs)
    if os.path.isfile(path) and not force:
        raise _create_exists_error(path)
    if is_stream(path):
        return
    directory = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(directory):
        raise VQSpeechError(f"cannot write {path}: no directory {directory}; create it first")
    if not os.access(directory, os.W_OK):
        raise VQSpeechError(f"cannot write {path}: its directory is read-only; choose another")


def check_not_an_input(path: StrPath, inputs: Iterable[StrPath]) -> None:
    """Raise VQSpeechError if `path` is the same file as one of `inputs`."""
    if os.path.isfile(path):
        for source in inputs:
            if os.path.exists(source) and os.path.samefile(source, path):
                name = source if path == STANDARD_OUTPUT else path
                raise VQSpeechError(
                    f"{name} is both an input and the output; choose another output"
                )


def check_free_space(file: BinaryIO, size: int) -> None:
    """Raise OSError (ENOSPC) if the disk of the partial or temporary `file` lacks `size` bytes."""
    usage = None
    with _suppress_unsupported_errors():
        usage = shutil.disk_usage(
            file.name if isinstance(file.name, str) else tempfile.gettempdir()
        )
    # Some network and user-space file systems report no size at all.
    if usage and usage.total and size > usage.free:
        raise OSError(
            errno.ENOSPC,
            f"the output needs {size / 1e6:,.1f} MB, and {usage.free / 1e6:,.1f} MB is free",
        )


@contextmanager
def open_atomic_output(path: StrPath, *, force: bool, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a binary file that is renamed to `path` only if the block exits without an exception.

    Devices and named pipes cannot be replaced, so they are written directly. With `durable`, the
    file is flushed to disk before the block exits, so the caller may then delete its source.
    """
    check_output(path, force=force)
    try:
        if is_stream(path):
            with open(path, "wb") as device:
                yield device
            return
        target = Path(os.path.realpath(path))
        with open_partial_file(target.parent) as file:
            if is_replacing := target.exists():
                # Set before any data is written, so that a private file is never readable by
                # others.
                copy_permissions(target, file.name)
            yield file
            if is_replacing or durable:
                # Otherwise a power failure could replace the old contents with unwritten data.
                sync_file(file)
            file.close()
            if hook := _commit_hook.get():
                hook(Path(file.name))
            if force:
                os.replace(file.name, target)
            elif not _link_exclusively(file.name, target):
                raise _create_exists_error(path)
        if durable:
            sync_directory(target.parent)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise VQSpeechError(
            f"cannot write {path}: {error.strerror or error}; "
            "free some disk space or choose another path"
        ) from error


@contextmanager
def install_commit_hook(hook: Callable[[Path], None]) -> Iterator[None]:
    """Call `hook` with each complete file of this thread's atomic outputs, before its rename.

    An exception from `hook` discards the file and leaves the target unchanged.
    """
    token = _commit_hook.set(hook)
    try:
        yield
    finally:
        _commit_hook.reset(token)


def copy_permissions(source: StrPath, target: StrPath) -> None:
    """Give `target` the permission bits of `source`, if its file system supports that."""
    with _suppress_unsupported_errors():
        shutil.copymode(source, target)


def sync_file(file: BinaryIO) -> None:
    """Flush `file` to the disk, if its file system supports that."""
    file.flush()
    with _suppress_unsupported_errors():
        os.fsync(file.fileno())


@contextmanager
def _suppress_unsupported_errors() -> Iterator[None]:
    """Ignore a file system's rejection of an optional call. An I/O error still propagates."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, on systems that support it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _link_exclusively(partial_path: str, target: Path) -> bool:
    """Atomically give `partial_path` the name `target`. Return False if `target` exists."""
    try:
        try:
            os.link(partial_path, target)
        except FileExistsError:
            raise
        except OSError:
            # The file system has no hard links, so reserve the name with an empty file.
            target.touch(exist_ok=False)
            os.replace(partial_path, target)
    except FileExistsError:
        return False
    return True


def is_stream(path: StrPath) -> bool:
    """Return whether `path` is a device or a named pipe."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _create_exists_error(path: StrPath) -> VQSpeechError:
    return VQSpeechError(f"{path} already exists; use `force=True` to replace it")


@contextmanager
def translate_tmpdir_errors() -> Iterator[None]:
    """Report a full disk as a full temporary directory. The block must write nowhere else."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise VQSpeechError(
            f"no space in the temporary directory {tempfile.gettempdir()} ({error.strerror}); "
            "free some space there, or set TMPDIR to another directory"
        ) from error


@contextmanager
def open_temporary_file(contents: Iterable[bytes] = ()) -> Iterator[BinaryIO]:
    """Open an anonymous temporary file that holds `contents`, positioned at offset 0."""
    with ExitStack() as stack:
        with translate_tmpdir_errors():
            file = tempfile.TemporaryFile()  # noqa: SIM115
            stack.callback(_close_ignoring_errors, file)
            file.writelines(contents)
            file.seek(0)
        yield file


def _close_ignoring_errors(file: BinaryIO) -> None:
    # Closing retries a failed write, and that error would replace the more specific one.
    with suppress(OSError):
        file.close()
