"""The options that apply to a whole run."""

import math
from dataclasses import dataclass
from pathlib import Path

from hwbench.core.errors import UsageError, unknown

DEFAULT_TIMEOUT_S = 120.0
_CHOICES = {
    "mode": ("device", "sim"),
    "test": ("precision", "performance", "all"),
    "cache": ("cold", "warm"),
}


@dataclass(frozen=True)
class Tolerance:
    """A user's bound, atol + rtol·|expected|, in place of the derived one."""

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a finite number, 0 or more, not {value}")

    def __str__(self) -> str:
        return f"overridden: rtol={self.rtol:g}, atol={self.atol:g}"

    @classmethod
    def given(cls, rtol: float | None, atol: float | None) -> "Tolerance | None":
        return None if rtol is None and atol is None else cls(rtol or 0.0, atol or 0.0)


@dataclass(frozen=True)
class Settings:
    backend: str | None = None
    mode: str = "device"
    target: str | None = None
    device: int | None = None
    test: str = "all"
    cache: str = "cold"
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT_S
    tolerance: Tolerance | None = None
    bitwise: bool = False
    capture: Path | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        for name, number in (("seed", self.seed), ("device", self.device or 0)):
            if not isinstance(number, int):
                raise UsageError(f"{name} must be an integer, not {number!r}")
        if not 0 < self.timeout <= 86400:
            raise UsageError(f"the timeout must be above 0 and at most 86400 s, not {self.timeout}")
        if self.simulated and self.test == "performance":
            raise UsageError(
                "simulation cannot measure performance: it interprets the kernel on this CPU, "
                "which says nothing of the chip's time. Use --test precision, or --mode device"
            )
        if self.target and not self.simulated:
            raise UsageError("--target names a chip to simulate: add --mode sim")

    @property
    def simulated(self) -> bool:
        return self.mode == "sim"

    @property
    def timed(self) -> bool:
        return not self.simulated and self.test != "precision"
