"""Gives a timer batches of calls, and learns what each batch costs beyond its calls."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hwbench.timing.readings import Reading, Subject, Timer, TimerUnavailable, WrongClock

_SLOW_S = 1.0
_TRIES = 3


class Batches:
    def __init__(self, timer: Timer, clock: Callable[[], float]) -> None:
        self.timer, self._clock = timer, clock
        self.last_busy = -math.inf
        """When the last call ended. The device idles while a profiler writes its trace."""
        self._overheads_s: list[float] = []
        """The two least so far."""
        self._has_worked = False
        self._given_up: str | None = None

    @property
    def is_slow(self) -> bool:
        """Any profiler may be slow the first time, or on a busy host. Some always are."""
        return len(self._overheads_s) > 1 and self.may_be_slow

    @property
    def may_be_slow(self) -> bool:
        return min(self._overheads_s, default=0.0) >= _SLOW_S

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        """A profiler now and then drops a record, which is no reason to give it up."""
        if self._given_up:
            raise TimerUnavailable(self._given_up)
        tries = 0
        while True:
            try:
                return self._once(calls)
            except WrongClock as error:
                self._given_up = str(error)
                raise
            except TimerUnavailable as error:
                tries += 1
                if tries < _TRIES - self.is_slow:
                    continue
                if self.is_slow and not self._has_worked:
                    self._given_up = str(error)
                raise

    def _once(self, calls: Sequence[Subject]) -> list[Reading]:
        stamps: list[float] = []

        def prepare() -> None:
            stamps.append(self._clock())
            calls[0].prepare()

        def finish(returned: Any) -> None:
            calls[-1].finish(returned)
            stamps.append(self._clock())

        stamped = [replace(calls[0], prepare=prepare), *calls[1:]]
        stamped[-1] = replace(stamped[-1], finish=finish)
        started = self._clock()
        try:
            readings = self.timer.measure(stamped)
        except TimerUnavailable:
            self._note(started, stamps)
            raise
        self._note(started, stamps)
        self._has_worked = True
        return readings

    def _note(self, started: float, stamps: Sequence[float]) -> None:
        overhead_s = self._clock() - started
        if stamps:
            overhead_s, self.last_busy = overhead_s - (stamps[-1] - stamps[0]), stamps[-1]
        self._overheads_s = sorted([*self._overheads_s, overhead_s])[:2]
