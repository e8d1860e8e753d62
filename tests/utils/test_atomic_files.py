import os
import stat
import subprocess
import sys

import pytest

from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import check_output, open_atomic_output


@pytest.fixture
def existing_file(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"original")
    return path


def test_existing_file_is_not_replaced_without_force(existing_file):
    with (
        pytest.raises(VQSpeechError, match="`force=True`"),
        open_atomic_output(existing_file, force=False),
    ):
        pass
    assert existing_file.read_bytes() == b"original"


def test_file_created_during_write_is_preserved(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(VQSpeechError, match="exists"), open_atomic_output(path, force=False):
        path.write_bytes(b"theirs")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"theirs"]


def test_interrupt_preserves_existing_file_and_removes_partial_file(existing_file):
    with pytest.raises(KeyboardInterrupt), open_atomic_output(existing_file, force=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in existing_file.parent.iterdir()] == [b"original"]


def test_replacement_preserves_symlinks_and_permissions(existing_file):
    existing_file.chmod(0o600)
    link = existing_file.with_name("link")
    link.symlink_to(existing_file)
    with open_atomic_output(link, force=True) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (existing_file.read_bytes(), stat.S_IMODE(existing_file.stat().st_mode)) == (
        b"new",
        0o600,
    )


def test_named_pipe_is_written_directly(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    read_descriptor = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    with open_atomic_output(tmp_path / "fifo", force=False) as file:
        file.write(b"live")
    assert os.read(read_descriptor, 9) == b"live"
    os.close(read_descriptor)


def test_hard_link_to_input_is_rejected_even_with_force(existing_file):
    os.link(existing_file, existing_file.with_name("hard_link"))
    with pytest.raises(VQSpeechError, match="both an input and the output"):
        check_output(existing_file, force=True, inputs=[existing_file.with_name("hard_link")])


@pytest.mark.parametrize(("name", "cause"), [(".", "is a directory"), ("a/b", "no directory")])
def test_invalid_output_path_error_states_cause(tmp_path, name, cause):
    with pytest.raises(VQSpeechError, match=cause):
        check_output(tmp_path / name, force=True)


@pytest.mark.parametrize("hard_links", [True, False])
def test_file_created_during_commit_is_preserved(tmp_path, monkeypatch, hard_links):
    real_link = os.link

    def link_with_race(source, target):
        if target.name == "contested":
            target.write_bytes(b"theirs")
        if not hard_links:
            raise PermissionError
        real_link(source, target)

    monkeypatch.setattr(os, "link", link_with_race)
    with open_atomic_output(tmp_path / "free", force=False) as file:
        file.write(b"ours")
    with (
        pytest.raises(VQSpeechError, match="exists"),
        open_atomic_output(tmp_path / "contested", force=False),
    ):
        pass
    contents = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert contents == {"free": b"ours", "contested": b"theirs"}


@pytest.mark.slow
def test_only_partial_files_of_killed_processes_are_removed(tmp_path):
    script = (
        "import sys\n"
        "from vqspeech.utils.atomic_files import open_atomic_output\n"
        "with open_atomic_output(sys.argv[1], force=False) as file:\n"
        "    print(flush=True)\n"
        "    file.write(sys.stdin.buffer.read())\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "live"], **pipes) as live,
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "dead"], **pipes) as dead,
    ):
        live.stdout.readline(), dead.stdout.readline()
        dead.kill(), dead.wait(60)
        (tmp_path / "download.part").touch()
        assert len(os.listdir(tmp_path)) == 3
        with open_atomic_output(tmp_path / "later", force=False):
            pass
        live.communicate(b"complete", timeout=60)
    assert sorted(os.listdir(tmp_path)) == ["download.part", "later", "live"]
    assert (tmp_path / "live").read_bytes() == b"complete"
