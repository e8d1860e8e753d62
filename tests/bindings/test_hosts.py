"""The C library and the JavaScript module, compared with the Python package."""

import numpy as np
import pytest
from pystoi import stoi

import vqspeech
from vqspeech.audio import resample

from .c_host import HostError

pytestmark = pytest.mark.slow

RATE = 16000
ESTOI_TOLERANCE = 0.005
# The hosts round differently, and phase accumulates those errors.
WAVEFORM_TOLERANCE = 0.02


def compute_estoi(reference, decoded, rate=RATE):
    return stoi(reference, decoded, rate, extended=True)


def check_similar(samples, expected, tolerance=WAVEFORM_TOLERANCE):
    assert len(samples) == len(expected)
    assert np.linalg.norm(samples - expected) <= tolerance * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def long_speech(speech):
    """Return 2 minutes of speech, whose five repetitions have different offsets within a block.

    The search turns rounding differences into other choices of equal merit. That changes the ESTOI
    of 24 s by up to 0.006 in either direction, so encoders are compared on more speech.
    """
    return np.concatenate([speech[100:]] * 5)


@pytest.mark.parametrize("rate", [16000, 8000])
def test_each_host_decodes_the_files_of_the_others(c_host, node_host, long_speech, rate):
    samples, hosts, scores = resample(long_speech, RATE, rate), (vqspeech, c_host, node_host), []
    for encoder in hosts:
        data = encoder.encode(samples, rate, bitrate=1100)
        assert 1000 < vqspeech.describe(data)["bitrate"] <= 1100
        scores.append(compute_estoi(samples, vqspeech.decode(data)[0], rate))
        excerpts = [decoder.decode(data, end=8)[0] for decoder in hosts]
        excerpt_scores = [compute_estoi(samples[: 8 * rate], each, rate) for each in excerpts]
        assert np.ptp(excerpt_scores) <= ESTOI_TOLERANCE
    assert min(scores) > 0.75
    assert np.ptp(scores) <= ESTOI_TOLERANCE


def test_each_host_decodes_the_waveform_layer_of_the_others(c_host, node_host, speech):
    """One wrong symbol would turn the rest of a segment into noise."""
    samples, hosts = speech[: 6 * RATE], (vqspeech, c_host, node_host)
    for encoder in hosts:
        data = encoder.encode(samples, RATE, bitrate=12_000)
        expected, _ = vqspeech.decode(data)
        check_similar(expected, samples - samples.mean(), tolerance=0.3)
        for decoder in hosts[1:]:
            check_similar(decoder.decode(data)[0], expected)


@pytest.mark.parametrize(("bitrate", "default"), [(2200, True), (8000, False)])
def test_denoising_is_automatic_unless_it_is_chosen(host, speech, bitrate, default):
    noisy = speech[: 2 * RATE] + np.random.default_rng(0).normal(0, 0.01, 2 * RATE).astype("f4")
    expected, other = (
        host.encode(noisy, RATE, bitrate=bitrate, denoise=each) for each in (default, not default)
    )
    assert host.encode(noisy, RATE, bitrate=bitrate) == expected != other


def test_each_host_decodes_the_packets_of_the_others(c_host, node_host, speech):
    samples = speech[: 12 * RATE]
    for encoder in (vqspeech, c_host, node_host):
        packets = encoder.encode_packets(samples, RATE, bitrate=1600, packet_bytes=150, loss=0.2)
        assert max(map(len, packets)) <= 150
        received = [packet for index, packet in enumerate(packets) if index % 6][::-1]
        results = (
            vqspeech.decode_packets(received),
            c_host.decode_packets(received, model="wideband-2"),
            node_host.decode_packets(received),
        )
        scores = [compute_estoi(samples, decoded) for decoded, _ in results]
        assert min(scores) > 0.75
        assert np.ptp(scores) <= ESTOI_TOLERANCE


def test_live_packets_match_python(c_host, node_host, long_speech):
    samples, hosts = resample(long_speech, RATE, 8000), (c_host, node_host)
    options = {"bitrate": 2000, "packet_ms": 400, "loss": 0.1, "tag": 7}
    encoder, scores = vqspeech.Encoder(8000, **options), []
    messages = [host.encode_live(samples, 8000, **options) for host in hosts]
    for packets in (*messages, encoder.push(samples) + encoder.flush()):
        assert vqspeech.describe_packet(packets[-1])["tag"] == 7
        scores.append(compute_estoi(samples, vqspeech.decode_packets(packets)[0], 8000))
        received = packets[:9] + packets[12:15]
        for host in hosts:
            decoded = host.decode_live(received, model="narrowband-2")
            check_similar(decoded, vqspeech.decode_packets(received)[0])
    assert np.ptp(scores) <= ESTOI_TOLERANCE


def test_frames_match_python(c_host, node_host, long_speech):
    def decode_in_python(frames):
        decoder = vqspeech.FrameDecoder(8000, **options)
        return np.concatenate([*map(decoder.push, frames), decoder.flush()])

    samples, hosts = resample(long_speech, RATE, 8000)[: 590 * 1600], (c_host, node_host)
    options = {"bitrate": 1600, "frame_ms": 200}
    encoder, scores = vqspeech.FrameEncoder(8000, **options), []
    streams = [host.encode_frames(samples, 8000, **options) for host in hosts]
    for frames in (*streams, encoder.push(samples) + encoder.flush()):
        assert list(map(len, frames)) == [40] * 590
        scores.append(compute_estoi(samples, decode_in_python(frames), 8000))
        received = [*frames[:9], None, *frames[10:20]]
        for host in hosts:
            check_similar(host.decode_frames(received, **options), decode_in_python(received))
    assert np.ptp(scores) <= ESTOI_TOLERANCE


@pytest.mark.parametrize(
    ("model", "rate", "options"),
    [
        ("speech-1", 16000, {"bit_error_rate": 0.01}),
        ("realtime-1", 48000, {"variable_size": True}),
    ],
)
def test_frame_calls_match_python(host, speech, model, rate, options):
    options = {"sample_rate": rate, "bitrate": 1600, "frame_ms": 40, **options}
    encoder = vqspeech.FrameEncoder(codebook=model, **options)
    chunks = resample(speech[: 4 * RATE], RATE, rate).reshape(-1, encoder.frame_samples)
    bitrates = [800 * ("variable_size" in options and index == 50) for index in range(100)]
    delay, frames = host.run_frame_encoder(chunks, bitrates, model=model, **options)
    expected = list(map(encoder.encode_frame, chunks[:50]))
    assert delay == encoder.delay_samples
    assert sum(map(len, frames[:50])) == pytest.approx(sum(map(len, expected)), rel=0.05)
    assert not any(bitrates) or sum(map(len, frames[50:])) < 0.7 * sum(map(len, frames[:50]))

    frames[20], decoder = None, vqspeech.FrameDecoder(codebook=model, **options)
    delay, rows = host.run_frame_decoder(frames, model=model, **options)
    assert delay == decoder.delay_samples
    check_similar(rows, np.stack(list(map(decoder.decode_frame, frames))))
    output = rows.ravel()[encoder.delay_samples + delay :]
    assert compute_estoi(chunks.ravel()[: len(output)], output, rate) > 0.6


def test_byte_budget_is_used_but_not_exceeded(host, speech):
    data = host.encode(speech[: 6 * RATE], RATE, max_bytes=500)
    assert 450 <= len(data) <= 500
    assert len(vqspeech.decode(data)[0]) == 6 * RATE
    with pytest.raises(HostError, match="BUDGET_TOO_SMALL"):
        host.encode(speech, RATE, max_bytes=100)


def test_max_packets_limits_the_message(host, speech):
    assert len(host.encode_packets(speech[: 6 * RATE], RATE, max_packets=3)) == 3


@pytest.mark.parametrize("quality", [2, 7.5])
def test_constant_quality_gives_the_size_that_python_gives(host, speech, quality):
    sizes = [len(x.encode(speech[: 6 * RATE], RATE, quality=quality)) for x in (host, vqspeech)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.03)


def test_denoiser_can_be_turned_off(host, speech):
    noise = np.random.default_rng(0).normal(0, 0.01, 4 * RATE).astype(np.float32)
    samples = noise + np.pad(speech[: 2 * RATE], (0, 2 * RATE))
    denoised, noisy = (
        vqspeech.decode(host.encode(samples, RATE, denoise=denoise))[0][-RATE:].std()
        for denoise in (True, False)
    )
    assert denoised < 0.5 * noisy


@pytest.mark.parametrize("sample_count", [0, 1, 641])
def test_very_short_recording_keeps_its_length(host, speech, sample_count):
    samples = speech[:sample_count]
    assert len(host.decode(host.encode(samples, RATE))[0]) == sample_count
    packets = host.encode_packets(samples, RATE)
    assert len(host.decode_packets(packets, model="wideband-2")[0]) == sample_count


@pytest.mark.parametrize("rate", [11025, 44100, 96000])
def test_resampled_sine_matches_the_closed_form(host, rate):
    def generate_sine(rate):
        return np.sin(2 * np.pi * 1000 * np.arange(rate) / rate).astype(np.float32)

    samples = host.resample(generate_sine(rate), rate, RATE)
    np.testing.assert_allclose(samples[200:-200], generate_sine(RATE)[200:-200], atol=1e-3)


@pytest.mark.parametrize(("start", "end"), [(0, 1), (2.5, 7), (13.37, 15), (22, 99)])
def test_range_matches_python(host, speech_file, start, end):
    expected, _ = vqspeech.decode(speech_file, start=start, end=end)
    check_similar(host.decode(speech_file, start=start, end=end)[0], expected)


def test_seek_near_the_end_of_a_long_file_matches_python(host, three_hour_file):
    expected, _ = vqspeech.decode(three_hour_file, start=10_790, end=10_792)
    check_similar(host.decode(three_hour_file, start=10_790, end=10_792)[0], expected)


@pytest.mark.parametrize("rate", [4000, 44100, 192000])
def test_range_at_another_rate_equals_that_part_of_the_whole(host, speech, rate):
    data = vqspeech.encode(speech[: 3 * RATE], RATE)
    samples, output_rate = host.decode(data, sample_rate=rate)
    assert output_rate == rate
    check_similar(samples, host.resample(host.decode(data)[0], RATE, rate))
    part, _ = host.decode(data, sample_rate=rate, start=1.234, end=2)
    np.testing.assert_allclose(part, samples[round(1.234 * rate) : 2 * rate], atol=1e-4)


def test_concatenated_files_of_different_codebooks_match_python(host, speech, talk):
    chapters = [{"start": 0.5, "end": 1.25, "title": "Étude <i>"}, {"start": 1.5, "title": ""}]
    parts = [
        vqspeech.encode(talk[:16_001], 8000, tags={"title": "First"}, chapters=chapters),
        vqspeech.trim(vqspeech.encode(speech[: 4 * RATE], RATE), start=1, end=3),
        vqspeech.encode(talk[:0], 8000, codebook="speech-1"),
        vqspeech.encode(
            talk[:20_000], 8000, tags={"title": "x", "date": "1998"}, chapters=chapters
        ),
    ]
    data = b"".join(parts)
    (samples, rate), (expected, expected_rate) = host.decode(data), vqspeech.decode(data)
    assert rate == expected_rate == RATE
    # The two resamplers differ near 4 kHz.
    check_similar(*(resample(each, RATE, 7000) for each in (samples, expected)))
    np.testing.assert_allclose(host.decode(data, start=4.5)[0], samples[72_000:], atol=1e-4)
    description, expected_description = host.describe(data), vqspeech.describe(data)
    assert description["tags"] == expected_description["tags"]
    assert description["chapters"] == [
        pytest.approx(chapter, abs=0.001) for chapter in expected_description["chapters"]
    ]


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: b"", "NOT_A_VQS_FILE|TRUNCATED"),
        (lambda data: b"RIFF" + data, "NOT_A_VQS_FILE"),
        (lambda data: data[:2] + b"\x09" + data[3:], "UNSUPPORTED_VERSION"),
        (lambda data: data[:3] + b"\x00\x00" + data[5:], "WRONG_MODEL"),
        (lambda data: data[:-1], "TRUNCATED"),
        (lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:], "DAMAGED"),
        (lambda data: data + b"junk!", "DAMAGED"),
    ],
)
def test_damaged_file_gives_its_error_code(host, speech_file, damage, code):
    with pytest.raises(HostError, match=code):
        host.decode(damage(speech_file))


def test_wrong_or_damaged_model_is_rejected(host, speech_file, web_directory):
    model = (web_directory / "narrowband-2.vqm").read_bytes()
    with pytest.raises(HostError, match="WRONG_MODEL"):
        host.decode(speech_file, model=model)
    for damaged in (model[:-1], model[:9], model[:5000] + b"\xff\x00" + model[5002:], speech_file):
        with pytest.raises(HostError, match="INVALID_MODEL"):
            host.decode(speech_file, model=damaged)


def test_tag_selects_one_of_two_messages(host, talk):
    first, second = (vqspeech.encode_packets(talk[: 8000 * n], 8000, tag=n) for n in (1, 2))
    assert len(host.decode_packets(first + second, model="narrowband-2", tag=2)[0]) == 16000
    with pytest.raises(HostError, match="OTHER_MESSAGE"):
        host.decode_packets(first + second, model="narrowband-2")
    with pytest.raises(HostError, match="INVALID_PACKET"):
        host.decode_packets(first, model="wideband-2")
