"""Every Triton kernel as a cubin, at the launches that real models make."""

import pytest
import torch

import hwbench
from hwbench.plugins.registry import registry
from launches import chip_of, distinct_launches, launches
from support import bench, case_of

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.sim, pytest.mark.slow, pytest.mark.usefixtures("compiler_checks")]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("op", registry().ops)
def test_the_triton_kernels_compile_and_fit(op, target):
    chip = chip_of("cuda", target)
    found, declined = distinct_launches(chip, op, "models")
    assert found and not declined
    for case, launch in found:
        assert 0 < chip.compiler.check(launch)["registers"] <= 255, case


def test_attentions_backward_pass_fits_a_t4():
    chip = chip_of("cuda", "sm_75")
    _, *backward = launches(chip, case_of("attention[head_dim=128,dtype=float16,grad=true]"))
    needed = [chip.compiler.check(launch)["shared_bytes"] for launch in backward]
    assert len(needed) == 2 and max(needed) <= 65536


@triton.jit
def product(a, b, c, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    side, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    left = tl.load(a + side[:, None] * DEPTH + depth[None, :])
    right = tl.load(b + depth[:, None] * SIDE + side[None, :])
    tl.store(c + side[:, None] * SIDE + side[None, :], tl.dot(left, right))


def compiled_for(target, side, depth, **options):
    with bench("cuda", "sim", target).device.observe() as seen:
        operands = torch.zeros(2, side * depth, dtype=torch.float16)
        compiled = product[(1,)](*operands, torch.zeros(side * side), side, depth, **options)
    assert (compiled.n_regs, compiled.n_spills, compiled.metadata.shared) == tuple(
        seen.builds[0][name] for name in ("registers", "spills", "shared_bytes")
    )
    return seen.builds[0]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_a_users_kernel_gets_its_figures(target):
    build = compiled_for(target, 64, 16)
    assert build["configuration"] == "SIDE=64, DEPTH=16"
    assert build["registers"] and build["shared_bytes"] and build["matrix_instructions"]
    assert build["spills"] == 0


def test_what_does_not_fit_or_compile_fails():
    assert compiled_for("sm_80", 64, 16, maxnreg=32)["spills"] > 0
    assert compiled_for("sm_90", 64, 512)["shared_bytes"] == 128 << 10
    with pytest.raises(hwbench.KernelFault, match=r"shared memory, Required: 262144, .* 232448"):
        compiled_for("sm_90", 64, 1024)
    with pytest.raises(hwbench.KernelFault, match=r"rejected for sm_80 .* num_ctas"):
        compiled_for("sm_80", 64, 16, num_ctas=2)
