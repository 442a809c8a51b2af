"""A kernel's values, each held for all the programs of a batch at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

Array = NDArray[Any]

# NumPy lacks bfloat16 and FP8, so those are held as their bits.
_STORAGE = {"int1": "bool", "bf16": "uint16", "fp16": "f2", "fp32": "f4", "fp64": "f8"}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Kind:
    """A dtype and a shape. There is one object for each pair, so they compare by identity."""

    def __init__(self, dtype: Any, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.numel = dtype, shape, math.prod(shape)
        self.name: str = dtype.name
        self.type = tl.block_type(dtype, list(shape)) if shape else dtype
        self.is_pointer: bool = dtype.is_ptr()
        is_fp8 = self.name.startswith("fp8")
        self.is_narrow = is_fp8 or self.name in ("fp16", "bf16")
        """Whether it is computed in float32, and rounded."""
        held_as = "int64" if self.is_pointer else "uint8" if is_fp8 else self.name
        self.storage: np.dtype[Any] = np.dtype(_STORAGE.get(held_as, held_as))
        self.ones = (1,) * len(shape)
        self.pointee: Kind = kind_of(dtype.element_ty, shape) if self.is_pointer else self


_kinds: dict[tuple[str, tuple[int, ...]], Kind] = {}


def kind_of(dtype: Any, shape: tuple[int, ...] = ()) -> Kind:
    if (kind := _kinds.get((dtype.name, shape))) is None:
        kind = _kinds[dtype.name, shape] = Kind(dtype, shape)
    return kind


class Diverged(BaseException):
    """The programs of a batch go different ways. Those with equal `labels` go the same way."""

    def __init__(self, labels: Array) -> None:
        self.labels = labels


class Block(tl.tensor):  # type: ignore[misc]
    """Each array has an axis for the programs, and then the block's own axes. Any of them has
    length 1 where the value is the same all along it. No array is changed in place."""

    __slots__ = ("data", "inner", "kind", "origin", "undefined")
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __init__(
        self,
        kind: Kind,
        data: Array,
        undefined: Array | None = None,
        origin: Array | int = -1,
        inner: Array | None = None,
    ) -> None:
        self.kind, self.data = kind, data
        self.undefined = undefined
        """Nonzero in the lanes that hold no defined value: the number of the cause."""
        self.origin = origin
        """For a pointer, which of the launch's tensors it came from, or -1."""
        self.inner = inner
        """For a pointer, elements to add to the addresses in `data`. The offsets along the last
        axis are kept apart here, so that a tile's addresses need not all be worked out."""

    dtype = property(lambda self: self.kind.dtype)
    type = property(lambda self: self.kind.type)
    shape = property(lambda self: self.kind.shape)
    numel = property(lambda self: self.kind.numel)

    def __str__(self) -> str:
        return f"{self.kind.name}{list(self.kind.shape)}"

    __repr__ = __str__

    def whole(self) -> Array:
        """`data`, with `inner` added in."""
        if self.inner is None:
            return self.data
        return self.data + self.inner * self.kind.pointee.storage.itemsize

    def spread(self, array: Array) -> Array:
        """One of its arrays, with the block's own axes at full length."""
        shape = self.kind.shape
        return array if array.shape[1:] == shape else np.broadcast_to(array, (len(array), *shape))

    def rearranged(self, kind: Kind, move: Callable[[Array], Array]) -> "Block":
        undefined, origin = self.undefined, self.origin
        return Block(
            kind,
            move(self.whole()),
            None if undefined is None else move(undefined),
            origin if isinstance(origin, int) else move(origin),
        )


def either(first: Array | None, second: Array | None) -> Array | None:
    """The undefined lanes of a value that depends on two others."""
    if first is None or second is None:
        return second if first is None else first
    return np.maximum(first, second)


def merged(kind: Kind, first: Block, second: Block, mix: Callable[[Array, Array], Array]) -> Block:
    """A block each of whose lanes `mix` takes from one of two others."""

    def as_array(value: Any, dtype: type) -> Array:
        return (
            value
            if isinstance(value, np.ndarray)
            else np.full((1, *first.kind.ones), value or 0, dtype)
        )

    undefined, origin = None, first.origin
    if first.undefined is not None or second.undefined is not None:
        undefined = mix(as_array(first.undefined, np.uint8), as_array(second.undefined, np.uint8))
        undefined = undefined if undefined.any() else None
    if not (isinstance(origin, int) and isinstance(second.origin, int) and origin == second.origin):
        origin = mix(as_array(origin, np.int64), as_array(second.origin, np.int64))
    return Block(kind, mix(first.whole(), second.whole()), undefined, origin)


def chosen(kind: Kind, condition: Array, first: Block, second: Block) -> Block:
    return merged(kind, first, second, lambda a, b: np.where(condition, a, b))


def plain(value: Any) -> Any:
    """A compile-time value as ordinary Python."""
    if type(value) is tl.constexpr:
        value = value.value
    if type(value) is list or type(value) is _TRITON_TUPLE:
        return tuple(map(plain, value))
    return value


def as_constexpr(value: Any) -> Any:
    """As Triton's compiler hands a literal to the functions of its language."""
    return tl.constexpr(value) if isinstance(value, int | float | str) else value


_TRITON_TUPLE = getattr(tl, "tuple", list)
