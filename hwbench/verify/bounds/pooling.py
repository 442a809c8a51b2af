"""Rules for pooling."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import RULES, Call, aten, each
from hwbench.verify.bounds.pointwise import jumped
from hwbench.verify.bounds.rounding import Estimate, finite, plus, stored
from hwbench.verify.bounds.selections import monotonic
from hwbench.verify.bounds.sums import accumulation_error, cycled

_TWO_AXES = {
    aten.max_pool2d_with_indices_backward,
    aten.adaptive_max_pool2d_backward,
    aten.avg_pool2d,
    aten.avg_pool2d_backward,
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool2d_backward,
}


@RULES.register(
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
def _max_pooled(call: Call) -> Any:
    terms, *options = call.args
    values, index = call.on_values()
    return monotonic(lambda moved: call.func(moved, *options)[0], [terms], values), index


@RULES.register(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward"
)
def _max_pool_gradient(call: Call) -> Any:
    gradient, terms, *options, index = call.args

    def routed(part: Tensor) -> Tensor:
        return call.func(part, terms.value, *options, index)

    sums = gradient.map(routed)
    if (most := int(routed(torch.ones_like(gradient.value)).max())) > 1:
        error = routed(gradient.value.abs()) * accumulation_error(
            cycled(gradient.value, most)[None], call.arithmetic
        )
        sums = stored(replace(sums, drift=plus(error, sums.drift)), call.dtype)
    if terms.is_exact:
        return sums

    # A window's gradient may go to any of its elements that could have won.
    axes = 2 if call.func.overloadpacket in _TWO_AXES else 3
    at = _windows(call.named, terms.value.shape[-axes:], index.shape[-axes:]).to(index.device)
    value, reach = (part.flatten(-axes) for part in (terms.value, terms.reach()))
    winner = index.flatten(-axes)
    least = (value - reach).gather(-1, winner)[..., None]
    could_win = ((value + reach)[..., at] > least) & (at >= 0)
    contested = (could_win & (at != winner[..., None])).any(-1, keepdim=True)
    sizes = gradient.value.flatten(-axes).abs()[..., None] * (could_win & contested)
    jump = torch.zeros_like(value).index_add_(-1, at.clamp(min=0).flatten(), sizes.flatten(-2))
    return jumped(sums, finite(jump).view(terms.value.shape), call.dtype.itemsize < 4)


def _windows(named: dict[str, Any], shape: torch.Size, pooled: torch.Size) -> Tensor:
    """A row for each window, of its elements' flat positions. Padding is negative."""
    at = torch.zeros((1, 1), dtype=torch.int64)
    for axis, (size, count) in enumerate(zip(shape, pooled, strict=True)):
        windows = torch.arange(count)[:, None]
        if "kernel_size" in named:
            options = ("kernel_size", "stride", "padding", "dilation")
            lists = (named[option] or named["kernel_size"] for option in options)
            width, stride, padding, dilation = (given[axis % len(given)] for given in lists)
            along = windows * stride - padding + torch.arange(width) * dilation
            inside = (along >= 0) & (along < size)
        else:
            along = windows * size // count + torch.arange(size // count + 2)
            inside = along * count < (windows + 1) * size
        # Padding stays negative whatever the later axes add to it.
        at = at[:, None, :, None] * size + along.where(inside, -math.prod(shape))[:, None]
        at = at.flatten(2).flatten(0, 1).clamp(min=-1)
    return at


@RULES.register(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward "
    "avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward"
)
def _averaged(call: Call) -> Any:
    terms, options = call.args[0], each(Estimate, lambda e: e.value, call.args[1:])

    def pooled(part: Tensor) -> Tensor:
        return call.func(part, *options)

    value = pooled(terms.value)
    least, most = _window_sizes(call, value)
    # Σ c²·x is at most Σ c·x times the largest weight c.
    noise = None if terms.noise is None else pooled(terms.noise).abs_() / least
    scale = pooled(terms.value.square()).abs_().div_(least).sqrt_().add_(value.abs())
    drift = scale.mul_(accumulation_error(cycled(terms.value, most)[None], call.arithmetic))
    if terms.drift is not None:
        drift += pooled(terms.drift).abs_()
    return stored(Estimate(value, noise, drift), call.dtype, 2)


def _window_sizes(call: Call, result: Tensor) -> tuple[int, int]:
    """The smallest divisor of any window, and the most terms in one."""
    named, axes = call.named, 2 if call.func.overloadpacket in _TWO_AXES else 3
    if "kernel_size" in named:
        most = math.prod((named["kernel_size"] * axes)[:axes])
        cut_short = named["ceil_mode"] or (not named["count_include_pad"] and any(named["padding"]))
        return abs(named["divisor_override"] or (1 if cut_short else most)), most
    pooled = named["grad_output"].value if "grad_output" in named else result
    sizes = list(zip(named["self"].value.shape[-axes:], pooled.shape[-axes:], strict=True))
    return (
        math.prod(max(1, size // count) for size, count in sizes),
        math.prod(min(size, size // count + 2) for size, count in sizes),
    )
