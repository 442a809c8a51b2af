"""Holds outputs against their bounds, element by element and in aggregate."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench.core.errors import KernelFault
from hwbench.core.settings import Tolerance
from hwbench.results.records import Element, ErrorMap
from hwbench.verify.answers import Piece
from hwbench.verify.bounds.rounding import DEVIATIONS, Estimate, distinct
from hwbench.verify.buffers import UNWRITTEN, bits, repeated
from hwbench.verify.error_map import ErrorGrid

# Where errors do not cancel, their mean is taken to be as sure as that of this many.
_ALIKE = 256


class Mismatch(KernelFault):
    """An output is outside its bound."""

    outputs: Mapping[str, Tensor]
    """All of that call's."""

    def __init__(
        self,
        reason: str,
        ratio: float,
        worst: Element,
        where: list[str],
        error_map: ErrorMap | None = None,
    ) -> None:
        super().__init__(reason)
        self.ratio, self.worst, self.where, self.error_map = ratio, worst, where, error_map


def judge(
    outputs: Mapping[str, Tensor],
    pieces: Iterable[Piece],
    given: Tolerance | None,
    errors_cancel: bool = True,
) -> float:
    """The largest error as a fraction of its bound. Raises `Mismatch` if that is above 1."""
    tallies = {n: _Tally(n, t, given, errors_cancel) for n, t in outputs.items() if t.numel()}
    for name, first_row, expected in pieces:
        tallies[name].add(first_row, expected)
    try:
        for tally in tallies.values():
            tally.raise_if_wrong()
    except Mismatch as mismatch:
        mismatch.outputs = outputs
        raise
    return max((tally.ratio() for tally in tallies.values()), default=0.0)


def bound_of(expected: Estimate, given: Tolerance | None, spread: Tensor | None = None) -> Tensor:
    """Of each element. `spread` is the root of the noise, if that is at hand."""
    if given:
        return (expected.value.abs() * given.rtol + given.atol).nan_to_num(0.0, 0.0)
    return expected.reach() if spread is None else expected.errors()[1] + DEVIATIONS * spread


def allowed_bias(drift: float, noise: float, count: float, errors_cancel: bool) -> float:
    """For the sum of `count` errors. All are in units of each element's own bound."""
    return drift + DEVIATIONS * math.sqrt(noise * (1 if errors_cancel else max(1, count / _ALIKE)))


def first_difference(one: Tensor, other: Tensor) -> str | None:
    """How many elements differ in their bytes, and where, if any do."""
    if torch.equal(bits(one), bits(other)):
        return None
    differs = bits(one) != bits(other)
    first = _unravel(int(differs.flatten().byte().argmax()), differs.shape)
    return f"{int(differs.sum())} of {differs.numel()} elements, the first at {first}"


@dataclass
class _Sums:
    """Sums over the finite elements, each in units of that element's own bound or noise."""

    count: float = 0.0
    outward: float = 0.0
    upward: float = 0.0
    drift: float = 0.0
    noise: float = 0.0
    squared_excess: float = 0.0


class _Tally:
    def __init__(
        self, name: str, output: Tensor, tolerance: Tolerance | None, errors_cancel: bool
    ) -> None:
        self.name, self.output, self.errors_cancel = name, output.detach(), errors_cancel
        # A tolerance meant for values must not pass a token that is nearly right.
        self.tolerance = tolerance if output.is_floating_point() else None
        self.worst: Element | None = None
        self.worst_ratio, self.worst_text = -1.0, ""
        self.wrong = self.unwritten = self.not_finite = 0
        self.wrong_along: list[Tensor] = []
        self.grid = ErrorGrid(output.shape)
        self.sums = _Sums()
        self.independent = 1.0

    def add(self, first_row: int, expected: Estimate) -> None:
        want = expected.value
        piece = self.output[first_row : first_row + len(want)] if want.dim() else self.output
        piece = piece.to(want.device)
        if piece.dtype == torch.bool:
            # The poison would read as True.
            piece = bits(piece)
        got = piece.double() if want.is_floating_point() else piece.long()
        noise, drift = expected.errors()
        spread = noise.sqrt()
        bound = bound_of(expected, self.tolerance, spread)
        if expected.ranking:
            bound = bound.masked_fill(expected.ranking.wrong(got), 0.0)

        error = (got - want).double()
        ordinary = error.isfinite()
        if not ordinary.all():
            agree = _agree(got, want, bound, piece.dtype)
            if piece.element_size() > 1:
                # Our poison is no answer, even where NaN is.
                agree &= bits(piece) != repeated(UNWRITTEN, piece.dtype)
            error = error.masked_fill(~ordinary & agree, 0.0)
        ratios = (error.abs() / bound).masked_fill_(error == 0, 0.0).nan_to_num_(math.inf, math.inf)
        if expected.bitwise and not self.tolerance:
            ratios.masked_fill_((bound == 0) & (bits(got) != bits(want)), math.inf)

        ratio, position = _largest(ratios)
        if ratio > self.worst_ratio:
            self.worst_ratio = ratio
            index = _unravel(position, want.shape)
            got_here, want_here, bound_here = (t[tuple(index)].item() for t in (got, want, bound))
            digits = ".8g" if piece.element_size() < 8 else ".17g"
            self.worst_text = " is {}, expected {}".format(
                *(x if isinstance(x, int) else format(x, digits) for x in (got_here, want_here))
            )
            self.worst = Element(
                output=self.name,
                index=[index[0] + first_row, *index[1:]] if index else [],
                got=got_here,
                expected=want_here,
                bound=bound_here,
            )
        if ratio > 1:
            self._locate(first_row, piece, ratios > 1)
        elif not self.tolerance and piece.is_floating_point():
            self.independent = max(self.independent, distinct(want, piece.dtype))
            weight = (ordinary / bound).nan_to_num_(0.0, 0.0)
            signed = error * weight
            excess = ((error.abs() - drift).clamp_(min=0) / spread).nan_to_num_(0.0, 0.0)
            parts = [
                weight > 0,
                signed * want.sign().nan_to_num_(),
                signed,
                drift * weight,
                (spread * weight).square_(),
                excess.square_(),
            ]
            totals = torch.stack([part.sum(dtype=torch.float64) for part in parts]).tolist()
            self.sums = _Sums(*map(sum, zip(vars(self.sums).values(), totals, strict=True)))

    def _locate(self, first_row: int, piece: Tensor, wrong: Tensor) -> None:
        self.wrong += int(wrong.sum())
        self.grid.add(first_row, wrong)
        poison = bits(piece) == repeated(UNWRITTEN, piece.dtype)
        self.unwritten += int((wrong & poison).sum())
        self.not_finite += int((wrong & ~poison & ~piece.double().isfinite()).sum())
        if not self.wrong_along:
            self.wrong_along = [wrong.new_zeros(size) for size in self.output.shape]
        for axis, (along, hit) in enumerate(zip(self.wrong_along, along_axes(wrong), strict=True)):
            start = first_row if axis == 0 else 0
            along[start : start + len(hit)] |= hit

    def _aggregates(self) -> dict[str, float]:
        sums = self.sums
        if not sums.count:
            return {}
        bias = allowed_bias(sums.drift, sums.noise, sums.count, self.errors_cancel)
        # One element may be DEVIATIONS out. Many together stay near 0.6, and are allowed 1.
        allowed_rms = 1 + (DEVIATIONS - 1) / math.sqrt(self.independent)
        return {
            f"is biased {'away from' if sums.outward > 0 else 'towards'} zero: its mean error": (
                abs(sums.outward) / bias
            ),
            f"is biased {'upwards' if sums.upward > 0 else 'downwards'}: its mean error": (
                abs(sums.upward) / bias
            ),
            "is less precise than rounding explains: its root-mean-square error": (
                math.sqrt(sums.squared_excess / sums.count) / allowed_rms
            ),
        }

    def ratio(self) -> float:
        return max([self.worst_ratio, *self._aggregates().values()])

    def raise_if_wrong(self) -> None:
        if self.ratio() <= 1:
            return
        worst = self.worst
        assert worst is not None
        element = f"{self.name}{worst.index or ''}{self.worst_text} ± {worst.bound:.2g}"
        if self.wrong:
            where = self._where()
            count = f"{self.wrong} of {self.output.numel()} elements wrong"
            reason = f"{element}; {count}: {', '.join(where)}"
            raise Mismatch(reason, self.worst_ratio, worst, where, self.grid.map(self.name))
        finding, ratio = max(self._aggregates().items(), key=lambda item: item[1])
        reason = f"{self.name} {finding} is {ratio:.3g} times the bound; at worst {element}"
        raise Mismatch(reason, ratio, worst, ["a small error throughout"])

    def _where(self) -> list[str]:
        where = places(self.wrong_along)
        # One byte may equal the poison by chance.
        by_chance = self.output.element_size() == 1 and self.unwritten * 8 < self.wrong
        for count, what in (
            (0 if by_chance else self.unwritten, "never written"),
            (self.not_finite, "NaN or infinite"),
        ):
            if count:
                where.append(what if count == self.wrong else f"{count} {what}")
        return where


def _largest(values: Tensor) -> tuple[float, int]:
    """With its flat position. On a host, NumPy finds that several times faster than torch."""
    flat = values.reshape(-1)
    position = int(flat.numpy(force=True).argmax() if flat.is_cpu else flat.argmax())
    return flat[position].item(), position


def _agree(got: Tensor, want: Tensor, bound: Tensor, dtype: torch.dtype) -> Tensor:
    """Where both are NaN, or `got` is the infinity that a value within the bound rounds to."""
    limit = math.inf
    if dtype.is_floating_point:
        # Half a step past the largest value.
        info = torch.finfo(dtype)
        limit = info.max * ((2 - info.eps / 2) / (2 - info.eps))
    overflows = got.isinf() & (got.sign() == want.sign()) & (want.abs() + bound >= limit)
    return overflows | (got.isnan() & want.isnan())


def along_axes(wrong: Tensor) -> list[Tensor]:
    """For each axis, the positions that hold a wrong element."""
    return [
        wrong.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(wrong.shape)
    ]


def places(wrong_along: list[Tensor]) -> list[str]:
    rank = len(wrong_along)
    nouns = {1: ["element"], 2: ["row", "column"]}.get(
        rank, [f"axis-{axis} position" for axis in range(rank)]
    )
    return list(filter(None, map(_describe, nouns, wrong_along))) or ["throughout"]


def _describe(noun: str, hit: Tensor) -> str | None:
    """The pattern that the wrong positions make along one axis, if they make one."""
    positions, size = hit.nonzero().flatten(), len(hit)
    first, last, count = int(positions[0]), int(positions[-1]), len(positions)
    if count == size:
        return None
    if count == 1:
        return f"last {noun} ({first})" if first == size - 1 else f"{noun} {first}"
    if count == last - first + 1:
        return f"{noun}s from {first} on" if last == size - 1 else f"{noun}s {first} to {last}"
    steps = positions.diff().unique()
    if len(steps) == 1 and count > 3:
        return f"{noun}s {first} to {last} in steps of {int(steps)}"
    return f"{count} {noun}s between {first} and {last}"


def _unravel(position: int, shape: torch.Size) -> list[int]:
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
