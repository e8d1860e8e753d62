from dataclasses import replace

import numpy as np
import pytest
from pystoi import stoi

import vqspeech
from vqspeech import Tokens, VQSpeechError, detokenize, tokenize


@pytest.fixture(scope="module")
def tokens(talk):
    return tokenize(talk[:24_001], 8000, bitrate=800)


def assert_detokenize_matches_decode(samples, rate, **options):
    codebook = options.get("codebook")
    detokenized, detokenized_rate = detokenize(
        tokenize(samples, rate, **options), codebook=codebook
    )
    data = vqspeech.encode(samples, rate, **options)
    decoded, decoded_rate = vqspeech.decode(data, codebook=codebook)
    assert detokenized_rate == decoded_rate
    np.testing.assert_array_equal(detokenized, decoded)


@pytest.mark.parametrize(
    "options",
    [
        {"bitrate": 300},
        {"bitrate": 2400},
        {"bitrate": 3000, "codebook": "wideband-1"},
        {"max_bytes": 250},
        {"quality": 6},
    ],
)
def test_wideband_detokenize_matches_decode(sentence, options):
    assert_detokenize_matches_decode(*sentence, **options)


def test_tokens_use_the_bits_of_the_waveform_layer(sentence):
    low, high, highest = (tokenize(*sentence, bitrate=rate) for rate in (2400, 4800, 9000))
    assert (high.to_array() >= 0).sum() > 1.3 * (low.to_array() >= 0).sum()
    assert highest == high
    scores = [stoi(sentence[0], *detokenize(tokens), extended=True) for tokens in (low, high)]
    assert scores[1] > scores[0]


@pytest.mark.slow
def test_detokenize_matches_decode_across_segments_silence_and_low_cut(talk, fixed_rate_codebook):
    high_passed = np.diff(talk[:80_000], 2)
    samples = np.concatenate([talk[:50_000], np.zeros(120_000, np.float32), high_passed])
    assert tokenize(samples, 8000).starts.sum() > 2
    assert tokenize(samples, 8000).low_cuts.any()
    assert_detokenize_matches_decode(samples, 8000, bitrate=600)
    assert_detokenize_matches_decode(samples, 8000, codebook=fixed_rate_codebook)


@pytest.mark.parametrize("sample_count", [0, 1, 320, 321])
def test_short_recordings_keep_their_length(talk, sample_count):
    assert_detokenize_matches_decode(talk[8000 : 8000 + sample_count], 8000)
    assert len(detokenize(tokenize(talk[:sample_count], 8000, depth=2))[0]) == sample_count


def test_fixed_depth_sends_every_stage_and_quality_increases_with_depth(sentence):
    samples, rate = sentence
    scores = []
    for depth in 1, 4, (12, 3, 4, 4):
        tokens = tokenize(samples, rate, depth=depth)
        array = tokens.to_array()
        assert array.min() >= 0
        assert (array < tokens.vocabulary()).all()
        assert array.shape[1] == len(tokens.columns)
        scores.append(stoi(samples, detokenize(tokens)[0], rate, extended=True))
    assert scores[0] > 0.5 and np.diff(scores).min() > 0.01
    assert tokens.high_detail.shape == (len(tokens), 4)


def test_random_valid_symbols_decode_to_finite_samples(sentence):
    template = tokenize(*sentence, depth=(3, 2, 2, 2))
    array = np.random.default_rng(0).integers(
        template.vocabulary(), size=(50, len(template.columns))
    )
    samples, rate = detokenize(template.with_array(array))
    assert len(samples) == 2 * rate
    assert np.isfinite(samples).all()
    assert samples.any()


def test_tokens_round_trip_through_array_file_and_slices(tokens, tmp_path):
    assert tokens.with_array(tokens.to_array().astype(np.int16)) == tokens
    np.savez(tmp_path / "tokens.npz", **vars(tokens))
    assert Tokens(**np.load(tmp_path / "tokens.npz")) == tokens
    joined = Tokens.join([tokens[:40], tokens[:10]])
    assert np.flatnonzero(joined.starts).tolist() == [0, 40]
    assert len(detokenize(joined)[0]) == 320 * len(joined)


def test_cropped_array_is_rejected_like_a_slice(tokens):
    cropped = tokens.with_array(tokens.to_array()[40:70])
    assert cropped == tokens[40:70]
    with pytest.raises(VQSpeechError, match="begin within a segment"):
        detokenize(cropped)
    joined = Tokens.join([tokens[:40], tokens[:30]])
    assert joined.with_array(joined.to_array()[40:]) == tokens[:30]


def test_generated_array_starts_a_segment_with_a_warning(tokens):
    array = np.zeros((5, len(tokens.columns)), int)
    with pytest.warns(UserWarning, match="is taken as 1"):
        assert tokens.with_array(array).starts.tolist() == [1, 0, 0, 0, 0]


def test_array_of_another_sample_rate_raises(talk, sentence):
    narrowband, wideband = tokenize(talk[:24_000], 8000, depth=4), tokenize(*sentence, depth=4)
    for template, other, rate in ((wideband, narrowband, 8000), (narrowband, wideband, 16000)):
        with pytest.raises(VQSpeechError, match=f"another codebook, one for {rate} Hz"):
            template.with_array(other.to_array())
        assert template.with_array(template.to_array()) == template
        random_array = np.random.default_rng(0).integers(256, size=(250, len(template.columns)))
        random_array[:, 0] = 1
        assert len(template.with_array(random_array)) == 250


@pytest.mark.slow
def test_fixed_rate_tokens_can_be_sliced_at_any_block(talk, fixed_rate_codebook):
    tokens = tokenize(talk[:16_000], 8000, codebook=fixed_rate_codebook)
    full_output, tail_output = (
        detokenize(t, codebook=fixed_rate_codebook)[0] for t in (tokens, tokens[30:])
    )
    assert stoi(full_output[30 * 160 :], tail_output, 8000) > 0.85


@pytest.mark.parametrize(
    ("name", "index", "value", "pattern"),
    [
        ("envelope", (3, 0), 512, r"envelope\[3, 0\] is 512, which is out of range"),
        ("envelope", (3, 0), 2**40, "out of range"),
        ("pitch", (0, 0), -2, "out of range"),
        ("levels", 7, -1, r"levels\[7\] is -1"),
        ("low_cuts", 0, 8, "from 0 to 7"),
        ("envelope", (2, slice(0, 2)), (-1, 0), "follows a stage that is not sent"),
    ],
)
def test_out_of_range_symbol_is_named_in_error(tokens, name, index, value, pattern):
    symbols = getattr(tokens, name).astype(np.int64)
    symbols[index] = value
    with pytest.raises(VQSpeechError, match=pattern):
        detokenize(replace(tokens, **{name: symbols}))


@pytest.mark.slow
def test_invalid_input_raises_a_specific_error(tokens, talk, fixed_rate_codebook):
    fixed_rate_tokens = tokenize(talk[:8000], 8000, codebook=fixed_rate_codebook)
    for invalid_call, pattern in [
        (lambda: detokenize(fixed_rate_tokens), "another codebook"),
        (lambda: detokenize(tokens, codebook=fixed_rate_codebook), "another codebook"),
        (lambda: detokenize(tokens.to_array()), "with_array"),
        (lambda: detokenize(replace(tokens, pitch=tokens.pitch[1:])), "tokens.pitch has shape"),
        (lambda: tokens.with_array(tokens.to_array() / 2), "must hold integers"),
        (lambda: tokens.with_array(tokens.envelope), "must be blocks ×"),
        (lambda: detokenize(tokens[5:]), "begin within a segment"),
        (lambda: Tokens.join([tokens, tokens[5:]]), "begin within a segment"),
        (lambda: Tokens.join([tokens, fixed_rate_tokens]), "one codebook"),
        (lambda: tokenize(talk, 8000, depth=2, bitrate=600), "combined with bitrate"),
        (lambda: tokenize(talk, 8000, depth=99), "depth of the envelope"),
        (lambda: tokenize(talk, 8000, depth=1, codebook=fixed_rate_codebook), "one depth already"),
    ]:
        with pytest.raises(VQSpeechError, match=pattern):
            invalid_call()
