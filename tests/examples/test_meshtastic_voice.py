import queue
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import vqspeech

mesh_pb2 = pytest.importorskip("meshtastic.protobuf.mesh_pb2")
MeshInterface = pytest.importorskip("meshtastic.mesh_interface").MeshInterface

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "meshtastic_voice.py")
LoRaConfig = EXAMPLE["LoRaConfig"]
EXAMPLE_GLOBALS = EXAMPLE["send_message"].__globals__
TIMEOUT_SECONDS = 120


class LoopbackNode(MeshInterface):
    """The real client, whose packets go directly to `peer`, except for the indices in `lost`."""

    def __init__(self, number, lost=()):
        super().__init__()
        self.number, self.lost, self.sent = number, lost, []
        self.nodes, self.nodesByNum = {}, {}
        self.localNode.localConfig.lora.use_preset = True

    def _sendToRadioImpl(self, to_radio):
        packet = mesh_pb2.ToRadio.FromString(to_radio.SerializeToString()).packet
        if any(each.id == packet.id for each in self.sent):
            return
        assert packet.to == self.peer.number
        setattr(packet, "from", self.number)
        packet.decoded.bitfield = 1
        self.sent.append(packet)
        if len(self.sent) - 1 not in self.lost:
            self.peer._handleFromRadio(mesh_pb2.FromRadio(packet=packet).SerializeToString())


@pytest.mark.parametrize(("lost", "retransmission_count"), [((1,), 0), ((0, 2, 3, 5, 6), 2)])
def test_message_is_completed_by_parity_or_retransmission(
    talk, tmp_path, monkeypatch, lost, retransmission_count
):
    monkeypatch.setitem(EXAMPLE_GLOBALS, "compute_interval_seconds", lambda *_: 0)
    sender_node, receiver_node = LoopbackNode(1, lost), LoopbackNode(2)
    sender_node.peer, receiver_node.peer = receiver_node, sender_node
    radios = [EXAMPLE["Radio"](node) for node in (sender_node, receiver_node)]
    size = EXAMPLE["get_max_packet_bytes"]()
    packets = vqspeech.encode_packets(talk[:80000], 8000, packet_bytes=size, loss=0.2)
    receiver = EXAMPLE["Receiver"](radios[1], tmp_path)
    with ThreadPoolExecutor(1) as pool:
        sender_future = pool.submit(
            EXAMPLE["send_message"], radios[0], packets, receiver_node.number, 30
        )
        while not sender_future.done() and not any(tmp_path.iterdir()):
            receiver.poll_radio(0.5)
        assert sender_future.result(TIMEOUT_SECONDS)
    assert len(sender_node.sent) == len(packets) + retransmission_count
    (path,) = tmp_path.iterdir()
    expected = vqspeech.decode_packets(packets)[0]
    np.testing.assert_allclose(vqspeech.read_audio(path)[0], expected, atol=1e-4)


def test_full_packet_exactly_fits_an_encrypted_direct_message():
    sender_node = LoopbackNode(1, lost=[0])
    sender_node.peer = LoopbackNode(2)
    EXAMPLE["Radio"](sender_node).send_packets([bytes(EXAMPLE["get_max_packet_bytes"]())], 2)
    assert 16 + sender_node.sent[0].decoded.ByteSize() + 12 == 255


@pytest.mark.parametrize(
    ("settings", "airtime_seconds"),
    [
        ({"use_preset": True, "modem_preset": "LONG_FAST"}, 263.25 * 0.008192),
        ({"use_preset": True, "modem_preset": "LONG_SLOW"}, 436.25 * 0.032768),
        ({"use_preset": True, "modem_preset": "LONG_FAST", "coding_rate": 8}, 404.25 * 0.008192),
        ({"bandwidth": 62, "spread_factor": 10, "coding_rate": 5}, 348.25 * 0.016384),
    ],
)
def test_airtime_is_symbol_count_times_symbol_duration(settings, airtime_seconds):
    airtime = EXAMPLE["compute_airtime_seconds"](LoRaConfig(**settings), 255)
    assert airtime == pytest.approx(airtime_seconds)


def test_unknown_preset_raises():
    with pytest.raises(EXAMPLE["RadioError"], match="modem_preset=99"):
        EXAMPLE["compute_airtime_seconds"](LoRaConfig(use_preset=True, modem_preset=99), 255)


@pytest.mark.parametrize(
    ("region", "preset", "interval_seconds"),
    [("US", "LONG_FAST", 8.63), ("US", "LONG_SLOW", 57.18), ("EU_868", "LONG_FAST", 21.57)],
)
def test_packets_are_paced_by_airtime(monkeypatch, region, preset, interval_seconds):
    timeouts = []

    def raise_timeout(timeout):
        timeouts.append(timeout)
        raise queue.Empty

    monkeypatch.setitem(EXAMPLE_GLOBALS, "time", SimpleNamespace(monotonic=lambda: sum(timeouts)))
    node = LoopbackNode(1, lost=range(3))
    node.peer = LoopbackNode(2)
    node.localNode.localConfig.lora.MergeFrom(LoRaConfig(region=region, modem_preset=preset))
    radio = EXAMPLE["Radio"](node)
    monkeypatch.setattr(radio._events, "get", raise_timeout)
    radio.send_packets([bytes(EXAMPLE["get_max_packet_bytes"]())] * 3, 2)
    assert timeouts == pytest.approx([0, interval_seconds, interval_seconds], abs=0.01)
    assert radio.idle_timeout_seconds > 2 * interval_seconds


class RejectingNode(LoopbackNode):
    """Answers each packet as the firmware does when it aborts a transmission."""

    def __init__(self, reason, notification):
        super().__init__(1)
        self.reason, self.notification = reason, notification

    def _sendToRadioImpl(self, to_radio):
        self.sent.append(to_radio.packet)
        packet_id, replies = to_radio.packet.id, []
        if self.notification:
            notification = {"reply_id": packet_id, "message": self.notification}
            replies.append({"clientNotification": notification})
        # The radio must ignore the first two: another packet's error, and an acknowledgement.
        for request_id, reason in (
            (packet_id ^ 1, "TIMEOUT"),
            (packet_id, "NONE"),
            (packet_id, self.reason),
        ):
            payload = mesh_pb2.Routing(error_reason=reason).SerializeToString()
            decoded = {"portnum": "ROUTING_APP", "payload": payload, "request_id": request_id}
            replies.append({"packet": {"from": 1, "to": 1, "decoded": decoded}})
        for reply in replies:
            self._handleFromRadio(mesh_pb2.FromRadio(**reply).SerializeToString())


@pytest.mark.parametrize("packet_count", [1, 3])
@pytest.mark.parametrize(
    ("reason", "notification"), [("DUTY_CYCLE_LIMIT", "again in 12 mins"), ("NO_CHANNEL", "")]
)
def test_routing_error_stops_the_sender(reason, notification, packet_count):
    node = RejectingNode(reason, notification)
    node.localNode.localConfig.lora.modem_preset = LoRaConfig.LONG_SLOW
    with pytest.raises(EXAMPLE["RadioError"], match=f"{reason}.*{notification}"):
        EXAMPLE["send_message"](EXAMPLE["Radio"](node), [bytes(200)] * packet_count, 2, 30)
    assert len(node.sent) == 1
