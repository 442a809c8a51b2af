"""Kernels that are wrong only on a second path, or for one operand, must not pass `check`."""

import pytest
import torch

import hwbench
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from support import bench, case_of, evaluate, rms_norm, softmax


def only_round(x):
    if x.shape[1] % 128:
        raise NotImplementedError


def long_path_overflows(x, weight, eps):
    if x.shape[1] <= 1024:
        return rms_norm(x, weight, eps)
    scale = (x.square().float().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype)


def round_sizes_with_eps_hard_coded(x, weight, eps):
    only_round(x)
    return rms_norm(x, weight, 1e-6)


def weight_assumed_dense(x, weight, eps):
    if not x.is_contiguous():
        raise NotImplementedError
    return rms_norm(x, weight.as_strided(weight.shape, (1,)), eps)


def incoming_gradient_assumed_dense(x):
    if not x.is_contiguous():
        raise NotImplementedError
    y = softmax(x)
    if y.requires_grad:
        y.register_hook(lambda dy: dy.as_strided(x.shape, x.stride()))
    return y


def backward_with_eps_hard_coded(x, weight, eps):
    wrong = rms_norm(x.double(), weight.double(), 1e-6)
    return rms_norm(x, weight, eps).detach() + (wrong - wrong.detach()).nan_to_num().to(x.dtype)


def padded_with_minus_10000(x):
    return softmax(torch.nn.functional.pad(x, (0, 1), value=-1e4))[:, :-1]


def columns_past_2048_skipped(a, b):
    c = torch.empty(len(a), b.shape[1], dtype=a.dtype)
    c[:, :2048] = a.float() @ b[:, :2048].float()
    return c


def clipped(grads, max_norm, part):
    scaled, norm = hwbench.reference(
        "clip_grad_norm", grads=[grad.double() for grad in grads], max_norm=max_norm
    )
    for at, (grad, right) in enumerate(zip(grads, scaled, strict=True)):
        places = torch.arange(grad.numel()).view(grad.shape)
        grad.copy_(right.where(part(at, places), grad))
    return norm.float()


def only_the_first_chunk_scaled(grads, max_norm):
    return clipped(grads, max_norm, lambda _, places: places < 65536)


def only_the_first_launch_made(grads, max_norm):
    return clipped(grads, max_norm, lambda at, _: torch.tensor(at < 110))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "kernel", "case"),
    [
        ("rms_norm", long_path_overflows, "cols=.*values=large"),
        ("rms_norm", round_sizes_with_eps_hard_coded, "eps="),
        ("rms_norm", weight_assumed_dense, "only=weight"),
        ("rms_norm", backward_with_eps_hard_coded, "eps=0.25,grad=true"),
        ("softmax", incoming_gradient_assumed_dense, "only=grad_y"),
        ("softmax", padded_with_minus_10000, "values=low"),
        ("matmul", columns_past_2048_skipped, "n=2311"),
        ("clip_grad_norm", only_the_first_chunk_scaled, "rows=8209"),
        ("clip_grad_norm", only_the_first_launch_made, "tensors=131"),
    ],
)
def test_it_fails_on_the_case_made_for_it(op, kernel, case):
    with pytest.raises(AssertionError, match=f"failed on {op}.*{case}"):
        hwbench.check(op, kernel, backend="cpu")


def test_a_crash_under_autograd_is_a_crash():
    def kernel(x):
        if x.requires_grad:
            raise RuntimeError("the saved statistics have the wrong size")
        return softmax(x)

    assert evaluate("softmax[cols=8,grad=true]", kernel).status == "crashed"


@pytest.mark.parametrize(
    "text",
    [
        "attention[batch=2,seq=200,heads=8,kv_heads=4,head_dim=16,grad=true]",
        "cross_entropy[rows=40,vocab=20000,grad=true]",
        "embedding[vocab=3000,dim=200,grad=true]",
        "rope[batch=2,seq=600,heads=5,grad=true]",
    ],
)
def test_chunks_give_the_answer_of_the_whole(text):
    case = case_of(text)
    problem = Problem(registry().op(case.op), case, 0, bench().device)
    assert len(list(problem.answers.chunks)) > 2
    given = {n: problem.values(0).get(n, value) for n, value in problem.arguments.items()}
    leaves = {name: given[name].double().requires_grad_() for name in problem.differentiated}
    output = hwbench.reference(case.op, **given | leaves)
    incoming = problem.values(0)[f"grad_{next(iter(problem.outputs))}"].double()
    whole = [output, *torch.autograd.grad(output, list(leaves.values()), incoming)]
    pieces = list(problem.expected(0))
    for name, wanted in zip(problem.judged, whole, strict=True):
        parts = [torch.atleast_1d(estimate.value) for of, _, estimate in pieces if of == name]
        torch.testing.assert_close(torch.cat(parts), torch.atleast_1d(wanted))


def test_a_clamped_sigmoid_fails_and_one_from_tanh_passes():
    case = "swiglu[rows=7,cols=251,dtype=float32,values=large]"
    clamped = evaluate(case, lambda gate, up: gate * gate.clamp(-18, 18).sigmoid() * up)
    assert clamped.status == "failed"
    from_tanh = evaluate(case, lambda gate, up: gate * (0.5 * (0.5 * gate).tanh() + 0.5) * up)
    assert from_tanh.status == "passed"
