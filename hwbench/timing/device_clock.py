"""The clock that an external device keeps for its kernels, held against the host's.

A loaded host or a shared device only makes the host wait longer. So a clock that reads more than
the wait is wrong, while one that reads less is wrong only if nothing else explains it.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from statistics import median

from hwbench.core.errors import describe
from hwbench.core.external import ExternalDevice
from hwbench.timing.readings import Reading, Subject, TimerUnavailable, WrongClock

_OPENING_CALLS, _BURSTS, _BURST = 5, 3, 8
# Kernels on several queues may be counted once each.
_MOST_OVERLAP, _SLACK_US = 8, 100.0
# Between the rates of two right clocks.
_MOST_DRIFT = 1.05
# A clock in milliseconds never reads over a thousandth of the wait. This leaves a tenth to spare.
_MILLISECONDS = 900
_SHORTEST_KERNEL_US = 1.0
_UNIT = "busy_us() must give microseconds"


@dataclass(frozen=True)
class _Seen:
    device_us: float
    host_us: float
    idle_us: float
    """What the clock read straight afterwards, with nothing to count."""


class DeviceClockTimer:
    def __init__(
        self, device: ExternalDevice, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """It is checked at once, on the device's flush if there is one, and on each batch."""
        self.device, self.name, self._clock = device, str(device.clock_name), clock
        self.fault: str | None = None
        self.unit_is_known = False
        """Whether it has shown that its unit is no larger than a microsecond."""
        probe = Subject(device.flush_cache)
        try:
            self._check([self._seen(probe) for _ in range(_OPENING_CALLS)], probe, device.flushes)
        except WrongClock as error:
            self.fault = str(error)
        except NotImplementedError:
            self.fault = "clock_name is set, but busy_us() is not implemented"

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        if self.fault:
            raise WrongClock(self.fault)
        try:
            seen = [self._seen(call) for call in calls]
            self._check(seen, calls[0], True)
        except WrongClock as error:
            self.fault = str(error)
            raise
        # Another kernel may well be timed rightly, so the clock is not given up.
        if median(one.device_us - one.host_us * _MOST_DRIFT for one in seen) > _SLACK_US:
            raise TimerUnavailable(
                f"it read more than the host waited: {_UNIT}, and count overlapping kernels once"
            )
        return [Reading(one.device_us, warning=self._doubt(one)) for one in seen]

    def _doubt(self, seen: _Seen) -> str | None:
        if 0 < seen.device_us == seen.idle_us:
            return "busy_us() gave this time twice, so it may count only the last launch"
        if seen.device_us and not self.unit_is_known:
            return f"the host waited over {_MILLISECONDS} times as long: {_UNIT}"
        return None

    def _seen(self, call: Subject) -> _Seen:
        device = self.device
        call.prepare()
        device.synchronize()
        with call.running():
            device.busy_us()
            started = self._clock()
            returned = call.run()
            device.synchronize()
            reading = device.busy_us()
            waited_us, idle = (self._clock() - started) * 1e6, device.busy_us()
        call.finish(returned)
        for value in (reading, idle):
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise WrongClock(f"busy_us() gave {value!r}, which is no time")
        return _Seen(float(reading), waited_us, float(idle))

    def _check(self, seen: Sequence[_Seen], call: Subject, has_work: bool) -> None:
        rises = all(one.device_us < later.device_us for one, later in pairwise(seen))
        if rises and len(seen) > 1 and all(0 < one.device_us <= one.idle_us for one in seen):
            raise WrongClock("it only ever rises: busy_us() must give the time since its last call")
        read, waited = median(s.device_us for s in seen), median(s.host_us for s in seen)
        found = f"it read {read:.3g} for a call that took the host {waited:,.0f} µs"
        if read > waited * _MOST_OVERLAP + _SLACK_US:
            raise WrongClock(f"{found}: {_UNIT}")
        if self.unit_is_known or not (has_work and read):
            return
        if _least_ratio(seen) >= _MILLISECONDS:
            # Launches that are queued together wait only once for the device.
            burst = replace(
                call, run=lambda: [call.run() for _ in range(_BURST)], finish=lambda _: None
            )
            seen = [*seen, *(self._seen(burst) for _ in range(_BURSTS))]
            # A call may work in place, so an ordinary one comes last.
            self._seen(call)
        ratio = _least_ratio(seen)
        self.unit_is_known = ratio < _MILLISECONDS
        fits_a_unit = any(1 <= ratio / (_MILLISECONDS * scale) <= 2 for scale in (1, 1000))
        if not self.unit_is_known and (fits_a_unit or read < _SHORTEST_KERNEL_US):
            raise WrongClock(f"{found}: {_UNIT}")


def clock_finding(device: ExternalDevice) -> tuple[bool, str]:
    """For `doctor`: whether the clock works, and the details."""
    try:
        timer = DeviceClockTimer(device)
    except Exception as error:
        return False, describe(error)
    if timer.fault:
        return False, f"{timer.name}: {timer.fault}"
    return True, timer.name + "; its unit is checked on timed kernels" * (not timer.unit_is_known)


def _least_ratio(seen: Sequence[_Seen]) -> float:
    return min(one.host_us / one.device_us for one in seen if one.device_us)
