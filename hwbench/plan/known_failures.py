"""Reads known-failures files, and marks the results that they name. See docs/known-failures.md.

Marking follows the verdict, in the parent, and changes no status: a known failure has still failed.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from hwbench.core.errors import UsageError
from hwbench.core.op import Op
from hwbench.core.parameters import read_choice
from hwbench.core.text import storable
from hwbench.formats.yaml_file import (
    PlacedError,
    Scalar,
    Text,
    YamlMap,
    YamlModel,
    at,
    listing,
    read_by,
    read_yaml,
)
from hwbench.plan.case_patterns import CasePattern, fits
from hwbench.plan.catalogue import Catalogue
from hwbench.plugins.registry import registry
from hwbench.results.case_ids import spelled_out
from hwbench.results.records import BAD_STATUSES, DeviceInfo, KnownEntry, Report, Result

VERSION = 1
_SEVERAL = listing(range(1, 10_001))
_Names = Annotated[list[Text], _SEVERAL, Field(default_factory=list)]
_Mode = Annotated[str, read_by(partial(read_choice, "mode", choices=("device", "sim")))]
_Status = Annotated[str, read_by(partial(read_choice, "status", choices=BAD_STATUSES))]


class _KnownFailure(YamlModel):
    case: Annotated[list[Text], _SEVERAL]
    reason: Text
    kernel: _Names
    backend: _Names
    device: _Names
    mode: _Mode | None = None
    status: Annotated[list[_Status], _SEVERAL] = Field(default_factory=lambda: [*BAD_STATUSES])


class _KnownFailuresFile(YamlModel):
    version: Text | None = None
    # The key stands alone once the last entry has been deleted.
    known_failures: Annotated[list[_KnownFailure], BeforeValidator(lambda given: given or [])]

    @classmethod
    def check_version(cls, given: YamlMap) -> None:
        if (version := given[Scalar("version")]) != str(VERSION):
            raise PlacedError(version, f"this hwbench reads known failures of version {VERSION}")


@dataclass(frozen=True)
class _Excuse:
    """One pattern of an entry."""

    written: Scalar
    pattern: CasePattern
    entry: _KnownFailure
    folder: Path

    @property
    def reason(self) -> str:
        return storable(" ".join(self.entry.reason.split()))

    def is_for_kernel(self, kernel: str) -> bool:
        """By its name in the table, its function's name, or its path from the file's folder."""
        return not self.entry.kernel or any(
            fits(name, kernel)
            or fits(name, kernel.rpartition(":")[2])
            or fits(os.path.normpath(self.folder / name), os.path.realpath(kernel))
            for name in self.entry.kernel
        )

    def is_for_device(self, device: DeviceInfo) -> bool:
        entry = self.entry
        return entry.mode in (None, device.mode) and all(
            not names or any(fits(name.lower(), found.lower()) for name in names)
            for names, found in ((entry.backend, device.backend), (entry.device, device.device))
        )

    def excuses(self, result: Result) -> bool:
        return result.status in self.entry.status and not result.killed


class KnownFailures:
    def __init__(self, files: Sequence[str] = (), catalogue: Catalogue | None = None) -> None:
        self.files, self._catalogue = list(files), catalogue or Catalogue()
        distinct = {os.path.realpath(path): path for path in map(os.path.expanduser, files)}
        self._rules = [rule for path in distinct.values() for rule in _read(Path(path))]

    def require_valid(self, planned: Iterable[tuple[str, str]]) -> None:
        """Against the ops of these cases and kernels. The files may well be for other ops too."""
        by_op = {(case.partition("[")[0], kernel): case for case, kernel in planned}
        for (name, kernel), case in by_op.items():
            for rule in self._rules:
                is_meant = rule.pattern.op == name and rule.is_for_kernel(kernel)
                if is_meant and (op := self._op_of(case)):
                    with at(rule.written):
                        rule.pattern.require_valid(op)

    def mark(self, result: Result, device: DeviceInfo, kernel: str | None = None) -> None:
        """`kernel` is a fuller name than the result has."""
        excusing = (rule for rule in self._rules if rule.excuses(result))
        rule = next(iter(self._matching(excusing, result, device, kernel)), None)
        result.known_failure = rule.reason if rule else None

    def apply(self, report: Report, kernel: str | None = None) -> None:
        """Mark every result afresh, and say what each entry met."""
        entries = {
            id(rule): KnownEntry(
                place=storable(rule.written.place), case=rule.pattern.text, reason=rule.reason
            )
            for rule in self._rules
        }
        for result in report.results:
            device = report.device_of(result)
            self.mark(result, device, kernel)
            for rule in self._matching(self._rules, result, device, kernel):
                entry = entries[id(rule)]
                entry.matched += 1
                entry.excused += rule.excuses(result)
                entry.passed += result.status == "passed"
                entry.uncompiled += result.passed_uncompiled
                if result.shows_something:
                    entry.passing.append(f"{result.kernel} on {result.case}")
        report.known_failures = list(entries.values())

    def _matching(
        self, rules: Iterable[_Excuse], result: Result, device: DeviceInfo, kernel: str | None
    ) -> list[_Excuse]:
        if not (of_op := [rule for rule in rules if fits(rule.pattern.op, result.op)]):
            return []
        op = self._op_of(result.case)
        return [
            rule
            for rule in of_op
            if rule.pattern.matches(result.case, op.defaults if op else {})
            and rule.is_for_device(device)
            and rule.is_for_kernel(kernel or result.kernel)
        ]

    def _op_of(self, case: str) -> Op | None:
        """Stored results may be of an op that is not here, or of a user's with a plugin's name."""
        name = case.partition("[")[0]
        op = self._catalogue.own.get(name) or registry().ops.get(name)
        return op if op and spelled_out(case).keys() <= op.defaults.keys() else None


def _read(path: Path) -> list[_Excuse]:
    if not path.name:
        raise UsageError("name the known-failures file, such as known-failures.yaml")
    rules = []
    for entry in read_yaml(path, _KnownFailuresFile, "known-failures file").known_failures:
        for text in entry.case:
            with at(text):
                rules.append(_Excuse(text, CasePattern(text), entry, path.parent.resolve()))
    return rules
