"""Selection of the codebook that encoded some data, from a codebook and its backups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import tee
from pathlib import Path

from vqspeech import codec
from vqspeech.batch.file_types import FileType, detect_file_type
from vqspeech.codebook import BUNDLED_NAMES, Codebook, CodebookSource
from vqspeech.codebook.backup import list_backup_paths
from vqspeech.codec.arguments import get_candidate_codebooks
from vqspeech.codec.file_reader import FileReader, MissingCodebookError
from vqspeech.errors import VQSpeechError


class CodebookResolver:
    """Searches the codebook `name`, if any, and the backups of its earlier versions.

    If none matches, the result is the requested codebook, so that decoding raises its usual error.
    """

    def __init__(self, name: str | None) -> None:
        self._requested: CodebookSource = name
        self._backup_paths: list[Path] = []
        if name is not None and name not in BUNDLED_NAMES:
            self._requested, self._backup_paths = Codebook.load(name), list_backup_paths(name)
        self._load = cache(Codebook.load)

    def resolve_for_file(
        self, chunks: Iterator[bytes], *, salvage: bool = False
    ) -> tuple[CodebookSource, Iterator[bytes]]:
        """Return the codebook of a .vqs file, and an iterator that replays `chunks` from the start.

        The replay is needed because a pipe can be read only once.
        """

        def is_match(codebook: CodebookSource) -> bool:
            nonlocal chunks
            chunks, chunks_copy = tee(chunks)
            codec.decode_stream(chunks_copy, codebook=codebook, salvage=salvage)
            return True

        return self._find_first_match(is_match), chunks

    def resolve_for_packets(self, packets: Sequence[bytes], tag: int | None) -> CodebookSource:
        """Return the codebook of any of `packets` with message ID `tag`, if that is not None."""
        from vqspeech.codec.reassembly import try_parse_packet

        def is_match(codebook: CodebookSource) -> bool:
            parsed_packets = (
                try_parse_packet(each, get_candidate_codebooks(codebook)) for each in packets
            )
            return any(each and tag in (None, each[1].tag) for each in parsed_packets)

        return self._find_first_match(is_match)

    def _find_first_match(self, is_match: Callable[[CodebookSource], bool]) -> CodebookSource:
        if self._backup_paths:
            for path in (None, *self._backup_paths):
                with suppress(VQSpeechError):
                    if is_match(codebook := self._requested if path is None else self._load(path)):
                        return codebook
        return self._requested


def load_or_extract_codebook(path: Path) -> Codebook:
    """Return the codebook that `path` names, or if that is a .vqs file, the one that it uses."""
    if detect_file_type(path) is not FileType.ENCODED:
        return Codebook.load(path if path.is_file() else str(path))
    try:
        return FileReader([path.read_bytes()], None).first_stream.codebook
    except MissingCodebookError:
        raise VQSpeechError("the file does not embed its codebook: name the .vqb file") from None


def read_encoded_file(chunks: Iterator[bytes], name: str | None) -> tuple[bytes, CodebookSource]:
    """Return the bytes of a .vqs file, and its codebook: `name` or one of its backups."""
    codebook, chunks = CodebookResolver(name).resolve_for_file(chunks)
    return b"".join(chunks), codebook
