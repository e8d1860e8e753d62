"""The Python interface that the fixed-rate and variable-rate payload formats share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Int32
from vqspeech.config import MAX_STAGES, Config
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters
from vqspeech.entropy.range_coder import MAX_SYMBOL_BYTES
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.coding import get_min_payload_bytes, read_payload, write_payload
from vqspeech.payload.reconstruction import reconstruct_payload
from vqspeech.payload.symbols import STREAM_COUNT, SymbolBuffer
from vqspeech.payload.tables import PayloadTables, PayloadWorkspace
from vqspeech.utils.fork_safety import cached_property

# In every format, an empty message decodes to all-zero symbols, and level 0 is silence.
SILENT_PAYLOAD = b""
# A block has a flag and a codeword for each stage, and up to seven symbols of side information.
_MAX_BLOCK_BYTES = MAX_SYMBOL_BYTES * (2 * STREAM_COUNT * MAX_STAGES + 7)


class SegmentContents(NamedTuple):
    """A payload's symbols, and the code length of each field in bits.

    Indices are [blocks, stages], with −1 where a stage is not sent.
    """

    levels: Int32
    envelope_indices: Int32
    pitch_indices: Int32
    voicing_modes: Int32
    low_shelf: int
    side_info_bits: float
    envelope_bits: float
    pitch_bits: float
    enhancement_bits: float = 0
    enhancement_indices: tuple[Int32, ...] = ()
    waveform_bits: float = 0


class PayloadModel(ABC):
    """The part of a codebook that defines how payloads decode, and so determines its identity."""

    config: Config

    @property
    @abstractmethod
    def stages(self) -> list[Codewords]:
        """The codewords of each envelope stage."""

    @abstractmethod
    def build_tables(self) -> PayloadTables:
        """Return the prepared tables that the kernels read."""

    @abstractmethod
    def read_contents(self, payload: bytes, block_count: int) -> SegmentContents:
        """Return the symbols of `payload`, and the code length of each field."""

    @abstractmethod
    def trim_payload(
        self,
        payload: bytes,
        block_count: int,
        kept_blocks: range,
        priming_indices: Sequence[Int32] = (),
    ) -> tuple[bytes, int]:
        """Return a payload that ends with `kept_blocks`, and its count of muted pre-roll blocks.

        `priming_indices` has an array for each stream, which replaces that stream's first blocks.
        The result has no waveform layer.
        """

    @cached_property
    def tables(self) -> PayloadTables:
        return self.build_tables()

    @cached_property
    def _idle_workspaces(self) -> list[PayloadWorkspace]:
        return []

    @contextmanager
    def acquire_workspace(self) -> Iterator[PayloadWorkspace]:
        """Yield a workspace that no other thread uses, and keep it for a later call."""
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = PayloadWorkspace.allocate(self.tables)
        yield workspace
        self._idle_workspaces.append(workspace)

    def get_min_bytes(self, block_count: int) -> int:
        """Return the size of the smallest payload that can code `block_count` blocks."""
        return get_min_payload_bytes(self.tables, block_count)

    def decode(self, payload: bytes, block_count: int) -> DecodedParameters:
        """Return the parameters that `payload` codes. Any byte string is a valid payload."""
        return self.reconstruct_buffer(self.read_buffer(payload, block_count))

    def read_buffer(self, payload: bytes, block_count: int) -> SymbolBuffer:
        """Return the symbols of `payload`, for a segment of `block_count` blocks."""
        symbols = SymbolBuffer.allocate(block_count)
        with self.acquire_workspace() as workspace:
            read_payload(self.tables, payload, block_count, workspace, symbols)
        return symbols

    def write_buffer(self, symbols: SymbolBuffer) -> bytes:
        """Return the payload that codes `symbols`."""
        data = np.empty(_MAX_BLOCK_BYTES * (symbols.block_count + 1), np.uint8)
        with self.acquire_workspace() as workspace:
            return data[: write_payload(self.tables, symbols, workspace, data)].tobytes()

    def reconstruct_buffer(self, symbols: SymbolBuffer) -> DecodedParameters:
        """Return the parameters that `symbols` codes."""
        blocks = BlockBuffer.allocate(self.config, symbols.block_count)
        with self.acquire_workspace() as workspace:
            reconstruct_payload(self.tables, symbols, workspace, blocks, 0)
        return blocks.to_parameters()
