"""Is a kernel right, and how fast is it? Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from hwbench.api import constructors
from hwbench.api.functions import (
    as_made,
    check,
    conformance,
    import_torch,
    open_backend,
    print_line,
    print_table,
    record,
    reference,
    run,
)
from hwbench.api.interface import OpenBackend
from hwbench.api.stopwatch import time, time_in_turns
from hwbench.core.arithmetic import Arithmetic
from hwbench.core.backend import Backend, Kernel
from hwbench.core.backward import with_backward
from hwbench.core.case import Case
from hwbench.core.device import Clocks, Device, Observation, Peaks, Probe, TorchDevice
from hwbench.core.errors import KernelFault, Unavailable, UsageError
from hwbench.core.external import DeviceArray, ExternalDevice
from hwbench.core.op import Input, Op, Output
from hwbench.core.overwrites import overwrites
from hwbench.plugins.hookspecs import hookimpl
from hwbench.plugins.registry import API_VERSION, require_api

Op.from_function = staticmethod(constructors.from_function)
Op.from_problem = staticmethod(constructors.from_problem)

if TYPE_CHECKING:
    from hwbench.results.records import Report, Result, Timing
else:

    def __getattr__(name: str) -> Any:
        # These need pydantic, and every pytest run imports this package.
        if name not in ("Report", "Result", "Timing"):
            raise AttributeError(f"module 'hwbench' has no attribute {name!r}")
        from hwbench.results import records

        return getattr(records, name)


__all__ = [
    "API_VERSION",
    "Arithmetic",
    "Backend",
    "Case",
    "Clocks",
    "Device",
    "DeviceArray",
    "ExternalDevice",
    "Input",
    "Kernel",
    "KernelFault",
    "Observation",
    "Op",
    "OpenBackend",
    "Output",
    "Peaks",
    "Probe",
    "Report",
    "Result",
    "Timing",
    "TorchDevice",
    "Unavailable",
    "UsageError",
    "as_made",
    "check",
    "conformance",
    "hookimpl",
    "import_torch",
    "open_backend",
    "overwrites",
    "print_line",
    "print_table",
    "record",
    "reference",
    "require_api",
    "run",
    "time",
    "time_in_turns",
    "with_backward",
]
