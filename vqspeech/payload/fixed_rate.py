"""The `PayloadModel` of a fixed-rate codebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Array, Int32
from vqspeech.config import Config
from vqspeech.dsp.bands import BandGrid
from vqspeech.dsp.parameters import DecodedParameters
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.fixed_rate_coding import (
    GAIN_BITS,
    LEVEL_BITS,
    PITCH_BITS,
    FixedRateTables,
    compute_codeword_powers,
)
from vqspeech.payload.protocol import PayloadModel, SegmentContents
from vqspeech.payload.symbols import Stream, SymbolBuffer
from vqspeech.payload.tables import PayloadTables


class FixedRateSymbols(NamedTuple):
    """The fields of a payload, in order: the segment's level, then three indices per frame."""

    level: Array
    codeword_indices: Array
    gains: Array
    pitches: Array

    def to_buffer(self) -> SymbolBuffer:
        """Return these symbols for the kernels. `level` has one element, or one per frame."""
        buffer = SymbolBuffer.allocate(len(self.gains))
        buffer.block_count = len(self.gains)
        buffer.levels[:], buffer.gains[:] = self.level, self.gains
        buffer.indices[Stream.ENVELOPE, :, 0] = np.ravel(self.codeword_indices)
        buffer.indices[Stream.PITCH, :, 0] = self.pitches
        return buffer


@dataclass(frozen=True, eq=False, repr=False)
class FixedRateModel(PayloadModel):
    """A codebook whose `codewords` are decoded on the grid `bands`."""

    config: Config
    codewords: Codewords
    bands: BandGrid

    @property
    def stages(self) -> list[Codewords]:
        return [self.codewords]

    @property
    def _index_bits(self) -> int:
        return (len(self.codewords) - 1).bit_length()

    def build_tables(self) -> PayloadTables:
        tables = FixedRateTables(
            self.codewords.build_tables(self.bands.count),
            self._index_bits,
            self.config.power,
            self.config.floor_db,
            self.bands.width_fractions.astype(np.float32),
            np.zeros(len(self.codewords), np.float32),
        )
        compute_codeword_powers(tables)
        return PayloadTables(fixed_rate=tables)

    def write_symbols(self, symbols: FixedRateSymbols) -> bytes:
        """Return the payload of `symbols`, whose `level` has one element."""
        return self.write_buffer(symbols.to_buffer())

    def read_symbols(self, payload: bytes, frame_count: int) -> FixedRateSymbols:
        """Return the symbols of `payload`, with `level` expanded to one value per frame."""
        buffer = self.read_buffer(payload, frame_count)
        indices, pitches = buffer.indices[[Stream.ENVELOPE, Stream.PITCH], :, 0]
        return FixedRateSymbols(buffer.levels * (buffer.gains > 0), indices, buffer.gains, pitches)

    def read_contents(self, payload: bytes, block_count: int) -> SegmentContents:
        levels, indices, _, pitches = self.read_symbols(payload, block_count)
        coded_frames = block_count if payload else 0
        return SegmentContents(
            levels,
            indices[:, None],
            pitches[:, None],
            (pitches > 0).astype(np.int32),
            low_shelf=0,
            side_info_bits=coded_frames and LEVEL_BITS + coded_frames * GAIN_BITS,
            envelope_bits=coded_frames * self._index_bits,
            pitch_bits=coded_frames * PITCH_BITS,
        )

    def trim_payload(
        self,
        payload: bytes,
        block_count: int,
        kept_blocks: range,
        priming_indices: Sequence[Int32] = (),
    ) -> tuple[bytes, int]:
        """Keep only `kept_blocks`. Frames are coded independently, so no pre-roll is needed."""
        levels, *fields = (field[kept_blocks] for field in self.read_symbols(payload, block_count))
        return self.write_symbols(FixedRateSymbols(levels.max(keepdims=True), *fields)), 0

    def reconstruct_parameters(self, symbols: FixedRateSymbols) -> DecodedParameters:
        """Return the parameters of `symbols`, whose `level` has one value per frame."""
        return self.reconstruct_buffer(symbols.to_buffer())
