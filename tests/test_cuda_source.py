"""A user's .cu file, against a stand-in for CuPy that compiles with the real NVRTC."""

import ctypes
import os
import sys
from collections import namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from environments import ROOT
from hwbench import Unavailable, UsageError
from hwbench_cuda.device import CudaDevice
from support import write
from test_compile import nvrtc  # noqa: F401

BLEND = ROOT / "examples/replay/cuda/blend.cu"
TEMPLATED = """\
    #include "factor.cuh"
    namespace image {
    template <int N> __global__ void scale(float* x, const float* bias, double by, bool on) {
      x[N] *= FACTOR * by;
    }
    }
"""


class CompileException(Exception):
    pass


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, launches):
        self.launches = launches

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        assert type(grid) is type(block) is tuple
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        self.launches.append((grid, block, args, shared_mem, stream))


@pytest.fixture
def device(nvrtc, monkeypatch):  # noqa: F811
    launches = []

    def raw_module(*, code, options, name_expressions):
        assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"", 0, None, None)
        for name in name_expressions:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        flags = [*options, "-ftz=true", "-arch=sm_90", "--device-as-default-execution-space"]
        encoded = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = nvrtc.nvrtcCompileProgram(program, len(flags), encoded)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

        def get_function(name):
            if status:
                raise CompileException(log.value.decode())
            assert name in name_expressions
            return RawKernel(launches)

        return SimpleNamespace(get_function=get_function)

    cuda = SimpleNamespace(
        compiler=SimpleNamespace(CompileException=CompileException),
        Stream=SimpleNamespace(from_external=lambda stream: ("CuPy's", *stream.__cuda_stream__())),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(RawModule=raw_module, cuda=cuda))
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    stream = namedtuple("Stream", "cuda_stream")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream(0x100 + index))
    device = CudaDevice.__new__(CudaDevice)
    device.name, device.index, device.launches = "stand-in", 1, launches
    return device


def test_the_example_is_launched_on_torchs_stream(device):
    frame, sizes = torch.zeros(9, dtype=torch.uint8)[1:], (np.int32(60), np.int32(64))
    device.load_source(BLEND, "blend")([2, 1, 1], [32, 1, 1], [frame, None, *sizes], 64 << 10)
    ((grid, block, arguments, shared, stream),) = device.launches
    assert (grid, block, shared) == ((2, 1, 1), (32, 1, 1), 64 << 10)
    assert repr(arguments) == repr((np.uint64(frame.data_ptr()), np.uint64(0), *sizes))
    assert stream == ("CuPy's", 0, 0x101)


def test_a_template_with_a_header_beside_it(device, tmp_path):
    write(tmp_path / "factor.cuh", "#define FACTOR 2\n")
    launch = device.load_source(write(tmp_path / "k.cu", TEMPLATED), "image::scale<3>")
    launch((1,), (1,), [torch.zeros(4), None, np.float64(2), np.True_], 0)
    assert len(device.launches) == 1


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ([np.int32(1)], "does not have 3 parameters"),
        ([np.int32(1)] * 3, "does not have 5 parameters"),
        ([np.int64(1), np.int32(1)], "parameter 3 is no int64"),
        ([np.int32(1), np.float32(1)], "parameter 4 is no float32"),
    ],
)
def test_arguments_that_do_not_fit_are_not_launched(device, numbers, cause):
    with pytest.raises(UsageError, match=cause):
        device.load_source(BLEND, "blend")((1,), (1,), [None, None, *numbers], 0)
    assert not device.launches


def test_what_does_not_build(device, tmp_path):
    with pytest.raises(UsageError, match='"blnd" is undefined'):
        device.load_source(BLEND, "blnd")
    with pytest.raises(UsageError, match=r"factor\.cuh"):
        device.load_source(write(tmp_path / "k.cu", TEMPLATED), "image::scale<3>")
    with pytest.raises(Unavailable, match=r"does not run \.hip files"):
        device.load_source(tmp_path / "k.hip", "k")
