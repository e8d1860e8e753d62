"""Round trips of difficult signals with the narrowband and wideband default codebooks."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from pystoi import stoi
from scipy import signal

import vqspeech

SAMPLE_RATE = 8000
SAMPLE_DIRECTORY = Path(__file__).parents[2] / "corpora" / "sample"
# An impairment of the input may reduce ESTOI by this much.
ESTOI_MARGIN = 0.06
# The vocoder models speech, and attenuates some synthetic signals by up to 9 dB.
MAX_LEVEL_GAIN_DB, MAX_LEVEL_LOSS_DB = 6, 12
MIN_AUDIBLE_DB = -90


@pytest.fixture(scope="module", params=[8000, 16000], autouse=True)
def sample_rate(request):
    """Set `SAMPLE_RATE`, at which every signal is generated and which selects the codebook."""
    global SAMPLE_RATE
    SAMPLE_RATE = request.param


def run_codec(samples, rate=None, **options):
    data = vqspeech.encode(samples, rate or SAMPLE_RATE, **options)
    return vqspeech.decode(data, sample_rate=SAMPLE_RATE)[0].astype(np.float64)


def compute_estoi(reference, result):
    return stoi(reference, result, SAMPLE_RATE, extended=True)


def measure_level_db(samples):
    return 10 * np.log10(np.mean(np.square(samples)) + 1e-30)


def create_time_axis(length):
    return np.arange(round(length * SAMPLE_RATE)) / SAMPLE_RATE


def generate_noise(length, level_db):
    return np.random.default_rng(0).normal(0, 10 ** (level_db / 20), length)


def generate_vowel(pitch_hz, length=1.5):
    """Return `length` seconds of harmonics of `pitch_hz` that decay by 6 dB per octave."""
    harmonics = np.arange(1, 3600 // pitch_hz + 1)[:, None]
    return 0.1 * (
        np.sin(2 * np.pi * pitch_hz * harmonics * create_time_axis(length)) / harmonics
    ).sum(axis=0)


@pytest.fixture(scope="module", params=["reader", "cards"])
def speech(request, sample_rate):
    """Return about ten seconds of one talker, with a peak amplitude of 0.5."""
    files = sorted((SAMPLE_DIRECTORY / request.param).glob("*.wav"))
    samples = np.concatenate([soundfile.read(file)[0] for file in files])[:160_000]
    samples = signal.resample_poly(samples - samples.mean(), SAMPLE_RATE, 16000)
    return 0.5 * samples / np.abs(samples).max()


@pytest.fixture(scope="module")
def clean_output(speech):
    return run_codec(speech)


@pytest.fixture(scope="module")
def min_estoi(speech, clean_output):
    score = compute_estoi(speech, clean_output)
    assert score > 0.7
    return score - ESTOI_MARGIN


def test_dc_offset_is_removed_without_transient(speech, clean_output, min_estoi):
    result = run_codec(0.5 * speech + 0.3)
    assert compute_estoi(speech, result) >= min_estoi
    assert abs(result.mean()) < 1e-3
    for edge in (slice(None, SAMPLE_RATE // 20), slice(-SAMPLE_RATE // 20, None)):
        assert measure_level_db(result[edge]) < measure_level_db(0.5 * clean_output[edge]) + 6


@pytest.mark.parametrize("mains_hz", [50, 60])
def test_mains_hum_does_not_reduce_intelligibility(speech, min_estoi, mains_hz):
    hum = np.sin(2 * np.pi * mains_hz * np.arange(len(speech)) / SAMPLE_RATE)
    assert compute_estoi(speech, run_codec(speech + 0.5 * 10 ** (-25 / 20) * hum)) >= min_estoi


def test_hum_is_removed_from_short_packets(speech):
    padded = np.pad(speech[: 2 * SAMPLE_RATE], (0, SAMPLE_RATE))
    hum = 0.5 * 10 ** (-25 / 20) * np.sin(2 * np.pi * 150 * create_time_axis(3))
    packets = vqspeech.encode_packets(padded + hum, SAMPLE_RATE, packet_ms=200)
    assert (
        measure_level_db(vqspeech.decode_packets(packets)[0][-SAMPLE_RATE // 2 :])
        < measure_level_db(hum) - 20
    )


def test_dc_offset_during_digital_silence_is_removed(speech, min_estoi):
    result = run_codec(0.5 * np.pad(speech, SAMPLE_RATE) + 0.3)[SAMPLE_RATE:-SAMPLE_RATE]
    assert compute_estoi(speech, result) >= min_estoi
    assert measure_level_db(2 * result) == pytest.approx(measure_level_db(speech), abs=1)


@pytest.mark.parametrize("gain", [0.01, 1, 4, 32768])
def test_input_gain_preserves_intelligibility_and_level(speech, min_estoi, gain):
    result = run_codec(gain * speech) / gain
    assert compute_estoi(speech, result) >= min_estoi
    assert measure_level_db(result) == pytest.approx(measure_level_db(speech), abs=1)


def test_full_scale_click_does_not_mask_quiet_speech(speech, min_estoi):
    quiet = 0.02 * speech
    quiet[len(quiet) // 3] = 1
    assert compute_estoi(speech, run_codec(quiet)) >= min_estoi


def test_speech_after_long_silence_is_intelligible(speech, min_estoi):
    prefix = 30 * SAMPLE_RATE
    assert compute_estoi(speech, run_codec(np.pad(speech, (prefix, 0)))[prefix:]) >= min_estoi


@pytest.mark.parametrize("gains", [(1, 10**-1.5), (10**-1.5, 1)], ids=["down", "up"])
def test_level_step_of_30_db_is_tracked(speech, min_estoi, gains):
    # The leading silence moves the step away from a segment boundary.
    prefix = 3 * SAMPLE_RATE
    result = run_codec(np.concatenate([np.zeros(prefix), *np.outer(gains, speech)]))[prefix:]
    for half, gain in zip(np.split(result, 2), gains, strict=True):
        assert compute_estoi(speech, half) >= min_estoi
        assert measure_level_db(half / gain) == pytest.approx(measure_level_db(speech), abs=1.5)


def apply_channel(channel, samples):
    band = [300, 3400]
    if channel == "fir":
        return signal.fftconvolve(
            samples, signal.firwin(255, band, pass_zero=False, fs=SAMPLE_RATE), "same"
        )
    designs = {"butterworth": (signal.butter, 6), "elliptic": (signal.ellip, 5, 0.5, 40)}
    design, *parameters = designs[channel]
    return signal.sosfilt(
        design(*parameters, band, "bandpass", fs=SAMPLE_RATE, output="sos"), samples
    )


@pytest.mark.parametrize("channel", ["butterworth", "elliptic", "fir"])
def test_telephone_band_speech_is_intelligible(speech, min_estoi, channel):
    telephone_speech = apply_channel(channel, speech)
    assert compute_estoi(telephone_speech, run_codec(telephone_speech)) >= min_estoi


def test_companded_telephone_speech_is_intelligible(speech, min_estoi, tmp_path):
    soundfile.write(
        tmp_path / "call.wav", apply_channel("butterworth", speech), SAMPLE_RATE, "ULAW"
    )
    telephone_speech = soundfile.read(tmp_path / "call.wav")[0]
    assert compute_estoi(telephone_speech, run_codec(telephone_speech)) >= min_estoi


def test_telephone_speech_gains_no_low_band(speech):
    result = run_codec(apply_channel("fir", speech))
    low_band = signal.sosfilt(signal.butter(12, 200, fs=SAMPLE_RATE, output="sos"), result)
    assert measure_level_db(low_band) < measure_level_db(result) - 35


def test_loud_beep_does_not_degrade_following_speech(speech, min_estoi):
    beep = (
        0.5
        * np.sin(2 * np.pi * 1000 * create_time_axis(1))
        * signal.windows.tukey(SAMPLE_RATE, 0.1)
    )
    assert (
        compute_estoi(speech, run_codec(np.concatenate([beep, 0.05 * speech]))[SAMPLE_RATE:])
        >= min_estoi
    )


@pytest.mark.parametrize("law", ["ULAW", "ALAW"])
def test_companded_speech_is_intelligible(speech, min_estoi, law, tmp_path):
    soundfile.write(tmp_path / "call.wav", speech, SAMPLE_RATE, law)
    companded = soundfile.read(tmp_path / "call.wav")[0]
    assert compute_estoi(companded, run_codec(companded)) >= min_estoi


@pytest.mark.filterwarnings("ignore:.*attenuated")
def test_clipped_speech_is_intelligible_and_not_clipped_again(speech, tmp_path):
    clipped = np.clip(10 * speech, -1, 1)
    vqspeech.write_audio(tmp_path / "out.wav", run_codec(clipped), SAMPLE_RATE)
    result = soundfile.read(tmp_path / "out.wav")[0]
    assert compute_estoi(clipped, result) > 0.7
    assert np.count_nonzero(np.abs(result) > 0.999) <= 1


def test_silence_decodes_to_silence():
    assert np.abs(run_codec(np.zeros(3 * SAMPLE_RATE))).max() < 2**-16


def test_digital_silence_around_speech_is_preserved(speech):
    result = run_codec(np.pad(speech, SAMPLE_RATE))
    quiet = round(0.9 * SAMPLE_RATE)
    assert np.abs(result[:quiet]).max() < 2**-15
    assert np.abs(result[-quiet:]).max() < 2**-15


@pytest.mark.slow
def test_training_accepts_silent_and_tiny_files(tmp_path):
    for length in (0, 1, 100, 159, 161, SAMPLE_RATE):
        soundfile.write(tmp_path / f"{length}.wav", np.zeros(length), SAMPLE_RATE)
    codebook = vqspeech.train([tmp_path, SAMPLE_DIRECTORY / "reader"], config="classic", size=16)
    assert np.isfinite(codebook.spectra()[1]).all()
    assert len(np.unique(codebook.codewords()[0], axis=0)) == 16


NON_SPEECH_SIGNALS = {
    "tone": lambda t: 0.1 * np.sin(2 * np.pi * 125 * t),
    "high tone": lambda t: 0.1 * np.sin(2 * np.pi * 3000 * t),
    "dtmf": lambda t: 0.3 * (np.sin(2 * np.pi * 770 * t) + np.sin(2 * np.pi * 1336 * t)),
    "constant": lambda t: np.full(len(t), 0.5),
    "noise": lambda t: generate_noise(len(t), -15),
    "square": lambda t: signal.square(2 * np.pi * 200 * t),
    "sweep": lambda t: 0.5 * signal.chirp(t, 20, t[-1], 4000),
}


def assert_level_is_preserved(samples, part_count=1):
    """Assert that no part gets much louder, and that the signal survives without denoising."""
    denoised, output = run_codec(samples), run_codec(samples, denoise=False)
    for result in (denoised, output):
        assert np.isfinite(result).all()
        parts = zip(np.split(result, part_count), np.split(samples, part_count), strict=True)
        for part, original in parts:
            assert measure_level_db(part) <= measure_level_db(original) + MAX_LEVEL_GAIN_DB
    # The codec removes DC and rumble by design, so they do not count towards the lower bound.
    high_pass = signal.butter(4, 80, "high", fs=SAMPLE_RATE, output="sos")
    audible_db = measure_level_db(signal.sosfiltfilt(high_pass, samples))
    if audible_db > MIN_AUDIBLE_DB:
        assert measure_level_db(output) >= audible_db - MAX_LEVEL_LOSS_DB


@pytest.mark.filterwarnings("ignore:.*seems to be noise")
@pytest.mark.parametrize("name", NON_SPEECH_SIGNALS)
def test_non_speech_signal_keeps_its_level(name):
    assert_level_is_preserved(NON_SPEECH_SIGNALS[name](create_time_axis(3)), part_count=6)


@pytest.mark.filterwarnings("ignore:.*seems to be noise")
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_random_signal_sequence_keeps_its_level(talk, seed):
    generator = np.random.default_rng(seed)
    sources = [
        *NON_SPEECH_SIGNALS.values(),
        np.zeros_like,
        *[lambda t: talk[seed * 2000 :][: len(t)]] * 3,
    ]
    parts = [
        sources[index](create_time_axis(generator.uniform(0.1, 3))) * 10 ** generator.uniform(-2, 0)
        for index in generator.integers(len(sources), size=4)
    ]
    assert_level_is_preserved(np.concatenate(parts) + generator.choice([0, 0, 0.01, 0.3]))


@pytest.mark.parametrize("pitch_hz", [55, 80, 130, 220, 330, 450, 600])
def test_pitch_is_preserved_across_range(pitch_hz):
    features = vqspeech.features(generate_vowel(pitch_hz), SAMPLE_RATE)
    assert features.voiced[10:-10].all()
    np.testing.assert_allclose(features.pitch_hz[10:-10], pitch_hz, rtol=0.03)

    # The output repeats at that period, and not at a fraction of it.
    # To the denoiser, a constant buzz under 60 Hz is an engine.
    decoded = run_codec(generate_vowel(pitch_hz), denoise=pitch_hz > 60)
    middle = decoded[SAMPLE_RATE // 2 : SAMPLE_RATE]
    upsampled = signal.resample_poly(middle, 8, 1)
    correlation = signal.correlate(upsampled, upsampled)[len(upsampled) - 1 :] / (
        upsampled @ upsampled
    )
    period = 8 * SAMPLE_RATE / pitch_hz
    lags = np.arange(round(0.3 * period), round(1.5 * period))
    assert lags[correlation[lags].argmax()] == pytest.approx(period, rel=0.03)
    assert correlation[lags].max() > 0.7


@pytest.mark.parametrize("length", [0, 1, 100, 319, 320, 321, 79_999, 80_001])
def test_round_trip_preserves_length(length):
    result = run_codec(generate_noise(length, -20))
    assert len(result) == length
    assert np.isfinite(result).all()


@pytest.mark.parametrize(
    ("rate", "length"), [(11025, 1), (11025, 12_345), (24000, 53_760), (44100, 44_099)]
)
def test_duration_is_preserved_at_any_sample_rate(rate, length):
    assert (
        abs(len(run_codec(generate_noise(length, -20), rate)) * rate - length * SAMPLE_RATE)
        <= rate / 2
    )


@pytest.mark.parametrize("length", [16_000, 16_100, 16_319])
def test_burst_in_last_20_ms_keeps_level_and_position(length):
    size = SAMPLE_RATE // 50
    burst = generate_noise(size, -15)
    result = run_codec(np.pad(burst, (length * SAMPLE_RATE // 8000 - size, 0)))
    assert measure_level_db(result[-size:]) == pytest.approx(measure_level_db(burst), abs=6)
    assert np.sum(result[: -2 * size] ** 2) < 0.01 * np.sum(result**2)


def test_quiet_start_has_no_onset_burst(speech):
    prefix = generate_noise(SAMPLE_RATE // 5, -70)
    result = run_codec(np.concatenate([prefix, speech[SAMPLE_RATE // 4 :]]))
    assert measure_level_db(result[: round(0.15 * SAMPLE_RATE)]) <= measure_level_db(prefix) + 3


def test_noisy_pause_has_no_level_increase_or_tones(speech):
    padded = np.concatenate(
        [speech[: 3 * SAMPLE_RATE], np.zeros(3 * SAMPLE_RATE), speech[3 * SAMPLE_RATE :]]
    )
    noisy = np.round((padded + generate_noise(len(padded), -60)) * 2048) / 2048
    pause = slice(round(3.3 * SAMPLE_RATE), round(5.7 * SAMPLE_RATE))
    result = run_codec(noisy)[pause]
    assert measure_level_db(result) <= measure_level_db(noisy[pause]) + 1
    spectrum_db = 10 * np.log10(signal.welch(result, nperseg=512)[1] + 1e-14)
    assert (spectrum_db - signal.medfilt(spectrum_db, 15))[8:-8].max() < 6


def test_sequential_and_interleaved_encoders_are_independent(speech):
    recordings = [speech[: 3 * SAMPLE_RATE], 0.05 * speech[-3 * SAMPLE_RATE :]]
    expected = [
        vqspeech.encode_packets(each, SAMPLE_RATE, packet_ms=400, tag=1) for each in recordings
    ]
    encoders = [vqspeech.Encoder(SAMPLE_RATE, packet_ms=400, tag=1) for _ in recordings]
    packets = [[], []]
    for start in range(0, 3 * SAMPLE_RATE, 1000):
        for sent, encoder, samples in zip(packets, encoders, recordings, strict=True):
            sent += encoder.push(samples[start : start + 1000])
    assert [
        sent + encoder.flush() for sent, encoder in zip(packets, encoders, strict=True)
    ] == expected

    first = run_codec(recordings[0])
    run_codec(recordings[1])
    np.testing.assert_array_equal(run_codec(recordings[0]), first)


@pytest.mark.parametrize("channel_gains", [(1, -1), (0, 1), (0, 0, 1, 0, 0, 0)], ids=str)
def test_downmix_recovers_speech_from_any_channel_layout(speech, clean_output, channel_gains):
    np.testing.assert_array_equal(run_codec(np.outer(speech, channel_gains)), clean_output)
