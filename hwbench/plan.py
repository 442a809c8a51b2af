"""Turns a selection into the cases to run, each with its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hwbench.backend import Backend
from hwbench.case import Case, parse_case
from hwbench.errors import UsageError, unknown
from hwbench.kernels import is_user_kernel
from hwbench.plugins import registry
from hwbench.settings import Settings
from hwbench.suites import SUITES, suite_cases

Names = str | Sequence[str]


class Selection:
    """What the user named. Creating it checks every name that needs no device."""

    def __init__(
        self, ops: Names = (), cases: Names = (), suites: Names = (), kernels: Names = ()
    ) -> None:
        named_ops = [registry().op(name).name for name in _listed(ops)]
        self.cases = [parse_case(text, registry().ops) for text in _listed(cases)]
        self.suites = _listed(suites)
        self.kernels = _listed(kernels)
        for suite in self.suites:
            if suite not in SUITES:
                raise unknown("suite", suite, SUITES)
        for case in self.cases:
            if named_ops and case.op not in named_ops:
                raise UsageError(f"{case.id} is not a case of --op {' or '.join(named_ops)}")
        chosen = list(dict.fromkeys(named_ops or [case.op for case in self.cases]))
        self.ops_are_chosen = bool(chosen)
        self.ops = chosen or list(registry().ops)

    def cases_of(self, op: str, default_suites: Sequence[str]) -> dict[Case, bool]:
        """The op's selected cases, each with whether it may be timed."""
        found = {case: True for case in self.cases if case.op == op}
        for suite in self.suites or (() if found else default_suites):
            for case in suite_cases(registry().op(op), suite):
                found[case] = found.get(case, False) or suite != "edge"
        return found


@dataclass(frozen=True)
class Step:
    case: Case
    kernels: list[str]
    timed: bool
    baseline: str | None


def plan(
    selection: Selection,
    settings: Settings,
    backend: Backend,
    ops_implemented: Callable[[str], list[str]],
) -> list[Step]:
    offered = registry().kernels(backend)
    kernels: dict[str, list[str]] = {op: [] for op in selection.ops}
    for name in selection.kernels:
        if is_user_kernel(name):
            ops = ops_implemented(name)
        else:
            ops = [kernel.op for kernel in offered if kernel.name == name and kernel.op in kernels]
        if not ops:
            valid = dict.fromkeys(kernel.name for kernel in offered if kernel.op in kernels)
            raise unknown(f"{backend.name} kernel", name, [*valid, "FILE.py:FUNCTION"])
        for op in ops:
            kernels[op].append(name)
    for kernel in () if selection.kernels else offered:
        runnable = kernel.simulated or not settings.simulated
        if kernel.op in kernels and kernel.by_default and runnable:
            kernels[kernel.op].append(kernel.name)

    suites = _default_suites(selection, settings, backend)
    baselines = {kernel.op: kernel.name for kernel in offered if kernel.baseline}
    steps = []
    for op, names in kernels.items():
        if len(names) < (2 if settings.bitwise else 1):
            if selection.ops_are_chosen:
                which = "both kernels" if settings.bitwise else "a kernel"
                raise UsageError(f"{op} is selected, but does not have {which} in this run")
            continue
        for case, may_time in selection.cases_of(op, suites).items():
            steps.append(Step(case, names, may_time and settings.timed, baselines.get(op)))
    if not steps:
        raise UsageError("nothing was checked: the selection holds no case with a kernel")
    if settings.test == "performance" and not any(step.timed for step in steps):
        raise UsageError("edge cases are not timed: name one with --case, or use --test precision")
    return steps


def _default_suites(selection: Selection, settings: Settings, backend: Backend) -> list[str]:
    if any(map(is_user_kernel, selection.kernels)) and settings.test != "performance":
        return ["smoke", "edge"]
    return ["smoke", "models"] if backend.accelerator and not settings.simulated else ["smoke"]


def _listed(names: Names) -> list[str]:
    listed: list[Any] = [names] if isinstance(names, str) or callable(names) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise UsageError("names must be strings: to check a function itself, use hwbench.check")
    return list(dict.fromkeys(listed))
