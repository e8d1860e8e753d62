from dataclasses import replace

import librosa
import numpy as np
import pytest
from pystoi import stoi
from scipy import signal

import vqspeech
from vqspeech import VQSpeechError, mce, study, synthesize


@pytest.fixture
def default_features(sentence):
    return vqspeech.features(*sentence)


def measure_median_pitch(samples, rate, features):
    """Return the median YIN pitch in Hz, over the frames that `features` marks clearly voiced."""
    hop = features.config.frame_samples
    pitch = librosa.yin(
        np.pad(samples[hop // 2 :], (0, 4 * hop)),
        fmin=50,
        fmax=600,
        sr=rate,
        hop_length=hop,
        frame_length=768,
    )
    is_clearly_voiced = features.voiced & (features.voicing > 0.8) & features.active
    return np.median(pitch[: len(features)][is_clearly_voiced])


@pytest.mark.parametrize(
    ("config", "codebook"), [("default", None), ("default", "default"), ("classic", None)]
)
def test_resynthesis_preserves_intelligibility_and_loudness(sentence, config, codebook):
    features = vqspeech.features(*sentence, config=config)
    samples, rate = synthesize(features, codebook=codebook)
    source = librosa.resample(sentence[0], orig_sr=sentence[1], target_sr=rate)
    assert len(samples) == len(features) * features.config.frame_samples
    assert stoi(source, samples[: len(source)], rate, extended=True) > 0.8
    assert samples.std() == pytest.approx(source.std(), rel=0.2)


@pytest.mark.parametrize(("semitones", "factor"), [(7, 1), (-2, 1), (0, 1.7), (12, 0.6)])
def test_pitch_and_duration_change_independently(sentence, default_features, semitones, factor):
    edited = study.stretch(study.shift_pitch(default_features, semitones), factor)
    samples, rate = synthesize(edited)
    assert len(samples) == pytest.approx(factor * len(sentence[0]), rel=0.01)
    ratio = measure_median_pitch(samples, rate, edited) / measure_median_pitch(
        *sentence, default_features
    )
    assert ratio == pytest.approx(2 ** (semitones / 12), rel=0.03)
    assert samples.std() == pytest.approx(sentence[0].std(), rel=0.25)


def test_scalar_is_broadcast_to_every_frame(default_features):
    monotone = study.stretch(replace(default_features, pitch_hz=200), 1.2)
    assert measure_median_pitch(*synthesize(monotone), monotone) == pytest.approx(200, rel=0.01)
    whisper = vqspeech.features(*synthesize(replace(default_features, voiced=False)))
    assert (whisper.voicing > 0.8).mean() < 0.2 * (default_features.voicing > 0.8).mean()


def test_join_preserves_the_edits_of_each_part(default_features, classic_features):
    joined = study.join(
        [replace(default_features, pitch_hz=150), study.shift_pitch(default_features, 12)]
    )
    first, second = np.split(synthesize(joined)[0], 2)
    assert measure_median_pitch(first, 16000, default_features) == pytest.approx(150, rel=0.01)
    doubled = measure_median_pitch(*synthesize(default_features), default_features) * 2
    assert measure_median_pitch(second, 16000, default_features) == pytest.approx(doubled, rel=0.03)
    with pytest.raises(VQSpeechError, match="one config"):
        study.join([default_features, classic_features])


def test_unvoiced_frames_may_have_nan_pitch(default_features):
    with_nans = replace(
        default_features,
        pitch_hz=np.where(default_features.voiced, default_features.pitch_hz, np.nan),
    )
    expected = synthesize(study.stretch(default_features, 1.3))[0]
    np.testing.assert_array_equal(synthesize(study.stretch(with_nans, 1.3))[0], expected)


def test_power_db_sets_the_output_level(default_features):
    quieter = synthesize(replace(default_features, power_db=default_features.power_db - 20))[0]
    assert quieter.std() == pytest.approx(synthesize(default_features)[0].std() / 10, rel=0.01)


@pytest.mark.parametrize("edit", ["with_lpc", "replace", "in place"])
def test_edited_filter_shapes_the_output_spectrum(classic_features, edit):
    pole = 0.97 * np.exp(2j * np.pi * 2000 / 8000)
    lpc = np.poly([pole, pole.conj()])
    impulse_response = signal.lfilter([1], lpc, np.eye(1, 1000)[0])
    autocorrelations = np.tile(
        librosa.autocorrelate(impulse_response, max_size=11), (len(classic_features), 1)
    )
    if edit == "with_lpc":
        classic_features = study.with_lpc(
            classic_features, np.tile(lpc, (len(classic_features), 1))
        )
        np.testing.assert_allclose(classic_features.lpc[50], np.pad(lpc, (0, 8)), atol=1e-9)
    elif edit == "replace":
        classic_features = study.stretch(
            replace(classic_features, autocorrelations=autocorrelations), 1.1
        )
    else:
        classic_features.autocorrelations[:] = autocorrelations
    samples, rate = synthesize(replace(classic_features, voiced=True, pitch_hz=100))
    frequencies, powers = signal.welch(samples, rate)
    assert frequencies[powers.argmax()] == pytest.approx(2000, abs=10)


def test_lpc_survives_an_lsf_round_trip(classic_features):
    restored = study.with_lpc(classic_features, mce.lsf_to_lpc(study.lsf(classic_features)))
    np.testing.assert_allclose(restored.lpc, classic_features.lpc, atol=1e-6)
    assert (
        stoi(synthesize(classic_features)[0], synthesize(restored)[0], 8000, extended=True) > 0.85
    )


@pytest.mark.parametrize("count", [0, 1, 4000])
def test_silence_synthesizes_to_zeros(count):
    features = study.stretch(vqspeech.features(np.zeros(count), 16000), 2)
    samples, _ = synthesize(features)
    assert len(samples) == 160 * len(features)
    assert not samples.any()


def test_synthesis_keeps_its_input_and_is_independent_of_threads(talk):
    features = vqspeech.features(talk, 8000)
    before = features[np.arange(len(features))]
    one_thread, three_threads = (synthesize(features, threads=count)[0] for count in (1, 3))
    np.testing.assert_array_equal(one_thread, three_threads)
    np.testing.assert_equal(vars(features), vars(before))


def test_out_of_range_pitch_warns(default_features):
    with pytest.warns(UserWarning, match="clipped to the vocoder's range"):
        synthesize(study.shift_pitch(default_features, 48))


def test_invalid_input_raises_a_specific_error(default_features, classic_features):
    unstable = np.tile([1, 0, 1.5], (len(default_features), 1))
    for invalid_call, pattern in [
        (lambda: synthesize(default_features.lpc), "expected the result of vqspeech.features"),
        (
            lambda: synthesize(replace(default_features, pitch_hz=default_features.pitch_hz[1:])),
            "pitch_hz must be",
        ),
        (lambda: synthesize(replace(default_features, pitch_hz=0)), "is voiced, so its pitch_hz"),
        (lambda: synthesize(replace(default_features, power_db=np.nan)), "power_db must be finite"),
        (lambda: synthesize(replace(default_features, levels=500)), "levels must be integers"),
        (
            lambda: synthesize(
                replace(default_features, log_spectra=default_features.log_spectra.T)
            ),
            "frames ×",
        ),
        (
            lambda: synthesize(
                replace(default_features, autocorrelations=default_features.lpc * 0)
            ),
            "no spectrum",
        ),
        (lambda: synthesize(classic_features, codebook="default"), "this codebook's front end"),
        (lambda: study.with_lpc(default_features, unstable), "filter 0 is unstable"),
        (lambda: study.stretch(default_features, 0), "factor must be"),
        (lambda: study.shift_pitch(default_features, np.nan), "semitones must be"),
        (lambda: study.residual(study.stretch(default_features, 2)), "have no samples"),
    ]:
        with pytest.raises(VQSpeechError, match=pattern):
            invalid_call()
