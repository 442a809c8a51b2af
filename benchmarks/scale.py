"""What a tiny case costs, and how a run grows: `python benchmarks/scale.py`.

It times the whole command, with `--test precision --json`, on tiny cpu cases. A case's cost is
the slope between two runs, so that starting up is left out. Nothing else is: it includes the
kernel, the inputs, the float64 references and their bounds, the checks and the result file.

The CPU time is that of the command and its worker, which take turns. Unlike the elapsed time beside
it, it leaves out waiting for other programs.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import hwbench
from turns import print_header, print_row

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
    report = hwbench.Report.model_validate_json((folder / "r.json").read_bytes())
    statuses = [result.status for result in report.results]
    assert (run.returncode, statuses) == (0, ["passed"] * count)
    return cost


def print_costs(folder: Path) -> None:
    print_header("Op", "CPU time of a case", "Elapsed")
    for op, sizes in OPS.items():
        few, more = (
            measure(op, sizes.format(few=up_to(count // 100), hundred=up_to(100)), count, folder)
            for count in (FEW, MORE)
        )
        added = more.cpu_seconds - few.cpu_seconds, more.elapsed_seconds - few.elapsed_seconds
        print_row(f"`{op}`", *(f"{1e3 * seconds / (MORE - FEW):.1f} ms" for seconds in added))


def print_growth(folder: Path) -> None:
    # In three dimensions, so that even the largest of many cases is tiny.
    costs = [
        measure(
            "matmul", f"m: {up_to(count // 100)}, n: {up_to(10)}, k: {up_to(10)}", count, folder
        )
        for count in (100, 1_000, 10_000)
    ]
    print()
    print_header("`matmul` cases", "100", "1,000", "10,000")
    for name in vars(costs[0]):
        print_row(name.replace("_", " "), *(f"{getattr(cost, name):,.1f}" for cost in costs))


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        print_costs(Path(name))
        print_growth(Path(name))
