"""Where a kernel may round, and to what: after arithmetic, at a cast, and before a product.

Three types are kept apart. A tensor may be stored in anything down to FP8, a result may be held in
16 bits if torch would give it 16, and every sum is kept in float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hwbench.verify.bounds.memory import Memory
from hwbench.verify.bounds.rounding import Estimate, converted, finite, plus, shared_by_equals
from hwbench.verify.bounds.widened import is_inexact, is_quantised

_HALVES = frozenset([torch.float16, torch.bfloat16])
# Ten bits are kept, and the rest may be cut off rather than rounded.
_TF32_ERROR = 2.0**-10
_LONGEST_TABLE = 256


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """What may hold the results of arithmetic on `dtype`. Eight bits only ever store."""
    dtype = dtype.to_real()
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=_spacing)


@cache
def _spacing(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def of_input(dtype: torch.dtype) -> Memory:
    """The rules know nothing finer than float32."""
    origins = frozenset([dtype] if dtype.is_floating_point and dtype.itemsize < 4 else [])
    return Memory(
        narrowest([computed_in(dtype), torch.float32]), origins, coarse=dtype.itemsize == 1
    )


def of_result(arguments: Sequence[Memory], dtype: torch.dtype | None, is_move: bool) -> Memory:
    """`dtype` is the result's, if torch promotes it to float32 or the call names one."""
    return Memory(
        narrowest({memory.stored_as for memory in arguments}) if dtype is None else dtype,
        frozenset().union(*(memory.origins for memory in arguments)),
        not is_move or any(memory.computed for memory in arguments),
        any(memory.coarse for memory in arguments),
    )


def decodes_integers(func: Any, tensors: Sequence[Tensor]) -> bool:
    """By arithmetic or from a table. To gather rows of a larger tensor is not to."""
    floats = [tensor for tensor in tensors if is_inexact(tensor.dtype)]
    if all(is_inexact(tensor.dtype) or tensor.dtype == torch.bool for tensor in tensors):
        return False
    return torch.Tag.pointwise in func.tags or any(t.numel() <= _LONGEST_TABLE for t in floats)


def of_cast(before: Memory, source: torch.dtype, target: torch.dtype) -> Memory:
    after = of_input(target)
    # What is made in float64 from numbers alone stays exact.
    if target == source or target == before.stored_as:
        after.stored_as = before.stored_as
    after.coarse |= before.coarse or not is_inexact(source)
    return replace(after, origins=before.origins | after.origins, computed=before.computed)


def cast(source: Estimate, value: Tensor, held: Memory, target: torch.dtype) -> Estimate:
    """The errors after a cast to `target`, which gave `value`."""
    if value.is_complex() != source.value.is_complex() and not source.is_exact:
        if not value.is_complex():
            raise TypeError("no error bound can be derived where a cast drops an imaginary part")
        noise, drift = (e if e is None else pad(e[..., None], (0, 1)) for e in source.parts()[:2])
        return Estimate(value, noise, drift)
    if value.is_complex():
        return replace(source, value=value)
    if is_quantised(target):
        return _quantised(source, target)
    if target.is_floating_point:
        fits = held.stored_as == target or held.stored_as.itemsize < 4 <= target.itemsize
        estimate = replace(source, value=value)
        return estimate if fits else converted(estimate, target)
    if source.is_exact or not source.value.is_floating_point():
        return Estimate(value, None, source.drift)
    reach, whole = source.reach(), source.value.trunc()
    if target == torch.bool:
        return Estimate(value, None, (source.value.abs() < reach).double())
    if not truncates(source, target):
        return Estimate(value, None, reach.floor())
    up, down = (source.value + reach).trunc() - whole, whole - (source.value - reach).trunc()
    return Estimate(value, None, finite(torch.maximum(up, down)))


def _quantised(source: Estimate, target: torch.dtype) -> Estimate:
    """A kernel has the same 8 bits, unless the value is within its error of a boundary."""
    value = source.value.to(target).double()
    if source.is_exact:
        return Estimate(value)
    reach = source.reach()
    up, down = ((source.value + reach * sign).to(target).double() for sign in (1, -1))
    jump = torch.maximum(finite(up.sub_(value)), finite(down.sub_(value).neg_()))
    drift = jump * shared_by_equals(source.value.double(), torch.bfloat16) + source.errors()[1]
    return Estimate(value, jump.square_().div_(4), drift)


def truncates(source: Estimate, target: torch.dtype) -> bool:
    """Values that are all whole have been rounded before, and what was added since was exact."""
    is_integer = not (target.is_floating_point or target.is_complex or target == torch.bool)
    return is_integer and bool((source.value != source.value.trunc()).any())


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
