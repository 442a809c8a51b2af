"""AdamW and decoding beside plain torch: `python benchmarks/training.py` on an NVIDIA GPU.

Our kernels and the decoding peers are judged as `hwbench run` would. torch's optimiser clips the
gradients in place, so it only has to agree with ours. The sides are then timed in turns, from a
cold cache.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench.core.settings import Settings
from hwbench.plan.cases import parse_case
from hwbench.plugins.registry import registry
from hwbench.timing.timers import Subject
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial
from hwbench.worker.bench import Bench
from turns import judged, median_times


def by_argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def by_topk(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    values, tokens = logits.topk(top_k)
    totals = (values / temperature).softmax(-1).cumsum(-1)
    return _drawn(tokens, totals, uniform[:, None] * totals[:, -1:])


def by_sorting(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    values, tokens = logits.sort(dim=-1, descending=True, stable=True)
    totals = (values / temperature).softmax(-1).cumsum(-1)
    kept = totals.gather(1, torch.searchsorted(totals, top_p * totals[:, -1:]))
    return _drawn(tokens, totals, uniform[:, None] * kept)


def _drawn(tokens: Tensor, totals: Tensor, mass: Tensor) -> Tensor:
    return tokens.gather(1, torch.searchsorted(totals, mass))[:, 0]


class FusedAdamW:
    """clip_grad_norm_ and torch.optim.AdamW, on their own copies of the operands."""

    def __init__(self, problem: Problem) -> None:
        self.case, self.given = problem.case, problem.values(1)
        self.tensors = {name: tensor.clone() for name, tensor in self.given.items()}
        self.params = [self.tensors[f"params[{at}]"] for at in range(self.case["tensors"])]
        self.optimiser = torch.optim.AdamW(
            self.params,
            betas=(self.case["beta1"], self.case["beta2"]),
            fused=True,
            **{name: self.case[name] for name in ("lr", "eps", "weight_decay")},
        )
        for at, param in enumerate(self.params):
            param.grad, m, v = (self.tensors[f"{name}[{at}]"] for name in ("grads", "m", "v"))
            state = {"step": param.new_zeros(()), "exp_avg": m, "exp_avg_sq": v}
            self.optimiser.state[param] = state

    def prepare(self) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(self.given[name])
        for state in self.optimiser.state.values():
            state["step"].fill_(self.case["step"] - 1)

    def run(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.params, self.case["max_norm"])
        self.optimiser.step()

    def require_agreement(self, ours: Trial) -> None:
        self.prepare()
        self.run()
        outputs = ours.accepted[1]
        for name in outputs.keys() & self.tensors.keys():
            change = (outputs[name] - self.given[name]).norm()
            difference = ((self.tensors[name] - outputs[name]).norm() / change).item()
            assert difference < 0.02, f"torch's change to {name} is {difference:.0%} from ours"


@dataclass(frozen=True)
class Pairing:
    case: str
    peer: Callable[..., object]
    ratio: float | None
    """The least ratio of the peer's time to ours."""


# adamw has no CUDA C++ kernel.
KERNELS = ("cuda", "triton")
LOGITS = "vocab=151936,dtype=float32"
TOP_P = f"{LOGITS},temperature=1,top_k=0,top_p=0.9"
TOP_K = f"{LOGITS},temperature=1,top_k=50,top_p=1"
TARGETS = [
    Pairing("adamw[rows=4096,cols=4096,tensors=8,uneven=false]", FusedAdamW, 1.35),
    Pairing(f"sample[rows=1,{TOP_P}]", by_sorting, 5.0),
    Pairing(f"sample[rows=64,{TOP_P}]", by_sorting, 10.0),
    Pairing(f"sample[rows=1,{TOP_K}]", by_topk, 4.0),
    Pairing(f"sample[rows=64,{TOP_K}]", by_topk, 4.0),
    Pairing(f"argmax[rows=1,{LOGITS}]", by_argmax, None),
    Pairing(f"argmax[rows=64,{LOGITS}]", by_argmax, 1.5),
]


def measure(bench: Bench, target: Pairing) -> tuple[dict[str, float], float]:
    """The time of each of our kernels, and the peer's."""
    case = parse_case(target.case)
    problem = Problem(registry().op(case.op), case, 0, bench.device)
    offered = {kernel.name for kernel in registry().kernels(bench.backend) if kernel.op == case.op}
    ours = {n: Trial(problem, bench.function(case.op, n)) for n in KERNELS if n in offered}
    subjects = [judged(trial) for trial in ours.values()]
    if target.peer is FusedAdamW:
        peer = FusedAdamW(problem)
        peer.require_agreement(ours["triton"])
        subjects.append(Subject(peer.run, peer.prepare))
    else:
        subjects.append(judged(Trial(problem, target.peer)))
    *times, theirs = median_times(bench.device, subjects)
    return dict(zip(ours, times, strict=True)), theirs


def row(target: Pairing, ours: dict[str, float], theirs: float) -> str:
    """The ratio is for the first of our kernels, which is the one that `backend.ops` takes."""
    ratio, verdict = theirs / next(iter(ours.values())), ""
    if target.ratio:
        verdict = f"{target.ratio:g}×, {'met' if ratio >= target.ratio else 'MISSED'}"
    peer = f"{target.peer.__name__} {theirs:.1f}"
    cells = " | ".join(f"{ours[name]:.1f}" if name in ours else "" for name in KERNELS)
    return f"| `{target.case}` | {cells} | {peer} | {ratio:.2f}× | {verdict} |"


def main() -> None:
    bench = Bench(Settings("cuda"))
    print(bench.device.name, bench.environment().versions, "\n")
    print(f"| Case | {' | '.join(KERNELS)} | Peer | Peer / preferred | Target |")
    print("|---" * (len(KERNELS) + 4) + "|")
    for target in TARGETS:
        print(row(target, *measure(bench, target)), flush=True)


if __name__ == "__main__":
    main()
