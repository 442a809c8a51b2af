"""What a bad result gets after its verdict: a rerun command, a capture and a smaller case."""

import time
from collections import defaultdict
from contextlib import suppress

from hwbench.capture.folders import new_folder
from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.results.records import BAD_STATUSES, Diagnosis, Result
from hwbench.runner.evaluation import replace_if_unhealthy
from hwbench.runner.executor import Worker
from hwbench.worker.process import PATIENCE_S, WorkerLost
from hwbench.worker.requests import Capture, Prepare, Shrink

SHRINK_S = 3.0
_SHRINK_S_PER_KERNEL = 10.0


class Diagnoser:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._shrinking_s: dict[tuple[str, str], float] = defaultdict(float)

    def add_rerun(self, worker: Worker, step: Step, result: Result) -> None:
        if result.status not in BAD_STATUSES:
            return
        settings = self._settings
        settled = {"backend": result.backend, "device": worker.index, "tolerance": step.tolerance}
        if settings.timed and not step.timed:
            settled["test"] = "precision"
        kernels = step.kernels if settings.bitwise else [result.kernel]
        result.diagnosis = result.diagnosis or Diagnosis()
        defined = step.origin.options() if step.origin else {}
        result.diagnosis.rerun = command_line(
            settings, settled, **defined, kernel=kernels, case=[result.case]
        )

    def capture_and_shrink(self, worker: Worker, step: Step, result: Result) -> None:
        if not (diagnosis := result.diagnosis):
            return
        if root := self._settings.capture:
            try:
                with new_folder(root, result) as folder:
                    timeout = max(self._settings.timeout, PATIENCE_S)
                    worker.ask(Capture(step, result, folder), timeout)
                diagnosis.capture = str(folder)
            except (UsageError, WorkerLost) as error:
                result.notes.append(f"not captured: {error}")
        if result.status == "failed" and not result.known_failure:
            self._shrink(worker, step, result.kernel, diagnosis)

    def _shrink(self, worker: Worker, step: Step, kernel: str, diagnosis: Diagnosis) -> None:
        key, started = (step.case.op, kernel), time.monotonic()
        if self._shrinking_s[key] >= _SHRINK_S_PER_KERNEL:
            return
        # The result is already safe, so a kernel that dies on a smaller case loses nothing.
        with suppress(WorkerLost):
            worker.ask(Prepare(step, [kernel], False))
            diagnosis.smallest_case, conditions = worker.ask(
                Shrink(step, kernel, SHRINK_S), SHRINK_S + self._settings.timeout
            )
            diagnosis.where += conditions
            replace_if_unhealthy(worker)
        self._shrinking_s[key] += time.monotonic() - started
