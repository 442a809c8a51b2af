"""The common op interface: `backend.ops.rms_norm(x=x, weight=w, eps=1e-6)` on any device."""

from collections.abc import Callable
from functools import cache
from typing import Any

from hwbench.backend import Kernel
from hwbench.device import Device
from hwbench.errors import Unavailable, UsageError, unknown
from hwbench.opening import open_device
from hwbench.plugins import registry
from hwbench.settings import Settings


class OpenBackend:
    name: str
    mode: str
    device: str
    """The torch device on which arguments must lie."""

    def __init__(self, settings: Settings) -> None:
        backend, device = open_device(settings)
        self.name, self.mode, self.device = backend.name, settings.mode, device.torch_device
        kernels = [k for k in registry().kernels(backend) if k.simulated or not settings.simulated]
        self.ops = Ops(device, kernels[::-1])


class Ops:
    """One attribute for each op. A call goes to the first kernel that does not decline it."""

    def __init__(self, device: Device, preferred_first: list[Kernel]) -> None:
        self._device = device
        self._kernels = [kernel for kernel in preferred_first if kernel.by_default]

    def __dir__(self) -> list[str]:
        return sorted({kernel.op for kernel in self._kernels})

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_") or op not in dir(self):
            raise AttributeError(str(unknown("op", op, dir(self))))
        kernels = [kernel for kernel in self._kernels if kernel.op == op]
        names = registry().op(op).argument_names

        @cache
        def load(kernel: Kernel) -> Callable[..., Any] | Unavailable:
            try:
                return kernel.load(self._device)
            except Unavailable as missing:
                return missing

        def call(*positional: Any, **arguments: Any) -> Any:
            if positional or arguments.keys() != set(names):
                raise UsageError(f"{op} takes the keywords {', '.join(names)}")
            declined = []
            for kernel in kernels:
                function = load(kernel)
                if isinstance(function, Unavailable):
                    declined.append(f"{kernel.name}: {function}")
                    continue
                try:
                    with self._device.observe():
                        return function(**arguments)
                except NotImplementedError as reason:
                    declined.append(f"{kernel.name}: {reason}")
            raise NotImplementedError(f"no {op} kernel takes this call ({'; '.join(declined)})")

        setattr(self, op, call)
        return call
