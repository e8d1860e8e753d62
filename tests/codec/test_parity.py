import re
from itertools import combinations

import numpy as np
import pytest
from pystoi import stoi

from vqspeech import Decoder, Inbox, decode_packets, describe_packet, encode_packets, missing_spans
from vqspeech.audio import resample
from vqspeech.errors import VQSpeechError


@pytest.fixture(scope="module")
def packets(talk):
    return encode_packets(talk[:48123], 8000, loss=0.2, tag=7)


def get_speech_packet_count(packets, **options):
    return describe_packet(packets[-1], **options)["packets_needed"]


def test_parity_meets_limits_and_covers_the_expected_loss(packets):
    assert max(map(len, packets)) <= 200
    assert 0.95 * 1200 < 8 * sum(map(len, packets)) / (48123 / 8000) <= 1200
    assert get_speech_packet_count(packets) <= 0.8 * len(packets)


def test_any_k_packets_recover_the_message(packets):
    count, expected = get_speech_packet_count(packets), decode_packets(packets)[0]
    assert len(expected) == 48123
    for subset in combinations(packets[::-1], count):
        assert missing_spans(subset).complete
        np.testing.assert_array_equal(decode_packets(subset)[0], expected)


def test_fewer_than_k_packets_decode_partially(packets):
    count = get_speech_packet_count(packets)
    speech = packets[1 : count - 1]
    decoded = decode_packets([*speech, packets[-1]])[0]
    np.testing.assert_array_equal(decoded, decode_packets(speech)[0])
    assert missing_spans([*speech, packets[-1]]).packets == (0,)
    with pytest.raises(VQSpeechError, match=f"only parity packets were received, 1 of the {count}"):
        decode_packets(packets[-1:])
    assert not missing_spans(packets[-1:]).complete


def test_live_decoder_recovers_from_parity_with_large_reorder(packets):
    decoder = Decoder(reorder=100)
    decoded = [decoder.push(packet) for packet in [packets[-1], *packets[2:]]]
    assert decoder.missing.complete
    np.testing.assert_array_equal(np.concatenate(decoded), decode_packets(packets)[0])


def test_parity_of_another_message_is_rejected(talk, packets):
    other, count = (
        encode_packets(talk[-48123:], 8000, loss=0.2, tag=7),
        get_speech_packet_count(packets),
    )
    for mixed in ([*packets[1:count], other[-1]], [*packets[:count], other[-1]]):
        with pytest.raises(VQSpeechError, match="two messages"):
            decode_packets(mixed)
    inbox = Inbox()
    assert not any(map(inbox.push, [other[-1], *packets[1:count]]))


@pytest.mark.parametrize("length", [0, 1, 4000, 20001])
@pytest.mark.parametrize(
    "kind", ["narrowband", "wideband", pytest.param("fixed", marks=pytest.mark.slow)]
)
def test_first_packet_is_recovered_for_any_length_and_codebook(talk, request, kind, length):
    rate = 16000 if kind == "wideband" else 8000
    codebook = request.getfixturevalue("fixed_rate_codebook") if kind == "fixed" else None
    options = {"codebook": codebook}
    sent = encode_packets(resample(talk[8000:][:length], 8000, rate), rate, loss=0.1, **options)
    expected = decode_packets(sent[: get_speech_packet_count(sent, **options)], **options)[0]
    assert len(expected) == length * rate // 8000 and max(map(len, sent)) <= 200
    np.testing.assert_array_equal(decode_packets(sent[1:], **options)[0], expected)
    np.testing.assert_array_equal(decode_packets([*sent[1:], sent[0]], **options)[0], expected)


@pytest.mark.parametrize("loss", [None, 0.2])
def test_quality_increases_with_max_packets(talk, loss):
    speech, scores = talk[:48000], []
    for count in (2, 3, 5):
        sent = encode_packets(speech, 8000, max_packets=count, loss=loss)
        assert len(sent) == count and 180 < min(map(len, sent)) <= max(map(len, sent)) <= 200
        scores.append(stoi(speech, decode_packets(sent)[0], 8000, extended=True))
    assert np.diff(scores).min() > 0.005
    sent = encode_packets(speech, 8000, max_packets=5, bitrate=600, loss=loss)
    assert sum(map(len, sent)) <= 450


@pytest.mark.parametrize("length", [10720, 14000, 22000, 97000])
def test_packet_sizes_are_balanced(talk, length):
    sizes = list(map(len, encode_packets(talk[:length], 8000)))
    assert min(sizes) > 0.9 * max(sizes)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"max_packets": 1}, "max_packets"),
        ({"max_packets": 1, "packet_bytes": 999, "loss": 0.2}, "max_packets"),
        ({"bitrate": 250, "loss": 0.5}, "bitrate"),
        ({"packet_bytes": 12, "loss": 0.2}, "packet_bytes"),
    ],
)
def test_error_states_the_minimum_valid_value(talk, options, key):
    with pytest.raises(VQSpeechError, match="no room") as error:
        encode_packets(talk[:64000], 8000, **options)
    minimum = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert encode_packets(talk[:64000], 8000, **options | {key: minimum})
    with pytest.raises(VQSpeechError, match="no room"):
        encode_packets(talk[:64000], 8000, **options | {key: minimum - 1})


@pytest.mark.parametrize("loss", [20, -0.1, float("nan"), "0.2", True])
def test_invalid_loss_raises(loss):
    with pytest.raises(VQSpeechError, match="for 20%"):
        encode_packets(np.zeros(10), 8000, loss=loss)
