"""Follows the tensors that a user's code leaves on the CPU, where a device could not reach them.

All tensors are in host memory here, so one counts as on the CPU only where that is certain.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hwbench_portable.simulator.streams import Streams

_COPIES = (Tensor.to, Tensor.type_as, torch.tensor, torch.as_tensor, torch.asarray)


class Destination(Enum):
    """Where a call asks for its result."""

    DEVICE = auto()
    HOST = auto()
    DEFAULT = auto()
    """It names no device, and the default is the CPU."""
    BY_OPERANDS = auto()


class HostTensors:
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self._is_pinned: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()
        self.touches: WeakKeyDictionary[torch.UntypedStorage, list[Any]] = WeakKeyDictionary()
        """What the streams did to each in the last call that used it, and may still be doing."""
        self.is_making = False
        """Whether what torch is making just now will be one of them."""
        self.is_fetching = False
        """Whether that is a copy from the device, and so work in a stream, not the host's own."""

    def __contains__(self, value: object) -> bool:
        known = self._is_pinned
        return bool(known) and _is_stored(value) and value.untyped_storage() in known

    @property
    def has_pinned(self) -> bool:
        return any(self._is_pinned.values())

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor in self and self._is_pinned[tensor.untyped_storage()]

    def is_out_of_reach(self, tensor: Tensor) -> bool:
        """A kernel can reach pinned memory."""
        return tensor in self and not self._is_pinned[tensor.untyped_storage()]

    def add(self, tensor: Tensor, is_pinned: bool = False) -> Tensor:
        self._is_pinned[tensor.untyped_storage()] = is_pinned
        return tensor

    def moved(self, tensor: Tensor, non_blocking: bool = False) -> Tensor:
        """To the device. As there, the tensor itself stays where it was."""
        return self._after_a_copy(_copy(tensor), non_blocking) if tensor in self else tensor

    def fetched(self, tensor: Tensor, non_blocking: bool = False) -> Tensor:
        """From the device. torch pins a copy that it does not wait for."""
        if tensor in self:
            return tensor
        self.is_fetching = True
        try:
            copy = self._made_here(partial(_copy, tensor), is_pinned=non_blocking)
        finally:
            self.is_fetching = False
        return self._after_a_copy(copy, non_blocking)

    def read(self, tensor: Tensor) -> None:
        """Shows as one of torch's operations a read that goes past them all."""
        if self.is_pinned(tensor):
            self._made_here(partial(_copy, tensor), is_pinned=False)

    def pinned(self, tensor: Tensor) -> Tensor:
        if self.is_pinned(tensor):
            return tensor
        return self._made_here(partial(_copy, tensor), is_pinned=True)

    def call(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], to: Destination
    ) -> Any:
        """Makes a call of one of torch's functions, and follows where its result would be."""
        # torch pins memory only where it has a device.
        run = partial(func, *args, **{k: v for k, v in kwargs.items() if k != "pin_memory"})
        if to is Destination.BY_OPERANDS and not self._is_pinned:
            return run()
        on_host = [leaf in self for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        non_blocking = bool(kwargs.get("non_blocking")) or any(a is True for a in args[2:4])
        from_device = on_host[:1] == [False]
        if to is Destination.DEVICE:
            made = self.moved(run(), non_blocking=True)
            is_upload = func in (*_COPIES, Tensor.type) and not from_device
            return self._after_a_copy(made, non_blocking) if is_upload else made
        if to is Destination.HOST and func in _COPIES and from_device:
            return self.fetched(run(), non_blocking)
        if to is Destination.HOST or (all(on_host) if on_host else to is Destination.DEFAULT):
            return self._made_here(run, bool(kwargs.get("pin_memory")))
        if func is Tensor.copy_ and any(on_host):
            return self._after_a_copy(run(), non_blocking)
        if func is Tensor.__setitem__ and self._crosses(args[0], args[2]):
            return self._after_a_copy(run(), non_blocking=False)
        return run()

    def _crosses(self, target: Tensor, value: object) -> bool:
        """Whether an assignment is a copy to or from the device. A plain scalar needs none."""
        if not isinstance(value, Tensor) or (not value.ndim and self.is_out_of_reach(value)):
            return False
        return (target in self) != (value in self)

    def _after_a_copy(self, copy: Tensor, non_blocking: bool) -> Tensor:
        """Of one between the host and the device, for which the host waits by default."""
        if not non_blocking:
            self.streams.current.synchronize()
        return copy

    def _made_here(self, make: Callable[[], Any], is_pinned: bool) -> Any:
        self.streams.in_use |= is_pinned
        before, self.is_making = self.is_making, True
        try:
            made = make()
        finally:
            self.is_making = before
        return self.add(made, is_pinned) if _is_stored(made) and made not in self else made


def _copy(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.clone()


def _is_stored(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and torch._C._has_storage(value)
