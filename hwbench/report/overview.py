"""One or more result files as one, with the summaries that the formats share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import TypeVar

from hwbench.report import known, text
from hwbench.report.models import model_summaries
from hwbench.results.records import DeviceInfo, Report, Result

_Key = TypeVar("_Key", bound=Hashable)
SIMULATED = (
    "Simulated results were worked out on a CPU. They check the kernel's logic, "
    "and say nothing of its speed. The chip's compiler never saw a pass marked 'not compiled'."
)


def grouped(results: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


@dataclass(frozen=True)
class Column:
    """A column of the op × backend matrix."""

    backend: str
    device: str
    simulated: bool


class Overview:
    def __init__(self, runs: Mapping[str, Report]) -> None:
        self.runs = runs
        self.devices: dict[str, DeviceInfo] = {}
        self.results: list[Result] = []
        labels = [label for report in runs.values() for label in report.environment.devices]
        for name, report in runs.items():
            # Two files may each have a device 0.
            prefix = f"{name}/" if len(set(labels)) < len(labels) else ""
            devices = report.environment.devices.items()
            self.devices.update({prefix + label: device for label, device in devices})
            self.results += [
                result.model_copy(update={"device": prefix + result.device}) if prefix else result
                for result in report.results
            ]
        self.failures = [result for result in self.results if result.fails_the_run]
        self.known_failures = [result for result in self.results if result.known_failure]
        self.known_entries = known.added_up(e for run in runs.values() for e in run.known_failures)
        self.without_kernel = text.without_kernel(run.environment for run in runs.values())
        self.simulated = sum(result.mode == "sim" for result in self.results)

    @property
    def checked_nothing(self) -> bool:
        return not any(result.is_checked for result in self.results)

    @property
    def unfinished(self) -> list[str]:
        return [name for name, report in self.runs.items() if report.interrupted]

    @property
    def verdict(self) -> str:
        if self.failures:
            return "Failed"
        if self.checked_nothing:
            return "Nothing was checked"
        if self.unfinished:
            return "Unfinished"
        if self.shortfalls():
            return "Not all was checked"
        passes = [result for result in self.results if result.status == "passed"]
        words = ["Passed in simulation" if {r.mode for r in passes} == {"sim"} else "Passed"]
        if uncompiled := sum(result.passed_uncompiled for result in passes):
            words.append("not compiled" if uncompiled == len(passes) else "not all compiled")
        if count := len(self.known_failures):
            words.append(f"with {count} known failure{'s' * (count > 1)}")
        return ", ".join(words)

    def shortfalls(self) -> list[str]:
        """What was asked for and not shown, through no wrong answer of a kernel's."""
        return [
            said
            for report in self.runs.values()
            for said in (*(words for words, _ in text.errors(report.errors)), *report.all_gaps())
        ]

    def cautions(self) -> list[str]:
        """What a reader must know before trusting the verdict."""
        said = [f"{name} is unfinished: some of its cases did not run" for name in self.unfinished]
        said += self.shortfalls()
        said += [f"the error bound was {r.bound}" for r in self.results if r.bound != "derived"]
        said += text.arithmetic(self.devices.values()) + text.doubtful_floors(self.results)
        said += text.unchecked(self.results) + known.outdated(self.known_entries)
        for report in self.runs.values():
            problems = report.environment.problems.items()
            said += [f"{name} is broken: {problem}" for name, problem in problems]
            said += [*report.environment.notes, *model_summaries(report)]
        return list(dict.fromkeys(said))

    def column_of(self, result: Result) -> Column:
        device = self.devices[result.device]
        return Column(device.backend, device.device, device.simulated)

    def matrix(self) -> tuple[list[Column], dict[str, list[list[Result]]]]:
        """The columns, and for each op its results in each of them."""
        column = self.column_of
        columns = sorted(grouped(self.results, column), key=lambda found: found.simulated)
        rows = {
            op: grouped(own, column) for op, own in grouped(self.results, lambda r: r.op).items()
        }
        return columns, {op: [row.get(found, []) for found in columns] for op, row in rows.items()}

    def relative_times(self) -> dict[str, float]:
        """Each device's time over the median of like devices on the same case, averaged."""

        def like(result: Result) -> Hashable:
            assert result.timing
            how = (result.timing.cache, result.timing.timer)
            return result.case, result.kernel, self.devices[result.device].device, how

        ratios = defaultdict(list)
        for group in grouped((result for result in self.results if result.timing), like).values():
            times = {result.device: result.timing.median_us for result in group if result.timing}
            if len(times) > 1:
                usual = median(times.values())
                for label, time in times.items():
                    ratios[label].append(time / usual)
        return {label: geometric_mean(own) for label, own in ratios.items()}
