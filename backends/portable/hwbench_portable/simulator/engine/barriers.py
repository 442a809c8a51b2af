"""Finds a load of what another lane of its program stores, with no barrier between the two.

The two lanes may be in different warps. Which thread holds a lane is the compiler's choice, so a
lane in the same place of its block is trusted to be in the same thread.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from hwbench_portable.simulator.engine.accesses import Access
from hwbench_portable.simulator.engine.blocks import Array
from hwbench_portable.simulator.undefined import Marks

# Of each tensor. More would make a loop that works in place quadratic.
_MOST_ACCESSES = 8


class Unordered:
    """A batch's accesses since its last barrier, by their storage's marks."""

    def __init__(self) -> None:
        self.stores: defaultdict[Marks, RecentStores] = defaultdict(RecentStores)
        self.loads: defaultdict[Marks, deque[tuple[int, Access]]] = defaultdict(
            partial(deque, maxlen=_MOST_ACCESSES)
        )
        """Each with its number among the batch's loads."""

    def clear(self) -> None:
        """For all that may hold a barrier."""
        self.stores.clear()
        self.loads.clear()

    def loads_overtaken_by(self, store: Access, warp: int) -> Iterator[tuple[int, Array]]:
        """The number of each load that the store may come before, and the lanes that it spoils."""
        for number, load in self.loads.get(store.extent.marks, ()):
            if load.size == store.size and (len(load.shape) == 1 or load.shape == store.shape):
                (low, high), (start, end) = _reach(load), _reach(store)
                meets = np.count_nonzero((low < end) & (high > start))
                if meets and (lanes := _from_other_lanes(store, load, warp)) is not None:
                    yield number, lanes


class RecentStores:
    """To one storage."""

    def __init__(self) -> None:
        self._stores: deque[Access] = deque(maxlen=_MOST_ACCESSES)
        self._unmeasured: deque[Access] = deque(maxlen=_MOST_ACCESSES)
        self._reach: tuple[Array, Array] | None = None

    def add(self, store: Access) -> None:
        self._stores.append(store)
        self._unmeasured.append(store)

    def overtaken_by(self, load: Access) -> Iterator[tuple[Access, Array]]:
        """Each store that the load may come before, and the load's lanes that would miss it."""
        while self._unmeasured:
            low, high = _reach(self._unmeasured.pop())
            if self._reach:
                low, high = np.minimum(low, self._reach[0]), np.maximum(high, self._reach[1])
            self._reach = low, high
        low, high = _reach(load)
        if not self._reach or not np.count_nonzero(
            (low < self._reach[1]) & (high > self._reach[0])
        ):
            return
        for store in reversed(self._stores):
            if store.size == load.size and (lanes := _from_other_lanes(store, load)) is not None:
                yield store, lanes


def _reach(access: Access) -> tuple[Array, Array]:
    """For each program, bounds on its addresses."""
    low = high = np.array([access.extent.first(access.size)])
    for part in (access.outer, access.inner):
        if part is not None:
            rows = part.reshape(len(part), -1)
            low, high = low + rows.min(1), high + rows.max(1)
    return low * access.size, (high + 1) * access.size


def _runs(access: Access, lanes: Array, warp: int) -> Array:
    """The first lane of each one's aligned run of `warp` along the densest axis, in one warp."""
    shape, axis = access.shape[1:], _densest_axis(access)
    step = int(np.prod(shape[axis + 1 :]))
    return lanes - lanes // step % shape[axis] % warp * step


def _densest_axis(access: Access) -> int:
    if len(access.shape) == 2:
        return 0
    index = access.spread(access.outer)[0]
    index = index if access.inner is None else index + access.spread(access.inner)[0]
    steps = (np.abs(np.diff(index, axis=axis)) for axis in range(index.ndim))
    return int(np.argmin([step[step > 0].min(initial=np.iinfo(step.dtype).max) for step in steps]))


def _from_other_lanes(store: Access, load: Access, warp: int = 0) -> Array | None:
    """Given the lanes in a `warp`, the load came first, and a warp loads before it stores."""
    stored, loaded = store.words(), load.words()
    if store.shape == load.shape and store.mask is load.mask and np.array_equal(stored, loaded):
        return None
    if not np.count_nonzero(changes := store.new != store.old):
        return None
    by_warps = warp and len(load.shape) > 1
    # Between two layouts a block goes through shared memory, behind a barrier.
    if by_warps and _densest_axis(load) != _densest_axis(store):
        return None
    # Both have the batch's programs, and a word's number leaves room for its program's row.
    first = min(stored.min(), loaded.min())
    rows, own_lanes = np.divmod(store.places()[changes], np.prod(store.shape[1:], dtype=int))
    keys = (stored[changes] - first) * len(store.programs) + rows
    rows, lanes = np.divmod(places := load.places(), np.prod(load.shape[1:], dtype=int))
    wanted, order = (loaded - first) * len(store.programs) + rows, np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys, wanted, sorter=order) % len(keys)]
    if by_warps:
        own_lanes, lanes = _runs(store, own_lanes, warp), _runs(store, lanes, warp)
    # Every thread loads a scalar for itself.
    is_anothers = (own_lanes[found] != lanes) | (len(load.shape) == 1 < len(store.shape))
    if not np.count_nonzero(is_stale := (keys[found] == wanted) & is_anothers):
        return None
    stale = np.zeros(load.shape, bool)
    stale.flat[places[is_stale]] = True
    return stale
