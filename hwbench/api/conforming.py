"""`hwbench.conformance`: every kernel on every case, as separate pytest tests."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import pytest

from hwbench.api.watching import note_report
from hwbench.core.backend import is_user_kernel
from hwbench.core.errors import Unavailable, UsageError, unknown
from hwbench.core.settings import Settings
from hwbench.plan.known_failures import KnownFailures
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step, plan
from hwbench.plugins.opening import named_backend, open_device
from hwbench.results.records import CaseError, Report, Result
from hwbench.runner.diagnosis import Diagnoser
from hwbench.runner.evaluation import find_ops
from hwbench.runner.protocol import run_step
from hwbench.worker.process import WorkerProcess

_ANY = "takes-some-case"


@dataclass(frozen=True)
class ConformanceTest:
    """One test: its steps are tried until the kernel takes one."""

    settings: Settings
    steps: list[Step]
    only_needs_a_verdict: bool
    known: KnownFailures


@dataclass(frozen=True)
class Suite:
    backend: str | None
    mode: str | None
    target: str | None
    selection: Selection

    def trials(self, place: Settings, known_failures: Sequence[str] = ()) -> list[Any]:
        backend = named_backend(place) or open_device(place)[0]
        settings = replace(
            place, backend=backend.name, target=self.target or place.target, test="precision"
        )
        targets = [target.lower() for target in backend.targets]
        if self.target and self.target.lower() not in targets:
            raise unknown(f"{backend.name} target", self.target, backend.targets)
        marks = [getattr(pytest.mark, backend.name), *([pytest.mark.sim] * settings.simulated)]
        catalogue = self.selection.catalogue
        for name in catalogue.own.keys() - catalogue.origins.keys():
            raise UsageError(
                f"a worker cannot load {name}: make it with Op.from_function from two functions at "
                "the top level of a file, or offer it through the hwbench_ops hook"
            )
        # It starts only if there is a kernel of the user's to import.
        with closing(WorkerProcess(settings)) as worker:
            steps = plan(self.selection, settings, backend, partial(find_ops, worker, settings))
        known = KnownFailures([*self.selection.known.files, *known_failures], catalogue)
        known.require_valid((step.case.id, kernel) for step in steps for kernel in step.kernels)
        alone = [replace(step, kernels=[kernel]) for step in steps for kernel in step.kernels]
        # Each kernel of the user's gets a process to itself, so its tests go together.
        alone.sort(key=lambda step: step.kernels[0] if is_user_kernel(step.kernels[0]) else "")
        tests = {f"{step.kernels[0]}-{step.case.id}": [step] for step in alone}
        # Declined cases skip, so a kernel that declines them all would otherwise stay green.
        for step in alone:
            tests.setdefault(f"{step.kernels[0]}-{step.case.op}-{_ANY}", []).append(step)
        return [
            pytest.param(
                ConformanceTest(settings, steps, name.endswith(_ANY), known), id=name, marks=marks
            )
            for name, steps in tests.items()
        ]


def conformance_test(suite: Suite) -> Callable[..., None]:
    diagnoser = cache(Diagnoser)

    def test_conformance(
        hwbench_trial: ConformanceTest, hwbench_workers: dict[Settings, WorkerProcess]
    ) -> None:
        settings = hwbench_trial.settings
        worker = hwbench_workers.setdefault(settings, WorkerProcess(settings))
        reports = (
            _tried(hwbench_trial, step, worker, diagnoser(settings)) for step in hwbench_trial.steps
        )
        if hwbench_trial.only_needs_a_verdict:
            _require_a_verdict(reports)
            return
        note_report(report := next(reports))
        (result,) = report.results
        if result.fails_the_run:
            pytest.fail(result.failure_text(), pytrace=False)
        if result.known_failure:
            pytest.xfail(f"known failure: {result.known_failure}")
        if not result.is_checked:
            pytest.skip(f"{result.status}: {result.reason}")

    vars(test_conformance)["hwbench_suite"] = suite
    return test_conformance


def _tried(
    trial: ConformanceTest, step: Step, worker: WorkerProcess, diagnoser: Diagnoser
) -> Report:
    """With one result."""
    try:
        report = Report(environment=worker.open())
        for outcome in run_step(trial.settings, diagnoser, worker, step):
            if isinstance(outcome, CaseError):
                pytest.fail(f"{outcome.message}\n{outcome.traceback or ''}", pytrace=False)
            report.results.append(outcome)
            # Before the diagnosis, which a known failure is spared.
            trial.known.apply(report)
    except Unavailable as absent:
        pytest.skip(str(absent))
    return report


def _require_a_verdict(reports: Iterable[Report]) -> None:
    """A pass that shows something, or a failure, which is then its own test's to tell."""
    others: list[Result] = []
    for report in reports:
        (result,) = report.results
        if result.shows_something or result.fails_the_run:
            # The case's own test has counted it for its entries.
            note_report(report.model_copy(update={"known_failures": []}))
            return
        others.append(result)
    if any(result.known_failure for result in others):
        pytest.fail("it passed no case: known failures alone are no success", pytrace=False)
    if stand_ins := [result.also_passes for result in others if result.is_checked]:
        pytest.fail(f"it shows nothing: {stand_ins[0]} would pass every case", pytrace=False)
    if all(result.status == "unsupported" for result in others):
        pytest.fail(f"nothing was checked: {others[0].reason}", pytrace=False)
    pytest.skip(f"{others[0].status}: {others[0].reason}")
