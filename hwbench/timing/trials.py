"""Times kernels that have passed, checks every timed call, and sets the time against its floor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle

from hwbench.core.device import Device
from hwbench.core.errors import KernelFault
from hwbench.core.external import ExternalDevice
from hwbench.results.records import Roof, Timing
from hwbench.timing.ceilings import Ceilings
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import Subject
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import size_in_bytes
from hwbench.verify.trial import Trial, in_context

# Ceilings are measured, not proved, so a good kernel may pass one by a little.
_IMPOSSIBLE = 0.75
# Each call has other values than the last, so an answer left from that one is wrong.
DRAWS = (2, 1)


def least_traffic(problem: Problem) -> tuple[int, int]:
    """The bytes that any kernel must read, and must write."""
    read = (
        spec if spec.elements_read is None else replace(spec, shape=(spec.elements_read,))
        for spec in problem.inputs.values()
    )
    return size_in_bytes(read), size_in_bytes(problem.judged.values())


def checked_timings(
    sampler: Sampler, trials: Sequence[Trial], cache: str, draws: Sequence[int] = DRAWS
) -> list[Timing | None]:
    """None stands for a kernel that gave the device no work."""
    try:
        timings = sampler.measure([_subject(trial, cycle(draws)) for trial in trials], cache)
        for trial in trials:
            trial.check_memory()
    except KernelFault as fault:
        raise in_context(fault, "right when checked, wrong on a timed call") from None
    return [timing if timing.median_us > 0 else None for timing in timings]


def _subject(trial: Trial, draws: Iterator[int]) -> Subject:
    """Loading restores what a call changes in place, and every timed call is checked."""
    return Subject(
        prepare=lambda: trial.load(next(draws)),
        run=trial.call,
        running=trial.running,
        finish=lambda returned: trial.accept(trial.outputs_of(returned)),
    )


class TrialTimer:
    def __init__(self, device: Device, cache: str) -> None:
        self.device, self.cache = device, cache
        self.sampler = Sampler(device)
        # They are measured with torch.
        self._has_ceilings = not isinstance(device, ExternalDevice)

    @cached_property
    def _ceilings(self) -> Ceilings:
        return Ceilings(self.sampler)

    def measure_ceilings(self, problem: Problem) -> None:
        if self._has_ceilings:
            self._ceilings.bytes_per_us()
            self._matrix_us(problem)

    def time(self, trials: Sequence[Trial]) -> list[Timing | None]:
        self.measure_ceilings(trials[0].problem)
        timings = checked_timings(self.sampler, trials, self.cache)
        return [
            timing and self._rated(trial, timing)
            for trial, timing in zip(trials, timings, strict=True)
        ]

    def _rated(self, trial: Trial, timing: Timing) -> Timing:
        problem, time_us = trial.problem, timing.median_us
        read, written = least_traffic(problem)
        timing.gb_per_s = (read + written) / time_us / 1e3
        timing.tflop_per_s = problem.op.flops(problem.case) / time_us / 1e6
        if self._has_ceilings:
            self._set_floor(problem, timing)
        trial.load(1)

        def call() -> None:
            with trial.running():
                trial.call()
                self.device.synchronize()

        if (peak := self.device.peak_bytes(call)) is not None:
            timing.peak_extra_bytes = max(0, peak - trial.returned_bytes())
        return timing

    def _set_floor(self, problem: Problem, timing: Timing) -> None:
        (read, written), time_us = least_traffic(problem), timing.median_us
        # Writes that fit the cache may still be there when the kernel ends; so may warm reads.
        cached = min(self.device.cache_bytes, written + (read if self.cache == "warm" else 0))
        through_memory = read + written - cached
        traffic = (read, written) if self.cache == "cold" else (through_memory, 0)
        memory_us, matrix_us = self._ceilings.memory_us(*traffic), self._matrix_us(problem)
        timing.floor_us = max(memory_us, matrix_us)
        timing.percent_of_floor = 100 * timing.floor_us / time_us
        timing.limited_by = "matrix" if matrix_us > memory_us else "memory"
        timing.roof = Roof(gb_per_s=self._ceilings.bytes_per_us() / 1e3)
        if problem.op.matrix_dtype:
            dtype = timing.roof.matrix_dtype = problem.op.matrix_dtype(problem.case)
            timing.roof.tflop_per_s = self._ceilings.flop_per_us(dtype) / 1e6
        possible_us = max(through_memory / self._ceilings.bytes_per_us(), matrix_us)
        if time_us < _IMPOSSIBLE * possible_us:
            timing.warnings.append(
                f"faster than this device's ceilings allow: they need {possible_us:.3g} µs"
            )

    def _matrix_us(self, problem: Problem) -> float:
        op, case = problem.op, problem.case
        if op.matrix_dtype is None:
            return 0.0
        return op.flops(case) / self._ceilings.flop_per_us(op.matrix_dtype(case))
