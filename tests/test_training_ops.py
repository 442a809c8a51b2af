"""clip_grad_norm and adamw, beside torch's own and on lists that no case makes."""

import math

import pytest
import torch

import hwbench
from hwbench_references import adamw, clip_grad_norm
from support import bench, evaluate

KERNELS = [
    pytest.param((("cpu",), "torch"), id="torch"),
    pytest.param((("npu", "sim"), "triton"), id="simulated", marks=pytest.mark.sim),
    pytest.param((("cuda",), "torch"), id="cuda-torch", marks=pytest.mark.cuda),
    pytest.param((("cuda",), "triton"), id="cuda-triton", marks=pytest.mark.cuda),
]
SETTINGS = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.1}


class Kernels:
    def __init__(self, place, name):
        self.bench, self.name = bench(*place), name
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, op, **arguments):
        with self.bench.device.observe() as self.observation:
            return self.bench.function(op, self.name)(**arguments)

    def drawn(self, shapes):
        where = self.bench.device.torch_device
        return [torch.randn(shape, generator=self.generator).to(where) for shape in shapes]

    def adamw_arguments(self, shapes):
        lists = {name: self.drawn(shapes) for name in ("params", "grads", "m")}
        v = [tensor.square() for tensor in self.drawn(shapes)]
        return {**lists, "v": v, "step": 3, "max_norm": 1.0, **SETTINGS}


@pytest.fixture(params=KERNELS)
def kernels(request):
    return Kernels(*request.param)


def test_adamw_follows_torch_for_100_steps(kernels):
    shapes = [(5, 7), (3,)]
    params = kernels.drawn(shapes)
    m, v = ([torch.zeros_like(p) for p in params] for _ in "mv")
    theirs = [p.double() for p in params]
    optimiser = torch.optim.AdamW(theirs, lr=1e-2, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    for step in range(1, 101):
        # Every other step is too short to be clipped.
        grads = [grad * (0.05, 3.0)[step % 2] for grad in kernels.drawn(shapes)]
        for p, grad in zip(theirs, grads, strict=True):
            p.grad = grad.double()
        expected = torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        optimiser.step()
        state = {"params": params, "grads": grads, "m": m, "v": v}
        norm = kernels("adamw", **state, step=step, max_norm=1.0, **SETTINGS)
        assert norm.item() == pytest.approx(expected.item(), rel=1e-6)
    for ours, name in ((m, "exp_avg"), (v, "exp_avg_sq")):
        moments = [optimiser.state[p][name].float() for p in theirs]
        torch.testing.assert_close(ours, moments, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(params, [p.float() for p in theirs], rtol=1e-5, atol=1e-6)


def test_empty_scalar_and_long_tensors_share_a_list(kernels):
    arguments = kernels.adamw_arguments([(0, 3), (), (8193,), (0,), (2, 8192)])
    *expected, norm = hwbench.reference("adamw", **arguments)
    found = kernels("adamw", **arguments)
    torch.testing.assert_close(found.double(), norm, rtol=1e-6, atol=0)
    changed = [arguments[name] for name in ("params", "m", "v")]
    torch.testing.assert_close(changed, expected, rtol=1e-4, atol=1e-6, check_dtype=False)

    grads = arguments["grads"]
    clipped = [grad / norm.item() for grad in grads]
    kernels("clip_grad_norm", grads=grads, max_norm=1.0)
    torch.testing.assert_close(grads, clipped, rtol=1e-6, atol=0)


@pytest.mark.sim
@pytest.mark.parametrize("shapes", [[(3,)], [(9000,), *((n,) for n in range(1, 20))]], ids=len)
def test_any_list_takes_three_launches(shapes):
    kernels = Kernels(("npu", "sim"), "triton")
    arguments = kernels.adamw_arguments(shapes)
    kernels("adamw", **arguments)
    assert kernels.observation.launches == 3
    kernels("clip_grad_norm", grads=arguments["grads"], max_norm=0.1)
    assert kernels.observation.launches == 3


REFUSED = {
    "step must be a whole number that counts from 1, not 0": lambda a: {"step": 0},
    "step must be a whole number that counts from 1, not 1.5": lambda a: {"step": 1.5},
    "lr must be": lambda a: {"lr": -1e-3},
    "beta2 must be": lambda a: {"beta2": 1.0},
    "eps must be": lambda a: {"eps": math.nan},
    "max_norm must be": lambda a: {"max_norm": -1.0},
    "m has 1 tensors, and .* has 2": lambda a: {"m": a["m"][:1]},
    r"v\[0\] has shape \[3\]": lambda a: {"v": a["v"][::-1]},
    "params must be a list": lambda a: {"params": a["params"][0]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_adamw_refuses_and_changes_nothing(kernels, message):
    arguments = kernels.adamw_arguments([(2, 2), (3,)])
    tensors = [tensor for name in ("params", "grads", "m", "v") for tensor in arguments[name]]
    before = [tensor.clone() for tensor in tensors]
    for call in (kernels, hwbench.reference):
        with pytest.raises(hwbench.UsageError, match=message):
            call("adamw", **{**arguments, **REFUSED[message](arguments)})
    assert all(map(torch.equal, tensors, before))


def test_clipping_refuses_and_changes_nothing(kernels):
    (grad,) = kernels.drawn([(9,)])
    before = grad.clone()
    for message, grads, max_norm in (
        ("max_norm must be", [grad], -1.0),
        ("at least one tensor", [], 1.0),
        ("given twice", [grad, grad], 1.0),
    ):
        with pytest.raises(hwbench.UsageError, match=message):
            kernels("clip_grad_norm", grads=grads, max_norm=max_norm)
    assert torch.equal(grad, before)


@pytest.mark.parametrize("step", [1, 100_000])
def test_a_wrong_update_fails_though_the_parameter_barely_moves(step):
    case = f"adamw[rows=7,cols=13,step={step}]"
    assert evaluate(case, adamw.as_torch_orders_it).status == "passed"
    result = evaluate(case, adamw.update_a_ten_thousandth_too_long)
    assert result.status == "failed"
    assert result.reason.startswith("params[")


def test_unclipped_gradients_keep_their_bits_except_in_a_nan():
    def other_nan(grads, max_norm):
        grads[0].masked_fill_(grads[0].isnan(), -math.nan)
        return clip_grad_norm.in_float32(grads, max_norm)

    def nudged(grads, max_norm):
        grads[1].copy_(grads[1].nextafter(grads[1] * 2))
        return clip_grad_norm.in_float32(grads, max_norm)

    case = "clip_grad_norm[rows=7,cols=13,values=nan]"
    assert evaluate(case, other_nan).status == "passed"
    assert evaluate(case, nudged).status == "failed"


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_the_norm_is_never_read_back(name):
    kernels = Kernels(("cuda",), name)
    arguments = kernels.adamw_arguments([(300, 77), (5,)])

    def both():
        clipping = {"grads": arguments["grads"], "max_norm": 1.0}
        return [kernels("adamw", **arguments), kernels("clip_grad_norm", **clipping)]

    # The first calls build the kernels, and upload the tensors' addresses.
    both()
    torch.cuda.set_sync_debug_mode("error")
    try:
        norms = both()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [norm.item() for norm in norms] == pytest.approx([1.0, 1.0], rel=1e-5)
