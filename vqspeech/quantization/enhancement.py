"""The enhancement layer's targets, and the parts of its quantizer."""

from dataclasses import dataclass

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Int32_1D
from vqspeech.dsp.parameters import DecodedParameters, EncoderFeatures, Features, VoicingMode
from vqspeech.kernels import kernel
from vqspeech.kernels.nn import Network
from vqspeech.kernels.simd import LANES, exp, load_partial, minimum, store_partial
from vqspeech.payload.enhancement import ENHANCEMENT_STREAM_COUNT, compute_predicted_spectra
from vqspeech.payload.transform import EnvelopeTransform, get_band_spectrum_transform
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.quantization.targets import Target, clip_to_blocks


@dataclass(frozen=True, eq=False, repr=False)
class EnhancementQuantizer:
    """The enhancement predictor, and the quantizers of the low-band and high-band streams."""

    predictor: Network
    streams: tuple[StreamQuantizer, ...]


@kernel
def compute_residual_target(
    transform: EnvelopeTransform,
    spectra: Float32_2D,
    prediction: Float32_2D,
    modes: Int32_1D,
    loudness: Float32_1D,
    subband: int,
    values: Float32_2D,
    weights: Float32_1D,
) -> None:
    """Write the target of the stream `subband` to `values` [frames, bands] and `weights` [frames].

    It is its part of `spectra` [frames, bands] less `prediction` [blocks, frames × bands],
    both companded. The weights follow `loudness`, but are 0 in the background runs of `modes`.
    """
    block_frames, band_count = prediction.shape[1] // spectra.shape[1], values.shape[1]
    first_band, max_value = subband * band_count, transform.max_log_spectrum
    companding, scales = transform.companding, transform.companding_scales[first_band:]
    for frame in range(len(spectra)):
        block, offset = divmod(frame, block_frames)
        actual = spectra[frame, first_band:]
        predicted = prediction[block, offset * spectra.shape[1] + first_band :]
        for k in range(0, band_count, LANES):
            count = band_count - k
            target = minimum(load_partial(actual, k, count), max_value)
            base = load_partial(predicted, k, count)
            residual = target - base
            if companding:
                residual = exp(target * companding) - exp(base * companding)
                residual = residual * load_partial(scales, k, count)
            store_partial(values, (frame, k), count, residual)
        # Companding also emphasises loud frames, so the exponent is reduced to compensate.
        weight = loudness[frame] ** (1 - companding) if companding else loudness[frame]
        weights[frame] = weight * (modes[block] != VoicingMode.BACKGROUND)


def compute_target_band_spectra(features: Features) -> Float32:
    """Return the STFT band spectra [blocks, frames, bands], clipped to the coded range."""
    assert isinstance(features, EncoderFeatures) and features.stft_spectra is not None
    return clip_to_blocks(features.stft_spectra, features.config)


def compute_enhancement_targets(
    features: Features, base_layer: DecodedParameters, predictor: Network, weights: Float32
) -> list[Target]:
    """Return each enhancement stream's part of the residual of the prediction from `base_layer`.

    The targets have the given `weights` [blocks, frames], except that background runs have none.
    """
    config, targets = features.config, []
    spectra = compute_target_band_spectra(features).reshape(len(features), -1)
    prediction = compute_predicted_spectra(base_layer, predictor, config).reshape(len(weights), -1)
    for subband in range(ENHANCEMENT_STREAM_COUNT):
        values = np.empty(
            (len(spectra), config.detail_bands // ENHANCEMENT_STREAM_COUNT), np.float32
        )
        target = Target(values.reshape(*weights.shape, -1), np.empty_like(weights))
        compute_residual_target(
            get_band_spectrum_transform(config),
            spectra,
            prediction,
            base_layer.voicing_modes,
            weights.ravel(),
            subband,
            values,
            target.weights.ravel(),
        )
        targets.append(target)
    return targets
