"""A whole run: from what the user named to the report and its file."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from hwbench.case import Case
from hwbench.command import command_line
from hwbench.errors import UsageError
from hwbench.opening import named_backend
from hwbench.plan import Names, Selection, Step, plan
from hwbench.plugins import registry
from hwbench.results import Report, replace_file, require_writable
from hwbench.runner import Runner
from hwbench.settings import Settings

# Told how many cases are done, how many there are, and which is next.
Progress = Callable[[int, int, Case], None]


class Interrupted(KeyboardInterrupt):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def execute(
    settings: Settings,
    *,
    op: Names,
    case: Names,
    suite: Names,
    kernel: Names,
    json: Path | None,
    progress: Progress = lambda *_: None,
) -> Report:
    named_backend(settings)
    if json is not None:
        require_writable(json)
    with closing(Runner(settings)) as runner:
        # The worker imports torch while we do.
        runner.worker.start()
        selection = Selection(op, case, suite, kernel)
        if settings.bitwise and len(selection.kernels) != 2:
            raise UsageError("--bitwise compares two different kernels: give --kernel twice")
        environment = runner.environment()
        backend = registry().backend(environment.backend)
        steps = plan(selection, runner.settings, backend, runner.ops_implemented)
        environment.command = command_line(
            runner.settings,
            op=selection.named_ops,
            case=[named.id for named in selection.cases],
            suite=selection.suites,
            kernel=selection.kernels,
        )
        report = Report(environment=environment, interrupted=True)
        try:
            for done, step in enumerate(steps):
                progress(done, len(steps), step.case)
                _take(step, runner, report)
            report.interrupted = False
        except KeyboardInterrupt:
            raise Interrupted(report) from None
        finally:
            runner.close()
            environment.problems.update(registry().problems)
            # An earlier file is worth more than a run that finished nothing.
            if json is not None and report.results:
                replace_file(json, report.model_dump_json(indent=1) + "\n")
    return report


def _take(step: Step, runner: Runner, report: Report) -> None:
    first = len(report.results)
    # One at a time, so that an interruption keeps those that have their verdict.
    for result in runner.results(step):
        report.results.append(result)
    for result in report.results[first:]:
        registry().notify(result)
