"""Validation of the optional arrays of features, and of the length of the output."""

from vqspeech.analysis.feature_validation import check_feature_type
from vqspeech.arrays import Array, Float32
from vqspeech.codec.decoder import MAX_ARRAY_SAMPLES
from vqspeech.config import Config
from vqspeech.dsp.parameters import Features
from vqspeech.errors import VQSpeechError
from vqspeech.mce.validation import check_array


def require_autocorrelations(features: Features) -> Array:
    """Return `features.autocorrelations` [frames, order + 1], or raise if there are none."""
    check_feature_type(features)
    if features.autocorrelations is None:
        raise VQSpeechError("these features have no autocorrelations: use vqspeech.features")
    name = "features.autocorrelations"
    return check_array(name, features.autocorrelations, (None, None), allow_empty=True)


def require_samples(features: Features) -> Float32:
    """Return `features.samples` as one signal, or raise if an edit has discarded them."""
    check_feature_type(features)
    if features.samples is None:
        raise VQSpeechError(
            "these features were edited and have no samples: synthesize and analyse them again"
        )
    return features.samples.ravel()


def check_output_length(sample_count: float, config: Config) -> None:
    """Raise if `sample_count` exceeds the maximum length of one array."""
    if sample_count > MAX_ARRAY_SAMPLES:
        hours = sample_count / config.sample_rate / 3600
        raise VQSpeechError(f"{hours:.1f} hours are too long for one array: process it in slices")
