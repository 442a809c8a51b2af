"""Text and figures as every format shows them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from hwbench.core.text import visible
from hwbench.results.records import (
    NOT_COMPILER_CHECKED,
    Build,
    CaseError,
    DeviceInfo,
    Environment,
    Result,
    Timing,
)

CATCHES = "the smallest relative error, throughout an output, that would have failed"
BUILD_FIGURES = ("registers", "shared_bytes", "spills")
_NO_BUILD = "no compiler for the chip was shown a launch"


def visible_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(visible, lines))


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.1 else 3}f}"


def error_share(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}" if ratio < 1000 else f"{ratio:.0e}"


def caught(result: Result) -> str:
    """Rounded up, since a smaller figure would claim too much."""
    if not (error := result.smallest_error_caught):
        return ""
    step = 10.0 ** math.floor(math.log10(error))
    return "none" if error >= 1 else f"{math.ceil(error / step - 1e-9) * step:.0e}"


def rate(timing: Timing) -> str:
    matrix = timing.limited_by == "matrix"
    value, unit = (timing.tflop_per_s, "TFLOP/s") if matrix else (timing.gb_per_s, "GB/s")
    return "" if value is None else f"{figure(value)} {unit}"


def floor_share(timing: Timing) -> str:
    return "" if timing.percent_of_floor is None else f"{timing.percent_of_floor:.0f}%"


def peaks(timing: Timing) -> str:
    """Whence the ceiling that sets its floor."""
    if timing.roof is None and timing.floor_us is None:
        return "absent"
    return "stated" if timing.roof and timing.limited_by in timing.roof.stated else "measured"


def all_peaks(results: Iterable[Result]) -> str:
    """Empty if nothing was timed."""
    return " or ".join(sorted({peaks(result.timing) for result in results if result.timing}))


def doubtful_floors(results: Iterable[Result]) -> list[str]:
    """For each backend whose peaks hwbench did not measure."""
    sentences = {
        "stated": "floors on {} rest on peaks that the backend stated, and nothing measured",
        "absent": "{} gives no peaks, so its times have no floor",
    }
    found = dict.fromkeys((r.backend, peaks(r.timing)) for r in results if r.timing)
    return [sentences[kind].format(backend) for backend, kind in found if kind in sentences]


def speedup(timing: Timing) -> str:
    return f"{timing.speedup:.2f}×" if timing.speedup else ""


def status(result: Result) -> str:
    """With whatever a reader would be misled without."""
    if result.known_failure:
        return f"{result.status} (known)"
    return "passed (not compiled)" if result.passed_uncompiled else result.status


def tally(results: Sequence[Result]) -> str:
    counts = Counter("known" if result.known_failure else result.status for result in results)
    words = {"known": "known failure" + "s" * (counts["known"] > 1)}
    if uncompiled := sum(result.passed_uncompiled for result in results):
        some = f"{uncompiled} " * (uncompiled < counts["passed"])
        words["passed"] = f"passed ({some}not compiled)"
    return ", ".join(f"{count} {words.get(name, name)}" for name, count in counts.most_common())


def coverage(results: Iterable[Result]) -> list[str]:
    """For each kernel, how many of its cases got a verdict."""
    cases: Counter[str] = Counter()
    judged: Counter[str] = Counter()
    for result in results:
        cases[result.kernel] += 1
        judged[result.kernel] += result.is_checked
    return [
        f"{kernel}: {judged[kernel]} of {count} case{'s' * (count > 1)} checked"
        for kernel, count in cases.items()
    ]


def arithmetic(devices: Iterable[DeviceInfo]) -> list[str]:
    declared = dict.fromkeys((found.device, found.arithmetic) for found in devices)
    return [declared_arithmetic(name, clauses) for name, clauses in declared if clauses]


def declared_arithmetic(device: str, clauses: str) -> str:
    return f"the bounds allow for the arithmetic declared for {device}: {clauses}"


def without_kernel(environments: Iterable[Environment]) -> list[str]:
    lacking = (pair for found in environments for pair in found.without_kernel.items())
    return list(
        dict.fromkeys(f"{name} has no kernel for {', '.join(ops)}" for name, ops in lacking)
    )


def errors(found: Iterable[CaseError]) -> list[tuple[str, CaseError]]:
    """Each error once, with the first case that met it."""
    alike: dict[tuple[str, str], list[CaseError]] = {}
    for error in found:
        alike.setdefault((error.phase, error.traceback or error.message), []).append(error)
    return [
        (f"error in the {first.phase} phase of {first.case}{more(cases)}: {first.message}", first)
        for first, *others in alike.values()
        for cases in [len({error.case for error in others} - {first.case})]
    ]


def more(count: int) -> str:
    return f" and {count} more" * bool(count)


def remarks(result: Result) -> list[str]:
    """What there is to say about a result, apart from a failure."""
    said = [f"known failure: {result.known_failure}"] if result.known_failure else []
    if result.status in ("unsupported", "skipped"):
        said.append(f"{result.status}: {result.reason}")
    if result.status == "passed" and result.deterministic is False:
        said.append("not deterministic: the same input gave different bits, all within the bound")
    if result.perturbed and result.bound == "derived":
        said.append(f"bounded by perturbation: {', '.join(result.perturbed)}")
    if result.scaled_from:
        said.append(f"scaled down from {result.scaled_from}")
    warnings = result.timing.warnings if result.timing else []
    notes = [note for note in result.notes if note not in _unchecked_notes(result)]
    return [*said, *notes, *(f"! {warning}" for warning in warnings)]


def unchecked(results: Iterable[Result]) -> list[str]:
    """Why the chip's compiler did not see some results' kernels: each cause once."""
    causes = Counter(note for result in results for note in _unchecked_notes(result))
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
    """Whether this one result was compiler-checked, and what was reported for each launch."""
    if not result.compiler_checked:
        return _unchecked_notes(result)
    launches = dict.fromkeys(filter(None, map(_launch_figures, result.builds)))
    return [f"compiler-checked: {launch}" for launch in launches] or ["compiler-checked"]


def _launch_figures(build: Build) -> str:
    figures = ((getattr(build, name), name.replace("_", " ")) for name in BUILD_FIGURES)
    listed = ", ".join(f"{value} {name}" for value, name in figures if value is not None)
    configuration = f" ({build.configuration})" if build.configuration else ""
    return listed and f"{listed} in {build.function}{configuration}"


def _unchecked_notes(result: Result) -> list[str]:
    causes = result.unchecked or [_NO_BUILD] * result.passed_uncompiled
    return [NOT_COMPILER_CHECKED + cause for cause in causes]


def _compilers(builds: Iterable[Build]) -> list[str]:
    return list(dict.fromkeys(build.compiler for build in builds))


def _results(count: int) -> str:
    return "1 result was" if count == 1 else f"{count} results were"
