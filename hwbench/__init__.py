"""Is a kernel right, and how fast is it? Only the names in `__all__` are public."""

from hwbench.api import check, open_backend, reference, run
from hwbench.backend import Backend, Kernel
from hwbench.case import Case
from hwbench.device import Clocks, Device, Observation, TorchDevice
from hwbench.errors import KernelFault, Unavailable, UsageError
from hwbench.hookspecs import hookimpl
from hwbench.op import Input, Op, Output

__all__ = [
    "Backend",
    "Case",
    "Clocks",
    "Device",
    "Input",
    "Kernel",
    "KernelFault",
    "Observation",
    "Op",
    "Output",
    "TorchDevice",
    "Unavailable",
    "UsageError",
    "check",
    "hookimpl",
    "open_backend",
    "reference",
    "run",
]
