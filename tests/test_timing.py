"""The timing logic, against a device whose clock only the test moves."""

import random
from types import SimpleNamespace

import pytest

from hwbench import Clocks, Device
from hwbench.timing.ceilings import Ceilings
from hwbench.timing.sampler import Sampler
from hwbench.timing.stopping import median_interval
from hwbench.timing.timers import EventTimer, ProfilerTimer, Subject, TimerUnavailable, WallTimer
from support import bench, evaluate, softmax


class FakeDevice(Device):
    """Work is queued on streams, and the host only waits for it in `synchronize`."""

    name = "fake"
    stays_warm_s = 2.0
    cache_bytes = 1 << 20

    def __init__(self):
        self.now_us, self.stream_ends, self.events = 0.0, {}, []
        self.module = SimpleNamespace(Event=lambda enable_timing: FakeEvent(self))
        self.log = []

    def launch(self, microseconds, stream="main", name="kernel"):
        start = max(self.now_us, self.stream_ends.get(stream, 0))
        self.stream_ends[stream] = start + microseconds
        self.events.append((name, round(start * 1000), round((start + microseconds) * 1000)))
        self.now_us += 5

    def host_work(self, microseconds):
        self.now_us += microseconds

    def synchronize(self):
        self.now_us = max([self.now_us, *self.stream_ends.values()]) + 10

    def trace(self, work):
        self.events = []
        work()
        return self.events

    def flush_cache(self):
        self.log.append("flush")
        self.launch(900, name="flush")

    def timers(self):
        profiler = ProfilerTimer(self)
        profiler._marker = SimpleNamespace(bitwise_not_=lambda: self.launch(1, name="marker"))
        return [profiler, EventTimer(self)]

    def sampler(self):
        sampler = Sampler(self, clock=lambda: self.now_us / 1e6)
        sampler.timers = self.timers()
        return sampler

    def time(self, run, **options):
        return self.sampler().measure([Subject(run)], **options)[0]


class FakeEvent:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.at_us = max(self.device.now_us, self.device.stream_ends.get("main", 0))

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1000


@pytest.fixture
def device():
    return FakeDevice()


def test_neither_the_flush_nor_the_host_is_charged_to_the_kernel(device):
    timing = device.time(lambda: (device.host_work(200), device.launch(2)))
    assert (timing.median_us, timing.timer, timing.warnings) == (2, "profiler", [])
    assert timing.host_us == pytest.approx(205)


def test_work_on_a_side_stream_counts(device):
    assert device.time(lambda: device.launch(100, "side")).median_us == 100


def test_overlap_counts_once_and_host_gaps_not_at_all(device):
    assert device.time(lambda: (device.launch(100), device.launch(100, "side"))).median_us == 105
    gapped = device.time(lambda: (device.launch(3), device.host_work(50), device.launch(4)))
    assert gapped.median_us == 7


def test_events_are_a_labelled_fallback_that_still_sees_other_streams(device):
    def no_profiler(work):
        raise RuntimeError("CUPTI is busy")

    device.trace = no_profiler
    timing = device.time(lambda: device.launch(100, "side"))
    assert timing.timer == "events"
    assert "CUPTI is busy" in timing.warnings[0]
    assert timing.median_us == pytest.approx(100, abs=15)


def test_a_trace_that_lost_records_is_not_believed(device):
    whole = device.trace
    device.trace = lambda work: whole(work)[:-1]
    with pytest.raises(TimerUnavailable, match="markers"):
        device.timers()[0].measure([Subject(lambda: device.launch(2))])


def test_a_kernels_exception_is_not_taken_for_a_broken_profiler(device):
    with pytest.raises(ZeroDivisionError):
        device.timers()[0].measure([Subject(lambda: 1 / 0)])


def test_cold_and_warm_are_measured_apart(device):
    def kernel():
        device.launch(10 if device.log[-1:] == ["flush"] else 7)
        device.log.append("kernel")

    cold, warm = (device.time(kernel, cache=cache) for cache in ("cold", "warm"))
    assert (cold.cache, cold.median_us, warm.cache, warm.median_us) == ("cold", 10, "warm", 7)


def test_a_slow_start_is_waited_out_each_time_the_device_has_idled(device):
    sampler = device.sampler()
    for _ in range(2):
        device.host_work(5e6)
        slow_until = device.now_us + 150_000
        subject = Subject(
            lambda until=slow_until: device.launch(30 if device.now_us < until else 20)
        )
        assert sampler.measure([subject])[0].median_us == 20


def test_a_time_that_never_settles_gets_a_warning(device):
    timing = device.time(lambda: device.launch(10 + device.now_us**2 / 1e9))
    assert timing.warnings[0].startswith("not steady")


def test_sampling_stops_when_tight_and_otherwise_at_the_budget(device):
    draws = random.Random(0)
    quiet = device.time(lambda: device.launch(draws.gauss(50, 0.1)))
    noisy = device.time(lambda: device.launch(draws.gauss(50, 3)))
    assert len(quiet.samples_us) == 20 < len(noisy.samples_us)
    assert noisy.interval_us[0] < noisy.median_us < noisy.interval_us[1]
    started = device.now_us
    wild = device.time(lambda: device.launch(draws.uniform(100, 10_000)))
    assert device.now_us - started < 1e6
    assert wild.warnings


def test_subjects_take_turns(device):
    order = []
    subjects = [Subject(lambda us=us: (order.append(us), device.launch(us))) for us in (3, 4)]
    assert [timing.median_us for timing in device.sampler().measure(subjects)] == [3, 4]
    assert order == [3, 4] * (len(order) // 2)


def test_clocks_and_throttling_are_recorded(device):
    device.clocks = lambda: Clocks(1400, 2600, ("power cap",))
    timing = device.time(lambda: device.launch(5))
    assert (timing.core_mhz, timing.throttled) == ((1400, 1400), ["power cap"])
    assert "throttled" in timing.warnings[0]


def test_the_interval_covers_the_true_median():
    draws = random.Random(1)
    intervals = [median_interval([draws.gauss(0, 1) for _ in range(20)]) for _ in range(1000)]
    assert sum(low <= 0 <= high for low, high in intervals) >= 940


def test_the_wall_timer_leaves_out_preparing_and_checking(device):
    call = Subject(
        run=lambda: device.host_work(7),
        prepare=lambda: device.host_work(100),
        finish=lambda _: device.host_work(100),
    )
    assert WallTimer(lambda: None, lambda: device.now_us / 1e6).measure([call]) == [
        pytest.approx(7)
    ]


def test_ceilings_are_measured_once(device, monkeypatch):
    def copy(target, source=None, out=None):
        device.launch(2 + 1.5 * target.nbytes / 1e6)

    monkeypatch.setattr("torch.Tensor.copy_", copy)
    monkeypatch.setattr("torch.neg", copy)
    device.free_bytes = lambda: 1 << 24
    device.readers = lambda: [lambda vector: device.launch(2 + vector.nbytes / 1e6)]
    assert Ceilings(device.sampler()).memory_us(3_000_000, 0) == pytest.approx(5, abs=0.01)
    device.readers = None
    assert Ceilings(device.sampler()).memory_us(3_000_000, 2_000_000) == pytest.approx(6, abs=0.01)


@pytest.mark.parametrize(("time_us", "flagged"), [(1.0, True), (10.0, False)])
def test_a_result_that_beats_physics_is_flagged(monkeypatch, time_us, flagged):
    def measure(calls):
        return [time_us for _ in WallTimer(lambda: None).measure(calls)]

    timer = bench().timer
    ceilings = SimpleNamespace(memory_us=lambda read, _: read / 1000, bytes_per_us=lambda: 1000)
    monkeypatch.setitem(vars(timer), "_ceilings", ceilings)
    monkeypatch.setitem(vars(timer.sampler), "timers", [SimpleNamespace(name="", measure=measure)])
    timing = evaluate("softmax[rows=1,cols=2500]", softmax, timed=True).timing
    # 5000 bytes are read. The 5000 that are written may still be in the cache.
    assert (timing.floor_us, timing.percent_of_floor) == (5, 500 / time_us)
    assert any("ceilings" in warning for warning in timing.warnings) == flagged


def test_peak_extra_memory_leaves_out_the_output():
    def hungry(x):
        scratch = x.new_empty(1 << 20)
        return x.softmax(-1) if scratch.numel() else None

    case = "softmax[cols=64,dtype=float32]"
    assert evaluate(case, lambda x: x.softmax(-1), timed=True).timing.peak_extra_bytes == 0
    assert evaluate(case, hungry, timed=True).timing.peak_extra_bytes == 4 << 20
