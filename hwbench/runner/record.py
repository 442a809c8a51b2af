"""Which results a run has, and which it still lacks."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from hwbench.core.errors import UsageError
from hwbench.core.sources import digest
from hwbench.core.text import storable
from hwbench.plan.known_failures import KnownFailures
from hwbench.plugins.registry import registry
from hwbench.results.records import CaseError, DeviceInfo, Environment, Report, Result
from hwbench.runner.executor import Pool
from hwbench.runner.gaps import gaps
from hwbench.runner.journal import Journal

# The pool's number, the step's, and the kernel.
Slot = tuple[int, int, str]


class RunRecord:
    """Each result has one slot, so none can be counted twice. Callers take turns."""

    def __init__(
        self,
        environment: Environment,
        pools: Sequence[Pool],
        replicate: bool,
        named_ops: Sequence[str] = (),
        known: KnownFailures | None = None,
    ) -> None:
        self.environment, self.pools, self.replicate = environment, pools, replicate
        self.journal: Journal | None = None
        self.unplanned: list[str] = []
        """What was asked for, and could not be made into cases."""
        self._named_ops, self._known = named_ops, known or KnownFailures()
        self._results: dict[Slot, Result] = {}
        self._errors: dict[Slot, CaseError] = {}
        self._loaded: set[str] = set()
        for pool in pools:
            self.add_loaded(pool.workers[0].loaded)

    def lacking(self, pool: int, index: int) -> list[str]:
        """The kernels of a step that have neither a result nor an error."""
        slots = ((pool, index, name) for name in self.pools[pool].steps[index].kernels)
        return [slot[2] for slot in slots if slot not in self._results and slot not in self._errors]

    def add_device(self, device: DeviceInfo) -> None:
        known = self.environment.devices.setdefault(device.label, device)
        if change := _difference(known, device):
            raise UsageError(f"{device.label} has changed since its earlier results: {change}")
        if self.journal and known is device:
            self.journal.add_device(device)

    def add_loaded(self, loaded: Mapping[str, str]) -> None:
        """Before the results that depend on these files."""
        fresh = {Path(path): loaded[path] for path in loaded.keys() - self._loaded}
        self._loaded.update(loaded)
        packages = {storable(str(path)): found for path, found in fresh.items() if path.is_dir()}
        sources = {storable(os.path.relpath(p)): d for p, d in fresh.items() if not p.is_dir()}
        self.environment.add_loaded(sources, packages)
        if self.journal and fresh:
            self.journal.add_loaded(sources, packages)

    def add(self, pool: int, index: int, outcome: Result | CaseError) -> None:
        """Adding the same result again saves its later state. Any other is a repeat."""
        slot = pool, index, outcome.kernel
        if isinstance(outcome, CaseError):
            self._errors[slot] = outcome
            return
        self._known.mark(outcome, self.environment.devices.get(outcome.device, self.environment))
        if self._results.setdefault(slot, outcome) is outcome and self.journal:
            self.journal.add_result(f"{pool} {index} {outcome.kernel}", outcome)

    @property
    def finished(self) -> bool:
        return all(slot in self._results or slot in self._errors for slot in self._slots())

    def report(self) -> Report:
        self.environment.problems.update(registry().problems)
        slots = self._slots()
        results = [self._results[slot] for slot in slots if slot in self._results]
        report = Report(
            environment=self.environment,
            interrupted=len(results) < len(slots),
            results=results,
            errors=[self._errors[slot] for slot in slots if slot in self._errors],
            gaps=self._gaps() if self.finished else [],
        )
        # Results taken over from an earlier run are marked by the files as they are now.
        self._known.apply(report)
        return report

    def take_over(self, earlier: Report) -> None:
        """Adopt the results of an earlier run, if they are what this run would have found."""
        before, now = earlier.environment, self.environment
        if before.fingerprint != now.fingerprint:
            raise UsageError(f"it is from another command: {before.command}")
        then, present = {**before.sources, **before.packages}, {**now.sources, **now.packages}
        for path in {**then, **present}:
            if then.get(path) != (present.get(path) or digest(Path(path))):
                raise UsageError(f"{path} has changed since")
        now.add_loaded(before.sources, before.packages)
        now.started, now.devices = before.started, dict(before.devices)
        now.notes, now.reused = list(dict.fromkeys(before.notes + now.notes)), len(earlier.results)

        free: dict[tuple[str, ...], list[Slot]] = defaultdict(list)
        for slot in self._slots():
            pool = self.pools[slot[0]]
            step, name = pool.steps[slot[1]], self._pool_name(pool.environment)
            free[name, step.case.id, slot[2], str(step.tolerance or "derived")].append(slot)
        for result in earlier.results:
            name = self._pool_name(earlier.device_of(result))
            if not (slots := free[name, result.case, result.kernel, result.bound]):
                raise UsageError(
                    f"it holds {result.kernel} on {result.case} on {result.device}, "
                    "which this run does not"
                )
            self._results[slots.pop(0)] = result

    def _slots(self) -> list[Slot]:
        slots = [
            (number, index, kernel)
            for number, pool in enumerate(self.pools)
            for index, step in enumerate(pool.steps)
            for kernel in step.kernels
        ]
        # A case's results stay together, whichever devices they come from.
        return sorted(slots, key=lambda slot: slot[1])

    def _gaps(self) -> list[str]:
        found = list(self.unplanned)
        for number, pool in enumerate(self.pools):
            outcomes = [
                (step, [self._results[number, index, name] for name in step.kernels])
                for index, step in enumerate(pool.steps)
                if not any((number, index, name) in self._errors for name in step.kernels)
            ]
            where = f"{pool.environment.label}: " * (len(self.pools) > 1)
            found += [where + gap for gap in gaps(outcomes, self._named_ops)]
        return found

    def _pool_name(self, device: DeviceInfo) -> str:
        return device.label if self.replicate else device.pool


def _difference(before: DeviceInfo, now: DeviceInfo) -> str | None:
    then, present = (
        {"the device": one.device, "its arithmetic": one.arithmetic or "as usual", **one.versions}
        for one in (before, now)
    )
    # A reboot into a patched system is a usual reason to resume.
    for name in sorted((then.keys() | present.keys()) - {"system"}):
        if then.get(name) != present.get(name):
            return f"{name} was {then.get(name)}, and is {present.get(name)}"
    return None
