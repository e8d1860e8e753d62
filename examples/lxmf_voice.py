"""Send a voice message over Reticulum, with LXMF. Needs `pip install lxmf`.

python examples/lxmf_voice.py ~/.reticulum receive OUTPUT_DIRECTORY
python examples/lxmf_voice.py ~/.reticulum send IN.wav ADDRESS

The receiver prints its address. Each speech packet is an LXMF message that fits one Reticulum
packet, so no link is set up. LXMF itself retransmits lost messages.

On the first start, Reticulum computes a proof of work for the address, at low priority. That can
take minutes on a busy machine. The result is stored in the config directory.
"""

import argparse
import queue
import sys
import time
from pathlib import Path

import LXMF
import RNS
from RNS.vendor import umsgpack

import vqspeech

PATH_TIMEOUT_SECONDS = 120
# Reticulum's minimum interval between automated path requests.
PATH_RETRY_SECONDS = RNS.Transport.PATH_REQUEST_MI
POLL_SECONDS = 0.2
# A receiver may require a stamp, which is a proof of work of this size.
STAMP_BYTES = 32


def build_audio_fields(packet: bytes) -> dict[int, list[object]]:
    return {LXMF.FIELD_AUDIO: [LXMF.AM_CUSTOM, packet]}


def get_max_packet_bytes() -> int:
    """Return the largest packet size that LXMF sends as one encrypted Reticulum packet."""
    limit = LXMF.LXMessage.ENCRYPTED_PACKET_MAX_CONTENT
    uncounted_bytes = LXMF.LXMessage.TIMESTAMP_SIZE + LXMF.LXMessage.STRUCT_OVERHEAD

    def is_within_limit(size: int) -> bool:
        payload = [time.time(), b"", b"", build_audio_fields(bytes(size)), bytes(STAMP_BYTES)]
        return len(umsgpack.packb(payload)) - uncounted_bytes <= limit

    return max(filter(is_within_limit, range(limit)))


def start_router(config_directory: Path) -> tuple[LXMF.LXMRouter, RNS.Destination]:
    """Start Reticulum and return the LXMF router and the local delivery destination.

    The identity is stored under `config_directory`.
    """
    RNS.Reticulum(str(config_directory))
    storage_directory = config_directory / "vqspeech"
    storage_directory.mkdir(mode=0o700, exist_ok=True)
    if not (identity_path := storage_directory / "identity").exists():
        RNS.Identity().to_file(identity_path)
    identity = RNS.Identity.from_file(identity_path)
    router = LXMF.LXMRouter(identity, storagepath=str(storage_directory))
    local_destination = router.register_delivery_identity(identity)
    print("preparing the address; the first start can take minutes", file=sys.stderr)
    # Unlike router.announce, this waits for the proof of work, which path responses need too.
    local_destination.announce(
        router.get_announce_app_data(local_destination.hash), send=False
    ).send()
    return router, local_destination


def wait_for_path(address: bytes, timeout_seconds: float = PATH_TIMEOUT_SECONDS) -> None:
    """Repeat the path request, since Reticulum does not retry one that is lost or cancelled."""
    deadline = time.monotonic() + timeout_seconds
    while not RNS.Transport.await_path(address, timeout=PATH_RETRY_SECONDS):
        if time.monotonic() >= deadline:
            raise SystemExit(f"no path to {address.hex()} was found in {timeout_seconds} s")


def find_destination(address: bytes) -> RNS.Destination:
    wait_for_path(address)
    direction, kind = RNS.Destination.OUT, RNS.Destination.SINGLE
    return RNS.Destination(RNS.Identity.recall(address), direction, kind, "lxmf", "delivery")


def send_message(options: argparse.Namespace) -> None:
    samples, rate = vqspeech.read_audio(options.input)
    size = get_max_packet_bytes()
    packets = vqspeech.encode_packets(samples, rate, bitrate=options.bitrate, packet_bytes=size)
    router, local_destination = start_router(options.config)
    peer, method = find_destination(options.address), LXMF.LXMessage.OPPORTUNISTIC
    for packet in packets:
        message = LXMF.LXMessage(
            peer, local_destination, fields=build_audio_fields(packet), desired_method=method
        )
        router.handle_outbound(message)
        while message.state != message.DELIVERED:
            if message.state in (message.FAILED, message.REJECTED, message.CANCELLED):
                raise SystemExit("a packet could not be delivered")
            time.sleep(POLL_SECONDS)
    print(f"delivered {len(packets)} packets of at most {size} bytes")


def receive_messages(options: argparse.Namespace) -> None:
    options.output_directory.mkdir(parents=True, exist_ok=True)
    router, local_destination = start_router(options.config)
    # LXMF runs callbacks on its own threads, and an Inbox is not thread-safe.
    arrivals: queue.Queue[LXMF.LXMessage] = queue.Queue()
    router.register_delivery_callback(arrivals.put)
    print(f"listening as {local_destination.hash.hex()}", flush=True)
    inbox = vqspeech.Inbox()
    while True:
        arrival = arrivals.get()
        match arrival.fields:
            case {LXMF.FIELD_AUDIO: [LXMF.AM_CUSTOM, bytes(packet)]}:
                if message := inbox.push(packet, sender=arrival.source_hash):
                    path = options.output_directory / f"{time.time_ns()}-{message.sender.hex()}.wav"
                    vqspeech.write_audio(path, *inbox.take(message).decode())
                    print(f"wrote {path}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", type=Path, help="Reticulum's config directory")
    commands = parser.add_subparsers(required=True)
    sender, receiver = commands.add_parser("send"), commands.add_parser("receive")
    sender.add_argument("input")
    sender.add_argument("address", type=bytes.fromhex)
    sender.add_argument("--bitrate", type=int, default=800)
    sender.set_defaults(run=send_message)
    receiver.add_argument("output_directory", type=Path)
    receiver.set_defaults(run=receive_messages)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    try:
        main()
    except vqspeech.VQSpeechError as error:
        raise SystemExit(str(error)) from None
