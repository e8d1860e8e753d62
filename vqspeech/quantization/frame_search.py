"""The quantizer of bare frames, which searches several candidates and keeps the best.

Over so few blocks, one pass of the rate control leaves a tenth of the bits unused or misallocated.
At a constant size the candidates differ in the bits that they reserve for the pitch. At a variable
size they differ in their size, and the cost is distortion + λ × bits.
"""

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Float32_2D, UInt8_1D
from vqspeech.dsp.parameters import BASE_STREAM_COUNT
from vqspeech.dsp.spectral_gain import convert_to_level
from vqspeech.entropy.range_coder import count_coded_bits, finish_encoding, start_encoding
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.mce.search import SENTINEL_SCORE
from vqspeech.payload.frames import allocate_predictor_states
from vqspeech.payload.side_info import set_frame_side_info, set_frame_size
from vqspeech.payload.symbols import Field, Stream, fill_values
from vqspeech.payload.tables import PayloadTables
from vqspeech.quantization.beam_search import UNLIMITED_BITS, SearchSettings, search_stream
from vqspeech.quantization.layers import compute_base_targets, search_symbols, write_field
from vqspeech.quantization.mode_decision import detect_voiced_runs
from vqspeech.quantization.rate_control import (
    column_to_lambda,
    compute_block_complexity,
    compute_log_complexity,
    find_lambda_column,
    predict_bits,
    predict_remaining_bits,
)
from vqspeech.quantization.tables import QuantizerTables, QuantizerWorkspace

# Pitch tracking and the detection of sustained vowels also use this many blocks before a frame.
FRAME_LOOK_BACK_BLOCKS = 4
# Beams as in `bit_allocation.py`. A realtime codebook's narrower one saves a sixth of the encoder's
# time, and costs at most 0.002 in ESTOI.
_ENVELOPE_BEAM, _REALTIME_ENVELOPE_BEAM, _PITCH_BEAM = (8, 4), (5, 3), (4, 4)
# The weight of the pitch's distortion relative to the envelope's. A higher one raises PESQ and
# lowers intelligibility, of which realtime frames have more to spare.
_PITCH_WEIGHT, _REALTIME_PITCH_WEIGHT = 15.0, 45.0
# The last 10 ms of a realtime frame have this weight, since the next frame is predicted from them.
_LAST_FRAME_WEIGHT = 1.4
# At a constant size: the envelope's typical fraction of the bits, the step between the pitch bits
# of candidates for one block, and the most candidates.
_ENVELOPE_FRACTION, _PITCH_STEP_BITS, _MAX_CANDIDATES = 0.8, 4.0, 3
# At a variable size: the first candidate's envelope bits relative to the rate model's, the typical
# value of −d log(distortion) / d log(size), and the most steps in size from that candidate.
_INITIAL_BITS_RATIO, _DISTORTION_ELASTICITY, _MAX_SIZE_STEPS = 1.12, 0.6, 5
# If no candidate fits, the envelope is given these fractions of the bits in turn.
_FALLBACK_FRACTIONS = (0.5, 0.0)


class FrameSearch(Struct):
    """The predictor states at the start of a frame, and the buffers of its search.

    Attributes:
        predictor_states: those of the decoder, as `reconstruct_frame` advances them.
        settings: of the envelope and the pitch.
        candidate: the bytes of the latest candidate.
        rd_lambda: the cost of a bit at a variable size, or 0 at a constant size.
        min_cost, size: those of the best candidate so far.
    """

    predictor_states: Float32_2D
    settings: tuple[SearchSettings, ...]
    candidate: UInt8_1D
    rd_lambda: float = 0.0
    min_cost: float = 0.0
    size: int = 0


def create_frame_search(
    workspace: QuantizerWorkspace, max_bytes: int, *, is_realtime: bool
) -> FrameSearch:
    """Return the initial state for frames of up to `max_bytes`."""
    envelope_beam = _REALTIME_ENVELOPE_BEAM if is_realtime else _ENVELOPE_BEAM
    settings = (
        SearchSettings(beam_width=width, max_survivors=survivor_count, keep_state=True)
        for width, survivor_count in (envelope_beam, _PITCH_BEAM)
    )
    states = allocate_predictor_states(workspace.payload)
    return FrameSearch(states, tuple(settings), np.zeros(max_bytes, np.uint8))


@kernel
def load_frame(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    features: FeatureBuffer,
    first_row: int,
    block_count: int,
    level: int,
) -> None:
    """Set the side information and the targets of `block_count` blocks from `first_row`."""
    look_back_blocks = min(first_row // tables.block_frames, FRAME_LOOK_BACK_BLOCKS)
    is_voiced = workspace.modes.block_mask[: look_back_blocks + block_count]
    look_back_row = first_row - look_back_blocks * tables.block_frames
    detect_voiced_runs(tables.modes, features, look_back_row, is_voiced)
    low_shelf = features.low_cuts[first_row]
    set_frame_side_info(workspace.symbols, block_count, level, is_voiced[-1], low_shelf)
    spectra = workspace.streams[Stream.ENVELOPE.value].values[: block_count * tables.block_frames]
    copy_array(spectra, features.log_spectra[first_row : first_row + len(spectra)])
    for row in range(len(spectra)):
        old_level = features.levels[first_row + row] if level else 0
        convert_to_level(spectra[row], old_level, level, tables.targets.power)
    compute_base_targets(tables, payload_tables, workspace, features, first_row, spectra)
    for stream in range(BASE_STREAM_COUNT if payload_tables.is_realtime else 0):
        workspace.streams[stream].weights[len(spectra) - 1] *= _LAST_FRAME_WEIGHT


@kernel
def _plan_rates(tables: QuantizerTables, workspace: QuantizerWorkspace, states: Float32_2D) -> None:
    """Predict each stream's bits, with its first block measured against its predictor's state."""
    block_frames, block_count = tables.block_frames, workspace.symbols.block_count
    for stream in range(BASE_STREAM_COUNT):
        search = workspace.streams[stream]
        values, complexity = search.values[: block_count * block_frames], search.log_complexity
        compute_log_complexity(values, search.weights, complexity[:block_count])
        previous = states[stream, (block_frames - 1) * values.shape[1] :]
        complexity[0] = compute_block_complexity(
            values, search.weights[:block_frames], previous, True
        )
        rate_model = tables.streams[stream].rate_model
        predict_remaining_bits(complexity[:block_count], rate_model, search.remaining_bits)


@inline
def _get_pitch_weight(payload_tables: PayloadTables) -> float:
    return _REALTIME_PITCH_WEIGHT if payload_tables.is_realtime else _PITCH_WEIGHT


@inline
def _prepare_search(
    workspace: QuantizerWorkspace, search: FrameSearch, stream: int, budget: float, rd_lambda: float
) -> SearchSettings:
    """Return the settings for a search of `stream`, which starts from its predictor's state."""
    settings, state = search.settings[stream], workspace.streams[stream].states[0, 0]
    settings.budget, settings.rd_lambda = budget, rd_lambda
    clear_array(state)
    copy_array(state, search.predictor_states[stream, : len(state)])
    return settings


@kernel
def _estimate_pitch_bits(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    search: FrameSearch,
    rd_lambda: float,
) -> float:
    """Return the pitch's bits at the envelope's `rd_lambda`, without the envelope's tokens."""
    symbols, stream = workspace.symbols, Stream.PITCH.value
    conditioning = symbols.conditioning[: symbols.block_count]
    for features in conditioning:
        fill_values(features, -1)
        features[0] = symbols.rate_class
    pitch_lambda = rd_lambda / _get_pitch_weight(payload_tables)
    settings = _prepare_search(workspace, search, stream, UNLIMITED_BITS, pitch_lambda)
    pitch, indices = workspace.streams[stream], symbols.indices[stream, : symbols.block_count]
    search_stream(
        tables.streams[stream],
        payload_tables.streams[stream],
        settings,
        pitch,
        conditioning,
        indices,
    )
    bits = 0.0
    for block in range(symbols.block_count):
        bits += pitch.block_bits[block]
    return bits


@kernel
def _search_candidate(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    search: FrameSearch,
    pitch_bits: float,
    frame: UInt8_1D,
) -> bool:
    """Search a frame of `len(frame)` bytes, and write it if it is the best so far. Return whether.

    The envelope leaves at least `pitch_bits`, and the pitch takes all that it leaves.
    """
    coder, data, bits = workspace.coder, search.candidate[: len(frame)], 8.0 * len(frame)
    set_frame_size(workspace.symbols, len(frame), payload_tables.is_realtime)
    start_encoding(coder)
    write_field(payload_tables, workspace, Field.SIDE_INFO, data)
    cost = search.rd_lambda * bits
    for stream in range(BASE_STREAM_COUNT):
        is_pitch = stream == Stream.PITCH
        budget = bits - count_coded_bits(coder) - (0 if is_pitch else pitch_bits)
        settings = _prepare_search(workspace, search, stream, budget, 0.0)
        distortion = search_symbols(tables, payload_tables, workspace, stream, settings)
        cost += distortion * (_get_pitch_weight(payload_tables) if is_pitch else 1.0)
        if not cost < search.min_cost:
            return False
        write_field(payload_tables, workspace, Field.ENVELOPE.value + stream, data)
    size = finish_encoding(coder, data)
    if size > len(frame):
        return False
    copy_array(frame, data[:size])
    clear_array(frame[size:])
    search.min_cost, search.size = cost, len(frame)
    return True


@kernel
def _search_constant_size(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    search: FrameSearch,
    frame: UInt8_1D,
) -> None:
    """Search the pitch's estimated bits, then one step more, and then the better direction."""
    predicted_bits = workspace.streams[Stream.ENVELOPE.value].remaining_bits[0]
    column = find_lambda_column(predicted_bits, _ENVELOPE_FRACTION * 8 * len(frame))
    set_frame_size(workspace.symbols, len(frame), payload_tables.is_realtime)
    rd_lambda = column_to_lambda(column)
    best_bits = _estimate_pitch_bits(tables, payload_tables, workspace, search, rd_lambda)
    step = _PITCH_STEP_BITS * workspace.symbols.block_count**0.5
    for attempt in range(_MAX_CANDIDATES):
        pitch_bits = max(best_bits + step, 0.0) if attempt else best_bits
        if _search_candidate(tables, payload_tables, workspace, search, pitch_bits, frame):
            best_bits = pitch_bits
        elif attempt:
            step = -step


@kernel
def _search_variable_size(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    search: FrameSearch,
    frame: UInt8_1D,
) -> None:
    """Search the size that the rate model predicts, and step from it while the cost falls."""
    symbols, rd_lambda = workspace.symbols, search.rd_lambda
    envelope, pitch = (
        workspace.streams[Stream.ENVELOPE.value],
        workspace.streams[Stream.PITCH.value],
    )
    bits = _INITIAL_BITS_RATIO * predict_bits(envelope.remaining_bits[0], rd_lambda)
    set_frame_size(symbols, int(bits / 8) + 1, payload_tables.is_realtime)
    pitch_bits = _estimate_pitch_bits(tables, payload_tables, workspace, search, rd_lambda)
    # If the estimate was too low for a jump, the pitch's distortion is worth another byte.
    max_distortion = pitch.distortion + 8 * rd_lambda / _get_pitch_weight(payload_tables)
    for _ in range(_MAX_CANDIDATES):
        size = min(int((bits + pitch_bits) / 8) + 1 + symbols.has_level, len(frame))
        _search_candidate(tables, payload_tables, workspace, search, pitch_bits, frame[:size])
        if pitch.distortion <= max_distortion:
            break
        pitch_bits += 8
    step, rate_cost = (symbols.block_count + 1) // 2, rd_lambda * 8 * size
    if _DISTORTION_ELASTICITY * (search.min_cost - rate_cost) < rate_cost:
        step = -step
    for _ in range(_MAX_SIZE_STEPS):
        size += step
        if not 1 <= size <= len(frame):
            return
        if not _search_candidate(
            tables, payload_tables, workspace, search, pitch_bits, frame[:size]
        ):
            return


@kernel
def search_frame(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    search: FrameSearch,
    frame: UInt8_1D,
) -> int:
    """Write the frame of `load_frame`, and return its size: `len(frame)` unless there is a λ.

    A frame of zeros is silence. That is the result at level 0, and if no candidate fits.
    """
    search.min_cost, search.size = SENTINEL_SCORE, 1 if search.rd_lambda else len(frame)
    clear_array(frame)
    if not workspace.symbols.levels[0]:
        return search.size
    _plan_rates(tables, workspace, search.predictor_states)
    if search.rd_lambda:
        _search_variable_size(tables, payload_tables, workspace, search, frame)
    else:
        _search_constant_size(tables, payload_tables, workspace, search, frame)
    for fraction in _FALLBACK_FRACTIONS:
        if search.min_cost == SENTINEL_SCORE:
            pitch_bits = (1 - fraction) * 8 * len(frame)
            _search_candidate(tables, payload_tables, workspace, search, pitch_bits, frame)
    return search.size
