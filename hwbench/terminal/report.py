"""The table of results, and the explanations under it."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from hwbench.results import BAD_STATUSES, Report, Result
from hwbench.terminal.output import WIDTH, line, plain

_STYLES = {"passed": "green", "unsupported": "yellow", "skipped": "yellow"}
_EXPLAINED_PER_KERNEL = 3
_KERNEL_WIDTH = 16
_LEFT_ALIGNED = 3


def show(report: Report) -> None:
    environment, results = report.environment, report.results
    how = "simulated" if environment.mode == "sim" else "device"
    line(f"{environment.backend}, {how}: {environment.device}; seed {environment.seed}", "bold")
    for name, problem in environment.problems.items():
        _wrapped(f"{name} is broken: {problem}", "yellow")
    if not results:
        return
    _table(results)
    _legend(results)
    _remarks(results)
    _failures(results)
    counts = Counter(result.status for result in results)
    line("")
    line(", ".join(f"{count} {status}" for status, count in counts.most_common()), "bold")


def _table(results: Sequence[Result]) -> None:
    timed = any(result.timing for result in results)
    simulated = results[0].mode == "sim"
    headers = ["case", "kernel", "status", "err/bound"]
    if timed:
        headers += ["time µs", "host µs", "rate", "floor", "extra", "vs torch"]
    elif simulated:
        headers += ["loaded", "stored", "traffic"]
    rows = [_cells(result)[: len(headers)] for result in results]
    widths = [
        max(len(row[at]) for row in [headers, *rows] if at < len(row)) for at in range(len(headers))
    ]
    # An id is never cut: where ids do not fit beside the figures, each gets a line of its own.
    own_line = sum(widths) + 2 * (len(widths) - 1) > WIDTH
    if own_line:
        widths[0], headers[:2] = 0, ["", "case / kernel"]
        widths[1] = max(widths[1], len(headers[1]))
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "

    def laid_out(cells: Sequence[str], status_style: str = "") -> Text:
        padded = [
            plain(cell.ljust(width) if at < _LEFT_ALIGNED else cell.rjust(width))
            for at, (cell, width) in enumerate(zip(cells, widths, strict=False))
        ]
        padded[2].stylize(status_style)
        joined = Text(gap).join(padded)
        joined.rstrip()
        return joined

    line("")
    line(laid_out(headers), "bold")
    for case, group in groupby(zip(results, rows, strict=True), key=lambda pair: pair[0].case):
        if own_line:
            line(case)
        for result, row in group:
            cells = ["", *row[1:]] if own_line else row
            line(laid_out(cells, _STYLES.get(result.status, "bold red")))


def _cells(result: Result) -> list[str]:
    kernel = plain(result.kernel).plain
    if len(kernel) > _KERNEL_WIDTH:
        kernel = "…" + kernel[1 - _KERNEL_WIDTH :]
    ratio = result.error_ratio
    error = "" if ratio is None else f"{ratio:.2f}" if ratio < 1000 else f"{ratio:.0e}"
    cells = [result.case, kernel, result.status, error]
    if traffic := result.traffic:
        moved = (traffic.bytes_loaded + traffic.bytes_stored) / traffic.least_bytes
        cells += [_size(traffic.bytes_loaded), _size(traffic.bytes_stored), f"{moved:.2f}×"]
    if timing := result.timing:
        matrix = timing.limited_by == "matrix"
        rate, unit = (timing.tflop_per_s, "TFLOP/s") if matrix else (timing.gb_per_s, "GB/s")
        cells += [
            _figure(timing.median_us) + ("!" if timing.warnings else ""),
            _figure(timing.host_us),
            f"{_figure(rate or 0)} {unit}",
            "" if timing.percent_of_floor is None else f"{timing.percent_of_floor:.0f}%",
            "" if timing.peak_extra_bytes is None else _size(timing.peak_extra_bytes),
            f"{timing.speedup:.2f}×" if timing.speedup else "",
        ]
    return cells


def _legend(results: Sequence[Result]) -> None:
    line("")
    timings = [result.timing for result in results if result.timing]
    if timings:
        timers = " or ".join(dict.fromkeys(timing.timer for timing in timings))
        _wrapped(
            f"Median times by {timers}, {timings[0].cache} cache. floor: the least time that "
            "the device allows, as a share of the time. extra: peak memory beyond the outputs.",
            "dim",
        )
    if results[0].mode == "sim":
        _wrapped(
            "Interpreted on this CPU, so nothing is timed. "
            "traffic: bytes loaded and stored, over the least that the op needs.",
            "dim",
        )
    for bound in dict.fromkeys(result.bound for result in results if result.bound != "derived"):
        line(f"The error bound was {bound}.", "yellow")


def _remarks(results: Sequence[Result]) -> None:
    """Each remark once, with the cases that it applies to."""
    cases: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for remark in _remarks_on(result):
            cases[result.kernel, remark].append(result.case)
    for (kernel, remark), ids in cases.items():
        others = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
        _wrapped(f"{kernel} on {ids[0]}{others}: {remark}")


def _remarks_on(result: Result) -> Iterator[str]:
    if result.status in ("unsupported", "skipped"):
        yield f"{result.status}: {result.reason}"
    if result.status == "passed" and result.deterministic is False:
        yield "not deterministic: the same input gave different bits, all within the bound"
    yield from result.notes
    yield from (f"! {warning}" for warning in (result.timing.warnings if result.timing else ()))


def _failures(results: Sequence[Result]) -> None:
    seen: Counter[tuple[str, str]] = Counter()
    for result in results:
        if result.status not in BAD_STATUSES:
            continue
        seen[result.op, result.kernel] += 1
        if seen[result.op, result.kernel] > _EXPLAINED_PER_KERNEL:
            continue
        line("")
        _wrapped(f"{result.status.upper()} {result.kernel} on {result.case}", "bold red")
        reason, *details = result.explain()
        _wrapped(reason, indent="  ")
        for detail in details:
            line(f"  {detail}")
    for (op, kernel), count in seen.items():
        if count > _EXPLAINED_PER_KERNEL:
            line("")
            _wrapped(
                f"{kernel} has {count - _EXPLAINED_PER_KERNEL} more bad results on {op}: "
                "--case explains any one, and --json all."
            )


def _wrapped(text: str, style: str = "", indent: str = "") -> None:
    for part in textwrap.wrap(
        plain(text).plain,
        WIDTH,
        initial_indent=indent,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    ):
        line(part, style)


def _figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.1 else 3}f}"


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
