import numpy as np
import pytest

import vqspeech
from vqspeech.analysis.preprocessing import (
    create_preprocessor,
    create_segment_signal,
    extract_segment,
    push_samples,
)
from vqspeech.analysis.tables import get_analysis_tables

TIME = np.arange(80_000) / 8000
CONFIG = vqspeech.load_config("narrowband")
PACKET_SAMPLES = 1600


def remove_hum(samples, segment_samples=None):
    """Return `samples` after preprocessing in segments, or by default in one."""
    samples, step = np.asarray(samples, np.float32), segment_samples or len(samples)
    state = create_preprocessor(CONFIG, step, denoise=False)
    signal, outputs = create_segment_signal(CONFIG, step), []
    for start in range(0, len(samples), step):
        end = start + push_samples(state, samples[start : start + step])
        extract_segment(get_analysis_tables(CONFIG), state, start, end, 0, end, signal)
        outputs.append(signal.samples[start - signal.offset : signal.length].copy())
    return np.concatenate(outputs)


def generate_hum(mains_hz):
    return sum(0.02 / k * np.sin(2 * np.pi * k * mains_hz * TIME + k) for k in (1, 2, 3))


@pytest.mark.parametrize("mains_hz", [50, 49.85, 60, 60.1])
def test_hum_and_harmonics_are_removed(talk, mains_hz):
    speech, hum = talk[:80_000], generate_hum(mains_hz)
    assert (remove_hum(speech + hum) - speech).std() < 0.3 * hum.std()


@pytest.mark.parametrize("segment_samples", [None, PACKET_SAMPLES, 333])
@pytest.mark.parametrize("tone_hz", [0, 71.9, 127.3, 254.1])
def test_hum_and_tone_cancel_in_stream_after_detection(tone_hz, segment_samples):
    # The bursts of a high tone stand for speech, so that the hum is not the loudest sound.
    bursts = 0.3 * np.sin(2 * np.pi * 2000 * TIME) * np.sin(np.pi * TIME) ** 2
    interference = generate_hum(50.05) + 0.03 * np.sin(2 * np.pi * tone_hz * TIME)
    residual = remove_hum(bursts + interference, segment_samples) - bursts
    assert residual[24_000:].std() < 0.15 * interference.std()


def test_hum_is_not_subtracted_after_it_ends(talk):
    samples = np.concatenate([talk[:40_000] + generate_hum(50)[:40_000], np.zeros(16_000)])
    assert not remove_hum(samples, PACKET_SAMPLES)[40_000 + PACKET_SAMPLES :].any()


@pytest.mark.parametrize("pitch_hz", [60, 100, 150])
@pytest.mark.parametrize("seconds", [2, 10])
def test_sustained_note_is_unchanged(pitch_hz, seconds):
    note = (np.sin(2 * np.pi * pitch_hz * TIME) * (seconds > TIME)).astype(np.float32)
    np.testing.assert_array_equal(remove_hum(note), note)


@pytest.mark.parametrize("prefix_kind", ["offset", "tone", "faint noise"])
def test_windows_without_hum_energy_do_not_corrupt_estimate(talk, prefix_kind):
    prefix = {
        "offset": np.zeros(8000),
        "tone": 0.25 * np.sin(2 * np.pi * 1000 * TIME[:8000]),
        "faint noise": np.random.default_rng(0).normal(0, 1e-9, 8000),
    }[prefix_kind]
    for start in range(0, 120_000, 10_000):
        speech = talk[start : start + 60_000]
        samples = np.concatenate([prefix, speech]) + 0.01 * (prefix_kind == "offset")
        change = remove_hum(samples) - samples
        # The tolerance allows for the weak hum in the recording itself.
        assert np.abs(change).max() < 0.2 * speech.std()


def test_hum_is_not_added_to_hum_free_region(talk):
    hum = 0.003 * np.sin(2 * np.pi * 50 * np.arange(32000) / 8000)
    quiet = np.random.default_rng(0).normal(0, 1e-4, 1600)
    edited = np.concatenate([quiet, np.pad(talk[:16000], (16000, 0)) + hum]).astype(np.float32)
    cleaned = remove_hum(edited)
    assert cleaned[4000:12000].std() < 0.1 * hum.std()
    assert cleaned[:1600].std() < 1.1 * quiet.std()
