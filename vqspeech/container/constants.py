"""The field sizes, flags and limits in docs/formats.md and docs/packet-format.md."""

# A file of any version starts with the magic and a version byte.
FILE_MAGIC = b"\xd6S"
MAGIC_VALUE, MAGIC_BYTES = int.from_bytes(FILE_MAGIC), len(FILE_MAGIC)
IDENTITY_PREFIX_BYTES = 2
HEADER_BYTES = MAGIC_BYTES + 1 + IDENTITY_PREFIX_BYTES
CHECKSUM_BYTES = 3

# A version 1 record starts with a descriptor: two flags, the payload length and the sample count.
RECORD_VERSION = 1
DESCRIPTOR_BYTES, POSITION_BYTES = 4, 3
LAST_FLAG, AT_START_FLAG = 1 << 31, 1 << 30
SAMPLE_COUNT_BITS = 17
MAX_RECORD_SAMPLES = (1 << SAMPLE_COUNT_BITS) - 1
MAX_RECORD_PAYLOAD_BYTES = (1 << 13) - 1
MAX_START_BLOCK = (1 << 8 * POSITION_BYTES) - 1

# The metadata prefix is the magic, the version, these three fields and a checksum.
METADATA_VERSION = 2
METADATA_MAGIC = FILE_MAGIC + bytes([METADATA_VERSION])
PREROLL_FIELD_BYTES, TAG_LENGTH_BYTES, CODEBOOK_LENGTH_BYTES = 2, 2, 4
METADATA_PREFIX_BYTES = (
    len(METADATA_MAGIC) + PREROLL_FIELD_BYTES + TAG_LENGTH_BYTES + CODEBOOK_LENGTH_BYTES
) + CHECKSUM_BYTES
MAX_TAG_BYTES = (1 << 8 * TAG_LENGTH_BYTES) - 1
MAX_CODEBOOK_OFFSET = METADATA_PREFIX_BYTES + MAX_TAG_BYTES + CHECKSUM_BYTES

PACKET_CHECKSUM_BYTES = MESSAGE_TAG_BYTES = MESSAGE_ID_BYTES = DIGEST_BYTES = 2
MAX_VARINT_BYTES = 5
MAX_PACKET_BYTES, MAX_PACKET_BLOCKS, MAX_PACKETS = 65535, 255, 1 << 22
MAX_MESSAGE_TAG = (1 << 8 * MESSAGE_TAG_BYTES) - 1
# The time to compute parity is quadratic in the packet count.
MAX_PACKETS_WITH_PARITY = 1 << 13
# From version 2, the low bits of the position field are the packet kind. No packet is both short
# and overlapping, so that combination denotes parity.
LAST_PACKET_FLAG, SHORT_PACKET_FLAG, OVERLAP_PACKET_FLAG = 1, 2, 4
PARITY_KIND, PACKET_KIND_COUNT = 6, 8
