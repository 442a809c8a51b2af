"""The calls that are timed. Each has values that the kernel has never seen, and each is checked.

A float64 reference for every call would take far longer than the calls do. So a call is made again,
untimed, and the reference judges it only if the two differ, if it gave what the call before it
gave, or if it was the last.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hwbench.core.errors import KernelFault
from hwbench.results.records import Timing
from hwbench.timing.readings import Subject
from hwbench.timing.sampler import Sampler
from hwbench.verify.buffers import bits
from hwbench.verify.problem import FIRST_TIMED_DRAW, forget_timed_draws
from hwbench.verify.tensors import specified
from hwbench.verify.trial import Trial, in_context


class CheckedCalls:
    def __init__(self, trial: Trial, first_draw: int = FIRST_TIMED_DRAW) -> None:
        self.trial = trial
        self._draws = count(first_draw)
        self._latest: Mapping[str, Tensor] = trial.accepted.get(1, {})

    def prepare(self) -> None:
        forget_timed_draws(self.trial.accepted)
        self.trial.load(next(self._draws))

    def check(self, returned: Any) -> None:
        trial, before = self.trial, self._latest
        self._latest = outputs = {n: t.detach().clone() for n, t in self._judged(returned).items()}
        if trial.deterministic is False or _same(outputs, before):
            trial.accept(outputs)
            return
        trial.load(trial.draw)
        with trial.running():
            returned = trial.call()
            trial.device.synchronize()
        if not _same(outputs, again := self._judged(returned)):
            trial.accept(outputs)
            trial.accept(again)

    def conclude(self) -> None:
        self.trial.accept(self._latest)
        self.trial.check_memory()

    def _judged(self, returned: Any) -> dict[str, Tensor]:
        specs, outputs = self.trial.problem.judged, self.trial.outputs_of(returned)
        return {name: specified(specs[name], tensor) for name, tensor in outputs.items()}


class SavedCalls(CheckedCalls):
    """For a dump: its saved values are the only ones whose answer is known."""

    def prepare(self) -> None:
        self.trial.load(0)

    def check(self, returned: Any) -> None:
        self.trial.accept(self.trial.outputs_of(returned))

    def conclude(self) -> None:
        self.trial.check_memory()


def checked_timings(sampler: Sampler, kernels: Sequence[CheckedCalls], cache: str) -> list[Timing]:
    subjects = [Subject(k.trial.call, k.prepare, k.check, k.trial.running) for k in kernels]
    try:
        timings = sampler.measure(subjects, cache)
        for kernel in kernels:
            kernel.conclude()
    except KernelFault as fault:
        raise in_context(fault, "right when checked, wrong on a timed call") from None
    return timings


def _same(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    return bool(other) and all(torch.equal(bits(one[name]), bits(other[name])) for name in one)
