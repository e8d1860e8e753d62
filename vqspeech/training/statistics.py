"""The workers' half of a training iteration: encode speech and collect training statistics."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_2D, Int32_1D, Int32_2D
from vqspeech.codebook import Codebook
from vqspeech.config import Config
from vqspeech.dsp.parameters import DecodedParameters, EncoderFeatures
from vqspeech.kernels import kernel
from vqspeech.payload.enhancement import compute_enhancement_predictor_inputs
from vqspeech.payload.predictor import PredictorTables, extrapolate_block, reconstruct_blocks
from vqspeech.payload.stream import StreamModel
from vqspeech.payload.symbols import Stream, count_block_stages
from vqspeech.quantization.enhancement import compute_target_band_spectra
from vqspeech.quantization.rate_control import compute_log_complexity
from vqspeech.quantization.stream import QuantizedStream
from vqspeech.quantization.targets import (
    compute_itakura_saito,
    compute_loudness_weights,
    compute_target_spectra,
    compute_targets,
)
from vqspeech.quantization.variable_rate import QuantizedSegment, VariableRateQuantizer
from vqspeech.synthesis.enhancer import (
    ENHANCER_CONTEXT_BLOCKS,
    PITCH_OUTPUT_SCALE,
    build_enhancer_inputs,
    enhance_parameters,
)
from vqspeech.training.sampling import (
    CodingTask,
    Task,
    analyse_task,
    compute_payload_bytes,
    split_chunks,
)

# Named arrays with a row for each training example, which workers return to the trainer.
Dataset = dict[str, Array]

BASE_BITRATE_RANGE = 230.0, 2100.0
# Errors are smaller in each higher rate class, so a block's weight grows by this factor.
_RATE_CLASS_WEIGHT_RATIO = 1.25
# The predictor is fitted to what these stages leave. All stages together would cancel any error of
# its output, so nothing would keep it from becoming unstable.
_SUBTRACTED_STAGES = 3
# The largest log ratio that counts in a centroid, so that one outlier cannot move a codeword far.
_MAX_LOG_RATIO = 2.0
_PITCH_LOSS_WEIGHT, _VOICING_LOSS_WEIGHT = 0.02, 0.04
# Errors are smaller at high bit rates, so without larger weights they would barely affect the loss.
_REFERENCE_BITRATE, _BITRATE_WEIGHT_EXPONENT = 600, 0.5


@dataclass(frozen=True)
class TrainingScope:
    """The bit rates at which speech is coded, and the tables that it gives examples for."""

    bitrate_range: tuple[float, float]
    streams: tuple[Stream, ...]
    # Each chunk at this interval also gives examples for the parameter enhancer, and for the
    # enhancement predictor if `streams` has that layer's. These take the longest to fit.
    network_interval: int


class Statistics(NamedTuple):
    """The statistics from encoding speech."""

    # Each stream's dataset, and each of its codewords' summed weights and weighted spectral ratios.
    streams: dict[Stream, tuple[Dataset, Array]]
    networks: dict[str, Dataset]  # by the network's name in `Codebook.history`
    distortion_sums: Array  # each stream's summed weighted distortion, and its summed weight

    def get_mean_distortion(self, *streams: Stream) -> float:
        total, weight = self.distortion_sums[list(streams)].sum(axis=0)
        return float(total / max(weight, 1e-9))


def merge_statistics(results: Iterable[Statistics]) -> Statistics:
    """Return the union of `results`, and empty their datasets."""
    datasets: dict[Stream | str, list[Dataset]] = defaultdict(list)
    cell_sums: dict[Stream, Array] = {}
    distortion_sums = np.zeros((len(Stream), 2))
    for result in results:
        for stream, (dataset, sums) in result.streams.items():
            datasets[stream].append(dataset)
            cell_sums[stream] = cell_sums.get(stream, 0) + sums
        for name, dataset in result.networks.items():
            datasets[name].append(dataset)
        distortion_sums += result.distortion_sums
    merged = {key: concatenate_datasets(parts) for key, parts in datasets.items()}
    streams = {stream: (merged.pop(stream), sums) for stream, sums in cell_sums.items()}
    return Statistics(streams, {str(name): each for name, each in merged.items()}, distortion_sums)


def concatenate_datasets(datasets: list[Dataset]) -> Dataset:
    """Return the concatenation of `datasets`, and empty them to limit the peak memory use."""
    keys = list(datasets[0])
    return {key: np.concatenate([dataset.pop(key) for dataset in datasets]) for key in keys}


def concatenate_by_position(results: Iterable[list[Dataset]]) -> list[Dataset]:
    """Return a list whose item n concatenates the datasets at index n of all `results`."""
    return [concatenate_datasets(list(datasets)) for datasets in zip(*results, strict=True)]


def collect_open_loop_residuals(task: Task, config: Config) -> list[Dataset]:
    """Return the envelope's and the pitch's residuals from the previous unquantized frame."""
    datasets: list[list[Dataset]] = [[], []]
    for _, segments in analyse_task(task, config, "none", BASE_BITRATE_RANGE):
        for features in segments:
            for stream, (values, weights) in zip(datasets, compute_targets(features), strict=True):
                residuals = values.copy()
                residuals[1:] -= values[:-1, -1:]
                stream.append({"residuals": residuals.reshape(len(values), -1), "weights": weights})
    return list(map(concatenate_datasets, datasets))


def allocate_cell_sums(model: StreamModel) -> Float32:
    return np.zeros((len(model.codewords), model.shape.size + model.shape.frame_count), np.float32)


def collect_stream_statistics(
    model: StreamModel, quantized: QuantizedStream, cell_sums: Array, *, reinitialize: bool = False
) -> Dataset:
    """Add `quantized` to `cell_sums`, and return the data for the stream's other components.

    These are the predictor, the entropy model and the rate model. The predictor's target excludes
    the first stages' codewords, unless `reinitialize` says that they will be replaced.
    """
    (values, weights), indices, tables = quantized.target, quantized.indices, model.predictor_tables
    states = np.empty((len(indices), model.shape.state_size), np.float32)
    errors = values - reconstruct_blocks(tables, indices, states).reshape(values.shape)
    distortions = np.stack([weights * compute_itakura_saito(errors), weights], axis=1).sum(axis=2)
    log_complexity = np.empty(len(indices))
    compute_log_complexity(values.reshape(weights.size, -1), weights.ravel(), log_complexity)

    # A stage's centroid is the weighted mean of target / (the reconstruction without that stage).
    weights = weights * np.float32(
        _RATE_CLASS_WEIGHT_RATIO ** np.median(quantized.conditioning[:, 0])
    )
    rows = np.ones((*weights.shape, 1 + model.shape.band_count), np.float32)
    np.exp(np.minimum(errors, np.float32(_MAX_LOG_RATIO)), out=rows[..., 1:])
    rows *= weights[..., None]
    _add_to_cells(indices, model.stage_offsets, rows.reshape(len(rows), -1), cell_sums)

    is_coded = indices[:, 0] >= 0
    inputs, targets = states[is_coded], values[is_coded].reshape(-1, model.shape.size)
    _subtract_known_terms(tables, indices[is_coded], inputs.copy(), not reinitialize, targets)
    return {
        "inputs": inputs,
        "targets": targets,
        "weights": weights[is_coded],
        "indices": indices.astype(np.int16),
        "conditioning": quantized.conditioning,
        "is_segment_start": np.arange(len(indices)) == 0,
        "complexities": log_complexity - np.log(quantized.rd_lambdas),
        "bits": model.compute_code_lengths(quantized.conditioning, indices).sum(axis=1),
        "distortion_sums": distortions,
    }


@kernel
def _subtract_known_terms(
    tables: PredictorTables,
    indices: Int32_2D,
    states: Float32_2D,
    subtract_codewords: bool,
    targets: Float32_2D,
) -> None:
    """Reduce the blocks in `targets` to what the predictor should output, overwriting `states`."""
    for block in range(len(indices)):
        stage_count, target = count_block_stages(indices[block]), targets[block]
        extrapolate_block(tables.shape, states, block)
        for k in range(len(target)):
            target[k] -= states[block, k]
        for stage in range(min(stage_count, _SUBTRACTED_STAGES) if subtract_codewords else 0):
            row = tables.stage_offsets[stage] + indices[block, stage]
            for k in range(len(target)):
                target[k] -= tables.codewords.log_spectra[row, k]


@kernel
def _add_to_cells(
    indices: Int32_2D, stage_offsets: Int32_1D, rows: Float32_2D, sums: Float32_2D
) -> None:
    for block in range(len(indices)):
        for stage in range(indices.shape[1]):
            if indices[block, stage] >= 0:
                cell = sums[stage_offsets[stage] + indices[block, stage]]
                for k in range(rows.shape[1]):
                    cell[k] += rows[block, k]


def _compute_bitrate_weight(bitrate: float) -> float:
    return float((bitrate / _REFERENCE_BITRATE) ** _BITRATE_WEIGHT_EXPONENT)


def build_enhancer_dataset(
    features: EncoderFeatures, blocks: DecodedParameters, bitrate: float
) -> Dataset:
    """Return the enhancer's examples. `blocks` has `ENHANCER_CONTEXT_BLOCKS` extra at each end."""
    config, centre = features.config, blocks[ENHANCER_CONTEXT_BLOCKS:-ENHANCER_CONTEXT_BLOCKS]
    (envelope, pitch), loudness = compute_targets(features), compute_loudness_weights(features)
    assert features.band_voicing is not None
    voicing = np.clip(features.band_voicing, 0, 1) * features.voiced[:, None]
    targets = [
        compute_target_spectra(features) - centre.log_spectra.reshape(envelope.values.shape),
        (pitch.values - centre.log_pitch[..., None]) / PITCH_OUTPUT_SCALE,
        voicing.reshape(len(centre), config.block_frames, -1),
    ]
    weights = [
        loudness * _compute_bitrate_weight(bitrate) / config.bands,
        pitch.weights * _PITCH_LOSS_WEIGHT,
        loudness * _VOICING_LOSS_WEIGHT / voicing.shape[1],
    ]
    return {
        "inputs": build_enhancer_inputs(blocks, config).astype(np.float16),
        "targets": np.concatenate(targets, axis=2).astype(np.float16),
        "weights": np.stack(weights, axis=2).astype(np.float32),
    }


def build_enhancement_predictor_dataset(
    features: EncoderFeatures, blocks: DecodedParameters, config: Config, frames: slice
) -> Dataset:
    """Return the examples of `frames`, whose targets are the band spectra minus the envelope."""
    inputs, envelope = compute_enhancement_predictor_inputs(blocks, config)
    targets = compute_target_band_spectra(features).reshape(envelope.shape) - envelope
    weights = compute_loudness_weights(features).reshape(-1, 1, 1) / config.detail_bands
    return {
        "inputs": inputs[frames].astype(np.float16),
        "targets": targets[frames].astype(np.float16),
        "weights": weights[frames],
    }


def quantize_segments(
    quantizer: VariableRateQuantizer, segments: list[EncoderFeatures], bitrate: float
) -> list[QuantizedSegment]:
    """Quantize each of `segments` once at `bitrate` bit/s, even if it overruns its budget."""
    return [
        quantizer.quantize_segment(each, compute_payload_bytes(bitrate, each), max_attempts=1)
        for each in segments
    ]


def decode_base_layer(
    quantizer: VariableRateQuantizer, segments: list[QuantizedSegment]
) -> DecodedParameters:
    """Return the joined envelope and pitch of `segments`."""
    decode = quantizer.model.reconstruct_base_layer
    return DecodedParameters.join(
        [decode(each.side_info, each.envelope.indices, each.pitch.indices) for each in segments]
    )


def _add_context_blocks(blocks: DecodedParameters) -> DecodedParameters:
    return blocks[np.pad(np.arange(len(blocks)), ENHANCER_CONTEXT_BLOCKS, "edge")]


def collect_statistics(
    task: CodingTask, codebook: Codebook, scope: TrainingScope, *, reinitialize: bool = False
) -> Statistics:
    """Encode `task` with `codebook`, and return the statistics of the tables in `scope`."""
    quantizer = codebook.get_variable_rate_quantizer()
    if Stream.LOW_BAND not in scope.streams:
        quantizer = quantizer.base_layer
    models = {stream: quantizer.streams[stream].model for stream in scope.streams}
    cell_sums = {stream: allocate_cell_sums(model) for stream, model in models.items()}
    datasets: dict[Stream, list[Dataset]] = defaultdict(list)
    networks: dict[str, list[Dataset]] = defaultdict(list)
    chunks = split_chunks(task, scope.bitrate_range, use_packets=True)
    for index, (bitrate, segments) in enumerate(chunks):
        results = quantize_segments(quantizer, segments, bitrate)
        for result in results:
            quantized = result.envelope, result.pitch, *result.enhancement
            for stream in scope.streams:
                if stream < len(quantized):
                    arguments = models[stream], quantized[stream], cell_sums[stream]
                    dataset = collect_stream_statistics(*arguments, reinitialize=reinitialize)
                    datasets[stream].append(dataset)
        if not (reinitialize or index % scope.network_interval):
            features, blocks = EncoderFeatures.join(segments), decode_base_layer(quantizer, results)
            bitrate = min(bitrate, BASE_BITRATE_RANGE[1])
            dataset = build_enhancer_dataset(features, _add_context_blocks(blocks), bitrate)
            networks["refiner"].append(dataset)
            if quantizer.enhancement:
                # Adjacent frames are nearly the same example.
                frames = slice(task.seed % 2, None, 2)
                networks["estimate"].append(
                    build_enhancement_predictor_dataset(features, blocks, codebook.config, frames)
                )
    streams, distortion_sums = {}, np.zeros((len(Stream), 2))
    for stream, parts in datasets.items():
        streams[stream] = concatenate_datasets(parts), cell_sums[stream]
        distortion_sums[stream] = streams[stream][0].pop("distortion_sums").sum(axis=0)
    merged = {name: concatenate_datasets(parts) for name, parts in networks.items()}
    return Statistics(streams, merged, distortion_sums)


def measure_enhanced_distortion(task: CodingTask, codebook: Codebook) -> Array:
    """Return the envelope's summed distortion after the parameter enhancer, and its summed weight.

    No segment is as short as a packet, since the outliers of those would dominate the mean.
    """
    quantizer, config = codebook.get_variable_rate_quantizer().base_layer, codebook.config
    sums = np.zeros(2)
    for bitrate, (features,) in split_chunks(task, BASE_BITRATE_RANGE, use_packets=False):
        blocks = decode_base_layer(quantizer, quantize_segments(quantizer, [features], bitrate))
        frames = enhance_parameters(
            _add_context_blocks(blocks), codebook.parameter_enhancer, config
        )
        weights = compute_loudness_weights(features).ravel() * _compute_bitrate_weight(bitrate)
        distortions = compute_itakura_saito(features.log_spectra - frames.log_spectra)
        sums += np.sum(weights * distortions), weights.sum()
    return sums
