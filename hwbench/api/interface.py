"""The common op interface: `backend.ops.rms_norm(x=x, weight=w, eps=1e-6)` on any device."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from hwbench.api.watching import note_call
from hwbench.core.arithmetic import Arithmetic
from hwbench.core.backend import Kernel
from hwbench.core.backward import backward_of
from hwbench.core.device import Device
from hwbench.core.errors import Declined, Unavailable, UsageError, unknown
from hwbench.core.lists import flattened, substituted
from hwbench.core.op import Op
from hwbench.core.parameters import make_case
from hwbench.core.phases import is_decline
from hwbench.core.settings import Settings
from hwbench.core.signature import fills_outputs
from hwbench.plugins.opening import open_device
from hwbench.plugins.registry import registry


class OpenBackend:
    name: str
    mode: str
    device: str
    """The torch device on which arguments must lie."""
    arithmetic: Arithmetic
    """What the backend declares of the chip's."""

    def __init__(self, settings: Settings, kernel: str | None = None) -> None:
        backend, device = open_device(settings)
        self._settings = replace(settings, backend=backend.name)
        self.name, self.mode, self.device = backend.name, settings.mode, device.torch_device
        self.arithmetic = device.arithmetic
        kernels = [k for k in registry().kernels(backend) if k.simulated or not settings.simulated]
        if kernel is not None and kernel not in (names := sorted({k.name for k in kernels})):
            if any(found.name == kernel for found in registry().kernels(backend)):
                raise UsageError(f"the simulator cannot execute the {kernel} kernels")
            raise unknown(f"{backend.name} kernel", kernel, names)
        chosen = [k for k in kernels if (k.name == kernel if kernel else k.by_default)]
        which = (
            f"{kernel} kernel" if kernel else "simulated kernel" if settings.simulated else "kernel"
        )
        self._device, self.ops = device, Ops(device, chosen[::-1], f"{backend.name} has no {which}")

    def arguments(self, case: str, seed: int = 0) -> dict[str, Any]:
        """The keywords that a kernel gets in this case, with contiguous tensors on the device."""
        from hwbench.plan.cases import parse_case
        from hwbench.verify.problem import Problem

        parsed = parse_case(case)
        problem = Problem(registry().op(parsed.op), parsed, seed, self._device)
        return substituted(problem.arguments, problem.values(0))


class Ops:
    """One attribute for each op. A call goes to the first kernel that does not decline it."""

    def __init__(
        self,
        device: Device,
        preferred_first: list[Kernel],
        has_no_kernel: str = "there is no kernel",
    ) -> None:
        self._device, self._has_no_kernel = device, has_no_kernel
        self._kernels = preferred_first

    def __dir__(self) -> list[str]:
        return sorted({kernel.op for kernel in self._kernels})

    def __getattr__(self, op: str) -> Callable[..., Any]:
        import numpy as np

        if op.startswith("_") or op not in registry().ops:
            raise AttributeError(str(unknown("op", op, dir(self))))
        if op not in dir(self):
            others = f", only for {', '.join(dir(self))}" * bool(self._kernels)
            raise AttributeError(f"{self._has_no_kernel} for {op}{others}")
        kernels = [kernel for kernel in self._kernels if kernel.op == op]
        definition = registry().op(op)
        names = definition.argument_names
        changed = {*definition.output_names} & {*names}

        @cache
        def load(kernel: Kernel) -> Callable[..., Any] | Unavailable:
            try:
                with self._device.emulate():
                    function = kernel.load(self._device)
            except Unavailable as missing:
                return missing
            fills = fills_outputs(function, definition)
            how = _called_with_backward if backward_of(function) else _called
            called = partial(how, self._device, definition, function, fills)
            return partial(_telling_autograd, called, changed) if changed else called

        def call(*positional: Any, **arguments: Any) -> Any:
            if positional or arguments.keys() != set(names):
                raise UsageError(f"{op} takes the keywords {', '.join(names)}")
            # NumPy's narrow numbers would round whatever is worked out from them.
            arguments = {
                n: x.item() if isinstance(x, np.number) else x for n, x in arguments.items()
            }
            declined = []
            for kernel in _in_order(kernels, arguments):
                function = load(kernel)
                if isinstance(function, Unavailable):
                    declined.append(f"{kernel.name}: {function}")
                    continue
                try:
                    with self._device.observe() as seen:
                        returned = function(**arguments)
                    note_call(seen)
                    return returned
                except (NotImplementedError, Declined) as reason:
                    if not (isinstance(reason, Declined) or is_decline(reason)):
                        raise
                    declined.append(f"{kernel.name}: {reason}")
            raise NotImplementedError(f"no {op} kernel takes this call ({'; '.join(declined)})")

        setattr(self, op, call)
        return call


def _in_order(kernels: list[Kernel], arguments: dict[str, Any]) -> list[Kernel]:
    """For this call. A kernel that yields goes behind all that it outranks, but the baseline."""
    ordered: list[Kernel] = []
    yielding: list[Kernel] = []
    for kernel in kernels:
        if kernel.yields and kernel.yields(**arguments):
            yielding.append(kernel)
        elif kernel.baseline:
            ordered, yielding = [*ordered, *yielding, kernel], []
        else:
            ordered.append(kernel)
    return ordered + yielding


def _telling_autograd(call: Callable[..., Any], changed: set[str], /, **arguments: Any) -> Any:
    """Autograd does not see a kernel write, and would take the new values for those it saved."""
    import torch

    written = flattened({name: arguments[name] for name in changed}).values()
    versions = [(x, x._version) for x in written if torch.is_tensor(x) and not x.is_inference()]
    returned = call(**arguments)
    torch.autograd.graph.increment_version([x for x, before in versions if x._version == before])
    return returned


def _called(
    device: Device, op: Op, function: Callable[..., Any], fills: bool, /, **arguments: Any
) -> Any:
    """The kernel's outputs, whether it returns them or fills them."""
    if fills:
        arguments = {**_empty_outputs(op, arguments), **arguments}
    sent = device._send(arguments)
    returned = device._fetch(arguments, sent, function(**sent))
    if not fills:
        return returned
    outputs = tuple(arguments[name] for name in op.output_names)
    return outputs[0] if len(outputs) == 1 else outputs


def _called_with_backward(
    device: Device, op: Op, function: Callable[..., Any], fills: bool, /, **arguments: Any
) -> Any:
    from hwbench.api.gradients import joined_for_autograd, needs_gradients

    backward = backward_of(function)
    if not (backward and needs_gradients(arguments)):
        return _called(device, op, function, fills, **arguments)
    to_fill = partial(_empty_outputs, op) if fills else None
    return joined_for_autograd(device, op, function, backward, arguments, to_fill)


def _empty_outputs(op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
    import torch

    from hwbench.verify.tensors import as_tuple

    tensors = {n: value for n, value in flattened(arguments).items() if torch.is_tensor(value)}
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    like = (floats or list(tensors.values()))[0]
    shapes = op.reference(**substituted(arguments, {n: t.to("meta") for n, t in tensors.items()}))
    specs = op.outputs(make_case(op, {"dtype": like.dtype} if floats else {}))

    def empty(spec: Any, shaped: Any) -> Any:
        if isinstance(spec, list):
            return [empty(spec[0], item) for item in shaped]
        return like.new_empty(shaped.shape, dtype=getattr(torch, spec.dtype))

    results = as_tuple(shapes) if len(specs) > 1 or isinstance(shapes, tuple) else [shapes]
    return dict(zip(specs, map(empty, specs.values(), results), strict=True))
