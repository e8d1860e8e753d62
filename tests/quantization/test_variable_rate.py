import numpy as np
import pytest

import vqspeech
from vqspeech.analysis.frontend import analyse_recording
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.quantization.targets import compute_targets
from vqspeech.training.stream_fitting import convert_to_low_rank, extract_entropy_events


def compute_envelope_distortions(quantizer, features, indices):
    """Return each block's weighted Itakura–Saito distortion."""
    values, weights = compute_targets(features)[0]
    decoded = reconstruct_blocks(quantizer.model.envelope.predictor_tables, indices)
    ratios = np.exp(values - decoded.reshape(values.shape))
    return np.sum(weights * np.mean(ratios - np.log(ratios) - 1, axis=2), axis=1)


@pytest.mark.parametrize("max_bytes", [60, 250, 600, 2000])
def test_payload_contains_indices_and_fills_budget(quantizer, features, max_bytes):
    payload, _, envelope, pitch, _ = quantizer.quantize_segment(features, max_bytes)
    assert 0.93 * max_bytes <= len(payload) <= max_bytes
    contents = quantizer.model.read_contents(payload, 200)
    np.testing.assert_array_equal(contents.envelope_indices, envelope.indices)
    np.testing.assert_array_equal(contents.pitch_indices, pitch.indices)
    np.testing.assert_array_equal(contents.levels, features.levels[::4])


def test_enhanced_payload_equals_rewritten_symbols(sample):
    codebook = vqspeech.Codebook.load("wideband-1")
    quantizer, model = codebook.quantizer, codebook.payload_model
    samples = vqspeech.read_audio(sample / "reader" / "0870.wav")[0][8000 : 8000 + 30 * 640]
    features = analyse_recording(samples, codebook.config, 1, **quantizer.analysis_options)
    result = quantizer.quantize_segment(features, 450)
    symbols = model.read_symbols(result.payload, 30)
    streams = [result.envelope, result.pitch, *result.enhancement]
    assert 0.93 * 450 <= len(result.payload) <= 450 and symbols.enhancement_class > 0
    np.testing.assert_equal(symbols.indices, [stream.indices for stream in streams])
    assert model.write_symbols(symbols) == result.payload


def test_distortion_decreases_with_budget(quantizer, features):
    distortions = []
    for max_bytes in (250, 300, 400, 600, 900, 1400, 2000):
        indices = quantizer.quantize_segment(features, max_bytes).envelope.indices
        distortions.append(compute_envelope_distortions(quantizer, features, indices).sum())
    assert (np.divide(distortions[1:], distortions[:-1]) < 0.97).all()


def test_importance_moves_distortion_to_less_important_frames(quantizer, features):
    distortions = []
    for importance in (None, np.repeat(np.float32([0.4, 1.6]), 400)):
        payload = quantizer.encode(features, 600, importance=importance)
        indices = quantizer.model.read_contents(payload, 200).envelope_indices
        by_block = compute_envelope_distortions(quantizer, features, indices)
        distortions.append(by_block.reshape(2, -1).sum(axis=1))
    first_half_ratio, second_half_ratio = distortions[1] / distortions[0]
    assert first_half_ratio > 1.1 and second_half_ratio < 0.9


def test_code_length_matches_floating_point_entropy_model(quantizer, features):
    _, _, *streams, _ = quantizer.quantize_segment(features, 900)
    for model, stream in zip(quantizer.model.streams, streams, strict=True):
        dataset = {
            "indices": stream.indices,
            "conditioning": stream.conditioning,
            "is_segment_start": np.arange(200) == 0,
        }
        low_rank = convert_to_low_rank(model.entropy_model, model.stage_sizes)
        nats = -low_rank.log_likelihoods(*extract_entropy_events(dataset, model.stage_sizes)).sum()
        bits = model.compute_code_lengths(stream.conditioning, stream.indices).sum()
        assert bits == pytest.approx(nats / np.log(2), rel=0.003)


def test_pause_sends_almost_no_stages_and_decodes_to_silence(quantizer, talk):
    features = vqspeech.features(np.pad(talk[:16000], (0, 64000)), 8000)
    payload, _, envelope, *_ = quantizer.quantize_segment(features, 400)
    assert (envelope.indices[60:] >= 0).sum() <= 3
    assert quantizer.model.decode(payload, 250).log_spectra[100:].max() < 0.05


@pytest.mark.parametrize("bitrate", [0, -1, np.inf, np.nan, "600"])
def test_invalid_bitrate_is_rejected(quantizer, features, bitrate):
    with pytest.raises(vqspeech.VQSpeechError, match="bitrate must be"):
        quantizer.quantize_envelope(features, bitrate)
