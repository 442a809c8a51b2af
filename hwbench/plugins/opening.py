"""Opens the device that the settings ask for. Nothing falls back silently."""

from contextvars import ContextVar

from hwbench.core.backend import Backend
from hwbench.core.device import Device, NoSuchDevice, TorchDevice
from hwbench.core.errors import Unavailable, UsageError, describe, unknown
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry

_MOST_DEVICES = 64
DEFAULT_PLACE: ContextVar[Settings | None] = ContextVar("place", default=None)
"""The backend, mode and target that pytest has chosen for the running test."""


def place(name: str | None, mode: str | None, target: str | None, device: int | None) -> Settings:
    """Where to run, with pytest's choice for whatever the caller left open."""
    default = DEFAULT_PLACE.get()
    if default and name in (None, default.backend):
        name, mode = default.backend, mode or default.mode
        target = target or (default.target if mode == "sim" else None)
    return Settings(name, mode or "device", target, device)


def open_device(
    settings: Settings, name: str | None = None, index: int | None = None
) -> tuple[Backend, Device]:
    """The backend's `name` and the device's `index` settle what the settings leave open."""
    registry().import_torch()
    backend = named_backend(settings) or (registry().backend(name) if name else None)
    index = settings.device if index is None else index
    if backend is None:
        return _present_device(index)
    if settings.simulated:
        targets = {target.lower(): target for target in backend.targets}
        target = settings.target or backend.targets[0]
        if target.lower() not in targets:
            raise unknown(f"{backend.name} target", target, backend.targets)
        return backend, backend.simulate(targets[target.lower()])
    try:
        return backend, try_open(backend, index)
    except Unavailable as error:
        hint = ". To check kernels without one, use --mode sim" if backend.targets else ""
        raise Unavailable(f"no {backend.name} device: {error}{hint}") from None


def named_backend(settings: Settings) -> Backend | None:
    backend = registry().backend(settings.backend) if settings.backend is not None else None
    if settings.simulated and not (backend and backend.targets):
        simulators = [name for name, found in registry().backends.items() if found.targets]
        raise UsageError(f"--mode sim needs a --backend with a simulator: {', '.join(simulators)}")
    return backend


def try_open(backend: Backend, index: int | None) -> Device:
    try:
        return backend.open(index)
    except UsageError:
        raise
    except Exception as error:
        raise Unavailable(describe(error)) from error


def count_devices(backend: Backend, first: Device) -> int:
    if isinstance(first, TorchDevice):
        return first.module.device_count()
    for index in range(1, _MOST_DEVICES):
        try:
            # A backend that ignores the index has one device.
            if try_open(backend, index).index != index:
                return index
        except Unavailable:
            return index
    return _MOST_DEVICES


def _present_device(index: int | None) -> tuple[Backend, Device]:
    for backend in sorted(registry().backends.values(), key=lambda b: not b.accelerator):
        try:
            return backend, try_open(backend, index)
        except Unavailable as error:
            # A wrong index is an error, not a reason to try the next backend.
            if isinstance(error, NoSuchDevice) or (index and _has_a_device(backend)):
                raise
            # A backend that raises something else may well have a device, so the run says so.
            if error.__cause__:
                registry().problems[f"backend {backend.name}"] = str(error)
    raise Unavailable("no backend found a device: `hwbench doctor` says why")


def _has_a_device(backend: Backend) -> bool:
    try:
        try_open(backend, 0)
    except Unavailable:
        return False
    return True
