"""Description of a .vqs file, a packet or a codebook, whichever a file turns out to contain."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from vqspeech import codec
from vqspeech.batch.codebook_resolver import CodebookResolver, read_encoded_file
from vqspeech.batch.file_types import is_packet_file
from vqspeech.batch.packet_directory import MAX_PACKET_FILE_BYTES
from vqspeech.codebook import BUNDLED_NAMES, CODEBOOK_MAGIC, Codebook
from vqspeech.container.constants import FILE_MAGIC
from vqspeech.errors import VQSpeechError


def describe_file(
    path: Path, chunks: Iterator[bytes], codebook_name: str | None
) -> Mapping[str, object]:
    """Return the description of the file at `path`, whose bytes `chunks` yields.

    If `path` is the name of a bundled codebook and not a file, `chunks` is not read.
    """
    if str(path) in BUNDLED_NAMES and not path.is_file():
        return Codebook.load(str(path)).describe()
    header = _read_at_least(chunks, max(len(CODEBOOK_MAGIC), len(FILE_MAGIC)))
    chunks = chain([header], chunks)
    if is_packet_file(path) or not header.startswith((CODEBOOK_MAGIC, FILE_MAGIC)):
        packet = _read_at_least(chunks, MAX_PACKET_FILE_BYTES + 1)
        return _describe_packet(path, packet, CodebookResolver(codebook_name))
    if header.startswith(CODEBOOK_MAGIC):
        return Codebook.from_bytes(b"".join(chunks)).describe()
    data, codebook = read_encoded_file(chunks, codebook_name)
    return codec.describe(data, codebook=codebook)


def _read_at_least(chunks: Iterable[bytes], byte_count: int) -> bytes:
    """Concatenate `chunks` until there are `byte_count` bytes or the input ends."""
    data = b""
    for chunk in chunks:
        if len(data := data + chunk) >= byte_count:
            break
    return data


def _describe_packet(path: Path, packet: bytes, resolver: CodebookResolver) -> Mapping[str, object]:
    try:
        return codec.describe_packet(packet, codebook=resolver.resolve_for_packets([packet], None))
    except VQSpeechError:
        if is_packet_file(path):
            raise
        raise VQSpeechError(
            "neither encoded speech nor a codebook; expected a .vqs, .vqp or .vqb file"
        ) from None
