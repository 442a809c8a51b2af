"""What a case costs beyond its kernel, and how a run grows: `python benchmarks/scale.py`.

It times the whole command, with `--test precision --json`, on tiny cpu cases. A case's cost is
the slope between two runs, so that starting up is left out. Nothing else is: it includes the
inputs, the float64 references and their bounds, the checks, the table and the result file.

Targets are held against the CPU time of the command and its worker, which take turns. Unlike the
elapsed time beside it, that leaves out waiting for other programs.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from hwbench.core.settings import Settings
from hwbench.plan.suite_file import read_suite
from hwbench.plugins.registry import registry
from hwbench.results.file import read_report
from hwbench.verify.problem import Problem
from hwbench.worker.bench import Bench

TARGET_MS = 5.0
FEW, MORE = 100, 1_500
OPS = {
    "matmul": "m: {few}, n: {hundred}, k: 8",
    "softmax": "rows: {few}, cols: {hundred}",
    "rms_norm": "rows: {few}, cols: {hundred}",
    "sum_lstm": "batch: {few}, dim: {hundred}",
}
COMMAND = (
    "-m hwbench run --backend cpu --kernel torch --test precision --suite s.yaml --json r.json"
)


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    elapsed_seconds: float
    peak_megabytes: float


def up_to(last: int) -> str:
    return f"{{from: 1, to: {last}}}"


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure(op: str, sizes: str, count: int, folder: Path) -> Cost:
    (folder / "s.yaml").write_text(f"version: 1\ncases:\n  - {{op: {op}, {sizes}}}\n")
    command, quiet = [sys.executable, *COMMAND.split()], subprocess.DEVNULL
    started, cpu_before, peak = time.perf_counter(), children_cpu_seconds(), 0
    with psutil.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [run, *run.children()]))
            time.sleep(0.1)
    cost = Cost(children_cpu_seconds() - cpu_before, time.perf_counter() - started, peak / 1e6)
    statuses = [result.status for result in read_report(folder / "r.json").results]
    assert (run.returncode, statuses) == (0, ["passed"] * count)
    return cost


def parts_ms(suite: Path) -> tuple[float, float]:
    """For a case of this suite: the CPU time in its kernel's calls, and in its references."""
    bench, cases = Bench(Settings("cpu")), [request.case for request in read_suite(suite)][::11]
    op = registry().op(cases[0].op)
    kernel, calls, references = bench.function(op.name, "torch"), [], []

    @wraps(kernel)
    def clocked(**arguments: Any) -> Any:
        started = time.process_time()
        returned = kernel(**arguments)
        calls.append(time.process_time() - started)
        return returned

    bench.evaluate(cases[0], "torch", timed=False)
    bench.functions[op.name, "torch"] = clocked
    for case in cases:
        assert bench.evaluate(case, "torch", timed=False).status == "passed"
        problem = Problem(op, case, 0, bench.device)
        problem.values(0), problem.values(1)
        started = time.process_time()
        problem.expected(0), problem.expected(1)
        references.append(time.process_time() - started)
    return 1e3 * sum(calls) / len(cases), 1e3 * fmean(references)


def print_costs(folder: Path) -> None:
    print(
        "| Op | Added to a case | References and bounds | The rest | Added, elapsed "
        f"| Under {TARGET_MS:g} ms |\n{'|---' * 6}|"
    )
    for op, sizes in OPS.items():
        few, more = (
            measure(op, sizes.format(few=up_to(count // 100), hundred=up_to(100)), count, folder)
            for count in (FEW, MORE)
        )
        kernel, references = parts_ms(folder / "s.yaml")
        added = 1e3 * (more.cpu_seconds - few.cpu_seconds) / (MORE - FEW) - kernel
        elapsed = 1e3 * (more.elapsed_seconds - few.elapsed_seconds) / (MORE - FEW) - kernel
        parts = (added, references, added - references, elapsed)
        figures = " | ".join(f"{ms:.1f} ms" for ms in parts)
        print(f"| `{op}` | {figures} | {'met' if added < TARGET_MS else 'MISSED'} |", flush=True)


def print_growth(folder: Path) -> None:
    # In three dimensions, so that even the largest of many cases is tiny.
    costs = [
        measure(
            "matmul", f"m: {up_to(count // 100)}, n: {up_to(10)}, k: {up_to(10)}", count, folder
        )
        for count in (100, 1_000, 10_000)
    ]
    print("\n| `matmul` cases | 100 | 1,000 | 10,000 | From 1,000 to 10,000 | At most 10× |")
    print("|---" * 6 + "|")
    for name in vars(costs[0]):
        figures = [getattr(cost, name) for cost in costs]
        growth = figures[2] / figures[1]
        cells = " | ".join(f"{figure:,.1f}" for figure in figures)
        verdict = "met" if growth <= 10 else "MISSED"
        print(f"| {name.replace('_', ' ')} | {cells} | {growth:.2f}× | {verdict} |")


if __name__ == "__main__":
    # Threads that spin while they wait would be counted in `parts_ms`.
    torch.set_num_threads(1)
    with TemporaryDirectory() as name:
        print_costs(Path(name))
        print_growth(Path(name))
