"""Reading and writing of complete payloads: variable-rate, fixed-rate and fixed-size frames."""

import copy
from pathlib import Path

import numpy as np
import pytest

from vqspeech import Codebook
from vqspeech.container.constants import MAX_PACKET_BLOCKS, MAX_RECORD_SAMPLES
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.payload.coding import read_frame, read_payload, write_payload
from vqspeech.payload.fixed_rate import FixedRateSymbols
from vqspeech.payload.protocol import SILENT_PAYLOAD
from vqspeech.payload.reconstruction import reconstruct_payload
from vqspeech.payload.side_info import SideInfo, set_frame_side_info, set_frame_size
from vqspeech.payload.symbols import Field, SymbolBuffer, get_max_payload_blocks
from vqspeech.payload.tables import PayloadWorkspace, prepare_payload_tables
from vqspeech.payload.variable_rate import PayloadSymbols

CLASSIC_PATH = Path(__file__).parents[1] / "formats/v1/classic-24.vqb"
REFERENCE_PAYLOAD = bytes.fromhex(
    "691e88dae656d50136879d624fc98f22f76dedd2e9615a5afa57bd30de0c3273365d18b821e425c30c930f4f"
    "f0cf7a6a3345f6a87185ce37795ff26e210a1eff5678d176b99fd0cb3f0fdb8fd669162b6ebb2b71c6462be5"
    "0ce79dd297afa5266a6df596c56ac7f1e798503ddfc734485f505866e2b0e8344a"
)


def test_writer_matches_reference_payload(model, symbols):
    assert model.write_symbols(symbols) == REFERENCE_PAYLOAD


def test_reader_recovers_reference_symbols(model, symbols):
    np.testing.assert_equal(model.read_symbols(REFERENCE_PAYLOAD, 12), symbols)


def test_field_code_lengths_add_up_to_payload_size(model):
    contents = model.read_contents(REFERENCE_PAYLOAD, 12)
    bits = contents.side_info_bits + contents.envelope_bits + contents.pitch_bits
    assert bits + contents.enhancement_bits == pytest.approx(8 * len(REFERENCE_PAYLOAD), abs=8)


def test_enhancement_class_zero_omits_enhancement_streams(model, symbols):
    payload = model.write_symbols(symbols._replace(enhancement_class=0))
    decoded = model.read_symbols(payload, 12)
    assert np.flatnonzero(model.read_buffer(payload, 12).field_bits)[-1] == Field.ENHANCEMENT_CLASS
    np.testing.assert_equal(decoded.indices[:2], symbols.indices[:2])
    assert [indices.max() for indices in decoded.indices[2:]] == [-1, -1]


def test_trimming_mutes_preroll_and_keeps_indices(model, symbols):
    payload, preroll_blocks = model.trim_payload(REFERENCE_PAYLOAD, 12, range(3, 10))
    decoded = model.read_symbols(payload, 10)
    assert preroll_blocks == 3
    assert decoded.side_info.levels.tolist() == [0, 0, 0, 30, 30, 0, 0, 0, 45, 45]
    np.testing.assert_equal(decoded.indices, [indices[:10] for indices in symbols.indices])


def test_empty_payload_decodes_to_silence(model):
    assert not model.decode(SILENT_PAYLOAD, 12).levels.any()


def test_random_bytes_decode_to_finite_parameters_and_round_trip(model):
    generator = np.random.default_rng(0)
    for size in range(1, 200, 10):
        payload = generator.bytes(size)
        parameters, decoded = model.decode(payload, 12), model.read_symbols(payload, 12)
        assert np.isfinite(parameters.log_spectra).all()
        assert np.isfinite(parameters.stft_spectra).all()
        np.testing.assert_equal(model.read_symbols(model.write_symbols(decoded), 12), decoded)


def decode_frame(model, frame, buffer_config):
    """Return the two blocks that `frame` codes, in a buffer for `buffer_config`."""
    workspace, symbols = PayloadWorkspace.allocate(model.tables), SymbolBuffer.allocate(2)
    blocks = BlockBuffer.allocate(buffer_config, 2)
    assert read_frame(model.tables, frame, 2, workspace, symbols)
    reconstruct_payload(model.tables, symbols, workspace, blocks, 0)
    return blocks.to_parameters()


def test_frame_round_trips_with_one_less_envelope_stage(symbols):
    model = Codebook.load("wideband-1").get_base_layer_model()
    side_info = SideInfo(np.int32([31, 31]), np.int32([1, 1]), low_shelf=4, rate_class=0)
    envelope, pitch = (indices[2:4] for indices in symbols.indices[:2])
    buffer = PayloadSymbols(side_info, [envelope, pitch]).to_buffer()
    set_frame_side_info(buffer, 2, 31, True, 4)
    set_frame_size(buffer, 24, False)
    decoded = decode_frame(model, model.write_buffer(buffer).ljust(24, b"\0"), model.config)
    expected = model.reconstruct_base_layer(side_info, envelope, pitch)
    for name in ("log_spectra", "log_pitch", "levels", "low_cuts", "voicing_modes"):
        np.testing.assert_array_equal(getattr(decoded, name), getattr(expected, name))
    assert decoded.stage_counts.tolist() == [[2, 3], [1, 1]]


def test_fixed_rate_payload_is_plain_bit_packing():
    model = Codebook.load(CLASSIC_PATH).payload_model
    symbols = FixedRateSymbols(*map(np.array, ([33], [23, 0, 7], [31, 1, 0], [127, 0, 64])))
    bits = "".join(
        f"{value:0{width}b}"
        for field, width in zip(symbols, (7, 5, 5, 7), strict=True)
        for value in field
    )
    payload = model.write_symbols(symbols)
    assert payload == int(bits.ljust(64, "0"), 2).to_bytes(8)
    expected = symbols._replace(level=np.array([33, 33, 0]))
    np.testing.assert_equal(model.read_symbols(payload, 3), expected)


@pytest.fixture(params=["wideband-1", "speech-1", CLASSIC_PATH], ids=["wide", "narrow", "fixed"])
def any_model(request):
    return Codebook.load(request.param).payload_model


def test_reused_buffers_and_block_offset_do_not_change_result(any_model):
    tables, generator = any_model.tables, np.random.default_rng(0)
    workspace, symbols = PayloadWorkspace.allocate(tables), SymbolBuffer.allocate(40)
    blocks = BlockBuffer.allocate(any_model.config, 43)
    for block_count, byte_count in [(40, 400), (1, 3), (13, 0), (0, 5), (25, 60), (12, 1)]:
        payload = generator.bytes(byte_count)
        assert read_payload(tables, payload, block_count, workspace, symbols)
        reconstruct_payload(tables, symbols, workspace, blocks, 3)
        expected = any_model.decode(payload, block_count)
        np.testing.assert_equal(vars(blocks.to_parameters(3, 3 + block_count)), vars(expected))
    assert not blocks.log_spectra[:3].any()


def test_max_payload_blocks_follows_container_limits(any_model):
    record_blocks = any_model.config.count_blocks(MAX_RECORD_SAMPLES)
    assert get_max_payload_blocks(any_model.config) == max(record_blocks, 2 * MAX_PACKET_BLOCKS)


def test_block_count_outside_capacity_is_rejected(any_model):
    tables, symbols = any_model.tables, SymbolBuffer.allocate(4)
    workspace = PayloadWorkspace.allocate(tables)
    for block_count in (-1, 5):
        assert not read_payload(tables, b"data", block_count, workspace, symbols)
        assert not read_frame(tables, b"data", block_count, workspace, symbols)
    assert not read_frame(tables, b"data", 0, workspace, symbols)
    assert not read_frame(tables, b"", 4, workspace, symbols)
    assert read_frame(tables, b"data", 4, workspace, symbols) != any_model.config.fixed_rate


def test_frame_decodes_equally_with_tables_that_have_enhancement_layer(model):
    base_model, frame = Codebook.load("wideband-1").get_base_layer_model(), REFERENCE_PAYLOAD[:24]
    decoded, expected = (
        decode_frame(each, frame, base_model.config) for each in (model, base_model)
    )
    np.testing.assert_equal(vars(decoded), vars(expected))


@pytest.mark.parametrize("capacity", [0, 1, 20])
def test_short_output_gets_prefix_and_full_length(any_model, capacity):
    symbols = any_model.read_buffer(REFERENCE_PAYLOAD, 12)
    payload, data = any_model.write_buffer(symbols), np.full(capacity + 1, 77, np.uint8)
    workspace = PayloadWorkspace.allocate(any_model.tables)
    assert write_payload(any_model.tables, symbols, workspace, data[:capacity]) == len(payload)
    assert data.tobytes() == payload[:capacity] + bytes([77])


def list_derived_arrays(struct):
    for _, referent, is_derived in struct._iterate_references():
        if is_derived:
            yield referent
        elif not isinstance(referent, np.ndarray):
            yield from list_derived_arrays(referent)


def test_prepare_kernel_restores_every_derived_array(any_model):
    tables = copy.deepcopy(any_model.tables)
    for array in list_derived_arrays(tables):
        array.fill(0)
    prepare_payload_tables(tables)
    pairs = zip(list_derived_arrays(tables), list_derived_arrays(any_model.tables), strict=True)
    assert all(restored.tobytes() == original.tobytes() for restored, original in pairs)
