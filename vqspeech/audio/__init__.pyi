from .chunks import decode_raw_pcm, encode_raw_pcm
from .corpus import Corpus, find_audio
from .downmix import Downmixer, convert_to_mono
from .reader import AudioSource, open_audio, read_audio, read_chapters, read_tags
from .recordings import read_fixed_chunks
from .resampler import Resampler, resample
from .samples import check_sample_rate
from .writer import write_audio

__all__ = [
    "AudioSource",
    "Corpus",
    "Downmixer",
    "Resampler",
    "check_sample_rate",
    "convert_to_mono",
    "decode_raw_pcm",
    "encode_raw_pcm",
    "find_audio",
    "open_audio",
    "read_audio",
    "read_chapters",
    "read_fixed_chunks",
    "read_tags",
    "resample",
    "write_audio",
]
