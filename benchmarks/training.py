"""AdamW, decoding and their peers: `python benchmarks/training.py [OP]...` on an NVIDIA GPU.

It needs `flashinfer-python`: 0.6.6 or later for top-p, and 0.6.14 or later for top-k. Our kernels
and torch's decoding are judged by hwbench. torch's optimiser clips the gradients in place, so it
only has to agree with ours. FlashInfer draws its own random numbers, so its tokens only have to lie
in the kept set, and the fastest of its routes from logits counts. The sides are then timed in
turns, from a cold cache.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import flashinfer
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

import hwbench
from turns import (
    calls_of,
    cases_named,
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


def flashinfer_routes(logits: Tensor, top_k: int, top_p: float) -> Iterator[Callable[[], Tensor]]:
    """For one filter or the other, at a temperature of 1, which spares it a pass."""
    sampling = flashinfer.sampling
    if top_k:
        draw = partial(sampling.top_k_sampling_from_probs, top_k=top_k)
    else:
        draw = partial(sampling.top_p_sampling_from_probs, top_p=top_p)
    yield lambda: draw(sampling.softmax(logits), deterministic=False)
    yield lambda: draw(logits.softmax(-1), deterministic=False)

    def among_the_top() -> Tensor:
        values, tokens = flashinfer.top_k(logits, top_k)
        return tokens.gather(1, sampling.sampling_from_logits(values)[:, None])[:, 0]

    if top_k:
        yield lambda: sampling.sampling_from_logits(sampling.top_k_mask_logits(logits, top_k))
        yield among_the_top


def require_kept(route: Callable[[], Tensor], logits: Tensor, top_k: int, top_p: float) -> None:
    shares = logits.double().softmax(-1)
    for _ in range(DRAWS_CHECKED):
        above = logits > logits.gather(1, route().long()[:, None])
        # Its float32 sums may put the edge of the nucleus a little further out.
        kept = above.sum(-1) < top_k if top_k else (shares * above).sum(-1) < top_p + 1e-4
        assert kept.all(), "FlashInfer drew a token from outside the kept set"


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
PEERS = ("torch", "flashinfer")
DRAWS_CHECKED = 100
# Before 0.6.14, one block of its radix top-k resets a barrier at which others may still spin.
TOP_K_CAN_HANG = TorchVersion(flashinfer.__version__) < "0.6.14"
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
    sides = {**calls_of(case, KERNELS, arguments), "torch": partial(peer, **arguments)}
    if "top_k" not in arguments or (arguments["top_k"] and TOP_K_CAN_HANG):
        return median_times(sides)
    given = [arguments[name] for name in ("logits", "top_k", "top_p")]
    routes = {f"route {at}": route for at, route in enumerate(flashinfer_routes(*given))}
    for route in routes.values():
        require_kept(route, *given)
    times = median_times(sides | routes)
    times["flashinfer"] = min(times.pop(name) for name in routes)
    return times


def print_times(case: str, times: dict[str, float]) -> None:
    """The ratios are for the first of our kernels, which is the one that `backend.ops` takes."""
    ours = next(iter(times.values()))
    cells = [f"{times[name]:.1f}" if name in times else "" for name in (*KERNELS, *PEERS)]
    ratios = [f"{times[name] / ours:.2f}×" if name in times else "" for name in PEERS]
    print_row(f"`{case}`", *cells, *ratios)


def main() -> None:
    cases = cases_named([ADAMW, *DECODING])
    require_passes(cases, ["triton"] if cases == [ADAMW] else KERNELS)
    print_device()
    if TOP_K_CAN_HANG:
        print(f"FlashInfer {flashinfer.__version__} can hang in top-k, so it is left out there.\n")
    print_header("Case", *KERNELS, *PEERS, *(f"{peer} / preferred" for peer in PEERS))
    for case in cases:
        print_times(case, adamw_times() if case == ADAMW else decoding_times(case, DECODING[case]))


if __name__ == "__main__":
    main()
