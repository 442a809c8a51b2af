"""Triton's interpreter builds and checks a block's type anew at each operation of each program.

That is a third of a simulation's time. Here Triton works each type out once, and its answer is
used again. Whatever it refuses is not kept, and so is refused again. These are private APIs.
"""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from hwbench_portable.simulator.patching import wrap

# One object for each shape. They outlast a simulation, as the types in `recipes` do.
_shapes: dict[tuple[Any, ...], Any] = {}


def cache_types() -> None:
    """The caller restores `tl.block_type`, `tl.tensor` and `interpreter`."""
    _cache_block_types()
    _cache_tensor_shapes()
    _cache_numpy_dtypes()


def _cache_block_types() -> None:
    # Each entry holds the objects whose ids are in its key, so no id is used again.
    by_identity: dict[tuple[int, int], dict[str, Any]] = {}
    by_sides: dict[tuple[Any, ...], dict[str, Any]] = {}
    original = tl.block_type.__init__

    def initialise(block: Any, element_ty: Any, shape: Any) -> None:
        if not (known := by_identity.get((id(element_ty), id(shape)))):
            # With their types, since 16.0 equals 16 and is no side.
            values = [getattr(side, "value", side) for side in shape]
            sides = (type(shape), *map(type, values), *map(repr, values))
            if not (known := by_sides.get((id(element_ty), sides))):
                original(block, element_ty, shape)
                block.shape = _shapes.setdefault(tuple(block.shape), block.shape)
                known = by_sides[id(element_ty), sides] = dict(vars(block))
                by_identity[id(element_ty), id(block.shape)] = known
        vars(block).update(known)

    tl.block_type.__init__ = initialise


def _cache_tensor_shapes() -> None:
    by_identity: dict[tuple[int, int], dict[str, Any]] = {}
    original = tl.tensor.__init__

    def initialise(tensor: Any, handle: Any, type: Any) -> None:
        key = (id(type.scalar), id(getattr(type, "shape", None)))
        if known := by_identity.get(key):
            vars(tensor).update(known, handle=handle, type=type)
        else:
            original(tensor, handle, type)
            # For `recipes`, since text is the quickest key.
            tensor.type_name = f"{type.scalar.name}{[int(side) for side in tensor.shape]}"
            by_identity[key] = {**vars(tensor), "handle": None}

    tl.tensor.__init__ = initialise


def _cache_numpy_dtypes() -> None:
    by_name: dict[str, Any] = {}

    def numpy_dtype(original: Any, dtype: Any) -> Any:
        if dtype.name not in by_name:
            by_name[dtype.name] = original(dtype)
        return by_name[dtype.name]

    wrap(interpreter, "_get_np_dtype", numpy_dtype)
