"""Each function that takes `channel` must give the result for a mono copy of that channel."""

import io

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.errors import VQSpeechError

RATE = 8000

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def stereo(talk):
    frames = np.stack([talk[: 3 * RATE], talk[8 * RATE : 11 * RATE]], axis=1)
    return np.rint(frames * 32767).astype(np.int16)


@pytest.fixture
def paths(stereo, tmp_path):
    """Return the paths of the stereo recording and of its second channel."""
    soundfile.write(tmp_path / "stereo.wav", stereo, RATE)
    soundfile.write(tmp_path / "right.wav", stereo[:, 1], RATE)
    return tmp_path / "stereo.wav", tmp_path / "right.wav"


def serialize_audio(samples, audio_format):
    sink = io.BytesIO()
    soundfile.write(sink, samples, RATE, format=audio_format)
    return sink.getvalue()


def run_streaming_encoder(encoder, samples):
    chunks = [np.zeros(0), *np.array_split(samples, 7)]
    return [output for chunk in chunks for output in encoder.push(chunk)] + encoder.flush()


ENCODERS = {
    "file": lambda samples, **options: vqspeech.encode(samples, RATE, **options),
    "max_bytes": lambda samples, **options: vqspeech.encode(
        samples, RATE, max_bytes=300, **options
    ),
    "packets": lambda samples, **options: vqspeech.encode_packets(samples, RATE, tag=1, **options),
    "parity": lambda samples, **options: vqspeech.encode_packets(
        samples, RATE, tag=1, loss=0.2, **options
    ),
    "live": lambda samples, **options: run_streaming_encoder(
        vqspeech.Encoder(RATE, tag=1, **options), samples
    ),
    "frames": lambda samples, **options: run_streaming_encoder(
        vqspeech.FrameEncoder(RATE, **options), samples
    ),
    "tokens": lambda samples, **options: vqspeech.tokenize(
        samples, RATE, depth=2, **options
    ).envelope.tolist(),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_code_only_the_selected_channel(stereo, name):
    assert ENCODERS[name](stereo, channel=2) == ENCODERS[name](stereo[:, 1])
    with pytest.raises(VQSpeechError, match="no channel 3; choose from 1 to 2"):
        ENCODERS[name](stereo, channel=3)


@pytest.mark.parametrize("channel", [0, -1, 1.5, "left", True, 65])
def test_invalid_channel_is_rejected_before_any_input(paths, channel):
    with pytest.raises(VQSpeechError, match="`channel=`"):
        vqspeech.Encoder(RATE, channel=channel)
    with pytest.raises(VQSpeechError, match="`channel=`"):
        vqspeech.report(paths[0], channel=channel)


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "MP3"])
@pytest.mark.parametrize("channel", [1, 2])
def test_reader_matches_the_channel_that_soundfile_reads(stereo, audio_format, channel):
    data = serialize_audio(stereo, audio_format)
    expected = soundfile.read(io.BytesIO(data))[0][:, channel - 1]
    samples, _ = vqspeech.read_audio(io.BytesIO(data), channel=channel)
    np.testing.assert_allclose(samples, expected, atol=1e-4)


def test_channel_is_selected_in_each_concatenated_file(stereo):
    data = serialize_audio(stereo, "WAV") + serialize_audio(stereo[:, ::-1], "WAV")
    samples, _ = vqspeech.read_audio(io.BytesIO(data), channel=1)
    np.testing.assert_array_equal(samples * 32768, stereo.T.ravel())


def test_mono_file_has_only_channel_1(paths):
    expected, _ = vqspeech.read_audio(paths[1])
    np.testing.assert_array_equal(vqspeech.read_audio(paths[1], channel=1)[0], expected)
    with pytest.raises(
        VQSpeechError, match=r"right\.wav: there is no channel 2; the audio is mono"
    ):
        vqspeech.read_audio(paths[1], channel=2)


def test_training_and_classification_use_the_selected_channel(stereo, paths):
    options = {"config": "speaker", "size": 4, "threads": 1}
    expected = vqspeech.train(paths[1], **options)
    for source in paths[0], (stereo, RATE):
        assert vqspeech.train(source, channel=2, **options).identity == expected.identity
    (row,) = vqspeech.classify(paths[0], {"right": expected}, channel=2)
    assert row["scores"] == vqspeech.classify(paths[1], {"right": expected})[0]["scores"]


def test_report_scores_the_selected_channel_and_skips_files_without_it(stereo, paths):
    options = {"pesq": False, "threads": 1}
    (expected,) = vqspeech.report(paths[1], **options)["files"]
    with pytest.warns(UserWarning, match="right.wav.*no channel 2"):
        rows = vqspeech.report([*paths, (stereo, RATE)], channel=2, **options)["files"]
    assert [row["estoi"] for row in rows] == pytest.approx([expected["estoi"]] * 2)


def test_compare_selects_the_channel_of_the_reference_only(paths):
    (row,) = vqspeech.compare(*paths, channel=2, pesq=False, threads=1)["files"]
    assert row["estoi"] == pytest.approx(1, abs=1e-3)
