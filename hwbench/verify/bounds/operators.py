"""What a rule needs to know of torch's operators, and of one call to one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from hwbench.core.arithmetic import USUAL, Arithmetic
from hwbench.verify.bounds.rankings import Ranking
from hwbench.verify.bounds.rounding import Estimate

aten = torch.ops.aten

Rule = Callable[["Call"], Any]
"""Gives the estimate of each result, or NotImplemented for a call that it does not cover."""
_Function = TypeVar("_Function", bound=Callable[..., Any])
_SEQUENCES, _PLAIN = (list, tuple), {int, bool, float, type(None)}
_VALUE = attrgetter("value")


def packets(names: str) -> set[Any]:
    """The operators of these names, with all their overloads. Older releases lack some."""
    return {getattr(aten, name) for name in names.split() if hasattr(aten, name)}


class OperatorTable(dict[Any, Callable[..., Any]]):
    def register(self, names: str) -> Callable[[_Function], _Function]:
        def add(function: _Function) -> _Function:
            self.update(dict.fromkeys(packets(names), function))
            return function

        return add


def each(kind: Any, change: Callable[[Any], Any], nested: Any) -> Any:
    """As torch's `tree_map_only`, which takes longer than a tiny operation does."""
    if isinstance(nested, kind):
        return change(nested)
    if isinstance(nested, _SEQUENCES):
        changed = list(nested)
        for at, part in enumerate(changed):
            if type(part) not in _PLAIN:
                changed[at] = change(part) if isinstance(part, kind) else each(kind, change, part)
        return changed if isinstance(nested, list) else tuple(changed)
    if type(nested) is dict and nested:
        return {name: each(kind, change, part) for name, part in nested.items()}
    return nested


def leaves(kind: Any, parts: Any) -> list[Any]:
    if not isinstance(parts, _SEQUENCES):
        return [parts] if isinstance(parts, kind) else []
    found = []
    for part in parts:
        if type(part) in _PLAIN:
            continue
        if isinstance(part, kind):
            found.append(part)
        elif isinstance(part, _SEQUENCES):
            found += leaves(kind, part)
    return found


def by_name(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, defaults included, under the name that the operator's schema gives it."""
    return {
        parameter.name: args[at]
        if at < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for at, parameter in enumerate(func._schema.arguments)
    }


@dataclass(frozen=True)
class Call:
    """An operation on estimates. Integer tensors come as they are."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dtype: torch.dtype
    """What a kernel may round the result to."""
    origins: frozenset[torch.dtype]
    """The dtypes narrower than float32 that the arguments have been through."""
    doubt: Callable[[Tensor], Tensor | None]
    """How far each element of an integer argument may be off, if any may."""
    rankings: Sequence[Ranking] = ()
    """Those so far that left a position in doubt."""
    arithmetic: Arithmetic = USUAL
    in_fp8: bool = False
    """Whether it is a product that FP8 tensor cores could run, which takes two such operands."""

    @property
    def named(self) -> dict[str, Any]:
        return by_name(self.func, self.args, self.kwargs)

    def on(self, part: Callable[[Estimate], Any]) -> Any:
        """The operation on one part of each estimate."""
        options = self.kwargs and each(Estimate, part, self.kwargs)
        return self.func(*each(Estimate, part, self.args), **options)

    def on_values(self) -> Any:
        return self.on(_VALUE)


RULES = OperatorTable()
