"""Stand-ins for streams and events. Work is done at once, and vector clocks say which of it a
device would be sure to do in that order."""

from collections.abc import Mapping
from itertools import count
from typing import Any, ClassVar, NoReturn, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, UntypedStorage

CALLER = 0
"""The handle of the stream in which the kernel is called."""


class Clock(dict[int, int]):
    """For each stream's handle, how many of its pieces of work are sure to be over."""

    def __missing__(self, handle: int) -> int:
        return 0

    def join(self, other: Mapping[int, int]) -> None:
        self.update({handle: max(self[handle], done) for handle, done in other.items()})


class Streams:
    """Those of one device. They outlive a call, as one that a file makes when imported does."""

    def __init__(self, kind: str = "cuda", device: object = None) -> None:
        self.live: WeakValueDictionary[int, SimulatedStream] = WeakValueDictionary()
        self.handles = count(CALLER)
        self.host = Clock()
        """What the host has waited for, and so comes before all that it queues from now on."""
        self._queued = Clock()
        self.in_use = False
        """Whether there is a side stream or pinned memory. Until then, work is only counted."""
        self.unlisted = 0
        """The last of the caller's stream's work that was only counted."""
        self.recorded: WeakKeyDictionary[UntypedStorage, set[int]] = WeakKeyDictionary()
        """The streams for which the allocator is to wait before it uses a storage again."""
        own = {"streams": self, "device": device}
        handle = property(lambda stream: stream.handle)
        self.stream_class = type("Stream", (SimulatedStream,), {**own, f"{kind}_stream": handle})
        self.event_class = type("Event", (SimulatedEvent,), own)
        self.caller: SimulatedStream = self.stream_class()
        self.current = self.caller

    def start_call(self) -> None:
        """The caller's stream may still be writing the inputs."""
        self.current, self.in_use = self.caller, len(self.live) > 1
        self.queue()
        self.unlisted = self.caller.clock[CALLER]

    def queue(self) -> Clock:
        """Adds a piece of work to the current stream, and gives what it comes after."""
        clock, handle = self.current.clock, self.current.handle
        self._queued[handle] = clock[handle] = clock[handle] + 1
        if self.in_use:
            clock.join(self.host)
        else:
            self.unlisted = clock[CALLER]
        return clock

    def switch(self, stream: "SimulatedStream | None") -> None:
        self.current = self.on(stream)

    def on(self, stream: "SimulatedStream | None") -> "SimulatedStream":
        """For a `with` statement."""
        if not isinstance(stream, SimulatedStream | None):
            raise TypeError(f"{stream!r} is not a stream")
        return stream or self.current

    def record(self, tensor: Tensor, stream: "SimulatedStream") -> None:
        self.recorded.setdefault(tensor.untyped_storage(), set()).add(stream.handle)

    def synchronize(self, device: object = None) -> None:
        self.host.join(self._queued)


class SimulatedStream:
    streams: ClassVar[Streams]
    device_index = 0

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.handle, self.priority = next(self.streams.handles), priority
        self.clock = Clock()
        self._outer: list[SimulatedStream] = []
        self.streams.live[self.handle] = self
        self.streams.in_use |= self.handle != CALLER

    def wait_stream(self, stream: "SimulatedStream") -> None:
        self.clock.join(stream.clock)

    def wait_event(self, event: "SimulatedEvent") -> None:
        self.clock.join(event.clock)

    def record_event(self, event: "SimulatedEvent | None" = None) -> "SimulatedEvent":
        event = event or self.streams.event_class()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.streams.host.join(self.clock)

    def query(self) -> bool:
        self.synchronize()
        return True

    def __enter__(self) -> Self:
        self._outer.append(self.streams.current)
        self.streams.switch(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.streams.switch(self._outer.pop())


class SimulatedEvent:
    streams: ClassVar[Streams]

    def __init__(self, *_: Any, **__: Any) -> None:
        self.clock = Clock()
        """As on a device, to wait for one that has not been recorded does nothing."""

    def record(self, stream: SimulatedStream | None = None) -> None:
        self.clock = Clock((stream or self.streams.current).clock)

    def wait(self, stream: SimulatedStream | None = None) -> None:
        (stream or self.streams.current).wait_event(self)

    def synchronize(self) -> None:
        self.streams.host.join(self.clock)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: object) -> NoReturn:
        raise NotImplementedError("it reads the time between two events, and simulation has none")
