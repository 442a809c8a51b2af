"""`hwbench.check`: one function, judged in the caller's own process."""

import inspect
from collections.abc import Callable
from typing import Any

from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step
from hwbench.plan.user_ops.op import UserOp, misfit_as
from hwbench.results.records import BAD_STATUSES, Diagnosis, Report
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
    for planned in selection.requests(op, ["smoke"] if is_benchmark else ["smoke", "edge"]):
        case, tolerance = planned.case, settings.tolerance or planned.tolerance
        steps.append(
            Step(case, [name], False, named=planned.named, is_empty=definition.is_empty(case))
        )
        result = bench.evaluate(case, name, False, tolerance)
        report.results.append(result)
        if result.status not in BAD_STATUSES:
            continue
        diagnosis = result.diagnosis = result.diagnosis or Diagnosis()
        if shrink and result.status == "failed":
            diagnosis.smallest_case, conditions = bench.shrink(case, name, SHRINK_S, tolerance)
            diagnosis.where += conditions
        is_global = inspect.isfunction(function) and function.__globals__.get(name) is function
        if is_global and (origin or not is_own):
            kernel = f"{inspect.getfile(inspect.unwrap(function))}:{name}"
            settled = {"backend": result.backend, "tolerance": tolerance}
            defined = origin.options() if origin else {}
            diagnosis.rerun = command_line(
                settings, settled, **defined, kernel=[kernel], case=[case.id]
            )
        else:
            diagnosis.rerun = f"the same call with case={case.id!r}"
        raise _failure(result.failure_text(), report)
    if report.exit_status:
        reasons = "; ".join(dict.fromkeys(result.reason for result in report.results))
        raise _failure(f"nothing was checked: {reasons or 'no case was selected'}", report)
    outcomes = [(step, [result]) for step, result in zip(steps, report.results, strict=True)]
    report.gaps = gaps(outcomes, (), bench.own_ops)
    if report.gaps:
        raise _failure("\n".join(report.gaps), report)
    return report


def _failure(text: str, report: Report) -> AssertionError:
    failure = AssertionError(text)
    vars(failure)["report"] = report
    return failure
