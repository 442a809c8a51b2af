"""Is a kernel right, and how fast is it? Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from hwbench.api import check, conformance, open_backend, record, reference, run
from hwbench.backend import Backend, Kernel
from hwbench.case import Case
from hwbench.device import Clocks, Device, Observation, TorchDevice
from hwbench.errors import KernelFault, Unavailable, UsageError
from hwbench.external import DeviceArray, ExternalDevice
from hwbench.hookspecs import hookimpl
from hwbench.interface import OpenBackend
from hwbench.op import Input, Op, Output
from hwbench.plugins import API_VERSION, require_api

if TYPE_CHECKING:
    from hwbench.results import Report, Result
else:

    def __getattr__(name: str) -> Any:
        # These need pydantic, and every pytest run imports this package.
        if name not in ("Report", "Result"):
            raise AttributeError(f"module 'hwbench' has no attribute {name!r}")
        from hwbench import results

        return getattr(results, name)


__all__ = [
    "API_VERSION",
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
    "Report",
    "Result",
    "TorchDevice",
    "Unavailable",
    "UsageError",
    "check",
    "conformance",
    "hookimpl",
    "open_backend",
    "record",
    "reference",
    "require_api",
    "run",
]
