"""Kernels that are right only by luck: of the programs' order, of a chip's habits, or of a host."""

from functools import partial

import numpy as np
import pytest
import torch

import hwbench
from simulating import fault_of, line_of, simulated
from support import bench, evaluate

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim


@triton.jit
def split_kernel(a, b, c, parts, state, HOW: tl.constexpr):
    at, me = tl.arange(0, 16), tl.program_id(0)
    tile = at[:, None] * 16 + at[None, :]
    left = tl.load(a + at[:, None] * 64 + me * 16 + at[None, :])
    part = tl.dot(left, tl.load(b + me * 256 + tile), input_precision="ieee")
    if HOW == "last to come" or HOW == "last id":
        tl.store(parts + me * 256 + tile, part)
        tl.debug_barrier()
        arrived = tl.atomic_add(state, 1)
        if (arrived if HOW == "last to come" else me) == 3:
            tl.store(
                c + tile, tl.sum(tl.load(parts + tl.arange(0, 4)[:, None, None] * 256 + tile), 0)
            )
    else:
        if HOW == "in turn":
            while tl.atomic_add(state + 1, 0) != me:
                pass
        while tl.atomic_cas(state, 0, 1) == 1:
            pass
        if (me if HOW == "first id" else tl.atomic_add(state + 1, 0)) != 0:
            part += tl.load(c + tile)
        tl.store(c + tile, part)
        tl.debug_barrier()
        tl.atomic_add(state + 1, 1)
        tl.atomic_xchg(state, 0)


@pytest.mark.parametrize("how", ["last to come", "last id", "first to come", "first id", "in turn"])
def test_programs_that_meet_at_an_atomic_may_come_in_any_order(how):
    def matmul(a, b):
        c, parts = a.new_zeros(16, 16), a.new_zeros(4, 16, 16)
        split_kernel[(4,)](a, b, c, parts, a.new_zeros(2, dtype=torch.int32), how)
        return c

    result = evaluate("matmul[m=16,n=16,k=64,dtype=float32]", matmul, bench("cuda", "sim", None))
    assert result.status == ("failed" if how.endswith("id") else "passed"), result.reason
    if how.endswith("id"):
        assert result.reason.startswith("with the programs of split_kernel in reverse order: ")


@triton.jit
def integer_kernel(counts, y, HOW: tl.constexpr, GUARDED: tl.constexpr):
    at = tl.arange(0, 4)
    count = tl.load(counts + at)
    if HOW == "shift":
        value, is_safe = (1 << count) - 1, count < 32
    else:
        value, is_safe = 64 // count if HOW == "quotient" else 64 % count, count != 0
    tl.store(y + at, tl.where(is_safe, value, -1) if GUARDED else value)


@pytest.mark.parametrize(
    ("how", "cause", "right"),
    [
        ("shift", "y[3] is undefined: it comes from a shift", [7, 0, 2**31 - 1, -1]),
        ("quotient", "y[1] is undefined: it comes from an integer division", [21, -1, 2, 2]),
        ("remainder", "y[1] is undefined: it comes from an integer division", [1, -1, 2, 0]),
    ],
)
def test_what_chips_compute_differently_is_undefined(how, cause, right):
    counts, y = torch.tensor([3, 0, 31, 32]).int(), torch.zeros(4).int()
    assert fault_of(lambda: integer_kernel[(1,)](counts, y, how, False), y=y).startswith(cause)
    with simulated(y=y):
        integer_kernel[(1,)](counts, y, how, True)
    assert y.tolist() == right


@triton.jit
def counting_kernel(y, count, HOW: tl.constexpr):
    last = 0
    for turn in range(count):
        last = turn
    if HOW == "unrolled":
        for turn in tl.static_range(3):
            tl.store(y, turn)
    tl.store(y, last if HOW == "kept" else turn)


def test_a_loops_counter_does_not_outlive_it():
    y = torch.zeros(1)
    found = fault_of(lambda: counting_kernel[(1,)](y, 3, "counter"), y=y)
    assert f"the counter of the loop at {line_of(counting_kernel, 'range(count)')}" in found
    for how in ("kept", "unrolled"):
        with simulated(y=y.zero_()):
            counting_kernel[(1,)](y, 3, how)
        assert y.item() == 2


@triton.jit
def positives_kernel(x, y):
    tl.store(y, tl.sum(tl.load(x + tl.arange(0, 4)) > 0))


@pytest.mark.parametrize(
    "work", [lambda x: x.mul_(2), lambda x: x.flip(0), lambda x: torch.cat([x[2:], x[:2]])]
)
def test_torch_does_not_make_an_undefined_value_defined(work):
    def launch(written):
        scratch, y = torch.full((4,), torch.nan), torch.zeros(1)
        with simulated(y=y) as seen:
            seen.unwritten.append(scratch)
            scratch[:written] = 1
            positives_kernel[(1,)](work(scratch), y)
        return y.item()

    assert launch(written=4) == 4
    with pytest.raises(hwbench.KernelFault, match=r"y\[0\] is undefined"):
        launch(written=3)


@triton.jit
def scratch_kernel(x, scratch, y, SHIFT: tl.constexpr, WAITS: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(scratch + at, tl.load(x + at))
    if WAITS:
        tl.debug_barrier()
    tl.store(y + at, tl.load(scratch + (at ^ SHIFT)))


@triton.jit
def halves_kernel(x, scratch, y):
    at, half = tl.arange(0, 4), tl.arange(0, 2)
    tl.store(scratch + half, tl.load(x + half))
    tl.store(scratch + 2 + half, tl.load(x + 2 + half))
    tl.store(y + at, tl.load(scratch + (at ^ 1)), mask=at < 2)


def test_a_load_is_held_against_more_than_the_last_store():
    x, y = torch.ones(4), torch.zeros(4)
    found = fault_of(lambda: halves_kernel[(1,)](x, torch.zeros(4), y), y=y)
    assert f"stores at {line_of(halves_kernel, 'scratch + half')}, with no" in found


def test_a_lane_needs_a_barrier_to_load_what_another_has_stored():
    x, y = torch.arange(1.0, 9), torch.zeros(8)

    def launch(shift, waits):
        scratch_kernel[(2,)](x, torch.zeros_like(x), y, shift, waits)

    found = fault_of(lambda: launch(1, False), y=y)
    assert f"a race on scratch: the load at {line_of(scratch_kernel, 'SHIFT)))')} reads" in found
    for backend, shift, waits in (("cuda", 1, True), ("cuda", 0, False), ("npu", 1, False)):
        with simulated(backend, y=y):
            launch(shift, waits)
        assert y.tolist() == [1 + (at ^ shift) for at in range(8)]


@triton.jit
def in_place_kernel(x, HOW: tl.constexpr, WAITS: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = x + tl.program_id(0) * WIDTH
    value = tl.load(row + at)
    if HOW == "rotated":
        value -= tl.load(row + (at + WIDTH // 2) % WIDTH)
    elif HOW == "by its first":
        value -= tl.load(row)
    elif HOW == "clamped":
        value -= tl.where(at < 9, tl.load(row + tl.minimum(at, 8)), 0)
    elif HOW == "flipped":
        value -= tl.flip(tl.load(row + WIDTH - 1 - at), 0)
    if WAITS:
        tl.debug_barrier()
    tl.store(row + at, value)


@pytest.mark.parametrize(("how", "line"), [("rotated", "% WIDTH"), ("by its first", "load(row)")])
def test_a_lane_needs_a_barrier_to_overwrite_what_another_loads(how, line):
    x = torch.arange(1.0, 513).view(2, 256)
    y = x.clone()
    found = fault_of(lambda: in_place_kernel[(2,)](y, how, False, 256), y=y)
    assert f"a race on x: the load at {line_of(in_place_kernel, line)} reads" in found
    assert f"stores at {line_of(in_place_kernel, 'tl.store')}, with no" in found
    for backend, waits, width, warps in (
        ("cuda", True, 256, 4),
        ("npu", False, 256, 4),
        ("cuda", False, 256, 1),
        ("cuda", False, 32, 4),
        ("rocm", False, 32, 4),
    ):
        rows = x.view(-1, width)
        with simulated(backend, y=y.copy_(x)):
            in_place_kernel[(len(rows),)](y, how, waits, width, num_warps=warps)
        taken = rows.roll(width // 2, 1) if how == "rotated" else rows[:, :1]
        assert torch.equal(y.view(-1, width), rows - taken)


def test_an_autotuners_single_warp_does_not_hide_a_race_of_its_other_configurations():
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 4)]
    tuned, y = triton.autotune(configs, key=[])(in_place_kernel), torch.arange(1.0, 257)
    assert "a race on x" in fault_of(lambda: tuned[(1,)](y, "rotated", False, 256), y=y)


@triton.jit
def swapping_kernel(x, APART: tl.constexpr, BY_COLUMNS: tl.constexpr):
    rows, cols = tl.arange(0, 4), tl.arange(0, 64)
    at = rows[None, :] * 64 + cols[:, None] if BY_COLUMNS else rows[:, None] * 64 + cols[None, :]
    tl.store(x + at, tl.load(x + at) - tl.load(x + (at ^ APART)))


@pytest.mark.parametrize("by_columns", [False, True])
def test_neighbours_in_one_warp_need_no_barrier_to_swap_in_place(by_columns):
    x, y = torch.arange(1.0, 257), torch.empty(256)
    for apart in (1, 16):
        with simulated(y=y.copy_(x)):
            swapping_kernel[(1,)](y, apart, by_columns)
        assert torch.equal(y, x - x[torch.arange(256) ^ apart])
    for apart in (32, 64):
        launch = partial(swapping_kernel[(1,)], y.copy_(x), apart, by_columns)
        assert "a race on x" in fault_of(launch, y=y)


def test_a_batch_that_has_ended_keeps_no_loads(monkeypatch):
    from hwbench_portable.simulator.engine import execution

    batches = []
    monkeypatch.setattr(execution, "_print", batches.append)
    with simulated():
        copy_kernel[(1,)](torch.ones(4), torch.zeros(4))
    assert batches
    assert not any(batch.unordered.loads for batch in batches)


@triton.jit
def transposing_kernel(x):
    at = tl.arange(0, 16)
    tl.store(x + at[:, None] + at[None, :] * 16, tl.load(x + at[:, None] * 16 + at[None, :]))


def test_an_overwritten_load_is_no_race_if_it_is_dropped_or_must_come_first():
    x = torch.arange(1.0, 257)
    for how, left in (("clamped", x * (x > 9)), ("flipped", x * 0)):
        y = x.clone()
        with simulated(y=y):
            in_place_kernel[(1,)](y, how, False, 256)
        assert torch.equal(y, left)
    with simulated(y=y.copy_(x)):
        transposing_kernel[(1,)](y)
    assert torch.equal(y.view(16, 16), x.view(16, 16).T)


@triton.jit
def copy_kernel(x, y):
    tl.store(y + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)))


def made_in_a_with(y):
    with y.device:
        return torch.ones(4)


def moved_if_need_be(y):
    x = torch.ones(4)
    return x if x.device == y.device else x.to(y.device)


def in_a_moved_module(y):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(torch.ones(4))
    return getattr(module, y.device.type)().weight


# As a module finds it that is imported before hwbench runs its code.
HAS_CUDA = False


def moved_in_vain(y):
    x = torch.ones(4)
    x.to(y.device)
    return x


@pytest.mark.parametrize("backend", ["cuda", "npu"])
def test_a_tensor_with_no_device_is_out_of_a_kernels_reach(backend):
    y, device = torch.zeros(4), bench(backend, "sim", None).device
    for make in (
        lambda y: torch.ones(4),
        lambda y: (torch.arange(8).to(y.dtype) * 2)[4:],
        lambda y: torch.empty_like(torch.tensor([1.0] * 4)),
        lambda y: torch.from_numpy(np.ones(4, np.float32)),
        lambda y: torch.nn.LayerNorm(4).float().weight,
        lambda y: (y + 1).cpu(),
        lambda y: (y + 1).to("cpu"),
        lambda y: torch.ones(4, device="cpu", dtype=y.dtype),
        lambda y: torch.ones(4, device=torch.device("cpu")),
        lambda y: torch.ones(4, device=torch.ones(1).device),
        lambda y: torch.ones(4).pin_memory() * 1,
        moved_in_vain,
    ):
        refused = pytest.raises(hwbench.KernelFault, match="cannot reach x, which is on the CPU")
        with refused, device.observe():
            copy_kernel[(1,)](make(y), y)
    for make in (
        lambda y: torch.ones(4, device=y.device),
        lambda y: torch.ones(4).to(backend),
        lambda y: torch.ones(4).to(y),
        lambda y: torch.ones(4).type_as(y),
        lambda y: getattr(torch.ones(4), backend)(),
        lambda y: torch.as_tensor(torch.ones(4), device=backend),
        lambda y: torch.tensor(1.0) + y,
        lambda y: torch.ones(4, pin_memory=True),
        lambda y: torch.ones(4).pin_memory().to(y.device, non_blocking=True),
        lambda y: torch.from_numpy(np.ones(4, np.float32)).to(y.device),
        lambda y: torch.nn.LayerNorm(4, device=y.device).weight,
        lambda y: torch.nn.LayerNorm(4).to(y.device).weight,
        lambda y: (y + 1).cpu().to(backend),
        lambda y: torch.ones(4).type(y.type()),
        lambda y: torch.ones(4, device="cpu", pin_memory=True),
        lambda y: torch.ones(4, device="cpu").to(device.torch_device),
        lambda y: {"cpu": torch.ones(4, device=device.torch_device)}["cpu"],
        lambda y: torch.ones(4, device="cuda" if HAS_CUDA else "cpu"),
        lambda y: torch.ones(4, device="cpu" if not HAS_CUDA else "cuda"),
        made_in_a_with,
        moved_if_need_be,
        in_a_moved_module,
    ):
        y.zero_()
        with device.observe():
            copy_kernel[(1,)](make(y), y)
        assert y.tolist() == [1] * 4


def test_a_cuda_tensor_type_moves_a_tensor_to_the_device():
    for legacy in (torch.cuda.FloatTensor, "torch.cuda.FloatTensor"):
        y = torch.zeros(4)
        with bench("cuda", "sim", None).device.observe():
            copy_kernel[(1,)](torch.ones(4, dtype=torch.int32).type(legacy), y)
        assert y.tolist() == [1] * 4


def test_an_output_must_stay_on_the_device():
    y = torch.zeros(4)
    with pytest.raises(hwbench.KernelFault, match="returns y on the CPU"), simulated() as seen:
        copy_kernel[(1,)](torch.ones(4), y)
        seen.outputs = {"y": y.cpu()}
