"""The interface that the fixed-rate and variable-rate quantizers share."""

from typing import TYPE_CHECKING, Protocol

from vqspeech.arrays import Float32, Float64, Int32
from vqspeech.config import Config
from vqspeech.dsp.parameters import Features
from vqspeech.payload.protocol import PayloadModel

if TYPE_CHECKING:
    from vqspeech.quantization.stream import StreamQuantizer
    from vqspeech.quantization.tables import QuantizerTables


class Quantizer(Protocol):
    """An encoder-side search that selects the symbols of the payload `model`."""

    @property
    def config(self) -> Config: ...

    @property
    def model(self) -> PayloadModel: ...

    @property
    def tables(self) -> "QuantizerTables":
        """The prepared tables, which the kernels take together with `model.tables`."""

    @property
    def streams(self) -> tuple["StreamQuantizer", ...]:
        """The quantizer of each stream, in payload order. A fixed-rate quantizer has none."""

    @property
    def rate_models(self) -> tuple[Float32, ...]:
        """The rate model of each stream, in payload order. A fixed-rate quantizer has none."""

    @property
    def analysis_options(self) -> dict[str, bool]:
        """The keyword arguments with which the front end must compute features for `encode`."""

    def encode(
        self,
        features: Features,
        max_bytes: int,
        quality: float | None = None,
        importance: Float32 | None = None,
    ) -> bytes | None:
        """Return the payload of one segment's `features`, or None if none fits in `max_bytes`.

        With `quality`, the payload is only as large as that quality needs. `importance` [frames]
        scales each frame's distortion. A fixed-rate quantizer ignores both.
        """

    def quantize_envelope(self, features: Features, bitrate: float) -> Int32:
        """Return the envelope indices [blocks, stages] of `features`, which may have any length."""

    def compute_stage_distortions(self, features: Features, indices: Int32) -> Float64:
        """Return the total distortion of a segment's active frames after 0, 1, 2 ... stages."""
