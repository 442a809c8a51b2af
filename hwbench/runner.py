"""Carries out a plan through a worker, and gathers the report."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hwbench.case import Case
from hwbench.command import command_line
from hwbench.errors import UsageError
from hwbench.opening import named_backend
from hwbench.plan import Names, Selection, Step, plan
from hwbench.plugins import registry
from hwbench.results import BAD_STATUSES, Diagnosis, Report, Result, blank_result, replace_file
from hwbench.settings import Settings
from hwbench.worker import Worker, WorkerLost

SHRINK_S = 3.0
_SHRINK_S_PER_KERNEL = 10.0

# Told how many cases are done, how many there are, and which is next.
Progress = Callable[[int, int, Case], None]


class Interrupted(KeyboardInterrupt):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def execute(
    settings: Settings,
    *,
    op: Names,
    case: Names,
    suite: Names,
    kernel: Names,
    json: Path | None,
    progress: Progress = lambda *_: None,
) -> Report:
    named_backend(settings)
    if json is not None:
        _require_writable(json)
    worker = Worker(settings)
    try:
        # The worker imports torch while we do.
        worker.start()
        return _Run(worker, Selection(op, case, suite, kernel)).finish(json, progress)
    finally:
        worker.stop()


def _require_writable(path: Path) -> None:
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is missing or read-only")


class _Run:
    def __init__(self, worker: Worker, selection: Selection) -> None:
        if worker.settings.bitwise and len(selection.kernels) != 2:
            raise UsageError("--bitwise compares two different kernels: give --kernel twice")
        self.worker, self.selection = worker, selection
        environment = worker.call("environment")
        self.backend = registry().backend(environment.backend)
        # A replacement worker must open the same backend, whatever state the device is in.
        self.settings = worker.settings = replace(worker.settings, backend=self.backend.name)
        self.steps = plan(selection, self.settings, self.backend, self._ops_implemented)
        environment.command = command_line(
            self.settings,
            op=selection.ops if selection.ops_are_chosen else [],
            case=[case.id for case in selection.cases],
            suite=selection.suites,
            kernel=selection.kernels,
        )
        self.report = Report(environment=environment)
        self._shrinking_s: dict[tuple[str, str], float] = defaultdict(float)

    def finish(self, json: Path | None, progress: Progress) -> Report:
        report = self.report
        report.interrupted = True
        try:
            for done, step in enumerate(self.steps):
                progress(done, len(self.steps), step.case)
                for result in self._pair(step) if self.settings.bitwise else self._each(step):
                    report.results.append(result)
                    self._explain(step, result)
                    registry().notify(result)
            report.interrupted = False
        except KeyboardInterrupt:
            raise Interrupted(report) from None
        finally:
            self.worker.stop()
            report.environment.problems.update(registry().problems)
            # An earlier file is worth more than a run that finished nothing.
            if json is not None and report.results:
                replace_file(json, report.model_dump_json(indent=1) + "\n")
        return report

    def _ops_implemented(self, kernel: str) -> list[str]:
        selection = self.selection
        try:
            return self.worker.call(
                "ops_implemented",
                kernel,
                selection.ops,
                selection.ops_are_chosen,
                timeout=max(self.settings.timeout, 60),
            )
        except WorkerLost as lost:
            raise UsageError(f"{kernel} does not import: {lost}") from None

    def _each(self, step: Step) -> Iterator[Result]:
        done: dict[str, Result] = {}

        def evaluated(kernel: str) -> Result:
            if kernel not in done:
                (done[kernel],) = self._ask("evaluate", step.case, [kernel], step.timed)
            return done[kernel]

        for kernel in step.kernels:
            result = evaluated(kernel)
            if result.timing and step.baseline:
                _set_speedup(result, evaluated(step.baseline))
            yield result

    def _pair(self, step: Step) -> list[Result]:
        # Each goes alone first, so that a fault is laid at the right door.
        results = [self._ask("evaluate", step.case, [name], False)[0] for name in step.kernels]
        if all(result.status == "passed" for result in results):
            results = self._ask("evaluate_pair", step.case, step.kernels, step.timed)
            if results[0].timing and step.baseline:
                (baseline,) = self._ask("evaluate", step.case, [step.baseline], True)
                for result in results:
                    _set_speedup(result, baseline)
            return results
        for result, other in zip(results, reversed(results), strict=True):
            if result.status == "passed":
                result.status = "skipped"
                result.reason = f"not compared bit for bit: {other.kernel} was {other.status}"
        return results

    def _ask(self, method: str, case: Case, kernels: Sequence[str], timed: bool) -> list[Result]:
        try:
            self.worker.call("prepare", case, kernels, timed)
            answer = self.worker.call(method, case, *kernels, timed, timeout=self.settings.timeout)
        except WorkerLost as lost:
            return [
                blank_result(case, kernel, self.backend.name, self.settings, lost.status, str(lost))
                for kernel in kernels
            ]
        results = answer if isinstance(answer, list) else [answer]
        if results[0].status != "passed":
            self._replace_if_unhealthy()
        return results

    def _replace_if_unhealthy(self) -> None:
        with suppress(WorkerLost):
            if not self.worker.call("healthy", timeout=30):
                self.worker.stop()

    def _explain(self, step: Step, result: Result) -> None:
        if result.status not in BAD_STATUSES:
            return
        diagnosis = result.diagnosis = result.diagnosis or Diagnosis()
        kernels = step.kernels if self.settings.bitwise else [result.kernel]
        settings = self.settings
        if settings.timed and not step.timed:
            settings = replace(settings, test="precision")
        diagnosis.rerun = command_line(settings, kernel=kernels, case=[step.case.id])

        key = (result.op, result.kernel)
        if result.status != "failed" or self._shrinking_s[key] >= _SHRINK_S_PER_KERNEL:
            return
        started = time.monotonic()
        # The result is already safe, so a kernel that dies on a smaller case loses nothing.
        with suppress(WorkerLost):
            diagnosis.smallest_case, conditions = self.worker.call(
                "shrink", step.case, result.kernel, SHRINK_S, timeout=SHRINK_S + settings.timeout
            )
            diagnosis.where += conditions
            self._replace_if_unhealthy()
        self._shrinking_s[key] += time.monotonic() - started


def _set_speedup(result: Result, baseline: Result) -> None:
    if result.timing and baseline.timing:
        result.timing.baseline_us = baseline.timing.median_us
        result.timing.speedup = baseline.timing.median_us / result.timing.median_us
