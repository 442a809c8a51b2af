"""The table of results, and the explanations under it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from hwbench.core.text import visible
from hwbench.report import known, text
from hwbench.report.failures import failure_groups
from hwbench.report.models import model_summaries
from hwbench.report.overview import Overview, grouped
from hwbench.report.scores import SCORE_HEADERS, fast_p, problem_scores
from hwbench.report.terminal.layout import case_table, wrapped
from hwbench.report.terminal.output import line, table
from hwbench.report.traffic import TRAFFIC_FIGURES, TRAFFIC_LEGEND, traffic_cells
from hwbench.results.records import Report, Result

_STYLES = {"passed": "green", "unsupported": "yellow", "skipped": "yellow"}
_EXPLAINED_WITHOUT_A_CAUSE = 3
_MOST_GAPS = 10


def show(report: Report) -> None:
    environment, results = report.environment, report.results
    devices = environment.devices.values() or [environment]
    for (backend, simulated, name), count in Counter(
        (device.backend, device.simulated, device.device) for device in devices
    ).items():
        how = "simulated" if simulated else "device"
        line(
            f"{backend}, {how}: {f'{count} × ' * (count > 1)}{name}; seed {environment.seed}",
            "bold",
        )
    for name, problem in environment.problems.items():
        wrapped(f"{name} is broken: {problem}", "yellow")
    for note in (*text.arithmetic(devices), *environment.notes):
        wrapped(note, "yellow")
    if not results:
        _errors(report)
        return
    several = len(devices) > 1
    _table(results, several)
    _legend(results)
    _remarks(results)
    _failures(results, several)
    _errors(report)
    if several:
        _devices(report)
    if len(environment.problem_set) > 1:
        _scores(report)
    line("")
    if environment.reused:
        line(f"{environment.reused} of these results were reused from the earlier run.")
    gaps = report.all_gaps()
    for said in (*known.outdated(report.known_failures), *gaps[:_MOST_GAPS]):
        wrapped(said, "yellow")
    if len(gaps) > _MOST_GAPS:
        line(f"{len(gaps) - _MOST_GAPS} more like those are in --html.", "yellow")
    for lacking in text.without_kernel([environment]):
        wrapped(f"{lacking}.")
    for covered in text.coverage(results):
        line(covered)
    for summary in text.checked(results):
        wrapped(f"{summary}.")
    for summary in text.unchecked(results):
        wrapped(summary, "yellow")
    line(text.tally(results) + "; unfinished" * report.interrupted, "bold")
    for summary in model_summaries(report):
        wrapped(summary)


def _table(results: Sequence[Result], several: bool) -> None:
    headers = ["case", "kernel", "status", "err/bound", "catches"]
    if any(result.timing for result in results):
        headers += ["time µs", "host µs", "rate", "floor", "extra", "vs torch"]
    elif results[0].mode == "sim":
        headers += TRAFFIC_FIGURES
    cells = [(_cells(result) + [""] * len(headers))[: len(headers)] for result in results]
    # Beside times, the compiler's figures would not fit.
    for header, column in _build_columns(results).items() if results[0].mode == "sim" else ():
        headers.append(header)
        cells = [[*row, cell] for row, cell in zip(cells, column, strict=True)]
    rows = list(zip(cells, map(_style, results), strict=True))
    case_table(headers, rows, [result.device for result in results] if several else None)


def _style(result: Result) -> str:
    if result.known_failure or result.passed_uncompiled:
        return "yellow"
    return _STYLES.get(result.status, "bold red")


def _build_columns(results: Sequence[Result]) -> dict[str, list[str]]:
    """Those with anything to show."""
    columns = {}
    for header, name in zip(("regs", "shared", "spills"), text.BUILD_FIGURES, strict=True):
        show = _size if name.endswith("bytes") else str
        figures = (text.build_figure(result, name) for result in results)
        columns[header] = ["" if figure is None else show(figure) for figure in figures]
    return {header: column for header, column in columns.items() if any(column)}


def _cells(result: Result) -> list[str]:
    cells = [result.case, result.kernel, text.status(result), text.error_share(result.error_ratio)]
    cells.append(text.caught(result))
    if result.traffic:
        cells += traffic_cells(result)
    if timing := result.timing:
        cells += [
            text.figure(timing.median_us) + ("!" if timing.warnings else ""),
            text.figure(timing.host_us),
            text.rate(timing),
            text.floor_share(timing),
            "" if timing.peak_extra_bytes is None else _size(timing.peak_extra_bytes),
            text.speedup(timing),
        ]
    return cells


def _scores(report: Report) -> None:
    scores = problem_scores(report)
    line("")
    table(SCORE_HEADERS, [score.cells() for score in scores])
    wrapped(fast_p(scores), "bold")


def _devices(report: Report) -> None:
    relative = Overview({"": report}).relative_times()
    line("")
    for label, own in sorted(grouped(report.results, lambda result: result.device).items()):
        time = f"; {relative[label]:.2f}× the median time of its kind" if label in relative else ""
        bad = any(result.fails_the_run for result in own)
        line(f"{label}: {text.tally(own)}{time}", "red" if bad else "")


def _legend(results: Sequence[Result]) -> None:
    line("")
    if any(result.smallest_error_caught for result in results):
        wrapped(f"catches: {text.CATCHES}.", "dim")
    timings = [result.timing for result in results if result.timing]
    if timings:
        timers = " or ".join(dict.fromkeys(timing.timer for timing in timings))
        wrapped(
            f"Median times by {timers}, {timings[0].cache} cache. floor: the least time that "
            f"the device's peaks ({text.all_peaks(results)}) allow, as a share of the time. "
            "extra: peak memory beyond the outputs.",
            "dim",
        )
    for doubt in text.doubtful_floors(results):
        wrapped(f"Note: {doubt}.", "yellow")
    if results[0].mode == "sim":
        wrapped(f"Simulated on this CPU, so nothing is timed. {TRAFFIC_LEGEND}", "dim")
        if "regs" in _build_columns(results):
            wrapped(
                "regs, shared (memory or LDS) and spills: the most that any function launched "
                "needs, as the chip's compiler reports them.",
                "dim",
            )
    for bound in dict.fromkeys(result.bound for result in results if result.bound != "derived"):
        line(f"The error bound was {bound}.", "yellow")


def _remarks(results: Sequence[Result]) -> None:
    """Each remark once, with the cases that it applies to."""
    cases: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for remark in text.remarks(result):
            cases[result.kernel, remark].append(result.case)
    for (kernel, remark), ids in cases.items():
        wrapped(f"{kernel} on {ids[0]}{text.more(len(ids) - 1)}: {remark}")


def _errors(report: Report) -> None:
    for words, first in text.errors(report.errors):
        line("")
        wrapped(words, "bold yellow")
        for frame in (first.traceback or "").splitlines():
            line(frame)


def _failures(results: Sequence[Result], several: bool) -> None:
    for group in failure_groups(results):
        shown = 1 if group.cause else _EXPLAINED_WITHOUT_A_CAUSE
        for result in group.results[:shown]:
            _explain(result, several)
        if group.cause and group.others():
            wrapped(group.others(), "bold", indent="  ")
        elif left := group.results[shown:]:
            line("")
            wrapped(
                f"{left[0].kernel} has {len(left)} more bad results on {left[0].op}: "
                "--case explains any one, and --json all."
            )


def _explain(result: Result, several: bool) -> None:
    line("")
    device = f", {result.device}" * several
    wrapped(f"{result.status.upper()} {result.kernel} on {result.case}{device}", "bold red")
    reason, *details = result.explain()
    wrapped(reason, indent="  ")
    for detail in details:
        line(f"  {visible(detail)}")


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
