"""The executor for the devices of this machine."""

import os
from collections.abc import Sequence

from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.runner.executor import Pool
from hwbench.runner.placement import Placement
from hwbench.worker.process import WorkerLost, WorkerProcess
from hwbench.worker.requests import CountDevices


class LocalExecutor:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self.placement = settings, placement
        self.notes: list[str] = []
        self._workers: list[WorkerProcess] = []

    def start(self) -> None:
        for index in [0] if self.placement.all_devices else self.placement.devices or [None]:
            self._worker(None, index).start()

    def pools(self) -> list[Pool]:
        if self.placement.all_devices:
            first = self._workers[0]
            for index in range(1, _count_devices(first)):
                self._worker(first.backend, index).start()
        # All of them, now: a device that was asked for and does not open is an error.
        devices = [Pool(first.open(), self._jobs_beside(first)) for first in list(self._workers)]
        _require_distinct(devices)
        if self.placement.replicate:
            return devices
        models = sorted({pool.environment.device for pool in devices})
        if len(models) > 1 and self.settings.timed:
            self.notes.append(f"the cases were shared among unlike devices: {', '.join(models)}")
        return [Pool(devices[0].environment, [one for pool in devices for one in pool.workers])]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _worker(self, backend: str | None, index: int | None) -> WorkerProcess:
        worker = WorkerProcess(self.settings, backend, index)
        if not self.settings.timed:
            # On a busy machine, threads that spin while they wait slow a small case tenfold.
            worker.default_variables["OMP_WAIT_POLICY"] = "PASSIVE"
        if (jobs := self.placement.jobs or 1) > 1:
            threads = max(1, len(os.sched_getaffinity(0)) // jobs)
            worker.default_variables["OMP_NUM_THREADS"] = str(threads)
        self._workers.append(worker)
        return worker

    def _jobs_beside(self, first: WorkerProcess) -> list[WorkerProcess]:
        more = range(1, self.placement.jobs or 1)
        return [first, *(self._worker(first.backend, first.index) for _ in more)]


def _count_devices(worker: WorkerProcess) -> int:
    try:
        return worker.ask(CountDevices())
    except WorkerLost as lost:
        raise UsageError(f"could not count the {worker.backend} devices: {lost}") from None
    finally:
        # Counting may open every device, and this worker must hold only its own.
        worker.restart()


def _require_distinct(devices: Sequence[Pool]) -> None:
    labels = [pool.environment.label for pool in devices]
    if len(set(labels)) < len(labels):
        raise UsageError(f"two of the device numbers name one device: {', '.join(labels)}")
