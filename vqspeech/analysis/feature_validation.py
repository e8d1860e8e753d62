"""Validation of features, which a user may have edited, before they reach a kernel."""

from dataclasses import replace

import numpy as np

from vqspeech.analysis.frontend import SCALAR_FEATURE_NAMES
from vqspeech.arrays import Float64
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.filters import LOW_CUT_COUNT
from vqspeech.dsp.parameters import Features
from vqspeech.dsp.scales import LEVEL_COUNT
from vqspeech.errors import VQSpeechError
from vqspeech.mce.validation import check_array, check_indices


def check_feature_type(features: object) -> None:
    """Raise unless `features` is an instance of `Features`."""
    if not isinstance(features, Features):
        raise VQSpeechError(
            f"expected the result of vqspeech.features, not {type(features).__name__}"
        )


def check_features(features: Features) -> Features:
    """Return `features` with a boolean `voiced`, or raise unless each array has a row per frame."""
    check_feature_type(features)
    config, spectra = features.config, features.log_spectra
    band_count = get_band_grid(config).count
    if not isinstance(spectra, np.ndarray) or spectra.shape[1:] != (band_count,):
        raise VQSpeechError(f"features.log_spectra must be an array of frames × {band_count}")
    for name in SCALAR_FEATURE_NAMES:
        values = getattr(features, name)
        if values.dtype.kind not in "biuf" or values.shape != (len(spectra),):
            raise VQSpeechError(
                f"features.{name} must be a number, or one for each of the {len(spectra)} frames, "
                f"not {values.dtype} of shape {values.shape}"
            )
    if (autocorrelations := features.autocorrelations) is not None:
        shape = len(spectra), config.order + 1
        autocorrelations = check_array("features.autocorrelations", autocorrelations, shape)
    return replace(features, autocorrelations=autocorrelations, voiced=features.voiced > 0)


def check_column(features: Features, name: str) -> Float64:
    """Return the scalar feature `name` as finite values [frames]."""
    return check_array(f"features.{name}", getattr(features, name), (len(features),))


def check_feature_values(features: Features) -> None:
    """Raise unless `log_spectra` is finite, and `levels` and `low_cuts` are valid indices."""
    spectra = features.log_spectra
    if spectra.dtype.kind not in "iuf" or not np.isfinite(spectra).all():
        raise VQSpeechError("features.log_spectra must be finite numbers: remove any NaN or inf")
    for name, count in ("levels", LEVEL_COUNT), ("low_cuts", LOW_CUT_COUNT):
        check_indices(f"features.{name}", getattr(features, name), (len(features),), count)
