import os
import shutil
from itertools import count

import pytest

from vqspeech.batch.packet_directory import list_packet_files, write_packets
from vqspeech.errors import VQSpeechError

OLD_PACKETS, NEW_PACKETS = [b"old 0", b"old 1", b"old 2"], [b"new 0", b"new 1"]


def read_message(directory):
    return sorted(file.read_bytes() for file in list_packet_files(directory))


def patch_file_operations(monkeypatch, action):
    for name in ("mkdir", "rmdir", "rename", "replace", "unlink", "fsync"):

        def call_after_action(*args, original=getattr(os, name), **kwargs):  # noqa: B008
            action()
            return original(*args, **kwargs)

        monkeypatch.setattr(os, name, call_after_action)


@pytest.mark.parametrize("force", [False, True])
def test_second_concurrent_writer_is_rejected(tmp_path, force):
    def generate_packets():
        with pytest.raises(VQSpeechError, match="another run"):
            write_packets(tmp_path, OLD_PACKETS, force=force)
        yield from NEW_PACKETS

    write_packets(tmp_path, generate_packets(), force=force)
    assert sorted(file.read_bytes() for file in tmp_path.iterdir()) == NEW_PACKETS


def test_crash_at_any_step_leaves_one_complete_message(tmp_path, monkeypatch):
    directory, states = tmp_path / "sent", []
    write_packets(directory, OLD_PACKETS, force=False)

    def record_state():
        states.append(
            {p.relative_to(directory): p.is_file() and p.read_bytes() for p in directory.rglob("*")}
        )

    with monkeypatch.context() as patch:
        patch_file_operations(patch, record_state)
        write_packets(directory, NEW_PACKETS, force=True)

    messages = []
    for state in states:
        shutil.rmtree(directory)
        directory.mkdir()
        for name, data in sorted(state.items()):
            (directory / name).mkdir() if data is False else (directory / name).write_bytes(data)
        messages.append(read_message(directory))
        assert messages[-1] in (OLD_PACKETS, NEW_PACKETS)
        with pytest.raises(VQSpeechError, match="force=True"):
            write_packets(directory, [b"third"], force=False)
        assert sorted(file.read_bytes() for file in directory.iterdir()) == messages[-1]
    assert (messages[0], messages[-1]) == (OLD_PACKETS, NEW_PACKETS)


def test_interrupt_at_any_step_leaves_one_message_outside_staging(tmp_path, monkeypatch):
    for step in count():
        directory = tmp_path / str(step)
        write_packets(directory, OLD_PACKETS, force=False)
        steps = count()

        def raise_interrupt(steps=steps, step=step):
            if next(steps) == step:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch_file_operations(patch, raise_interrupt)
            try:
                write_packets(directory, NEW_PACKETS, force=True)
                break
            except KeyboardInterrupt:
                pass
        assert sorted(file.read_bytes() for file in directory.glob("*.vqp")) in (
            OLD_PACKETS,
            NEW_PACKETS,
        )
    assert step > len(OLD_PACKETS) + len(NEW_PACKETS)


def test_failed_write_removes_created_directories(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write_packets(tmp_path / "a" / "b", (bytes(1 // n) for n in (1, 0)), force=False)
    assert os.listdir(tmp_path) == []
