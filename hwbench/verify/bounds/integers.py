"""Integers and truth values that came from inexact numbers, and so are in doubt.

A comparison that is within its error may go either way, and so may a rounding or a ranking. How far
each element may be off is kept as its drift.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.memory import memory_of
from hwbench.verify.bounds.operators import aten, each, leaves, packets

_PICKING = packets("clone cat stack flip roll repeat index index_select gather masked_select")
_COUNTING = packets("sum any all")


def doubt_of(integers: Tensor) -> Tensor | None:
    memory = memory_of(integers)
    return memory.read(integers).drift if memory else None


def doubt_after(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
) -> Tensor | None:
    """Of an operation on integers alone. Where it is not known, the result has to match."""

    def or_zeros(tensor: Tensor) -> Tensor:
        doubt = doubt_of(tensor)
        return torch.zeros_like(tensor, dtype=torch.float64) if doubt is None else doubt

    packet = func.overloadpacket
    if packet in _PICKING:
        doubt = func(each(Tensor, or_zeros, args[0]), *args[1:], **kwargs)
    elif packet in _COUNTING or packet is aten.cumsum:
        doubt = (aten.sum if packet in _COUNTING else packet)(or_zeros(args[0]), *args[1:])
    elif torch.Tag.pointwise in func.tags:
        doubt = reduce(torch.add, map(or_zeros, leaves(Tensor, args))).expand_as(result).clone()
    else:
        return None
    return doubt.clamp_(max=1) if result.dtype == torch.bool else doubt
