"""A bound for an operation that has no rule, from how its answer moves.

The operation is run again and again, with each argument moved within its own error and a float32
step: in float64, and in float32 for the roundings that happen inside it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import Call, each, leaves
from hwbench.verify.bounds.rounding import FLOAT32_STEP, Estimate, finite, stored
from hwbench.verify.bounds.widened import is_inexact

_RUNS = 16
# The root mean square of 16 runs is under a quarter of the true one with a chance of 1e-7.
_NOISE_MARGIN = 2.0
# Another algorithm rounds in another order, and float32 errors count as drift: it has to hold their
# whole tail.
_FLOAT32_MARGIN = 16.0


def perturbed(call: Call) -> Any:
    result = call.on_values()
    values = [_real(tensor) for tensor in leaves(Tensor, result) if is_inexact(tensor.dtype)]
    if not values:
        return result
    generator = torch.Generator().manual_seed(0)

    def signs(like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=generator).to(like.device) * 2.0 - 1

    def moves(step: Callable[[Estimate], Tensor], narrow: bool = False) -> list[Tensor]:
        def moved(estimate: Estimate) -> Tensor:
            real = Estimate(_real(estimate.value), estimate.noise, estimate.drift)
            value = real.value + finite(step(real).clone())
            value = (value.float() if narrow else value).contiguous()
            return torch.view_as_complex(value) if estimate.value.is_complex() else value

        found = (_real(t) for t in leaves(Tensor, call.on(moved)) if is_inexact(t.dtype))
        return [finite((one - value).abs_()) for one, value in zip(found, values, strict=True)]

    def mean_squares(step: Callable[[Estimate], Tensor], narrow: bool = False) -> list[Tensor]:
        sums = [torch.zeros_like(value) for value in values]
        for _ in range(_RUNS):
            for total, move in zip(sums, moves(step, narrow), strict=True):
                total.addcmul_(move, move, value=1 / _RUNS)
        return sums

    def by_float32_step(e: Estimate) -> Tensor:
        return e.value * FLOAT32_STEP * signs(e.value)

    inside = mean_squares(by_float32_step)
    # Some operations exist only in float64, or refuse a matrix that rounding has made singular.
    with suppress(RuntimeError):
        inside = list(map(torch.maximum, inside, mean_squares(by_float32_step, narrow=True)))
    drifts = [_shared_along_rows(square).sqrt_().mul_(_FLOAT32_MARGIN) for square in inside]

    arguments = leaves(Estimate, (call.args, call.kwargs))
    if any(e.drift is not None for e in arguments):
        # Drift may be the same everywhere, scale every value, or wander.
        upward = moves(lambda e: e.errors()[1])
        outward = moves(lambda e: e.errors()[1] * e.value.sign())
        wandering = mean_squares(lambda e: e.errors()[1] * signs(e.value))
        for drift, up, out, square in zip(drifts, upward, outward, wandering, strict=True):
            drift += torch.maximum(up, out) + _NOISE_MARGIN * square.sqrt()
    noises: list[Tensor | None] = [None] * len(values)
    if any(e.noise is not None for e in arguments):
        squares = mean_squares(lambda e: e.errors()[0].sqrt() * signs(e.value))
        noises = [square * _NOISE_MARGIN**2 for square in squares]

    found = iter(zip(values, noises, drifts, strict=True))

    def bounded(tensor: Tensor) -> Any:
        if not is_inexact(tensor.dtype):
            return tensor
        rounded = stored(Estimate(*next(found)), call.dtype)
        return Estimate(tensor, rounded.noise, rounded.drift)

    return each(Tensor, bounded, result)


def _shared_along_rows(squares: Tensor) -> Tensor:
    """An element that one algorithm gets exactly, another gets as well as its neighbours."""
    return torch.maximum(squares, squares.mean(-1, keepdim=True)) if squares.dim() else squares


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
