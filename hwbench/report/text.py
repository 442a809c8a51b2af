"""Text and figures as every format shows them."""

from collections import Counter
from collections.abc import Iterable

from hwbench.core.text import visible
from hwbench.results.records import Build, Result, Timing

_UNCHECKED = "not compiler-checked: "
BUILD_FIGURES = ("registers", "shared_bytes", "spills")


def visible_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(visible, lines))


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.1 else 3}f}"


def error_share(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}" if ratio < 1000 else f"{ratio:.0e}"


def rate(timing: Timing) -> str:
    matrix = timing.limited_by == "matrix"
    value, unit = (timing.tflop_per_s, "TFLOP/s") if matrix else (timing.gb_per_s, "GB/s")
    return "" if value is None else f"{figure(value)} {unit}"


def floor_share(timing: Timing) -> str:
    return "" if timing.percent_of_floor is None else f"{timing.percent_of_floor:.0f}%"


def speedup(timing: Timing) -> str:
    return f"{timing.speedup:.2f}×" if timing.speedup else ""


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def remarks(result: Result) -> list[str]:
    """What there is to say about a result, apart from a failure."""
    said = []
    if result.status in ("unsupported", "skipped"):
        said.append(f"{result.status}: {result.reason}")
    if result.status == "passed" and result.deterministic is False:
        said.append("not deterministic: the same input gave different bits, all within the bound")
    warnings = result.timing.warnings if result.timing else []
    notes = [note for note in result.notes if not note.startswith(_UNCHECKED)]
    return [*said, *notes, *(f"! {warning}" for warning in warnings)]


def unchecked(results: Iterable[Result]) -> list[str]:
    """Why the chip's compiler did not see some results' kernels: each cause once."""
    causes = Counter(n for result in results for n in result.notes if n.startswith(_UNCHECKED))
    return [f"{_results(count)} {cause}" for cause, count in causes.items()]


def checked(results: Iterable[Result]) -> list[str]:
    """Which compilers saw the kernels: each once."""
    names = Counter(name for result in results for name in _compilers(result.builds))
    return [f"{_results(count)} compiler-checked by {name}" for name, count in names.items()]


def build_figure(result: Result, name: str) -> int | None:
    """The largest among the functions that it launched."""
    given = (getattr(build, name) for build in result.builds)
    return max((value for value in given if value is not None), default=None)


def compiler_remarks(result: Result) -> list[str]:
    """Whether this one result was compiler-checked, and what the compiler reported."""
    causes = [note for note in result.notes if note.startswith(_UNCHECKED)]
    if causes or not result.builds:
        return causes
    figures = ((build_figure(result, name), name.replace("_", " ")) for name in BUILD_FIGURES)
    listed = ", ".join(f"{value} {name}" for value, name in figures if value is not None)
    return [f"compiler-checked: {listed}" if listed else "compiler-checked"]


def _compilers(builds: Iterable[Build]) -> list[str]:
    return list(dict.fromkeys(build.compiler for build in builds))


def _results(count: int) -> str:
    return "1 result was" if count == 1 else f"{count} results were"
