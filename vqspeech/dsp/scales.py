"""The scales of level and pitch."""

import math

import numpy as np

from vqspeech.arrays import Array, Float32

MIN_PITCH_HZ, MAX_PITCH_HZ = 53.0, 640.0
# This is the pitch of unvoiced frames, and the reference for log pitch.
NEUTRAL_PITCH_HZ = 160.0

# A level is an integer number of steps above the lowest. Level 0 means digital silence.
LOWEST_LEVEL_DB, LEVEL_STEP_DB, LEVEL_COUNT = -120.0, 3.0, 104
LOG_PER_DB = math.log(10) / 10


def level_to_db(levels: Array) -> Float32:
    """Convert level indices to dBFS."""
    return (LOWEST_LEVEL_DB + LEVEL_STEP_DB * levels).astype(np.float32)
