import io
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from av.stream import Disposition
from scipy.signal import resample_poly

from vqspeech.audio import open_audio, read_audio
from vqspeech.errors import VQSpeechError

RATE = 16000
CODECS = {"matroska": "flac", "mp4": "alac", "ogg": "flac"}

pytestmark = pytest.mark.filterwarnings("error")


def create_track_spec(samples, rate=RATE, start=0, language=None, disposition=None):
    return samples, rate, start, language, disposition


def mux_tracks(container, *tracks):
    sink = io.BytesIO()
    with av.open(sink, "w", format=container) as output:
        streams = [output.add_stream(CODECS[container], spec[1], layout="mono") for spec in tracks]
        for stream, (*_, language, disposition) in zip(streams, tracks, strict=True):
            if language:
                stream.metadata["language"] = language
            if disposition:
                stream.disposition = disposition.value
        for stream, (samples, rate, start, *_) in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = rate, round(start * rate)
            output.mux(stream.encode(frame) + stream.encode())
    return io.BytesIO(sink.getvalue())


def compute_error_db(result, expected):
    return 10 * np.log10(np.sum((result - expected) ** 2) / np.sum(expected**2) + 1e-20)


@pytest.mark.parametrize("container", CODECS)
@pytest.mark.parametrize("languages", [(None, None), ("eng", "eng"), ("und", "eng")], ids=str)
def test_tracks_without_conflicting_languages_are_mixed(speech, container, languages):
    first = create_track_spec(speech, language=languages[0], disposition=Disposition.default)
    result, _ = read_audio(
        mux_tracks(container, first, create_track_spec(speech[::-1], language=languages[1]))
    )
    assert compute_error_db(result, speech + speech[::-1]) < -20


@pytest.mark.parametrize("container", ["matroska", "mp4"])
def test_track_sample_rates_start_times_and_lengths_are_preserved(speech, container):
    downsampled = resample_poly(speech, 1, 2)
    result, rate = read_audio(
        mux_tracks(
            container, create_track_spec(downsampled, 8000, start=4), create_track_spec(speech)
        )
    )
    expected = np.r_[speech, np.zeros(4 * RATE - len(speech)), resample_poly(downsampled, 2, 1)]
    assert rate == RATE
    assert compute_error_db(result, expected) < -20


@pytest.mark.parametrize("container", ["matroska", "ogg"])
def test_opus_pre_skip_does_not_shift_other_tracks(speech, container):
    sink = io.BytesIO()
    with av.open(sink, "w", format=container) as output:
        streams = [output.add_stream(codec, 48000, layout="mono") for codec in ("libopus", "flac")]
        for stream, samples in zip(streams, (0 * speech, speech), strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None].copy(), "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            output.mux(stream.encode(frame) + stream.encode())
    result, _ = read_audio(io.BytesIO(sink.getvalue()))
    assert len(result) == len(speech)
    assert compute_error_db(result, speech) < -40


def test_duplicate_tracks_preserve_level(speech):
    np.testing.assert_array_equal(
        read_audio(mux_tracks("mp4", create_track_spec(speech), create_track_spec(speech)))[0],
        speech,
    )


@pytest.mark.parametrize("container", ["matroska", "mp4"])
@pytest.mark.parametrize(
    ("other", "main", "language_pattern"),
    [
        (
            {"language": "fra"},
            {"language": "eng", "disposition": Disposition.default},
            r" \('eng'\)",
        ),
        ({"disposition": Disposition.comment}, {}, ""),
    ],
)
def test_one_alternative_track_is_selected_with_warning(
    speech, container, other, main, language_pattern
):
    file = mux_tracks(
        container, create_track_spec(speech[::-1], **other), create_track_spec(speech, **main)
    )
    with pytest.warns(UserWarning, match=f"read track 2{language_pattern} of 2.*`track=`"):
        np.testing.assert_array_equal(read_audio(file)[0], speech)
    file.seek(0)
    np.testing.assert_array_equal(read_audio(file, track=1)[0], speech[::-1])


@pytest.mark.parametrize("number", [0, 3, -1, 1.5, "1"])
def test_invalid_track_number_is_rejected(tmp_path, speech, number):
    with pytest.raises(VQSpeechError, match=r"no audio track .* from 1 to 2"):
        read_audio(
            mux_tracks("mp4", create_track_spec(speech), create_track_spec(speech)), track=number
        )
    soundfile.write(tmp_path / "a.wav", speech, RATE)
    with pytest.raises(VQSpeechError, match=r"no audio track .* the only one"):
        read_audio(tmp_path / "a.wav", track=number)


def test_undecodable_track_is_skipped_with_warning(speech):
    data = mux_tracks(
        "matroska", create_track_spec(speech[::-1]), create_track_spec(speech)
    ).getvalue()
    with pytest.warns(UserWarning, match="track 1 cannot be decoded"):
        result, _ = read_audio(io.BytesIO(data.replace(b"A_FLAC", b"A_WHAT", 1)))
    np.testing.assert_array_equal(result, speech)


def test_excessive_track_start_time_is_rejected(speech):
    file = mux_tracks(
        "matroska", create_track_spec(speech, 4000), create_track_spec(speech, 4000, start=360_000)
    )
    with pytest.raises(VQSpeechError, match="long after"), open_audio(file) as audio:
        sum(map(len, audio.chunks()))


def test_memory_is_bounded_for_sequential_tracks():
    silence = np.zeros(200 * RATE)
    file = mux_tracks("matroska", create_track_spec(silence), create_track_spec(silence, start=200))
    tracemalloc.start()
    with open_audio(file) as audio:
        length = sum(map(len, audio.chunks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 2 * len(silence)
    assert peak < 5e6


def test_channel_needs_a_track_if_several_would_be_mixed(speech):
    tracks = create_track_spec(speech), create_track_spec(speech[::-1])
    with pytest.raises(VQSpeechError, match="2 audio tracks, so `channel=` is ambiguous"):
        read_audio(mux_tracks("matroska", *tracks), channel=1)
    result, _ = read_audio(mux_tracks("matroska", *tracks), track=2, channel=1)
    assert compute_error_db(result, speech[::-1]) < -60
