"""The lookup of a codebook by its name, path or identity."""

import os
from collections.abc import Sequence
from typing import Any

from vqspeech.codebook.bundled_files import (
    BUNDLED_IDENTITIES,
    DEFAULT_NAME,
    NARROWBAND_DEFAULT_NAME,
    find_bundled_name,
)
from vqspeech.codebook.codebook import Codebook, load_bundled_codebook
from vqspeech.config import is_narrowband
from vqspeech.errors import VQSpeechError

CodebookSource = Codebook | str | os.PathLike[str] | None


def find_bundled_codebook(identity_prefix: bytes) -> Codebook | None:
    """Return the bundled codebook whose identity starts with `identity_prefix`. Load no other."""
    name = find_bundled_name(identity_prefix)
    return load_bundled_codebook(name) if name else None


class _BundledCodebooks(Sequence[Codebook]):
    """The codebooks that ship with the package, the default first. Each loads on first access."""

    def __len__(self) -> int:
        return len(BUNDLED_IDENTITIES)

    def __getitem__(self, index: Any) -> Any:
        return load_bundled_codebook(list(BUNDLED_IDENTITIES)[index])


BUNDLED_CODEBOOKS: Sequence[Codebook] = _BundledCodebooks()


def resolve_codebook(source: CodebookSource, source_rate: int | None = None) -> Codebook:
    """Return the codebook for `source`, which is a `Codebook`, a bundled name or a path.

    None and "default" select the bundled codebook for input at `source_rate` Hz.
    """
    if isinstance(source, Codebook):
        return source
    if source is None or (isinstance(source, str) and source == "default"):
        name = NARROWBAND_DEFAULT_NAME if is_narrowband(source_rate) else DEFAULT_NAME
        return load_bundled_codebook(name)
    if not isinstance(source, str | os.PathLike):
        raise VQSpeechError(f"codebook must be a Codebook or a path, not a {type(source).__name__}")
    return Codebook.load(source)
