"""An open device on which kernels are judged and timed. It lives in the worker process."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from hwbench.core.backend import is_user_kernel
from hwbench.core.case import Case
from hwbench.core.errors import Declined, Unavailable
from hwbench.core.global_state import GlobalState
from hwbench.core.phases import KERNEL_OUTCOMES, Phase, PhaseError, kernel_code, phase
from hwbench.core.settings import Settings, Tolerance
from hwbench.plugins.opening import open_device
from hwbench.plugins.registry import DISTRIBUTION, registry
from hwbench.results.records import Environment, Result, Traffic, blank_result
from hwbench.timing.trials import TrialTimer, least_traffic
from hwbench.verify.allocations import warm_up_dispatch
from hwbench.verify.bitwise import NotBitwise, require_same_bits
from hwbench.verify.problem import Problem
from hwbench.verify.shrink import shrink
from hwbench.verify.trial import Trial
from hwbench.worker.loading import UserKernel, UserKernels
from hwbench.worker.outcomes import note_observed, note_timing, recorded


class Bench:
    def __init__(
        self, settings: Settings, backend: str | None = None, index: int | None = None
    ) -> None:
        """An executor gives the `backend` and the `index` that the settings leave open."""
        self.settings = settings
        self.backend, self.device = open_device(settings, backend, index)
        self.timer = TrialTimer(self.device, settings.cache)
        self.functions: dict[tuple[str, str], Callable[..., Any]] = {}
        """The kernels loaded so far, by op and name."""
        self.moved: Mapping[str, str] = {}
        """Where the user's kernels lie on this machine, by the names that the user gave them."""
        self.last_draws: dict[str, int | None] = {}
        """The values of the current case that each kernel had last. None if they show no fault."""
        self._user_kernels = UserKernels(self.device.torch_device)
        self._states: dict[tuple[str, str], GlobalState] = {}
        self._last_problem: Problem | None = None
        self._last_free = 0

    def evaluate(
        self, case: Case, kernel: str, timed: bool, tolerance: Tolerance | None = None
    ) -> Result:
        """Raises `PhaseError` for whatever goes wrong that is not the kernel's doing."""
        return self.evaluate_together(case, [kernel], timed, tolerance)[0]

    def evaluate_together(
        self, case: Case, kernels: Sequence[str], timed: bool, tolerance: Tolerance | None = None
    ) -> list[Result]:
        """Two kernels must also give the same bytes, and are timed in turns."""
        tolerance = tolerance or self.settings.tolerance
        results = [self.blank(case, kernel, tolerance) for kernel in kernels]
        with recorded(*results), phase(Phase.JUDGE):
            problem = self.problem(case)
            trials = [self._verified(problem, result, tolerance) for result in results]
            self._compare_bits(trials, kernels)
            if timed:
                self._time(trials, results)
                self._compare_bits(trials, kernels)
            for result in results:
                result.notes += [f"bitwise equal to {k}" for k in kernels if k != result.kernel]
        return results

    def prepare(self, case: Case, kernels: Sequence[str], timed: bool) -> None:
        """One-off work, done ahead so that it does not count against a kernel's timeout."""
        # Whatever goes wrong here goes wrong again in `evaluate`, which reports it.
        with suppress(PhaseError, *KERNEL_OUTCOMES), phase(Phase.TIME):
            warm_up_dispatch()
            if timed:
                self.timer.measure_ceilings(self.problem(case))
            for kernel in kernels:
                self.function(case.op, kernel)

    def rehearse(self, case: Case) -> None:
        """Make the inputs and the answers, with no kernel."""
        with suppress(Unavailable), phase(Phase.JUDGE):
            for draw in (0, 1):
                for _ in self.problem(case).expected(draw):
                    pass

    def shrink(
        self, case: Case, kernel: str, seconds: float, tolerance: Tolerance | None = None
    ) -> tuple[str | None, list[str]]:
        deadline = time.monotonic() + seconds

        def fails(candidate: Case) -> bool | None:
            if time.monotonic() > deadline:
                return None
            try:
                status = self.evaluate(candidate, kernel, False, tolerance).status
            except PhaseError:
                return None
            return {"failed": True, "passed": False}.get(status)

        # A fault that shows only while timing, or beside another kernel, cannot be shrunk here.
        if not fails(case):
            return None, []
        smallest, conditions = shrink(registry().op(case.op), case, fails)
        return smallest.id, conditions

    def environment(self) -> Environment:
        registry().kernels(self.backend)
        return Environment(
            backend=self.backend.name,
            mode=self.settings.mode,
            device=self.device.name,
            device_index=self.device.index,
            host=platform.node(),
            seed=self.settings.seed,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={
                "hwbench": version(DISTRIBUTION),
                "python": platform.python_version(),
                "system": platform.platform(),
                "torch": str(torch.__version__),
                **self.device.details,
            },
            problems=registry().problems,
        )

    def healthy(self) -> bool:
        """False after an error that sticks to the device, such as an illegal address."""
        try:
            torch.zeros(1, device=self.device.torch_device).item()
            self.device.synchronize()
        except Exception:
            return False
        return True

    def blank(self, case: Case, kernel: str, tolerance: Tolerance | None) -> Result:
        return blank_result(case, kernel, self.backend.name, self.settings.mode, tolerance)

    def problem(self, case: Case) -> Problem:
        if self._last_problem is None or self._last_problem.case != case:
            self._last_problem, self.last_draws = None, {}
            with phase(Phase.INPUTS):
                problem = Problem(registry().op(case.op), case, self.settings.seed, self.device)
                self.require_memory(problem.bytes_needed())
            self._last_problem = problem
        return self._last_problem

    def require_memory(self, needed: int) -> None:
        # Asking takes longer than a tiny kernel does, and cannot matter to one.
        if needed > self._last_free // 1000:
            free = self._last_free = self.device.free_bytes()
            if needed > free:
                raise Unavailable(
                    f"needs {needed / 2**30:,.1f} GiB of memory; {free / 2**30:,.1f} GiB is free"
                )

    def user_kernel(self, name: str) -> UserKernel:
        return self._user_kernels.load(self.moved.get(name, name))

    def function(self, op: str, name: str) -> Callable[..., Any]:
        if (op, name) not in self.functions:
            with kernel_code():
                self.functions[op, name] = self._load(op, name)
        return self.functions[op, name]

    def scope(self, op: str, name: str) -> Callable[[], AbstractContextManager[None]]:
        """Puts in place what this kernel has done to the process, which nothing else may see."""
        if is_user_kernel(name):
            return self.user_kernel(name).scope
        return self._states.setdefault((op, name), GlobalState(self.device.torch_device)).in_place

    def _load(self, op: str, name: str) -> Callable[..., Any]:
        if is_user_kernel(name):
            return self.user_kernel(name).function
        kernel = next(k for k in registry().kernels(self.backend) if (k.op, k.name) == (op, name))
        if self.settings.simulated and not kernel.simulated:
            raise Declined(f"the simulator cannot execute the {name} kernel")
        with self.scope(op, name)():
            return kernel.load(self.device)

    def _verified(self, problem: Problem, result: Result, tolerance: Tolerance | None) -> Trial:
        which = problem.op.name, result.kernel
        trial = Trial(problem, self.function(*which), tolerance, self.scope(*which))
        try:
            trial.verify()
        finally:
            result.deterministic = trial.deterministic
            result.perturbed = sorted(trial.problem.answers.perturbed)
            self.last_draws[result.kernel] = trial.draw
            note_observed(trial, result)
        result.error_ratio = trial.error_ratio
        if seen := trial.observation:
            result.traffic = Traffic(
                launches=seen.launches,
                bytes_loaded=seen.bytes_loaded,
                bytes_stored=seen.bytes_stored,
                least_bytes=sum(least_traffic(problem)),
            )
        return trial

    def _compare_bits(self, trials: Sequence[Trial], kernels: Sequence[str]) -> None:
        try:
            if len(trials) > 1:
                require_same_bits(trials, kernels)
        except NotBitwise:
            self.last_draws.update(dict.fromkeys(kernels))
            raise

    def _time(self, trials: Sequence[Trial], results: Sequence[Result]) -> None:
        try:
            with phase(Phase.TIME):
                timings = self.timer.time(trials)
        finally:
            self.last_draws.update({r.kernel: t.draw for t, r in zip(trials, results, strict=True)})
        for trial, result, timing in zip(trials, results, timings, strict=True):
            result.error_ratio, result.deterministic = trial.error_ratio, trial.deterministic
            note_timing(timing, result)
