"""Tests of the `play` command with a mock audio device."""

import os
import pty
import select
import sys
import termios
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import vqspeech


class PortAudioError(Exception):
    pass


@pytest.fixture
def mock_device(monkeypatch):
    """Replace `sounddevice` with a mock that calls `on_write(write_count)` after each write."""
    mock_device = SimpleNamespace(written=[], events=[], on_write=lambda count: None)

    def query_devices(device, kind):
        if device is not None:
            raise ValueError(f"No output device matching {device!r}")
        return {"default_samplerate": 8000.0}

    def write(samples):
        mock_device.written.append(samples)
        mock_device.on_write(len(mock_device.written))

    stream_methods = {
        name: lambda name=name: mock_device.events.append(name)
        for name in ("start", "stop", "close")
    }
    mock_module = SimpleNamespace(
        PortAudioError=PortAudioError,
        query_devices=query_devices,
        OutputStream=lambda rate, **settings: SimpleNamespace(write=write, **stream_methods),
    )
    monkeypatch.setitem(sys.modules, "sounddevice", mock_module)
    return mock_device


@pytest.fixture(scope="module")
def encoded(talk):
    return vqspeech.encode(talk[: 13 * 8000] / 2, 8000)


@pytest.fixture(autouse=True)
def encoded_file(working_directory, encoded):
    Path("talk.vqs").write_bytes(encoded)


def test_play_outputs_the_full_time_range(run_cli, mock_device, encoded):
    assert run_cli("play talk.vqs --start 0:02 --end 4.5").log == ""
    expected, _ = vqspeech.decode(encoded, start=2, end=4.5)
    np.testing.assert_allclose(np.concatenate(mock_device.written), expected, atol=1e-6)
    assert mock_device.events == ["start", "stop", "close"]


def test_keys_seek_pause_and_quit_and_terminal_is_restored(
    run_cli, mock_device, encoded, monkeypatch
):
    keyboard, terminal = pty.openpty()
    keys_by_write_count = {20: b"\x1b[C", 30: b"\x1b[B", 40: b"  x", 50: b" q"}

    def send_keys(count):
        if count in keys_by_write_count:
            os.write(keyboard, keys_by_write_count[count])
            # The pseudo-terminal delivers the keys asynchronously.
            select.select([terminal], [], [], 5)

    mock_device.on_write = send_keys
    original_settings = termios.tcgetattr(terminal)
    with open(terminal) as stdin, open(keyboard):
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "space pauses" in run_cli("play talk.vqs").log
        assert termios.tcgetattr(terminal) == original_settings
    spans = [(0, 1), (11, 11.5), (0, 1)]
    expected = [vqspeech.decode(encoded, start=start, end=end)[0] for start, end in spans]
    np.testing.assert_allclose(
        np.concatenate(mock_device.written), np.concatenate(expected), atol=1e-5
    )


def test_playback_errors_are_reported(run_cli, mock_device, monkeypatch):
    assert "No output device matching 'usb'" in run_cli("play talk.vqs --device usb").error
    assert "past the end" in run_cli("play talk.vqs --start 1:00").error
    assert "memo.wav: not a .vqs" in run_cli("play memo.wav").error
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    assert "vqspeech[play]" in run_cli("play talk.vqs").error
    assert mock_device.events == []
