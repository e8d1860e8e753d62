"""`Decoder.read` and `FrameReceiver`, with the real decoders on a simulated clock."""

import copy
import threading
from functools import partial

import numpy as np
import pytest

import vqspeech
from vqspeech import Decoder, FrameDecoder, FrameReceiver, VQSpeechError, decode_packets

RATE, PACKET_SAMPLES, FRAME_SAMPLES = 8000, 1600, 320
FRAME_OPTIONS = {"bitrate": 1600, "frame_ms": 40}


@pytest.fixture(scope="module")
def packets(talk):
    """Return packets of a codebook with no post-filter, whose delay is under half a packet."""
    return vqspeech.encode_packets(talk[:80123], RATE, packet_ms=200, codebook="narrowband-1")


@pytest.fixture(scope="module")
def frames(talk):
    return vqspeech.FrameEncoder(RATE, **FRAME_OPTIONS).push(talk[:48000])


def create_decoder(sample_rate=RATE):
    decoder = Decoder(sample_rate=sample_rate)
    decoder.read(0)
    return decoder


def play_packets(decoder, schedule):
    """Push each list of packets in `schedule`, and read 200 ms after each."""
    chunks = []
    for arrived in schedule:
        assert not any(len(decoder.push(packet)) for packet in arrived)
        chunks += [decoder.read(decoder.sample_rate // 50) for _ in range(10)]
    return np.concatenate(chunks)


def read_to_end(decoder):
    chunks = [decoder.read(0)]
    while not decoder.ended and len(chunks) < 2000:
        chunks.append(decoder.read(160))
    assert decoder.ended
    return np.concatenate(chunks)


def get_tail(samples, count):
    return np.trim_zeros(samples, "b")[-count:]


def test_read_is_silent_before_the_first_packet():
    decoder = Decoder()
    assert [len(decoder.read(count)) for count in (0, 1, 4801)] == [0, 1, 4801]
    assert not decoder.read(99).any() and decoder.read(1).dtype == np.float32
    assert decoder.sample_rate == 16000 and decoder.statistics == vqspeech.PlayoutStatistics()


@pytest.mark.parametrize("sample_count", [-1, 0.5, None, 1 << 40])
def test_invalid_read_leaves_push_returning_samples(packets, sample_count):
    decoder = Decoder()
    with pytest.raises(VQSpeechError, match="sample_count must be an integer"):
        decoder.read(sample_count)
    assert len(decoder.push(packets[0]))


def test_clean_link_with_duplicates_matches_batch_decoding(packets):
    decoder = create_decoder()
    schedule = [
        [packet, packet, *packets[: max(n - 3, 0)][-1:]] for n, packet in enumerate(packets)
    ]
    output = np.concatenate([play_packets(decoder, schedule), read_to_end(decoder)])
    # The initial delay has been reduced by the fifth second.
    expected = get_tail(decode_packets(packets)[0], 5 * RATE)
    np.testing.assert_array_equal(get_tail(output, 5 * RATE), expected)
    assert decoder.missing.complete and not decoder.read(RATE).any()
    assert decoder.statistics.concealed_seconds == decoder.statistics.discarded_seconds == 0


@pytest.mark.parametrize("is_read_first", [False, True])
def test_stored_message_plays_whole_in_any_order(packets, is_read_first):
    decoder = create_decoder() if is_read_first else Decoder()
    for index in np.random.default_rng(0).permutation(len(packets)):
        decoder.push(packets[index])
    expected = np.trim_zeros(decode_packets(packets)[0])
    np.testing.assert_array_equal(np.trim_zeros(read_to_end(decoder)), expected)


def test_long_packets_that_arrive_faster_than_real_time_play_completely(talk):
    packets, decoder = vqspeech.encode_packets(talk[:80000], RATE), create_decoder()
    output = play_packets(decoder, [[packet] for packet in packets])
    output = np.concatenate([output, read_to_end(decoder)])
    np.testing.assert_array_equal(np.trim_zeros(output), np.trim_zeros(decode_packets(packets)[0]))


def test_flush_plays_all_buffered_packets(packets):
    decoder = create_decoder()
    for packet in packets[:30]:
        decoder.push(packet)
    decoder.flush()
    expected = np.trim_zeros(decode_packets(packets[:30])[0])
    np.testing.assert_array_equal(np.trim_zeros(decoder.read(7 * RATE)), expected)


@pytest.mark.parametrize("sample_rate", [RATE, 44100])
def test_lost_packet_is_concealed_in_its_own_time(packets, sample_rate):
    decoder = create_decoder(sample_rate)
    play_packets(decoder, [[packet] for packet in packets[:20]])
    before = decoder.statistics
    output = play_packets(decoder, [[], [packets[21]], [packets[22]]])
    after = decoder.statistics
    assert output.reshape(30, -1).std(axis=1).min() > 0
    assert after.concealed_seconds == pytest.approx(0.2) and decoder.missing.packets == (20,)
    assert after.position_seconds - before.position_seconds == pytest.approx(0.6)


def test_waveform_layer_plays_without_underruns(talk):
    """The decoder withholds more samples near blocks that have the layer."""
    speech = np.concatenate([np.zeros(2 * RATE, np.float32), talk[:32000]] * 2)
    packets, decoder = (
        vqspeech.encode_packets(speech, RATE, bitrate=6400, packet_ms=200),
        create_decoder(),
    )
    output = np.concatenate(
        [play_packets(decoder, [[each] for each in packets]), read_to_end(decoder)]
    )
    expected = get_tail(decode_packets(packets)[0], 5 * RATE)
    np.testing.assert_array_equal(get_tail(output, 5 * RATE), expected)
    assert decoder.statistics.concealed_seconds == 0


def test_delay_grows_to_use_redundancy(talk):
    encoder, decoder = vqspeech.Encoder(RATE, packet_ms=200, loss=0.2), create_decoder()
    schedule = [[packet][: n % 5 != 3] for n, packet in enumerate(encoder.push(talk))]
    play_packets(decoder, schedule[:60])
    concealed_seconds = decoder.statistics.concealed_seconds
    play_packets(decoder, schedule[60:])
    assert decoder.statistics.concealed_seconds == concealed_seconds
    assert not decoder.missing.spans


def test_delay_for_redundancy_is_held_between_rare_losses(talk):
    encoder, decoder = vqspeech.Encoder(RATE, packet_ms=200, loss=0.1), create_decoder()
    packets = encoder.push(np.resize(talk, 30 * RATE))
    schedule = [[packet][: n % 25 != 10] for n, packet in enumerate(packets)]
    play_packets(decoder, schedule[:50])
    before = decoder.statistics
    play_packets(decoder, schedule[50:])
    assert decoder.statistics.concealed_seconds == before.concealed_seconds
    assert decoder.statistics.removed_seconds - before.removed_seconds < 0.1


def test_late_listener_starts_at_the_first_packet(packets):
    decoder = create_decoder()
    assert play_packets(decoder, [[packets[30]]]).any()
    assert decoder.statistics.position_seconds == pytest.approx(6.2, abs=0.06)


def test_first_read_starts_near_the_newest_packet(packets):
    decoder = Decoder()
    for packet in packets[:30]:
        decoder.push(packet)
    play_packets(decoder, [[], [packets[30]]])
    assert decoder.statistics.position_seconds == pytest.approx(6.2, abs=0.1)


def test_restarted_sender_with_another_codebook_is_played(talk, packets):
    wideband = vqspeech.encode_packets(talk[:32000], 16000, packet_ms=200)
    decoder = create_decoder()
    play_packets(decoder, [[packet] for packet in packets[:10] + wideband])
    read_to_end(decoder)
    assert decoder.missing.complete and decoder.statistics.concealed_seconds == 0


def test_flush_ends_the_concealment(packets):
    decoder = create_decoder()
    play_packets(decoder, [[packet] for packet in packets[:5]])
    assert len(decoder.skip()) == len(decoder.flush()) == 0
    assert decoder.read(PACKET_SAMPLES).any() and not decoder.read(RATE).any()


def test_copy_continues_independently(packets):
    decoder, schedule = create_decoder(), [[packet] for packet in packets]
    play_packets(decoder, schedule[:5])
    outputs = [play_packets(each, schedule[6:9]) for each in (copy.deepcopy(decoder), decoder)]
    np.testing.assert_array_equal(*outputs)


def test_one_thread_reads_as_another_pushes(packets):
    decoder = create_decoder()
    thread = threading.Thread(target=lambda: list(map(decoder.push, packets)))
    thread.start()
    while thread.is_alive():
        samples = decoder.read(97)
        assert len(samples) == 97 and np.abs(samples).max() <= 1
    decoder.read(20 * RATE)
    assert decoder.ended


class RecordingDecoder(FrameDecoder):
    def __init__(self):
        super().__init__(RATE, **FRAME_OPTIONS)
        self.frames = []

    def decode_frame(self, frame):
        self.frames.append(frame)
        return super().decode_frame(frame)


def play_frames(schedule, **options):
    """Push each list of (frame, sequence), 40 ms apart. Return the decoder's inputs and output."""
    decoder = RecordingDecoder()
    receiver, chunks = FrameReceiver(decoder, **options), []
    for arrived in schedule:
        for each in arrived:
            receiver.push(*each)
        chunks.append(receiver.read(FRAME_SAMPLES))
    return decoder.frames[1:], np.concatenate(chunks)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_frames_are_ordered_across_wrap_around(frames, bits):
    numbered = [(frame, (n - 70) % 2**bits) for n, frame in enumerate(frames * 3)]
    # Each pair of frames arrives together, in reverse order, and again much later.
    schedule = [
        [numbered[n], numbered[n - 1], numbered[max(n - 50, 0)]] if n % 2 else []
        for n in range(len(numbered))
    ]
    decoded, _ = play_frames(schedule, sequence_bits=bits)
    assert len(decoded) > len(numbered) - 5 and decoded == (frames * 3)[: len(decoded)]


def test_frame_output_matches_the_decoder_with_none_for_each_loss(frames):
    received = [None if n % 9 == 8 else frame for n, frame in enumerate(frames)]
    decoded, output = play_frames([[(each, n)][: bool(each)] for n, each in enumerate(received)])
    assert decoded == received[: len(decoded)]
    expected = np.concatenate(
        list(map(FrameDecoder(RATE, **FRAME_OPTIONS).decode_frame, [None, *decoded]))
    )
    assert output[-RATE:].tobytes() in expected.tobytes()


@pytest.mark.parametrize("restart_sequence", [0, 990, 1040, 30000])
def test_restarted_frame_sender_is_followed(frames, restart_sequence):
    schedule = [[(frame, 1000 + n)] for n, frame in enumerate(frames[:60])]
    schedule += [[(frame, restart_sequence + n)] for n, frame in enumerate(frames[60:])]
    decoded, _ = play_frames(schedule)
    # Numbers that precede the first stream cannot be told from late frames.
    first_index = 70 if restart_sequence == 990 else 60
    assert b"".join(frames[first_index:140]) in b"".join(filter(None, decoded))


@pytest.mark.parametrize("lost_count", [30, 150, 256 + 30])
def test_frames_resume_after_an_outage(frames, lost_count):
    schedule = [[(frame, n)] for n, frame in enumerate(frames[:60])] + [[]] * lost_count
    schedule += [[(frame, (n + lost_count) % 256)] for n, frame in enumerate(frames)][60:]
    decoded, _ = play_frames(schedule, sequence_bits=8)
    assert list(filter(None, decoded))[:145] == frames[:145]


@pytest.mark.parametrize("stray_sequence", [45, 110, 40000])
def test_stray_frame_does_not_interrupt_the_stream(frames, stray_sequence):
    schedule = [[(frame, n)] for n, frame in enumerate(frames)]
    schedule[50].append((frames[5], stray_sequence))
    decoded, _ = play_frames(schedule)
    assert decoded[:105] == frames[:105] and decoded[-20] in frames[120:]


def test_frame_receiver_rejects_invalid_arguments():
    decoder = FrameDecoder(RATE)
    receiver = FrameReceiver(decoder, sequence_bits=8)
    for call, message in [
        (partial(FrameReceiver, Decoder()), "must be a FrameDecoder"),
        (partial(FrameReceiver, FrameDecoder(8001)), "not an integer number of samples"),
        (partial(FrameReceiver, decoder, sequence_bits=7), "sequence_bits must be"),
        (partial(receiver.push, b"", 256), "sequence must be an integer from 0 to 255"),
        (partial(receiver.push, None, 0), "a frame must be bytes"),
        (partial(receiver.read, -1), "sample_count must be"),
    ]:
        with pytest.raises(VQSpeechError, match=message):
            call()
