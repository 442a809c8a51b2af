"""The worker's part in saving a failing call, and in replaying a saved one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from hwbench.capture.manifest import Manifest
from hwbench.capture.native import is_native, load_native
from hwbench.capture.outcome import Outcome
from hwbench.capture.replay import Replay, replay_of
from hwbench.capture.saving import save
from hwbench.core.errors import Declined, KernelCrash, Unavailable, UsageError
from hwbench.core.phases import KERNEL_OUTCOMES, Phase, phase
from hwbench.plan.steps import Step
from hwbench.plan.user_ops.function import Scope
from hwbench.results.records import Result
from hwbench.verify.allocations import warm_up_dispatch
from hwbench.worker.bench import Bench
from hwbench.worker.outcomes import note_observed, note_timing, record_failure


def capture(bench: Bench, step: Step, result: Result, folder: Path) -> None:
    problem = bench.problem(step.case)
    if (draw := bench.last_draws.get(result.kernel, 0)) is None:
        raise UsageError("each of the two kernels passes alone, as it would in a replay")
    save(problem, draw, result, step.tolerance, bench.settings.target, folder, step.origin)


def load_replay(bench: Bench, manifest: Manifest, kernel: str) -> Replay:
    """Read the buffers and build the kernel, which does not count against its timeout."""
    warm_up_dispatch()
    scope: Scope | None
    with _before_any_call():
        if is_native(kernel):
            function, scope = load_native(kernel, manifest, bench.device), None
        else:
            function = bench.function(manifest.op or "", kernel)
            scope = bench.scope(manifest.op or "", kernel)
        own_op = bench.own_ops.get(manifest.op or "")
        if manifest.origin and manifest.case and scope:
            function, scope = bench.ready(manifest.case, kernel)
    replay = replay_of(
        manifest, function, bench.device, bench.settings.tolerance, bench.require_memory, own_op
    )
    replay.scope = scope or nullcontext
    return replay


def run_replay(bench: Bench, replay: Replay, kernel: str) -> Outcome:
    settings = bench.settings
    result = bench.blank(replay.problem.case, kernel, settings.tolerance)
    try:
        with phase(Phase.JUDGE):
            if timing := replay.run(bench.timer if settings.timed else None):
                note_timing(timing, result)
        result.error_ratio, result.deterministic = replay.error_ratio, replay.deterministic
    except KERNEL_OUTCOMES as outcome:
        # Arguments that do not fit an entry point are the manifest's fault.
        for cause in (outcome, outcome.__cause__):
            if is_native(kernel) and isinstance(cause, UsageError):
                raise cause from None
        record_failure(result, outcome)
    note_observed(replay, result)
    return replay.outcome(result)


@contextmanager
def _before_any_call() -> Iterator[None]:
    """A kernel that does not load has not been compared, so it is not "different"."""
    try:
        yield
    except (Declined, NotImplementedError) as reason:
        raise Unavailable(str(reason)) from None
    except KernelCrash as crash:
        cause = crash.__cause__
        raise cause if isinstance(cause, UsageError) else UsageError(str(crash)) from None
