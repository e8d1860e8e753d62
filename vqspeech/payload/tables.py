"""Everything that the kernels need to read, write and reconstruct the payloads of one codebook."""

from typing import Self

from vqspeech.entropy.range_coder import RangeCoder
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.nn import prepare_perceptron
from vqspeech.kernels.sparse import prepare_sparse_layer
from vqspeech.payload.codewords import prepare_codewords
from vqspeech.payload.enhancement import EnhancementTables, EnhancementWorkspace
from vqspeech.payload.fixed_rate_coding import FixedRateTables, compute_codeword_powers
from vqspeech.payload.index_coding import EntropyWorkspace
from vqspeech.payload.predictor import PredictorWorkspace
from vqspeech.payload.stream import StreamTables, prepare_stream_tables
from vqspeech.payload.transform import EnvelopeTransform


class PayloadTables(Struct):
    """The tables of a `PayloadModel`. A fixed-rate model has only `fixed_rate`."""

    streams: tuple[StreamTables, ...] = ()  # indexed by `Stream`
    transform: EnvelopeTransform | None = None
    enhancement: EnhancementTables | None = None
    fixed_rate: FixedRateTables | None = None
    voicing_mode_count: int = 0
    has_waveform_flag: bool = False  # whether the side information has `has_waveform`
    is_realtime: bool = False  # the config's `realtime`


class PayloadWorkspace(Struct):
    """The scratch memory for payloads of any length. It holds nothing between calls."""

    coder: RangeCoder
    entropy: EntropyWorkspace
    predictor: PredictorWorkspace
    enhancement: EnhancementWorkspace | None

    @classmethod
    def allocate(cls, tables: PayloadTables) -> Self:
        return cls(
            RangeCoder(),
            EntropyWorkspace.allocate([stream.entropy for stream in tables.streams]),
            PredictorWorkspace.allocate([stream.predictor for stream in tables.streams]),
            EnhancementWorkspace.allocate(tables.enhancement) if tables.enhancement else None,
        )


@kernel
def prepare_payload_tables(tables: PayloadTables) -> None:
    """Fill the derived arrays of `tables`."""
    for stream in tables.streams:
        prepare_stream_tables(stream)
    if tables.enhancement is not None:
        prepare_perceptron(tables.enhancement.hidden_layers)
        prepare_sparse_layer(tables.enhancement.output_layer)
    if tables.fixed_rate is not None:
        prepare_codewords(tables.fixed_rate.codewords)
        compute_codeword_powers(tables.fixed_rate)
