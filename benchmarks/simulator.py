"""How fast hwbench simulates a Triton kernel with every check on, beside TRITON_INTERPRET=1.

    python benchmarks/simulator.py

Each side runs in a process of its own, since that variable cannot be undone, and they take turns.
Both run the same source on the same inputs, and both answers are checked. Times are the medians
of a warm launcher's calls. The chip's compiler, whose answer is cached, is left out.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench_portable.chips import Chip
from hwbench_portable.simulator.device import SimulatedDevice


@triton.jit
def softmax_kernel(x: tl.tensor, y: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * cols
    logits = tl.load(x + start + at, mask=at < cols, other=float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 0))
    tl.store(y + start + at, powers / tl.sum(powers, 0), mask=at < cols)


@triton.jit
def matmul_kernel(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, size: tl.tensor, TILE: tl.constexpr, K: tl.constexpr
) -> None:
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ks = tl.arange(0, K)
    left, right = a + rows[:, None] * size + ks[None, :], b + ks[:, None] * size + cols[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, K):
        a_tile = tl.load(left, mask=ks[None, :] < size - start, other=0.0)
        b_tile = tl.load(right, mask=ks[:, None] < size - start, other=0.0)
        total = tl.dot(a_tile, b_tile, total)
        left += K
        right += K * size
    inside = (rows[:, None] < size) & (cols[None, :] < size)
    tl.store(c + rows[:, None] * size + cols[None, :], total.to(tl.float16), mask=inside)


Work = tuple[Callable[[], Tensor], Tensor]


def softmax(rows: int, cols: int) -> Work:
    x = torch.randn(rows, cols)

    def launch() -> Tensor:
        y = torch.empty_like(x)
        softmax_kernel[(rows,)](x, y, cols, triton.next_power_of_2(cols))
        return y

    return launch, x.softmax(-1)


def matmul(size: int, tile: int, k: int) -> Work:
    a, b = torch.randn(2, size, size).half()

    def launch() -> Tensor:
        c = torch.empty_like(a)
        matmul_kernel[(size // tile, size // tile)](a, b, c, size, tile, k)
        return c

    return launch, (a.float() @ b.float()).half()


WORK: dict[str, Callable[[], Work]] = {
    "softmax 4096×1024": partial(softmax, 4096, 1024),
    "matmul 512³, tiles of 64×64×32": partial(matmul, 512, 64, 32),
    "matmul 512³, tiles of 128×128×32": partial(matmul, 512, 128, 32),
    "matmul 512³, tiles of 128×128×64": partial(matmul, 512, 128, 64),
    "softmax 1×64": partial(softmax, 1, 64),
}


@cache
def simulator() -> SimulatedDevice:
    return SimulatedDevice(Chip("any"))


def measure(name: str) -> tuple[float, float]:
    """One call's CPU time and wall time."""
    torch.manual_seed(0)
    launch, expected = WORK[name]()
    observed = nullcontext() if "TRITON_INTERPRET" in os.environ else simulator().observe()
    cpu, wall = time.process_time(), time.perf_counter()
    with observed as seen:
        output = launch()
        if seen:
            seen.outputs = {"output": output}
    times = time.process_time() - cpu, time.perf_counter() - wall
    torch.testing.assert_close(output, expected, rtol=2e-3, atol=1e-3 * float(expected.abs().max()))
    return times


def started(**environment: str) -> ProcessPoolExecutor:
    os.environ.update(environment)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(measure, "softmax 1×64").result()
    return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="part of a row's name")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    print(f"Triton {triton.__version__}, one thread. Times in ms: CPU, and wall in brackets.")
    print(f"{'':34}{'TRITON_INTERPRET=1':>22}{'hwbench':>20}{'times as fast':>18}")
    with started() as ours, started(TRITON_INTERPRET="1") as theirs:
        for name in (name for name in WORK if options.only in name):
            ours.submit(measure, name).result()
            turns = [
                [1e3 * t for side in (theirs, ours) for t in side.submit(measure, name).result()]
                for _ in range(options.repeats)
            ]
            cpu, wall, own_cpu, own_wall = map(statistics.median, zip(*turns, strict=True))
            cells = ((cpu, wall), (own_cpu, own_wall), (cpu / own_cpu, wall / own_wall))
            shown = [f"{first:,.1f} ({second:,.1f})" for first, second in cells]
            print(f"{name:34}{shown[0]:>22}{shown[1]:>20}{shown[2]:>18}", flush=True)


if __name__ == "__main__":
    main()
