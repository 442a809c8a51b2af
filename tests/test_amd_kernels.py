"""The HIP kernels in simulation, and a user's Triton kernel before AMD's compiler."""

import pytest
import torch

import hwbench
from edge_parts import assert_status, edge_parts
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench_rocm.targets import SIMULATED
from support import bench, evaluate
from toolchains import HIP_OPS, need_host_compiler

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.sim, pytest.mark.usefixtures("compiler_checks")]


def assert_hip_is_right(cases, target):
    need_host_compiler()
    for case in cases:
        result = evaluate(case.id, "hip", bench("rocm", "sim", target))
        assert_status(case, result, "unsupported" if case.parameters.get("grad") else "passed")


@pytest.mark.slow
@pytest.mark.parametrize("target", SIMULATED)
@pytest.mark.parametrize("op", HIP_OPS)
def test_the_hip_kernels_are_right(op, target):
    assert_hip_is_right(suite_cases(registry().op(op), "smoke"), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx1201", "gfx942"])
@pytest.mark.parametrize("cases", edge_parts(HIP_OPS))
def test_the_hip_kernels_pass_the_edge_suite_with_each_size_of_wave(cases, target):
    assert_hip_is_right(cases, target)


@triton.jit
def product(a, b, c, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)).to(tl.float16))


def test_a_users_triton_kernel_gets_its_figures_and_must_fit():
    device = bench("rocm", "sim", "gfx942").device

    def built(side, **options):
        with device.observe() as seen:
            product[(1,)](*torch.zeros(3, side, side).half().cuda(), side, **options)
        return seen.builds[0]

    small = built(32)
    assert small["matrix_instructions"] and small["registers"] and small["spills"] == 0
    with pytest.raises(hwbench.KernelFault, match="threads, Required: 2048, Hardware limit: 1024"):
        built(32, num_warps=32)
    with pytest.raises(hwbench.KernelFault, match=r"shared memory, Required: \d+, .* 65536"):
        built(256, num_warps=16)
