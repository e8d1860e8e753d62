"""The constant data of the waveform layer, for one codebook."""

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D, Int32_1D, Int32_2D
from vqspeech.config import Config
from vqspeech.dsp.bands import compute_preemphasis_response, get_band_grid
from vqspeech.dsp.filters import compute_low_shelf_responses
from vqspeech.dsp.scales import LOG_PER_DB
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.fft import FftPlan, get_fft_plan
from vqspeech.kernels.simd import LANES
from vqspeech.waveform.mdct import MdctTables, prepare_mdct_tables
from vqspeech.waveform.model import FRAMES_PER_SECOND, STEP_SHAPE_KNOTS_HZ, WaveformModel
from vqspeech.waveform.network import BinNetwork, build_network
from vqspeech.waveform.pitch_prediction import PitchPredictorTables, prepare_pitch_predictor
from vqspeech.waveform.planes import (
    CODER_OUTPUTS,
    CODER_TAPS,
    MARGIN_BINS,
    MIXER_OUTPUTS,
    MIXER_TAPS,
)

BIN_HZ = FRAMES_PER_SECOND / 2
# A frame is coded in bands with these edges, and each band is the context of the next.
_BAND_EDGES = (0, 16, 32, 64, 128)
# The response of a pre-emphasis filter is limited to this, since it may have a zero.
_MIN_RESPONSE = 1e-4
_MIXER_DELAY_FRAMES = 3


class EnvelopeMap(Struct):
    """The conversion of the base layer's log spectra to the log power in each MDCT bin.

    Attributes:
        bands, fractions: the band below each bin, and the bin's distance towards the next band.
        scale: the inverse of the config's `power`.
        offsets: [low cuts, bins], which make the power relative to the level.
    """

    frame_samples: int
    bands: Int32_1D
    fractions: Float32_1D
    scale: float
    offsets: Float32_2D


class WaveformTables(Struct):
    """The tables of the encoder and the decoder.

    Attributes:
        bin_count: the MDCT's hop in samples, which is also its number of bins.
        block_frames: the MDCT frames in a block.
        step_exponents, step_offsets: `WaveformModel.step_shape`, with an offset per bin.
        cumulative_frequencies: [contexts, symbols + 1].
        mixer_window: the window of the mixer's STFT.
        mixer_delay_samples: the most samples that the mixer holds back.
    """

    bin_count: int
    block_frames: int
    band_edges: Int32_1D
    envelope: EnvelopeMap
    step_exponents: Float32_1D
    step_offsets: Float32_1D
    cumulative_frequencies: Int32_2D
    context_network: BinNetwork
    pitch_predictor: PitchPredictorTables
    mdct: MdctTables
    mixer_network: BinNetwork
    mixer_plan: FftPlan
    mixer_window: Float32_1D
    mixer_delay_samples: int

    @property
    def plane_length(self) -> int:
        return self.bin_count + 2 * MARGIN_BINS


def _round_table(values: Array) -> Float32:
    """Round float64 `values` so coarsely that no math library's last digits affect them."""
    return np.ascontiguousarray(np.round(values * 1024) / 1024, np.float32)


def _build_envelope_map(config: Config, bin_hz: Array) -> EnvelopeMap:
    frequencies, centres = bin_hz / config.sample_rate, get_band_grid(config).centres
    positions = _round_table(np.interp(frequencies, centres, np.arange(len(centres))))
    bands = np.minimum(positions.astype(np.int32), max(len(centres) - 2, 0))
    emphasis = np.maximum(compute_preemphasis_response(config, frequencies), _MIN_RESPONSE)
    offsets = np.log(compute_low_shelf_responses(bin_hz) / emphasis) - config.floor_db * LOG_PER_DB
    fractions = _round_table(positions - bands)
    return EnvelopeMap(
        config.frame_samples, bands, fractions, 1 / config.power, _round_table(offsets)
    )


def build_waveform_tables(config: Config, model: WaveformModel) -> WaveformTables:
    """Return the prepared tables of `model`, for a `config` that supports the layer."""
    bin_count = config.sample_rate // FRAMES_PER_SECOND
    bin_hz, length = BIN_HZ * (np.arange(bin_count) + 0.5), bin_count + 2 * MARGIN_BINS
    # With rounded knots, no interpolated value is near a tie in its conversion to float32.
    step_offsets = np.interp(bin_hz, STEP_SHAPE_KNOTS_HZ, _round_table(model.step_shape[0, 2:]))
    tables = WaveformTables(
        bin_count=bin_count,
        block_frames=config.block_samples // bin_count,
        band_edges=np.array([*_BAND_EDGES, bin_count], np.int32),
        envelope=_build_envelope_map(config, bin_hz),
        step_exponents=model.step_shape[0, :2].copy(),
        step_offsets=step_offsets.astype(np.float32),
        cumulative_frequencies=np.pad(model.frequencies, ((0, 0), (1, 0))).cumsum(1, np.int32),
        context_network=build_network(
            model.context_network,
            (plane * length + offset for plane, offset in CODER_TAPS),
            (plane * length for plane in CODER_OUTPUTS),
        ),
        pitch_predictor=PitchPredictorTables.allocate(),
        mdct=MdctTables.allocate(bin_count),
        mixer_network=build_network(
            model.mixer_network,
            ((plane * length + bins) * LANES + frames for plane, bins, frames in MIXER_TAPS),
            (plane * length * LANES for plane in MIXER_OUTPUTS),
        ),
        mixer_plan=get_fft_plan(2 * bin_count),
        mixer_window=np.sin(np.pi / 2 * (np.arange(2 * bin_count) + 0.5) / bin_count).astype("f4"),
        mixer_delay_samples=_MIXER_DELAY_FRAMES * bin_count,
    )
    prepare_waveform_tables(tables)
    return tables


@kernel
def prepare_waveform_tables(tables: WaveformTables) -> None:
    """Fill the derived arrays of `tables`."""
    prepare_pitch_predictor(tables.pitch_predictor)
    prepare_mdct_tables(tables.mdct)
