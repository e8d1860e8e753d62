"""The workers' half of training without prediction: the targets and examples of each chunk."""

from collections.abc import Callable, Iterator

import numpy as np

from vqspeech.analysis.frontend import analyse_segment
from vqspeech.codebook import Codebook
from vqspeech.config import Config
from vqspeech.dsp.parameters import DecodedParameters, EncoderFeatures
from vqspeech.quantization.enhancement import (
    compute_enhancement_targets,
)
from vqspeech.quantization.memoryless import (
    compute_base_targets,
    convert_to_nominal_level,
    create_side_info,
    normalize_level,
    quantize_base_layer,
)
from vqspeech.quantization.targets import Target, compute_loudness_weights
from vqspeech.synthesis.enhancer import ENHANCER_CONTEXT_BLOCKS
from vqspeech.training.augmentation import augment_speech
from vqspeech.training.sampling import Task, read_selection
from vqspeech.training.statistics import (
    Dataset,
    build_enhancement_predictor_dataset,
    build_enhancer_dataset,
    concatenate_by_position,
)

# The networks see each chunk at this many depths, which shares the cost of its analysis.
_DEPTHS_PER_CHUNK = 2
# Parts of a long recording are quieter than its level. This is their mean attenuation.
_MEAN_ATTENUATION_DB = 1.5

Collector = Callable[[EncoderFeatures, np.random.Generator], Iterator[list[Dataset]]]


def run_collector(task: Task, collect: Collector, config: Config, augment: bool) -> list[Dataset]:
    """Analyse each chunk of `task` as `tokenize` would, and concatenate what `collect` yields."""
    generator, sample_rate = np.random.default_rng(task.seed), config.sample_rate
    results: list[list[Dataset]] = []
    for selection in task.selections:
        for chunk in read_selection(selection, sample_rate):
            gain_db = 0.0
            if augment:
                chunk = augment_speech(chunk, sample_rate, generator, speed_only=not config.augment)
                gain_db = _MEAN_ATTENUATION_DB - generator.exponential(_MEAN_ATTENUATION_DB)
            samples, _ = normalize_level(chunk, sample_rate)
            features = analyse_segment(
                samples,
                0,
                len(samples),
                config,
                band_voicing=True,
                stft_spectra=config.detail_bands > 0,
            )
            results += collect(convert_to_nominal_level(features, gain_db), generator)
    return concatenate_by_position(results)


def _convert_to_dataset(target: Target, dtype: type[np.floating] = np.float16) -> Dataset:
    """Return the blocks of `target` that have a weight."""
    is_weighted = target.weights.any(axis=1)
    values, weights = target.values[is_weighted], target.weights[is_weighted]
    return {"values": values.astype(dtype), "weights": weights}


def collect_base_targets(
    features: EncoderFeatures, _: np.random.Generator
) -> Iterator[list[Dataset]]:
    envelope, pitch = compute_base_targets(features)
    yield [_convert_to_dataset(envelope), _convert_to_dataset(pitch, np.float32)]


def _decode_base_layer(
    features: EncoderFeatures, codebook: Codebook, stage_counts: list[int]
) -> Iterator[DecodedParameters]:
    """Yield the base layer that `features` decode to with each of the envelope's `stage_counts`."""
    model = codebook.get_variable_rate_quantizer().model
    envelope, pitch = quantize_base_layer(features, model, max(stage_counts))
    for count in stage_counts:
        yield model.reconstruct_base_layer(create_side_info(len(pitch)), envelope[:, :count], pitch)


def collect_network_examples(
    features: EncoderFeatures, generator: np.random.Generator, codebook: Codebook
) -> Iterator[list[Dataset]]:
    """Yield the examples of the parameter enhancer, then of any enhancement predictor."""
    config = codebook.config
    # The full depth is drawn twice as often, since the enhancement layer also uses it.
    depths = generator.choice([*range(1, config.stages + 1), config.stages], _DEPTHS_PER_CHUNK)
    for index, blocks in enumerate(_decode_base_layer(features, codebook, depths.tolist())):
        padded = blocks[np.pad(np.arange(len(blocks)), ENHANCER_CONTEXT_BLOCKS, "edge")]
        bitrate = depths[index] * np.log2(config.size) / config.block_seconds
        datasets = [build_enhancer_dataset(features, padded, bitrate)]
        if config.detail_bands:
            # Each frame is used at one depth, which bounds the memory.
            frames = slice(index, None, _DEPTHS_PER_CHUNK)
            datasets.append(build_enhancement_predictor_dataset(features, blocks, config, frames))
        yield datasets


def collect_enhancement_targets(
    features: EncoderFeatures, _: np.random.Generator, codebook: Codebook
) -> Iterator[list[Dataset]]:
    layer = codebook.get_variable_rate_quantizer().enhancement
    assert layer is not None
    (blocks,) = _decode_base_layer(features, codebook, [codebook.config.stages])
    weights = compute_loudness_weights(features)
    targets = compute_enhancement_targets(features, blocks, layer.predictor, weights)
    yield list(map(_convert_to_dataset, targets))
