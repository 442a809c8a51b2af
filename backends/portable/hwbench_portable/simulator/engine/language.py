"""The runtime that rewritten kernels call: Triton's language, for blocks and constants."""

import builtins
import operator
from collections.abc import Callable
from functools import partial, reduce
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from hwbench_portable.simulator.engine import hints, libdevice, reductions, statements, windows
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import Block, as_constexpr, plain
from hwbench_portable.simulator.engine.floats import scalar
from hwbench_portable.simulator.engine.rewriting import rewritten
from hwbench_portable.simulator.engine.tracing import lacking, traced

Function = Callable[..., Any]
_JITTED = (JITFunction, InterpretedFunction)
# By id, since hashing a JITFunction reads all that it depends on. An entry keeps its id in use.
_resolved: dict[int, tuple[object, Function]] = {}


def function(called: Any) -> Function:
    """What stands for `called` in a simulated kernel."""
    if known := _resolved.get(id(called)):
        return known[1]
    if type(called) is tl.constexpr:
        return function(called.value)
    module, name = str(getattr(called, "__module__", "")), getattr(called, "__name__", "")
    found: Function
    if module.startswith("triton.") and module.endswith(".libdevice"):
        found = libdevice.function_named(name)
    elif module.startswith("triton.experimental.gluon"):
        found = partial(lacking, f"Gluon's {name}")
    elif called is tl.flip:
        found = reductions.flipped
    elif isinstance(called, _JITTED):
        found = rewritten(called, RUNTIME)
    elif getattr(called, "__triton_aggregate__", False):
        found = partial(_aggregate, called)
    elif module.startswith("triton.") and name in _BY_NAME:
        found = _BY_NAME[name]
    elif tl.core.is_builtin(called) and not hasattr(called, "fn"):
        found = traced(called)
    elif module.startswith("triton.language.") and type(called) is FunctionType:
        return lambda *args, **kwargs: plain(called(*map(as_constexpr, args), **kwargs))
    else:
        return partial(_in_python, called)
    _resolved[id(called)] = called, found
    return found


def _in_python(called: Function, /, *args: Any, **kwargs: Any) -> Any:
    return plain(called(*map(plain, args), **{k: plain(v) for k, v in kwargs.items()}))


def _aggregate(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    def field(value: Any) -> Any:
        return value if isinstance(value, (tl.core.base_value, tuple)) else tl.constexpr(value)

    return kind(*map(field, args), **{name: field(value) for name, value in kwargs.items()})


def method(owner: Any, name: str) -> Function:
    if type(owner) is ModuleType:
        # Triton has dropped block pointers, but the compilers of some chips still take them.
        return (
            _BY_NAME[name] if owner is tl and name == "advance" else function(getattr(owner, name))
        )
    if type(owner) is Block:
        member = getattr(tl.tensor, name)
        # Most methods only forward to the function of their name.
        return partial(function(vars(tl).get(name, member)), owner)
    member = getattr(plain(owner), name)
    if isinstance(member, _JITTED) and getattr(type(owner), name, None) is member:
        return partial(function(member), owner)
    return function(member)


def attribute(owner: Any, name: str) -> Any:
    if type(owner) is Block and name == "T":
        return function(tl.trans)(owner)
    owner = plain(owner)
    if name == "value" and not hasattr(owner, name):
        return owner
    return plain(getattr(owner, name))


def item(owner: Any, index: Any) -> Any:
    if type(owner) is Block:
        return _subscript(owner, index if type(index) is tuple else (index,))
    return plain(plain(owner)[plain(index)])


def replaced(items: Any, index: Any, value: Any) -> tuple[Any, ...]:
    changed = list(items)
    changed[index] = assigned(value)
    return tuple(changed)


def assigned(value: Any) -> Any:
    """A number becomes a tensor once it is assigned to a name that is no constexpr."""
    if type(value) is Block:
        return value
    value = plain(value)
    return _to_tensor(value) if isinstance(value, int | float) else value


def _to_tensor(value: int | float, known: dict[str, Block] = {}) -> Block:  # noqa: B006
    if (block := known.get(key := repr(value))) is None:
        block = known[key] = scalar(value)
    return block


def unused(atomic: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> None:
        running.batch.result_is_unused = True
        atomic(*args, **kwargs)
        running.batch.result_is_unused = False

    # A helper of the user's may have such a name too.
    is_helper = getattr(getattr(atomic, "__code__", None), "co_filename", "") not in _OWN_FILES
    return atomic if is_helper else call


def _binary(name: str, mirrored: str = "") -> Function:
    """With a constant on the left, a block gets the `mirrored` operator, or the reflected one."""
    in_python = getattr(operator, f"__{name}__")
    forward = traced(getattr(tl.tensor, f"__{name}__"))
    backward = traced(getattr(tl.tensor, f"__{mirrored or 'r' + name}__"))

    def apply(left: Any, right: Any) -> Any:
        if type(left) is Block:
            return forward(left, right)
        if type(right) is Block:
            return backward(right, left)
        return plain(in_python(plain(left), plain(right)))

    return apply


def _unary(name: str, in_python: Function) -> Function:
    on_block = traced(getattr(tl.tensor, f"__{name}__"))
    return lambda value: on_block(value) if type(value) is Block else in_python(plain(value))


def _logical(name: str, settled_by: bool) -> Function:
    """Only a constant cuts `and` or `or` short."""
    on_blocks = traced(getattr(tl.tensor, f"logical_{name}"))

    def apply(left: Any, later: Callable[[], Any]) -> Any:
        if type(left) is not Block:
            return left if bool(left) == settled_by else later()
        if type(right := later()) is not Block:
            return right if bool(right) == settled_by else left
        return on_blocks(left, right)

    return apply


def _extreme(in_python: Function, on_blocks: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(type(value) is Block for value in args):
        return _in_python(in_python, *args)
    return reduce(partial(function(on_blocks), **kwargs), args)


def _isinstance(value: Any, kinds: Any) -> bool:
    names = {kind.__name__ for kind in (kinds if isinstance(kinds, tuple) else (kinds,))}
    if isinstance(value, windows.Descriptor):
        return any(name.startswith("tensor_descriptor") for name in names)
    if isinstance(value, tuple):
        return "tuple" in names
    is_constant = not isinstance(value, Block | windows.BlockPointer)
    return isinstance(plain(value), kinds) or ("constexpr" in names and is_constant)


def _combiner(combine: Any) -> reductions.Combiner:
    """For a reduction or a scan, in which the program's threads may meet at a barrier."""
    running.batch.unordered.clear()
    source = plain(combine).fn
    is_tritons = source.__module__.startswith("triton.")
    return reductions.Combiner(function(combine), source.__name__ if is_tritons else "")


def _over(work: Function, input: Any, axis: Any, combine_fn: Any, option: Any) -> Any:
    blocks = input if isinstance(input, tuple) else (input,)
    results = work(blocks, plain(axis), _combiner(combine_fn), bool(option))
    return tuple(results) if isinstance(input, tuple) else results[0]


def _map_elementwise(scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
    if plain(pack) != 1:
        lacking("tl.map_elementwise with a pack of more than 1")
    results = reductions.lane_by_lane(function(scalar_fn), list(map(assigned, args)))
    return tuple(results) if results[1:] else results[0]


def _access(name: str) -> Function:
    """A load or a store, through pointers or a block pointer."""
    through_pointers = traced(getattr(tl, name))

    def call(pointer: Any, *args: Any, **kwargs: Any) -> Any:
        if type(pointer) is windows.BlockPointer:
            return getattr(pointer, name)(*args, **kwargs)
        return through_pointers(pointer, *args, **kwargs)

    return call


def _nothing(*_: Any, **__: Any) -> None:
    pass


_subscript = traced(tl.tensor.__getitem__)
_OWN_FILES = ("", _subscript.__code__.co_filename)
# Triton's builtins that hold other functions or that its compiler handles by itself, and those
# that only some of its releases have.
_BY_NAME: dict[str, Function] = {
    "range": statements.loop,
    "static_range": statements.static_range,
    "condition": lambda arg1, *_, **__: arg1,
    "static_assert": statements.static_assert,
    "assume": statements.asserted,
    "device_print": statements.device_print,
    # The first prints when a kernel is compiled, and the second checks only in a debug build.
    **dict.fromkeys(("static_print", "device_assert"), _nothing),
    **dict.fromkeys(("gdc_wait", "gdc_launch_dependents"), _nothing),
    "multiple_of": hints.multiple_of,
    "max_contiguous": hints.max_contiguous,
    "max_constancy": hints.max_constancy,
    "reduce": lambda input, axis, combine_fn, keep_dims=False: _over(
        reductions.reduced, input, axis, combine_fn, keep_dims
    ),
    "associative_scan": lambda input, axis, combine_fn, reverse=False: _over(
        reductions.scanned, input, axis, combine_fn, reverse
    ),
    "_reduce_with_indices": lambda input, axis, combine_fn, keep_dims=False: tuple(
        reductions.reduced_with_indices(input, plain(axis), _combiner(combine_fn), bool(keep_dims))
    ),
    "map_elementwise": _map_elementwise,
    "load": _access("load"),
    "store": _access("store"),
    "make_block_ptr": windows.make_block_ptr,
    "advance": lambda base, offsets: base.advance(offsets),
    "make_tensor_descriptor": windows.make_tensor_descriptor,
    "_experimental_make_tensor_descriptor": windows.make_tensor_descriptor,
    "load_tensor_descriptor": lambda desc, offsets: desc.load(offsets),
    "store_tensor_descriptor": lambda desc, offsets, value: desc.store(offsets, value),
}
_PYTHONS: dict[Any, Function] = {
    builtins.range: statements.loop,
    builtins.print: statements.device_print,
    builtins.isinstance: _isinstance,
    builtins.min: partial(_extreme, min, tl.minimum),
    builtins.max: partial(_extreme, max, tl.maximum),
}
_resolved.update({id(original): (original, ours) for original, ours in _PYTHONS.items()})
# So that `if` needs no rewriting.
Block.__bool__, Block.__index__ = statements.truth, statements.index

_OPERATORS = {
    **{name: name.lower() for name in ("Add", "Sub", "FloorDiv", "Mod", "LShift", "RShift")},
    "Mult": "mul",
    "Div": "truediv",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
}
RUNTIME = SimpleNamespace(
    **{node: _binary(name) for node, name in _OPERATORS.items()},
    Lt=_binary("lt", "gt"),
    LtE=_binary("le", "ge"),
    Gt=_binary("gt", "lt"),
    GtE=_binary("ge", "le"),
    Eq=_binary("eq", "eq"),
    NotEq=_binary("ne", "ne"),
    Pow=partial(_in_python, operator.pow),
    Is=partial(_in_python, operator.is_),
    IsNot=partial(_in_python, operator.is_not),
    In=lambda value, values: plain(value) in plain(values),
    NotIn=lambda value, values: plain(value) not in plain(values),
    UAdd=plain,
    USub=_unary("neg", operator.neg),
    Invert=_unary("invert", operator.invert),
    Not=_unary("not", operator.not_),
    And=_logical("and", settled_by=False),
    Or=_logical("or", settled_by=True),
    brackets=np.s_,
    function=function,
    method=method,
    attribute=attribute,
    item=item,
    replaced=replaced,
    assigned=assigned,
    unpacked=lambda values: tuple(map(assigned, values)),
    plain=plain,
    unused=unused,
    goes_on=statements.goes_on,
    is_loop=statements.is_loop,
    spent_counter=statements.spent_counter,
    asserted=statements.asserted,
)
