"""Finds two streams' accesses to one element with no wait between them, in launches or in torch.

In pinned memory, one of the two may be the host's.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from hwbench_portable.simulator.strays import HostTensors
from hwbench_portable.simulator.streams import CALLER, Clock
from hwbench_portable.simulator.undefined import written_by

Addresses = NDArray[np.int64]
_HOST = -1
"""In a stream's place, for memory that no stream's allocations get."""
# Of each verb, from earlier calls. A launch's touch keeps all of its accesses alive.
_MOST_KEPT = 8
_COPIES = ("clone", "copy_", "_to_copy")
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Touch:
    """What one piece of work does to one tensor."""

    verb: str
    """loads, stores, or updates, which is for atomics."""
    who: Callable[[int], str]
    """Its kernel and line, given an address."""
    size: int = 1
    addresses: Callable[[], Addresses] | None = None
    """Where each of its words of `size` bytes starts. None stands for all of the storage."""
    element: Callable[[int], str] | None = None
    stream: int = CALLER
    number: int = 0
    """Its place in that stream."""
    was_freed: bool = False
    """Whether it touched another tensor, whose memory this one may have been given."""

    def is_before(self, clock: Clock) -> bool:
        return self.number <= clock[self.stream]

    def described(self, address: int) -> str:
        stream = f"side stream {self.stream}" if self.stream else "the caller's stream"
        return f"{self.who(address)} {self.verb} it on {stream}"


@dataclass
class _Memory:
    storage: ref[UntypedStorage]
    size: int
    home: int
    """The stream that allocated it. Only that stream's allocations get it once it is freed."""
    touches: list[Touch]
    recorded: set[int]

    @property
    def is_freed(self) -> bool:
        return self.storage() is None


class StreamRaces:
    """Of one call."""

    def __init__(self, on_host: HostTensors, fail: Callable[[str], NoReturn]) -> None:
        self._streams, self._on_host, self._fail = on_host.streams, on_host, fail
        self._memories: list[_Memory] = []
        self._of_storages: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()

    def work(self, touches: Callable[[], Iterable[tuple[Tensor, Touch]]]) -> None:
        """A piece of work in the current stream. Few launchers have another, or pay for this."""
        clock, stream = self._streams.queue(), self._streams.current.handle
        for tensor, touch in touches() if self._streams.in_use else ():
            touch.stream, touch.number = stream, clock[stream]
            known = self._memory(tensor).touches
            for earlier, address in _races(known, touch, clock):
                self._fail(_described(earlier, touch, address))
            known.append(touch)

    def follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> None:
        """After one of torch's operations, other than a view."""
        name = func.overloadpacket.__name__
        is_the_hosts, reads = False, not (name.endswith("_like") or name.startswith("new_"))
        if self._streams.in_use:
            given = self._in_reach((args, kwargs))
            on_device = [tensor for tensor in given if tensor not in self._on_host]
            is_the_hosts = self._is_the_hosts(name, written_by(func, args, kwargs))
            storages = {tensor.untyped_storage() for tensor in given}
            results = [] if is_the_hosts else self._in_reach(made)
            new = [tensor for tensor in results if tensor.untyped_storage() not in storages]
            for tensor in new:
                (self._on_the_host if self._on_host.is_making else self._allocated)(tensor)
            # torch is done at once with an index or a scalar in pinned memory.
            if not is_the_hosts and name not in _COPIES:
                scalars = [t for t in given if reads and not t.ndim and t in self._on_host]
                self._require_idle(whole(t, "loads", _spelt(name)) for t in scalars)
                given = on_device
        if name.startswith(("empty", "new_empty", "resize", "set_", "_unsafe_view")):
            return

        def touches() -> Iterable[tuple[Tensor, Touch]]:
            who = _spelt(name)
            written = new + self._in_reach(written_by(func, args, kwargs))
            yield from (whole(tensor, "stores", who) for tensor in written)
            yield from (whole(tensor, "loads", who) for tensor in given if reads)

        if is_the_hosts:
            self._require_idle(touches())
            return
        self.work(touches)
        waits = not _WAITS.isdisjoint(func.tags) and args[0] not in self._on_host
        if waits and (name != "index" or _has_a_mask(args[1])):
            self._streams.current.synchronize()

    def _is_the_hosts(self, name: str, written: Any) -> bool:
        """Of torch's work in a stream, only a copy can write the host's memory."""
        if self._on_host.is_making:
            return not self._on_host.is_fetching
        return name not in _COPIES and any(leaf in self._on_host for leaf in tree_leaves(written))

    def _require_idle(self, touches: Iterable[tuple[Tensor, Touch]]) -> None:
        """The host's own work is over before all that it queues later, so it is not kept."""
        for tensor, touch in touches:
            # Its other operands, such as a number that torch has wrapped, are on the host too.
            known = self._memory(tensor).touches if tensor in self._on_host else []
            for earlier, address in _races(known, touch, self._streams.host):
                self._fail(
                    f"has a race on {_element(address, earlier)} in pinned memory: "
                    f"{earlier.described(address)}, and {touch.who(address)} {touch.verb} it "
                    "on the host, which has not waited: synchronize that stream, or an event"
                )

    def require_joined(self, outputs: Mapping[str, Tensor]) -> None:
        """The caller goes on to read the outputs, and to overwrite or free the inputs."""
        done = Clock(self._streams.caller.clock)
        done.join(self._streams.host)
        named = [(name, self._memory(tensor)) for name, tensor in outputs.items()]
        for name, memory in (*named, *(("", memory) for memory in self._memories)):
            for touch in memory.touches:
                if touch.addresses and not touch.is_before(done):
                    address = int(touch.addresses()[0])
                    what = name or _element(address, touch)
                    self._fail(
                        f"returns with work on {what} unfinished: {touch.described(address)}, "
                        "and the caller's stream does not wait for that: use wait_stream"
                    )

    def _in_reach(self, values: Any) -> list[Tensor]:
        """Of the device. A copy to or from other host memory is done with it when it returns."""
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        stored = (t for t in tensors if t.is_cpu and t.layout == torch.strided and t.numel())
        return [tensor for tensor in stored if not self._on_host.is_out_of_reach(tensor)]

    def _memory(self, tensor: Tensor) -> _Memory:
        if (storage := tensor.untyped_storage()) in self._of_storages:
            return self._of_storages[storage]
        if tensor in self._on_host:
            self._on_the_host(tensor)
        else:
            earlier = Touch("stores", lambda _: "earlier work", number=self._streams.unlisted)
            self._add(storage, CALLER, [earlier])
        return self._of_storages[storage]

    def _on_the_host(self, tensor: Tensor) -> None:
        """The caller need not wait between two calls, so the last one's work may be unfinished."""
        storage, kept = tensor.untyped_storage(), self._on_host.touches
        by_verb: defaultdict[str, list[Touch]] = defaultdict(list)
        for touch in kept.get(storage, ()):
            if not touch.is_before(self._streams.host):
                by_verb[touch.verb].append(touch)
        kept[storage] = [touch for own in by_verb.values() for touch in own[-_MOST_KEPT:]]
        self._add(storage, _HOST, kept[storage])

    def _allocated(self, tensor: Tensor) -> None:
        """torch's allocator hands out freed memory at once, whatever other streams still do."""
        storage, home = tensor.untyped_storage(), self._streams.current.handle
        pending = [
            replace(touch, addresses=None, was_freed=True, who=partial(_at_first, touch))
            for memory in self._memories
            if memory.home == home and memory.size >= storage.nbytes() and memory.is_freed
            for touch in memory.touches
            if touch.addresses and touch.stream not in memory.recorded
        ]
        self._add(storage, home, pending)

    def _add(self, storage: UntypedStorage, home: int, touches: list[Touch]) -> None:
        recorded = self._streams.recorded.setdefault(storage, set())
        memory = _Memory(ref(storage), storage.nbytes(), home, touches, recorded)
        self._of_storages[storage] = memory
        self._memories.append(memory)


def whole(tensor: Tensor, verb: str, who: str) -> tuple[Tensor, Touch]:
    """An access to all of its elements. The touch must not keep the tensor alive."""
    start, size = tensor.data_ptr(), tensor.element_size()
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))

    def addresses() -> Addresses:
        steps = (np.arange(side if stride else 1) * stride * size for side, stride in axes)
        return np.ravel(reduce(np.add.outer, steps, np.array(start)))

    return tensor, Touch(verb, lambda _: who, size, addresses)


def _at_first(touch: Touch, address: int) -> str:
    assert touch.addresses
    return touch.who(int(touch.addresses()[0]))


def _races(known: list[Touch], later: Touch, clock: Clock) -> Iterator[tuple[Touch, int]]:
    """Each touch that may not be over by `clock`, and where it meets the later one."""
    for earlier in known:
        # Two loads need no order, nor do two atomics.
        is_safe = earlier.is_before(clock) or earlier.verb == later.verb != "stores"
        if not is_safe and (address := _shared(earlier, later)) is not None:
            yield earlier, address


def _shared(earlier: Touch, later: Touch) -> int | None:
    """The address of a byte that both reach."""
    assert later.addresses
    own = later.addresses()
    if earlier.addresses is None:
        return int(own[0])
    others = np.sort(earlier.addresses())
    nearest = others[np.searchsorted(others, own + later.size) - 1]
    meets = (nearest < own + later.size) & (nearest + earlier.size > own)
    return int(np.maximum(own, nearest)[meets][0]) if meets.any() else None


def _element(address: int, *touches: Touch) -> str:
    return next((touch.element(address) for touch in touches if touch.element), "a tensor")


def _described(earlier: Touch, later: Touch, address: int) -> str:
    if earlier.was_freed:
        return (
            f"has a race between streams on {_element(address, later)}: "
            f"{later.described(address)}, but its memory may be that of a tensor that was freed "
            f"while {earlier.described(address)}: use record_stream, or wait_stream"
        )
    return (
        f"has a race between streams on {_element(address, later, earlier)}: "
        f"{earlier.described(address)}, {later.described(address)}, "
        "and nothing orders the two: use wait_stream, or an event"
    )


def _has_a_mask(indices: Iterable[Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _spelt(operation: str) -> str:
    return f"torch's {operation} at {_users_line()}"


def _users_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not f"{module}.".startswith(("torch.", "hwbench.", "hwbench_portable.")):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
