"""Finds a load of what another lane of its program has just stored, with no barrier between them.

The two lanes may be in different warps. Which thread holds a lane is the compiler's choice, so a
lane in the same place of its block is trusted to be in the same thread.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from hwbench_portable.simulator.engine.accesses import Access
from hwbench_portable.simulator.engine.blocks import Array

# Of each tensor. More would make a loop that works in place quadratic.
_MOST_STORES = 8


class RecentStores:
    """A batch's stores to one storage since its last barrier."""

    def __init__(self) -> None:
        self._stores: deque[Access] = deque(maxlen=_MOST_STORES)
        self._unmeasured: deque[Access] = deque(maxlen=_MOST_STORES)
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


def _from_other_lanes(store: Access, load: Access) -> Array | None:
    stored, loaded = store.words(), load.words()
    if store.shape == load.shape and store.mask is load.mask and np.array_equal(stored, loaded):
        return None
    if not np.count_nonzero(changes := store.new != store.old):
        return None
    # Both have the batch's programs, and a word's number leaves room for its program's row.
    first = min(stored.min(), loaded.min())
    rows, own_lanes = np.divmod(store.places()[changes], np.prod(store.shape[1:], dtype=int))
    keys = (stored[changes] - first) * len(store.programs) + rows
    rows, lanes = np.divmod(places := load.places(), np.prod(load.shape[1:], dtype=int))
    wanted, order = (loaded - first) * len(store.programs) + rows, np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys, wanted, sorter=order) % len(keys)]
    if not np.count_nonzero(is_stale := (keys[found] == wanted) & (own_lanes[found] != lanes)):
        return None
    stale = np.zeros(load.shape, bool)
    stale.flat[places[is_stale]] = True
    return stale
