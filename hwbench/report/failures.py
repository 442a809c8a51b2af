"""Bad results in groups that have one cause, so that each is explained once."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from hwbench.report import text
from hwbench.report.overview import grouped
from hwbench.results.records import Result

_OTHERS_NAMED = 3


@dataclass(frozen=True)
class FailureGroup:
    """Of one kernel on one op."""

    results: list[Result]

    @property
    def cause(self) -> str | None:
        """None for the results whose cause is not known, which may differ."""
        return _cause(self.results[0])

    def others(self) -> str:
        """A sentence on all but the first."""
        cases = [result.case for result in self.results[1:]]
        named = ", ".join(cases[:_OTHERS_NAMED]) + text.more(len(cases[_OTHERS_NAMED:]))
        return f"The same cause fails {len(cases)} more: {named}." if cases else ""


def failure_groups(results: Iterable[Result]) -> list[FailureGroup]:
    bad = (result for result in results if result.fails_the_run)
    return [FailureGroup(alike) for alike in grouped(bad, _likeness).values()]


def _likeness(result: Result) -> Hashable:
    found = result.diagnosis
    return result.op, result.kernel, _cause(result), found and found.traceback


def _cause(result: Result) -> str | None:
    if not (found := result.diagnosis):
        return None
    return found.cause or ("an error is raised in one place" if found.traceback else None)
