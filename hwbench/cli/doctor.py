"""What each backend finds on this machine, or why it finds nothing."""

from collections.abc import Iterator

from hwbench.core.backend import Backend
from hwbench.core.device import Device
from hwbench.core.errors import UsageError, describe
from hwbench.core.external import ExternalDevice
from hwbench.plugins.opening import try_open
from hwbench.plugins.registry import registry
from hwbench.timing.device_clock import clock_finding


def findings(backend: Backend) -> Iterator[tuple[str, bool, str]]:
    """Rows of: what was looked for, whether it works, and the details."""
    registry().import_torch()
    try:
        device = try_open(backend, None)
    except UsageError as error:
        yield "device", False, str(error)
    else:
        details = ", ".join(f"{name} {value}" for name, value in device.details.items())
        yield "device", True, f"{device.name} ({details})" if details else device.name
        yield from _kernel_findings(backend, device)
        if isinstance(device, ExternalDevice) and device.clock_name:
            yield "clock", *clock_finding(device)
        yield from device.findings()
    yield from backend.findings()
    if backend.targets:
        try:
            simulated = backend.simulate(backend.targets[0])
        except Exception as error:
            yield "simulator", False, _cause(error)
        else:
            yield "simulator", True, f"--mode sim --target {' | '.join(backend.targets)}"
            yield from simulated.findings()


def _kernel_findings(backend: Backend, device: Device) -> Iterator[tuple[str, bool, str]]:
    causes: dict[str, str | None] = {}
    for kernel in registry().kernels(backend):
        try:
            kernel.load(device)
        except NotImplementedError:
            # The kernel declines this op, which is no fault of the installation.
            continue
        except Exception as error:
            causes[kernel.name] = _cause(error)
        else:
            causes.setdefault(kernel.name, None)
    yield "kernels", True, ", ".join(name for name, cause in causes.items() if not cause) or "none"
    yield from ((f"{name} kernels", False, cause) for name, cause in causes.items() if cause)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, UsageError) else describe(error)
