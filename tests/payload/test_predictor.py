from dataclasses import replace

import numpy as np
import pytest

from vqspeech.kernels.nn import Network
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.payload.transform import (
    get_max_log_spectrum,
    inverse_transform_envelope,
    transform_envelope,
)


@pytest.mark.parametrize(
    ("number", "column", "expected"),
    [
        (0, 7, [0.7951, 0.6814, 2.1293, 1.38, 1.3599, 1.3884]),
        (1, 1, [0.3983, 0.5747, 0.109, -0.5673, 0.6895, -0.6684]),
    ],
    ids=["envelope", "pitch"],
)
def test_reconstruction_matches_reference_values(model, symbols, number, column, expected):
    values = reconstruct_blocks(model.streams[number].predictor_tables, symbols.indices[number])
    np.testing.assert_allclose(values[::2, column], expected, atol=1e-3)


def test_zero_predictor_gives_sum_of_all_pole_spectra(model, symbols):
    stream = replace(
        model.envelope, predictor=Network.create_zeroed(model.envelope.predictor.widths)
    )
    indices, band_count = symbols.indices[0][4:5], stream.shape.band_count
    expected = np.zeros((stream.shape.frame_count, band_count))
    for stage, index in zip(stream.stages, indices[indices >= 0], strict=False):
        for frame, reflections in enumerate(stage.reflections[index].astype(float)):
            polynomial = np.ones(1)
            for reflection in reflections:
                polynomial = np.append(polynomial, 0) + reflection * np.append(0, polynomial[::-1])
            response = np.fft.rfft(polynomial, 4 * band_count)[1::2]
            expected[frame] += float(stage.log_gains[index, frame]) - 2 * np.log(np.abs(response))
    values = reconstruct_blocks(stream.predictor_tables, indices)
    np.testing.assert_allclose(values[0], expected.ravel(), atol=1e-4)


def test_blocks_without_stages_decay_linearly_to_zero(model, symbols):
    shape, indices = model.envelope.shape, np.repeat(symbols.indices[0][:1], 400, axis=0)
    indices[1:] = -1
    values = reconstruct_blocks(model.envelope.predictor_tables, indices)
    values = values.reshape(400, shape.frame_count, -1)
    start = np.clip(values[0, -1], shape.min_value, shape.max_value)
    magnitudes = np.maximum(np.abs(start) - shape.decay * np.arange(1, 400)[:, None], 0)
    for frame in range(shape.frame_count):
        np.testing.assert_allclose(values[1:, frame], np.sign(start) * magnitudes, atol=1e-4)
    assert start.any() and not values[-1].any()


def test_running_mean_starts_as_average_of_coded_blocks(model, symbols):
    shape, indices = model.envelope.shape, symbols.indices[0]
    states = np.empty((len(indices), shape.state_size), np.float32)
    values = reconstruct_blocks(model.envelope.predictor_tables, indices, states)
    coded = np.clip(values[:-1][indices[:-1, 0] >= 0], shape.min_value, shape.max_value)
    *mean, weight, stage_count = states[-1, -shape.band_count - 2 :]
    np.testing.assert_allclose(mean, coded.reshape(-1, shape.band_count).mean(axis=0), atol=1e-4)
    assert weight == pytest.approx(len(coded) / (len(coded) + 1))
    assert stage_count == (indices[-2] >= 0).sum()


@pytest.mark.parametrize("companding", [0.0, 0.3])
def test_envelope_transform_round_trips(model, companding):
    config = replace(model.config, companding=companding)
    spectra = np.random.default_rng(0).random((20, config.bands), np.float32)
    spectra *= get_max_log_spectrum(config)
    values = transform_envelope(spectra, config)
    assert np.abs(values - spectra).max() > 0.1
    np.testing.assert_allclose(inverse_transform_envelope(values, config), spectra, atol=1e-3)
