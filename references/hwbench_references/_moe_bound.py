"""The right answers of an expert layer, and how far a kernel may be from each.

In bfloat16 the middle may be rounded at every step. That is noise, which the second product adds up
as squares. In FP8 the middle is quantised, and a rounding before that moves some codes by a whole
step. One bound around all such roundings would hide most faults, so each way of rounding is an
answer of its own, in which a code is in doubt only if its error can carry it over a tie.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from hwbench import Arithmetic
from hwbench_references import _fp8
from hwbench_references._arithmetic import FLUSHED
from hwbench_references._experts import Expert
from hwbench_references._fp8 import E4M3, LARGEST_CODE, grouped, step_at
from hwbench_references._q8_1 import FLOAT32_STEP

Bounded = tuple[Tensor, Tensor]
"""Values, and their largest errors."""

# What a kernel may round to bfloat16 before it quantises the middle, the likeliest first.
_WAYS = ((), ("gate_up",), ("gate_up", "middle"), ("gate_up", "silu", "middle"), ("middle",))
_BFLOAT16_ERROR = 2.0**-8
# Of √Σh², for independent errors of at most h each. Few come near their h: for roundings this is
# seven standard deviations, and few of the codes that are in doubt do flip.
_DEVIATIONS = 3
# A gate in bfloat16 has a few hundred likely values, and silu always rounds each the same way. So
# those errors do not even out: normal gates scale y by 1.6e-4, however many elements it has.
_SILU_BIAS = 2.0**-11
# silu's curvature is at most this.
_BEND = 0.5


@dataclass
class _Estimate:
    y: Tensor
    drift: Tensor
    """The error that is not the middle's."""
    noise: Tensor
    """The sum of the squares of what each error in the middle can do."""
    roundings: Tensor
    """The sum of the largest errors of rounding each expert's part, and the result."""
    middles: list[Tensor]
    """For each expert, the squares of the errors in its middle."""

    def bound(self) -> Tensor:
        return self.drift + _DEVIATIONS * self.noise.sqrt() + self.roundings


def nearest(
    experts: Sequence[Expert], like: Tensor, got: Tensor | None, arithmetic: Arithmetic
) -> Bounded:
    """The answer that `got` fits, or else the one that the fewest of its elements miss."""
    tried = []
    for way in _WAYS if experts and experts[0].is_fp8 else _WAYS[:1]:
        estimate = _estimate(experts, like, way, arithmetic)
        y, bound = estimate.y, estimate.bound()
        if got is None:
            return y, bound
        misses = int((((got - y).abs() > bound) | (got.isnan() != y.isnan())).sum())
        if not misses:
            found, allowed = _gain(experts, estimate, got)
            if not abs(found) > allowed:
                return y, bound
            # The elements lose their allowance for luck, beyond what each has used. Unlike a fault
            # that is raised here, a bound gives way to a user's own tolerance.
            luck = (got - y * (1 + found)).abs()
            bound = bound.minimum(luck + allowed * y.abs() + FLUSHED)
        tried.append((misses, y, bound))
    return min(tried, key=lambda attempt: attempt[0])[1:]


def _estimate(
    experts: Sequence[Expert], like: Tensor, way: Collection[str], arithmetic: Arithmetic
) -> _Estimate:
    y, drift, noise, roundings = (torch.zeros_like(like, dtype=torch.float64) for _ in range(4))
    middles = []
    for expert in experts:
        middle, errors = _middle(expert, way, arithmetic)
        down, weights = expert.down.values(), expert.weights.double()
        part, error = _fp8.product(middle, down, arithmetic, expert.is_fp8)
        middles.append((errors * weights).square())
        # A part may be rounded before it is weighted, and after.
        steps = step_at(part, torch.bfloat16) * weights.abs() + step_at(
            part * weights, torch.bfloat16
        )
        y.index_add_(0, expert.tokens, part * weights)
        drift.index_add_(0, expert.tokens, error * weights.abs())
        noise.index_add_(0, expert.tokens, middles[-1] @ down.square().T)
        roundings.index_add_(0, expert.tokens, steps / 2)
    reach = y.abs() + drift + _DEVIATIONS * noise.sqrt() + roundings
    return _Estimate(
        y, drift + FLUSHED, noise, roundings + step_at(reach, torch.bfloat16) / 2, middles
    )


def _middle(expert: Expert, way: Collection[str], arithmetic: Arithmetic) -> Bounded:
    """What the second product reads."""

    def stored(name: str, value: Tensor, error: Tensor) -> Bounded:
        if name not in way:
            return value, error
        return _rounded(value, value - error, value + error, torch.bfloat16)

    loses_bits = expert.is_fp8 and not _fp8.sums_are_exact(expert.x.stored, expert.gate_up.stored)
    first = _fp8.product(expert.x.values(), expert.gate_up.values(), arithmetic, loses_bits)
    (gate, up), (gate_error, up_error) = (x.chunk(2, 1) for x in stored("gate_up", *first))

    act, sigmoid = silu(gate), gate.sigmoid()
    slope = (sigmoid + act * (1 - sigmoid)).abs()
    # A fast exponential errs in proportion to its argument.
    gate_error = gate_error + gate.abs() * 2 * FLOAT32_STEP
    own = 4 * FLOAT32_STEP + arithmetic.extra_error("exp", "division")
    act, act_error = stored(
        "silu", act, (slope + _BEND * gate_error) * gate_error + act.abs() * own
    )
    middle = act * up
    error = act_error * (up.abs() + up_error) + act.abs() * up_error + middle.abs() * FLOAT32_STEP
    if expert.is_fp8:
        return _requantised(*stored("middle", middle, error), arithmetic)
    # Gate is rounded, and so are up, the sigmoid, silu, the middle and the weighted middle.
    rounding = ((slope * gate * up).square() + 5 * middle.square()).sqrt() * _BFLOAT16_ERROR
    return middle, rounding + error


def _requantised(middle: Tensor, error: Tensor, arithmetic: Arithmetic) -> Bounded:
    codes, scales = _fp8.in_codes(middle)
    size, error = grouped(middle.abs()), grouped(error)
    least, most = (size - error).clamp(min=0), size + error
    dividing = 3 * FLOAT32_STEP + arithmetic.extra_error("division")
    least_scale, most_scale = (
        end.amax(-1, keepdim=True) / LARGEST_CODE * (1 + sign * 2 * dividing)
        for end, sign in ((least, -1), (most, 1))
    )
    low = (size - error) / most_scale.where(size > error, least_scale)
    lowest, highest = (
        end.nan_to_num().clamp(-LARGEST_CODE, LARGEST_CODE) for end in (low, most / least_scale)
    )
    sizes, flips = _rounded(codes.abs(), lowest, highest, E4M3)
    errors = flips * most_scale + sizes * (most_scale - least_scale)
    return (sizes * codes.sign() * scales).flatten(1), errors.flatten(1)


def _rounded(value: Tensor, least: Tensor, most: Tensor, dtype: torch.dtype) -> Bounded:
    """With how far from that anything between the two ends is rounded: 0, unless a tie is there."""
    value, least, most = (_fp8.rounded(x, dtype) for x in (value, least, most))
    return value, (most - value).maximum(value - least)


def _gain(experts: Sequence[Expert], estimate: _Estimate, got: Tensor) -> tuple[float, float]:
    """The ε for which the answer times 1 + ε fits `got` best, and the largest that is honest.

    One element's bound has to allow for bad luck in a whole row of the middle. Over all of them
    luck evens out, and a much smaller error shows.
    """
    y, drift, roundings, error = (
        part.nan_to_num(0, 0, 0)
        for part in (estimate.y, estimate.drift, estimate.roundings, got - estimate.y)
    )
    # Each token counts alike, whatever its size.
    pull = (y / y.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0)
    noise = (pull * roundings).square().sum()
    for expert, middle in zip(experts, estimate.middles, strict=True):
        noise += ((pull[expert.tokens] @ expert.down.values()).square() * middle).nansum()
    allowed = (pull.abs() * drift).sum() + _DEVIATIONS * noise.sqrt()
    tokens = (pull * y).sum()
    bias = _SILU_BIAS if experts and not experts[0].is_fp8 else 0
    return float((pull * error).sum() / tokens), float(allowed / tokens) + bias
