"""The allocation of a segment's bits to its streams, and the beam width of their searches.

Bit rates in this module are per second of active speech, as `compute_active_seconds` measures it.
"""

import math

from vqspeech.arrays import Float32_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.payload.symbols import Stream
from vqspeech.quantization.beam_search import SearchSettings

MIN_QUALITY, MAX_QUALITY = 1, 10
# The bit rates of typical speech at `MIN_QUALITY` and `MAX_QUALITY`.
_MIN_QUALITY_BITRATE, _MAX_QUALITY_BITRATE = 300, 4800
# With a waveform layer, the qualities above this one rise faster, to this bit rate.
_WAVEFORM_QUALITY_KNEE, _MAX_WAVEFORM_QUALITY_BITRATE = 7, 14_000
# The λ at which the base layer of typical speech takes the reference bit rate, and the exponent of
# the power law from bit rate to λ.
_REFERENCE_LAMBDA, _REFERENCE_BITRATE, _LAMBDA_EXPONENT = 0.003, 600, -1.8

# The bit rates above which rate classes 1, 2 ... and enhancement classes 1, 2 ... apply.
_RATE_CLASS_THRESHOLDS = (330, 430, 560, 730, 950, 1300, 1800)
_ENHANCEMENT_CLASS_THRESHOLDS = (40, 250, 450, 750, 1200, 1900, 2900)
# A frame of at most this weight is a pause, and counts as this fraction of an active frame.
_MAX_PAUSE_WEIGHT, _PAUSE_FRACTION = 0.3, 0.2

# (base layer bit rate, pitch bit rate in fully voiced speech). More bits for pitch at low rates
# would raise PESQ, but lower intelligibility.
_PITCH_BITRATES = ((0, 0), (300, 70), (450, 88), (700, 145), (1400, 285), (2400, 350))
# An unvoiced frame gets this fraction of a voiced frame's pitch bits.
_UNVOICED_PITCH_FRACTION = 0.1
# (total bit rate, enhancement layer bit rate), for a codebook that has the layer.
_ENHANCEMENT_BITRATES = ((950, 0), (1400, 280), (2600, 1250), (6000, 3700), (60_000, 57_000))
# Above this bit rate, a waveform layer is better than more stages of the other layers. Down to
# about 2000 bit/s it would still raise PESQ, but lower naturalness.
MIN_WAVEFORM_BITRATE = 3000
# (total bit rate, bit rate) of the base layer and of the high-band enhancement stream, beside a
# waveform layer.
_WAVEFORM_BASE_BITRATES = ((3000, 1300), (6000, 1550), (16_000, 1800))
_WAVEFORM_HIGH_BAND_BITRATES = ((3000, 150), (6000, 550), (16_000, 1700))
# A segment with almost no active speech still needs base layer bits, for its side information and
# its background: this many, or this fraction of all bits if that is less.
_MIN_BASE_BITS, _MIN_BASE_FRACTION = 400.0, 0.2
# (total bit rate, the waveform layer's step index that gives it in typical speech).
_WAVEFORM_STEP_INDICES = ((3000, 72), (6000, 65), (14_000, 55))

# A short segment loses most to the predictor's reset and to framing overhead, so it gets more bits
# for pitch, and wider beams. The shortest are for live use, in which time matters more.
_LIVE_SEGMENT_SECONDS, _SHORT_SEGMENT_SECONDS = 0.3, 1.0
_SHORT_PITCH_BITRATES = ((0, 0), (300, 80), (450, 103), (700, 165), (1400, 330), (2400, 410))

# A beam is (paths kept after each stage, paths kept after each block). Halving both numbers halves
# the time of the envelope's search, and adds about 3% to its distortion. Each table has the beams
# for live, short and other segments.
_ENVELOPE_BEAMS = ((6, 2), (10, 6), (5, 2))
_PITCH_BEAMS = ((8, 4), (8, 8), (4, 4))
_ENHANCEMENT_BEAMS = ((2, 1), (4, 2), (2, 1))
# The lowest rate classes search fewer stages, which leaves time for wider beams.
_LOW_RATE_CLASS_COUNT = 5
_LOW_RATE_ENVELOPE_BEAMS = ((8, 4), (10, 8), (8, 8))
_LOW_RATE_PITCH_BEAMS = ((8, 4), (8, 8), (8, 8))
MAX_ENVELOPE_SURVIVORS = max(count for _, count in _ENVELOPE_BEAMS + _LOW_RATE_ENVELOPE_BEAMS)
# Added to the width in each enhancement class. The first classes have few stages to search, and the
# last have so many that width is slow, and gains little.
_ENHANCEMENT_EXTRA_WIDTHS = (0, 0, 0, 1, 1, 0, 0, -1)


class BitAllocation(Struct):
    """A segment's bits for pitch, enhancement and the waveform layer, and its search settings.

    The envelope takes the remaining bits, or at a constant quality those it needs at `rd_lambda`.
    The waveform layer then takes those it needs at `waveform_step_index`.
    """

    settings: tuple[SearchSettings, ...]  # indexed by `Stream`
    rate_class: int = 0
    rd_lambda: float = 0.0
    pitch_bits: float = 0.0
    enhancement_class: int = 0
    enhancement_bits: float = 0.0
    waveform_bits: float = 0.0
    waveform_step_index: int = 0
    is_short: bool = False


def create_bit_allocation() -> BitAllocation:
    return BitAllocation(tuple(SearchSettings() for _ in Stream))


@inline
def quality_to_bitrate(quality: float, use_waveform: bool) -> float:
    """Return the bit rate of typical active speech at `quality`."""
    position = (quality - MIN_QUALITY) / (MAX_QUALITY - MIN_QUALITY)
    log_range = math.log(_MAX_QUALITY_BITRATE / _MIN_QUALITY_BITRATE)
    log_ratio = log_range * min(max(position, 0.0), 1.0)
    if use_waveform and quality > _WAVEFORM_QUALITY_KNEE:
        position = (quality - _WAVEFORM_QUALITY_KNEE) / (MAX_QUALITY - _WAVEFORM_QUALITY_KNEE)
        log_ratio += position * math.log(_MAX_WAVEFORM_QUALITY_BITRATE / _MAX_QUALITY_BITRATE)
    return _MIN_QUALITY_BITRATE * math.exp(log_ratio)


@kernel
def compute_active_seconds(weights: Float32_1D, frame_seconds: float) -> float:
    """Return the duration of speech in `weights` [frames], with pauses discounted."""
    total = 0.0
    for weight in weights:
        total += 1.0 if weight > _MAX_PAUSE_WEIGHT else _PAUSE_FRACTION * (weight != 0)
    return frame_seconds * max(total, _PAUSE_FRACTION)


@inline
def _interpolate_polyline(points: tuple[tuple[int, int], ...], x: float) -> float:
    """Return the polyline through the (x, y) `points` at `x`. It is constant beyond its ends."""
    y = float(points[0][1])
    for index in range(1, len(points)):
        (x0, y0), (x1, y1) = points[index - 1], points[index]
        y += (y1 - y0) * min(max((x - x0) / (x1 - x0), 0.0), 1.0)
    return y


@inline
def _select_class(thresholds: tuple[int, ...], bitrate: float) -> int:
    count = 0
    for threshold in thresholds:
        count += bitrate > threshold
    return count


@inline
def _count_pitch_frames(weights: Float32_1D, pitch_weights: Float32_1D) -> float:
    total = 0.0
    for frame, weight in enumerate(weights):
        is_voiced = pitch_weights[frame] > 0 and weight > _MAX_PAUSE_WEIGHT
        total += 1.0 if is_voiced else _UNVOICED_PITCH_FRACTION * (weight != 0)
    return total


@inline
def configure_base_layer(
    allocation: BitAllocation,
    rate_class: int,
    envelope_beam: tuple[int, int],
    pitch_beam: tuple[int, int],
) -> None:
    """Set the beams of the envelope and the pitch, and whether they look ahead."""
    envelope = allocation.settings[Stream.ENVELOPE.value]
    pitch = allocation.settings[Stream.PITCH.value]
    envelope.beam_width, envelope.max_survivors = envelope_beam
    pitch.beam_width, pitch.max_survivors = pitch_beam
    # Looking ahead gains nothing in the low classes, whose beams are wide. Nor does it for the
    # envelope in the last class, where most blocks send every stage.
    envelope.use_look_ahead = _LOW_RATE_CLASS_COUNT <= rate_class < len(_RATE_CLASS_THRESHOLDS)
    pitch.use_look_ahead = rate_class >= _LOW_RATE_CLASS_COUNT


@inline
def _select_beams(out: BitAllocation, duration_class: int) -> None:
    """Set every stream's beam. `duration_class` indexes the tables of beams."""
    envelope, pitch = _ENVELOPE_BEAMS, _PITCH_BEAMS
    if out.rate_class < _LOW_RATE_CLASS_COUNT:
        envelope, pitch = _LOW_RATE_ENVELOPE_BEAMS, _LOW_RATE_PITCH_BEAMS
    configure_base_layer(out, out.rate_class, envelope[duration_class], pitch[duration_class])
    width, max_survivors = _ENHANCEMENT_BEAMS[duration_class]
    for stream in (Stream.LOW_BAND.value, Stream.HIGH_BAND.value):
        out.settings[stream].beam_width = width + _ENHANCEMENT_EXTRA_WIDTHS[out.enhancement_class]
        out.settings[stream].max_survivors = max_survivors


@kernel
def allocate_bits(
    bits: float,
    weights: Float32_1D,
    pitch_weights: Float32_1D,
    frame_seconds: float,
    use_enhancement: bool,
    use_waveform: bool,
    out: BitAllocation,
) -> None:
    """Allocate `bits` to a segment with the loudness `weights` and `pitch_weights` [frames].

    `use_enhancement` and `use_waveform` allow those layers, which get bits only at high rates.
    """
    seconds = compute_active_seconds(weights, frame_seconds)
    total_bitrate = bits / seconds
    has_waveform = use_waveform and total_bitrate > MIN_WAVEFORM_BITRATE
    if has_waveform:
        enhancement_bitrate = _interpolate_polyline(_WAVEFORM_HIGH_BAND_BITRATES, total_bitrate)
    else:
        enhancement_bitrate = _interpolate_polyline(_ENHANCEMENT_BITRATES, total_bitrate)
    enhancement_bitrate *= use_enhancement
    out.enhancement_class = _select_class(_ENHANCEMENT_CLASS_THRESHOLDS, enhancement_bitrate)
    out.enhancement_bits = enhancement_bitrate * seconds * (out.enhancement_class > 0)
    base_bits = _interpolate_polyline(_WAVEFORM_BASE_BITRATES, total_bitrate) * seconds
    base_bits = max(base_bits, min(_MIN_BASE_BITS, _MIN_BASE_FRACTION * bits))
    out.waveform_bits = (bits - base_bits - out.enhancement_bits) * has_waveform
    out.waveform_step_index = int(
        _interpolate_polyline(_WAVEFORM_STEP_INDICES, total_bitrate) + 0.5
    )

    bitrate = (bits - out.enhancement_bits - out.waveform_bits) / seconds
    out.rate_class = _select_class(_RATE_CLASS_THRESHOLDS, bitrate)
    out.rd_lambda = _REFERENCE_LAMBDA * (max(bitrate, 1) / _REFERENCE_BITRATE) ** _LAMBDA_EXPONENT
    duration = len(weights) * frame_seconds
    out.is_short = duration < _SHORT_SEGMENT_SECONDS
    pitch_bitrate = _interpolate_polyline(
        _SHORT_PITCH_BITRATES if out.is_short else _PITCH_BITRATES, bitrate
    )
    out.pitch_bits = pitch_bitrate * frame_seconds * _count_pitch_frames(weights, pitch_weights)
    _select_beams(out, int(duration >= _LIVE_SEGMENT_SECONDS) + int(not out.is_short))
