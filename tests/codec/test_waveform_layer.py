"""Files and packets at the bit rates of the waveform layer.

The measure is the SNR against the source, which is negative for a vocoder, whose phase is its own.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.signal import butter, sosfilt

import vqspeech
from vqspeech.audio import resample
from vqspeech.codebook import vqb
from vqspeech.codec import read_segments
from vqspeech.codec.file_reader import FileReader
from vqspeech.codec.waveform_layer import decode_payload
from vqspeech.container.constants import MAX_RECORD_PAYLOAD_BYTES
from vqspeech.errors import VQSpeechError

from ..core.host import FileDecoder, PacketDecoder

RATE = 16000
BLOCK_SAMPLES = 640
HIGH_BITRATE, MIN_HIGH_BITRATE_SNR_DB = 12_000, 10

pytestmark = pytest.mark.filterwarnings("error")


def compute_snr_db(decoded, reference):
    assert len(decoded) == len(reference)
    return 10 * np.log10(np.sum(reference**2) / (np.sum((decoded - reference) ** 2) + 1e-20))


def get_waveform_bits(data):
    codebook, segments = read_segments(data)
    block_counts = [codebook.config.count_blocks(each.sample_count) for each in segments]
    return [
        codebook.payload_model.read_contents(segment.payload, block_count).waveform_bits
        for segment, block_count in zip(segments, block_counts, strict=True)
    ]


@pytest.fixture(scope="module")
def speech(sample):
    """Return 7 s of speech without its DC offset."""
    samples = vqspeech.read_audio(sample / "reader" / "0870.wav")[0][: 7 * RATE]
    return samples - samples.mean()


@pytest.fixture(scope="module")
def encode_speech(speech):
    return cache(lambda **options: vqspeech.encode(speech, RATE, denoise=False, **options))


@pytest.fixture(scope="module")
def data(encode_speech):
    return encode_speech(bitrate=HIGH_BITRATE)


@pytest.fixture(scope="module")
def short_segments(speech):
    """Return a file with segments of 1 s, and its decoded samples."""
    data = b"".join(vqspeech.encode_stream([speech], RATE, bitrate=HIGH_BITRATE, segment_ms=1000))
    return data, vqspeech.decode(data)[0]


def test_snr_rises_with_the_bit_rate_which_is_used_but_not_exceeded(speech, encode_speech):
    snrs_db = []
    for bitrate in 2200, 4800, 8000, 16_000:
        data = encode_speech(bitrate=bitrate)
        assert 0.97 * bitrate < vqspeech.describe(data)["bitrate"] <= bitrate
        assert all(get_waveform_bits(data)) == (bitrate > 2200)
        snrs_db.append(compute_snr_db(vqspeech.decode(data)[0], speech))
    assert snrs_db[0] < 0 < snrs_db[1] < snrs_db[2] - 2 < snrs_db[3] - 4


def test_narrowband_has_the_layer(talk):
    samples = talk[: 4 * 8000] - talk[: 4 * 8000].mean()
    decoded, rate = vqspeech.decode(vqspeech.encode(samples, 8000, bitrate=HIGH_BITRATE))
    assert rate == 8000 and compute_snr_db(decoded, samples) > MIN_HIGH_BITRATE_SNR_DB


def test_codebook_without_the_layer_stays_at_its_highest_rate(encode_speech):
    expected = encode_speech(bitrate=4800, codebook="wideband-1")
    assert encode_speech(bitrate=16_000, codebook="wideband-1") == expected


def test_join_names_the_bundled_codebooks_that_differ(encode_speech, data):
    with pytest.raises(VQSpeechError, match="wideband-2, not wideband-1"):
        vqspeech.join([encode_speech(bitrate=4800, codebook="wideband-1"), data])


def test_highest_quality_matches_the_waveform_and_low_quality_keeps_long_segments(
    speech, encode_speech
):
    decoded, _ = vqspeech.decode(encode_speech(quality=10))
    assert compute_snr_db(decoded, speech) > MIN_HIGH_BITRATE_SNR_DB
    assert len(encode_speech(quality=8)) < len(encode_speech(quality=9))
    assert len(encode_speech(quality=9)) < len(encode_speech(quality=10))
    assert get_waveform_bits(encode_speech(quality=4)) == [0]
    assert len(encode_speech(quality=10, bitrate=5000)) <= 5000 * 7 / 8


def test_byte_budget_reaches_the_layer(speech, encode_speech):
    data = encode_speech(max_bytes=10_000)
    assert 9700 < len(data) <= 10_000
    assert compute_snr_db(vqspeech.decode(data)[0], speech) > MIN_HIGH_BITRATE_SNR_DB


@pytest.mark.parametrize("sample_count", [1, 639, 641, 3000, 65_279])
def test_any_length_round_trips_within_the_record_limit(sample_count):
    noise = np.random.default_rng(0).normal(0, 0.1, sample_count).astype(np.float32)
    data = vqspeech.encode(noise, RATE, bitrate=16_000)
    assert max(len(each.payload) for each in read_segments(data)[1]) <= MAX_RECORD_PAYLOAD_BYTES
    assert len(vqspeech.decode(data)[0]) == sample_count


@pytest.mark.parametrize("change", ["quiet", "loud", "offset", "hum", "telephone"])
def test_waveform_matches_whatever_the_level_and_channel(speech, change):
    expected, interference = speech[: 4 * RATE], 0
    if change == "telephone":
        expected = sosfilt(butter(4, (300, 3400), "bandpass", fs=RATE, output="sos"), expected)
    elif change == "hum":
        interference = 0.03 * np.sin(2 * np.pi * 50 * np.arange(len(expected)) / RATE)
    elif change == "offset":
        interference = 0.2
    else:
        expected = expected * {"quiet": 1e-3, "loud": 100}[change]
    data = vqspeech.encode(expected + interference, RATE, bitrate=HIGH_BITRATE)
    assert compute_snr_db(vqspeech.decode(data)[0], expected) > MIN_HIGH_BITRATE_SNR_DB


@pytest.mark.parametrize(
    ("options", "expected_denoise"),
    [
        ({"bitrate": 3200}, True),
        ({"bitrate": 8000}, False),
        ({"bitrate": 8000, "codebook": "wideband-1"}, True),
        ({"bitrate": 8000, "quality": 5}, True),
        ({"quality": 10}, False),
        ({"max_bytes": 500}, True),
        ({"max_bytes": 3000}, False),
        ({"bitrate": 8000, "tag": 1}, False),
        ({"bitrate": 8000, "tag": 1, "packet_bytes": 60}, True),
        ({"bitrate": 8000, "tag": 1, "loss": 0.5}, True),
    ],
    ids=str,
)
def test_noise_is_kept_by_default_only_if_speech_gets_enough_bits(
    speech, options, expected_denoise
):
    noisy = speech[: 2 * RATE] + np.random.default_rng(0).normal(0, 0.01, 2 * RATE)
    encode = vqspeech.encode_packets if "tag" in options else vqspeech.encode
    outputs = {each: encode(noisy, RATE, denoise=each, **options) for each in (None, True, False)}
    assert outputs[None] == outputs[expected_denoise] != outputs[not expected_denoise]


@pytest.mark.parametrize("bitrate", [1200, 4800])
def test_word_in_stationary_noise_keeps_both_levels(speech, bitrate):
    samples, word = np.random.default_rng(0).normal(0, 0.005, 5 * RATE), slice(48_000, 49_600)
    samples[word] += speech[20_000:21_600]
    data = vqspeech.encode(samples, RATE, bitrate=bitrate, denoise=False)
    assert all(get_waveform_bits(data)) == (bitrate == 4800)
    decoded, _ = vqspeech.decode(data)
    for span in word, slice(0, 2 * RATE):
        assert 0.7 < decoded[span].std() / samples[span].std() < 1.4


def test_threads_and_chunks_change_nothing(speech, data, split_randomly):
    chunks, options = split_randomly(speech, 9), {"bitrate": HIGH_BITRATE, "denoise": False}
    assert b"".join(vqspeech.encode_stream(chunks, RATE, threads=3, **options)) == data
    joined = vqspeech.join([data, data])
    expected = vqspeech.decode(joined, threads=1)[0]
    np.testing.assert_array_equal(vqspeech.decode(joined, threads=3)[0], expected)
    stream = vqspeech.decode_stream(split_randomly(joined, 30))
    np.testing.assert_array_equal(np.concatenate(list(stream)), expected)
    decoder = FileDecoder(read_segments(data)[0])
    np.testing.assert_array_equal(decoder.decode(joined, chunk_size=777), expected)


@pytest.mark.parametrize("sample_rate", [8000, 16000])
def test_threads_change_nothing_across_batches_and_gaps(talk, sample_rate, monkeypatch):
    samples = resample(talk[: 19 * 8000], 8000, sample_rate)
    packets = vqspeech.encode_packets(samples, sample_rate, bitrate=6400, packet_ms=200)
    received = [packet for index, packet in enumerate(packets) if index % 23 != 22]
    expected, _ = vqspeech.decode_packets(received, threads=1)
    monkeypatch.setattr("vqspeech.codec.decoder.BATCH_SAMPLES", 9 * sample_rate)
    np.testing.assert_array_equal(vqspeech.decode_packets(received, threads=2)[0], expected)


def test_segment_boundaries_are_as_accurate_as_the_rest(speech, short_segments):
    indices = (RATE * np.arange(1, 7)[:, None] + np.arange(-160, 160)).ravel()
    decoded = short_segments[1]
    snr_db = compute_snr_db(decoded[indices], speech[indices])
    assert snr_db > compute_snr_db(decoded, speech) - 4


def test_seeking_matches_the_full_decode(short_segments):
    joined = vqspeech.join([short_segments[0]] * 2)
    expected, start = vqspeech.decode(joined)[0], 11 * RATE + 160
    samples, _ = vqspeech.decode(joined, start=start / RATE, end=12.5)
    assert compute_snr_db(samples, expected[start:][: len(samples)]) > 30
    decoder = FileDecoder(vqspeech.Codebook.load("default"))
    decoder.open(joined)
    decoder.seek(start)
    np.testing.assert_array_equal(decoder.read(max_count=len(samples)), samples)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("start", "end"), [(1.4, 4.6), (2.2, 2.8)])
def test_trim_keeps_the_waveform(short_segments, start, end, exact):
    data, decoded = short_segments
    trimmed = vqspeech.trim(data, start=start, end=end, exact=exact)
    samples, expected = (
        vqspeech.decode(trimmed)[0],
        decoded[round(start * RATE) : round(end * RATE)],
    )
    inner = slice(BLOCK_SAMPLES, -BLOCK_SAMPLES)
    assert compute_snr_db(samples[inner], expected[inner]) > 15
    assert len(trimmed) < 1.5 * (end - start) * HIGH_BITRATE / 8


def test_trim_leaves_no_waveform_in_the_preroll(short_segments):
    stream = FileReader([vqspeech.trim(short_segments[0], start=2.6, end=3)], None).first_stream
    (segment,) = stream.read_segments()
    _, layer = decode_payload(stream.codebook, segment.payload, 25)
    np.testing.assert_array_equal(layer.is_coded, np.arange(25) >= 15)


def test_salvage_loses_only_the_damaged_segment(short_segments):
    data, decoded = short_segments
    middle = len(data) // 2
    samples, _, missing = vqspeech.salvage(data[:middle] + bytes(9) + data[middle + 9 :])
    assert missing.spans == ((3, 4),)
    assert not samples[3 * RATE + 2000 : 4 * RATE - 2000].any()
    for kept in slice(0, 3 * RATE - 2000), slice(4 * RATE + 2000, None):
        assert compute_snr_db(samples[kept], decoded[kept]) > 20


@pytest.mark.parametrize("loss", [None, 0.2])
def test_message_uses_its_bit_rate_and_parity_restores_it(speech, loss):
    options = {"bitrate": 8000, "loss": loss, "denoise": False}
    packets = vqspeech.encode_packets(speech, RATE, packet_bytes=400, **options)
    assert 0.9 * 7000 < sum(map(len, packets)) <= 7000
    decoded, _ = vqspeech.decode_packets(packets)
    assert compute_snr_db(decoded, speech) > 3
    if loss:
        np.testing.assert_array_equal(vqspeech.decode_packets(packets[3:])[0], decoded)


@pytest.mark.parametrize("loss", [None, 0.1])
def test_live_packets_recover_the_waveform_after_a_loss(speech, loss):
    options = {"bitrate": HIGH_BITRATE, "packet_bytes": 400, "packet_ms": 200, "loss": loss}
    encoder, samples = vqspeech.Encoder(RATE, **options), speech[: 3 * RATE]
    packets = encoder.push(samples) + encoder.flush()
    received = packets[:5] + packets[7:]
    decoded, _ = vqspeech.decode_packets(received)
    for kept in slice(0, 15_000), slice(23_400, None):
        assert compute_snr_db(decoded[kept], samples[kept]) > MIN_HIGH_BITRATE_SNR_DB - 3
    gap = slice(16_000, 22_400)
    assert 0.1 < decoded[gap].std() / samples[gap].std() < 2
    core_decoder = PacketDecoder(vqspeech.Codebook.load("default"))
    np.testing.assert_array_equal(core_decoder.decode_message(received), decoded)


def test_codebook_file_stores_the_layer_and_the_mixer_is_not_in_its_identity():
    codebook = vqspeech.Codebook.load("default")
    model, copy = (
        codebook.waveform_model,
        vqspeech.Codebook.from_bytes(replace(codebook).to_bytes()),
    )
    assert copy.identity == codebook.identity
    for get_arrays in type(model).get_format_arrays, type(model).get_decoder_arrays:
        np.testing.assert_equal(get_arrays(copy.waveform_model), get_arrays(model))
    other_mixer = replace(model, mixer_network=tuple(each / 2 for each in model.mixer_network))
    assert codebook.add_waveform_layer(other_mixer).identity == codebook.identity
    other_steps = replace(model, step_shape=model.step_shape / 2)
    assert codebook.add_waveform_layer(other_steps).identity != codebook.identity


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"int32",[', b'"int64",['), (b'"int32",[', b'"int8",[-'), (b'"mixer_0"', b'"mixer_9"')],
)
def test_invalid_table_of_arrays_is_rejected(old, new):
    data = vqspeech.Codebook.load("default").to_bytes()
    assert old in data
    with pytest.raises(VQSpeechError, match="malformed"):
        vqb.parse_contents(data.replace(old, new, 1))


def test_layer_needs_a_variable_rate(fixed_rate_codebook):
    with pytest.raises(VQSpeechError, match="variable-rate"):
        fixed_rate_codebook.add_waveform_layer(vqspeech.Codebook.load("default").waveform_model)
