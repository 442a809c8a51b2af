"""hwbench's verdicts on KernelBench, beside its own: `python benchmarks/kernelbench.py FOLDER`.

FOLDER holds level1/ and level2/. Each problem is scaled down, and gets kernels whose truth is
known: its own model, zeros, and its answer times 1.001. It runs on the CPU.
"""

import runpy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import hwbench

MAX_ELEMENTS = 2**16
LEVELS = ("level1", "level2")
# KernelBench's atol and rtol.
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2}


@dataclass(frozen=True)
class Candidate:
    title: str
    dtype: str
    change: Callable[[Tensor], Tensor] | None = None
    """What makes the model's answer wrong."""


CANDIDATES = (
    Candidate("The model in float32 passes", "float32"),
    Candidate("The model in bfloat16 passes", "bfloat16"),
    Candidate("Zeros fail in float32", "float32", torch.zeros_like),
    Candidate("Zeros fail in bfloat16", "bfloat16", torch.zeros_like),
    Candidate("The answer × 1.001 fails in float32", "float32", lambda y: (y * 1.001).to(y.dtype)),
)


class PoolInFloat32(TorchFunctionMode):
    """torch has no bfloat16 avg_pool3d on a CPU."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.avg_pool3d:
            return func(args[0].float(), *args[1:], **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def verdicts(op: hwbench.Op, model: Any, candidate: Candidate) -> tuple[bool, bool]:
    """Whether hwbench, and whether KernelBench's allclose, says what is true of the candidate."""
    close: list[bool] = []
    tolerance = TOLERANCES[candidate.dtype]

    def forward(self: torch.nn.Module, *inputs: Any) -> Tensor:
        with PoolInFloat32():
            right = model.forward(self, *inputs)
        answer = candidate.change(right) if candidate.change else right
        close.append(torch.allclose(right, answer, tolerance, tolerance))
        return answer

    solution = type("ModelNew", (model,), {"forward": forward})
    cases = [
        f"{op.name}[dtype={candidate.dtype},values={given.get('values', 'made')}]"
        for given in op.suites["smoke"]
    ]
    try:
        report = hwbench.check(op, solution, backend="cpu", case=cases, shrink=False)
    except AssertionError as failure:
        report = vars(failure)["report"]
    statuses = {result.status for result in report.results}
    # The first call has the inputs as made, which are the only ones that KernelBench tries.
    if candidate.change:
        return "failed" in statuses, not close[0]
    return statuses == {"passed"}, close[0]


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    counts: dict[tuple[str, str, int], int] = defaultdict(int)
    exceptions: dict[str, list[str]] = defaultdict(list)
    titles = ["Gets a verdict", *(candidate.title for candidate in CANDIDATES)]
    for level in LEVELS:
        for path in sorted((folder / level).glob("*.py"), key=lambda p: int(p.name.split("_")[0])):
            print(f"{level}/{path.name}", file=sys.stderr)
            try:
                op = hwbench.Op.from_problem(path, max_elements=MAX_ELEMENTS)
                model = runpy.run_path(str(path))["Model"]
                found = [(True, True), *(verdicts(op, model, one) for one in CANDIDATES)]
            except hwbench.UsageError as error:
                exceptions[titles[0]].append(f"{level}/{path.stem} ({error})")
                continue
            for title, pair in zip(titles, found, strict=True):
                for judge, is_true in enumerate(pair):
                    counts[title, level, judge] += is_true
                exceptions[title] += [f"{level}/{path.stem}"] * (not pair[0])

    print("| Problems in which | Level 1: hwbench | allclose | Level 2: hwbench | allclose |")
    print("|---|---|---|---|---|")
    for title in titles:
        cells = (counts[title, level, judge] for level in LEVELS for judge in (0, 1))
        print(f"| {title} | {' | '.join(map(str, cells))} |")
    for title in filter(exceptions.get, titles):
        print(f"\nNot so for hwbench ({title}): {', '.join(exceptions[title])}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
