"""The trained model, its file format, and the bundled codebooks."""

from vqspeech.codebook.bundled_files import BUNDLED_IDENTITIES, BUNDLED_NAMES
from vqspeech.codebook.codebook import Codebook
from vqspeech.codebook.lookup import (
    BUNDLED_CODEBOOKS,
    CodebookSource,
    find_bundled_codebook,
    resolve_codebook,
)
from vqspeech.codebook.vqb import CODEBOOK_MAGIC, CurvePoint

__all__ = [
    "BUNDLED_CODEBOOKS",
    "BUNDLED_IDENTITIES",
    "BUNDLED_NAMES",
    "CODEBOOK_MAGIC",
    "Codebook",
    "CodebookSource",
    "CurvePoint",
    "find_bundled_codebook",
    "resolve_codebook",
]
