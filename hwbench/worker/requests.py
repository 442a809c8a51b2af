"""All that can be asked of a worker, each with the type of its reply. server.py answers them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from hwbench.capture.manifest import Manifest
from hwbench.capture.outcome import Outcome
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.plan.user_ops.origins import Origin
from hwbench.results.records import Environment, Result

Answer = TypeVar("Answer")


class Request(Generic[Answer]):
    @property
    def loads(self) -> Sequence[str]:
        """The kernels that are to share the process. No other kernel of the user's may."""
        return ()

    @property
    def ops(self) -> Mapping[str, Origin | None]:
        """The ops that it is about, each with where it is defined unless a plugin offers it."""
        return {}


@dataclass(frozen=True)
class StepRequest(Request[Answer]):
    step: Step

    @property
    def ops(self) -> Mapping[str, Origin | None]:
        return {self.step.case.op: self.step.origin}


@dataclass(frozen=True)
class Reply(Generic[Answer]):
    answer: Answer | UsageError
    loaded: Mapping[str, str] = field(default_factory=dict)
    """The digests of the files that the user's kernels loaded meanwhile."""


@dataclass(frozen=True)
class Open(Request[Environment]):
    """The first request. `backend` and `index` settle what the settings leave open."""

    settings: Settings
    backend: str | None
    index: int | None


class CountDevices(Request[int]):
    pass


class MeasureRoom(Request[int]):
    """How many elements a problem may hold, to be checked on this device."""


class CheckHealth(Request[bool]):
    pass


@dataclass(frozen=True)
class Relocate(Request[None]):
    """Where the user's kernels lie on this machine, by the names that the user gave them."""

    moved: Mapping[str, str]
    root: Path
    """The folder that stands for the root of the user's machine."""


@dataclass(frozen=True)
class FindOps(Request[list[str]]):
    """Which of these ops a user's kernel is for. `chosen` says that the user named them."""

    kernel: str
    candidates: Mapping[str, Origin | None]
    chosen: bool

    @property
    def ops(self) -> Mapping[str, Origin | None]:
        return self.candidates

    @property
    def loads(self) -> Sequence[str]:
        return [self.kernel]


@dataclass(frozen=True)
class Prepare(StepRequest[None]):
    """Load these kernels, and measure any ceilings that are not yet known."""

    kernels: Sequence[str]
    timed: bool

    @property
    def loads(self) -> Sequence[str]:
        return self.step.kernels


@dataclass(frozen=True)
class Evaluate(StepRequest[list[Result]]):
    """Make the inputs, call, judge and time: one kernel, or two that must give the same bytes."""

    kernels: Sequence[str]
    timed: bool


@dataclass(frozen=True)
class Rehearse(StepRequest[None]):
    """Make the inputs and the answers, with no kernel."""


@dataclass(frozen=True)
class Shrink(StepRequest[tuple[str | None, list[str]]]):
    """The smallest case that still fails, and the conditions that the failure needs."""

    kernel: str
    seconds: float


@dataclass(frozen=True)
class Capture(StepRequest[None]):
    result: Result
    folder: Path


@dataclass(frozen=True)
class LoadReplay(Request[None]):
    manifest: Manifest
    kernel: str

    @property
    def ops(self) -> Mapping[str, Origin | None]:
        return {self.manifest.op: self.manifest.origin} if self.manifest.op else {}

    @property
    def loads(self) -> Sequence[str]:
        return [self.kernel]


@dataclass(frozen=True)
class RunReplay(Request[Outcome]):
    """The one that was just loaded."""

    kernel: str
