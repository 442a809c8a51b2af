"""What a run asks of the places where it happens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hwbench.plan.steps import Step
from hwbench.results.records import Environment, Result


class LaneLost(Exception):
    """The lane's machine or process went away, which says nothing about the kernel."""


def killed_from_outside(result: Result) -> bool:
    """These signals are how a machine or a job scheduler ends its processes."""
    return result.reason.startswith(
        ("the worker process was killed by SIGKILL", "the worker process was killed by SIGTERM")
    )


class Lane(Protocol):
    """One worker on one device. It takes one step at a time."""

    def open(self) -> Environment:
        """Wait for the device, again after `LaneLost`. Raises `UsageError` if it cannot be had."""

    def ops_implemented(
        self, kernel: str, candidates: Sequence[str], chosen: bool
    ) -> list[str]: ...

    def results(self, step: Step) -> Iterator[Result]:
        """A failure's diagnosis may still grow until the next result is asked for."""

    def abandon(self) -> None:
        """Make what another thread is waiting for raise `Abandoned`."""

    def close(self) -> None: ...


@dataclass
class Team:
    """Lanes that share one pass over the plan. The first is open, and `environment` is its."""

    environment: Environment
    lanes: Sequence[Lane]
    steps: list[Step] = field(default_factory=list)


class Fleet(Protocol):
    notes: list[str]

    def start(self) -> None:
        """Begin whatever is slow, without waiting for it."""

    def teams(self) -> list[Team]: ...

    def close(self) -> None: ...
