"""`hwbench.check`: one function, judged in the caller's own process."""

import inspect
from collections.abc import Callable
from typing import Any

from hwbench.core.command import command_line
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.core.signature import misfit
from hwbench.plan.selection import Selection
from hwbench.plan.steps import Step
from hwbench.plugins.registry import registry
from hwbench.results.records import BAD_STATUSES, Diagnosis, Report
from hwbench.runner.diagnosis import SHRINK_S
from hwbench.runner.gaps import gaps


def check_function(
    function: Callable[..., Any], selection: Selection, settings: Settings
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
    if reason := misfit(function, registry().op(op)):
        raise UsageError(f"{name} has the wrong parameters: {reason}")
    bench = Bench(settings)
    bench.functions[op, name] = function
    report = Report(environment=bench.environment())
    steps = []
    for planned in selection.requests(op, ["smoke", "edge"]):
        case, tolerance = planned.case, settings.tolerance or planned.tolerance
        steps.append(Step(case, [name], False, named=planned.named))
        result = bench.evaluate(case, name, False, tolerance)
        report.results.append(result)
        if result.status not in BAD_STATUSES:
            continue
        diagnosis = result.diagnosis = result.diagnosis or Diagnosis()
        if result.status == "failed":
            diagnosis.smallest_case, conditions = bench.shrink(case, name, SHRINK_S, tolerance)
            diagnosis.where += conditions
        if inspect.isfunction(function) and function.__globals__.get(name) is function:
            kernel = f"{inspect.getfile(inspect.unwrap(function))}:{name}"
            settled = {"backend": result.backend, "tolerance": tolerance}
            diagnosis.rerun = command_line(settings, settled, kernel=[kernel], case=[case.id])
        else:
            diagnosis.rerun = f"the same call with case={case.id!r}"
        raise AssertionError(result.failure_text())
    if report.exit_status:
        reasons = "; ".join(dict.fromkeys(result.reason for result in report.results))
        raise AssertionError(f"nothing was checked: {reasons or 'no case was selected'}")
    if missed := gaps([(s, [r]) for s, r in zip(steps, report.results, strict=True)], ()):
        raise AssertionError("\n".join(missed))
    return report
