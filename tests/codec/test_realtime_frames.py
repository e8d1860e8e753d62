"""Bare frames of `realtime-1`, which carry the predictor's state."""

import numpy as np
import pytest
from pystoi import stoi
from scipy.signal import correlate

from vqspeech import Codebook, FrameDecoder, FrameEncoder, decode, encode
from vqspeech.audio import read_audio, resample
from vqspeech.payload.coding import read_frame
from vqspeech.payload.symbols import SymbolBuffer
from vqspeech.payload.tables import PayloadWorkspace

RATE, FRAME_SAMPLES = 16000, 640
OPTIONS = {"bitrate": 1000, "frame_ms": 40, "codebook": "realtime-1", "variable_size": True}


def encode_frames(samples, **options):
    encoder = FrameEncoder(RATE, **OPTIONS | options)
    return encoder.push(samples) + encoder.flush()


def decode_frames(frames, **options):
    decoder = FrameDecoder(RATE, **OPTIONS | options)
    return np.concatenate([*map(decoder.push, frames), decoder.flush()])


def compute_estoi(samples, decoded):
    return stoi(samples, decoded[: len(samples)], RATE, extended=True)


def measure_levels_db(samples):
    return 10 * np.log10(np.square(samples.reshape(-1, FRAME_SAMPLES)).mean(axis=1) + 1e-7)


def measure_bitrate(frames):
    return 8 * sum(map(len, frames)) * RATE / (FRAME_SAMPLES * len(frames))


@pytest.fixture(scope="module")
def speech(sample):
    clips = [read_audio(sample / "reader" / f"{name}.wav")[0] for name in ("0870", "0880")]
    return np.concatenate(clips)[: 250 * FRAME_SAMPLES]


@pytest.fixture(scope="module")
def frames(speech):
    return encode_frames(speech)


@pytest.fixture(scope="module")
def decoded(frames):
    return decode_frames(frames)


@pytest.mark.parametrize(("rate", "expected_ms"), [(16000, 95), (48000, 100), (8000, 100)])
def test_output_is_late_by_the_stated_delays(speech, rate, expected_ms):
    encoder, decoder = FrameEncoder(rate, **OPTIONS), FrameDecoder(rate, **OPTIONS)
    delay = encoder.delay_samples + decoder.delay_samples
    assert delay + encoder.frame_samples == expected_ms * rate // 1000
    chunks = resample(speech[: 4 * RATE], RATE, rate).reshape(-1, encoder.frame_samples)
    output = np.stack([decoder.decode_frame(encoder.encode_frame(chunk)) for chunk in chunks])
    envelopes = [np.abs(x).reshape(-1, rate // 1000).mean(axis=1) ** 0.5 for x in (output, chunks)]
    correlations = correlate(*(envelope - envelope.mean() for envelope in envelopes))
    # The pitch pulses are not aligned with the source's, so they are smoothed out.
    correlations = np.convolve(correlations, np.hanning(31), "same")
    lag_ms = correlations.argmax() - len(envelopes[0]) + 1
    assert lag_ms == pytest.approx(1000 * delay / rate, abs=3)


def test_variable_size_matches_a_file_of_700_bit_per_second(speech, frames, decoded):
    assert 900 < measure_bitrate(frames) < 1030 and len(set(map(len, frames))) > 5
    file_output, _ = decode(encode(speech, RATE, bitrate=700, codebook="wideband-1"))
    assert compute_estoi(speech, decoded) > compute_estoi(speech, file_output) - 0.01


@pytest.mark.parametrize("frame_ms", [40, 80, 400])
def test_constant_size_outscores_independent_frames(speech, frame_ms):
    scores = []
    for codebook in "realtime-1", "wideband-1":
        options = {"codebook": codebook, "frame_ms": frame_ms, "variable_size": False}
        frames = encode_frames(speech[: 4 * RATE], **options)
        assert set(map(len, frames)) == {frame_ms // 8}
        scores.append(compute_estoi(speech[: 4 * RATE], decode_frames(frames, **options)))
    assert scores[0] > scores[1] + (0.02 if frame_ms < 400 else -0.03)


def test_bitrate_changes_at_any_frame(speech):
    encoder, frames = FrameEncoder(RATE, **OPTIONS), []
    for encoder.bitrate, chunks in zip(
        (2000, 600), speech.reshape(2, -1, FRAME_SAMPLES), strict=True
    ):
        frames += map(encoder.encode_frame, chunks)
        assert measure_bitrate(frames[-len(chunks) :]) == pytest.approx(encoder.bitrate, rel=0.15)
    output = decode_frames(frames + encoder.flush())[encoder.delay_samples :]
    assert compute_estoi(speech, output) > 0.7


def test_each_frame_parses_alone(frames):
    tables = Codebook.load("realtime-1").payload_model.tables
    workspace, symbols = PayloadWorkspace.allocate(tables), SymbolBuffer.allocate(1)

    def read_indices(frame):
        read_frame(tables, frame, 1, workspace, symbols)
        return symbols.indices.tolist()

    assert list(map(read_indices, frames)) == list(map(read_indices, frames[::-1]))[::-1]


@pytest.mark.parametrize("gap_length", [1, 5])
def test_decoder_recovers_within_200_ms_of_a_gap(frames, decoded, gap_length):
    offsets = np.arange(len(frames)) % 23 - 10
    is_lost = (offsets >= 0) & (offsets < gap_length)
    output = decode_frames([None if lost else x for x, lost in zip(frames, is_lost, strict=True)])
    errors = np.abs(measure_levels_db(output) - measure_levels_db(decoded))
    assert errors[(offsets < -1) | (offsets >= gap_length + 5)].mean() < 1.5
    assert measure_levels_db(output).max() < measure_levels_db(decoded).max() + 4


@pytest.mark.parametrize("frame_ms", [40, 80, 400])
def test_every_loss_pattern_keeps_the_length_and_the_alignment(speech, frame_ms):
    frames = encode_frames(speech[: 4 * RATE], frame_ms=frame_ms)
    expected = decode_frames(frames, frame_ms=frame_ms)
    for lost in {0}, {0, 1, 3}, {2, 4, 5}, {len(frames) - 1}:
        received = [None if index in lost else frame for index, frame in enumerate(frames)]
        output = decode_frames(received, frame_ms=frame_ms)
        assert len(output) == len(expected)
        errors = measure_levels_db(output) - measure_levels_db(expected)
        assert np.median(np.abs(errors[-30:-10])) < 1.5


def test_end_of_a_gap_is_interpolated_towards_the_next_frame(frames, decoded):
    """A lost onset, concealed from the preceding pause alone, would stay quiet."""
    levels = measure_levels_db(decoded)
    gains = []
    for index in 5 + np.argsort(levels[6:-4] - levels[4:-6])[-8:]:
        next_frames = frames[index + 1], None
        outputs = [decode_frames([*frames[:index], None, each]) for each in next_frames]
        interpolated, extrapolated = (measure_levels_db(each)[index] for each in outputs)
        gains.append(interpolated - extrapolated)
    assert np.mean(gains) > 2


def test_losing_the_end_of_a_word_does_not_fill_the_pause(speech):
    start = FRAME_SAMPLES * int(measure_levels_db(speech).argmax())
    noise = 1e-5 * np.random.default_rng(0).standard_normal(RATE)
    frames = encode_frames(np.concatenate([speech[: start + FRAME_SAMPLES], noise]))
    frames[-25:-23] = None, None
    assert measure_levels_db(decode_frames(frames))[-17:].max() < -55


def test_late_receiver_has_the_level_within_half_a_second(frames, decoded):
    for start in 40, 77, 121:
        errors = (
            measure_levels_db(decode_frames(frames[start:])) - measure_levels_db(decoded)[start:]
        )
        assert np.abs(errors[13:]).mean() < 1.5


def test_long_gap_fades_out(frames, decoded):
    end = int(measure_levels_db(decoded).argmax())
    levels_db = measure_levels_db(decode_frames([*frames[:end], *[None] * 50]))
    assert levels_db[-30:].max() < levels_db.max() - 20


def test_silence_takes_one_zero_byte_per_frame():
    assert encode_frames(np.zeros(3 * FRAME_SAMPLES)) == [b"\0"] * 3
    assert not decode_frames([None, b"\0", None]).any()


@pytest.mark.parametrize("gain", [0.02, 2])
def test_level_is_preserved_at_low_and_high_gain(speech, gain):
    clip = speech[: 3 * RATE]
    output = decode_frames(encode_frames(gain * clip)) / gain
    assert output.std() == pytest.approx(clip.std(), rel=0.25) and compute_estoi(clip, output) > 0.7


def test_random_frames_decode_below_level_limit():
    rng = np.random.default_rng(1)
    output = decode_frames([rng.bytes(rng.integers(1, 25)) for _ in range(300)])
    assert np.abs(output).max() <= 1 and measure_levels_db(output).max() < -3


@pytest.mark.parametrize("frame", [b"", bytes(25)])
def test_frame_of_invalid_length_is_treated_as_lost(frames, frame):
    with pytest.warns(UserWarning, match="not of 1 to 24 bytes"):
        output = decode_frames([*frames[:20], frame])
    np.testing.assert_array_equal(output, decode_frames([*frames[:20], None]))


def test_codebook_also_codes_files(speech):
    output, _ = decode(encode(speech, RATE, bitrate=800, codebook="realtime-1"))
    assert len(output) == len(speech) and compute_estoi(speech, output) > 0.65
