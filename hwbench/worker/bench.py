"""An open device on which kernels are judged and timed. It lives in the worker process."""

import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from hwbench.capture.manifest import Manifest
from hwbench.capture.native import is_native, load_native
from hwbench.capture.outcome import Outcome
from hwbench.capture.replay import Replay, replay_of
from hwbench.capture.saving import save
from hwbench.core.backend import is_user_kernel
from hwbench.core.case import Case
from hwbench.core.device import TorchDevice
from hwbench.core.errors import Declined, KernelFault, Unavailable, UsageError, describe
from hwbench.core.phases import KERNEL_OUTCOMES, Phase, PhaseError, kernel_code, phase
from hwbench.core.settings import Settings
from hwbench.core.text import storable
from hwbench.plugins.opening import open_device, try_open
from hwbench.plugins.registry import DISTRIBUTION, registry
from hwbench.results.records import Build, Environment, Result, Roof, Traffic, blank_result
from hwbench.timing.trials import TrialTimer, least_traffic
from hwbench.verify.allocations import warm_up_dispatch
from hwbench.verify.compare import first_difference
from hwbench.verify.problem import Problem
from hwbench.verify.shrink import shrink
from hwbench.verify.trial import Trial
from hwbench.worker.failures import record_failure, recorded
from hwbench.worker.loading import load_user_kernel, ops_implemented

_MOST_DEVICES = 64
_NOT_BITWISE = "not bitwise equal"


class Bench:
    def __init__(self, settings: Settings) -> None:
        self.backend, self.device = open_device(settings)
        self.settings = replace(settings, backend=self.backend.name)
        self.functions: dict[tuple[str, str], Callable[..., Any]] = {}
        """The kernels loaded so far, by op and name."""
        self._moved: Mapping[str, str] = {}
        self._timer = TrialTimer(self.device, settings.cache)
        self._last_problem: Problem | None = None
        self._last_free = 0
        self._draws_reached: dict[tuple[Case, str], int] = {}
        """The values that each kernel was given last, which are those that a capture saves."""
        self._replay: Replay | None = None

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

    def device_count(self) -> int:
        if isinstance(self.device, TorchDevice):
            return self.device.module.device_count()
        for index in range(1, _MOST_DEVICES):
            try:
                # A backend that ignores the index has one device.
                if try_open(self.backend, index).index != index:
                    return index
            except Unavailable:
                return index
        return _MOST_DEVICES

    def relocate(self, moved: Mapping[str, str]) -> None:
        """Where the user's kernels lie on this machine, by the names that the user gave them."""
        self._moved = moved

    def ops_implemented(self, kernel: str, candidates: Sequence[str], chosen: bool) -> list[str]:
        return ops_implemented(self._moved.get(kernel, kernel), candidates, chosen)

    def healthy(self) -> bool:
        """False after an error that sticks to the device, such as an illegal address."""
        try:
            torch.zeros(1, device=self.device.torch_device).item()
            self.device.synchronize()
        except Exception:
            return False
        return True

    def prepare(self, settings: Settings, case: Case, kernels: Sequence[str], timed: bool) -> None:
        """One-off work, done ahead so that it does not count against a kernel's timeout."""
        self.settings = settings
        # Whatever goes wrong here goes wrong again in `evaluate`, which reports it.
        with suppress(Exception):
            for kernel in kernels:
                self.function(case.op, kernel)
            warm_up_dispatch()
            if timed:
                self._timer.measure_ceilings(self._problem(case))

    def evaluate(self, case: Case, kernel: str, timed: bool) -> Result:
        result = self._result(case, kernel)
        with recorded(result), phase(Phase.JUDGE):
            trial = self._verified(case, kernel, result)
            if timed:
                self._time([trial], [result])
        return result

    def evaluate_pair(self, case: Case, first: str, second: str, timed: bool) -> list[Result]:
        """Two kernels that have each passed must give the same bytes. They are timed in turns."""
        kernels = (first, second)
        results = [self._result(case, kernel) for kernel in kernels]
        with recorded(*results), phase(Phase.JUDGE):
            trials = [self._verified(case, result.kernel, result) for result in results]
            _require_same_bits(trials, kernels)
            if timed:
                self._time(trials, results)
                _require_same_bits(trials, kernels)
            for result, other in zip(results, reversed(kernels), strict=True):
                result.notes.append(f"bitwise equal to {other}")
        return results

    def shrink(self, case: Case, kernel: str, seconds: float) -> tuple[str | None, list[str]]:
        deadline = time.monotonic() + seconds

        def fails(candidate: Case) -> bool | None:
            if time.monotonic() > deadline:
                return None
            try:
                status = self.evaluate(candidate, kernel, timed=False).status
            except PhaseError:
                return None
            return {"failed": True, "passed": False}.get(status)

        # A fault that shows only while timing, or beside another kernel, cannot be shrunk here.
        if not fails(case):
            return None, []
        smallest, conditions = shrink(registry().op(case.op), case, fails)
        return smallest.id, conditions

    def capture(self, settings: Settings, case: Case, result: Result, folder: Path) -> None:
        if result.reason.startswith(_NOT_BITWISE):
            raise UsageError("each of the two kernels passes alone, as it would in a replay")
        self.settings = settings
        with _as_usage_error():
            draw = self._draws_reached.get((case, result.kernel), 0)
            save(self._problem(case), draw, result, settings, folder)

    def prepare_replay(self, manifest: Manifest, kernel: str) -> None:
        """Read the buffers and build the kernel, which does not count against its timeout."""
        self._replay = None
        with _as_usage_error():
            warm_up_dispatch()
            if is_native(kernel):
                function = load_native(kernel, manifest, self.device)
            else:
                function = self.function(manifest.op or "", kernel)
            self._replay = replay_of(
                manifest, function, self.device, self.settings.tolerance, self._require_memory
            )

    def replay(self, kernel: str) -> Outcome:
        trial, self._replay = self._replay, None
        assert trial is not None
        result = self._result(trial.problem.case, kernel)
        try:
            sampler = self._timer._sampler if self.settings.timed else None
            result.timing = trial.run(sampler, self.settings.cache)
            result.error_ratio, result.deterministic = trial.error_ratio, trial.deterministic
        except KERNEL_OUTCOMES as error:
            # Arguments that do not fit an entry point are the manifest's fault.
            if is_native(kernel) and isinstance(error.__cause__, UsageError):
                raise error.__cause__ from None
            record_failure(result, error)
        _note_observed(trial, result)
        with _as_usage_error():
            return trial.outcome(result)

    def _result(self, case: Case, kernel: str) -> Result:
        return blank_result(case, kernel, self.settings, "passed")

    def _verified(self, case: Case, kernel: str, result: Result) -> Trial:
        trial = Trial(self._problem(case), self.function(case.op, kernel), self.settings.tolerance)
        try:
            trial.verify()
        finally:
            result.deterministic = trial.deterministic
            self._draws_reached[case, kernel] = trial.draw
            _note_observed(trial, result)
        result.error_ratio = trial.error_ratio
        if seen := trial.observation:
            result.traffic = Traffic(
                launches=seen.launches,
                bytes_loaded=seen.bytes_loaded,
                bytes_stored=seen.bytes_stored,
                least_bytes=sum(least_traffic(trial.problem)),
            )
        return trial

    def _time(self, trials: Sequence[Trial], results: Sequence[Result]) -> None:
        try:
            with phase(Phase.TIME):
                timings = self._timer.time(trials)
        finally:
            for trial, result in zip(trials, results, strict=True):
                self._draws_reached[trial.problem.case, result.kernel] = trial.draw
        for trial, result, timing in zip(trials, results, timings, strict=True):
            result.error_ratio, result.deterministic = trial.error_ratio, trial.deterministic
            result.timing = timing
            if timing is None:
                result.notes.append("not timed: it started no work on the device")
            elif timing.floor_us is not None:
                timing.roof = self._roof(trial.problem)

    def _roof(self, problem: Problem) -> Roof:
        ceilings = self._timer._ceilings
        roof = Roof(gb_per_s=ceilings.bytes_per_us() / 1e3)
        if problem.op.matrix_dtype:
            roof.matrix_dtype = problem.op.matrix_dtype(problem.case)
            roof.tflop_per_s = ceilings.flop_per_us(roof.matrix_dtype) / 1e6
        return roof

    def _problem(self, case: Case) -> Problem:
        if self._last_problem is None or self._last_problem.case != case:
            self._last_problem = None
            problem = Problem(registry().op(case.op), case, self.settings.seed, self.device)
            self._require_memory(problem.bytes_needed())
            self._last_problem = problem
        return self._last_problem

    def _require_memory(self, needed: int) -> None:
        # Asking takes longer than a tiny kernel does, and cannot matter to one.
        if needed > self._last_free // 1000:
            free = self._last_free = self.device.free_bytes()
            if needed > free:
                raise Unavailable(
                    f"needs {needed / 2**30:,.1f} GiB of memory; {free / 2**30:,.1f} GiB is free"
                )

    def function(self, op: str, name: str) -> Callable[..., Any]:
        if (op, name) not in self.functions:
            with kernel_code():
                self.functions[op, name] = self._load(op, name)
        return self.functions[op, name]

    def _load(self, op: str, name: str) -> Callable[..., Any]:
        if is_user_kernel(name):
            return load_user_kernel(self._moved.get(name, name))
        kernel = next(k for k in registry().kernels(self.backend) if (k.op, k.name) == (op, name))
        if self.settings.simulated and not kernel.simulated:
            raise Declined(f"the simulator cannot execute the {name} kernel")
        return kernel.load(self.device)


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Declined as error:
        raise Unavailable(str(error)) from None
    except Exception as error:
        raise UsageError(storable(describe(error))) from None


def _note_observed(trial: Trial, result: Result) -> None:
    if seen := trial.observation:
        result.notes += seen.notes
        result.builds = [Build(**build) for build in seen.builds]


def _require_same_bits(trials: Sequence[Trial], kernels: Sequence[str]) -> None:
    for trial, kernel in zip(trials, kernels, strict=True):
        if trial.deterministic is False:
            raise KernelFault(f"{_NOT_BITWISE}: {kernel} differs from itself from call to call")
    first, second = (trial.accepted for trial in trials)
    for draw in first.keys() & second.keys():
        for name, tensor in first[draw].items():
            if difference := first_difference(tensor, second[draw][name]):
                pair = " and ".join(kernels)
                raise KernelFault(f"{_NOT_BITWISE}: {pair} differ in {name}, in {difference}")
