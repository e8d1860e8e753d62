"""Tests of Windows-specific behaviour, simulated on other platforms."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.cli import console, main
from vqspeech.utils import atomic_files


def list_open_files():
    """Return the paths under the working directory that this process has open."""
    paths = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {path for path in paths if path.startswith(os.getcwd() + os.sep)}


@pytest.fixture
def windows_file_sharing(monkeypatch):
    """Fail on renaming or removing an open file, and stop libsndfile and the GC closing files."""
    original_init = soundfile.SoundFile.__init__

    def init_without_closefd(self, *args, **kwargs):
        original_init(self, *args, **kwargs | {"closefd": False})

    monkeypatch.setattr(soundfile.SoundFile, "__init__", init_without_closefd)

    def guard_against_open_files(call):
        def call_if_closed(*names, **kwargs):
            if open_paths := list_open_files() & set(map(os.path.abspath, names)):
                pytest.fail(f"{call.__name__} of a file that is open: {open_paths}")
            return call(*names, **kwargs)

        return call_if_closed

    for name in ("replace", "rename", "link", "unlink"):
        monkeypatch.setattr(os, name, guard_against_open_files(getattr(os, name)))
    # Windows takes no file lock, whereas the POSIX lock keeps a descriptor open.
    monkeypatch.setattr(atomic_files, "_lock_file", lambda *args: True)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg", "a.opus"])
def test_no_file_stays_open_after_reading_or_writing(windows_file_sharing, name):
    samples, rate = vqspeech.read_audio("memo.wav")
    for tags in (None, {"title": "A"}):
        vqspeech.write_audio(name, samples[:8000], rate, force=True, tags=tags)
    vqspeech.read_audio(name), vqspeech.read_tags(name)
    with vqspeech.audio.open_audio(name) as audio:
        next(partial_reader := audio.chunks())
    Path("joined").write_bytes(Path(name).read_bytes() * 2)
    with vqspeech.audio.open_audio("joined") as audio:
        next(partial_reader := audio.chunks())
    assert partial_reader and list_open_files() == set()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_stays_open_while_exception_is_referenced(windows_file_sharing):
    Path("text.wav").write_text("not sound")
    vqspeech.write_audio("cut.flac", *vqspeech.read_audio("memo.wav"))
    os.truncate("cut.flac", 20000)
    for failing_call in (
        lambda: vqspeech.read_audio("text.wav"),
        lambda: vqspeech.read_audio("cut.flac"),
        lambda: vqspeech.write_audio("a.opus", np.zeros(99), 11025),
        lambda: vqspeech.write_audio("a.mp3", np.zeros(99), 96000, tags={"a": "b"}),
        lambda: vqspeech.write_audio("a.wav", np.full(99, np.nan), 8000),
    ):
        with pytest.raises(vqspeech.VQSpeechError) as error_info:
            failing_call()
        assert error_info.value and list_open_files() == set()
    assert sorted(os.listdir()) == ["cut.flac", "memo.wav", "text.wav"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_input_stays_open_after_a_command(windows_file_sharing, run_cli):
    run_cli("encode memo.wav memo.vqs")
    Path("bad.vqs").write_bytes(Path("memo.vqs").read_bytes()[:-9])
    for line in ("decode memo.vqs a.wav --end 1", "trim memo.vqs b.vqs", "info memo.vqs"):
        assert (run_cli(line).status, list_open_files()) == (0, set())
    assert (run_cli("decode bad.vqs b.wav").status, list_open_files()) == (1, set())


@pytest.mark.slow
def test_characters_outside_stdout_encoding_are_escaped(start_cli):
    Path("a.vqs").write_bytes(vqspeech.encode(np.zeros(0), 8000, tags={"title": "Zoë 東"}))
    process = start_cli("info a.vqs", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"title: Zo\xeb \\u6771" in process.communicate(timeout=300)[0]
    assert process.returncode == 0


def test_wildcards_are_expanded_on_windows(monkeypatch):
    os.mkdir("[old]")
    for name in ("b", "a"):
        Path(f"[old]/{name}.vqs").write_bytes(vqspeech.encode(np.zeros(80), 8000, tags={"n": name}))
    unchanged_args = ["title=Why?", "--meta=*", "*.none", "[m]emo.wav"]
    assert console.expand_wildcards(["*.wav", *unchanged_args]) == ["memo.wav", *unchanged_args]

    monkeypatch.setattr(vqspeech.cli, "sys", type(sys)("sys"))
    vars(vqspeech.cli.sys).update(vars(sys), platform="win32")
    vqspeech.cli.sys.argv = ["vqspeech", "join", "[old]/*.vqs", "-o", "all.vqs"]
    with pytest.raises(SystemExit, match="0"):
        main()
    description = vqspeech.describe(Path("all.vqs").read_bytes())
    assert (description["parts"], description["tags"]) == (2, {"n": "a"})
