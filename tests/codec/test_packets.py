import numpy as np
import pytest
from librosa import power_to_db
from librosa.feature import melspectrogram
from pystoi import stoi

from vqspeech.codec import decode, decode_packets, encode, encode_packets, missing_spans
from vqspeech.codec.message_tags import generate_message_tag
from vqspeech.errors import VQSpeechError

# At 600 bit/s, 50 bytes last 16 blocks.
SMALL_PACKET_OPTIONS = {"bitrate": 600, "packet_bytes": 50, "packet_ms": 640}
PACKET_SAMPLES = 16 * 320


@pytest.fixture(scope="module")
def speech(talk):
    return talk[: 8 * PACKET_SAMPLES + 123]


@pytest.fixture(scope="module")
def packets(speech):
    return encode_packets(speech, 8000, **SMALL_PACKET_OPTIONS, tag=7)


@pytest.fixture(scope="module")
def lossless_output(packets):
    return decode_packets(packets)[0]


def test_packets_meet_size_and_bitrate_limits(speech, packets, lossless_output):
    assert max(map(len, packets)) <= 50
    assert 0.9 * 600 < 8 * sum(map(len, packets)) / (len(speech) / 8000) <= 600
    assert len(lossless_output) == len(speech)


@pytest.mark.parametrize("length", [0, 1, PACKET_SAMPLES - 1, PACKET_SAMPLES, PACKET_SAMPLES + 1])
def test_round_trip_preserves_sample_count(talk, length):
    assert (
        len(decode_packets(encode_packets(talk[:length], 8000, **SMALL_PACKET_OPTIONS))[0])
        == length
    )


@pytest.mark.parametrize(("packet_bytes", "max_estoi_drop"), [(200, 0.015), (50, 0.05)])
@pytest.mark.slow
def test_packet_estoi_is_close_to_file_estoi(talk, packet_bytes, max_estoi_drop):
    def compute_estoi_drop(bitrate):
        from_file, _ = decode(encode(talk, 8000, bitrate=bitrate))
        packets = encode_packets(talk, 8000, bitrate=bitrate, packet_bytes=packet_bytes)
        scores = [
            stoi(talk, x, 8000, extended=True) for x in (from_file, decode_packets(packets)[0])
        ]
        return scores[0] - scores[1]

    # A single score varies by 0.01 with the phase of the pitch pulses.
    assert (
        np.mean([compute_estoi_drop(bitrate) for bitrate in range(560, 641, 20)]) < max_estoi_drop
    )


def test_decoding_ignores_order_and_duplicates(packets, lossless_output):
    shuffled = [bytearray(packets[index]) for index in np.random.default_rng(0).permutation(18) % 9]
    np.testing.assert_array_equal(decode_packets(shuffled)[0], lossless_output)


def test_each_packet_decodes_independently_at_its_position(packets, lossless_output):
    for sequence, packet in enumerate(packets[:-1]):
        output, _ = decode_packets([packet])
        assert len(output) == (sequence + 1) * PACKET_SAMPLES
        assert output[-PACKET_SAMPLES:].std() == pytest.approx(
            lossless_output[: len(output)][-PACKET_SAMPLES:].std(), rel=0.2
        )
    assert len(decode_packets(packets[-1:])[0]) == len(lossless_output)


@pytest.mark.parametrize("lost_sequence", [0, 2, 5])
def test_packet_loss_affects_only_its_time_range(speech, packets, lossless_output, lost_sequence):
    concealed, _ = decode_packets(packets[:lost_sequence] + packets[lost_sequence + 1 :])
    start, end = lost_sequence * PACKET_SAMPLES, (lost_sequence + 1) * PACKET_SAMPLES
    assert len(concealed) == len(lossless_output)
    assert concealed[start + 1600 : end - 1600].std() < 0.2 * lossless_output.std()
    assert np.abs(np.diff(concealed)).max() <= 1.5 * np.abs(np.diff(lossless_output)).max()
    # The parameter enhancer reads two blocks ahead, the post-filter two more, and the vocoder half
    # a frame.
    unaffected_samples = max(start - 4 * 320 - 40, 0)
    np.testing.assert_array_equal(
        concealed[:unaffected_samples], lossless_output[:unaffected_samples]
    )
    clean, before, after = (
        np.delete(each, np.s_[start:end]) for each in (speech, lossless_output, concealed)
    )
    assert stoi(clean, after, 8000, extended=True) > stoi(clean, before, 8000, extended=True) - 0.02
    # After a gap the pitch pulses are shifted, so use windows too long to resolve them.
    before, after = (melspectrogram(y=y, sr=8000, n_fft=1024, n_mels=16) for y in (before, after))
    assert np.abs(power_to_db(after) - power_to_db(before)).mean() < 0.5


def test_missing_spans_reports_gaps_and_sequence_numbers(packets):
    missing = missing_spans([packets[index] for index in (6, 1, 4)])
    assert missing.spans == ((0, 0.64), (1.28, 2.56), (3.2, 3.84))
    assert (missing.packets, missing.ended, missing.next_packet) == ((0, 2, 3, 5), False, 7)
    assert missing_spans(packets[-1:]).ended
    assert missing_spans(packets).complete
    assert not missing_spans([]).complete


def test_mixed_tags_raise_unless_one_is_selected(talk, packets, lossless_output):
    mixed = encode_packets(talk[-9000:], 8000, **SMALL_PACKET_OPTIONS, tag=8) + packets
    with pytest.raises(VQSpeechError, match="mixed tags, 7 and 8"):
        decode_packets(mixed)
    np.testing.assert_array_equal(decode_packets(mixed, tag=7)[0], lossless_output)
    with pytest.raises(VQSpeechError, match="no valid packet with tag 9"):
        decode_packets(mixed, tag=9)


def test_conflicting_messages_with_one_tag_raise(talk, packets):
    other = encode_packets(talk[-9000:], 8000, **SMALL_PACKET_OPTIONS, tag=7)
    longer = encode_packets(talk[-30000:], 8000, bitrate=600, tag=7)
    for mixed in ([*packets, other[0]], [other[-1], packets[5]], [packets[5], longer[0]]):
        for order in (mixed, mixed[::-1]):
            with pytest.raises(VQSpeechError, match="two messages"):
                decode_packets(order)


def test_damaged_packet_raises_unless_skipped(packets):
    received = [*packets[:2], packets[2][:-1], *packets[3:]]
    with pytest.raises(VQSpeechError, match="packet 3 of the 9 given is damaged"):
        decode_packets(received)
    assert missing_spans(received, skip_damaged=True).packets == (2,)


@pytest.mark.slow
def test_fixed_rate_packets_require_their_codebook(speech, fixed_rate_codebook):
    sent = encode_packets(speech, 8000, packet_bytes=50, codebook=fixed_rate_codebook)
    decoded, _ = decode_packets(sent, codebook=fixed_rate_codebook)
    assert max(map(len, sent)) <= 50
    assert stoi(speech, decoded, 8000) > 0.6
    with pytest.raises(VQSpeechError, match="another codebook"):
        decode_packets(sent)


@pytest.mark.parametrize("invalid", [[], b"one packet", ["text"], None])
def test_invalid_packet_list_raises(invalid):
    with pytest.raises(VQSpeechError, match="packet"):
        decode_packets(invalid)


@pytest.mark.parametrize("invalid", [{"tag": 65536}, {"packet_ms": 199}, {"packet_bytes": 7}])
def test_out_of_range_option_is_named_in_error(invalid):
    with pytest.raises(VQSpeechError, match=next(iter(invalid))):
        encode_packets(np.zeros(10), 8000, **invalid)


def test_generated_tags_are_unique_and_prevent_splicing(talk):
    assert len({generate_message_tag() for _ in range(2**16)}) == 2**16
    first, second = (
        encode_packets(part, 8000, **SMALL_PACKET_OPTIONS) for part in (talk[:16000], talk[-16000:])
    )
    for function in (decode_packets, missing_spans):
        with pytest.raises(VQSpeechError, match="mixed tags"):
            function(first[:1] + second[1:])


def test_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="bit_rate"):
        encode_packets(np.zeros(10), 8000, bit_rate=600)
