"""What a replay found, and how it is printed."""

from dataclasses import dataclass, field

from hwbench.reports import text
from hwbench.results import BAD_STATUSES, Result
from hwbench.terminal.layout import wrapped
from hwbench.terminal.output import line


@dataclass(frozen=True)
class Difference:
    """One buffer against what was expected of it."""

    name: str
    compared: int
    """In bytes, like the next two."""
    differing: int = 0
    ignored: int = 0
    where: tuple[str, ...] = ()


@dataclass
class Outcome:
    result: Result
    differences: list[Difference] = field(default_factory=list)
    allowed: str = "bound"
    """What bytes that differ were held to."""

    @property
    def verdict(self) -> str:
        status = self.result.status
        if status != "passed":
            return {"failed": "DIFFERENT"}.get(status, status.upper())
        if any(found.differing for found in self.differences):
            return f"WITHIN {self.allowed.upper()}"
        return "IDENTICAL"

    @property
    def exit_status(self) -> int:
        return (
            0 if self.result.status == "passed" else 1 if self.result.status in BAD_STATUSES else 2
        )


def show(outcome: Outcome) -> None:
    result = outcome.result
    for found in outcome.differences:
        ignored = f" ({found.ignored:,} more are ignored)" if found.ignored else ""
        counted = f"{found.differing:,} of {found.compared:,} bytes differ{ignored}"
        line(f"{found.name}: {counted if found.compared else 'not compared'}")
        for place in found.where:
            wrapped(place, indent="  ")
    if result.reason:
        wrapped(result.reason)
    if result.diagnosis and result.diagnosis.traceback:
        for frame in result.diagnosis.traceback.splitlines():
            line(frame)
    if result.status == "passed" and outcome.verdict != "IDENTICAL":
        line(f"the error is {text.error_share(result.error_ratio)} of the {outcome.allowed}")
    line(outcome.verdict, f"bold {('green', 'red', 'yellow')[outcome.exit_status]}")
    if timing := result.timing:
        low, high = map(text.figure, timing.interval_us)
        line(
            f"time: {text.figure(timing.median_us)} µs ({low} to {high}), the median of "
            f"{len(timing.samples_us)} calls by {timing.timer}, {timing.cache} cache"
        )
    remarks = text.remarks(result) if result.status == "passed" else []
    for remark in remarks + text.compiler_remarks(result):
        wrapped(remark)
