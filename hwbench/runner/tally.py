"""Which results a run has, and which it still lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hwbench.core.errors import UsageError
from hwbench.plan.steps import Step
from hwbench.results.records import DeviceInfo, Environment, Report, Result
from hwbench.runner.executor import Team
from hwbench.runner.journal import Journal


class Ledger:
    """Each result has one slot, so none can be counted twice. Callers take turns."""

    def __init__(
        self, environment: Environment, teams: Sequence[Team], replicate: bool, paired: bool
    ) -> None:
        self.environment, self.teams = environment, teams
        self.journal: Journal | None = None
        self.replicate, self._paired = replicate, paired
        self._results: dict[tuple[int, int, str], Result] = {}

    def lacking(self, team: int, index: int) -> Step | None:
        """What is left of a team's step."""
        step = self.teams[team].steps[index]
        kernels = [name for name in step.kernels if (team, index, name) not in self._results]
        if not kernels:
            return None
        return step if self._paired else replace(step, kernels=kernels)

    def add_device(self, device: DeviceInfo) -> None:
        known = self.environment.devices.setdefault(device.label, device)
        if change := _difference(known, device):
            raise UsageError(f"{device.label} has changed since its earlier results: {change}")
        if self.journal and known is device:
            self.journal.add_device(device)

    def add(self, team: int, index: int, result: Result) -> None:
        """Adding the same result again saves its later state. Any other is a repeat."""
        if (
            self._results.setdefault((team, index, result.kernel), result) is result
            and self.journal
        ):
            self.journal.add_result(f"{team} {index} {result.kernel}", result)

    def report(self) -> Report:
        slots = [
            (team, index, kernel)
            for team in range(len(self.teams))
            for index, step in enumerate(self.teams[team].steps)
            for kernel in step.kernels
        ]
        # A case's results stay together, whichever devices they come from.
        slots.sort(key=lambda slot: slot[1])
        results = [self._results[slot] for slot in slots if slot in self._results]
        return Report(
            environment=self.environment, interrupted=len(results) < len(slots), results=results
        )

    def take_over(self, earlier: Report) -> None:
        """Adopt the results of an earlier run, if they are what this run would have found."""
        before, now = earlier.environment, self.environment
        if before.fingerprint != now.fingerprint:
            raise UsageError(f"it is from another command: {before.command}")
        for path in before.sources.keys() | now.sources.keys():
            if before.sources.get(path) != now.sources.get(path):
                raise UsageError(f"{path} has changed since")
        now.started, now.devices = before.started, dict(before.devices)
        now.notes = list(dict.fromkeys(before.notes + now.notes))

        free: dict[tuple[str, ...], list[tuple[int, int, str]]] = defaultdict(list)
        for number, team in enumerate(self.teams):
            name = self._team_name(team.environment)
            for index, step in enumerate(team.steps):
                for kernel in step.kernels:
                    key = (name, step.case.id, kernel, str(step.tolerance or "derived"))
                    free[key].append((number, index, kernel))
        for result in earlier.results:
            name = self._team_name(earlier.device_of(result))
            if not (slots := free[name, result.case, result.kernel, result.bound]):
                raise UsageError(
                    f"it holds {result.kernel} on {result.case} on {result.device}, "
                    "which this run does not"
                )
            self._results[slots.pop(0)] = result

    def _team_name(self, device: DeviceInfo) -> str:
        return device.label if self.replicate else device.pool


def _difference(before: DeviceInfo, now: DeviceInfo) -> str | None:
    then, present = ({"the device": one.device, **one.versions} for one in (before, now))
    # A reboot into a patched system is a usual reason to resume.
    for name in sorted((then.keys() | present.keys()) - {"system"}):
        if then.get(name) != present.get(name):
            return f"{name} was {then.get(name)}, and is {present.get(name)}"
    return None
