"""Counts the times that torch moves values between the host and a device.

It sees neither what happens inside one torch operation, nor a copy made without torch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index, aten.index_put, aten.index_put_)
_HOST_VIEWS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)


@dataclass
class Transfers:
    count: int = 0


@contextmanager
def counted(device: str) -> Iterator[Transfers]:
    """Where the device is the host, it counts the calls that would be transfers on any other."""
    transfers, kind = Transfers(), torch.device(device).type
    with _Operations(transfers, kind), _HostViews(transfers) if kind == "cpu" else nullcontext():
        yield transfers


class _Operations(TorchDispatchMode):
    def __init__(self, transfers: Transfers, kind: str) -> None:
        super().__init__()
        self._transfers, self._kind = transfers, kind

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        kinds = {tensor.device.type for tensor in tensors}
        if self._kind in kinds:
            self._transfers.count += _is_transfer(func, args, len(kinds) > 1)
        return result


def _is_transfer(func: Any, args: Sequence[Any], crosses: bool) -> bool:
    if func.overloadpacket in _INDEXING:
        # A mask has to be counted before the result has a shape.
        return crosses or any(i is not None and i.dtype == torch.bool for i in args[1])
    if func.overloadpacket in (aten._to_copy, aten.copy_, aten._foreach_copy_):
        return crosses
    # lift_fresh follows the making of a tensor from Python's or NumPy's values.
    return func.overloadpacket is aten.lift_fresh or not _READS.isdisjoint(func.tags)


class _HostViews(TorchFunctionMode):
    """On the host these copy nothing, so they reach no operation."""

    def __init__(self, transfers: Transfers) -> None:
        super().__init__()
        self._transfers = transfers

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._transfers.count += func in _HOST_VIEWS
        return func(*args, **(kwargs or {}))
