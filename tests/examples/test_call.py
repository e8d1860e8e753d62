"""The call example: between two processes on loopback, on files, and on a mock sound card."""

import errno
import json
import queue
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import vqspeech
from vqspeech.evaluation.perceptual_metrics import compute_stoi_and_estoi

EXAMPLE = Path(__file__).parents[2] / "examples" / "call.py"
PEER = Path(__file__).with_name("call_peer.py")
RATE, TIMEOUT_SECONDS = 16000, 1200
CLOCK_RATIOS = (1.0, 1.0002)
EXCERPT_SAMPLES, ENVELOPE_HOP = 4 * RATE, 80


@pytest.fixture
def socket_pair():
    """Yield two UDP sockets on loopback that are connected to each other."""
    with socket.socket(type=socket.SOCK_DGRAM) as a, socket.socket(type=socket.SOCK_DGRAM) as b:
        for each in (a, b):
            each.bind(("127.0.0.1", 0))
        a.connect(b.getsockname())
        b.connect(a.getsockname())
        yield a, b


@pytest.fixture(scope="module")
def voices(sample):
    paths = [sorted(sample.glob(f"{name}/*.wav")) for name in ("reader", "cards")]
    return [np.concatenate([vqspeech.read_audio(path, RATE)[0] for path in each]) for each in paths]


@contextmanager
def start_process(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def measure_excerpt(sent, received, start):
    """Return the lag in seconds, by the envelopes' correlation, and the ESTOI of one excerpt."""
    excerpt, window = sent[start:][:EXCERPT_SAMPLES], received[start - RATE // 4 :]
    envelopes = [
        np.sqrt(each.reshape(-1, ENVELOPE_HOP).std(axis=1))
        for each in (window[: EXCERPT_SAMPLES + RATE], excerpt)
    ]
    offset = ENVELOPE_HOP * np.correlate(envelopes[0], envelopes[1] - envelopes[1].mean()).argmax()
    estoi = compute_stoi_and_estoi(excerpt, window[offset:][:EXCERPT_SAMPLES], RATE)[1]
    return offset / RATE - 0.25, estoi


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec_class", "codec_delay"), [("FrameCodec", 0.095), ("PacketCodec", 0.405)]
)
def test_ten_minute_call_with_loss_jitter_and_drift(
    voices, socket_pair, tmp_path, codec_class, codec_delay
):
    inputs = [np.resize(voice, 600 * RATE) for voice in voices]
    with ExitStack() as stack:
        processes = []
        for end, connection in enumerate(socket_pair):
            paths = tmp_path / f"sent{end}.wav", tmp_path / f"received{end}.wav"
            vqspeech.write_audio(paths[0], inputs[end], RATE)
            arguments = PEER, codec_class, connection.fileno(), CLOCK_RATIOS[end], *paths
            process = start_process(*arguments, pass_fds=[connection.fileno()])
            processes.append(stack.enter_context(process))
        totals = [json.loads(each.communicate(timeout=TIMEOUT_SECONDS)[0]) for each in processes]

    starts = np.arange(10, 600, 20)
    for end, other in ((0, 1), (1, 0)):
        received = vqspeech.read_audio(tmp_path / f"received{end}.wav")[0]
        assert len(received) == 602 * RATE
        lags, scores = np.transpose(
            [measure_excerpt(inputs[other], received, RATE * each) for each in starts]
        )
        # Uncorrected, the drift would change these delays by 120 ms.
        delays = (starts + lags) * CLOCK_RATIOS[end] - starts * CLOCK_RATIOS[other]
        assert abs(np.median(delays[:10]) - np.median(delays[-10:])) < 0.03
        # The network takes 50 ms, and 99% of its jitter is under 70 ms.
        assert codec_delay + 0.05 < delays.min() <= np.median(delays) < codec_delay + 0.16
        assert np.mean(scores) > 0.6
        assert 0.04 < totals[end]["concealed_seconds"] / 600 < 0.065
        assert totals[end]["inserted_seconds"] + totals[end]["removed_seconds"] < 0.01 * 600


@pytest.mark.slow
def test_call_on_files_sends_the_input_and_records_the_reply(voices, socket_pair, tmp_path):
    """The test is the other end, and echoes each datagram."""
    local, remote = socket_pair
    addresses = ["{}:{}".format(*each.getsockname()) for each in socket_pair]
    local.close()
    vqspeech.write_audio(tmp_path / "in.wav", voices[0][: 2 * RATE], RATE)
    remote.settimeout(TIMEOUT_SECONDS)
    with start_process(
        EXAMPLE, *addresses, "--files", tmp_path / "in.wav", tmp_path / "out.wav"
    ) as process:
        for sequence in range(50):
            datagram = remote.recv(2048)
            assert int.from_bytes(datagram[:2]) == sequence
            remote.sendall(datagram)
        assert "concealed" in process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 0
    assert len(vqspeech.read_audio(tmp_path / "out.wav")[0]) == 4 * RATE


def test_call_on_files_survives_an_unreachable_network_and_keeps_its_output_on_interrupt(
    voices, monkeypatch, tmp_path
):
    example, send_errors = runpy.run_path(str(EXAMPLE)), [KeyboardInterrupt()]
    send_errors += [OSError(errno.ENETUNREACH, "Network is unreachable")] * 4

    def send(datagram):
        raise send_errors.pop()

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    paths = tmp_path / "in.wav", tmp_path / "out.wav"
    vqspeech.write_audio(paths[0], voices[0][:RATE], RATE)
    example["run_on_files"](example["FrameCodec"](RATE), SimpleNamespace(send=send), *paths)
    # The fifth frame is sent in the 20th block of 10 ms.
    assert len(vqspeech.read_audio(paths[1])[0]) == 19 * RATE // 100


@pytest.mark.parametrize("codec_class", ["FrameCodec", "PacketCodec"])
def test_sound_card_callback_records_and_plays(voices, monkeypatch, codec_class):
    """The mock device runs its callback whenever the example waits for the microphone."""
    example = runpy.run_path(str(EXAMPLE))
    codec, device = example[codec_class](48000), SimpleNamespace(played=[])
    speech = vqspeech.audio.resample(voices[0][: 3 * RATE], RATE, 48000)
    blocks = list(speech.reshape(-1, 480, 1))

    @contextmanager
    def open_stream(sample_rate, block_samples, *, callback, **options):
        assert (sample_rate, block_samples) == (48000, 480)
        device.callback = callback
        yield

    class DeviceQueue(queue.Queue):
        def get(self):
            if not blocks:
                raise KeyboardInterrupt
            device.played.append(np.full((480, 1), np.nan, np.float32))
            device.callback(blocks.pop(0), device.played[-1], 480, None, None)
            return super().get()

    def echo_datagram(datagram):
        for each in (b"", datagram):
            codec.push_datagram(each)

    module = SimpleNamespace(Stream=open_stream, PortAudioError=OSError)
    monkeypatch.setitem(sys.modules, "sounddevice", module)
    monkeypatch.setattr(queue, "SimpleQueue", DeviceQueue)
    with pytest.raises(KeyboardInterrupt):
        example["run_on_sound_card"](codec, SimpleNamespace(send=echo_datagram))
    assert 0.5 < np.concatenate(device.played).std() / speech.std() < 1.3
    assert codec.receiver.statistics.concealed_seconds == 0
