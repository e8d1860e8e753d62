import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import vqspeech

LXMF, RNS = pytest.importorskip("LXMF"), pytest.importorskip("RNS")

EXAMPLE = Path(__file__).parents[2] / "examples" / "lxmf_voice.py"
# One interface on loopback, and no instance shared with any other program. The default proof of
# work takes 2**25 hashes in processes at nice 16, which get almost no CPU on a busy machine.
CONFIG = """
[reticulum]
share_instance = No
enable_transport = No
[stamps]
destination_cost = 4
destination_value = 4
pr_cost = 4
pr_value = 4
[logging]
loglevel = 1
[interfaces]
[[loopback]]
enabled = Yes
type = TCP{side}Interface
{host} = 127.0.0.1
{port} = {port_number}
"""
TIMEOUT_SECONDS = 300


@contextmanager
def start_example(config_directory, *arguments, **settings):
    """Run the example in its own process group, which includes the workers that Reticulum forks."""
    config_directory.mkdir()
    (config_directory / "config").write_text(CONFIG.format(**settings))
    command = [sys.executable, EXAMPLE, config_directory, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:

        def kill_process_group():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        watchdog = threading.Timer(TIMEOUT_SECONDS, kill_process_group)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            kill_process_group()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups")
@pytest.mark.slow
def test_voice_message_is_delivered_between_two_processes(sample, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port_number = probe_socket.getsockname()[1]
    server = {
        "side": "Server",
        "host": "listen_ip",
        "port": "listen_port",
        "port_number": port_number,
    }
    client = {
        "side": "Client",
        "host": "target_host",
        "port": "target_port",
        "port_number": port_number,
    }
    source = sample / "reader" / "0870.wav"
    with start_example(tmp_path / "a", "receive", tmp_path / "received", **server) as receiver:
        address = receiver.stdout.readline().split()[-1]
        with start_example(tmp_path / "b", "send", source, address, **client) as sender:
            assert "delivered 3 packets" in sender.stdout.read()
            assert sender.wait(TIMEOUT_SECONDS) == 0
        assert receiver.stdout.readline().startswith("wrote")
    (path,) = (tmp_path / "received").iterdir()
    size = runpy.run_path(EXAMPLE)["get_max_packet_bytes"]()
    packets = vqspeech.encode_packets(*vqspeech.read_audio(source), bitrate=800, packet_bytes=size)
    expected = vqspeech.decode_packets(packets)[0]
    np.testing.assert_allclose(vqspeech.read_audio(path)[0], expected, atol=1e-4)


@pytest.mark.parametrize(("extra_bytes", "method"), [(0, "OPPORTUNISTIC"), (1, "DIRECT")])
def test_max_packet_size_is_the_largest_sent_without_a_link(monkeypatch, extra_bytes, method):
    example = runpy.run_path(EXAMPLE)
    destination_arguments = RNS.Destination.OUT, RNS.Destination.SINGLE, "lxmf", "delivery"
    destinations = [RNS.Destination(RNS.Identity(), *destination_arguments) for _ in range(2)]
    fields = example["build_audio_fields"](bytes(example["get_max_packet_bytes"]() + extra_bytes))
    message = LXMF.LXMessage(
        *destinations, fields=fields, desired_method=LXMF.LXMessage.OPPORTUNISTIC
    )
    message.defer_stamp = False
    monkeypatch.setattr(message, "get_stamp", lambda: bytes(LXMF.LXStamper.STAMP_SIZE))
    message.pack()
    assert message.method == getattr(LXMF.LXMessage, method)


def test_path_request_is_repeated_until_the_timeout(monkeypatch):
    wait_for_path, requests = runpy.run_path(EXAMPLE)["wait_for_path"], []
    monkeypatch.setitem(wait_for_path.__globals__, "PATH_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(
        RNS.Transport, "request_path", lambda address, **_: requests.append(address)
    )
    monkeypatch.setattr(RNS.Transport, "has_path", lambda address: requests.count(address) >= 3)
    wait_for_path(b"\x01")
    assert requests == [b"\x01"] * 3
    with pytest.raises(SystemExit, match="no path to 02"):
        wait_for_path(b"\x02", timeout_seconds=0)
