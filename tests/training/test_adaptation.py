import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from pystoi import stoi

import vqspeech
from vqspeech.audio.corpus import build_corpus
from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.nn import Layer
from vqspeech.training import compute_bit_savings
from vqspeech.training.adaptation import trainer
from vqspeech.training.adaptation.postfilter import adapt_postfilter
from vqspeech.training.adaptation.scoring import score_codebook
from vqspeech.training.adaptation.selection import is_improvement
from vqspeech.training.adaptation.speech import read_speech
from vqspeech.training.learners import LearningRates
from vqspeech.training.sampling import CorpusIndex, TaskRunner
from vqspeech.utils.progress import ignore_progress

# Scales pitch and formants outside the bundled codebooks' training data, so adaptation gains more.
SPEED = 1.5
RUNNER = TaskRunner(None, None, ignore_progress)


def read_atypical_clips(sample, sample_rate):
    recordings = map(vqspeech.read_audio, sorted(sample.glob("reader/*.wav")))
    return [soxr.resample(samples, SPEED * rate, sample_rate) for samples, rate in recordings]


def measure_mean_estoi(samples, sample_rate, codebook):
    """Return the mean ESTOI over many bit rates, since a short clip's score is noisy at each."""
    scores = []
    for bitrate in range(400, 801, 20):
        data = vqspeech.encode(
            samples, sample_rate, bitrate=bitrate, codebook=codebook, denoise=False
        )
        decoded, _ = vqspeech.decode(data, codebook=codebook)
        scores.append(stoi(samples, decoded, sample_rate, extended=True))
    return np.mean(scores)


def read_speech_of(sources, sample_rate=None):
    index = CorpusIndex.from_corpus(build_corpus(sources, sample_rate), 8000, RUNNER)
    return read_speech(index, np.random.default_rng(0), RUNNER)


@pytest.fixture(scope="module", params=[("speech-1", "speech-1"), ("wideband-2", None)])
def adaptation(request, sample):
    """Return a bundled codebook, its adaptation to an atypical speaker, and a held-out clip."""
    name, start_argument = request.param
    start = Codebook.load(name)
    *clips, held_out = read_atypical_clips(sample, start.config.sample_rate)
    with pytest.MonkeyPatch.context() as monkeypatch:
        # On 3 s of held-out speech, the significance test would sometimes fail by chance.
        monkeypatch.setattr(trainer, "is_improvement", lambda *_: True)
        adapted = vqspeech.train(clips, start.config.sample_rate, start=start_argument)
    return start, adapted, held_out


@pytest.mark.slow
def test_adaptation_improves_estoi_on_held_out_speech(adaptation):
    start, adapted, held_out = adaptation
    before, after = (
        measure_mean_estoi(held_out, start.config.sample_rate, codebook)
        for codebook in (start, adapted)
    )
    assert after > before + 0.005
    assert compute_bit_savings(adapted)[600] > 0


@pytest.mark.slow
def test_adapted_codebook_is_a_small_delta_with_the_same_config(adaptation):
    start, adapted, _ = adaptation
    assert len(adapted.to_bytes()) <= 500_000
    loaded = Codebook.from_bytes(adapted.to_bytes())
    assert (loaded.base_name, loaded.config) == (start.base_name, start.config)
    assert loaded.identity == adapted.identity != start.identity
    assert compute_bit_savings(loaded) == compute_bit_savings(adapted)
    assert (loaded.waveform_model is None) == (start.waveform_model is None)


@pytest.mark.slow
def test_harmful_iteration_stops_training_and_keeps_the_bundled_tables(talk, monkeypatch):
    monkeypatch.setattr(trainer, "_RATES", LearningRates(0.1, 0.5, 1.0))
    monkeypatch.setattr(trainer, "_SAMPLE_SECONDS_RANGE", (20.0, 20.0))
    codebook = vqspeech.train(talk, 8000)
    assert len(talk) > 20 * 8000 and codebook.steps_done("round") == 1
    assert codebook.identity == Codebook.load("narrowband-2").identity
    assert compute_bit_savings(codebook) == {600: 0, 1600: 0, 6000: 0}


@pytest.mark.slow
def test_resumed_adaptation_on_more_threads_produces_identical_bytes(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SAMPLE_SECONDS_RANGE", (20.0, 20.0))
    monkeypatch.setattr(trainer, "_MIN_IMPROVEMENT", -1.0)
    clips, reports = read_atypical_clips(sample, 8000) * 2, []
    options = {"start": "speech-1", "checkpoint": tmp_path / "checkpoint"}

    def copy_checkpoint(step, done, total):
        reports.append((done, total))
        if step == "round 2 of 2":
            (tmp_path / "copy").write_bytes(options["checkpoint"].read_bytes())

    expected = vqspeech.train(clips, 8000, threads=1, progress=copy_checkpoint, **options)
    assert reports == sorted(reports) and reports[-1][0] == reports[0][1]
    (tmp_path / "copy").replace(options["checkpoint"])
    steps = set()
    resumed = vqspeech.train(
        clips, 8000, threads=3, progress=lambda step, *_: steps.add(step), **options
    )
    assert resumed.to_bytes() == expected.to_bytes()
    assert "round 1 of 2" not in steps


@pytest.mark.slow
def test_postfilter_fit_removes_a_gain_error(sample):
    bundled = Codebook.load("wideband-2")
    weights, clips = bundled.postfilter_network, read_atypical_clips(sample, 16000)
    *others, last = weights.frame_network.layers
    # This attenuates the upper three quarters of the 64 bands by 17 dB.
    biases = last.layers[0].biases - 1.0 * (np.arange(128) >= 64 + 16)
    last = replace(last, layers=(Layer.from_float(last.layers[0].matrix, biases),))
    network = replace(weights.frame_network, layers=(*others, last))
    damaged = replace(bundled, postfilter_network=replace(weights, frame_network=network))
    fitted = adapt_postfilter(damaged, clips[:-1], RUNNER)
    expected, before, after = (
        score_codebook(codebook, clips[-1:], [2000], "", RUNNER)[2000][0]
        for codebook in (bundled, damaged, fitted)
    )
    assert before > expected + 0.2 and after - expected < 0.5 * (before - expected)


def test_bit_savings_match_a_power_law():
    def create_point(step, bitrate, equivalent_bitrate):
        return CurvePoint(step, bitrate, 0, equivalent_bitrate**-0.7, None)

    points = [create_point("start", rate, rate) for rate in (600, 900)]
    codebook = replace(
        Codebook.load("speech-1"), history=(*points, create_point("adapted", 600, 800))
    )
    assert compute_bit_savings(codebook) == {600: pytest.approx(0.25)}
    assert compute_bit_savings(Codebook.load("speech-1")) == {}


@pytest.mark.parametrize(
    ("distortion", "expected"), [(0.6, 1 - 600 / 1200), (1.0, 0), (1 / 0.9, 1 - 600 / 400)]
)
def test_bit_saving_follows_curve_whose_slope_changes(distortion, expected):
    curve = {600: 1.0, 900: 0.9, 1600: 0.4, 2400: 0.3}
    points = [CurvePoint("start", rate, 0, value, None) for rate, value in curve.items()]
    history = (*points, CurvePoint("adapted", 600, 1, distortion, None))
    codebook = replace(Codebook.load("speech-1"), history=history)
    assert compute_bit_savings(codebook) == {600: pytest.approx(expected)}


@pytest.mark.parametrize(
    ("base_gain", "high_rate_gain", "expected"),
    [(0.1, 0.05, True), (0.1, 0.0, True), (0.005, 0.05, False), (0.1, -0.05, False)],
)
def test_improvement_needs_a_significant_gain_and_no_loss(base_gain, high_rate_gain, expected):
    noise, zeros = np.tile([0.03, -0.03], 5), np.zeros(10)
    scores = {600: noise - base_gain, 6000: noise - high_rate_gain}
    assert is_improvement(scores, {600: zeros, 6000: zeros}) is expected


@pytest.mark.parametrize("directory_count", [1, 20])
def test_held_out_speech_shares_no_samples_with_training_speech(directory_count, tmp_path):
    # Each file is a square wave whose amplitude identifies it.
    for index in range(20):
        directory = Path(tmp_path, f"{index % directory_count:02}")
        directory.mkdir(exist_ok=True)
        samples = np.tile([1, -1], 4000 * (2 + index % 3)) * (index + 1) / 32
        soundfile.write(directory / f"{index:02}.wav", samples, 8000)
    training, held_out = (set(np.abs(np.concatenate(clips))) for clips in read_speech_of(tmp_path))
    assert len(training | held_out) == 20 and 4 <= len(held_out) <= 8
    # Only the files at the ends of a run are split, and no directory is.
    assert len(training & held_out) <= (2 if directory_count == 1 else 0)


def test_mixed_sample_rates_are_resampled(talk):
    speech = read_speech_of([(talk[:40_000], 8000), (soxr.resample(talk[:40_000], 1, 6), 48000)])
    assert sum(map(len, speech.training)) == pytest.approx(0.75 * 80_000, abs=10)


@pytest.mark.parametrize(
    ("speech_seconds", "silent_seconds", "expected_message"),
    [(3, 0, r"at least 4 s .* 3\.0 s"), (0, 30, r"0\.0 s that is not silent"), (0, 0, "4 s")],
)
def test_too_little_speech_raises(talk, speech_seconds, silent_seconds, expected_message):
    samples = np.pad(talk[: 8000 * speech_seconds], (0, 8000 * silent_seconds))
    with pytest.raises(VQSpeechError, match=expected_message):
        vqspeech.train(samples, 8000)


def test_noise_gives_a_warning():
    noise = np.random.default_rng(0).normal(0, 0.1, 40_000)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="not speech"):
        vqspeech.train(noise, 8000, start="speech-1")


@pytest.mark.parametrize("options", [{"start": "none"}, {"config": "default"}, {"size": 16}])
def test_start_none_or_a_config_trains_from_nothing(talk, options):
    with pytest.raises(VQSpeechError, match="codewords need at least"):
        vqspeech.train(talk[:8000], 8000, **options)
