"""The post-filter's initial weights: trained ones where there are any, and otherwise random."""

from dataclasses import replace

import numpy as np

from vqspeech.config import Config
from vqspeech.dsp.scales import LOG_PER_DB
from vqspeech.kernels.nn import ResidualConvNet
from vqspeech.synthesis.band_network import (
    BAND_TAPS,
    INPUT_TAP_COUNT,
    POSITION_FEATURE_COUNT,
    get_band_network_widths,
)
from vqspeech.synthesis.frames import SCALAR_FEATURE_COUNT
from vqspeech.synthesis.postfilter_network import (
    PostfilterWeights,
    get_frame_network_widths,
    get_postfilter_taps,
)
from vqspeech.training.backprop import compute_input_scaling
from vqspeech.training.statistics import Dataset
from vqspeech.training.torch_network import initialize_convolutions

# A random frame network applies this fraction of the spectral error as its log gain.
_INITIAL_GAIN_FRACTION = 0.7
# The typical mean and deviation in dB of each of the band network's planes.
_PLANE_MEANS_DB = (0, 0, 0, 0, 0, 0, 0, 0, 25, 0)
_PLANE_DEVIATIONS_DB = (1, 3, 3, 3, 3, 3, 3, 4, 17, 4)


def initialize_weights(
    start: PostfilterWeights | None, config: Config, buffer: Dataset, generator: np.random.Generator
) -> PostfilterWeights:
    """Return the networks of `start`, and random ones with a constant output where it has none."""
    taps = get_postfilter_taps(config)
    if start is None:
        outputs = np.repeat([_INITIAL_GAIN_FRACTION, 0], config.detail_bands)
        widths, scaling = get_frame_network_widths(config), compute_input_scaling(buffer["inputs"])
        start = PostfilterWeights(
            initialize_convolutions(widths, taps, scaling, outputs, generator)
        )
    band_network = None
    if config.corrector_channels:
        band_network = start.band_network or _initialize_band_network(config, buffer, generator)
    return PostfilterWeights(replace(start.frame_network, taps=taps), band_network)


def _initialize_band_network(
    config: Config, buffer: Dataset, generator: np.random.Generator
) -> ResidualConvNet:
    plane_means, plane_deviations = (
        np.tile(decibels, INPUT_TAP_COUNT) * LOG_PER_DB * config.power
        for decibels in (_PLANE_MEANS_DB, _PLANE_DEVIATIONS_DB)
    )
    scalar_means, scalar_scales = compute_input_scaling(buffer["inputs"][:, -SCALAR_FEATURE_COUNT:])
    means = np.array([*plane_means, *scalar_means, *[0] * POSITION_FEATURE_COUNT], np.float32)
    scales = np.array(
        [*1 / plane_deviations, *scalar_scales, *[1] * POSITION_FEATURE_COUNT], np.float32
    )
    widths = get_band_network_widths(config)
    return initialize_convolutions(widths, BAND_TAPS, (means, scales), 0, generator)
