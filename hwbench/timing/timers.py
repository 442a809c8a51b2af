"""The clocks that a call can be timed with."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from hwbench.core.device import Device, TorchDevice
from hwbench.core.external import ExternalDevice

_SYNCHRONIZE_US = 50.0
# The name of a kernel or a copy, and its start and end in nanoseconds.
Event = tuple[str, int, int]


@dataclass(frozen=True)
class Subject:
    """Something to time. Only `run` is measured, and `finish` gets what it returned."""

    run: Callable[[], Any]
    prepare: Callable[[], object] = lambda: None
    finish: Callable[[Any], object] = lambda _: None
    running: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around `run` and the wait for its work, before the clock starts."""


@dataclass(frozen=True)
class Reading:
    """What a timer saw of one call."""

    microseconds: float
    events: Sequence[Event] = ()
    detour_us: float = 0.0
    """The part in which the device waited for data that the host was working on."""


class TimerUnavailable(Exception):
    """This timer does not work here, so the next one is tried."""


class Timer(Protocol):
    @property
    def name(self) -> str: ...

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        """Make the calls in order."""


def timers_for(device: Device) -> list[Timer]:
    """The ways to time a call on this device, best first."""
    if isinstance(device, TorchDevice):
        return [ProfilerTimer(device), EventTimer(device)]
    if isinstance(device, ExternalDevice) and device.clock_name:
        return [DeviceClockTimer(device)]
    return [WallTimer(device.synchronize)]


class WallTimer:
    name = "wall clock"

    def __init__(
        self, synchronize: Callable[[], None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.synchronize, self.clock = synchronize, clock

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        return _by_difference(calls, self.synchronize, lambda: self.clock() * 1e6)


class DeviceClockTimer:
    """The clock that an external device keeps for its own kernels."""

    def __init__(self, device: ExternalDevice) -> None:
        self.device, self.name, self._total_us = device, str(device.clock_name), 0.0

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        return _by_difference(calls, self.device.synchronize, self._read)

    def _read(self) -> float:
        self._total_us += self.device.busy_us()
        return self._total_us


def _by_difference(
    calls: Sequence[Subject], synchronize: Callable[[], None], now_us: Callable[[], float]
) -> list[Reading]:
    times = []
    for call in calls:
        call.prepare()
        synchronize()
        with call.running():
            start = now_us()
            returned = call.run()
            synchronize()
            times.append(Reading(now_us() - start))
        call.finish(returned)
        del returned
    return times


class ProfilerTimer:
    """The time for which any stream was busy, from the device's own timestamps.

    A marker kernel before and after each call cuts the trace into the call's work and our own, so
    the host's clock never has to be matched to the device's.
    """

    name = "profiler"

    def __init__(self, device: TorchDevice) -> None:
        self.device = device
        self._marker = torch.zeros(1, dtype=torch.int16, device=device.torch_device)

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        raised: list[BaseException] = []

        def work() -> None:
            try:
                self._marked_calls(calls)
            except BaseException as error:
                raised.append(error)

        self.device.synchronize()
        try:
            events = sorted(self.device.trace(work), key=lambda event: event[1])
        except Exception as error:
            if not raised:
                raise TimerUnavailable(str(error)) from error
        if raised:
            raise raised[0]

        # The trace opens with a marker, which is how its name is learnt on any vendor's device.
        marks = [at for at, event in enumerate(events) if event[0] == events[0][0]][1:]
        if len(marks) != 2 * len(calls):
            raise TimerUnavailable(f"the trace holds {len(marks)} of {2 * len(calls)} markers")
        return [
            self._reading(events[opening + 1 : closing])
            for opening, closing in zip(marks[::2], marks[1::2], strict=True)
        ]

    def _reading(self, events: Sequence[Event]) -> Reading:
        spans = [event[1:] for event in events]
        busy = with_detour = busy_ns(spans)
        # What the host computes between a copy from the device and one back is the kernel's work.
        left = [start for name, start, _ in events if self.device.copy_to_host in name]
        back = [end for name, _, end in events if self.device.copy_from_host in name]
        if left and back and min(left) < max(back):
            with_detour = busy_ns(sorted([*spans, (min(left), max(back))]))
        return Reading(with_detour / 1000, events, (with_detour - busy) / 1000)

    def _marked_calls(self, calls: Sequence[Subject]) -> None:
        mark, synchronize = self._marker.bitwise_not_, self.device.synchronize
        mark()
        for call in calls:
            call.prepare()
            mark()
            synchronize()
            with call.running():
                returned = call.run()
                synchronize()
            mark()
            call.finish(returned)
            del returned
        synchronize()


def busy_ns(intervals: Iterable[tuple[int, int]]) -> int:
    """The length of the union of intervals that are in order of their starts."""
    total, covered = 0, -math.inf
    for start, end in intervals:
        if end > covered:
            total += end - int(max(start, covered))
            covered = end
    return total


class EventTimer:
    """The fallback. It counts launch latency and the host's delays as device time."""

    name = "events"

    def __init__(self, device: TorchDevice) -> None:
        self.device = device

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        start, stream_done, all_done = (
            self.device.module.Event(enable_timing=True) for _ in range(3)
        )
        times = []
        for call in calls:
            call.prepare()
            self.device.synchronize()
            with call.running():
                start.record()
                returned = call.run()
                stream_done.record()
                self.device.synchronize()
                all_done.record()
            self.device.synchronize()
            this_stream, every_stream = (
                start.elapsed_time(end) * 1000 for end in (stream_done, all_done)
            )
            # A gap longer than a synchronisation takes means that another stream was still busy.
            escaped = every_stream - this_stream > _SYNCHRONIZE_US
            times.append(Reading(every_stream if escaped else this_stream))
            call.finish(returned)
            del returned
        return times
