"""The `Codebook` class.

The quantizers and the synthesis are imported where they are used, so that neither decoding nor
encoding imports the other.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float32, Float64, Int32
from vqspeech.codebook import vqb
from vqspeech.codebook.backup import save_with_backup
from vqspeech.codebook.bundled_files import (
    BUNDLED_IDENTITIES,
    BUNDLED_NAMES,
    DEFAULT_NAME,
    find_bundled_name,
    read_base_file,
    read_bundled_file,
)
from vqspeech.codebook.delta import (
    BASE_IDENTITY_OFFSET,
    IDENTITY_OFFSET,
    expand_delta,
    get_delta_digest,
    is_delta,
)
from vqspeech.codebook.vqb import CodebookContents, CurvePoint
from vqspeech.config import Config, ConfigSource, load_config
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import Features
from vqspeech.dsp.scales import LOG_PER_DB
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.nn import Network
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.protocol import PayloadModel
from vqspeech.payload.variable_rate import VariableRateModel
from vqspeech.synthesis.postfilter_network import PostfilterWeights
from vqspeech.utils.fork_safety import cached_property
from vqspeech.utils.validation import check_integer
from vqspeech.waveform.model import WaveformModel

if TYPE_CHECKING:
    from vqspeech.quantization.protocol import Quantizer
    from vqspeech.quantization.variable_rate import VariableRateQuantizer
    from vqspeech.synthesis.pipeline import SynthesisTables
    from vqspeech.waveform.tables import WaveformTables

# These keys size the arrays that kernels exchange with the payload model.
_DIMENSION_KEYS = ("fixed_rate", "bands", "block_frames", "detail_bands")
_FIXED_RATE_ERROR = "this operation needs a variable-rate codebook, not a fixed-rate one"


@dataclass(frozen=True, eq=False, repr=False)
class Codebook:
    """The trained model for encoding and decoding. Create one with `train`, or `load` one.

    Attributes:
        config: the settings that it was trained with.
        payload_model: the tables that define how a payload decodes.
        rate_models: the encoder's rate model of each stream; empty at a fixed rate.
        parameter_enhancer: the decoder's network that corrects the envelope and pitch.
        history: the distortion after each iteration of training.
        postfilter_network: the decoder's networks that control the spectral post-filter.
        waveform_model: the waveform layer, which codes the signal itself at high bit rates.
    """

    config: Config
    payload_model: PayloadModel
    rate_models: tuple[Float32, ...] = ()
    parameter_enhancer: Network | None = None
    history: tuple[CurvePoint, ...] = ()
    postfilter_network: PostfilterWeights | None = None
    waveform_model: WaveformModel | None = None

    def __post_init__(self) -> None:
        if self.waveform_model:
            vqb.check_waveform_support(self.payload_model.config)
        for key in _DIMENSION_KEYS:
            expected, actual = getattr(self.payload_model.config, key), getattr(self.config, key)
            if actual != expected:
                raise VQSpeechError(
                    f"the codebook's tables need {key} = {expected}, not {actual}: "
                    "train a codebook with the new config"
                )

    @classmethod
    def from_quantizer(
        cls,
        quantizer: "Quantizer",
        parameter_enhancer: Network | None = None,
        history: tuple[CurvePoint, ...] = (),
        postfilter_network: PostfilterWeights | None = None,
    ) -> Self:
        """Return a codebook with the config, payload model and rate models of `quantizer`."""
        codebook = cls(
            quantizer.config,
            quantizer.model,
            quantizer.rate_models,
            parameter_enhancer,
            history,
            postfilter_network,
        )
        # Reusing the quantizer keeps the search tables that it has cached.
        vars(codebook)["quantizer"] = quantizer
        return codebook

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse `data`, the contents of a `.vqb` file."""
        # The tables are views of `data`, so it must be immutable.
        data = bytes(data)
        delta = data if is_delta(data) else None
        if delta:
            data = expand_delta(delta, read_base_file)
        vqb.check_file(data)
        codebook = cls(*vqb.parse_contents(data))
        # The identity is that of the original file, which this release might serialize differently.
        vars(codebook).update(_file_bytes=data, _delta=delta)
        if delta and get_delta_digest(delta, IDENTITY_OFFSET) != codebook.identity:
            raise VQSpeechError("the codebook's header has a wrong identity: train it again")
        return codebook

    @classmethod
    def from_centroids(
        cls,
        centroids: ArrayLike,
        config: ConfigSource = "classic",
        *,
        distortion: str | None = None,
        warped: bool = False,
    ) -> Self:
        """Return a fixed-rate codebook of the `centroids` [codewords, order + 1] from `cluster`.

        `config` is that of the clustered features. The centroids are `normalized_autocorrelations`,
        or with `warped`, `normalized_warped_autocorrelations`. The encoder's search minimises
        `distortion`, which defaults to the config's.
        """
        from vqspeech.quantization.fixed_rate import build_centroid_quantizer

        return cls.from_quantizer(
            build_centroid_quantizer(centroids, load_config(config), distortion, warped=warped)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Codebook":
        """Read the `.vqb` file at `path`, which may also be a bundled name or "default"."""
        if path in BUNDLED_NAMES:
            return load_bundled_codebook(DEFAULT_NAME if path == "default" else path)
        try:
            with Path(path).open("rb") as file:
                return cls.from_bytes(file.read(vqb.MAX_FILE_BYTES + 1))
        except OSError as error:
            raise VQSpeechError(
                f"codebook {path}: {error.strerror}; check the path, "
                f"or name a bundled one: {', '.join(BUNDLED_NAMES)}"
            ) from None
        except VQSpeechError as error:
            raise VQSpeechError(f"{path}: {error}") from None

    @cached_property
    def quantizer(self) -> "Quantizer":
        """The encoder's search over `payload_model`, built on first use."""
        if isinstance(self.payload_model, VariableRateModel):
            from vqspeech.quantization.variable_rate import VariableRateQuantizer

            return VariableRateQuantizer.from_model(
                self.config, self.payload_model, self.rate_models
            )
        from vqspeech.quantization.fixed_rate import FixedRateQuantizer

        return FixedRateQuantizer(self.config, *self.payload_model.stages)

    @cached_property
    def synthesis_tables(self) -> "SynthesisTables":
        """The decoder's tables from parameters to samples, built on first use."""
        from vqspeech.synthesis.pipeline import build_synthesis_tables

        return build_synthesis_tables(self.config, self.parameter_enhancer, self.postfilter_network)

    @cached_property
    def waveform_tables(self) -> "WaveformTables | None":
        """The tables of `waveform_model`, built on first use."""
        from vqspeech.waveform.tables import build_waveform_tables

        model = self.waveform_model
        return build_waveform_tables(self.config, model) if model else None

    def add_waveform_layer(self, waveform_model: WaveformModel) -> Self:
        """Return a copy that has `waveform_model`, in place of any other, and so a new identity."""
        config, model = replace(self.config, waveform_layer=True), self.payload_model
        if not isinstance(model, VariableRateModel):
            raise VQSpeechError(_FIXED_RATE_ERROR)
        model = replace(model, config=config)
        return replace(self, config=config, payload_model=model, waveform_model=waveform_model)

    def replace_quantizer(self, quantizer: "Quantizer") -> Self:
        """Return a codebook of `quantizer`, with this one's decoder networks and history."""
        return self.from_quantizer(
            quantizer, self.parameter_enhancer, self.history, self.postfilter_network
        )

    def replace_history(self, history: tuple[CurvePoint, ...]) -> Self:
        """Return a copy that has `history`. The copy of a delta is a delta with the same tables."""
        from vqspeech.codebook.delta_encoding import replace_literals

        codebook, old_data = replace(self, history=history), bytes(self._file_bytes)
        if not self._delta:
            return codebook
        return self.from_bytes(replace_literals(self._delta, old_data, codebook.to_bytes()))

    def get_variable_rate_quantizer(self) -> "VariableRateQuantizer":
        """Return `quantizer`, or raise `VQSpeechError` if the codebook has a fixed rate."""
        from vqspeech.quantization.variable_rate import VariableRateQuantizer

        if not isinstance(self.quantizer, VariableRateQuantizer):
            raise VQSpeechError(_FIXED_RATE_ERROR)
        return self.quantizer

    def get_base_layer_model(self) -> VariableRateModel:
        """Return `payload_model` without its enhancement layer. The rate must be variable."""
        model = self.payload_model
        if not isinstance(model, VariableRateModel):
            raise VQSpeechError(_FIXED_RATE_ERROR)
        return VariableRateModel(self.config.drop_enhancement_layer(), model.envelope, model.pitch)

    @cached_property
    def identity(self) -> bytes:
        """A 16-byte hash of everything that determines how a payload decodes."""
        return vqb.compute_identity(self._file_bytes)

    @property
    def stage_sizes(self) -> tuple[int, ...]:
        """The number of codewords in each stage of the envelope."""
        return tuple(map(len, self.payload_model.stages))

    def steps_done(self, step: str) -> int:
        """Return the number of iterations of the training step `step` in `history`."""
        return sum(point.step == step for point in self.history)

    def __len__(self) -> int:
        return self.stage_sizes[0]

    def __repr__(self) -> str:
        return f"<Codebook {self.identity.hex()}, stages of {self.stage_sizes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Decoders compare codebooks with `is`, so a copy of a decoder must keep the bundled object.
        name = find_bundled_name(self.identity)
        if name and load_bundled_codebook(name) is self:
            return load_bundled_codebook, (name,)
        return type(self).from_bytes, (self.to_bytes(),)

    def to_bytes(self) -> bytes:
        """Return the contents of this codebook's `.vqb` file, which is a delta if it was one."""
        return self._delta or bytes(self._file_bytes)

    def to_delta(
        self,
        base: str,
        *,
        max_bytes: int | None = None,
        part_weights: Mapping[str, float] | None = None,
    ) -> bytes:
        """Return a `.vqb` file that stores only the difference from the bundled codebook `base`.

        The difference is exact, unless it must be rounded to fit `max_bytes`. The file then has
        other tables and another identity than this codebook: use the result of `from_bytes`.
        `part_weights` multiplies the importance of parts such as "envelope" or "enhancer" in that
        rounding, and 0 keeps the tables of `base`.
        """
        from vqspeech.codebook.delta_encoding import create_delta

        if max_bytes is not None:
            max_bytes = check_integer("max_bytes", max_bytes, 1)
        base_data = bytes(read_bundled_file(DEFAULT_NAME if base == "default" else base))
        return create_delta(bytes(self._file_bytes), base_data, max_bytes, part_weights or {})

    @property
    def base_name(self) -> str | None:
        """The name of the bundled codebook that this is, or that its file is a delta of, if any."""
        if self._delta:
            return find_bundled_name(get_delta_digest(self._delta, BASE_IDENTITY_OFFSET))
        return find_bundled_name(self.identity)

    @property
    def file_checksum(self) -> bytes:
        """The 16-byte hash of the complete file, which a delta states of its base."""
        return bytes(self._file_bytes[-vqb.DIGEST_BYTES :])

    def list_tables(self) -> dict[str, Array]:
        """Return the stored tables, by names such as "envelope.log_gains"."""
        return vqb.list_tables(self._get_contents())

    def _get_contents(self) -> CodebookContents:
        return CodebookContents(*(getattr(self, name) for name in CodebookContents._fields))

    @cached_property
    def _file_bytes(self) -> bytes | memoryview:
        """The complete file."""
        return vqb.serialize_codebook(self._get_contents())

    @cached_property
    def _delta(self) -> bytes | None:
        """The delta file that `from_bytes` was given, if any."""
        return None

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a `.vqb` file to `path`. An existing file is replaced only with `force`.

        A replaced codebook is backed up beside it as `name.<identity>.vqb`, with a warning.
        """
        save_with_backup(
            path,
            self.to_bytes(),
            force=force,
            compute_identity=lambda data: self.from_bytes(data).identity,
        )

    def quantize(self, features: Features, *, bitrate: float = 1200) -> Int32:
        """Return the envelope's indices [blocks, stages] by the MCE rule, −1 for unsent stages.

        `features` come from `vqspeech.features` with this codebook's config. A fixed-rate codebook
        has one stage, and ignores `bitrate`. The spectra are quantized as given, whereas `encode`
        first equalizes a telephone channel's low shelf. An incomplete last block is padded with
        its last frame.
        """
        from vqspeech.analysis.feature_validation import check_feature_values, check_features

        if not (isinstance(features, Features) and features.config.has_same_front_end(self.config)):
            raise VQSpeechError(
                "features must come from this codebook's front end: "
                "pass vqspeech.features(samples, sample_rate, config=codebook.config)"
            )
        features = check_features(replace(features, autocorrelations=None, samples=None))
        check_feature_values(features)
        return self.quantizer.quantize_envelope(features, bitrate)

    def codewords(self, stage: int = 0) -> tuple[Array, Array]:
        """Return the reflection coefficients and the log gains of `stage`.

        Their shapes are [codewords, frames, order] and [codewords, frames].
        """
        codewords = self._get_stage(stage)
        return codewords.reflections.astype(np.float64), codewords.log_gains.astype(np.float64)

    def spectra(self, stage: int = 0) -> tuple[Float64, Float64]:
        """Return the band centres in Hz, and `stage`'s spectra [codewords, frames, bands] in dB.

        At a variable rate the spectra are residuals, relative to the prediction.
        """
        bands = get_band_grid(self.config)
        log_spectra = self._get_stage(stage).compute_log_spectra(bands.count)
        spectra_db = log_spectra.astype(np.float64) / (self.config.power * LOG_PER_DB)
        return bands.centres * self.config.sample_rate, spectra_db

    def describe(self) -> dict[str, Any]:
        """Return a JSON-serializable summary of the codebook."""
        points = [point for point in self.history if point.held_out is not None] or self.history
        last_point = points[-1] if points else None
        return {
            "kind": "codebook",
            "format_version": vqb.get_format_version(self._file_bytes),
            "identity": self.identity.hex(),
            "bytes": len(self._delta or self._file_bytes),
            "base": self.base_name if self._delta else None,
            "stage_sizes": list(self.stage_sizes),
            "training_distortion": last_point and last_point.distortion,
            "held_out_distortion": last_point and last_point.held_out,
            "config": asdict(self.config),
        }

    def _get_stage(self, stage: int) -> Codewords:
        stages = self.payload_model.stages
        return stages[check_integer("stage", stage, 0, len(stages) - 1)]


@cache
def load_bundled_codebook(name: str) -> Codebook:
    """Parse a file of the package. Like the package's code, it is not hashed."""
    data = read_bundled_file(name)
    codebook = Codebook(*vqb.parse_contents(data))
    vars(codebook).update(_file_bytes=data, identity=BUNDLED_IDENTITIES[name])
    return codebook
