"""What NVIDIA's compiler says of a launch: its figures, or that it does not fit."""

import pytest
import torch

import hwbench
from launches import chip_of, launches
from support import bench, case_of

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.sim, pytest.mark.slow, pytest.mark.usefixtures("compiler_checks")]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_attentions_backward_pass_fits_a_t4(dtype):
    chip = chip_of("cuda", "sm_75")
    # Each takes seconds to compile, and the kernel for dk and dv holds as much as that for dq.
    _, dq, _ = launches(chip, case_of(f"attention[head_dim=128,dtype={dtype},grad=true]"))
    assert chip.compiler.check(dq)["shared_bytes"] <= 65536


@triton.jit
def product(a, b, c, steps, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        here = step * SIDE * SIDE + at
        total = tl.dot(tl.load(a + here), tl.load(b + here), total)
    tl.store(c + at, total)


def compiled_for(target, **options):
    with bench("cuda", "sim", target).device.observe() as seen:
        operands = torch.zeros(2, 2, 64, 64, dtype=torch.float16).cuda()
        compiled = product[(1,)](*operands, torch.zeros(64, 64).cuda(), 2, 64, **options)
    assert (compiled.n_regs, compiled.n_spills, compiled.metadata.shared) == tuple(
        seen.builds[0][name] for name in ("registers", "spills", "shared_bytes")
    )
    return seen.builds[0]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_a_users_kernel_gets_its_figures(target):
    build = compiled_for(target)
    assert build["configuration"] == "SIDE=64"
    assert build["registers"] and build["shared_bytes"] and build["matrix_instructions"]
    assert build["spills"] == 0


def test_what_does_not_fit_or_compile_fails():
    assert compiled_for("sm_80", maxnreg=32)["spills"] > 0
    assert compiled_for("sm_80", num_stages=8)["shared_bytes"] > 101376
    with pytest.raises(hwbench.KernelFault, match=r"shared memory, Required: \d+, .* 101376"):
        compiled_for("sm_89", num_stages=8)
    with pytest.raises(hwbench.KernelFault, match=r"rejected for sm_80 .* num_ctas"):
        compiled_for("sm_80", num_ctas=2)
