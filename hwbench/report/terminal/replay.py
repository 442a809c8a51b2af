"""What a replay found, in the terminal."""

from hwbench.capture.outcome import Outcome
from hwbench.report import text
from hwbench.report.terminal.layout import wrapped
from hwbench.report.terminal.output import line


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
