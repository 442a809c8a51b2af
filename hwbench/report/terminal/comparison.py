"""A comparison, in the terminal."""

import math
from collections import Counter
from collections.abc import Sequence

from hwbench.compare.changes import CONFIDENCE, Drift
from hwbench.compare.outcome import Comparison, Timed
from hwbench.core.text import visible
from hwbench.report.terminal.layout import case_table, wrapped
from hwbench.report.terminal.output import line
from hwbench.report.text import figure, status
from hwbench.results.records import Result

_STYLES = {"slower": "bold red", "faster": "green", "inconclusive": "yellow", "same": ""}


def show_comparison(comparison: Comparison) -> None:
    matching = comparison.matching
    sides = (matching.old, matching.new)
    for role, side in zip(("old", "new"), sides, strict=True):
        devices = (side.report.device_of(result) for result in side.results)
        models = dict.fromkeys(d.device + " (simulated)" * d.simulated for d in devices)
        wrapped(f"{role}: {side.name}; {', '.join(models)}", "bold")
    for warning in comparison.warnings:
        wrapped(f"warning: {warning}", "yellow")
    several = any(len({result.device for result in side.results}) > 1 for side in sides)

    def named(result: Result) -> str:
        return f"{result.kernel} on {result.case}" + f", {result.device}" * several

    if comparison.timed:
        _times(comparison, several)
    changed = [
        f"{named(new)}: {status(old)} → {status(new)}" + f": {new.reason}" * bool(new.reason)
        for old, new in comparison.changed
    ]
    _section("Changed status", changed)
    _section("Vanished", [f"{named(old)}: was {status(old)}" for old in matching.vanished])
    _section("Added", [f"{named(new)}: {status(new)}" for new in matching.added])
    line("")
    line(_summary(comparison), "bold")
    if comparison.gap:
        wrapped(f"not a pass: {comparison.gap}", "bold yellow")


def _times(comparison: Comparison, several: bool) -> None:
    headers = ["case", "kernel", "verdict", "old µs", "new µs", "change", "interval"]
    rows = [(_cells(timed), _STYLES[timed.change.verdict]) for timed in comparison.timed]
    devices = [timed.new.device for timed in comparison.timed] if several else None
    case_table(headers, rows, devices)
    line("")
    wrapped(
        f"The intervals hold together with {CONFIDENCE:.0%} confidence. A verdict needs all of one "
        f"beyond, or within, {comparison.threshold_percent:g}%. "
        + " ".join(map(_allowance, comparison.drifts)),
        "dim",
    )


def _cells(timed: Timed) -> list[str]:
    old, new, change = timed.old.timing, timed.new.timing, timed.change
    assert old and new
    interval = " to ".join(map(_percent, change.interval)) if change.interval else "too few samples"
    times = [figure(old.median_us), figure(new.median_us)]
    return [
        timed.new.case,
        timed.new.kernel,
        change.verdict,
        *times,
        _percent(change.ratio),
        interval,
    ]


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"{ratio:.3g}×"


def _allowance(drift: Drift) -> str:
    source = "judged from these results" if drift.measured else "assumed, for so few results"
    shift = f", and the baseline kernels' move of {_percent(math.exp(drift.shift))}"
    return f"They allow for a drift of {drift.scatter:.1%} ({source}){shift * bool(drift.shift)}."


def _section(title: str, entries: Sequence[str]) -> None:
    if entries:
        line("")
        line(title, "bold")
        for entry in entries:
            line(f"  {visible(entry)}")


def _summary(comparison: Comparison) -> str:
    verdicts = Counter[str](timed.change.verdict for timed in comparison.timed)
    times = ", ".join(f"{verdicts[name]} {name}" for name in _STYLES)
    counts = {
        "newly failing": len(comparison.new_failures),
        "no longer checked": len(comparison.lost_passes),
        "still failing": comparison.old_failures,
        "known to fail": comparison.known_failures,
        "changed status": len(comparison.changed),
        "vanished": len(comparison.matching.vanished),
        "added": len(comparison.matching.added),
    }
    statuses = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"{times if verdicts else 'no times were compared'}; {statuses or 'no status changed'}"
