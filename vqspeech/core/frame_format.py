"""The settings of a stream of bare frames, on which its encoder and its decoder must agree."""

from vqspeech.container.bch import BchCode, create_bch_code, select_bch_code
from vqspeech.core.limits import (
    MAX_BIT_ERROR_RATE,
    MAX_FRAME_BITRATE,
    MAX_FRAME_MS,
    MIN_BITRATE,
    MIN_FRAME_BYTES,
)
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, inline, kernel


class FrameOptions(Struct):
    """The arguments of `FrameEncoder` and `FrameDecoder` that have the same names."""

    sample_rate: int = 0
    bitrate: int = 0
    frame_ms: int = 0
    variable_size: bool = False
    bit_error_rate: float = 0.0


class FrameFormat(Struct):
    """The sizes that follow from `options`.

    Attributes:
        block_count: the blocks in a frame.
        frame_samples: the samples in a frame at `options.sample_rate`, rounded up.
        frame_bytes: the size of a frame, or its maximum if the size is variable.
        payload_bytes: the same, without the parity of `code`.
    """

    options: FrameOptions
    code: BchCode
    block_count: int = 0
    frame_samples: int = 0
    frame_bytes: int = 0
    payload_bytes: int = 0


def create_frame_format() -> FrameFormat:
    """Return a format for `configure_frame_format`."""
    return FrameFormat(FrameOptions(), create_bch_code())


@inline
def has_integer_frame_samples(options: FrameOptions) -> bool:
    return options.frame_ms * options.sample_rate % 1000 == 0


@kernel
def set_format_bitrate(frame_format: FrameFormat, bitrate: int) -> int:
    """Set the bit rate and the sizes, and return a `Status`. An error changes nothing."""
    options = frame_format.options
    if not MIN_BITRATE <= bitrate <= MAX_FRAME_BITRATE:
        return Status.INVALID_ARGUMENT
    frame_bytes = (
        (MAX_FRAME_BITRATE if options.variable_size else bitrate) * options.frame_ms // 8000
    )
    if frame_bytes < MIN_FRAME_BYTES:
        return Status.BUDGET_TOO_SMALL
    options.bitrate, frame_format.frame_bytes = bitrate, frame_bytes
    frame_format.payload_bytes = select_bch_code(
        frame_format.code, frame_bytes, options.bit_error_rate
    )
    return Status.OK


@kernel
def configure_frame_format(
    frame_format: FrameFormat, options: FrameOptions, codec_rate: int, block_samples: int
) -> int:
    """Copy `options` for blocks of `block_samples` at `codec_rate`, and return a `Status`."""
    frame_ms, max_error_rate = (
        options.frame_ms,
        0.0 if options.variable_size else MAX_BIT_ERROR_RATE,
    )
    if not 1 <= frame_ms <= MAX_FRAME_MS or frame_ms * codec_rate % (1000 * block_samples):
        return Status.INVALID_ARGUMENT
    if not 0 <= options.bit_error_rate <= max_error_rate:
        return Status.INVALID_ARGUMENT
    copy = frame_format.options
    copy.sample_rate, copy.frame_ms = options.sample_rate, frame_ms
    copy.variable_size, copy.bit_error_rate = options.variable_size, options.bit_error_rate
    frame_format.block_count = frame_ms * codec_rate // (1000 * block_samples)
    frame_format.frame_samples = -(-frame_ms * options.sample_rate // 1000)
    return set_format_bitrate(frame_format, options.bitrate)
