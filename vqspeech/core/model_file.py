"""The `.vqm` file: a codebook's tables and initial states, as C and WebAssembly load them.

It consists of the magic, the codebook's identity, the header's numbers, the image of each
`ImageKind` (see `kernels/packing.py`), and a CRC-32 of all that. The numbers are the layout
version, the sample rate, the block length and the length of each image.
"""

import struct
import zlib
from collections.abc import Callable
from enum import IntEnum

from vqspeech.arrays import UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.container.checksums import update_crc32
from vqspeech.core.decoder_tables import DecoderTables, build_decoder_tables
from vqspeech.core.derived_model import build_table_directory
from vqspeech.core.encoder_state import EncoderState, create_encoder_state
from vqspeech.core.file_decoder import FileDecoderState, create_file_decoder
from vqspeech.core.frame_decoder import FrameDecoderState, create_frame_decoder
from vqspeech.core.frame_encoder import FrameEncoderState, create_frame_encoder
from vqspeech.core.packet_decoder import PacketDecoderState, create_packet_decoder
from vqspeech.core.segment_encoder import EncoderTables, build_encoder_tables
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.fingerprint import compute_layout_digest
from vqspeech.kernels.packing import NUMBER_BYTES, pack_struct, read_number


class ImageKind(IntEnum):
    """The images of a model, in order.

    The encoder's tables refer to the payload tables in the decoder's, so they must be expanded
    directly after those. The last is not a struct: see `derived_model.py`.
    """

    DECODER_TABLES = 0
    ENCODER_TABLES = 1
    FILE_DECODER = 2
    PACKET_DECODER = 3
    FRAME_DECODER = 4
    ENCODER_STATE = 5
    FRAME_ENCODER = 6
    TABLE_DIRECTORY = 7


# The struct of each `ImageKind`, and the function that builds it from a codebook.
_IMAGE_BUILDERS: dict[type[Struct], Callable[[Codebook], Struct]] = {
    DecoderTables: build_decoder_tables,
    EncoderTables: build_encoder_tables,
    FileDecoderState: create_file_decoder,
    PacketDecoderState: create_packet_decoder,
    FrameDecoderState: create_frame_decoder,
    EncoderState: create_encoder_state,
    FrameEncoderState: create_frame_encoder,
}
# A library refuses a model whose structs have other fields than its own. Increase the revision if
# the contents of a field change in meaning.
_LAYOUT_REVISION = 1
_LAYOUT_VERSION = zlib.crc32(compute_layout_digest(_IMAGE_BUILDERS).encode(), _LAYOUT_REVISION)

_MAGIC = b"\x89VQM"
_MAGIC_NUMBER = int.from_bytes(_MAGIC, "little")
_IDENTITY_OFFSET, _IDENTITY_BYTES = len(_MAGIC), 16
_VERSION_OFFSET = _IDENTITY_OFFSET + _IDENTITY_BYTES
_SAMPLE_RATE_OFFSET, _BLOCK_SAMPLES_OFFSET, _LENGTHS_OFFSET = (
    _VERSION_OFFSET + index * NUMBER_BYTES for index in (1, 2, 3)
)
_IMAGE_COUNT = len(ImageKind)
_HEADER_BYTES = _LENGTHS_OFFSET + _IMAGE_COUNT * NUMBER_BYTES


class ModelHeader(Struct):
    """What a model states of its codebook. The identity is 16 bytes at `identity_offset`."""

    identity_offset: int = 0
    sample_rate: int = 0
    block_samples: int = 0


def export_model(codebook: Codebook) -> bytes:
    """Return the contents of the `.vqm` file of `codebook`."""
    decoder_tables, encoder_tables, *states = (
        build(codebook) for build in _IMAGE_BUILDERS.values()
    )
    images = [pack_struct(decoder_tables), pack_struct(encoder_tables, base=decoder_tables)]
    images += map(pack_struct, states)
    images.append(build_table_directory(codebook, decoder_tables, encoder_tables))
    config = codebook.config
    numbers = _LAYOUT_VERSION, config.sample_rate, config.block_samples, *map(len, images)
    header = _MAGIC + codebook.identity + struct.pack(f"<{len(numbers)}I", *numbers)
    data = b"".join([header, *images])
    return data + struct.pack("<I", zlib.crc32(data))


@kernel
def get_image_length(data: UInt8_1D, kind: int) -> int:
    """Return the length of the image `kind` in `data`, which `check_model` has accepted."""
    return read_number(data, _LENGTHS_OFFSET + kind * NUMBER_BYTES)


@kernel
def get_image_offset(data: UInt8_1D, kind: int) -> int:
    """Return the offset of the image `kind` in `data`, which `check_model` has accepted."""
    offset = _HEADER_BYTES
    for earlier_kind in range(kind):
        offset += get_image_length(data, earlier_kind)
    return offset


@inline
def _has_valid_header(data: UInt8_1D) -> bool:
    return (
        len(data) >= _HEADER_BYTES
        and read_number(data, 0) == _MAGIC_NUMBER
        and read_number(data, _VERSION_OFFSET) == _LAYOUT_VERSION
        and get_image_offset(data, _IMAGE_COUNT) == len(data) - NUMBER_BYTES
    )


@kernel
def check_model(data: UInt8_1D, header: ModelHeader) -> int:
    """Verify the `.vqm` file `data`, fill in `header`, and return a `Status`."""
    checksum_offset = len(data) - NUMBER_BYTES
    if not _has_valid_header(data):
        return Status.INVALID_MODEL
    if update_crc32(0, data[:checksum_offset]) != read_number(data, checksum_offset):
        return Status.INVALID_MODEL
    header.identity_offset = _IDENTITY_OFFSET
    header.sample_rate = read_number(data, _SAMPLE_RATE_OFFSET)
    header.block_samples = read_number(data, _BLOCK_SAMPLES_OFFSET)
    return Status.OK
