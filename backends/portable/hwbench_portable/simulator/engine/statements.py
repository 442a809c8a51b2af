"""Loops, assertions and printing: the builtins that Triton's compiler handles by itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hwbench_portable.compiler import Unfit
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import Block, either, kind_of, plain
from hwbench_portable.simulator.engine.floats import numbers, scalar
from hwbench_portable.simulator.engine.sites import spelt


def truth(block: Block) -> bool:
    if block.kind.name != "int1":
        block = Block(block.kind, numbers(block) != 0, block.undefined)
    return bool(running.batch.agreed(block, "as a condition"))


def index(block: Block) -> int:
    return int(running.batch.agreed(block, "as an index"))


def goes_on(condition: Any, loop: int) -> bool:
    if going := bool(condition):
        running.batch.turn(loop)
    return going


def _bounds(first: Any, second: Any, step: Any) -> list[Any]:
    first, second, step = plain(first), plain(second), plain(step)
    return [*((0, first) if second is None else (first, second)), 1 if step is None else step]


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    return range(*_bounds(arg1, arg2, step))


def loop(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Block]:
    """As on a device, the counter is a tensor, and so what is computed from it can wrap."""
    bounds = _bounds(arg1, arg2, step)
    # The compiler counts down only by a constant step.
    sign = -1 if not isinstance(bounds[2], Block) and bounds[2] < 0 else 1
    blocks = [bound if isinstance(bound, Block) else scalar(bound) for bound in bounds]
    if not all(block.dtype.is_int() and block.numel == 1 for block in blocks):
        raise TypeError(f"a loop's bounds and step must be integer scalars, not {blocks}")
    dtypes = (block.dtype for block in blocks)
    kind = kind_of(max(dtypes, key=lambda dtype: (dtype.int_bitwidth, dtype.is_int_unsigned())))
    start, stop, stride = (block.data.reshape(-1).astype(np.int64) for block in blocks)
    if np.count_nonzero(endless := (stride == 0) & (start < stop)):
        where = running.batch.program_at(int(endless.argmax()))
        running.batch.fail(f"never ends: its loop's step is 0 in {where}")
    turns = np.maximum(-((start - stop) // stride), 0) * (stride * sign > 0)
    undefined = either(either(blocks[0].undefined, blocks[1].undefined), blocks[2].undefined)
    count = running.batch.agreed(Block(kind, turns, undefined), "as a loop's bound")
    counter, stride = start.astype(kind.storage), stride.astype(kind.storage)
    for _turn in range(int(count)):
        yield Block(kind, counter)
        counter = counter + stride


def is_loop(turns: object) -> bool:
    """Not one that is unrolled."""
    return isinstance(turns, Iterator)


def spent_counter() -> Block:
    """Python keeps a counter's last value. Triton's compiler silently leaves poison."""
    zero, cause = scalar(0), running.batch.cause("the counter of the loop at {}, after its end")
    return Block(zero.kind, zero.data, np.array([cause]))


def static_assert(cond: Any, msg: Any = "") -> None:
    if not cond:
        batch = running.batch
        where = f"{batch.launch.code.co_name} at {spelt(batch.site())}"
        raise Unfit(f"{where} fails a static assertion" + f": {plain(msg)}" * bool(plain(msg)))


def asserted(cond: Any, msg: Any = "") -> None:
    """For `assert` and `tl.assume`."""
    if not isinstance(cond, Block):
        assert cond, plain(msg)
        return
    broken = numbers(cond) == 0
    if cond.undefined is not None:
        broken = broken & (cond.undefined == 0)
    if np.count_nonzero(broken):
        where = running.batch.program_at(int(np.argwhere(broken)[0, 0]))
        running.batch.fail(f"assumes what is false in {where}" + f": {plain(msg)}" * bool(msg))


def device_print(prefix: Any, *args: Any, hex: Any = False) -> None:
    """The lines are kept until the batch ends, since it may have to start again."""
    batch = running.batch
    for row in range(batch.size):
        shown = [plain(prefix)]
        for value in map(plain, args):
            if isinstance(value, Block):
                data = value.whole() if hex or value.kind.is_pointer else numbers(value)
                data = value.spread(data.view(f"u{data.itemsize}") if hex else data)
                digits: Any = {"int": "{:#x}".format} if hex else None
                value = np.array2string(np.asarray(data[row % len(data)]), formatter=digits)
            shown.append(value)
        batch.printed.append(" ".join(map(str, (batch.program_at(row), *shown))))
