"""The clocks that a call can be timed with."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence

import torch

from hwbench.core.device import Device, TorchDevice
from hwbench.core.external import ExternalDevice
from hwbench.timing.device_clock import DeviceClockTimer
from hwbench.timing.readings import Event, Reading, Subject, Timer, TimerUnavailable, WrongClock

_SYNCHRONIZE_US = 50.0
# A trace is refused if it is off by this factor, and no device would run a marker in that time.
_WRONG_UNIT, _MARKER_NS = 10, (100, 100_000)


def timers_for(device: Device) -> list[Timer]:
    """The ways to time a call on this device, best first."""
    if isinstance(device, TorchDevice):
        return [ProfilerTimer(device), EventTimer(device)]
    if isinstance(device, ExternalDevice) and device.clock_name:
        return [DeviceClockTimer(device), WallTimer(device.synchronize)]
    return [WallTimer(device.synchronize)]


class WallTimer:
    name = "wall clock"

    def __init__(
        self, synchronize: Callable[[], None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.synchronize, self.clock = synchronize, clock

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        times = []
        for call in calls:
            call.prepare()
            self.synchronize()
            with call.running():
                start = self.clock() * 1e6
                returned = call.run()
                self.synchronize()
                times.append(Reading(self.clock() * 1e6 - start))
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
        stamps_ns: list[int] = []

        def work() -> None:
            try:
                self._marked_calls(calls, stamps_ns)
            except BaseException as error:
                raised.append(error)

        self.device.synchronize()
        started_ns = time.perf_counter_ns()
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
        _require_nanoseconds(
            [events[at] for at in marks],
            stamps_ns[-1] - stamps_ns[0],
            time.perf_counter_ns() - started_ns,
        )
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

    def _marked_calls(self, calls: Sequence[Subject], stamps_ns: list[int]) -> None:
        mark, synchronize = self._marker.bitwise_not_, self.device.synchronize
        mark()
        for call in calls:
            call.prepare()
            mark()
            synchronize()
            stamps_ns.append(time.perf_counter_ns())
            with call.running():
                returned = call.run()
                synchronize()
            stamps_ns.append(time.perf_counter_ns())
            mark()
            call.finish(returned)
            del returned
        synchronize()


def _require_nanoseconds(markers: Sequence[Event], least_ns: int, most_ns: int) -> None:
    """By the host's clock the markers lie between these two lengths apart, however busy it is."""
    span, marker = markers[-1][2] - markers[0][1], min(end - start for _, start, end in markers)
    shortest, longest = _MARKER_NS
    too_short = span * _WRONG_UNIT < least_ns and marker < shortest
    if too_short or (span > most_ns * _WRONG_UNIT and marker > longest):
        raise WrongClock(
            f"its trace spans {span:,.0f} for calls that took {least_ns:,} ns: "
            "trace() must give nanoseconds"
        )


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
