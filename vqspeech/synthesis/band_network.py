"""The post-filter's band network, which corrects the gains of the second pass.

Overlap-add mixes each gain with those of adjacent bands and frames. That effect is local and the
same in every band, so this network is a convolution over bands, with about 2000 weights. Each SIMD
lane is a band. It reads only what the first pass has computed, and so adds no delay.

A *plane* is one value for each band, with `_PADDING` zeros on each side.
"""

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Float32_3D
from vqspeech.config import Config
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.nn import ResidualConvNet, Taps, compute_layer_widths
from vqspeech.kernels.simd import LANES, load, maximum, store
from vqspeech.synthesis.frames import SCALAR_FEATURE_COUNT, FrameBuffer, write_scalar_features

# The band offsets that the residual convolution reads.
BAND_TAPS: Taps = ((-1, 0, 1),)
# The first layer reads this many adjacent bands of each plane that `_build_planes` writes.
INPUT_TAP_COUNT, PLANE_COUNT = 5, 10
# The cosines that tell the first layer which band it is at.
POSITION_FEATURE_COUNT = 5
# The output channels that share one pass over the inputs.
_TILE_CHANNELS = 4
_PADDING = LANES


class BandNetwork(Struct):
    """The weights of a band network, with the input scaling folded in.

    Attributes:
        input_weights, hidden_weights: [taps, inputs, channels].
        scalar_weights: [`SCALAR_FEATURE_COUNT`, channels].
        band_biases: [channels, bands], the first layer's biases plus its position terms.
    """

    input_weights: Float32_3D
    scalar_weights: Float32_2D
    band_biases: Float32_2D
    hidden_weights: Float32_3D
    hidden_biases: Float32_1D
    output_weights: Float32_1D
    output_bias: float


class BandWorkspace(Struct):
    """One frame's scalar features, input planes, and the planes of each hidden layer."""

    scalars: Float32_1D
    planes: Float32_2D
    hidden: Float32_3D


def get_band_network_widths(config: Config) -> list[list[int]]:
    """Return the widths of each layer of the band network, or [] if `config` has none."""
    if not config.corrector_channels:
        return []
    input_width = INPUT_TAP_COUNT * PLANE_COUNT + SCALAR_FEATURE_COUNT + POSITION_FEATURE_COUNT
    return compute_layer_widths(input_width, config.corrector_channels, 1, BAND_TAPS)


def compute_position_features(band_count: int) -> Float32:
    """Return the last inputs of the first layer, as [bands, `POSITION_FEATURE_COUNT`]."""
    angles = np.pi * (np.arange(band_count) + 0.5) / band_count
    return np.cos(np.outer(angles, np.arange(1, POSITION_FEATURE_COUNT + 1))).astype(np.float32)


def build_band_network(network: ResidualConvNet, band_count: int) -> BandNetwork:
    first, hidden, last = (stored.layers[0] for stored in network.layers)
    matrix = network.layers[0].input_scales[:, None] * first.matrix
    biases = first.biases - network.layers[0].input_means @ matrix
    input_weights, scalar_weights, position_weights = np.split(
        matrix, [INPUT_TAP_COUNT * PLANE_COUNT, -POSITION_FEATURE_COUNT]
    )
    return BandNetwork(
        input_weights.reshape(INPUT_TAP_COUNT, PLANE_COUNT, -1),
        scalar_weights,
        np.ascontiguousarray((compute_position_features(band_count) @ position_weights + biases).T),
        hidden.matrix.reshape(-1, len(biases), len(biases)),
        hidden.biases.copy(),
        last.matrix.ravel(),
        float(last.biases[0]),
    )


def create_band_workspace(network: BandNetwork) -> BandWorkspace:
    channel_count, band_count = network.band_biases.shape
    return BandWorkspace(
        allocate_aligned(SCALAR_FEATURE_COUNT),
        allocate_aligned(PLANE_COUNT, band_count + 2 * _PADDING),
        allocate_aligned(2, channel_count, band_count + 2 * _PADDING),
    )


@kernel
def _build_planes(
    decoded: Float32_2D,
    targets: Float32_2D,
    first_gains: Float32_2D,
    errors: Float32_1D,
    planes: Float32_2D,
) -> None:
    """Fill `planes` for the frame in row 1 of the arrays, whose rows 0 and 2 are its neighbours."""
    for k in range(0, len(errors), LANES):
        column, target = _PADDING + k, load(targets, (1, k))
        store(planes, (0, column), load(errors, k))
        for row in range(3):
            neighbour = load(targets, (row, k))
            store(planes, (1 + row, column), load(first_gains, (row, k)))
            store(planes, (4 + row, column), load(decoded, (row, k)) - neighbour)
            store(planes, (7 + row, column), target if row == 1 else neighbour - target)


@kernel
def _add_convolution(weights: Float32_3D, planes: Float32_2D, out: Float32_2D) -> None:
    """Add to the planes `out` the convolution of `planes` with the centred `weights`."""
    tap_count, input_count, channel_count = weights.shape
    for channel in range(0, channel_count, _TILE_CHANNELS):
        for column in range(_PADDING, out.shape[1] - _PADDING, LANES):
            a, b = load(out, (channel, column)), load(out, (channel + 1, column))
            c, d = load(out, (channel + 2, column)), load(out, (channel + 3, column))
            for tap in range(tap_count):
                for plane in range(input_count):
                    values = load(planes, (plane, column + tap - tap_count // 2))
                    factors = weights[tap, plane][channel:]
                    a, b = a + values * factors[0], b + values * factors[1]
                    c, d = c + values * factors[2], d + values * factors[3]
            store(out, (channel, column), a)
            store(out, (channel + 1, column), b)
            store(out, (channel + 2, column), c)
            store(out, (channel + 3, column), d)


@kernel
def correct_log_gains(
    network: BandNetwork,
    workspace: BandWorkspace,
    frames: FrameBuffer,
    frame: int,
    targets: Float32_2D,
    first_gains: Float32_2D,
    log_gains: Float32_1D,
) -> None:
    """Add the network's output to the `log_gains` of `frame`, which are its remaining errors.

    `targets` and `first_gains` are those of the first pass, with a row for each of `frames`.
    """
    hidden, rectified, start = workspace.hidden[0], workspace.hidden[1], frame - 1
    decoded, channel_count = frames.stft_spectra[start:], len(hidden)
    _build_planes(decoded, targets[start:], first_gains[start:], log_gains, workspace.planes)
    write_scalar_features(frames, frame, workspace.scalars)
    for channel in range(channel_count):
        bias = np.float32(0)
        for index in range(SCALAR_FEATURE_COUNT):
            bias += workspace.scalars[index] * network.scalar_weights[index, channel]
        for k in range(0, len(log_gains), LANES):
            store(hidden, (channel, _PADDING + k), load(network.band_biases, (channel, k)) + bias)
    _add_convolution(network.input_weights, workspace.planes, hidden)
    for channel in range(channel_count):
        for column in range(_PADDING, _PADDING + len(log_gains), LANES):
            values = load(hidden, (channel, column))
            store(rectified, (channel, column), maximum(values, 0))
            store(hidden, (channel, column), values + network.hidden_biases[channel])
    _add_convolution(network.hidden_weights, rectified, hidden)
    for k in range(0, len(log_gains), LANES):
        total = load(log_gains, k) + network.output_bias
        for channel in range(channel_count):
            values = maximum(load(hidden, (channel, _PADDING + k)), 0)
            total = total + values * network.output_weights[channel]
        store(log_gains, k, total)
