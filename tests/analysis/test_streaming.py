"""The front end's kernels on a stream of segments."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import vqspeech
from vqspeech.analysis.denoising.stream import create_denoiser_state, denoise_samples
from vqspeech.analysis.feature_buffer import create_feature_buffer
from vqspeech.analysis.frontend import (
    SCALAR_FEATURE_NAMES,
    analyse_segment,
    analyse_signal,
    create_analysis_workspace,
)
from vqspeech.analysis.preprocessing import (
    create_preprocessor,
    create_segment_signal,
    extract_segment,
    push_samples,
    reset_preprocessor,
)
from vqspeech.analysis.tables import get_analysis_tables

CONFIG = replace(vqspeech.load_config("narrowband"), detail_bands=32)
FIELD_NAMES = ("log_spectra", "stft_spectra", *SCALAR_FEATURE_NAMES)
SEGMENT_SAMPLES = 5 * CONFIG.block_samples


class StreamAnalyser:
    """Analyses segments of `SEGMENT_SAMPLES`, each extended backwards by `overlap` samples."""

    def __init__(self, *, overlap=0, reuse_overlap=False, denoise=False, capacity_factor=1):
        self.tables, self.overlap = get_analysis_tables(CONFIG), overlap
        self.reuse_overlap = reuse_overlap
        max_samples = capacity_factor * (overlap + SEGMENT_SAMPLES)
        max_frames = max_samples // CONFIG.frame_samples
        capacity = max_samples + self.tables.look_ahead_samples
        self.state = create_preprocessor(CONFIG, capacity, denoise=denoise)
        self.signal = create_segment_signal(CONFIG, max_samples)
        self.workspace = create_analysis_workspace(CONFIG, max_frames)
        self.features = create_feature_buffer(CONFIG, max_frames, stft_spectra=True)

    def analyse_stream(self, samples, chunk_length=None):
        """Return each field as [segments, frames, ...], for the segments with a full overlap."""
        tables, state, results = self.tables, self.state, []
        look_ahead = tables.look_ahead_samples
        reset_preprocessor(tables, state, 0)
        for end in range(SEGMENT_SAMPLES, len(samples) + 1, SEGMENT_SAMPLES):
            while state.input_count < min(end + look_ahead, len(samples)):
                assert push_samples(state, samples[state.input_count :][:chunk_length]) > 0
            start, next_start = end - SEGMENT_SAMPLES - self.overlap, max(end - self.overlap, 0)
            extract_segment(tables, state, max(start, 0), end, look_ahead, next_start, self.signal)
            count = analyse_signal(
                tables, self.workspace, self.signal, self.reuse_overlap, self.features
            )
            if start >= 0:
                results.append([getattr(self.features, n)[:count].copy() for n in FIELD_NAMES])
        return dict(zip(FIELD_NAMES, map(np.array, zip(*results, strict=True)), strict=True))


@pytest.fixture(scope="module")
def call(talk):
    """Return 8 s of speech with hum and a squelch tone, whose second half has no bass."""
    high_pass = signal.butter(8, 300, "high", fs=8000, output="sos")
    speech = np.concatenate([talk[:24_000], signal.sosfilt(high_pass, talk[24_000:64_000])])
    phases = 2 * np.pi * np.arange(len(speech)) / 8000
    return (speech + 0.005 * (np.sin(50 * phases) + np.sin(88.5 * phases))).astype(np.float32)


@pytest.mark.parametrize("denoise", [False, True])
@pytest.mark.parametrize("overlap", [0, SEGMENT_SAMPLES])
def test_features_are_independent_of_chunks_capacity_and_earlier_streams(call, overlap, denoise):
    options = {"overlap": overlap, "reuse_overlap": True, "denoise": denoise}
    expected = StreamAnalyser(**options).analyse_stream(call)
    assert expected["low_cuts"][0, 0] == 0 < expected["low_cuts"][-1, 0]
    analyser = StreamAnalyser(**options, capacity_factor=7)
    for earlier_length, chunk_length in (SEGMENT_SAMPLES + overlap, 77), (30_000, 5000):
        analyser.analyse_stream(call[-earlier_length:])
        np.testing.assert_equal(analyser.analyse_stream(call, chunk_length), expected)


def test_overlap_keeps_earlier_measurements(call):
    reused, measured = (
        StreamAnalyser(overlap=SEGMENT_SAMPLES, reuse_overlap=each).analyse_stream(call)
        for each in (True, False)
    )
    frame_count = SEGMENT_SAMPLES // CONFIG.frame_samples
    is_same_shelf = np.diff(reused["low_cuts"][:, 0]) == 0
    for name in "power_db", "pitch_hz":
        earlier, later = reused[name][:-1, frame_count:], reused[name][1:, :frame_count]
        np.testing.assert_array_equal(earlier[is_same_shelf], later[is_same_shelf])
    for name in FIELD_NAMES:
        assert np.isclose(reused[name], measured[name], rtol=0.01, atol=0.01).mean() > 0.9


def test_short_segments_match_one_long_segment(talk):
    samples = talk[:32_000]
    streamed = StreamAnalyser().analyse_stream(samples)
    expected = analyse_segment(samples, 0, len(samples), CONFIG)
    for name in "power_db", "pitch_hz":
        assert np.isclose(streamed[name].ravel(), getattr(expected, name), rtol=0.01).mean() > 0.85


def test_denoised_segment_is_aligned_and_previews_its_look_ahead():
    samples = np.random.default_rng(0).normal(0, 0.1, 40_000).astype(np.float32)
    analyser = StreamAnalyser(denoise=True)
    analyser.analyse_stream(samples)
    tables, segment = analyser.tables.denoiser, analyser.signal
    delay, delayed = tables.delay_samples, np.empty_like(samples)
    denoise_samples(tables, create_denoiser_state(tables), samples, delayed)
    assert segment.offset + segment.length == len(samples)
    final, preview = np.split(segment.samples[: segment.length], [-delay])
    np.testing.assert_array_equal(final, delayed[segment.offset + delay :])
    assert np.corrcoef(preview, samples[-delay:])[0, 1] > 0.3


def test_non_finite_samples_give_finite_features(talk):
    samples = talk[:16_000].copy()
    samples[[100, 5000, 9000]] = np.nan, np.inf, -1e30
    for values in StreamAnalyser(denoise=True).analyse_stream(samples).values():
        assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ("default", {"sample_rate": 48000, "frame_ms": 40, "block_frames": 8}),
        ("default", {"sample_rate": 11025, "frame_ms": 5, "block_frames": 1, "window_ms": 60}),
        ("classic", {"sample_rate": 44100, "window_ms": 0}),
        ("classic", {"frame_ms": 5, "window_ms": 5, "order": 48}),
    ],
)
def test_power_and_pitch_are_measured_at_config_limits(base, changes):
    config = replace(vqspeech.load_config(base), preemphasis=0, **changes)
    phases = 2 * np.pi * 210 * np.arange(2 * config.sample_rate + 1) / config.sample_rate
    voice = sum(0.1 * np.sin(k * phases + k * k) / k for k in range(1, 8))
    options = {"equalize": True, "stft_spectra": config.detail_bands > 0, "band_voicing": True}
    features = analyse_segment(voice, 0, len(voice), config, autocorrelations=True, **options)
    assert np.median(features.pitch_hz) == pytest.approx(210, rel=0.005)
    assert np.median(features.power_db) == pytest.approx(10 * np.log10(voice.var()), abs=1)
    assert np.median(features.autocorrelations[:, 0]) == pytest.approx(voice.var(), rel=0.25)
