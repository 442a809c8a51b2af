"""Tables with a row for each kernel on each case, and wrapped text."""

import textwrap
from collections.abc import Sequence

from rich.text import Text

from hwbench.core.text import visible
from hwbench.report.terminal.output import WIDTH, line

_KERNEL_WIDTH = 16
_LEFT_ALIGNED = 3

# The cells, which begin with the case, the kernel and a verdict, and that verdict's style.
Row = tuple[Sequence[str], str]


def case_table(headers: Sequence[str], rows: Sequence[Row], devices: Sequence[str] | None) -> None:
    """With `devices`, one for each row, a case is named together with its device."""
    names = _shortened({row[1] for row, _ in rows})
    cells = [[visible(row[0]), names[row[1]], *row[2:]] for row, _ in rows]
    for row, device in zip(cells, devices or (), strict=False):
        row[0] += f" on {visible(device)}"
    headers = list(headers)
    widths = [
        max(len(row[at]) for row in [headers, *cells] if at < len(row))
        for at in range(len(headers))
    ]
    # An id is never cut: where ids do not fit beside the figures, each gets a line of its own.
    own_line = sum(widths) + 2 * (len(widths) - 1) > WIDTH
    if own_line:
        widths[0], headers[:2] = 0, ["", "case / kernel"]
        widths[1] = max(widths[1], len(headers[1]))
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "

    def laid_out(row: Sequence[str]) -> str:
        return gap.join(
            cell.ljust(width) if at < _LEFT_ALIGNED else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=False))
        ).rstrip()

    lines, case = [], None
    verdict_at = widths[0] + widths[1] + 2 * len(gap)
    for row, (_, style) in zip(cells, rows, strict=True):
        if own_line and row[0] != case:
            lines.append(Text(case := row[0]))
        lines.append(Text(laid_out(["", *row[1:]] if own_line else row)))
        lines[-1].stylize(style, verdict_at, verdict_at + len(row[2]))
    line("")
    line(laid_out(headers), "bold")
    # In batches: a call for each line is slow, and one for all takes quadratic time.
    for first in range(0, len(lines), 100):
        line(Text("\n").join(lines[first : first + 100]))


def wrapped(text: str, style: str = "", indent: str = "") -> None:
    for part in textwrap.wrap(
        visible(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    ):
        line(part, style)


def _shortened(kernels: set[str]) -> dict[str, str]:
    """Long names keep their ends, and as many more folders as it takes to tell them apart."""
    names = {kernel: visible(kernel) for kernel in kernels}

    def shortened(name: str) -> str:
        last = len(name) + 1 - _KERNEL_WIDTH
        for start in [last, *(at + 1 for at in range(last - 2, 0, -1) if name[at] == "/")]:
            if start > 1 and sum(other.endswith(name[start:]) for other in names.values()) == 1:
                return "…" + name[start:]
        return name

    return {kernel: shortened(name) for kernel, name in names.items()}
