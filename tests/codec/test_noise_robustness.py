"""Noise, tones, pauses and unusual voices through the whole codec."""

import warnings

import numpy as np
import pytest
from pystoi import stoi
from scipy import signal

import vqspeech

RATE = 8000


@pytest.fixture(scope="module")
def speech(talk):
    return 0.5 * talk[: 10 * RATE] / np.abs(talk).max()


def round_trip(samples, rate=RATE, **options):
    data = vqspeech.encode(samples, rate, **{"bitrate": 600} | options)
    return vqspeech.decode(data, sample_rate=RATE)[0]


def compute_estoi(reference, result):
    return stoi(reference, result, RATE, extended=True)


def compute_level_db(samples):
    return 10 * np.log10(np.mean(np.square(samples)) + 1e-30)


def create_white_noise(seconds, level_db):
    return np.random.default_rng(0).normal(0, 10 ** (level_db / 20), round(seconds * RATE))


def add_noise(speech, snr_db):
    noise = signal.lfilter([1], [1, -0.7], create_white_noise(len(speech) / RATE, 0))
    return speech + noise * speech.std() / noise.std() * 10 ** (-snr_db / 20)


def create_whisper(speech):
    """Return noise shaped by the spectrum of `speech`, smoothed to remove the harmonics."""
    spectra, noise = (
        signal.stft(each, nperseg=256)[2] for each in (speech, create_white_noise(10, 0))
    )
    smooth = signal.fftconvolve(np.abs(spectra) ** 2, np.hanning(21)[:, None] / 10, "same")
    return signal.istft(noise / np.std(noise) * np.sqrt(np.abs(smooth)))[1][: len(speech)]


def create_song(note_seconds):
    pitch_hz = np.repeat([196, 247, 294, 262], round(note_seconds * RATE))
    vibrato = 1 + 0.02 * np.sin(2 * np.pi * 5.5 * np.arange(len(pitch_hz)) / RATE)
    pulses = signal.sawtooth(2 * np.pi * np.cumsum(pitch_hz * vibrato) / RATE)
    for formant_hz in (700, 1150):
        pulses += 4 * signal.lfilter(*signal.iirpeak(formant_hz, 6, RATE), pulses)
    return 0.1 * pulses / pulses.std()


@pytest.mark.parametrize("rate", [8000, 16000])
def test_denoising_raises_estoi_of_noisy_speech(speech, rate):
    noisy = signal.resample_poly(add_noise(speech, 5), rate, RATE)
    noisy_output, denoised = (
        compute_estoi(speech, round_trip(noisy, rate, denoise=denoise)) for denoise in (False, True)
    )
    assert denoised > noisy_output + 0.05


def test_denoising_raises_estoi_of_live_packets(speech):
    def round_trip_packets(denoise):
        encoder = vqspeech.Encoder(RATE, bitrate=1200, packet_ms=200, denoise=denoise)
        chunks = np.array_split(add_noise(speech, 5), 100)
        packets = [packet for chunk in chunks for packet in encoder.push(chunk)]
        return vqspeech.decode_packets(packets + encoder.flush())[0]

    assert (
        compute_estoi(speech, round_trip_packets(True))
        > compute_estoi(speech, round_trip_packets(False)) + 0.03
    )


def test_denoising_preserves_estoi_of_clean_speech(speech):
    assert (
        compute_estoi(speech, round_trip(speech))
        > compute_estoi(speech, round_trip(speech, denoise=False)) - 0.01
    )


def test_pause_keeps_low_stationary_residual_noise(speech):
    noisy = add_noise(
        np.concatenate([speech[: 3 * RATE], np.zeros(4 * RATE), speech[-3 * RATE :]]), 5
    )
    pause = slice(4 * RATE, 6 * RATE)
    levels = [compute_level_db(part) for part in np.split(round_trip(noisy)[pause], 10)]
    assert min(levels) > -85 and max(levels) < compute_level_db(noisy[pause]) - 15
    assert np.ptp(levels) < 10


VOICES = {
    "whisper": create_whisper,
    "shout": lambda speech: np.tanh(20 * signal.lfilter([1, -0.8], 1, speech)) / 2,
    "child": lambda speech: signal.resample_poly(speech, 4, 7),
    "song": lambda speech: create_song(0.8),
    "held notes": lambda speech: create_song(6),
}


@pytest.mark.parametrize("snr_db", [60, 15])
@pytest.mark.parametrize("name", VOICES)
def test_denoising_preserves_level_of_atypical_voices(speech, name, snr_db):
    voice = VOICES[name](speech)
    results = [round_trip(add_noise(voice, snr_db), denoise=denoise) for denoise in (False, True)]
    for start in range(0, len(voice) - RATE, RATE // 2):
        source, noisy_output, denoised = (
            compute_level_db(each[start:][: RATE // 2]) for each in (voice, *results)
        )
        assert source < compute_level_db(voice) - 6 or denoised > noisy_output - 3


def create_cry(seconds):
    pitch_hz = 420 + 90 * np.sin(2 * np.pi * seconds / 1.6)
    pulses = signal.sawtooth(2 * np.pi * np.cumsum(pitch_hz) / RATE)
    formants = sum(signal.lfilter(*signal.iirpeak(hz, 4, RATE), pulses) for hz in (1300, 2900))
    return formants * np.abs(np.sin(np.pi * seconds)) ** 0.5


def create_laugh(seconds):
    pulses = signal.sawtooth(2 * np.pi * np.cumsum(320 - 250 * (seconds % 0.22)) / RATE)
    source = pulses + create_white_noise(len(seconds) / RATE, -14)
    formants = sum(signal.lfilter(*signal.iirpeak(hz, 5, RATE), source) for hz in (850, 1400))
    return formants * np.maximum(np.sin(2 * np.pi * seconds / 0.22), 0) ** 3


def create_giggle(seconds):
    """Return vowel bursts of 25 ms, which are as short as clicks."""
    burst_phase = np.minimum(seconds % 0.19 / 0.025, 1)
    return create_song(0.5)[: len(seconds)] * np.sin(np.pi * burst_phase) ** 2


def create_chords(seconds):
    """Return plucked triads that change twice a second."""
    roots_hz = np.array([196, 262, 220, 294])[(2 * seconds).astype(int) % 4]
    partials = (
        np.sin(2 * np.pi * roots_hz * ratio * order * (seconds % 0.5)) / order**1.5
        for ratio in (1, 1.26, 1.5)
        for order in range(1, 7)
    )
    return sum(partials) * np.exp(-3 * (seconds % 0.5))


# Each sound's duration in seconds, and its samples at the given times.
FOREGROUND_SOUNDS = {
    "alarm": (2, lambda seconds: np.sin(2 * np.pi * 3100 * seconds) * (seconds % 1 < 0.5)),
    "tone": (12, lambda seconds: np.sin(2 * np.pi * 1000 * seconds)),
    "siren": (4, lambda seconds: np.sin(2 * np.pi * 900 * seconds + 250 * np.sin(6 * seconds))),
    "cry": (2, create_cry),
    "laugh": (2, create_laugh),
    "giggle": (2, create_giggle),
    "music": (24, create_chords),
}


@pytest.mark.parametrize("rate", [8000, 16000])
@pytest.mark.parametrize("name", FOREGROUND_SOUNDS)
def test_foreground_sound_between_sentences_stays_within_6_db(speech, name, rate):
    duration, create_sound = FOREGROUND_SOUNDS[name]
    sentence, sound = speech[: 3 * RATE], create_sound(np.arange(duration * RATE) / RATE)
    mixture = add_noise(
        np.concatenate([sentence, sound * sentence.std() / sound.std(), sentence]), 20
    )
    decoded = round_trip(signal.resample_poly(mixture, rate, RATE), rate, bitrate=1200)
    for start in range(len(sentence), len(sentence) + len(sound), RATE):
        expected, actual = (compute_level_db(each[start:][:RATE]) for each in (mixture, decoded))
        assert actual == pytest.approx(expected, abs=6)


def test_giggle_in_silence_keeps_its_level(speech):
    sentence, giggle = speech[: 3 * RATE], create_giggle(np.arange(2 * RATE) / RATE)
    giggle *= sentence.std() / giggle.std()
    recording = add_noise(np.concatenate([sentence, giggle, sentence]), 80)
    decoded = round_trip(recording, bitrate=1200, denoise=False)[len(sentence) :][: len(giggle)]
    assert compute_level_db(decoded) == pytest.approx(compute_level_db(giggle), abs=4)


def test_music_under_speech_is_suppressed(speech):
    music = create_chords(np.arange(len(speech)) / RATE)
    mixture = speech + music * speech.std() / music.std() * 10 ** (-5 / 20)
    noisy, denoised = (round_trip(mixture, denoise=denoise) for denoise in (False, True))
    assert compute_estoi(speech, denoised) > compute_estoi(speech, noisy) + 0.03


def test_denoising_preserves_talker_25_db_quieter(speech, sample):
    other = vqspeech.read_audio(sample / "cards" / "002.wav", RATE)[0]
    other *= speech.std() / other.std() * 10 ** (-25 / 20)
    both = add_noise(np.concatenate([speech[: 4 * RATE], other, speech[-3 * RATE :]]), 40)
    noisy_output, denoised = (
        round_trip(both, denoise=denoise)[4 * RATE :][: len(other)] for denoise in (False, True)
    )
    assert compute_level_db(denoised) > compute_level_db(noisy_output) - 2
    assert compute_estoi(other, denoised) > compute_estoi(other, noisy_output) - 0.03


@pytest.mark.parametrize("bitrate", [600, 1200])
def test_decoder_does_not_drift_from_the_search_in_held_notes(bitrate):
    source = add_noise(create_song(6), 15)
    decoded = round_trip(source, bitrate=bitrate, denoise=False)
    for expected, actual in zip(source.reshape(-1, RATE), decoded.reshape(-1, RATE), strict=True):
        assert compute_level_db(actual) == pytest.approx(compute_level_db(expected), abs=3)


@pytest.mark.parametrize("pause_db", [-200, -70, -45])
@pytest.mark.parametrize("seconds", [0.1, 0.3])
def test_denoising_preserves_isolated_word(speech, seconds, pause_db):
    word = speech[np.abs(speech).argmax() - RATE // 20 :][: round(seconds * RATE)]
    recording = np.pad(word, (5 * RATE, 4 * RATE - len(word))) + create_white_noise(9, pause_db)
    decoded = round_trip(recording)[5 * RATE :][: len(word)]
    assert compute_level_db(decoded) == pytest.approx(compute_level_db(word), abs=3)


def test_encoder_warns_when_most_power_is_removed(speech):
    with pytest.warns(UserWarning, match="seems to be noise.*denoise=False"):
        round_trip(create_white_noise(5, -20))
    with warnings.catch_warnings(action="error"):
        assert compute_level_db(round_trip(create_white_noise(5, -20), denoise=False)) > -23
        round_trip(add_noise(speech, 0))
        round_trip(np.concatenate([create_white_noise(30, -60), speech]))


@pytest.mark.parametrize("frequency_hz", [67.0, 107.2, 173.8, 254.1])
def test_squelch_tone_is_removed(speech, frequency_hz):
    wave = np.exp(2j * np.pi * frequency_hz * np.arange(len(speech)) / RATE)
    with_tone = speech + 2**0.5 * speech.std() * 10 ** (-12 / 20) * wave.imag
    assert (
        compute_estoi(speech, round_trip(with_tone, denoise=False))
        > compute_estoi(speech, round_trip(speech)) - 0.02
    )


@pytest.mark.parametrize("bitrate", [250, 400, 800])
def test_whisper_decodes_unvoiced(speech, bitrate):
    frames = vqspeech.features(round_trip(create_whisper(speech), bitrate=bitrate), RATE)
    assert np.mean(frames.voicing[frames.power_db > frames.level_db - 20] > 0.7) < 0.05


def test_comfort_noise_keeps_level_in_few_bytes(speech):
    files = [
        vqspeech.encode(np.concatenate([speech, pause, speech]), RATE, bitrate=600)
        for pause in (np.zeros(60 * RATE), create_white_noise(60, -70))
    ]
    assert len(files[1]) < 1.2 * len(files[0])
    assert compute_level_db(vqspeech.decode(files[1])[0][20 * RATE : 60 * RATE]) == pytest.approx(
        -70, abs=4
    )


def test_constant_quality_beats_constant_bitrate_at_equal_size(speech):
    talk = np.concatenate(
        [speech, create_white_noise(5, -70), speech[:RATE], create_white_noise(14, -70), speech]
    )
    data = vqspeech.encode(talk, RATE, quality=3)
    rates = range(250, 1200, 10)
    constant_rate_data = next(
        d for r in rates if len(d := vqspeech.encode(talk, RATE, bitrate=r)) >= len(data)
    )
    quality_estoi, bitrate_estoi = (
        compute_estoi(talk, vqspeech.decode(each)[0]) for each in (data, constant_rate_data)
    )
    assert quality_estoi > bitrate_estoi


@pytest.mark.parametrize("rate", [8000, 16000])
def test_size_rises_with_quality_and_respects_bitrate(speech, rate):
    samples = signal.resample_poly(speech[: 4 * RATE], rate, RATE)
    sizes = [len(vqspeech.encode(samples, rate, quality=quality)) for quality in (1, 3.5, 6, 10)]
    assert sizes == sorted(set(sizes))
    assert len(vqspeech.encode(samples, rate, quality=10, bitrate=500)) <= 4 * 500 / 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quality": 0}, "from 1 to 10"),
        ({"quality": float("nan")}, "from 1 to 10"),
        ({"quality": "high"}, "from 1 to 10"),
        ({"denoise": "no"}, "True or False"),
    ],
)
def test_invalid_option_is_named_in_error(speech, options, cause):
    with pytest.raises(vqspeech.VQSpeechError, match=cause):
        vqspeech.encode(speech, RATE, **options)
