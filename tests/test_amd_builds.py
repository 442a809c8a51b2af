"""Every HIP and Triton kernel as a code object for each AMD chip."""

import pytest
import torch

import hwbench
from edge_parts import assert_status, edge_parts
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench_rocm.simulator.code_objects import compile_for_chip
from hwbench_rocm.targets import SIMULATED, Target
from launches import chip_of, distinct_launches
from support import bench, evaluate
from toolchains import hip_programs, need_cross_compiler, need_host_compiler

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.sim, pytest.mark.usefixtures("compiler_checks")]

HIP_OPS = ["sum_lstm", "rms_norm", "quant_matvec", "swin_stage"]


def assert_fits(build, target, where):
    assert build["spills"] == 0, (where, build)
    assert 0 < build["registers"] <= 512 and build["shared_bytes"] <= Target(target).lds_bytes


@pytest.mark.slow
@pytest.mark.parametrize("target", SIMULATED)
@pytest.mark.parametrize("op", registry().ops)
def test_the_triton_kernels_fit_and_do_not_spill(op, target):
    chip = chip_of("rocm", target)
    for suite in ("smoke", "models"):
        found, declined = distinct_launches(chip, op, suite)
        assert found and not declined
        for case, launch in found:
            assert_fits(build := chip.compiler.check(launch), target, case)
            # WMMA has no float32 operands.
            if op in ("matmul", "attention", "swin_stage") and "float32" not in case:
                assert build["matrix_instructions"], case


@pytest.mark.slow
@pytest.mark.parametrize("target", SIMULATED)
def test_the_hip_kernels_fit_and_do_not_spill(target):
    need_cross_compiler()
    programs = {p for suite in ("smoke", "edge", "models") for p in hip_programs(target, suite)}
    assert {program.entry for program in programs} == set(HIP_OPS)
    for program in programs:
        assert_fits(build := compile_for_chip(program, Target(target)), target, program)
        assert bool(build["matrix_instructions"]) == (program.entry == "swin_stage")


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
