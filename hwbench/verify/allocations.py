"""Puts guard bands and poison on the tensors that a kernel allocates for itself."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hwbench.core.errors import KernelFault
from hwbench.verify.buffers import NAN_GUARD, UNWRITTEN, Buffer, place

aten = torch.ops.aten
_FORMS = ("{}", "{}_like", "new_{}")
_UNINITIALISED = {getattr(aten, form.format("empty")) for form in _FORMS}
_UNINITIALISED |= {aten.empty_strided, aten.new_empty_strided}
_FILLED = {getattr(aten, form.format(n)) for n in ("zeros", "ones", "full") for form in _FORMS}
# Wide bands take megabytes, so a kernel that allocates in a loop gets narrow ones in the end.
_WIDELY_GUARDED, _WIDE, _NARROW = 64, 1 << 20, 4096


class GuardedAllocations(TorchDispatchMode):
    """A tensor that the kernel lets go of has its bands checked at the kernel's next torch call,
    and its memory is then free."""

    def __init__(self, device: str, poison: int = UNWRITTEN, guard: int = NAN_GUARD) -> None:
        super().__init__()
        self.device = torch.device(device)
        self._poison, self._guard = poison, guard
        self._module = torch.get_device_module(self.device.type)
        self._count = 0
        self._held: dict[int, Buffer] = {}
        self._released: list[int] = []
        self._stray: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would quietly run its function eagerly."""
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """The only way to say the same before torch 2.9."""
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")

    def check(self, outputs: Mapping[str, Tensor]) -> None:
        """Once the call's work is done."""
        names = {tensor.data_ptr(): name for name, tensor in outputs.items()}
        for number in list(self._held):
            self._retire(number, names)
        if self._stray:
            raise KernelFault(self._stray)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._released and not self._is_capturing():
            # Any stream may still be writing to them.
            self._module.synchronize(self.device)
            while self._released:
                self._retire(self._released.pop(), {})
        if func.overloadpacket is aten.resize_ and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())
        result = func(*args, **(kwargs or {}))
        filled = func.overloadpacket in _FILLED
        if (filled or func.overloadpacket in _UNINITIALISED) and self._suits(result, func):
            self._move_between_guards(result, filled)
        return result

    def _move_between_guards(self, result: Tensor, filled: bool) -> None:
        self._count += 1
        widest = _WIDE if self._count <= _WIDELY_GUARDED else _NARROW
        placement = place(result.shape, "contiguous", result.stride(), widest)
        buffer = self._held[self._count] = Buffer(placement, result.dtype, result.device)
        buffer.guard(self._guard)
        if filled:
            buffer.write(result)
        else:
            buffer.fill(self._poison)
        # A fresh tensor starts at offset 0 of its storage, and torch's own code relies on that.
        start, end = (
            elements * result.element_size()
            for elements in (placement.offset, placement.length - placement.guard)
        )
        storage = buffer.tensor.untyped_storage()[start:end]
        # torch keeps this object for as long as any tensor uses the storage.
        weakref.finalize(storage, self._released.append, self._count)
        result.set_(storage, 0, result.shape, result.stride())

    def _retire(self, number: int, names: Mapping[int, str]) -> None:
        buffer = self._held.pop(number)
        if not self._stray and (stray := buffer.stray_write()):
            unnamed = f"a {list(buffer.tensor.shape)} tensor of its own"
            self._stray = f"wrote outside {names.get(buffer.tensor.data_ptr(), unnamed)}, {stray}"

    def _is_capturing(self) -> bool:
        """A graph would record our fills, and replay them in every timed call."""
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def _suits(self, result: Any, func: Any) -> bool:
        return (
            type(result) is Tensor
            and not func._schema.is_mutable
            and result.device == self.device
            and result.layout == torch.strided
            and result.numel() > 0
            and result.element_size() <= 8
            and not self._is_capturing()
        )


@cache
def warm_up_dispatch() -> None:
    """torch imports its compiler, which takes seconds, on the first call under any mode."""
    with GuardedAllocations("cpu"):
        torch.empty(1)
