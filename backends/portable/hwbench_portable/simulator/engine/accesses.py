"""One load, store or atomic of a batch, as the launch's log keeps it."""

from enum import IntEnum

import numpy as np

from hwbench_portable.simulator.engine.blocks import Array
from hwbench_portable.simulator.engine.extents import TensorExtent
from hwbench_portable.simulator.engine.sites import Site


class Role(IntEnum):
    READ = 0
    POLL = 1
    """A volatile or atomic load."""
    WRITE = 2
    UPDATE = 3
    """An atomic that may write."""


class Access:
    """Its lanes reach the words `outer + inner` of the extent, where `mask` is set."""

    observes = acquires = releases = stores_undefined = False
    old: Array
    new: Array
    """For one that writes, the words of its active lanes before and after."""
    old_marks: Array | None = None

    def __init__(
        self,
        role: Role,
        site: Site,
        programs: Array,
        shape: tuple[int, ...],
        extent: TensorExtent,
        size: int,
        outer: Array,
        inner: Array | None,
        mask: Array | None,
    ) -> None:
        self.role, self.site, self.programs = role, site, programs
        self.shape = (len(programs), *shape)
        self.extent, self.size = extent, size
        self.outer, self.inner, self.mask = outer, inner, mask

    def index(self) -> Array:
        """With 0 in the lanes that are masked off."""
        index = self.outer if self.inner is None else self.outer + self.inner
        return index if self.mask is None else index * self.mask

    def spread(self, array: Array) -> Array:
        return array if array.shape == self.shape else np.broadcast_to(array, self.shape)

    def active(self, array: Array) -> Array:
        """The lanes that are not masked off, in one row, program by program."""
        if self.mask is None:
            return self.spread(array).reshape(-1)
        return self.spread(array)[self.spread(self.mask)]

    def words(self) -> Array:
        """Each active lane's address, divided by `size`."""
        outer = self.outer + self.extent.first(self.size)
        return self.active(outer if self.inner is None else outer + self.inner)

    def places(self) -> Array:
        """Each active lane's place among all the lanes of the batch."""
        return self.active(np.arange(np.prod(self.shape)).reshape(self.shape))

    def owners(self) -> Array:
        """Each active lane's program."""
        return self.active(self.programs.reshape(-1, *[1] * (len(self.shape) - 1)))

    def undo(self) -> None:
        if self.role >= Role.WRITE:
            index = self.active(self.index())
            self.extent.words(self.size)[index] = self.old
            if self.old_marks is not None:
                self.extent.marked_words(self.size)[index] = self.old_marks
