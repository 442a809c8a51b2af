"""Every Triton and HIP kernel before each vendor's compiler, at each launch that its cases make."""

from itertools import chain

import pytest

from edge_parts import uses_fp8
from hwbench.plugins.registry import registry
from hwbench_rocm.simulator.code_objects import compile_for_chip, cross_compiler
from hwbench_rocm.targets import SIMULATED, Target
from toolchains import HIP_OPS, hip_programs, hip_sources, need_ascend_compiler, need_cross_compiler

pytest.importorskip("triton")
from launches import chip_of, distinct_launches

pytestmark = [pytest.mark.sim, pytest.mark.slow, pytest.mark.usefixtures("compiler_checks")]

SUITES = ("smoke", "models", "edge")
# WMMA has no float32 operands, so only their other cases count.
ON_MATRIX_CORES = ("matmul", "attention", "swin_stage")


def builds_for(backend, targets, op, suites):
    """Each chip, case and launch; and for each target, the cases that it declines."""
    builds, declined = [], {}
    for target in targets:
        chip = chip_of(backend, target)
        found, declined[target] = distinct_launches(chip, op, *suites)
        builds += [(chip, case, launch) for case, launch in found]
    return builds, declined


def assert_fits_amd(build, target, where):
    assert build["spills"] == 0, (target, where, build)
    assert 0 < build["registers"] <= 512 and build["shared_bytes"] <= Target(target).lds_bytes


@pytest.mark.parametrize("op", registry().ops)
def test_the_triton_kernels_fit_amds_chips_and_do_not_spill(op, record):
    builds, declined = builds_for("rocm", SIMULATED, op, ["smoke", "models"])
    assert not any(declined.values())
    with record.launches(f"{op}: Triton for AMD", builds) as chosen:
        for chip, case, launch in chosen:
            assert_fits_amd(build := chip.compiler.check(launch), chip.name, case)
            if op in ON_MATRIX_CORES and "float32" not in case:
                assert build["matrix_instructions"], (chip.name, case)


@pytest.mark.parametrize("op", registry().ops)
def test_the_triton_kernels_fit_nvidias_chips(op, record):
    builds, declined = builds_for("cuda", ["sm_80", "sm_90"], op, ["models"])
    # Triton has float8_e4m3fn from sm_89 on.
    assert all(map(uses_fp8, declined["sm_80"])) and not declined["sm_90"]
    with record.launches(f"{op}: Triton for NVIDIA", builds) as chosen:
        for chip, case, launch in chosen:
            assert 0 < chip.compiler.check(launch)["registers"] <= 255, (chip.name, case)


@pytest.mark.parametrize("op", [op for op in registry().ops if not uses_fp8(f"{op}[")])
def test_the_triton_kernels_pass_ascends_compiler(op, record):
    need_ascend_compiler()
    builds, declined = builds_for("npu", ["Ascend910B3"], op, SUITES)
    # Only FP8, and what no chip takes.
    if others := {case for case in declined["Ascend910B3"] if not uses_fp8(case)}:
        assert others <= distinct_launches(chip_of("cuda"), op, *SUITES)[1].keys()
    with record.launches(f"{op}: Triton for Ascend", builds) as chosen:
        for chip, case, launch in chosen:
            assert chip.compiler.check(launch)["compiler"].startswith("triton-ascend"), case


@pytest.mark.parametrize("name", SIMULATED)
def test_the_hip_kernels_fit_and_do_not_spill(name, record):
    need_cross_compiler()
    target = Target(name)
    programs = list(dict.fromkeys(chain(*(hip_programs(name, suite) for suite in SUITES))))
    assert {program.entry for program in programs} == set(HIP_OPS)
    content = (
        cross_compiler(target).banner,
        target.lds_bytes,
        [p.macros for p in programs],
        hip_sources(),
    )
    with record.builds(f"HIP for {name}", programs, content) as chosen:
        for program in chosen:
            assert_fits_amd(build := compile_for_chip(program, target), name, program)
            assert bool(build["matrix_instructions"]) == (program.entry == "swin_stage")
