"""How far an honest implementation can be from float64, carried through one operation at a time.

An honest kernel computes in float32 and may round any intermediate to the storage dtype. Errors are
kept in two parts: `noise`, which averages out over many elements, and `drift`, which need not.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from hwbench.verify.bounds.rankings import Ranking

UNIT = 2.0**-24
"""The relative error of one float32 rounding."""
FLOAT32_STEP = 2 * UNIT
"""What a float32 operation may do to each argument and to its result: a unit in the last place."""
FLUSHED = 2.0**-126
"""Devices may flush smaller float32 values to zero."""
DEVIATIONS = 4.0
"""Independent roundings of sizes up to h exceed this many √Σh² with a chance below 1e-10."""

_SAMPLE, _FEW = 4096, 64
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
    shift: Tensor | None = None
    """How far it moves with an error that its neighbours share. Only a sum adds this to a bound."""
    ranking: Ranking | None = None
    """For positions that are in doubt: it says which of those within the drift are right."""

    def errors(self) -> tuple[Tensor, Tensor]:
        """Noise and drift, with zeros for an exact value."""
        if self.noise is not None and self.drift is not None:
            return self.noise, self.drift
        zero = self.value.new_zeros((), dtype=torch.float64).expand(self.value.shape)
        return (
            zero if self.noise is None else self.noise,
            zero if self.drift is None else self.drift,
        )

    @property
    def is_exact(self) -> bool:
        return self.noise is None and self.drift is None

    def reach(self) -> Tensor:
        """The largest error of each element."""
        if self.noise is None:
            return self.errors()[1]
        spread = self.noise.sqrt().mul_(DEVIATIONS)
        return spread if self.drift is None else spread.add_(self.drift)

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Estimate":
        noise, drift, shift = (None if e is None else rearrange(e) for e in self.parts())
        return Estimate(rearrange(self.value), noise, drift, self.bitwise, shift, self.ranking)

    def parts(self) -> list[Tensor | None]:
        return [self.noise, self.drift, self.shift]


def comparable(value: Tensor) -> Tensor:
    """In float64, but for integers that it cannot hold."""
    wide = value.double()
    return value if value.dtype == torch.int64 and (wide.abs() >= 2**53).any() else wide


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def stored(estimate: Estimate, dtype: torch.dtype, steps: int = 1) -> Estimate:
    """The estimate after float32 roundings and, if `dtype` is narrower, a rounding to that."""
    value, noise = estimate.value, estimate.noise
    size = value.abs()
    drift = (size * (steps * FLOAT32_STEP)).add_(FLUSHED)
    if estimate.drift is not None:
        drift += estimate.drift
    if dtype.itemsize < 4:
        step = half_step(size, dtype).clamp_(max=size)
        drift.add_(step, alpha=max(shared_by_equals(value, dtype), _lean(value, dtype)))
        noise = plus(step.square_(), noise)
    # NaN and infinity have no neighbourhood: they have to match.
    return Estimate(value, None if noise is None else finite(noise), finite(drift))


def converted(estimate: Estimate, dtype: torch.dtype) -> Estimate:
    """The estimate after a cast, which leaves alone an exact value that `dtype` can hold."""
    if dtype == torch.float64:
        return estimate
    if not estimate.is_exact:
        rounded = stored(estimate, dtype)
        moved = (estimate.reach() > 0) | (estimate.value.to(dtype).double() != estimate.value)
    elif (moved := estimate.value.to(dtype).double() != estimate.value).any():
        rounded = stored(estimate, dtype)
    else:
        return estimate
    noise, drift = (None if e is None else e * moved for e in (rounded.noise, rounded.drift))
    return Estimate(estimate.value, noise, drift, shift=estimate.shift)


@lru_cache(maxsize=256)
def rounding_error(number: float, dtype: torch.dtype) -> float:
    """How far a Python number moves if a kernel holds it in `dtype`."""
    error = abs(torch.tensor(number, dtype=torch.float64).to(dtype).item() - number)
    return error if math.isfinite(error) else 0.0


def shared_by_equals(value: Tensor, dtype: torch.dtype) -> float:
    """The share of a rounding's error that may be drift."""
    # The mean of n independent errors within ±h stays inside 3.5·h/√n: six deviations.
    return min(1.0, 3.5 / math.sqrt(distinct(value, dtype)))


def _lean(value: Tensor, dtype: torch.dtype) -> float:
    """How far these very values round towards zero, or away, on average and in half steps.

    They do where they are stored values times a factor near 1, as in the norm of a long row.
    """
    sample = np.abs(_sample_of(value))
    sample, info = sample[sample > 0], torch.finfo(dtype)
    if len(sample) < _FEW:
        return 0.0
    binade = (sample.view(np.int64) & _EXPONENT_BITS).view(np.float64)
    steps = sample / (np.maximum(binade, info.tiny) * info.eps)
    # A quarter more, since this is only a sample.
    return min(1.0, 1.25 * 2 * abs(float((np.rint(steps) - steps).mean())))


def _sample_of(value: Tensor) -> np.ndarray:
    """Of the finite elements. In NumPy, whose calls cost far less than torch's on so few."""
    flat = value.reshape(-1)
    sample = flat[:: (flat.numel() // _SAMPLE) | 1].numpy(force=True)
    return sample[np.isfinite(sample)]


def distinct(value: Tensor, dtype: torch.dtype) -> float:
    """In effect, how many of the values round independently. Those that nearly agree do not."""
    if value.numel() < 2:
        return 1.0
    # Zeros and infinities, of which a mask makes many, are not rounded at all.
    sample, info = _sample_of(value), torch.finfo(dtype)
    binade = (sample.view(np.int64) & _EXPONENT_BITS).view(np.float64)
    cell = np.maximum(binade, info.tiny) * (info.eps / 8)
    cells = np.sort(np.rint(sample / cell) * cell)
    cells = cells[cells != 0]
    is_edge = np.ones(len(cells) + 1, bool)
    is_edge[1:-1] = cells[1:] != cells[:-1]
    (edges,) = is_edge.nonzero()
    counts = edges[1:] - edges[:-1]
    return max(1.0, len(cells) ** 2 / max(int(counts @ counts), 1))


def half_step(size: Tensor, dtype: torch.dtype) -> Tensor:
    """Half the gap between the numbers of `dtype` around each size."""
    info = torch.finfo(dtype)
    binade = (size.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp_(min=info.tiny).mul_(info.eps / 2)


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num_(0.0, 0.0, 0.0)
