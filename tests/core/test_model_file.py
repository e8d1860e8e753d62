import zlib

import numpy as np
import pytest

import vqspeech
from vqspeech.core.encoder_state import configure_encoder
from vqspeech.core.file_encoder import encode_file
from vqspeech.core.model_file import (
    ImageKind,
    ModelHeader,
    check_model,
    export_model,
    get_image_length,
    get_image_offset,
)
from vqspeech.core.segment_encoder import prepare_encoder_tables
from vqspeech.core.status import Status
from vqspeech.kernels.packing import BLOCK_ALIGNMENT, expand_image, get_image_size


@pytest.fixture(scope="module")
def model(fixed_rate_codebook):
    return export_model(fixed_rate_codebook)


def test_header_describes_the_codebook_and_every_image_expands(model, fixed_rate_codebook):
    header = ModelHeader()
    assert check_model(model, header) == Status.OK
    assert model[header.identity_offset :].startswith(fixed_rate_codebook.identity)
    assert (header.sample_rate, header.block_samples) == (8000, 160)
    for kind in range(ImageKind.TABLE_DIRECTORY):
        image = model[get_image_offset(model, kind) :][: get_image_length(model, kind)]
        block = np.empty(get_image_size(image), np.uint8)
        assert expand_image(image, block) == len(block)


def test_damaged_or_truncated_model_is_refused(model):
    offsets = [*range(64), *np.random.default_rng(0).integers(len(model), size=30), len(model) - 1]
    for offset in offsets:
        damaged = model[:offset] + bytes([model[offset] ^ 16]) + model[offset + 1 :]
        assert check_model(damaged, ModelHeader()) == Status.INVALID_MODEL
        assert check_model(model[:offset], ModelHeader()) == Status.INVALID_MODEL


def test_model_of_another_layout_is_refused(model):
    body = model[:20] + bytes(4) + model[24:-4]
    other = body + zlib.crc32(body).to_bytes(4, "little")
    assert check_model(other, ModelHeader()) == Status.INVALID_MODEL


def test_export_does_not_depend_on_earlier_use(talk):
    codebook = vqspeech.Codebook.from_bytes(vqspeech.Codebook.load("narrowband-1").to_bytes())
    before = export_model(codebook)
    vqspeech.decode(vqspeech.encode(talk[:8000], 8000, codebook=codebook), codebook=codebook)
    assert export_model(codebook) == before
    assert len(before) < 2 * len(codebook.to_bytes())


def test_wideband_model_stores_the_payload_tables_once():
    assert len(export_model(vqspeech.Codebook.load("default"))) < 7.5e6


def test_expanded_images_encode_as_python_does(talk):
    model, images = export_model(vqspeech.Codebook.load("narrowband-1")), []
    for kind in range(ImageKind.TABLE_DIRECTORY):
        images.append(model[get_image_offset(model, kind) :][: get_image_length(model, kind)])
    offsets = np.cumsum([0, *map(get_image_size, images)])
    memory = np.empty(offsets[-1] + BLOCK_ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % BLOCK_ALIGNMENT :]
    for image, offset in zip(images, offsets, strict=False):
        expand_image(image, memory[offset:])
    addresses = (memory.ctypes.data + offsets).tolist()
    tables, state = addresses[ImageKind.ENCODER_TABLES], addresses[ImageKind.ENCODER_STATE]
    samples, output = talk[:16000], np.zeros(1000, np.uint8)
    prepare_encoder_tables.load()(tables)
    assert configure_encoder.load()(tables, state, 0, 0.0, False) == Status.OK
    arguments = samples.ctypes.data, len(samples), 0, output.ctypes.data, len(output)
    size = encode_file.load()(tables, state, *arguments)
    expected = vqspeech.encode(samples, 8000, codebook="narrowband-1", denoise=False)
    assert output[:size].tobytes() == expected
