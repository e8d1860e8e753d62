"""Training of a realtime codebook, which starts from the tables of an ordinary one.

Each iteration sends speech as bare frames over a lossy link, and refits the base layer. The
entropy model learns that its context restarts in each frame, the predictors to forget the errors
that a loss leaves in their states, and the parameter enhancer to work without look-ahead.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook, CurvePoint, resolve_codebook
from vqspeech.config import Config
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.nn import Layer
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.payload.stream import StreamModel
from vqspeech.payload.symbols import Stream
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.synthesis.enhancer import ENHANCER_CONTEXT_BLOCKS, build_enhancer_inputs
from vqspeech.synthesis.postfilter_network import PostfilterWeights, get_postfilter_taps
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.frame_simulation import BITRATE_RANGE, Transmission, transmit_chunks
from vqspeech.training.learners import TRAINED_RATES
from vqspeech.training.rounds import TrainingPhase, run_iteration
from vqspeech.training.sampling import (
    CodingTask,
    CorpusIndex,
    TaskRunner,
    get_augmentation,
    split_chunks,
)
from vqspeech.training.statistics import (
    Dataset,
    Statistics,
    TrainingScope,
    allocate_cell_sums,
    build_enhancer_dataset,
    collect_stream_statistics,
    concatenate_by_position,
)
from vqspeech.training.warm_start import load_initial_codebook

_ITERATION_SECONDS, _MAX_CORPUS_REPEATS = 2000.0, 4
_SCOPE = TrainingScope(BITRATE_RANGE, (Stream.ENVELOPE, Stream.PITCH), network_interval=1)
# The envelope's predictor is trained on the decoder's state in this many frames after each loss.
_RECOVERY_FRAMES = 4
# The weight of the error that a loss propagates, relative to the coding error. A higher one trades
# quality without loss for quality with it.
_RECOVERY_WEIGHT = 1.5
# The pitch's prediction moves this fraction of the way to the neutral pitch, so that an error fades
# in a few blocks. The fraction grows in these steps, which the codewords can follow.
_PITCH_LEAK, _PITCH_LEAK_STEP = 0.5, 0.2
# Most tables change, and at this size their rounding is negligible.
_MAX_DELTA_BYTES = 1_500_000


def train_realtime(
    corpus: CorpusIndex, config: Config, seed: int, runner: TaskRunner, checkpoint: Checkpoint
) -> Codebook:
    """Return the codebook `config.networks_from`, with its base layer retrained for frames."""
    codebook = checkpoint.load_codebook() or convert_codebook(config)
    seconds = min(_ITERATION_SECONDS, _MAX_CORPUS_REPEATS * corpus.seconds)
    phase = TrainingPhase(_SCOPE, get_augmentation(config), config.rounds, seconds, TRAINED_RATES)
    for iteration in range(codebook.steps_done("round"), config.rounds):
        pitch_leak = min(_PITCH_LEAK_STEP * (iteration + 1), _PITCH_LEAK)
        phase = replace(phase, collect=partial(_collect_statistics, pitch_leak=pitch_leak))
        step = f"round {iteration + 1} of {config.rounds}"
        generator = np.random.default_rng([seed, iteration + 1])
        part = runner.select_iteration(iteration, config.rounds)
        codebook, totals = run_iteration(codebook, corpus, phase, step, generator, part, iteration)
        distortion = totals.get_mean_distortion(Stream.ENVELOPE)
        point = CurvePoint("round", len(codebook), iteration + 1, distortion, None)
        codebook = replace(codebook, history=(*codebook.history, point))
        checkpoint.save_codebook(codebook)
    return codebook


def round_to_delta(codebook: Codebook) -> Codebook:
    """Return `codebook` as a delta, if its `networks_from` is bundled or is itself a delta."""
    base_name = resolve_codebook(
        codebook.config.networks_from, codebook.config.sample_rate
    ).base_name
    if not base_name:
        return codebook
    return Codebook.from_bytes(codebook.to_delta(base_name, max_bytes=_MAX_DELTA_BYTES))


def convert_codebook(config: Config) -> Codebook:
    """Return the tables of `config.networks_from` as a codebook of the realtime `config`."""
    if not config.networks_from:
        raise VQSpeechError(
            'realtime = true needs a trained codebook: set networks_from = "wideband-1"'
        )
    start = load_initial_codebook(config)
    if config.detail_bands != start.config.detail_bands:
        raise VQSpeechError(
            f"{config.networks_from} has no enhancement layer of {config.detail_bands} detail_bands"
        )
    quantizer = start.get_variable_rate_quantizer()
    quantizer = replace(quantizer, pitch=_ignore_running_mean(quantizer.pitch))
    postfilter = start.postfilter_network and _make_causal(start.postfilter_network, config)
    return Codebook.from_quantizer(quantizer, start.parameter_enhancer, (), postfilter)


def _make_causal(weights: PostfilterWeights, config: Config) -> PostfilterWeights:
    """Return the post-filter `weights` with the taps of `config`, which has no future frames.

    The weights of a future frame are added to those of the current one.
    """
    network, layers = weights.frame_network, list(weights.layers)
    for index, (old_taps, taps) in enumerate(
        zip(network.taps, get_postfilter_taps(config), strict=True), 1
    ):
        (layer,) = layers[index].layers
        mapping = np.equal.outer(taps, np.minimum(old_taps, 0))
        matrix = (mapping @ layer.matrix.reshape(len(taps), -1)).reshape(layer.matrix.shape)
        layers[index] = replace(layers[index], layers=(Layer.from_float(matrix, layer.biases),))
    return PostfilterWeights.from_layers(layers, config)


def _ignore_running_mean(stream: StreamQuantizer) -> StreamQuantizer:
    """Return `stream` with a predictor that cannot read its running mean, where errors last."""
    shape, predictor = stream.model.shape, stream.model.predictor
    scales = predictor.input_scales.copy()
    scales[shape.size : shape.state_size - 1] = 0
    return replace(
        stream, model=replace(stream.model, predictor=replace(predictor, input_scales=scales))
    )


def _predict_blocks(model: StreamModel, states: Float32) -> Float32:
    """Return the prediction [blocks, values] from each of `states`, without its decay."""
    shape = model.shape
    last_frames = states[:, shape.size - shape.band_count : shape.size]
    return np.tile(last_frames, shape.frame_count) + model.predictor(states)


def _add_recovery_examples(
    model: StreamModel, dataset: Dataset, transmission: Transmission
) -> None:
    """Make the envelope's examples in `dataset` penalize the error that a loss propagates.

    That error is the difference between the predictions from the encoder's state and the decoder's.
    Its gradient moves each of the two towards the other.
    """
    stream = Stream.ENVELOPE
    indices, is_lost = transmission.streams[stream].indices, transmission.is_lost
    is_coded, is_recovering = indices[:, 0] >= 0, np.zeros(len(indices), bool)
    is_after_loss = np.convolve(is_lost, np.ones(_RECOVERY_FRAMES + 1))[: len(is_lost)] > 0
    is_recovering[:: transmission.block_count] = is_after_loss & ~is_lost
    rows, blocks = np.flatnonzero(is_recovering[is_coded]), np.flatnonzero(is_recovering & is_coded)
    states = np.empty((len(indices), model.shape.state_size), np.float32)
    reconstruct_blocks(model.predictor_tables, indices, states)
    received = transmission.states[blocks // transmission.block_count, stream, : states.shape[1]]
    errors = _predict_blocks(model, states[blocks]) - _predict_blocks(model, received)
    errors *= _RECOVERY_WEIGHT
    dataset["targets"][rows] -= errors
    examples = received, model.predictor(received) + errors, dataset["weights"][rows]
    for key, values in zip(("inputs", "targets", "weights"), examples, strict=True):
        dataset[key] = np.concatenate([dataset[key], values], dtype=dataset[key].dtype)


def _build_causal_dataset(transmission: Transmission) -> Dataset:
    """Return the enhancer's examples, whose windows repeat the last block of the centre's frame.

    The window of a gap's last block also has the next frame, as in the decoder.
    """
    features, blocks, count = transmission.features, transmission.blocks, transmission.block_count
    centres, radius = np.arange(len(blocks)), ENHANCER_CONTEXT_BLOCKS
    padded = blocks[np.pad(centres, radius, "edge")]
    dataset = build_enhancer_dataset(features, padded, transmission.bitrate)
    last_blocks, is_lost = centres // count * count + count - 1, transmission.is_lost
    last_blocks[count * np.flatnonzero(is_lost[:-1] & ~is_lost[1:]) + count - 1] += count
    windows = np.clip(centres[:, None] + np.arange(-radius, radius + 1), 0, last_blocks[:, None])
    inputs = build_enhancer_inputs(blocks[windows.ravel()], features.config)[:: windows.shape[1]]
    has_level = blocks.levels == features.levels[:: features.config.block_frames]
    weights = dataset["weights"] * has_level[:, None, None]
    return dataset | {"inputs": inputs.astype(np.float16), "weights": weights}


def _collect_stream_dataset(
    model: StreamModel,
    transmission: Transmission,
    stream: Stream,
    cell_sums: Float32,
    pitch_leak: float,
) -> Dataset:
    """Return the result of `collect_stream_statistics`, for frames on a lossy link."""
    # The pitch predictor's target includes the codewords, so that the leak does not accumulate.
    is_pitch, quantized = stream == Stream.PITCH, transmission.streams[stream]
    dataset = collect_stream_statistics(model, quantized, cell_sums, reinitialize=is_pitch)
    dataset["bits"] = transmission.bits[stream]
    dataset["is_segment_start"] = np.arange(len(quantized.indices)) % transmission.block_count == 0
    if is_pitch:
        dataset["targets"] -= pitch_leak * dataset["inputs"][:, model.shape.size - 1, None]
    else:
        _add_recovery_examples(model, dataset, transmission)
    return dataset


def _collect_statistics(
    task: CodingTask, codebook: Codebook, scope: TrainingScope, pitch_leak: float
) -> Statistics:
    """Send `task` as frames, and return the statistics of the base layer and the enhancer."""
    quantizer = codebook.get_variable_rate_quantizer()
    models = {stream: quantizer.streams[stream].model for stream in scope.streams}
    cell_sums = {stream: allocate_cell_sums(model) for stream, model in models.items()}
    chunks = split_chunks(task, scope.bitrate_range, use_packets=False)
    results = []
    for transmission in transmit_chunks(chunks, codebook, task.seed):
        datasets = [
            _collect_stream_dataset(model, transmission, stream, cell_sums[stream], pitch_leak)
            for stream, model in models.items()
        ]
        results.append([_build_causal_dataset(transmission), *datasets])
    statistics = Statistics({}, {}, np.zeros((len(Stream), 2)))
    if results:
        statistics.networks["refiner"], *datasets = concatenate_by_position(results)
        for stream, dataset in zip(models, datasets, strict=True):
            statistics.distortion_sums[stream] = dataset.pop("distortion_sums").sum(axis=0)
            statistics.streams[stream] = dataset, cell_sums[stream]
    return statistics
