"""Finds the timed results that differ in one size alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hwbench.results.records import Result

LEAST_SIZES = 3
_SIZE = re.compile(r"(?<=[\[,])(\w+)=([1-9][0-9]{0,15})(?=[,\]])")


@dataclass(frozen=True)
class Sweep:
    device: str
    cases: str
    """The cases' id, with `*` for the size that varies."""
    parameter: str
    points: list[tuple[int, Result]]

    @property
    def sizes(self) -> set[int]:
        return {size for size, _ in self.points}


def sweeps(results: Iterable[Result]) -> list[Sweep]:
    """Longest first. Only the ids are read, so the op's plugin need not be installed."""
    groups = defaultdict(list)
    for result in results:
        for size in _SIZE.finditer(result.case) if result.timing else ():
            cases = f"{result.case[: size.start(2)]}*{result.case[size.end(2) :]}"
            groups[result.device, cases, size[1]].append((int(size[2]), result))
    found = (
        Sweep(*key, sorted(points, key=lambda point: point[0])) for key, points in groups.items()
    )
    long_enough = [sweep for sweep in found if len(sweep.sizes) >= LEAST_SIZES]
    return sorted(long_enough, key=lambda sweep: -len(sweep.sizes))
