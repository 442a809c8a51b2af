"""What an external device says of its clock, its cache and its peaks, and what is believed."""

import random
from functools import partial

import pytest

import hwbench
from foreign import Foreign, bench_on, softmax, view
from hwbench import Peaks, Probe
from hwbench.cli.doctor import findings
from hwbench.core.phases import PhaseError
from hwbench.report.charts import Charts, drawing
from hwbench.report.html import _whose_roofs
from hwbench.timing.device_clock import DeviceClockTimer
from hwbench.timing.readings import Subject
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import WallTimer
from support import evaluate


class Clocked(Foreign):
    """The host's clock is `now_us`. It pays for each launch, and `wait_us` to get the device."""

    clock_name = "own clock"

    def __init__(self, scale=1.0, resets=True, wait_us=lambda: 0.0):
        self.scale, self.resets, self.wait_us = scale, resets, wait_us
        self.now_us = self.queued_us = self.counted_us = 0.0

    def launch(self, microseconds):
        self.now_us += 10
        self.queued_us += microseconds

    def synchronize(self):
        if self.queued_us:
            self.now_us += self.wait_us() + self.queued_us
        self.counted_us, self.queued_us = self.counted_us + self.queued_us, 0.0

    def busy_us(self):
        counted, self.counted_us = self.counted_us, 0.0 if self.resets else self.counted_us
        return counted * self.scale

    def seconds(self):
        self.now_us += 0.5
        return self.now_us / 1e6

    def timers(self):
        return [DeviceClockTimer(self, self.seconds), WallTimer(self.synchronize, self.seconds)]

    def time(self, microseconds):
        sampler = Sampler(self, self.seconds)
        sampler.timers = self.timers()
        return sampler.measure([Subject(partial(self.launch, microseconds))])[0]


class Flushing(Clocked):
    cache_bytes = 1 << 10

    def flush_cache(self):
        self.launch(300)


@pytest.fixture(autouse=True)
def _no_settling(monkeypatch):
    monkeypatch.setattr("hwbench.timing.sampler.SETTLE_S", 0.0)


WRONG = {
    "seconds": ({"scale": 1e-6}, "must give microseconds"),
    "milliseconds": ({"scale": 1e-3}, "must give microseconds"),
    "nanoseconds": ({"scale": 1e3}, "must give microseconds"),
    "cumulative": ({"resets": False}, "must give the time since its last call"),
    "negative": ({"scale": -1}, "which is no time"),
    "nan": ({"scale": float("nan")}, "which is no time"),
}


@pytest.mark.parametrize("kernel_us", [3, 700, 50_000])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_clock_gives_way_to_the_hosts(name, kernel_us):
    mistake, advice = WRONG[name]
    timing = Clocked(**mistake).time(kernel_us)
    assert (timing.timer, timing.median_us) == ("wall clock", pytest.approx(kernel_us + 10.5))
    assert advice in timing.warnings[0]


@pytest.mark.parametrize("name", WRONG)
def test_a_device_that_flushes_shows_a_wrong_clock_before_any_kernel_runs(name):
    mistake, advice = WRONG[name]
    assert advice in Flushing(**mistake).timers()[0].fault


def test_so_does_a_timestamp_on_any_device():
    device = Clocked()
    device.busy_us = lambda: device.now_us
    assert "since its last call" in device.timers()[0].fault


@pytest.mark.parametrize("kind", [Clocked, Flushing])
@pytest.mark.parametrize("kernel_us", [0.8, 2, 400])
@pytest.mark.parametrize("wait_us", [(0, 0), (2000, 2500), (0, 50_000)])
def test_a_right_clock_is_believed_on_a_busy_machine_and_a_shared_device(kind, kernel_us, wait_us):
    draws = random.Random(0)
    # Most calls get through unhindered on a busy machine, and none does on a shared device.
    device = kind(wait_us=lambda: draws.choice(wait_us))
    timing = device.time(kernel_us)
    assert (timing.timer, timing.warnings) == ("own clock", [])
    assert timing.median_us == pytest.approx(kernel_us)


@pytest.mark.parametrize(("scale", "kernel_us"), [(1e3, 2), (2, 5000)])
def test_no_time_is_longer_than_the_host_waited(scale, kernel_us):
    timing = Clocked(scale, wait_us=lambda: 300).time(kernel_us)
    assert (timing.timer, timing.median_us) == ("wall clock", pytest.approx(kernel_us + 310.5))
    assert "more than the host waited" in timing.warnings[0]


def test_a_unit_that_the_hosts_wait_cannot_confirm_gets_a_warning():
    timing = Clocked(1e-3, wait_us=lambda: 40_000).time(2000)
    assert "900 times as long: busy_us() must give microseconds" in timing.warnings[0]


def test_a_clock_that_repeats_its_last_reading_gets_a_warning():
    device = Clocked()
    device.busy_us = lambda: 7.0
    assert "may count only the last launch" in device.time(7).warnings[0]


@pytest.mark.parametrize(
    ("device", "row"),
    [
        (Flushing(scale=1e-9), (False, "busy_us() must give microseconds")),
        (Clocked(), (True, "own clock; its unit is checked on timed kernels")),
        (type("Named", (Foreign,), {"clock_name": "x"})(), (False, "is not implemented")),
    ],
)
def test_doctor_checks_the_clock(monkeypatch, device, row):
    rows = {name: rest for name, *rest in findings(bench_on(monkeypatch, device).backend)}
    assert rows["clock"][0] == row[0] and rows["clock"][1].endswith(row[1])


def test_the_cache_is_cold_only_if_it_is_flushed():
    sized = Clocked()
    sized.cache_bytes = 1 << 20
    assert [device.time(5).cache for device in (sized, Flushing())] == ["unflushed", "cold"]


SOFTMAX, MATMUL = "softmax[rows=10,cols=500]", "matmul[m=50,n=50,k=50,dtype=float32]"


@pytest.fixture
def timed(monkeypatch):
    def run(peaks, case, kernel_us):
        def kernel(write):
            write()
            device.launch(kernel_us)

        device = Flushing()
        device.peaks = lambda: peaks(device)
        on = bench_on(
            monkeypatch,
            device,
            softmax=lambda x, y: kernel(partial(softmax, x, y)),
            matmul=lambda a, b, c: kernel(lambda: view(c).copy_(view(a) @ view(b))),
        )
        on.timer.sampler.timers = device.timers()
        return evaluate(case, "own", on, timed=True)

    return run


def roofline(result):
    with drawing():
        return Charts([result]).roofline([result]) + _whose_roofs([result])


def stated(device):
    return Peaks(gb_per_s=2, tflop_per_s={"float32": 0.005})


def probed(device):
    probe = partial(Probe, lambda: device.launch(100))
    return Peaks(gb_per_s=probe(work=200_000), tflop_per_s={"float32": probe(work=500_000)})


@pytest.mark.parametrize(("peaks", "whose"), [(stated, ["memory", "matrix"]), (probed, [])])
def test_a_backends_peaks_give_floors_and_roofs_that_say_whose_they_are(timed, peaks, whose):
    # 10,000 bytes are read, and as many written, of which 1,024 may still be in the cache.
    assert timed(peaks, SOFTMAX, 20).timing.floor_us == pytest.approx(18_976 / 2000)
    result = timed(peaks, MATMUL, 100)
    timing, page = result.timing, roofline(result)
    assert (timing.percent_of_floor, timing.limited_by) == (pytest.approx(50), "matrix")
    assert (timing.roof.gb_per_s, timing.roof.stated) == (pytest.approx(2), whose)
    assert ("tated" in page, "easured" in page) == (bool(whose), not whose)


def test_a_roofline_with_no_roofs_claims_none(timed):
    page = roofline(timed(lambda device: None, SOFTMAX, 20))
    assert "no roofs" in page and "easured" not in page


def test_data_that_stays_in_the_cache_has_no_share_of_a_floor(timed, monkeypatch):
    monkeypatch.setattr(Flushing, "flushes", False)
    assert timed(stated, "softmax[rows=2,cols=50]", 20).timing.percent_of_floor is None


def test_a_dtype_with_no_peak_has_the_memorys_floor(timed):
    timing = timed(lambda device: Peaks(gb_per_s=2), MATMUL, 100).timing
    assert (timing.limited_by, timing.roof.tflop_per_s) == ("memory", None)


@pytest.mark.parametrize(("case", "kernel_us"), [(SOFTMAX, 2), (MATMUL, 20)])
def test_a_kernel_may_beat_a_probe_but_not_a_stated_peak(timed, case, kernel_us):
    assert timed(probed, case, kernel_us).timing.percent_of_floor > 200
    assert "the timer read less than" in timed(stated, case, kernel_us).untimed


@pytest.mark.parametrize(
    ("peaks", "message"),
    [
        (lambda device: 900, "returned 900, not a hwbench.Peaks"),
        (lambda device: Peaks(gb_per_s=0), "must be above 0, not 0"),
        (lambda device: Peaks(gb_per_s="900"), "must be above 0, not '900'"),
        (lambda device: Peaks(gb_per_s=1, tflop_per_s=5), "a rate for each dtype"),
        (lambda device: Peaks(gb_per_s=1, tflop_per_s={"flot16": 5}), "Did you mean float16"),
        (lambda device: Peaks(gb_per_s=hwbench.Probe(int, 5)), "memory probe .* started no work"),
    ],
)
def test_peaks_that_make_no_sense_are_the_backends_fault(timed, peaks, message):
    with pytest.raises(PhaseError, match=message):
        timed(peaks, SOFTMAX, 20)
