"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from hwbench.report.terminal.output import console, line
from hwbench.runner import scheduler

_LOG_EVERY_S = 10.0


@contextmanager
def progress_display() -> Iterator[scheduler.Progress]:
    errors = console(stderr=True)
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
    label = TextColumn("{task.description}", markup=False)
    logged = time.monotonic()
    bar = Progress(*columns, label, console=errors, transient=True, disable=not errors.is_terminal)
    task = bar.add_task("opening the device", total=None)

    def update(done: int, total: int, case: str) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total, description=case)
        if bar.disable and time.monotonic() - logged > _LOG_EVERY_S:
            logged = time.monotonic()
            line(f"{done}/{total} {case}", stderr=True)

    with bar:
        yield update
