"""How far from float64 an honest float32 framework can be, found by disturbing the model.

Worst-case bounds multiply from layer to layer until they admit anything. So the model is instead
run several times with random errors of float32's size on every operation, forwards and backwards,
and the bound is a multiple of the spread that results.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hwbench import Arithmetic
from hwbench_models.parity.dump import Dump
from hwbench_models.parity.evaluation import evaluate
from hwbench_models.parity.printing import Printing, usual_error

aten = torch.ops.aten

_RUNS = 4
# The relative error of an operation that is good to two units in the last place.
_OPERATION = 2.0**-22
# The bounds, in deviations of the spread: on a tensor's L2 norm, and on one element.
_OVERALL, _ELEMENT = 4.0, 10.0
# A bound wider than this would let a result that is 1% off pass.
_WIDEST_USEFUL = 0.005
USUAL = Arithmetic()
# The special functions that a kernel builds each of the model's operations from.
_BUILT_FROM: dict[str, tuple[Any, ...]] = {
    "exp": ("exp",),
    "log": ("log",),
    "sqrt": ("sqrt",),
    "rsqrt": ("sqrt", "division"),
    **dict.fromkeys(("div", "reciprocal", "mean"), ("division",)),
    **dict.fromkeys(("sigmoid", "silu", "silu_backward", "_softmax"), ("exp", "division")),
    **dict.fromkeys(("logsumexp", "_log_softmax"), ("exp", "log")),
}


class Disturbed(TorchDispatchMode):
    def __init__(self, arithmetic: Arithmetic = USUAL) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self.generator = torch.Generator().manual_seed(0)

    def errors(self, scale: Tensor) -> Tensor:
        return torch.randn(scale.shape, generator=self.generator) * scale

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, packet = func(*args, **kwargs), func.overloadpacket
        declared = self.arithmetic.extra_error(*_BUILT_FROM.get(packet.__name__, ()))
        if packet in (aten.mm, aten.bmm, aten.sum, aten.mean):
            terms = args[0].numel() // result.numel()
            operands = 1
            if packet in (aten.mm, aten.bmm):
                terms, operands = args[0].shape[-1], 2
            squares = func(*(x.square() for x in args[:operands]), *args[operands:], **kwargs)
            size = result.abs() + (squares / (terms if packet is aten.mean else 1)).sqrt()
            # The roundings of one running total wander as the root of its length.
            relative = max(_OPERATION, math.sqrt(terms) * 2.0**-25)
            # Each term loses half of the most that it can, from a total that is half grown.
            declared += self.arithmetic.truncation(terms, matmul=operands == 2) / 4
        elif declared or (torch.Tag.pointwise in func.tags and not func._schema.is_mutable):
            size, relative = result, _OPERATION
        else:
            return result
        if not result.is_floating_point():
            return result
        if declared:
            # Unlike roundings, these errors may all lean one way.
            result = result * (1 + self.errors(result.new_full((), declared / 2)))
        return result + self.errors(size.nan_to_num(0.0, 0.0, 0.0) * (relative + declared / 2))


@dataclass(frozen=True)
class Verdict:
    error: float
    """Relative, in the L2 norm."""
    ratio: float
    """The error over its bound, overall or at the worst element."""
    reason: str = ""
    """Empty if it passed."""


@dataclass(frozen=True)
class Expected:
    value: Tensor
    variance: Tensor
    printed: Tensor
    """Each element's error from printing."""

    @property
    def bound(self) -> float:
        """On the L2 norm of the error."""
        return (_OVERALL * self.variance.sum().sqrt() + self.printed.norm()).item()

    @property
    def is_blurred(self) -> bool:
        """Whether float32's errors would hide a real one of 1%."""
        size = self.value.norm().item()
        cancels_to_nothing = size <= self.bound * 1e-6 < math.inf
        return not (self.bound <= size * _WIDEST_USEFUL or cancels_to_nothing)

    def judge(self, got: Tensor) -> Verdict:
        if broken := int((~got.isfinite()).sum()):
            return Verdict(math.nan, math.inf, f"{broken} of {got.numel()} values NaN or infinite")
        error = (got - self.value).abs()
        overall = error.norm().nan_to_num(math.inf).item() / max(self.bound, 1e-300)
        bounds = _ELEMENT * self._pooled_variance().sqrt() + self.printed
        ratios = (error / bounds.clamp(min=1e-300)).nan_to_num(math.inf)
        ratio = max(overall, ratios.max().item())
        verdict = Verdict((error.norm() / self.value.norm()).nan_to_num().item(), ratio)
        if ratio <= 1:
            return verdict
        at = tuple(int(i) for i in torch.unravel_index(ratios.argmax(), ratios.shape or (1,)))
        at = at[: ratios.dim()]
        worst = f"{list(at) or 'it'} is {got[at]:.7g}, expected {self.value[at]:.7g}"
        return replace(verdict, reason=self._pattern(got) or worst)

    def _pooled_variance(self) -> Tensor:
        """A few runs say little about one element, but enough about its row and its column."""
        pooled = self.variance.mean()
        for axis in range(self.variance.dim()):
            pooled = torch.maximum(pooled, self.variance.mean(axis, keepdim=True))
        return torch.maximum(pooled, self.variance)

    def _pattern(self, got: Tensor) -> str | None:
        """A simple relation between the wrong values and the right ones, if there is one."""

        def explains(guess: Tensor, factor: float = 1.0) -> bool:
            return (got - guess).norm().item() <= self.bound * factor

        if not got.any():
            return "all zeros"
        factor = ((got * self.value).sum() / self.value.square().sum()).item()
        if got.dim() and abs(factor - 1) > 1e-4 and explains(self.value * factor, abs(factor)):
            return f"{factor:.5g} times the expected values"
        if got.dim() == 2 and explains(self.value.T.reshape(got.shape)):
            return "transposed"
        return None


def expectations(
    dump: Dump,
    ops: Any,
    coarse: Mapping[str, Printing] | None = None,
    arithmetic: Arithmetic = USUAL,
) -> dict[str, Expected]:
    """The bounds allow for too few digits only in the tensors that `coarse` names."""
    exact, mode, coarse = evaluate(dump, ops), Disturbed(arithmetic), coarse or {}
    variances = {name: torch.zeros_like(value) for name, value in exact.items()}

    def lost(name: str, printed: Tensor, value: Tensor, share: float = 1.0) -> Tensor:
        if name in coarse:
            return coarse[name].error(value)
        return value.abs() * (usual_error(printed) * share)

    # The framework's own weights had more digits than it may have printed.
    unknown = {name: lost(name, w, w, share=1 / 3) for name, w in dump.weights.items()}
    runs = _RUNS * (2 if coarse else 1)
    for _ in range(runs):
        weights = {name: w + mode.errors(unknown[name]) for name, w in dump.weights.items()}
        with mode:
            disturbed = evaluate(replace(dump, weights=weights), ops)
        for name, value in disturbed.items():
            variances[name] += (value - exact[name]).square() / runs
    return {
        name: Expected(value, variances[name], lost(name, dump.results[name], value))
        for name, value in exact.items()
    }
