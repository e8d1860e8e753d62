import numpy as np
import pytest
from scipy.signal import resample_poly

from vqspeech.audio import Downmixer, check_sample_rate, convert_to_mono
from vqspeech.errors import VQSpeechError


def compute_error_db(result, expected):
    return 10 * np.log10(np.sum((result - expected) ** 2) / np.sum(expected**2) + 1e-20)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("int16", 2**15), (">i2", 2**15), ("int32", 2**31), ("float32", 1), ("float64", 1)],
)
@pytest.mark.parametrize("channels", [None, 1, 2])
def test_all_dtypes_and_shapes_give_identical_samples(speech, dtype, scale, channels):
    shaped = speech if channels is None else np.tile(speech[:, None], channels)
    input_samples = (shaped.astype(float) * scale).astype(dtype)
    input_samples.flags.writeable = False
    mono = convert_to_mono(input_samples)
    assert mono.dtype == np.float32
    np.testing.assert_array_equal(mono, speech)


@pytest.mark.parametrize(
    "channel_gains", [(1, -1), (1, 0), (0, 1), (1,) * 6, (0, 0, 1, 0, 0, 0), (0, 1, -1)], ids=str
)
def test_speech_level_is_preserved_for_any_channel_gains(speech, channel_gains):
    assert compute_error_db(convert_to_mono(np.outer(speech, channel_gains)), speech) < -100


def test_anti_phase_is_detected_despite_noise_dc_offset_and_leading_silence(speech):
    padded = np.concatenate([np.zeros(5000), speech])
    noise = np.random.default_rng(0).normal(0, 1e-4, (len(padded), 2))
    mono = convert_to_mono(np.outer(padded, [1, -1]) + noise + 0.3)
    assert compute_error_db(mono[5200:], padded[5200:]) < -30


def test_speakers_on_separate_channels_keep_their_levels(speech):
    stereo = np.stack([speech, speech[::-1]], axis=1)
    assert compute_error_db(convert_to_mono(stereo), stereo.sum(axis=1)) < -20


def delay_samples(samples, frames):
    return np.r_[np.zeros(frames), samples[:-frames]]


@pytest.mark.parametrize("rate", [8000, 16000, 48000, 96000])
@pytest.mark.parametrize("delay_ms", [0.25, 1, 4, 10])
@pytest.mark.parametrize(("gain", "order"), [(1, 1), (1, -1), (0.4, 1), (-1, 1)])
def test_delayed_channel_causes_no_comb_filtering(speech, rate, delay_ms, gain, order):
    near = resample_poly(speech, rate, 16000)
    far = gain * delay_samples(near, round(delay_ms * rate / 1000))
    mono = convert_to_mono(np.stack([near, far][::order], axis=1))
    assert min(compute_error_db(mono, near), compute_error_db(mono, far)) < -30


def test_echo_channel_is_unmuted_at_speech_onset(speech):
    first, second = np.r_[speech, 0 * speech], np.r_[0 * speech, speech[::-1] / 2]
    mono = convert_to_mono(
        np.c_[first + 0.2 * delay_samples(second, 40), second + 0.2 * delay_samples(first, 40)]
    )
    for section in (slice(len(speech)), slice(len(speech), None)):
        assert compute_error_db(mono[section], (first + second)[section]) < -12


def test_echo_channel_is_unmuted_when_reference_becomes_silent(speech):
    far = delay_samples(np.tile(speech, 2), 16)
    mono = convert_to_mono(np.c_[np.r_[speech, 0 * speech], far])
    assert mono[len(speech) :].std() > 0.5 * speech.std()
    assert abs(np.corrcoef(mono[len(speech) :], far[len(speech) :])[0, 1]) > 0.9


def test_echo_detection_is_independent_of_chunk_boundaries(speech):
    rng = np.random.default_rng(0)
    second_channel_parts = [delay_samples(speech, 160), speech[::-1], delay_samples(speech, 9)]
    frames = np.c_[np.tile(speech, 3), np.concatenate(second_channel_parts)]
    frames += rng.normal(0, 1e-3, frames.shape)
    downmixer = Downmixer()
    mono, input_count = [], 0
    for chunk in np.split(frames, np.sort(rng.integers(0, len(frames), 300))):
        mono.append(downmixer.push(chunk))
        input_count += len(chunk)
        assert input_count - sum(map(len, mono)) <= 255
    np.testing.assert_array_equal(
        np.concatenate([*mono, downmixer.flush()]), convert_to_mono(frames)
    )


def test_mix_adapts_to_polarity_change(speech):
    mono = convert_to_mono(
        np.concatenate([np.outer(speech, [1, 1]), np.outer(np.tile(speech, 2), [1, -1])])
    )
    assert compute_error_db(mono[-len(speech) :], speech) < -100


@pytest.mark.parametrize("channels", [2, 6])
def test_mix_is_independent_of_chunk_boundaries(channels):
    rng = np.random.default_rng(channels)
    frames = np.concatenate(
        [rng.normal(size=(30_001, 2)) @ rng.normal(size=(2, channels)) for _ in range(5)]
    )
    downmixer = Downmixer()
    for count in (3, 300):
        chunks = np.split(frames, np.sort(rng.integers(0, len(frames), count)))
        mono = np.concatenate([*map(downmixer.push, chunks), downmixer.flush()])
        np.testing.assert_array_equal(mono, convert_to_mono(frames))


def test_mono_input_is_copied_without_latency():
    buffer = np.full(7, 0.5, np.float32)
    mono = Downmixer().push(buffer)
    buffer[:] = 0
    assert mono.tolist() == [0.5] * 7


def test_channel_count_change_is_rejected():
    downmixer = Downmixer()
    downmixer.push(np.zeros((9, 2)))
    with pytest.raises(VQSpeechError, match="same channels"):
        downmixer.push(np.zeros(9))


@pytest.mark.parametrize("length", [0, 1, 255, 256, 257])
def test_length_is_preserved(length):
    assert convert_to_mono(np.ones((length, 2))).tolist() == [1.0] * length


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.array([0, np.nan]), "NaN"),
        (np.array([[0, -np.inf]], np.float32), "infinite"),
        (np.array([1e300]), "scale"),
        (np.zeros((2, 8000)), "transpose"),
        (np.zeros((5, 2, 2)), "shape"),
        (np.zeros((5, 0)), "shape"),
        (np.zeros(5, np.int64), "int64"),
        (np.zeros(5, np.uint8), "uint8"),
        (np.zeros(5, complex), "complex"),
        ([[0.0], [0.0, 0.0]], "ragged"),
        ("speech.wav", "array"),
        (None, "array"),
    ],
)
def test_invalid_samples_error_states_cause(samples, cause):
    with pytest.raises(VQSpeechError, match=cause):
        convert_to_mono(samples)


@pytest.mark.parametrize("rate", [0, -8000, 8, 8000.5, 10**9, 10**400, np.nan, "8000", None])
def test_invalid_sample_rate_error_states_range_and_unit(rate):
    with pytest.raises(VQSpeechError, match="from 4000 to 768000 Hz"):
        check_sample_rate(rate)


@pytest.mark.parametrize("rate", [8000, 8000.0, np.int32(8000)])
def test_integer_valued_sample_rates_convert_to_int(rate):
    assert repr(check_sample_rate(rate)) == "8000"
