"""Gets verdicts from a worker, and decides whose fault it is when the worker dies."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hwbench.core.errors import UsageError
from hwbench.core.phases import Phase, PhaseError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plan.user_ops.origins import Origin
from hwbench.results.records import BAD_STATUSES, Result, blank_result
from hwbench.runner.executor import NodeLost, Worker
from hwbench.worker.process import WorkerLost
from hwbench.worker.requests import CheckHealth, Evaluate, FindOps, Prepare, Rehearse

_LEAST_IMPORT_S = 60.0
_HEALTH_S = 30.0


def find_ops(
    worker: Worker,
    settings: Settings,
    kernel: str,
    candidates: Mapping[str, Origin | None],
    chosen: bool,
) -> list[str]:
    timeout = max(settings.timeout, _LEAST_IMPORT_S)
    try:
        return worker.ask(FindOps(kernel, candidates, chosen), timeout)
    except WorkerLost as lost:
        raise UsageError(f"{kernel} does not import: {lost}") from None
    except NodeLost as lost:
        raise UsageError(f"a Ray worker was lost while it imported {kernel}: {lost}") from None


def evaluate(worker: Worker, settings: Settings, step: Step, kernel: str) -> Result:
    return _results(worker, settings, Evaluate(step, [kernel], step.timed))[0]


def evaluate_pair(worker: Worker, settings: Settings, step: Step) -> list[Result]:
    # Each goes alone first, so that a fault is laid at the right door.
    results = [_results(worker, settings, Evaluate(step, [k], False))[0] for k in step.kernels]
    if all(result.status == "passed" for result in results):
        return _results(worker, settings, Evaluate(step, step.kernels, step.timed))
    for result, other in zip(results, reversed(results), strict=True):
        if result.status == "passed":
            result.status = "skipped"
            result.reason = f"not compared bit for bit: {other.kernel} was {other.status}"
    return results


def set_speedup(results: Sequence[Result], baseline: Result) -> None:
    for result in results:
        if result.timing and baseline.timing:
            result.timing.baseline_us = baseline.timing.median_us
            result.timing.speedup = baseline.timing.median_us / result.timing.median_us
        elif result.timing and baseline.status in BAD_STATUSES:
            result.notes.append(f"no speed-up, since {baseline.kernel} itself {baseline.status}")


def replace_if_unhealthy(worker: Worker) -> None:
    with suppress(WorkerLost):
        if not worker.ask(CheckHealth(), _HEALTH_S):
            worker.restart()


def lost_results(
    worker: Worker, settings: Settings, step: Step, kernels: Sequence[str], lost: WorkerLost
) -> list[Result]:
    where = str(worker.backend), settings.mode
    results = [blank_result(step.case, name, *where, step.tolerance) for name in kernels]
    for result in results:
        result.status, result.reason, result.killed = lost.status, str(lost), lost.from_outside
    return results


def _results(
    worker: Worker, settings: Settings, request: Evaluate, killed: WorkerLost | None = None
) -> list[Result]:
    timeout = settings.timeout * request.step.cases_called
    try:
        worker.ask(Prepare(request.step, request.kernels, request.timed))
        results = worker.ask(request, timeout)
    except WorkerLost as lost:
        if lost.from_outside and worker.preemptible and not killed:
            # If the kernel brought it on, it will do so again.
            return _results(worker, settings, request, lost)
        _require_sound_without_kernel(worker, settings, request, lost)
        results = lost_results(worker, settings, request.step, request.kernels, lost)
    except PhaseError:
        replace_if_unhealthy(worker)
        raise
    if results[0].status != "passed":
        replace_if_unhealthy(worker)
    for result in results if killed else ():
        result.notes.append(f"tried twice: at first, {killed}")
    return results


def _require_sound_without_kernel(
    worker: Worker, settings: Settings, request: Evaluate, lost: WorkerLost
) -> None:
    """A dead worker cannot say which phase it was in, so a new one does all but the kernel's."""
    case = request.step.case
    try:
        worker.ask(Prepare(request.step, [], request.timed))
    except WorkerLost as again:
        raise PhaseError(Phase.TIME, "measuring the device's ceilings", str(again)) from None
    culprit, started = f"{case.op}'s inputs or reference", time.monotonic()
    try:
        worker.ask(Rehearse(request.step), settings.timeout)
    except WorkerLost as again:
        raise PhaseError(Phase.JUDGE, culprit, str(again)) from None
    if lost.status == "timeout" and (taken := time.monotonic() - started) > settings.timeout / 2:
        cause = f"they take {taken:.3g} s of the {settings.timeout:g} s allowed: raise --timeout"
        raise PhaseError(Phase.JUDGE, culprit, cause)
