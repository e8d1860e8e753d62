import numpy as np
import pytest

from vqspeech.payload.enhancement import (
    compute_enhancement_predictor_inputs,
    compute_predicted_spectra,
)
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.payload.transform import get_max_log_spectrum


@pytest.fixture
def base_layer(model, symbols):
    return model.reconstruct_base_layer(symbols.side_info, *symbols.indices[:2])


@pytest.fixture
def prediction(model, base_layer):
    return compute_predicted_spectra(base_layer, model.enhancement.predictor, model.config)


def test_prediction_matches_reference_values(prediction):
    expected = [1.8239, 2.4104, 3.9076, 3.3862, 3.4615, 3.0628]
    np.testing.assert_allclose(prediction[::2, 1, 9], expected, atol=0.01)


def test_harmonic_comb_is_zero_only_in_unvoiced_runs(model, base_layer):
    inputs, _ = compute_enhancement_predictor_inputs(base_layer, model.config)
    combs = inputs[:, -4 - model.config.detail_bands : -4].reshape(len(base_layer), -1)
    np.testing.assert_array_equal(combs.any(axis=1), base_layer.voicing_modes < 2)


def test_streams_add_residuals_to_their_own_half_of_prediction(
    model, symbols, base_layer, prediction
):
    indices = symbols.indices[2:]
    residuals = [
        reconstruct_blocks(stream.predictor_tables, stream_indices).reshape(12, 4, -1)
        for stream, stream_indices in zip(model.enhancement.streams, indices, strict=True)
    ]
    expected = prediction + np.concatenate(residuals, axis=2)
    spectra = model.add_band_spectra(base_layer, indices).stft_spectra
    spectra = spectra.reshape(prediction.shape)
    np.testing.assert_allclose(
        spectra, np.clip(expected, 0, get_max_log_spectrum(model.config)), atol=1e-5
    )
    is_empty = indices[0][:, 0] < 0
    np.testing.assert_array_equal((spectra == prediction).all(axis=(1, 2)), is_empty)
