"""The tensors that a launch can reach."""

import gc
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from hwbench_portable.simulator.engine.blocks import UNSIGNED, Array
from hwbench_portable.simulator.monitor import Monitor, Span


class TensorExtent:
    """A tensor's memory, from its first element to its last."""

    def __init__(self, name: str, tensor: Tensor, monitor: Monitor) -> None:
        span = Span.of(name, tensor)
        self.name, self.tensor, self.start, self.end = name, tensor, span.start, span.end
        self.itemsize, self._rank = tensor.element_size(), tensor.dim()
        self.marks = monitor.undefined.marks_of(tensor)
        self.is_written = False
        self._words: dict[int, Array] = {}
        axes = sorted(
            (stride, side, axis)
            for axis, (side, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
            if side > 1 and stride
        )
        reach, nests, count = 1, True, 1
        for stride, side, _ in axes:
            nests &= stride >= reach
            reach, count = reach + (side - 1) * stride, count * side
        self._axes = axes[::-1] if nests else None
        self.has_gaps = nests and count < reach

    def first(self, size: int) -> int:
        """The address of its first whole word of `size` bytes, in such words."""
        return -(-self.start // size)

    def words(self, size: int) -> Array:
        if size not in self._words:
            first, dtype = self.first(size), UNSIGNED[size]
            if (count := self.end // size - first) <= 0:
                return np.empty(0, dtype)
            memory = {
                "data": (first * size, False),
                "shape": (count,),
                "typestr": dtype.str,
                "version": 3,
            }
            self._words[size] = np.asarray(SimpleNamespace(__array_interface__=memory))
        return self._words[size]

    def marked_words(self, size: int) -> Array:
        """The marks that lie beside `words`."""
        start = self.first(size) * size - self.tensor.untyped_storage().data_ptr()
        end = start + len(self.words(size)) * size
        return self.marks.array()[start:end].view(UNSIGNED[size])

    def in_gaps(self, offsets: Array) -> Array:
        """Which of these offsets, all within the extent, lie between the tensor's elements."""
        outside = np.zeros(offsets.shape, bool)
        for stride, side, _ in self._axes or ():
            places, offsets = np.divmod(offsets, stride)
            outside |= places >= side
        return outside | (offsets != 0)

    def element_at(self, address: int) -> str:
        offset = (address - self.start) // self.itemsize
        if self._axes is None:
            return f"offset {offset} from {self.name}"
        index = [0] * self._rank
        for stride, _, axis in self._axes:
            index[axis], offset = divmod(offset, stride)
        return f"{self.name}{index or ''}"


class Extents(list[TensorExtent]):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def add(self, name: str, tensor: Tensor) -> int:
        self.append(TensorExtent(name, tensor, self._monitor))
        vars(self).pop("_by_start", None)
        return len(self) - 1

    def holding(self, addresses: Array) -> Array:
        """For each address, the extent that it lies in, or -1."""
        if not self:
            return np.full(addresses.shape, -1)
        starts, ends, numbers = self._by_start
        at = np.searchsorted(starts, addresses, "right") - 1
        return np.where((at >= 0) & (addresses < ends[at]), numbers[at], -1)

    def adopt(self, addresses: Array) -> Array:
        """As `holding`, for a table of addresses: it may list tensors that are no arguments."""
        found = self.holding(addresses)
        if strangers := set(addresses[found < 0].tolist()) - {0, *(e.start for e in self)}:
            for address in sorted(strangers.intersection(self._live)):
                tensor = self._live[address]
                self._monitor.provenance.passed(tensor)
                self.add(f"a {list(tensor.shape)} tensor that a table lists", tensor)
            found = self.holding(addresses)
        return found

    @cached_property
    def _by_start(self) -> tuple[Array, Array, Array]:
        """Each start, with the extent that reaches farthest of those that start no later."""
        rows, best = [], None
        for number in sorted(range(len(self)), key=lambda number: self[number].start):
            if best is None or self[number].end > self[best].end:
                best = number
            rows.append((self[number].start, self[best].end, best))
        starts, ends, numbers = np.array(rows).T
        return starts, ends, numbers

    @cached_property
    def _live(self) -> dict[int, Tensor]:
        """The largest tensor at each address."""
        tensors = [
            found
            for found in gc.get_objects()
            if type(found).__name__ in ("Tensor", "Parameter") and issubclass(type(found), Tensor)
            if found.is_cpu and torch._C._has_storage(found)
        ]
        return {tensor.data_ptr(): tensor for tensor in sorted(tensors, key=Tensor.numel)}
