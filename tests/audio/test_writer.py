import io
import itertools
import shutil
import tempfile
import wave
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from vqspeech.audio import decode_raw_pcm, encode_raw_pcm, read_audio, write_audio, writer
from vqspeech.audio.writer import Spool
from vqspeech.errors import VQSpeechError


def test_wav_output_is_exact_for_array_and_chunk_input(tmp_path, speech):
    write_audio(tmp_path / "a.wav", speech, 16000)
    chunked = io.BytesIO()
    write_audio(chunked, iter(np.array_split(speech, 7)), 16000)
    assert chunked.getvalue() == (tmp_path / "a.wav").read_bytes()
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getparams()[:4] == (1, 2, 16000, len(speech))
        assert file.readframes(len(speech)) == (speech * 32768).astype("<i2").tobytes()


@pytest.mark.parametrize(
    ("name", "magic"),
    [
        ("a.FLAC", b"fLaC"),
        ("a.ogg", b"vorbis"),
        ("a.opus", b"OpusHead"),
        ("a.mp3", b"Xing"),
        ("a.aiff", b"AIFF"),
        ("a.au", b".snd"),
        ("a.caf", b"caff"),
        ("a", b"WAVE"),
    ],
)
def test_suffix_selects_format(tmp_path, speech, name, magic):
    write_audio(tmp_path / name, speech, 16000)
    assert magic in (tmp_path / name).read_bytes()[:64]
    assert np.corrcoef(soundfile.read(tmp_path / name)[0], speech)[0, 1] > 0.97


@pytest.mark.parametrize("peak", [4.0, 32768.0])
def test_overloaded_signal_is_attenuated_with_warning(tmp_path, speech, peak):
    normalized = speech / np.abs(speech).max()
    with pytest.warns(UserWarning, match="attenuated"):
        write_audio(tmp_path / "a.wav", np.array_split(normalized * peak, 9), 16000)
    np.testing.assert_allclose(
        soundfile.read(tmp_path / "a.wav")[0], 0.98 * normalized, atol=2**-15
    )


@pytest.mark.filterwarnings("error")
def test_full_scale_does_not_overflow_and_float_output_is_unscaled(tmp_path):
    write_audio(tmp_path / "a.wav", np.array([1.0, -1.0]), 8000)
    assert soundfile.read(tmp_path / "a.wav", dtype="int16")[0].tolist() == [32767, -32768]
    write_audio(tmp_path / "b.wav", np.array([2.0, -3e4]), 8000, floating=True)
    assert soundfile.read(tmp_path / "b.wav")[0].tolist() == [2.0, -3e4]


def test_oversized_wav_is_written_as_rf64(tmp_path, speech, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_32_BIT_BYTES", 1000)
    write_audio(tmp_path / "a.wav", speech, 16000)
    assert (tmp_path / "a.wav").read_bytes().startswith(b"RF64")


@pytest.mark.parametrize(
    ("name", "samples", "rate", "cause"),
    [
        ("a.xyz", [0.0], 8000, "use one of .wav"),
        ("a.opus", [0.0], 44100, "44100 Hz"),
        ("a.ogg", [0.0], 768000, "768000 Hz"),
        ("a.flac", [], 8000, "zero samples"),
        ("a.wav", [np.nan], 8000, "NaN"),
    ],
)
def test_failed_write_creates_no_file(tmp_path, name, samples, rate, cause):
    with pytest.raises(VQSpeechError, match=cause):
        write_audio(tmp_path / name, np.array(samples), rate)
    assert not list(tmp_path.iterdir())


def test_raw_pcm_chunks_may_split_a_sample(speech):
    data = b"".join(encode_raw_pcm(np.array_split(speech, 5), 16000))
    assert data == (speech * 32768).astype("<i2").tobytes()
    byte_chunks = (data[start : start + 333] for start in range(0, len(data), 333))
    np.testing.assert_array_equal(np.concatenate(list(decode_raw_pcm(byte_chunks))), speech)


@pytest.mark.filterwarnings("error")
def test_limiting_isolated_peaks_preserves_level(tmp_path, speech):
    loud = 1.3 * speech / np.abs(speech).max()
    write_audio(tmp_path / "a.wav", loud, 16000)
    result = soundfile.read(tmp_path / "a.wav")[0]
    assert result.std() == pytest.approx(loud.std(), rel=0.05)
    assert np.mean(np.abs(result - loud) <= 2**-15) > 0.95
    assert np.count_nonzero(np.abs(result) > 0.999) == 0


def test_raw_pcm_limiter_is_smooth_and_independent_of_chunk_boundaries():
    time = np.arange(20_003)
    tone = np.sin(time * 2 * np.pi / 20).astype(np.float32)
    samples = tone * np.where((time > 4010) & (time < 8000), 3, 0.5).astype(np.float32)
    with pytest.warns(UserWarning, match="full scale"):
        (data,) = {b"".join(encode_raw_pcm(np.array_split(samples, n), 8000)) for n in (1, 7, 999)}
    result = np.frombuffer(data, "<i2") / 32768
    assert np.abs(result).max() < 0.981
    np.testing.assert_allclose(result[4011:8000], 0.98 * tone[4011:8000], atol=1e-4)
    np.testing.assert_allclose(result[:3900], samples[:3900], atol=1e-4)
    np.testing.assert_allclose(result[8100:], samples[8100:], atol=1e-4)


@pytest.fixture
def mock_small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1e7, free=1e6))


def test_sample_count_exceeding_free_space_is_rejected_before_reading(tmp_path, mock_small_disk):
    failing_chunks = iter(lambda: pytest.fail("a chunk was requested"), None)
    with pytest.raises(
        VQSpeechError, match=r"a\.wav: the output needs 1\.2 MB, and 1\.0 MB is free"
    ):
        write_audio(tmp_path / "a.wav", failing_chunks, 8000, sample_count=600_000)
    assert not list(tmp_path.iterdir())
    for name, count in (("a.wav", 400_000), ("a.flac", 600_000)):
        write_audio(tmp_path / name, np.zeros(count), 8000, sample_count=count)
        assert soundfile.info(tmp_path / name).frames == count


def test_unbounded_input_is_rejected_when_it_exceeds_free_space(tmp_path, mock_small_disk):
    with pytest.raises(VQSpeechError, match="is free"):
        write_audio(tmp_path / "a.wav", itertools.repeat(np.zeros(9000)), 8000)


def test_spool_uses_two_bytes_per_sample_and_none_for_silence(speech):
    storage = io.BytesIO()
    spool = Spool(storage, floating=False)
    blocks = [speech, np.full(99_999, 1e-6, np.float32), 64 * speech]
    for block in blocks:
        spool.append(block)
    assert storage.tell() == 2 * 2 * len(speech)
    replayed = np.split(np.concatenate(list(spool)), [len(speech), -len(speech)])
    for restored, block in zip(replayed, blocks, strict=True):
        half_step = max(1, np.abs(block).max()) / 65536
        np.testing.assert_allclose(restored, block, atol=1.01 * half_step)


def test_chunk_producer_may_reuse_its_buffer(tmp_path):
    def generate_chunks():
        buffer = np.empty(50_000, np.float32)
        for level in (0.25, 0.5, 0.75):
            buffer[:] = level
            yield buffer

    write_audio(tmp_path / "a.wav", generate_chunks(), 8000)
    expected = np.repeat([0.25, 0.5, 0.75], 50_000)
    np.testing.assert_array_equal(soundfile.read(tmp_path / "a.wav")[0], expected)


@pytest.mark.parametrize("length", [9, 99_999])
def test_full_temporary_directory_is_reported_by_writer_and_reader(monkeypatch, length):
    wav = io.BytesIO()
    write_audio(wav, np.ones(length), 8000)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    expected_message = f"temporary directory {tempfile.gettempdir()} .*TMPDIR"
    with pytest.raises(VQSpeechError, match=expected_message):
        write_audio(io.BytesIO(), np.ones(length), 8000)
    with pytest.raises(VQSpeechError, match=expected_message):
        read_audio(io.BytesIO(wav.getvalue()))
