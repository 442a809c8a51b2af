"""Runs a launch's programs in batches, and one by one where they wait for each other.

A batch cannot be split while it runs. Where its programs go different ways, what it has stored is
taken back, and its parts start again.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch

from hwbench_portable.simulator.engine.batch import Batch, LaunchState, TooWide, running
from hwbench_portable.simulator.engine.blocks import Array, Diverged
from hwbench_portable.simulator.engine.sites import spelt

_MOST_PROGRAMS = 4096
# A value with this many lanes stays in the CPU's cache.
_BEST_LANES = 1 << 18
# Programs that have started again this often go on one by one.
_MOST_SPLITS = 8
# A few programs gain too little from a batch to keep repeating more than this many accesses.
_FEW_PROGRAMS, _EARLY = 64, 8
# How often programs may poll in vain, with none making progress, before they count as stuck.
_MOST_IDLE_TURNS = 2000
# No chip holds more programs on one of its cores.
_RESIDENT = 32


class _Waits(BaseException):
    """A batch has begun to wait."""


class _Abandoned(BaseException):
    """Ends a waiting program once another has failed."""


def run_programs(launch: LaunchState, kernel: Callable[[], object]) -> list[Batch]:
    """Gives the batches that ran to their end."""
    numbers = np.arange(launch.size)[:: -1 if launch.is_backwards else 1]
    pending, finished = deque([(numbers, 0)] * bool(launch.size)), []
    most = _MOST_PROGRAMS
    while pending:
        programs, splits = pending.popleft()
        if len(programs) > (limit := most if splits < _MOST_SPLITS else 1):
            pending.appendleft((programs[limit:], splits))
            programs = programs[:limit]
        batch = running.batch = Batch(launch, programs, _stop_waiting)
        kept = len(launch.log)
        try:
            kernel()
            # Its last loads would outlast it, past the limit on the log's size.
            batch.unordered.clear()
            finished.append(batch)
            continue
        except TooWide as wide:
            most = max(1, _BEST_LANES // wide.numel)
            pending.appendleft((programs, splits))
        except Diverged as ways:
            is_costly = batch.size < _FEW_PROGRAMS and batch.accesses > _EARLY * batch.size
            splits += _MOST_SPLITS // 2 if is_costly else 1
            pending.extendleft((part, splits) for part in _parts(programs, ways.labels)[::-1])
        except _Waits:
            launch.undo(kept)
            rest = np.sort(np.concatenate([programs, *(group for group, _ in pending)]))
            return finished + _take_turns(launch, rest, kernel)
        launch.undo(kept)
    return finished


def _stop_waiting(batch: Batch) -> NoReturn:
    raise _Waits


def _parts(programs: Array, labels: Array) -> list[Array]:
    order = np.argsort(labels, kind="stable")
    places = np.split(order, np.flatnonzero(labels[order][1:] != labels[order][:-1]) + 1)
    return [programs[part] for part in sorted(places, key=lambda part: int(part[0]))]


class _Program:
    """It has a thread so that it can stop in the middle. Only one thread runs at a time."""

    def __init__(self, launch: LaunchState, number: int, kernel: Callable[[], object]) -> None:
        self.batch = Batch(launch, np.array([number]), self._wait)
        self.is_done = self._is_abandoned = False
        self.site = self.batch.site()
        self._error: BaseException | None = None
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=[kernel], daemon=True).start()

    def resume(self) -> None:
        running.batch = self.batch
        self._may_run.release()
        self._has_stopped.acquire()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        self._is_abandoned = True
        self._may_run.release()

    def _run(self, kernel: Callable[[], object]) -> None:
        try:
            self._may_run.acquire()
            with np.errstate(all="ignore"), torch.no_grad():
                kernel()
        except BaseException as error:
            self._error = error
        self.is_done = True
        self._has_stopped.release()

    def _wait(self, batch: Batch) -> None:
        self.site = batch.site()
        self._has_stopped.release()
        self._may_run.acquire()
        if self._is_abandoned:
            raise _Abandoned


def _number(program: _Program) -> int:
    return int(program.batch.programs[0])


def _take_turns(launch: LaunchState, numbers: Array, kernel: Callable[[], object]) -> list[Batch]:
    chip = launch.monitor.chip
    unstarted, finished, idle = deque(numbers.tolist()), [], 0
    waiting: deque[_Program] = deque()
    most = chip.limits["cores"] * _RESIDENT
    # Where they do not all fit, a program may count on those before it having started.
    if launch.is_backwards and len(numbers) <= most:
        unstarted.reverse()
    try:
        while unstarted or waiting:
            if unstarted and len(waiting) < most:
                if len(unstarted) == 1:
                    # A chain in which each waits for the one before then ends in a single round.
                    waiting = deque(sorted(waiting, key=_number))
                waiting.appendleft(_Program(launch, unstarted.popleft(), kernel))
            program = waiting[0]
            progress = program.batch.progress
            program.resume()
            waiting.popleft()
            is_idle = program.batch.is_polling and program.batch.progress == progress
            idle = idle + 1 if is_idle and not program.is_done else 0
            if program.is_done:
                program.batch.unordered.clear()
                finished.append(program.batch)
                continue
            waiting.append(program)
            if idle > _MOST_IDLE_TURNS + len(waiting):
                first = min(waiting, key=_number)
                others = f"{chip.name} cannot hold the programs that it waits for as well"
                launch.monitor.fail(
                    f"at {spelt(first.site)} never ends: {first.batch.program_at(0)} waits in a "
                    f"loop, and {others if unstarted else 'every other has ended or waits too'}"
                )
    finally:
        for program in waiting:
            program.abandon()
    return finished
