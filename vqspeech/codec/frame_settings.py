"""The validation of the settings that the encoder and the decoder of bare frames share."""

from vqspeech.audio import check_sample_rate
from vqspeech.codebook import Codebook, CodebookSource, resolve_codebook
from vqspeech.core.frame_format import FrameOptions
from vqspeech.core.limits import (
    MAX_BIT_ERROR_RATE,
    MAX_FRAME_BITRATE,
    MAX_FRAME_MS,
    MIN_BITRATE,
    MIN_FRAME_BYTES,
)
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer, check_number

# A bare frame does not identify its codebook, so this default must not vary with the sample rate
# or the package version.
FRAME_CODEBOOK = "speech-1"


def resolve_frame_codebook(source: CodebookSource) -> Codebook:
    """Return the codebook that `source` names for a bare-frame link."""
    codebook = resolve_codebook(FRAME_CODEBOOK if source in (None, "default") else source)
    if codebook.config.fixed_rate:
        raise VQSpeechError("bare frames need a variable-rate codebook, such as a bundled one")
    return codebook


def check_frame_bitrate(bitrate: int, frame_ms: int, variable_size: bool) -> int:
    """Return `bitrate` as an int, if it is valid for frames of `frame_ms`."""
    bitrate = check_integer("bitrate", bitrate, MIN_BITRATE, MAX_FRAME_BITRATE, "bit/s")
    if (MAX_FRAME_BITRATE if variable_size else bitrate) * frame_ms < 8000 * MIN_FRAME_BYTES:
        raise VQSpeechError(
            f"frames of under {MIN_FRAME_BYTES} bytes leave no room for speech: allow longer "
            f"frames, or at least {-(-8000 * MIN_FRAME_BYTES // frame_ms)} bit/s"
        )
    return bitrate


def resolve_frame_settings(
    source: CodebookSource,
    sample_rate: int,
    bitrate: int,
    frame_ms: int,
    variable_size: bool = False,
    bit_error_rate: float = 0.0,
) -> tuple[Codebook, FrameOptions]:
    """Validate the settings of a bare-frame link, and return its codebook and its options."""
    sample_rate, codebook = check_sample_rate(sample_rate), resolve_frame_codebook(source)
    config = codebook.config
    frame_ms = check_integer("`frame_ms=`", frame_ms, 1, MAX_FRAME_MS, "ms")
    if frame_ms * config.sample_rate % (1000 * config.block_samples):
        raise VQSpeechError(
            "`frame_ms=` must be a multiple of the codebook's "
            f"{1000 * config.block_seconds:g} ms blocks, not {frame_ms}"
        )
    if variable_size not in (True, False):
        raise VQSpeechError(f"variable_size must be True or False, not {variable_size!r}")
    bitrate = check_frame_bitrate(bitrate, frame_ms, variable_size)
    bit_error_rate = check_number("`bit_error_rate=`", bit_error_rate, 0, MAX_BIT_ERROR_RATE)
    if variable_size and bit_error_rate:
        raise VQSpeechError("`bit_error_rate=` needs frames of a constant size: omit variable_size")
    options = FrameOptions(sample_rate, bitrate, frame_ms, bool(variable_size), bit_error_rate)
    return codebook, options


def check_frame_samples(options: FrameOptions) -> None:
    """Raise `VQSpeechError` unless a frame has an integer number of samples."""
    if options.frame_ms * options.sample_rate % 1000:
        raise VQSpeechError(
            f"a frame of {options.frame_ms} ms is not an integer number of samples at "
            f"{options.sample_rate} Hz: use `push`, or a sample rate that is a multiple of 25 Hz"
        )
