import numpy as np
import pytest

from vqspeech.dsp.time_scaling import TimeScaler


def create_vowel(period, sample_count):
    phases = 2 * np.pi * np.arange(sample_count) / period
    return sum(0.2 / k * np.sin(k * phases + k * k) for k in range(1, 9)).astype(np.float32)


@pytest.mark.parametrize("max_change", [-0.02, 0.02, -0.012, 1.0])
@pytest.mark.parametrize(("rate", "period"), [(8000, 73), (16000, 67), (48000, 411)])
def test_periodic_signal_changes_by_whole_periods(rate, period, max_change):
    window = create_vowel(period, rate // 25)
    scaled = TimeScaler(rate).scale_window(window, max_change, 0.01)
    change = len(scaled) - len(window)
    assert 0 < change / (max_change * rate) <= 1 and change % period == 0
    np.testing.assert_allclose(scaled, create_vowel(period, len(scaled)), atol=1e-5)


@pytest.mark.parametrize("max_change", [-0.02, 0.02])
def test_noise_is_spliced_only_if_it_is_quiet_or_the_distortion_is_allowed(max_change):
    noise = 0.2 * np.random.default_rng(0).standard_normal(640).astype(np.float32)
    scaler = TimeScaler(16000)
    assert scaler.scale_window(noise, max_change, 0.1) is noise
    assert len(scaler.scale_window(noise / 100, max_change, 0.1)) != 640
    scaled = scaler.scale_window(noise, max_change, 4)
    assert len(scaled) != 640 and scaled[-1] == pytest.approx(noise[-1], abs=0.01)
    assert scaled[0] == pytest.approx(noise[0], abs=0.01)


@pytest.mark.parametrize(("sample_count", "max_change"), [(0, 1), (1, -1), (79, 1), (640, 0.002)])
def test_window_is_unchanged_if_no_lag_fits(sample_count, max_change):
    window = np.zeros(sample_count, np.float32)
    assert TimeScaler(16000).scale_window(window, max_change, 4) is window
