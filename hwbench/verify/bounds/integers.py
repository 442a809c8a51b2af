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

_JOINING = packets("clone cat stack flip roll repeat")
_PICKING = _JOINING | packets("index index_select gather masked_select")
_COUNTING = packets("sum any all cumsum")
_WRAPPING = packets("remainder fmod bitwise_and bitwise_or bitwise_xor")
_INDEXED = packets("gather scatter scatter_add")


def doubt_of(integers: Tensor) -> Tensor | None:
    memory = memory_of(integers)
    return memory.read(integers).drift if memory else None


def is_in_doubt(integers: Tensor) -> bool:
    doubt = doubt_of(integers)
    return doubt is not None and bool(doubt.any())


def carries_doubt(func: Any, with_floats: bool) -> bool:
    """Whether the operation's rule allows for what its integer arguments may be instead."""
    packet = func.overloadpacket
    if torch.Tag.pointwise in func.tags or packet is aten.masked_fill:
        return True
    return packet in (_INDEXED if with_floats else _JOINING | _COUNTING)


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
    elif packet in _COUNTING:
        doubt = (packet if packet is aten.cumsum else aten.sum)(or_zeros(args[0]), *args[1:])
    elif torch.Tag.pointwise in func.tags and result.dtype != torch.bool:
        doubt = sum(_move(func, args, kwargs, result, at) for at in range(len(args)))
    elif torch.Tag.pointwise in func.tags:
        doubt = reduce(torch.add, map(or_zeros, leaves(Tensor, args))).expand_as(result).clone()
    else:
        return None
    return doubt.clamp_(max=1) if result.dtype == torch.bool else doubt


def _move(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor, at: int
) -> Tensor:
    """How far the result moves with one argument, as a code does when it is shifted into place."""
    furthest, given = torch.zeros_like(result, dtype=torch.float64), args[at]
    if not isinstance(given, Tensor) or (doubt := doubt_of(given)) is None:
        return furthest
    ends = (0, 1) if given.dtype == torch.bool else _limits(given.dtype)
    for sign in (1, -1):
        moved = given.where(doubt == 0, (given + doubt.ceil() * sign).clamp(*ends).to(given.dtype))
        other = func(*args[:at], moved, *args[at + 1 :], **kwargs)
        furthest = torch.maximum(furthest, (other.double() - result).abs())
    # A remainder or a mask may come round again at both ends.
    return torch.maximum(furthest, doubt) if func.overloadpacket in _WRAPPING else furthest


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    return float(torch.iinfo(dtype).min), float(torch.iinfo(dtype).max)
