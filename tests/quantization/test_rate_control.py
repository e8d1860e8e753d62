import numpy as np
import pytest

from vqspeech.codebook.serialization import RATE_MODEL_SIZE
from vqspeech.quantization.bit_allocation import (
    MIN_WAVEFORM_BITRATE,
    allocate_bits,
    create_bit_allocation,
    quality_to_bitrate,
)
from vqspeech.quantization.rate_control import (
    RATE_MODEL_GRID,
    allocate_at_equal_lambda,
    calibrate_remaining_bits,
    compute_log_complexity,
    predict_remaining_bits,
)


def test_rate_model_grid_matches_stored_size():
    assert len(RATE_MODEL_GRID) == RATE_MODEL_SIZE


def test_complexity_is_weighted_rms_difference_from_previous_block():
    values, log_complexity = np.float32([[3, 3], [1, 1], [1, 1], [5, -3]]), np.empty(2)
    compute_log_complexity(values, np.float32([1, 2, 1, 0.5]), log_complexity)
    np.testing.assert_allclose(np.exp(log_complexity), [3 + 2 * 1, 0.5 * 4], rtol=1e-3)


def test_predicted_bits_interpolate_rate_model(quantizer):
    rate_model, log_complexity = quantizer.envelope.rate_model, np.array([-3.2, 0.7, 1.9])
    log_lambdas = -14 + 0.5 * np.arange(32)
    bits = np.interp(log_complexity[:, None] - log_lambdas, RATE_MODEL_GRID, rate_model)
    expected = [bits[block:].sum(axis=0) for block in range(4)]
    actual = np.full((4, 32), np.nan)
    predict_remaining_bits(log_complexity, rate_model, actual)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_equal_lambda_allocation_reads_curves_at_one_point():
    curves = np.pad([[90.0, 50, 10], [30.0, 30, 10]], ((0, 0), (0, 29)))
    assert allocate_at_equal_lambda(*curves, 100, np.empty(32)) == pytest.approx(0.7)


def test_calibration_scales_each_block_to_its_measured_bits():
    curves = np.outer([1, 2, 3], np.linspace(40, 9, 32))
    table = np.concatenate([curves[::-1].cumsum(axis=0)[::-1], np.zeros((1, 32))])
    calibrate_remaining_bits(table, 10.5, np.array([59.0, 0, 29.5]))
    np.testing.assert_allclose(-np.diff(table, axis=0), np.outer([2, 0, 1], curves[0]), atol=1e-6)


@pytest.mark.parametrize("bitrate", [1400, 2900, 3100, 16_000])
def test_waveform_layer_gets_the_remaining_bits_of_high_rates(bitrate):
    weights, allocation = np.ones(1000, np.float32), create_bit_allocation()
    allocate_bits(10 * bitrate, weights, weights, 0.01, True, True, allocation)
    assert (allocation.waveform_bits > 0) == (bitrate > MIN_WAVEFORM_BITRATE)
    base_bits = 10 * bitrate - allocation.enhancement_bits - allocation.waveform_bits
    assert 5_000 < base_bits < 20_000


def test_quality_scale_is_geometric_in_bitrate():
    for use_waveform, max_bitrate in (False, 4800), (True, 14_000):
        bitrates = [quality_to_bitrate(quality, use_waveform) for quality in (1, 5.5, 10)]
        assert bitrates == pytest.approx([300, 1200, max_bitrate])


@pytest.mark.parametrize(
    ("bitrate", "use_enhancement", "expected"),
    [
        (700, True, (3, 1450, 0, 0)),
        (1400, False, (6, 2850, 0, 0)),
        (1400, True, (5, 2290, 2, 2800)),
    ],
)
def test_bit_allocation_matches_reference_for_voiced_speech(bitrate, use_enhancement, expected):
    weights, allocation = np.ones(1000, np.float32), create_bit_allocation()
    allocate_bits(10 * bitrate, weights, weights, 0.01, use_enhancement, False, allocation)
    names = "rate_class", "pitch_bits", "enhancement_class", "enhancement_bits"
    assert [getattr(allocation, name) for name in names] == pytest.approx(expected)
