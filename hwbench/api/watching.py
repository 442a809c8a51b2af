"""What hwbench did during one pytest test, so that the plugin can say so in the test's report."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hwbench.core.device import Observation

if TYPE_CHECKING:
    from hwbench.results.records import KnownEntry, Report


@dataclass
class Watch:
    known_failures_files: Sequence[str] = ()
    devices: dict[tuple[str, str, str], None] = field(default_factory=dict)
    """The backend, mode and name of each."""
    arithmetic: dict[str, str] = field(default_factory=dict)
    """By a device's name, what was declared of it that widens the bounds."""
    error_ratios: list[float] = field(default_factory=list)
    compiler_checked: bool | None = None
    """Whether the chip's compiler saw every simulated pass. None if there was none."""
    unchecked: dict[str, None] = field(default_factory=dict)
    known_failures: dict[str, None] = field(default_factory=dict)
    entries: list[KnownEntry] = field(default_factory=list)

    def add_simulated_pass(self, checked: bool, causes: Sequence[str]) -> None:
        self.compiler_checked = checked and self.compiler_checked is not False
        self.unchecked.update(dict.fromkeys(causes))


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def files_given_to_pytest() -> Sequence[str]:
    watch = WATCH.get()
    return watch.known_failures_files if watch else ()


def note_report(report: Report) -> None:
    if not (watch := WATCH.get()):
        return
    where = report.environment
    watch.devices[where.backend, where.mode, where.device] = None
    if where.arithmetic:
        watch.arithmetic[where.device] = where.arithmetic
    watch.entries += report.known_failures
    for result in report.results:
        if result.error_ratio is not None:
            watch.error_ratios.append(result.error_ratio)
        if result.known_failure:
            watch.known_failures[result.known_failure] = None
        if result.status == "passed" and result.compiler_checked is not None:
            watch.add_simulated_pass(result.compiler_checked, result.unchecked)


def note_call(seen: Observation | None) -> None:
    """Of a kernel that a test called through `backend.ops`."""
    if seen and seen.launches and (watch := WATCH.get()):
        watch.add_simulated_pass(bool(seen.builds) and not seen.unchecked, seen.unchecked)
