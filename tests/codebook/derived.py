"""Codebooks that differ from a bundled one by seeded noise, as adapted ones do."""

from functools import cache

import numpy as np

from vqspeech import Codebook
from vqspeech.codebook import vqb

MAX_DELTA_BYTES = 200_000
ADAPTED_PARTS = (
    *("envelope", "pitch", "low_band", "high_band"),
    *("enhancement_predictor", "enhancer", "postfilter"),
)
_CONSTANT_TABLES = ("shifts", "input_means", "input_scales")


def perturb_codebook(name, parts=ADAPTED_PARTS):
    """Return the bundled codebook `name`, with noise in the tables of `parts`."""
    base, generator = Codebook.load(name), np.random.default_rng(0)
    data, position = bytearray(base.to_bytes()[: -vqb.DIGEST_BYTES]), 0
    for key, table in base.list_tables().items():
        if not table.size or (offset := data.find(table.tobytes(), position)) < 0:
            continue
        position = offset + table.nbytes
        if key.partition(".")[0] in parts and not key.endswith(_CONSTANT_TABLES):
            # Shrinking keeps every value in its range.
            values = table * generator.uniform(0.95, 1, table.shape)
            values = values if table.dtype.kind == "f" else np.rint(values)
            data[offset:position] = values.astype(table.dtype).tobytes()
    return Codebook.from_bytes(bytes(data) + vqb.compute_digest(bytes(data)))


@cache
def create_derived_codebook(name="wideband-2"):
    return Codebook.from_bytes(perturb_codebook(name).to_delta(name, max_bytes=MAX_DELTA_BYTES))
