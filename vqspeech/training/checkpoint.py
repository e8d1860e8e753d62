"""Checkpoints: the codebook after the last completed iteration, for resuming a training run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from vqspeech.codebook import Codebook
from vqspeech.errors import VQSpeechError
from vqspeech.utils.atomic_files import open_atomic_output

_MAGIC = b"vqspeech checkpoint\n"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file at `path`, or no checkpointing if `path` is None.

    `run_description` identifies the corpus and settings. Its hash is stored in the file's header.
    """

    path: Path | None
    run_description: str

    @property
    def _header(self) -> bytes:
        return _MAGIC + hashlib.sha256(self.run_description.encode(errors="replace")).digest()

    def load_codebook(self) -> Codebook | None:
        """Return the stored codebook, or None if the file is absent or belongs to another run."""
        if self.path is None or not self.path.exists():
            return None
        try:
            with self.path.open("rb") as file:
                header = file.read(len(self._header))
                data = file.read() if header == self._header else None
        except OSError as error:
            raise VQSpeechError(f"{self.path}: {error.strerror}; check the path") from None
        if not header.startswith(_MAGIC):
            raise VQSpeechError(
                f"{self.path} is not a checkpoint, and would be overwritten: move it"
            )
        try:
            return None if data is None else Codebook.from_bytes(data)
        except VQSpeechError:
            raise VQSpeechError(f"{self.path} is damaged: delete it to restart training") from None

    def save_codebook(self, codebook: Codebook) -> None:
        """Replace the file atomically with a checkpoint of `codebook`."""
        if self.path is not None:
            with open_atomic_output(self.path, force=True) as file:
                file.write(self._header + codebook.to_bytes())
