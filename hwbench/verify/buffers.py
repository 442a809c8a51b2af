"""Tensors laid out inside guard bands, so that a stray read or write shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# 16-bit words that fill memory. The first two are NaN in float16, bfloat16 and float32.
UNWRITTEN = 0x7FA5
NAN_GUARD = 0x7F93
# A huge finite number shows what NaN cannot: a read that feeds a maximum, or a stray `+=`.
HUGE_GUARD = 0x7B5A
# What stands for each in e4m3, whose only NaNs these are, and in e5m2.
_FLOAT8_BYTES = {UNWRITTEN: 0xFF, NAN_GUARD: 0x7F, HUGE_GUARD: 0x7B}

_FAR_STRIDE = 1 << 30
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which compare equal only when the bytes are."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def repeated(word: int, dtype: torch.dtype) -> int:
    """The integer that an element holds when memory is filled with `word`."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        word = _FLOAT8_BYTES.get(word, word)
    return int.from_bytes((word.to_bytes(2, "little") * 4)[: dtype.itemsize], "little", signed=True)


@dataclass(frozen=True)
class Layout:
    """Where a tensor lies in its allocation, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    guard: int
    far: bool = False

    @property
    def length(self) -> int:
        return self.offset + _span(self.shape, self.strides) + self.guard


def place(
    shape: Sequence[int],
    layout: str,
    strides: Sequence[int] | None = None,
    widest_guard: int = 1 << 20,
) -> Layout:
    shape = tuple(shape)
    # Room for a tile of 128 rows to overrun, in a multiple that keeps the allocator's alignment.
    guard = min(max(128 * math.prod(shape[1:]), 4096), widest_guard) // 512 * 512
    offset = guard
    if strides is None:
        strides = _dense(shape)
    if layout == "transposed" and len(shape) >= 2:
        *outer, columns, rows = _dense((*shape[:-2], shape[-1], shape[-2]))
        strides = (*outer, rows, columns)
    elif layout == "sliced" and shape:
        # Slicing by whole vectors keeps the alignment, and leaves only the row stride to go wrong.
        strides, offset = _dense((*shape[:-1], shape[-1] + 24)), guard + 8
    elif layout == "strided":
        strides = [2 * stride for stride in strides]
    elif layout == "misaligned":
        offset += 1
    elif layout in ("expanded", "same_rows") and shape:
        # A kernel that takes it for dense must still read memory of ours.
        offset = guard = max(guard, -(-math.prod(shape) // 512) * 512)
        strides = [0] * len(shape) if layout == "expanded" else [0, *strides[1:]]
    elif layout == "far" and len(shape) >= 2:
        # An offset that wraps at 32 bits lands 2^31 elements early, which must be ours too.
        stride = max(_FAR_STRIDE, strides[0] + 2 * guard)
        return Layout(shape, (stride, *strides[1:]), guard + (1 << 31), guard, far=True)
    return Layout(shape, tuple(strides), offset, guard)


class Buffer:
    def __init__(self, placement: Layout, dtype: torch.dtype, device: str | torch.device) -> None:
        self.placement = placement
        self._memory = torch.empty(placement.length, dtype=_INTEGERS[dtype.itemsize], device=device)
        self._guard_value = 0
        self.tensor = self._memory.view(dtype).as_strided(
            placement.shape, placement.strides, placement.offset
        )

    def write(self, values: Tensor) -> None:
        if 0 in self.placement.strides:
            # torch refuses to write to one address twice.
            first = tuple(slice(None if stride else 1) for stride in self.placement.strides)
            self.tensor[first].copy_(values[first])
        else:
            self.tensor.copy_(values)

    def fill(self, word: int) -> None:
        bits(self.tensor).fill_(repeated(word, self.tensor.dtype))

    def guard(self, word: int) -> None:
        """Fill the bands and any gaps. It overwrites the tensor too."""
        self._guard_value = repeated(word, self.tensor.dtype)
        for start, window, _ in self._windows():
            self._memory[start : start + window].fill_(self._guard_value)

    def stray_write(self) -> str | None:
        """Where the guard was first overwritten, if it was."""
        at = self.placement
        for start, window, inside in self._windows():
            changed = _differs(self._memory[start : start + window], self._guard_value)
            if inside:
                changed.as_strided(*inside, at.guard).fill_(False)
            if _any(changed):
                offsets = changed.nonzero().flatten() + (start - at.offset)
                first, span = int(offsets[offsets.abs().argmin()]), _span(at.shape, at.strides)
                if first < 0:
                    place = f"{-first} before its first element"
                elif first >= span:
                    place = f"{first - span + 1} past its last element"
                else:
                    place = "in a gap between its elements"
                return f"at offset {first}, {place} ({len(offsets)} overwritten)"
        return None

    def _windows(self) -> list[tuple[int, int, tuple[Sequence[int], Sequence[int]] | None]]:
        """The guarded stretches: start, length, and the shape and strides of the data inside."""
        at = self.placement
        if not at.far:
            span = _span(at.shape, at.strides)
            return [(at.offset - at.guard, span + 2 * at.guard, (at.shape, at.strides))]
        # Only the surroundings of each row are touched, so a host never commits the rest.
        row = (at.shape[1:], at.strides[1:])
        window = _span(*row) + 2 * at.guard
        starts = [at.offset - at.guard + index * at.strides[0] for index in range(at.shape[0])]
        return [(0, window, None), *((start, window, row) for start in starts)]


def _differs(memory: Tensor, value: int) -> Tensor:
    """On a host, NumPy scans a guard band several times faster than torch does."""
    if not memory.is_cpu:
        return memory != value
    # `.numpy()` would forbid a kernel to resize the tensor from then on.
    return torch.from_numpy(np.from_dlpack(memory) != value)


def _any(mask: Tensor) -> bool:
    return bool(mask.numpy().any() if mask.is_cpu else mask.any())


def _dense(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
