import io
import resource
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile

from vqspeech.audio import open_audio, read_audio, read_tags, write_audio
from vqspeech.audio.metadata import normalize_source_tags, select_default_tags
from vqspeech.errors import VQSpeechError

TAGS = {"title": "Zoë, 東京", "date": "1998-04-02", "speaker": "Ann Lee", "album": "Oral history"}
LOCATION = "+48.8577+002.2950/"


def write_with_ffmpeg(path, codec, speech, metadata, **options):
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update(metadata)
        stream = container.add_stream(codec, 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(speech[None, :8000].copy(), "flt", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.flac", "flac"),
        ("a.mp3", "mp3"),
        ("a.opus", "libopus"),
        ("a.mka", "flac"),
        ("a.m4a", "aac"),
    ],
)
def test_location_and_device_tags_are_read_only_on_request(tmp_path, speech, name, codec):
    source_tags = {"artist" if key == "speaker" else key: value for key, value in TAGS.items()}
    private_tags = {
        "location": LOCATION,
        "com.apple.quicktime.model": "Phone 9",
        "com.android.v": "14",
    }
    options = {"movflags": "use_metadata_tags"} if codec == "aac" else {}
    path = write_with_ffmpeg(tmp_path / name, codec, speech, source_tags | private_tags, **options)
    assert list(read_tags(path).items()) == list(TAGS.items())
    assert read_tags(path, also=["Location"]) == TAGS | {"location": LOCATION}
    assert read_tags(io.BytesIO(path.read_bytes()), also="all")["model"] == "Phone 9"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("com.apple.quicktime.location.ISO6709", "x"),
        ("location-eng", "x"),
        ("GPSLatitude", "x"),
        ("RecordingLocation", "x"),
        ("©xyz", "x"),
        ("SerialNumber", "x"),
        ("encoded_by", "x"),
        ("originator_reference", "x"),
        ("coding_history", "x"),
        ("voice-memo-uuid", "x"),
        ("comment", "at 48.85770, 2.29500"),
        ("where", LOCATION),
        ("comment", "51°30'26\"N 0°07'39\"W"),
        ("comment", "lat=51.50740 lon=-0.12780"),
        ("comment", "51.507, -0.128"),
        *((key, "x") for key in ("position", "street", "postcode", "venue", "contact")),
        *((key, "x") for key in ("album_artist", "composer", "description", "lyrics")),
    ],
)
def test_only_allowlisted_keys_are_copied_by_default(key, value):
    fields = normalize_source_tags([(key, value), ("Title", "Bo, 3.5 km from here")])
    assert len(fields) == 2
    assert list(select_default_tags(fields)) == ["title"]


def test_duplicate_speaker_synonym_is_dropped():
    fields = [("author", "Ann"), ("ARTIST", "Ann"), ("performer", "Bo")]
    assert normalize_source_tags(fields) == {"speaker": "Ann", "performer": "Bo"}


def test_broadcast_wav_description_and_date_are_read(tmp_path, speech):
    fields = {"description": "Side A", "originator": "Recorder 6", "origination_date": "2001-02-03"}
    path = write_with_ffmpeg(tmp_path / "a.wav", "pcm_s16le", speech, fields, write_bext="1")
    assert read_tags(path, also="comment") == {"date": "2001-02-03", "comment": "Side A"}


def test_windows_1252_title_is_decoded_without_affecting_samples(tmp_path, speech):
    soundfile.write(path := tmp_path / "a.wav", speech, 16000)
    info = b"LIST" + struct.pack("<I4s4sI", 18, b"INFO", b"INAM", 6) + b"Caf\xe9\x92\0"
    body = path.read_bytes()[8:] + info
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    with open_audio(path) as audio, pytest.warns(UserWarning, match="tag title cannot be decoded"):
        assert audio.read_metadata().select_tags() == {"title": "Café’"}
        np.testing.assert_array_equal(audio.read()[0], speech)


def test_wav_with_only_software_tag_does_not_import_ffmpeg(tmp_path, speech):
    path = write_with_ffmpeg(tmp_path / "a.wav", "pcm_s16le", speech, {})
    assert b"ISFT" in path.read_bytes()
    program = "import sys, vqspeech; print(vqspeech.read_tags(sys.argv[1]), 'av' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, path]).split() == [
        b"{}",
        b"False",
    ]


@pytest.mark.parametrize("suffix", ["flac", "opus", "mp3", "wav", "ogg", "caf", "aiff", "au"])
def test_tags_round_trip_without_changing_samples(tmp_path, speech, suffix):
    untagged, tagged = tmp_path / f"plain.{suffix}", tmp_path / f"tagged.{suffix}"
    write_audio(untagged, speech[:9001], 16000)
    write_audio(tagged, speech[:9001], 16000, tags=TAGS | {"project": "Docks"})
    np.testing.assert_array_equal(read_audio(tagged)[0], read_audio(untagged)[0])
    assert soundfile.info(tagged).frames == 9001
    expected = TAGS | {"project": "Docks"}
    if suffix in ("wav", "caf", "aiff"):
        comment_keys = ["date", "album", "project"] if suffix == "aiff" else ["project"]
        expected["comment"] = "\n".join(f"{key}={expected.pop(key)}" for key in comment_keys)
    assert read_tags(tagged, also=["comment", "project"]) == ({} if suffix == "au" else expected)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "caf"])
def test_oversized_tag_is_omitted_with_warning(tmp_path, speech, suffix):
    keys = ["title", "speaker", "copyright", "date", "album", "genre", "track", "comment"]
    longest = "x" * (1000 if suffix == "caf" else 2000)
    tags = dict.fromkeys(keys[:3] if suffix == "aiff" else keys, longest)
    with pytest.warns(UserWarning, match="the tags essay are too long"):
        write_audio(
            path := tmp_path / f"a.{suffix}", speech, 16000, tags=tags | {"essay": "y" * 9000}
        )
    assert read_tags(path, also="comment") == tags
    assert len(read_audio(path)[0]) == len(speech)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "opus", "ogg"])
def test_full_disk_during_tag_writing_is_reported(tmp_path, speech, suffix, capfd):
    write_audio(untagged := tmp_path / f"plain.{suffix}", speech, 16000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (untagged.stat().st_size + 100, limits[1]))
    try:
        with pytest.raises(VQSpeechError, match="File too large"):
            write_audio(tmp_path / f"a.{suffix}", speech, 16000, tags={"essay": "x" * 9000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [untagged]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["flac", "opus", "ogg"])
def test_vorbis_fields_are_distinct_and_have_valid_names(tmp_path, speech, suffix):
    tags = {"comment": "First", "description": "Second", "größe": "3", "chapter001": "x"}
    write_audio(path := tmp_path / f"a.{suffix}", speech, 16000, tags=tags)
    expected = {"comment": "First\ngröße=3\nchapter001=x", "description": "Second"}
    with soundfile.SoundFile(path) as sound_file:
        assert sound_file.comment == expected["comment"]
    assert read_tags(path, also="all") == expected


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.opus", "libopus")])
def test_ffmpeg_description_field_is_read_as_comment(tmp_path, speech, name, codec):
    path = write_with_ffmpeg(tmp_path / name, codec, speech, {"comment": "First"})
    assert read_tags(path, also=["comment", "description"]) == {"comment": "First"}


@pytest.mark.parametrize("suffix", ["opus", "ogg"])
@pytest.mark.parametrize("length", [*range(222, 227), *range(64990, 64997), 140_000])
def test_ogg_comments_may_end_at_any_segment_or_page_boundary(tmp_path, speech, suffix, length):
    write_audio(path := tmp_path / f"a.{suffix}", speech[:900], 16000, tags={"title": "x" * length})
    assert read_tags(path) == {"title": "x" * length}
    assert len(soundfile.read(path)[0]) == 900


@pytest.mark.parametrize(("date", "frame_id"), [("spring 1974", b"TXXX"), ("1974-04", b"TDRC")])
def test_id3_date_frame_is_used_only_for_timestamps(tmp_path, speech, date, frame_id):
    write_audio(path := tmp_path / "a.mp3", speech, 16000, tags={"date": date, "comment": "Hi"})
    assert path.read_bytes()[10:14] == frame_id
    assert read_tags(path, also="comment") == {"date": date, "comment": "Hi"}
