"""A tensor that carries its rounding error through ordinary torch code, autograd included.

This is how an op's plain reference yields a bound without its author writing one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from hwbench.verify.bounds import rounding
from hwbench.verify.bounds.rounding import Estimate

aten = torch.ops.aten


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


_RESHAPES = _packets("view _unsafe_view reshape")
_MOVES = _packets(
    "alias detach clone contiguous expand t transpose permute squeeze unsqueeze slice select split "
    "split_with_sizes unbind cat stack flip roll repeat index index_select gather embedding "
    "tril triu slice_backward select_backward amax amin constant_pad_nd diagonal unfold"
)
# Each element of the result is a sum of elements of the arguments.
_ACCUMULATIONS = _packets("scatter_add index_add index_put cumsum")
_RANKINGS = _packets("sort topk")
_EXACT = _packets("neg abs where masked_fill maximum minimum clamp relu")
_CREATORS = _packets("ones_like zeros_like full_like empty_like new_zeros new_ones new_full")
# Kernels build these from one another, which leaves an absolute error where the result is near 0.
_SATURATING = _packets("sigmoid tanh erf")
# torch calls these pointwise, but kernels build them from several steps.
_COMPOSITE = _packets(
    "gelu gelu_backward silu silu_backward mish mish_backward softplus softplus_backward "
    "elu elu_backward"
)


class Tracked(Tensor):
    estimate: Estimate
    stored_as: torch.dtype

    @staticmethod
    def __new__(cls: type[Tracked], estimate: Estimate, stored_as: torch.dtype) -> Tracked:
        value = estimate.value
        tracked = Tensor._make_wrapper_subclass(
            cls, value.shape, dtype=value.dtype, device=value.device
        )
        tracked.estimate, tracked.stored_as = estimate, stored_as
        return tracked

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        dtypes: list[torch.dtype] = []
        _each(Tracked, lambda t: dtypes.append(t.stored_as), args)
        dtype = min(dtypes, key=lambda stored_as: stored_as.itemsize)
        result = _apply(func, _each(Tracked, lambda t: t.estimate, args), kwargs, dtype)
        if result is None:
            return _taken_apart(func, args, kwargs)
        return _each(
            Estimate, lambda e: cls(e, dtype) if e.value.is_floating_point() else e.value, result
        )


def _each(kind: type, change: Callable[[Any], Any], nested: Any) -> Any:
    """As torch's `tree_map_only`, which takes longer than a tiny operation does."""
    if isinstance(nested, list | tuple):
        changed = [_each(kind, change, part) for part in nested]
        return changed if isinstance(nested, list) else tuple(changed)
    return change(nested) if isinstance(nested, kind) else nested


def _taken_apart(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operation as torch defines it in simpler ones."""
    if func is torch.ops.prims.var.default:
        terms, axes, correction = (*args, kwargs.get("correction", 1))[:3]
        count = math.prod(terms.shape[axis] for axis in axes)
        return (terms - terms.mean(axes, keepdim=True)).square().sum(axes) / (count - correction)
    if func in (aten.max.default, aten.min.default):
        return args[0].amax() if func is aten.max.default else args[0].amin()
    if func in (aten.max.dim, aten.min.dim):
        best = aten.amax if func is aten.max.dim else aten.amin
        return best(args[0], [args[1]], *args[2:]), func(args[0].estimate.value, *args[1:])[1]
    if func.overloadpacket in _RANKINGS:
        order = func(args[0].estimate.value, *args[1:], **kwargs)[1]
        axis = args[2:3] if func.overloadpacket is aten.topk else args[1:2]
        return args[0].gather(kwargs.get("dim", (*axis, -1)[0]), order), order
    if func is aten.masked_fill_.Scalar and not torch.is_grad_enabled():
        # torch's own backward formulas do this to temporaries, which nothing else views.
        args[0].estimate = args[0].masked_fill(*args[1:]).estimate
        return args[0]
    if func.namespace == "prims" and hasattr(aten, func.overloadpacket.__name__):
        return getattr(aten, func.overloadpacket.__name__)(*args)
    result = NotImplemented
    if func.namespace == "aten" and not func._schema.is_mutable:
        result = decomposition_table.get(func, func.decompose)(*args, **kwargs)
    if result is NotImplemented:
        raise TypeError(f"no error bound can be derived through {func}")
    return result


def _apply(func: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    """The operation on estimates, or None if it has to be taken apart first."""
    packet = func.overloadpacket
    if func._schema.is_mutable or packet in _COMPOSITE:
        return None
    if packet in _RESHAPES:
        return args[0].map(lambda part: part.reshape(args[1]))
    if packet is torch.ops.prims.broadcast_in_dim:
        return args[0].map(lambda part: func(part, *args[1:]))
    if packet in _MOVES or func is aten.scatter.src:
        return _moved(func, args, kwargs)
    if packet in _CREATORS or packet in (aten.argmax, aten.argmin):
        return Estimate(func(args[0].value, *args[1:], **kwargs))
    if packet in _ACCUMULATIONS:
        return _accumulated(func, args, kwargs, dtype)
    if packet is aten._to_copy and (target := kwargs.get("dtype", torch.float64)).is_floating_point:
        if target != torch.float64:
            raise TypeError(f"it converts to {target}, and has to stay in the float64 that it gets")
        return args[0]
    if packet in (aten.sum, aten.mean):
        return rounding.stored(_reduced(packet is aten.mean, *args), dtype)
    if packet in (aten.mm, aten.bmm):
        a, b = (part if isinstance(part, Estimate) else Estimate(part) for part in args)
        return rounding.stored(rounding.multiplied(a, b, dtype), dtype)
    if packet is aten.embedding_dense_backward and args[3:] == (-1, False):
        return rounding.stored(rounding.added_by_index(*args[:3]), dtype)
    if torch.Tag.pointwise in func.tags:
        result = rounding.pointwise(lambda *values: func(*values, **kwargs), args)
        if packet in _EXACT or not result.value.is_floating_point():
            return result
        if packet in _SATURATING:
            slack = rounding.saturation_error(args[0].value)
            result = Estimate(result.value, result.noise, result.errors()[1] + slack)
        return rounding.stored(result, dtype)
    return None


def _moved(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operation that only picks elements does the same to their errors."""
    values = func(*_each(Estimate, lambda e: e.value, args), **kwargs)
    estimates = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Estimate)]
    if all(e.noise is None and e.drift is None for e in estimates):
        return tree_map(Estimate, values)
    # The element that wins a minimum may be the one with the largest error.
    move = aten.amax.default if func.overloadpacket is aten.amin else func

    def errors(which: int) -> Any:
        def of(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                return torch.zeros_like(leaf)
            return leaf.errors()[which] if isinstance(leaf, Estimate) else leaf

        padding = func.overloadpacket is aten.constant_pad_nd
        return move(*tree_map(of, args[:2] if padding else args), **kwargs)

    return tree_map(Estimate, values, errors(0), errors(1))


def _accumulated(func: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    if kwargs.get("alpha", 1) != 1:
        raise TypeError(f"no error bound can be derived through the alpha of {func}")
    args = [Estimate(a) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args]

    def total(change: Callable[[Tensor], Tensor]) -> Tensor:
        return func(*_each(Estimate, lambda e: change(e.value), args), **kwargs)

    moved, most = _moved(func, args, kwargs), int(total(lambda v: (v != 0).double()).max())
    if most <= 1:
        return moved
    terms = [part for part in args if isinstance(part, Estimate)][-1].value.flatten()[:most]
    return rounding.stored(rounding.accumulated(moved, total(torch.square), terms), dtype)


def _reduced(
    mean: bool, terms: Estimate, axes: Sequence[int] | None = None, keep: bool = False
) -> Estimate:
    shape = terms.value.shape
    summed = sorted(axis % len(shape) for axis in axes or range(len(shape)))
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    count = math.prod(shape[axis] for axis in summed)
    total = rounding.summed(terms.map(lambda part: part.permute(kept + summed).reshape(-1, count)))
    if mean:
        noise, drift = total.errors()
        total = Estimate(total.value / count, noise / count**2, drift / count)
    sizes = [size if axis in kept else 1 for axis, size in enumerate(shape) if keep or axis in kept]
    return total.map(lambda part: part.reshape(sizes))
