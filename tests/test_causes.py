"""The likely cause of a failure, kernels that overwrite their inputs, and failures in groups."""

import csv

import pytest
import torch

import hwbench
from hwbench.core.settings import Tolerance
from hwbench.results.records import Diagnosis
from hwbench.verify import causes
from hwbench_references._arithmetic import cut_mantissa, with_backward
from hwbench_references.attention import tf32_for_float32
from made_up import invoke, result, saved
from support import bench, evaluate, softmax

MATMUL = "matmul[m=33,n=17,k=40,dtype=float32]"
ATTENTION = "attention[seq=33,head_dim=16,dtype=float32]"
SOFTMAX = "softmax[rows=3,cols=17,dtype=float32]"


def in_tf32(a, b):
    return cut_mantissa(a, 10) @ cut_mantissa(b, 10)


def flushing(a, b):
    return (a.where(a.abs() >= torch.finfo(a.dtype).tiny, 0).float() @ b.float()).to(a.dtype)


def flushing_its_result(x):
    y = softmax(x)
    return y.where(y >= torch.finfo(x.dtype).tiny, 0)


def last_row_left_out(x, y):
    y[:-1] = softmax(x[:-1])


def accumulating(a, b):
    return torch.empty(len(a), b.shape[1]).add_(a @ b)


def reading_past_the_end(x):
    return softmax(x) + 0 * x.as_strided((1,), (1,), x.storage_offset() + x.numel())


@pytest.mark.parametrize(
    ("case", "kernel", "cause"),
    [
        (MATMUL, in_tf32, causes.TF32),
        (ATTENTION, tf32_for_float32, causes.TF32),
        ("matmul[m=8,n=8,k=8,special=small,only=a]", flushing, causes.FLUSHED),
        ("softmax[rows=2,cols=32768]", flushing_its_result, causes.FLUSHED),
        (SOFTMAX, last_row_left_out, causes.NEVER_WRITTEN),
        (MATMUL, accumulating, causes.READ_FIRST),
        (SOFTMAX, reading_past_the_end, causes.READ_OUTSIDE),
        (MATMUL, lambda a, b: a @ b * 1.1, None),
        (SOFTMAX, lambda x: x * torch.nan, None),
    ],
)
def test_the_likely_cause_is_named_if_it_explains_the_failure(case, kernel, cause):
    found = evaluate(case, kernel)
    assert (found.status, found.diagnosis.cause) == ("failed", cause)
    assert (f"likely cause: {cause}" in found.explain()) == bool(cause)


def test_a_tolerance_that_is_too_tight_has_no_cause():
    found = evaluate(MATMUL, lambda a, b: a @ b, bench(tolerance=Tolerance(rtol=1e-12, atol=0)))
    assert (found.status, found.diagnosis.cause) == ("failed", None)


@pytest.mark.parametrize(("case", "kernel"), [(MATMUL, in_tf32), (ATTENTION, tf32_for_float32)])
def test_a_case_may_allow_tf32(case, kernel):
    assert evaluate(case.replace("]", ",tf32=true]"), kernel).reason == ""


def in_place(factor=1.0):
    """As Liger's do, it leaves its result in x, and its gradient in the incoming one."""

    def kernel(x):
        y = softmax(x.detach())
        x.data.copy_(y)
        return with_backward(y, lambda dy: [dy.sub_((dy * y).sum(-1, True)).mul_(y * factor)], x)

    return kernel


GRADIENT = SOFTMAX.replace("]", ",grad=true]")


def test_an_overwriting_kernel_gets_a_verdict_on_its_numbers():
    found = evaluate(GRADIENT, in_place())
    assert (found.status, found.diagnosis.cause) == ("failed", causes.OVERWRITES)
    assert "and grad_y too; its numbers are right" in found.reason
    assert "its numbers are wrong too: grad_x[" in evaluate(GRADIENT, in_place(1.01)).reason


def test_a_kernel_may_overwrite_what_it_declares_and_no_more():
    both = hwbench.overwrites("x", "grad_y")
    assert evaluate(GRADIENT, both(in_place()), timed=True).reason == ""
    assert evaluate(GRADIENT, both(in_place(1.01))).reason.startswith("grad_x[")
    one = hwbench.overwrites("x")(in_place())
    assert evaluate(GRADIENT, one).reason.startswith("changed its input grad_y")


def test_a_declaration_must_name_inputs():
    with pytest.raises(hwbench.UsageError, match="overwrites dy, but softmax's inputs are x, grad"):
        hwbench.check("softmax", hwbench.overwrites("dy")(softmax), backend="cpu")
    with pytest.raises(hwbench.UsageError, match="takes the names of inputs"):
        hwbench.overwrites(softmax)


def test_failures_with_one_cause_are_explained_once(tmp_path):
    def bad(rows, status="failed", **found):
        return result(rows, status=status).model_copy(update={"diagnosis": Diagnosis(**found)})

    results = [bad(rows, cause=causes.TF32) for rows in range(40)]
    results += [bad(rows, "crashed", traceback="k.py, line 3") for rows in range(40, 45)]
    results += [bad(45, cause=causes.FLUSHED), bad(46)]
    file = saved(tmp_path / "in.json", results)
    files = {name: tmp_path / name for name in ("markdown", "html", "csv")}
    invoke("report", file, *(word for name, at in files.items() for word in (f"--{name}", at)))
    for text in (invoke("report", file)[1], files["markdown"].read_text()):
        words = " ".join(text.split())
        assert [words.count(said) for said in (causes.TF32, causes.FLUSHED, "k.py")] == [1, 1, 1]
        assert "The same cause fails 39 more: softmax[rows=1," in words
        assert "The same cause fails 4 more" in words
        assert words.count("y[0] is 1") == 4
    assert f"40 failed. Likely cause: {causes.TF32}" in files["html"].read_text()
    with files["csv"].open() as rows:
        assert next(csv.DictReader(rows))["cause"] == causes.TF32
