"""The combination of the decoded and the vocoded signal's spectra, for a batch of frames.

The output is a × Y + a × c × R + b × V in each bin. Y and V are the spectra of the decoded and the
vocoded signal, and R is that of the decoded signal times a ramp across the frame, which can remove
pre-echo. A network gives the gains. The frames are the lanes of a lane array.
"""

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.simd import Vector, exp, load, log, maximum, minimum, splat, store
from vqspeech.waveform.planes import MARGIN_BINS
from vqspeech.waveform.planes import MixerPlane as Plane

# The ranges of ln a and of c.
LOG_GAIN_RANGE, RAMP_GAIN_RANGE = (-12.0, 0.7), (-1.0, 1.0)
# The gain b is a sigmoid times a boost. The sigmoid's argument is the network's logit, plus the log
# ratio of the vocoded to the decoded power. It is thus 1 where nothing is decoded.
LOGIT_OFFSET, LOGIT_RANGE = -1.386, (-2.0, 20.0)
# The boost fades out between these bins. In the high band it would undo the vocoder's formant
# post-filter, and lower the naturalness.
LOG_BOOST_RANGE, BOOST_FADE_START, BOOST_FADE_END = (-3.0, 1.5), 64, 112

# The power, relative to the level, that is added before a logarithm.
_POWER_FLOOR = 1e-7
_SMOOTHING_RADIUS = 3
_MAX_POWER = 1e12


@inline
def _load_plane(planes: Float32_3D, plane: int, k: int) -> Vector:
    return load(planes, (plane, MARGIN_BINS + k, 0))


@inline
def _store_plane(planes: Float32_3D, plane: int, k: int, values: Vector) -> None:
    store(planes, (plane, MARGIN_BINS + k, 0), values)


@inline
def _load_bin(spectrum: Float32_2D, k: int) -> tuple[Vector, Vector]:
    return load(spectrum, (2 * k, 0)), load(spectrum, (2 * k + 1, 0))


@inline
def _load_ramped_bin(spectrum: Float32_2D, k: int) -> tuple[Vector, Vector]:
    """Return bin `k` of the frame times one cycle of a sine. Bin 0 takes its neighbour's value."""
    below_real, below_imaginary = _load_bin(spectrum, max(k - 1, 0))
    above_real, above_imaginary = _load_bin(spectrum, k + 1)
    return 0.5 * (below_imaginary - above_imaginary), 0.5 * (above_real - below_real)


@kernel
def _describe_spectrum(
    spectrum: Float32_2D, scales: Float32_1D, first_plane: int, planes: Float32_3D
) -> None:
    """Write the log power, its smoothed version and the temporal centroid to three planes."""
    bin_count, scale = planes.shape[1] - 2 * MARGIN_BINS, load(scales, 0)
    for k in range(bin_count):
        real, imaginary = _load_bin(spectrum, k)
        real, imaginary = real * scale, imaginary * scale
        ramped_real, ramped_imaginary = _load_ramped_bin(spectrum, k)
        power = real * real + imaginary * imaginary
        _store_plane(planes, Plane.POWER.value, k, power)
        moment = (real * ramped_real + imaginary * ramped_imaginary) * scale
        _store_plane(planes, Plane.MOMENT.value, k, moment)
        _store_plane(planes, first_plane, k, log(minimum(power, _MAX_POWER) / _POWER_FLOOR + 1))
    for k in range(bin_count):
        power, moment = splat(0), splat(0)
        for neighbour in range(k - _SMOOTHING_RADIUS, k + _SMOOTHING_RADIUS + 1):
            power += _load_plane(planes, Plane.POWER.value, neighbour)
            moment += _load_plane(planes, Plane.MOMENT.value, neighbour)
        mean = minimum(power * (1 / (2 * _SMOOTHING_RADIUS + 1)), _MAX_POWER)
        _store_plane(planes, first_plane + 1, k, log(mean / _POWER_FLOOR + 1))
        _store_plane(planes, first_plane + 2, k, moment / (power + _POWER_FLOOR))


@kernel
def compute_mixer_features(
    decoded: Float32_2D, vocoded: Float32_2D, scales: Float32_1D, planes: Float32_3D
) -> None:
    """Fill the input `planes`, of which two already have the layer's steps and its scales.

    `scales` has a factor for each frame, which makes its spectra relative to its level.
    """
    _describe_spectrum(decoded, scales, Plane.DECODED.value, planes)
    _describe_spectrum(vocoded, scales, Plane.VOCODED.value, planes)
    scale = load(scales, 0)
    for k in range(planes.shape[1] - 2 * MARGIN_BINS):
        (yr, yi), (vr, vi) = _load_bin(decoded, k), _load_bin(vocoded, k)
        yr, yi, vr, vi = yr * scale, yi * scale, vr * scale, vi * scale
        power = yr * yr + yi * yi + vr * vr + vi * vi + _POWER_FLOOR
        _store_plane(planes, Plane.COHERENCE.value, k, (yr * vr + yi * vi) / power)
        log_scale = log(_load_plane(planes, Plane.LOG_SCALE.value, k) + 0.01)
        _store_plane(planes, Plane.LOG_SCALE.value, k, log_scale)
        _store_plane(planes, Plane.FREQUENCY.value, k, log(splat(k + 4)))


@inline
def _load_clipped(planes: Float32_3D, plane: int, k: int, limits: tuple[float, float]) -> Vector:
    return minimum(maximum(_load_plane(planes, plane, k), limits[0]), limits[1])


@kernel
def compute_corrections(
    planes: Float32_3D, decoded: Float32_2D, weights: Float32_1D, vocoded: Float32_2D
) -> None:
    """Replace `vocoded` by the output's difference from it, times each frame's `weights`."""
    bin_count, weight = planes.shape[1] - 2 * MARGIN_BINS, load(weights, 0)
    for k in range(bin_count):
        logit = _load_clipped(planes, Plane.VOCODED_LOGIT.value, k, LOGIT_RANGE) + LOGIT_OFFSET
        logit += _load_plane(planes, Plane.VOCODED_SMOOTHED.value, k)
        logit -= _load_plane(planes, Plane.DECODED_SMOOTHED.value, k)
        fade = min(max((BOOST_FADE_END - k) / (BOOST_FADE_END - BOOST_FADE_START), 0.0), 1.0)
        boost = exp(_load_clipped(planes, Plane.VOCODED_BOOST.value, k, LOG_BOOST_RANGE) * fade)
        a = exp(_load_clipped(planes, Plane.DECODED_GAIN.value, k, LOG_GAIN_RANGE))
        b = boost / (1 + exp(0 - logit))
        c = _load_clipped(planes, Plane.RAMP_GAIN.value, k, RAMP_GAIN_RANGE)
        (yr, yi), (rr, ri) = _load_bin(decoded, k), _load_ramped_bin(decoded, k)
        vr, vi = _load_bin(vocoded, k)
        store(vocoded, (2 * k, 0), (a * (yr + c * rr) + (b - 1) * vr) * weight)
        store(vocoded, (2 * k + 1, 0), (a * (yi + c * ri) + (b - 1) * vi) * weight)
    # The Nyquist bin stays the vocoder's.
    store(vocoded, (2 * bin_count, 0), splat(0))
