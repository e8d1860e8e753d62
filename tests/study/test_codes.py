"""The tokens of tokens-1: their stability, their nesting, crops and batches."""

from pathlib import Path

import numpy as np
import pytest
from pystoi import stoi

import vqspeech
from vqspeech import (
    Codebook,
    Tokens,
    VQSpeechError,
    detokenize,
    detokenize_batch,
    tokenize,
    tokenize_batch,
)
from vqspeech.quantization.memoryless import measure_level_db

RATE, FRAME_SAMPLES, MAX_DEPTH, SIZE = 16000, 640, 8, 1024


@pytest.fixture(scope="module")
def samples(sentence):
    return sentence[0]


@pytest.fixture(scope="module")
def codes(samples):
    return compute_codes(samples)


def compute_codes(samples, **options):
    return tokenize(samples, RATE, codebook="tokens-1", **options).to_codes()


def decode_codes(codes):
    return detokenize(Tokens.from_codes(codes))[0]


def compute_power_db(samples):
    return 10 * np.log10(np.mean(np.square(samples, dtype=np.float64)) + 1e-20)


def test_bundled_codebook_has_the_config_of_its_recipe():
    recipe = vqspeech.load_config(Path(__file__).parents[2] / "configs" / "tokens.toml")
    assert Codebook.load("tokens-1").config == recipe


@pytest.mark.parametrize(("gain_db", "dither"), [(0, 0.5), (-1, 0), (-1, 0.5), (6, 0), (-20, 0)])
def test_first_stage_survives_gain_and_dither(samples, codes, gain_db, dither):
    noise = np.random.default_rng(0).uniform(-dither, dither, len(samples)) / 32768
    changed = compute_codes(samples * 10 ** (gain_db / 20) + noise)
    assert np.mean(changed[0] == codes[0]) >= 0.9


def test_smaller_depth_is_a_prefix_and_each_decodes_better(samples, codes):
    assert codes.shape == (MAX_DEPTH, -(-len(samples) // FRAME_SAMPLES))
    assert codes.dtype == np.int64 and codes.min() >= 0 and codes.max() < SIZE
    for depth in range(1, MAX_DEPTH + 1):
        np.testing.assert_array_equal(compute_codes(samples, depth=depth), codes[:depth])
    outputs = (decode_codes(codes[:depth])[: len(samples)] for depth in (1, 2, 4, 8))
    scores = [stoi(samples, output, RATE, extended=True) for output in outputs]
    assert scores == sorted(scores) and scores[-1] > 0.75


@pytest.mark.parametrize("start", [1, 17, 33])
def test_crop_decodes_like_the_same_frames_of_the_recording(codes, start):
    def compute_spectrogram_db(samples):
        frames = samples.reshape(-1, FRAME_SAMPLES) * np.hanning(FRAME_SAMPLES)
        powers = np.square(np.abs(np.fft.rfft(frames)))[:, :-1]
        return 10 * np.log10(powers.reshape(len(frames), 8, -1).sum(axis=2) + 1e-4)

    expected = compute_spectrogram_db(decode_codes(codes))[start : start + 30]
    actual = compute_spectrogram_db(decode_codes(codes[:, start : start + 30]))
    # The harmonics' phase and the noise depend on the position, so only the spectra can match.
    assert np.abs(actual - expected).mean() < 1.5


def test_tokens_can_be_sliced_and_joined_anywhere(samples):
    tokens = tokenize(samples, RATE, codebook="tokens-1", depth=4)
    assert Tokens.join([tokens[:13], tokens[13:]]) == tokens
    assert tokens.with_array(tokens.to_array()[5:20]) == tokens[5:20]
    assert len(detokenize(tokens[5:6])[0]) == FRAME_SAMPLES


@pytest.mark.parametrize("gain_db", [-20, -7, 4])
def test_tokens_keep_the_level_and_codes_decode_at_one_level(samples, codes, gain_db):
    scaled = samples * 10 ** (gain_db / 20)
    tokens = tokenize(scaled, RATE, codebook="tokens-1")
    assert compute_power_db(detokenize(tokens)[0]) == pytest.approx(compute_power_db(scaled), abs=3)
    expected_db = compute_power_db(decode_codes(codes))
    assert compute_power_db(decode_codes(tokens.to_codes())) == pytest.approx(expected_db, abs=0.1)


def test_level_ignores_a_pause_a_click_and_an_offset(samples):
    changed = np.concatenate([samples, np.zeros(60 * RATE, np.float32)]) + 0.1
    changed[-RATE : -RATE + 50] = 1
    assert measure_level_db(changed, RATE) == pytest.approx(
        measure_level_db(samples, RATE), abs=0.1
    )


def test_silence_has_one_unvoiced_frame_repeated_and_decodes_inaudibly():
    codes = compute_codes(np.zeros(RATE, np.float32))
    assert not codes[1].any() and (codes[:6] == codes[:6, :1]).all()
    assert compute_power_db(decode_codes(codes)) < -75


@pytest.mark.parametrize("sample_count", [0, 1, 640, 641])
def test_short_recording_keeps_its_length(samples, sample_count):
    tokens = tokenize(samples[RATE:][:sample_count], RATE, codebook="tokens-1", denoise=False)
    assert len(detokenize(tokens)[0]) == sample_count
    assert len(decode_codes(tokens.to_codes())) == len(tokens) * FRAME_SAMPLES


def test_random_codes_decode_to_finite_samples():
    output = decode_codes(np.random.default_rng(0).integers(SIZE, size=(MAX_DEPTH, 300)))
    assert np.isfinite(output).all() and output.any()


def test_codebook_also_encodes_files(samples):
    options = {"codebook": "tokens-1", "bitrate": 1200}
    output, _ = vqspeech.decode(vqspeech.encode(samples, RATE, **options))
    np.testing.assert_array_equal(output, detokenize(tokenize(samples, RATE, **options))[0])
    assert stoi(samples, output, RATE, extended=True) > 0.65


def test_batch_matches_single_recordings_in_every_input_form(samples):
    recordings = [samples[:20_000], samples[:0], samples[8000:17_000]]
    lengths = [len(each) for each in recordings]
    batch = tokenize_batch(recordings, RATE, depth=4, threads=1)
    assert batch.codes.shape == (3, 4, 32) and batch.lengths.tolist() == [32, 0, 15]
    for codes, mask, recording in zip(batch.codes, batch.mask, recordings, strict=True):
        np.testing.assert_array_equal(codes[:, mask], compute_codes(recording, depth=4))
        assert not codes[:, ~mask].any()
    padded = np.array(
        [np.pad(each, (0, 20_000 - len(each)), constant_values=1) for each in recordings]
    )
    for array in padded, padded[:, None]:
        actual = tokenize_batch(array, RATE, lengths=lengths, depth=4, threads=2)
        np.testing.assert_equal(tuple(actual), tuple(batch))


def test_batch_decodes_each_item_without_reading_its_padding(codes):
    batch = np.stack([codes[:, :30], codes[:, 30:60]])
    batch[1, :, 12:] = -100
    output, rate = detokenize_batch(batch, [30, 12])
    assert (output.shape, rate) == ((2, 30 * FRAME_SAMPLES), RATE)
    np.testing.assert_array_equal(output[0], decode_codes(codes[:, :30]))
    expected = np.pad(decode_codes(codes[:, 30:42]), (0, 18 * FRAME_SAMPLES))
    np.testing.assert_array_equal(output[1], expected)


def test_empty_batch_has_empty_results():
    batch = tokenize_batch([], RATE)
    assert batch.codes.shape == (0, MAX_DEPTH, 0)
    assert detokenize_batch(*batch)[0].shape == (0, 0)


def test_invalid_input_raises_a_specific_error(samples, codes):
    short, batch = samples[:8000], codes[None]
    for invalid_call, pattern in [
        (lambda: compute_codes(short, depth=9), "from 1 to 8"),
        (lambda: compute_codes(short, depth=np.array(9)), "from 1 to 8"),
        (lambda: compute_codes(short, depth=(2, 1, 1)), "one number as `depth=`"),
        (lambda: compute_codes(short, bitrate=800), "one number as `depth=`"),
        (lambda: tokenize(short, RATE, depth=2).to_codes(), "prediction = false"),
        (lambda: tokenize_batch([short], RATE, codebook="default"), "prediction = false"),
        (lambda: tokenize_batch(short, RATE), r"\(batch, samples\)"),
        (lambda: tokenize_batch(np.zeros((8000, 2)), RATE), r"\(batch, samples\)"),
        (lambda: tokenize_batch(np.zeros((3, 8000, 2)), RATE), r"samples\), not \(3, 8000, 2\)"),
        (lambda: tokenize_batch([short, short + np.nan], RATE), "item 1 of the batch: .*NaN"),
        (lambda: tokenize_batch([short], RATE, lengths=[8001]), r"lengths\[0\]"),
        (lambda: tokenize_batch([short], RATE, lengths=[1, 2]), "one value for each"),
        (lambda: Tokens.from_codes(codes.T), "1 to 8 codebooks"),
        (lambda: Tokens.from_codes(codes / 2), "must hold integers"),
        (lambda: detokenize_batch(codes), r"\(batch, codebooks, frames\)"),
        (lambda: detokenize_batch([codes, codes[:, 1:]]), "pad the items to one length"),
        (lambda: detokenize_batch(tokenize_batch([], RATE)), "`codes` and `lengths`"),
        (lambda: detokenize_batch(batch, [-1]), r"lengths\[0\]"),
        (lambda: detokenize_batch(batch * 0 + 2**32), r"item 0 .* codes\[0, 0\] is 4294967296"),
    ]:
        with pytest.raises(VQSpeechError, match=pattern):
            invalid_call()
