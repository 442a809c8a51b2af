"""Turns a selection into the cases to run, each with its kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from hwbench.core.backend import Backend, Kernel, is_user_kernel
from hwbench.core.case import Case
from hwbench.core.device import Device
from hwbench.core.errors import UsageError, unknown
from hwbench.core.hard_cases import cases_called
from hwbench.core.settings import Settings, Tolerance
from hwbench.plan.selection import Room, Selection
from hwbench.plan.suite_file import PlannedCase
from hwbench.plan.user_ops.op import BASELINE, UserOp
from hwbench.plan.user_ops.origins import Origin
from hwbench.plugins.registry import registry

# Which of the candidate ops a user's kernel is for; the flag says that the user chose them.
OpsImplemented = Callable[[str, Mapping[str, Origin | None], bool], list[str]]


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
    origin: Origin | None = None
    """Where the op is defined, unless a plugin offers it."""
    is_empty: bool = False
    cases_called: int = 1
    """How many cases a kernel meets in this one."""
    stated: bool = False
    scaled_from: str | None = None


def plan(
    selection: Selection,
    settings: Settings,
    backend: Backend,
    ops_implemented: OpsImplemented,
    room: Room = None,
) -> list[Step]:
    offered, origins = _offered(selection, backend), selection.catalogue.origins

    @cache
    def ops_of(kernel: str, candidates: tuple[str, ...], chosen: bool) -> list[str]:
        if is_user_kernel(kernel):
            return ops_implemented(kernel, {op: origins.get(op) for op in candidates}, chosen)
        relevant = [found for found in offered if found.op in candidates]
        if ops := [found.op for found in relevant if found.name == kernel]:
            return ops
        if elsewhere := sorted({found.op for found in offered if found.name == kernel}):
            raise UsageError(
                f"{backend.name} has no {kernel} kernel for {' or '.join(candidates)}, "
                f"only for {', '.join(elsewhere)}"
            )
        if not relevant:
            raise UsageError(
                f"{backend.name} has no kernel for {' or '.join(candidates)}: "
                "name one of your own as FILE.py:FUNCTION"
            )
        valid = [*dict.fromkeys(found.name for found in relevant), "FILE.py:FUNCTION"]
        raise unknown(f"{backend.name} kernel", kernel, valid)

    def kernels_of(request: PlannedCase) -> list[str]:
        op = request.case.op
        if solutions := selection.solutions.get(op):
            # Among many, one that does not load is a result. Alone, it is the user's slip.
            for name in solutions if len(selection.problem_set) == len(solutions) == 1 else ():
                ops_of(name, (op,), True)
            return solutions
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
        for request in selection.requests(op, suites, room):
            kernels = kernels_of(request)
            if len(kernels) < (2 if settings.bitwise else 1):
                if op in selection.chosen_ops:
                    raise _without_a_kernel(op, selection, settings, backend)
                # A suite's case that the backend has no kernel for stays, to be reported.
                if selection.kernels or not request.named:
                    continue
            tolerance = settings.tolerance or request.tolerance
            step = steps.setdefault(
                (request.case, tolerance),
                Step(request.case, [], False, baselines.get(op), tolerance, origin=origins.get(op)),
            )
            step.scaled_from = step.scaled_from or request.scaled_from
            step.kernels = list(dict.fromkeys(step.kernels + kernels))
            step.timed |= request.may_time and settings.timed
            definition = selection.catalogue.op(op)
            step.is_empty = definition.is_empty(step.case)
            step.cases_called = cases_called(definition, step.case)
            step.stated |= request.stated
            step.named |= request.named
            if selection.kernels or request.kernels:
                step.named_kernels |= set(kernels)
    if not any(step.kernels for step in steps.values()):
        why = next(iter(selection.gaps), "the selection holds no case with a kernel")
        raise UsageError(f"nothing was checked: {why}")
    if settings.test == "performance" and not any(step.timed for step in steps.values()):
        raise UsageError("edge cases are not timed: name one with --case, or use --test precision")
    selection.known.require_valid((s.case.id, k) for s in steps.values() for k in s.kernels)
    return list(steps.values())


def _without_a_kernel(
    op: str, selection: Selection, settings: Settings, backend: Backend
) -> UsageError:
    if selection.kernels or selection.problem_set:
        which = "both kernels" if settings.bitwise else "a kernel"
        return UsageError(f"{op} is selected, but does not have {which} in this run")
    which = "that it can simulate" if settings.simulated else "that runs by default"
    has_some = any(kernel.op == op for kernel in _offered(selection, backend))
    return UsageError(
        f"{backend.name} has no kernel for {op}{f' {which}' * has_some}: name one with --kernel"
    )


def _offered(selection: Selection, backend: Backend) -> list[Kernel]:
    """An op that is made from a function has that function as a kernel."""
    own = selection.catalogue.own
    offered = [kernel for kernel in registry().kernels(backend) if kernel.op not in own]
    has_one = {kernel.op for kernel in offered if kernel.name == BASELINE or kernel.baseline}
    for op in map(selection.catalogue.op, selection.ops):
        if isinstance(op, UserOp) and op.name not in has_one and BASELINE in backend.languages:
            load = partial(_load_baseline, op)
            offered.append(Kernel(op=op.name, name=BASELINE, load=load, baseline=True))
    return offered


def _load_baseline(op: UserOp, device: Device) -> Callable[..., object]:
    return op.baseline(device.torch_device)


def _default_suites(selection: Selection, settings: Settings, backend: Backend) -> list[str]:
    if selection.problem_set:
        return ["smoke"]
    if any(map(is_user_kernel, selection.kernels)) and settings.test != "performance":
        return ["smoke", "edge"]
    return ["smoke", "typical"] if backend.accelerator and not settings.simulated else ["smoke"]
