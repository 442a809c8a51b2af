"""Runs one launch as many times as it takes to judge it. For most kernels that is once.

Each run works on copies of the tensors, and only the first one's results are kept.
"""

import ctypes
import mmap
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from hwbench_portable.simulator.monitor import Span
from hwbench_rocm.programs import Argument, Sides, packed
from hwbench_rocm.simulator.host import HostKernel
from hwbench_rocm.simulator.records import PIECE_BYTES, Extent, HostLaunch, IndexCheck, Outcome

# In every float format: NaN, a large number and a large negative one. Maximums ignore the first.
_POISONS = (0xFF, 0x7B, 0xFB)
_MOST_TRACED = 1 << 24


class Runs:
    def __init__(
        self, kernel: HostKernel, grid: Sides, block: Sides, arguments: Sequence[Argument], lds: int
    ) -> None:
        kernel.require_fitting(arguments)
        self.kernel, self.tensors = kernel, list[Span]()
        tensor_of = [self._number(position, a) for position, a in enumerate(arguments)]
        positions, total = _laid_out(self.tensors)
        # These cost memory only where they are written.
        self._results = np.empty(total, np.uint8)
        self._has_result = np.zeros(total // PIECE_BYTES, np.bool_)
        self._trace = np.empty(_MOST_TRACED, np.uint64)
        extents = (
            Extent(t.start, t.end, at) for t, at in zip(self.tensors, positions, strict=True)
        )
        self._launch = HostLaunch(
            *(grid, block, kernel.lanes, lds),
            b"".join(packed(argument).ljust(8, b"\0") for argument in arguments),
            *((ctypes.c_int64 * len(arguments))(*tensor_of), len(arguments)),
            *((Extent * len(self.tensors))(*extents), len(self.tensors), total),
            results=self._results.ctypes.data,
            has_result=self._has_result.ctypes.data,
            trace=self._trace.ctypes.data,
            trace_room=_MOST_TRACED,
        )
        self.stored: list[Tensor] = []

    def _number(self, position: int, argument: Argument) -> int:
        if not isinstance(argument, Tensor) or not argument.data_ptr():
            return -1
        span = Span.of(f"argument {position + 1}", argument)
        # So that a kernel can tell that it was asked to work in place.
        for number, passed in enumerate(self.tensors):
            if (passed.start, passed.end) == (span.start, span.end):
                return number
        self.tensors.append(span)
        return len(self.tensors) - 1

    def judged(self) -> HostLaunch:
        """The run that shows a fault. Failing that the first, whose results are then in place."""
        if (first := self._run()).outcome:
            return first
        stored = [t.tensor for number, t in enumerate(self.tensors) if first.tensors[number].stored]
        self._launch.trace_length = first.trace_length
        # What atomics put in order in one run, they may not in another.
        if first.handed_over and (backwards := self._run(backwards=1)).outcome:
            return backwards
        for poison in _POISONS if first.undefined_reads else ():
            if (poisoned := self._run(poison=poison, poisoned_reads=1 << 62)).outcome:
                return self._first_to_matter(poisoned)
        self.kernel.library.hwbench_keep(ctypes.byref(first))
        self.stored = stored
        return first

    def _first_to_matter(self, poisoned: HostLaunch) -> HostLaunch:
        """The run that poisons just enough reads to go wrong. Its last such read is to blame."""
        runs: dict[int, HostLaunch] = {}

        def goes_wrong(reads: int) -> bool:
            runs[reads] = self._run(poison=poisoned.poison, poisoned_reads=reads)
            return bool(runs[reads].outcome)

        enough = 1
        while not goes_wrong(enough) and enough < poisoned.undefined_reads:
            enough *= 2
        least = bisect_left(range(enough), True, lo=enough // 2 + 1, key=goes_wrong)
        return runs[least] if runs[least].outcome else poisoned

    def _run(self, **settings: int) -> HostLaunch:
        while True:
            launch = HostLaunch.from_buffer_copy(self._launch)
            for name, value in settings.items():
                setattr(launch, name, value)
            self.kernel.library.hwbench_run(ctypes.byref(launch))
            self._launch.variables_watched = launch.variables_watched
            if launch.outcome == Outcome.BAD_INDEX:
                check = IndexCheck.from_address(launch.description)
                if self.kernel.only_takes_an_address(check):
                    check.column = 0
                    continue
            if launch.outcome != Outcome.AGAIN:
                return launch


def _laid_out(tensors: Sequence[Span]) -> tuple[list[int], int]:
    """Their positions once the pages that hold none of them are left out, and the total length."""
    positions, removed, covered = [0] * len(tensors), 0, 0
    for number, passed in sorted(enumerate(tensors), key=lambda pair: pair[1].start):
        removed += max(0, passed.start // mmap.PAGESIZE * mmap.PAGESIZE - covered)
        positions[number] = passed.start - removed
        covered = max(covered, -(-passed.end // mmap.PAGESIZE) * mmap.PAGESIZE)
    return positions, covered - removed
