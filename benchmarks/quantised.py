"""The quantised products beside ggml's: `python benchmarks/quantised.py FOLDER` on an NVIDIA GPU.

FOLDER holds a build of libggml-cuda.so. `hwbench run` first judges our kernel, and gives the floor
at one column. At every count of columns, the two sides must agree, and are then timed in turns
from a cold cache. ggml takes float32 activations and ours takes q8_1, so the time for which it
quantises them is not counted.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

import hwbench
from ggml_peer import Ggml, Graph
from turns import kernel_of, print_device, print_header, print_row

COMMON = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_S", "MXFP4"),
]
RARE = ["IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "IQ1_M", "Q2_0"]
POPULAR = ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
# ggml multiplies their offsets by q8_1's s, and rounds that to float16.
USING_SUMS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "IQ1_S"]
LARGE, MIDDLE = "rows=28672,k=8192", "rows=12288,k=4096"
GROUPS, HIDDEN, FF, DOWN, DOWN_ROW_BYTES = 16, 2560, 640, "Q2_0", 180
MATVEC = "quant_matvec[format={},{},cols={}]"
EXPERTS = (
    f"expert_grouped[gate_format={{}},down_format={DOWN},hidden={HIDDEN},ff={FF},groups={GROUPS},"
    "spare_groups=0,spare_rows=0,entries={count},tokens={count}]"
)
LARGE_EXPERT = (
    "expert_grouped[gate_format={0},down_format={0},hidden=8192,ff=14336,groups=1,"
    "spare_groups=0,spare_rows=0,entries=1,tokens=1]"
)


class Judged(NamedTuple):
    time: float
    floor: float


class Times(NamedTuple):
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def without_quantising_x(timing: hwbench.Timing) -> float:
    """Less the kernels that quantise x. The one for an expert's middle stays: it is the last."""
    dropped = [launch for launch in timing.launches if "quantize" in launch.name]
    first_product = next(launch for launch in timing.launches if "mul_mat" in launch.name)
    if first_product.start_us < dropped[-1].start_us:
        dropped.pop()
    return timing.median_us - sum(launch.duration_us for launch in dropped)


def timed(ours: Callable[[], object], theirs: Callable[[], object]) -> Times:
    sides = hwbench.time_in_turns({"ours": ours, "ggml": theirs})
    assert all(timing.timer == "profiler" for timing in sides.values())
    return Times(sides["ours"].median_us, without_quantising_x(sides["ggml"]))


def judged(case: str, formats: Sequence[str], *kernels: str) -> dict[str, dict[str, Judged]]:
    """By kernel and format. `case` has a gap for the format."""
    cases = [case.format(format) for format in formats]
    report = hwbench.run(backend="cuda", case=cases, kernel=kernels)
    assert report.exit_status == 0, [r.failure_text() for r in report.results if r.reason]

    def of(kernel: str) -> dict[str, Judged]:
        timings = (result.timing for result in report.results if result.kernel == kernel)
        found = (Judged(t.median_us, t.floor_us) for t in timings if t and t.floor_us)
        return dict(zip(formats, found, strict=True))

    return {kernel: of(kernel) for kernel in kernels}


def decoded(x: Tensor) -> Tensor:
    blocks = x.unflatten(1, (-1, 36))
    return (blocks[..., :2].view(torch.float16).float() * blocks[..., 4:].view(torch.int8)).flatten(
        1
    )


def require_near(got: Tensor, wanted: Tensor, limit: float) -> None:
    distance = (got.to(wanted).flatten() - wanted.flatten()).norm() / wanted.norm()
    assert distance < limit, f"the results are {distance:.1e} apart"


def matvec(ggml: Ggml, shape: str, counts: Sequence[int], format: str) -> dict[int, Times]:
    case = MATVEC.format(format, shape, max(counts))
    kernel, given = kernel_of(case, "cuda"), hwbench.open_backend("cuda").arguments(case)
    xs, times = [given["x"][:count] for count in counts], {}
    with closing(Graph.matvecs(ggml, given["weights"], format, map(decoded, xs))) as graph:
        for index, x in enumerate(xs):
            ours = partial(kernel, **given | {"x": x})
            require_near(graph.result(index), ours(), 2e-3 if format in USING_SUMS else 1e-4)
            times[len(x)] = timed(ours, partial(graph.run, index))
    return times


def expert_layer(ggml: Ggml, format: str, count: int) -> Times:
    case = EXPERTS.format(format, count=count)
    given = hwbench.open_backend("cuda").arguments(case)
    # Every token goes to every expert, and the rows come out in ggml's order.
    entry = torch.arange(GROUPS * count).to(given["tokens"])
    given |= {"tokens": entry % count, "dest": entry % count * GROUPS + entry // count}
    blobs = torch.stack(given["blobs"])
    size = (blobs.shape[1] - HIDDEN * DOWN_ROW_BYTES) // 2
    gate, up, down = blobs.tensor_split([size, 2 * size], 1)
    stacks = [
        (part.unflatten(1, (rows, -1)), name)
        for part, rows, name in ((gate, FF, format), (up, FF, format), (down, HIDDEN, DOWN))
    ]
    ours = partial(kernel_of(case, "cuda"), **given)
    with closing(Graph.experts(ggml, stacks, decoded(given["x"]))) as graph:
        # ggml's truncated scales and float16 sums flip some of the codes in the middle.
        require_near(graph.result(), ours(), 2e-2 if format in USING_SUMS else 5e-3)
        return timed(ours, graph.run)


def show(
    title: str,
    floors: Mapping[str, float],
    measure: Callable[[str], Mapping[int, Times]],
    shown: Sequence[int] = (1, 8),
) -> None:
    print(f"\n{title}\n")
    heads = [head for n in shown for head in (f"{n}: ours", "ggml", "Ratio", "÷ floor")]
    print_header("Format", *heads, "Least ratio")
    ratios, over_floors = defaultdict(list), defaultdict(list)
    for format, floor in floors.items():
        own = measure(format)
        cells = [
            f"{t.ours:.1f} | {t.theirs:.1f} | {t.ratio:.2f}× | {t.ours / floor:.2f}×"
            for t in map(own.__getitem__, shown)
        ]
        least, where = min((times.ratio, count) for count, times in own.items())
        print_row(format, *cells, f"{least:.2f}× at {where}")
        for count, times in own.items():
            ratios[count].append(times.ratio)
            over_floors[count].append(times.ours / floor)
    print()
    for count in ratios:
        ratio, over = geometric_mean(ratios[count]), geometric_mean(over_floors[count])
        print(f"Geometric mean at {count}: {ratio:.2f}× ggml's speed, {over:.2f}× the floor")


def print_floor_shares(formats: Mapping[str, Judged]) -> None:
    print_header("Format", "Time", "Floor / ours")
    for format, (time, floor) in formats.items():
        print_row(format, f"{time:.1f}", f"{floor / time:.0%}")
    print(f"\nGeometric mean: {geometric_mean(f / t for t, f in formats.values()):.0%}")


def products(ggml: Ggml, shape: str, *kernels: str) -> None:
    checked = judged(MATVEC.format("{}", shape, 1), COMMON + RARE, *kernels)
    for formats in (COMMON, RARE):
        floors = {format: checked["cuda"][format].floor for format in formats}
        show(f"{shape}, at 1 to 8 columns", floors, partial(matvec, ggml, shape, range(1, 9)))
    if triton := checked.get("triton"):
        print(f"\nThe Triton kernel at {shape}, at one column\n")
        print_floor_shares(triton)


def experts(ggml: Ggml) -> None:
    def measure(format: str) -> dict[int, Times]:
        return {count: expert_layer(ggml, format, count) for count in (1, 4, 8)}

    checked = judged(EXPERTS.format("{}", count=1), COMMON + RARE, "cuda")["cuda"]
    for formats in (COMMON, RARE):
        floors = {format: checked[format].floor for format in formats}
        show("The expert layer, at 1, 4 and 8 entries a group", floors, measure)


def triton_experts(_: Ggml) -> None:
    print(
        "\nThe Triton expert layer, for one entry, with gate and up together at the large shape\n"
    )
    print_floor_shares(judged(LARGE_EXPERT, POPULAR, "triton")["triton"])


def prompts(ggml: Ggml) -> None:
    counts = (16, 32, 64, 128, 512)
    judged(MATVEC.format("{}", MIDDLE, 64), POPULAR, "cuda")
    print(f"\n{MIDDLE}, at a prompt's widths\n")
    print_header("Format", *(head for n in counts for head in (f"{n}: ours", "Ratio")))
    for format in POPULAR:
        times = matvec(ggml, MIDDLE, counts, format).values()
        print_row(format, *(f"{t.ours:.1f} | {t.ratio:.2f}×" for t in times))


TABLES: dict[str, Callable[[Ggml], None]] = {
    "large": lambda ggml: products(ggml, LARGE, "cuda", "triton"),
    "middle": lambda ggml: products(ggml, MIDDLE, "cuda"),
    "experts": experts,
    "triton-experts": triton_experts,
    "prompts": prompts,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--table", action="append", choices=TABLES, help="the default is all")
    options = parser.parse_args()
    if not (options.folder / "libggml-cuda.so").is_file():
        parser.error(f"{options.folder} holds no libggml-cuda.so")
    ggml = Ggml(options.folder, torch.cuda.current_device())
    print("ggml", ggml.commit().decode())
    print_device()
    for name in options.table or TABLES:
        TABLES[name](ggml)


if __name__ == "__main__":
    main()
