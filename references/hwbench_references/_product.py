"""The right answers to a product of ggml's blocks and q8_1, and how far a kernel may be from each.

Where a format adds an offset to 32 codes, ggml multiplies it by q8_1's s. That is the sum of x from
before it was quantised, so the result lies up to 1% from the product of the decoded operands. One
bound around both would hide most faults. Each way is therefore an answer of its own.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from hwbench import Arithmetic
from hwbench_references._arithmetic import FLUSHED
from hwbench_references._formats import FORMATS, factored
from hwbench_references._q8_1 import FLOAT32_STEP, VALUES, as_half, unpacked

Answer = tuple[Tensor, Tensor]
"""Values, and their largest errors."""

_DEVIATIONS = 4
_GGML_DISTANCE = 4e-5
# Sub-block scales are eighths, so cutting a product with one to an integer loses at most this.
_MOST_CUT = 7 / 8
# Of √Σterms². Rounding to float16 loses far less: beyond it, the products have left its range.
_MOST_LOST_TO_FLOAT16 = 2.0**-7


class Way(Enum):
    DECODED = auto()
    WITH_SUMS = auto()
    WITH_FLOAT16_PRODUCTS = auto()


@dataclass(frozen=True)
class Activations:
    """q8_1's fields in float64: d and s [cols, k/32, 1], and codes [cols, k/32, 32]."""

    d: Tensor
    s: Tensor
    codes: Tensor

    @classmethod
    def of(cls, blocks: Tensor) -> "Activations":
        return cls(*(field.double() for field in unpacked(blocks)))


class DecodedMatrix:
    """Decoded once, for all of its products."""

    def __init__(self, weights: Tensor, format: str, arithmetic: Arithmetic) -> None:
        self._format, self._factors = FORMATS[format], factored(weights, format)
        self._values = self._factors.values().double().T
        # A kernel may add its products up on the matrix unit, or off it.
        self._cut = max(arithmetic.truncation(len(self._values), on) for on in (True, False))
        self.ways = [Way.DECODED]
        if self._format.uses_sums:
            self.ways.append(Way.WITH_SUMS)
        if self._format.float16_products:
            self.ways.append(Way.WITH_FLOAT16_PRODUCTS)

    def answers(self, x: Activations) -> Iterator[Answer]:
        return (self.answer(x, way) for way in self.ways)

    def answer(self, x: Activations, way: Way) -> Answer:
        y, spread = (x.d * x.codes).flatten(1) @ self._values, self._spread(x)
        bound = self._bound(x, y.abs() + spread)
        if way is Way.DECODED:
            return y, bound
        moved = (x.s - x.d * x.codes.sum(-1, keepdim=True))[..., 0] @ self._offsets()
        if way is Way.WITH_FLOAT16_PRODUCTS:
            lost = self._lost_to_float16(x)
            moved += lost.where(lost.abs() <= spread * _MOST_LOST_TO_FLOAT16, 0)
        # An s that has overflowed is no excuse for a result that is not finite.
        return y + moved.where(moved.isfinite(), 0), bound

    def moved_by(self, x: Activations, errors: Activations, way: Way) -> Tensor:
        """How far the answer can move when each field of x is off by so much."""
        by_block = self._values.unflatten(0, (-1, VALUES))
        moved = torch.zeros(())
        if way is not Way.DECODED:
            by_block = by_block - self._offsets()[:, None]
            moved = errors.s[..., 0].nan_to_num(0, 0) @ self._offsets().abs()
        if way is Way.WITH_FLOAT16_PRODUCTS:
            # A product that has moved at all may round to the next float16.
            rounding = [
                (error > 0) * (product.abs() * 2**-10 + 2**-24)
                for error, product in zip((errors.d, errors.s), self._products(x), strict=True)
            ]
            steps = (rounding[0] * self._code_sums(x).abs() + rounding[1]).sum(1)
            moved = moved + steps.minimum(self._spread(x) * _MOST_LOST_TO_FLOAT16)
        moved = moved + (errors.codes * (x.d + errors.d)).flatten(1) @ by_block.flatten(0, 1).abs()
        return moved + torch.einsum("ebj,bjr->ebr", x.codes * errors.d, by_block).abs().sum(1)

    def _spread(self, x: Activations) -> Tensor:
        return ((x.d * x.codes).flatten(1).square() @ self._values.square()).sqrt()

    def _bound(self, x: Activations, size: Tensor) -> Tensor:
        # A float32 sum in any order, as for every other op, and four roundings of each term.
        roundings = _DEVIATIONS * math.sqrt(len(self._values)) + 4
        roundings += self._cut / (FLOAT32_STEP / 2)
        summing = (size + self._size_of_offsets(x)) * roundings * FLOAT32_STEP / 2
        cutting = size * _GGML_DISTANCE
        if self._format.truncated:
            # Each sub-block may lose part of a unit, which is the product of the two scales.
            units, scales = x.d[..., 0].abs() * _MOST_CUT, self._scales().abs()
            wandering = _DEVIATIONS * (units.square() @ scales.square()).sqrt()
            cutting = cutting.maximum(wandering.minimum(units @ scales))
        return summing + cutting + FLUSHED

    def _size_of_offsets(self, x: Activations) -> Tensor | float:
        """A kernel may add them up apart from the codes, in a sum that the codes' sum cancels."""
        own = self._factors
        offsets = own.offsets if own.minimums is None else own.minimums
        if offsets is None:
            return 0.0
        sums = (x.d * x.codes).unflatten(2, (offsets.shape[2], -1)).sum(-1).flatten(1)
        offsets = offsets.flatten(1).double().T
        return (sums @ offsets).abs() + (sums.square() @ offsets.square()).sqrt()

    def _scales(self) -> Tensor:
        return self._factors.scales[..., 0].double().T

    def _offsets(self) -> Tensor:
        assert self._factors.offsets is not None
        return self._factors.offsets[..., 0].double().T

    # These three give [cols, k/32, rows], or its sum over k/32.

    def _products(self, x: Activations) -> tuple[Tensor, Tensor]:
        return x.d * self._scales(), x.s * self._offsets()

    def _code_sums(self, x: Activations) -> Tensor:
        return torch.einsum("cbj,rbj->cbr", x.codes, self._factors.steps.double())

    def _lost_to_float16(self, x: Activations) -> Tensor:
        of_d, of_s = (as_half(product) - product for product in self._products(x))
        return (of_d * self._code_sums(x) + of_s).sum(1)


def nearest(answers: Iterable[Answer], got: Tensor | None) -> Answer:
    """For each row, the first answer that the fewest of its elements miss."""
    rest = iter(answers)
    best = next(rest)
    if got is None:
        return best

    def misses(answer: Answer) -> Tensor:
        return (~((got - answer[0]).abs() <= answer[1])).sum(1, keepdim=True)

    while misses(best).any() and (other := next(rest, None)):
        better = misses(other) < misses(best)
        best = other[0].where(better, best[0]), other[1].where(better, best[1])
    return best
