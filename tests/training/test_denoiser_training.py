"""The denoiser's training command, and the gradient of its recurrence."""

import numpy as np
import pytest
from click.testing import CliRunner

from vqspeech.analysis.denoising.network import read_bundled_weights, read_weights

torch = pytest.importorskip("torch")


def test_moving_average_and_its_gradients_match_a_loop():
    from vqspeech.training.denoising.model import compute_moving_average

    torch.manual_seed(0)
    rates, values, weights = (torch.rand(72, 3, requires_grad=True) for _ in range(3))
    states = [torch.zeros(3)]
    for rate, value in zip(0.2 * rates, values, strict=True):
        states.append(states[-1] + rate * (value - states[-1]))
    expected, actual = (
        (each, *torch.autograd.grad((weights * each).sum(), (rates, values)))
        for each in (torch.stack(states[1:]), compute_moving_average(0.2 * rates, values))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_fine_tuning_writes_weights_near_the_bundled_ones(sample, tmp_path):
    from vqspeech.training.denoising.__main__ import main

    output_path = tmp_path / "weights.npy"
    paths = map(str, (sample / "reader", sample / "cards", output_path))
    result = CliRunner().invoke(main, [*paths, "--fine-tune", "--steps=3", "--batch-size=2"])
    assert result.exit_code == 0, result.output
    with output_path.open("rb") as file:
        bundled, trained = read_bundled_weights(), read_weights(file)
    assert trained.keys() == bundled.keys()
    assert 0 < np.abs(trained["positions"] - bundled["positions"]).max() < 0.01
