"""The types that every version of the file and packet formats is parsed into."""

from dataclasses import dataclass
from typing import NamedTuple

from vqspeech.kernels import inline

# Longer than a typical message, so that any one of its packets can be decoded alone.
BASE_GAP_LIMIT_SECONDS = 20 * 60


class StreamInfo(NamedTuple):
    """What framing needs of a codebook: its identity, which seeds every checksum, and its units."""

    identity: bytes
    sample_rate: int
    block_samples: int


@inline
def compute_max_gap_samples(received_bytes: int, sample_rate: int) -> int:
    """Return the limit on the total of all gaps, so that a few bytes cannot decode to hours.

    Each of `received_bytes` adds one second, which is about what a byte of coded silence holds.
    """
    return (BASE_GAP_LIMIT_SECONDS + received_bytes) * sample_rate


@dataclass(frozen=True)
class Segment:
    """A run of blocks whose payload decodes independently of any other.

    `sample_count` is a multiple of the block length, except in the last segment. In overlapping
    packets, the payload also codes `blocks_before` and `blocks_after` the segment.
    """

    start_block: int
    sample_count: int
    is_last: bool
    payload: bytes
    blocks_before: int = 0
    blocks_after: int = 0


class Gap(NamedTuple):
    """A run of blocks that were not received, as distinct from a payload that codes silence."""

    sample_count: int
