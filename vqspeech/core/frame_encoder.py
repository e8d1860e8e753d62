"""An encoder of bare frames at any sample rate, on top of the streaming encoder.

After `configure_frame_encoder`, either call `encode_frame` for each frame, or alternate
`write_frame_input` with `read_frame_output`. Each returns a count or a negative `Status`.
"""

import numpy as np

from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.core.encoder_state import EncoderMode, EncoderState, create_encoder_state
from vqspeech.core.frame_format import FrameOptions, has_integer_frame_samples, set_format_bitrate
from vqspeech.core.limits import count_max_frame_blocks
from vqspeech.core.segment_encoder import Denoising, EncoderTables, has_complete_segment
from vqspeech.core.status import Status
from vqspeech.core.stream_encoder import (
    FRAME_LOOK_AHEAD_MS,
    end_encoder_input,
    read_encoder_output,
    start_formatted_frames,
    write_encoder_input,
)
from vqspeech.dsp.resampling import (
    ResamplerState,
    configure_resampler,
    create_resampler_state,
    resample_chunk,
)
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.quantization.frame_search import FRAME_LOOK_BACK_BLOCKS

# The resampler's delay is subtracted from the analysis look-ahead, so that it adds no latency.
_RESAMPLER_DELAY_MS = 4


class FrameEncoderState(Struct):
    """The state of one stream. Its counts of samples are at the input's rate.

    Attributes:
        resampled: scratch for a frame of input at the codebook's rate.
        silence: the sample that precedes the input of `encode_frame`.
        frame_bytes: as in `FrameFormat`.
        delay_samples: the input after a frame that its analysis waits for.
    """

    stream: EncoderState
    resampler: ResamplerState
    resampled: Float32_1D
    silence: Float32_1D
    frame_bytes: int = 0
    frame_samples: int = 0
    delay_samples: int = 0


def create_frame_encoder(codebook: Codebook) -> FrameEncoderState:
    """Return a state for `configure_frame_encoder`."""
    max_blocks = count_max_frame_blocks(codebook.config)
    return FrameEncoderState(
        create_encoder_state(codebook, FRAME_LOOK_BACK_BLOCKS + max_blocks),
        create_resampler_state(),
        np.zeros((max_blocks + 1) * codebook.config.block_samples, np.float32),
        np.zeros(1, np.float32),
    )


@kernel
def configure_frame_encoder(
    tables: EncoderTables, state: FrameEncoderState, options: FrameOptions, denoise: bool
) -> int:
    """Start a stream, and return a `Status`."""
    stream, resampler, codec_rate = state.stream, state.resampler, tables.layout.sample_rate
    stream.mode, stream.segmenter.denoising = (
        EncoderMode.IDLE,
        Denoising.ON.value if denoise else Denoising.OFF.value,
    )
    if configure_resampler(resampler, options.sample_rate, codec_rate, _RESAMPLER_DELAY_MS) < 0:
        return Status.INVALID_ARGUMENT
    frame_bytes = start_formatted_frames(tables, stream, options)
    if frame_bytes < 0:
        return frame_bytes
    state.frame_bytes, state.frame_samples = frame_bytes, stream.frames.format.frame_samples
    state.delay_samples = FRAME_LOOK_AHEAD_MS * options.sample_rate // 1000
    look_ahead = (state.delay_samples - resampler.delay) * codec_rate // options.sample_rate
    stream.segmenter.look_ahead_samples = look_ahead
    return Status.OK


@inline
def _is_accepting_input(stream: EncoderState) -> bool:
    return stream.mode == EncoderMode.STREAM and not stream.segmenter.has_ended


@kernel
def set_frame_bitrate(state: FrameEncoderState, bitrate: int) -> int:
    """Change the bit rate from the next frame on, and return a `Status`.

    The decoder takes the payload's size from each frame, so frames with parity cannot change.
    """
    frame_format = state.stream.frames.format
    if not _is_accepting_input(state.stream) or frame_format.options.bit_error_rate:
        return Status.INVALID_STATE
    status = set_format_bitrate(frame_format, bitrate)
    state.frame_bytes = state.stream.segmenter.layout.max_bytes = frame_format.frame_bytes
    return status


@kernel
def _resample_input(
    tables: EncoderTables, state: FrameEncoderState, samples: Float32_1D, is_last: bool
) -> None:
    count = resample_chunk(state.resampler, samples, is_last, state.resampled)
    write_encoder_input(tables, state.stream, state.resampled[:count])


@kernel
def write_frame_input(tables: EncoderTables, state: FrameEncoderState, samples: Float32_1D) -> int:
    """Append at most a frame of `samples`, or none if a frame is ready, and return their count."""
    if not _is_accepting_input(state.stream):
        return Status.INVALID_STATE
    if has_complete_segment(tables, state.stream.segmenter):
        return 0
    _resample_input(tables, state, samples[: state.frame_samples], False)
    return min(len(samples), state.frame_samples)


@kernel
def read_frame_output(tables: EncoderTables, state: FrameEncoderState, output: UInt8_1D) -> int:
    """Encode one frame, and return its size, or 0 if none is complete."""
    return read_encoder_output(tables, state.stream, output)


@kernel
def end_frame_input(tables: EncoderTables, state: FrameEncoderState) -> int:
    """End the input, which completes the remaining frames, and return a `Status`."""
    if _is_accepting_input(state.stream):
        _resample_input(tables, state, state.silence[:0], True)
    return end_encoder_input(tables, state.stream)


@kernel
def encode_frame(
    tables: EncoderTables, state: FrameEncoderState, samples: Float32_1D, output: UInt8_1D
) -> int:
    """Append exactly `frame_samples`, write one frame, and return its size.

    The stream starts with `delay_samples` of silence, so that each call completes a frame.
    """
    stream = state.stream
    if not _is_accepting_input(stream) or has_complete_segment(tables, stream.segmenter):
        return Status.INVALID_STATE
    options = stream.frames.format.options
    if len(samples) != state.frame_samples or not has_integer_frame_samples(options):
        return Status.INVALID_ARGUMENT
    if len(output) < state.frame_bytes:
        return Status.BUFFER_TOO_SMALL
    while state.resampler.input_count < state.delay_samples:
        _resample_input(tables, state, state.silence, False)
    _resample_input(tables, state, samples, False)
    return read_encoder_output(tables, stream, output)
