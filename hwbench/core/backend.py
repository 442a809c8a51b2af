"""What a plugin states about a kind of hardware and about a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hwbench.core.device import Device


class Backend(ABC):
    """A kind of hardware. Creating one must not import torch or touch a device."""

    name: str
    accelerator: bool = True
    """A run that names no backend takes the first accelerator that opens, else the rest."""
    languages: Sequence[str] = ("torch",)
    """What its devices run. Plugins offer their kernels to the backends that list the language."""
    targets: Sequence[str] = ()
    """The chips that it can simulate, default first."""

    @abstractmethod
    def open(self, index: int | None) -> Device:
        """The device with this index, or the default one. Raises `Unavailable` with the cause."""

    def simulate(self, target: str) -> Device:
        """A simulated device for one of `targets`. Raises `Unavailable` with the cause."""
        raise NotImplementedError

    def findings(self) -> Iterable[tuple[str, bool, str]]:
        """As `Device.findings`, for what can be known even where no device opens."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One implementation of an op."""

    op: str
    name: str
    load: Callable[[Device], Callable[..., Any]]
    """Returns the function for this device, or raises `Unavailable` with what to install."""
    simulated: bool = False
    """Whether the backend's simulator executes it."""
    priority: int = 0
    """`backend.ops` calls the highest kernel that does not decline."""
    yields: Callable[..., bool] | None = None
    """Given a call's keywords, whether others are faster there. `backend.ops` then tries it last
    but for the baseline."""
    baseline: bool = False
    """Whether speed-ups are measured against it."""
    by_default: bool = True
    """If false, it runs only when it is named."""


def is_user_kernel(name: str) -> bool:
    return ":" in name or name.endswith((".py", ".json"))
