"""AdamW and decoding beside plain torch: `python benchmarks/training.py` on an NVIDIA GPU.

Our kernels and the decoding peers are judged by hwbench. torch's optimiser clips the
gradients in place, so it only has to agree with ours. The sides are then timed in turns, from a
cold cache.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hwbench
from turns import (
    calls_of,
    kernel_of,
    median_times,
    print_device,
    print_header,
    print_row,
    require_passes,
)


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


class OurAdamW:
    """On its own copies of the operands, which it changes."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given, self.operands = given, deepcopy(given)
        self.kernel = kernel_of(ADAMW, "triton")

    def prepare(self) -> None:
        for name in ("params", "grads", "m", "v"):
            torch._foreach_copy_(self.operands[name], self.given[name])

    def run(self) -> None:
        self.kernel(**self.operands)


class FusedAdamW(OurAdamW):
    """clip_grad_norm_ and torch.optim.AdamW."""

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__(given)
        self.optimiser = torch.optim.AdamW(
            self.operands["params"],
            betas=(given["beta1"], given["beta2"]),
            fused=True,
            **{name: given[name] for name in ("lr", "eps", "weight_decay")},
        )
        lists = (self.operands[name] for name in ("params", "grads", "m", "v"))
        for param, grad, m, v in zip(*lists, strict=True):
            param.grad = grad
            state = {"step": param.new_zeros(()), "exp_avg": m, "exp_avg_sq": v}
            self.optimiser.state[param] = state

    def prepare(self) -> None:
        super().prepare()
        for state in self.optimiser.state.values():
            state["step"].fill_(self.given["step"] - 1)

    def run(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.operands["params"], self.given["max_norm"])
        self.optimiser.step()


KERNELS = ("cuda", "triton")
ADAMW = "adamw[rows=4096,cols=4096,tensors=8,uneven=false]"
LOGITS = "vocab=151936,dtype=float32"
TOP_P = f"{LOGITS},temperature=1,top_k=0,top_p=0.9"
TOP_K = f"{LOGITS},temperature=1,top_k=50,top_p=1"
DECODING: dict[str, Callable[..., Tensor]] = {
    f"sample[rows=1,{TOP_P}]": by_sorting,
    f"sample[rows=64,{TOP_P}]": by_sorting,
    f"sample[rows=1,{TOP_K}]": by_topk,
    f"sample[rows=64,{TOP_K}]": by_topk,
    f"argmax[rows=1,{LOGITS}]": by_argmax,
    f"argmax[rows=64,{LOGITS}]": by_argmax,
}


def adamw_times() -> dict[str, float]:
    given = hwbench.open_backend("cuda").arguments(ADAMW)
    sides = {"triton": OurAdamW(given), "torch": FusedAdamW(given)}
    for side in sides.values():
        side.prepare()
        side.run()
    for name in ("params", "m", "v"):
        lists = (given[name], *(side.operands[name] for side in sides.values()))
        for before, ours, theirs in zip(*lists, strict=True):
            difference = ((theirs - ours).norm() / (ours - before).norm()).item()
            assert difference < 0.02, f"torch's change to {name} is {difference:.0%} from ours"
    return median_times(
        {name: side.run for name, side in sides.items()},
        {name: side.prepare for name, side in sides.items()},
    )


def decoding_times(case: str, peer: Callable[..., Tensor]) -> dict[str, float]:
    hwbench.check(case.partition("[")[0], peer, backend="cuda", case=case)
    arguments = hwbench.open_backend("cuda").arguments(case)
    return median_times({**calls_of(case, KERNELS, arguments), "torch": partial(peer, **arguments)})


def print_times(case: str, times: dict[str, float]) -> None:
    """The ratio is for the first of our kernels, which is the one that `backend.ops` takes."""
    cells = [f"{times[name]:.1f}" if name in times else "" for name in (*KERNELS, "torch")]
    print_row(f"`{case}`", *cells, f"{times['torch'] / next(iter(times.values())):.2f}×")


def main() -> None:
    require_passes([ADAMW, *DECODING], KERNELS)
    print_device()
    print_header("Case", *KERNELS, "torch", "torch / preferred")
    print_times(ADAMW, adamw_times())
    for case, peer in DECODING.items():
        print_times(case, decoding_times(case, peer))


if __name__ == "__main__":
    main()
