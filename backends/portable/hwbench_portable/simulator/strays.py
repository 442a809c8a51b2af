"""Follows the tensors that a user's code leaves on the CPU, where a device could not reach them.

All tensors are in host memory here, so one counts as on the CPU only where that is certain.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from hwbench_portable.simulator.streams import Streams


class HostTensors:
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self._is_pinned: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()

    def __contains__(self, value: object) -> bool:
        known = self._is_pinned
        return bool(known) and _is_stored(value) and value.untyped_storage() in known

    def is_out_of_reach(self, tensor: Tensor) -> bool:
        """A kernel can reach pinned memory."""
        return tensor in self and not self._is_pinned[tensor.untyped_storage()]

    def add(self, tensor: Tensor, is_pinned: bool = False) -> Tensor:
        self._is_pinned[tensor.untyped_storage()] = is_pinned
        return tensor

    def moved(self, tensor: Tensor, non_blocking: bool = False) -> Tensor:
        """To the device. As there, the tensor itself stays where it was."""
        return self._copied(tensor, non_blocking) if tensor in self else tensor

    def fetched(self, tensor: Tensor) -> Tensor:
        """From the device."""
        return tensor if tensor in self else self.add(self._copied(tensor, non_blocking=False))

    def pinned(self, tensor: Tensor) -> Tensor:
        return self.add(self._copied(tensor, non_blocking=True), is_pinned=True)

    def follow(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any, by_user: bool
    ) -> Any:
        """After one of torch's functions. Gives what the caller is to get."""
        may_be_first = by_user and func in _device_constructors()
        if not (may_be_first or self._is_pinned) or not _is_stored(made):
            return made
        is_move = func in (Tensor.to, Tensor.type_as) and not all(
            isinstance(argument, torch.dtype | bool | None) for argument in args[1:]
        )
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if is_move or kwargs.get("device") is not None:
            non_blocking = bool(kwargs.get("non_blocking")) or (is_move and args[-1] is True)
            is_upload = func in (torch.tensor, torch.as_tensor) and not sources
            made = self.moved(made, non_blocking=True)
            if (is_upload or (is_move and args[0] in self)) and not non_blocking:
                self.streams.current.synchronize()
            return made
        if made not in self and (all(s in self for s in sources) if sources else may_be_first):
            self.add(made, bool(kwargs.get("pin_memory")))
        return made

    def _copied(self, tensor: Tensor, non_blocking: bool) -> Tensor:
        with torch._C.DisableTorchFunction():
            copy = tensor.clone()
        if not non_blocking:
            self.streams.current.synchronize()
        return copy


def _is_stored(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and torch._C._has_storage(value)
