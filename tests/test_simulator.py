from itertools import product

import pytest
import torch

import hwbench
from edge_parts import assert_status, some_quick_and_the_rest_slow, uses_fp8
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from support import bench, evaluate, softmax

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
load, rsqrt = tl.load, libdevice.rsqrt
pytestmark = pytest.mark.sim


def sim(backend="npu", target=None):
    return bench(backend, "sim", target)


@triton.jit
def softmax_kernel(x, y, cols, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.arange(0, BLOCK)
    start = tl.program_id(0) * cols
    logits = tl.load(x + start + at, mask=(at < cols) | (BUG == 1), other=0.0)
    logits = tl.where(at < cols, logits.to(tl.float64 if BUG == 3 else tl.float32), float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 0))
    tl.store(y + start + at, powers / tl.sum(powers, 0), mask=at < cols + (BUG == 2))


def users_softmax(bug=0):
    def kernel(x):
        y = torch.empty_like(x)
        softmax_kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), bug)
        return y

    return kernel


@pytest.mark.parametrize("cases", some_quick_and_the_rest_slow(every=13))
def test_the_portable_kernels_pass_the_edge_cases(cases):
    for case in cases:
        assert_status(case, evaluate(case.id, "triton", sim()), "passed")
        # Ascend has no FP8. test_serving.py has the caches.
        if uses_fp8(case.id) and "cache_format" not in case.parameters:
            assert_status(case, evaluate(case.id, "triton", sim("cuda", "sm_90")), "passed")


@pytest.mark.slow
@pytest.mark.parametrize("op", registry().ops)
def test_the_portable_kernels_pass_with_other_chips_limits(op):
    chips = [("cuda", "sm_80"), ("cuda", "sm_90"), ("rocm", "gfx1201"), ("rocm", "gfx942")]
    cases = suite_cases(registry().op(op), "smoke")[1:]
    assert cases
    for case, chip in product(cases, chips):
        result = evaluate(case.id, "triton", sim(*chip))
        expected = "unsupported" if uses_fp8(case.id) and "sm_80" in chip else "passed"
        assert result.status == expected, (case.id, chip, result.reason)


def test_traffic_is_counted_exactly():
    result = evaluate("softmax[rows=3,cols=17,dtype=bfloat16]", users_softmax(), sim())
    assert (result.status, result.timing) == ("passed", None)
    assert vars(result.traffic) == {
        "launches": 1,
        "bytes_loaded": 102,
        "bytes_stored": 102,
        "least_bytes": 204,
        "accesses": 6,
        "uncoalesced_accesses": 0,
        "lanes": 192,
        "idle_lanes": 90,
    }


@pytest.mark.parametrize(("bug", "verb"), [(1, "loads"), (2, "stores")])
def test_one_element_out_of_bounds_fails_even_if_the_answer_is_right(bug, verb):
    result = evaluate("softmax[rows=3,cols=15]", users_softmax(bug), sim())
    assert result.status == "failed"
    assert f"{verb} out of bounds in program (2, 0, 0): offset 45 from" in result.reason


def test_a_fault_cannot_be_swallowed():
    def kernel(x):
        try:
            return users_softmax(bug=1)(x)
        except Exception:
            return users_softmax()(x)

    assert evaluate("softmax[rows=3,cols=15]", kernel, sim()).status == "failed"


def test_the_chips_dtypes_and_grid_limit():
    case, uses_float64 = "softmax[rows=2,cols=8,dtype=float32]", users_softmax(bug=3)
    assert evaluate(case, uses_float64, sim("cuda")).status == "passed"
    assert "float64, which Ascend910B3 does not have" in evaluate(case, uses_float64, sim()).reason
    too_many = evaluate("softmax[rows=65536,cols=2]", users_softmax(), sim())
    assert too_many.status == "failed"
    assert "grid limit of Ascend910B3 is 65535" in too_many.reason


@triton.jit
def copy_kernel(x, y):
    tl.store(y, tl.load(x))


def test_each_axis_of_a_grid_has_its_limit():
    refused = pytest.raises(hwbench.KernelFault, match="65536 programs along axis 1")
    with refused, sim("cuda").device.observe():
        copy_kernel[(1, 65536)](*torch.ones(2, 1).cuda())


def test_a_launch_is_counted_by_the_outermost_observer():
    device = sim().device
    with device.observe() as seen, device.observe():
        copy_kernel[(1,)](*torch.ones(2, 1).npu())
    assert (seen.launches, seen.bytes_loaded) == (1, 4)


def test_torch_is_never_passed_off_as_simulated():
    def with_a_decoy(x):
        users_softmax()(x)
        return softmax(x)

    def overwritten(x):
        return users_softmax()(x).copy_(softmax(x))

    for kernel in ("torch", softmax, with_a_decoy, overwritten):
        assert evaluate("softmax[rows=2,cols=8]", kernel, sim()).status == "unsupported"
    assert evaluate("rms_norm", "cuda", sim("cuda")).status == "unsupported"
    mixed = evaluate("softmax[rows=2,cols=8]", lambda x: users_softmax()(x) * 1, sim())
    assert "torch ran these on the CPU, outside the simulator: mul" in mixed.notes


@triton.jit
def dot_kernel(a, b, c):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@pytest.mark.parametrize(("backend", "status"), [("cuda", "failed"), ("npu", "passed")])
def test_dot_defaults_to_tf32_where_the_chip_does(backend, status):
    def kernel(a, b, c):
        dot_kernel[(1,)](a, b, c)

    assert evaluate("matmul[m=16,n=16,k=16,dtype=float32]", kernel, sim(backend)).status == status
    assert (
        evaluate("matmul[m=16,n=16,k=16,dtype=bfloat16]", kernel, sim(backend)).status == "passed"
    )


@triton.jit
def bfloat16_kernel(wide, narrow, out, scale, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(wide + at).to(tl.bfloat16), tl.load(narrow + at)
    tl.store(out + at, a)
    tl.store(out + N + at, a * b + 0.3)
    tl.store(out + 2 * N + at, tl.where(a < b, -a, tl.abs(b)))
    tl.store(out + 3 * N + at, a.to(tl.float16))
    tl.store(out + 4 * N + at, b * scale)
    tl.store(out + 5 * N + at, at * 3)


def test_bfloat16_is_bit_exact():
    wide, narrow = torch.randn(2, 1024, generator=torch.Generator().manual_seed(0))
    wide[:5] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1.999999, 3.4e38, 1e-40])
    a, b = wide.bfloat16(), narrow.bfloat16()
    out = torch.zeros(6, 1024, dtype=torch.bfloat16)
    with sim().device.observe():
        bfloat16_kernel[(1,)](wide, b, out, 0.3, 1024)
    expected = [
        a,
        a * b + torch.tensor(0.3).bfloat16(),
        torch.where(a < b, -a, b.abs()),
        a.half(),
        b.float() * 0.3,
        torch.arange(1024) * 3,
    ]
    for got, wanted in zip(out, expected, strict=True):
        assert torch.equal(got, wanted.bfloat16())


@triton.jit
def idioms_kernel(x, out, highest):
    at = tl.arange(0, 4)
    narrow = load(x + at)
    tl.store(out + at, tl.cumsum(narrow, 0))
    tl.store(out + 4, tl.argmax(narrow, 0))
    tl.store(out + 5, rsqrt(tl.sum(narrow.to(tl.float32), 0) + 11))
    tl.atomic_max(highest, tl.max(narrow.to(tl.float32), 0))


def test_what_people_write_runs():
    x = torch.tensor([-1.0, 2.0, -8.0, 0.0], dtype=torch.bfloat16)
    out, highest = torch.zeros(6), torch.zeros(1)
    with sim().device.observe():
        idioms_kernel[(1,)](x, out, highest)
    assert (out.tolist(), highest.item()) == ([-1, 1, -7, -7, 1, 0.5], 2)
    assert (load, rsqrt) == (tl.load, libdevice.rsqrt)


@triton.jit
def assembly_kernel(x):
    value = tl.load(x)
    tl.store(
        x, tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [value], tl.float32, True, 1)
    )


def test_inline_assembly_is_unsupported_and_a_mistyped_option_crashes():
    case = "softmax[rows=1,cols=8,dtype=float32]"
    declined = evaluate(case, lambda x: assembly_kernel[(1,)](x), sim())
    assert declined.status == "unsupported"
    assert "inline assembly (tl.inline_asm_elementwise: ex2.approx.f32" in declined.reason
    mistyped = evaluate(case, lambda x, y: softmax_kernel[(1,)](x, y, 8, 8, 0, num_warp=4), sim())
    assert (mistyped.status, "num_warps?" in mistyped.reason) == ("crashed", True)


def test_simulating_leaves_triton_as_it_was():
    before = [dict(vars(owner)) for owner in (tl, tl.core, tl.tensor, triton.JITFunction)]
    evaluate("softmax[rows=3,cols=15]", users_softmax(bug=1), sim())
    assert [dict(vars(owner)) for owner in (tl, tl.core, tl.tensor, triton.JITFunction)] == before


def test_the_canary_refuses_a_triton_on_which_the_engine_goes_wrong(monkeypatch):
    from hwbench_portable.simulator.engine import arithmetic

    monkeypatch.setattr(arithmetic, "numbers", lambda block: block.data)
    with pytest.raises(hwbench.Unavailable, match="bfloat16 arithmetic is wrong"):
        hwbench.open_backend("npu", mode="sim")


def test_the_op_interface_simulates_forward_and_backward():
    x = torch.randn(3, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    y = hwbench.open_backend("rocm", mode="sim").ops.softmax(x=x)
    got, expected = (torch.autograd.grad(out[:, 0].sum(), x) for out in (y, x.softmax(-1)))
    torch.testing.assert_close(got, expected)
