"""`hwbench replay`: chooses the kernels, and gets each outcome from a worker."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path

from hwbench.capture.folders import captures_in
from hwbench.capture.manifest import Manifest
from hwbench.capture.manifest_file import OwnOp, read_manifest
from hwbench.capture.native import is_native, located
from hwbench.capture.outcome import Outcome
from hwbench.core.backend import is_user_kernel
from hwbench.core.case import Case
from hwbench.core.errors import Unavailable, UsageError, unknown
from hwbench.core.op import Op
from hwbench.core.settings import Settings
from hwbench.formats.kernelbench import SOLUTION_CLASS
from hwbench.plan.catalogue import OwnOps
from hwbench.plan.selection import Selection
from hwbench.plan.user_ops.op import BASELINE
from hwbench.plan.user_ops.origins import Origin
from hwbench.plugins.opening import named_backend
from hwbench.plugins.registry import registry
from hwbench.report.terminal.output import line
from hwbench.report.terminal.replay import show
from hwbench.report.text import arithmetic
from hwbench.results.records import Environment, Status, blank_result
from hwbench.runner.evaluation import replace_if_unhealthy
from hwbench.worker.process import PATIENCE_S, WorkerLost, WorkerProcess
from hwbench.worker.requests import LoadReplay, RunReplay

_SOURCES = "FILE.py:FUNCTION, FILE.cu:ENTRY or FILE.hip:ENTRY"


def replay_folder(
    root: Path, kernels: Sequence[str], settings: Settings, own: OwnOps | None = None
) -> int:
    """The exit status: 1 if any replay went wrong, else 2 if any compared nothing."""
    named_backend(settings)
    folders = captures_in(root.expanduser())
    own_op = _finder(own) if own and (own.reference or own.problems) else None
    if own and own.problems:
        kernels = [f"{k}:{SOLUTION_CLASS}" if k.endswith(".py") else k for k in kernels]
    replays = [(folder, name) for folder in folders for name in dict.fromkeys(kernels) or [None]]
    verdicts: Counter[str] = Counter()
    statuses = set()
    with closing(WorkerProcess(settings)) as worker:
        replayer = _Replayer(worker)
        for folder, kernel in replays:
            try:
                manifest = read_manifest(folder, own_op)
                _require_runnable(manifest, kernel)
            except UsageError as error:
                outcome: Outcome | UsageError = error
            else:
                outcome = replayer.outcome(manifest, kernel)
            if isinstance(outcome, UsageError):
                # A compiler's message has many lines.
                for text in f"error: {outcome}".splitlines():
                    line(text, stderr=True)
                statuses.add(2)
                verdicts["not compared"] += 1
            else:
                line(f"{folder}: {outcome.result.kernel} on {replayer.place}", "bold")
                for declared in arithmetic([replayer.opened]):
                    line(declared, "yellow")
                show(outcome)
                statuses.add(outcome.exit_status)
                verdicts[outcome.verdict.lower()] += 1
            if len(replays) > 1:
                line("")
    if len(replays) > 1:
        line(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()), "bold")
    return 1 if 1 in statuses else max(statuses)


def _finder(own: OwnOps) -> OwnOp:
    @cache
    def find(name: str) -> tuple[Op, Origin | None]:
        catalogue = Selection(name, own=own).catalogue
        return catalogue.own[name], catalogue.origins[name]

    return find


def _is_source(kernel: str) -> bool:
    return is_user_kernel(kernel) or is_native(kernel)


def _require_runnable(manifest: Manifest, kernel: str | None) -> None:
    if kernel is None and manifest.kernel and _is_source(manifest.kernel):
        raise UsageError(
            f"{manifest.path} is a capture of {manifest.kernel}. "
            "Source code runs only when you name it: add --kernel"
        )
    if kernel and is_native(kernel):
        located(kernel, manifest)
    elif not manifest.op and not (kernel and _is_source(kernel)):
        raise UsageError(f"{manifest.path} names no op, so say what to run: --kernel {_SOURCES}")


class _Replayer:
    def __init__(self, worker: WorkerProcess) -> None:
        self.worker, self.settings = worker, worker.settings

    @cached_property
    def opened(self) -> Environment:
        return self.worker.open()

    @property
    def place(self) -> str:
        opened = self.opened
        return f"{opened.backend}, {'simulated' if opened.simulated else 'device'}: {opened.device}"

    def outcome(self, manifest: Manifest, kernel: str | None) -> Outcome | UsageError:
        """Raises only if the device does not open, which is no fault of this capture."""
        backend = self.opened.backend
        try:
            for name in self._candidates(manifest, kernel or manifest.kernel, backend):
                outcome = self._replayed(manifest, name)
                if outcome.exit_status != 2:
                    break
        except UsageError as error:
            return error
        return outcome

    def _candidates(self, manifest: Manifest, kernel: str | None, backend: str) -> list[str]:
        if kernel and _is_source(kernel):
            return [kernel]
        if manifest.origin and kernel in (None, BASELINE):
            return [BASELINE]
        offered = [
            k for k in registry().kernels(registry().backend(backend)) if k.op == manifest.op
        ]
        names = [found.name for found in offered]
        if kernel in names:
            return [kernel]
        if kernel and names:
            error = unknown(f"{backend} kernel of {manifest.op}", kernel, [*names, _SOURCES])
            raise UsageError(f"{manifest.path}: {error}")
        usable = [
            k for k in offered if k.by_default and (k.simulated or not self.settings.simulated)
        ]
        if not usable:
            raise UsageError(f"{backend} has no kernel of {manifest.op}: add --kernel {_SOURCES}")
        return [found.name for found in reversed(usable)]

    def _replayed(self, manifest: Manifest, kernel: str) -> Outcome:
        timeout = self.settings.timeout
        try:
            self.worker.ask(LoadReplay(manifest, kernel), max(timeout, PATIENCE_S))
        except Unavailable as missing:
            return self._without_buffers(kernel, "skipped", missing)
        except WorkerLost as lost:
            raise UsageError(f"{kernel} and {manifest.path} did not load: {lost}") from None
        try:
            outcome = self.worker.ask(RunReplay(kernel), timeout)
        except WorkerLost as lost:
            return self._without_buffers(kernel, lost.status, lost)
        if outcome.exit_status:
            replace_if_unhealthy(self.worker)
        return outcome

    def _without_buffers(self, kernel: str, status: Status, cause: Exception) -> Outcome:
        where = self.opened.backend, self.settings.mode
        result = blank_result(Case("", "", {}), kernel, *where, self.settings.tolerance)
        result.status, result.reason = status, str(cause)
        return Outcome(result)
