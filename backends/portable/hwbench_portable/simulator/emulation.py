"""Shows a kernel's Python half the simulated chip: `x.is_cuda`, `torch.cuda`, Triton's driver.

torch, Triton and hwbench itself have to know that the tensors are on the host. So what an
attribute holds depends on whose code reads it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from triton.runtime import driver

from hwbench_portable.chips import Chip
from hwbench_portable.simulator import runtime
from hwbench_portable.simulator.patching import restored
from hwbench_portable.simulator.placement import CPU, NamedDevice, OnTheHost
from hwbench_portable.simulator.strays import HostTensors
from hwbench_portable.simulator.streams import Streams

_INSIDERS = ("torch", "triton", "hwbench", "hwbench_portable")
# No mode sees these.
_FROM_BUFFERS = ("from_numpy", "frombuffer")
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward
_REGISTER_KERNEL = CustomOpDef.register_kernel


class Emulation:
    def __init__(self, chip: Chip, backend_package: str) -> None:
        self._kind = kind = chip.device_type
        self._insiders = {*_INSIDERS, backend_package}
        streams = Streams(kind, NamedDevice(kind, 0))
        self._driver = runtime.triton_driver(chip, streams)
        self._active = False
        self.strays = HostTensors(streams)
        autocast = runtime.autocast_functions(chip)
        answers: dict[ModuleType, dict[str, Any]] = {
            torch: {
                **{name: f for name, f in autocast.items() if hasattr(torch, name)},
                **{name: self._on_the_cpu(getattr(torch, name)) for name in _FROM_BUFFERS},
                "Stream": streams.stream_class,
                "Event": streams.event_class,
            },
            torch.amp: {name: f for name, f in autocast.items() if hasattr(torch.amp, name)},
            torch.accelerator: runtime.accelerator_functions(chip, streams),
            torch.version: {"cuda": None, "hip": None, **chip.torch_version},
            # This machine may have a card of its own.
            torch.cuda: {"is_available": lambda: False, "device_count": lambda: 0},
        }
        self._extension = None
        if hasattr(torch, kind):
            answers[getattr(torch, kind)] = runtime.device_functions(chip, streams)
        else:
            self._extension = runtime.extension(chip, streams)
            answers[torch][kind] = getattr(self._extension, kind)
        self._classes = {module: self._answering(module, a) for module, a in answers.items()}
        # On the device, and for a stray.
        attributes = {
            "device": (NamedDevice(kind, 0), CPU),
            f"is_{kind}": (True, False),
            "is_cpu": (False, True),
            "get_device": (lambda: 0, lambda: -1),
        }
        self._of_tensors: dict[str, Any] = {
            name: _TensorAttribute(name, value, self._insiders, self.strays)
            for name, value in attributes.items()
        }
        self._of_tensors[kind] = lambda tensor, device=None, non_blocking=False, **_: (
            self.strays.moved(tensor, non_blocking)
        )
        self._of_tensors["record_stream"] = lambda tensor, stream: streams.record(tensor, stream)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if self._active:
            yield
            return
        with ExitStack() as stack:
            for module, answering in self._classes.items():
                stack.callback(setattr, module, "__class__", type(module))
                module.__class__ = answering
            if self._extension and (name := self._extension.__name__) not in sys.modules:
                sys.modules[name] = self._extension
                stack.callback(sys.modules.pop, name, None)
            for owner, name, value in (
                *((Tensor, name, value) for name, value in self._of_tensors.items()),
                (torch.nn.Module, self._kind, lambda module, device=None: self._moved(module)),
                # torch runs a backward pass and a custom operator with no function mode.
                (torch.autograd, "_engine_run_backward", self._on_the_host(_RUN_BACKWARD)),
                (CustomOpDef, "register_kernel", lambda *args: self._register_kernel(*args)),
                (self, "_active", True),
            ):
                stack.enter_context(patch.object(owner, name, value, create=True))
            stack.enter_context(restored(driver))
            driver.set_active(self._driver)
            with OnTheHost(self._kind, self.strays, self._insiders):
                yield

    def _moved(self, module: Any) -> Any:
        return module._apply(self.strays.moved)

    def _on_the_cpu(self, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return wraps(make)(lambda *args, **kwargs: self.strays.add(make(*args, **kwargs)))

    def _answering(self, module: ModuleType, answers: Mapping[str, Any]) -> type[ModuleType]:
        base, insiders = type(module), self._insiders

        def attribute(module: ModuleType, name: str) -> Any:
            if name in answers and _reader() not in insiders:
                return answers[name]
            return base.__getattribute__(module, name)

        return type(base.__name__, (base,), {"__getattribute__": attribute, "__slots__": ()})

    def _on_the_host(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._active:
                return function(*args, **kwargs)
            with OnTheHost(self._kind, self.strays, self._insiders):
                return function(*args, **kwargs)

        return call

    def _register_kernel(self, operator: Any, kinds: Any, function: Any = None) -> Any:
        if function is None:
            return partial(self._register_kernel, operator, kinds)
        if kinds is not None and self._kind in ([kinds] if isinstance(kinds, str) else kinds):
            kinds = "cpu"
        _REGISTER_KERNEL(operator, kinds, self._on_the_host(function))
        return function


class _TensorAttribute:
    def __init__(self, name: str, answers: Any, insiders: set[str], strays: HostTensors) -> None:
        self._name, self._answers, self._insiders, self._strays = name, answers, insiders, strays
        self._true = getattr(Tensor, name, None)

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if tensor is not None and _reader() not in self._insiders and tensor.is_cpu:
            return self._answers[tensor in self._strays]
        if self._true is None:
            raise AttributeError(self._name)
        return self._true.__get__(tensor, owner)


def _reader() -> str:
    """The package of the code that read the attribute."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
