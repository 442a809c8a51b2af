"""Asks Triton's front end what a builtin stands for, and keeps the answer as a recipe.

The front end checks, converts and broadcasts a builtin's operands, and hands the resulting
operations to a builder. All of that follows from types and constants, so it is asked once for
each combination of them, with a builder that only takes notes. Whatever it refuses leaves no
recipe, and so is refused again. These are private APIs, known to work from Triton 3.2 to 3.9.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.language import semantic
from triton.runtime.interpreter import InterpreterOptions

from hwbench_portable.simulator.engine import arithmetic, atomics, hints, memory, products, shapes
from hwbench_portable.simulator.engine.arithmetic import Step
from hwbench_portable.simulator.engine.batch import TooWide, running
from hwbench_portable.simulator.engine.blocks import Block, Kind, as_constexpr, kind_of, plain
from hwbench_portable.simulator.engine.floats import constant
from hwbench_portable.simulator.engine.sites import spelt

# The steps whose results follow from their operands alone.
_PURE = {**arithmetic.STEPS, **shapes.STEPS, **products.STEPS}
_MOVES = ("reshape", "trans", "join", "cat", "half", "gather", "histogram")
_DTYPES = {dtype.name: dtype for dtype in vars(tl).values() if type(dtype) is tl.dtype}
_BUILDERS_NAMES = {"half": "fp16", "float": "fp32", "double": "fp64"}
_MOST_RECIPES = 20_000


def _program_id(kind: Kind, axis: int) -> Block:
    batch = running.batch
    grid = batch.launch.grid
    if grid[axis] == 1:
        return Block(kind, np.zeros(1, np.int32))
    stride = (1, grid[0], grid[0] * grid[1])[axis]
    return Block(kind, (batch.programs // stride % grid[axis]).astype(np.int32))


def _moving_lanes(step: Step) -> Step:
    """After it, a lane's place no longer tells which thread loaded it."""

    def moved(*operands: Any) -> Any:
        running.batch.unordered.loads.clear()
        return step(*operands)

    return moved


_STEPS: dict[str, Step] = {
    **_PURE,
    **{name: _moving_lanes(_PURE[name]) for name in _MOVES},
    **memory.STEPS,
    **atomics.STEPS,
    "get_program_id": _program_id,
    "get_num_programs": lambda kind, axis: constant(running.batch.launch.grid[axis], kind.dtype),
    "barrier": lambda *_: running.batch.unordered.clear(),
}


@dataclasses.dataclass(eq=False)
class _Slot:
    """A value that the front end handles without knowing it."""

    step: str = ""
    arguments: tuple[Any, ...] = ()
    type: Any = None
    known: Block | None = None

    def set_attr(self, *_: Any) -> None:
        pass


class _Builder:
    def __init__(self) -> None:
        self.slots: list[_Slot] = []
        precisions = running.batch.launch.monitor.chip.dot_precisions
        self.options = dataclasses.replace(
            InterpreterOptions(),
            default_dot_input_precision=precisions[0],
            allowed_dot_input_precisions=precisions,
            # It only feeds assertions that are compiled in debug builds.
            sanitize_overflow=False,
        )
        self.codegen_fns = {
            "min_dot_size": lambda *_: (1, 1, 1),
            "convert_custom_types": self._convert,
        }

    def __getattr__(self, name: str) -> Callable[..., Any]:
        verb, _, what = name.partition("_")
        if verb == "create" and what in _STEPS:
            return partial(self._note, what)
        if verb == "create":
            return partial(lacking, f"Triton's {what} operation")
        if verb == "get" and what in _DTYPES:
            return lambda value: self._constant(value, _DTYPES[what])
        if verb == "get" and what.endswith("_ty"):
            return lambda: _DTYPES[_BUILDERS_NAMES.get(what[:-3], what[:-3])]
        raise AttributeError(name)

    def get_null_value(self, dtype: Any) -> _Slot:
        return self._constant(0, dtype)

    def get_all_ones_value(self, dtype: Any) -> _Slot:
        return self._constant(-1, dtype)

    def get_cache_policy(self, *_: Any) -> None:
        return None

    def create_split(self, block: _Slot) -> tuple[_Slot, _Slot]:
        return self._note("half", block, 0), self._note("half", block, 1)

    def create_inline_asm(self, text: str, *_: Any) -> NoReturn:
        lacking(f"inline assembly (tl.inline_asm_elementwise: {' '.join(text.split())[:60]})")

    def create_extern_elementwise(self, library: str, path: str, symbol: str, *_: Any) -> NoReturn:
        lacking(f"the external function {symbol}")

    def _convert(self, source: Any, to: Any, rounding: Any, **_: Any) -> Any:
        return tl.tensor(self._note("fp_to_fp", source.handle, to, rounding), to)

    def _constant(self, value: Any, dtype: Any) -> _Slot:
        return _Slot(type=dtype, known=constant(plain(value), dtype))

    def _note(self, step: str, *arguments: Any) -> _Slot:
        self.slots.append(_Slot(step, arguments))
        return self.slots[-1]


def lacking(what: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(f"{what}, at {spelt(running.batch.site())}, cannot be simulated")


@contextmanager
def _typing_slots() -> Iterator[None]:
    """A slot gets the type of the first tensor that holds it, and types stay as Triton has them:
    its builder's types have no sign."""
    initialise = tl.tensor.__init__
    owners = {owner: owner.to_ir for owner in (tl.dtype, tl.pointer_type, tl.block_type)}

    def typed(tensor: Any, handle: Any, type: Any) -> None:
        initialise(tensor, handle, type)
        if isinstance(handle, _Slot) and handle.type is None:
            handle.type = type

    tl.tensor.__init__ = typed
    for owner in owners:
        owner.to_ir = lambda dtype, builder: dtype
    try:
        yield
    finally:
        tl.tensor.__init__ = initialise
        for owner, original in owners.items():
            owner.to_ir = original


def _kind(type: Any) -> Kind:
    shape = tuple(int(plain(side)) for side in type.shape) if type.is_block() else ()
    return kind_of(type.scalar, shape)


def _result_kind(slot: _Slot) -> Kind | None:
    if slot.type is None:
        # The front end passed it straight on, without making a tensor of it.
        slot.type = next((a for a in slot.arguments if isinstance(a, tl.dtype)), None)
    if slot.type is None and slot.step == "splat":
        slot.type = tl.block_type(slot.arguments[0].type, slot.arguments[1])
    return None if slot.type is None or slot.type.name == "void" else _kind(slot.type)


class _Recipe:
    def __init__(self, builtin: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        operands: list[_Slot] = []

        def unknown(value: Any) -> Any:
            value = plain(value)
            if type(value) is Block:
                operands.append(_Slot())
                return tl.tensor(operands[-1], value.kind.type)
            return list(map(unknown, value)) if isinstance(value, tuple) else as_constexpr(value)

        builder = _Builder()
        if hasattr(semantic, "TritonSemantic"):
            context = {"_semantic": semantic.TritonSemantic(builder)}
        else:
            context = {"_builder": builder}
        with _typing_slots():
            given = list(map(unknown, args))
            result = builtin(*given, **{k: unknown(v) for k, v in kwargs.items()}, **context)

        # The values are the operands, and then each constant and each step's result.
        self._places = {slot: place for place, slot in enumerate(operands)}
        self._values: list[Any] = []
        self._first = len(operands)
        self.steps: list[tuple[str, Step, list[int], int]] = []
        self.numel = 1
        # Triton builds these for floats out of unsigned integers, which a chip need not do.
        checks_dtypes = builtin.__name__ not in ("atomic_max", "atomic_min")
        for slot in builder.slots:
            self._add(slot, checks_dtypes)
        self.result = self._results(result)
        self.is_constant = not (operands or builder.slots or isinstance(result, tl.tensor))

    def _add(self, slot: _Slot, checks_dtypes: bool) -> None:
        if kind := _result_kind(slot):
            self.numel = max(self.numel, kind.numel)
            if checks_dtypes:
                running.batch.launch.monitor.use_dtype(kind.name)
        arguments = [
            argument.known
            if isinstance(argument, _Slot) and argument.known is not None
            else plain(argument)
            for argument in slot.arguments
            if not isinstance(argument, tl.dtype)
        ]
        if slot.step in _PURE and not any(isinstance(a, _Slot) for a in arguments):
            slot.known = _PURE[slot.step](kind, *arguments)
        else:
            places = [self._place(value) for value in (kind, *arguments)]
            self._places[slot] = self._place(None)
            self.steps.append((slot.step, _STEPS[slot.step], places, self._places[slot]))

    def _place(self, value: Any) -> int:
        if isinstance(value, _Slot) and value.known is None:
            return self._places[value]
        self._values.append(value.known if isinstance(value, _Slot) else value)
        return self._first + len(self._values) - 1

    def _results(self, result: Any) -> Any:
        result = plain(result)
        if isinstance(result, tl.tensor):
            return self._place(None if result.type.name == "void" else result.handle)
        return tuple(map(self._results, result)) if type(result) is tuple else self._place(result)

    def follow(self, values: list[Any]) -> Any:
        batch = running.batch
        if self.numel > batch.widest:
            raise TooWide(self.numel)
        values += self._values
        for name, step, places, result in self.steps:
            operands = [values[place] for place in places]
            if batch.believed is None:
                values[result] = step(*operands)
            else:
                values[result] = hints.believing(name, name in _PURE, step, operands)
        if type(self.result) is int:
            return values[self.result]
        return tuple(values[place] for place in self.result)


def traced(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """One of Triton's builtins, for blocks and constants."""
    recipes: dict[tuple[Any, ...], _Recipe] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [running.batch.launch.rules, *kwargs]
        operands: list[Any] = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is Block:
                operands.append(value)
                parts.append(value.kind)
            else:
                parts.append(value if type(value) is int else _spelling(value, operands))
        if (recipe := recipes.get(key := tuple(parts))) is None:
            if len(recipes) >= _MOST_RECIPES:
                recipes.clear()
            recipe = _Recipe(builtin, args, kwargs)
            # Such a builtin may ask which chip this is.
            if not recipe.is_constant:
                recipes[key] = recipe
        return recipe.follow(operands)

    return call


def _spelling(value: Any, operands: list[Any]) -> Any:
    """In text, 1, 1.0 and True differ, as do 0.0 and -0.0."""
    value = plain(value)
    if type(value) is Block:
        operands.append(value)
        return value.kind
    if isinstance(value, tuple):
        return tuple([_spelling(item, operands) for item in value])
    return (None, value.name) if isinstance(value, tl.dtype) else repr(value)
