"""A limit on each bare frame's power relative to the recent peak, as bit errors go undetected."""

from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOWEST_LEVEL_DB
from vqspeech.dsp.spectral_gain import SpectrumScale, apply_spectral_gain, compute_relative_power_db
from vqspeech.kernels import inline, kernel

INITIAL_PEAK_DB = -15.0
# The threshold is this far above the recent peak, clamped to the range in dBFS.
_HEADROOM_DB, _THRESHOLD_RANGE_DB = 4.0, (-27.0, -6.0)
# For each frame the peak decays slowly, or moves by a larger step towards the range above the
# coded level in which the encoder keeps it.
_PEAK_DECAY_DB, _PEAK_STEP_RANGE_DB, _PEAK_OVER_LEVEL_RANGE_DB = 0.3, (-3.0, 3.0), (-1.5, 7.5)


@inline
def _clamp_value(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])


@kernel
def limit_burst_power(
    scale: SpectrumScale, blocks: BlockBuffer, block_count: int, peak_db: float
) -> float:
    """Attenuate the first `block_count` blocks, which share a level, to the threshold.

    `peak_db` is the recent peak in dBFS. Return its value for the next frame.
    """
    if blocks.levels[0] == 0:
        return peak_db
    level_db = LOWEST_LEVEL_DB + LEVEL_STEP_DB * blocks.levels[0]
    threshold_db = _clamp_value(peak_db + _HEADROOM_DB, _THRESHOLD_RANGE_DB)
    target_db = _clamp_value(peak_db - _PEAK_DECAY_DB - level_db, _PEAK_OVER_LEVEL_RANGE_DB)
    peak_db += _clamp_value(level_db + target_db - peak_db, _PEAK_STEP_RANGE_DB)
    band_count = len(scale.width_fractions)
    for block in range(block_count):
        for offset in range(0, blocks.log_spectra.shape[1], band_count):
            log_spectrum = blocks.log_spectra[block][offset : offset + band_count]
            power_db = level_db + compute_relative_power_db(scale, log_spectrum)
            apply_spectral_gain(log_spectrum, min(threshold_db - power_db, 0.0), scale.power)
            peak_db = max(peak_db, min(power_db, threshold_db))
    return peak_db
