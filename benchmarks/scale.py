"""What a case costs beyond its kernel, and how a run grows: `python benchmarks/scale.py`.

It times the whole command, with `--test precision --json`, on tiny cpu cases. A case's cost is
the slope between two runs, so that starting up is left out. Nothing else is: it includes the
inputs, the float64 references and their bounds, the checks, the table and the result file.
"""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from hwbench.bench import Bench
from hwbench.plugins import registry
from hwbench.result_file import read_report
from hwbench.settings import Settings
from hwbench.suite_file import read_suite
from hwbench.verdict.problem import Problem

TARGET_MS = 5.0
OPS = {
    "matmul": "m: {few}, n: {hundred}, k: 8",
    "softmax": "rows: {few}, cols: {hundred}",
    "rms_norm": "rows: {few}, cols: {hundred}",
    "sum_lstm": "batch: {few}, dim: {hundred}",
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


@cache
def measure(op: str, count: int, folder: Path) -> Cost:
    sizes = OPS[op].format(few=f"{{from: 1, to: {count // 100}}}", hundred="{from: 1, to: 100}")
    (folder / "suite.yaml").write_text(f"version: 1\ncases:\n  - {{op: {op}, {sizes}}}\n")
    options = [
        "--backend",
        "cpu",
        "--test",
        "precision",
        "--suite",
        "suite.yaml",
        "--json",
        "r.json",
    ]
    command = [sys.executable, "-m", "hwbench", "run", "--kernel", "torch", *options]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [run, *run.children()]))
            time.sleep(0.05)
    seconds = time.perf_counter() - started
    statuses = [result.status for result in read_report(folder / "r.json").results]
    assert (run.returncode, statuses) == (0, ["passed"] * count)
    return Cost(seconds, peak / 1e6)


def parts_ms(suite: Path) -> tuple[float, float]:
    """For a case of this suite: the time in its kernel's calls, and in its references."""
    bench, cases = Bench(Settings("cpu")), [request.case for request in read_suite(suite)][::10]
    op = registry().op(cases[0].op)
    kernel, calls, references = bench.function(op.name, "torch"), [], []

    @wraps(kernel)
    def clocked(**arguments: Any) -> Any:
        started = time.perf_counter()
        returned = kernel(**arguments)
        calls.append(time.perf_counter() - started)
        return returned

    bench.evaluate(cases[0], "torch", timed=False)
    bench.functions[op.name, "torch"] = clocked
    for case in cases:
        assert bench.evaluate(case, "torch", timed=False).status == "passed"
        problem = Problem(op, case, 0, bench.device)
        problem.values(0), problem.values(1)
        started = time.perf_counter()
        problem.expected(0), problem.expected(1)
        references.append(time.perf_counter() - started)
    return 1e3 * sum(calls) / len(cases), 1e3 * fmean(references)


def print_costs(folder: Path) -> None:
    print(f"| Op | Added to a case | References and bounds | The rest | Under {TARGET_MS:g} ms |")
    print("|---" * 5 + "|")
    for op in OPS:
        few, more = (measure(op, count, folder) for count in (100, 2_000))
        kernel, references = parts_ms(folder / "suite.yaml")
        added = 1e3 * (more.seconds - few.seconds) / 1_900 - kernel
        figures = " | ".join(f"{ms:.1f} ms" for ms in (added, references, added - references))
        print(f"| `{op}` | {figures} | {'met' if added < TARGET_MS else 'MISSED'} |", flush=True)


def print_growth(folder: Path) -> None:
    base, small, large = (measure("softmax", count, folder) for count in (100, 1_000, 10_000))
    print("\n| `softmax` cases | 100 | 1,000 | 10,000 | From 1,000 to 10,000 | At most 10× |")
    print("|---" * 6 + "|")
    for name in ("seconds", "megabytes"):
        figures = [getattr(cost, name) for cost in (base, small, large)]
        growth = figures[2] / figures[1]
        cells = " | ".join(f"{figure:,.1f}" for figure in figures)
        print(f"| {name} | {cells} | {growth:.2f}× | {'met' if growth <= 10 else 'MISSED'} |")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        print_costs(Path(name))
        print_growth(Path(name))
