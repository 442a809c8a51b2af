"""Puts what hwbench did in a test into pytest's reports: the JUnit file and the terminal."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from hwbench.api.watching import WATCH, Watch


class PytestReports:
    """A pytest plugin. Its facts travel as an attribute of a report, which xdist passes on."""

    def __init__(self) -> None:
        self._entries_sent: set[tuple[str, str]] = set()
        self._entries: list[dict[str, Any]] = []
        self._arithmetic: dict[str, str] = {}
        self._not_compiled: list[list[str]] = []
        """For each test that passed unseen by the chip's compiler, the causes."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        # Only now, so that the test's later assertions have had their say.
        if (watch := WATCH.get()) and watch.known_failures:
            pytest.xfail(f"known failure: {'; '.join(watch.known_failures)}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.when != "call" or not (watch := WATCH.get()):
            return (yield)
        item.user_properties += _properties(watch)
        report = yield
        if watch.compiler_checked is False:
            vars(report)["hwbench_unchecked"] = list(watch.unchecked)
        if watch.arithmetic:
            vars(report)["hwbench_arithmetic"] = watch.arithmetic
        if entries := list(self._news(watch)):
            vars(report)["hwbench_entries"] = entries
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._entries += getattr(report, "hwbench_entries", ())
        self._arithmetic |= getattr(report, "hwbench_arithmetic", {})
        if _passed_unseen(report):
            self._not_compiled.append(vars(report)["hwbench_unchecked"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[Any, ...] | None:
        if _passed_unseen(report):
            return "passed", "u", ("PASSED (not compiled)", {"yellow": True})
        return None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (self._entries or self._arithmetic or self._not_compiled):
            return
        from hwbench.core.text import visible
        from hwbench.report.known import added_up, outdated
        from hwbench.report.text import declared_arithmetic
        from hwbench.results.records import KnownEntry

        said = [declared_arithmetic(*pair) for pair in self._arithmetic.items()]
        said += outdated(added_up(map(KnownEntry.model_validate, self._entries)))
        if count := len(self._not_compiled):
            causes = dict.fromkeys(cause for causes in self._not_compiled for cause in causes)
            said.append(
                f"{count} of the passes (u) {'was' if count == 1 else 'were'} simulated, and not "
                "compiler-checked" + f": {'; '.join(causes)}" * bool(causes)
            )
        if said:
            terminalreporter.section("hwbench", yellow=True)
        for sentence in said:
            terminalreporter.line(visible(sentence), yellow=True)

    def _news(self, watch: Watch) -> Iterator[dict[str, Any]]:
        """An entry that a test did not meet is sent once, and not with each of thousands."""
        for entry in watch.entries:
            if entry.matched or (entry.place, entry.case) not in self._entries_sent:
                self._entries_sent.add((entry.place, entry.case))
                yield entry.model_dump()


def _passed_unseen(report: pytest.TestReport) -> bool:
    return (
        hasattr(report, "hwbench_unchecked") and report.passed and not hasattr(report, "wasxfail")
    )


def _properties(watch: Watch) -> Iterator[tuple[str, object]]:
    for name, values in zip(
        ("backend", "mode", "device"), zip(*watch.devices, strict=True), strict=False
    ):
        yield name, ", ".join(dict.fromkeys(values))
    if watch.arithmetic:
        yield "arithmetic", "; ".join(watch.arithmetic.values())
    if watch.error_ratios:
        yield "error_ratio", float(max(watch.error_ratios))
    if watch.compiler_checked is not None:
        yield "compiler_checked", str(watch.compiler_checked).lower()
