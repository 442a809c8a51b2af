"""Markdown for a pull request. All that comes from a result file is set as code."""

import re
from collections.abc import Iterable, Iterator, Sequence

from hwbench.core.text import visible
from hwbench.report import known, text
from hwbench.report.failures import failure_groups
from hwbench.report.overview import SIMULATED, Column, Overview, grouped
from hwbench.report.scores import SCORE_HEADERS, fast_p, problem_scores
from hwbench.report.support import support, support_tables
from hwbench.report.traffic import TRAFFIC_FIGURES, traffic_cells
from hwbench.results.records import BAD_STATUSES, Report, Result

# GitHub refuses a comment of more than 65,536 characters.
_SHORT, _FAILURES, _SUPPORT, _RESULTS = 4_000, 18_000, 16_000, 30_000
_WHOLE = 65_000


def render(overview: Overview) -> str:
    cautions = (f"- {_code(caution)}" for caution in overview.cautions())
    commands = (_fenced([run.environment.command]) for run in overview.runs.values())
    blocks = [
        f"## hwbench: {overview.verdict}",
        f"{text.tally(overview.results) or 'No results'}.",
        f"**{SIMULATED}**" * bool(overview.simulated),
        _fitted(cautions, _SHORT),
        _fitted(_matrix(overview), _SHORT),
        _fitted((f"- {_code(count)}" for count in text.coverage(overview.results)), _SHORT),
        *(block for run in overview.runs.values() for block in _scores(run)),
        "### Failures" * bool(overview.failures),
        _fitted(_failures(overview), _FAILURES),
        "### Known failures" * bool(overview.known_entries),
        _fitted(_known(overview), _SHORT),
    ]
    last = ["### To reproduce", _fitted(_devices(overview), _SHORT), _fitted(commands, _SHORT)]
    for title, parts, most in (("Support", _support, _SUPPORT), ("Results", _results, _RESULTS)):
        room = _WHOLE - sum(map(len, blocks + last))
        blocks += [f"### {title}", _fitted(parts(overview), min(most, room))]
    return "\n\n".join(filter(None, blocks + last)) + "\n"


def _matrix(overview: Overview) -> Iterator[str]:
    columns, rows = overview.matrix()
    yield _header(["Op", *map(_device_name, columns)])
    for op, cells in rows.items():
        yield _row([_cell(op), *(_emphasised(text.tally(cell), cell) for cell in cells)])


def _device_name(column: Column) -> str:
    return _cell(f"{column.backend} {column.device}") + " (simulated)" * column.simulated


def _support(overview: Overview) -> Iterator[str]:
    for table in support_tables(overview):
        header = _header([*table.labels, *map(_cell, table.columns)])
        yield f"\n{_device_name(table.device)}\n\n{header}"
        for labels, cells in table.rows:
            yield _row([*map(_cell, labels), *(_emphasised(support(c), c) for c in cells)])
    yield from (f"\n{_code(lacking)}" for lacking in overview.without_kernel)


def _known(overview: Overview) -> Iterator[str]:
    if overview.known_entries:
        yield _header(["Entry", "Cases", "Reason", "State"])
    for entry in overview.known_entries:
        yield _row(map(_cell, (entry.place, entry.case, entry.reason, known.state(entry))))


def _scores(report: Report) -> list[str]:
    if len(report.environment.problem_set) < 2:
        return []
    scores = problem_scores(report)
    rows = (_row(map(_cell, score.cells())) for score in scores)
    return [
        fast_p(scores),
        _fitted([_header([h.capitalize() for h in SCORE_HEADERS]), *rows], _SHORT),
    ]


def _failures(overview: Overview) -> Iterator[str]:
    """Known causes lead, since each stands for many."""
    for group in sorted(failure_groups(overview.results), key=lambda group: not group.cause):
        if group.cause:
            yield _failure(group.results[0], group.others())
        else:
            yield from map(_failure, group.results)


def _failure(result: Result, others: str = "") -> str:
    lines = result.explain() + [others] * bool(others)
    heading = f"**{_status(result)}** {_code(result.kernel)} on {_code(result.case)}"
    return f"{heading}, {_code(result.device)}\n\n{_fenced(lines)}\n"


def _results(overview: Overview) -> Iterator[str]:
    several = len(overview.devices) > 1
    timed = any(result.timing for result in overview.results)
    figures = ["Time µs", "Rate", "Floor", "vs torch"] * timed
    counted = any(result.traffic for result in overview.results)
    yield _header(
        [
            "Case",
            "Kernel",
            *["Device"] * several,
            "Status",
            "Err/bound",
            "Catches",
            *figures,
            *(name.capitalize() for name in TRAFFIC_FIGURES if counted),
            "Remarks",
        ]
    )
    # Failures lead, so that they survive if the table has to be cut.
    for result in sorted(
        overview.results, key=lambda r: (not r.fails_the_run, r.status not in BAD_STATUSES)
    ):
        cells = [""] * len(figures)
        if timing := result.timing:
            cells = [text.figure(timing.median_us)]
            cells += [show(timing) for show in (text.rate, text.floor_share, text.speedup)]
        cells += [cell.replace("<", "&lt;") for cell in traffic_cells(result) if counted]
        names = [result.case, result.kernel, *[result.device] * several]
        verdict = [_emphasised(_status(result), [result]), text.error_share(result.error_ratio)]
        verdict.append(text.caught(result))
        said = text.remarks(result) + (text.compiler_remarks(result) if result.builds else [])
        yield _row([*map(_cell, names), *verdict, *cells, _cell("; ".join(said))])


def _devices(overview: Overview) -> Iterator[str]:
    by_device = grouped(overview.results, lambda result: result.device)
    for label, device in overview.devices.items():
        timed = [result for result in by_device.get(label, ()) if result.timing]
        timings = (result.timing for result in timed if result.timing)
        facts = [
            *dict.fromkeys(
                f"timed by {timing.timer} with the cache {timing.cache}" for timing in timings
            ),
            *[f"peaks {text.all_peaks(timed)}"] * bool(timed),
            *(f"{name} {version}" for name, version in device.versions.items()),
        ]
        yield f"- {_code(f'{label} {device.device}')}: {_code(', '.join(facts))}"


def _status(result: Result) -> str:
    words = text.status(result) + " (simulated)" * (result.mode == "sim")
    return words.replace(") (", ", ")


def _emphasised(words: str, results: Sequence[Result]) -> str:
    return f"**{words}**" if any(result.fails_the_run for result in results) else words


def _fitted(parts: Iterable[str], budget: int) -> str:
    kept, left_out = [], 0
    for part in parts:
        budget -= len(part) + 1
        if budget >= 0:
            kept.append(part)
        else:
            left_out += 1
    if left_out:
        kept.append(f"\n{left_out} more did not fit here: the HTML and CSV reports hold them all.")
    return "\n".join(kept).strip()


def _header(names: Sequence[str]) -> str:
    return f"{_row(names)}\n{_row(['---'] * len(names))}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(words: str) -> str:
    # Renderers disagree on whether a backslash before `\|` cancels it, so none may stand there.
    return _code(words).replace("\\|", "\\\\x7c").replace("|", "\\|")


def _code(words: str) -> str:
    words = visible(words).strip()
    ticks = _fence(words, 1)
    padding = " " * ("`" in words)
    return f"{ticks}{padding}{words}{padding}{ticks}" if words else ""


def _fenced(lines: Iterable[str]) -> str:
    body = text.visible_lines(lines)
    fence = _fence(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
