"""What ran on the device in one call, as a result stores it."""

from collections.abc import Sequence

from hwbench.results.records import TimedLaunch
from hwbench.timing.readings import Event

# Eager code can launch thousands of kernels, and C++ templates give them long names.
_MOST_LAUNCHES = 200
_LONGEST_NAME = 300


def launches_of(events: Sequence[Event]) -> list[TimedLaunch]:
    """The events are in order of their starts."""
    listed, rest = list(events[:_MOST_LAUNCHES]), events[_MOST_LAUNCHES:]
    if rest:
        first, together = rest[0][1], sum(end - start for _, start, end in rest)
        listed.append((f"{len(rest):,} later launches", first, first + together))
    return [
        TimedLaunch(
            name=name[:_LONGEST_NAME],
            start_us=(start - events[0][1]) / 1000,
            duration_us=(end - start) / 1000,
        )
        for name, start, end in listed
    ]
