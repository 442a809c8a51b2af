"""`hwbench.check`: one function, judged in the caller's own process."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from hwbench.api.watching import WATCH, note_report
from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step
from hwbench.plan.user_ops.op import UserOp, misfit_as
from hwbench.report.known import outdated
from hwbench.results.records import Diagnosis, Report
from hwbench.runner.diagnosis import SHRINK_S
from hwbench.runner.gaps import gaps


def check_function(
    function: Callable[..., Any], selection: Selection, settings: Settings, shrink: bool
) -> Report:
    __tracebackhide__ = True
    # Late, so that the selection has imported torch in the way that survives a bad extension.
    from hwbench.worker.bench import Bench

    if not callable(function):
        raise UsageError(f"check takes a function, not {function!r}: to name a kernel, use run")
    if len(selection.named_ops) != 1:
        raise UsageError("check takes the name of one op")
    (op,) = selection.named_ops
    name = getattr(function, "__name__", type(function).__name__)
    definition, origin = selection.catalogue.op(op), selection.catalogue.origins.get(op)
    if reason := misfit_as(function, definition):
        raise UsageError(f"{name} has the wrong parameters: {reason}")
    is_own = op in selection.catalogue.own
    bench = Bench(settings)
    bench.own_ops = selection.catalogue.own
    bench.functions[op, name] = bench.adapted(op, function)
    report = Report(environment=bench.environment())
    steps = []
    is_benchmark = isinstance(definition, UserOp) and definition.samples.function.is_benchmark
    requests = list(selection.requests(op, ["smoke"] if is_benchmark else ["smoke", "edge"]))
    known, located = selection.known, _located(function, name)
    known.require_valid((planned.case.id, located or name) for planned in requests)
    failure = None
    for planned in requests:
        case, tolerance = planned.case, settings.tolerance or planned.tolerance
        steps.append(
            Step(case, [name], False, named=planned.named, is_empty=definition.is_empty(case))
        )
        result = bench.evaluate(case, name, False, tolerance)
        report.results.append(result)
        known.mark(result, report.environment, located)
        if not result.fails_the_run:
            continue
        diagnosis = result.diagnosis = result.diagnosis or Diagnosis()
        if shrink and result.status == "failed":
            diagnosis.smallest_case, conditions = bench.shrink(case, name, SHRINK_S, tolerance)
            diagnosis.where += conditions
        if located and (origin or not is_own):
            settled = {"backend": result.backend, "tolerance": tolerance}
            defined = origin.options() if origin else {}
            diagnosis.rerun = command_line(
                settings, settled, **defined, kernel=[located], case=[case.id]
            )
        else:
            diagnosis.rerun = f"the same call with case={case.id!r}"
        failure = result
        break
    known.apply(report, located)
    note_report(report)
    if failure:
        raise _failure(failure.failure_text(), report)
    if not any(result.is_checked for result in report.results):
        reasons = "; ".join(dict.fromkeys(result.reason for result in report.results))
        raise _failure(f"nothing was checked: {reasons or 'no case was selected'}", report)
    outcomes = [(step, [result]) for step, result in zip(steps, report.results, strict=True)]
    report.gaps = gaps(outcomes, (), bench.own_ops)
    if report.exit_status:
        raise _failure("\n".join(report.all_gaps()), report)
    # pytest has a summary for them. An entry that matches nothing here may be another call's.
    for sentence in (
        [] if WATCH.get() else outdated([e for e in report.known_failures if e.matched])
    ):
        warnings.warn(sentence, stacklevel=3)
    return report


def _located(function: Callable[..., Any], name: str) -> str | None:
    """As `--kernel` would name it, if it can."""
    is_global = inspect.isfunction(function) and function.__globals__.get(name) is function
    return f"{inspect.getfile(inspect.unwrap(function))}:{name}" if is_global else None


def _failure(text: str, report: Report) -> AssertionError:
    failure = AssertionError(text)
    vars(failure)["report"] = report
    return failure
