"""How a user's functions are called, and how what they return gets its names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hwbench.core.errors import KernelFault
from hwbench.core.lists import flattened

Function = Callable[..., Any]
PARAMETERS = "_hwbench_parameters"
"""An argument that tells which module to build for a case. No user's function is given it."""


@dataclass(frozen=True)
class Convention:
    """hwbench passes keywords, and lists of tensors. The user's functions may take neither."""

    names: tuple[str, ...]
    positional: bool
    tuples: frozenset[str] = frozenset()

    def spelled(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = {n: tuple(a) if n in self.tuples else a for n, a in arguments.items()}
        given.pop(PARAMETERS, None)
        return ([given.pop(name) for name in self.names] if self.positional else []), given

    def call(self, function: Function, arguments: Mapping[str, Any]) -> Any:
        positional, keywords = self.spelled(arguments)
        return function(*positional, **keywords)


def named_arguments(made: Any, reference: Function) -> tuple[dict[str, Any], Convention]:
    """From what `inputs` returned. Raises `TypeError` if that is not a call's arguments."""
    made = (made,) if isinstance(made, Tensor) else made
    if positional := isinstance(made, tuple | list):
        named = _positional_names(reference)
        made = {named[at] if at < len(named) else f"arg{at}": a for at, a in enumerate(made)}
    if not isinstance(made, Mapping):
        raise TypeError(f"it returned {_kind(made)}, not a dict of keywords or a tuple")
    tuples = frozenset(n for n, a in made.items() if isinstance(a, tuple) and _holds_tensors(a))
    arguments = {name: list(a) if name in tuples else a for name, a in made.items()}
    for name, argument in flattened(arguments).items():
        if isinstance(argument, Tensor):
            if argument.is_complex() or argument.is_quantized or argument.layout != torch.strided:
                raise TypeError(f"{name} is complex, quantised or sparse, which no input may be")
        elif isinstance(argument, torch.nn.Module) or _holds_tensors(argument):
            raise TypeError(f"{name} is {_kind(argument)}: give its tensors singly, or in a list")
    if not tensors_in(arguments):
        raise TypeError("it returned no tensor")
    return arguments, Convention(tuple(arguments), positional, tuples)


def tensors_in(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: a for name, a in flattened(arguments).items() if isinstance(a, Tensor)}


def returned_values(returned: Any) -> list[Any]:
    """In order, from any nest of tuples, lists and dicts. A dict's order is that of its keys."""
    if isinstance(returned, Mapping):
        returned = [returned[key] for key in sorted(returned, key=str)]
    if isinstance(returned, tuple | list):
        return [value for item in returned for value in returned_values(item)]
    return [] if returned is None else [returned]


def named_outputs(
    returned: Any, arguments: Mapping[str, Any], changed: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Those that the reference returned, apart from the inputs that it changed."""
    values = [v for v in returned_values(returned) if not any(v is own for own in changed)]
    for value in values:
        if not isinstance(value, Tensor) or value.is_complex():
            kind = "a complex tensor" if isinstance(value, Tensor) else _kind(value)
            raise TypeError(f"it returned {kind}, and outputs must be real tensors")
    keys = sorted(map(str, returned)) if isinstance(returned, Mapping) else []
    if 0 < len(keys) == len(values) and all(k.isidentifier() and k not in arguments for k in keys):
        by_key = dict(zip(keys, values, strict=True))
        return {str(key): by_key[str(key)] for key in returned}
    stem = "result" if any(name.rstrip("0123456789") == "out" for name in arguments) else "out"
    return {f"{stem}{at if len(values) > 1 else ''}": value for at, value in enumerate(values)}


class AdaptedKernel:
    """A kernel that is called as its reference is, in the form that a trial calls."""

    def __init__(
        self,
        function: Function,
        convention: Convention,
        outputs: Sequence[str],
        in_place: Sequence[str],
        fills: bool = False,
    ) -> None:
        """`outputs` are the reference's new tensors, and `in_place` the inputs that it changes.

        The function is given the outputs if it `fills` them, or has a parameter named as one.
        """
        self.__wrapped__, self._convention = function, convention
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._outputs, self._in_place = outputs, in_place
        self._filled = outputs if fills or set(outputs) & _parameters(function).keys() else ()
        kinds = inspect.Parameter
        self.__signature__ = inspect.Signature(
            [kinds(name, kinds.KEYWORD_ONLY) for name in self._filled]
            + [kinds("_arguments", kinds.VAR_KEYWORD)]
        )

    def misfit(self) -> str | None:
        """Why it cannot be called so, if it cannot."""
        names = self._convention.names
        given: dict[str, Any] = {name: [] for name in (*names, *self._filled)}
        positional, keywords = self._convention.spelled(given)
        try:
            if signature := _signature(self.__wrapped__):
                signature.bind(*positional, **keywords)
        except TypeError as error:
            how = "by position" if self._convention.positional else "as keywords"
            return f"it is called as the reference is, with {', '.join(names)} {how} ({error})"
        return None

    def prepare(self, arguments: Mapping[str, Any]) -> None:
        """Whatever a case needs before its first call."""

    def __call__(self, /, **arguments: Any) -> Any:
        return self._outputs_of(self._convention.call(self.__wrapped__, arguments), arguments)

    def _outputs_of(self, returned: Any, arguments: Mapping[str, Any]) -> Any:
        if isinstance(returned, Tensor) and not self._in_place:
            return returned
        if isinstance(returned, Mapping) and returned.keys() == set(self._outputs):
            returned = [returned[name] for name in self._outputs]
        elif isinstance(returned, Mapping) and not self._in_place and _are_keys(self._outputs):
            given, wanted = (", ".join(map(str, names)) for names in (returned, self._outputs))
            raise KernelFault(f"returned {given}, expected {wanted}")
        changed = list(flattened({name: arguments[name] for name in self._in_place}).values())
        values = [v for v in returned_values(returned) if not any(v is own for own in changed)]
        if changed and not self._filled and len(values) > len(self._outputs):
            values = [v for v in values if not any(_is_copy(v, own) for own in changed)]
            if len(values) > len(self._outputs):
                raise KernelFault(
                    f"returned a tensor that is not what it left in {', '.join(self._in_place)}, "
                    "which the reference changes in place"
                )
        return tuple(values) or None


class BuiltKernel(AdaptedKernel):
    """One that is built anew for each case's parameters, as a module with weights is."""

    def __init__(self, build: Callable[[dict[str, Any]], Function], *how: Any) -> None:
        super().__init__(build, *how)
        self._built = lru_cache(maxsize=2)(lambda parameters: build(dict(parameters)))

    def misfit(self) -> None:
        return None

    def prepare(self, arguments: Mapping[str, Any]) -> None:
        self._built(arguments.get(PARAMETERS, ()))

    def __call__(self, /, **arguments: Any) -> Any:
        function = self._built(arguments.get(PARAMETERS, ()))
        return self._outputs_of(self._convention.call(function, arguments), arguments)


def _are_keys(outputs: Sequence[str]) -> bool:
    """Whether the reference named them, and not `named_outputs`."""
    return any(name.rstrip("0123456789") not in ("out", "result") for name in outputs)


def _is_copy(value: Any, tensor: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(tensor, Tensor)):
        return False
    alike = (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device)
    return alike and torch.allclose(value, tensor, 0, 0, equal_nan=True)


def _signature(function: Function) -> inspect.Signature | None:
    """A compiled extension's function has none."""
    try:
        is_module = isinstance(function, torch.nn.Module)
        return inspect.signature(cast(Any, function).forward if is_module else function)
    except (ValueError, TypeError):
        return None


def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return signature.parameters if (signature := _signature(function)) else {}


def _positional_names(function: Function) -> list[str]:
    parameters = _parameters(function).values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _holds_tensors(nested: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(nested))


def _kind(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
