import numpy as np
import pytest
from pystoi import stoi

from vqspeech import FrameDecoder, FrameEncoder
from vqspeech.audio import read_audio, resample
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation import baselines


def encode_frames(samples, *settings, **options):
    encoder = FrameEncoder(*settings, **options)
    return encoder.push(samples) + encoder.flush()


def decode_frames(frames, *settings, **options):
    decoder = FrameDecoder(*settings, **options)
    return np.concatenate([*map(decoder.push, frames), decoder.flush()])


def measure_band_levels_db(samples):
    """Return the level of each 40 ms block of 8 kHz `samples` in four bands, as [blocks, 4]."""
    powers = np.abs(np.fft.rfft(samples.reshape(-1, 320) * np.hanning(320))[:, 1:]) ** 2
    return 10 * np.log10(powers.reshape(len(powers), 4, -1).mean(axis=2) + 1e-6)


def measure_peak_db(samples):
    return 10 * np.log10(np.square(samples.reshape(-1, 320)).mean(axis=1).max())


@pytest.fixture(scope="module")
def speech(talk):
    return talk[:51200]


@pytest.fixture(scope="module")
def frames(speech):
    return encode_frames(speech, 8000, 1600)


@pytest.fixture(scope="module")
def decoded(frames):
    return decode_frames(frames, 8000, 1600)


@pytest.mark.skipif(not baselines.is_codec2_installed(), reason="needs Codec 2")
def test_frames_outscore_codec2_at_about_half_its_bitrate(speech, decoded):
    for mode, output in (
        ("3200", decoded),
        ("1200", decode_frames(encode_frames(speech, 8000, 700), 8000, 700)),
    ):
        baseline = baselines.round_trip_codec2(speech, baselines.CODEC2_MODES[mode])
        assert stoi(speech, output, 8000, extended=True) > stoi(
            speech, baseline, 8000, extended=True
        )


@pytest.mark.parametrize(
    ("bitrate", "frame_ms", "size"), [(400, 80, 4), (1250, 80, 12), (1600, 40, 8), (4800, 400, 240)]
)
@pytest.mark.parametrize("length", [0, 1, 3200, 3201])
def test_frame_size_is_constant(speech, bitrate, frame_ms, size, length):
    frames = encode_frames(speech[8000:][:length], 8000, bitrate, frame_ms)
    assert list(map(len, frames)) == [size] * -(-length // (8 * frame_ms))
    assert len(decode_frames(frames, 8000, bitrate, frame_ms)) == len(frames) * 8 * frame_ms


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (11025, 1), (48000, 2)])
def test_end_to_end_latency_is_at_most_160_ms(speech, rate, channels):
    samples = np.stack([resample(speech[8000:14400], 8000, rate)] * channels, axis=1)
    encoder, decoder, sent, sizes = FrameEncoder(rate), FrameDecoder(rate), [], []
    for ms in range(1, 801):
        for frame in encoder.push(samples[(ms - 1) * rate // 1000 : ms * rate // 1000]):
            assert ms - 1000 * sum(sizes) / rate <= 161
            sent.append(frame)
            sizes.append(len(decoder.push(frame)))
    assert sizes[1:] == [80 * rate // 1000] * 8
    assert sent + encoder.flush() == encode_frames(samples, rate)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_decoder_sample_rate_may_differ_from_encoder(frames, decoded, rate):
    np.testing.assert_allclose(
        decode_frames(frames, rate, 1600), resample(decoded, 8000, rate), atol=1e-3
    )


def test_wideband_codebook_preserves_high_band(sample):
    speech, settings = read_audio(sample / "reader" / "0880.wav")[0], (16000, 1600)
    frames = encode_frames(speech, *settings, codebook="wideband-1")
    decoded = decode_frames([*frames, None], *settings, codebook="wideband-1")[: len(speech)]
    assert stoi(speech, decoded, 16000, extended=True) > 0.7
    high_band_magnitudes = [np.abs(np.fft.rfft(x)[len(x) // 4 :]).mean() for x in (speech, decoded)]
    assert 0.4 < high_band_magnitudes[1] / high_band_magnitudes[0] < 2.5


@pytest.mark.parametrize("gain", [0.02, 2])
def test_level_is_preserved_at_low_and_high_gain(speech, gain):
    clip = speech[:20480]
    decoded = decode_frames(encode_frames(gain * clip, 8000), 8000) / gain
    assert decoded.std() == pytest.approx(clip.std(), rel=0.25)
    assert stoi(clip, decoded, 8000, extended=True) > 0.68


def test_silence_maps_to_zero_bytes_and_back():
    assert encode_frames(np.zeros(1280), 8000) == [bytes(12)] * 2
    assert not decode_frames([None, bytes(12), None], 8000).any()


@pytest.mark.parametrize("damage", ["lost", "random", "ones", "zeros"])
def test_damaged_frame_affects_at_most_200_ms_without_burst(frames, decoded, damage):
    rng, damaged_indices = np.random.default_rng(0), range(12, 78, 8)
    damaged = list(frames)
    for index in damaged_indices:
        replacements = {
            "lost": None,
            "random": rng.bytes(16),
            "ones": b"\xff" * 16,
            "zeros": bytes(16),
        }
        damaged[index] = replacements[damage]
    result = decode_frames(damaged, 8000, 1600)
    assert measure_peak_db(result) < measure_peak_db(decoded) + 5
    # Any change shifts the later pitch pulses, which changes a block's level by about 1 dB.
    errors = np.abs(measure_band_levels_db(result) - measure_band_levels_db(decoded)).mean(axis=1)
    unaffected_errors = np.delete(
        errors, [2 * index + block for index in damaged_indices for block in range(-1, 4)]
    )
    assert unaffected_errors.max() < 3 and unaffected_errors.mean() < 0.7


@pytest.mark.parametrize("codebook", ["speech-1", "wideband-1"])
def test_random_frames_decode_below_level_limit(codebook):
    rng = np.random.default_rng(1)
    noise = [rng.bytes(12) for _ in range(150)] + [b"\xff" * 12] * 10
    result = decode_frames(noise, 8000, codebook=codebook)
    assert np.abs(result).max() <= 1 and measure_peak_db(result) < -3


def test_wrong_size_frame_is_treated_as_lost(frames):
    with pytest.warns(UserWarning, match="not of 16 bytes"):
        result = decode_frames([*frames[:9], frames[9][:12]], 8000, 1600)
    np.testing.assert_array_equal(result, decode_frames([*frames[:9], None], 8000, 1600))


@pytest.mark.parametrize("codec_class", [FrameEncoder, FrameDecoder])
def test_invalid_arguments_and_push_after_flush_raise(codec_class, fixed_rate_codebook):
    for settings, message in (
        ({"frame_ms": 50}, "multiple of the codebook's 40 ms"),
        ({"bitrate": 700, "frame_ms": 40}, "at least 800 bit/s"),
        ({"bitrate": 9600}, "bitrate"),
        ({"bit_error_rate": 0.1}, "from 0 to 0.05"),
        ({"bit_error_rate": 0.01, "variable_size": True}, "constant size"),
        ({"codebook": fixed_rate_codebook}, "variable-rate"),
    ):
        with pytest.raises(VQSpeechError, match=message):
            codec_class(8000, **settings)
    flushed = codec_class(8000)
    assert len(flushed.flush()) == len(flushed.flush()) == 0
    with pytest.raises(VQSpeechError, match="flushed"):
        flushed.push(None)


@pytest.mark.parametrize(("rate", "frame_ms"), [(8000, 40), (11025, 40), (16000, 80), (48000, 40)])
def test_frame_calls_equal_streams_after_the_stated_delays(speech, rate, frame_ms):
    settings, samples = (rate, 1600, frame_ms), resample(speech[8000:14400], 8000, rate)
    encoder, decoder = FrameEncoder(*settings), FrameDecoder(*settings)
    assert encoder.frame_samples == decoder.frame_samples == rate * frame_ms // 1000
    frames = list(map(encoder.encode_frame, samples.reshape(-1, encoder.frame_samples)))
    delayed = np.pad(samples, (encoder.delay_samples, 0))
    assert frames + encoder.flush() == encode_frames(delayed, *settings)

    frames[3] = None
    chunks = list(map(decoder.decode_frame, frames))
    assert set(map(len, chunks)) == {decoder.frame_samples}
    expected = np.pad(decode_frames(frames, *settings), (decoder.delay_samples, 0))
    np.testing.assert_array_equal(np.concatenate([*chunks, decoder.flush()]), expected)


def test_encode_frame_averages_channels_and_accepts_integers(speech):
    chunks = (32767 * speech[8000:11200]).astype(np.int16).reshape(-1, 640)
    expected = list(map(FrameEncoder(8000).encode_frame, chunks / 65536))
    stereo = np.stack([chunks, 0 * chunks], axis=2)
    assert list(map(FrameEncoder(8000).encode_frame, stereo)) == expected


def test_frame_calls_reject_other_lengths():
    with pytest.raises(VQSpeechError, match="takes 640 samples, not 641"):
        FrameEncoder(8000).encode_frame(np.zeros(641))
    with pytest.raises(VQSpeechError, match="not an integer number of samples"):
        FrameEncoder(8001).encode_frame(np.zeros(641))
    with pytest.raises(VQSpeechError, match="not an integer number of samples"):
        FrameDecoder(8001).decode_frame(None)


def test_parity_keeps_speech_intelligible_at_1_percent_bit_errors(speech):
    rng, scores = np.random.default_rng(0), []
    for bit_error_rate in 0, 0.01:
        frames = encode_frames(speech, 8000, 1600, bit_error_rate=bit_error_rate)
        bits = np.unpackbits(np.frombuffer(b"".join(frames), np.uint8)).reshape(-1, 128)
        damaged = map(bytes, np.packbits(bits ^ (rng.random(bits.shape) < 0.01), axis=1))
        decoded = decode_frames(damaged, 8000, 1600, bit_error_rate=bit_error_rate)
        scores.append(stoi(speech, decoded, 8000, extended=True))
    assert scores[0] < 0.6 and scores[1] > 0.7


def test_constant_size_bitrate_change_decodes_at_variable_size(speech):
    encoder, frames = FrameEncoder(8000), []
    for index, chunk in enumerate(speech.reshape(-1, 640)):
        encoder.bitrate = (800, 2400, 1600)[index % 3]
        frames.append(encoder.encode_frame(chunk))
        assert len(frames[-1]) == encoder.frame_bytes == encoder.bitrate // 100
    decoded = decode_frames(frames + encoder.flush(), 8000, variable_size=True)
    assert stoi(speech, decoded[encoder.delay_samples :][: len(speech)], 8000, extended=True) > 0.7


def test_invalid_bitrate_changes_raise():
    with pytest.raises(VQSpeechError, match="at least 400 bit/s"):
        FrameEncoder(8000).bitrate = 300
    with pytest.raises(VQSpeechError, match="cannot change"):
        FrameEncoder(8000, bit_error_rate=0.01).bitrate = 1600
