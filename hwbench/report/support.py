"""The support matrix: on each kind of device, what each kernel of each op does with each dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

from hwbench.report import text
from hwbench.report.overview import Column, Overview, grouped
from hwbench.results.case_ids import dtype_of
from hwbench.results.records import Result

# Quantised ops have dozens of formats. As columns they would leave every other row empty.
_MOST_COLUMNS = 6


@dataclass(frozen=True)
class SupportTable:
    """Of ops that share dtypes. If those are too many for columns, they run down the side."""

    device: Column
    labels: list[str]
    """What each row begins with, such as its op and its kernel."""
    columns: list[str]
    rows: list[tuple[tuple[str, str], list[list[Result]]]]


def support_tables(overview: Overview) -> list[SupportTable]:
    tables = []
    for device, results in grouped(overview.results, overview.column_of).items():
        across: list[Result] = []
        down: list[Result] = []
        dtypes: set[str] = set()
        for own in grouped(results, lambda result: result.op).values():
            wider = dtypes.union(map(_dtype, own))
            has_room = len(wider) <= _MOST_COLUMNS
            (across if has_room else down).extend(own)
            dtypes = wider if has_room else dtypes
        tables += [_table(device, across, "Kernel", "Dtype")] if across else []
        tables += [_table(device, down, "Dtype", "Kernel")] if down else []
    return tables


def support(results: Sequence[Result]) -> str:
    """A cell. Only one whose every case passed says no more than that."""
    if results and all(result.status == "passed" and result.also_passes for result in results):
        return f"{text.tally(results)}, showing nothing"
    return text.tally(results)


def _table(device: Column, results: Sequence[Result], down: str, across: str) -> SupportTable:
    read = {"Kernel": lambda result: result.kernel, "Dtype": _dtype}
    columns = sorted(grouped(results, read[across]))
    rows = []
    for op, of_op in grouped(results, lambda result: result.op).items():
        for label, own in sorted(grouped(of_op, read[down]).items()):
            cells = grouped(own, read[across])
            rows.append(((op, label), [cells.get(column, []) for column in columns]))
    return SupportTable(device, ["Op", down], columns, rows)


def _dtype(result: Result) -> str:
    return dtype_of(result.case) or "any"
