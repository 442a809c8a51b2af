"""Follows the tensors that a launcher makes with no `device`, which a device could not reach.

All tensors are in host memory here, so one is a stray only where that is certain.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_FACTORIES = "empty empty_strided zeros ones full eye arange linspace tensor as_tensor"
_MAKERS = [getattr(torch, name) for name in f"{_FACTORIES} rand randn randint randperm".split()]


class HostTensors:
    def __init__(self) -> None:
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self._is_watching = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For one call. What is made before it, such as a module, may be moved out of sight."""
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
            self._storages.clear()

    def __contains__(self, value: object) -> bool:
        return (
            bool(self._storages) and _is_stored(value) and value.untyped_storage() in self._storages
        )

    def moved(self, tensor: Tensor) -> Tensor:
        """As on a device, the tensor itself stays where it was."""
        if tensor not in self:
            return tensor
        with torch._C.DisableTorchFunction():
            return tensor.clone()

    def follow(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any, by_user: bool
    ) -> Any:
        """After one of torch's functions. Gives what the caller is to get."""
        may_be_first = self._is_watching and by_user and func in _MAKERS
        if not (may_be_first or self._storages) or not _is_stored(made):
            return made
        is_move = func in (Tensor.to, Tensor.type_as) and not all(
            isinstance(argument, torch.dtype | bool) for argument in args[1:]
        )
        if is_move or kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return self.moved(made)
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if all(source in self for source in sources) if sources else may_be_first:
            self._storages.add(made.untyped_storage())
        return made


def _is_stored(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and torch._C._has_storage(value)
