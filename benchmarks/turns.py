"""What the benchmarks share: our kernels pass their checks, and all sides are timed in turns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

import hwbench

REPEATS = 5


def print_device() -> None:
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", "\n")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def kernel_of(case: str, name: str) -> Callable[..., Any]:
    return getattr(hwbench.open_backend("cuda", kernel=name).ops, case.partition("[")[0])


def require_passes(cases: Sequence[str], kernels: Sequence[str]) -> None:
    report = hwbench.run(backend="cuda", case=cases, kernel=kernels, test="precision")
    assert report.exit_status == 0, [r.failure_text() for r in report.results if r.reason]


def calls_of(case: str, kernels: Sequence[str], arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: partial(kernel_of(case, name), **arguments) for name in kernels}


def median_times(
    sides: Mapping[str, Callable[[], object]],
    prepare: Mapping[str, Callable[[], object]] | None = None,
) -> dict[str, float]:
    """In microseconds, from a cold cache."""
    runs = [hwbench.time_in_turns(sides, prepare=prepare) for _ in range(REPEATS)]
    assert all(timing.timer == "profiler" for run in runs for timing in run.values())
    return {name: median(run[name].median_us for run in runs) for name in sides}
