"""What a capture's manifest says, once it has been checked. docs/replay.md describes the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hwbench.capture.storage import Stored
from hwbench.core.case import Case
from hwbench.core.settings import Tolerance
from hwbench.plan.user_ops.origins import Origin

VERSION = 1
ROLES = ("input", "output", "inplace")


@dataclass(frozen=True)
class SavedBuffer:
    role: str
    dtype: str
    shape: tuple[int, ...]
    before: Stored | None
    expected: Stored | None
    """None for a buffer that is not compared."""
    ignored: tuple[tuple[int, range], ...] = ()
    """Axes, each with positions along it that are left out of the comparison."""
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[str | np.generic | None, ...]
    """Buffers by name, numbers with their types, and None for a null pointer."""
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    path: Path
    buffers: Mapping[str, SavedBuffer]
    scalars: Mapping[str, Any] = field(default_factory=dict)
    launch: Launch | None = None
    tolerance: Tolerance | None = None
    op: str | None = None
    kernel: str | None = None
    """The one that failed. Source code is never loaded on the strength of this."""
    origin: Origin | None = None
    """Where the op is defined, as the user named it for this replay."""
    case: Case | None = None
    seed: int = 0
    draw: int = 0
    """Which of a trial's draws of values the buffers hold. The seed gives the others."""
