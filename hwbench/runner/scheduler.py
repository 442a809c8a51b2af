"""Keeps every lane busy: each has a thread, which takes its team's next step when it is free."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from hwbench.core.case import Case
from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plugins.registry import registry
from hwbench.results.records import Diagnosis, Result, blank_result
from hwbench.runner.executor import Lane, LaneLost
from hwbench.runner.tally import Ledger
from hwbench.worker.process import Abandoned

# Told how many cases are done, how many there are, and which is next.
Progress = Callable[[int, int, Case], None]
# A case that is running each time a worker is lost must not take the whole cluster down.
MOST_LOSSES = 3


class Crew:
    def __init__(self, ledger: Ledger, settings: Settings, progress: Progress) -> None:
        self._ledger, self._settings, self._progress = ledger, settings, progress
        self._teams = ledger.teams
        self._waiting = [
            deque(index for index in range(len(team.steps)) if ledger.lacking(number, index))
            for number, team in enumerate(self._teams)
        ]
        self._unfinished = [len(steps) for steps in self._waiting]
        self._lanes = [
            team.lanes[:left] for team, left in zip(self._teams, self._unfinished, strict=True)
        ]
        self._working = [len(lanes) for lanes in self._lanes]
        self._total = sum(len(team.steps) for team in self._teams)
        self._losses: Counter[tuple[int, int]] = Counter()
        self._errors: list[BaseException] = []
        self._over = False
        self._changed = threading.Condition()
        """Guards all of the above, and the ledger."""

    def run(self) -> None:
        """Raises `UsageError` if a team ran out of lanes, once the other teams have finished."""
        threads = []
        try:
            for team, lanes in enumerate(self._lanes):
                for lane in lanes:
                    thread = threading.Thread(target=self._work, args=(team, lane), daemon=True)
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
            for lanes in self._lanes:
                for lane in lanes:
                    lane.abandon()
            for thread in threads:
                thread.join()
        if self._errors:
            raise self._errors[0]

    def _work(self, team: int, lane: Lane) -> None:
        label = "a worker"
        try:
            while self._unfinished[team]:
                device = lane.open().first_device()
                label, meant = device.label, self._teams[team].environment.label
                if self._ledger.replicate and label != meant:
                    raise UsageError(f"{meant} was lost, and {label} cannot run its cases for it")
                with self._changed:
                    self._ledger.add_device(device)
                self._take_steps(team, lane, label)
        except Abandoned:
            pass
        except UsageError as error:
            with self._changed:
                self._working[team] -= 1
                if self._working[team]:
                    self._ledger.environment.notes.append(f"{label} dropped out: {error}")
                elif self._unfinished[team]:
                    self._errors.append(error)
                self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._errors.insert(0, error)
                self._over = True
                self._changed.notify_all()
        finally:
            lane.close()

    def _take_steps(self, team: int, lane: Lane, label: str) -> None:
        """Until there are none, or the lane has to be opened again."""
        while taken := self._next(team):
            index, step = taken
            try:
                results = []
                for result in lane.results(step):
                    result.device = label
                    results.append(result)
                    with self._changed:
                        self._ledger.add(team, index, result)
                self._finish(team, index, results)
            except LaneLost as lost:
                self._retry(team, index, step, label, lost)
                return
            except UsageError:
                self._put_back(team, index)
                raise

    def _next(self, team: int) -> tuple[int, Step] | None:
        with self._changed:
            while not self._over:
                if not self._unfinished[team]:
                    return None
                if not self._waiting[team]:
                    # A step that another lane is on may yet come back.
                    self._changed.wait()
                elif step := self._ledger.lacking(team, index := self._waiting[team].popleft()):
                    self._progress(self._total - sum(self._unfinished), self._total, step.case)
                    return index, step
                else:
                    self._finish(team, index, [])
        raise Abandoned

    def _finish(self, team: int, index: int, results: list[Result]) -> None:
        with self._changed:
            for result in results:
                if result.diagnosis:
                    self._ledger.add(team, index, result)
                registry().notify(result)
            self._unfinished[team] -= 1
            if not self._unfinished[team]:
                self._changed.notify_all()

    def _put_back(self, team: int, index: int) -> None:
        with self._changed:
            self._waiting[team].appendleft(index)
            self._changed.notify_all()

    def _retry(self, team: int, index: int, step: Step, label: str, lost: LaneLost) -> None:
        with self._changed:
            self._ledger.environment.notes.append(f"{label} was lost during {step.case.id}: {lost}")
            self._losses[team, index] += 1
            if self._losses[team, index] < MOST_LOSSES:
                self._put_back(team, index)
                return
            backend = self._teams[team].environment.backend
            settings = replace(self._settings, backend=backend, tolerance=step.tolerance)
            reason = f"its worker was lost on each of {MOST_LOSSES} tries of this case: {lost}"
            results = [
                blank_result(step.case, k, settings, "crashed", reason) for k in step.kernels
            ]
            for result in results:
                rerun = command_line(settings, kernel=step.kernels, case=[step.case.id])
                result.device, result.diagnosis = label, Diagnosis(rerun=rerun)
            self._finish(team, index, results)
