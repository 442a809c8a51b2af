"""The Triton kernels beside their peers: `python benchmarks/transformer.py` on an NVIDIA GPU.

It needs the `liger-kernel` package. Our kernel is judged as `hwbench run` would, and each peer must
agree with it. All are then timed in turns, from a cold cache. Liger may overwrite its inputs, and
gets the loss gradient of 1 for which it skips a pass. It and torch.compile get RoPE's tables ready.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from liger_kernel.transformers import functional as liger
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hwbench.core.settings import Settings
from hwbench.plan.cases import parse_case
from hwbench.plugins.registry import registry
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import Subject
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import as_tuple
from hwbench.verify.trial import Trial
from hwbench.worker.bench import Bench

REPEATS = 3
ATTENTION = "attention[batch=4,seq=4096,heads=32,kv_heads=8,head_dim=128"
FUSED = ("liger", "torch-compile")


@dataclass(frozen=True)
class Contest:
    case: str
    passes: str
    peers: Sequence[str]
    ratio: float
    """The least ratio of the best peer's time to ours."""
    also: Sequence[str] = ("torch",)


TARGETS = [
    Contest("rms_norm[rows=8192,cols=4096", "both", FUSED, 1.0),
    Contest("rope[batch=4,seq=4096,heads=32,head_dim=128", "both", FUSED, 1.0),
    Contest("swiglu[rows=8192,cols=12288", "both", FUSED, 1.0),
    Contest("cross_entropy[rows=4096,vocab=151936,ignored=false", "both", FUSED, 1.0),
    Contest(ATTENTION, "forward", ("flash",), 1.4, also=("cudnn",)),
    Contest(ATTENTION, "backward", ("flash",), 1.0, also=("cudnn",)),
    Contest("matmul[m=4096,n=4096,k=4096", "forward", ("torch",), 0.85, also=()),
]


class Contender:
    """One implementation, with its own copies of the operands. `pieces` cuts each along axis 0."""

    def __init__(
        self, problem: Problem, function: Callable[..., Any], passes: str, pieces: int = 1
    ) -> None:
        self.problem, self.function, self.passes, self.pieces = problem, function, passes, pieces
        self.tensors = {name: given.clone() for name, given in problem.values(1).items()}

    def prepare(self) -> None:
        for name, given in self.problem.values(1).items():
            self.tensors[name].copy_(given if given.dim() else torch.ones_like(given))
        cut = {n: t.chunk(self.pieces) if self.pieces > 1 else [t] for n, t in self.tensors.items()}
        self.leaves = [
            p.detach().requires_grad_() for n in self.problem.differentiated for p in cut[n]
        ]
        self.incoming = [p for name in cut if name not in self.problem.arguments for p in cut[name]]
        names = self.problem.arguments
        rest = [
            self.tensors.get(n, names[n]) for n in names if n not in self.problem.differentiated
        ]
        self.arguments = [*self.leaves, *rest]
        if self.passes == "backward":
            self.outputs = as_tuple(self.function(*self.arguments))

    def run(self) -> tuple[Tensor, ...]:
        if self.passes != "backward":
            self.outputs = as_tuple(self.function(*self.arguments))
        if self.passes == "forward":
            return self.outputs
        return torch.autograd.grad(self.outputs, self.leaves, self.incoming)

    def answer(self) -> Tensor:
        self.prepare()
        return torch.cat([tensor.detach().flatten() for tensor in self.run()]).float()


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        o = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return o.transpose(1, 2)


def rope_from_tables(problem: Problem, name: str, passes: str) -> Contender:
    _, seq, _, width = problem.inputs["x"].shape
    frequencies = problem.case["theta"] ** (torch.arange(width // 2, device="cuda") * -2 / width)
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
        return Contender(problem, by_liger, passes, pieces=2)
    return Contender(problem, torch.compile(by_torch, fullgraph=True, dynamic=False), passes)


def side(bench: Bench, problem: Problem, name: str, passes: str) -> Contender:
    op = problem.op.name
    if op == "rope" and name in FUSED:
        return rope_from_tables(problem, name, passes)
    others: Mapping[tuple[str, str], Callable[..., Any]] = {
        ("flash", "attention"): flash,
        ("liger", "rms_norm"): liger.liger_rms_norm,
        ("liger", "swiglu"): liger.liger_swiglu,
        ("liger", "cross_entropy"): partial(liger.liger_cross_entropy, in_place=True),
    }
    return Contender(problem, others.get((name, op)) or bench.function(op, name), passes)


def problem_of(bench: Bench, target: Contest) -> Problem:
    text = f"{target.case},dtype=bfloat16,grad={target.passes != 'forward'}]"
    case = parse_case(text)
    return Problem(registry().op(case.op), case, 0, bench.device)


def measure(bench: Bench, target: Contest) -> dict[str, float]:
    problem = problem_of(bench, target)
    Trial(problem, bench.function(problem.op.name, "triton")).verify()
    names = ("triton", *target.peers, *target.also)
    sides = {name: side(bench, problem, name, target.passes) for name in names}
    ours = sides["triton"].answer()
    for name, other in sides.items():
        difference = ((other.answer() - ours).norm() / ours.norm()).item()
        assert difference < 0.02, f"{name} computes something else: it is {difference:.0%} away"
    subjects = [Subject(each.run, each.prepare) for each in sides.values()]
    runs = [Sampler(bench.device).measure(subjects) for _ in range(REPEATS)]
    assert all(timing.timer == "profiler" for run in runs for timing in run)
    return {name: median(run[at].median_us for run in runs) for at, name in enumerate(names)}


def main() -> None:
    bench = Bench(Settings("cuda"))
    print(bench.device.name, bench.environment().versions, "\n")
    print("| Case | Passes | triton | Others | Best peer / triton | Target |\n" + "|---" * 6 + "|")
    for target in TARGETS:
        times = measure(bench, target)
        ours, best = times.pop("triton"), min(target.peers, key=times.__getitem__)
        ratio = times[best] / ours
        print(
            f"| `{target.case}]` | {target.passes} | {ours:.1f} "
            f"| {', '.join(f'{name} {time:.1f}' for name, time in times.items())} "
            f"| {best}: {ratio:.3f}× "
            f"| {target.ratio}×, {'met' if ratio >= target.ratio else 'MISSED'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
