"""Send a voice message through a Meshtastic radio. Needs `pip install meshtastic`.

python examples/meshtastic_voice.py /dev/ttyUSB0 receive OUTPUT_DIRECTORY
python examples/meshtastic_voice.py /dev/ttyUSB0 send IN.wav '!a1b2c3d4' --loss 0.2

Parity recovers most losses. When the channel is idle, the receiver requests the missing packets.
Packets are paced by their airtime under the radio's own LoRa settings. A routing error, such as a
duty-cycle refusal, makes the sender exit with status 1; the receiver prints it and continues.
"""

import argparse
import math
import queue
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshtastic.mesh_interface import MeshInterface
from meshtastic.protobuf import config_pb2, mesh_pb2, portnums_pb2
from meshtastic.serial_interface import SerialInterface
from pubsub import pub

import vqspeech

PORT = portnums_pb2.PortNum.PRIVATE_APP
LoRaConfig = config_pb2.Config.LoRaConfig
MIN_IDLE_TIMEOUT_SECONDS = 60.0
# The receiver waits for this many packet intervals, so that a short burst of loss is not the end.
IDLE_INTERVAL_COUNT = 4
MAX_REQUESTS = 3

# The remaining constants are from firmware 2.8.
MAX_FRAME_BYTES = 255
# The header, plus the encryption overhead of a direct message.
FRAME_OVERHEAD_BYTES = 16 + 12
MAX_DATA_BYTES = MAX_FRAME_BYTES - FRAME_OVERHEAD_BYTES
PREAMBLE_SYMBOLS = 16
# Above this channel utilization, the firmware suppresses its own optional traffic.
MAX_CHANNEL_UTILIZATION = 0.25
DUTY_CYCLES = {
    LoRaConfig.EU_433: 0.1,
    LoRaConfig.EU_866: 0.025,
    LoRaConfig.EU_868: 0.1,
    LoRaConfig.EU_N_868: 0.1,
    LoRaConfig.TH: 0.1,
    LoRaConfig.UA_433: 0.1,
    LoRaConfig.UA_868: 0.01,  # only in earlier firmware
}
# Bandwidth in kHz, spreading factor, and the n of coding rate 4/n. At 2.4 GHz the bandwidth is
# higher, so airtime is overestimated there.
MODEM_PRESETS = {
    LoRaConfig.SHORT_TURBO: (500, 7, 5),
    LoRaConfig.SHORT_FAST: (250, 7, 5),
    LoRaConfig.SHORT_SLOW: (250, 8, 5),
    LoRaConfig.MEDIUM_FAST: (250, 9, 5),
    LoRaConfig.MEDIUM_SLOW: (250, 10, 5),
    LoRaConfig.LONG_TURBO: (500, 11, 8),
    LoRaConfig.LONG_FAST: (250, 11, 5),
    LoRaConfig.LONG_MODERATE: (125, 11, 8),
    LoRaConfig.LONG_SLOW: (125, 12, 8),
    LoRaConfig.LITE_FAST: (125, 9, 5),
    LoRaConfig.LITE_SLOW: (125, 10, 5),
    LoRaConfig.NARROW_FAST: (62.5, 7, 6),
    LoRaConfig.NARROW_SLOW: (62.5, 8, 6),
}
# The `bandwidth` setting is an integer, and these values stand for fractions.
BANDWIDTHS_KHZ = {8: 7.8, 10: 10.4, 16: 15.6, 21: 20.8, 31: 31.25, 42: 41.7, 62: 62.5}


class RadioError(Exception):
    """The radio refused a packet or could not route it, or its settings are not supported."""


def compute_airtime_seconds(lora: LoRaConfig, frame_bytes: int) -> float:
    """Return the time on air of a LoRa frame with an explicit header and a CRC."""
    if not lora.use_preset:
        bandwidth_khz = BANDWIDTHS_KHZ.get(lora.bandwidth, lora.bandwidth)
        spreading_factor, coding_rate = lora.spread_factor, lora.coding_rate
    else:
        preset = MODEM_PRESETS.get(lora.modem_preset, (0, 0, 0))
        bandwidth_khz, spreading_factor, coding_rate = preset
        coding_rate = max(coding_rate, lora.coding_rate)
    if not (bandwidth_khz and spreading_factor and coding_rate):
        raise RadioError(
            f"cannot compute the airtime of modem_preset={lora.modem_preset}, "
            f"use_preset={lora.use_preset}: choose one of the presets in MODEM_PRESETS"
        )
    symbol_ms = 2**spreading_factor / bandwidth_khz
    # Low data rate optimization takes 2 bits from each symbol of 16 ms or more.
    bits_per_symbol = spreading_factor - 2 * (symbol_ms >= 16)
    block_count = math.ceil((8 * frame_bytes - 4 * spreading_factor + 44) / (4 * bits_per_symbol))
    return (PREAMBLE_SYMBOLS + 4.25 + 8 + block_count * coding_rate) * symbol_ms / 1000


def compute_interval_seconds(lora: LoRaConfig, frame_bytes: int) -> float:
    """Return the time from a frame to the next that keeps channel utilization and duty cycle."""
    duty_cycle = 1 if lora.override_duty_cycle else DUTY_CYCLES.get(lora.region, 1)
    return compute_airtime_seconds(lora, frame_bytes) / min(duty_cycle, MAX_CHANNEL_UTILIZATION)


def count_data_bytes(payload: bytes) -> int:
    """Return the size of the Data message for `payload`, to which the firmware adds a bitfield."""
    return mesh_pb2.Data(portnum=PORT, payload=payload, bitfield=1).ByteSize()


def get_max_packet_bytes() -> int:
    """Return the maximum payload of a direct message, which is less than DATA_PAYLOAD_LEN."""
    limit = mesh_pb2.Constants.DATA_PAYLOAD_LEN
    protobuf_overhead = count_data_bytes(bytes(limit)) - limit
    return min(limit, MAX_DATA_BYTES - protobuf_overhead)


class Radio:
    """One port of a node. Callbacks run on the package's thread, so events are queued.

    `send_packets` and `receive_packet` raise `RadioError` on a routing error for a sent packet.
    """

    def __init__(self, interface: MeshInterface) -> None:
        self._interface, self._lora = interface, interface.localNode.localConfig.lora
        max_interval = compute_interval_seconds(self._lora, MAX_FRAME_BYTES)
        self.idle_timeout_seconds = max(
            MIN_IDLE_TIMEOUT_SECONDS, IDLE_INTERVAL_COUNT * max_interval
        )
        self._events: queue.Queue[dict[str, Any]] = queue.Queue()
        self._arrivals: deque[tuple[int, bytes]] = deque()
        self._sent_ids: deque[int] = deque(maxlen=256)
        self._notification = mesh_pb2.ClientNotification()
        self._next_send_time = time.monotonic()
        pub.subscribe(self._on_packet, "meshtastic.receive.data.PRIVATE_APP")
        pub.subscribe(self._on_packet, "meshtastic.receive.routing")
        pub.subscribe(self._on_notification, "meshtastic.clientNotification")

    def _on_packet(self, packet: dict[str, Any], interface: MeshInterface) -> None:
        if interface is self._interface:
            self._events.put(packet)

    def _on_notification(
        self, notification: mesh_pb2.ClientNotification, interface: MeshInterface
    ) -> None:
        if interface is self._interface:
            self._notification = notification

    def send_packets(self, payloads: Iterable[bytes], node: int | str) -> None:
        for payload in payloads:
            while self._handle_event(self._next_send_time):
                pass
            self._sent_ids.append(self._interface.sendData(payload, node, portNum=PORT).id)
            frame_bytes = FRAME_OVERHEAD_BYTES + count_data_bytes(payload)
            interval = compute_interval_seconds(self._lora, frame_bytes)
            self._next_send_time = time.monotonic() + interval

    def receive_packet(self, timeout_seconds: float) -> tuple[int, bytes] | None:
        """Return the next (sender, payload), or None if none arrives in `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while not self._arrivals and self._handle_event(deadline):
            pass
        return self._arrivals.popleft() if self._arrivals else None

    def _handle_event(self, deadline: float) -> bool:
        """Handle one packet from the radio, or return False if none arrives by `deadline`."""
        try:
            packet = self._events.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return False
        decoded = packet["decoded"]
        if "routing" not in decoded:
            self._arrivals.append((packet["from"], decoded["payload"]))
            return True
        reason = decoded["routing"].get("errorReason", "NONE")
        if reason != "NONE" and decoded.get("requestId") in self._sent_ids:
            # Before a duty-cycle refusal, a notification says when sending can resume.
            has_detail = self._notification.reply_id == decoded["requestId"]
            detail = f" ({self._notification.message})" if has_detail else ""
            raise RadioError(f"a packet was not delivered: routing error {reason}{detail}")
        return True


def send_message(
    radio: Radio, packets: list[bytes], node: int | str, timeout_seconds: float
) -> bool:
    """Send `packets`, serve retransmission requests, and return whether `node` acknowledged."""
    radio.send_packets(packets, node)
    for _ in range(MAX_REQUESTS + 1):
        if (requested_packets := wait_for_request(radio, packets, 2 * timeout_seconds)) is None:
            return False
        if not requested_packets:
            return True
        radio.send_packets(requested_packets, node)
    return False


def wait_for_request(
    radio: Radio, packets: list[bytes], timeout_seconds: float
) -> list[bytes] | None:
    while arrival := radio.receive_packet(timeout_seconds):
        with suppress(vqspeech.VQSpeechError):
            return vqspeech.packets_to_resend(packets, arrival[1])
    return None


class Receiver:
    def __init__(self, radio: Radio, output_directory: Path) -> None:
        self._radio, self._output_directory = radio, output_directory
        self._inbox = vqspeech.Inbox()
        self._request_counts: Counter[vqspeech.Received] = Counter()

    def poll_radio(self, timeout_seconds: float) -> None:
        """Process one packet, or request the missing packets after `timeout_seconds`."""
        if arrival := self._radio.receive_packet(timeout_seconds):
            if message := self._inbox.push(arrival[1], sender=arrival[0]):
                self._save_message(message)
                self._radio.send_packets([message.request(get_max_packet_bytes())], message.sender)
            return
        for message in self._inbox.partial:
            if self._request_counts[message] < MAX_REQUESTS:
                self._request_retransmission(message)
            else:
                self._save_message(message)

    def _request_retransmission(self, message: vqspeech.Received) -> None:
        self._request_counts[message] += 1
        self._radio.send_packets([message.request(get_max_packet_bytes())], message.sender)

    def _save_message(self, message: vqspeech.Received) -> None:
        del self._request_counts[self._inbox.take(message)]
        path = self._output_directory / f"{time.time_ns()}-{message.sender:08x}.wav"
        try:
            vqspeech.write_audio(path, *message.decode())
        except vqspeech.VQSpeechError as error:
            print(f"message {message.tag}: {error}")
        else:
            print(f"wrote {path}" + ("" if message.whole else ", with gaps"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("device", help="the radio's serial port")
    commands = parser.add_subparsers(dest="command", required=True)
    sender = commands.add_parser("send")
    sender.add_argument("input")
    sender.add_argument("node")
    sender.add_argument("--bitrate", type=int, default=600)
    sender.add_argument("--loss", type=float, default=0.2, help="the fraction of packets lost")
    commands.add_parser("receive").add_argument("output_directory", type=Path)
    options = parser.parse_args()

    with SerialInterface(options.device) as interface:
        radio = Radio(interface)
        if options.command == "send":
            rate_options = {"bitrate": options.bitrate, "loss": options.loss}
            samples, rate = vqspeech.read_audio(options.input)
            packets = vqspeech.encode_packets(
                samples, rate, packet_bytes=get_max_packet_bytes(), **rate_options
            )
            is_confirmed = send_message(radio, packets, options.node, radio.idle_timeout_seconds)
            print(
                "the message has arrived complete"
                if is_confirmed
                else "its arrival was not confirmed"
            )
            return
        options.output_directory.mkdir(parents=True, exist_ok=True)
        receiver = Receiver(radio, options.output_directory)
        while True:
            try:
                receiver.poll_radio(radio.idle_timeout_seconds)
            except RadioError as error:
                print(error, file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (vqspeech.VQSpeechError, RadioError) as error:
        raise SystemExit(str(error)) from None
