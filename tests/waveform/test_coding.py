import numpy as np
import pytest

from vqspeech.kernels.fingerprint import list_dependencies
from vqspeech.waveform.buffers import WaveformWorkspace
from vqspeech.waveform.coding import advance_state, dequantize_magnitude, read_waveform
from vqspeech.waveform.pitch_prediction import prepare_pitch_predictor
from vqspeech.waveform.planes import MARGIN_BINS, CoderPlane
from vqspeech.waveform.trellis import Trellis, search_band

INTEGER_KERNELS = {"code_header", "code_step_change", "_code_escape"}


def get_traced(search, plane):
    return search.trace[:, plane, MARGIN_BINS:-MARGIN_BINS]


def create_signal(name, length):
    generator, time = np.random.default_rng(0), np.arange(length)
    signals = {
        "noise": generator.standard_normal(length),
        "tone": np.sin(2.5 * time),
        "square": np.sign(np.sin(0.05 * time)),
        "clicks": 1.0 * (time % 1500 == 700),
        "silence": np.zeros(length),
    }
    return signals[name].astype(np.float32)


@pytest.mark.parametrize("byte_count", [150, 600, 6000])
def test_decoder_reproduces_the_encoders_coefficients_and_the_budget_is_filled(segment, byte_count):
    payload, search = segment.encode(byte_count)
    layer = segment.decode(payload)
    assert 0.9 * byte_count <= len(payload) <= byte_count
    assert layer.is_coded.all()
    np.testing.assert_array_equal(layer.coefficients, get_traced(search, CoderPlane.COEFFICIENT))


def test_signal_to_noise_ratio_rises_with_the_budget(segment):
    ratios_db = []
    for byte_count in (300, 1200, 4800):
        payload, search = segment.encode(byte_count)
        errors = segment.decode(payload).coefficients - search.coefficients
        ratios_db.append(10 * np.log10(np.sum(search.coefficients**2) / np.sum(errors**2)))
    assert (np.diff(ratios_db, prepend=0) > 3).all()


def test_step_index_is_constant_if_the_budget_allows(segment):
    payload, _ = segment.encode(8000, step_index=64)
    assert (segment.decode(payload).step_indices == 64).all()
    shorter, _ = segment.encode(len(payload) // 2, step_index=64)
    assert segment.decode(shorter).step_indices.mean() > 66


@pytest.mark.parametrize("name", ["noise", "tone", "square", "clicks", "silence"])
def test_error_is_a_few_steps_for_a_signal_that_the_base_layer_does_not_describe(segment, name):
    segment = segment._replace(samples=create_signal(name, len(segment.samples)))
    payload, search = segment.encode(100_000, step_index=64)
    errors = segment.decode(payload).coefficients - search.coefficients
    assert np.abs(errors / get_traced(search, CoderPlane.STEP)).max() < 4


def test_small_budgets_are_never_exceeded(segment):
    assert segment.encode(1)[0] is None
    for byte_count in range(3, 12):
        payload, search = segment.encode(byte_count)
        layer = segment.decode(payload)
        is_coded = np.repeat(layer.is_coded, segment.tables.block_frames) > 0
        expected = get_traced(search, CoderPlane.COEFFICIENT)[is_coded]
        np.testing.assert_array_equal(layer.coefficients[is_coded], expected)


def test_redundant_and_muted_blocks_have_no_layer(segment):
    levels = segment.blocks.levels.copy()
    levels[10:12] = 0
    segment = segment._replace(blocks=segment.blocks.replace(levels=levels))
    payload, search = segment.encode(1200, first_block=3)
    layer = segment.decode(payload)
    assert np.flatnonzero(layer.is_coded == 0).tolist() == [0, 1, 2, 10, 11]
    np.testing.assert_array_equal(layer.coefficients, get_traced(search, CoderPlane.COEFFICIENT))


def test_any_bytes_decode_to_finite_coefficients(segment):
    generator = np.random.default_rng(0)
    for payload in (b"", b"\xdf" + b"\xff" * 500, *(generator.bytes(3000) for _ in range(10))):
        assert np.isfinite(segment.decode(payload).coefficients).all()


def test_trellis_has_less_error_than_a_scalar_quantizer_of_equal_rate(segment):
    tables, errors = segment.tables, []
    workspace, trellis = WaveformWorkspace.allocate(tables), Trellis.allocate(tables)
    bins = workspace.planes[:, MARGIN_BINS:-MARGIN_BINS]
    for targets in np.random.default_rng(0).uniform(-100, 100, (30, tables.bin_count)):
        bins[CoderPlane.TARGET], bins[CoderPlane.SCALE], state = targets, 1, 0
        search_band(trellis, workspace, 0, tables.bin_count)
        for target, index in zip(targets, bins[CoderPlane.INDEX].astype(int), strict=True):
            errors.append(target - np.sign(index) * dequantize_magnitude(state, abs(index)))
            state = advance_state(state, abs(index))
    # A scalar quantizer with a step of 2 has a mean squared error of 1/3.
    assert -10 * np.log10(3 * np.mean(np.square(errors))) > 0.85


def test_symbols_depend_only_on_strict_and_integer_kernels():
    kernels = list_dependencies([prepare_pitch_predictor, read_waveform])
    functions = [kernel.function for kernel in kernels if not kernel.is_strict]
    names = {each.__name__ for each in functions if not each.__module__.endswith("range_coder")}
    assert names == INTEGER_KERNELS
