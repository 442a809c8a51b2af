"""Where a kernel may round, and to what: after arithmetic, at a cast, and before a product.

Three types are kept apart. A tensor may be stored in anything down to FP8, a result may be held in
16 bits if torch would give it 16, and every sum is kept in float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hwbench.verify.bounds.memory import Memory
from hwbench.verify.bounds.rounding import Estimate, converted, finite, plus

_HALVES = frozenset([torch.float16, torch.bfloat16])
# Ten bits are kept, and the rest may be cut off rather than rounded.
_TF32_ERROR = 2.0**-10


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """What may hold the results of arithmetic on `dtype`. Eight bits only ever store."""
    dtype = dtype.to_real()
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def of_input(dtype: torch.dtype) -> Memory:
    """Kernels are held to float32, even if they are given more."""
    origins = frozenset([dtype] if dtype.is_floating_point and dtype.itemsize < 4 else [])
    return Memory(narrowest([computed_in(dtype), torch.float32]), origins)


def of_result(arguments: Sequence[Memory], dtype: torch.dtype | None, is_move: bool) -> Memory:
    """`dtype` is the result's, if torch promotes it to float32 or the call names one."""
    return Memory(
        narrowest({memory.stored_as for memory in arguments}) if dtype is None else dtype,
        frozenset().union(*(memory.origins for memory in arguments)),
        not is_move or any(memory.computed for memory in arguments),
    )


def of_cast(before: Memory, source: torch.dtype, target: torch.dtype) -> Memory:
    after = of_input(target)
    # What is made in float64 from numbers alone stays exact.
    if target == source or target == before.stored_as:
        after.stored_as = before.stored_as
    return replace(after, origins=before.origins | after.origins, computed=before.computed)


def cast(source: Estimate, value: Tensor, held: Memory, target: torch.dtype) -> Estimate:
    """The errors after a cast to `target`, which gave `value`."""
    if value.is_complex() != source.value.is_complex() and not source.is_exact:
        raise TypeError("no error bound can be derived through a cast between real and complex")
    if value.is_complex():
        return replace(source, value=value)
    if target.is_floating_point:
        fits = held.stored_as == target or held.stored_as.itemsize < 4 <= target.itemsize
        estimate = replace(source, value=value)
        return estimate if fits else converted(estimate, target)
    if source.is_exact or not source.value.is_floating_point():
        return Estimate(value, None, source.drift)
    reach, whole = source.reach(), source.value.trunc()
    if target == torch.bool:
        return Estimate(value, None, (source.value.abs() < reach).double())
    up, down = (source.value + reach).trunc() - whole, whole - (source.value - reach).trunc()
    return Estimate(value, None, finite(torch.maximum(up, down)))


def operand(
    estimate: Estimate, held: Memory, origins: frozenset[torch.dtype], tf32: bool
) -> Estimate:
    """As tensor cores read it: in TF32, or in 16 bits if it was computed from data with no more."""
    if held.stored_as.itemsize < 4:
        return estimate
    if tf32:
        estimate = with_slack(estimate, _TF32_ERROR)
    if not held.computed or not origins:
        return estimate
    only_float16 = origins & _HALVES == {torch.float16}
    return converted(estimate, torch.float16 if only_float16 else torch.bfloat16)


def with_slack(estimate: Estimate, slack: float) -> Estimate:
    if not slack:
        return estimate
    error = finite(estimate.value.abs() * slack)
    noise, drift = plus(estimate.noise, error.square()), plus(estimate.drift, error)
    return replace(estimate, noise=noise, drift=drift)
