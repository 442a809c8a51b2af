"""Ops that are made from a function, checked in this process."""

import random

import pytest
import torch
from torch.nn import functional

import hwbench
from hwbench import Op, UsageError
from hwbench.core.parameters import make_case
from hwbench.core.settings import Settings
from hwbench.core.suites import suite_cases
from hwbench.runner.selftest import selftest
from hwbench.verify.problem import Problem
from hwbench.worker.bench import Bench
from support import bench


def bias_gelu(x, bias):
    return functional.gelu(x + bias)


def rows_and_bias(rows=6, cols=40, dtype=torch.float32):
    return {"x": torch.randn(rows, cols, dtype=dtype), "bias": torch.randn(cols, dtype=dtype)}


def one_matrix(rows=6, cols=40):
    return (torch.rand(rows, cols),)


def check(reference, kernel, inputs, parameters="", **options):
    case = f"{reference.__name__.strip('<>')}[{parameters}]"
    return hwbench.check(reference, kernel, inputs=inputs, backend="cpu", case=case, **options)


def result_of(op, kernel, **parameters):
    own = Bench(Settings("cpu"))
    own.own_ops[op.name] = op
    own.functions[op.name, "tested"] = own.adapted(op.name, kernel)
    return own.evaluate(make_case(op, parameters), "tested", False)


def values_of(op, draw=0, **parameters):
    return Problem(op, make_case(op, parameters), 0, bench().device).values(draw)


@pytest.mark.slow
def test_a_right_kernel_passes_the_whole_derived_suite():
    def kernel(x, bias):
        return functional.gelu(x.float() + bias.float()).to(x.dtype)

    report = hwbench.check(bias_gelu, kernel, inputs=rows_and_bias, backend="cpu")
    ids = " ".join(result.case for result in report.results if result.status == "passed")
    for part in ("cols=1,", "rows=0", "bfloat16", "=large", "=strided", "=huge", "grad=true"):
        assert part in ids


def test_a_wrong_kernel_gets_the_diagnosis_and_a_smaller_case():
    def kernel(x, bias):
        return functional.gelu(x + bias * (torch.arange(len(bias)) < 32))

    with pytest.raises(AssertionError, match="columns from 32 on") as failure:
        check(bias_gelu, kernel, rows_and_bias)
    assert "smallest failing case: bias_gelu[rows=1,cols=33," in str(failure.value)


def test_positive_inputs_do_not_let_the_identity_pass_for_relu():
    with pytest.raises(AssertionError, match="values=signed"):
        hwbench.check(torch.relu, torch.clone, inputs=one_matrix, backend="cpu")


def test_a_function_may_share_its_name_with_a_built_in_op():
    def softmax(x):
        return x.softmax(0)

    assert check(softmax, softmax, one_matrix).results[0].status == "passed"


def test_the_norm_of_a_long_row_may_round_one_way():
    """Its factor is so near 2 that nearly every product rounds to 2x."""

    def norm(x):
        return (2 * x.float() * x.float().square().mean().rsqrt()).to(x.dtype)

    def inputs(cols=70_000):
        x = torch.randn(cols)
        return (x / x.square().mean().sqrt() * 1.002).bfloat16()

    assert 2e-3 < check(norm, norm, inputs).results[0].smallest_error_caught < 6e-3


def test_gradients_are_checked_for_the_inputs_that_take_them():
    def inputs(rows=5):
        return torch.randn(rows, 9, requires_grad=True), torch.randn(9)

    def top(x, scale):
        return (x * scale).topk(2)

    check(top, lambda x, scale: top(x, scale.detach()), inputs, "grad=true")
    with pytest.raises(AssertionError, match="grad_x"):
        check(top, lambda x, scale: top(2 * x - x.detach(), scale), inputs, "grad=true")


def test_an_input_that_the_reference_changes_is_an_output():
    def add_and_sum(x, bias):
        x += bias
        return x, x.sum(-1)

    op = Op.from_function(add_and_sum, rows_and_bias)
    assert op.output_names == ["x", "out"]
    assert result_of(op, add_and_sum).status == "passed"
    assert result_of(op, lambda x, bias: x.add_(bias).sum(-1)).status == "passed"
    assert result_of(op, lambda x, bias: (x + bias).sum(-1)).reason.startswith("x[")
    stale = result_of(op, lambda x, bias: (x.clone(), x.add_(bias).sum(-1)))
    assert "not what it left in x" in stale.reason


def test_running_statistics_are_outputs_too():
    def norm(x, mean, var):
        return functional.batch_norm(x, mean, var, training=True)

    op = Op.from_function(norm, lambda n=9: (torch.randn(n, 4), torch.zeros(4), torch.ones(4)))
    assert op.output_names == ["mean", "var", "out"]
    assert result_of(op, norm).status == "passed"
    assert result_of(op, lambda x, mean, var: norm(x, None, None)).status == "failed"


def test_outputs_may_be_a_dict_and_a_kernel_may_fill_them():
    def split(x, bias):
        return {"total": x + bias, "best": x.argmax(-1)}

    def fills(x, bias, total, best):
        total.copy_(x + bias), best.copy_(x.argmax(-1))

    op = Op.from_function(split, rows_and_bias)
    assert [result_of(op, kernel).status for kernel in (split, fills)] == ["passed"] * 2
    assert "never written" in result_of(op, lambda x, bias, total, best: None).reason


@pytest.mark.parametrize(
    "draw", [lambda: int(torch.randint(1, 9, ())), lambda: random.randint(1, 9)]
)
def test_inputs_may_depend_on_each_other_even_in_their_shapes(draw):
    def inputs(sequences=4):
        lengths = [draw() for _ in range(sequences)]
        return torch.randn(sum(lengths), 3), torch.tensor(lengths), max(lengths)

    def pooled(x, lengths, longest):
        return torch.stack([part.sum(0) for part in x.split(lengths.tolist())]) / longest

    op = Op.from_function(pooled, inputs)
    assert result_of(op, pooled).status == "passed"
    assert result_of(op, lambda x, n, longest: pooled(x, n.flip(0), longest)).status == "failed"
    assert not torch.equal(values_of(op, 0)["x"], values_of(op, 1)["x"])


def test_an_input_maker_that_seeds_itself_cannot_hide_a_cached_answer():
    def inputs():
        torch.manual_seed(0)
        return torch.randn(4, 5)

    kept = {}
    result = result_of(Op.from_function(torch.exp, inputs), lambda x: kept.setdefault(0, x.exp()))
    assert "wrong on a call with fresh values" in result.reason


def test_harder_values_keep_structure_layout_and_what_is_marked():
    def inputs(n=8):
        a = torch.rand(n, n)
        return (a + a.T).triu(-1).tril(1), hwbench.as_made(a.softmax(-1)), torch.randn(n, n).T

    op = Op.from_function(lambda a, p, b: a @ p @ b, inputs)
    a, p, _ = values_of(op, values="large").values()
    assert torch.equal(a, a.T) and not a.triu(2).any() and a.min() < -100
    assert torch.allclose(p.sum(-1), torch.ones(8))
    assert not [
        case for case in suite_cases(op, "edge") if "special" in case.id and "=p" in case.id
    ]
    assert result_of(op, lambda a, p, b: a @ p @ b * (b.stride(0) == 1)).status == "passed"


def test_cases_that_the_users_code_refuses_are_left_out():
    def inputs(rows=4, cols=64):
        if cols % 8:
            raise ValueError("cols must be a multiple of 8")
        return torch.rand(rows, cols) + 0.5

    def log(x):
        return x.view(-1).log()

    op = Op.from_function(log, inputs)
    cases = suite_cases(op, "edge")
    assert len({case["cols"] for case in cases}) > 5
    assert all(case["cols"] % 8 == 0 and case["values"] != "signed" for case in cases)
    with pytest.raises(UsageError, match="cols must be a multiple of 8"):
        make_case(op, {"cols": 7})
    sliced = result_of(op, log, layout="sliced")
    assert (sliced.status, sliced.reason[:36]) == (
        "skipped",
        "left out: the reference itself raise",
    )


def test_a_reference_that_overflows_excuses_only_a_kernel_that_is_no_worse():
    def norm(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    op = Op.from_function(norm, lambda cols=64: torch.randn(3, cols).half())
    assert "run in float16, is outside the bound" in result_of(op, norm, values="large").reason
    assert result_of(op, lambda x: norm(x.float()).half(), values="large").status == "passed"
    assert result_of(op, lambda x: x * torch.nan, values="large").status == "failed"


def test_mutants_and_variants_are_called_as_the_reference_is():
    def negated(a):
        return -a

    def by_maximum(a):
        return a.maximum(-a)

    op = Op.from_function(
        torch.abs, lambda: torch.randn(5), mutants=[negated], variants=[by_maximum]
    )
    outcome = selftest(op, Settings("cpu"), [0])
    assert outcome.killed_by["negated"] and not outcome.complaints


def test_code_that_names_a_device_runs_on_the_one_in_use():
    def shifted(x):
        return x.cuda() + torch.arange(x.shape[-1], device="cuda") + torch.ones(1).to("cuda:1")

    op = Op.from_function(shifted, lambda n=5: torch.randn(2, n, device="cuda"))
    assert result_of(op, lambda x: x + torch.arange(5) + 1).status == "passed"
    assert result_of(op, op.baseline("cpu")._built(())).status == "passed"


def test_tf32_passes_only_where_it_is_allowed():
    def as_tf32(tensor):
        return (tensor.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)

    def kernel(input, weight):
        return functional.conv1d(as_tf32(input), as_tf32(weight))

    def inputs(length=30):
        return torch.randn(2, 8, length), torch.randn(4, 8, 3)

    with pytest.raises(AssertionError, match="TF32"):
        check(functional.conv1d, kernel, inputs)
    assert "tf32=true" in check(functional.conv1d, kernel, inputs, tf32=True).results[0].case


def test_flops_and_least_bytes_are_those_that_the_reference_needs():
    def inputs(tokens=3, rows=1000, width=16):
        table, weight = torch.randn(rows, width).half(), torch.randn(width, 5).half()
        return table, torch.randint(rows, (tokens,)), weight

    op = Op.from_function(lambda table, ids, w: table.float()[ids] @ w.float(), inputs)
    case = make_case(op, {})
    assert (op.flops(case), op.matrix_dtype(case)) == (2 * 3 * 16 * 5, "float16")
    assert op.least_traffic(case) == (3 * 16 * 2 + 3 * 8 + 16 * 5 * 2, 3 * 5 * 4)
    assert op.flops(make_case(op, {"grad": True})) == 3 * op.flops(case)

    def append(cache, new):
        cache[2] = new

    op = Op.from_function(append, lambda rows=100: (torch.randn(rows, 4), torch.randn(4)))
    assert op.least_traffic(make_case(op, {})) == (16, 16)


@pytest.mark.parametrize(
    ("reference", "inputs", "message"),
    [
        (lambda x: x @ x, one_matrix, r"its reference raised RuntimeError.*test_own_op.py:\d+"),
        (lambda x: functional.dropout(x), one_matrix, "is random"),
        (lambda x: x + random.random(), one_matrix, "is random"),
        (lambda x: None, one_matrix, "returns nothing"),
        (lambda x: torch.ones_like(x), one_matrix, "ignores its inputs"),
        (lambda x: x.sum().item(), one_matrix, "returned a value of type float"),
        (lambda x: x[x > 0.5], one_matrix, "depends on floating-point values"),
        (lambda y: y, rows_and_bias, "unexpected keyword argument 'x'"),
        (torch.exp, lambda: 1 / 0, "its input maker raised ZeroDivisionError"),
        (torch.exp, lambda: None, "returned None, not a dict"),
        (torch.exp, lambda: (2.0,), "returned no tensor"),
        (torch.exp, lambda rows: None, "needs a default for rows"),
        (torch.exp, lambda layout=1: None, "has its own parameter layout"),
    ],
)
def test_a_reference_that_can_judge_nothing_is_refused_with_the_cause(reference, inputs, message):
    with pytest.raises(UsageError, match=message):
        Op.from_function(reference, inputs)


def test_a_kernel_that_cannot_be_called_as_the_reference_is_refused():
    with pytest.raises(UsageError, match="with x, bias as keywords"):
        check(bias_gelu, lambda a, b: a, rows_and_bias)
    with pytest.raises(UsageError, match="go together"):
        hwbench.check(bias_gelu, bias_gelu)


@pytest.mark.cuda
def test_on_a_gpu_with_inputs_and_constants_on_either_device():
    shift = torch.arange(40.0)

    def reference(x, bias):
        out = torch.zeros(x.shape, dtype=x.dtype)
        out[:] = functional.gelu(x + bias.cuda()) + shift[0]
        return out

    def inputs(rows=6, cols=40, dtype=torch.float16):
        return torch.randn(rows, cols, device="cuda", dtype=dtype), torch.randn(cols, dtype=dtype)

    report = hwbench.check(reference, bias_gelu, inputs=inputs, backend="cuda")
    assert sum(result.status == "passed" for result in report.results) > 100
