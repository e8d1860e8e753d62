"""The fixed-rate quantizer: its codewords, and the interface to their search for Python."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float32, Float64, Int32
from vqspeech.config import MAX_CODEBOOK_SIZE, Config
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import Features
from vqspeech.errors import VQSpeechError
from vqspeech.mce.distortions import DISTORTIONS, Distortion, ItakuraSaito, normalize_gain
from vqspeech.mce.search import nearest
from vqspeech.mce.validation import check_array
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.fixed_rate import FixedRateModel
from vqspeech.quantization.fixed_rate_search import (
    NearestTables,
    build_nearest_tables,
    create_nearest_workspace,
    find_nearest_codewords,
)
from vqspeech.quantization.segment import encode_features
from vqspeech.quantization.tables import QuantizerTables, build_quantizer_tables
from vqspeech.utils.fork_safety import cached_property

# The mean of gain-normalised frames has a residual energy of 1, or more in a wider cell.
_MIN_NORMALIZED_ENERGY, _MAX_NORMALIZED_ENERGY = 0.99, 100.0


@dataclass(frozen=True, eq=False, repr=False)
class FixedRateQuantizer:
    """The `Quantizer` of a fixed-rate codebook."""

    config: Config
    codewords: Codewords

    @cached_property
    def model(self) -> FixedRateModel:
        return FixedRateModel(self.config, self.codewords, get_band_grid(self.config))

    @cached_property
    def tables(self) -> QuantizerTables:
        return build_quantizer_tables(self.config, fixed_rate=self._nearest_tables)

    @property
    def streams(self) -> tuple[()]:
        return ()

    @property
    def rate_models(self) -> tuple[Float32, ...]:
        return ()

    @property
    def analysis_options(self) -> dict[str, bool]:
        return {}

    @property
    def measure(self) -> Distortion:
        """The distortion measure of the search."""
        return DISTORTIONS[self.config.distortion]

    @cached_property
    def _multipliers(self) -> Float64:
        return self._compute_multipliers(self.measure)

    @cached_property
    def _nearest_tables(self) -> NearestTables:
        return build_nearest_tables(self.config, self._multipliers)

    def _compute_multipliers(self, measure: Distortion) -> Float64:
        codewords = self.codewords
        return measure.compute_multipliers(codewords.reflections[:, 0], codewords.log_gains[:, 0])

    def _find_nearest(self, rows: Array) -> tuple[Int32, Float64]:
        """Return the index and the score of the nearest codeword to each of `rows`."""
        return nearest(rows, np.zeros(len(self.codewords)), self._multipliers, threads=1)

    def quantize_envelope(self, features: Features, bitrate: float | None = None) -> Int32:
        """Return each frame's codeword index [frames, 1] by rule (12). `bitrate` is ignored."""
        tables = self._nearest_tables
        workspace = create_nearest_workspace(tables, len(features))
        log_spectra = np.ascontiguousarray(features.log_spectra, np.float32)
        find_nearest_codewords(tables, workspace, log_spectra)
        return workspace.indices[:, None]

    def compute_mean_distortion(self, rows: Array) -> float:
        """Return the mean quantization distortion of `rows`, from `measure.compute_rows`."""
        return float(np.mean(self._find_nearest(rows)[1] - self.measure.compute_min_scores(rows)))

    def compute_stage_distortions(self, features: Features, indices: Int32) -> Float64:
        """Return the total distortion of a flat spectrum, then that of the nearest codewords.

        The distortion is Itakura–Saito, whichever `measure` selects the codewords.
        """
        frames = features.normalized_warped_autocorrelations[features.active]
        itakura_saito = ItakuraSaito()
        nearest_indices = self._find_nearest(self.measure.compute_rows(frames))[0]
        multipliers = self._compute_multipliers(itakura_saito)[nearest_indices]
        scores = np.einsum("nk,nk->n", itakura_saito.compute_rows(frames), multipliers)
        return np.array([np.log(frames[:, 0]).sum(), np.sum(scores - 1)])

    def encode(
        self,
        features: Features,
        max_bytes: int,
        quality: float | None = None,
        importance: Float32 | None = None,
    ) -> bytes | None:
        return encode_features(self, features, max_bytes, quality, importance)


def build_centroid_quantizer(
    centroids: ArrayLike, config: Config, distortion: str | None, *, warped: bool
) -> FixedRateQuantizer:
    """Return the quantizer of `Codebook.from_centroids`, which documents the arguments."""
    rows = check_array("centroids", centroids, (None, None))
    if rows.shape[1] != config.order + 1:
        raise VQSpeechError(
            f"the centroids are of order {rows.shape[1] - 1}, and the config of order "
            f"{config.order}: pass the config of the features that were clustered"
        )
    if len(rows) > MAX_CODEBOOK_SIZE:
        raise VQSpeechError(
            f"a codebook has at most {MAX_CODEBOOK_SIZE} codewords, not {len(rows)}"
        )
    if len(invalid := np.flatnonzero(np.abs(rows[:, 1:]).max(axis=1) >= rows[:, 0])):
        raise VQSpeechError(
            f"centroid {invalid[0]} matches no autocorrelation: r[0] must be the largest value"
        )
    normalized = normalize_gain(rows)
    energies = rows[:, 0] / normalized[:, 0]
    # The search compares gain-normalised frames, so any other gain in a codeword would bias it.
    if energies.min() < _MIN_NORMALIZED_ENERGY or energies.max() > _MAX_NORMALIZED_ENERGY:
        rows = normalized
    config = replace(
        config.drop_enhancement_layer(), fixed_rate=True, block_frames=1, size=len(rows)
    )
    if distortion is not None:
        config = replace(config, distortion=distortion)
    if not warped:
        config = replace(config, bands=0, warp=0.0, power=1.0)
    return FixedRateQuantizer(config, Codewords.from_autocorrelations(rows[:, None]))
