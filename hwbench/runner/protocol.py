"""The run protocol. Data flows once, forwards, and every error belongs to one phase.

| Phase  | Where  | Is done by                                     | Its errors are         |
|--------|--------|------------------------------------------------|------------------------|
| plan   | parent | plan/steps.py                                  | the user's: exit 2     |
| inputs | worker | verify/problem.py                              | the op's, or ours      |
| call   | worker | verify/trial.py                                | the kernel's: a status |
| judge  | worker | verify/answers.py, verify/compare.py           | the op's, or ours      |
| time   | worker | timing/trials.py                               | ours                   |
| record | parent | runner/record.py, runner/outputs.py            | the user's: exit 2     |

The four in the worker make one `Evaluate` request, which `Bench.evaluate_together` answers.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from importlib.util import find_spec

from hwbench.core.errors import UsageError
from hwbench.core.phases import PhaseError
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step, plan
from hwbench.plugins.registry import DISTRIBUTION, registry
from hwbench.results.records import CaseError, Report, Result
from hwbench.runner.description import describe_run
from hwbench.runner.diagnosis import Diagnoser
from hwbench.runner.evaluation import evaluate, evaluate_pair, find_ops, set_speedup
from hwbench.runner.executor import Executor, Worker
from hwbench.runner.local import LocalExecutor
from hwbench.runner.outputs import RunOutputs
from hwbench.runner.placement import Placement
from hwbench.runner.record import RunRecord
from hwbench.runner.scheduler import Progress, Scheduler
from hwbench.worker.requests import MeasureRoom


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
    select: Callable[[], Selection],
    outputs: RunOutputs,
    progress: Progress,
) -> Report:
    """The outputs have been claimed."""
    with closing(_executor(settings, placement)) as executor:
        # The workers import torch while `select` does.
        executor.start()
        selection, pools = select(), executor.pools()
        for pool in pools:
            backend = registry().backend(pool.environment.backend)
            find = partial(find_ops, pool.workers[0], settings)
            room = cache(partial(pool.workers[0].ask, MeasureRoom()))
            pool.steps = plan(selection, settings, backend, find, room)

        environment = describe_run(settings, placement, selection, pools, executor.notes)
        record = RunRecord(
            environment, pools, placement.replicate, selection.chosen_ops, selection.known
        )
        record.unplanned = list(selection.gaps)
        outputs.begin(record, selection)
        try:
            run = partial(run_step, settings, Diagnoser(settings))
            Scheduler(record, settings, run, progress).run()
        except KeyboardInterrupt:
            raise Interrupted(record.report()) from None
        except UsageError as error:
            raise Unfinished(record.report(), error) from None
        finally:
            outputs.finish(record)
    return record.report()


def run_step(
    settings: Settings, diagnoser: Diagnoser, worker: Worker, step: Step
) -> Iterator[Result | CaseError]:
    """Each result comes as soon as it has its verdict, and gets its diagnosis before the next."""
    alone = cache(partial(evaluate, worker, settings, step))
    for kernels in [step.kernels] if settings.bitwise else [[name] for name in step.kernels]:
        try:
            results = (
                evaluate_pair(worker, settings, step) if settings.bitwise else [alone(*kernels)]
            )
            if step.baseline and any(result.timing for result in results):
                set_speedup(results, alone(step.baseline))
        except PhaseError as error:
            yield from (CaseError.of(step.case, name, error) for name in kernels)
            continue
        for result in results:
            result.stated, result.scaled_from = step.stated, step.scaled_from
            diagnoser.add_rerun(worker, step, result)
            yield result
            diagnoser.capture_and_shrink(worker, step, result)


def _executor(settings: Settings, placement: Placement) -> Executor:
    if placement.ray is None:
        return LocalExecutor(settings, placement)
    if find_spec("ray") is None:
        raise UsageError(f"--ray needs Ray: install {DISTRIBUTION}[ray]")
    # Ray is optional.
    from hwbench.runner.ray.executor import RayExecutor

    return RayExecutor(settings, placement)
