"""What a rule needs to know of torch's operators, and of one call to one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from hwbench.verify.bounds.rounding import Estimate

aten = torch.ops.aten

Rule = Callable[["Call"], Any]
"""Gives the estimate of each result, or NotImplemented for a call that it does not cover."""
_Function = TypeVar("_Function", bound=Callable[..., Any])
_SEQUENCES, _PLAIN = (list, tuple), {int, bool, float, type(None)}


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
    if isinstance(nested, _SEQUENCES):
        changed = [part if type(part) in _PLAIN else each(kind, change, part) for part in nested]
        return changed if isinstance(nested, list) else tuple(changed)
    if type(nested) is dict:
        return nested and {name: each(kind, change, part) for name, part in nested.items()}
    return change(nested) if isinstance(nested, kind) else nested


def leaves(kind: Any, nested: Any) -> list[Any]:
    found: list[Any] = []
    each(kind, found.append, nested)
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

    @property
    def named(self) -> dict[str, Any]:
        return by_name(self.func, self.args, self.kwargs)

    def on(self, part: Callable[[Estimate], Any]) -> Any:
        """The operation on one part of each estimate."""
        return self.func(*each(Estimate, part, self.args), **each(Estimate, part, self.kwargs))

    def on_values(self) -> Any:
        return self.on(lambda estimate: estimate.value)


RULES = OperatorTable()
