"""What a kernel tells the compiler on trust, and what it leaves the compiler free to do."""

import pytest
import torch

from simulating import fault_of, line_of, simulated
from support import bench, evaluate

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.sim, pytest.mark.filterwarnings("ignore:.*(can_reorder|deprecated)")]


@triton.jit
def multiple_kernel(x, y, stride, HOW: tl.constexpr):
    start, at = tl.program_id(0) * stride, tl.arange(0, 4)
    if HOW == "scalar":
        start = tl.multiple_of(start, 4)
    elif HOW == "offsets":
        tl.multiple_of(start + at, 4)
    else:
        tl.multiple_of(x + start + tl.arange(0, 2)[:, None] * 4 + at[None, :], [16, 16])
    tl.store(y + start + at, tl.load(x + start + at))


@pytest.mark.parametrize("how", ["scalar", "offsets", "pointers"])
def test_a_multiple_must_be_one(how):
    x, y = torch.ones(16), torch.zeros(16)
    found = fault_of(lambda: multiple_kernel[(2,)](x, y, 6, how))
    assert "a tl.multiple_of that does not hold in program (1, 0, 0)" in found
    assert how != "scalar" or line_of(multiple_kernel, "start = tl.multiple_of") in found
    with simulated(y=y.zero_()):
        multiple_kernel[(2,)](x, y, 8, how)
    assert y.sum() == 8


@triton.jit
def indexed_kernel(x, indices, y, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    index = tl.load(indices + at)
    if HOW == "gather":
        tl.store(y + at, tl.load(x + tl.max_contiguous(index, 4)))
    elif HOW == "pointers":
        tl.store(y + at, tl.load(tl.max_contiguous(x + index, [4])))
    elif HOW == "scatter":
        tl.max_contiguous(index, 4)
        tl.store(y + index, tl.load(x + at))
    elif HOW == "constant":
        tl.store(y + at, tl.max_constancy(index, 4) + 0.0)
    else:
        tl.max_constancy(index, 4)
        tl.store(y + at, index + 0.0)


@pytest.mark.parametrize(
    ("how", "hint", "said"),
    [
        ("gather", "x + tl.max_contiguous", "y[3] is undefined"),
        ("pointers", "tl.max_contiguous(x", "y[3] is undefined"),
        ("scatter", "  tl.max_contiguous", "another element in program (0, 0, 0), element [3]"),
        ("constant", "at, tl.max_constancy", "y[3] is undefined"),
        ("constant, as a statement", "  tl.max_constancy", "y[3] is undefined"),
    ],
)
def test_runs_must_be_as_the_hint_says(how, hint, said):
    x, y = torch.arange(8.0), torch.zeros(8)
    right = [4, 4, 4, 4, 1, 1, 1, 1] if "constant" in how else [4, 5, 6, 7, 0, 1, 2, 3]
    wrong = torch.tensor([*right[:3], 3, *right[4:7], 7])
    found = fault_of(lambda: indexed_kernel[(1,)](x, wrong, y, how), y=y)
    assert said in found and f"at {line_of(indexed_kernel, hint)} does not hold" in found
    with simulated(y=y):
        indexed_kernel[(1,)](x, torch.tensor(right), y, how)
    assert y.tolist() == right


@triton.jit
def wrapping_kernel(x, y, rows, row_stride, col_stride, WRAPS: tl.constexpr):
    """As matmuls keep their last tile's rows in bounds."""
    at, cols = tl.arange(0, 16), tl.arange(0, 2)
    inside = at % rows if WRAPS else tl.where(at < rows, at, 0)
    inside = tl.max_contiguous(tl.multiple_of(inside, 16), 16)
    tile = x + inside[:, None] * row_stride + cols[None, :] * col_stride
    total = tl.zeros((16, 2), tl.float32)
    for _ in range(2):
        total += tl.load(tile)
        tile += 2 * col_stride
    tl.store(y + at, tl.sum(total, 1), mask=at < rows)


@pytest.mark.parametrize("wraps", [True, False])
@pytest.mark.parametrize("rows", [1, 5, 6, 12])
def test_a_hint_may_be_false_in_lanes_that_are_dropped(rows, wraps):
    y = torch.zeros(rows)
    for x in (torch.rand(rows, 4), torch.rand(4, rows).T):
        with simulated(y=y):
            wrapping_kernel[(1,)](x, y, rows, *x.stride(), wraps)
        torch.testing.assert_close(y, x.sum(1))


def test_unless_a_vector_then_starts_at_a_misaligned_address():
    padded, y = torch.ones(4, 16)[:, :5].T, torch.zeros(5)
    found = fault_of(lambda: wrapping_kernel[(1,)](padded, y, 5, *padded.stride(), True))
    assert f"{line_of(wrapping_kernel, 'tl.load')} may access 8 bytes at a misaligned" in found
    with simulated(y=y):
        wrapping_kernel[(1,)](padded, y, 5, *padded.stride(), False)
    assert y.tolist() == [4] * 5


@triton.jit
def rewriting_kernel(x, y, cols, stride, MASKED: tl.constexpr):
    """As persistent matmuls store their last tile, whose wrapped lanes repeat the first ones."""
    at = tl.max_contiguous(tl.multiple_of(tl.arange(0, 16) % cols, 16), 16)
    tile = tl.arange(0, 2)[:, None] * stride + at[None, :]
    mask = at[None, :] < cols if MASKED else None
    tl.store(y + tile, tl.load(x + tile, mask), mask)


@pytest.mark.parametrize(
    ("cols", "stride", "masked"), [(5, 5, False), (6, 6, False), (5, 16, True)]
)
def test_no_vector_is_made_of_lanes_that_are_misaligned_or_masked_unalike(cols, stride, masked):
    x, y = torch.rand(2, stride)[:, :cols], torch.zeros(2, stride)[:, :cols]
    with simulated(y=y):
        rewriting_kernel[(1,)](x, y, cols, stride, masked)
    assert torch.equal(x, y)


@triton.jit
def softmax_kernel(x, y, HOW: tl.constexpr, ONLY_SUMMED: tl.constexpr):
    at, half = tl.arange(0, 8), tl.arange(0, 4)
    square = tl.load(x + tl.arange(0, 2)[:, None] * 4 + half[None, :])
    if HOW == "cat":
        loose = tl.cat(tl.load(x + half), tl.load(x + 4 + half), can_reorder=True)
    elif HOW == "view":
        loose = tl.view(square, (8,))
    else:
        loose = tl.reshape(square, (8,), can_reorder=True)
    logits = tl.reshape(square, (8,)) if ONLY_SUMMED else loose
    tl.store(y + at, tl.exp(logits) / tl.sum(tl.exp(loose), 0))


@pytest.mark.parametrize("how", ["cat", "view", "reshape"])
def test_lanes_that_may_be_reordered_are(how):
    def judged(only_summed, backend="cuda"):
        def softmax(x, y):
            softmax_kernel[(1,)](x, y, how, only_summed)

        return evaluate(
            "softmax[rows=1,cols=8,dtype=float32]", softmax, bench(backend, "sim", None)
        )

    wrong = judged(only_summed=False)
    line = line_of(softmax_kernel, f"loose = tl.{how}")
    assert wrong.status == "failed" and f"at {line} reordered, as can_reorder" in wrong.reason
    assert judged(only_summed=True).status == "passed"
    # Its compiler has no threads to leave them in.
    assert judged(only_summed=False, backend="npu").status == "passed"
