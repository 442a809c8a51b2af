"""Finds two programs' accesses to one element whose order is open, and matters.

An element's history falls into eras. One begins with each store that changes its value, and with
each run of atomics. There is no race if every write comes after all of the era before its own,
and every read comes after its era's first stores: any one of them, as they store the same value,
or else all of its atomics.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hwbench_portable.simulator.engine.accesses import Access, Role
from hwbench_portable.simulator.engine.batch import LaunchState
from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array
from hwbench_portable.simulator.engine.extents import TensorExtent
from hwbench_portable.simulator.engine.ordering import Ordering
from hwbench_portable.simulator.engine.sites import spelt

VERBS = {Role.READ: "loads", Role.POLL: "loads", Role.WRITE: "stores", Role.UPDATE: "updates"}


def written_regions(extents: Iterable[TensorExtent]) -> Iterator[list[TensorExtent]]:
    """Groups of extents that overlap, of which at least one was written."""
    regions: list[list[TensorExtent]] = []
    end = 0
    for extent in sorted(extents, key=lambda extent: extent.start):
        if extent.start >= end or not regions:
            regions.append([])
        regions[-1].append(extent)
        end = max(end, extent.end)
    return (region for region in regions if any(extent.is_written for extent in region))


def require_no_race(launch: LaunchState) -> None:
    times: dict[TensorExtent, list[int]] = {extent: [] for extent in launch.extents}
    for time, access in enumerate(launch.log):
        times[access.extent].append(time)
    for region in written_regions(launch.extents):
        own = sorted(time for extent in region for time in times[extent])
        accesses = [launch.log[time] for time in own]
        if all(access.role in (Role.POLL, Role.UPDATE) for access in accesses):
            continue
        grain = min(access.size for access in accesses)
        first, last = region[0].start // grain, max(extent.end for extent in region) // grain
        shared = _shared_elements(accesses, grain, first, last, launch.size)
        if shared is not None:
            history = _History(launch, own, grain, first, shared)
            if (pair := history.race()) is not None:
                launch.monitor.fail(history.described(*pair))


def _lanes(access: Access, grain: int, first: int) -> tuple[Array, Array]:
    """The elements that it reaches, counted in `grain` bytes from `first`, and their programs."""
    words, programs, parts = access.words(), access.owners(), access.size // grain
    if parts > 1:
        words, programs = (
            (words[:, None] * parts + np.arange(parts)).ravel(),
            programs.repeat(parts),
        )
    return words - first, programs


def _shared_elements(
    accesses: Sequence[Access], grain: int, first: int, last: int, programs: int
) -> Array | None:
    """Which elements one program writes and another reaches. Usually there are none."""
    dtype = np.min_scalar_type(programs)
    # Zeroed pages take no memory until they are used, which a far layout relies on.
    writers, shared = np.zeros(last - first, dtype), None
    for access in accesses:
        if access.role >= Role.WRITE:
            elements, owners = _lanes(access, grain, first)
            writers[elements] = owners.astype(dtype) + 1
    for access in accesses:
        elements, owners = _lanes(access, grain, first)
        writer = writers.take(elements)
        if np.count_nonzero(other := (writer != owners.astype(dtype) + 1) & (writer != 0)):
            shared = np.zeros(last - first, bool) if shared is None else shared
            shared[elements[other]] = True
    return shared


class _History:
    """The events at the shared elements, sorted by element and then by time."""

    def __init__(
        self, launch: LaunchState, times: Sequence[int], grain: int, first: int, shared: Array
    ) -> None:
        self._launch, self._grain, self._first = launch, grain, first
        rows = []
        for time in times:
            access = launch.log[time]
            elements, programs = _lanes(access, grain, first)
            kept = np.flatnonzero(shared[elements])
            old = new = np.zeros(len(kept), UNSIGNED[grain])
            if access.role is Role.WRITE:
                old, new = (x.copy().view(old.dtype)[kept] for x in (access.old, access.new))
            when, role = np.full(len(kept), time), np.full(len(kept), access.role, np.uint8)
            rows.append((elements[kept], programs[kept], when, role, old, new))
        columns = [np.concatenate(column) for column in zip(*rows, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        self.elements, self.programs, self.times, self.roles, self.old, self.new = (
            column[order] for column in columns
        )
        self._ordering = Ordering(launch.log, self.programs, self.times)

    def race(self) -> tuple[int, int] | None:
        roles, places = self.roles, np.arange(len(self.roles))
        is_first, writes = np.diff(self.elements, prepend=-1) != 0, roles >= Role.WRITE
        opens = self._opens_era(is_first, writes)
        starts = np.flatnonzero(is_first | opens)
        eras = np.cumsum(is_first | opens) - 1
        own_start, is_atomic = starts[eras], (roles == Role.POLL) | (roles == Role.UPDATE)

        later = np.flatnonzero(writes & ~is_first[own_start])
        for earlier, event in _pairs(later, places, starts[eras[later] - 1], own_start[later]):
            is_safe = self._ordering.holds(earlier, event) | (is_atomic[earlier] & is_atomic[event])
            if not is_safe.all():
                return int(earlier[is_safe.argmin()]), int(event[is_safe.argmin()])

        reads, stores = ~writes & opens[own_start], np.flatnonzero(writes)
        rank: Array = np.cumsum(writes) - writes
        after_atomics = roles[own_start] == Role.UPDATE
        later = np.flatnonzero(reads & after_atomics & ~is_atomic)
        for earlier, event in _pairs(later, stores, rank[own_start[later]], rank[later]):
            if not (is_safe := self._ordering.holds(earlier, event)).all():
                return int(earlier[is_safe.argmin()]), int(event[is_safe.argmin()])

        open_reads = np.flatnonzero(reads & ~after_atomics)
        at = rank[own_start[open_reads]]
        while len(open_reads):
            if (spent := at == rank[open_reads]).any():
                read = int(open_reads[spent.argmax()])
                return int(own_start[read]), read
            is_open = ~self._ordering.holds(stores[at], open_reads)
            open_reads, at = open_reads[is_open], at[is_open] + 1
        return None

    def _opens_era(self, is_first: Array, writes: Array) -> Array:
        roles, places = self.roles, np.arange(len(self.roles))

        def previous(chosen: Array) -> Array:
            return np.maximum.accumulate(np.append(-1, np.where(chosen, places, -1)[:-1]))

        write = previous(writes)
        has_write = write >= np.maximum.accumulate(places * is_first)
        follows_atomic = has_write & (roles[write] == Role.UPDATE)
        changes = follows_atomic | (self.new != np.where(has_write, self.new[write], self.old))
        continues = follows_atomic & (previous(roles == Role.READ) < write)
        return np.where(roles == Role.WRITE, changes, (roles == Role.UPDATE) & ~continues)

    def described(self, earlier: int, later: int) -> str:
        launch = self._launch
        accesses = [launch.log[self.times[event]] for event in (earlier, later)]
        one, other = (
            f"{launch.program(self.programs[event])} {VERBS[access.role]} it"
            + " atomically" * (access.role is Role.UPDATE)
            + f" at {spelt(access.site)}"
            for event, access in zip((earlier, later), accesses, strict=True)
        )
        address = int(self.elements[later] + self._first) * self._grain
        element = accesses[1].extent.element_at(address)
        here = self.elements == self.elements[later]
        readers, writers = (
            self.programs[here & (self.roles == r)] for r in (Role.READ, Role.WRITE)
        )
        if len(np.intersect1d(readers, writers)) > 1:
            why = "Each loads it and stores it back, which needs an atomic or a lock"
        elif accesses[0].role is accesses[1].role:
            why = "The values differ, and either may come last"
        else:
            why = "Either may come first"
        return f"has a race on {element}: {one}, and {other}. {why}"


def _pairs(events: Array, others: Array, start: Array, end: Array) -> Iterator[tuple[Array, Array]]:
    """Each event beside each of its `others[start:end]`: the first of each, then the second."""
    while len(events := events[left := start < end]):
        start, end = start[left], end[left]
        yield others[start], events
        start = start + 1
