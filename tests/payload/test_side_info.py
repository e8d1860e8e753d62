from itertools import product

import numpy as np
import pytest

from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters
from vqspeech.entropy.range_coder import (
    RangeCoder,
    count_coded_bits,
    finish_encoding,
    start_decoding,
    start_encoding,
)
from vqspeech.payload.reconstruction import apply_comfort_noise
from vqspeech.payload.side_info import SideInfo, code_segment_side_info, set_frame_size
from vqspeech.payload.symbols import SymbolBuffer
from vqspeech.payload.variable_rate import PayloadSymbols


def encode_side_info(side_info, mode_count=4):
    """Return the message that codes `side_info`, and its code length in bits."""
    coder, data = RangeCoder(), np.empty(100, np.uint8)
    start_encoding(coder)
    code_segment_side_info(coder, data, mode_count, PayloadSymbols(side_info, []).to_buffer())
    return data[: finish_encoding(coder, data)].tobytes(), count_coded_bits(coder)


def test_side_info_matches_reference_bytes(symbols):
    assert encode_side_info(symbols.side_info)[0].hex() == "691e88dae656d50137"


@pytest.mark.parametrize("mode_count", [2, 4])
def test_every_short_sequence_round_trips_through_reused_buffer(mode_count):
    coder, buffer = RangeCoder(), SymbolBuffer.allocate(3)
    buffer.block_count = 3
    for levels, modes in product(product([0, 103], repeat=3), product(range(mode_count), repeat=3)):
        side_info = SideInfo(np.int32(levels), np.int32(modes), 7, 7)
        message, _ = encode_side_info(side_info, mode_count)
        start_decoding(coder, message)
        code_segment_side_info(coder, message, mode_count, buffer)
        decoded = buffer.levels, buffer.voicing_modes, buffer.low_shelf, buffer.rate_class
        np.testing.assert_equal(decoded, side_info)


def test_constant_side_info_has_closed_form_code_length():
    side_info = SideInfo(np.full(250, 30, np.int32), np.zeros(250, np.int32), 0, 3)
    level_total = 13 * 48 + 11 * 8 + 80
    probability = 48 / level_total * 7 / 8 * 15 / 16 * 44 / 64 / 8
    assert encode_side_info(side_info)[1] == pytest.approx(-np.log2(probability))


def test_frame_rate_class_follows_bits_per_block():
    buffer = SymbolBuffer.allocate(10)
    for block_count, byte_count in product(range(1, 11), range(4, 100)):
        buffer.block_count = block_count
        set_frame_size(buffer, byte_count, False)
        bits_per_block = (8 * byte_count - 28) / block_count
        assert buffer.rate_class == np.searchsorted([13, 17, 22, 29, 38, 52, 72], bits_per_block)


def test_comfort_noise_repeats_mean_of_last_coded_block(model):
    config, modes = model.config, np.int32([0, 3, 3, 3, 0, 3])
    spectra = np.random.default_rng(0).random((6, config.block_frames, config.bands), np.float32)
    stage_counts, zeros = np.arange(12, dtype=np.int32).reshape(6, 2), np.zeros(6, np.int32)
    log_pitch = np.zeros((6, config.block_frames), np.float32)
    parameters = DecodedParameters(
        spectra.reshape(6, -1), log_pitch, zeros, zeros, stage_counts.copy(), modes
    )
    expected = spectra.copy()
    expected[1:4], expected[5] = spectra[2].mean(axis=0), spectra[5].mean(axis=0)
    result = BlockBuffer.from_parameters(parameters)
    apply_comfort_noise(result, 0, 6)
    np.testing.assert_allclose(result.log_spectra, expected.reshape(6, -1), rtol=1e-6)
    np.testing.assert_array_equal(result.stage_counts, stage_counts[[0, 2, 2, 2, 4, 5]])
