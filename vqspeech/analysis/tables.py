"""The constant tables of the whole front end."""

from functools import lru_cache

from vqspeech.analysis.channel import ChannelTables, build_channel_tables
from vqspeech.analysis.denoising.stream import (
    DenoiserTables,
    create_denoiser_tables,
    prepare_denoiser_tables,
)
from vqspeech.analysis.envelope import EnvelopeTables, build_envelope_tables
from vqspeech.analysis.hum import HumTables, build_hum_tables
from vqspeech.analysis.prefilters import PrefilterTables, build_prefilter_tables
from vqspeech.config import Config
from vqspeech.dsp.stft import StftFilterBank, get_stft_filter_bank
from vqspeech.kernels import Struct, kernel

# These margins cover the longest analysis window and the settling time of the filters.
_LOOK_BACK_SECONDS, _LOOK_AHEAD_SECONDS = 0.06, 0.04


class AnalysisTables(Struct):
    """The tables of each step, and the keys of the config that the kernels read.

    Attributes:
        filter_bank: the STFT filter bank, if the config has an enhancement layer.
        look_back_samples, look_ahead_samples: the margins that a segment's analysis reads.
        warm_up_samples: the input that a new `Preprocessor` needs for its estimates.
    """

    hum: HumTables
    denoiser: DenoiserTables
    channel: ChannelTables
    prefilters: PrefilterTables
    envelope: EnvelopeTables
    filter_bank: StftFilterBank | None
    sample_rate: int
    frame_samples: int
    block_frames: int
    floor_db: float
    power: float
    look_back_samples: int
    look_ahead_samples: int
    warm_up_samples: int


@lru_cache(maxsize=8)
def get_analysis_tables(config: Config) -> AnalysisTables:
    """Return the prepared tables for `config`."""
    sample_rate = config.sample_rate
    hum = build_hum_tables(sample_rate)
    return AnalysisTables(
        hum=hum,
        denoiser=create_denoiser_tables(sample_rate),
        channel=build_channel_tables(sample_rate),
        prefilters=build_prefilter_tables(config),
        envelope=build_envelope_tables(config),
        filter_bank=get_stft_filter_bank(config) if config.detail_bands else None,
        sample_rate=sample_rate,
        frame_samples=config.frame_samples,
        block_frames=config.block_frames,
        floor_db=config.floor_db,
        power=config.power,
        look_back_samples=round(_LOOK_BACK_SECONDS * sample_rate),
        look_ahead_samples=round(_LOOK_AHEAD_SECONDS * sample_rate),
        warm_up_samples=hum.history_samples,
    )


@kernel
def prepare_analysis_tables(tables: AnalysisTables) -> None:
    """Fill the derived arrays of `tables`, after they were loaded from a model file."""
    prepare_denoiser_tables(tables.denoiser)
