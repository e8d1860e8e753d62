"""Conversion of samples to tokens, either at a bit rate or with a fixed number of stages."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Unpack

import numpy as np

from vqspeech.analysis.frontend import compute_features
from vqspeech.arrays import Array, Float32, Int32
from vqspeech.audio import check_sample_rate, convert_to_mono, resample
from vqspeech.codebook import Codebook
from vqspeech.codec import encode, read_segments
from vqspeech.codec.encoder import SegmentEncoder
from vqspeech.codec.input_conversion import split_into_chunks
from vqspeech.codec.options import EncoderOptions, EncoderSettings
from vqspeech.core.layout import SegmentLayout
from vqspeech.core.segment_encoder import SegmentInput
from vqspeech.dsp.parameters import EncoderFeatures
from vqspeech.errors import VQSpeechError
from vqspeech.payload.entropy_model import (
    LAG_COUNT,
    EntropyModel,
    get_alphabet_sizes,
    get_token_offsets,
)
from vqspeech.payload.side_info import SideInfo
from vqspeech.quantization import memoryless
from vqspeech.quantization.enhancement import compute_enhancement_targets
from vqspeech.quantization.mode_decision import select_levels_and_modes
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.quantization.targets import Target, compute_loudness_weights, compute_targets
from vqspeech.study.token_format import get_code_fields, pad_to_one_stage
from vqspeech.study.tokens import (
    STREAM_FIELDS,
    Tokens,
    create_segment_tokens,
    get_alphabet_sizes_by_field,
    read_segment_tokens,
)
from vqspeech.utils.threads import map_ordered
from vqspeech.utils.validation import check_integer

_BEAM_WIDTH = 4
# The Lagrange multiplier is negligible, so the search minimizes distortion alone.
_RD_LAMBDA = 1e-6
_ENVELOPE_STAGES_PER_PITCH_STAGE = 4


def tokenize(
    samples: Array,
    sample_rate: int,
    *,
    depth: int | Sequence[int] | None = None,
    max_bytes: int | None = None,
    **options: Unpack[EncoderOptions],
) -> Tokens:
    """Return the symbols that `encode` would write for the same arguments.

    Tokens have no waveform layer. At a bit rate where `encode` would use it, the other layers get
    its bits, up to 4800 bit/s in total.

    With `depth` in place of a bit rate, every block has the same number of stages, so no index is
    −1. `depth` is the envelope's stage count, or a list of the stage counts of the envelope, the
    pitch and any enhancement streams.

    For a codebook without prediction, a number is the total of all streams' stages, and the default
    is every stage. Its indices then hardly depend on the recording's gain.

        tokens = tokenize(samples, 16000, bitrate=600)
        sequence = tokenize(samples, 16000, depth=4).to_array()
    """
    sample_rate = check_sample_rate(sample_rate)
    settings = EncoderSettings.from_options(options, sample_rate)
    codebook, config = settings.codebook, settings.codebook.config
    rate_names = [
        name
        for name, value in {"max_bytes": max_bytes, **options}.items()
        if value is not None and name not in ("codebook", "denoise", "channel", "threads")
    ]
    if depth is None and not rate_names and not config.prediction:
        depth = check_code_depth(None, codebook)
    if depth is None:
        options["codebook"] = parametric = _remove_waveform_model(codebook)
        data = encode(samples, sample_rate, max_bytes=max_bytes, **options)
        segments = read_segments(data, parametric)[1]
        sample_count = sum(segment.sample_count for segment in segments)
        parts = map_ordered(partial(read_segment_tokens, codebook), segments, settings.threads)
    else:
        if rate_names:
            raise VQSpeechError(
                f"depth cannot be combined with {rate_names[0]}: give one or the other"
            )
        stage_counts = _resolve_stage_counts(depth, codebook)
        mono = resample(convert_to_mono(samples, settings.channel), sample_rate, config.sample_rate)
        sample_count = len(mono)
        # An empty recording is analysed as one sample, so that its arrays have the right columns.
        mono = mono if sample_count else np.zeros(1, np.float32)
        parts = _tokenize_segments(mono, replace(settings, channel=None), stage_counts)
    tokens = Tokens.join(list(parts))[: config.count_blocks(sample_count)]
    return replace(tokens, padding=-sample_count % config.block_samples)


@lru_cache(maxsize=2)
def _remove_waveform_model(codebook: Codebook) -> Codebook:
    """Return a codebook with the same symbols, whose encoder never selects the waveform layer."""
    return replace(codebook, waveform_model=None) if codebook.waveform_model else codebook


def check_code_depth(depth: object, codebook: Codebook) -> int:
    """Return the row count of `codebook`'s codes at `depth`, which is all of them if it is None."""
    max_depth = len(get_code_fields(codebook))
    return max_depth if depth is None else check_integer("`depth=`", depth, 1, max_depth)


def _resolve_stage_counts(depth: int | Sequence[int], codebook: Codebook) -> list[int]:
    """Validate `depth`, and return a stage count for each parameter stream of `codebook`."""
    if codebook.config.fixed_rate:
        raise VQSpeechError("a fixed-rate codebook's tokens have one depth already: omit depth")
    depth = depth.tolist() if isinstance(depth, np.ndarray) else depth
    if not (codebook.config.prediction or isinstance(depth, list | tuple)):
        fields = get_code_fields(codebook)[: check_code_depth(depth, codebook)]
        return [fields.count(name) for name in STREAM_FIELDS[: len(codebook.rate_models)]]
    max_counts = {name: len(sizes) for name, sizes in get_alphabet_sizes_by_field(codebook).items()}
    names = [name for name in STREAM_FIELDS if max_counts[name]]
    requested = list(depth) if isinstance(depth, list | tuple) else [depth]
    if not 1 <= len(requested) <= len(names):
        raise VQSpeechError(f"depth must be a number, or list the stages of {', '.join(names)}")
    counts = [
        check_integer(f"the depth of the {name}", value, int(name == "envelope"), max_counts[name])
        for name, value in zip(names, requested, strict=False)
    ]
    if len(counts) == 1:
        counts.append(min(1 + counts[0] // _ENVELOPE_STAGES_PER_PITCH_STAGE, max_counts["pitch"]))
    return counts + [0] * (len(names) - len(counts))


def _tokenize_segments(
    samples: Float32, settings: EncoderSettings, stage_counts: list[int]
) -> Iterator[Tokens]:
    """Yield the tokens of each segment of mono `samples` at the codebook's sample rate."""
    config = settings.codebook.config
    layout = SegmentLayout(config.segment_blocks * config.block_samples)
    encoder = SegmentEncoder(settings, config.sample_rate, layout)
    model = settings.codebook.get_variable_rate_quantizer().model
    if not config.prediction:
        samples, level = memoryless.normalize_level(samples, config.sample_rate)
    analyse = partial(compute_features, config=config, stft_spectra=config.detail_bands > 0)

    def tokenize_segment(segment_input: SegmentInput) -> Tokens:
        signal = segment_input.signal
        if config.prediction:
            return _quantize_features(analyse(signal), settings.codebook, stage_counts)
        # Codes have no side information from which the decoder could restore a low shelf.
        signal.low_cut = 0
        features = memoryless.convert_to_nominal_level(analyse(signal))
        indices = memoryless.quantize_layers(features, model, stage_counts)
        streams = dict(zip(STREAM_FIELDS, indices, strict=False))
        return create_segment_tokens(settings.codebook, starts=1, levels=level, **streams)

    inputs = chain.from_iterable(encoder.split_stream(split_into_chunks(samples)))
    return map_ordered(tokenize_segment, inputs, settings.threads)


def _quantize_features(
    features: EncoderFeatures, codebook: Codebook, stage_counts: list[int]
) -> Tokens:
    """Return one segment's minimum-distortion tokens with exactly `stage_counts` stages."""
    quantizer = codebook.get_variable_rate_quantizer()
    low_cut = int(features.low_cuts[0])
    side_info = SideInfo(*select_levels_and_modes(features), low_cut, rate_class=0)

    def search_stream(stream_index: int, target: Target) -> Int32:
        if not (stage_count := stage_counts[stream_index]):
            return np.zeros((len(target.values), 0), np.int32)
        stream = _create_truncated_quantizer(codebook, stream_index, stage_count)
        return stream.search_at_lambda(target, _RD_LAMBDA, _BEAM_WIDTH, use_all_stages=True)

    indices = [search_stream(*each) for each in enumerate(compute_targets(features))]
    if quantizer.enhancement and any(stage_counts[len(indices) :]):
        base = quantizer.model.reconstruct_base_layer(side_info, *map(pad_to_one_stage, indices))
        residuals = compute_enhancement_targets(
            features, base, quantizer.enhancement.predictor, compute_loudness_weights(features)
        )
        indices += [search_stream(*each) for each in enumerate(residuals, len(indices))]
    return create_segment_tokens(
        codebook,
        levels=side_info.levels,
        marks=side_info.voicing_modes,
        low_cuts=low_cut,
        **dict(zip(STREAM_FIELDS, indices, strict=False)),
    )


@lru_cache(maxsize=8)
def _create_truncated_quantizer(
    codebook: Codebook, stream_index: int, stage_count: int
) -> StreamQuantizer:
    """Return a quantizer for a stream's first `stage_count` stages, with uniform code lengths."""
    stream = codebook.get_variable_rate_quantizer().streams[stream_index]
    sizes = stream.model.stage_sizes[:stage_count]
    biases = np.zeros(sum(get_alphabet_sizes(sizes)), np.int16)
    embeddings = np.zeros((LAG_COUNT * get_token_offsets(sizes)[-1], 1), np.int8)
    model = replace(
        stream.model,
        stage_sizes=sizes,
        codewords=stream.model.codewords[: sizes.sum()],
        entropy_model=EntropyModel(embeddings, np.zeros((len(biases), 1), np.int8), biases),
    )
    return replace(stream, model=model)
