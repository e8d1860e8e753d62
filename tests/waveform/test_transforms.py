import numpy as np
import pytest

from vqspeech.kernels.matmul import matmul
from vqspeech.waveform.mdct import (
    MdctTables,
    add_unfolded_frame,
    compute_window,
    fold_frame,
    prepare_mdct_tables,
)
from vqspeech.waveform.pitch_prediction import (
    PREDICTED_BINS,
    PREDICTOR_RATE,
    PitchPredictorTables,
    allocate_predictor_state,
    predict_frame,
    prepare_pitch_predictor,
    update_pitch_predictor,
)


def transform_by_definition(samples, hop):
    """Return the MDCT + i × MDST [frames, bins] of each complete frame of `samples`."""
    phases = np.pi / hop * np.outer(np.arange(2 * hop) + 0.5 + hop / 2, np.arange(hop) + 0.5)
    frames = np.lib.stride_tricks.sliding_window_view(samples, 2 * hop)[::hop]
    return np.sqrt(2 / hop) * (frames * compute_window(hop)) @ np.exp(1j * phases)


@pytest.mark.parametrize("hop", [160, 320])
def test_mdct_matches_its_definition_and_cancels_its_aliasing(hop):
    tables = MdctTables.allocate(hop)
    prepare_mdct_tables(tables)
    samples = np.random.default_rng(0).standard_normal(5 * hop, np.float32)
    folded, restored = np.zeros((4, hop), np.float32), np.zeros_like(samples)
    for frame in range(4):
        fold_frame(tables.window, samples[frame * hop :], folded[frame])
    coefficients = matmul(folded, tables.panels)
    np.testing.assert_allclose(coefficients, transform_by_definition(samples, hop).real, atol=1e-4)
    for frame, row in enumerate(matmul(coefficients, tables.panels)):
        add_unfolded_frame(tables.window, row, restored[frame * hop :])
    np.testing.assert_allclose(restored[hop:-hop], samples[hop:-hop], atol=2e-4)


@pytest.mark.parametrize("pitch_hz", [53, 117, 231, 640])
def test_pitch_predictor_continues_a_periodic_signal(pitch_hz):
    tables, state = PitchPredictorTables.allocate(), allocate_predictor_state()
    prepare_pitch_predictor(tables)
    harmonics = np.arange(1, 700 // pitch_hz + 1)
    cycles = np.outer(np.arange(5 * 160) * pitch_hz / PREDICTOR_RATE, harmonics) + harmonics**2 / 7
    *past, expected = transform_by_definition(np.cos(2 * np.pi * cycles).sum(axis=1), 160)
    for frame in past:
        update_pitch_predictor(tables, frame.real.astype(np.float32), state)
    periods = np.full(16, PREDICTOR_RATE / pitch_hz, np.float32)
    cosines, sines = np.zeros((2, PREDICTED_BINS), np.float32)
    predict_frame(tables, periods, state, cosines, sines)
    errors = cosines + 1j * sines - expected[:PREDICTED_BINS]
    assert np.linalg.norm(errors) < 0.15 * np.linalg.norm(expected)
