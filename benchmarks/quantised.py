"""The quantised products beside ggml's: `python benchmarks/quantised.py FOLDER` on an NVIDIA GPU.

FOLDER holds a build of libggml-cuda.so. Our kernel is first judged as `hwbench run` would, and ggml
has to agree with it. The sides are then timed in turns, from a cold cache. ggml takes float32
activations and ours takes q8_1, so the time for which it quantises them is not counted.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ggml_peer import Ggml, Graph
from hwbench.core.device import TorchDevice
from hwbench.core.lists import substituted
from hwbench.core.settings import Settings
from hwbench.plan.cases import parse_case
from hwbench.plugins.registry import registry
from hwbench.timing.ceilings import Ceilings
from hwbench.timing.sampler import Sampler
from hwbench.timing.timers import Subject
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial
from hwbench.worker.bench import Bench
from hwbench_references._formats import FORMATS
from hwbench_references._q8_1 import dequantised

GROUPS, HIDDEN, FF, DOWN = 16, 2560, 640, "Q2_0"
COLUMNS = range(1, 9)
# The least geometric means of ggml's time over ours, by the number of columns.
MATVEC_TARGETS = {(28672, 8192): {1: 1.5, 8: 3.0}, (8192, 2560): {1: 1.3, 8: 2.3}}
EXPERT_TARGETS = {1: 2.0, 8: 5.0}
Event = tuple[str, int, int]


@dataclass(frozen=True)
class Times:
    ours: float
    theirs: float
    floor: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def without_quantising_x(events: Iterable[Event]) -> Iterator[Event]:
    """Drops the kernels that quantise x, and what they overlap of the next one.

    The one that quantises an expert's middle stays: it is a call's last, and follows a product.
    """
    ordered = sorted(events, key=lambda event: event[1])
    covered = 0
    for _, group in groupby(ordered, lambda event: event[0] == ordered[0][0]):
        call = list(group)
        dropped = [event for event in call if "quantize" in event[0]]
        products = [event for event in call if "mul_mat" in event[0] or "expert" in event[0]]
        if dropped and products[0][1] < dropped[-1][1]:
            dropped.pop()
        for name, start, end in call:
            if (name, start, end) in dropped:
                covered = end
            else:
                yield name, max(start, covered), max(end, covered)


class Contest:
    def __init__(self, folder: Path) -> None:
        self.bench = Bench(Settings("cuda"))
        self.ggml = Ggml(folder, self.bench.device.index)
        self.sampler = Sampler(self.bench.device)
        self.ceilings = Ceilings(self.sampler)

    def matvec(self, format: str, rows: int, k: int) -> dict[int, Times]:
        kernel, given = self._judged(f"quant_matvec[format={format},rows={rows},k={k},cols=8]")
        weights, judged, times = given["weights"], kernel(**given), {}
        for cols in COLUMNS:
            x = given["x"][:cols]
            ours = partial(kernel, **given | {"x": x})
            require_near(ours(), judged[:cols], 1e-6)
            with closing(Graph.matvec(self.ggml, weights, format, dequantised(x))) as graph:
                require_near(graph.result(), ours(), 1e-4)
                times[cols] = self._timed(ours, graph, weights.nbytes + x.nbytes, 4 * cols * rows)
        return times

    def experts(self, format: str, entries: int) -> Times:
        kernel, given = self._judged(
            f"expert_grouped[hidden={HIDDEN},ff={FF},groups={GROUPS},entries={entries},"
            f"tokens={entries},gate_format={format},down_format={DOWN},spare_groups=0,spare_rows=0]"
        )
        # Every token goes to every expert, and the rows come out in ggml's order.
        entry = torch.arange(GROUPS * entries).to(given["tokens"])
        given |= {"tokens": entry % entries, "dest": entry % entries * GROUPS + entry // entries}
        blobs, size = torch.stack(given["blobs"]), FF * FORMATS[format].row_bytes(HIDDEN)
        gate, up, down = blobs.tensor_split([size, 2 * size], 1)
        stacks = [
            (part.unflatten(1, (rows, -1)), name)
            for part, rows, name in ((gate, FF, format), (up, FF, format), (down, HIDDEN, DOWN))
        ]
        ours = partial(kernel, **given)
        with closing(Graph.experts(self.ggml, stacks, dequantised(given["x"]))) as graph:
            # ggml's truncated scales flip some of the codes in the middle.
            require_near(graph.result(), ours(), 5e-3)
            return self._timed(ours, graph, blobs.nbytes + given["x"].nbytes, given["out"].nbytes)

    def _judged(self, text: str) -> tuple[Callable[..., Tensor], dict[str, Any]]:
        case = parse_case(text)
        problem = Problem(registry().op(case.op), case, 0, self.bench.device)
        kernel = self.bench.function(case.op, "cuda")
        Trial(problem, kernel).verify()
        return kernel, dict(substituted(problem.arguments, problem.values(1)))

    def _timed(self, ours: Callable[[], object], graph: Graph, read: int, written: int) -> Times:
        device = self.bench.device
        assert isinstance(device, TorchDevice)
        trace = device.trace
        with patch.object(device, "trace", lambda work: without_quantising_x(trace(work))):
            timings = self.sampler.measure([Subject(ours), Subject(graph.run)])
        assert all(timing.timer == "profiler" for timing in timings)
        our_us, their_us = (timing.median_us for timing in timings)
        return Times(our_us, their_us, self.ceilings.memory_us(read, written))


def require_near(got: Tensor, wanted: Tensor, limit: float) -> None:
    distance = (got.to(wanted).flatten() - wanted.flatten()).norm() / wanted.norm()
    assert distance < limit, f"the results are {distance:.1e} apart"


def show(title: str, measure: Callable[[str], dict[int, Times]], targets: dict[int, float]) -> None:
    def row(cells: Sequence[str]) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    heads = [head for n in targets for head in (f"{n}: ours", "ggml", "Ratio", "Over the floor")]
    print(f"\n{title}\n")
    row(["Format", *heads, "Least ratio"])
    row(["---"] * (len(heads) + 2))
    ratios = defaultdict(list)
    for format in FORMATS:
        own = measure(format)
        cells = [
            f"{t.ours:.1f} | {t.theirs:.1f} | {t.ratio:.2f}× | {t.ours / t.floor:.2f}×"
            for t in map(own.__getitem__, targets)
        ]
        least, where = min((t.ratio, count) for count, t in own.items())
        row([format, *cells, f"{least:.2f}× at {where}{', MISSED' if least < 1 else ''}"])
        for count, times in own.items():
            ratios[count].append(times.ratio)
    print()
    for count, of_formats in ratios.items():
        mean, verdict = geometric_mean(of_formats), ""
        if target := targets.get(count):
            verdict = f", against {target:g}×: {'met' if mean >= target else 'MISSED'}"
        print(f"Geometric mean at {count}: {mean:.2f}×{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "libggml-cuda.so").is_file():
        parser.error(f"{folder} holds no libggml-cuda.so")
    contest = Contest(folder)
    print(contest.bench.device.name, contest.bench.environment().versions)
    print("ggml", contest.ggml.commit().decode())
    for (rows, k), targets in MATVEC_TARGETS.items():
        show(f"{rows}×{k}, at 1 to 8 columns", partial(contest.matvec, rows=rows, k=k), targets)
    show(
        "The expert layer, at 1, 4 and 8 entries a group",
        lambda format: {entries: contest.experts(format, entries) for entries in (1, 4, 8)},
        EXPERT_TARGETS,
    )


if __name__ == "__main__":
    main()
