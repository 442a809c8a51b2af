"""Checks on a kernel's arguments, shared by the Triton and the native kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hwbench import Device

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_VECTOR_BYTES = 16
# torch's fused attention puts the batch on an axis of the grid that ends here.
MOST_BATCHES = 65535


class NothingToLaunch(NotImplementedError):
    """A tensor is empty, and so would the grid be, which a driver refuses."""


def require(device: Device, *expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Each tensor must have its shape, since a kernel would read past a smaller one unnoticed."""
    given = [(tensor, shape) for tensor, shape in expected if tensor is not None]
    for tensor, shape in given:
        if tensor.shape != shape or str(tensor.device) != device.torch_device:
            raise ValueError(
                f"expected shape {list(shape)} on {device.torch_device}, "
                f"got {list(tensor.shape)} on {tensor.device}"
            )
        if tensor.dtype != given[0][0].dtype or tensor.dtype not in _DTYPES:
            raise NotImplementedError("needs tensors of one 16- or 32-bit float dtype")
    if not all(tensor.numel() for tensor, _ in given):
        raise NothingToLaunch("needs non-empty tensors")


def require_indices(device: Device, indices: Tensor, count: int) -> None:
    if indices.shape != (count,) or str(indices.device) != device.torch_device:
        raise ValueError(
            f"expected {count} indices in one dimension on {device.torch_device}, "
            f"got {list(indices.shape)} on {indices.device}"
        )
    if indices.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError("needs indices in int32 or int64")
    if not count:
        raise NothingToLaunch("needs at least one index")


def matrix_shape(x: Tensor) -> tuple[int, int]:
    if x.dim() != 2:
        raise NotImplementedError("needs two-dimensional tensors")
    return x.shape[0], x.shape[1]


def dense_rows(x: Tensor) -> Tensor:
    """Row kernels take any row stride, but neighbours in a row must be neighbours in memory."""
    return x if x.stride(-1) == 1 else x.contiguous()


def aligned(x: Tensor) -> Tensor:
    """Contiguous, and starting on the 16 bytes that vendors' libraries assume."""
    fits = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def vector_width(cols: int, tensors: Sequence[Tensor | None]) -> int:
    """Whole vectors if every row of every tensor starts and ends on one, else single elements."""
    given = [tensor for tensor in tensors if tensor is not None]
    width = _VECTOR_BYTES // given[0].element_size()
    aligned = cols % width == 0 and all(
        tensor.data_ptr() % _VECTOR_BYTES == 0
        and (tensor.dim() == 1 or tensor.stride(0) % width == 0)
        for tensor in given
    )
    return width if aligned else 1


def is_differentiated(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def decline_gradients(*tensors: Tensor | None) -> None:
    if is_differentiated(*tensors):
        raise NotImplementedError("it has no backward pass")


def sum_lstm_operands(
    device: Device, states: Tensor, z4: Tensor, prev_cell: Tensor, *weights: Tensor | None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The three tensors with a row for each of the batch, and the four optional vectors."""
    batch, dim = matrix_shape(prev_cell)
    gates = (batch, 4 * dim)
    vectors = ((weight, (dim,)) for weight in weights)
    require(device, (states, gates), (z4, gates), (prev_cell, (batch, dim)), *vectors)
    decline_gradients(states, z4, prev_cell, *weights)
    by_row = [dense_rows(tensor) for tensor in (states, z4, prev_cell)]
    return by_row, [None if weight is None else dense_rows(weight) for weight in weights]


def attention_operands(device: Device, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    if q.dim() != 4 or k.dim() != 4 or q.shape[2] % max(k.shape[2], 1):
        raise ValueError("needs [batch, seq, heads, head_dim], with kv heads that divide the heads")
    kv_shape = (*q.shape[:2], k.shape[2], q.shape[3])
    require(device, (q, q.shape), (k, kv_shape), (v, kv_shape))
    return [aligned(x) for x in (q, k, v)]
