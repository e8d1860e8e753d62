"""Decoding of bare frames, which have no header or checksum."""

import warnings
from collections.abc import Callable

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codebook import CodebookSource
from vqspeech.codec.arguments import check_bytes
from vqspeech.codec.frame_settings import check_frame_samples, resolve_frame_settings
from vqspeech.core.decoder_tables import build_decoder_tables
from vqspeech.core.frame_decoder import (
    configure_frame_decoder,
    create_frame_decoder,
    decode_frame,
    flush_frame_decoder,
    push_frame,
)
from vqspeech.core.limits import DEFAULT_BITRATE, DEFAULT_FRAME_MS
from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import StateLock


class FrameDecoder:
    """Decodes the frames of a `FrameEncoder` to mono float32 samples at `sample_rate`.

    The arguments must equal the encoder's, except for `sample_rate`. With `variable_size`, frames
    of any bit rate decode.

        decoder = FrameDecoder(8000, bitrate=1600, frame_ms=80)
        for frame in radio:
            speaker.play(decoder.decode_frame(frame))

    Attributes:
        frame_bytes: the size of a frame, or with `variable_size` its maximum size.
        frame_samples: the length of each result of `decode_frame`.
        delay_samples: the silence with which those results start.
    """

    def __init__(
        self,
        sample_rate: int,
        bitrate: int = DEFAULT_BITRATE,
        frame_ms: int = DEFAULT_FRAME_MS,
        *,
        codebook: CodebookSource = None,
        variable_size: bool = False,
        bit_error_rate: float = 0.0,
    ) -> None:
        codebook, options = resolve_frame_settings(
            codebook, sample_rate, bitrate, frame_ms, variable_size, bit_error_rate
        )
        tables, state = build_decoder_tables(codebook), create_frame_decoder(codebook)
        self._tables, self._state, self._options, self._lock = tables, state, options, StateLock()
        # A discarded frame loads the kernels and the tables, so that the first is as fast as any.
        configure_frame_decoder(tables, state, options)
        self._output = np.empty(state.max_output_samples, np.float32)
        for kernel in push_frame, decode_frame:
            kernel(tables, state, b"\xaa" * state.frame_bytes, self._output)
        configure_frame_decoder(tables, state, options)
        self.sample_rate, self.frame_bytes = options.sample_rate, state.frame_bytes
        self.frame_samples, self.delay_samples = state.frame_samples, state.delay_samples

    def decode_frame(self, frame: bytes | None) -> Float32:
        """Return exactly `frame_samples` samples. Pass None for a lost frame.

        Any bytes decode, with their power limited to that of the preceding speech. A `frame` of an
        invalid length counts as lost, with a warning.
        """
        check_frame_samples(self._options)
        return self._run_kernel(decode_frame, frame)

    def push(self, frame: bytes | None) -> Float32:
        """Decode as `decode_frame` does, but omit the silence at the start of the stream."""
        return self._run_kernel(push_frame, frame)

    def flush(self) -> Float32:
        """Return the samples that were delayed for look-ahead, and end the stream."""
        with self._lock:
            count = flush_frame_decoder(self._tables, self._state, self._output)
            return self._output[:count].copy()

    def _run_kernel(self, kernel: Callable[..., int], frame: bytes | None) -> Float32:
        with self._lock:
            if not self._state.is_open:
                raise VQSpeechError("this FrameDecoder has been flushed: create a new one")
            data = b"" if frame is None else check_bytes(frame, "a frame")
            min_bytes = 1 if self._options.variable_size else self.frame_bytes
            if frame is not None and not min_bytes <= len(data) <= self.frame_bytes:
                sizes = f"1 to {self.frame_bytes}" if min_bytes == 1 else self.frame_bytes
                warnings.warn(
                    f"a frame that is not of {sizes} bytes counts as lost: give both ends the same "
                    "bitrate, frame_ms and variable_size",
                    stacklevel=3,
                )
                data = b""
            return self._output[: kernel(self._tables, self._state, data, self._output)].copy()
