"""`hwbench.conformance`: every kernel on every case, as separate pytest tests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from hwbench.errors import Unavailable
from hwbench.kernels import ops_implemented
from hwbench.opening import named_backend, open_device
from hwbench.plan import Selection, Step, plan
from hwbench.results import BAD_STATUSES
from hwbench.runner import Runner
from hwbench.settings import Settings


@dataclass(frozen=True)
class Suite:
    backend: str | None
    mode: str | None
    selection: Selection

    def trials(self, place: Settings) -> list[Any]:
        backend = named_backend(place) or open_device(place)[0]
        settings = replace(place, backend=backend.name, test="precision")
        marks = [getattr(pytest.mark, backend.name), *([pytest.mark.sim] * settings.simulated)]
        return [
            pytest.param(
                (settings, replace(step, kernels=[kernel])),
                id=f"{kernel}-{step.case.id}",
                marks=marks,
            )
            for step in plan(self.selection, settings, backend, ops_implemented)
            for kernel in step.kernels
        ]


def conformance_test(suite: Suite) -> Callable[..., None]:
    def test_conformance(
        hwbench_trial: tuple[Settings, Step], hwbench_runners: dict[Settings, Runner]
    ) -> None:
        settings, step = hwbench_trial
        runner = hwbench_runners.setdefault(settings, Runner(settings))
        try:
            (result,) = runner.results(step)
        except Unavailable as absent:
            pytest.skip(str(absent))
        if result.status in BAD_STATUSES:
            pytest.fail(result.failure_text(), pytrace=False)
        if result.status != "passed":
            pytest.skip(f"{result.status}: {result.reason}")

    vars(test_conformance)["hwbench_suite"] = suite
    return test_conformance
