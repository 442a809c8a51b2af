"""Gradients from a backward kernel, on a device that autograd does not reach."""

import pytest
import torch

import hwbench
from foreign import Foreign, as_array, bench_on, softmax, view
from hwbench import with_backward
from support import evaluate

CASE = "softmax[rows=3,cols=5,dtype=float32,grad=true]"


def gradient(y, grad_y):
    return y * (grad_y - (y * grad_y).sum(-1, keepdim=True))


def softmax_backward(y, grad_y, grad_x):
    view(grad_x).copy_(gradient(view(y), view(grad_y)))


def rms_norm(x, weight, eps, saved):
    saved["scale"] = (view(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    return as_array(view(x) * saved["scale"] * view(weight))


def rms_norm_backward(x, weight, saved, grad_y, grad_x):
    """It fills one gradient, and returns the other."""
    normed, scaled = view(x) * saved["scale"], view(grad_y) * view(weight)
    view(grad_x).copy_((scaled - normed * (scaled * normed).mean(-1, True)) * saved["scale"])
    return as_array((view(grad_y) * normed).sum(0))


@pytest.fixture
def foreign(monkeypatch):
    return bench_on(
        monkeypatch,
        Foreign(),
        softmax=with_backward(softmax, softmax_backward),
        rms_norm=with_backward(rms_norm, rms_norm_backward),
    )


@pytest.mark.parametrize("op", ["softmax", "rms_norm"])
@pytest.mark.parametrize(
    "more", ["", ",layout=transposed", ",incoming=expanded", ",history=interleaved"]
)
def test_a_right_backward_kernel_passes(foreign, op, more):
    result = evaluate(f"{op}[rows=3,cols=5,dtype=float32,grad=true{more}]", "own", foreign)
    assert (result.status, result.reason) == ("passed", "")


def test_without_gradients_the_forward_kernel_runs_alone(foreign):
    assert evaluate("rms_norm[rows=3,cols=5,dtype=float32]", "own", foreign).status == "passed"


def test_a_kernel_without_one_is_told_how_to_add_it(foreign):
    result = evaluate(CASE, softmax, foreign)
    assert result.status == "unsupported" and "hwbench.with_backward" in result.reason


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda x, y, grad_y, grad_x: view(grad_x).mul_(1.001), "grad_x["),
        (lambda x, y, grad_y, grad_x: view(grad_y).zero_(), "changed its input grad_y"),
        (lambda x, y, grad_y, grad_x: view(x).zero_(), "changed its input x"),
        (lambda x, y, grad_y, grad_x: view(y).zero_(), "y["),
        (lambda x, y, grad_y, grad_x: grad_x.memory.__setitem__(0, 1), "wrote outside grad_x"),
    ],
)
def test_a_backward_kernel_gets_every_check(foreign, mistake, reason):
    def backward(x, y, grad_y, grad_x):
        softmax_backward(y, grad_y, grad_x)
        mistake(x, y, grad_y, grad_x)

    result = evaluate(CASE, with_backward(softmax, backward), foreign)
    assert result.status == "failed" and result.reason.startswith(reason)


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (lambda grad_x: None, "never written"),
        (lambda y, grad_y: None, "its backward kernel returned None, expected grad_x"),
        (lambda y, grad_y: as_array(view(y).T), "grad_x has shape [5, 3], expected [3, 5]"),
        (lambda y, dy, grad_x: None, "takes dy, and may take x, y, grad_y, grad_x"),
    ],
)
def test_a_backward_kernel_that_gives_no_gradient_fails(foreign, backward, reason):
    result = evaluate(CASE, with_backward(softmax, backward), foreign)
    assert result.status == "failed" and reason in result.reason


def test_it_may_declare_that_it_overwrites_the_incoming_gradient(foreign):
    @hwbench.overwrites("grad_y")
    def backward(y, grad_y):
        view(grad_y).copy_(gradient(view(y), view(grad_y)))
        return grad_y

    assert evaluate(CASE, with_backward(softmax, backward), foreign).status == "passed"


def test_state_that_is_shared_between_calls_fails(foreign):
    shared = {}
    kernel = with_backward(
        lambda x, weight, eps: rms_norm(x, weight, eps, shared),
        lambda x, weight, grad_y, grad_x: rms_norm_backward(x, weight, shared, grad_y, grad_x),
    )
    case = CASE.replace("softmax", "rms_norm")
    assert evaluate(case, kernel, foreign).status == "passed"
    result = evaluate(case.replace("]", ",history=interleaved]"), kernel, foreign)
    assert result.diagnosis.cause == "state is shared between calls"


def test_timed_backward_calls_are_checked(foreign):
    calls = []

    def backward(y, grad_y, grad_x):
        calls.append(1)
        if len(calls) < 8:
            softmax_backward(y, grad_y, grad_x)

    result = evaluate(CASE, with_backward(softmax, backward), foreign, timed=True)
    assert "wrong on a timed call" in result.reason


@pytest.mark.parametrize("backend", ["cpu", "foreign"])
def test_it_serves_a_users_op_on_any_device(foreign, backend):
    read, made = (view, as_array) if backend == "foreign" else (torch.clone, torch.clone)

    def reference(a, b):
        return a.exp() * b

    def inputs(n=5):
        return torch.randn(n, 3, requires_grad=True), torch.randn(n, 3, requires_grad=True)

    def forward(a, b, saved):
        saved["exp"] = read(a).exp()
        return made(saved["exp"] * read(b))

    def check(factor):
        def backward(out, saved, grad_out):
            return made(read(grad_out) * read(out)), made(read(grad_out) * saved["exp"] * factor)

        kernel, case = with_backward(forward, backward), "reference[grad=true]"
        return hwbench.check(reference, kernel, inputs=inputs, backend=backend, case=case)

    check(1)
    with pytest.raises(AssertionError, match="grad_b"):
        check(1.01)


def test_the_op_interface_trains_through_it(foreign):
    def gradients(ops):
        x = torch.linspace(-1, 2, 12).view(3, 4).requires_grad_()
        weight = torch.linspace(1, 2, 4).requires_grad_()
        y = ops.softmax(x=ops.rms_norm(weight=weight, eps=1e-3, x=x))
        return y, *torch.autograd.grad(y[:, 0].sum(), [x, weight])

    theirs, torchs = (gradients(hwbench.open_backend(name).ops) for name in ("foreign", "cpu"))
    torch.testing.assert_close(theirs, torchs)
