"""Turns a selection into the cases to run, each with its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from hwbench.core.backend import Backend, is_user_kernel
from hwbench.core.case import Case
from hwbench.core.errors import UsageError, unknown
from hwbench.core.settings import Settings, Tolerance
from hwbench.plan.selection import Selection
from hwbench.plan.suite_file import PlannedCase
from hwbench.plugins.registry import registry

# Which of the candidate ops a user's kernel is for; the flag says that the user chose them.
OpsImplemented = Callable[[str, Sequence[str], bool], list[str]]


@dataclass
class Step:
    case: Case
    kernels: list[str]
    timed: bool
    baseline: str | None = None
    tolerance: Tolerance | None = None
    named: bool = False
    """Whether the user named this very case."""
    named_kernels: frozenset[str] = frozenset()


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

    def kernels_of(request: PlannedCase) -> list[str]:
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
                # A suite's case that the backend has no kernel for stays, to be reported.
                if selection.kernels or not request.named:
                    continue
            tolerance = settings.tolerance or request.tolerance
            step = steps.setdefault(
                (request.case, tolerance),
                Step(request.case, [], False, baselines.get(op), tolerance),
            )
            step.kernels = list(dict.fromkeys(step.kernels + kernels))
            step.timed |= request.may_time and settings.timed
            step.named |= request.named
            if selection.kernels or request.kernels:
                step.named_kernels |= set(kernels)
    if not any(step.kernels for step in steps.values()):
        raise UsageError("nothing was checked: the selection holds no case with a kernel")
    if settings.test == "performance" and not any(step.timed for step in steps.values()):
        raise UsageError("edge cases are not timed: name one with --case, or use --test precision")
    return list(steps.values())


def _default_suites(selection: Selection, settings: Settings, backend: Backend) -> list[str]:
    if any(map(is_user_kernel, selection.kernels)) and settings.test != "performance":
        return ["smoke", "edge"]
    return ["smoke", "models"] if backend.accelerator and not settings.simulated else ["smoke"]
