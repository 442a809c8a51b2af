"""The derived bound: what it must reject, and what it must let through."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import hwbench
from bounding import Bound
from hwbench.core.settings import Settings, Tolerance
from hwbench.plugins.registry import registry
from hwbench.report.text import remarks
from hwbench.runner.selftest import selftest
from hwbench.verify.bounds.derivation import Operand, derive
from hwbench.verify.bounds.memory import Memory
from hwbench.verify.bounds.rounding import Estimate
from hwbench.worker.bench import Bench
from support import arguments_of, bench, evaluate, rms_norm, softmax

DTYPES = ["float16", "bfloat16", "float32"]
SMALL = {
    "sum_lstm": "batch=8,dim=512",
    "rms_norm": "rows=16,cols=512",
    "softmax": "rows=16,cols=512",
    "matmul": "m=64,n=64,k=64",
}


def spoiled(op, dtype, spoil):
    """The float64 answer, spoiled, and then rounded once."""

    def kernel(**arguments):
        outputs = hwbench.reference(op, **arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [spoil(output).to(getattr(torch, dtype)) for output in outputs]

    return kernel


def named(op, name):
    definition = registry().op(op)
    return next(f for f in [*definition.mutants, *definition.variants] if f.__name__ == name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrong", [torch.zeros_like, lambda y: y * 0 + 1 / 4096, lambda y: y / 2])
def test_the_bound_is_smaller_than_a_small_signal(dtype, wrong):
    result = evaluate(f"softmax[rows=2,dtype={dtype}]", lambda x: wrong(softmax(x)))
    assert result.status == "failed"


@pytest.mark.parametrize("op", SMALL)
@pytest.mark.parametrize(
    ("dtype", "bias"), [("float16", 1e-3), ("bfloat16", 8e-3), ("float32", 2e-5)]
)
def test_a_small_bias_fails(op, dtype, bias):
    case = f"{op}[{SMALL[op]},dtype={dtype}]"
    assert evaluate(case, spoiled(op, dtype, lambda y: y)).status == "passed"
    assert evaluate(case, spoiled(op, dtype, lambda y: y * (1 + bias))).status == "failed"


def test_a_bias_within_every_elements_bound_is_named():
    result = evaluate("rms_norm", spoiled("rms_norm", "float16", lambda y: y * 0.999))
    assert "biased towards zero" in result.reason
    worst = result.diagnosis.worst
    assert abs(worst.got - worst.expected) < worst.bound


def test_unbiased_noise_within_every_elements_bound_fails():
    def jittered(y):
        half_step = 2.0 ** (y.abs().log2().floor() - 8)
        return y + 2 * half_step * (-1) ** torch.arange(y.shape[1])

    result = evaluate("matmul[dtype=bfloat16]", spoiled("matmul", "bfloat16", jittered))
    assert "root-mean-square" in result.reason


def test_one_wrong_element_is_found_in_a_late_chunk():
    def kernel(x):
        y = softmax(x)
        y[-1, 4099] *= 1.05
        return y

    result = evaluate("softmax[rows=70,cols=4100]", kernel)
    assert result.diagnosis.worst.index == [69, 4099]
    assert result.diagnosis.where == ["last row (69)", "last column (4099)"]


@pytest.mark.parametrize(
    ("case", "mutant"),
    [
        ("matmul[dtype=float32,k=16]", "tf32_for_float32"),
        ("matmul[dtype=float32,m=8,n=8,k=16384]", "tf32_for_float32"),
        ("matmul[dtype=float16,k=512]", "half_precision_accumulator"),
        ("matmul[dtype=bfloat16,k=512]", "half_precision_accumulator"),
        ("rms_norm[rows=2,cols=65537,dtype=float16]", "half_precision_accumulator"),
        ("rms_norm[rows=2,cols=65537,dtype=bfloat16]", "half_precision_accumulator"),
        ("sum_lstm[batch=1,dim=32771,dtype=bfloat16]", "half_precision_accumulator"),
    ],
)
def test_lower_precision_than_declared_fails(case, mutant):
    assert evaluate(case, named(case.partition("[")[0], mutant)).status == "failed"


def test_tf32_passes_where_the_case_allows_it():
    result = evaluate("matmul[dtype=float32,tf32=true]", named("matmul", "tf32_for_float32"))
    assert result.status == "passed"


@pytest.mark.parametrize("values", ["normal", "offset", "constant", "tied"])
def test_a_plain_float32_loop_over_k_passes(values):
    def kernel(a, b):
        terms = a.numpy()[:, :, None] * b.numpy()[None]
        return torch.from_numpy(np.cumsum(terms, axis=1, dtype=np.float32)[:, -1].copy())

    assert (
        evaluate(f"matmul[m=6,n=6,k=20000,dtype=float32,values={values}]", kernel).status
        == "passed"
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "rest", ["rows=1", "rows=64,cols=33", "values=constant", "rows=4,cols=128,grad=true"]
)
def test_eager_code_that_rounds_every_step_passes(dtype, rest):
    def eager_norm(x, weight, eps):
        return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight

    def eager_softmax(x):
        powers = (x - x.amax(-1, keepdim=True).detach()).exp()
        return powers / powers.sum(-1, keepdim=True)

    assert evaluate(f"rms_norm[{rest},dtype={dtype}]", eager_norm).reason == ""
    assert evaluate(f"softmax[{rest},dtype={dtype}]", eager_softmax).reason == ""


def test_nan_and_infinity_must_match():
    assert evaluate("softmax[cols=9,values=nan]", softmax).status == "passed"
    assert (
        evaluate("softmax[cols=9,values=nan]", lambda x: softmax(x).nan_to_num()).status == "failed"
    )
    flipped = spoiled("matmul", "float16", lambda y: torch.where(y.isinf(), -y, y))
    assert evaluate("matmul[values=inf]", flipped).status == "failed"


def test_a_result_too_large_for_its_dtype_is_infinite():
    case = "matmul[m=4,n=4,k=1000,values=offset]"
    assert evaluate(case, lambda a, b: (a.float() @ b.float()).half()).status == "passed"
    assert evaluate(case, named("matmul", "result_clamped_to_finite")).status == "failed"


def test_a_gradient_summed_over_chunks_is_judged_whole():
    case = "rms_norm[rows=150,cols=4096,dtype=float32,grad=true]"
    assert evaluate(case, rms_norm).status == "passed"

    def last_row_forgotten(x, weight, eps):
        return torch.cat([rms_norm(x[:-1], weight, eps), rms_norm(x[-1:], weight.detach(), eps)])

    assert evaluate(case, last_row_forgotten).diagnosis.worst.output == "grad_weight"


def test_an_overridden_bound_is_used_and_declared():
    loose = bench(tolerance=Tolerance(rtol=0.1, atol=0))
    result = evaluate("softmax[cols=64]", lambda x: softmax(x) * 1.05, loose)
    assert (result.status, result.bound) == ("passed", "overridden: rtol=0.1, atol=0")
    assert evaluate("softmax[cols=64]", lambda x: softmax(x) * 1.2, loose).status == "failed"


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
        lambda x: torch.nn.functional.silu(x) * x.roll(1, -1),
        lambda x: x.log_softmax(-1)[:, :5].T,
        lambda x: torch.einsum("ik,jk->ij", x.tanh(), x),
        lambda x: torch.where(x > 0, x.exp(), x * 3).amax(-1),
        lambda x: x.square().cumsum(-1),
        lambda x: x.new_zeros(2, 96).index_add(0, torch.arange(16) % 2, x),
        lambda x: torch.nn.functional.pad(x * 3, (1, 1), value=1024).sort(dim=0)[0],
        lambda x: x.exp().max(-1)[0] + x.min(),
    ],
)
def test_bounds_follow_from_ordinary_torch_code(formula):
    x = torch.randn(16, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    inputs, dtypes = {"x": Operand(x)}, {"y": torch.bfloat16}
    derived = derive(lambda given: {"y": formula(given["x"])}, inputs, dtypes).estimates["y"]
    noise, drift = derived.errors()
    bound = drift + 4 * noise.sqrt()
    torch.testing.assert_close(derived.value, formula(x.double()))
    assert ((formula(x).double() - derived.value).abs() <= bound).all()
    assert bound.median() < 0.1 * derived.value.abs().median()


def elementwise_op(monkeypatch, reference):
    op = hwbench.Op(
        name="own",
        summary="",
        sizes={"rows": 8},
        arguments=lambda case: {"x": hwbench.Input((case["rows"], 64), case["dtype"])},
        outputs=lambda case: {"y": hwbench.Output((case["rows"], 64), case["dtype"])},
        reference=lambda x: reference(x),
        differentiable=True,
        flops=lambda case: 1,
        suites={"smoke": [{}]},
        edge_sizes={"rows": [3]},
        mutants=[],
        variants=[lambda x: x],
    )
    monkeypatch.setitem(registry().ops, "own", op)
    return op


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "formula",
    [
        torch.nn.functional.gelu,
        torch.nn.functional.mish,
        torch.nn.functional.normalize,
        lambda x: x.cumsum(-1),
        lambda x: x[torch.arange(8) % 3],
        lambda x: x.scatter_add(0, torch.zeros(8, 64, dtype=torch.int64), x),
    ],
)
def test_a_new_op_accepts_float32_and_rejects_an_error(monkeypatch, formula, dtype):
    elementwise_op(monkeypatch, formula)
    on, case = Bench(Settings("cpu")), f"own[dtype={dtype},grad=true]"
    assert evaluate(case, lambda x: formula(x.float()).to(x.dtype), on).reason == ""
    assert evaluate(case, lambda x: (formula(x.float()) * 1.02).to(x.dtype), on).status == "failed"


def test_a_reference_that_fails_is_not_blamed_on_the_kernel(monkeypatch):
    op = elementwise_op(monkeypatch, lambda x: x.sum(dim="rows", keep=1))
    with pytest.raises(hwbench.UsageError, match="own's reference failed, not the kernel: Type"):
        evaluate("own", lambda x: x.clone(), Bench(Settings("cpu")))
    with pytest.raises(hwbench.UsageError, match="own's reference failed"):
        selftest(op, Settings("cpu"), seeds=[0])


def test_a_result_names_the_operations_that_have_no_rule(monkeypatch):
    def smoothed(x):
        return torch.fft.irfft(torch.fft.rfft(x.float()) * torch.arange(33), 64).to(x.dtype)

    elementwise_op(monkeypatch, smoothed)
    on = Bench(Settings("cpu"))
    result = evaluate("own[dtype=float32]", smoothed, on)
    assert (result.status, result.perturbed) == ("passed", ["_fft_c2r", "_fft_r2c", "mul"])
    assert "bounded by perturbation: _fft_c2r, _fft_r2c, mul" in remarks(result)
    assert evaluate("own[dtype=float32]", lambda x: smoothed(x) * 1.0001, on).status == "failed"
    assert evaluate("softmax[cols=64]", softmax).perturbed == []


def test_work_in_place_on_a_view_reaches_its_base(monkeypatch):
    def reference(x):
        y = x * 2
        flat = y.view(-1)
        flat += 1
        return y

    elementwise_op(monkeypatch, reference)
    on = Bench(Settings("cpu"))
    assert evaluate("own", lambda x: x * 2 + 1, on).status == "passed"
    assert evaluate("own", lambda x: x * 2, on).status == "failed"


def test_a_tracked_value_that_is_not_the_functions_gives_no_verdict(monkeypatch):
    elementwise_op(monkeypatch, lambda x: x * 2)
    monkeypatch.setattr(Memory, "read", lambda _, view: Estimate(view + 1))
    with pytest.raises(hwbench.UsageError, match=r"hwbench failed.* in a plain float64 run"):
        evaluate("own", lambda x: x * 2, Bench(Settings("cpu")))


def test_a_random_reference_is_refused(monkeypatch):
    elementwise_op(monkeypatch, torch.nn.functional.dropout)
    with pytest.raises(hwbench.UsageError, match=r"own's reference failed.*it is random"):
        evaluate("own", lambda x: x.clone(), Bench(Settings("cpu")))


@pytest.mark.parametrize("returns", [lambda y, total: y, lambda y, total: (y, total)])
def test_an_input_that_the_reference_changes_is_an_output(monkeypatch, returns):
    def reference(x, total):
        total.add_(x)
        return returns(total.square(), total)

    def kernel(x, total, forgets=False):
        return (total + x if forgets else total.add_(x)).square()

    spec = hwbench.Input((8, 64), "float16")
    op = replace(
        elementwise_op(monkeypatch, None),
        arguments=lambda case: {"x": spec, "total": spec},
        outputs=lambda case: dict.fromkeys(["y", "total"], hwbench.Output(spec.shape, spec.dtype)),
        reference=reference,
    )
    monkeypatch.setitem(registry().ops, "own", op)
    on = Bench(Settings("cpu"))
    assert evaluate("own", kernel, on).status == "passed"
    wrong = evaluate("own", lambda x, total: kernel(x, total, forgets=True), on)
    assert wrong.diagnosis.worst.output == "total"


def test_the_worked_example_in_the_docs_has_the_rules_figures():
    gate, up = arguments_of("swiglu[rows=8,cols=1000,dtype=bfloat16]").values()
    steps = Bound(lambda g, u: (g.sigmoid(), g * g.sigmoid(), g * g.sigmoid() * u), [gate, up])
    page = (Path(__file__).parents[1] / "docs/verdicts.md").read_text()
    for estimate in steps.derived.estimates.values():
        value, noise, drift = (part[1, 707] for part in (estimate.value, *estimate.errors()))
        assert re.search(rf"\| {value:.5f} \|.*\| {noise.sqrt():.5f} \| {drift:.5f} \|", page)
    assert f"{value:.3f} ± {estimate.reach()[1, 707]:.3f}" in page


@pytest.mark.parametrize("last", [torch.sigmoid, torch.tanh, lambda y: y * torch.sigmoid(y)])
def test_an_error_wider_than_a_sigmoids_rise_may_reach_its_other_limit(last):
    """Rounding the product changes the sign of many of these differences."""

    def formula(a, b, c):
        return last((a * b - c) * 2**14)

    generator = torch.Generator().manual_seed(0)
    a, b = (1 + torch.rand(2, 4096, generator=generator)).bfloat16()
    bound = Bound(formula, [a, b, a * b])
    assert bound.against(formula) == ""
    assert bound.against(lambda *tensors: formula(*tensors) + 2**13)


def test_a_cell_that_rounds_every_step_passes_beside_a_huge_weight():
    op = registry().op("sum_lstm")
    (kernel,) = (variant for variant in op.variants if variant.__name__ == "every_step_rounded")
    case = "sum_lstm[batch=4,dim=256,dtype=bfloat16,special=huge,only=w_state]"
    hwbench.check(op, kernel, backend="cpu", case=case, seed=7)
