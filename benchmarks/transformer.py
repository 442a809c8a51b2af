"""The transformer's ops and peers: `python benchmarks/transformer.py [OP]...` on an NVIDIA GPU.

It needs the `liger-kernel` package. Our kernel is judged by `hwbench run`, and each peer must
agree with it. All are then timed in turns, from a cold cache. Liger may overwrite its inputs, and
gets the loss gradient of 1 for which it skips a pass. It and torch.compile get RoPE's tables ready.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from liger_kernel.transformers import functional as liger
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import hwbench
from turns import (
    cases_named,
    kernel_of,
    median_times,
    print_device,
    print_header,
    print_row,
    require_passes,
)

ATTENTION = "attention[batch=4,seq=4096,heads=32,kv_heads=8,head_dim=128"
FUSED = ("liger", "torch-compile")


@dataclass(frozen=True)
class Contest:
    shape: str
    passes: str
    peers: Sequence[str]
    also: Sequence[str] = ("torch",)

    @property
    def case(self) -> str:
        return f"{self.shape},dtype=bfloat16,grad={self.passes != 'forward'}]"


CONTESTS = [
    Contest("rms_norm[rows=8192,cols=4096", "both", FUSED),
    Contest("rope[batch=4,seq=4096,heads=32,head_dim=128", "both", FUSED),
    Contest("swiglu[rows=8192,cols=12288", "both", FUSED),
    Contest("cross_entropy[rows=4096,vocab=151936,ignored=false", "both", FUSED),
    Contest(ATTENTION, "forward", ("flash",), also=("cudnn", "cuda")),
    Contest(ATTENTION, "backward", ("flash",), also=("cudnn",)),
    Contest("matmul[m=4096,n=4096,k=4096", "forward", ("torch",), also=()),
]


@dataclass(frozen=True)
class Passes:
    arguments: Mapping[str, Any]
    incoming: Tensor
    """The output's gradient."""
    passes: str


class Contender:
    """One implementation, with its own copies of the operands. `pieces` cuts each along axis 0."""

    def __init__(self, work: Passes, function: Callable[..., Any], pieces: int = 1) -> None:
        self.function, self.passes, self.pieces = function, work.passes, pieces
        floats = [x for x in work.arguments.values() if _is_float(x)]
        self.given = [*floats, work.incoming]
        self.rest = [x for x in work.arguments.values() if not _is_float(x)]
        self.tensors = [tensor.clone() for tensor in self.given]

    def prepare(self) -> None:
        torch._foreach_copy_(self.tensors, self.given)
        *cut, self.incoming = (t.chunk(self.pieces) if t.dim() else [t] for t in self.tensors)
        self.leaves = [p.detach().requires_grad_(self.passes != "forward") for t in cut for p in t]
        if self.passes == "backward":
            self.outputs = self._forward()

    def run(self) -> Sequence[Tensor]:
        if self.passes != "backward":
            self.outputs = self._forward()
        if self.passes == "forward":
            return self.outputs
        return torch.autograd.grad(self.outputs, self.leaves, self.incoming)

    def answer(self) -> Tensor:
        self.prepare()
        return torch.cat([tensor.detach().flatten() for tensor in self.run()]).float()

    def _forward(self) -> Sequence[Tensor]:
        returned = self.function(*self.leaves, *self.rest)
        return [returned] if isinstance(returned, Tensor) else returned


def _is_float(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        o = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return o.transpose(1, 2)


def rope_from_tables(work: Passes, name: str) -> Contender:
    _, seq, _, width = work.arguments["x"].shape
    frequencies = work.arguments["theta"] ** (torch.arange(width // 2, device="cuda") * -2 / width)
    angles = torch.outer(torch.arange(seq, device="cuda"), frequencies).repeat(1, 2)[None]
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def by_liger(q: Tensor, k: Tensor, theta: float) -> list[Tensor]:
        both = liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return [x.transpose(1, 2) for x in both]

    def by_torch(x: Tensor, theta: float) -> Tensor:
        u, v = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-v, u], -1) * sin[:, :, None]

    if name == "liger":
        # It turns two tensors at once, so it gets half of the batch as each.
        return Contender(work, by_liger, pieces=2)
    return Contender(work, torch.compile(by_torch, fullgraph=True, dynamic=False))


def side(case: str, work: Passes, name: str) -> Contender:
    op = case.partition("[")[0]
    if op == "rope" and name in FUSED:
        return rope_from_tables(work, name)
    others: Mapping[tuple[str, str], Callable[..., Any]] = {
        ("flash", "attention"): flash,
        ("liger", "rms_norm"): liger.liger_rms_norm,
        ("liger", "swiglu"): liger.liger_swiglu,
        ("liger", "cross_entropy"): partial(liger.liger_cross_entropy, in_place=True),
    }
    if (name, op) in others:
        return Contender(work, others[name, op])
    kernel = kernel_of(case, name)
    return Contender(work, lambda *values: kernel(**dict(zip(work.arguments, values, strict=True))))


def measure(contest: Contest) -> dict[str, float]:
    arguments = hwbench.open_backend("cuda").arguments(contest.case)
    output = kernel_of(contest.case, "triton")(**arguments)
    incoming = torch.randn_like(output) if output.dim() else torch.ones_like(output)
    work = Passes(arguments, incoming, contest.passes)
    sides = {
        name: side(contest.case, work, name) for name in ("triton", *contest.peers, *contest.also)
    }
    ours = sides["triton"].answer()
    for name, other in sides.items():
        difference = ((other.answer() - ours).norm() / ours.norm()).item()
        assert difference < 0.02, f"{name} computes something else: it is {difference:.0%} away"
    return median_times(
        {name: each.run for name, each in sides.items()},
        {name: each.prepare for name, each in sides.items()},
    )


def main() -> None:
    cases = cases_named(contest.case for contest in CONTESTS)
    contests = [contest for contest in CONTESTS if contest.case in cases]
    require_passes(cases, ["triton"])
    if native := [contest.case for contest in contests if "cuda" in contest.also]:
        require_passes(native, ["cuda"])
    print_device()
    print_header("Case", "Passes", "triton", "Others", "Best peer / triton")
    for contest in contests:
        times = measure(contest)
        ours, best = times.pop("triton"), min(contest.peers, key=times.__getitem__)
        others = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        ratio = f"{best}: {times[best] / ours:.3f}×"
        print_row(f"`{contest.shape}]`", contest.passes, f"{ours:.1f}", others, ratio)


if __name__ == "__main__":
    main()
