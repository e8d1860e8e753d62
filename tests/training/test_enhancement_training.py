import sys
from dataclasses import replace

import pytest
from pystoi import stoi

import vqspeech

FAST_SETTINGS = {"size": 16, "stages": 2, "rounds": 1, "detail_stages": 6, "detail_rounds": 1}


@pytest.fixture(scope="module")
def config():
    return replace(vqspeech.load_config(), augment=False, **FAST_SETTINGS)


@pytest.fixture(scope="module")
def training_result(sample, config, tmp_path_factory):
    """Return a trained codebook, and the contents of its checkpoint before each step."""
    checkpoint, checkpoints = tmp_path_factory.mktemp("enhancement") / "checkpoint", {}

    def record_checkpoint(step, done, total):
        checkpoints.setdefault(step, checkpoint.exists() and checkpoint.read_bytes())

    return vqspeech.train(
        sample / "reader", config=config, checkpoint=checkpoint, progress=record_checkpoint
    ), checkpoints


def measure_estoi(codebook, path, bitrate):
    samples, rate = vqspeech.read_audio(path)
    data = vqspeech.encode(samples, rate, bitrate=bitrate, codebook=codebook)
    return stoi(samples, vqspeech.decode(data, codebook=codebook)[0], rate, extended=True)


@pytest.mark.slow
def test_enhancement_layer_improves_estoi_for_unseen_speaker(sample, training_result):
    codebook = vqspeech.Codebook.from_bytes(training_result[0].to_bytes())
    base_layer = codebook.replace_quantizer(codebook.get_variable_rate_quantizer().base_layer)
    path = sample / "cards" / "005.wav"
    assert measure_estoi(codebook, path, 2400) > measure_estoi(base_layer, path, 2400) + 0.05


@pytest.mark.slow
def test_training_resumes_within_enhancement_phase(sample, config, training_result, tmp_path):
    (tmp_path / "checkpoint").write_bytes(training_result[1]["detail 1 of 1"])
    resumed = vqspeech.train(
        sample / "reader", config=config, checkpoint=tmp_path / "checkpoint", threads=3
    )
    assert resumed.to_bytes() == training_result[0].to_bytes()


def test_missing_torch_raises_before_training(sample, config, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("vqspeech.training.perceptual")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(vqspeech.VQSpeechError, match=r"torch.*`perceptual` extra"):
        vqspeech.train(sample, config=replace(config, corrector_width=32), progress=pytest.fail)


@pytest.mark.slow
def test_postfilter_training_reduces_loss_and_preserves_identity(
    sample, config, training_result, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    from vqspeech.training import trainer
    from vqspeech.training.perceptual import trainer as postfilter_trainer

    # A randomly initialised model needs no download, and still gives a usable loss.
    sizes = {"d_model": 48, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 1}
    transformers.set_seed(0)
    untrained = transformers.WhisperModel(transformers.WhisperConfig(**sizes))
    monkeypatch.setattr(
        transformers.WhisperModel, "from_pretrained", lambda name, **options: untrained
    )
    monkeypatch.setattr(postfilter_trainer, "_STEPS_PER_ITERATION", 40)
    for step in ("train_variable_rate", "train_enhancement_layer"):
        monkeypatch.setattr(trainer, step, lambda *arguments: training_result[0])
    # With more than one thread, torch's busy-waiting is very slow on a loaded machine.
    postfilter_config = replace(
        config, corrector_width=32, corrector_channels=4, corrector_steps=120
    )
    codebook = vqspeech.Codebook.from_bytes(
        vqspeech.train(sample / "reader", config=postfilter_config, threads=1).to_bytes()
    )
    distances = [point.distortion for point in codebook.history if point.step == "corrector"]
    assert len(distances) == 3 and distances[-1] < distances[0]
    assert codebook.identity == training_result[0].identity
    assert codebook.postfilter_network is not None
