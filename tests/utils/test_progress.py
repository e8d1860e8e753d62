import io
from types import SimpleNamespace

import pytest

from vqspeech.cli import console
from vqspeech.utils.progress import RemainingTimeEstimator, split_progress


def test_nested_parts_report_fractions_of_the_entire_job():
    fractions = []
    first, second = split_progress(lambda _, done, total: fractions.append(done / total), [1, 3])
    empty, inner, _ = split_progress(second, [0, 2, 1])
    first("a", 1, 2), first("a", 0, 0), empty("b", 1, 2), inner("c", 1, 2), inner("c", 2, 2)
    assert fractions == pytest.approx([1 / 8, 1 / 4, 1 / 4, 1 / 2, 3 / 4], abs=1e-4)


def test_remaining_time_ignores_the_jump_of_a_resumed_run():
    estimator = RemainingTimeEstimator(100.0)
    assert estimator.estimate_seconds(100.1, 0.0) is None
    for second in range(1, 11):
        remaining = estimator.estimate_seconds(100.0 + second, 0.5 + second / 100)
    assert remaining == pytest.approx(40)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_run_progress_shows_percentage_and_time_left(is_terminal, monkeypatch):
    stream, clock = io.StringIO(), [0.0]
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    with console.show_run_progress() as progress:
        progress("reading", 0, 100)
        clock[0] = 30.0
        progress("round 1 of 4", 25, 100)
    assert "25%" in stream.getvalue() and "0:01:30 left, round 1 of 4" in stream.getvalue()
    assert stream.getvalue().count("\n") == (0 if is_terminal else 2)
