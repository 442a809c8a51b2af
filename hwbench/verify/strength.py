"""How much a pass shows: the least error that would have failed, and what else would pass."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import KernelFault
from hwbench.core.settings import Tolerance
from hwbench.verify.answers import Piece
from hwbench.verify.bounds.rounding import Estimate
from hwbench.verify.compare import allowed_bias, bound_of, judge
from hwbench.verify.problem import Problem

# So many elements of an output rule out nearly every stand-in, at no cost.
_HEAD = 512
# Any other kind of stand-in is the name of an input.
_ZEROS, _CONSTANT = "all zeros", "a constant"


@dataclass
class _Sensitivity:
    """Sums over an output's elements, each in units of that element's bound."""

    largest: float = 0.0
    count: float = 0.0
    size: float = 0.0
    drift: float = 0.0
    noise: float = 0.0


class Strength:
    """It follows from the problem and the bound, so one serves every kernel."""

    def __init__(self, problem: Problem, tolerance: Tolerance | None) -> None:
        self.problem, self.tolerance = problem, tolerance
        self._outputs: dict[str, _Sensitivity] | None = None
        self._heads: dict[str, tuple[Tensor, Tensor]] = {}
        self._input_heads: dict[str, Tensor] = {}

    def watching(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Passes on the answers for draw 0, which a large problem does not keep."""
        if self._outputs is not None:
            yield from pieces
            return
        outputs: dict[str, _Sensitivity] = {}
        values = self.problem.values(0)
        alike = {kind for name in self.problem.judged for kind in self._kinds(name)}
        self._input_heads = {name: _head(values[name]) for name in alike & values.keys()}
        for name, first_row, expected in pieces:
            self._add(outputs, name, first_row, expected)
            yield name, first_row, expected
        self._outputs = outputs

    def smallest_error(self) -> float | None:
        """The least ε for which the answer times 1 + ε fails, in the output where that is largest.

        Integers, and outputs that are all zero, have no relative error.
        """
        errors = []
        for sums in (own for own in (self._outputs or {}).values() if own.largest):
            error = 1 / sums.largest
            if sums.size and not self.tolerance:
                bias = allowed_bias(sums.drift, sums.noise, sums.count, self.problem.errors_cancel)
                error = min(error, bias / sums.size)
            errors.append(error)
        return max(errors, default=None)

    def also_passes(self, passed: Mapping[str, Tensor]) -> str | None:
        """What a kernel that computes nothing could return. `passed` is right for draw 1."""
        chosen = {}
        for name in self._heads:
            found = (kind for kind in self._kinds(name) if self._head_passes(name, kind, passed))
            if (kind := next(found, None)) is None:
                return None
            chosen[name] = kind
        if not chosen:
            return "any empty tensor"
        for draw in (0, 1):
            outputs = {n: self._stand_in(n, kind, draw, passed) for n, kind in chosen.items()}
            try:
                expected = self.problem.expected(draw, outputs)
                judge(outputs, expected, self.tolerance, self.problem.errors_cancel)
            except KernelFault:
                return None
        kinds = dict.fromkeys(chosen.values())
        return " and ".join(k if k in (_ZEROS, _CONSTANT) else f"{k} handed back" for k in kinds)

    def _add(
        self, outputs: dict[str, _Sensitivity], name: str, first_row: int, expected: Estimate
    ) -> None:
        want, dtype = expected.value, torch_dtype(self.problem.judged[name].dtype)
        bound = bound_of(expected, self.tolerance if dtype.is_floating_point else None)
        if not first_row and want.numel():
            self._heads[name] = _head(want), _head(bound)
        if not dtype.is_floating_point or not want.numel():
            return
        info, size = torch.finfo(dtype), want.abs()
        size = size.masked_fill_(~(size < info.max), 0.0)
        weight = bound.reciprocal().nan_to_num_(0.0, 0.0).mul_(want.isfinite())
        noise, drift = expected.errors()
        # Where an answer has to be exact, an error is seen once it survives the last rounding.
        largest = (size / bound).nan_to_num_(0.0).max().clamp_(max=2 / info.eps)
        parts = [weight > 0, size * weight, drift * weight, noise * weight.square()]
        totals = torch.stack([largest, *(part.sum(dtype=torch.float64) for part in parts)]).tolist()
        sums = outputs.setdefault(name, _Sensitivity())
        _, *before = vars(sums).values()
        added = map(sum, zip(before, totals[1:], strict=True))
        outputs[name] = _Sensitivity(max(sums.largest, totals[0]), *added)

    def _kinds(self, name: str) -> list[str]:
        spec = self.problem.judged[name]
        inputs = self.problem.inputs.items()
        alike = [n for n, own in inputs if (own.shape, own.dtype) == (spec.shape, spec.dtype)]
        return [_ZEROS, *alike, _CONSTANT]

    def _stand_in(self, name: str, kind: str, draw: int, passed: Mapping[str, Tensor]) -> Tensor:
        if kind in (_ZEROS, _CONSTANT):
            return passed[name] if kind == _CONSTANT else torch.zeros_like(passed[name])
        return self.problem.values(draw)[kind]

    def _head_passes(self, name: str, kind: str, passed: Mapping[str, Tensor]) -> bool:
        want, bound = self._heads[name]
        if kind == _ZEROS:
            return bool(((want.abs() <= bound) | (want == 0)).all())
        given = _head(passed[name]) if kind == _CONSTANT else self._input_heads[kind]
        got = given[: len(want)].to(want)
        return bool((((got - want).abs() <= bound) | (got == want) | ~want.isfinite()).all())


def _head(tensor: Tensor) -> Tensor:
    return tensor[:_HEAD].flatten()[:_HEAD].clone() if tensor.dim() else tensor.reshape(1)
