"""hwbench's timer beside Triton's do_bench and nvbench: `python benchmarks/timers.py`.

It needs an NVIDIA GPU, CuPy and the `cuda-bench` package. The kernels spin on the device's own
nanosecond clock, so their true length is known.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import cuda.bench as nvbench
import cupy
import torch
from triton.testing import do_bench

import hwbench
from turns import print_device, print_header, print_row

SPINS_US = (2, 5, 20, 100)
RUNS = 5
REPEATED_CASES = [
    "sum_lstm[batch=4096]",
    "rms_norm[rows=8192,cols=4096,dtype=bfloat16]",
    "softmax[rows=4096,cols=4096,dtype=bfloat16]",
    "matmul[m=4096,n=4096,k=4096,dtype=bfloat16]",
]
SPIN = cupy.RawKernel(
    """
    extern "C" __global__ void spin(long long ns) {
      long long start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      while (now - start < ns);
    }""",
    "spin",
)


def spin(microseconds: int, stream: Any) -> None:
    SPIN((1,), (1,), (1000 * microseconds,), stream=stream)


def with_wall_ms(measure: Callable[[], float]) -> tuple[float, float]:
    started = time.perf_counter()
    return measure(), (time.perf_counter() - started) * 1000


def repeated(measure: Callable[[], float]) -> tuple[float, float]:
    """The medians of the reading and of the wall time that it took."""
    readings, walls = zip(*(with_wall_ms(measure) for _ in range(RUNS)), strict=True)
    return median(readings), median(walls)


def by_nvbench(work: list[tuple[int, Any]]) -> list[tuple[float, float]]:
    """Work with no stream of its own goes on the one that nvbench times."""

    def benchmark(state: Any) -> None:
        microseconds, side = work[state.get_int64("work")]
        stream = side or cupy.cuda.Stream.from_external(state.get_stream())
        state.exec(lambda _: spin(microseconds, stream), batched=False)

    nvbench.register(benchmark).add_int64_axis("work", range(len(work)))
    with TemporaryDirectory() as folder:
        path = Path(folder) / "nvbench.json"
        nvbench.run_all_benchmarks(["nvbench", "--timeout", "3", "--quiet", "--json", str(path)])
        states = json.loads(path.read_text())["benchmarks"][0]["states"]

    def value(state: Any, tag: str) -> float:
        summary = next(found for found in state["summaries"] if found["tag"] == tag)
        return float(summary["data"][0]["value"])

    return [
        (value(state, "nv/cold/time/gpu/median") * 1e6, value(state, "nv/cold/walltime") * 1e3)
        for state in states
    ]


def accuracy() -> None:
    side = cupy.cuda.Stream(non_blocking=True)
    work = [*((length, None) for length in SPINS_US), (100, side)]

    def by_hwbench(run: Callable[[], None]) -> float:
        return hwbench.time(run).median_us

    def by_do_bench(run: Callable[[], None]) -> float:
        reading = do_bench(run, return_mode="median") * 1000
        torch.cuda.synchronize()
        return reading

    _, first_ms = with_wall_ms(partial(by_hwbench, partial(spin, 2, None)))
    rows = [
        [repeated(partial(timer, partial(spin, *item))) for timer in (by_hwbench, by_do_bench)]
        for item in work
    ]
    print_device()
    print_header("Work", "hwbench", "do_bench", "nvbench")
    for (length, stream), row, theirs in zip(work, rows, by_nvbench(work), strict=True):
        cells = [f"{us:.2f} µs in {ms:.0f} ms" for us, ms in [*row, theirs]]
        print_row(f"Spin {length} µs{' on a side stream' if stream else ''}", *cells)
    print(f"\nhwbench's first measurement, with start-up and warm-up, took {first_ms:.0f} ms.\n")


def repeatability() -> None:
    medians: dict[tuple[str, str], list[float]] = {}
    for _ in range(RUNS):
        for result in hwbench.run(backend="cuda", case=REPEATED_CASES).results:
            assert result.timing, result.reason
            medians.setdefault((result.case, result.kernel), []).append(result.timing.median_us)
    print_header("Case", "Kernel", "Lowest", "Highest", "Spread")
    for (case, kernel), times in medians.items():
        low, high = min(times), max(times)
        print_row(f"`{case}`", kernel, f"{low:.1f}", f"{high:.1f}", f"{high / low - 1:.1%}")


if __name__ == "__main__":
    accuracy()
    repeatability()
