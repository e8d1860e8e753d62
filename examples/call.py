"""Hold a two-way voice call over UDP, on the sound card or on files.

Each end names its own address and then the other's:

    python examples/call.py 192.168.1.10:5004 192.168.1.11:5004
    python examples/call.py 127.0.0.1:5004 127.0.0.1:5006 --files IN.wav OUT.wav

The sound card needs `pip install 'vqspeech[play]'`. There is no echo cancellation, so use
headphones. The call is not encrypted.
"""

import argparse
import gc
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

import vqspeech
from vqspeech.arrays import Float32
from vqspeech.audio.playback import import_sounddevice

# Nearly every sound card supports the first rate. The second is the codec's own.
DEVICE_RATE, FILE_RATE = 48000, 16000
BLOCK_SECONDS = 0.01
FRAME_OPTIONS = {"codebook": "realtime-1", "bitrate": 1000, "frame_ms": 40, "variable_size": True}
PACKET_OPTIONS = {"bitrate": 1200, "packet_ms": 200}
SEQUENCE_BYTES = 2
MAX_DATAGRAM_BYTES = 2048
# A call on files continues for this long after the input, to hear the other end finish.
TAIL_SECONDS = 2


class FrameCodec:
    """Both directions of a call in which a datagram is a sequence number and a bare frame."""

    def __init__(self, sample_rate: int) -> None:
        self.receiver = vqspeech.FrameReceiver(vqspeech.FrameDecoder(sample_rate, **FRAME_OPTIONS))
        self._encoder = vqspeech.FrameEncoder(sample_rate, **FRAME_OPTIONS)
        self._samples, self._sequence = np.zeros(0, np.float32), 0

    def encode_samples(self, samples: Float32) -> list[bytes]:
        self._samples, datagrams = np.append(self._samples, samples), []
        while len(self._samples) >= self._encoder.frame_samples:
            chunk, self._samples = np.split(self._samples, [self._encoder.frame_samples])
            header = self._sequence.to_bytes(SEQUENCE_BYTES)
            datagrams.append(header + self._encoder.encode_frame(chunk))
            self._sequence = (self._sequence + 1) % 256**SEQUENCE_BYTES
        return datagrams

    def push_datagram(self, datagram: bytes) -> None:
        if len(datagram) > SEQUENCE_BYTES:
            self.receiver.push(datagram[SEQUENCE_BYTES:], int.from_bytes(datagram[:SEQUENCE_BYTES]))


class PacketCodec:
    """Both directions of a call in which a datagram is a packet, which has its own position."""

    def __init__(self, sample_rate: int) -> None:
        self.receiver = vqspeech.Decoder(sample_rate=sample_rate)
        # From the first `read` on, `push` buffers its packet and returns no samples.
        self.receiver.read(0)
        self._encoder = vqspeech.Encoder(sample_rate, **PACKET_OPTIONS)

    def encode_samples(self, samples: Float32) -> list[bytes]:
        return self._encoder.push(samples)

    def push_datagram(self, datagram: bytes) -> None:
        with suppress(vqspeech.VQSpeechError):  # A damaged packet counts as lost.
            self.receiver.push(datagram)


Codec = FrameCodec | PacketCodec


def send_samples(codec: Codec, link: socket.socket, samples: Float32) -> None:
    for datagram in codec.encode_samples(samples):
        with suppress(OSError):  # The other end is not listening, or the network is unreachable.
            link.send(datagram)


def receive_datagrams(codec: Codec, link: socket.socket, stop: threading.Event) -> None:
    while not stop.is_set():
        with suppress(OSError):  # A timeout, or an error that an earlier `send` caused.
            codec.push_datagram(link.recv(MAX_DATAGRAM_BYTES))


def run_on_sound_card(codec: Codec, link: socket.socket) -> None:
    """Run until interrupted. The callback only decodes, and this thread encodes."""
    sounddevice, recorded = import_sounddevice(), queue.SimpleQueue[Float32]()

    def exchange_samples(microphone: Float32, speaker: Float32, count: int, *_: object) -> None:
        recorded.put(microphone[:, 0].copy())
        speaker[:, 0] = codec.receiver.read(count)

    block_samples = round(BLOCK_SECONDS * DEVICE_RATE)
    options = {"channels": 1, "dtype": "float32", "latency": "low", "callback": exchange_samples}
    try:
        with sounddevice.Stream(DEVICE_RATE, block_samples, **options):
            while True:
                send_samples(codec, link, recorded.get())
    except sounddevice.PortAudioError as error:
        raise vqspeech.VQSpeechError(f"cannot open the sound card: {error}") from error


def run_on_samples(
    codec: Codec, link: socket.socket, samples: Float32, wait_until: Callable[[float], None]
) -> Iterator[Float32]:
    """Send `samples`, and yield the received blocks. `wait_until` takes seconds since the start."""
    block_samples = round(BLOCK_SECONDS * FILE_RATE)
    samples = np.pad(samples, (0, TAIL_SECONDS * FILE_RATE))
    with suppress(KeyboardInterrupt):  # Ctrl-C ends the call, and the output is still written.
        for end in range(block_samples, len(samples) + 1, block_samples):
            wait_until(end / FILE_RATE)
            send_samples(codec, link, samples[end - block_samples : end])
            yield codec.receiver.read(block_samples)


def run_on_files(codec: Codec, link: socket.socket, input_path: str, output_path: str) -> None:
    samples, start_time = vqspeech.read_audio(input_path, FILE_RATE)[0], time.monotonic()

    def wait_until(seconds: float) -> None:
        time.sleep(max(start_time + seconds - time.monotonic(), 0))

    vqspeech.write_audio(output_path, run_on_samples(codec, link, samples, wait_until), FILE_RATE)


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"expected HOST:PORT, not {text!r}")
    return host, int(port)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("local", type=parse_address, help="this end's HOST:PORT")
    parser.add_argument("remote", type=parse_address, help="the other end's HOST:PORT")
    parser.add_argument("--files", nargs=2, metavar=("INPUT", "OUTPUT"), help="use no sound card")
    parser.add_argument("--packets", action="store_true", help="send packets, not bare frames")
    options = parser.parse_args()
    if options.files and os.path.exists(options.files[1]):
        parser.error(f"{options.files[1]} already exists: remove it, or name another OUTPUT")

    codec_class = PacketCodec if options.packets else FrameCodec
    codec, stop = codec_class(FILE_RATE if options.files else DEVICE_RATE), threading.Event()
    # A garbage collection of all the imported modules would outlast an audio block.
    gc.freeze()
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.bind(options.local)
        link.connect(options.remote)
        link.settimeout(0.2)
        thread = threading.Thread(target=receive_datagrams, args=(codec, link, stop))
        thread.start()
        try:
            print("the call has started: press Ctrl-C to end it", flush=True)
            if options.files:
                run_on_files(codec, link, *options.files)
            else:
                run_on_sound_card(codec, link)
        except KeyboardInterrupt:
            pass
        finally:
            stop.set()
            thread.join()
    totals = codec.receiver.statistics
    print(
        f"concealed {totals.concealed_seconds:.2f} s, inserted {totals.inserted_seconds:.2f} s, "
        f"removed {totals.removed_seconds:.2f} s, discarded {totals.discarded_seconds:.2f} s"
    )


if __name__ == "__main__":
    try:
        main()
    except (vqspeech.VQSpeechError, OSError) as error:
        raise SystemExit(str(error)) from None
