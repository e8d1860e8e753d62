from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech.analysis.feature_buffer import convert_to_feature_buffer
from vqspeech.analysis.frontend import analyse_recording
from vqspeech.config import load_config
from vqspeech.mce.distortion_names import DISTORTION_NAMES
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.quantization.frame_search import create_frame_search, load_frame, search_frame
from vqspeech.quantization.segment import NO_FIT, encode_segment
from vqspeech.quantization.tables import create_quantizer_workspace
from vqspeech.quantization.targets import compute_targets

NO_IMPORTANCE = np.empty(0, np.float32)


@pytest.fixture(scope="module")
def wideband():
    return vqspeech.Codebook.load("wideband-1").quantizer


@pytest.fixture(scope="module")
def wideband_features(wideband, sample):
    """The features of 40 blocks of speech."""
    samples = vqspeech.read_audio(sample / "reader" / "0870.wav")[0][8000 : 8000 + 40 * 640]
    return analyse_recording(samples, wideband.config, 1, **wideband.analysis_options)


def run_kernel(quantizer, workspace, features, start, end, max_bytes, quality=0):
    """Return the payload of frames `start` to `end`, or None. A `quality` of None makes a frame."""
    arguments = quantizer.tables, quantizer.model.tables, workspace
    buffer, payload = convert_to_feature_buffer(features), np.full(max_bytes, 0xAA, np.uint8)
    if quality is None:
        load_frame(*arguments, buffer, start, (end - start) // quantizer.config.block_frames, 31)
        search_frame(
            *arguments, create_frame_search(workspace, max_bytes, is_realtime=False), payload
        )
        return payload.tobytes()
    size = encode_segment(
        *arguments, buffer, start, end - start, False, quality, NO_IMPORTANCE, payload
    )
    return None if size == NO_FIT else payload[:size].tobytes()


def test_results_do_not_depend_on_earlier_use_of_workspace(wideband, wideband_features):
    jobs = [(0, 160, 500), (16, 24, 12, None), (0, 160, 900, 4), (40, 60, 40), (8, 12, 200, None)]
    jobs += [(0, 160, 70), (80, 160, 400, 10)]
    shared = create_quantizer_workspace(wideband, 60)
    invalid = replace(wideband_features, log_spectra=wideband_features.log_spectra * np.nan)
    for job in jobs:
        expected = run_kernel(
            wideband, create_quantizer_workspace(wideband, 40), wideband_features, *job
        )
        assert expected and run_kernel(wideband, shared, wideband_features, *job) == expected
        run_kernel(wideband, shared, invalid, *job)


def test_rows_outside_segment_are_not_read(wideband, wideband_features):
    workspace = create_quantizer_workspace(wideband, 20)
    payload = run_kernel(wideband, workspace, wideband_features, 40, 120, 200)
    assert payload == wideband.encode(wideband_features[40:120], 200)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("name", ["log_spectra", "stft_spectra", "pitch_hz", "voicing"])
def test_non_finite_features_give_valid_payload(wideband, wideband_features, name, value):
    array = getattr(wideband_features, name).copy()
    array[50::7] = value
    payload = wideband.encode(replace(wideband_features, **{name: array}), 400)
    assert payload is None or len(payload) <= 400


@pytest.mark.parametrize("block_count", [1, 2, 5, 40])
def test_payload_fits_every_budget(wideband, wideband_features, block_count):
    workspace = create_quantizer_workspace(wideband, block_count)
    for max_bytes in (*range(8), *range(8, 20 * block_count, 3 * block_count)):
        payload = run_kernel(wideband, workspace, wideband_features, 0, 4 * block_count, max_bytes)
        if payload is None:
            assert max_bytes < 3 + block_count / 4
        elif max_bytes > 8:
            assert 0.8 * max_bytes <= len(payload) <= max_bytes


@pytest.mark.parametrize("block_count", [5, 10])
def test_pitch_jump_at_end_of_short_segment_is_coded(quantizer, features, block_count):
    start = 4 * int(np.argmax(features.voiced.reshape(-1, 4).all(axis=1)))
    segment = features[start : start + 4 * block_count]
    voiced = np.zeros(len(segment), bool)
    voiced[:4] = voiced[-4:] = True
    pitch_hz = np.where(np.arange(len(segment)) < 8, 90, 300).astype(np.float32)
    segment = replace(segment, voiced=voiced, voicing=voiced * np.float32(0.8), pitch_hz=pitch_hz)
    indices = quantizer.quantize_segment(segment, 5 * block_count).pitch.indices
    decoded = reconstruct_blocks(quantizer.pitch.model.predictor_tables, indices)
    errors = decoded.ravel() - compute_targets(segment)[1].values.ravel()
    assert np.abs(errors[voiced]).max() < 0.15


@pytest.mark.parametrize("distortion", DISTORTION_NAMES)
@pytest.mark.parametrize("order", [10, 11])
def test_fixed_rate_search_selects_minimum_distortion(talk, distortion, order):
    """The reference is the numpy definition of each measure, in float64."""
    config = replace(load_config("classic"), order=order)
    features = vqspeech.features(talk[:24000], 8000, config=config)
    frames = features.normalized_warped_autocorrelations
    codebook = vqspeech.Codebook.from_centroids(frames[::9][:31], config, distortion=distortion)
    measure, (reflections, log_gains) = codebook.quantizer.measure, codebook.codewords()
    multipliers = measure.compute_multipliers(reflections[:, 0], log_gains[:, 0])
    scores = measure.compute_rows(frames) @ multipliers.T
    payload = codebook.quantizer.encode(features, 1000)
    indices = codebook.payload_model.read_contents(payload, len(features)).envelope_indices
    np.testing.assert_array_equal(indices, codebook.quantize(features))
    np.testing.assert_allclose(
        np.take_along_axis(scores, indices, 1)[:, 0], scores.min(axis=1), rtol=1e-4, atol=1e-4
    )


def test_enhancement_layer_is_omitted_below_detail_min_bitrate(sample):
    released = vqspeech.Codebook.load("wideband-1")
    codebook = replace(released, config=replace(released.config, detail_min_bitrate=2000))
    samples = vqspeech.read_audio(sample / "reader" / "0870.wav")[0][:48000]

    def encode(source, bitrate):
        return vqspeech.encode(samples, 16000, bitrate=bitrate, codebook=source, denoise=False)

    assert encode(codebook, 2200) == encode(released, 2200)
    assert encode(codebook, 1800) != encode(released, 1800)
    features = analyse_recording(samples, codebook.config, 1, stft_spectra=True)
    payload = codebook.quantizer.encode(features, 3 * 1800 // 8)
    assert codebook.payload_model.read_symbols(payload, 75).enhancement_class == 0
