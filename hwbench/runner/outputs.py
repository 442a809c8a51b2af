"""A run's files, from its start to its end: none is lost, and none looks newer than it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hwbench.capture.folders import prepare_root, without_uncaptured
from hwbench.core.errors import UsageError, describe
from hwbench.core.files import claimed, replace_file, writing
from hwbench.plan.selection import Selection
from hwbench.report import junit
from hwbench.report.outputs import Outputs
from hwbench.report.overview import Overview
from hwbench.report.terminal.output import line
from hwbench.results.file import read_report, write_report
from hwbench.results.records import Report
from hwbench.runner.description import weight_files
from hwbench.runner.journal import Journal, earlier_report, set_aside
from hwbench.runner.record import RunRecord


class RunOutputs:
    def __init__(self, outputs: Outputs, resume: bool, capture: Path | None) -> None:
        self._outputs, self._resume, self._capture = outputs, resume, capture
        self._json = outputs.paths.get("json")
        self._earlier: Report | None = None
        self._written = False
        if resume and self._json is None:
            raise UsageError("--resume carries on the run that wrote --json FILE: name that file")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Around the whole run."""
        self._outputs.check()
        if self._capture:
            prepare_root(self._capture)
        with ExitStack() as claims:
            for path in self._outputs.paths.values():
                claims.enter_context(claimed(path))
            try:
                if self._resume and self._json and (earlier := earlier_report(self._json)):
                    self._earlier = without_uncaptured(earlier) if self._capture else earlier
                yield
            except BaseException as error:
                if not self._written:
                    self._show_that_it_stopped(error)
                raise

    def begin(self, record: RunRecord, selection: Selection) -> None:
        """Once the run is planned."""
        read = [*record.environment.sources, *selection.suites, *selection.files()]
        weights = [*weight_files(record.pools), *selection.weight_files]
        self._outputs.check(inputs=[*map(Path, read), *weights])
        try:
            if self._earlier:
                record.take_over(self._earlier)
            for pool in record.pools:
                record.add_device(pool.environment.first_device())
        except UsageError as error:
            if not self._earlier:
                raise
            raise UsageError(f"cannot resume {self._json}: {error}") from None
        if self._json:
            if not self._earlier and (kept := set_aside(self._json)):
                _say(f"starting again without --resume: the last run's journal is now {kept}")
            record.journal = Journal(self._json, record.report())

    def finish(self, record: RunRecord) -> None:
        report, self._written = record.report(), True
        if not record.finished:
            self._set_aside(list(self._outputs.views))
        if self._json and record.journal:
            record.journal.close()
            if not record.finished and self._holds_a_finished_run(self._json):
                _say(
                    f"{self._json} is an earlier run's. --resume finishes this one from its journal"
                )
            else:
                if report.interrupted and self._holds_a_finished_run(self._json):
                    self._set_aside(["json"])
                write_report(self._json, report)
                record.journal.remove()
        self._outputs.write_views(Overview({self._json.stem if self._json else "this run": report}))

    def _holds_a_finished_run(self, path: Path) -> bool:
        with suppress(UsageError):
            return not read_report(path, beside_a_journal=True).interrupted
        return False

    def _show_that_it_stopped(self, error: BaseException) -> None:
        # A run that could not be resumed, or was stopped by hand, leaves its results as they are.
        keep = self._resume or isinstance(error, KeyboardInterrupt)
        self._set_aside(list(self._outputs.views if keep else self._outputs.paths))
        if path := self._outputs.paths.get("junit"):
            cause = str(error) if isinstance(error, UsageError) else describe(error)
            with writing(path):
                replace_file(path, junit.render_stop(cause))

    def _set_aside(self, names: list[str]) -> None:
        for name in names:
            if kept := self._outputs.set_aside(name):
                _say(f"the earlier {self._outputs.paths[name]} is now {kept.name}")


def _say(message: str) -> None:
    line(message, stderr=True)
