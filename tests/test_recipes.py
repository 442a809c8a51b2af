"""The simulator's short cuts for operators give what Triton's interpreter gives without them."""

import pytest
import torch

import hwbench
from support import bench

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim

DTYPES = [torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32]
RESULTS = 16


@triton.jit
def operators_kernel(left, right, out, n):
    at, row = tl.arange(0, 4), tl.program_id(0)
    a, b = tl.load(left + row * 4 + at)[:, None], tl.load(right + row * 4 + at)[None, :]
    one = tl.load(right + row)
    # Pairs such as these differ only in a scalar's type or sign, or in an operand's place.
    results = (
        *(a + b, a * a + b, a * (a + 1) + b, a - b, b - a, one - a + b, (a - one) * b),
        *(a * 1 + b, a * 1.0 + b, 1 / (a * b * 0.0), 1 / (a * b * -0.0), (n - row) // 3 + a * b),
        *(tl.where(a < b, a, 2), tl.maximum(a, b), -a.to(tl.int16) >> (b.to(tl.int16) & 3)),
        a.to(tl.float32).to(tl.int32, bitcast=True) % 1000 + b,
    )
    for i in tl.static_range(len(results)):
        tl.store(out + (row * len(results) + i) * 16 + at[:, None] * 4 + at[None, :], results[i])


def simulated(left, right):
    out = torch.zeros(len(left), RESULTS, 4, 4, dtype=torch.float64)
    with bench("cuda", "sim").device.observe():
        operators_kernel[(len(left),)](left, right, out, 2)
    return out.view(torch.int64)


@pytest.mark.parametrize("second", DTYPES, ids=str)
@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_the_bits_are_the_same(first, second, monkeypatch):
    values = torch.rand(2, 4, 4, generator=torch.Generator().manual_seed(0)) * 100 + 1
    operands = values[0].to(first), values[1].to(second)
    quick = simulated(*operands)
    monkeypatch.setattr("hwbench_portable.simulator.interpreter.use_recipes", lambda _: None)
    assert torch.equal(quick, simulated(*operands))


def test_known_types_are_not_checked_again(monkeypatch):
    from hwbench_portable.simulator import recipes

    follow, followed = recipes._Recipe.follow, []
    monkeypatch.setattr(recipes._Recipe, "follow", lambda *a: followed.append(1) or follow(*a))
    simulated(*torch.ones(2, 10, 4))
    assert len(followed) > 8 * 100


@triton.jit
def unsigned_kernel(x):
    at = tl.arange(0, 4)
    tl.store(x + at, tl.load(x + at).to(tl.uint32, bitcast=True) + 1)


def test_what_one_chip_allows_another_still_refuses():
    x = torch.zeros(4, dtype=torch.int32)
    with bench("cuda", "sim").device.observe():
        unsigned_kernel[(3,)](x)
    assert x.tolist() == [3] * 4
    with pytest.raises(hwbench.KernelFault, match="uint32"), bench("npu", "sim").device.observe():
        unsigned_kernel[(3,)](x)
