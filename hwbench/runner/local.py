"""The devices of this machine."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.results.records import Environment, Result
from hwbench.runner.executor import Team, killed_from_outside
from hwbench.runner.placement import Placement
from hwbench.runner.steps import Runner
from hwbench.worker.process import Abandoned, WorkerLost

_GRACE_S = 2.0


class LocalLane(Runner):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._abandoned = threading.Event()

    @cached_property
    def _opened(self) -> Environment:
        return self.environment()

    def open(self) -> Environment:
        return self._opened

    def results(self, step: Step) -> Iterator[Result]:
        for result in super().results(step):
            # If the whole job is being ended, and the worker only went first, this is no crash.
            if killed_from_outside(result) and self._abandoned.wait(_GRACE_S):
                raise Abandoned
            yield result

    def abandon(self) -> None:
        self._abandoned.set()
        self.worker.abandon()


class LocalFleet:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self.placement = settings, placement
        self.notes: list[str] = []
        self._lanes: list[LocalLane] = []

    def start(self) -> None:
        if self.placement.all_devices:
            self._start(0)
        else:
            for index in self.placement.devices or [None]:
                self._start(index)

    def teams(self) -> list[Team]:
        if self.placement.all_devices:
            for index in range(1, self._count(self._lanes[0])):
                self._start(index)
        # All of them, now: a device that was asked for and does not open is an error.
        devices = [Team(lane.open(), self._with_more_jobs(lane)) for lane in list(self._lanes)]
        self._require_distinct(devices)
        if self.placement.replicate:
            return devices
        models = sorted({team.environment.device for team in devices})
        if len(models) > 1 and self.settings.timed:
            self.notes.append(f"the cases were shared among unlike devices: {', '.join(models)}")
        return [Team(devices[0].environment, [lane for team in devices for lane in team.lanes])]

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _lane(self, settings: Settings) -> LocalLane:
        lane = LocalLane(settings)
        variables = lane.worker.default_variables
        if not settings.timed:
            # On a busy machine, threads that spin while they wait slow a small case tenfold.
            variables["OMP_WAIT_POLICY"] = "PASSIVE"
        if (jobs := self.placement.jobs or 1) > 1:
            variables["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // jobs))
        self._lanes.append(lane)
        return lane

    def _start(self, index: int | None) -> None:
        self._lane(replace(self.settings, device=index)).worker.start()

    def _with_more_jobs(self, first: LocalLane) -> list[LocalLane]:
        return [first, *(self._lane(first.settings) for _ in range(1, self.placement.jobs or 1))]

    def _count(self, lane: LocalLane) -> int:
        backend = lane.open().backend
        self.settings = replace(self.settings, backend=backend)
        # Counting may open every device, and this worker must hold only its own.
        with closing(lane):
            try:
                return lane.worker.call("device_count")
            except WorkerLost as lost:
                raise UsageError(f"could not count the {backend} devices: {lost}") from None

    def _require_distinct(self, devices: Sequence[Team]) -> None:
        labels = [team.environment.label for team in devices]
        if len(set(labels)) < len(labels):
            raise UsageError(f"two of the device numbers name one device: {', '.join(labels)}")
