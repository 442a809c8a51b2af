"""Multi-tensor apply: one launch reaches any number of tensors, through a table of addresses.

Each tensor is cut into chunks, and a program takes a chunk. Tables are kept, so nothing is
uploaded while the tensors stay where they are.
"""

from functools import lru_cache
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.triton_kernels.launching import grid_of

CHUNK = tl.constexpr(8192)
_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_TABLES_KEPT = 64


@triton.jit
def find_chunk(owners: tl.tensor, table: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Where its tensors' addresses are listed, where in them it starts, and its length."""
    row = table + tl.load(owners + chunk)
    start = (chunk - tl.load(row)) * CHUNK
    return row + 2, start, tl.minimum(tl.load(row + 1) - start, CHUNK).to(tl.int32)


@triton.jit
def pointer_at(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


class TensorLists:
    """Lists whose items pair up. One that is not contiguous is worked on as a copy."""

    def __init__(self, device: Device, *lists: list[Tensor]) -> None:
        first, where = lists[0][0], device.torch_device
        if str(first.device) != where:
            raise ValueError(f"expected tensors on {where}, got them on {first.device}")
        if first.dtype not in _DTYPES or any(tensor.dtype != first.dtype for tensor in lists[0]):
            raise NotImplementedError("needs tensors of one 16- or 32-bit float dtype")
        self._given = lists
        self._dense = [
            [t if t.is_contiguous() else t.detach().contiguous() for t in given] for given in lists
        ]
        sizes = tuple(tensor.numel() for tensor in lists[0])
        addresses = tuple(tuple(t.data_ptr() for t in tensors) for tensors in self._dense)
        owners, table = _owners(where, sizes, len(lists)), _table(where, sizes, addresses)
        self.chunks = len(owners)
        self.grid = grid_of(device, self.chunks)
        self.arguments: dict[str, Any] = {
            "owners": owners,
            "table": _for_the_simulator(table, self._dense) if table.is_cpu else table,
            "chunks": self.chunks,
            "DTYPE": _DTYPES[first.dtype],
            "ALIGNED": all(address % 16 == 0 for listed in addresses for address in listed),
        }

    def write_back(self, *which: int) -> None:
        """From the copies, for the lists at these positions."""
        for at in which:
            for tensor, dense in zip(self._given[at], self._dense[at], strict=True):
                if dense is not tensor:
                    tensor.detach().copy_(dense)


def _chunk_counts(sizes: tuple[int, ...]) -> list[int]:
    return [max(1, -(-size // CHUNK.value)) for size in sizes]


@lru_cache(_TABLES_KEPT)
def _owners(where: str, sizes: tuple[int, ...], lists: int) -> Tensor:
    """For each chunk, where its tensor's row of the table starts."""
    rows = np.arange(len(sizes), dtype=np.int32) * (2 + lists)
    return torch.from_numpy(rows.repeat(_chunk_counts(sizes))).to(where)


@lru_cache(_TABLES_KEPT)
def _table(where: str, sizes: tuple[int, ...], addresses: tuple[tuple[int, ...], ...]) -> Tensor:
    """A row for each tensor: its first chunk, its size, and its address in each list."""
    firsts = accumulate(_chunk_counts(sizes)[:-1], initial=0)
    return torch.tensor(list(zip(firsts, sizes, *addresses, strict=True))).to(where)


class _Reached(tuple[Tensor, ...]):
    def untyped_storage(self) -> torch.UntypedStorage:
        return self[0].untyped_storage()


def _for_the_simulator(table: Tensor, lists: list[list[Tensor]]) -> Any:
    """The simulator bounds each access to an argument's `base`: here, all that the table lists."""
    reached = _Reached((table, *(tensor for tensors in lists for tensor in tensors)))
    return SimpleNamespace(dtype=table.dtype, data_ptr=table.data_ptr, base=reached)
