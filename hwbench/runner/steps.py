"""Gets the results for each step of a plan from a worker, and survives the worker's death."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hwbench.capture.folders import new_folder
from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.results.records import BAD_STATUSES, Diagnosis, Environment, Result, blank_result
from hwbench.worker.process import Worker, WorkerLost

SHRINK_S = 3.0
_SHRINK_S_PER_KERNEL = 10.0
_CAPTURE_S = 300.0


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.worker = Worker(settings)
        self.moved: dict[str, str] = {}
        """The user's kernels that were copied here from another machine, and where to."""
        self._shrinking_s: dict[tuple[str, str], float] = defaultdict(float)

    def close(self) -> None:
        self.worker.stop()

    def environment(self) -> Environment:
        environment = self.worker.call("environment")
        # A replacement worker must open the same backend, whatever state the device is in.
        self.settings = self.worker.settings = replace(self.settings, backend=environment.backend)
        return environment

    def ops_implemented(self, kernel: str, candidates: Sequence[str], chosen: bool) -> list[str]:
        timeout = max(self.settings.timeout, 60)
        try:
            self._relocate()
            return self.worker.call("ops_implemented", kernel, candidates, chosen, timeout=timeout)
        except WorkerLost as lost:
            raise UsageError(f"{kernel} does not import: {lost}") from None

    def results(self, step: Step) -> Iterator[Result]:
        """Each comes as soon as it has its verdict, and gets its diagnosis before the next."""
        for result in self._pair(step) if self.settings.bitwise else self._each(step):
            if result.status in BAD_STATUSES:
                result.diagnosis = result.diagnosis or Diagnosis()
                result.diagnosis.rerun = self._rerun(step, result)
            yield result
            if self.settings.capture and result.diagnosis:
                self._capture(step, result, result.diagnosis, self.settings.capture)
            if result.status == "failed" and result.diagnosis:
                self._shrink(step, result.kernel, result.diagnosis)

    def _each(self, step: Step) -> Iterator[Result]:
        done: dict[str, Result] = {}

        def evaluated(kernel: str) -> Result:
            if kernel not in done:
                (done[kernel],) = self._ask("evaluate", step, [kernel], step.timed)
            return done[kernel]

        for kernel in step.kernels:
            result = evaluated(kernel)
            if result.timing and step.baseline:
                _set_speedup(result, evaluated(step.baseline))
            yield result

    def _pair(self, step: Step) -> list[Result]:
        # Each goes alone first, so that a fault is laid at the right door.
        results = [self._ask("evaluate", step, [name], False)[0] for name in step.kernels]
        if all(result.status == "passed" for result in results):
            results = self._ask("evaluate_pair", step, step.kernels, step.timed)
            if results[0].timing and step.baseline:
                (baseline,) = self._ask("evaluate", step, [step.baseline], True)
                for result in results:
                    _set_speedup(result, baseline)
            return results
        for result, other in zip(results, reversed(results), strict=True):
            if result.status == "passed":
                result.status = "skipped"
                result.reason = f"not compared bit for bit: {other.kernel} was {other.status}"
        return results

    def _ask(self, method: str, step: Step, kernels: Sequence[str], timed: bool) -> list[Result]:
        settings, case = replace(self.settings, tolerance=step.tolerance), step.case
        try:
            self._prepare(step, kernels, timed)
            answer = self.worker.call(method, case, *kernels, timed, timeout=settings.timeout)
        except WorkerLost as lost:
            return [blank_result(case, name, settings, lost.status, str(lost)) for name in kernels]
        results = answer if isinstance(answer, list) else [answer]
        if results[0].status != "passed":
            self._replace_if_unhealthy()
        return results

    def _prepare(self, step: Step, kernels: Sequence[str], timed: bool) -> None:
        self._relocate()
        settings = replace(self.settings, tolerance=step.tolerance)
        self.worker.call("prepare", settings, step.case, kernels, timed)

    def _relocate(self) -> None:
        if self.moved:
            self.worker.call("relocate", self.moved)

    def _replace_if_unhealthy(self) -> None:
        with suppress(WorkerLost):
            if not self.worker.call("healthy", timeout=30):
                self.worker.stop()

    def _rerun(self, step: Step, result: Result) -> str:
        kernels = step.kernels if self.settings.bitwise else [result.kernel]
        settings = replace(self.settings, tolerance=step.tolerance)
        if settings.timed and not step.timed:
            settings = replace(settings, test="precision")
        return command_line(settings, kernel=kernels, case=[step.case.id])

    def _capture(self, step: Step, result: Result, diagnosis: Diagnosis, root: Path) -> None:
        settings = replace(self.settings, tolerance=step.tolerance)
        try:
            with new_folder(root, result) as folder:
                timeout = max(settings.timeout, _CAPTURE_S)
                self.worker.call("capture", settings, step.case, result, folder, timeout=timeout)
            diagnosis.capture = str(folder)
        except (UsageError, WorkerLost) as error:
            result.notes.append(f"not captured: {error}")

    def _shrink(self, step: Step, kernel: str, diagnosis: Diagnosis) -> None:
        key = (step.case.op, kernel)
        if self._shrinking_s[key] >= _SHRINK_S_PER_KERNEL:
            return
        started = time.monotonic()
        # The result is already safe, so a kernel that dies on a smaller case loses nothing.
        with suppress(WorkerLost):
            self._prepare(step, [kernel], False)
            diagnosis.smallest_case, conditions = self.worker.call(
                "shrink", step.case, kernel, SHRINK_S, timeout=SHRINK_S + self.settings.timeout
            )
            diagnosis.where += conditions
            self._replace_if_unhealthy()
        self._shrinking_s[key] += time.monotonic() - started


def _set_speedup(result: Result, baseline: Result) -> None:
    if result.timing and baseline.timing:
        result.timing.baseline_us = baseline.timing.median_us
        result.timing.speedup = baseline.timing.median_us / result.timing.median_us
