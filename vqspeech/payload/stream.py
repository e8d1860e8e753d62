"""A parameter stream: one quantity coded block by block with predictive multi-stage VQ.

The envelope is one stream. The pitch is another, treated as a spectrum with one band and no poles,
for which the Itakura–Saito distortion is close to half the squared log ratio.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Float32, Float64, Int32
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.nn import Network
from vqspeech.kernels.sparse import build_sparse_layer, prepare_sparse_layer
from vqspeech.payload.codewords import Codewords, prepare_codewords
from vqspeech.payload.entropy_model import EntropyModel, EntropyTables, prepare_entropy_tables
from vqspeech.payload.index_coding import compute_code_lengths
from vqspeech.payload.predictor import BlockShape, PredictorTables
from vqspeech.utils.fork_safety import cached_property


class StreamLayout(NamedTuple):
    """The dimensions of a stream's codewords, predictor and entropy model."""

    shape: BlockShape
    order: int
    stage_sizes: Int32
    hidden_width: int
    rank: int
    conditioning_count: int
    is_compact: bool = False  # whether the codewords are stored by `Codewords.to_compact`

    @property
    def predictor_widths(self) -> list[int]:
        return [self.shape.state_size, self.hidden_width, self.shape.size]

    def remove_prediction(self) -> "StreamLayout":
        """Return a layout whose previous block decays to 0, with the smallest unused tables."""
        shape = self.shape.replace(decay=self.shape.max_value - self.shape.min_value)
        return self._replace(shape=shape, hidden_width=1, rank=1)


class StreamTables(Struct):
    """A `StreamModel` in the memory layout that the kernels read."""

    predictor: PredictorTables
    entropy: EntropyTables


@kernel
def prepare_stream_tables(tables: StreamTables) -> None:
    """Fill the derived arrays of `tables`."""
    prepare_sparse_layer(tables.predictor.hidden_layer)
    prepare_sparse_layer(tables.predictor.output_layer)
    prepare_codewords(tables.predictor.codewords)
    prepare_entropy_tables(tables.entropy)


@dataclass(frozen=True, eq=False, repr=False)
class StreamModel:
    """A stream's stored model, and the tables derived from it for the kernels."""

    shape: BlockShape
    stage_sizes: Int32
    codewords: Codewords  # of all stages, concatenated
    predictor: Network
    entropy_model: EntropyModel
    is_compact: bool = False  # as in `StreamLayout`

    def replace_codewords(self, codewords: Codewords) -> "StreamModel":
        """Return this model with `codewords`, rounded to the precision that it stores."""
        return replace(
            self, codewords=codewords.round_to_compact() if self.is_compact else codewords
        )

    @cached_property
    def stage_offsets(self) -> Int32:
        """The index in `codewords` at which each stage starts, then the codeword count."""
        return np.cumsum([0, *self.stage_sizes], dtype=np.int32)

    @property
    def stages(self) -> list[Codewords]:
        return [self.codewords[start:end] for start, end in pairwise(self.stage_offsets)]

    @property
    def codeword_log_spectra(self) -> Float32:
        """The log spectra [codewords, frames × bands], padded to full SIMD vectors."""
        return self.predictor_tables.codewords.log_spectra

    @cached_property
    def predictor_tables(self) -> PredictorTables:
        hidden_layer, output_layer = map(build_sparse_layer, self.predictor.layers)
        return PredictorTables(
            self.shape,
            np.ascontiguousarray(self.predictor.input_means, np.float32),
            np.ascontiguousarray(self.predictor.input_scales, np.float32),
            hidden_layer,
            output_layer,
            self.codewords.build_tables(self.shape.band_count, self.is_compact),
            self.stage_offsets,
        )

    @cached_property
    def entropy_tables(self) -> EntropyTables:
        return self.entropy_model.build_tables(self.stage_sizes)

    @cached_property
    def tables(self) -> StreamTables:
        return StreamTables(self.predictor_tables, self.entropy_tables)

    def compute_code_lengths(self, conditioning: Int32, indices: Int32) -> Float64:
        """Return the bits [blocks, 2 × stages] of each stage's flag, then of its codeword."""
        return compute_code_lengths(self.entropy_tables, conditioning, indices)
