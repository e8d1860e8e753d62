"""The stored parameters of the waveform layer.

The networks' inputs are in physical units, so one model serves both sample rates and any codebook.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.config import ModelConfig
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.simd import round_up
from vqspeech.waveform.network import MAX_WIDTH, TILE_OUTPUTS
from vqspeech.waveform.planes import CODER_OUTPUTS, CODER_TAPS, MIXER_OUTPUTS, MIXER_TAPS

FRAMES_PER_SECOND = 50
SAMPLE_RATES = (8000, 16000)

# A context is one of the trellis's two quantizers, and a scale in steps from 2⁻⁵ to 2³.
QUANTIZER_COUNT, SCALE_LEVEL_COUNT, LEVELS_PER_OCTAVE, MIN_SCALE_EXPONENT = 2, 32, 4, -5
# A symbol is the magnitude of an index. The last one is an escape.
SYMBOL_COUNT = 18
FREQUENCY_TOTAL = 1 << 20

STEP_SHAPE_KNOTS_HZ = (0, 100, 250, 500, 1000, 2000, 4000, 8000)
_INITIAL_STEP_SHAPE = (0.31, 0.02, 0.8, -0.45, -0.4, 0.0, 0.58, 1.45, 2.35, 3.4)
_LAYER_COUNT = 3
# With parameters up to this size, no sum in a network overflows.
_MAX_PARAMETER = 1e3


@dataclass(frozen=True, eq=False, repr=False)
class WaveformModel:
    """The waveform layer's parameters. A network is a matrix [inputs + 1, outputs] for each layer.

    Attributes:
        step_shape: one row, with the exponents of a bin's and of a frame's power in the step size,
            then the log step at each of `STEP_SHAPE_KNOTS_HZ`.
        frequencies: int32 [contexts, `SYMBOL_COUNT`]. Each row adds up to `FREQUENCY_TOTAL`.
        context_network: gives each coefficient's mean and scale.
        mixer_network: gives the gains of the decoded and the vocoded signal. Only it may change
            without changing how payloads decode.
    """

    step_shape: Float32
    frequencies: Array
    context_network: tuple[Float32, ...]
    mixer_network: tuple[Float32, ...]

    def get_format_arrays(self) -> dict[str, Array]:
        """Return the arrays that determine the symbols, and so the codebook's identity."""
        layers = {f"context_{index}": each for index, each in enumerate(self.context_network)}
        return {"step_shape": self.step_shape, "frequencies": self.frequencies} | layers

    def get_decoder_arrays(self) -> dict[str, Array]:
        """Return the other arrays."""
        return {f"mixer_{index}": each for index, each in enumerate(self.mixer_network)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Return the model of the format and decoder `arrays`, or raise `VQSpeechError`."""
        shape = QUANTIZER_COUNT * SCALE_LEVEL_COUNT, SYMBOL_COUNT
        frequencies = arrays.get("frequencies", np.zeros(0))
        if not (
            (frequencies.shape, frequencies.dtype) == (shape, np.int32)
            and frequencies.min() > 0
            and (frequencies.sum(axis=1, dtype=np.int64) == FREQUENCY_TOTAL).all()
        ):
            raise VQSpeechError(
                f"the waveform layer's frequencies must be positive int32 of shape {shape}, "
                f"in rows that add up to {FREQUENCY_TOTAL}"
            )
        return cls(
            _read_matrix(arrays, "step_shape", 1, [2 + len(STEP_SHAPE_KNOTS_HZ)]),
            frequencies,
            _read_network(arrays, "context", len(CODER_TAPS), len(CODER_OUTPUTS)),
            _read_network(arrays, "mixer", len(MIXER_TAPS), len(MIXER_OUTPUTS)),
        )


def _read_matrix(
    arrays: Mapping[str, Array], name: str, row_count: int, widths: Sequence[int]
) -> Float32:
    matrix = arrays.get(name, np.zeros(0))
    if matrix.dtype != np.float32 or matrix.shape not in [(row_count, each) for each in widths]:
        raise VQSpeechError(
            f"the waveform layer's {name} is missing, or has an unsupported type or shape: "
            f"{matrix.dtype} {matrix.shape}"
        )
    if not (np.abs(matrix) <= _MAX_PARAMETER).all():
        raise VQSpeechError(f"the waveform layer's {name} must be within ±{_MAX_PARAMETER:g}")
    return matrix


def _read_network(
    arrays: Mapping[str, Array], name: str, input_count: int, output_count: int
) -> tuple[Float32, ...]:
    hidden_widths, matrices = range(TILE_OUTPUTS, MAX_WIDTH + 1, TILE_OUTPUTS), []
    layer_widths = [*[hidden_widths] * (_LAYER_COUNT - 1), [round_up(output_count, TILE_OUTPUTS)]]
    for index, widths in enumerate(layer_widths):
        matrices.append(_read_matrix(arrays, f"{name}_{index}", input_count + 1, widths))
        input_count = matrices[-1].shape[1]
    return tuple(matrices)


def supports_waveform_layer(config: ModelConfig) -> bool:
    """Return whether a codebook with `config` can have the layer."""
    has_whole_frames = config.block_samples * FRAMES_PER_SECOND % config.sample_rate == 0
    return not config.fixed_rate and config.sample_rate in SAMPLE_RATES and has_whole_frames


def compute_prior_probabilities() -> Array:
    """Return each context's symbol probabilities for Student's t with 4 degrees of freedom."""
    levels = (np.arange(SCALE_LEVEL_COUNT) + 0.5) / LEVELS_PER_OCTAVE + MIN_SCALE_EXPONENT
    # The thresholds are midway between each quantizer's values, but for a wider cell at zero.
    thresholds = 2.0 * np.arange(1, SYMBOL_COUNT) - [[1], [2]]
    thresholds[:, 0] = 1.3, 0.9
    ratios = thresholds[:, None] / 2 ** levels[:, None]
    sines = (ratios / np.sqrt(4 + ratios**2)).reshape(-1, SYMBOL_COUNT - 1)
    return np.diff(sines * (3 - sines**2) / 2, prepend=0, append=1)


def quantize_probabilities(weights: Array) -> Array:
    """Return `WaveformModel.frequencies` in proportion to each row of `weights`."""
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    frequencies = (probabilities * (FREQUENCY_TOTAL - SYMBOL_COUNT)).astype(np.int32) + 1
    frequencies[:, 0] += FREQUENCY_TOTAL - frequencies.sum(axis=1, dtype=np.int32)
    return frequencies


def _create_zeroed_network(input_count: int, output_count: int) -> tuple[Float32, ...]:
    hidden_widths = [TILE_OUTPUTS] * (_LAYER_COUNT - 1)
    widths = [input_count, *hidden_widths, round_up(output_count, TILE_OUTPUTS)]
    return tuple(np.zeros((rows + 1, columns), np.float32) for rows, columns in pairwise(widths))


def create_initial_model() -> WaveformModel:
    """Return an untrained model, which takes each coefficient's variance from the envelope."""
    return WaveformModel(
        np.array([_INITIAL_STEP_SHAPE], np.float32),
        quantize_probabilities(compute_prior_probabilities()),
        _create_zeroed_network(len(CODER_TAPS), len(CODER_OUTPUTS)),
        _create_zeroed_network(len(MIXER_TAPS), len(MIXER_OUTPUTS)),
    )
