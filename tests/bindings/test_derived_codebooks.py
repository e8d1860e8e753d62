"""A derived codebook's small file, in the C library, its examples and the JavaScript module."""

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.core.model_file import export_model

from ..codebook.derived import create_derived_codebook
from ..formats import frozen
from .builds import run_command, run_unchecked
from .c_host import HostError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def codebook():
    return create_derived_codebook()


@pytest.fixture(scope="module")
def archive(speech, codebook):
    return vqspeech.encode(speech[:32_000], 16000, codebook=codebook, embed_codebook=True)


def test_delta_codes_as_the_exported_model_does(host, codebook, speech):
    delta, model = codebook.to_bytes(), export_model(codebook)
    data = host.encode(speech[:32_000], 16000, bitrate=2000, model=delta)
    assert data == host.encode(speech[:32_000], 16000, bitrate=2000, model=model)
    samples = host.decode(data, model=delta)[0]
    np.testing.assert_array_equal(samples, host.decode(data, model=model)[0])
    assert np.corrcoef(samples, vqspeech.decode(data, codebook=codebook)[0])[0, 1] > 0.99


def test_unusable_codebook_is_reported(host, codebook, archive):
    complete = frozen.load_codebook("small").to_bytes()
    for data, code in (codebook.to_bytes()[:-9], "INVALID_CODEBOOK"), (complete, "EXPORT_NEEDED"):
        with pytest.raises(HostError, match=code):
            host.decode(archive, model=data)


def test_module_reads_an_embedded_delta_and_one_at_a_path(node_host, codebook, archive, tmp_path):
    codebook.save(path := tmp_path / "own.vqb")
    samples = node_host.decode(archive)[0]
    assert len(samples) == 32_000
    np.testing.assert_array_equal(samples, node_host.decode(archive, model=str(path))[0])


def test_examples_take_a_delta(native_directory, codebook, archive, speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    codebook.save("own.vqb")
    soundfile.write("speech.wav", speech[:16_000], 16000)
    encoder, decoder = native_directory / "vqs_encode", native_directory / "vqs_decode"
    base, other = native_directory / "wideband-2.vqm", native_directory / "wideband-1.vqm"
    data = run_command(encoder, base, "own.vqb", "speech.wav", "-", 800)
    run_command(decoder, base, "own.vqb", "-", "own.wav", input=data)
    run_command(decoder, base, "-", "archive.wav", input=archive)
    assert [soundfile.info(path).duration for path in ("own.wav", "archive.wav")] == [1, 2]
    assert b"pass wideband-2.vqm" in run_unchecked(decoder, other, "-", "-", input=archive).stderr


def test_example_finds_the_base_among_several_models(native_directory, archive, talk, tmp_path):
    models = (native_directory / f"{name}.vqm" for name in ("narrowband-2", "wideband-2"))
    data, output_path = vqspeech.encode(talk[:8000], 8000) + archive, tmp_path / "output.wav"
    run_command(native_directory / "vqs_decode", *models, "-", output_path, input=data)
    assert soundfile.info(output_path).duration == 3
