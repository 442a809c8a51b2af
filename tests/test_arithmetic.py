"""A chip's declared arithmetic: an honest kernel on it passes, and a wrong one still fails."""

from dataclasses import replace

import pytest
import torch

import hwbench
from emulated_chip import on_chip
from foreign import Foreign, bench_on
from hwbench import Arithmetic, Device
from hwbench.core.parameters import make_case
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry
from hwbench.runner.selftest import selftest
from hwbench.verify.problem import Problem
from support import case_of, evaluate

FLUSHING = Arithmetic(flushed_subnormals=["float16"])
ROUGH_EXP, ROUGH_DIVISION = Arithmetic(exp_ulps=1024), Arithmetic(division_ulps=1024)
ROUGH_ROOT, ROUGH_LOG = Arithmetic(sqrt_ulps=1024), Arithmetic(log_ulps=1024)
CUT_MATMULS = Arithmetic(matmul_accumulator="toward_zero")
CUT_SUMS = Arithmetic(sum_accumulator="toward_zero")
EVERYTHING = Arithmetic(
    flushed_subnormals=["float16", "bfloat16", "float32"],
    exp_ulps=64,
    log_ulps=64,
    division_ulps=16,
    sqrt_ulps=16,
    matmul_accumulator="toward_zero",
    sum_accumulator="toward_zero",
)


def softmax(x):
    powers = (x.float() - x.detach().amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def rms_norm(x, weight, eps):
    wide = x.float()
    mean = wide.square().sum(-1, keepdim=True) * (1 / x.shape[1])
    return (wide * (mean + eps).rsqrt() * weight).to(x.dtype)


def swiglu(gate, up):
    return (gate.float().sigmoid() * gate * up).to(gate.dtype)


def matmul(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def clip_grad_norm(grads, max_norm):
    norm = torch.cat([grad.float().flatten() for grad in grads]).square().sum(0).sqrt()
    for grad in grads:
        grad.copy_((grad.float() * (max_norm / norm).clamp(max=1)).to(grad.dtype))
    return norm


def declaring(arithmetic):
    device = Device()
    device.name, device.arithmetic = "emulated", arithmetic
    return device


@pytest.mark.parametrize("error", ["wavy", "low"])
@pytest.mark.parametrize(
    ("arithmetic", "kernel", "parameters"),
    [
        (FLUSHING, softmax, "rows=2,cols=4096"),
        (FLUSHING, matmul, "m=8,n=8,k=8,special=small,only=a"),
        (FLUSHING, swiglu, "rows=4,cols=64,values=tiny,grad=true"),
        (FLUSHING, clip_grad_norm, "rows=7,cols=13,tensors=2,max_norm=0.001,dtype=float16"),
        (ROUGH_EXP, swiglu, "rows=4,cols=64,dtype=float32,grad=true"),
        (ROUGH_DIVISION, softmax, "rows=4,cols=64,dtype=float32"),
        (ROUGH_DIVISION, clip_grad_norm, "rows=7,cols=13,tensors=2,dtype=float32"),
        (ROUGH_ROOT, rms_norm, "rows=4,cols=64,dtype=float32"),
        (ROUGH_ROOT, clip_grad_norm, "rows=7,cols=13,tensors=2,dtype=float32"),
        (CUT_MATMULS, matmul, "m=4,n=4,k=2048,dtype=float32,values=offset"),
        (CUT_SUMS, rms_norm, "rows=2,cols=2048,dtype=float32"),
    ],
    ids=lambda part: getattr(part, "__name__", str(part)),
)
def test_a_chip_fails_until_it_is_declared(monkeypatch, arithmetic, kernel, parameters, error):
    case, kernel = f"{kernel.__name__}[{parameters}]", on_chip(kernel, arithmetic, error)
    usual, declared = (
        evaluate(case, kernel, bench_on(monkeypatch, declaring(own)))
        for own in (Arithmetic(), arithmetic)
    )
    assert (usual.status, declared.status, declared.reason) == ("failed", "passed", "")


@pytest.mark.parametrize("arithmetic", [ROUGH_EXP, ROUGH_LOG, ROUGH_DIVISION, CUT_MATMULS], ids=str)
def test_it_enters_the_bound_of_a_users_op(monkeypatch, arithmetic):
    def reference(x, w):
        return (x @ w).exp(), x.log() / 3

    def inputs(dtype=torch.float32):
        return torch.rand(2, 2048, dtype=dtype), torch.rand(2048, 3, dtype=dtype) / 512

    op = hwbench.Op.from_function(reference, inputs)

    def status(declared, factor):
        on = bench_on(monkeypatch, declaring(declared))
        kernel = on_chip(lambda x, w: [y * factor for y in reference(x, w)], arithmetic, "low")
        on.own_ops[op.name] = op
        on.functions[op.name, "own"] = on.adapted(op.name, kernel)
        return on.evaluate(make_case(op, {}), "own", timed=False).status

    found = status(Arithmetic(), 1), status(arithmetic, 1), status(arithmetic, 1.001)
    assert found == ("failed", "passed", "failed")


def bounds(text, arithmetic):
    case = case_of(text)
    pieces = Problem(registry().op(case.op), case, 0, declaring(arithmetic)).expected(0)
    return torch.cat([estimate.reach().flatten() for _, _, estimate in pieces])


@pytest.mark.parametrize(
    ("case", "arithmetic"),
    [
        ("matmul[m=4,n=4,k=64,dtype=float32]", replace(EVERYTHING, matmul_accumulator="nearest")),
        ("softmax[rows=2,cols=9,dtype=float32]", replace(CUT_MATMULS, sqrt_ulps=99, log_ulps=99)),
        ("softmax[rows=2,cols=9,dtype=bfloat16,grad=true]", FLUSHING),
        ("softmax[rows=2,cols=9]", FLUSHING),
        ("softmax[rows=2,cols=9,dtype=float32]", Arithmetic(exp_ulps=0.5, division_ulps=2)),
    ],
)
def test_what_a_case_does_not_meet_leaves_its_bound_as_it_is(case, arithmetic):
    assert torch.equal(bounds(case, arithmetic), bounds(case, Arithmetic()))


@pytest.mark.parametrize(
    ("case", "arithmetic"),
    [
        ("adamw[rows=2,cols=3,tensors=1]", ROUGH_ROOT),
        ("clip_grad_norm[rows=2,cols=3,tensors=1,special=small,dtype=float16]", FLUSHING),
        ("quant_matvec[rows=2,k=4096]", CUT_MATMULS),
        ("quantize_fp8[rows=1,k=128]", Arithmetic(division_ulps=64)),
        ("scaled_matmul[m=2,n=2]", CUT_MATMULS),
        ("route[tokens=2]", Arithmetic(exp_ulps=64)),
        ("moe[tokens=2]", CUT_MATMULS),
        ("expert_grouped[hidden=256,ff=256,groups=1]", Arithmetic(exp_ulps=1 << 15)),
    ],
)
def test_ops_that_state_their_bound_allow_for_it(case, arithmetic):
    declared, usual = bounds(case, arithmetic), bounds(case, Arithmetic())
    assert (declared >= usual).all() and (declared > usual).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "matmul"])
def test_mutants_still_fail_whatever_is_declared(monkeypatch, name):
    device, op = Foreign(), registry().op(name)
    device.arithmetic = EVERYTHING
    bench_on(monkeypatch, device)
    outcome = selftest(replace(op, variants=[]), Settings("foreign"), [0])
    assert len(outcome.killed_by) == len(op.mutants) and all(outcome.killed_by.values())


def test_the_results_store_it_with_the_device(monkeypatch):
    arithmetic = replace(FLUSHING, exp_ulps=64, log_ulps=1, matmul_accumulator="toward_zero")
    assert bench_on(monkeypatch, declaring(arithmetic)).environment().first_device().arithmetic == (
        "float16 subnormals are flushed; exp errs by up to 64 ulp; matmuls accumulate toward zero"
    )
    assert bench_on(monkeypatch, Foreign()).environment().arithmetic == ""


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"flushed_subnormals": True}, "lists dtypes"),
        ({"flushed_subnormals": "flaot16"}, "Did you mean float16"),
        ({"exp_ulps": float("nan")}, "exp_ulps must be a number from 0 to 65536"),
        ({"division_ulps": "4"}, "division_ulps must be a number"),
        ({"sqrt_ulps": 1 << 23}, "sqrt_ulps must be a number"),
        ({"sum_accumulator": "zero"}, "Valid: nearest, toward_zero"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_refused(given, message):
    with pytest.raises(hwbench.UsageError, match=message):
        Arithmetic(**given)
