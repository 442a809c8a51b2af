"""Keeps each result on disk as it comes, so that a killed run can carry on.

The first line is a whole report. Each later line adds a device, files or a result, or replaces one.
"""

from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError

from hwbench.core.errors import UsageError
from hwbench.core.files import replace_file, writing
from hwbench.results.file import journal_path, migrate, read_report
from hwbench.results.records import DeviceInfo, Record, Report, Result


class _JournalLine(Record):
    device: DeviceInfo | None = None
    slot: str = ""
    result: Result | None = None
    sources: dict[str, str] = Field(default_factory=dict)
    packages: dict[str, str] = Field(default_factory=dict)


class Journal:
    def __init__(self, result_file: Path, report: Report) -> None:
        self._path = journal_path(result_file)
        with writing(self._path):
            replace_file(self._path, report.model_dump_json() + "\n")
            self._file = self._path.open("a", encoding="utf-8")

    def add_device(self, device: DeviceInfo) -> None:
        self._append(_JournalLine(device=device))

    def add_result(self, slot: str, result: Result) -> None:
        self._append(_JournalLine(slot=slot, result=result))

    def add_loaded(self, sources: dict[str, str], packages: dict[str, str]) -> None:
        self._append(_JournalLine(sources=sources, packages=packages))

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def remove(self) -> None:
        self.close()
        self._path.unlink(missing_ok=True)

    def _append(self, entry: _JournalLine) -> None:
        with writing(self._path):
            print(entry.model_dump_json(), file=self._file, flush=True)


def earlier_report(result_file: Path) -> Report | None:
    """What a run with this `--json` left: its journal if it was killed, else its result file."""
    path = journal_path(result_file)
    if not path.exists():
        return read_report(result_file) if result_file.exists() else None
    # What follows the last newline is a line that the kill cut short.
    lines = path.read_bytes().split(b"\n")[:-1] or [b""]
    try:
        report = Report.model_validate_json(lines[0])
        entries = [_JournalLine.model_validate_json(line) for line in lines[1:]]
    except ValidationError:
        raise UsageError(f"{path} is damaged: run without --resume to start again") from None
    report.environment.devices.update({e.device.label: e.device for e in entries if e.device})
    report.results += {entry.slot: entry.result for entry in entries if entry.result}.values()
    for entry in entries:
        report.environment.add_loaded(entry.sources, entry.packages)
    for result in report.results:
        migrate(result)
    return report


def set_aside(result_file: Path) -> Path | None:
    """Keep a killed run's journal from a new run, in case `--resume` was only forgotten."""
    path = journal_path(result_file)
    if not path.exists():
        return None
    kept = path.with_name(f"{path.name}.old")
    path.replace(kept)
    return kept
