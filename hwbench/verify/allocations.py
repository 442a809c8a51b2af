"""Puts guard bands and poison on the tensors that a kernel allocates for itself."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hwbench.verify.buffers import NAN_GUARD, UNWRITTEN, Buffer, place

aten = torch.ops.aten
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_FILLED = {aten.zeros, aten.zeros_like, aten.new_zeros, aten.full, aten.full_like}
# Buffers are held until the call ends, so a kernel that allocates in a loop must not get them all.
_MOST_BUFFERS = 64


class GuardedAllocations(TorchDispatchMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = torch.device(device)
        self.buffers: list[Buffer] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would quietly run its function eagerly."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket is aten.resize_ and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())
        result = func(*args, **(kwargs or {}))
        filled = func.overloadpacket in _FILLED
        if not (filled or func.overloadpacket in _UNINITIALISED) or not self._suits(result, func):
            return result

        placement = place(result.shape, "contiguous", result.stride())
        buffer = Buffer(placement, result.dtype, result.device)
        buffer.guard(NAN_GUARD)
        if filled:
            buffer.tensor.copy_(result)
        else:
            buffer.fill(UNWRITTEN)
        self.buffers.append(buffer)
        # A fresh tensor starts at offset 0 of its storage, and torch's own code relies on that.
        start, end = (
            elements * result.element_size()
            for elements in (placement.offset, placement.length - placement.guard)
        )
        storage = buffer.tensor.untyped_storage()[start:end]
        return result.set_(storage, 0, result.shape, result.stride())

    def _suits(self, result: Any, func: Any) -> bool:
        return (
            type(result) is Tensor
            and not func._schema.is_mutable
            and result.device == self.device
            and result.layout == torch.strided
            and result.numel() > 0
            and result.element_size() <= 8
            and len(self.buffers) < _MOST_BUFFERS
        )


@cache
def warm_up_dispatch() -> None:
    """torch imports its compiler, which takes seconds, on the first call under any mode."""
    with GuardedAllocations("cpu"):
        torch.empty(1)
