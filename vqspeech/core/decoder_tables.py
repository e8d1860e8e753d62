"""The constant tables that the file, packet and frame decoders share."""

import numpy as np

from vqspeech.arrays import UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.dsp.spectral_gain import SpectrumScale, build_spectrum_scale
from vqspeech.kernels import Struct, kernel
from vqspeech.payload.tables import PayloadTables, prepare_payload_tables
from vqspeech.synthesis.pipeline import SynthesisTables, prepare_synthesis_tables
from vqspeech.waveform.tables import WaveformTables, prepare_waveform_tables


class DecoderTables(Struct):
    """All that decoding needs of a codebook. Its `identity` seeds every checksum."""

    identity: UInt8_1D
    sample_rate: int
    block_samples: int
    payload: PayloadTables
    synthesis: SynthesisTables
    spectrum_scale: SpectrumScale
    waveform: WaveformTables | None


def build_decoder_tables(codebook: Codebook) -> DecoderTables:
    """Return prepared tables, which share the arrays that `codebook` has cached."""
    config = codebook.config
    return DecoderTables(
        identity=np.frombuffer(codebook.identity, np.uint8),
        sample_rate=config.sample_rate,
        block_samples=config.block_samples,
        payload=codebook.payload_model.tables,
        synthesis=codebook.synthesis_tables,
        spectrum_scale=build_spectrum_scale(config),
        waveform=codebook.waveform_tables,
    )


@kernel
def prepare_decoder_tables(tables: DecoderTables) -> None:
    """Fill the derived arrays of `tables`, which a .vqm file omits."""
    prepare_payload_tables(tables.payload)
    prepare_synthesis_tables(tables.synthesis)
    if tables.waveform is not None:
        prepare_waveform_tables(tables.waveform)
