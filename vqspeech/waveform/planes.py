"""The planes that the waveform layer's two networks read and write, and the networks' taps."""

from enum import IntEnum, auto

# A plane has this many bins of zeros on each side, for the taps and the smoothing filters.
MARGIN_BINS = 16


class CoderPlane(IntEnum):
    """One frame of the coder, as the rows of an array [planes, bins]. `context.py` defines each."""

    # The features from the base layer.
    LOG_ENVELOPE = 0
    EARLIER_ENVELOPE = auto()
    ENVELOPE_SLOPE = auto()
    LATER_ENVELOPE = auto()
    RELATIVE_STEP = auto()
    FREQUENCY = auto()
    PITCH = auto()
    PITCH_SLOPE = auto()
    COMB_COSINE = auto()
    COMB_SINE = auto()
    HARMONIC_DISTANCE = auto()
    # The features from earlier frames.
    PREVIOUS = auto()
    PREVIOUS_SMOOTHED = auto()
    SECOND_PREVIOUS = auto()
    AVERAGE = auto()
    PREDICTED = auto()
    PREDICTED_MAGNITUDE = auto()
    PREVIOUS_CORRELATION = auto()
    PREVIOUS_QUADRATURE = auto()
    # The features from the frame's next lower band.
    BAND_CORRELATION = auto()
    BAND_QUADRATURE = auto()
    BAND_GAIN = auto()
    BAND_RESIDUAL = auto()
    BAND_COMB_COSINE = auto()
    BAND_COMB_SINE = auto()
    # The network's outputs.
    SCALE = auto()
    FIRST_SCALE_WEIGHT = auto()
    SECOND_SCALE_WEIGHT = auto()
    FIRST_MEAN_WEIGHT = auto()
    SECOND_MEAN_WEIGHT = auto()
    PREDICTION_GAIN = auto()
    QUADRATURE_GAIN = auto()
    # The signals, in units of the step.
    PREDICTION = auto()
    QUADRATURE = auto()
    MEAN = auto()
    TARGET = auto()
    INDEX = auto()
    RESIDUAL = auto()
    DECODED = auto()
    CONTEXT = auto()
    SYMBOL = auto()
    CORRELATION_TERM = auto()
    QUADRATURE_TERM = auto()
    WEIGHT_TERM = auto()
    # The signals in absolute units.
    STEP = auto()
    COEFFICIENT = auto()
    MAGNITUDE = auto()
    SECOND_MAGNITUDE = auto()
    AVERAGE_MAGNITUDE = auto()


CODER_OUTPUTS = range(CoderPlane.SCALE, CoderPlane.PREDICTION)
_CODER_NEIGHBOURS = {
    CoderPlane.LOG_ENVELOPE: (-8, -3, 3, 8),
    CoderPlane.PREVIOUS: (-2, -1, 1, 2),
    CoderPlane.PREDICTED_MAGNITUDE: (-2, -1, 1, 2),
    CoderPlane.COMB_COSINE: (-1,),
}
# Each tap is (plane, offset in bins).
CODER_TAPS = tuple(
    (plane, offset)
    for plane in range(CoderPlane.SCALE)
    for offset in (0, *_CODER_NEIGHBOURS.get(CoderPlane(plane), ()))
)


class MixerPlane(IntEnum):
    """The mixer's frames, as an array [planes, bins, frames]. `mixer_gains.py` defines each."""

    DECODED = 0
    DECODED_SMOOTHED = auto()
    DECODED_CENTROID = auto()
    VOCODED = auto()
    VOCODED_SMOOTHED = auto()
    VOCODED_CENTROID = auto()
    COHERENCE = auto()
    RELATIVE_STEP = auto()
    LOG_SCALE = auto()
    FREQUENCY = auto()
    # The network's outputs.
    DECODED_GAIN = auto()
    VOCODED_LOGIT = auto()
    RAMP_GAIN = auto()
    VOCODED_BOOST = auto()
    # Scratch memory.
    POWER = auto()
    MOMENT = auto()


MIXER_OUTPUTS = range(MixerPlane.DECODED_GAIN, MixerPlane.POWER)
_MIXER_NEIGHBOURS = {
    MixerPlane.DECODED: (
        *((bins, 0) for bins in (-3, -2, -1, 1, 2, 3)),
        *((bins, frames) for bins in (-1, 0, 1) for frames in (-1, 1)),
    ),
    MixerPlane.DECODED_SMOOTHED: ((-7, 0), (7, 0), (0, -1), (0, 1)),
    MixerPlane.VOCODED: ((-2, 0), (-1, 0), (1, 0), (2, 0), (0, -1)),
    MixerPlane.VOCODED_SMOOTHED: ((-7, 0), (7, 0), (0, -1)),
    MixerPlane.LOG_SCALE: ((-2, 0), (-1, 0), (1, 0)),
}
# Each tap is (plane, offset in bins, offset in frames). The next vocoded frame would add delay.
MIXER_TAPS = tuple(
    (plane, *offsets)
    for plane in range(MixerPlane.DECODED_GAIN)
    for offsets in ((0, 0), *_MIXER_NEIGHBOURS.get(MixerPlane(plane), ()))
)
