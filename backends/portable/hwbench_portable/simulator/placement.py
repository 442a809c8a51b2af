"""Lets a launcher name the simulated device, while its tensors stay in host memory."""

import sys
from collections.abc import Container, Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from hwbench_portable.simulator.literals import is_an_argument
from hwbench_portable.simulator.strays import Destination, HostTensors

CPU = torch.device("cpu")
"""This very object is the CPU for certain, and never the simulated device."""
# These take a device by position.
_MOVES = (Tensor.to, torch._C._nn._parse_to)
_FETCHES = (Tensor.cpu, Tensor.tolist)
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class NamedDevice(str):
    """To Python it is `torch.device("cuda:0")`, say. To torch's C++ it is the string "cpu".

    So it works wherever a launcher keeps it, and for a kind of device that torch does not know.
    """

    type: str
    index: Any
    entered: ClassVar[int] = 0
    """How many `with` statements have made one the default for new tensors."""

    def __new__(cls, kind: str, index: int | None = None) -> Self:
        device = super().__new__(cls, "cpu")
        device.type, device.index = kind, index
        return device

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.device

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.device) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return NamedDevice, (self.type, self.index)

    def __enter__(self) -> Self:
        NamedDevice.entered += 1
        return self

    def __exit__(self, *_: object) -> None:
        NamedDevice.entered -= 1


class OnTheHost(TorchFunctionMode):
    """What a launcher asks for on this kind of device is made on the host."""

    def __init__(self, kind: str, strays: HostTensors, insiders: Container[str]) -> None:
        super().__init__()
        self._kind, self._strays, self._insiders = kind, strays, insiders

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, caller = kwargs or {}, sys._getframe(1)
        if func is torch.device:
            device = self._named(*args, **kwargs) or func(*args, **kwargs)
            return CPU if _is_the_cpu(device, caller) else device
        module = str(caller.f_globals.get("__name__"))
        is_users = module.partition(".")[0] not in self._insiders
        if (device := _device_in(func, args, kwargs)) is not None:
            is_host = is_users and (device in self._strays or _is_the_cpu(device, caller))
            # Only the CPU's memory can be pinned, so a "cpu" in a variable is then the CPU.
            is_host = is_host or bool(kwargs.get("pin_memory") and not self._named(device))
            to = Destination.HOST if is_host else Destination.DEVICE
        elif (is_users or module.startswith("torch.nn.modules.")) and _makes_on_the_cpu(func):
            to = Destination.DEFAULT
        else:
            to = Destination.BY_OPERANDS
        if self._named(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        if func in _MOVES:
            args = ["cpu" if self._named(argument) else argument for argument in args]
        if is_users and func in _FETCHES and args[0].is_cpu:
            args = [self._strays.fetched(args[0]), *args[1:]]
        if func in _READS:
            self._strays.read(args[0])
        if func is Tensor.type and args[1:] and (name := self._type_on_the_host(args[1])):
            args, to = [args[0], name, *args[2:]], Destination.DEVICE
        if func is Tensor.pin_memory:
            return self._strays.pinned(args[0])
        return self._strays.call(func, args, kwargs, to)

    def _type_on_the_host(self, legacy: Any) -> str | None:
        """For one such as `torch.cuda.FloatTensor`, or its name."""
        name = f"{legacy.__module__}.{legacy.__name__}" if isinstance(legacy, type) else str(legacy)
        return name.replace(f".{self._kind}.", ".") if f".{self._kind}." in name else None

    def _named(self, device: Any = None, index: int | None = None, **named: Any) -> Any:
        device = named.get("type", device)
        if type(device) is int:
            return NamedDevice(self._kind, device)
        if isinstance(device, str | torch.device):
            kind, _, number = str(device).partition(":")
            if kind == self._kind:
                return NamedDevice(kind, int(number) if number else index)
        return None


def _device_in(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The device that a call names, or the tensor whose device it takes."""
    if func in (Tensor.to, Tensor.type_as) and args[1:] and not isinstance(args[1], torch.dtype):
        return args[1]
    # `x.type()` does not say that x is on the device.
    if func is Tensor.type and isinstance(args[-1], str):
        return args[-1]
    return kwargs.get("other" if func is Tensor.type_as else "device")


def _makes_on_the_cpu(func: Any) -> bool:
    has_default = NamedDevice.entered or _device.CURRENT_DEVICE is not None
    return not has_default and func in _device._device_constructors()


def _is_the_cpu(device: Any, caller: FrameType) -> bool:
    """A "cpu" in a variable may stand for the simulated device: it is that device's `torch_device`,
    and what `"cuda" if torch.cuda.is_available() else "cpu"` gives before hwbench runs the code."""
    if device is CPU:
        return True
    is_cpu = isinstance(device, str | torch.device) and str(device) == "cpu"
    return is_cpu and is_an_argument("cpu", caller.f_code, caller.f_lasti)
