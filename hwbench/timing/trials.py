"""Times kernels that have passed, and sets each time against its floor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hwbench.core.device import Device, Peaks
from hwbench.core.external import ExternalDevice
from hwbench.core.phases import Phase, op_code
from hwbench.plan.user_ops.op import UserOp
from hwbench.results.records import Roof, Timing
from hwbench.timing.ceilings import Ceilings
from hwbench.timing.checked_calls import CheckedCalls, checked_timings
from hwbench.timing.peaks import BackendCeilings
from hwbench.timing.sampler import Sampler
from hwbench.verify.compare import first_difference
from hwbench.verify.problem import FIRST_TIMED_DRAW, Problem
from hwbench.verify.tensors import size_in_bytes
from hwbench.verify.trial import Trial

# Ceilings are measured, not proved, so a good kernel may pass one by a little.
_IMPOSSIBLE = 0.75
# A kernel may build its product from those of another dtype, as 3×TF32 does.
_OTHER_MATRIX_DTYPES = ("bfloat16", "float32")


@dataclass(frozen=True)
class Untimed:
    reason: str


def least_traffic(problem: Problem) -> tuple[int, int]:
    """The bytes that any kernel must read, and must write."""
    if isinstance(problem.op, UserOp):
        return problem.op.least_traffic(problem.case)
    read = (
        spec if spec.elements_read is None else replace(spec, shape=(spec.elements_read,))
        for spec in problem.inputs.values()
    )
    written = (
        spec if spec.elements_written is None else replace(spec, shape=(spec.elements_written,))
        for spec in problem.judged.values()
    )
    return size_in_bytes(read), size_in_bytes(written)


class TrialTimer:
    def __init__(self, device: Device, cache: str) -> None:
        self.device, self.cache = device, cache
        self.sampler = Sampler(device)
        self._first_unseen: dict[tuple[str, int], int] = {}
        """The draw, for each case and kernel. A suite may hold a case twice."""

    @cached_property
    def _peaks(self) -> Peaks | None:
        with op_code(Phase.TIME, "the backend's peaks()"):
            peaks = self.device.peaks()
            if not isinstance(peaks, Peaks | None):
                raise TypeError(f"it returned {peaks!r}, not a hwbench.Peaks")
        return peaks

    @cached_property
    def _has_ceilings(self) -> bool:
        """Ours are measured with torch."""
        return self._peaks is not None or not isinstance(self.device, ExternalDevice)

    @cached_property
    def _ceilings(self) -> Ceilings | BackendCeilings:
        return BackendCeilings(self.sampler, self._peaks) if self._peaks else Ceilings(self.sampler)

    @property
    def _is_cold(self) -> bool:
        return self.cache == "cold" and self.device.flushes

    def _is_limit(self, name: str) -> bool:
        """A backend's probe may be no better than the kernel that is timed."""
        return self._peaks is None or self._peaks.states(name)

    def measure_ceilings(self, problem: Problem) -> None:
        if self._has_ceilings:
            self._ceilings.bytes_per_us()
            self._matrix_us(problem)

    def time(self, trials: Sequence[Trial]) -> list[Timing | Untimed]:
        self.measure_ceilings(trials[0].problem)
        keys = [(trial.problem.case.id, id(trial.function)) for trial in trials]
        first = max(self._first_unseen.get(key, FIRST_TIMED_DRAW) for key in keys)
        calls = [CheckedCalls(trial, first) for trial in trials]
        rated = [
            self.disbelieved(trial.problem, timing) or self._rated(trial, timing)
            for trial, timing in zip(
                trials, checked_timings(self.sampler, calls, self.cache), strict=True
            )
        ]
        self._first_unseen.update(dict.fromkeys(keys, 1 + max(trial.draw for trial in trials)))
        return rated

    def disbelieved(self, problem: Problem | None, timing: Timing) -> Untimed | None:
        if timing.median_us <= 0:
            return Untimed("it started no work on the device")
        if not (problem and self._has_ceilings and self._beaten_limit(problem, timing.median_us)):
            return None
        # They may be from a time when the device was busy.
        self._ceilings.measure_again()
        if limit := self._beaten_limit(problem, timing.median_us):
            return Untimed(
                f"the timer read less than {limit}. Either it missed some of the work, "
                "or the op needs less than it states"
            )
        return None

    def _beaten_limit(self, problem: Problem, time_us: float) -> str | None:
        memory_us = self._through_memory(problem) / self._ceilings.bytes_per_us()
        if time_us < _IMPOSSIBLE * memory_us and self._is_limit("memory"):
            return f"the {memory_us:.3g} µs that this device needs to move the op's bytes"
        op, case, matrix_us = problem.op, problem.case, self._matrix_us(problem)
        is_limit = op.matrix_dtype and self._is_limit(op.matrix_dtype(case))
        if is_limit and time_us < _IMPOSSIBLE * matrix_us:
            rates = map(self._ceilings.flop_per_us, filter(self._is_limit, _OTHER_MATRIX_DTYPES))
            matrix_us = min([matrix_us, *(op.flops(case) / rate for rate in rates)])
            if time_us < _IMPOSSIBLE * matrix_us:
                return f"the {matrix_us:.3g} µs that this device needs for the op's matmul FLOPs"
        return None

    def _through_memory(self, problem: Problem) -> int:
        """Writes that fit the cache may still be there when the kernel ends; so may warm reads."""
        read, written = least_traffic(problem)
        cached = min(self.device.cache_bytes, written + (0 if self._is_cold else read))
        return read + written - cached

    def _rated(self, trial: Trial, timing: Timing) -> Timing:
        problem, time_us = trial.problem, timing.median_us
        read, written = least_traffic(problem)
        timing.gb_per_s = (read + written) / time_us / 1e3
        timing.tflop_per_s = problem.op.flops(problem.case) / time_us / 1e6
        if self._has_ceilings:
            self._set_floor(problem, timing)
        # On values that it has not seen, as in a timed call.
        trial.load(trial.draw + 1)
        drawn = zip(problem.values(1).values(), problem.values(trial.draw).values(), strict=True)
        if not any(first_difference(one, other) for one, other in drawn):
            timing.warnings.append("this case's inputs never change: a remembered answer would do")

        def call() -> None:
            with trial.running():
                trial.call()
                self.device.synchronize()

        if (peak := self.device.peak_bytes(call)) is not None:
            timing.peak_extra_bytes = max(0, peak - trial.returned_bytes())
        return timing

    def _set_floor(self, problem: Problem, timing: Timing) -> None:
        traffic = least_traffic(problem) if self._is_cold else (self._through_memory(problem), 0)
        memory_us, matrix_us = self._ceilings.memory_us(*traffic), self._matrix_us(problem)
        timing.floor_us = max(memory_us, matrix_us)
        # A backend's peaks say nothing of data that stays in the cache.
        timing.percent_of_floor = 100 * timing.floor_us / timing.median_us or None
        timing.limited_by = "matrix" if matrix_us > memory_us else "memory"
        roof = timing.roof = Roof(gb_per_s=self._ceilings.bytes_per_us() / 1e3)
        if self._peaks and self._peaks.states("memory"):
            roof.stated.append("memory")
        dtype = problem.op.matrix_dtype(problem.case) if problem.op.matrix_dtype else None
        if dtype and math.isfinite(rate := self._ceilings.flop_per_us(dtype)):
            roof.matrix_dtype, roof.tflop_per_s = dtype, rate / 1e6
            if self._peaks and self._peaks.states(dtype):
                roof.stated.append("matrix")

    def _matrix_us(self, problem: Problem) -> float:
        op, case = problem.op, problem.case
        if op.matrix_dtype is None:
            return 0.0
        return op.flops(case) / self._ceilings.flop_per_us(op.matrix_dtype(case))
