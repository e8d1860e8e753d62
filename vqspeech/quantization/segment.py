"""The quantization of one segment's features to a payload, at a fixed or a variable rate."""

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer, convert_to_feature_buffer
from vqspeech.arrays import Float32, Float32_1D, UInt8_1D
from vqspeech.dsp.parameters import Features
from vqspeech.kernels import inline, kernel
from vqspeech.payload.coding import get_min_payload_bytes, write_payload
from vqspeech.payload.tables import PayloadTables
from vqspeech.quantization.fixed_rate_search import select_fixed_rate_symbols
from vqspeech.quantization.layers import MAX_ATTEMPTS, load_segment, quantize_layers
from vqspeech.quantization.protocol import Quantizer
from vqspeech.quantization.tables import (
    QuantizerTables,
    QuantizerWorkspace,
    create_quantizer_workspace,
)

# The result of `encode_segment` if no payload fits.
NO_FIT = -1


@inline
def _is_silent(features: FeatureBuffer, start: int, end: int) -> bool:
    level_bits = 0
    for level in features.levels[start:end]:
        level_bits |= level
    return level_bits == 0


@inline
def allows_enhancement(tables: QuantizerTables, frame_count: int, byte_count: int) -> bool:
    """Return whether a budget of `byte_count` for `frame_count` may use the enhancement layer."""
    return 8 * byte_count >= tables.min_enhancement_bitrate * frame_count * tables.frame_seconds


@kernel
def encode_segment(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    frame_count: int,
    use_waveform: bool,
    quality: float,
    importance: Float32_1D,
    payload: UInt8_1D,
) -> int:
    """Quantize `frame_count` rows of `features` to `payload`, and return its size or `NO_FIT`.

    The length of `payload` is the byte budget. With a nonzero `quality`, the payload is only as
    large as that quality needs. `importance` [frames] scales each frame's distortion, unless it is
    empty. A fixed-rate codebook ignores both. With `use_waveform`, `symbols.has_waveform` may be
    set. The caller must then append that layer with `workspace.coder`.
    """
    end, symbols = first_frame + frame_count, workspace.symbols
    symbols.has_waveform = False
    nearest_tables, nearest_workspace = tables.fixed_rate, workspace.fixed_rate
    if nearest_tables is not None and nearest_workspace is not None:
        if get_min_payload_bytes(payload_tables, frame_count) > len(payload):
            return NO_FIT
        symbols.block_count = frame_count
        select_fixed_rate_symbols(nearest_tables, nearest_workspace, features, first_frame, symbols)
        return write_payload(payload_tables, symbols, workspace.payload, payload)
    if _is_silent(features, first_frame, end):
        return 0
    if not len(payload):
        return NO_FIT
    load_segment(tables, payload_tables, workspace, features, first_frame, frame_count, importance)
    spectra, size = features.stft_spectra[first_frame:end], len(payload) + 1
    if not allows_enhancement(tables, frame_count, len(payload)):
        spectra = spectra[:0]
    if quality:
        size = quantize_layers(
            tables, payload_tables, workspace, spectra, use_waveform, quality, 1, payload
        )
    # If the budget cannot hold the upper layers, the second pass leaves them out.
    while size > len(payload):
        size = quantize_layers(
            tables, payload_tables, workspace, spectra, use_waveform, 0, MAX_ATTEMPTS, payload
        )
        if size > len(payload) and not (symbols.enhancement_class or symbols.has_waveform):
            return NO_FIT
        spectra, use_waveform = spectra[:0], False
    return size


def encode_features(
    quantizer: Quantizer,
    features: Features,
    max_bytes: int,
    quality: float | None,
    importance: Float32 | None,
) -> bytes | None:
    """Run `encode_segment` with a new workspace, as `Quantizer.encode` documents."""
    payload = np.empty(max(max_bytes, 0), np.uint8)
    size = encode_segment(
        quantizer.tables,
        quantizer.model.tables,
        create_quantizer_workspace(quantizer, len(features) // quantizer.config.block_frames),
        convert_to_feature_buffer(features),
        0,
        len(features),
        False,
        quality or 0,
        np.ascontiguousarray(() if importance is None else importance, np.float32),
        payload,
    )
    return None if size == NO_FIT else payload[:size].tobytes()
