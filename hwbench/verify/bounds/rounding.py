"""How far an honest implementation can be from float64, carried through one operation at a time.

An honest kernel computes in float32 and may round any intermediate to the storage dtype. Errors are
kept in two parts: `noise`, which averages out over many elements, and `drift`, which need not.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

UNIT = 2.0**-24
"""The relative error of one float32 rounding."""
FLOAT32_STEP = 2 * UNIT
"""What a float32 operation may do to each argument and to its result: a unit in the last place."""
FLUSHED = 2.0**-126
"""Devices may flush smaller float32 values to zero."""
DEVIATIONS = 4.0
"""Independent roundings of sizes up to h exceed this many √Σh² with a chance below 1e-10."""

_SAMPLE = 4096
_REPLAYED_SUMS = 16
_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Estimate:
    value: Tensor
    noise: Tensor | None = None
    """The sum of the squares of the largest error that each independent rounding can cause."""
    drift: Tensor | None = None
    """The largest systematic error."""
    bitwise: bool = False
    """Whether an element that may have no error must match in its bits, as −0 does not match 0."""

    def errors(self) -> tuple[Tensor, Tensor]:
        """Noise and drift, with zeros for an exact value."""
        if self.noise is not None and self.drift is not None:
            return self.noise, self.drift
        zero = self.value.new_zeros((), dtype=torch.float64).expand(self.value.shape)
        return (
            zero if self.noise is None else self.noise,
            zero if self.drift is None else self.drift,
        )

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Estimate":
        noise, drift = (None if e is None else rearrange(e) for e in (self.noise, self.drift))
        return Estimate(rearrange(self.value), noise, drift, self.bitwise)


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def stored(estimate: Estimate, dtype: torch.dtype) -> Estimate:
    """The estimate after a float32 rounding and, if `dtype` is narrower, a rounding to that."""
    value, noise = estimate.value, estimate.noise
    size = value.abs()
    drift = size * FLOAT32_STEP + FLUSHED
    if estimate.drift is not None:
        drift += estimate.drift
    if dtype.itemsize < 4:
        half_step = _half_step(size, dtype).clamp_(max=size)
        # The mean of n independent errors within ±h stays inside 3.5·h/√n: six deviations.
        drift.add_(half_step, alpha=min(1.0, 3.5 / math.sqrt(distinct(value, dtype))))
        noise = plus(half_step.square_(), noise)
    # NaN and infinity have no neighbourhood: they have to match.
    return Estimate(value, None if noise is None else _finite(noise), _finite(drift))


def distinct(value: Tensor, dtype: torch.dtype) -> float:
    """In effect, how many of the values round independently. Those that nearly agree do not."""
    flat = value.reshape(-1)
    # In NumPy, whose calls cost far less than torch's on so few elements.
    sample, info = flat[:: (flat.numel() // _SAMPLE) | 1].numpy(force=True), torch.finfo(dtype)
    # Zeros and infinities, of which a mask makes many, are not rounded at all.
    sample = sample[np.isfinite(sample)]
    binade = (sample.view(np.int64) & _EXPONENT_BITS).view(np.float64)
    cell = np.maximum(binade, info.tiny) * (info.eps / 8)
    cells = np.sort(np.rint(sample / cell) * cell)
    cells = cells[cells != 0]
    # Each value counts the values in its cell, which makes the sum of the cells' squared counts.
    squares = int((cells.searchsorted(cells, "right") - cells.searchsorted(cells)).sum())
    return max(1.0, len(cells) ** 2 / max(squares, 1))


def _half_step(size: Tensor, dtype: torch.dtype) -> Tensor:
    """Half the gap between the numbers of `dtype` around each size."""
    info = torch.finfo(dtype)
    binade = (size.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp_(min=info.tiny).mul_(info.eps / 2)


def pointwise(function: Callable[..., Tensor], arguments: Sequence[Any]) -> Estimate:
    """Moves each argument by its own error, and sees how far the result moves.

    Even an exact argument is moved by a float32 step. That is what exp2(x·log2 e) does to x, and it
    makes the error of a difference follow the size of its terms.
    """
    values = [part.value if isinstance(part, Estimate) else part for part in arguments]
    result = function(*values)
    if not result.is_floating_point():
        return Estimate(result)
    noise = drift = None
    for position, part in enumerate(arguments):
        if not isinstance(part, Estimate):
            continue
        own_drift = part.value.abs().mul_(FLOAT32_STEP)
        if part.drift is not None:
            own_drift += part.drift
        step = own_drift if part.noise is None else own_drift + part.noise.sqrt()
        moved = function(*values[:position], part.value + step, *values[position + 1 :])
        slope = _finite((moved - result).abs_().div_(step))
        drift = plus(drift, _finite(slope * own_drift))
        if part.noise is not None:
            noise = plus(noise, slope.square_().mul_(part.noise))
    return Estimate(result, noise, drift)


def saturation_error(argument: Tensor) -> Tensor:
    """The absolute error of a sigmoid, tanh or erf that is built from another of the three.

    Past ±18 all have reached their limits in float32, so x·sigmoid(x) errs no more than there.
    """
    return (18 / argument.abs()).clamp_(max=1).mul_(FLOAT32_STEP)


def summed(terms: Estimate) -> Estimate:
    """The sum over the last axis, in float32 and in any order."""
    total = terms.value.sum(-1)
    scale = total.abs() + torch.linalg.vector_norm(terms.value, dim=-1)
    rows = terms.value.reshape(-1, terms.value.shape[-1])
    picked = _spread_over(len(rows), _REPLAYED_SUMS)
    drift = scale * _accumulation_error(rows[picked])
    if terms.drift is not None:
        drift += _summed_drift(
            total,
            terms.value.abs().sum(-1),
            terms.drift.sum(-1),
            terms.drift.square().sum(-1),
        )
    return Estimate(total, None if terms.noise is None else terms.noise.sum(-1), drift)


def multiplied(a: Estimate, b: Estimate, dtype: torch.dtype) -> Estimate:
    """The matrix product, summed in float32 and in any order."""
    total = a.value @ b.value
    a_squared, b_squared = a.value.square(), b.value.square()
    scale = (a_squared @ b_squared).sqrt_().add_(total.abs())

    length = a.value.shape[-1]
    rows = a.value.reshape(-1, length)
    columns = b.value.reshape(-1, *b.value.shape[-2:])[0].T
    side = math.isqrt(_REPLAYED_SUMS)
    terms = rows[_spread_over(len(rows), side), None] * columns[_spread_over(len(columns), side)]
    relative = _accumulation_error(terms.reshape(-1, length))
    if dtype.itemsize < 4:
        # Matrix units cut each group of products short rather than round it, always towards zero.
        relative += length / 8 * UNIT
    drift = scale.mul_(relative)

    noise = plus(
        None if a.noise is None else a.noise @ b_squared,
        None if b.noise is None else a_squared @ b.noise,
    )
    if a.drift is not None or b.drift is not None:
        a_size, b_size = a.value.abs(), b.value.abs()
        sizes = a_size @ b_size
        if a.drift is not None:
            drift += _summed_drift(total, sizes, a.drift @ b_size, a.drift.square() @ b_squared)
        if b.drift is not None:
            drift += _summed_drift(total, sizes, a_size @ b.drift, a_squared @ b.drift.square())
    return Estimate(total, noise, drift)


def added_by_index(terms: Estimate, index: Tensor, rows: int) -> Estimate:
    """Row r is the sum, in any order, of the rows of `terms` whose index is r."""
    index, terms = index.flatten(), terms.map(lambda part: part.flatten(0, -2))

    def total(parts: Tensor) -> Tensor:
        return parts.new_zeros((rows, parts.shape[1])).index_add_(0, index, parts)

    value = total(terms.value)
    scale = total(terms.value.square()).sqrt_().add_(value.abs())
    longest = terms.value[index == index.bincount().argmax()].T
    drift = scale.mul_(_accumulation_error(longest[_spread_over(len(longest), _REPLAYED_SUMS)]))
    noise, inherited = (None if e is None else total(e) for e in (terms.noise, terms.drift))
    return Estimate(value, noise, plus(drift, inherited))


def accumulated(sums: Estimate, squares: Tensor, terms: Tensor) -> Estimate:
    """Adds the error of summing. `terms` are typical ones, as many as in the longest sum."""
    scale = squares.sqrt().add_(sums.value.abs())
    drift = scale.mul_(_accumulation_error(terms[None]))
    return Estimate(sums.value, sums.noise, plus(drift, sums.drift))


def _summed_drift(total: Tensor, sizes: Tensor, drifts: Tensor, squares: Tensor) -> Tensor:
    """The share of drift that the terms have in common scales the total. The rest wanders."""
    common = _finite(total.abs() / sizes) * drifts
    return torch.minimum(drifts, common + squares.sqrt())


def _accumulation_error(terms: Tensor) -> float:
    """The error of one running float32 total over each row, relative to |Σt| + √Σt².

    Roundings usually wander, and grow as √n. Equal terms, or terms too small for the total, err the
    same way each time, so the honest sum is also replayed on these very terms. It is replayed at
    several step sizes, since a kernel may scale its terms first.
    """
    terms = _finite(terms.clone())
    running = terms.cumsum(-1)
    scale = running[:, -1].abs() + torch.linalg.vector_norm(terms, dim=-1)
    step = running.abs().amax(-1, keepdim=True) * FLOAT32_STEP
    steps = step * terms.new_tensor([1.0, 0.87, 0.76, 0.66, 0.57, 0.5])[:, None, None]
    lost = ((terms / steps).round_().mul_(steps) - terms).sum(-1).abs_()
    replayed = _finite(lost / scale).max().item()
    return max(DEVIATIONS * math.sqrt(terms.shape[-1]) * UNIT, 2 * replayed)


def _spread_over(length: int, count: int) -> slice:
    return slice(None, None, -(-length // count))


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num_(0.0, 0.0, 0.0)
