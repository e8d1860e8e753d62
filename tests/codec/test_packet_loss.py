"""Recovery of lost packets from in-band redundancy, and loss concealment."""

import numpy as np
import pytest
from pystoi import stoi

from vqspeech import Decoder, Encoder, decode_packets, describe_packet, missing_spans
from vqspeech.audio import resample
from vqspeech.codec.decoder import StreamDecoder
from vqspeech.codec.packet_decoding import _reassemble_packets
from vqspeech.errors import VQSpeechError


def encode_live(samples, rate=8000, chunks=None, **options):
    encoder = Encoder(rate, packet_bytes=50, tag=1, **options)
    return [each for chunk in chunks or [samples] for each in encoder.push(chunk)] + encoder.flush()


def compute_level_db(samples):
    return 10 * np.log10(np.mean(np.square(samples, dtype=float)) + 1e-20)


@pytest.fixture(scope="module")
def speech(talk):
    return talk[:97000]


@pytest.fixture(scope="module")
def plain_packets(speech):
    return encode_live(speech)


@pytest.fixture(scope="module")
def redundant_packets(speech):
    return encode_live(speech, loss=0.2)


def drop_every_fifth(packets):
    return [packet for sequence, packet in enumerate(packets) if sequence % 5 != 3]


def test_redundancy_outscores_concealment_which_outscores_silence(
    speech, plain_packets, redundant_packets
):
    buffer = _reassemble_packets(drop_every_fifth(plain_packets), None, None, False)
    silent = StreamDecoder(buffer.codebook, None, 1).decode_to_array(
        list(buffer.get_segments().values())
    )
    concealed, recovered = (
        decode_packets(drop_every_fifth(each))[0] for each in (plain_packets, redundant_packets)
    )
    dither = 1e-7 * np.random.default_rng(0).standard_normal(len(speech))
    scores = [stoi(speech, x + dither, 8000, extended=True) for x in (silent, concealed, recovered)]
    assert scores[0] + 0.01 < scores[1] < scores[2] - 0.06
    pesq = pytest.importorskip("pesq").pesq
    scores = [pesq(8000, speech, x + dither, "nb") for x in (silent, concealed, recovered)]
    assert scores[0] + 0.1 < scores[1] < scores[2] - 0.2


def test_redundant_packets_meet_limits_for_any_chunking(speech, redundant_packets, split_randomly):
    assert max(map(len, redundant_packets)) <= 50
    assert 8 * sum(map(len, redundant_packets)) <= 1200 * len(speech) / 8000
    assert [describe_packet(each)["copy_seconds"] for each in redundant_packets[:2]] == [0, 0.32]
    resampled = resample(speech[:30000], 8000, 44100)
    assert encode_live(None, 44100, split_randomly(resampled, 100), loss=0.2) == encode_live(
        resampled, 44100, loss=0.2
    )


@pytest.mark.parametrize("rate", [8000, 16000])
def test_redundancy_fills_a_gap_without_delay(speech, rate):
    packets = encode_live(resample(speech[:20000], 8000, rate), rate, loss=0.2)
    received, decoder = [packets[index] for index in (1, 2, 4, 5, 7)], Decoder()
    decoded = list(map(decoder.push, received))
    assert all(map(len, decoded)) and decoder.missing.complete
    np.testing.assert_array_equal(np.concatenate(decoded), decode_packets(received)[0])
    assert missing_spans([packets[0], packets[3]]).packets == (1,)


def test_short_last_packet_has_no_redundancy(speech):
    assert describe_packet(encode_live(speech[:5200], loss=0.2)[-1])["copy_seconds"] == 0


@pytest.mark.slow
def test_redundancy_requires_enough_bits_and_variable_rate(fixed_rate_codebook):
    with pytest.raises(VQSpeechError, match="at least 581 bit/s"):
        Encoder(8000, bitrate=500, packet_ms=200, loss=0.2)
    with pytest.raises(VQSpeechError, match="fixed-rate"):
        Encoder(8000, loss=0.2, codebook=fixed_rate_codebook)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_long_gap_fades_to_steady_background_noise(speech, rate):
    noise = 0.002 * np.random.default_rng(0).standard_normal(len(speech))
    packets = encode_live(resample(np.float32(speech + noise), 8000, rate), rate, denoise=False)
    decoded = decode_packets(packets[:9] + packets[-2:], sample_rate=8000)[0]
    gap_samples = decoded[11 * 2560 : 34 * 2560]
    assert compute_level_db(gap_samples) == pytest.approx(compute_level_db(noise), abs=10)
    assert compute_level_db(gap_samples) < compute_level_db(speech) - 20
    # Syllables would change the level by tens of decibels.
    assert np.ptp([compute_level_db(part) for part in gap_samples.reshape(-1, 1280)]) < 4


def test_short_gap_in_a_vowel_is_interpolated_and_long_gap_fades():
    time = np.arange(40000) / 8000
    vowel = sum(0.1 / k * np.sin(2 * np.pi * 140 * k * time) for k in range(1, 20))
    packets = encode_live(vowel, packet_ms=200)
    short = decode_packets(packets[:10] + packets[11:])[0][16000:17600]
    assert compute_level_db(short) == pytest.approx(compute_level_db(vowel), abs=8)
    assert np.corrcoef(short[57:], short[:-57])[0, 1] > 0.7
    long = decode_packets(packets[:10] + packets[20:])[0][21000:27000]
    assert compute_level_db(long) < compute_level_db(vowel) - 25


def test_leading_gap_is_silent(plain_packets):
    assert np.abs(decode_packets(plain_packets[6:8])[0][: 3 * 2560]).max() < 1e-5
