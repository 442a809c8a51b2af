"""Stand-ins for `torch.cuda`, or its twin, and for Triton's driver. They answer from a `Chip`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
from triton.backends.compiler import GPUTarget

from hwbench_portable.chips import Chip
from hwbench_portable.simulator.placement import NamedDevice
from hwbench_portable.simulator.streams import Streams


class Unstated(NotImplementedError, AttributeError):
    """No answer is made up: the kernel is `unsupported`, unless it has a default of its own."""


class Stated:
    """An object with just these attributes."""

    def __init__(self, chip: Chip, what: str, attributes: Mapping[str, Any]) -> None:
        self._lacks = partial(_lacks, chip, what)
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        raise vars(self).get("_lacks", AttributeError)(name)


class _StatedItems(dict[str, Any]):
    def __init__(self, chip: Chip) -> None:
        super().__init__(chip.driver_properties)
        self._chip = chip

    def __missing__(self, key: str) -> NoReturn:
        raise _lacks(self._chip, "the driver's property ", key)


def _lacks(chip: Chip, what: str, name: str) -> Unstated:
    return Unstated(f"the simulated {chip.name} does not have {what}{name}")


def _declining(chip: Chip, name: str) -> Callable[..., NoReturn]:
    def decline(*_: Any, **__: Any) -> NoReturn:
        raise _lacks(chip, "", name)

    return decline


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def device_functions(chip: Chip, streams: Streams) -> dict[str, Any]:
    """Those of `torch.cuda`."""
    kind = chip.device_type
    properties = Stated(chip, "the property ", {"name": chip.name, **chip.properties})
    constants = {
        **dict.fromkeys(("is_available", "is_initialized"), True),
        **dict.fromkeys(("init", "set_device", "empty_cache"), None),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), None),
        **dict.fromkeys(("device", "device_of"), nullcontext()),
        "default_stream": streams.caller,
        "current_device": 0,
        "device_count": 1,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "is_bf16_supported": "bf16" not in chip.missing_dtypes,
        "is_current_stream_capturing": False,
    }
    # A graph replays its launches on the addresses that it captured, which is not simulated.
    absent = ("ExternalStream", "graph", f"{kind.upper()}Graph")
    return {
        **{name: _giving(value) for name, value in constants.items()},
        **{name: _declining(chip, f"torch.{kind}.{name}") for name in absent},
        "Stream": streams.stream_class,
        "Event": streams.event_class,
        **dict.fromkeys(("stream", "StreamContext"), streams.on),
        "set_stream": streams.switch,
        "current_stream": lambda device=None: streams.current,
        "synchronize": streams.synchronize,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "mem_get_info": lambda device=None: (properties.total_memory,) * 2,
    }


def accelerator_functions(chip: Chip, streams: Streams) -> dict[str, Any]:
    """Those of `torch.accelerator`."""
    own = device_functions(chip, streams)
    same = ("is_available", "device_count", "synchronize", "current_stream", "set_stream")
    return {
        **{name: own[name] for name in same},
        "current_accelerator": _giving(NamedDevice(chip.device_type)),
        "current_device_index": own["current_device"],
        "set_device_index": own["set_device"],
        "device_index": own["device"],
    }


def autocast_functions(chip: Chip) -> dict[str, Any]:
    """Those of `torch.amp`, and of `torch` itself. Autocast has to act where the tensors are."""

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if args[:1] == (chip.device_type,):
                args = ("cpu", *args[1:])
            elif kwargs.get("device_type") == chip.device_type:
                kwargs["device_type"] = "cpu"
            return function(*args, **kwargs)

        return call

    class Autocast(torch.autocast):
        def __init__(self, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type == chip.device_type:
                device_type, dtype = "cpu", dtype or torch.float16
            super().__init__(device_type, dtype, *args, **kwargs)

    functions = (torch.is_autocast_enabled, torch.get_autocast_dtype)
    functions += (torch.amp.custom_fwd, torch.amp.custom_bwd)  # type: ignore[assignment]
    return {"autocast": Autocast, **{f.__name__: redirected(f) for f in functions}}


def extension(chip: Chip, streams: Streams) -> ModuleType:
    """The package, such as torch_npu, that adds a kind of device to torch. It has no operators."""
    kind = chip.device_type

    def module(name: str, attributes: Mapping[str, Any]) -> ModuleType:
        def missing(attribute: str) -> Any:
            if attribute.startswith(f"{kind}_"):
                return _declining(chip, f"{name}.{attribute}")
            raise _lacks(chip, f"{name}.", attribute)

        made = ModuleType(name)
        vars(made).update(attributes, __spec__=ModuleSpec(name, None), __getattr__=missing)
        return made

    on_host = autocast_functions(chip)
    amp = {name: partial(on_host[name], device_type=kind) for name in ("custom_fwd", "custom_bwd")}
    amp["autocast"] = partial(on_host["autocast"], kind)
    functions = {**device_functions(chip, streams), "amp": module(f"torch.{kind}.amp", amp)}
    return module(f"torch_{kind}", {kind: module(f"torch.{kind}", functions)})


def triton_driver(chip: Chip, streams: Streams) -> Stated:
    own = device_functions(chip, streams)
    utils = {"get_device_properties": lambda device: _StatedItems(chip)}
    functions = {
        "utils": Stated(chip, "driver.utils.", utils),
        "get_active_torch_device": _giving(NamedDevice(chip.device_type, 0)),
        "get_benchmarker": _giving(_declining(chip, "a clock")),
        "get_current_device": own["current_device"],
        "get_current_stream": lambda device=None: streams.current.handle,
        "get_device_capability": own["get_device_capability"],
        "set_current_device": own["set_device"],
    }
    if chip.triton_target:
        functions["get_current_target"] = _giving(GPUTarget(*chip.triton_target))
    return Stated(chip, "driver.", functions)
