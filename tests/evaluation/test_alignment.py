import numpy as np
import pytest
import soxr

from vqspeech.audio import read_audio
from vqspeech.evaluation import baselines
from vqspeech.evaluation.alignment import align_recordings, find_loudest_span, slice_with_padding


def find_delay(reference, degraded, rate):
    """Return the delay in samples, or None, after asserting that it has no jumps or drift."""
    alignment = align_recordings(reference, degraded, rate)
    assert alignment is None or (alignment.jumps, alignment.drift) == ([], 0)
    return alignment and alignment.delay


def decorrelate_waveform(samples):
    """Invert alternate 5 ms blocks, which keeps the timing but decorrelates the waveform."""
    return samples * np.where(np.arange(len(samples)) // 40 % 2, 1, -1).astype(np.float32)


def apply_delay(samples, delay):
    return np.pad(samples, (delay, 0)) if delay >= 0 else samples[-delay:]


@pytest.mark.parametrize("delay", [0, 1, 480, -333, 30001])
def test_preserved_waveform_aligns_exactly_despite_polarity_gain_and_dc(sentence, delay):
    assert find_delay(sentence, 0.2 - 0.01 * apply_delay(sentence, delay), 8000) == delay


@pytest.mark.parametrize("delay", [0, 490, -250])
def test_decorrelated_waveform_aligns_within_1_ms(sentence, delay):
    assert find_delay(
        sentence, apply_delay(decorrelate_waveform(sentence), delay), 8000
    ) == pytest.approx(delay, abs=8)


@pytest.mark.parametrize("mode", baselines.CODEC2_MODES.values(), ids=baselines.CODEC2_MODES)
def test_codec2_round_trip_preserves_timing_and_level(require_codec2, sentence, mode):
    if mode not in baselines.detect_codec2_modes():
        pytest.skip("this Codec 2 lacks the mode")
    decoded = baselines.round_trip_codec2(sentence, mode)
    assert len(decoded) == len(sentence)
    assert abs(20 * np.log10(decoded.std() / sentence.std())) < 3
    assert abs(find_delay(sentence, decoded, 8000)) <= 32
    assert {len(frame) for frame in baselines.encode_codec2_frames(sentence, mode)} == {
        mode.frame_bytes
    }


def test_unrelated_silent_or_short_input_has_no_alignment(sentence, sample):
    other = read_audio(sample / "reader" / "0870.wav", 8000)[0]
    for degraded in (other, np.zeros(8000, np.float32), sentence[:10], sentence[:0]):
        assert find_delay(sentence, degraded, 8000) is None


def test_delay_is_found_after_long_leading_silence(sentence):
    reference = np.pad(sentence, (8000 * 70, 0))
    assert find_loudest_span(reference, 80000).stop > 8000 * 74
    assert find_delay(reference, apply_delay(reference, 77), 8000) == 77


def test_slice_with_padding_fills_with_zeros():
    samples = np.float32([1, 2, 3])
    assert slice_with_padding(samples, -1, 5).tolist() == [0, 1, 2, 3, 0]
    assert slice_with_padding(samples, 2, 2).tolist() == [3, 0]
    assert (
        slice_with_padding(samples, -9, 2).tolist()
        == slice_with_padding(samples, 9, 2).tolist()
        == [0, 0]
    )


@pytest.mark.parametrize("seed", range(4))
def test_alignment_recovers_injected_jumps_and_drift(talk, seed):
    rng = np.random.default_rng(seed)
    dropped, added = rng.integers(240, 2400, 2)
    drift = rng.choice([-1, 1]) * rng.uniform(0.001, 0.004)
    degraded = decorrelate_waveform(talk) if seed % 2 else talk
    degraded = np.delete(
        np.insert(degraded, 130_000, np.zeros(added)), np.s_[70_000 : 70_000 + dropped]
    )
    alignment = align_recordings(
        talk, soxr.resample(apply_delay(degraded, 800), 8000, 8000 * (1 + drift)), 8000
    )
    positions, changes = np.transpose(alignment.jumps)
    assert alignment.drift == pytest.approx(drift, abs=1e-4)
    assert alignment.delay == pytest.approx(800, abs=12)
    assert changes == pytest.approx([-dropped, added], abs=12)
    assert positions == pytest.approx([70_000, 130_000], abs=2400)


def test_dropped_samples_are_zero_filled_and_others_preserved(talk):
    alignment = align_recordings(talk, np.delete(talk, np.s_[100_000:100_480]), 8000)
    ((position, change),) = alignment.jumps
    assert change == -480
    assert not alignment.samples[position : position + 480].any()
    assert np.count_nonzero(alignment.samples != talk) < 800


def test_muted_span_stays_silent_after_alignment(talk):
    degraded = talk.copy()
    degraded[60_000:120_000] = 0
    assert np.array_equal(align_recordings(talk, degraded, 8000).samples, degraded)


def test_delay_is_found_at_negative_snr(talk):
    noise = 1.5 * talk.std() * np.random.default_rng(0).standard_normal(len(talk), np.float32)
    assert find_delay(talk, apply_delay(talk + noise, 999), 8000) == pytest.approx(999, abs=16)
