"""A delta that is applied to its base's model, as the C library does."""

import struct
import zlib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from vqspeech import Codebook
from vqspeech.codebook.delta import DELTA_HEADER_BYTES, DeltaRecord, parse_delta_record
from vqspeech.codebook.differences import DIFFERENCE_SCRATCH_VALUES, TableChange
from vqspeech.core.derived_model import apply_delta
from vqspeech.core.model_file import ImageKind, export_model, get_image_length, get_image_offset
from vqspeech.core.status import Status
from vqspeech.entropy.range_coder import RangeCoder
from vqspeech.kernels.packing import expand_image, get_image_size

from ..codebook.derived import create_derived_codebook, perturb_codebook


@cache
def export_images(codebook):
    # Tables that were built at different times may share fewer arrays, which changes the layout.
    model = export_model(Codebook.from_bytes(codebook.to_bytes()))
    return [model[get_image_offset(model, x) :][: get_image_length(model, x)] for x in ImageKind]


def expand_tables(codebook):
    images = export_images(codebook)[: ImageKind.ENCODER_TABLES + 1]
    blocks = [np.empty(get_image_size(image), np.uint8) for image in images]
    for image, block in zip(images, blocks, strict=True):
        expand_image(image, block)
    return np.concatenate(blocks)


def apply_to_base(delta, name):
    """Return the status, the tables and the identity."""
    base, identity = Codebook.load(name), np.zeros(16, np.uint8)
    tables, directory = expand_tables(base), export_images(base)[ImageKind.TABLE_DIRECTORY]
    scratch = np.empty(DIFFERENCE_SCRATCH_VALUES, np.int32)
    workspace = DeltaRecord(), TableChange(), RangeCoder(), scratch
    return apply_delta(directory, delta, *workspace, tables, identity), tables, identity.tobytes()


@pytest.mark.parametrize("name", ["wideband-2", "narrowband-2"])
def test_result_equals_the_export_of_the_derived_codebook(name):
    codebook = create_derived_codebook(name)
    status, tables, identity = apply_to_base(codebook.to_bytes(), name)
    assert (status, identity) == (Status.OK, codebook.identity)
    np.testing.assert_array_equal(tables, expand_tables(codebook))
    states = slice(ImageKind.FILE_DECODER, ImageKind.TABLE_DIRECTORY)
    assert export_images(codebook)[states] == export_images(Codebook.load(name))[states]


def test_exact_delta_applies():
    codebook = perturb_codebook("narrowband-2", ["pitch", "enhancer"])
    status, tables, _ = apply_to_base(codebook.to_delta("narrowband-2"), "narrowband-2")
    assert status == Status.OK
    np.testing.assert_array_equal(tables, expand_tables(codebook))


def test_unusable_codebooks_have_their_own_status():
    base, delta = Codebook.load("wideband-2"), create_derived_codebook().to_bytes()
    other_config = replace(base, config=replace(base.config, sharpen=1.1))
    other_band_network = perturb_codebook("wideband-2", ["band_network"])
    for data, expected in [
        (b"", Status.INVALID_CODEBOOK),
        (delta[:-1], Status.INVALID_CODEBOOK),
        (create_derived_codebook("narrowband-2").to_bytes(), Status.WRONG_BASE),
        (base.to_bytes(), Status.EXPORT_NEEDED),
        (other_config.to_delta("wideband-2"), Status.EXPORT_NEEDED),
        (other_band_network.to_delta("wideband-2"), Status.EXPORT_NEEDED),
    ]:
        assert apply_to_base(data, "wideband-2")[0] == expected


@pytest.mark.parametrize(
    "changes", [{0: 10**9}, {2: 0}, {3: 10**8}, {4: 0}, {5: 0.0}, {5: 100.0}, {5: np.inf}]
)
def test_malformed_record_with_a_correct_checksum_is_rejected(changes):
    body = bytearray(create_derived_codebook("narrowband-2").to_bytes()[:-4])
    fields = dict(enumerate(struct.unpack_from("<5IfI", body, DELTA_HEADER_BYTES))) | changes
    struct.pack_into("<5IfI", body, DELTA_HEADER_BYTES, *fields.values())
    delta = bytes(body) + struct.pack("<I", zlib.crc32(body))
    assert apply_to_base(delta, "narrowband-2")[0] == Status.INVALID_CODEBOOK


def test_second_change_of_a_table_is_rejected():
    delta, record = create_derived_codebook("narrowband-2").to_bytes(), DeltaRecord()
    record.end = DELTA_HEADER_BYTES
    assert parse_delta_record(delta, record, TableChange()) and record.data_offset < record.end
    body = delta[: record.end] + delta[DELTA_HEADER_BYTES:-4]
    repeated = body + struct.pack("<I", zlib.crc32(body))
    assert apply_to_base(repeated, "narrowband-2")[0] == Status.INVALID_CODEBOOK
