"""Liger-Kernel and flash-linear-attention in simulation, as installed and unchanged.

    pip install --no-deps liger-kernel==0.8.7 fla-core==0.6.2 einops
    HWBENCH_COMPILER_CHECKS=0 python benchmarks/libraries.py [NAME ...]

Each function is checked against plain torch on sm_90, forward and backward, at one tiny shape that
fills no block. This tries the simulator: whatever fails must be a fault of the library's.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hwbench

ROWS, COLS, EPS = 5, 24, 1e-5
HEADS = (1, 20, 2, 16)
"""Batch, time, heads and head size."""


class LibraryCall(NamedTuple):
    function: str
    """MODULE:NAME."""
    reference: Callable[..., Tensor]
    inputs: Callable[[], tuple[Tensor, ...]]
    call: Callable[..., Any] = lambda function, *tensors: function(*tensors)
    tf32: bool = False
    variant: str = ""


def normal(*shapes: tuple[int, ...]) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def labelled(transposed: bool = False) -> tuple[Tensor, ...]:
    logits = torch.randn(COLS, ROWS).T if transposed else torch.randn(ROWS, COLS)
    return logits, torch.randint(COLS, (ROWS,))


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, (COLS,), weight, bias, EPS)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def liger() -> Iterator[LibraryCall]:
    x, w = (ROWS, COLS), (COLS,)
    at = "liger_kernel.transformers.functional:liger_{}".format
    yield LibraryCall(at("rms_norm"), rms_norm, normal(x, w), lambda f, *t: f(*t, EPS))
    yield LibraryCall(at("layer_norm"), layer_norm, normal(x, w, w), lambda f, *t: f(*t, EPS))
    yield LibraryCall(
        at("group_norm"),
        lambda x, weight, bias: F.group_norm(x, 2, weight, bias, EPS),
        normal((3, 6, 5), (6,), (6,)),
        lambda f, *t: f(*t, 6, 2, EPS),
    )
    yield LibraryCall(
        at("fused_add_rms_norm"),
        lambda x, residual, weight: rms_norm(x + residual, weight),
        normal(x, x, w),
        lambda f, *t: f(*t, EPS),
    )
    yield LibraryCall(
        at("dyt"), lambda x, a, g, b: torch.tanh(a * x) * g + b, normal(x, (1,), w, w)
    )
    yield LibraryCall(at("softmax"), lambda x: x.softmax(-1), normal(x))
    yield LibraryCall(at("swiglu"), swiglu, normal(x, x))
    yield LibraryCall(at("geglu"), lambda a, b: F.gelu(a, approximate="tanh") * b, normal(x, x))
    yield LibraryCall(at("relu_squared"), lambda x: x.relu().square(), normal(x))
    for variant in ("", "transposed"):
        inputs = partial(labelled, bool(variant))
        yield LibraryCall(at("cross_entropy"), cross_entropy, inputs, variant=variant)
    yield LibraryCall(
        at("fused_linear_cross_entropy"),
        lambda x, weight, target: cross_entropy(x @ weight.T, target),
        lambda: (torch.randn(ROWS, 8), torch.randn(COLS, 8), labelled()[1]),
    )


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


def decayed(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
    """Linear attention, with a gate's logarithm for each head or for each of its channels."""
    if gate is not None:
        total = gate.reshape(*HEADS[:3], -1).cumsum(1)
        q, k = q * total.exp(), k * (-total).exp()
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).tril() * HEADS[3] ** -0.5
    return (scores @ v.transpose(1, 2)).transpose(1, 2)


def gated(shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    return *normal(HEADS, HEADS, HEADS)(), -torch.rand(shape) / 8


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    """Each value is first corrected by what the earlier ones give for its key."""
    keys, scale = k.transpose(1, 2), beta.transpose(1, 2)[..., None]
    earlier = (scale * keys @ keys.mT).tril(-1)
    corrected = scale * v.transpose(1, 2)
    values = torch.linalg.solve_triangular(
        earlier.float(), corrected.float(), upper=False, unitriangular=True
    )
    return decayed(q, k, values.to(v.dtype).transpose(1, 2))


def with_beta() -> tuple[Tensor, ...]:
    q, k, v = normal(HEADS, HEADS, HEADS)()
    tensors = q, F.normalize(k, dim=-1), v, torch.rand(HEADS[:3])
    # The chunked kernel refuses float32.
    return tuple(tensor.half() for tensor in tensors)


def hgrn(x: Tensor, gate: Tensor) -> Tensor:
    total = gate.cumsum(1)
    return (x * (-total).exp()).cumsum(1) * total.exp()


def fla() -> Iterator[LibraryCall]:
    x, w, norm = (ROWS, COLS), (COLS,), "fla.modules.norm"
    yield LibraryCall(
        f"{norm}.layernorm:rms_norm", rms_norm, normal(x, w), lambda f, *t: f(*t, None, eps=EPS)
    )
    yield LibraryCall(
        f"{norm}.layernorm:layer_norm", layer_norm, normal(x, w, w), lambda f, *t: f(*t, eps=EPS)
    )
    yield LibraryCall(
        f"{norm}.layernorm:rms_norm",
        rms_norm,
        normal((ROWS, 32), (32,)),
        lambda f, *t: f(*t, None, eps=EPS),
        variant="32 wide",
    )
    yield LibraryCall(
        f"{norm}.l2norm:l2norm",
        lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(),
        normal(x),
    )
    yield LibraryCall("fla.modules.activations:swiglu", swiglu, normal(x, x))
    for form in ("fused_recurrent", "chunk"):
        for op, reference, inputs in (
            ("linear_attn", lambda q, k, v: decayed(q, k, v), normal(HEADS, HEADS, HEADS)),
            ("simple_gla", decayed, partial(gated, HEADS[:3])),
            ("gla", decayed, partial(gated, HEADS)),
            ("delta_rule", delta_rule, with_beta),
            ("hgrn", hgrn, lambda: (torch.randn(1, 20, COLS), -torch.rand(1, 20, COLS) / 8)),
        ):
            options = {"normalize": False} if op == "linear_attn" else {}
            yield LibraryCall(
                f"fla.ops.{op}:{form}_{op}",
                reference,
                inputs,
                lambda f, *t, options=options: f(*t, **options),
                tf32=form == "chunk",
            )


def outcome(trial: LibraryCall, grad: bool) -> tuple[str, str]:
    module, name = trial.function.split(":")

    def kernel(*tensors: Tensor) -> Tensor:
        # Imported in the call, where the library finds the simulated chip.
        function = getattr(import_module(module), name)
        # Both libraries use their arguments and the incoming gradient as scratch space.
        returned = trial.call(function, *(tensor.clone() for tensor in tensors))
        output = returned[0] if isinstance(returned, tuple) else returned
        if output.requires_grad:
            output.register_hook(torch.clone)
        return output

    op = hwbench.Op.from_function(trial.reference, lambda: trial.inputs(), name="trial")
    case = f"trial[grad={str(grad).lower()}]"
    try:
        report = hwbench.check(
            op, kernel, backend="cuda", mode="sim", case=case, tf32=trial.tf32, shrink=False
        )
    except AssertionError as failure:
        report = vars(failure)["report"]
    (result,) = report.results
    frames = result.diagnosis.traceback if result.diagnosis else None
    return result.status, f"{result.reason}\n{frames}" if frames else result.reason


def main(names: list[str]) -> None:
    for library in (liger, fla):
        counts = Counter[str]()
        for trial in library():
            name = f"{library.__name__} {trial.function.partition(':')[2]} {trial.variant}".strip()
            if names and not any(part in name for part in names):
                continue
            for grad in (False, True):
                status, reason = outcome(trial, grad)
                counts[status] += 1
                print(f"{name}, {'backward' if grad else 'forward'}: {status} {reason}", flush=True)
        print(library.__name__, dict(counts))


if __name__ == "__main__":
    main(sys.argv[1:])
