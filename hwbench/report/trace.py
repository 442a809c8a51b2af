"""A trace in Chrome's JSON format, which Perfetto opens: the median call of each timed result.

The calls stand one after another, and not at the times when they were made.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from hwbench.report.overview import Overview, grouped
from hwbench.results.records import Result, TimedLaunch

_GAP_US = 5.0
_CALLS = 1


def render(overview: Overview) -> str:
    by_device = grouped(overview.results, lambda result: result.device)
    events = [
        {"pid": number, **event}
        for number, (label, results) in enumerate(by_device.items(), 1)
        for event in _device_events(f"{label}: {overview.devices[label].device}", results)
    ]
    return json.dumps({"creator": "hwbench", "displayTimeUnit": "ns", "traceEvents": events})


def _device_events(name: str, results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    now_us, tracks = 0.0, {_CALLS: "calls"}
    for result in results:
        call = {"name": f"{result.kernel} on {result.case}", "tid": _CALLS, "ts": now_us}
        if not (timing := result.timing):
            said = {"status": result.status, "reason": result.reason, "notes": result.notes}
            yield {**call, "ph": "i", "s": "t", "args": said}
            now_us += _GAP_US
            continue
        length_us = max([timing.median_us, *(x.start_us + x.duration_us for x in timing.launches)])
        figures = timing.model_dump(exclude={"samples_us", "launches"}, exclude_defaults=True)
        yield {**call, "ph": "X", "dur": length_us, "args": figures}
        for row, launch in _in_rows(timing.launches):
            tracks[_CALLS + 1 + row] = "overlapping launches" if row else "launches"
            yield {
                "name": launch.short_name,
                "ph": "X",
                "tid": _CALLS + 1 + row,
                "ts": round(now_us + launch.start_us, 3),
                "dur": launch.duration_us,
                "args": {"function": launch.name},
            }
        now_us = round(now_us + length_us + _GAP_US)
    yield {"ph": "M", "name": "process_name", "args": {"name": name}}
    for track, title in tracks.items():
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": title}}


def _in_rows(launches: Sequence[TimedLaunch]) -> Iterator[tuple[int, TimedLaunch]]:
    """Perfetto drops a slice that partly overlaps another on its track."""
    ends: dict[int, float] = {}
    for launch in launches:
        row = next((row for row, end in ends.items() if end <= launch.start_us), len(ends))
        ends[row] = round(launch.start_us + launch.duration_us, 3)
        yield row, launch
