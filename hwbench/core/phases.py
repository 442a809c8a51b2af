"""Every error belongs to a phase, and only what the kernel's own code raises is the kernel's.

Code runs inside `kernel_code`, `op_code` or `phase`. The innermost one names the culprit, and the
outer ones let that stand.
"""

import dis
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from types import TracebackType

from hwbench.core.errors import (
    Declined,
    KernelCrash,
    KernelFault,
    Unavailable,
    UsageError,
    describe,
)
from hwbench.core.sources import PACKAGE_FOLDERS
from hwbench.core.text import storable

KERNEL_OUTCOMES = (KernelFault, KernelCrash, Declined, Unavailable)
"""The errors that become a result's status."""

_HOST_FOLDER = Path(__file__).parents[1]
# They raise NotImplementedError for a wrong dtype or argument, which is the caller's bug.
_FRAMEWORKS = {"torch", "torch_npu", "triton", "numpy", "cupy", "jax", *sys.stdlib_module_names}


class Phase(StrEnum):
    PLAN = "plan"
    INPUTS = "inputs"
    CALL = "call"
    JUDGE = "judge"
    TIME = "time"
    RECORD = "record"


class PhaseError(UsageError):
    """A fault in hwbench, a reference or an input maker. Nothing is known about the kernel."""

    def __init__(self, phase: Phase, culprit: str, cause: str, frames: str | None = None) -> None:
        cause, frames = storable(cause), frames and storable(frames)
        super().__init__(phase, culprit, cause, frames)
        self.phase, self.culprit, self.cause, self.frames = phase, culprit, cause, frames

    def __str__(self) -> str:
        return f"{self.culprit} failed, not the kernel: {self.cause}"


@contextmanager
def phase(current: Phase, passing: type[Exception] = PhaseError) -> Iterator[None]:
    """Around hwbench's own work. `passing` is an error that it may raise on purpose."""
    try:
        yield
    except (passing, PhaseError, *KERNEL_OUTCOMES):
        raise
    except (Exception, SystemExit) as error:
        frames = _formatted(traceback.extract_tb(error.__traceback__)[1:])
        raise PhaseError(current, "hwbench", describe(error), frames) from error


@contextmanager
def op_code(current: Phase, culprit: str, judges: bool = False) -> Iterator[None]:
    """Around a function of an op. Only one that `judges` a kernel's outputs may fail the kernel."""
    try:
        yield
    except PhaseError:
        raise
    except (Exception, SystemExit) as error:
        if judges and isinstance(error, KernelFault):
            raise
        raise PhaseError(current, culprit, describe(error), frames_outside_host(error)) from error


@contextmanager
def kernel_code() -> Iterator[None]:
    """Around loading a kernel, calling it, and waiting for the work that it started."""
    try:
        yield
    except (PhaseError, *KERNEL_OUTCOMES):
        raise
    except (Exception, SystemExit) as error:
        if is_decline(error):
            raise Declined(str(error) or "the kernel declined") from error
        raise KernelCrash(describe(error)) from error


def is_decline(error: BaseException) -> bool:
    """Whether it comes from a `raise NotImplementedError` of the kernel's, or of its device's."""
    if not isinstance(error, NotImplementedError):
        return False
    origin = innermost(error)
    # Native code has no frame, so what it raises seems to come from the line that called it.
    by_statement = dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    package = module_of(origin).partition(".")[0]
    if not by_statement or package in _FRAMEWORKS:
        return False
    installed = PACKAGE_FOLDERS.intersection(Path(origin.tb_frame.f_code.co_filename).parts)
    return not installed or package.startswith("hwbench") or package == _kernels_package(error)


def _kernels_package(error: BaseException) -> str | None:
    """The first in the traceback that is neither the host's nor a framework's."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    return next((name for name in packages if name not in (*_FRAMEWORKS, "hwbench")), None)


def innermost(error: BaseException) -> TracebackType:
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next:
        entry = entry.tb_next
    return entry


def module_of(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))


def frames_outside_host(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [
        frame
        for frame in frames
        if not Path(frame.filename).is_relative_to(_HOST_FOLDER)
        and "contextlib" not in frame.filename
    ]
    return _formatted(outside or frames)


def _formatted(frames: list[traceback.FrameSummary]) -> str:
    return "".join(traceback.format_list(frames if len(frames) <= 6 else frames[:3] + frames[-3:]))
