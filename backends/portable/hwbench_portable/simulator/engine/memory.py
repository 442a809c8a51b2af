"""The steps that load and store."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hwbench_portable.simulator.engine.accesses import Access, Role
from hwbench_portable.simulator.engine.addressing import located, pointer_from_integer
from hwbench_portable.simulator.engine.arithmetic import Step
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array, Block, Kind, either
from hwbench_portable.simulator.engine.sites import spelt
from hwbench_portable.simulator.undefined import NEVER_WRITTEN

# What an undefined value leaves in memory, so that it shows even after torch has worked on it.
# It is NaN in every float format but AMD's FP8.
_POISON = {1: 0xFF, 2: 0x7FA5, 4: 0x7FA57FA5, 8: 0x7FF57FA57FA57FA5}


def load(
    kind: Kind,
    pointer: Block,
    mask: Block | None,
    other: Block | None,
    role: Role = Role.READ,
    acquires: bool = False,
) -> Block:
    batch, lone = running.batch, (1, *kind.ones)
    data = np.zeros(lone, kind.storage) if other is None else other.data
    undefined = None if other is None else other.undefined
    accesses = located(pointer, mask, role)
    if other is None and mask is not None and (not accesses or accesses[0][0].mask is not None):
        undefined = ~mask.data * batch.cause("a lane that the load at {} masks off with no `other`")
    for access, index in accesses:
        words = _gathered(access.extent.words(access.size), access, index)
        marks = marks_at(access, index)
        if role is Role.READ and batch.launch.monitor.chip.has_threads:
            marks = either(marks, _raced(access))
        if access.mask is None:
            data, undefined = words.view(kind.storage), marks
        else:
            data = np.where(access.mask, words.view(kind.storage), data)
            if marks is not None or undefined is not None:
                none = np.uint8(0)
                undefined = np.where(
                    access.mask,
                    none if marks is None else marks,
                    none if undefined is None else undefined,
                )
        access.observes, access.acquires = role is Role.POLL, acquires
        record(access, words if access.observes else None)
    return Block(kind, data, undefined)


def _raced(access: Access) -> Array | None:
    """Marks for the lanes of a load whose words another lane stores, just before or just after."""
    batch, marks, races = running.batch, None, []
    batch.loads += 1
    batch.unordered.loads[access.extent.marks].append((batch.loads, access))
    if stores := batch.unordered.stores.get(access.extent.marks):
        races += [(store.site, lanes) for store, lanes in stores.overtaken_by(access)]
    if batch.launch.is_repeated:
        races += batch.launch.overtaken.get(batch.load_id(batch.loads), [])
    for site, lanes in races:
        cause = batch.cause(
            f"a race on {access.extent.name}: the load at {{}} reads what another lane of its "
            f"program stores at {spelt(site)}, with no tl.debug_barrier() between them"
        )
        marks = either(marks, lanes * cause)
    return marks


def record(access: Access, observed: Array | None = None) -> None:
    batch = running.batch
    batch.launch.record(access)
    if batch.seen is not None:
        parts = (access.outer, access.inner, observed)
        digest = hash(tuple(part.tobytes() for part in parts if part is not None))
        batch.seen.append((observed is not None, digest))


def _gathered(words: Array, access: Access, index: Array | None) -> Array:
    if index is not None:
        return words.take(index)
    outer, inner = access.outer, access.inner
    if inner is not None and outer.shape[-1] == 1 and 1 < inner.size == inner.shape[-1]:
        columns = inner.reshape(-1)
        step = int(columns[1] - columns[0])
        if step > 0 and not np.count_nonzero(columns[1:] - columns[:-1] != step):
            # Every row that the tile could hold, so that each is copied whole.
            shape = (len(words) - (len(columns) - 1) * step, len(columns))
            rows = as_strided(words, shape, (words.itemsize, words.itemsize * step))
            return rows[outer[..., 0] + columns[0]]
    return words.take(access.index())


def marks_at(access: Access, index: Array | None) -> Array | None:
    """Why each of the words that it reads is undefined, if any is."""
    extent, size = access.extent, access.size
    if extent.marks.is_clear:
        return None
    words = _gathered(extent.marked_words(size), access, index)
    words = words ^ _in_each_byte(np.uint8(extent.marks.blank), size)
    if not np.count_nonzero(words):
        return None
    marks = np.ascontiguousarray(words)[..., None].view(np.uint8).max(-1)
    text = f"memory of {extent.name} that nothing had written when it was read at {{}}"
    return np.where(marks == NEVER_WRITTEN, running.batch.cause(text), marks)


def _in_each_byte(marks: Any, size: int) -> Array:
    dtype = UNSIGNED[size]
    return marks.astype(dtype) * dtype.type(0x0101010101010101 >> (64 - 8 * size))


def store(pointer: Block, value: Block, mask: Block | None) -> None:
    for access, index in located(pointer, mask, Role.WRITE):
        index = access.active(access.index() if index is None else index)
        access.old = access.extent.words(access.size).take(index)
        access.new = access.active(value.whole().view(UNSIGNED[access.size]))
        write(access, index, None if value.undefined is None else access.active(value.undefined))
        if pointer.numel > 1:
            _require_lanes_agree(access, index)
        if running.batch.launch.monitor.chip.has_threads:
            _note_unordered(access, pointer.numel)
        record(access)


def _note_unordered(store: Access, lanes_in_block: int) -> None:
    batch, launch = running.batch, running.batch.launch
    batch.unordered.stores[store.extent.marks].add(store)
    # A warp makes its own loads before its stores.
    if not launch.is_repeated and launch.monitor.spans_warps(lanes_in_block):
        warp = launch.monitor.chip.limits["lanes"]
        for number, lanes in batch.unordered.loads_overtaken_by(store, warp):
            launch.overtaken.setdefault(batch.load_id(number), []).append((store.site, lanes))


def _require_lanes_agree(access: Access, index: Array) -> None:
    """Lanes of one program that store to one element race as well: they are different threads."""
    if not np.count_nonzero(access.extent.words(access.size).take(index) != access.new):
        return
    programs = access.owners()
    order = np.lexsort((index, programs))
    meet = (np.diff(index[order]) == 0) & (np.diff(programs[order]) == 0)
    if (clash := meet & (np.diff(access.new[order]) != 0)).any():
        lane, launch = order[clash.argmax()], running.batch.launch
        element = access.extent.element_at(int(access.words()[lane]) * access.size)
        running.batch.fail(
            f"has a race on {element}: two lanes of {launch.program(programs[lane])} store "
            "different values to it, and either may come last"
        )


def write(access: Access, index: Array, undefined: Array | None) -> None:
    """Put the access's `new` words in place, with their marks."""
    extent, size = access.extent, access.size
    if undefined is not None and np.count_nonzero(undefined):
        access.new = np.where(undefined, UNSIGNED[size].type(_POISON[size]), access.new)
        access.stores_undefined = True
    else:
        undefined = None
    extent.words(size)[index] = access.new
    if undefined is not None or not extent.marks.is_clear:
        marks, blank = extent.marked_words(size), np.uint8(extent.marks.blank)
        access.old_marks = marks.take(index)
        marks[index] = _in_each_byte(blank if undefined is None else undefined ^ blank, size)


def masked_load(
    kind: Kind, pointer: Block, mask: Block | None, other: Block | None, *options: Any
) -> Block:
    # Kernels wait on a volatile load, and then read what its writer has published.
    is_volatile = bool(options[-1])
    return load(kind, pointer, mask, other, Role.POLL if is_volatile else Role.READ, is_volatile)


STEPS: dict[str, Step] = {
    "load": lambda kind, pointer, *options: masked_load(kind, pointer, None, None, *options),
    "masked_load": masked_load,
    "store": lambda kind, pointer, value, *_: store(pointer, value, None),
    "masked_store": lambda kind, pointer, value, mask, *_: store(pointer, value, mask),
    "int_to_ptr": pointer_from_integer,
}
