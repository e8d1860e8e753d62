from dataclasses import replace

import numpy as np
import pytest
import soundfile
from pystoi import stoi

import vqspeech
from vqspeech.errors import VQSpeechError


def measure_estoi(samples, rate, codebook, **settings):
    data = vqspeech.encode(samples, rate, codebook=codebook, **settings)
    decoded, decoded_rate = vqspeech.decode(data, codebook=codebook)
    assert (len(decoded), decoded_rate) == (len(samples), rate)
    return stoi(samples, decoded, rate, extended=True)


@pytest.mark.slow
def test_larger_classic_codebook_improves_estoi_within_bitrate(sample, talk, fixed_rate_codebook):
    large = vqspeech.train(sample / "reader", config="classic", size=256)
    assert (
        measure_estoi(talk, 8000, large)
        > measure_estoi(talk, 8000, fixed_rate_codebook) + 0.03
        > 0.5
    )
    assert 8 * len(vqspeech.encode(talk[:16000], 8000, codebook=large)) / 2 <= 1100


@pytest.mark.slow
def test_training_and_held_out_distortion_decrease(fixed_rate_codebook):
    history = fixed_rate_codebook.history
    assert np.diff([point.distortion for point in history]).max() <= 1e-9
    assert history[-1].held_out < history[0].held_out


@pytest.mark.slow
def test_variable_rate_codebook_generalizes_to_unseen_speaker(sample, small_codebook):
    samples, rate = vqspeech.read_audio(sample / "cards" / "005.wav", 8000)
    low, high = (measure_estoi(samples, rate, small_codebook, bitrate=bits) for bits in (300, 1200))
    assert high > max(low, 0.4)


@pytest.mark.parametrize("base", ["default", "classic"])
@pytest.mark.slow
def test_wideband_codebook_preserves_high_band_power(sample, small_config, base):
    config = small_config if base == "default" else vqspeech.load_config(base)
    codebook = vqspeech.train(sample, config=replace(config, sample_rate=16000), size=64)
    samples, rate = vqspeech.read_audio(sample / "reader" / "0870.wav")
    assert measure_estoi(samples, rate, codebook) > 0.55
    decoded = vqspeech.decode(vqspeech.encode(samples, rate, codebook=codebook), codebook=codebook)
    high_band_powers = [
        np.sum(np.abs(np.fft.rfft(x)[len(x) // 4 :]) ** 2) for x in (samples, decoded[0])
    ]
    assert abs(10 * np.log10(high_band_powers[1] / high_band_powers[0])) < 6


@pytest.mark.slow
def test_codebook_is_independent_of_thread_count_and_file_order(
    sample, small_config, small_codebook, fixed_rate_codebook
):
    files = sorted(sample.glob("reader/*.wav"), reverse=True)
    for config, expected in [(small_config, small_codebook), ("classic", fixed_rate_codebook)]:
        retrained = vqspeech.train(files, config=config, size=16, threads=3)
        assert retrained.to_bytes() == expected.to_bytes()


@pytest.mark.slow
def test_resumed_training_produces_identical_bytes(sample, small_config, small_codebook, tmp_path):
    steps, counts = [], []

    def train_with_checkpoint(stop_at):
        def record_progress(step, done, total):
            steps.append(step)
            counts.append((done, total))
            if step == stop_at:
                raise KeyboardInterrupt

        steps.clear()
        return vqspeech.train(
            sample / "reader",
            config=small_config,
            checkpoint=tmp_path / "checkpoint",
            progress=record_progress,
        )

    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoint("round 3 of 3")
    assert counts == sorted(counts) and len({total for _, total in counts}) == 1
    assert train_with_checkpoint(None).to_bytes() == small_codebook.to_bytes()
    assert "round 1 of 3" not in steps
    # The checkpoint must outlive the run, since the caller has not saved the codebook yet.
    assert train_with_checkpoint(None).to_bytes() == small_codebook.to_bytes()
    assert "round 3 of 3" not in steps


@pytest.mark.slow
def test_checkpoint_is_ignored_after_corpus_changes(talk, small_config, tmp_path):
    def train_with_checkpoint(samples, checkpoint):
        vqspeech.write_audio(tmp_path / "take.wav", samples, 8000, force=True)
        config = replace(small_config, stages=1, augment=False)
        return vqspeech.train(tmp_path / "take.wav", config=config, checkpoint=checkpoint).identity

    assert train_with_checkpoint(talk[:48000], tmp_path / "checkpoint") != train_with_checkpoint(
        talk[-48000:], tmp_path / "checkpoint"
    )


@pytest.mark.parametrize("config", ["default", "classic"])
def test_short_corpus_error_states_required_duration(config, talk, tmp_path):
    soundfile.write(tmp_path / "short.wav", talk[:16000], 8000)
    with pytest.raises(VQSpeechError, match=r"1024 codewords need at least \d+ s"):
        vqspeech.train(tmp_path, config=config, size=1024)


@pytest.mark.parametrize("config", ["default", "classic"])
@pytest.mark.parametrize("gain", [0, 1], ids=["silence", "loop"])
@pytest.mark.slow
def test_train_rejects_repetitive_audio(config, gain, talk, tmp_path):
    soundfile.write(tmp_path / "loop.wav", gain * np.tile(talk[8000:11200], 250), 8000)
    with pytest.raises(VQSpeechError, match="varied speech"):
        vqspeech.train(tmp_path, config=config, size=1024)


def test_nan_sample_error_names_file(sample, tmp_path):
    soundfile.write(tmp_path / "broken.wav", [0.1, np.nan], 8000, "FLOAT")
    with pytest.raises(VQSpeechError, match=r"broken\.wav"):
        vqspeech.train([sample, tmp_path], config="classic", size=16)
