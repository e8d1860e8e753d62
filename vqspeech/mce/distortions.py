"""Four distortion measures between all-pole spectra, each in the form of rule (12).

A frame is represented by a *row*: its weights w, then each weight times its features F. A codeword
is a vector of multipliers. Their dot product is the distortion plus the row's *minimum score*,
which is the same for every codeword. A cell's centroid is Σ w·F / Σ w. One search and one trainer
therefore serve all four measures.
"""

from abc import ABC, abstractmethod

import numpy as np

from vqspeech.arrays import Array, Float64
from vqspeech.errors import VQSpeechError
from vqspeech.mce.distortion_names import DISTORTION_NAMES
from vqspeech.mce.lpc import (
    levinson,
    multipliers,
    reflections_to_autocorrelations,
    reflections_to_lpc,
)
from vqspeech.mce.lpc_conversions import (
    cepstrum_to_lpc,
    compute_lsf,
    compute_reflections,
    is_stable,
    lpc_to_cepstrum,
    lsf_to_lpc,
)

# In radians. The weights of closer LSFs would leave the others no precision in float32.
MIN_LSF_SPACING = 1e-3
# Below this ratio of residual energy to power, rounding errors dominate a frame's spectral shape.
_MIN_RESIDUAL_RATIO = 1e-13


class Distortion(ABC):
    """A distortion measure between frames and centroids.

    Frames are gain-normalised autocorrelations [N, p + 1]. Centroids are [K, weights, features].
    """

    def get_weight_count(self, order: int) -> int:
        """Return the number of weights at the start of a row, for LPC order `order`."""
        return 1

    @abstractmethod
    def compute_rows(self, frames: Array) -> Array:
        """Return the row of each of `frames`, in their dtype."""

    @abstractmethod
    def compute_min_scores(self, rows: Array) -> Array:
        """Return each row's score against its own spectrum."""

    @abstractmethod
    def compute_multipliers(self, reflections: Array, log_gains: Array) -> Float64:
        """Return the multipliers [K, row length] of K all-pole spectra."""

    @abstractmethod
    def centroids_to_multipliers(self, centroids: Float64) -> Float64:
        """Return the multipliers [K, row length] of `centroids`."""

    @abstractmethod
    def autocorrelations_to_centroids(self, autocorrelations: Array) -> Float64:
        """Return `autocorrelations` [K, p + 1] as centroids."""

    @abstractmethod
    def centroids_to_autocorrelations(self, centroids: Float64) -> Float64:
        """Return the autocorrelations [K, p + 1] of `centroids`."""


class ItakuraSaito(Distortion):
    """The Itakura–Saito distortion, whose features are the autocorrelations.

    A codeword has its own gain, and may span several frames.
    """

    def compute_rows(self, frames: Array) -> Array:
        return np.insert(frames, 0, 1, axis=1)

    def compute_min_scores(self, rows: Array) -> Array:
        return rows[:, 0]

    def compute_multipliers(self, reflections: Array, log_gains: Array) -> Float64:
        offsets, beta = multipliers(reflections, log_gains)
        return np.column_stack([offsets, beta.reshape(len(beta), -1)])

    def centroids_to_multipliers(self, centroids: Float64) -> Float64:
        reflections, energies = levinson(centroids)
        return self.compute_multipliers(reflections, np.log(np.maximum(energies, 1e-30)))

    def autocorrelations_to_centroids(self, autocorrelations: Array) -> Float64:
        return autocorrelations[:, None].astype(np.float64)

    def centroids_to_autocorrelations(self, centroids: Float64) -> Float64:
        return centroids[:, 0]


class LikelihoodRatio(ItakuraSaito):
    """The Itakura–Saito distortion with unit gains.

    It is the residual energy of a codeword's filter over that of the frame's own filter, minus 1.
    """

    def compute_multipliers(self, reflections: Array, log_gains: Array) -> Float64:
        return super().compute_multipliers(reflections, np.zeros_like(log_gains))

    def centroids_to_autocorrelations(self, centroids: Float64) -> Float64:
        return normalize_gain(centroids[:, 0])


class _SquaredError(Distortion):
    """A weighted squared error Σ w (F − G)², which is w·G² − 2 (w·F)·G plus a term without G."""

    @abstractmethod
    def _lpc_to_features(self, lpc: Float64) -> Float64:
        """Return the features F [N, weights, features] of `lpc` [N, p + 1]."""

    @abstractmethod
    def _features_to_lpc(self, features: Float64) -> Float64:
        """Return the stable filters [N, p + 1] that are nearest to `features`."""

    def _compute_weights(self, features: Float64) -> Float64:
        return np.ones(features.shape[:2])

    def compute_rows(self, frames: Array) -> Array:
        features = self.autocorrelations_to_centroids(frames)
        weights = self._compute_weights(features)
        weighted = (features * weights[..., None]).reshape(len(frames), frames.shape[1] - 1)
        return np.concatenate([weights, weighted], axis=1, dtype=frames.dtype)

    def compute_multipliers(self, reflections: Array, log_gains: Array) -> Float64:
        return self.centroids_to_multipliers(self._lpc_to_features(reflections_to_lpc(reflections)))

    def centroids_to_multipliers(self, centroids: Float64) -> Float64:
        squares = np.square(centroids).sum(axis=2)
        return np.column_stack([squares, -2 * centroids.reshape(len(centroids), -1)])

    def autocorrelations_to_centroids(self, autocorrelations: Array) -> Float64:
        return self._lpc_to_features(reflections_to_lpc(levinson(autocorrelations)[0]))

    def centroids_to_autocorrelations(self, centroids: Float64) -> Float64:
        reflections = compute_reflections(self._features_to_lpc(centroids))
        return reflections_to_autocorrelations(reflections, np.zeros(len(centroids)))


class Cepstral(_SquaredError):
    """The squared error of c[1 … p], which approaches Itakura–Saito for small errors."""

    def compute_min_scores(self, rows: Array) -> Array:
        return -np.einsum("nk,nk->n", rows[:, 1:], rows[:, 1:], dtype=np.float64) / rows[:, 0]

    def _lpc_to_features(self, lpc: Float64) -> Float64:
        return lpc_to_cepstrum(lpc)[:, None, 1:]

    def _features_to_lpc(self, features: Float64) -> Float64:
        lpc = cepstrum_to_lpc(np.insert(features[:, 0], 0, 0, axis=1))
        # A mean of cepstra can be unstable. Reflecting its roots keeps the spectral shape.
        for row in np.flatnonzero(~is_stable(compute_reflections(lpc))):
            roots = np.roots(lpc[row])
            lpc[row] = np.poly(np.where(np.abs(roots) > 1, 1 / roots.conj(), roots)).real
        return lpc


class WeightedLsf(_SquaredError):
    """The squared error of line spectral frequencies, with inverse harmonic mean weights.

    An LSF's weight is the sum of the inverse distances to its two neighbours, so the close pairs
    at formants have the largest weights.
    """

    def get_weight_count(self, order: int) -> int:
        return order

    def compute_min_scores(self, rows: Array) -> Array:
        weights, weighted = np.split(rows, 2, axis=1)
        return -np.einsum("nk,nk,nk->n", weighted, weighted, 1 / weights, dtype=np.float64)

    def _lpc_to_features(self, lpc: Float64) -> Float64:
        return compute_lsf(lpc)[..., None]

    def _compute_weights(self, features: Float64) -> Float64:
        inverse_spacings = 1 / _compute_lsf_spacings(features[..., 0])
        return inverse_spacings[:, :-1] + inverse_spacings[:, 1:]

    def _features_to_lpc(self, features: Float64) -> Float64:
        # Each LSF is averaged with its own weights, so a centroid's LSFs can be out of order.
        edges = np.cumsum(_compute_lsf_spacings(np.sort(features[..., 0])), axis=1)
        return lsf_to_lpc(edges[:, :-1] * (np.pi / edges[:, -1:]))


DISTORTIONS: dict[str, Distortion] = dict(
    zip(
        DISTORTION_NAMES,
        (ItakuraSaito(), LikelihoodRatio(), Cepstral(), WeightedLsf()),
        strict=True,
    )
)


def _compute_lsf_spacings(lsf: Float64) -> Float64:
    return np.maximum(np.diff(lsf, prepend=0, append=np.pi), MIN_LSF_SPACING)


def normalize_gain(autocorrelations: Array) -> Float64:
    """Return `autocorrelations` [..., p + 1], each divided by its residual energy."""
    energies = levinson(autocorrelations)[1]
    min_energies = _MIN_RESIDUAL_RATIO * np.abs(autocorrelations[..., 0])
    if autocorrelations.shape[-1] < 2 or not np.all(energies > min_energies):
        raise VQSpeechError(
            "some autocorrelations have no spectral shape: pass r[0 … p] with p of at least 1, "
            "remove silent frames, and add a small constant to the r[0] of a pure tone"
        )
    return autocorrelations / energies[..., None]
