"""The ROCm and Ascend device paths, against stand-ins for what the vendors' packages provide."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import hwbench
from hwbench.core.settings import Settings
from hwbench.plugins.opening import open_device
from hwbench.plugins.registry import registry
from hwbench.timing.timers import Subject, TimerUnavailable, timers_for
from hwbench.worker.bench import Bench
from hwbench_cuda.launch import cupy_stream
from hwbench_npu.chips import chip
from hwbench_rocm.device import RocmDevice
from npu_stand_in import COPY, VECTOR_CORE_FAULT, Launches, Npu
from support import evaluate, softmax, write


def device_module(**properties):
    return SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 4,
        set_device=lambda index: None,
        get_device_properties=lambda index: SimpleNamespace(name="stand-in", **properties),
    )


@pytest.fixture
def npu(monkeypatch, tmp_path):
    module = Npu()
    write(tmp_path / "cann/msprof", "").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'cann'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu", module.package())
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.delenv("TILE_FWK_DEVICE_ID", raising=False)
    yield module
    sys.modules.pop("hwbench_npu.device", None)


def opened(backend, index=None):
    return open_device(Settings(backend, device=index))[1]


def test_the_npu_comes_from_the_flag_then_the_variable_then_zero(npu, monkeypatch):
    assert opened("npu").torch_device == "npu:0"
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", " 2 ")
    assert opened("npu").torch_device == "npu:2"
    assert opened("npu", 0).torch_device == "npu:0"
    with pytest.raises(hwbench.UsageError, match="no device 4: found 4"):
        opened("npu", 4)


def test_an_index_opens_no_other_device(npu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert opened(None, 2).torch_device == "npu:2"
    with pytest.raises(hwbench.UsageError, match="no device 4: found 4"):
        opened(None, 4)
    assert npu.opened == [2]


@pytest.mark.parametrize(
    ("cause", "said"),
    [("it needs pybind11", "it needs pybind11"), (None, "cannot launch on Ascend910B1: no g")],
)
def test_without_a_working_triton_torch_is_still_checked_and_timed(
    npu, monkeypatch, tmp_path, cause, said
):
    on = Bench(Settings("npu"))
    on.device.torch_device, on.device.free_bytes = "cpu", lambda: 1 << 30
    monkeypatch.setattr("hwbench_npu.device.why_no_triton", lambda: cause)
    failing = Mock(side_effect=RuntimeError("no g++"))
    monkeypatch.setattr("hwbench_portable.triton_kernels.probe.launch", failing)
    result = evaluate("softmax[rows=2,cols=8]", "triton", on)
    assert result.status == "skipped" and said in result.reason
    assert evaluate("softmax[rows=2,cols=8]", "torch", on).status == "passed"
    monkeypatch.setattr("hwbench.timing.sampler.SETTLE_S", 0.0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    on.device.cache_bytes, on.device.free_bytes = 1 << 10, lambda: 1 << 17
    with Launches(npu):
        timing = evaluate("softmax[rows=2,cols=8]", "torch", on, timed=True).timing
    assert (timing.timer, timing.floor_us) == ("profiler", 2)
    assert timing.median_us == 2 * len(timing.launches) > 0


def test_a_full_device_is_not_remembered_as_a_broken_triton(npu, monkeypatch):
    device = opened("npu")
    monkeypatch.setattr("hwbench_npu.device.why_no_triton", lambda: None)
    launch = Mock(side_effect=[torch.OutOfMemoryError(), None])
    monkeypatch.setattr("hwbench_portable.triton_kernels.probe.launch", launch)
    with pytest.raises(torch.OutOfMemoryError):
        device.require_triton()
    device.require_triton()


def test_without_msprof_the_npu_says_so_and_does_not_trace(npu, monkeypatch):
    monkeypatch.setenv("PATH", "")
    device = opened("npu")
    assert [row[:2] for row in device.findings()] == [("profiler", False)]
    with pytest.raises(hwbench.Unavailable, match="msprof is not on the PATH"):
        device.trace(lambda: None)


def test_a_device_variable_that_is_not_an_integer(monkeypatch):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "first")
    with pytest.raises(
        hwbench.UsageError, match="TILE_FWK_DEVICE_ID must be an integer, not 'first'"
    ):
        opened("npu")


def test_each_reason_for_having_no_npu_is_named(npu, monkeypatch, tmp_path):
    npu.count = 0
    with pytest.raises(hwbench.Unavailable, match=r"finds no NPU.*npu-smi.*--mode sim"):
        opened("npu")
    monkeypatch.delitem(sys.modules, "torch_npu")
    write(tmp_path / "torch_npu.py", "raise ImportError('libhccl.so: cannot open\\n it')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(hwbench.Unavailable, match=r"\(libhccl.so: cannot open it\): install CANN"):
        opened("npu")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(hwbench.Unavailable, match="torch_npu is not installed"):
        opened("npu")


def test_the_npu_describes_itself_and_reads_its_profilers_table(npu, capsys):
    device = opened("npu", 3)
    assert (device.name, device.details["torch_npu"]) == ("Ascend910B1", "2.7.1")
    assert (device.reference_device, device.cache_bytes) == ("cpu", 192 << 20)
    # So the launches that the compiler checks are those that the device gets.
    assert device.limits == chip("Ascend910B1").limits
    device.synchronize()
    assert (npu.current, npu.synchronized) == (3, [3])
    assert device.trace(lambda: npu.launch("add, fused", 2500)) == [
        ("add, fused", 1766678400000001234, 1766678400000003734)
    ]
    assert not capsys.readouterr().out


def timers_of(npu):
    """The profiler and the events. The profiler's marker is a tensor, which the CPU has to hold."""
    device = opened("npu")
    device.torch_device = "cpu"
    profiler, events = timers_for(device)
    profiler._marker = SimpleNamespace(bitwise_not_=lambda: npu.launch("Invert", 1500))
    return profiler, events


def test_both_npu_timers_count_every_stream_and_leave_out_the_flush(npu):
    def on_two_streams():
        npu.launch("short", 7_000)
        npu.launch("long", 90_000, stream=1)

    def flush():
        npu.launch("ReduceSum", 500_000)

    calls = [Subject(lambda: npu.launch("kernel", 2_001), flush), Subject(on_two_streams, flush)]
    for timer in timers_of(npu):
        assert [seen.microseconds for seen in timer.measure(calls)] == pytest.approx([2.001, 90])


def test_the_npus_profiler_counts_copies_which_its_table_leaves_out(npu):
    def copies_first():
        npu.launch(COPY, 30_001)
        npu.launch("kernel", 2_000)

    profiler = timers_of(npu)[0]
    trace = profiler.device.trace
    profiler.device.trace = lambda work: trace(lambda: (npu.launch(COPY, 1_000), work()))
    assert profiler.measure([Subject(copies_first)])[0].microseconds == pytest.approx(32.001)


def test_an_npu_profiler_that_writes_no_table_gives_way_to_events(npu):
    npu.profiles = False
    (profiler, events), calls = timers_of(npu), [Subject(lambda: npu.launch("kernel", 4_000))]
    with pytest.raises(TimerUnavailable, match="0 of 2 markers"):
        profiler.measure(calls)
    assert [seen.microseconds for seen in events.measure(calls)] == pytest.approx([4])


def test_an_npu_error_code_is_a_crash_that_costs_the_worker_its_device(npu):
    def faulty(x):
        npu.fault = VECTOR_CORE_FAULT
        return softmax(x)

    for timer in timers_of(npu):
        with pytest.raises(RuntimeError, match="507035"):
            timer.measure([Subject(lambda: faulty(torch.ones(1)))])
        npu.fault = None
    on = Bench(Settings("npu"))
    on.device.torch_device, on.device.free_bytes = "cpu", lambda: 1 << 30
    assert (evaluate("softmax[rows=2,cols=8]", softmax, on).status, on.healthy()) == (
        "passed",
        True,
    )
    result = evaluate("softmax[rows=2,cols=8]", faulty, on)
    assert (result.status, on.healthy()) == ("crashed", False)
    assert "error code is 507035 [Error]: The vector core execution is abnormal" in result.reason


def test_a_rocm_build_belongs_to_the_rocm_backend(monkeypatch):
    module = device_module(
        L2_cache_size=4 << 20,
        total_memory=192 << 30,
        multi_processor_count=304,
        gcnArchName="gfx942:sramecc+:xnack-",
    )
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    backend, device = open_device(Settings())
    assert (backend.name, device.torch_device) == ("rocm", "cuda:0")
    assert (device.details["target"], device.limits["lanes"]) == ("gfx942", 64)
    assert device.cache_bytes == 256 << 20
    with pytest.raises(hwbench.Unavailable, match="not a CUDA build"):
        opened("cuda")


@pytest.mark.parametrize(
    ("target", "gibibytes", "l2", "mebibytes"),
    [
        *[("gfx1201", 15.92, 8, 64), ("gfx1100", 23.98, 6, 96), ("gfx1100", 19.98, 6, 80)],
        *[("gfx90a", 63.98, 8, 8), ("gfx1399", 32, 8, 256)],
    ],
)
def test_an_amd_chip_has_its_own_cache_size(monkeypatch, target, gibibytes, l2, mebibytes):
    module = device_module(
        L2_cache_size=l2 << 20,
        total_memory=int(gibibytes * 2**30),
        multi_processor_count=32,
        gcnArchName=target,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    assert RocmDevice(0).cache_bytes == mebibytes << 20


def test_cupy_gets_a_stream_from_a_torch_without_the_stream_protocol(monkeypatch):
    streams = SimpleNamespace(from_external=lambda stream: stream.__cuda_stream__())
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(Stream=streams)))
    assert cupy_stream.__wrapped__(SimpleNamespace(cuda_stream=0x7F00)) == (0, 0x7F00)


def test_a_device_that_fails_to_open_is_named_when_the_run_takes_another(monkeypatch):
    def busy(index):
        raise RuntimeError("all devices are busy")

    monkeypatch.setattr(registry(), "problems", {})
    monkeypatch.setattr(registry().backend("cuda"), "open", busy)
    assert Bench(Settings()).environment().problems == {
        "backend cuda": "RuntimeError: all devices are busy"
    }
