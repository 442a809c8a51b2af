"""Writes what a kernel did into its result."""

from collections.abc import Iterator
from contextlib import contextmanager

from hwbench.core.errors import Declined, KernelCrash, KernelFault, Unavailable
from hwbench.core.phases import KERNEL_OUTCOMES, frames_outside_host
from hwbench.core.text import storable
from hwbench.results.records import NOT_COMPILER_CHECKED, Build, Diagnosis, Result, Timing
from hwbench.timing.trials import Untimed
from hwbench.verify.compare import Mismatch
from hwbench.verify.trial import Trial


@contextmanager
def recorded(*results: Result) -> Iterator[None]:
    try:
        yield
    except KERNEL_OUTCOMES as outcome:
        for result in results:
            record_failure(result, outcome)


def record_failure(result: Result, outcome: Exception) -> None:
    result.timing = result.error_ratio = result.smallest_error_caught = result.also_passes = None
    result.reason = storable(" ".join(str(outcome).split()))
    if isinstance(outcome, Declined):
        result.status = "unsupported"
    elif isinstance(outcome, Unavailable):
        result.status = "skipped"
    elif isinstance(outcome, KernelCrash):
        frames = frames_outside_host(outcome.__cause__ or outcome)
        result.status, result.diagnosis = "crashed", Diagnosis(traceback=storable(frames))
    elif isinstance(outcome, Mismatch):
        result.status, result.error_ratio = "failed", outcome.ratio
        result.diagnosis = Diagnosis(
            worst=outcome.worst, where=list(outcome.where), error_map=outcome.error_map
        )
    else:
        result.status, result.diagnosis = "failed", Diagnosis()
    if isinstance(outcome, KernelFault) and result.diagnosis:
        result.diagnosis.cause = outcome.cause


def note_timing(timing: Timing | Untimed, result: Result) -> None:
    if isinstance(timing, Untimed):
        result.untimed = timing.reason
        result.notes.append(f"not timed: {timing.reason}")
    else:
        result.timing = timing


def note_observed(trial: Trial, result: Result) -> None:
    if seen := trial.observation:
        result.notes += [*seen.notes, *(NOT_COMPILER_CHECKED + why for why in seen.unchecked)]
        result.unchecked = list(seen.unchecked)
        result.builds = [Build(**build) for build in seen.builds]
