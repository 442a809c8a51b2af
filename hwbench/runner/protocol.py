"""A whole run: from what the user named to the report and its files."""

import hashlib
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from hwbench.capture.folders import prepare_root, without_uncaptured
from hwbench.core.backend import is_user_kernel
from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.selection import Names, Selection
from hwbench.plan.steps import plan
from hwbench.plugins.opening import named_backend
from hwbench.plugins.registry import DISTRIBUTION, registry
from hwbench.report.outputs import Outputs
from hwbench.report.terminal.output import line
from hwbench.results.records import Environment, Report
from hwbench.runner.executor import Fleet, Team
from hwbench.runner.journal import Journal, earlier_report, set_aside
from hwbench.runner.local import LocalFleet
from hwbench.runner.placement import Placement
from hwbench.runner.scheduler import Crew, Progress
from hwbench.runner.sources import digests
from hwbench.runner.tally import Ledger


class Interrupted(KeyboardInterrupt):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


class Unfinished(UsageError):
    """No device was left for some of the cases."""

    def __init__(self, report: Report, cause: UsageError) -> None:
        super().__init__(f"the run is unfinished: {cause}")
        self.report = report


def execute(
    settings: Settings,
    placement: Placement,
    outputs: Outputs,
    *,
    op: Names,
    case: Names,
    suite: Names,
    kernel: Names,
    gguf: Names,
    resume: bool,
    progress: Progress = lambda *_: None,
) -> Report:
    named_backend(settings)
    outputs.check()
    if resume and outputs.json is None:
        raise UsageError("--resume carries on the run that wrote --json FILE: name that file")
    earlier = earlier_report(outputs.json) if resume and outputs.json else None
    if settings.capture:
        if placement.ray is not None:
            raise UsageError(
                "--capture writes on the machine that runs the case, so it does not go with --ray: "
                "add it to the failure's rerun command there"
            )
        prepare_root(settings.capture)
        earlier = earlier and without_uncaptured(earlier)
    with closing(_fleet(settings, placement)) as fleet:
        # The workers import torch while we do.
        fleet.start()
        selection = Selection(op, case, suite, kernel, gguf)
        if settings.bitwise and len(selection.kernels) != 2:
            raise UsageError("--bitwise compares two different kernels: give --kernel twice")
        teams = fleet.teams()
        for team in teams:
            backend = registry().backend(team.environment.backend)
            team.steps = plan(selection, settings, backend, team.lanes[0].ops_implemented)
        environment = _environment(settings, placement, selection, teams)
        environment.notes = fleet.notes
        environment.notes += selection.notes
        read = [*map(Path, environment.sources), *map(Path, selection.suites)]
        outputs.check(inputs=[*read, *_weight_files(teams)])
        ledger = Ledger(environment, teams, placement.replicate, settings.bitwise)
        _begin(ledger, outputs.json, earlier)
        try:
            Crew(ledger, settings, progress).run()
        except KeyboardInterrupt:
            raise Interrupted(ledger.report()) from None
        except UsageError as error:
            raise Unfinished(ledger.report(), error) from None
        finally:
            environment.problems.update(registry().problems)
            report = ledger.report()
            # An earlier file is worth more than a run that finished nothing.
            if report.results:
                outputs.write_run(report)
            if ledger.journal:
                ledger.journal.remove()
    return report


def _fleet(settings: Settings, placement: Placement) -> Fleet:
    if placement.ray is None:
        return LocalFleet(settings, placement)
    if find_spec("ray") is None:
        raise UsageError(f"--ray needs Ray: install {DISTRIBUTION}[ray]")
    from hwbench.runner.ray.executor import Cluster

    return Cluster(settings, placement)


def _weight_files(teams: Sequence[Team]) -> dict[Path, tuple[int, int]]:
    cases = (step.case.parameters for team in teams for step in team.steps)
    if not (naming := [parameters for parameters in cases if parameters.get("gguf")]):
        return {}
    from hwbench.formats.gguf_file import stamp
    from hwbench.plan.gguf_cases import file_of

    return {path: stamp(path) for path in sorted(set(map(file_of, naming)))}


def _environment(
    settings: Settings, placement: Placement, selection: Selection, teams: Sequence[Team]
) -> Environment:
    environment = teams[0].environment.model_copy(deep=True)
    if placement.ray is None:
        settings = replace(settings, backend=environment.backend)
    what = command_line(
        settings,
        op=selection.named_ops,
        case=[named.id for named in selection.cases],
        suite=selection.suites,
        kernel=selection.kernels,
        gguf=selection.gguf,
    )
    environment.command = f"{what} {shlex.join(placement.options())}".rstrip()
    kernels = {kernel for team in teams for step in team.steps for kernel in step.kernels}
    environment.sources = digests(sorted(filter(is_user_kernel, kernels)))
    # Too large to hash, so a file of weights is known by its size and time.
    stamps = "".join(f" {stamp}" for stamp in _weight_files(teams).values())
    try:
        # Without the placement: a run may carry on with other devices.
        environment.fingerprint = hashlib.sha256(
            f"{what} {placement.replicate}{stamps}".encode()
        ).hexdigest()
    except UnicodeEncodeError:
        raise UsageError(
            f"a file's name is not UTF-8, so no result could name it: {what}"
        ) from None
    for team in teams:
        environment.problems.update(team.environment.problems)
    return environment


def _begin(ledger: Ledger, result_file: Path | None, earlier: Report | None) -> None:
    try:
        if earlier:
            ledger.take_over(earlier)
        for team in ledger.teams:
            ledger.add_device(team.environment.first_device())
    except UsageError as error:
        if not earlier:
            raise
        raise UsageError(f"cannot resume {result_file}: {error}") from None
    if result_file:
        if not earlier and (kept := set_aside(result_file)):
            line(
                f"starting again without --resume: the last run's journal is now {kept}",
                stderr=True,
            )
        ledger.journal = Journal(result_file, ledger.report())
