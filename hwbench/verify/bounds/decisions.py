"""Makes close decisions go the other way, to see what depends on them.

A ranking or a comparison that is within its error may fall either way in a kernel. Rules follow
that doubt through arithmetic, but not through an index or a Python `if`, as when tokens are sent to
their best experts. Then the function is run again with each close decision leaning another way.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import Call, leaves, packets
from hwbench.verify.bounds.rounding import Estimate, finite, plus

_RANKINGS = packets("max min argmax argmin median kthvalue sort topk")
_THRESHOLDS = packets("gt ge lt le floor ceil round trunc sign bucketize searchsorted")
# torch does not say which of several equals these choose.
_UNSTABLE = packets("median kthvalue sort topk")
_TIE_BREAK = 2.0**-40


@dataclass(frozen=True)
class Lean:
    sign: int
    """Whether values move up or down by their errors."""
    run: int
    """In a ranking, the sign changes after this many neighbours, so that they pass one another."""

    def moved(self, estimate: Estimate, sign: Tensor | int = 1) -> Tensor:
        return estimate.value + estimate.reach() * sign * self.sign

    def decided(self, call: Call) -> Any:
        """The results of a decision, which are then settled. NotImplemented for anything else."""
        packet = call.func.overloadpacket
        if packet in _THRESHOLDS:
            first = leaves(Estimate, call.args)[0]
            return Estimate(call.on(lambda part: self.moved(part, 1 if part is first else -1)))
        if packet not in _RANKINGS or "dim" not in call.named or not call.args[0].value.dim():
            return NotImplemented

        terms, axis = call.args[0], call.named["dim"]
        rank = terms.value.flatten() if axis is None else terms.value
        rank = rank.argsort(dim=axis or 0, stable=True).argsort(dim=axis or 0)
        signs = 1 - rank.view(terms.value.shape) // self.run % 2 * 2
        room = terms
        if packet in _UNSTABLE and not call.named.get("stable"):
            ties = finite(terms.value.abs() * _TIE_BREAK) + torch.finfo(torch.float64).tiny
            room = replace(terms, drift=plus(ties, terms.drift))
        found = call.on(lambda _: self.moved(room, signs))
        if isinstance(found, Tensor):
            return found
        index = found[1]
        at = index if index.dim() == terms.value.dim() else index.unsqueeze(axis)
        return terms.map(lambda part: part.gather(axis, at).view(index.shape)), index


LEANS = [Lean(sign, run) for run in (1, 2) for sign in (1, -1)]


def covering(estimate: Estimate, others: list[Estimate]) -> Estimate:
    """With room for the other outcomes, in the elements that they change."""
    reach, value = estimate.reach(), estimate.value.double()
    jump = torch.zeros_like(value)
    for other in others:
        if other.value.shape == value.shape:
            gap = finite((other.value - value).abs_())
            changed = gap > reach * 1e-3
            jump = torch.maximum(jump, (gap + other.reach()) * changed)
    if value.dim() and value.numel():
        # A kernel's decisions are a mixture of these, in which changes need not cancel as here.
        jump = torch.maximum(jump, _typical(jump) * 4 * (jump > 0))
    return replace(estimate, drift=plus(jump, estimate.drift))


def _typical(jump: Tensor) -> Tensor:
    """The mean of those in each row that are not zero."""
    return jump.sum(-1, keepdim=True) / (jump > 0).sum(-1, keepdim=True).clamp_(min=1)
