"""Keeps every worker busy: each has a thread, which takes its pool's next task when it is free."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from hwbench.core.backend import is_user_kernel
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plugins.registry import registry
from hwbench.results.records import CaseError, Result
from hwbench.runner.diagnosis import Diagnoser
from hwbench.runner.evaluation import lost_results
from hwbench.runner.executor import NodeLost, Pool, Worker
from hwbench.runner.record import RunRecord
from hwbench.worker.process import Abandoned, WorkerLost

# Told how many tasks are done, how many there are, and the id of the next one's case.
Progress = Callable[[int, int, str], None]
RunStep = Callable[[Worker, Step], Iterable[Result | CaseError]]
# A case that is running each time a node is lost must not take the whole cluster down.
MOST_LOSSES = 3


@dataclass(frozen=True)
class _Task:
    """Those of a step's kernels that share a process."""

    pool: int
    index: int
    kernels: tuple[str, ...]


class Scheduler:
    def __init__(
        self, record: RunRecord, settings: Settings, run_step: RunStep, progress: Progress
    ) -> None:
        self._record, self._settings = record, settings
        self._run_step, self._progress = run_step, progress
        tasks = [list(_tasks(at, pool, settings.bitwise)) for at, pool in enumerate(record.pools)]
        self._total = sum(map(len, tasks))
        self._waiting = [deque(filter(self._remainder, own)) for own in tasks]
        self._unfinished = [len(own) for own in self._waiting]
        self._workers = [
            pool.workers[:left] for pool, left in zip(record.pools, self._unfinished, strict=True)
        ]
        self._working = [len(workers) for workers in self._workers]
        self._losses: Counter[_Task] = Counter()
        self._errors: list[BaseException] = []
        self._over = False
        self._changed = threading.Condition()
        """Guards all of the above, and the record."""

    def run(self) -> None:
        """Raises `UsageError` if a pool ran out of workers, once the other pools have finished."""
        threads = []
        try:
            for pool, workers in enumerate(self._workers):
                for worker in workers:
                    thread = threading.Thread(target=self._work, args=(pool, worker), daemon=True)
                    thread.start()
                    threads.append(thread)
            with self._changed:
                while not self._over and any(map(min, self._unfinished, self._working)):
                    # A signal that another thread received is seen only when this one wakes.
                    self._changed.wait(0.5)
        finally:
            with self._changed:
                self._over = True
                self._changed.notify_all()
            for workers in self._workers:
                for worker in workers:
                    worker.abandon()
            for thread in threads:
                thread.join()
        if self._errors:
            raise self._errors[0]

    def _work(self, pool: int, worker: Worker) -> None:
        label = "a worker"
        try:
            while self._unfinished[pool]:
                device = worker.open().first_device()
                label, meant = device.label, self._record.pools[pool].environment.label
                if self._record.replicate and label != meant:
                    raise UsageError(f"{meant} was lost, and {label} cannot run its cases for it")
                with self._changed:
                    self._record.add_device(device)
                self._take_tasks(pool, worker, label)
        except Abandoned:
            pass
        except UsageError as error:
            with self._changed:
                self._working[pool] -= 1
                if self._working[pool]:
                    self._record.environment.notes.append(f"{label} dropped out: {error}")
                elif self._unfinished[pool]:
                    self._errors.append(error)
                self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._errors.insert(0, error)
                self._over = True
                self._changed.notify_all()
        finally:
            worker.close()

    def _take_tasks(self, pool: int, worker: Worker, label: str) -> None:
        """Until there are none, or the worker has to be opened again."""
        while taken := self._next(pool):
            task, step = taken
            try:
                outcomes = []
                for outcome in self._run_step(worker, step):
                    outcome.device = label
                    outcomes.append(outcome)
                    with self._changed:
                        self._record.add_loaded(worker.loaded)
                        self._record.add(pool, task.index, outcome)
                self._finish(task, outcomes)
            except NodeLost as lost:
                self._retry(task, step, worker, label, lost)
                return
            except UsageError:
                self._put_back(task)
                raise

    def _remainder(self, task: _Task) -> Step | None:
        lacking = [k for k in self._record.lacking(task.pool, task.index) if k in task.kernels]
        if not lacking:
            return None
        step = self._record.pools[task.pool].steps[task.index]
        return step if self._settings.bitwise else replace(step, kernels=lacking)

    def _next(self, pool: int) -> tuple[_Task, Step] | None:
        with self._changed:
            while not self._over:
                if not self._unfinished[pool]:
                    return None
                if not self._waiting[pool]:
                    # A task that another worker is on may yet come back.
                    self._changed.wait()
                elif step := self._remainder(task := self._waiting[pool].popleft()):
                    self._progress(self._total - sum(self._unfinished), self._total, step.case.id)
                    return task, step
                else:
                    self._finish(task, [])
        raise Abandoned

    def _finish(self, task: _Task, outcomes: Iterable[Result | CaseError]) -> None:
        with self._changed:
            for result in (outcome for outcome in outcomes if isinstance(outcome, Result)):
                if result.diagnosis:
                    self._record.add(task.pool, task.index, result)
                registry().notify(result)
            self._unfinished[task.pool] -= 1
            if not self._unfinished[task.pool]:
                self._changed.notify_all()

    def _put_back(self, task: _Task) -> None:
        with self._changed:
            self._waiting[task.pool].appendleft(task)
            self._changed.notify_all()

    def _retry(self, task: _Task, step: Step, worker: Worker, label: str, lost: NodeLost) -> None:
        with self._changed:
            self._record.environment.notes.append(f"{label} was lost during {step.case.id}: {lost}")
            self._losses[task] += 1
            if self._losses[task] < MOST_LOSSES:
                self._put_back(task)
                return
            reason = f"its worker was lost on each of {MOST_LOSSES} tries of this case: {lost}"
            crash = WorkerLost("crashed", reason, from_outside=True)
            results = lost_results(worker, self._settings, step, step.kernels, crash)
            for result in results:
                result.device = label
                Diagnoser(self._settings).add_rerun(worker, step, result)
            self._finish(task, results)


def _tasks(number: int, pool: Pool, paired: bool) -> Iterator[_Task]:
    """One kernel of the user's after another, since each gets a process to itself.

    Built-in kernels go with the first.
    """
    kernels = dict.fromkeys(name for step in pool.steps for name in step.kernels)
    later = [] if paired else list(filter(is_user_kernel, kernels))[1:]
    for index, step in enumerate(pool.steps):
        if first := tuple(name for name in step.kernels if name not in later):
            yield _Task(number, index, first)
    for name in later:
        yield from (
            _Task(number, at, (name,)) for at, s in enumerate(pool.steps) if name in s.kernels
        )
