"""Which accesses of different programs the launch's atomics put in order.

A release publishes, at its address, all that its program has done or learnt of. A program learns
that by reading the address with an atomic whose result it uses, and then acquiring, in the same
atomic or a later one. An unused result orders nothing: the atomics could have come either way.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np

from hwbench_portable.simulator.engine.accesses import Access
from hwbench_portable.simulator.engine.blocks import Array


class Ordering:
    """Of some events, each given by its program and its time: its access's place in the log."""

    def __init__(self, log: Sequence[Access], programs: Array, times: Array) -> None:
        self._log, self._programs, self._times = log, programs, times
        self._involved, self._columns = np.unique(programs, return_inverse=True)

    def holds(self, earlier: Array, later: Array) -> Array:
        """For each pair of events, whether the first is sure to come before the second."""
        same = self._programs[earlier] == self._programs[later]
        if same.all():
            return same
        rows, clocks = self._clocks
        return same | (clocks[rows[later], self._columns[earlier]] >= self._times[earlier])

    @cached_property
    def _clocks(self) -> tuple[Array, Array]:
        """Vector clocks: each event's row says up to what time it knows of each program."""
        span = len(self._log)
        learnt = {-1: np.full(len(self._involved), -1, np.int32)}
        learnt |= {program * span + time: clock for program, time, clock in self._acquisitions()}
        keys = np.array(sorted(learnt))
        rows = np.searchsorted(keys, self._programs * span + self._times, "right") - 1
        rows[keys[rows] // span != self._programs] = 0
        return rows, np.stack([learnt[key] for key in keys.tolist()])

    def _acquisitions(self) -> Iterator[tuple[int, int, Array]]:
        """Only those that an event follows, since each takes as much room as there are programs."""
        latest = np.zeros(len(self._involved), np.int64)
        np.maximum.at(latest, self._columns, self._times)
        last_event = dict(zip(self._involved.tolist(), latest.tolist(), strict=True))
        column = {program: at for at, program in enumerate(last_event)}
        steps = list(self._steps())
        last_step = {program: time for time, _, program, _ in steps}
        nothing = np.full(len(column), -1, np.int32)
        published: dict[int, Array] = {}
        glimpsed: dict[int, Array] = {}
        known: dict[int, Array] = {}
        for time, access, program, addresses in steps:
            for address in published.keys() & addresses if access.observes else ():
                glimpsed[program] = np.maximum(glimpsed.get(program, nothing), published[address])
            if access.acquires and program in glimpsed:
                known[program] = np.maximum(known.get(program, nothing), glimpsed.pop(program))
                if time <= last_event.get(program, -1):
                    yield program, time, known[program]
            for address in addresses if access.releases else ():
                clock = np.maximum(published.get(address, nothing), known.get(program, nothing))
                if program in column:
                    clock[column[program]] = time
                published[address] = clock
            if time == last_step[program]:
                known.pop(program, None)
                glimpsed.pop(program, None)

    def _steps(self) -> Iterator[tuple[int, Access, int, set[int]]]:
        """Each program's part in each atomic, at the addresses whose value any program uses."""
        observed = [access.words() * access.size for access in self._log if access.observes]
        if not observed:
            return
        watched = np.unique(np.concatenate(observed))
        for time, access in enumerate(self._log):
            if access.observes or access.acquires or access.releases:
                addresses = access.words() * access.size
                kept = np.isin(addresses, watched)
                lanes = zip(access.owners()[kept].tolist(), addresses[kept].tolist(), strict=True)
                parts = {
                    program: {address for _, address in own}
                    for program, own in groupby(lanes, itemgetter(0))
                }
                for program in access.programs.tolist() if access.acquires else parts:
                    yield time, access, program, parts.get(program, set())
