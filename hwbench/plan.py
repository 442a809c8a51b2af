"""Turns a selection into the cases to run, each with its kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hwbench.backend import Backend
from hwbench.case import Case
from hwbench.errors import UsageError, unknown
from hwbench.kernels import is_user_kernel
from hwbench.plugins import registry
from hwbench.settings import Settings, Tolerance
from hwbench.suite_file import Request, read_suite
from hwbench.suites import SUITES, suite_cases

Names = str | Sequence[str]
# Which of the candidate ops a user's kernel is for; the flag says that the user chose them.
OpsImplemented = Callable[[str, Sequence[str], bool], list[str]]


class Selection:
    """What the user named. Creating it checks every name that needs no device."""

    def __init__(
        self,
        ops: Names = (),
        cases: Names = (),
        suites: Names = (),
        kernels: Names = (),
        gguf: Names = (),
    ) -> None:
        self.named_ops = [registry().op(name).name for name in _listed(ops)]
        self.cases = [registry().case(text) for text in _listed(cases)]
        self.suites = _listed(suites)
        self.kernels = _listed(kernels)
        for case in self.cases:
            if self.named_ops and case.op not in self.named_ops:
                raise UsageError(f"{case.id} is not a case of --op {' or '.join(self.named_ops)}")
        self._from_files: list[Request] = []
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
        from hwbench.real_weights import cases_in

        able = {name: op for name, op in registry().ops.items() if op.from_gguf}
        ops = [op for name, op in able.items() if name in (self.named_ops or able)]
        if not ops:
            raise UsageError(f"--gguf is for these ops only: {', '.join(able) or 'none'}")
        # One file of a split model may well hold nothing to check.
        found = [cases_in(file, ops) for file in self.gguf]
        self.notes += [note for _, notes in found for note in notes]
        if not (requests := [Request(case) for cases, _ in found for case in cases]):
            raise UsageError("; ".join(self.notes))
        self._from_files += requests

    def requests(self, op: str, default_suites: Sequence[str]) -> Iterator[Request]:
        named = [Request(case) for case in self.cases if case.op == op]
        yield from named
        from_files = [request for request in self._from_files if request.case.op == op]
        yield from from_files
        for suite in self.suites or (() if named or from_files else default_suites):
            for case in suite_cases(registry().op(op), suite):
                yield Request(case, may_time=suite != "edge")

    def cases_of(self, op: str, default_suites: Sequence[str]) -> list[Case]:
        return list(dict.fromkeys(request.case for request in self.requests(op, default_suites)))


@dataclass
class Step:
    case: Case
    kernels: list[str]
    timed: bool
    baseline: str | None = None
    tolerance: Tolerance | None = None


def plan(
    selection: Selection, settings: Settings, backend: Backend, ops_implemented: OpsImplemented
) -> list[Step]:
    offered = registry().kernels(backend)

    @cache
    def ops_of(kernel: str, candidates: tuple[str, ...], chosen: bool) -> list[str]:
        if is_user_kernel(kernel):
            return ops_implemented(kernel, candidates, chosen)
        relevant = [found for found in offered if found.op in candidates]
        if ops := [found.op for found in relevant if found.name == kernel]:
            return ops
        valid = [*dict.fromkeys(found.name for found in relevant), "FILE.py:FUNCTION"]
        raise unknown(f"{backend.name} kernel", kernel, valid)

    def kernels_of(request: Request) -> list[str]:
        op = request.case.op
        if selection.kernels:
            where = (tuple(selection.ops), bool(selection.chosen_ops))
            return [name for name in selection.kernels if op in ops_of(name, *where)]
        for name, place in request.kernels:
            try:
                ops_of(name, (op,), True)
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from None
        return [name for name, _ in request.kernels] or [
            kernel.name
            for kernel in offered
            if kernel.op == op
            and kernel.by_default
            and (kernel.simulated or not settings.simulated)
        ]

    suites = _default_suites(selection, settings, backend)
    baselines = {kernel.op: kernel.name for kernel in offered if kernel.baseline}
    steps: dict[tuple[Case, Tolerance | None], Step] = {}
    for op in selection.ops:
        for request in selection.requests(op, suites):
            kernels = kernels_of(request)
            if len(kernels) < (2 if settings.bitwise else 1):
                if op in selection.chosen_ops:
                    which = "both kernels" if settings.bitwise else "a kernel"
                    raise UsageError(f"{op} is selected, but does not have {which} in this run")
                continue
            tolerance = settings.tolerance or request.tolerance
            step = steps.setdefault(
                (request.case, tolerance),
                Step(request.case, [], False, baselines.get(op), tolerance),
            )
            step.kernels = list(dict.fromkeys(step.kernels + kernels))
            step.timed |= request.may_time and settings.timed
    if not steps:
        raise UsageError("nothing was checked: the selection holds no case with a kernel")
    if settings.test == "performance" and not any(step.timed for step in steps.values()):
        raise UsageError("edge cases are not timed: name one with --case, or use --test precision")
    return list(steps.values())


def _default_suites(selection: Selection, settings: Settings, backend: Backend) -> list[str]:
    if any(map(is_user_kernel, selection.kernels)) and settings.test != "performance":
        return ["smoke", "edge"]
    return ["smoke", "models"] if backend.accelerator and not settings.simulated else ["smoke"]


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    listed: list[Any] = list(names) if isinstance(names, list | tuple) else [names]
    listed = [str(name) if isinstance(name, Path) else name for name in listed]
    if not all(isinstance(name, str) for name in listed):
        raise UsageError("names must be strings: to check a function itself, use hwbench.check")
    return list(dict.fromkeys(listed))
