"""Undefined values and stray addresses, each beside a near twin that is right."""

import pytest
import torch

from simulating import VENDORS, fault_of, line_of, simulated
from support import bench, evaluate

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim


@triton.jit
def row_sum_kernel(x, y, cols, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    pointers, inside = x + tl.program_id(0) * cols + at, at < cols
    values = tl.load(pointers, inside, 0.0) if HOW == "other" else tl.load(pointers, inside)
    if HOW == "where":
        values = tl.where(inside, values * 2, 0.0) / 2
    elif HOW == "flipped":
        values = tl.where(at >= 8 - cols, tl.flip(values, 0), 0.0)
    elif HOW == "times zero":
        values *= inside
    tl.store(y + tl.program_id(0), tl.sum(values))


@pytest.mark.parametrize("backend", VENDORS)
def test_a_masked_lane_with_no_other_must_not_reach_an_output(backend):
    x, y = torch.ones(3, 5), torch.zeros(3)
    for how in ("bare", "times zero"):
        assert fault_of(lambda: row_sum_kernel[(3,)](x, y, 5, how), backend, y=y) == (  # noqa: B023
            "y[0] is undefined, as are 2 more elements: it comes from a lane that the load at "
            f"{line_of(row_sum_kernel, 'tl.load')} masks off with no `other`, and is stored at "
            f"{line_of(row_sum_kernel, 'tl.store')} in program (0, 0, 0)"
        )
    for how in ("other", "where", "flipped"):
        with simulated(backend, y=y.zero_()):
            row_sum_kernel[(3,)](x, y, 5, how)
        assert y.tolist() == [5] * 3


@triton.jit
def padded_dot_kernel(a, b, c, m, k):
    rows, cols = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    left = tl.load(a + rows * 16 + cols, mask=(rows < m) & (cols < k))
    right = tl.load(b + rows * 16 + cols, mask=rows < k, other=0.0)
    tl.store(c + rows * 16 + cols, tl.dot(left, right), mask=rows < m)


def test_in_a_product_an_undefined_row_is_harmless_and_an_undefined_term_is_not():
    a, c = torch.ones(16, 16), torch.zeros(16, 16)
    with simulated(c=c):
        padded_dot_kernel[(1,)](a, a, c, 5, 16)
    assert "c[0, 0] is undefined" in fault_of(lambda: padded_dot_kernel[(1,)](a, a, c, 5, 9), c=c)


@triton.jit
def lookup_kernel(ids, table, y, count, HOW: tl.constexpr):
    at = tl.arange(0, 4)
    chosen = tl.load(ids + at, mask=at < count)
    if HOW == "address":
        tl.store(y + at, tl.load(table + chosen), mask=at < count)
    elif HOW == "mask":
        tl.store(y + at, 1.0, mask=chosen > 0)
    elif HOW == "condition":
        if tl.max(chosen) > 0:
            tl.store(y, 1.0)
    elif HOW == "loop's bound":
        for _ in range(tl.max(chosen)):
            tl.store(y, 1.0)
    else:
        wanted = (at < count) & (chosen > 0)
        tl.store(y + at, tl.load(table + chosen, mask=wanted), mask=wanted)


@pytest.mark.parametrize("use", ["address", "mask", "condition", "loop's bound"])
def test_an_undefined_value_must_not_steer_the_kernel(use):
    ids, table, y = torch.tensor([2, 0, 1]), torch.arange(3.0), torch.zeros(4)
    found = fault_of(lambda: lookup_kernel[(1,)](ids, table, y, 3, use))
    assert f" {use} in program (0, 0, 0)" in found and "uses an undefined value as a" in found
    assert ("element [3] of its block" in found) == (use in ("address", "mask"))
    with simulated(y=y):
        lookup_kernel[(1,)](ids, table, y, 3, "right")
    assert y.tolist() == [2, 0, 1, 0]


@triton.jit
def copy_kernel(x, y, count, ADDS: tl.constexpr = False):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    if ADDS:
        tl.atomic_add(y + at, tl.load(x + at))
    else:
        tl.store(y + at, tl.load(x + at, mask=at < count), mask=at < count)


ALLOCATIONS = {
    "empty": lambda x: torch.empty(8, dtype=x.dtype),
    "empty_like": torch.empty_like,
    "new_empty": lambda x: x.new_empty(2, 8)[1],
    "empty_strided": lambda x: torch.empty_strided((8,), (1,), dtype=x.dtype),
    "resized": lambda x: x.new_empty(0).resize_(8),
    "the hundredth": lambda x: [torch.empty_like(x) for _ in range(100)][-1],
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("allocate", ALLOCATIONS)
def test_scratch_must_be_written_before_it_reaches_an_output(allocate, dtype):
    x, y = torch.ones(8, dtype=dtype), torch.zeros(8, dtype=dtype)

    def through_scratch(written, read=8, between=lambda scratch: scratch):
        scratch = ALLOCATIONS[allocate](x)
        copy_kernel[(2,)](x, scratch, written)
        copy_kernel[(2,)](between(scratch), y, read)

    line = line_of(copy_kernel, "tl.store")
    for between in (lambda scratch: scratch, torch.clone):
        assert fault_of(lambda: through_scratch(7, between=between), y=y) == (  # noqa: B023
            "y[7] is undefined: it comes from memory of x that nothing had written when it was "
            f"read at {line}, and is stored at {line} in program (1, 0, 0)"
        )
    with simulated(y=y):
        through_scratch(8)
        through_scratch(7, read=7)
        through_scratch(7, between=lambda scratch: scratch[7:].fill_(1)._base.flatten()[-8:])
    assert y.tolist() == [1] * 8


@triton.jit
def pad_kernel(x, padded):
    at = tl.arange(0, 8)
    tl.store(padded + at, tl.load(x + at, mask=at < 5))


def test_undefined_padding_in_scratch_is_a_fault_only_once_it_is_used():
    x, y = torch.ones(5), torch.zeros(8)
    with simulated(y=y):
        pad_kernel[(1,)](x, padded := torch.zeros(8))
        copy_kernel[(2,)](padded, y, 5)
    assert padded.sum().isnan()

    def copied_out():
        pad_kernel[(1,)](x, padded := torch.zeros(8))
        y.copy_(padded)

    assert line_of(pad_kernel, "tl.load") in fault_of(copied_out, y=y)


def test_an_output_that_is_passed_in_holds_nothing_to_add_to():
    def accumulating(clears):
        def kernel(x, y):
            copy_kernel[(1,)](x.new_ones(4), y.zero_() if clears else y, 4, True)

        return evaluate("softmax[rows=4,cols=1,dtype=float32]", kernel, bench("cuda", "sim", None))

    assert accumulating(clears=True).status == "passed"
    assert f"read at {line_of(copy_kernel, 'atomic')}" in accumulating(clears=False).reason


@triton.jit
def strided_kernel(x, y, stride, WIDE: tl.constexpr = False):
    for row in range(tl.program_id(0), 3, tl.num_programs(0)):
        start = row.to(tl.int64) * stride if WIDE else row * stride
        tl.store(y + row, tl.load(x + start))


@pytest.mark.parametrize("backend", VENDORS)
def test_an_access_must_stay_in_the_tensor_that_its_pointer_came_from(backend):
    x, y = torch.zeros(8).split([4, 4])
    assert fault_of(lambda: strided_kernel[(3,)](x, y, 2), backend) == (
        f"strided_kernel at {line_of(strided_kernel, 'tl.load')} loads out of bounds in program "
        "(2, 0, 0): offset 4 from x, whose offsets run from 0 to 3. It lands in y"
    )
    column = torch.zeros(3, 2)[:, 0]
    found = fault_of(lambda: strided_kernel[(3,)](column, y, 1), backend)
    assert "program (1, 0, 0): offset 1 from x, which lies between its elements" in found
    with simulated(backend):
        strided_kernel[(3,)](x, y, 1)
        strided_kernel[(3,)](column, y, 2)


@triton.jit
def annotated_kernel(x, y, stride: tl.int64):
    tl.store(y + tl.program_id(0), tl.load(x + tl.program_id(0) * stride))


def test_offsets_wrap_in_32_bits_even_from_a_loops_counter():
    x, y = torch.empty(2**31 + 1, dtype=torch.uint8), torch.zeros(3, dtype=torch.uint8)
    x[:: 2**30] = torch.tensor([1, 2, 3])
    found = fault_of(lambda: strided_kernel[(1,)](x, y, 2**30))
    assert f"offset {-(2**31)} from x" in found and f"wrapped in 32 bits from {2**31}" in found
    for kernel, options in ((strided_kernel, {"WIDE": True}), (annotated_kernel, {})):
        y.zero_()
        with simulated():
            kernel[(3,)](x, y, 2**30, **options)
        assert y.tolist() == [1, 2, 3]


@triton.jit
def table_kernel(addresses, y, offset):
    x = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(y + tl.program_id(0), tl.load(x + offset))


def test_a_pointer_from_a_table_belongs_to_the_tensor_that_it_points_at():
    listed, y = torch.arange(6.0)[1:].split([2, 3]), torch.zeros(2)
    addresses = torch.tensor([tensor.data_ptr() for tensor in listed])
    with simulated():
        table_kernel[(2,)](addresses, y, 1)
    assert y.tolist() == [2, 4]
    found = fault_of(lambda: table_kernel[(2,)](addresses, y, 2))
    assert "offset 2 from a [2] tensor that a table lists" in found
    assert "no tensor's address" in fault_of(lambda: table_kernel[(2,)](addresses * 0, y, 0))


@triton.jit
def choose_kernel(a, b, y, shift):
    at = tl.arange(0, 4)
    tl.store(y + at, tl.load(tl.where(at < 2, a + at + shift, b + at - 2)))


def test_each_lane_keeps_its_own_tensor():
    (a, b), y = torch.arange(4.0).split(2), torch.zeros(4)
    with simulated():
        choose_kernel[(1,)](a, b, y, 0)
    assert y.tolist() == [0, 1, 2, 3]
    assert "offset 2 from a" in fault_of(lambda: choose_kernel[(1,)](a, b, y, 1))


@triton.jit
def word_kernel(x, y, offset):
    tl.store(y, tl.load((x + offset).to(tl.pointer_type(tl.int32))))


def test_a_word_must_be_aligned():
    x, y = torch.ones(12, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)
    assert "misaligned address" in fault_of(lambda: word_kernel[(1,)](x, y, 6))
    with simulated():
        word_kernel[(1,)](x, y, 8)
    assert y.item() == 0x01010101


@triton.jit
def tile_kernel(x, y, row_stride, col_stride, start, rows, N: tl.constexpr):
    down, across = tl.program_id(0) * N + tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    tile = tl.load(x + start + (down * row_stride + across * col_stride), down < rows, 0.0)
    tl.store(y + (down * N + across), tile)


@pytest.mark.parametrize("side", [4, 64])
def test_tiles_small_and_large_are_loaded_checked_and_counted(side):
    values, y = torch.randn(2 * side, 2 * side), torch.zeros(2 * side, side)
    layouts = {0: [values[:, :side].contiguous(), values[:side].T], 2: [values[:, ::2]]}
    for scattered, x in [(count, x) for count, tensors in layouts.items() for x in tensors]:
        with simulated() as seen:
            tile_kernel[(2,)](x, y, *x.stride(), 0, 2 * side, side)
        assert torch.equal(x, y)
        assert (seen.accesses, seen.uncoalesced_accesses, seen.idle_lanes) == (4, scattered, 0)
        for start in (-1, 1):
            found = fault_of(lambda: tile_kernel[(2,)](x, y, *x.stride(), start, 2 * side, side))  # noqa: B023
            assert "loads out of bounds" in found
    with simulated() as seen:
        tile_kernel[(2,)](values, y, 2 * side, 1, 0, side + 1, side)
    assert (seen.lanes, seen.idle_lanes) == (4 * side * side, side * side - side)
