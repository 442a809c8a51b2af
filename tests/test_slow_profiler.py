"""A profiler that takes seconds to write each trace, on a clock that only the test moves."""

import random

import pytest
import torch

from fake_device import FakeDevice
from hwbench.core.settings import DEFAULT_TIMEOUT_S
from hwbench.timing.ceilings import Ceilings
from hwbench.timing.readings import Subject


class Exporting(FakeDevice):
    """Its clocks drop whenever it has idled, and take 30 ms of work to rise again."""

    def __init__(self, export_s, start_s=0.0):
        super().__init__()
        self.export_s, self.start_s, self.traces = export_s, start_s, 0
        self.name, self._warm_at = f"exports in {export_s} s", 0.0

    def trace(self, work):
        self.traces += 1
        self._idle(self.start_s)
        events = super().trace(work)
        self._idle(self.export_s)
        return events

    def kernel(self, microseconds):
        self.launch(microseconds * (1.5 if self.now_us < self._warm_at else 1))

    def _idle(self, seconds):
        self.host_work(seconds * 1e6)
        if seconds >= self.stays_warm_s:
            self._warm_at = self.now_us + 30_000


def timed(device, sampler, run):
    """The timing, and the traces that it took."""
    before = device.traces
    return sampler.measure([Subject(run)])[0], device.traces - before


def knowing(device):
    sampler = device.sampler()
    for _ in range(2):
        timed(device, sampler, lambda: device.kernel(5))
    return sampler


@pytest.mark.parametrize("export_s", [3, 12])
def test_even_the_first_result_is_sampled_until_its_median_is_known(export_s):
    device, draws = Exporting(export_s), random.Random(0)
    timing, traces = timed(device, device.sampler(), lambda: device.kernel(draws.gauss(50, 2)))
    assert timing.interval_us == pytest.approx((50, 50), rel=0.015)
    assert (timing.timer, timing.warnings) == ("profiler", [])
    assert traces <= 4 and device.now_us < DEFAULT_TIMEOUT_S * 1e6 / 2


@pytest.mark.parametrize(("spread", "traces"), [(0.1, 1), (2, 1), (12, 2)])
def test_a_result_takes_one_trace_or_two(spread, traces):
    device, draws = Exporting(12), random.Random(0)
    timing, taken = timed(device, knowing(device), lambda: device.kernel(draws.gauss(50, spread)))
    assert (taken, len(timing.samples_us)) == (traces, 200 * traces)
    assert timing.median_us == pytest.approx(50, rel=0.03)


def test_long_calls_keep_to_a_budget():
    device = Exporting(3)
    timing, traces = timed(device, knowing(device), lambda: device.launch(200_000))
    assert (traces, len(timing.samples_us)) == (1, 9)


@pytest.mark.parametrize("start_s", [0, 3])
def test_a_device_that_has_cooled_is_not_timed_until_it_is_warm(start_s):
    device = Exporting(3, start_s)
    timing, _ = timed(device, knowing(device), lambda: device.kernel(20))
    assert (timing.median_us, timing.warnings) == (20, [])


def test_a_profiler_that_is_slow_only_at_first_is_sampled_as_a_fast_one():
    device = Exporting(5)
    sampler = device.sampler()
    assert timed(device, sampler, lambda: device.launch(5))[1] == 1
    device.export_s = 0.01
    for export_s in (0.01, 5, 5):
        device.export_s = export_s
        timing, traces = timed(device, sampler, lambda: device.launch(5))
        assert (len(timing.samples_us), traces, sampler.is_slow) == (20, 1, False)


def test_a_slow_profiler_that_never_works_is_given_up():
    device = Exporting(12)
    whole = device.trace
    device.trace = lambda work: whole(work)[:0]
    sampler = device.sampler()
    for traces in (2, 0):
        timing, taken = timed(device, sampler, lambda: device.launch(5))
        assert (timing.timer, taken) == ("events", traces)
        assert "0 of 40 markers" in timing.warnings[0]


def test_one_that_has_worked_is_asked_again():
    device = Exporting(12)
    sampler, whole = knowing(device), device.trace
    device.trace = lambda work: whole(work)[:-1]
    timing, traces = timed(device, sampler, lambda: device.launch(5))
    assert (timing.timer, traces) == ("events", 2)
    device.trace = whole
    assert timed(device, sampler, lambda: device.launch(5))[0].timer == "profiler"


def test_the_ceilings_are_the_same_from_a_few_traces(monkeypatch):
    def measured(device):
        def copy(target, source=None, out=None):
            device.kernel(2 + 1.5 * target.nbytes / 1e6)

        monkeypatch.setattr("torch.Tensor.copy_", copy)
        monkeypatch.setattr("torch.neg", copy)
        monkeypatch.setattr("torch.mm", lambda a, b: device.kernel(3 + len(a) ** 3 / 1e5))
        monkeypatch.setattr("torch.ones", lambda count, **_: torch.empty(count, device="meta"))
        monkeypatch.setattr(
            "hwbench.timing.ceilings.generate", lambda spec, *_: torch.empty(spec.shape)
        )
        device.free_bytes = lambda: 1 << 40
        device.readers = lambda: [lambda vector: device.kernel(2 + vector.nbytes / 1e6)]
        ceilings = Ceilings(device.sampler())
        ceilings.memory_us(1, 1), ceilings.flop_per_us("float16")
        return ceilings

    fast, slow = Exporting(0), Exporting(12)
    quickly, slowly = measured(fast), measured(slow)
    for name, found in slowly._measured:
        # Timestamps are whole nanoseconds.
        assert found == pytest.approx(getattr(quickly._measured, name), rel=1e-3)
    assert (fast.traces, slow.traces) == (32, 4)
    slowly.measure_again()
    assert slow.traces == 6
