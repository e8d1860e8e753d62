"""The quantizer of one parameter stream."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Float32, Float64, Int32
from vqspeech.payload.stream import StreamModel
from vqspeech.quantization.beam_search import (
    SearchSettings,
    SearchTables,
    SearchWorkspace,
    allocate_search_tables,
    create_search_workspace,
    plan_rate,
    prepare_search_tables,
    search_stream,
)
from vqspeech.quantization.targets import Target
from vqspeech.utils.fork_safety import cached_property


class QuantizedStream(NamedTuple):
    """The result of quantizing one stream of a segment, with the inputs that training needs."""

    target: Target
    conditioning: Int32
    indices: Int32
    rd_lambdas: Float64


@dataclass(frozen=True, eq=False, repr=False)
class StreamQuantizer:
    """A stream's `model`, with the `rate_model` that `rate_control` describes."""

    model: StreamModel
    rate_model: Float32

    @cached_property
    def tables(self) -> SearchTables:
        tables = allocate_search_tables(self.model, self.rate_model)
        prepare_search_tables(tables, self.model.tables)
        return tables

    def quantize(
        self, target: Target, conditioning: Int32, settings: SearchSettings
    ) -> QuantizedStream:
        """Quantize `target`, given the entropy model's `conditioning` [blocks, features]."""
        model, block_count = self.model, len(target.values)
        workspace = create_search_workspace(model, block_count)
        workspace.values[:] = target.values.reshape(workspace.values.shape)
        workspace.weights[:] = target.weights.ravel()
        indices = np.empty((block_count, len(model.stage_sizes)), np.int32)
        plan_rate(self.tables, workspace, block_count, False)
        search_stream(self.tables, model.tables, settings, workspace, conditioning, indices)
        return self.read_result(workspace, conditioning, indices)

    def search_at_lambda(
        self, target: Target, rd_lambda: float, beam_width: int, *, use_all_stages: bool
    ) -> Int32:
        """Return the indices of `target` at `rd_lambda`, with no conditioning and no bit budget."""
        settings = SearchSettings(
            rd_lambda=rd_lambda,
            beam_width=beam_width,
            max_survivors=beam_width,
            use_all_stages=use_all_stages,
        )
        return self.quantize(target, np.zeros((len(target.values), 0), np.int32), settings).indices

    def read_result(
        self, workspace: SearchWorkspace, conditioning: Int32, indices: Int32
    ) -> QuantizedStream:
        """Return a copy of the result of the search that filled `workspace` and `indices`."""
        count, frame_count = len(indices), self.model.shape.frame_count
        values = workspace.values[: count * frame_count].reshape(count, frame_count, -1)
        weights = workspace.weights[: count * frame_count].reshape(count, frame_count)
        return QuantizedStream(
            Target(values.copy(), weights.copy()),
            conditioning,
            indices[:, : len(self.model.stage_sizes)].copy(),
            workspace.rd_lambdas[:count].copy(),
        )
