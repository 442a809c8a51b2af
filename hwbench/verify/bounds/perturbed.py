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
from hwbench.verify.bounds.rounding import FLOAT32_STEP, Estimate, finite, half_step, plus, stored
from hwbench.verify.bounds.widened import is_inexact

_RUNS = 16
# The root mean square of 16 runs is under a quarter of the true one with a chance of 1e-7.
_NOISE_MARGIN = 2.0
# Another algorithm rounds in another order, and float32 errors count as drift: it has to hold their
# whole tail.
_FLOAT32_MARGIN = 16.0

_Step = Callable[[Estimate], Tensor]


class Signs:
    """Draws ±1, and leaves torch's own generators as they are."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        generator = self._generators[device]
        return torch.randint(2, shape, generator=generator, device=device, dtype=torch.int8) * 2 - 1


def perturbed(call: Call) -> Any:
    result, arguments = call.on_values(), leaves(Estimate, (*call.args, *call.kwargs.values()))
    runs = _Runs(call, result)
    estimates = iter(_inexact(runs, arguments) if runs.values else [])

    def bounded(tensor: Tensor) -> Any:
        if not is_inexact(tensor.dtype):
            return tensor
        rounded = stored(next(estimates), call.dtype)
        return Estimate(tensor, rounded.noise, rounded.drift)

    if isinstance(result, Tensor) and not runs.values and not all(e.is_exact for e in arguments):
        return _integers(runs, result)
    return each(Tensor, bounded, result)


class _Runs:
    def __init__(self, call: Call, result: Any) -> None:
        self.call, self.values = call, _inexact_parts(result)
        self._signs = Signs(0)

    def moved_by(self, step: _Step, dtype: torch.dtype = torch.float64) -> Any:
        def moved(estimate: Estimate) -> Tensor:
            real = Estimate(_real(estimate.value), estimate.noise, estimate.drift)
            value = (real.value + finite(step(real).clone())).to(dtype).contiguous()
            return torch.view_as_complex(value) if estimate.value.is_complex() else value

        return self.call.on(moved)

    def moves(self, step: _Step, dtype: torch.dtype = torch.float64) -> list[Tensor]:
        found = _inexact_parts(self.moved_by(step, dtype))
        if [one.shape for one in found] != [value.shape for value in self.values]:
            raise TypeError(f"the shape of what {self.call.func} gives depends on rounding")
        return [finite((one - value).abs_()) for one, value in zip(found, self.values, strict=True)]

    def mean_squares(self, size: _Step, dtype: torch.dtype = torch.float64) -> list[Tensor]:
        """Of the moves, as each element goes up or down by its `size`."""
        sums = [torch.zeros_like(value) for value in self.values]
        for _ in range(_RUNS):
            moves = self.moves(
                lambda e: size(e) * self._signs(e.value.shape, e.value.device), dtype
            )
            for total, move in zip(sums, moves, strict=True):
                total.addcmul_(move, move, value=1 / _RUNS)
        return sums


def _inexact(runs: _Runs, arguments: list[Estimate]) -> list[Estimate]:
    def float32_step(e: Estimate) -> Tensor:
        return e.value * FLOAT32_STEP

    def noise(e: Estimate) -> Tensor:
        return e.errors()[0].sqrt()

    inside = runs.mean_squares(float32_step)
    # Some operations exist only in float64, or refuse a matrix that rounding has made singular.
    with suppress(RuntimeError):
        inside = list(map(torch.maximum, inside, runs.mean_squares(float32_step, torch.float32)))
    drifts = [_shared_along_rows(square).sqrt_().mul_(_FLOAT32_MARGIN) for square in inside]

    if any(e.drift is not None for e in arguments):
        # Drift may be the same everywhere, scale every value, or wander.
        upward = runs.moves(lambda e: e.errors()[1])
        outward = runs.moves(lambda e: e.errors()[1] * e.value.sign())
        wandering = runs.mean_squares(lambda e: e.errors()[1])
        for drift, up, out, square in zip(drifts, upward, outward, wandering, strict=True):
            drift += torch.maximum(up, out) + _NOISE_MARGIN * square.sqrt()

    noises: list[Tensor | None] = [None] * len(drifts)
    if any(e.noise is not None for e in arguments):
        noises = [square * _NOISE_MARGIN**2 for square in runs.mean_squares(noise)]
    if (dtype := runs.call.dtype).itemsize < 4:
        # Only the operation itself knows where it rounds to half precision.
        with suppress(RuntimeError):
            own = runs.mean_squares(lambda e: half_step(e.value.abs(), dtype) * 2, dtype)
            noises = list(map(plus, noises, own))
    return list(map(Estimate, runs.values, noises, drifts))


def _integers(runs: _Runs, result: Tensor) -> Any:
    """Such as the bucket that each value falls in."""
    others = [runs.moved_by(Estimate.reach), runs.moved_by(lambda e: -e.reach())]
    if any(other.shape != result.shape for other in others):
        return result
    up, down = ((other.double() - result.double()).abs() for other in others)
    return Estimate(result, None, torch.maximum(up, down))


def _inexact_parts(result: Any) -> list[Tensor]:
    return [_real(tensor) for tensor in leaves(Tensor, result) if is_inexact(tensor.dtype)]


def _shared_along_rows(squares: Tensor) -> Tensor:
    """An element that one algorithm gets exactly, another gets as well as its neighbours."""
    if not squares.dim() or not squares.numel():
        return squares
    return torch.maximum(squares, squares.median(-1, keepdim=True).values)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
