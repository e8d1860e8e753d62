"""The conversion of a trained codebook's tables to the starting point for another config."""

from dataclasses import replace

import numpy as np

from vqspeech.codebook import Codebook, resolve_codebook
from vqspeech.config import Config
from vqspeech.errors import VQSpeechError
from vqspeech.payload.entropy_model import LAG_COUNT, get_alphabet_sizes, get_token_offsets
from vqspeech.payload.transform import get_envelope_shape
from vqspeech.quantization.stream import StreamQuantizer

# The keys that size the base layer's tables and the parameter enhancer.
_BASE_LAYER_KEYS = (
    *("fixed_rate", "prediction", "bands", "order", "block_frames", "size", "stages"),
    *("prior_width", "context_rank", "refiner_width"),
)


def load_initial_codebook(config: Config) -> Codebook:
    """Return the tables of the codebook `config.networks_from`, as a codebook of `config`.

    Its enhancement layer and its post-filter network are kept if they have the sizes of `config`.
    """
    source = resolve_codebook(config.networks_from, config.sample_rate)
    for key in _BASE_LAYER_KEYS:
        if (expected := getattr(source.config, key)) != (actual := getattr(config, key)):
            raise VQSpeechError(
                f"the tables of {config.networks_from} need {key} = {expected}, not {actual}: "
                "change that key, or remove networks_from"
            )
    quantizer, postfilter_network = source.get_variable_rate_quantizer(), source.postfilter_network
    layer = quantizer.enhancement
    if not inherits_enhancement_layer(config):
        config, layer, postfilter_network = config.drop_enhancement_layer(), None, None
    elif source.config.corrector_width != config.corrector_width:
        config, postfilter_network = replace(config, corrector_width=0), None
    else:
        config = replace(config, corrector_channels=source.config.corrector_channels)
    if layer:
        streams = (_convert_enhancement_stream(stream, config) for stream in layer.streams)
        layer = replace(layer, streams=tuple(streams))
    model = replace(quantizer.envelope.model, shape=get_envelope_shape(config))
    envelope = replace(quantizer.envelope, model=model)
    quantizer = replace(quantizer, config=config, envelope=envelope, enhancement=layer)
    return Codebook.from_quantizer(quantizer, source.parameter_enhancer, (), postfilter_network)


def inherits_enhancement_layer(config: Config) -> bool:
    """Return whether `config.networks_from` has an enhancement layer that fits `config`."""
    if not (config.networks_from and config.detail_bands):
        return False
    source = resolve_codebook(config.networks_from, config.sample_rate)
    return source.config.detail_bands == config.detail_bands


def _convert_enhancement_stream(stream: StreamQuantizer, config: Config) -> StreamQuantizer:
    """Return `stream` with at most `config.detail_stages` stages, in the precision of `config`."""
    model, sizes = stream.model, stream.model.stage_sizes[: config.detail_stages]
    old_offsets, offsets = get_token_offsets(model.stage_sizes), get_token_offsets(sizes)
    # The codeword tokens are followed by one token for each stage count.
    tokens = np.r_[: offsets[-2], old_offsets[-2] : old_offsets[-2] + len(sizes) + 1]
    entropy_model, symbol_count = model.entropy_model, sum(get_alphabet_sizes(sizes))
    *lags, conditioning = np.split(
        entropy_model.features, old_offsets[-1] * np.arange(1, LAG_COUNT + 1)
    )
    entropy_model = replace(
        entropy_model,
        features=np.concatenate([*(features[tokens] for features in lags), conditioning]),
        outcomes=entropy_model.outcomes[:symbol_count],
        biases=entropy_model.biases[:symbol_count],
    )
    model = replace(
        model, stage_sizes=sizes, entropy_model=entropy_model, is_compact=config.compact_detail
    )
    return replace(stream, model=model.replace_codewords(model.codewords[: int(sizes.sum())]))
