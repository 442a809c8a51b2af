"""Follows which tensors the simulated kernels made, so that torch's work is never called theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CREATING = ("empty", "zero", "ones", "full", "fill", "new_", "resize", "set_", "scalar_tensor")
_COPYING = ("clone", "copy_", "_to_copy", "_unsafe_view", "cat", "stack", "_local_scalar_dense")


class Provenance(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.torch_arithmetic: dict[str, None] = {}
        # By address, holding each storage so that the address is not used again.
        self._simulated: dict[int, torch.UntypedStorage] = {}
        self._by_torch: dict[int, torch.UntypedStorage] = {}
        self._passed: dict[int, torch.UntypedStorage] = {}

    def passed(self, tensor: Tensor) -> None:
        _add(self._passed, tensor)

    def stored(self, tensor: Tensor) -> None:
        _add(self._simulated, tensor)

    def is_simulated(self, tensor: Tensor) -> bool:
        """A tensor that a kernel was given and failed to write counts: that is its own fault."""
        address = tensor.untyped_storage().data_ptr()
        return address in self._simulated or (
            address in self._passed and address not in self._by_torch
        )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or name.startswith(_CREATING):
            return result
        if name not in _COPYING:
            self.torch_arithmetic[name] = None
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        derived = any(map(self.is_simulated_result, sources))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                _add(self._simulated if derived else self._by_torch, leaf)
        return result

    def is_simulated_result(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._simulated


def _add(storages: dict[int, torch.UntypedStorage], tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    storages[storage.data_ptr()] = storage
