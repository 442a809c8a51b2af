"""Rules for operations that work element by element."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hwbench.verify.bounds.operators import RULES, Call, aten, leaves, packets
from hwbench.verify.bounds.rounding import (
    DEVIATIONS,
    FLOAT32_STEP,
    Estimate,
    finite,
    half_step,
    plus,
    rounding_error,
    stored,
)

# Kernels build these from one another, which leaves an absolute error where the result is near 0.
_SATURATING = packets("sigmoid tanh erf")
# About the width over which they go from one limit to the other.
_RISE = 4.0
# These never turn, so a short step one way finds their slope.
_MONOTONIC = _SATURATING | packets("div exp log rsqrt sigmoid_backward")
# CUDA's manual allows these 2 units in the last place, and others, such as pow and tan, up to 6.
_ACCURATE = _MONOTONIC | packets("add sub rsub sqrt reciprocal exp2 log2 sin cos tanh_backward")
# The slope where an argument's error reaches a pole or an overflow.
_UNBOUNDED = 1e60
ROUNDINGS = packets("floor ceil round trunc floor_divide")
_WHOLE_NUMBERS = ROUNDINGS | packets("sign sgn heaviside div")


def smooth(call: Call) -> Any:
    """Moves each argument by its own error, and sees how far the result moves.

    Even an exact argument is moved by a float32 step. That is what exp2(x·log2 e) does to x, and it
    makes the error of a difference follow the size of its terms.
    """
    result, packet = call.on_values(), call.func.overloadpacket
    if not isinstance(result, Tensor):
        return NotImplemented
    if not result.is_floating_point():
        return Estimate(result)
    noise = drift = None
    for position, part in enumerate(call.args):
        if not isinstance(part, Estimate):
            continue
        own_drift = finite(_with_float32_step(part))
        if part.noise is None:
            step, signs = own_drift, [1]
        elif packet in _MONOTONIC:
            step, signs = part.noise.sqrt().add_(own_drift), [1]
        else:
            step, signs = part.noise.sqrt().mul_(DEVIATIONS).add_(own_drift), [1, -1]
        slope = _largest_move(call, position, result, step, signs).div_(step)
        slope.nan_to_num_(0.0, _UNBOUNDED)
        drift = plus(drift, slope * own_drift)
        if part.noise is not None:
            noise = plus(noise, slope.square_().mul_(part.noise))
    if packet in _SATURATING and drift is not None:
        drift += _saturation_error(packet, call.args[0].value)
        if (fall := _fall_from_saturation(call, result)) is not None:
            drift += fall
    return stored(Estimate(result, noise, drift), call.dtype, 2 if packet in _ACCURATE else 6)


def _saturation_error(packet: Any, argument: Tensor) -> Tensor:
    """The absolute error of a sigmoid, tanh or erf that is built from another of the three.

    Past ±18 all have reached their limits in float32, so x·sigmoid(x) errs no more than there.
    """
    if packet is aten.erf:
        # The usual polynomials, torch's on a CPU among them, err by up to 6 steps within ±4.
        return (32 / argument.abs()).clamp_(max=8).mul_(FLOAT32_STEP)
    return (18 / argument.abs()).clamp_(max=1).mul_(FLOAT32_STEP)


def _fall_from_saturation(call: Call, result: Tensor) -> Tensor | None:
    """No slope shows what an error does that is wider than the rise from one limit to the other."""
    argument = call.args[0]
    reach = argument.reach()
    if not (is_wide := reach > _RISE).any():
        return None
    inwards = call.func(argument.value - reach.copysign(argument.value))
    return finite(inwards.sub_(result).abs_().mul_(is_wide))


def _with_float32_step(part: Estimate) -> Tensor:
    step = part.value.abs().mul_(FLOAT32_STEP)
    return step if part.drift is None else step.add_(part.drift)


def _largest_move(
    call: Call, position: int, result: Tensor, step: Tensor, signs: Sequence[int]
) -> Tensor:
    values = [part.value if isinstance(part, Estimate) else part for part in call.args]
    before, value, after = values[:position], values[position], values[position + 1 :]
    moves = (call.func(*before, value.add(step, alpha=s), *after, **call.kwargs) for s in signs)
    return reduce(torch.fmax, (moved.sub_(result).abs_() for moved in moves))


@RULES.register("add sub rsub")
def _sum_of_two(call: Call) -> Any:
    if call.named.get("alpha", 1) != 1:
        return smooth(call)
    result, noise, drift = call.on_values(), None, None
    for part in leaves(Estimate, call.args):
        noise, drift = plus(noise, part.noise), plus(drift, _with_float32_step(part))
    for part in call.args if call.dtype.itemsize < 4 else ():
        if isinstance(part, float | int) and (error := rounding_error(part, call.dtype)):
            # A kernel may hold the number in `dtype`. That shows where the sum is far smaller.
            drift = plus(drift, (error - half_step(result.abs(), call.dtype)).clamp_(min=0))
    if noise is not None and noise.shape != result.shape:
        noise = noise.expand_as(result).clone()
    return stored(Estimate(result, noise, drift), call.dtype)


@RULES.register("mul")
def _product_of_two(call: Call) -> Any:
    result, noise, drift = call.on_values(), None, None
    for part, other in (call.args, call.args[::-1]):
        if not isinstance(part, Estimate) or part.is_exact:
            continue
        factor = other.value if isinstance(other, Estimate) else other
        size = factor.double().abs() if isinstance(factor, Tensor) else abs(factor)
        if part.drift is not None:
            drift = plus(drift, part.drift * size)
        if part.noise is not None:
            noise = plus(noise, part.noise * size**2)
    if all(isinstance(part, Estimate) and not part.is_exact for part in call.args):
        # The product of the errors is the largest term where each exceeds its own value.
        drift = plus(drift, _reach_past_zero(call.args[0]) * _reach_past_zero(call.args[1]))
    steps = 1 + sum(isinstance(part, Estimate) for part in call.args)
    return stored(Estimate(result, noise, drift), call.dtype, steps)


def _reach_past_zero(part: Estimate) -> Tensor:
    reach = part.reach()
    return reach * (reach > part.value.abs())


@RULES.register("div")
def _quotient(call: Call) -> Any:
    if call.kwargs.get("rounding_mode"):
        return _stepped(call)
    top, bottom = call.args
    if isinstance(bottom, Tensor | Estimate) or not isinstance(top, Estimate) or not bottom:
        return smooth(call)
    noise = None if top.noise is None else top.noise / bottom**2
    drift = None if top.drift is None else top.drift / abs(bottom)
    return stored(Estimate(top.value / bottom, noise, drift), call.dtype, 2)


@RULES.register("neg abs")
def _same_errors(call: Call) -> Any:
    return Estimate(call.on_values(), call.args[0].noise, call.args[0].drift)


@RULES.register("floor ceil round trunc sign sgn heaviside floor_divide frac remainder fmod")
def _stepped(call: Call) -> Any:
    """A kernel may land on the other side of a step that is within an argument's error."""
    result, drift, noisy = call.on_values(), None, False
    decimals = call.kwargs.get("decimals", 0)
    divides = len(call.args) > 1 and call.func.overloadpacket is not aten.heaviside
    for position, part in enumerate(call.args):
        if isinstance(part, Estimate) and (divides or decimals or not part.is_exact):
            step = part.reach() + part.value.abs() * FLOAT32_STEP * bool(divides or decimals)
            drift = plus(drift, finite(_largest_move(call, position, result, step, [1, -1])))
            if call.func.overloadpacket not in _WHOLE_NUMBERS:
                drift = plus(drift, finite(2 * step))
            noisy |= part.noise is not None
    if call.func.overloadpacket in (aten.sign, aten.sgn) and drift is not None:
        return jumped(Estimate(result), drift, noisy)
    if call.func.overloadpacket in _WHOLE_NUMBERS and not (divides or decimals):
        return Estimate(result, None, drift)
    return stored(Estimate(result, None, drift), call.dtype)


def jumped(estimate: Estimate, jump: Tensor, often: bool) -> Estimate:
    """With a branch that may go the other way, which changes the value by `jump`.

    After half-precision roundings that happens often enough for several terms of one sum to jump
    the same way, which drift alone does not allow for.
    """
    noise = plus(estimate.noise, jump.square() / 4) if often else estimate.noise
    return Estimate(estimate.value, noise, plus(estimate.drift, jump))


@RULES.register("gt ge lt le eq ne")
def _compared(call: Call) -> Any:
    """The truth value, in doubt where the two sides are within their errors of each other."""
    result, reach = call.on_values(), None
    for part in call.args:
        if isinstance(part, Estimate) and not part.is_exact:
            reach = plus(reach, part.reach())
        elif isinstance(part, float) and (error := rounding_error(part, call.dtype)):
            reach = plus(reach, result.new_full((), error, dtype=torch.float64))
    if reach is None:
        return Estimate(result)
    left, right = (part.value if isinstance(part, Estimate) else part for part in call.args)
    gap = (left - right).abs()
    doubtful = (gap <= reach) & (reach > 0)
    if call.func.overloadpacket in (aten.eq, aten.ne):
        # Computed values that agree in every bit are one value, as a maximum and its element are.
        doubtful &= gap > 0
    return Estimate(result, None, doubtful.double())


@RULES.register("where masked_fill")
def _chosen(call: Call) -> Any:
    if call.func.overloadpacket is aten.where:
        condition, *branches = call.args
    else:
        condition, branches = call.args[1], [call.args[2], call.args[0]]
    result = call.on_values()
    first, second = (as_estimate(branch, result, call.dtype) for branch in branches)

    def pick(part: Callable[[Estimate], Tensor | None]) -> Tensor | None:
        one, other = part(first), part(second)
        if one is None and other is None:
            return None
        picked = torch.where(
            condition, 0.0 if one is None else one, 0.0 if other is None else other
        )
        return picked.expand_as(result)

    estimate = Estimate(result, pick(lambda e: e.noise), pick(lambda e: e.drift))
    if (doubt := call.doubt(condition)) is None:
        return estimate
    jump = (first.value - second.value).abs() + torch.where(
        condition, second.reach(), first.reach()
    )
    return jumped(estimate, finite(jump * doubt.clamp(max=1)), call.dtype.itemsize < 4)


def as_estimate(part: Any, like: Tensor, dtype: torch.dtype) -> Estimate:
    """A kernel may hold a Python number in `dtype`."""
    if isinstance(part, Estimate):
        return part
    if isinstance(part, Tensor):
        return Estimate(part.double())
    error = rounding_error(part, dtype)
    return Estimate(like.new_full((), part), None, like.new_full((), error) if error else None)
