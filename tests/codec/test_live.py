from types import SimpleNamespace

import numpy as np
import pytest

from vqspeech.audio import resample
from vqspeech.codec import Decoder, Encoder, decode_packets, encode_packets, jitter_buffer
from vqspeech.errors import VQSpeechError


@pytest.fixture(scope="module")
def packets(talk):
    return encode_packets(talk[:20000], 8000, packet_ms=200, tag=0)


def decode_live(decoder, packets):
    return np.concatenate([*map(decoder.push, packets), decoder.flush()])


@pytest.mark.parametrize("rate", [8000, 44100])
def test_packets_are_independent_of_chunk_sizes(talk, split_randomly, rate):
    speech = resample(talk[:20000], 8000, rate)
    encoder = Encoder(rate, packet_ms=200)
    sent = []
    for chunk in split_randomly(speech, 500):
        buffer = chunk.copy()
        sent += encoder.push(buffer)
        buffer[:] = 0  # An audio driver reuses its buffer.
    assert sent + encoder.flush() == encode_packets(speech, rate, packet_ms=200, tag=encoder.tag)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (8000, 2), (16000, 1), (48000, 2)])
def test_packet_latency_is_at_most_120_ms(talk, rate, channels):
    speech = np.stack([resample(talk[:16000], 8000, rate)] * channels, axis=1)
    encoder = Encoder(rate, packet_ms=200)
    output_times_ms = [
        ms + 1 for ms, chunk in enumerate(np.split(speech, 2000)) for _ in encoder.push(chunk)
    ]
    assert encoder.packet_seconds == 0.2
    assert len(output_times_ms) == 9
    assert max(ms - 200 * number for number, ms in enumerate(output_times_ms, 1)) <= 120


def test_burst_after_last_segment_boundary_is_coded():
    recording = np.zeros(16160)
    recording[-160:] = 0.3 * np.random.default_rng(0).standard_normal(160)
    decoded, _ = decode_packets(encode_packets(recording, 8000, bitrate=600, packet_ms=200))
    assert decoded[-160:].std() > 0.03


def test_push_after_flush_raises():
    encoder, decoder = Encoder(8000), Decoder()
    (packet,) = encoder.flush()
    assert encoder.flush() == []
    assert len(decode_live(decoder, [packet])) == len(decoder.flush()) == 0
    with pytest.raises(VQSpeechError, match="new Encoder"):
        encoder.push(np.zeros(10))
    with pytest.raises(VQSpeechError, match="flushed"):
        decoder.push(packet)


@pytest.mark.parametrize(("codebook", "delay_samples"), [("narrowband-1", 680), ("default", 1320)])
def test_in_order_packets_decode_without_buffering(talk, codebook, delay_samples):
    """The delay is the look-ahead of the parameter enhancer, and of any post-filter."""
    packets, decoder = (
        encode_packets(talk[:20000], 8000, packet_ms=200, codebook=codebook),
        Decoder(),
    )
    totals = np.cumsum([len(decoder.push(packet)) for packet in packets])
    assert (totals[:-1] >= 1600 * np.arange(1, 13) - delay_samples).all()
    assert totals[-1] == 20000
    assert decoder.ended


@pytest.mark.parametrize(
    "order", [range(13), [1, 0, 0, 4, 3, 2, 6, 5, 1, 7, 9, 10, 12, 8, 11, 12], [2, 3, 5, 9, 10]]
)
@pytest.mark.parametrize("rate", [None, 48000])
def test_live_decoding_matches_batch_decoding(packets, order, rate):
    received = [packets[index] for index in order]
    expected, _ = decode_packets(received, sample_rate=rate)
    np.testing.assert_array_equal(decode_live(Decoder(sample_rate=rate), received), expected)


def test_gap_is_concealed_after_reorder_limit(packets):
    decoder = Decoder(reorder=2)
    sizes = [len(decoder.push(packets[index])) for index in (0, 2, 3, 4, 1, 6)]
    assert [bool(size) for size in sizes] == [True, False, False, True, False, False]
    assert len(decoder.skip()) == 3200
    assert (decoder.missing.packets, decoder.ended) == ((1, 5), False)


def test_rejected_packet_leaves_decoder_state_unchanged(talk, packets):
    foreign = encode_packets(talk[:900], 8000, packet_ms=200, tag=1)[0]
    same_tag = encode_packets(talk[:900], 8000, packet_ms=200, tag=0)[0]
    decoder = Decoder(tag=0)
    first = decoder.push(packets[0])
    for invalid_packet, message in ((packets[1][1:], "damaged"), (same_tag, "two messages")):
        with pytest.raises(VQSpeechError, match=message):
            decoder.push(invalid_packet)
    expected, _ = decode_packets(packets)
    np.testing.assert_array_equal([*first, *decode_live(decoder, packets[1:])], expected)
    np.testing.assert_array_equal(decode_live(Decoder(tag=0), [foreign, *packets]), expected)


@pytest.mark.parametrize("tag", [None, 0])
@pytest.mark.parametrize("received_count", [3, 13])
def test_restarted_sender_is_decoded_completely(talk, packets, tag, received_count):
    next_message = encode_packets(talk[-20000:], 8000, packet_ms=200, tag=tag)
    decoder = Decoder()
    expected = [decode_packets(each)[0] for each in (packets[:received_count], next_message)]
    np.testing.assert_array_equal(
        decode_live(decoder, [*packets[:received_count], *next_message]), np.concatenate(expected)
    )
    assert decoder.missing.complete


def test_restarted_sender_is_detected_after_history_eviction(talk):
    long_message = encode_packets(np.zeros(300 * 1600), 8000, packet_ms=200, tag=0)[:-1]
    next_message = encode_packets(talk[:8000], 8000, packet_ms=200, tag=0)
    decoded = decode_live(Decoder(), [*long_message, *next_message])
    np.testing.assert_array_equal(decoded[299 * 1600 :], decode_packets(next_message)[0])


def test_late_packets_of_previous_message_are_dropped(talk, packets):
    next_message = encode_packets(talk[-20000:], 8000, packet_ms=200, tag=1)
    with pytest.warns(UserWarning, match="message 0 is dropped"):
        decoded = decode_live(
            Decoder(), [*packets[:3], next_message[0], packets[2], packets[3], *next_message[1:]]
        )
    np.testing.assert_array_equal(decoded, decode_live(Decoder(), [*packets[:3], *next_message]))


@pytest.fixture
def push_in_real_time(monkeypatch):
    """Return a function that pushes the packets of `order` when their newest one is due."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(jitter_buffer, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def push_packets(decoder, packets, order, interval=0.2):
        outputs = []
        for index in order:
            clock.seconds = max(clock.seconds, interval * index)
            outputs.append(decoder.push(packets[index]))
        return outputs

    return push_packets


def test_loss_in_real_time_neither_stalls_nor_bursts(packets, push_in_real_time):
    order = [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 12]
    outputs = push_in_real_time(Decoder(), packets, order)
    assert list(map(len, outputs[1:-1])) == [1600] * 3 + [3200] + [1600] * 6
    expected, _ = decode_packets([packets[index] for index in order])
    np.testing.assert_array_equal(np.concatenate(outputs), expected)


def test_outage_in_real_time_is_shortened_and_reported(packets, push_in_real_time):
    decoder = Decoder()
    outputs = push_in_real_time(decoder, packets, [0, 1, 2, 10, 11])
    assert list(map(len, outputs[3:])) == [3200 + 1600, 1600]
    assert decoder.missing.spans == ((0.6, 2.0),)


def test_reordering_in_real_time_is_awaited_once_it_has_occurred(packets, push_in_real_time):
    decoder = Decoder()
    push_in_real_time(decoder, packets, [0, 1, 2, 4, 3, 5, 7, 6, 8, 10, 11, 12])
    assert decoder.ended and decoder.missing.packets == (3, 9)


@pytest.mark.parametrize(("reorder", "interval"), [(None, 0.01), (None, 2.0), (4, 0.2)])
def test_reordered_message_decodes_whole_unless_live(packets, push_in_real_time, reorder, interval):
    order = [0, 1, 2, 3, 4, 8, 7, 6, 5, 9, 10, 11, 12]
    outputs = push_in_real_time(Decoder(reorder=reorder), packets, order, interval)
    np.testing.assert_array_equal(np.concatenate(outputs), decode_packets(packets)[0])


@pytest.mark.parametrize(("reorder", "first_output"), [(None, 1), (0, 0)])
def test_late_listener_starts_at_the_first_packet(packets, reorder, first_output):
    decoder = Decoder(reorder=reorder)
    sizes = [len(decoder.push(packet)) for packet in packets[7:]]
    assert np.flatnonzero(sizes)[0] == first_output and sum(sizes) == 20000 - 7 * 1600
    assert decoder.missing.spans == ((0, 1.4),)


@pytest.mark.parametrize(
    ("reorder", "order"), [(None, [11, *range(11), 12]), (12, range(12, -1, -1))]
)
def test_stored_message_is_not_mistaken_for_a_late_join(packets, reorder, order):
    decoded = decode_live(Decoder(reorder=reorder), [packets[index] for index in order])
    np.testing.assert_array_equal(decoded, decode_packets(packets)[0])
