import pytest
import torch

import hwbench
from hwbench.core.settings import Tolerance
from support import bench, evaluate, rms_norm, softmax


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_stated_error_is_where_a_scaled_answer_begins_to_fail(dtype):
    case = f"rms_norm[rows=32,cols=500,dtype={dtype}]"
    caught = evaluate(case, rms_norm).smallest_error_caught

    def scaled(share):
        def kernel(x, weight, eps):
            return (rms_norm(x.double(), weight.double(), eps) * (1 + share * caught)).to(x.dtype)

        return evaluate(case, kernel).status

    assert (scaled(0.6), scaled(1.3)) == ("passed", "failed")


def test_a_tolerance_sets_the_strength_and_may_leave_none():
    def under(rtol, atol):
        return evaluate("softmax[rows=4,cols=99]", softmax, bench(tolerance=Tolerance(rtol, atol)))

    assert under(0.01, 0).smallest_error_caught == pytest.approx(0.01)
    assert (under(0.01, 0).also_passes, under(0, 1).also_passes) == (None, "all zeros")


@pytest.mark.parametrize(
    ("reference", "stand_in"),
    [
        (lambda x: x - x.mean(0, keepdim=True), "all zeros"),
        (lambda x: x.softmax(0) * 3, "a constant"),
        (lambda x: x.clamp(max=1e30), "x handed back"),
    ],
)
def test_a_problem_that_a_stand_in_would_pass_is_no_success(reference, stand_in):
    def inputs(cols=700):
        return torch.randn(1, cols)

    with pytest.raises(AssertionError, match=f"shows nothing: {stand_in} would pass"):
        hwbench.check(reference, reference, inputs=inputs, backend="cpu", case="lambda")


def test_an_answer_that_is_trivial_only_at_its_start_shows_something():
    def reference(x):
        return x * (torch.arange(700) > 600)

    inputs = lambda: torch.randn(700)  # noqa: E731
    report = hwbench.check(reference, reference, inputs=inputs, backend="cpu", case="reference")
    assert report.results[0].also_passes is None


def test_one_trivial_case_of_a_built_in_op_may_be_named():
    report = hwbench.check("softmax", softmax, backend="cpu", case="softmax[cols=1]")
    assert report.results[0].also_passes == "a constant"
