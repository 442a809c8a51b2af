"""Turns an input's usual values into special ones, in arithmetic that is exact on every device."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hwbench.core.op import Input

LOSS_SCALE = 65536.0
# The largest scale under which the products of float16 gradients and usual values stay finite.
_FLOAT16_SCALE = 1024.0
_POWERS = [2.0**exponent for exponent in range(-10, 9)]


def with_special(spec: Input, special: str, case_dtype: str) -> Input:
    narrow = "float16" in (spec.dtype, case_dtype)
    return _changed(spec, lambda drawn: _special(drawn, special, narrow))


def as_incoming(spec: Input, incoming: str | None, special: str | None, case_dtype: str) -> Input:
    """The gradient that a backward pass is given."""
    if incoming == "scaled" and not spec.shape and spec.dtype != "float16":
        return replace(spec, values=lambda normal, _: torch.full_like(normal, LOSS_SCALE))
    scale = 1.0
    if incoming == "scaled":
        scale = _FLOAT16_SCALE if "float16" in (spec.dtype, case_dtype) else LOSS_SCALE
    elif special == "huge":
        # Its product with a huge input has to fit float16 too.
        scale = 1 / 256
    if scale != 1:
        spec = replace(spec, values=lambda normal, _: normal * scale)
    if incoming in ("expanded", "same_rows"):
        first = (slice(1),) * len(spec.shape[: None if incoming == "expanded" else 1])
        return _changed(spec, lambda drawn: drawn[first].expand(drawn.shape).contiguous())
    return spec


def _changed(spec: Input, change: Callable[[Tensor], Tensor]) -> Input:
    return replace(spec, made_by=lambda draw: change(draw(spec))) if spec.numel else spec


def _special(drawn: Tensor, special: str, narrow: bool) -> Tensor:
    index = torch.arange(drawn.numel(), device=drawn.device).view(drawn.shape)
    row = index // drawn.shape[-1] if drawn.dim() > 1 else index
    if special in ("lowest", "highest"):
        return torch.full_like(drawn, (drawn.min() if special == "lowest" else drawn.max()).item())
    if special == "zeros":
        return torch.zeros_like(drawn)
    if special == "holes":
        # A product keeps the sign, so there are negative zeros too.
        return drawn * ((row % 3 != 1) & (index % 5 != 0))
    if special == "masked_rows":
        return drawn.masked_fill(row % 3 == 1, -math.inf)
    wide = drawn.float()
    if special == "spread":
        # Odd rows have one size each, and even rows have all sizes.
        return wide * wide.new_tensor(_POWERS)[row.where(row % 2 == 1, index) * 7 % len(_POWERS)]
    if special == "small":
        # float16's subnormals, or less than the least of them.
        return wide * (2.0**-16 if narrow else 2.0**-30)
    # Just within float16, or past it. Sums do not cancel: the first half is positive, and the
    # next quarter negative. The last has both signs, at half the size so that differences fit.
    quarter = index * 4 // drawn.numel()
    negative = (quarter == 2) | ((quarter == 3) & (wide < 0))
    size = (wide.abs().clamp(max=4) + 6) * (6000.0 if narrow else 24000.0)
    size = size.where(quarter < 3, size / 2)
    return size.where(~negative, -size)
