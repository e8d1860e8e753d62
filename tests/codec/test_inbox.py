import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

from vqspeech import Inbox, decode_packets, describe_packet, encode_packets, packets_to_resend
from vqspeech.codebook import resolve_codebook
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.packet_format import Packet
from vqspeech.container.segment import Segment
from vqspeech.errors import VQSpeechError

from ..container.packing import serialize_packet

V1_DIRECTORY = Path(__file__).parents[1] / "formats" / "v1"
STREAM = get_stream_info(resolve_codebook("speech-1"))


@pytest.fixture(scope="module")
def messages(talk):
    v1_packets = list(map(bytes.fromhex, (V1_DIRECTORY / "packets.hex").read_text().split()))
    return [
        encode_packets(talk[:30000], 8000, packet_bytes=50, tag=1000),
        encode_packets(talk[-30000:], 8000, packet_bytes=50, loss=0.2, tag=1001),
        encode_packets(talk[:20000], 16000, packet_bytes=80, tag=1002),
        v1_packets,
    ]


def create_packet(tag, sequence, is_last=False, payload=b"x" * 190):
    segment = Segment(5 * sequence, 1600, is_last, payload, 5 * bool(sequence and not payload))
    return serialize_packet(Packet(tag, 5, segment), STREAM)


def create_inbox(packets, **options):
    inbox = Inbox(**options)
    for packet in packets:
        inbox.push(packet)
    return inbox


def test_inbox_reassembles_messages_among_duplicates_and_foreign_bytes(messages):
    rng, inbox = np.random.default_rng(0), Inbox()
    foreign = [b"", b"hello", messages[0][0][:-1], *(rng.bytes(50) for _ in range(20))]
    arrivals = [packet for packets in messages for packet in packets] * 2 + foreign
    completed = []
    for index in rng.permutation(len(arrivals)):
        if message := inbox.push(arrivals[index]):
            completed.append(inbox.take(message))
    assert (len(completed), inbox.whole, inbox.partial, inbox.foreign) == (4, [], [], len(foreign))
    by_tag = {message.tag: message for message in completed}
    for packets in messages:
        message = by_tag[describe_packet(packets[0])["tag"]]
        assert message.missing.complete
        np.testing.assert_equal(message.decode(), decode_packets(packets))


@pytest.mark.parametrize("message_index", range(4))
def test_request_lists_exactly_the_missing_packets(messages, message_index):
    rng, packets = np.random.default_rng(message_index), messages[message_index]
    packet_count = sum(describe_packet(packet)["kind"] == "packet" for packet in packets)
    for _ in range(10):
        received = [
            packets[index]
            for index in rng.permutation(len(packets))[: rng.integers(1, packet_count)]
        ]
        inbox = create_inbox(received)
        (message,) = inbox.partial
        request = message.request()
        assert len(request) <= 8
        retransmitted = packets_to_resend([packet for each in messages for packet in each], request)
        assert len(received) + len(retransmitted) == packet_count
        assert [inbox.push(packet) for packet in retransmitted] == [None] * (
            len(retransmitted) - 1
        ) + [message]
        assert inbox.whole == [message]
        assert packets_to_resend(packets, message.request()) == []


def test_truncated_request_lists_the_earliest_packets():
    packets = [create_packet(1, sequence, sequence == 299) for sequence in range(300)]
    inbox, rounds = create_inbox(packets[::3]), []
    while inbox.partial:
        request = inbox.partial[0].request(16)
        assert len(request) <= 16
        rounds.append(packets_to_resend(packets, request))
        list(map(inbox.push, rounds[-1]))
    assert len(rounds) > 1
    assert [each for retransmitted in rounds for each in retransmitted] == [
        packet for sequence, packet in enumerate(packets) if sequence % 3
    ]


def test_invalid_request_raises(messages):
    request = create_inbox(messages[0][:1]).partial[0].request()
    for invalid in (request[:-1], messages[0][0], b""):
        with pytest.raises(VQSpeechError, match="damaged"):
            packets_to_resend(messages[0], invalid)
    with pytest.raises(VQSpeechError, match="message 1000, which is not among"):
        packets_to_resend(messages[1], request)


def test_senders_with_one_tag_are_separated(talk, messages):
    other = encode_packets(talk[-30000:], 8000, packet_bytes=50, tag=1000)
    inbox = Inbox()
    for sender, packets in (("ann", messages[0][:5]), ("bob", other[5:])):
        assert not any(inbox.push(packet, sender) for packet in packets)
    assert [message.sender for message in inbox.partial] == ["ann", "bob"]


def test_taken_partial_message_is_relisted_only_by_a_new_packet(messages):
    inbox = create_inbox(messages[0][1:])
    message = inbox.take(inbox.partial[0])
    assert (inbox.push(messages[0][1]), inbox.partial) == (None, [])
    assert inbox.push(messages[0][0]) is message


@pytest.mark.parametrize("traffic_pattern", ["messages", "one message", "redundancy"])
def test_memory_is_bounded_and_complete_messages_are_evicted_last(messages, traffic_pattern):
    inbox = create_inbox(messages[0], max_bytes=300_000)
    packets = {
        "messages": [create_packet(tag, 0) for tag in range(2000, 3000)],
        "one message": [create_packet(5, n % 370, payload=n.to_bytes(190)) for n in range(1500)],
        "redundancy": [create_packet(n // 150, 2 * (n % 150), payload=b"") for n in range(1500)],
    }[traffic_pattern]
    with pytest.warns(UserWarning, match="a partial message is dropped"):
        list(map(inbox.push, packets[:500]))
    tracemalloc.start()
    with warnings.catch_warnings(action="ignore"):
        list(map(inbox.push, packets[500:]))
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 300_000
    assert [message.tag for message in inbox.whole] == [1000]


def test_packet_beyond_inbox_capacity_counts_as_foreign():
    inbox = create_inbox([create_packet(1, 4_000_000)])
    assert (inbox.foreign, inbox.partial) == (1, [])
