"""The keyword options that the encoders share, and their validated form."""

from dataclasses import dataclass
from typing import Self, TypedDict

from vqspeech.audio.samples import check_channel
from vqspeech.codebook import Codebook, CodebookSource, resolve_codebook
from vqspeech.codec.arguments import check_bitrate
from vqspeech.core.budget import select_bitrate
from vqspeech.core.segment_encoder import Denoising, EncoderTables, build_encoder_tables
from vqspeech.errors import VQSpeechError
from vqspeech.quantization.bit_allocation import MAX_QUALITY, MIN_QUALITY
from vqspeech.utils.fork_safety import cached_property
from vqspeech.utils.threads import resolve_thread_count
from vqspeech.utils.validation import check_number


class EncoderOptions(TypedDict, total=False):
    """The keywords of the file and packet encoders. Passing None is the same as omitting one.

    Attributes:
        bitrate: the maximum bit rate of the whole output in bit/s, for a recording of 2 s or more.
            The default is 1200, or the rate of a fixed-rate codebook.
        codebook: a `Codebook`, its path, or the name of a bundled one. By default, input at 8 kHz
            or less is coded at 8 kHz, and other input at 16 kHz.
        quality: a constant quality from 1 to 10, which makes the bit rate vary with the signal.
            `bitrate` is then only an upper limit.
        denoise: whether to remove background noise before coding. By default it is removed,
            unless the codebook has a waveform layer and speech gets at least 4800 bit/s.
        channel: the channel to encode, counting from 1. By default the channels are mixed.
        threads: the number of threads, one per core by default. It never changes the output.
    """

    bitrate: int | None
    codebook: CodebookSource
    quality: float | None
    denoise: bool | None
    channel: int | None
    threads: int | None


@dataclass(frozen=True, eq=False, repr=False)
class EncoderSettings:
    """Validated `EncoderOptions`. A `bitrate` or a `quality` that was omitted is 0."""

    codebook: Codebook
    bitrate: int
    threads: int
    quality: float = 0.0
    denoise: bool | None = None
    channel: int | None = None

    @classmethod
    def from_options(cls, options: EncoderOptions, sample_rate: int) -> Self:
        """Validate `options`. The input's `sample_rate` selects the default codebook."""
        if unknown_keys := options.keys() - EncoderOptions.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown_keys)!r}")
        if (bitrate := options.get("bitrate")) is not None:
            bitrate = check_bitrate(bitrate)
        codebook = resolve_codebook(options.get("codebook"), sample_rate)
        if (quality := options.get("quality")) is not None:
            if codebook.config.fixed_rate:
                raise VQSpeechError("a fixed-rate codebook has one quality: omit the quality")
            quality = check_number("quality", quality, MIN_QUALITY, MAX_QUALITY)
        if (denoise := options.get("denoise")) not in (None, True, False):
            raise VQSpeechError(f"denoise must be True or False, not {denoise!r}")
        threads = resolve_thread_count(options.get("threads"))
        denoise = None if denoise is None else bool(denoise)
        channel = check_channel(options.get("channel"))
        return cls(codebook, bitrate or 0, threads, quality or 0.0, denoise, channel)

    @cached_property
    def tables(self) -> EncoderTables:
        return build_encoder_tables(self.codebook)

    @property
    def denoising(self) -> Denoising:
        return Denoising.AUTOMATIC if self.denoise is None else Denoising(self.denoise)

    def select_bitrate(self, size_bitrate: int = 0) -> int:
        """Return the maximum bit rate. `size_bitrate` is the mean that a size limit allows."""
        return int(select_bitrate(self.tables.layout, self.bitrate, self.quality, size_bitrate))
