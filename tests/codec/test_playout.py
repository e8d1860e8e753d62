"""The playout's policy on simulated networks, with a decoder that outputs a tone."""

from types import SimpleNamespace

import numpy as np
import pytest

from vqspeech.codec.delay_estimation import DelayEstimator
from vqspeech.codec.playout import AccessUnit, Playout

RATE, BLOCK_SAMPLES, BLOCK_SECONDS = 8000, 320, 0.04
TONE_HZ, TONE_AMPLITUDE = 130, 0.3


class ToneDecoder:
    """Outputs one continuous tone, and lists the decoded positions, with None for a concealment."""

    block_seconds = unit_seconds = BLOCK_SECONDS

    def __init__(self):
        self.calls = []

    def decode_unit(self, unit):
        return self._generate_block(unit.start)

    def conceal_block(self):
        return self._generate_block(None)

    def drain_samples(self):
        return np.zeros(0, np.float32)

    def _generate_block(self, position):
        times = (len(self.calls) * BLOCK_SAMPLES + np.arange(BLOCK_SAMPLES)) / RATE
        self.calls.append(position)
        return (TONE_AMPLITUDE * np.sin(2 * np.pi * TONE_HZ * times)).astype(np.float32)


def get_send_times(seconds):
    return np.arange(0, seconds, BLOCK_SECONDS) + 0.003


def simulate_call(arrivals, read_samples=160, reader_pause=(0, 0)):
    """Play units that arrive at the times `arrivals`, with no reads during `reader_pause`."""
    playout, decoder = Playout(RATE), ToneDecoder()
    playout.open_stream(decoder)
    pending = list(np.argsort(arrivals, kind="stable")[: np.isfinite(arrivals).sum()][::-1])
    chunks, delays, max_call_count, now = [], [], 0, 0.0
    while pending:
        while pending and arrivals[pending[-1]] <= now:
            index = int(pending.pop())
            playout.add_unit(AccessUnit(index, index + 1, None))
        if not reader_pause[0] <= now < reader_pause[1]:
            call_count = len(decoder.calls)
            chunks.append(playout.read(read_samples))
            max_call_count = max(max_call_count, len(decoder.calls) - call_count)
        now = (len(delays) + 1) * read_samples / RATE
        delays.append(now - playout.get_statistics().position_seconds)
    assert {len(chunk) for chunk in chunks} == {read_samples}
    decoded = [each for each in decoder.calls if each is not None]
    assert decoded == sorted(set(decoded))
    return SimpleNamespace(
        output=np.concatenate(chunks),
        totals=playout.get_statistics(),
        get_delay=lambda seconds: delays[round(seconds * RATE / read_samples)],
        decoded=decoded,
        max_call_count=max_call_count,
    )


@pytest.mark.parametrize("drift", [200e-6, -200e-6, 2000e-6, -2000e-6])
@pytest.mark.parametrize("read_samples", [160, 93])
def test_drift_is_followed_without_concealment_or_clicks(drift, read_samples):
    call = simulate_call(get_send_times(110) * (1 + drift), read_samples)
    assert call.totals.concealed_seconds == call.totals.discarded_seconds == 0
    assert 0 < call.totals.buffered_seconds < 0.1
    # A pure tone satisfies x[n − 1] + x[n + 1] = 2 cos(ω) x[n].
    tone = call.output[RATE:]
    residual = tone[:-2] + tone[2:] - 2 * np.cos(2 * np.pi * TONE_HZ / RATE) * tone[1:-1]
    assert np.abs(residual).max() < 0.002 * TONE_AMPLITUDE
    assert np.sqrt(2 * np.mean(tone[: 100 * RATE].reshape(-1, 800) ** 2, 1)).min() > 0.29


@pytest.mark.parametrize("read_seconds", [0.5, 2])
def test_long_reads_lose_no_audio(read_seconds):
    call = simulate_call(get_send_times(20), round(read_seconds * RATE))
    assert call.decoded == list(range(len(call.decoded))) and len(call.decoded) > 300
    assert call.totals.concealed_seconds == 0 and call.totals.removed_seconds < 0.15


def test_streams_over_the_limit_count_as_discarded():
    playout, decoder = Playout(RATE), ToneDecoder()
    for index in range(35):
        playout.open_stream(decoder)
        playout.add_unit(AccessUnit(index, index + 1, None, is_last=True))
    playout.read(2 * RATE)
    assert decoder.calls == list(range(3, 35))
    assert playout.get_statistics().discarded_seconds == pytest.approx(3 * BLOCK_SECONDS)


def test_delay_rises_and_falls_with_the_jitter():
    arrivals = get_send_times(90)
    arrivals[500:1250] += np.random.default_rng(0).uniform(0, 0.2, 750)
    call = simulate_call(arrivals)
    assert call.get_delay(19) < 0.07 and 0.19 < call.get_delay(45) < 0.29
    assert call.get_delay(85) < 0.07
    # Each late unit justifies 20 ms of delay, so at least 10 of the 750 are late at the onset.
    assert call.totals.concealed_seconds < 20 * BLOCK_SECONDS


def test_loss_is_concealed_without_adding_delay():
    arrivals = get_send_times(30)
    lost = [*range(100, 700, 7), *range(710, 720)]
    arrivals[lost] = np.inf
    call = simulate_call(arrivals)
    assert call.totals.concealed_seconds == pytest.approx(len(lost) * BLOCK_SECONDS)
    assert call.get_delay(29.5) == pytest.approx(call.get_delay(3.5), abs=1e-6)


def test_short_stall_loses_no_audio_and_its_delay_is_removed():
    arrivals = get_send_times(20)
    arrivals[250:265] = arrivals[265]
    call = simulate_call(arrivals)
    assert call.decoded == list(range(len(call.decoded)))
    assert call.get_delay(10.7) > 0.4 and call.get_delay(16) < 0.07


def test_long_stall_is_skipped():
    arrivals = get_send_times(20)
    arrivals[250:325] = arrivals[325]
    call = simulate_call(arrivals)
    assert call.get_delay(13.2) < 0.15 and call.max_call_count <= 2
    assert call.totals.discarded_seconds == pytest.approx(3, abs=0.15)


def test_outage_becomes_silent_and_resumes_at_the_same_delay():
    arrivals = get_send_times(60)
    arrivals[250:1250] = np.inf
    call = simulate_call(arrivals)
    assert call.totals.concealed_seconds == pytest.approx(5, abs=0.05)
    assert not call.output[16 * RATE : 50 * RATE].any()
    assert 1250 in call.decoded and call.get_delay(50.5) < 0.07


@pytest.mark.parametrize("pause_seconds", [0.3, 2, 30])
def test_sender_pause_loses_no_audio(pause_seconds):
    arrivals = get_send_times(20)
    arrivals[250:] += pause_seconds
    call = simulate_call(arrivals)
    assert call.decoded == list(range(len(call.decoded)))
    assert call.totals.concealed_seconds < min(pause_seconds, 5) + 0.1
    assert call.totals.buffered_seconds < 0.1


@pytest.mark.parametrize(("pause_seconds", "recovery_seconds"), [(0.4, 5), (3, 0.1), (200, 0.1)])
def test_reader_catches_up_after_a_pause(pause_seconds, recovery_seconds):
    end = 5 + pause_seconds
    call = simulate_call(get_send_times(end + 8), reader_pause=(5, end))
    assert call.get_delay(end + recovery_seconds) < 0.1
    assert call.totals.concealed_seconds == 0 and call.max_call_count <= 2


def test_estimator_waits_for_redundancy_from_the_second_recovery_until_a_minute_after_the_last():
    estimator, delays = DelayEstimator(0.2), []
    for index in range(800):
        if index in (20, 200, 250, 450):
            estimator.add_recovery()
        estimator.add_transit_time(3.0)
        delays.append(estimator.get_target_delay(0.01))
    np.testing.assert_allclose(delays[20:250] + delays[755:], 3.01)
    np.testing.assert_allclose(delays[250:745], 3.21)


def test_estimator_minimizes_the_cost_of_delay_and_late_audio():
    estimator, rng = DelayEstimator(BLOCK_SECONDS), np.random.default_rng(0)
    jitters = []
    for index in range(3000):
        estimator.add_transit_time(1e-5 * index + 7 * (index > 1000) + rng.exponential(0.03))
        jitters.append(estimator.jitter)
    # If 1% of late audio costs 25 ms, the optimum for an exponential is mean × ln(2.5 s / mean).
    assert np.mean(jitters[500:]) == pytest.approx(0.03 * np.log(2.5 / 0.03), rel=0.1)
    assert estimator.baseline == pytest.approx(7.03, abs=0.005)
