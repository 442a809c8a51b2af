"""The vendors' toolchains that some tests need."""

import os
from pathlib import Path

import pytest
import torch

import hwbench_portable
import hwbench_rocm
from hwbench import Unavailable
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench_npu import toolchain as ascend_toolchain
from hwbench_rocm.programs import HipDevice
from hwbench_rocm.simulator import host
from hwbench_rocm.simulator.code_objects import cross_compiler
from hwbench_rocm.targets import SIMULATED, Target

HIP_OPS = ["sum_lstm", "rms_norm", "quant_matvec", "swin_stage"]


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("HWBENCH_REQUIRE_TOOLCHAINS") else pytest.skip)(
            f"needs {what}"
        )


def need_host_compiler():
    need(isinstance(host.host(), host.Host), "a C++ compiler with _Float16")


def need_cross_compiler():
    need(all(cross_compiler(Target(name)) for name in SIMULATED), "clang and lld, 20 or later")


def need_ascend_compiler():
    try:
        ascend_toolchain.find()
    except Unavailable as missing:
        need(False, f"the Ascend compiler: {missing}")


class _Recorder(HipDevice):
    torch_device = "meta"

    def __init__(self, target):
        self.target, self.limits, self.programs = target, target.limits(), []

    def require_compiler(self):
        pass

    def build(self, program):
        self.programs.append(program)

    def start(self, program, *launch):
        self.build(program)


def hip_programs(target, suite):
    """What the HIP kernels would compile for a suite. Nothing is run or allocated."""
    device = _Recorder(Target(target))
    for kernel in (k for k in registry().kernels(registry().backend("rocm")) if k.name == "hip"):
        op = registry().op(kernel.op)
        for case in suite_cases(op, suite):
            problem = Problem(op, case, 0, device)
            arguments = dict(problem.arguments)
            for name in arguments.keys() & problem.inputs.keys():
                place, dtype = problem.placement(name), getattr(torch, arguments[name].dtype)
                memory = torch.empty(place.length, dtype=dtype, device="meta")
                arguments[name] = memory.as_strided(place.shape, place.strides, place.offset)
            kernel.load(device)(**arguments)
    return device.programs


def hip_sources():
    """The kernels, every header that they may include, and the code that builds and reads them."""
    rocm, portable = (Path(package.__file__).parent for package in (hwbench_rocm, hwbench_portable))
    files = [
        *rocm.glob("kernels/*.h*"),
        *rocm.glob("simulator/include/**/*.h"),
        *portable.glob("*.h"),
    ]
    files += [rocm / "simulator/code_objects.py", rocm / "simulator/assembly.py"]
    return sorted(file.read_bytes() for file in files)
