"""Encoding of samples as bare frames: one for each interval, with no framing."""

import numpy as np

from vqspeech.analysis.noise_monitor import NoiseRemovalMonitor
from vqspeech.arrays import Array, Float32
from vqspeech.audio import Downmixer
from vqspeech.audio.samples import check_channel, convert_to_float_frames, select_channel
from vqspeech.codebook import CodebookSource
from vqspeech.codec.frame_settings import (
    check_frame_bitrate,
    check_frame_samples,
    resolve_frame_settings,
)
from vqspeech.core.frame_encoder import (
    configure_frame_encoder,
    create_frame_encoder,
    encode_frame,
    end_frame_input,
    read_frame_output,
    set_frame_bitrate,
    write_frame_input,
)
from vqspeech.core.limits import DEFAULT_BITRATE, DEFAULT_FRAME_MS, MAX_FRAME_BYTES
from vqspeech.core.segment_encoder import build_encoder_tables
from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import StateLock

# The constructor encodes this many frames of a sawtooth with this frequency and amplitude.
_WARM_UP_FRAMES, _WARM_UP_HZ, _WARM_UP_AMPLITUDE = 2, 120, 0.1


class FrameEncoder:
    """Encodes samples as frames, one for each `frame_ms` of input.

    `bitrate` is rounded down to an integer number of bytes per frame. With `variable_size` it is
    the mean, and each frame has the size that its speech needs. A positive `bit_error_rate`, the
    expected fraction of flipped bits, spends part of each frame on error correction.

    Frames have no header, so the `FrameDecoder` needs the same settings. The default codebook is
    `speech-1` at every `sample_rate`. Noise is removed unless `denoise=False`. The channels are
    mixed unless `channel` selects one, counting from 1.

        encoder = FrameEncoder(8000, bitrate=1600, frame_ms=80)
        while True:
            radio.send(encoder.encode_frame(microphone.read(encoder.frame_samples)))

    Attributes:
        frame_samples: the length of each input of `encode_frame`.
        delay_samples: the look-ahead, by which `encode_frame` delays its input.
    """

    def __init__(
        self,
        sample_rate: int,
        bitrate: int = DEFAULT_BITRATE,
        frame_ms: int = DEFAULT_FRAME_MS,
        *,
        codebook: CodebookSource = None,
        denoise: bool = True,
        channel: int | None = None,
        variable_size: bool = False,
        bit_error_rate: float = 0.0,
    ) -> None:
        codebook, options = resolve_frame_settings(
            codebook, sample_rate, bitrate, frame_ms, variable_size, bit_error_rate
        )
        denoise = denoise is None or bool(denoise)
        tables, state = build_encoder_tables(codebook), create_frame_encoder(codebook)
        self._tables, self._state, self._options, self._lock = tables, state, options, StateLock()
        self._channel, self._downmixer = check_channel(channel), Downmixer()
        self._output = np.empty(MAX_FRAME_BYTES, np.uint8)
        configure_frame_encoder(tables, state, options, denoise)
        self.sample_rate, self.frame_samples = options.sample_rate, state.frame_samples
        self.delay_samples = state.delay_samples
        self._warm_up()
        configure_frame_encoder(tables, state, options, denoise)
        self._monitor = NoiseRemovalMonitor(codebook.config.sample_rate)

    @property
    def frame_bytes(self) -> int:
        """The size of a frame, or with `variable_size` its maximum size."""
        return self._state.frame_bytes

    @property
    def bitrate(self) -> int:
        """The bit rate. It may be set at any frame, if the decoder has `variable_size`."""
        return self._options.bitrate

    @bitrate.setter
    def bitrate(self, bitrate: int) -> None:
        options = self._options
        bitrate = check_frame_bitrate(bitrate, options.frame_ms, options.variable_size)
        if options.bit_error_rate:
            raise VQSpeechError("frames with a `bit_error_rate=` cannot change their bitrate")
        with self._lock:
            self._check_not_flushed()
            set_frame_bitrate(self._state, bitrate)
            options.bitrate = bitrate

    def encode_frame(self, samples: Array) -> bytes:
        """Return the frame for exactly `frame_samples` of input. Its channels are averaged."""
        check_frame_samples(self._options)
        frames = convert_to_float_frames(select_channel(samples, self._channel))
        if len(frames) != self.frame_samples:
            raise VQSpeechError(
                f"encode_frame takes {self.frame_samples} samples, not {len(frames)}: "
                "use `push` for chunks of other lengths"
            )
        mono = np.ascontiguousarray(frames.mean(axis=1) if frames.shape[1] > 1 else frames[:, 0])
        with self._lock:
            self._check_not_flushed()
            return self._finish_frame(encode_frame(self._tables, self._state, mono, self._output))

    def push(self, samples: Array) -> list[bytes]:
        """Append `samples`, which may have any length, and return the frames that they complete."""
        with self._lock:
            self._check_not_flushed()
            return self._write_samples(self._downmixer.push(select_channel(samples, self._channel)))

    def flush(self) -> list[bytes]:
        """End the stream, and return the remaining frames. The last is padded with silence."""
        with self._lock:
            frames = self._write_samples(self._downmixer.flush())
            end_frame_input(self._tables, self._state)
            return frames + self._read_frames()

    def _warm_up(self) -> None:
        """Load the kernels and the tables, so that the first frame is as fast as any other."""
        arguments, times = (self._tables, self._state), np.arange(self.frame_samples)
        sawtooth = _WARM_UP_AMPLITUDE * (_WARM_UP_HZ * times / self.sample_rate % 1)
        for _ in range(_WARM_UP_FRAMES):
            encode_frame(*arguments, sawtooth.astype(np.float32), self._output)
            write_frame_input(*arguments, sawtooth.astype(np.float32))
            read_frame_output(*arguments, self._output)

    def _check_not_flushed(self) -> None:
        if self._state.stream.segmenter.has_ended:
            raise VQSpeechError("this FrameEncoder has been flushed: create a new one")

    def _write_samples(self, samples: Float32) -> list[bytes]:
        frames = []
        while len(samples):
            samples = samples[write_frame_input(self._tables, self._state, samples) :]
            frames += self._read_frames()
        return frames

    def _read_frames(self) -> list[bytes]:
        frames = []
        while size := read_frame_output(self._tables, self._state, self._output):
            frames.append(self._finish_frame(size))
        return frames

    def _finish_frame(self, size: int) -> bytes:
        segment = self._state.stream.segment
        self._monitor.add_segment(segment.signal, *segment.sample_range)
        return self._output[:size].tobytes()
