"""The reconstruction of bare frames, whose predictors continue across frames if `is_realtime`."""

import numpy as np

from vqspeech.arrays import Float32_2D
from vqspeech.dsp.parameters import BASE_STREAM_COUNT, BlockBuffer
from vqspeech.kernels import kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.payload.predictor import reconstruct_block
from vqspeech.payload.reconstruction import convert_stream_values
from vqspeech.payload.symbols import Stream, SymbolBuffer
from vqspeech.payload.tables import PayloadTables, PayloadWorkspace
from vqspeech.payload.transform import apply_envelope_transform, invert_envelope_transform


def allocate_predictor_states(workspace: PayloadWorkspace) -> Float32_2D:
    """Return the initial predictor states [streams, values] of the envelope and the pitch."""
    return np.zeros((BASE_STREAM_COUNT, workspace.predictor.states.shape[1]), np.float32)


@kernel
def reconstruct_frame(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    states: Float32_2D,
    workspace: PayloadWorkspace,
    blocks: BlockBuffer,
) -> None:
    """Write the base layer of `symbols` to `blocks`, and advance the predictor `states`."""
    for stream in range(BASE_STREAM_COUNT):
        predictor = tables.streams[stream].predictor
        values = blocks.log_spectra if stream == Stream.ENVELOPE else blocks.log_pitch
        copy_array(workspace.predictor.states, states[stream])
        for block in range(symbols.block_count):
            indices = symbols.indices[stream, block]
            reconstruct_block(predictor, indices, workspace.predictor, values[block])
        copy_array(states[stream], workspace.predictor.states)
    if not tables.is_realtime:
        clear_array(states)
    convert_stream_values(tables, symbols, blocks, 0)


@kernel
def substitute_concealed_block(
    tables: PayloadTables, blocks: BlockBuffer, block: int, states: Float32_2D
) -> None:
    """Make the envelope of the concealed `blocks[block]` the previous block in `states`."""
    if tables.transform is not None:
        spectra = blocks.log_spectra[block : block + 1]
        apply_envelope_transform(tables.transform, spectra)
        copy_array(states[Stream.ENVELOPE.value], spectra)
        invert_envelope_transform(tables.transform, spectra)
