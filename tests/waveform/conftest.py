from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from vqspeech.analysis.frontend import analyse_segment
from vqspeech.audio import read_audio
from vqspeech.codebook import Codebook
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.entropy.range_coder import RangeCoder, start_decoding, start_encoding
from vqspeech.waveform.buffers import WaveformBlocks, WaveformWorkspace
from vqspeech.waveform.coding import read_waveform
from vqspeech.waveform.model import create_initial_model
from vqspeech.waveform.search import FILL_BUDGET, WaveformSearch, encode_waveform
from vqspeech.waveform.tables import WaveformTables, build_waveform_tables

BLOCK_COUNT, BASE_LAYER_BYTES = 30, 160


class Segment(NamedTuple):
    """A segment's samples and decoded base layer, with the tables that code its waveform."""

    tables: WaveformTables
    samples: np.ndarray
    blocks: BlockBuffer

    def encode(self, byte_count, step_index=FILL_BUDGET, first_block=0):
        """Return the payload or None, and the search with a trace of every frame."""
        count = len(self.blocks.levels)
        search = WaveformSearch.allocate(self.tables, count)
        shape = len(search.coefficients), *search.workspace.planes.shape
        search = search.replace(trace=np.zeros(shape, np.float32))
        coder, data = RangeCoder(), np.zeros(byte_count, np.uint8)
        start_encoding(coder)
        arguments = self.blocks, first_block, count, self.samples, 0, step_index
        size = encode_waveform(self.tables, search, *arguments, coder, data)
        return data[:size].tobytes() if size >= 0 else None, search

    def decode(self, payload):
        count, coder = len(self.blocks.levels), RangeCoder()
        layer = WaveformBlocks.allocate(self.tables, count)
        start_decoding(coder, payload)
        workspace = WaveformWorkspace.allocate(self.tables)
        read_waveform(self.tables, workspace, self.blocks, count, coder, payload, layer)
        return layer


@pytest.fixture(scope="session")
def random_model():
    """Return a model in which every input of each network affects every output."""
    model, generator = create_initial_model(), np.random.default_rng(0)

    def randomize(matrices):
        return tuple(0.15 * generator.standard_normal(each.shape, np.float32) for each in matrices)

    return replace(
        model,
        context_network=randomize(model.context_network),
        mixer_network=randomize(model.mixer_network),
    )


@pytest.fixture(scope="session", params=["wideband-1", "narrowband-1"])
def segment(request, sample, random_model):
    codebook = Codebook.load(request.param)
    config, quantizer = codebook.config, codebook.get_variable_rate_quantizer().base_layer
    samples = read_audio(sample / "reader" / "0880.wav", config.sample_rate)[0]
    samples = samples[10 * config.block_samples :][: BLOCK_COUNT * config.block_samples].copy()
    payload = quantizer.encode(analyse_segment(samples, 0, len(samples), config), BASE_LAYER_BYTES)
    blocks = BlockBuffer.from_parameters(quantizer.model.decode(payload, BLOCK_COUNT))
    return Segment(build_waveform_tables(config, random_model), samples, blocks)
