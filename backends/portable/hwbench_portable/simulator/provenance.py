"""Follows which tensors the simulated kernels made, so that torch's work is never called theirs."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hwbench_portable.simulator.stream_races import StreamRaces
from hwbench_portable.simulator.undefined import Undefined

_CREATING = ("empty", "zero", "ones", "full", "fill", "new_", "resize", "set_", "scalar_tensor")
_COPYING = ("clone", "copy_", "_to_copy", "_unsafe_view", "cat", "stack", "_local_scalar_dense")
# Storages by their address. They are freed as on a device, and are then forgotten.
_Storages = WeakValueDictionary[int, UntypedStorage]


class Provenance(TorchDispatchMode):
    def __init__(self, undefined: Undefined, stream_races: StreamRaces) -> None:
        super().__init__()
        self._undefined, self._stream_races = undefined, stream_races
        self.torch_arithmetic: dict[str, None] = {}
        self._simulated, self._by_torch, self._passed = _Storages(), _Storages(), _Storages()
        self._elements: dict[int, int] = {}
        """Of the last tensor that was written in each of the simulated ones."""

    def passed(self, tensor: Tensor) -> None:
        _add(self._passed, tensor)

    def stored(self, tensor: Tensor) -> None:
        self._elements[_add(self._simulated, tensor)] = tensor.numel()

    def is_simulated(self, tensor: Tensor) -> bool:
        """A tensor that a kernel was given and failed to write counts: that is its own fault."""
        address = tensor.untyped_storage().data_ptr()
        was_given = address in self._passed and address not in self._by_torch
        return not tensor.numel() or address in self._simulated or was_given

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.name() in OPDEFS:
            # A `custom_op` is a launcher like any other, so what it does inside is followed.
            with self:
                return func.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self._undefined.follow(func, args, kwargs or {}, result)
        name = func.overloadpacket.__name__
        if func.is_view:
            return result
        self._stream_races.follow(func, args, kwargs or {}, result)
        if name.startswith(_CREATING):
            return result
        if name not in _COPYING:
            self.torch_arithmetic[name] = None
        inputs = (args[name == "copy_" :], {k: v for k, v in (kwargs or {}).items() if k != "out"})
        sources = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        derived = any(map(self.is_simulated_result, sources))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and derived:
                self.stored(leaf)
            elif isinstance(leaf, Tensor):
                _add(self._by_torch, leaf)
                if self.is_simulated_result(leaf):
                    self._overwritten(leaf, name)
        return result

    def _overwritten(self, part: Tensor, operation: str) -> None:
        self.torch_arithmetic[operation] = None
        address = part.untyped_storage().data_ptr()
        if part.numel() >= self._elements[address]:
            del self._simulated[address]

    def is_simulated_result(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._simulated


def _add(storages: _Storages, tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    storages.setdefault(address := storage.data_ptr(), storage)
    return address
