"""Decoding of phone, browser and video formats with PyAV's FFmpeg, and selection of tracks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, groupby, zip_longest
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.stream import Disposition

from vqspeech.arrays import Float32
from vqspeech.audio.chunks import downmix_and_resample, rechunk_samples
from vqspeech.audio.probe import UNKNOWN_FORMAT_MESSAGE
from vqspeech.audio.samples import MAX_CHANNELS, check_sample_rate, check_track
from vqspeech.errors import VQSpeechError

# Codec frames are merged into chunks of this size, because each chunk has a fixed cost downstream.
CHUNK_FRAMES = 1 << 15
# The maximum duration of a valid packet, so that a damaged one cannot insert hours of silence.
MAX_PACKET_SECONDS = 0.5
# Smaller timestamp differences are jitter.
MIN_GAP_SECONDS = 0.1
# The total of the filled gaps may exceed the decoded duration by this much, so that a damaged
# timestamp cannot insert hours of silence.
MAX_GAP_SECONDS = 600.0
# PyAV 19 always escapes non-UTF-8 tags, and has no such option. Earlier versions raise without it.
_METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "surrogateescape"} if int(av.__version__.split(".")[0]) < 19 else {}
)
# The dispositions that mark a track as an alternative. The default flag and MP4's alternate group
# do not: FFmpeg makes the first track of every file the default, and puts all tracks in one group.
_ALTERNATIVE_DISPOSITIONS = (
    Disposition.dub
    | Disposition.comment
    | Disposition.karaoke
    | Disposition.hearing_impaired
    | Disposition.visual_impaired
    | Disposition.clean_effects
    | Disposition.descriptions
)


class _Track(NamedTuple):
    sample_rate: int
    start_seconds: float
    chunks: Iterator[Float32]
    """Each chunk is [frames, channels]."""


def open_container(file: BinaryIO, *, ignore_length: bool) -> av.container.InputContainer:
    # A playlist must not make FFmpeg open other files or the network.
    options = {"protocol_whitelist": "none"} | ({"ignore_length": "1"} if ignore_length else {})
    file.seek(0)
    try:
        return av.open(file, "r", container_options=options, **_METADATA_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        raise VQSpeechError(UNKNOWN_FORMAT_MESSAGE) from error


def _decode_track(container: av.container.InputContainer, index: int, name: str) -> _Track | None:
    """Return the audio track at `index`, or None if none of its packets can be decoded."""
    stream = container.streams.audio[index]
    if stream.codec_context is None:
        return None
    frames = _decode_frames(container, stream, name)
    # The first frame's sample rate is more reliable than the header's, which may ignore AAC's SBR.
    first_frame = next(frames, None)
    if first_frame is None:
        return None
    if first_frame.layout.nb_channels > MAX_CHANNELS:
        raise VQSpeechError(f"has over {MAX_CHANNELS} channels; extract those with speech")
    chunks = _merge_into_chunks(_convert_frames(chain([first_frame], frames), first_frame))
    if "mp4" in container.format.name and stream.duration and stream.time_base:
        declared_length = round(stream.duration * stream.time_base * first_frame.sample_rate)
        chunks = _trim_end_padding(chunks, declared_length, first_frame.samples)
    # The silence that replaces a damaged first packet has no timestamp.
    declared_start = float((stream.start_time or 0) * (stream.time_base or 0))
    return _Track(
        first_frame.sample_rate,
        declared_start if first_frame.time is None else first_frame.time,
        chunks,
    )


def _decode_frames(
    container: av.container.InputContainer, stream: av.AudioStream, name: str
) -> Iterator[av.AudioFrame]:
    """Yield the decoded frames, with silence for damaged or missing packets to preserve timing."""
    decoder = _create_decoder(stream)
    last_frame = None
    damaged_count = 0
    lost_seconds = 0.0
    gaps = _GapDetector()
    try:
        for packet in container.demux(stream):
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                # The AMR decoders also reject comfort noise packets, which are not damage.
                damaged_count += not decoder.name.startswith("amr")
                seconds = (packet.duration or 0) * (packet.time_base or 0)
                lost_seconds += min(float(seconds), MAX_PACKET_SECONDS)
                frames = []
            if frames and last_frame is None and decoder is not stream.codec_context:
                _correct_pre_skip_timestamp(frames[0], packet)
            lost_seconds += gaps.measure_gap(frames)
            last_frame = frames[-1] if frames else last_frame
            if last_frame and lost_seconds:
                yield from _generate_silence(lost_seconds, last_frame)
                lost_seconds = 0.0
            yield from frames
    except av.error.PatchWelcomeError as error:
        raise VQSpeechError(
            "changes format mid-stream, or uses an unsupported feature; convert it to WAV"
        ) from error
    except av.FFmpegError as error:
        raise VQSpeechError(f"damaged or truncated ({error.strerror}); use another copy") from error
    if damaged_count and last_frame:
        warnings.warn(
            f"{name}: {damaged_count} damaged packet(s) were read as silence", stacklevel=1
        )
    if gaps.filled_seconds:
        warnings.warn(
            f"{name}: {gaps.filled_seconds:.1f} s is missing, and was read as silence", stacklevel=1
        )
    if gaps.skipped_seconds:
        warnings.warn(
            f"{name}: skipped a timestamp jump of {gaps.skipped_seconds:.0f} s", stacklevel=1
        )


def _create_decoder(stream: av.AudioStream) -> av.AudioCodecContext:
    """Return a libopus decoder for an Opus `stream`, and FFmpeg's default decoder otherwise.

    FFmpeg's native Opus decoder scores up to 0.15 PESQ lower than libopus at low bit rates.
    """
    default_decoder = stream.codec_context
    # A PyAV built against a system FFmpeg may lack libopus.
    if default_decoder.name != "opus" or "libopus" not in av.codecs_available:
        return default_decoder
    decoder = av.CodecContext.create("libopus", "r")
    # The extradata is the OpusHead header, which holds the pre-skip, gain and channel mapping.
    decoder.extradata, decoder.layout = default_decoder.extradata, default_decoder.layout
    decoder.options = {"request_sample_fmt": "flt"}
    return decoder


def _correct_pre_skip_timestamp(frame: av.AudioFrame, packet: av.Packet) -> None:
    """Advance the timestamp of `frame` past the samples trimmed from the start of `packet`.

    FFmpeg does this only for a stream's own decoder, which knows the packets' time base.
    """
    if frame.pts is not None and packet.duration and packet.time_base:
        frame_duration = Fraction(frame.samples, frame.sample_rate) / packet.time_base
        frame.pts += max(packet.duration - int(frame_duration), 0)


class _GapDetector:
    """Tracks timestamp jumps, which occur where a demuxer skipped damage or a recorder paused."""

    def __init__(self) -> None:
        self.filled_seconds = self.skipped_seconds = self._decoded_seconds = 0.0
        self._expected_time: float | None = None

    def measure_gap(self, frames: list[av.AudioFrame]) -> float:
        """Return the seconds of silence to insert before `frames`."""
        if not frames:
            self._expected_time = None
            return 0.0
        start, seconds = frames[0].time, sum(frame.samples / frame.sample_rate for frame in frames)
        gap = 0.0 if start is None or self._expected_time is None else start - self._expected_time
        self._expected_time = None if start is None else start + seconds
        self._decoded_seconds += seconds
        if gap < MIN_GAP_SECONDS:
            return 0.0
        if self.filled_seconds + gap > self._decoded_seconds + MAX_GAP_SECONDS:
            self.skipped_seconds += gap
            return 0.0
        self.filled_seconds += gap
        return gap


def _generate_silence(seconds: float, template: av.AudioFrame) -> Iterator[av.AudioFrame]:
    frame_count = round(seconds * template.sample_rate)
    for start in range(0, frame_count, CHUNK_FRAMES):
        frame = av.AudioFrame("flt", template.layout, min(CHUNK_FRAMES, frame_count - start))
        frame.planes[0].update(bytes(frame.planes[0].buffer_size))
        frame.sample_rate = template.sample_rate
        yield frame


def _convert_frames(
    frames: Iterator[av.AudioFrame], first_frame: av.AudioFrame
) -> Iterator[Float32]:
    """Yield float32 [frames, channels] arrays at the sample rate and layout of `first_frame`.

    Concatenated files can change both mid-stream.
    """
    for _, group in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        converter = av.AudioResampler("flt", first_frame.layout, first_frame.sample_rate)
        for frame in chain(group, [None]):
            for converted in converter.resample(frame):
                samples = np.asarray(converted.to_ndarray(), np.float32)
                yield samples.reshape(-1, first_frame.layout.nb_channels)


def _merge_into_chunks(arrays: Iterator[Float32]) -> Iterator[Float32]:
    """Merge `arrays` into chunks of at least `CHUNK_FRAMES`, except for the last chunk."""
    buffered: list[Float32] = []
    frame_count = 0
    for array in arrays:
        if frame_count >= CHUNK_FRAMES:
            yield np.concatenate(buffered)
            buffered, frame_count = [], 0
        buffered.append(array)
        frame_count += len(array)
    if buffered:
        yield np.concatenate(buffered)


def _trim_end_padding(
    chunks: Iterator[Float32], declared_length: int, codec_frame_length: int
) -> Iterator[Float32]:
    """Trim the padding of the last codec frame, so that the total is `declared_length` frames.

    A `declared_length` that is short by `codec_frame_length` or more is ignored as wrong.
    """
    buffered = next(chunks)
    excess = len(buffered) - declared_length
    for chunk in chunks:
        yield buffered
        buffered = chunk
        excess += len(chunk)
    yield buffered[:-excess] if 0 < excess < codec_frame_length else buffered


def open_tracks(
    file: BinaryIO,
    name: str,
    track: int | None,
    stack: ExitStack,
    *,
    ignore_length: bool,
    can_mix: bool,
) -> tuple[int, Iterator[Float32]]:
    """Return the sample rate and [frames, channels] chunks, with one channel per mixed track.

    Without `can_mix`, the channels must be those of one track, and several tracks are an error.
    """
    container = stack.enter_context(open_container(file, ignore_length=ignore_length))
    streams = container.streams.audio
    if streams:
        check_track(track, len(streams))
    selected_indices = [track - 1] if track and streams else _select_tracks_to_mix(streams)
    if len(selected_indices) > MAX_CHANNELS:
        raise VQSpeechError(f"has over {MAX_CHANNELS} audio tracks; choose one with `track=`")

    tracks: dict[int, _Track] = {}
    for index in selected_indices:
        if index != selected_indices[0]:
            # One demuxer per track, so that no track's packets are buffered while another's are
            # read.
            container = stack.enter_context(open_container(file, ignore_length=ignore_length))
        label = f"{name}: track {index + 1}" if len(streams) > 1 else name
        if decoded := _decode_track(container, index, label):
            tracks[index] = decoded._replace(
                chunks=_restore_file_position(decoded.chunks, file, file.tell())
            )
    if not tracks:
        raise VQSpeechError("has no audio that can be decoded; specify a recording")
    if len(tracks) > 1 and not can_mix:
        raise VQSpeechError(
            f"has {len(tracks)} audio tracks, so `channel=` is ambiguous; choose one with `track=`"
        )

    messages = [
        f"track {index + 1} cannot be decoded, and is skipped"
        for index in selected_indices
        if index not in tracks
    ]
    if track is None and len(selected_indices) < len(streams):
        description = " and ".join(_describe_track(streams[index], index) for index in tracks)
        messages.append(
            f"read {description} of {len(streams)}, "
            "since the audio tracks are marked as alternatives; choose another with `track=`"
        )
    first_track, *other_tracks = tracks.values()
    sample_rate = max(check_sample_rate(decoded.sample_rate) for decoded in tracks.values())
    chunks = (
        _stack_tracks([first_track, *other_tracks], sample_rate)
        if other_tracks
        else first_track.chunks
    )
    return sample_rate, _warn_on_first_read(messages, name, chunks)


def _select_tracks_to_mix(streams: Sequence[av.AudioStream]) -> list[int]:
    """Return the indices of the main track and of all tracks that are not alternatives to it."""
    if not streams:
        return []

    def get_sort_key(stream: av.AudioStream) -> tuple[bool, bool, bool]:
        disposition = stream.disposition
        is_undecodable = stream.codec_context is None
        return (
            is_undecodable,
            bool(disposition & _ALTERNATIVE_DISPOSITIONS),
            not disposition & Disposition.default,
        )

    ranked = sorted(streams, key=get_sort_key)
    main_stream = ranked[0]
    compatible_streams = [
        stream
        for stream in ranked
        if not (stream.disposition ^ main_stream.disposition) & _ALTERNATIVE_DISPOSITIONS
    ]
    language = next(filter(None, map(_get_language, compatible_streams)), None)
    return [
        index
        for index, stream in enumerate(streams)
        if stream in compatible_streams and _get_language(stream) in (language, None)
    ]


def _get_language(stream: av.AudioStream) -> str | None:
    return None if stream.language in ("und", "") else stream.language


def _describe_track(stream: av.AudioStream, index: int) -> str:
    language = _get_language(stream)
    return f"track {index + 1}" + (f" ({language!r})" if language else "")


def _restore_file_position(
    chunks: Iterator[Float32], file: BinaryIO, position: int
) -> Iterator[Float32]:
    """Yield `chunks`, restoring this demuxer's position in the shared `file` before each read."""
    file.seek(position)
    for chunk in chunks:
        position = file.tell()
        yield chunk
        file.seek(position)


def _warn_on_first_read(
    messages: list[str], name: str, chunks: Iterator[Float32]
) -> Iterator[Float32]:
    for message in messages:
        warnings.warn(f"{name}: {message}", stacklevel=1)
    yield from chunks


def _stack_tracks(tracks: list[_Track], sample_rate: int) -> Iterator[Float32]:
    """Yield [frames, tracks] chunks, with each track downmixed and aligned by its start time."""
    origin = min(track.start_seconds for track in tracks)
    starts = [round((track.start_seconds - origin) * sample_rate) for track in tracks]
    # The number of samples decoded so far, which limits the silence before a late track.
    decoded_count = 0

    def read_channel(track: _Track, start: int) -> Iterator[Float32]:
        nonlocal decoded_count
        for offset in range(0, start, CHUNK_FRAMES):
            if offset > decoded_count + MAX_GAP_SECONDS * sample_rate:
                raise VQSpeechError(
                    "an audio track starts long after the others end; read each with `track=`"
                )
            yield np.zeros(min(CHUNK_FRAMES, start - offset), np.float32)
        for chunk in downmix_and_resample(track.chunks, track.sample_rate, sample_rate):
            decoded_count += len(chunk)
            yield chunk

    channels = [
        rechunk_samples(channel, CHUNK_FRAMES) for channel in map(read_channel, tracks, starts)
    ]
    for channel_chunks in zip_longest(*channels, fillvalue=np.zeros(0, np.float32)):
        frames = np.zeros((max(map(len, channel_chunks)), len(channel_chunks)), np.float32)
        for index, chunk in enumerate(channel_chunks):
            frames[: len(chunk), index] = chunk
        yield frames
