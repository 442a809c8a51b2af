"""What a timer is given, and what it gives back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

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
    warning: str | None = None


class TimerUnavailable(Exception):
    """This timer does not work here, so the next one is tried."""


class WrongClock(TimerUnavailable):
    """Its readings cannot be true, and trying again will not help."""


class Timer(Protocol):
    @property
    def name(self) -> str: ...

    def measure(self, calls: Sequence[Subject]) -> list[Reading]:
        """Make the calls in order."""
