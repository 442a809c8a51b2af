"""All that can be asked of a worker, each with the type of its reply. server.py answers them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from hwbench.capture.manifest import Manifest
from hwbench.capture.outcome import Outcome
from hwbench.core.case import Case
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.plan.steps import Step
from hwbench.results.records import Environment, Result

Answer = TypeVar("Answer")


class Request(Generic[Answer]):
    @property
    def loads(self) -> Sequence[str]:
        """The kernels that are to share the process. No other kernel of the user's may."""
        return ()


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


class CheckHealth(Request[bool]):
    pass


@dataclass(frozen=True)
class Relocate(Request[None]):
    """Where the user's kernels lie on this machine, by the names that the user gave them."""

    moved: Mapping[str, str]


@dataclass(frozen=True)
class FindOps(Request[list[str]]):
    """Which of these ops a user's kernel is for. `chosen` says that the user named them."""

    kernel: str
    candidates: Sequence[str]
    chosen: bool

    @property
    def loads(self) -> Sequence[str]:
        return [self.kernel]


@dataclass(frozen=True)
class Prepare(Request[None]):
    """Load these kernels, and measure any ceilings that are not yet known."""

    step: Step
    kernels: Sequence[str]
    timed: bool

    @property
    def loads(self) -> Sequence[str]:
        return self.step.kernels


@dataclass(frozen=True)
class Evaluate(Request[list[Result]]):
    """Make the inputs, call, judge and time: one kernel, or two that must give the same bytes."""

    step: Step
    kernels: Sequence[str]
    timed: bool


@dataclass(frozen=True)
class Rehearse(Request[None]):
    """Make the inputs and the answers, with no kernel."""

    case: Case


@dataclass(frozen=True)
class Shrink(Request[tuple[str | None, list[str]]]):
    """The smallest case that still fails, and the conditions that the failure needs."""

    step: Step
    kernel: str
    seconds: float


@dataclass(frozen=True)
class Capture(Request[None]):
    step: Step
    result: Result
    folder: Path


@dataclass(frozen=True)
class LoadReplay(Request[None]):
    manifest: Manifest
    kernel: str

    @property
    def loads(self) -> Sequence[str]:
        return [self.kernel]


@dataclass(frozen=True)
class RunReplay(Request[Outcome]):
    """The one that was just loaded."""

    kernel: str
