"""Triton's interpreter checks, converts and broadcasts an operator's operands anew each time.

That is most of a simulation's time, and all of it follows from the operands' types: the code was
written for a compiler, which sees no values. So the calls that it makes to the interpreter's
builder are noted once for each combination of types, and later operands go straight to those.
Whatever Triton refuses leaves no recipe, and so is refused again. These are private APIs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_ARITHMETIC = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    *("__neg__", "__invert__", "__getitem__", "to"),
)
_FUNCTIONS = ("where", "maximum", "minimum")
_SPREADING = ("create_splat", "create_broadcast")
# A loop's counter is a Python number, and so part of a key.
_MOST_KEYS = 20_000


@dataclass(frozen=True)
class _BuilderCall:
    name: str
    arguments: tuple[Any, ...]
    result: Any

    @property
    def handles(self) -> list[Any]:
        return [value for value in self.arguments if isinstance(value, TensorHandle)]


@dataclass(frozen=True)
class _Recipe:
    constants: list[Any]
    steps: list[tuple[str, list[int]]]
    """A method of the builder, and its arguments' places among constants, operands and results."""
    attributes: dict[str, Any]
    """The resulting tensor's, but for its handle."""

    def follow(self, operands: list[Any]) -> Any:
        values = self.constants + operands
        for name, places in self.steps:
            values.append(getattr(interpreter_builder, name)(*[values[at] for at in places]))
        tensor = object.__new__(tl.tensor)
        vars(tensor).update(self.attributes, handle=values[-1])
        return tensor


# False where there can be no recipe, and None for a key that has come only once.
_Book = dict[Hashable, _Recipe | bool | None]
_books: defaultdict[Hashable, _Book] = defaultdict(dict)


def use_recipes(rules: Hashable) -> None:
    """A recipe serves only the `rules` that it passed. The caller restores `tl` and `tl.tensor`."""
    for owner, names in ((tl.tensor, _METHODS), (tl, _FUNCTIONS)):
        for name in vars(owner).keys() & names:
            setattr(owner, name, _with_recipes(name, getattr(owner, name), _books[rules]))


def _with_recipes(name: str, original: Callable[..., Any], book: _Book) -> Callable[..., Any]:
    def operator(*args: Any, **kwargs: Any) -> Any:
        parts, operands = [name, *kwargs], []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is tl.tensor:
                operands.append(handle := value.handle)
                parts += (value.type_name, handle.data.dtype, handle.data.shape)
            elif spelling := _spelt(value):
                parts.append(spelling)
            else:
                return original(*args, **kwargs)
        recipe = book.get(key := tuple(parts))
        if type(recipe) is _Recipe:
            return recipe.follow(operands)
        # In `x * x`, nothing shows which operand a call was given.
        if recipe is False or len(set(map(id, operands))) < len(operands):
            return original(*args, **kwargs)
        if key not in book:
            if len(book) >= _MOST_KEYS:
                book.clear()
            book[key] = None
            return original(*args, **kwargs)
        with _noting_calls() as calls:
            result = original(*args, **kwargs)
        book[key] = _recipe(calls, operands, result) or False
        return result

    return operator


def _spelt(value: Any) -> str | None:
    """In text, 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if type(value) is tl.constexpr:
        value = value.value
    if value is None or type(value) in (int, float, bool, slice, tl.dtype):
        return repr(value)
    if type(value) is tuple and all(part is None or type(part) is slice for part in value):
        return repr(value)
    return None


@contextmanager
def _noting_calls() -> Iterator[list[_BuilderCall]]:
    """Those that the builder gets from outside, and not those that it makes itself."""
    calls: list[_BuilderCall] = []
    plain, depth = type(interpreter_builder), 0

    def attribute(builder: Any, name: str) -> Any:
        member = object.__getattribute__(builder, name)
        if depth or name.startswith("_") or not callable(member):
            return member

        def noted(*arguments: Any) -> Any:
            nonlocal depth
            depth += 1
            calls.append(_BuilderCall(name, arguments, member(*arguments)))
            depth -= 1
            return calls[-1].result

        return noted

    interpreter_builder.__class__ = type("Noting", (plain,), {"__getattribute__": attribute})
    try:
        yield calls
    finally:
        interpreter_builder.__class__ = plain


def _recipe(calls: Sequence[_BuilderCall], operands: Sequence[Any], result: Any) -> _Recipe | None:
    made = {id(call.result): call for call in calls if isinstance(call.result, TensorHandle)}
    known = made.keys() | map(id, operands)
    if type(result) is not tl.tensor or id(result.handle) not in made:
        return None
    if any(id(handle) not in known for call in calls for handle in call.handles):
        return None

    # Steps that no operand leads to need not be taken again: their results are constants.
    varying = set(map(id, operands))
    for call in made.values():
        if varying.intersection(map(id, call.handles)):
            varying.add(id(call.result))
    steps = [_unspread(made[id(result.handle)], made)]
    for call in reversed(made.values()):
        is_used = any(call.result is handle for step in steps for handle in step.handles)
        if is_used and id(call.result) in varying:
            steps.insert(0, call)

    constants = [value for step in steps for value in step.arguments if id(value) not in varying]
    values = [*constants, *operands, *(step.result for step in steps)]
    places = {id(value): place for place, value in enumerate(values)}
    return _Recipe(
        constants,
        [(step.name, [places[id(value)] for value in step.arguments]) for step in steps],
        {**vars(result), "handle": None},
    )


def _unspread(last: _BuilderCall, made: dict[int, _BuilderCall]) -> _BuilderCall:
    """An operation on elements leaves broadcasting to NumPy, where that comes to the same."""

    def source(value: Any) -> Any:
        if (call := made.get(id(value))) and call.name in _SPREADING:
            (narrow,) = call.handles
            return narrow if narrow.data.dtype == value.data.dtype else value
        return value

    short = _BuilderCall(last.name, tuple(map(source, last.arguments)), last.result)
    shapes = [handle.data.shape for handle in short.handles]
    is_same = len(shapes) > 1 and np.broadcast_shapes(*shapes) == last.result.data.shape
    return short if is_same else last
