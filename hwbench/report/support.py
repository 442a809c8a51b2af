"""The support matrix: on each kind of device, what each kernel of each op does with each dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

from hwbench.core.dtypes import DTYPES
from hwbench.report import text
from hwbench.report.overview import Column, Overview, grouped
from hwbench.results.case_ids import dtype_of
from hwbench.results.records import Result

_ANY = "any"


@dataclass(frozen=True)
class SupportTable:
    """Dtypes run across it, or formats down its side."""

    device: Column
    labels: list[str]
    """What each row begins with, such as its op and its kernel."""
    columns: list[str]
    rows: list[tuple[tuple[str, str], list[list[Result]]]]


def support_tables(overview: Overview) -> list[SupportTable]:
    tables = []
    for device, results in grouped(overview.results, overview.column_of).items():
        # Quantised ops have dozens of formats. As columns they would leave every other row empty.
        quantised = {result.op for result in results if _dtype(result) not in (*DTYPES, _ANY)}
        if plain := [result for result in results if result.op not in quantised]:
            tables.append(_table(device, plain, "Kernel", "Dtype"))
        if others := [result for result in results if result.op in quantised]:
            tables.append(_table(device, others, "Dtype", "Kernel"))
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
    return dtype_of(result.case) or _ANY
