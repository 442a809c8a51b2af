"""argmax and sample. Neither waits for the device."""

import torch
from torch import Tensor

from hwbench_portable.sampling import in_float32_range, require_logits, require_settings


def argmax(logits: Tensor) -> Tensor:
    require_logits(logits)
    return logits.argmax(-1)


def sample(logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    require_settings(logits, uniform, temperature, top_k, top_p)
    if temperature == 0:
        return logits.argmax(-1)
    order = None
    if 0 < top_k < logits.shape[1]:
        order = _top_k(logits, top_k)
        logits = logits.gather(1, order)
    if top_p < 1:
        logits, places = logits.sort(dim=-1, descending=True, stable=True)
        order = places if order is None else order.gather(1, places)
    highest = logits[:, :1] if top_p < 1 else logits.amax(-1, keepdim=True)
    weights = ((logits.float() - highest) * in_float32_range(1 / temperature)).exp()
    totals = weights.cumsum(-1)
    if top_p < 1:
        mass = totals.gather(1, _place(totals, top_p * totals[:, -1:], right=False))
        place = _place(totals, uniform[:, None] * mass, right=True)
    else:
        # A parallel sum can rise by a rounding at a token of weight 0, which must not be drawn.
        totals = totals.where(weights > 0, 0)
        passed = totals > uniform[:, None] * totals.amax(-1, keepdim=True)
        place = passed.byte().argmax(-1, keepdim=True)
    return (place if order is None else order.gather(1, place))[:, 0]


def _place(totals: Tensor, mass: Tensor, right: bool) -> Tensor:
    # NaN logits would give a place past the end.
    found = torch.searchsorted(totals.contiguous(), mass, right=right)
    return found.clamp(max=totals.shape[1] - 1)


def _top_k(logits: Tensor, top_k: int) -> Tensor:
    """In index order. `topk` takes any of those that tie for last, so they are chosen again."""
    values, tokens = logits.topk(top_k)
    edge = values[:, -1:]
    tied = values == edge
    ties_so_far = (logits == edge).cumsum(-1, dtype=torch.int32)
    lowest = _place(ties_so_far, tied.cumsum(-1, dtype=torch.int32), right=False)
    return lowest.where(tied, tokens).sort().values
