"""The state of a launch, and of the programs that are running side by side in it."""

import math
from collections.abc import Callable
from types import CodeType
from typing import NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from hwbench_portable.simulator.engine.accesses import Access, Role
from hwbench_portable.simulator.engine.barriers import Unordered
from hwbench_portable.simulator.engine.blocks import Array, Block, Diverged
from hwbench_portable.simulator.engine.extents import Extents, TensorExtent
from hwbench_portable.simulator.engine.sites import Site, current_site, spelt
from hwbench_portable.simulator.monitor import Monitor

# A batch is cut down once a value of it has this many lanes.
_MOST_LANES = 1 << 20
# Past this, the log keeps no more reads of tensors that nothing has written.
_MOST_LOGGED_BYTES = 256 << 20
# A loop that rereads memory with plain loads is more likely working than waiting.
_PLAIN_TURNS = 256

LoadId = tuple[int, int, int]
"""Its batch's first program and size, and its number among the batch's loads."""


class TooWide(BaseException):
    def __init__(self, numel: int) -> None:
        self.numel = numel


class LaunchState:
    def __init__(self, monitor: Monitor, code: CodeType, grid: tuple[int, ...]) -> None:
        self.monitor, self.code = monitor, code
        self.grid = (*grid, 1, 1, 1)[:3]
        self.size = math.prod(grid)
        self.rules = repr((monitor.chip.missing_dtypes, monitor.chip.dot_precisions))
        """All of the chip that Triton's front end depends on."""
        self.is_backwards = False
        """Whether the programs with the highest ids go first."""
        self.extents = Extents(monitor)
        self.log: list[Access] = []
        self.unlogged: set[TensorExtent] = set()
        """Those of which the log lacks some reads."""
        self.always_logged: set[TensorExtent] = set()
        self.overtaken: dict[LoadId, list[tuple[Site, Array]]] = {}
        """For a load, each later store of its program that may come first, and at which lanes."""
        self.is_repeated = False
        """Whether the programs are running again, for those lanes to be followed as undefined."""
        self._logged_bytes = 0

    def record(self, access: Access) -> None:
        extent = access.extent
        if access.role >= Role.WRITE:
            extent.is_written = True
        elif self.size == 1 and not self.monitor.streams.in_use:
            return
        elif not extent.is_written and extent not in self.always_logged:
            parts = (access.outer, access.inner, access.mask)
            self._logged_bytes += 1024 + sum(part.nbytes for part in parts if part is not None)
            if self._logged_bytes > _MOST_LOGGED_BYTES and access.role is Role.READ:
                self.unlogged.add(extent)
                return
        self.log.append(access)

    def undo(self, kept: int) -> None:
        """Take back all but the first `kept` accesses."""
        while len(self.log) > kept:
            self.log.pop().undo()

    def is_second_way(self, choice: str) -> bool:
        """Asks the runner for another call, and says whether this is it. There a device is taken
        to make the `choice` that it did not make in the first."""
        seen = self.monitor.observation
        seen.variants = max(seen.variants, 2)
        if seen.variant == 1:
            seen.choices[choice] = choice
        return seen.variant == 1

    def program(self, number: int) -> str:
        ids = np.unravel_index(number, self.grid, order="F")
        return f"program {tuple(map(int, ids))}"


class Batch:
    """Programs that take each step together, which is one order that a device might choose."""

    def __init__(
        self, launch: LaunchState, programs: Array, wait: Callable[["Batch"], None]
    ) -> None:
        self.launch, self.programs, self.size = launch, programs, len(programs)
        self.widest = _MOST_LANES // self.size if self.size > 1 else math.inf
        self.result_is_unused = False
        """Whether the atomic that is being made is a statement of its own."""
        self.bytes_loaded = self.bytes_stored = 0
        self.accesses = self.uncoalesced_accesses = self.lanes = self.idle_lanes = 0
        self.seen: list[tuple[bool, int]] | None = None
        """From its first `while` on: for each access, whether it polled, and a digest of it."""
        self.believed: WeakKeyDictionary[Block, tuple[Block, Site]] | None = None
        """From its first false hint on: what the compiler takes a block for, and the hint."""
        self.unordered, self.loads = Unordered(), 0
        self.printed: list[str] = []
        self.is_polling = False
        self.progress = 0
        """The turns of `while` loops that were no repeat of the turn before."""
        self._loops: dict[object, tuple[int, int, int]] = {}
        self._wait = wait

    def site(self) -> Site:
        return current_site(self.launch.code)

    def load_id(self, number: int) -> LoadId:
        return int(self.programs[0]), self.size, number

    def cause(self, text: str) -> np.uint8:
        """The mark for lanes that are undefined because of `text`, in which {} is this line."""
        return np.uint8(self.launch.monitor.undefined.cause(text.replace("{}", spelt(self.site()))))

    def program_at(self, row: int) -> str:
        return self.launch.program(int(self.programs[min(row, self.size - 1)]))

    def first_of(self, lanes: Array) -> str:
        row, *lane = map(int, np.argwhere(lanes)[0])
        return self.program_at(row) + f", element {lane} of its block" * bool(lane)

    def fail(self, what: str) -> NoReturn:
        self.launch.monitor.fail(f"at {spelt(self.site())} {what}")

    def require_defined(self, undefined: Array | None, use: str) -> None:
        if undefined is not None and undefined.any():
            cause = self.launch.monitor.undefined.described(int(undefined[undefined != 0][0]))
            where = self.first_of(undefined)
            self.fail(f"uses an undefined value {use} in {where}: it comes from {cause}")

    def agreed(self, block: Block, use: str) -> Array:
        """The one value that a scalar has in all the programs."""
        if block.kind.numel != 1:
            raise TypeError(f"a block of shape {list(block.shape)} cannot be used {use}")
        if block.undefined is not None:
            self.require_defined(block.undefined, use)
        values = block.data.reshape(-1)
        if len(values) > 1 and np.count_nonzero(values != values[0]):
            raise Diverged(values)
        return values[0]

    def turn(self, loop: object) -> None:
        """Before each turn of a `while`. One that only repeats the last is waiting for another
        program, and gives way to it."""
        if self.seen is None:
            self.seen = []
        earlier, start, repeats = self._loops.get(loop, (0, 0, 0))
        last = self.seen[start:]
        repeats = repeats + 1 if last and last == self.seen[earlier:start] else 0
        self._loops[loop] = start, len(self.seen), repeats
        self.progress += not repeats
        self.is_polling = any(polled for polled, _ in last)
        if repeats and (self.is_polling or not repeats % _PLAIN_TURNS):
            self._wait(self)
        elif self.is_polling and self.size < self.launch.size:
            # It may be drawing its work from a counter, and would leave none for the others.
            self._wait(self)


class _Running:
    batch: Batch


running = _Running()
