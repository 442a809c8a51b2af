"""What the benchmarks share: our kernels pass their checks, and all sides are timed in turns."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

import hwbench

REPEATS = 5
# In the order in which `backend.ops` prefers them.
OURS = ("cuda", "triton")


def print_device() -> None:
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", "\n")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def cases_named(cases: Iterable[str]) -> list[str]:
    """Those of the ops on the command line, or all."""
    ops = sys.argv[1:]
    chosen = [case for case in cases if not ops or case.partition("[")[0] in ops]
    return chosen or sys.exit(f"no case is of {', '.join(ops)}")


def kernel_of(case: str, name: str) -> Callable[..., Any]:
    return getattr(hwbench.open_backend("cuda", kernel=name).ops, case.partition("[")[0])


def require_passes(cases: Sequence[str], kernels: Sequence[str]) -> None:
    report = hwbench.run(backend="cuda", case=cases, kernel=kernels, test="precision")
    assert report.exit_status == 0, [r.failure_text() for r in report.results if r.reason]


def checked_floors(ops: Sequence[str], **chosen: Any) -> dict[str, tuple[float, list[str]]]:
    """For each case of these ops, its floor and our kernels that take it."""
    native = dir(hwbench.open_backend("cuda", kernel="cuda").ops)
    kernels = OURS if any(op in native for op in ops) else "triton"
    report = hwbench.run(backend="cuda", kernel=kernels, op=ops, **chosen)
    assert all(r.status in ("passed", "unsupported") for r in report.results), [
        r.failure_text() for r in report.results if r.reason
    ]
    found: dict[str, tuple[float, list[str]]] = {}
    for result in report.results:
        if result.kernel in OURS and result.timing and result.timing.floor_us:
            found.setdefault(result.case, (result.timing.floor_us, []))[1].append(result.kernel)
    return found


def print_comparison_header() -> None:
    print_header("Case", *OURS, "Floor", "Preferred / floor", "Each peer, and peer / preferred")


def print_comparison(case: str, floor: float, times: Mapping[str, float]) -> None:
    ours = next(times[name] for name in OURS if name in times)
    peers = {name: time for name, time in times.items() if name not in OURS}
    own = (f"{times[name]:.2f}" if name in times else "" for name in OURS)
    others = "; ".join(f"{name} {time:.2f}, {time / ours:.2f}×" for name, time in peers.items())
    print_row(f"`{case}`", *own, f"{floor:.2f}", f"{ours / floor:.2f}", others)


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
