"""Kernels that are wrong in other ways than their arithmetic."""

import ctypes
import itertools

import pytest
import torch

import hwbench
from hwbench.plugins.registry import registry
from support import bench, case_of, evaluate, rms_norm, softmax

SMALL = "softmax[rows=4,cols=8]"


def element_at(tensor, offset):
    """A float16 element by raw address, with no bounds check, as a kernel would reach it."""
    address = tensor.data_ptr() + 2 * offset
    return torch.frombuffer((ctypes.c_char * 2).from_address(address), dtype=torch.float16)


def failure(case, kernel, **options):
    result = evaluate(case, kernel, **options)
    assert (result.status, result.timing) == ("failed", None), result.reason
    return result.reason


def test_outputs_may_be_returned_or_filled():
    assert evaluate(SMALL, softmax).status == "passed"
    assert evaluate(SMALL, lambda x, y: y.copy_(softmax(x))).status == "passed"


def test_recycled_memory_does_not_hold_the_answer():
    def kernel(x):
        softmax(x)
        return torch.empty_like(x)

    assert "never written" in failure(SMALL, kernel)
    assert "never written" in failure(SMALL, lambda x, y: None)


def test_an_output_is_not_assumed_to_be_zero():
    failure(SMALL, lambda x, y: y.add_(softmax(x)))


def test_a_changed_input():
    assert "changed its input x" in failure(SMALL, lambda x: (softmax(x), x.zero_())[0])
    assert "changed its input x" in failure(SMALL, lambda x: x.copy_(softmax(x)))


@pytest.mark.parametrize("offset", [-1, 32, 1000])
@pytest.mark.parametrize("allocate", [None, torch.empty_like, torch.zeros_like])
def test_a_write_outside_the_output(offset, allocate):
    def fills(x, y):
        element_at(y.copy_(softmax(x)), offset).zero_()
        return y

    kernel = (lambda x: fills(x, allocate(x))) if allocate else fills
    assert f"wrote outside y, at offset {offset}," in failure(SMALL, kernel)


def test_a_write_between_the_rows_of_a_slice():
    def kernel(x):
        element_at(x, 8).zero_()
        return softmax(x)

    assert "in a gap" in failure("softmax[rows=4,cols=8,layout=sliced]", kernel)


def test_a_read_past_the_end_that_only_feeds_a_maximum():
    def kernel(x):
        powers = (x.float() - torch.fmax(x.amax(), element_at(x, 32))).exp()
        return (powers / powers.sum(-1, keepdim=True)).half()

    failure(SMALL, kernel)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x: None, "returned None"),
        (lambda x: (x, x), "returned 2 values"),
        (lambda x: softmax(x).numpy(), "expected a tensor"),
        (lambda x: softmax(x)[:1], "shape [1, 8]"),
        (lambda x: softmax(x.float()), "dtype torch.float32"),
        (lambda x: x.to("meta"), "device meta"),
    ],
)
def test_nothing_to_compare(kernel, reason):
    assert reason in failure(SMALL, kernel)


def test_declining_and_raising():
    def declines(x):
        raise NotImplementedError("only on Tuesdays")

    result = evaluate(SMALL, declines)
    assert (result.status, result.reason) == ("unsupported", "only on Tuesdays")
    result = evaluate(SMALL, lambda x: 1 / 0)
    assert result.status == "crashed"
    assert "1 / 0" in result.diagnosis.traceback


def softmax_with(backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = x.float().softmax(-1)
            return ctx.y.to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx.y, dy)

    return lambda x: Function.apply(x)


def test_gradients():
    case = "softmax[rows=4,cols=8,grad=true]"

    def right(y, dy):
        return (y * (dy - (y * dy).sum(-1, keepdim=True))).to(dy.dtype)

    overwrites = softmax_with(lambda y, dy: dy.copy_(right(y, dy)))
    # In either order, since each kernel has buffers of its own.
    assert "changed its input grad_y" in failure(case, overwrites)
    assert evaluate(case, softmax_with(right)).status == "passed"
    assert "changed its input grad_y" in failure(case, overwrites)
    assert "grad_x[" in failure(case, softmax_with(lambda y, dy: right(y, dy) * 1.05))
    assert "grad_x is None" in failure(case, softmax_with(lambda y, dy: None))
    assert evaluate(case, lambda x: softmax(x).detach()).status == "unsupported"
    assert evaluate(case, lambda x, y: torch.softmax(x, -1, out=y)).status == "unsupported"


def test_offsets_that_wrap_at_32_bits():
    def kernel(x):
        starts = (torch.arange(3, dtype=torch.int32) * x.stride(0)).tolist()
        rows = [x.as_strided((8,), (1,), x.storage_offset() + start) for start in starts]
        return softmax(torch.stack(rows))

    case = "softmax[rows=3,cols=8,layout=far]"
    if evaluate(case, softmax).status == "skipped":
        pytest.skip("needs 8 GiB of free memory")
    assert "last row" in failure(case, kernel)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "strided"])
def test_ignored_strides(layout):
    failure(
        f"softmax[rows=4,cols=8,layout={layout}]", lambda x: softmax(x.as_strided((4, 8), (8, 1)))
    )


def test_ignored_misalignment():
    def kernel(x):
        return softmax(x.as_strided(x.shape, x.stride(), x.storage_offset() // 8 * 8))

    assert evaluate(SMALL, kernel).status == "passed"
    failure("softmax[rows=4,cols=8,layout=misaligned]", kernel)


def test_half_precision_overflow_inside():
    def kernel(x, weight, eps):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight

    failure("rms_norm[rows=1,cols=8,values=large]", kernel)


@pytest.mark.parametrize("key", [lambda x: x.shape, lambda x: x.data_ptr()])
def test_a_kernel_that_remembers(key):
    answers = {}
    assert "fresh values" in failure(SMALL, lambda x: answers.setdefault(key(x), softmax(x)))


def test_a_kernel_that_works_only_when_it_sees_poison():
    assert "fresh values" in failure(SMALL, lambda x, y: y.isnan().any() and y.copy_(softmax(x)))


@pytest.mark.parametrize(
    "lazy", [lambda call: call > 6, lambda call: call == 8, lambda call: 8 <= call < 12]
)
def test_a_kernel_that_stops_working_while_timed(lazy):
    calls = itertools.count()
    reason = failure(SMALL, lambda x, y: lazy(next(calls)) or y.copy_(softmax(x)), timed=True)
    assert "timed call" in reason


@pytest.mark.parametrize("when", [lambda n: n >= 8, lambda n: n == 8, lambda n: n == 9])
def test_a_kernel_that_goes_wrong_while_timed(when):
    calls = itertools.count()
    assert "timed call" in failure(
        SMALL, lambda x: softmax(x) * (1 + when(next(calls))), timed=True
    )


def test_a_race():
    def racing(error):
        calls = itertools.count()
        return lambda x: softmax(x) * (1 + error * (next(calls) == 3))

    case = "softmax[rows=4,cols=8,dtype=float32]"
    assert evaluate(case, softmax).deterministic is True
    harmless = evaluate(case, racing(2e-7))
    assert (harmless.status, harmless.deterministic) == ("passed", False)
    assert "not deterministic" in failure(case, racing(0.01))


def test_a_case_too_large_is_skipped_with_its_size():
    result = evaluate("softmax[rows=1000000000,cols=1000000]", softmax)
    assert result.status == "skipped"
    assert "GiB of memory" in result.reason


def test_shrinking_finds_the_boundary_and_the_conditions():
    def kernel(x, weight, eps):
        y = rms_norm(x, weight, eps)
        if x.dtype == torch.float16 and not x.is_contiguous():
            y[:, 100:] = 0
        return y

    case = "rms_norm[rows=9,cols=300,values=offset,layout=strided]"
    assert "columns from 100 on" in failure(case, kernel)
    assert bench().shrink(case_of(case), "tested", seconds=60) == (
        "rms_norm[rows=1,cols=101,dtype=float16,layout=strided]",
        ["needs layout=strided", "only in float16"],
    )
    assert bench().shrink(case_of(case), "tested", seconds=0) == (None, [])


def test_bitwise_needs_the_same_bytes():
    def pair(other):
        bench().functions.update({("softmax", "one"): softmax, ("softmax", "other"): other})
        return bench().evaluate_together(
            case_of("softmax[cols=64,dtype=float32]"), ["one", "other"], False
        )

    assert [result.notes for result in pair(softmax)] == [
        ["bitwise equal to other"],
        ["bitwise equal to one"],
    ]
    for result in pair(lambda x: x.double().softmax(-1).float()):
        assert result.status == "failed"
        assert result.reason.startswith("not bitwise equal: one and other differ in y")


@pytest.fixture
def in_place_op(monkeypatch):
    """Doubles the first row of `table` in place. The other rows must keep their bytes."""
    op = hwbench.Op(
        name="double_first",
        summary="",
        sizes={"rows": 3},
        arguments=lambda case: {"table": hwbench.Input((case["rows"], 8), case["dtype"])},
        outputs=lambda case: {"table": hwbench.Output((case["rows"], 8), case["dtype"])},
        reference=lambda table: torch.cat([table[:1] * 2, table[1:]]),
        flops=lambda case: 8,
        suites={},
        edge_sizes={"rows": [3]},
        mutants=[],
        variants=[],
    )
    monkeypatch.setitem(registry().ops, op.name, op)


def test_in_place_operands_are_restored_for_every_timed_call(in_place_op):
    result = evaluate("double_first", lambda table: table[0].mul_(2), timed=True)
    assert result.status == "passed"
    assert result.timing.samples_us


def test_a_row_that_must_stay_untouched(in_place_op):
    def kernel(table):
        table[0] *= 2
        table.view(torch.int16)[2, 5] ^= 1

    assert "table[2, 5]" in failure("double_first", kernel)
