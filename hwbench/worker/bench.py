"""An open device on which kernels are judged and timed. It lives in the worker process."""

import gc
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any, cast

import torch

from hwbench.core.backend import Kernel, is_user_kernel
from hwbench.core.case import Case
from hwbench.core.errors import Declined, KernelCrash, KernelFault, Unavailable
from hwbench.core.global_state import GlobalState
from hwbench.core.op import Op
from hwbench.core.phases import KERNEL_OUTCOMES, Phase, PhaseError, kernel_code, phase
from hwbench.core.settings import Settings, Tolerance
from hwbench.plan.user_ops.calling import AdaptedKernel
from hwbench.plan.user_ops.function import Scope
from hwbench.plan.user_ops.op import BASELINE, UserOp
from hwbench.plan.user_ops.origins import Origin
from hwbench.plugins.opening import open_device
from hwbench.plugins.registry import DISTRIBUTION, registry
from hwbench.plugins.user_files import UserCode, UserFiles
from hwbench.results.records import Environment, Result, Traffic, blank_result
from hwbench.timing.trials import TrialTimer, least_traffic
from hwbench.verify.allocations import warm_up_dispatch
from hwbench.verify.bitwise import NotBitwise, require_same_bits
from hwbench.verify.problem import Problem
from hwbench.verify.shrink import shrink
from hwbench.verify.strength import Strength
from hwbench.verify.trial import Trial
from hwbench.worker.loading import load_kernel
from hwbench.worker.native_runs import as_baseline, excuse_if_reference_fails
from hwbench.worker.outcomes import note_observed, note_timing, recorded

# How many elements a problem may hold. Time sets the first two, and memory the rest.
_ROOM_IN_SIMULATION, _ROOM_ON_A_HOST = 1 << 16, 1 << 22
_BYTES_PER_ELEMENT = 512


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
        self.files = UserFiles(self.device.torch_device, self.device.emulate)
        self.own_ops: dict[str, Op] = {}
        """The user's, which hide any plugin's of the same name."""
        self._origins: dict[str, Origin] = {}
        self._user_kernels: dict[str, UserCode] = {}
        self._strengths: dict[Tolerance | None, Strength] = {}
        self._states: dict[tuple[str, str], GlobalState] = {}
        self._last_problem: Problem | None = None
        self._last_free = 0

    def op(self, name: str) -> Op:
        return self.own_ops.get(name) or registry().op(name)

    def define(self, ops: Mapping[str, Origin | None]) -> None:
        """Each name now means the op that is defined there, or with None a plugin's."""
        if all(self._origins.get(name) == origin for name, origin in ops.items()):
            return
        # The ops before them may hold their weights on the device.
        stale = {*self._origins, *ops}
        self.functions = {key: f for key, f in self.functions.items() if key[0] not in stale}
        self.own_ops, self._origins, self._last_problem, self._strengths = {}, {}, None, {}
        gc.collect()
        for name, origin in ops.items():
            if origin:
                self.own_ops[name], self._origins[name] = origin.load(self.files), origin

    def room(self) -> int:
        """How many elements a problem may hold. A power of two, so that each run finds the same."""
        if self.settings.simulated:
            return _ROOM_IN_SIMULATION
        most = 1 << (self.device.free_bytes() // _BYTES_PER_ELEMENT).bit_length() >> 1
        return min(most, _ROOM_ON_A_HOST) if self.device.reference_device == "cpu" else most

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
                self.ready(case, kernel)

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
            try:
                status = self.evaluate(candidate, kernel, False, tolerance).status
            except PhaseError:
                return None
            return {"failed": True, "passed": False}.get(status)

        # A fault that shows only while timing, or beside another kernel, cannot be shrunk here.
        if seconds <= 0 or not fails(case):
            return None, []
        smallest, conditions = shrink(self.op(case.op), case, fails, deadline)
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
                **registry().versions,
                **self.device.details,
            },
            arithmetic=str(self.device.arithmetic),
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
            self._last_problem, self.last_draws, self._strengths = None, {}, {}
            with phase(Phase.INPUTS):
                problem = Problem(self.op(case.op), case, self.settings.seed, self.device)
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

    def user_kernel(self, name: str) -> UserCode:
        if name not in self._user_kernels:
            self._user_kernels[name] = load_kernel(self.files, self.moved.get(name, name))
        return self._user_kernels[name]

    def function(self, op: str, name: str) -> Callable[..., Any]:
        if (op, name) not in self.functions:
            with kernel_code():
                self.functions[op, name] = self._load(op, name)
        return self.functions[op, name]

    def adapted(self, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """In the form that a trial calls."""
        if op and isinstance(definition := self.op(op), UserOp):
            return definition.adapted(function, self.device.torch_device)
        return function

    def scope(self, op: str, name: str) -> Callable[[], AbstractContextManager[None]]:
        """Puts in place what this kernel has done to the process, which nothing else may see."""
        if is_user_kernel(name):
            return self.user_kernel(name).scope
        return self._states.setdefault((op, name), GlobalState(self.device.torch_device)).in_place

    def _load(self, op: str, name: str) -> Callable[..., Any]:
        if is_user_kernel(name):
            return self.adapted(op, self.user_kernel(name).function)
        kernel = self._offered(op, name)
        if self.settings.simulated and not (kernel and kernel.simulated):
            raise Declined(f"the simulator cannot execute the {name} kernel")
        if kernel is None:
            return cast(UserOp, self.op(op)).baseline(self.device.torch_device)
        with self.scope(op, name)(), self.device.emulate():
            return self.adapted(op, kernel.load(self.device))

    def _offered(self, op: str, name: str) -> Kernel | None:
        offered = () if self._origins.get(op) else registry().kernels(self.backend)
        return next((k for k in offered if (k.op, k.name) == (op, name)), None)

    def ready(self, case: Case, name: str) -> tuple[Callable[..., Any], Scope]:
        """The kernel and its scope, with any module that it needs for this case built."""
        function, op = self.function(case.op, name), self.op(case.op)
        scope: Scope = self.scope(case.op, name)
        if isinstance(op, UserOp) and isinstance(function, AdaptedKernel):
            if name == BASELINE and not self._offered(case.op, name):
                scope = partial(as_baseline, op, case, self.device)
            arguments = self.problem(case).arguments
            with scope(), kernel_code(), self.device.emulate():
                function.prepare(arguments)
        return function, scope

    def _verified(self, problem: Problem, result: Result, tolerance: Tolerance | None) -> Trial:
        function, scope = self.ready(problem.case, result.kernel)
        trial = Trial(problem, function, tolerance, scope)
        strength = trial.strength = self._strengths.setdefault(
            tolerance, Strength(problem, tolerance)
        )
        try:
            trial.verify()
        except (KernelFault, KernelCrash, PhaseError) as outcome:
            if isinstance(problem.op, UserOp) and self.healthy():
                excuse_if_reference_fails(trial, outcome, result, self.settings.simulated)
            raise
        finally:
            result.deterministic = trial.deterministic
            result.perturbed = sorted(trial.problem.answers.perturbed)
            self.last_draws[result.kernel] = trial.draw
            note_observed(trial, result)
        result.error_ratio = trial.error_ratio
        result.smallest_error_caught = strength.smallest_error()
        result.also_passes = strength.also_passes(trial.accepted[1])
        if seen := trial.observation:
            result.traffic = Traffic(
                launches=seen.launches,
                bytes_loaded=seen.bytes_loaded,
                bytes_stored=seen.bytes_stored,
                least_bytes=sum(least_traffic(problem)),
                accesses=seen.accesses or None,
                uncoalesced_accesses=seen.uncoalesced_accesses if seen.accesses else None,
                lanes=seen.lanes or None,
                idle_lanes=seen.idle_lanes if seen.accesses else None,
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
