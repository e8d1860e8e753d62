"""The argument handling that the encoders and decoders share.

Decoders import this module, so it must not import the analysis or the codebook search.
"""

from collections.abc import Sequence

from vqspeech.codebook import (
    BUNDLED_CODEBOOKS,
    BUNDLED_IDENTITIES,
    Codebook,
    CodebookSource,
    resolve_codebook,
)
from vqspeech.container.segment import StreamInfo
from vqspeech.core.limits import MAX_BITRATE, MIN_BITRATE
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer


def check_bytes(data: object, name: str) -> bytes:
    """Return the bytes-like argument `data` as bytes. The error message calls it `name`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise VQSpeechError(f"{name} must be bytes, not {type(data).__name__}")
    return bytes(data)


def check_bitrate(bitrate: int) -> int:
    """Return `bitrate` as an int, if it is from `MIN_BITRATE` to `MAX_BITRATE` bit/s."""
    return check_integer("bitrate", bitrate, MIN_BITRATE, MAX_BITRATE, "bit/s")


def get_stream_info(codebook: Codebook) -> StreamInfo:
    """Return the properties of `codebook` that the container formats depend on."""
    return StreamInfo(codebook.identity, codebook.config.sample_rate, codebook.config.block_samples)


def get_candidate_codebooks(codebook: CodebookSource) -> Sequence[Codebook]:
    """Return the codebooks that a decoder should try: `codebook`, or else all bundled ones.

    "default" also gives all of them, because the encoder's default depends on the sample rate.
    """
    if codebook in (None, "default"):
        return BUNDLED_CODEBOOKS
    return (resolve_codebook(codebook),)


def serialize_embedded_codebook(codebook: Codebook) -> bytes:
    """Return the bytes to embed for `codebook`: none if it is bundled, since readers have it."""
    return b"" if codebook.identity in BUNDLED_IDENTITIES.values() else codebook.to_bytes()
