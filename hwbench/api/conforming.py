"""`hwbench.conformance`: every kernel on every case, as separate pytest tests."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import pytest

from hwbench.core.backend import is_user_kernel
from hwbench.core.errors import Unavailable, UsageError
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step, plan
from hwbench.plugins.opening import named_backend, open_device
from hwbench.results.records import BAD_STATUSES, CaseError, Result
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


@dataclass(frozen=True)
class Suite:
    backend: str | None
    mode: str | None
    selection: Selection

    def trials(self, place: Settings) -> list[Any]:
        backend = named_backend(place) or open_device(place)[0]
        settings = replace(place, backend=backend.name, test="precision")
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
        alone = [replace(step, kernels=[kernel]) for step in steps for kernel in step.kernels]
        # Each kernel of the user's gets a process to itself, so its tests go together.
        alone.sort(key=lambda step: step.kernels[0] if is_user_kernel(step.kernels[0]) else "")
        tests = {f"{step.kernels[0]}-{step.case.id}": [step] for step in alone}
        # Declined cases skip, so a kernel that declines them all would otherwise stay green.
        for step in alone:
            tests.setdefault(f"{step.kernels[0]}-{step.case.op}-{_ANY}", []).append(step)
        return [
            pytest.param(
                ConformanceTest(settings, steps, name.endswith(_ANY)), id=name, marks=marks
            )
            for name, steps in tests.items()
        ]


def conformance_test(suite: Suite) -> Callable[..., None]:
    diagnoser = cache(Diagnoser)

    def test_conformance(
        hwbench_trial: ConformanceTest, hwbench_workers: dict[Settings, WorkerProcess]
    ) -> None:
        settings = hwbench_trial.settings
        declined: list[Result] = []
        trivial: list[Result] = []
        worker = hwbench_workers.setdefault(settings, WorkerProcess(settings))
        for step in hwbench_trial.steps:
            try:
                (result,) = run_step(settings, diagnoser(settings), worker, step)
            except Unavailable as absent:
                pytest.skip(str(absent))
            if isinstance(result, CaseError):
                pytest.fail(f"{result.message}\n{result.traceback or ''}", pytrace=False)
            if result.status in BAD_STATUSES and not hwbench_trial.only_needs_a_verdict:
                pytest.fail(result.failure_text(), pytrace=False)
            # Under that name a pass has to show something, so a trivial case does not count.
            if result.is_checked and not (
                hwbench_trial.only_needs_a_verdict and result.also_passes
            ):
                return
            (trivial if result.is_checked else declined).append(result)
        if trivial:
            stand_in = trivial[0].also_passes
            pytest.fail(f"it shows nothing: {stand_in} would pass every case", pytrace=False)
        if hwbench_trial.only_needs_a_verdict and all(r.status == "unsupported" for r in declined):
            pytest.fail(f"nothing was checked: {declined[0].reason}", pytrace=False)
        pytest.skip(f"{declined[0].status}: {declined[0].reason}")

    vars(test_conformance)["hwbench_suite"] = suite
    return test_conformance
