"""The ROCm and Ascend device paths, against stand-ins for what the vendors' packages provide."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hwbench
from hwbench.bench import Bench
from hwbench.opening import open_device
from hwbench.plugins import registry
from hwbench.settings import Settings
from support import write


def device_module(**properties):
    return SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 4,
        set_device=lambda index: None,
        get_device_properties=lambda index: SimpleNamespace(name="stand-in", **properties),
    )


@pytest.fixture
def npu(monkeypatch):
    @contextmanager
    def profile(activities, on_trace_ready):
        yield
        write(
            Path(on_trace_ready) / "run_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv",
            "Name,Type,Start Time(us),Duration(us)\nInvert,Invert,1766678400000001.234\t,2.5\n",
        )

    module = device_module(L2_cache_size=192 << 20, vector_core_num=48)
    profiler = SimpleNamespace(
        profile=profile, ProfilerActivity=SimpleNamespace(NPU=1), tensorboard_trace_handler=str
    )
    package = SimpleNamespace(
        __spec__=ModuleSpec("torch_npu", None), __version__="2.7.1", npu=module, profiler=profiler
    )
    monkeypatch.setitem(sys.modules, "torch_npu", package)
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.delenv("TILE_FWK_DEVICE_ID", raising=False)
    yield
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


def test_a_device_variable_that_is_not_an_integer(monkeypatch):
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "first")
    with pytest.raises(
        hwbench.UsageError, match="TILE_FWK_DEVICE_ID must be an integer, not 'first'"
    ):
        opened("npu")


def test_the_npu_describes_itself_and_reads_its_profilers_table(npu):
    device = opened("npu")
    assert (device.limits["programs"], device.reference_device) == (48, "cpu")
    assert device.trace(lambda: None) == [("Invert", 1766678400000001234, 1766678400000003734)]


def test_a_rocm_build_belongs_to_the_rocm_backend(monkeypatch):
    module = device_module(
        L2_cache_size=4 << 20, multi_processor_count=304, gcnArchName="gfx942:sramecc+:xnack-"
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


def test_a_device_that_fails_to_open_is_named_when_the_run_takes_another(monkeypatch):
    def busy(index):
        raise RuntimeError("all devices are busy")

    monkeypatch.setattr(registry(), "problems", {})
    monkeypatch.setattr(registry().backend("cuda"), "open", busy)
    assert Bench(Settings()).environment().problems == {
        "backend cuda": "RuntimeError: all devices are busy"
    }
