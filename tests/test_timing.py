"""The timing logic, against a device whose clock only the test moves."""

import random
from types import SimpleNamespace

import pytest
import torch

from fake_device import FakeDevice
from hwbench import Clocks
from hwbench.timing.ceilings import Ceilings
from hwbench.timing.readings import Reading, Subject, TimerUnavailable
from hwbench.timing.stopping import median_interval
from hwbench.timing.timers import WallTimer
from support import bench, evaluate, softmax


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


def test_what_the_host_computes_between_two_copies_counts(device):
    def kernel(comes_back):
        device.launch(4, name="Memcpy DtoH (Device -> Pageable)")
        device.host_work(300)
        device.launch(6, name="Memcpy HtoD (Pageable -> Device)" if comes_back else "kernel")

    timing = device.time(lambda: kernel(comes_back=True))
    assert timing.median_us == 311
    assert "301.0 µs between two copies" in timing.warnings[0]
    assert device.time(lambda: kernel(comes_back=False)).median_us == 10


def test_a_timing_prints_as_a_line_with_each_launchs_share(device):
    def kernel():
        device.launch(2, name="void at::native::(anonymous namespace)::fill<4, a::b>(int, char*)")
        device.launch(9, name="softmax_kernel")
        device.launch(9, name="softmax_kernel")

    timing = device.time(kernel)
    assert str(timing) == (
        "20.00 µs (20.00 to 20.00; profiler, cold cache): softmax_kernel 90%, fill 10%"
    )
    assert [(x.start_us, x.duration_us) for x in timing.launches] == [(0, 2), (5, 9), (14, 9)]


def test_the_launches_of_eager_code_are_cut_short_and_keep_their_total(device):
    timing = device.time(lambda: [device.launch(1) for _ in range(1000)])
    assert timing.shares == pytest.approx({"800 later launches": 0.8, "kernel": 0.2})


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


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_trace_in_another_unit_is_not_believed(device, monkeypatch, scale):
    monkeypatch.setattr("time.perf_counter_ns", lambda: int(device.now_us * 1000))
    assert device.time(lambda: (device.host_work(1e6), device.launch(2))).timer == "profiler"
    whole = device.trace
    device.trace = lambda work: [(name, a * scale, b * scale) for name, a, b in whole(work)]
    timing = device.time(lambda: device.launch(100))
    assert timing.timer == "events" and "trace() must give nanoseconds" in timing.warnings[0]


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
    (reading,) = WallTimer(lambda: None, lambda: device.now_us / 1e6).measure([call])
    assert reading.microseconds == pytest.approx(7)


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


def test_ceilings_from_a_busy_device_are_measured_again_once(device, monkeypatch):
    slowness = [4]
    monkeypatch.setattr("torch.Tensor.copy_", lambda *_: device.launch(50))
    monkeypatch.setattr("torch.neg", lambda *_, out: device.launch(50))
    device.name, device.free_bytes = "busy", lambda: 1 << 24
    device.readers = lambda: [lambda vector: device.launch(slowness[0] * vector.nbytes / 1e6)]
    ceilings = Ceilings(device.sampler())
    assert ceilings.bytes_per_us() == pytest.approx(25e4, rel=0.1)
    for now in (2, 1):
        slowness[0] = now
        ceilings.measure_again()
        assert ceilings.bytes_per_us() == pytest.approx(5e5, rel=0.1)


@pytest.fixture
def timed_at(monkeypatch):
    """On a device that moves 1,000 bytes a microsecond, and whose bfloat16 products are fastest."""

    def timed(time_us, case, kernel):
        def measure(calls):
            return [Reading(time_us) for _ in WallTimer(lambda: None).measure(calls)]

        ceilings = SimpleNamespace(
            memory_us=lambda read, _: read / 1000,
            bytes_per_us=lambda: 1000,
            flop_per_us=lambda dtype: 4096 if dtype == "bfloat16" else 1024,
            measure_again=lambda: None,
        )
        timer = bench().timer
        monkeypatch.setitem(vars(timer), "_ceilings", ceilings)
        timers = [SimpleNamespace(name="", measure=measure)]
        monkeypatch.setitem(vars(timer.sampler), "timers", timers)
        return evaluate(case, kernel, timed=True)

    return timed


def test_a_time_that_beats_the_memory_is_no_result(timed_at):
    # 5000 bytes are read. The 5000 that are written may still be in the cache.
    timing = timed_at(10.0, "softmax[rows=1,cols=2500]", softmax).timing
    assert (timing.floor_us, timing.percent_of_floor) == (5, 50)
    result = timed_at(1.0, "softmax[rows=1,cols=2500]", softmax)
    assert (result.status, result.timing) == ("passed", None)
    assert "not timed: the timer read less than the 5 µs" in result.notes[0]


def test_a_product_may_beat_its_own_dtypes_rate_but_not_the_devices_best(timed_at):
    case = "matmul[m=64,n=64,k=64,dtype=float32]"
    assert timed_at(128.0, case, lambda a, b: a @ b).timing.percent_of_floor == 400
    result = timed_at(64.0, case, lambda a, b: a @ b)
    assert result.timing is None
    assert "the 128 µs that this device needs for the op's matmul FLOPs" in result.notes[0]


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_no_timed_call_sees_values_that_the_kernel_has_seen(monkeypatch, cache):
    seen, clock = {"x": set(), "weight": set()}, [0.0]

    def remembering(x, weight, eps):
        for name, tensor in (("x", x), ("weight", weight)):
            key = tuple(tensor.flatten()[:8].tolist())
            clock[0] += 0.0 if key in seen[name] else 1.0
            seen[name].add(key)
        return torch.nn.functional.rms_norm(x.float(), [64], weight.float(), eps).to(x.dtype)

    timer = bench().timer
    monkeypatch.setattr(timer, "cache", cache)
    monkeypatch.setattr(timer, "_has_ceilings", False)
    monkeypatch.setitem(vars(timer.sampler), "timers", [WallTimer(lambda: None, lambda: clock[0])])
    for _ in range(2):
        timing = evaluate("rms_norm[rows=2,cols=64]", remembering, timed=True).timing
        assert (set(timing.samples_us), timing.warnings) == ({2e6}, [])


def test_a_case_whose_inputs_never_change_says_so(timed_at):
    timing = timed_at(10.0, "softmax[rows=1,cols=8,special=zeros]", softmax).timing
    assert "never change" in timing.warnings[0]


def test_peak_extra_memory_leaves_out_the_output():
    def hungry(x):
        scratch = x.new_empty(1 << 20)
        return x.softmax(-1) if scratch.numel() else None

    case = "softmax[cols=64,dtype=float32]"
    assert evaluate(case, lambda x: x.softmax(-1), timed=True).timing.peak_extra_bytes == 0
    assert evaluate(case, hungry, timed=True).timing.peak_extra_bytes == 4 << 20
