"""Messages that share a tag, with a message ID (version 3) and without (version 2)."""

import warnings
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from vqspeech import (
    Decoder,
    Inbox,
    VQSpeechError,
    decode_packets,
    encode_packets,
    packets_to_resend,
)
from vqspeech.codebook import resolve_codebook
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.packet_format import (
    Packet,
    unpack_packet,
)
from vqspeech.container.segment import Segment

from ..container.packing import create_parity_packets, serialize_packet

STREAM = get_stream_info(resolve_codebook("speech-1"))
PACKET_COUNT = 6


def make_message(seed, *, has_id=False, parity_count=0):
    rng = np.random.default_rng(seed)
    message_id = seed.to_bytes(2) if has_id else b""
    speech = []
    for index in range(PACKET_COUNT):
        segment = Segment(5 * index, 1600, index == PACKET_COUNT - 1, rng.bytes(23) + b"x")
        speech.append(Packet(7, 5, segment, message_id=message_id))
    parity = create_parity_packets(speech, 1600 * PACKET_COUNT, parity_count)
    return [serialize_packet(packet, STREAM) for packet in (*speech, *parity)]


def interleave(*messages):
    return list(chain.from_iterable(zip(*messages, strict=True)))


def get_payloads(packets):
    return [unpack_packet(each, STREAM).segment.payload for each in packets[:PACKET_COUNT]]


def get_received_payloads(received):
    return [segment.payload for segment in received._buffer.get_segments().values()]


def push_all(inbox, packets):
    return list(filter(None, map(inbox.push, packets)))


def test_message_ids_separate_messages_in_any_order():
    messages = [make_message(seed, has_id=True) for seed in range(3)]
    packets, rng = interleave(*messages), np.random.default_rng(0)
    for _ in range(20):
        completed = push_all(Inbox(), packets)
        assert sorted(map(get_received_payloads, completed)) == sorted(map(get_payloads, messages))
        rng.shuffle(packets)


def test_a_packet_with_another_message_id_does_not_fill_a_gap():
    first, second = (make_message(seed, has_id=True) for seed in range(2))
    mixture = [second[0], *first[1:]]
    assert push_all(Inbox(), mixture) == []
    with pytest.raises(VQSpeechError, match="two messages"):
        decode_packets(mixture)
    decoder = Decoder(tag=7)
    decoder.push(second[0])
    with pytest.raises(VQSpeechError, match="two messages"):
        decoder.push(first[1])


def test_interleaved_version_2_messages_are_ambiguous():
    messages, inbox = [make_message(0), make_message(1)], Inbox()
    assert push_all(inbox, interleave(*messages)) == inbox.whole == []
    assert list(map(get_received_payloads, inbox.partial)) == list(map(get_payloads, messages))
    for received, packets in zip(inbox.partial, messages, strict=True):
        assert received.missing.ambiguous and not received.missing.complete
        assert packets_to_resend(packets, received.request()) == packets[:1]
        with pytest.warns(UserWarning, match="two messages have tag 7"):
            received.decode()


def test_consecutive_version_2_messages_are_complete():
    messages = [make_message(seed) for seed in range(3)]
    completed = push_all(Inbox(), chain(*messages))
    assert list(map(get_received_payloads, completed)) == list(map(get_payloads, messages))
    assert all(each.whole for each in completed)


def test_parity_verifies_interleaved_version_2_messages():
    messages = [make_message(seed, parity_count=2) for seed in range(2)]
    completed = push_all(Inbox(), interleave(*messages))
    assert list(map(get_received_payloads, completed)) == list(map(get_payloads, messages))


@pytest.mark.parametrize("parity_count", [0, 2])
@pytest.mark.parametrize("ordered", [True, False])
def test_shuffled_mixture_is_never_reported_complete(ordered, parity_count):
    messages = [make_message(seed, parity_count=parity_count) for seed in range(2)]
    packets, rng = interleave(*messages), np.random.default_rng(0)
    for _ in range(300):
        rng.shuffle(packets)
        push_all(inbox := Inbox(ordered=ordered), packets)
        for received in inbox.whole:
            assert get_received_payloads(received) in map(get_payloads, messages)


def test_unordered_inbox_detects_a_mixture_in_sequence_order():
    first, second = make_message(0), make_message(1)
    inbox = Inbox(ordered=False)
    push_all(inbox, [second[0], *first[1:], first[0], *second[1:]])
    assert (inbox.whole, len(inbox.partial)) == ([], 2)


def test_taking_a_partial_message_frees_its_tag():
    first, second, inbox = make_message(0), make_message(1), Inbox()
    push_all(inbox, first[:3] + first[4:])
    inbox.take(inbox.partial[0])
    (received,) = push_all(inbox, second)
    assert get_received_payloads(received) == get_payloads(second)
    assert inbox.push(first[3]) is None


@pytest.mark.parametrize("tag", [None, 7])
def test_a_decoder_does_not_report_a_version_2_mixture_as_complete(tag):
    decoder = Decoder(tag=tag)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for packet in interleave(make_message(0), make_message(1)):
            try:
                decoder.push(packet)
            except VQSpeechError as error:
                assert tag == 7 and "two messages" in str(error)
    assert decoder.ended and not decoder.missing.complete
    assert any("two messages have tag 7" in str(each.message) for each in caught)


def test_version_3_is_version_2_with_a_message_id_after_the_tag():
    old, new = make_message(0x1234)[2], make_message(0x1234, has_id=True)[2]
    assert new[:-2] == old[:2] + bytes.fromhex("1234") + old[2:-2]
    assert replace(unpack_packet(new, STREAM), message_id=b"") == unpack_packet(old, STREAM)


@pytest.mark.parametrize("options", [{}, {"packet_ms": 1000}, {"loss": 0.2}], ids=str)
def test_encoded_messages_with_one_tag_do_not_mix_when_interleaved(talk, options):
    messages = [
        encode_packets(samples, 8000, bitrate=600, packet_bytes=100, tag=7, **options)
        for samples in np.split(talk[: 8 * 8000], 2)
    ]
    assert max(map(len, chain(*messages))) <= 100
    received = push_all(Inbox(), interleave(*messages))
    for message, packets in zip(received, messages, strict=True):
        np.testing.assert_array_equal(message.decode()[0], decode_packets(packets)[0])
