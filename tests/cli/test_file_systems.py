"""Tests on file systems that lack optional system calls, or restrict locks as NFS does."""

import errno
import os
import shutil
from pathlib import Path

import pytest

fcntl = pytest.importorskip("fcntl")

LOCK_FILE = Path("sent/.vqspeech-packets.part")


def patch_call_to_fail(monkeypatch, module, name, error_number):
    def raise_error(*args, **kwargs):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(module, name, raise_error)


@pytest.fixture(autouse=True)
def short_recording(working_directory, sample):
    shutil.copy(sample / "cards" / "001.wav", "memo.wav")


@pytest.fixture(params=["writable", "read-only"])
def nfs_lock_file(request, monkeypatch):
    """Create a killed run's lock file, under the NFS rules of flock(2) and fcntl(2)."""
    real_flock, real_open = fcntl.flock, os.open

    def lock_as_nfs(descriptor, operation):
        access_mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if access_mode == (os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY):
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_flock(descriptor, operation)

    def open_as_other_user(path, flags, *args, **kwargs):
        if path == LOCK_FILE and flags & os.O_ACCMODE != os.O_RDONLY:
            raise OSError(errno.EACCES, "Permission denied")
        return real_open(path, flags, *args, **kwargs)

    LOCK_FILE.parent.mkdir()
    LOCK_FILE.touch()
    monkeypatch.setattr(fcntl, "flock", lock_as_nfs)
    if request.param == "read-only":
        monkeypatch.setattr(os, "open", open_as_other_user)


def test_stale_lock_on_nfs_is_removed_and_live_lock_is_respected(run_cli, nfs_lock_file):
    with open(LOCK_FILE, "wb") as live_lock:
        fcntl.flock(live_lock, fcntl.LOCK_EX)
        assert "another run" in run_cli("encode memo.wav sent --packet-bytes 600").error
    assert run_cli("encode memo.wav sent --packet-bytes 600 -q").log == ""
    assert os.listdir("sent") == ["00000.vqp"]


@pytest.mark.parametrize("error_number", [errno.ENOTSUP, errno.ENOSYS, errno.EINVAL])
def test_force_succeeds_without_optional_calls(
    run_cli, monkeypatch, fixed_rate_codebook, error_number
):
    for name in ("chmod", "fsync", "statvfs", "link"):
        patch_call_to_fail(monkeypatch, os, name, error_number)
    for _ in range(2):
        assert run_cli("encode memo.wav memo.vqs -f").log == ""
        assert run_cli("decode memo.vqs decoded.wav -f").log == ""
        assert run_cli("encode memo.wav sent --packet-bytes 600 -f -q").log == ""
    Path("own.vqb").write_bytes(b"")
    fixed_rate_codebook.save("own.vqb", force=True)
    os.truncate("own.vqb", 100)
    with pytest.warns(UserWarning):
        fixed_rate_codebook.save("own.vqb", force=True)
    assert len(list(Path().glob("own*.vqb"))) == 2


@pytest.mark.parametrize("name", ["chmod", "fsync"])
def test_io_error_preserves_the_existing_output(run_cli, monkeypatch, name):
    Path("memo.vqs").write_bytes(b"earlier")
    patch_call_to_fail(monkeypatch, os, name, errno.EIO)
    assert "cannot write memo.vqs" in run_cli("encode memo.wav memo.vqs -f").error
    assert Path("memo.vqs").read_bytes() == b"earlier"
