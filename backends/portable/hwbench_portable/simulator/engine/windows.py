"""Block pointers and tensor descriptors: tiles that are given by shape, strides and offsets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any

import numpy as np
import triton.language as tl

from hwbench_portable.simulator.engine import atomics, memory
from hwbench_portable.simulator.engine.batch import TooWide, running
from hwbench_portable.simulator.engine.blocks import Array, Block, Kind, kind_of, plain
from hwbench_portable.simulator.engine.floats import constant, scalar
from hwbench_portable.simulator.engine.shapes import splat
from hwbench_portable.simulator.engine.tracing import traced

_cast, _broadcast = traced(tl.cast), traced(tl.broadcast_to)
_PADDINGS = {"zero": 0, "nan": float("nan")}
# TMA's rule for a descriptor's base, its strides and a tile's rows.
_ALIGNMENT = 16


def _listed(values: Any) -> tuple[Any, ...]:
    values = plain(values)
    return tuple(map(plain, values)) if isinstance(values, tuple) else (values,)


def _integers(values: Any) -> list[Array]:
    """For each scalar, its value in each program."""
    arrays = []
    for value in _listed(values):
        if isinstance(value, Block):
            running.batch.require_defined(value.undefined, "as an address")
        arrays.append(np.asarray(getattr(value, "data", [value])).astype(np.int64).reshape(-1))
    return arrays


@dataclass(frozen=True, eq=False)
class _Window:
    base: Block
    sides: list[Array]
    steps: list[Array]
    block_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if not len(self.sides) == len(self.steps) == len(self.block_shape):
            raise ValueError("shape, strides and block_shape must have the same length")

    def _tile(self, offsets: Sequence[Array], checked: Iterable[int]) -> tuple[Block, Block | None]:
        """Its pointers, and its mask. An offset with two axes gives each lane's own place."""
        if len(offsets) != len(self.sides):
            raise ValueError(f"expected {len(self.sides)} offsets, got {len(offsets)}")
        shape = tuple(
            offset.shape[1] if offset.ndim > 1 else side
            for offset, side in zip(offsets, self.block_shape, strict=True)
        )
        kind = kind_of(self.base.dtype, shape)
        if kind.numel > running.batch.widest:
            raise TooWide(kind.numel)
        base, size = splat(kind, self.base), kind.pointee.storage.itemsize
        data, inner, mask = base.data, None, None
        for axis, offset in enumerate(offsets):
            lone, along = (-1, *kind.ones), [-1, *kind.ones]
            along[axis + 1] = shape[axis]
            lanes, step = np.arange(shape[axis]).reshape(along), self.steps[axis].reshape(lone)
            places = offset.reshape(along) if offset.ndim > 1 else offset.reshape(lone) + lanes
            if axis == len(shape) - 1:
                data, inner = data + offset.reshape(lone) * step * size, lanes * step
            else:
                data = data + places * step * size
            if axis in checked:
                inside = (places >= 0) & (places < self.sides[axis].reshape(lone))
                mask = inside if mask is None else mask & inside
        pointer = Block(kind, data, base.undefined, base.origin, inner)
        return pointer, None if mask is None else Block(kind_of(tl.int1, shape), mask)


def _padding(option: str | None, kind: Kind) -> Block | None:
    if option and option not in _PADDINGS:
        raise ValueError(f"the padding option {option!r} is not supported")
    return splat(kind, constant(_PADDINGS[option], kind.dtype)) if option else None


def _refuse_masks(*given: Any) -> None:
    if any(plain(value) is not None for value in given):
        raise ValueError("a block pointer takes boundary_check and padding_option, not a mask")


def _fitted(value: Any, kind: Kind) -> Block:
    value = _cast(value, kind.dtype)
    if value.shape not in ((), kind.shape):
        raise ValueError(f"a block of shape {value.shape} does not fill a tile of {kind.shape}")
    return _broadcast(value, kind.shape)


@dataclass(frozen=True, eq=False)
class BlockPointer(_Window):
    offsets: list[Array]

    dtype = type = property(lambda self: self.base.dtype)

    def advance(self, offsets: Any) -> "BlockPointer":
        moved = [a + b for a, b in zip(self.offsets, _integers(offsets), strict=True)]
        return replace(self, offsets=moved)

    def load(
        self,
        mask: Any = None,
        other: Any = None,
        boundary_check: Any = (),
        padding_option: Any = "",
        volatile: Any = False,
        **_: Any,
    ) -> Block:
        _refuse_masks(mask, other)
        pointer, mask = self._tile(self.offsets, _listed(boundary_check))
        kind = pointer.kind.pointee
        return memory.masked_load(
            kind, pointer, mask, _padding(plain(padding_option), kind), volatile
        )

    def store(self, value: Any, mask: Any = None, boundary_check: Any = (), **_: Any) -> None:
        _refuse_masks(mask)
        pointer, mask = self._tile(self.offsets, _listed(boundary_check))
        memory.store(pointer, _fitted(value, pointer.kind.pointee), mask)


def make_block_ptr(
    base: Block, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> BlockPointer:
    sides = _listed(block_shape)
    if sorted(_listed(order)) != list(range(len(sides))):
        raise ValueError(f"order must be a permutation of the {len(sides)} axes")
    return BlockPointer(base, _integers(shape), _integers(strides), sides, _integers(offsets))


@dataclass(frozen=True, eq=False)
class Descriptor(_Window):
    shape: tuple[Block, ...]
    strides: tuple[Block, ...]
    padding: str
    rounds_to_tf32: bool = False

    dtype = property(lambda self: self.base.dtype.element_ty)
    block_type = property(lambda self: kind_of(self.dtype, self.block_shape).type)

    def load(self, offsets: Any, **_: Any) -> Block:
        return self._load(_integers(offsets))

    def store(self, offsets: Any, value: Any) -> None:
        self._store(_integers(offsets), value)

    def gather(self, rows: Block, column: Any) -> Block:
        return self._load(self._rows(rows, column))

    def scatter(self, value: Any, rows: Block, column: Any) -> None:
        self._store(self._rows(rows, column), value)

    def _update(self, operation: str, offsets: Any, value: Any) -> None:
        pointer, mask = self._aligned_tile(_integers(offsets))
        atomics.update(operation, pointer, _fitted(value, pointer.kind.pointee), mask)

    atomic_add = partialmethod(_update, "ADD")
    atomic_min = partialmethod(_update, "MIN")
    atomic_max = partialmethod(_update, "MAX")
    atomic_and = partialmethod(_update, "AND")
    atomic_or = partialmethod(_update, "OR")
    atomic_xor = partialmethod(_update, "XOR")

    def _rows(self, rows: Block, column: Any) -> list[Array]:
        running.batch.require_defined(rows.undefined, "as an address")
        return [rows.spread(rows.data).astype(np.int64), *_integers(column)]

    def _aligned_tile(self, offsets: Sequence[Array]) -> tuple[Block, Block | None]:
        size = self.base.kind.pointee.storage.itemsize
        _require_aligned(offsets[-1] * size, "last offset")
        return self._tile(offsets, range(len(offsets)))

    def _load(self, offsets: Sequence[Array]) -> Block:
        pointer, mask = self._aligned_tile(offsets)
        kind = pointer.kind.pointee
        tile = memory.load(kind, pointer, mask, _padding(self.padding, kind))
        if self.rounds_to_tf32 and kind.name == "fp32":
            bits = tile.data.view(np.uint32)
            rounded = ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13 << 13).view(np.float32)
            tile.data = np.where(np.isfinite(tile.data), rounded, tile.data)
        return tile

    def _store(self, offsets: Sequence[Array], value: Any) -> None:
        pointer, mask = self._aligned_tile(offsets)
        memory.store(pointer, _fitted(value, pointer.kind.pointee), mask)


def _require_aligned(sizes: Array, what: str) -> None:
    if np.count_nonzero(odd := sizes % _ALIGNMENT):
        batch = running.batch
        batch.fail(
            f"uses a tensor descriptor whose {what} is no multiple of {_ALIGNMENT} bytes, "
            f"in {batch.program_at(int(odd.argmax()))}"
        )


def make_tensor_descriptor(
    base: Block, shape: Any, strides: Any, block_shape: Any, padding_option: Any = "zero"
) -> Descriptor:
    size, steps, tile = base.kind.pointee.storage.itemsize, _integers(strides), _listed(block_shape)
    if np.count_nonzero(steps[-1] != 1):
        running.batch.fail("uses a tensor descriptor whose last stride is not 1")
    _require_aligned(base.data, "address")
    _require_aligned(np.array([tile[-1] * size]), "block's last side")
    for step in steps[:-1]:
        _require_aligned(step * size, "stride")
    blocks = [
        tuple(value if isinstance(value, Block) else scalar(value) for value in _listed(values))
        for values in (shape, strides)
    ]
    padding = plain(padding_option) or "zero"
    return Descriptor(base, _integers(shape), steps, tile, blocks[0], blocks[1], padding)
