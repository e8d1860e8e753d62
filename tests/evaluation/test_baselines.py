import io
import os
import shutil

import av
import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech import VQSpeechError
from vqspeech.evaluation import baselines

# At this sample rate neither side resamples.
OPUS_NATIVE_RATE = 48000


def install_failing_codec2(directory, monkeypatch, pattern):
    """Put wrappers on `PATH` that fail in modes matching `pattern`, and otherwise run Codec 2."""
    for name in ("c2enc", "c2dec"):
        (directory / name).write_text(
            f'#!/bin/sh\ncase "$1" in {pattern}) exit 1;; esac\nexec "{shutil.which(name)}" "$@"\n'
        )
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")


def test_unsupported_codec2_mode_is_skipped_with_warning(
    require_codec2, sample, tmp_path, monkeypatch
):
    install_failing_codec2(tmp_path, monkeypatch, "450")
    with pytest.warns(UserWarning, match="no mode 450"):
        result = vqspeech.report(sample / "reader" / "0880.wav", bitrates=[400], against="codec2")
    assert [row["bitrate"] for row in result["baselines"]] == [700, 1200, 3200]
    assert {row["against"] for row in result["differences"]} == {"Codec 2 700C"}


def test_codec2_failure_in_every_mode_raises(sample, tmp_path, monkeypatch):
    install_failing_codec2(tmp_path, monkeypatch, "*")
    with pytest.raises(VQSpeechError, match="every mode"):
        vqspeech.report(sample / "cards" / "001.wav", against="codec2")


def test_opus_round_trip_matches_libopus_in_libsndfile(sample):
    samples = vqspeech.read_audio(sample / "reader" / "0880.wav", OPUS_NATIVE_RATE)[0]
    samples *= baselines.OPUS_PEAK_LEVEL / np.abs(samples).max()
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts = OPUS_NATIVE_RATE, 0
    file = io.BytesIO()
    with av.open(file, "w", "ogg") as container:
        stream = container.add_stream(
            "libopus",
            OPUS_NATIVE_RATE,
            dict(baselines._OPUS_OPTIONS),
            layout="mono",
            format="flt",
            bit_rate=6000,
        )
        container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    expected = soundfile.read(file, dtype="float32")[0]
    np.testing.assert_allclose(
        baselines.round_trip_opus(samples, OPUS_NATIVE_RATE, 6000)[0], expected, atol=1e-3
    )


@pytest.mark.parametrize("sample_rate", [8000, 16000])
@pytest.mark.parametrize("sample_count", [1, 479, 480, 959, 960, 961, 1900, 1920])
def test_opus_round_trip_preserves_length(sample_rate, sample_count):
    samples = np.random.default_rng(0).standard_normal(sample_count, np.float32)
    assert len(baselines.round_trip_opus(samples, sample_rate, 6000)[0]) == sample_count
