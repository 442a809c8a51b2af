"""What the scheduler asks of the places where a run happens: this machine, or a Ray cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hwbench.plan.steps import Step
from hwbench.results.records import Environment
from hwbench.worker.process import PATIENCE_S
from hwbench.worker.requests import Answer, Request


class NodeLost(Exception):
    """The worker's machine went away, which says nothing about the kernel."""


class Worker(Protocol):
    """One process on one device. It takes one request at a time."""

    backend: str | None
    index: int | None
    """The device's number, if the user chose it."""
    loaded: dict[str, str]
    """The digest of each file and package that the user's kernels have loaded."""
    preemptible: bool
    """Whether its machine may kill it for reasons of its own."""

    def open(self) -> Environment:
        """Wait for the device, again after `NodeLost`. Raises `UsageError` if it cannot be had."""

    def ask(self, request: Request[Answer], timeout: float = PATIENCE_S) -> Answer:
        """Raises `WorkerLost` if the process dies or does not answer."""

    def restart(self) -> None:
        """Give the next request a new process."""

    def abandon(self) -> None:
        """Make what another thread is waiting for raise `Abandoned`."""

    def close(self) -> None: ...


@dataclass
class Pool:
    """Workers that share one pass over the plan. The first is open, and `environment` is its."""

    environment: Environment
    workers: Sequence[Worker]
    steps: list[Step] = field(default_factory=list)


class Executor(Protocol):
    notes: list[str]

    def start(self) -> None:
        """Begin whatever is slow, without waiting for it."""

    def pools(self) -> list[Pool]: ...

    def close(self) -> None: ...
