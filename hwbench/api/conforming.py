"""`hwbench.conformance`: every kernel on every case, as separate pytest tests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from hwbench.core.errors import Unavailable
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step, plan
from hwbench.plugins.opening import named_backend, open_device
from hwbench.results.records import BAD_STATUSES
from hwbench.runner.steps import Runner
from hwbench.worker.loading import ops_implemented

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
        alone = [
            replace(step, kernels=[kernel])
            for step in plan(self.selection, settings, backend, ops_implemented)
            for kernel in step.kernels
        ]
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
    def test_conformance(
        hwbench_trial: ConformanceTest, hwbench_runners: dict[Settings, Runner]
    ) -> None:
        settings, declined = hwbench_trial.settings, []
        runner = hwbench_runners.setdefault(settings, Runner(settings))
        for step in hwbench_trial.steps:
            try:
                (result,) = runner.results(step)
            except Unavailable as absent:
                pytest.skip(str(absent))
            if result.status in BAD_STATUSES and not hwbench_trial.only_needs_a_verdict:
                pytest.fail(result.failure_text(), pytrace=False)
            if result.status in ("passed", *BAD_STATUSES):
                return
            declined.append(result)
        if hwbench_trial.only_needs_a_verdict and all(r.status == "unsupported" for r in declined):
            pytest.fail(f"nothing was checked: {declined[0].reason}", pytrace=False)
        pytest.skip(f"{declined[0].status}: {declined[0].reason}")

    vars(test_conformance)["hwbench_suite"] = suite
    return test_conformance
