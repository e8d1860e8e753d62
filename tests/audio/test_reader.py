import io
import os
import struct
import subprocess
import sys
import threading
import tracemalloc
from functools import partial

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import correlate, resample_poly

from vqspeech.audio import open_audio, read_audio
from vqspeech.errors import VQSpeechError

RATE = 16000


class UnseekableSink:
    """A sink that cannot seek, so a muxer cannot go back to fill in size fields."""

    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data


def encode_with_ffmpeg(
    samples, container, codec, *, rate=RATE, layout="mono", piped=False, video=False, bit_rate=48000
):
    sink = UnseekableSink() if piped else io.BytesIO()
    with av.open(sink, "w", format=container) as output:
        if video:
            video_stream = output.add_stream("mpeg4", rate=5, width=64, height=64)
        stream = output.add_stream(codec, rate=rate, layout=layout)
        if codec == "libmp3lame":
            stream.codec_context.options = {"abr": "1"}
        stream.codec_context.bit_rate = bit_rate
        if video:
            output.mux(
                video_stream.encode(av.VideoFrame(64, 64, "yuv420p")) + video_stream.encode()
            )
        channels = np.tile(resample_poly(samples, rate, RATE), (stream.codec_context.channels, 1))
        frame = av.AudioFrame.from_ndarray(channels.astype(np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode())
    return sink.data if piped else sink.getvalue()


def encode_with_sndfile(samples, container="WAV", subtype=None, endian=None, rate=RATE):
    sink = io.BytesIO()
    soundfile.write(sink, samples, rate, subtype, endian, container)
    return sink.getvalue()


def set_wav_sizes(wav, size):
    return wav[:4] + struct.pack("<I", size) + wav[8:40] + struct.pack("<I", size) + wav[44:]


def decode_bytes(data):
    return read_audio(io.BytesIO(data), RATE)[0]


def compute_peak_correlation(result, expected):
    """Return the normalized correlation at the best lag, as some formats omit encoder delay."""
    return correlate(result, expected).max() / np.linalg.norm(result) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "file_format",
    [
        *[("WAV", subtype) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")],
        *[(container,) for container in ("WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "NIST")],
        ("FLAC",),
        ("WAV", "PCM_16", "BIG"),
    ],
    ids=str,
)
def test_lossless_formats_decode_exactly(speech, file_format):
    np.testing.assert_array_equal(decode_bytes(encode_with_sndfile(speech, *file_format)), speech)


@pytest.mark.parametrize(
    ("container", "codec", "piped"),
    [("wav", "pcm_s16le", True), ("flac", "flac", True), ("ipod", "alac", False)],
)
def test_piped_and_alac_formats_decode_exactly(speech, container, codec, piped):
    np.testing.assert_array_equal(
        decode_bytes(encode_with_ffmpeg(speech, container, codec, piped=piped)), speech
    )


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_placeholder_sizes_is_read_completely(speech, size):
    np.testing.assert_array_equal(
        decode_bytes(set_wav_sizes(encode_with_sndfile(speech), size)), speech
    )


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_U8"])
def test_wav_with_outdated_sizes_is_read_completely(speech, subtype):
    wav = encode_with_sndfile(speech, "WAV", subtype)
    for size in range(2000, 40_000, 2000):
        np.testing.assert_array_equal(decode_bytes(set_wav_sizes(wav, size)), decode_bytes(wav))


def test_piped_rf64_is_read_completely(speech):
    data = bytearray(encode_with_sndfile(speech, "RF64"))
    sizes = data.index(b"ds64") + 8
    data[sizes : sizes + 24] = bytes(24)
    np.testing.assert_array_equal(decode_bytes(data), speech)


@pytest.mark.parametrize("name", [b"LIST", b"id3 ", b"ID3\3", b"_PMX"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_U8", "IMA_ADPCM"])
def test_trailing_tags_are_not_decoded_as_samples(speech, subtype, name):
    wav = encode_with_sndfile(speech[:16_001], "WAV", subtype)
    tag = name + struct.pack("<I", 50_000) + np.random.default_rng(0).bytes(50_000)
    np.testing.assert_array_equal(decode_bytes(wav + tag), decode_bytes(wav))


def insert_wav_chunk(wav, chunk, offset):
    data = wav[:offset] + chunk + wav[offset:]
    return data[:4] + struct.pack("<I", len(data) - 8) + data[8:]


def strip_flac_metadata(flac):
    end = 4
    while not flac[end] & 0x80:
        end += 4 + int.from_bytes(flac[end + 1 : end + 4])
    return b"fLaC\x80" + flac[5:42] + flac[end + 4 + int.from_bytes(flac[end + 1 : end + 4]) :]


ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")
ID3V2 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
LOSSLESS_ENCODERS = {
    **{
        container: partial(encode_with_sndfile, container=container)
        for container in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "NIST", "FLAC")
    },
    "RIFX": partial(encode_with_sndfile, endian="BIG"),
    "odd 24-bit": partial(encode_with_sndfile, subtype="PCM_24"),
    "JUNK first": lambda x: insert_wav_chunk(
        encode_with_sndfile(x), b"JUNK\x1c\0\0\0" + bytes(28), 12
    ),
    "tagged WAV": lambda x: encode_with_sndfile(x) + ID3V2,
    "crashed WAV": lambda x: set_wav_sizes(encode_with_sndfile(x), 0),
    "piped WAV": partial(encode_with_ffmpeg, container="wav", codec="pcm_s16le", piped=True),
    "bare FLAC": lambda x: strip_flac_metadata(encode_with_sndfile(x, "FLAC")),
    "tagged FLAC": lambda x: ID3V2 + encode_with_sndfile(x, "FLAC"),
    "piped FLAC": partial(encode_with_ffmpeg, container="flac", codec="flac", piped=True),
    "Ogg FLAC": partial(encode_with_ffmpeg, container="ogg", codec="flac"),
    "M4A": partial(encode_with_ffmpeg, container="ipod", codec="alac"),
    "MKV": partial(encode_with_ffmpeg, container="matroska", codec="flac"),
    "piped MKV": partial(encode_with_ffmpeg, container="matroska", codec="flac", piped=True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_format", LOSSLESS_ENCODERS)
def test_concatenated_files_are_read_in_sequence(speech, file_format):
    parts = np.split(speech, [501, 30_000])
    np.testing.assert_array_equal(
        decode_bytes(b"".join(map(LOSSLESS_ENCODERS[file_format], parts))), speech
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_concatenated_files_may_differ_in_format(speech, seed):
    file_formats = np.random.default_rng(seed).permutation(list(LOSSLESS_ENCODERS))
    parts = zip(file_formats, np.array_split(speech, len(file_formats)), strict=True)
    np.testing.assert_array_equal(
        decode_bytes(b"".join(LOSSLESS_ENCODERS[file_format](x) for file_format, x in parts)),
        speech,
    )


def test_file_after_truncated_or_empty_file_is_read_completely(speech):
    wav = encode_with_sndfile(speech)
    result = decode_bytes(encode_with_sndfile(speech[:0]) + wav[: 44 + 2 * 9000] + wav)
    np.testing.assert_array_equal(result, np.r_[speech[:9000], speech])


def test_concatenation_is_detected_across_search_block_boundary(speech):
    for size in range(2**16 - 4, 2**16 + 3):
        first = set_wav_sizes(
            encode_with_sndfile(np.tile(speech, 2), subtype="PCM_U8"), 0xFFFFFFFF
        )[:size]
        assert len(decode_bytes(first + encode_with_sndfile(speech))) == size - 44 + len(speech)


def test_file_embedded_in_chunk_is_not_a_concatenation(speech):
    wav, inner = encode_with_sndfile(speech), encode_with_sndfile(speech[:4000])
    chunk = b"junk" + struct.pack("<I", len(inner)) + inner
    np.testing.assert_array_equal(decode_bytes(insert_wav_chunk(wav, chunk, len(wav))), speech)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "file_format", [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3",), ("WAV",)], ids=str
)
def test_concatenated_sample_rates_preserve_duration_without_warnings(speech, file_format, capfd):
    upsampled = np.outer(resample_poly(speech, 3, 1), [1, 1])
    first, second = (
        encode_with_sndfile(speech, *file_format),
        encode_with_sndfile(upsampled, *file_format, rate=3 * RATE),
    )
    result = decode_bytes(first + second)
    np.testing.assert_allclose(
        result[: len(speech) - 999], decode_bytes(first)[: len(speech) - 999], atol=0.01
    )
    assert len(result) == pytest.approx(len(decode_bytes(first)) + len(decode_bytes(second)), abs=1)
    assert compute_peak_correlation(result[-len(speech) :], speech) > 0.95
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_length_header", [True, False])
@pytest.mark.parametrize(("before", "after"), [(ID3V2, b""), (b"", ID3V1), (ID3V2, ID3V1)], ids=len)
def test_tags_between_concatenated_mp3_files_are_skipped(
    speech, has_length_header, before, after, capfd
):
    mp3 = encode_with_ffmpeg(speech, "mp3", "libmp3lame", piped=not has_length_header)
    tagged = before + mp3[mp3.index(b"\xff\xf3") :] + after
    np.testing.assert_array_equal(decode_bytes(2 * tagged), np.tile(decode_bytes(mp3), 2))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [("adts", "aac", RATE), *(("mp3", "libmp3lame", rate) for rate in (8000, RATE, 44100))],
)
def test_untagged_frames_after_another_format_are_read_or_reported(speech, container, codec, rate):
    data = encode_with_ffmpeg(np.tile(speech, 2), container, codec, rate=rate, piped=True)
    untagged_frames = data[data.index(b"\xff") :]
    result = decode_bytes(encode_with_sndfile(speech) + untagged_frames)
    np.testing.assert_array_equal(result, np.r_[speech, decode_bytes(untagged_frames)])
    with pytest.warns(UserWarning, match="ignored"):
        np.testing.assert_array_equal(
            decode_bytes(encode_with_sndfile(speech, "FLAC") + untagged_frames), speech
        )


def test_unreadable_concatenated_file_error_states_offset(speech):
    wav = encode_with_sndfile(speech)
    with pytest.raises(VQSpeechError, match=f"concatenated at byte {len(wav)}: .*truncated"):
        decode_bytes(wav + encode_with_ffmpeg(speech, "ipod", "aac")[:9000])


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "ULAW"])
@pytest.mark.parametrize("header", [b"LIST\xff\xff\xff\x7f", b"\x80\1\2\3\0\0\0\0", bytes(8)])
@pytest.mark.parametrize("is_in_riff_size", [True, False])
def test_damaged_trailing_chunk_is_ignored_with_warning(speech, subtype, header, is_in_riff_size):
    wav = encode_with_sndfile(speech, "WAV", subtype)
    chunk = header + np.random.default_rng(0).bytes(20_000)
    with pytest.warns(UserWarning, match="ignored 20008 bytes"):
        result = decode_bytes(
            insert_wav_chunk(wav, chunk, len(wav)) if is_in_riff_size else wav + chunk
        )
    np.testing.assert_array_equal(result, decode_bytes(wav))


def test_samples_beyond_data_size_are_read_even_if_loud(speech):
    wav = encode_with_sndfile(speech)
    np.testing.assert_array_equal(
        decode_bytes(wav[:40] + struct.pack("<I", 9000) + wav[44:]), speech
    )
    loud = encode_with_sndfile(0.9 * np.sin(np.arange(RATE)))
    np.testing.assert_array_equal(decode_bytes(set_wav_sizes(loud, 9000)), decode_bytes(loud))


@pytest.mark.parametrize("subtype", ["PCM_U8", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_telephony_encodings_are_decoded(speech, subtype):
    assert (
        compute_peak_correlation(decode_bytes(encode_with_sndfile(speech, "WAV", subtype)), speech)
        > 0.93
    )


@pytest.mark.parametrize(
    ("container", "codec", "settings", "length_tolerance"),
    [
        ("ipod", "aac", {"rate": 44100, "layout": "stereo"}, 16),
        ("mp4", "aac", {"video": True}, 16),
        ("adts", "aac", {}, 2048),
        ("mp3", "libmp3lame", {"piped": True}, 2048),
        # At 64 kbit/s Opus uses only CELT. At 48 kbit/s it also uses SILK, which libopus decodes
        # about 0.6 samples early at 16 kHz: no integer lag aligns that with the source.
        ("ogg", "libopus", {"rate": 48000, "bit_rate": 64000}, 0),
        ("webm", "libopus", {"rate": 48000, "bit_rate": 64000, "piped": True}, 0),
    ],
    ids=str,
)
def test_phone_and_browser_formats_are_decoded(
    speech, container, codec, settings, length_tolerance
):
    result = decode_bytes(encode_with_ffmpeg(speech, container, codec, **settings))
    assert abs(len(result) - len(speech)) <= length_tolerance
    assert compute_peak_correlation(result, speech) > 0.97
    assert result.std() == pytest.approx(speech.std(), rel=0.1)


@pytest.mark.parametrize("bit_rate", [8000, 48000, 64000], ids=["silk", "hybrid", "celt"])
@pytest.mark.parametrize("container", ["ogg", "webm", "mp4"])
def test_opus_decoding_matches_libopus_through_sndfile(speech, container, bit_rate):
    encode = partial(encode_with_ffmpeg, speech, codec="libopus", rate=48000, bit_rate=bit_rate)
    expected, _ = soundfile.read(io.BytesIO(encode("ogg")))
    samples, sample_rate = read_audio(io.BytesIO(encode(container)))
    assert (len(samples), sample_rate) == (3 * len(speech), 48000)
    np.testing.assert_allclose(samples, expected, atol=1e-3)


def test_mp3_with_delay_header_has_exact_length(speech):
    result = decode_bytes(encode_with_sndfile(speech, "MP3"))
    assert len(result) == len(speech)
    assert np.corrcoef(result, speech)[0, 1] > 0.97


def test_non_utf8_tags_do_not_affect_decoding(speech):
    data = encode_with_ffmpeg(speech, "ipod", "alac")
    assert b"Lavf" in data
    np.testing.assert_array_equal(decode_bytes(data.replace(b"Lavf", b"caf\xe9")), speech)


def test_chained_ogg_is_read_past_its_first_link(speech):
    link = encode_with_sndfile(speech, "OGG")
    assert len(decode_bytes(link + encode_with_sndfile(speech, "OGG"))) == pytest.approx(
        2 * len(speech), rel=0.02
    )


def test_mid_stream_format_change_preserves_duration(speech):
    second = encode_with_ffmpeg(speech, "adts", "aac", rate=32000, layout="stereo")
    result = decode_bytes(encode_with_ffmpeg(speech, "adts", "aac") + second)
    assert len(result) == pytest.approx(2 * len(speech), rel=0.04)
    assert compute_peak_correlation(result[-len(speech) - 1500 :], speech) > 0.97


@pytest.mark.filterwarnings("error")
def test_amr_comfort_noise_preserves_duration():
    speech_frame, comfort_noise, no_data = b"\x3c" + bytes(range(31)), b"\x44" + bytes(5), b"\x7c"
    pause = comfort_noise + 7 * no_data
    samples, rate = read_audio(io.BytesIO(b"#!AMR\n" + 2 * (pause + 10 * speech_frame) + pause))
    assert (len(samples), rate) == (44 * 160, 8000)


def test_damaged_packet_warns_and_preserves_timing(speech):
    data = bytearray(encode_with_ffmpeg(speech, "ipod", "aac"))
    data[6000:7000] = b"\xff" * 1000
    with pytest.warns(UserWarning, match="damage"):
        result = decode_bytes(data)
    assert (
        np.corrcoef(result[len(speech) // 2 : len(speech)], speech[len(speech) // 2 :])[0, 1] > 0.97
    )


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_lost_ogg_page_warns_and_preserves_timing(speech, subtype):
    speech = np.tile(speech, 3)
    data = bytearray(encode_with_sndfile(speech, "OGG", subtype))
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(600)
    with pytest.warns(UserWarning, match="missing"):
        result = decode_bytes(data)
    assert len(result) == pytest.approx(len(speech), abs=0.05 * RATE)
    assert compute_peak_correlation(result[-RATE:], speech[-RATE:]) > 0.9


@pytest.mark.parametrize(
    ("gap_seconds", "silence_seconds", "message"),
    [(2, 2, "missing"), (36_000, 0, "timestamp jump")],
)
def test_timestamp_gap_is_filled_with_silence_up_to_limit(
    speech, gap_seconds, silence_seconds, message
):
    sink = io.BytesIO()
    with av.open(sink, "w", format="matroska") as output:
        stream = output.add_stream("pcm_f32le", rate=RATE, layout="mono")
        for start in (0, 1 + gap_seconds):
            frame = av.AudioFrame.from_ndarray(speech[None, :RATE].copy(), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, start * RATE
            output.mux(stream.encode(frame))
    with pytest.warns(UserWarning, match=message):
        result = decode_bytes(sink.getvalue())
    np.testing.assert_array_equal(
        result, np.r_[speech[:RATE], np.zeros(silence_seconds * RATE), speech[:RATE]]
    )


@pytest.mark.parametrize("name", ["a.raw", "b.mp3", "no_suffix", "10:30 [größe 録音].WAV"])
def test_format_detection_ignores_file_name(tmp_path, speech, name):
    for data in (encode_with_sndfile(speech), encode_with_ffmpeg(speech, "ipod", "alac")):
        (tmp_path / name).write_bytes(data)
        np.testing.assert_array_equal(read_audio(tmp_path / name)[0], speech)


def test_m4a_with_trailing_index_is_read_from_named_pipe(tmp_path, speech):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    data = encode_with_ffmpeg(speech, "ipod", "alac")
    threading.Thread(target=fifo.write_bytes, args=[data], daemon=True).start()
    np.testing.assert_array_equal(read_audio(fifo)[0], speech)


def test_zero_length_recording_returns_no_samples():
    assert len(decode_bytes(encode_with_sndfile(np.zeros(0)))) == 0


@pytest.mark.parametrize(
    ("create_data", "cause"),
    [
        (lambda speech: b"", "empty"),
        (lambda speech: b"Read me first.\n" * 99, "not audio"),
        (lambda speech: (speech * 32768).astype("<i2").tobytes(), "not audio in a known format"),
        (lambda speech: encode_with_sndfile(np.append(speech, np.nan), "WAV", "FLOAT"), "NaN"),
        (lambda speech: encode_with_sndfile(speech, "FLAC")[:20_000], "truncated"),
        (lambda speech: encode_with_ffmpeg(speech, "ipod", "aac")[:9000], "truncated"),
        (lambda speech: encode_with_sndfile(speech, rate=1), "sample rate"),
        (lambda speech: encode_with_sndfile(np.zeros((9, 65))), "channels"),
    ],
)
def test_read_error_states_file_and_cause(tmp_path, speech, create_data, cause):
    (tmp_path / "memo.wav").write_bytes(create_data(speech))
    with pytest.raises(VQSpeechError, match=f"memo.wav: .*{cause}"):
        read_audio(tmp_path / "memo.wav")


def test_playlist_does_not_open_other_files(tmp_path, speech, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encode_with_sndfile(speech))
    with pytest.raises(VQSpeechError):
        decode_bytes(b"ffconcat version 1.0\nfile private.wav\n")


@pytest.mark.filterwarnings("ignore")
def test_corrupted_files_decode_or_raise_without_descriptor_leak(speech):
    rng = np.random.default_rng(0)
    clip = speech[:4000]
    files = [encode_with_sndfile(clip, container) for container in ("WAV", "FLAC", "AIFF", "OGG")]
    files += [encode_with_ffmpeg(clip, "ipod", "aac"), encode_with_ffmpeg(clip, "webm", "libopus")]
    descriptor_count = len(os.listdir("/dev/fd"))
    assert all(len(decode_bytes(file)) >= len(clip) for file in files)
    decoded_counts = np.zeros(len(files), int)
    for index, file in list(enumerate(files)) * 25:
        data = np.frombuffer(file, np.uint8).copy()
        data[rng.integers(-500, 100, 6)] = rng.integers(0, 256, 6)
        try:
            samples = decode_bytes(data.tobytes())
        except VQSpeechError as error:
            assert "\n" not in str(error)
        else:
            assert np.isfinite(samples).all()
            decoded_counts[index] += len(samples) > 0
    # WAV, AIFF and WebM tolerate most of this damage. FLAC and Ogg have checksums that reject it.
    assert decoded_counts[[0, 2, 5]].min() >= 10, decoded_counts
    assert len(os.listdir("/dev/fd")) <= descriptor_count


def test_memory_is_bounded_for_long_recording(tmp_path):
    frames = 48000 * 120
    soundfile.write(tmp_path / "long.wav", np.ones((frames, 2), np.int16), 48000)
    tracemalloc.start()
    with open_audio(tmp_path / "long.wav") as audio:
        length = sum(map(len, audio.chunks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == frames
    assert peak < 5e6


def test_wav_and_flac_import_no_slow_library(tmp_path, speech):
    paths = [tmp_path / "a.wav", tmp_path / "a.flac"]
    for path in paths:
        soundfile.write(path, np.outer(speech, [1, 1]), 48000)
    script = (
        "import sys; from vqspeech.audio import read_audio\n"
        "for path in sys.argv[1:]: read_audio(path, 8000)\n"
        "print({'av', 'scipy', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *paths]).strip() == b"set()"


@pytest.mark.parametrize("sample_rate", [8000, 16000, 44100])
def test_short_vorbis_file_has_its_exact_length(talk, tmp_path, sample_rate):
    path = tmp_path / "short.ogg"
    for sample_count in (*range(100, 20000, 997), sample_rate):
        soundfile.write(path, talk[8000 : 8000 + sample_count], sample_rate)
        samples, _ = read_audio(path)
        assert len(samples) == sample_count
        np.testing.assert_allclose(samples, soundfile.read(path)[0], atol=1e-4)
