"""The atomic steps. Where lanes meet at one address they take turns, program by program."""

from collections.abc import Callable
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np
import triton.language as tl

from hwbench_portable.simulator.engine.accesses import Role
from hwbench_portable.simulator.engine.addressing import located
from hwbench_portable.simulator.engine.arithmetic import Step
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array, Block, Kind, either, kind_of
from hwbench_portable.simulator.engine.floats import converted, widened
from hwbench_portable.simulator.engine.memory import load, marks_at, record, write

_OPERATIONS: dict[str, np.ufunc] = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}
# There is no clock here, so a wait with a timeout gives up after this many tries.
_TRIES = 8


def update(
    operation: str,
    pointer: Block,
    value: Block,
    mask: Block | None,
    order: str = "RELAXED",
    scope: str = "GPU",
    expected: Block | None = None,
) -> Block:
    """Gives what memory held before. `operation` is XCHG, CAS or a key of `_OPERATIONS`."""
    batch, kind = running.batch, pointer.kind.pointee
    batch.unordered.clear()
    shape, is_used = (batch.size, *kind.shape), not batch.result_is_unused
    result, undefined = np.zeros(shape, kind.storage), None
    if is_used and mask is not None and not mask.data.all():
        undefined = ~mask.data * batch.cause("a lane that the atomic at {} masks off")
    for access, index in located(pointer, mask, Role.UPDATE):
        index = access.index() if index is None else index
        held = marks_at(access, index)
        index, words = access.active(index), access.extent.words(access.size)
        operands = [access.active(_as(kind, x)) for x in (value, expected) if x is not None]
        access.old, memory = words.take(index), words.view(kind.storage)
        if is_used or operation not in _OPERATIONS or kind.is_narrow:
            before = _in_turns(partial(_combined, operation, kind), memory, index, operands)
            result[... if access.mask is None else access.spread(access.mask)] = (
                before.reshape(shape) if access.mask is None else before
            )
        else:
            _OPERATIONS[operation].at(memory, index, operands[0])
        access.new = words.take(index)
        spoilt = either(value.undefined, None if expected is None else expected.undefined)
        spoilt = spoilt if operation == "XCHG" else either(spoilt, held)
        write(access, index, None if spoilt is None else _shared(access.active(spoilt), index))
        if held is not None:
            undefined = either(undefined, held if access.mask is None else held * access.mask)
        if scope == "CTA":
            # To another program, it is no atomic.
            access.role, access.new = Role.WRITE, _each_result(access.new, access.owners())
        else:
            access.observes = is_used
            access.acquires, access.releases = "ACQUIRE" in order, "RELEASE" in order
        record(access, result if is_used else None)
    return Block(kind, result, undefined)


def _as(kind: Kind, block: Block) -> Array:
    data = block.data.astype(kind.storage, copy=False)
    return data if data.ndim > len(kind.shape) else data.reshape(-1, *kind.ones)


def _each_result(words: Array, programs: Array) -> Array:
    """Stand-ins that differ from program to program, for the check on races."""
    return words + programs.astype(words.dtype)


def _shared(undefined: Array, index: Array) -> Array:
    """Each lane gets the mark of any lane that has its address."""
    _, places = np.unique(index, return_inverse=True)
    marks = np.zeros(len(index), np.uint8)
    np.maximum.at(marks, places, undefined)
    return marks[places]


def _combined(operation: str, kind: Kind, held: Array, value: Array, *expected: Array) -> Array:
    if operation == "XCHG":
        return value
    if operation == "CAS":
        bits = UNSIGNED[held.itemsize]
        return np.where(held.view(bits) == expected[0].view(bits), value, held)
    if kind.is_narrow:
        wide = _OPERATIONS[operation](widened(held, kind.name), widened(value, kind.name))
        return converted(wide, kind)
    return _OPERATIONS[operation](held, value)


def _in_turns(
    combine: Callable[..., Array], memory: Array, index: Array, operands: list[Array]
) -> Array:
    """The first lane at each address goes in the first turn, the second in the second."""
    order, ends = np.zeros(1, np.intp), [1]
    if len(index) > 1:
        by_address, places = np.argsort(index, kind="stable"), np.arange(len(index))
        is_first = np.diff(index[by_address], prepend=-1) != 0
        turns = places - np.maximum.accumulate(places * is_first)
        order = by_address[np.argsort(turns, kind="stable")]
        ends = np.bincount(turns).cumsum().tolist()
    before = np.empty(len(index), memory.dtype)
    for start, end in pairwise([0, *ends]):
        lanes = order[start:end]
        at = index[lanes]
        held = before[lanes] = memory[at]
        memory[at] = combine(held, *(operand[lanes] for operand in operands))
    return before


def _read_modify_write(
    kind: Kind, operation: Any, pointer: Block, value: Block, mask: Block, order: Any, scope: Any
) -> Block:
    return update(operation.name, pointer, value, mask, order.name, scope.name)


def _compare_and_swap(
    kind: Kind, pointer: Block, expected: Block, value: Block, order: Any, scope: Any
) -> Block:
    return update("CAS", pointer, value, None, order.name, scope.name, expected)


def _load(kind: Kind, pointer: Block, mask: Block | None, order: Any, scope: Any) -> Block:
    if scope.name == "CTA":
        return load(kind, pointer, mask, None)
    return load(kind, pointer, mask, None, Role.POLL, "ACQUIRE" in order.name)


def _store(kind: Kind, pointer: Block, value: Block, mask: Block, order: Any, scope: Any) -> None:
    running.batch.result_is_unused = True
    update("XCHG", pointer, value, mask, order.name, scope.name)
    running.batch.result_is_unused = False


def _poll(kind: Kind, pointer: Block, expected: Block, timeout: Any, *options: Any) -> Block:
    batch, loop = running.batch, object()
    matched = np.zeros((1, *kind.ones), bool)
    for tries in count():
        found = _load(pointer.kind.pointee, pointer, None, *options)
        batch.require_defined(either(found.undefined, expected.undefined), "as a condition")
        matched = matched | (found.data == expected.data)
        if matched.all() or (isinstance(timeout, Block) and tries == _TRIES):
            break
        batch.turn(loop)
    return Block(kind_of(tl.int1, kind.shape), matched)


STEPS: dict[str, Step] = {
    "atomic_rmw": _read_modify_write,
    "atomic_cas": _compare_and_swap,
    "atomic_load": _load,
    "atomic_store": _store,
    "atomic_poll": _poll,
}
