"""What the user named: ops, cases, suites, kernels and files of weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hwbench.core.case import Case
from hwbench.core.errors import UsageError, unknown
from hwbench.core.suites import SUITES, suite_cases
from hwbench.plan.cases import parse_case
from hwbench.plan.suite_file import PlannedCase, read_suite
from hwbench.plugins.registry import registry

Names = str | Sequence[str]


class Selection:
    """What the user named. Creating it checks every name that needs no device."""

    def __init__(
        self,
        ops: Names = (),
        cases: Names = (),
        suites: Names = (),
        kernels: Names = (),
        gguf: Names = (),
        paired: bool = False,
    ) -> None:
        self.named_ops = [registry().op(name).name for name in _listed(ops)]
        self.cases = [parse_case(text) for text in _listed(cases)]
        self.suites = _listed(suites)
        self.kernels = _listed(kernels)
        if paired and len(self.kernels) != 2:
            raise UsageError("--bitwise compares two different kernels: give --kernel twice")
        for case in self.cases:
            if self.named_ops and case.op not in self.named_ops:
                raise UsageError(f"{case.id} is not a case of --op {' or '.join(self.named_ops)}")
        self._from_files: list[PlannedCase] = []
        for suite in self.suites:
            if suite.lower().endswith((".yaml", ".yml")):
                self._from_files += read_suite(Path(suite).expanduser())
            elif suite not in SUITES:
                raise unknown("suite", suite, [*SUITES, "FILE.yaml"])
        self.gguf = _listed(gguf)
        self.notes: list[str] = []
        """What the GGUF files hold that cannot be checked."""
        if self.gguf:
            self._add_weights()

        self.chosen_ops = list(dict.fromkeys(self.named_ops or [case.op for case in self.cases]))
        """The ops that the user asked for by name, and which therefore must be checked."""
        in_files = [] if self.named_ops else [request.case.op for request in self._from_files]
        self.ops = list(dict.fromkeys(self.chosen_ops + in_files))
        if not self.ops or (not self.chosen_ops and set(self.suites) & set(SUITES)):
            self.ops = list(registry().ops)

    def _add_weights(self) -> None:
        from hwbench.plan.gguf_cases import cases_in

        able = {name: op for name, op in registry().ops.items() if op.from_gguf}
        ops = [op for name, op in able.items() if name in (self.named_ops or able)]
        if not ops:
            raise UsageError(f"--gguf is for these ops only: {', '.join(able) or 'none'}")
        # One file of a split model may well hold nothing to check.
        found = [cases_in(file, ops) for file in self.gguf]
        self.notes += [note for _, notes in found for note in notes]
        if not (requests := [PlannedCase(case) for cases, _ in found for case in cases]):
            raise UsageError("; ".join(self.notes))
        self._from_files += requests

    def requests(self, op: str, default_suites: Sequence[str]) -> Iterator[PlannedCase]:
        named = [PlannedCase(case, named=True) for case in self.cases if case.op == op]
        yield from named
        from_files = [request for request in self._from_files if request.case.op == op]
        yield from from_files
        for suite in self.suites or (() if named or from_files else default_suites):
            for case in suite_cases(registry().op(op), suite):
                yield PlannedCase(case, may_time=suite != "edge")

    def cases_of(self, op: str, default_suites: Sequence[str]) -> list[Case]:
        return list(dict.fromkeys(request.case for request in self.requests(op, default_suites)))


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    listed: list[Any] = list(names) if isinstance(names, list | tuple) else [names]
    listed = [str(name) if isinstance(name, Path) else name for name in listed]
    if not all(isinstance(name, str) for name in listed):
        raise UsageError("names must be strings: to check a function itself, use hwbench.check")
    return list(dict.fromkeys(listed))
