"""`tl.dot` and `tl.dot_scaled`."""

from typing import Any

import numpy as np
import triton.language as tl

from hwbench_portable.simulator.engine.arithmetic import Step
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import Array, Block, Kind, either, kind_of
from hwbench_portable.simulator.engine.floats import converted, numbers, widened

_TF32_BITS = np.uint32(0xFFFFE000)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def _dot(kind: Kind, a: Block, b: Block, total: Block, precision: Any, *_: Any) -> Block:
    running.batch.unordered.clear()
    left, right = _matrix(a), _matrix(b)
    if a.kind.name == "fp32" and precision.name == "TF32":
        left, right = ((x.view(np.uint32) & _TF32_BITS).view(np.float32) for x in (left, right))
    if a.kind.name == "fp32" and precision.name == "BF16x3":
        (left, left_rest), (right, right_rest) = _two_parts(left), _two_parts(right)
        product = np.nan_to_num(left_rest @ right + left @ right_rest) + left @ right
    elif left.dtype.kind == "f":
        product = left @ right
    else:
        # Exact, and NumPy has no fast product of integers.
        product = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
    undefined = either(either(_along(a, -1), _along(b, -2)), total.undefined)
    return Block(kind, converted(product + numbers(total), kind), undefined)


def _two_parts(values: Array) -> tuple[Array, Array]:
    """The nearest bfloat16, and the nearest to what is left."""
    kind = kind_of(tl.bfloat16)
    high = widened(converted(values, kind), kind.name)
    return high, widened(converted(values - high, kind), kind.name)


def _matrix(block: Block) -> Array:
    values = numbers(block)
    return values if values.shape[1:] == block.shape else block.spread(values).copy()


def _along(block: Block | None, axis: int) -> Array | None:
    """One undefined term spoils its sum. Even a zero does not cancel it, since it may be NaN."""
    if block is None or block.undefined is None:
        return None
    return block.undefined.max(axis, keepdims=True)


def _dot_scaled(
    kind: Kind,
    a: Block,
    a_scale: Block | None,
    a_format: Any,
    b: Block,
    b_scale: Block | None,
    b_format: Any,
    *rest: Any,
) -> Block:
    running.batch.unordered.clear()
    *flags, total = rest
    a_packs_k, b_packs_k = flags[1:] or (True, True)
    left, rows = _scaled(a, a_scale, a_format, a_packs_k, transposed=False)
    right, columns = _scaled(b, b_scale, b_format, b_packs_k, transposed=True)
    undefined = either(rows, None if columns is None else columns.swapaxes(-1, -2))
    product = left @ right.swapaxes(-1, -2)
    return Block(kind, product + total.data, either(undefined, total.undefined))


def _scaled(
    block: Block, scale: Block | None, format: Any, packs_k: bool, transposed: bool
) -> tuple[Array, Array | None]:
    """An operand's values with k last, and which of its rows are undefined."""
    values, undefined = _matrix(block), _along(block, -2 if transposed else -1)
    if transposed:
        values = values.swapaxes(-1, -2)
        undefined = None if undefined is None else undefined.swapaxes(-1, -2)
    if format.name == "E2M1":
        axis = -1 if packs_k else -2
        shape = list(values.shape)
        shape[axis] *= 2
        values = _E2M1[np.stack([values & 15, values >> 4], axis).reshape(shape)]
        if undefined is not None and not packs_k and undefined.shape[-2] > 1:
            undefined = undefined.repeat(2, -2)
    if scale is not None:
        factors = _matrix(scale)
        if factors.dtype.kind != "f":
            factors = _E8M0[factors.view(np.uint8)]
        values = values * factors.repeat(values.shape[-1] // factors.shape[-1], -1)
    return values, either(undefined, _along(scale, -1))


STEPS: dict[str, Step] = {"dot": _dot, "dot_scaled": _dot_scaled}
