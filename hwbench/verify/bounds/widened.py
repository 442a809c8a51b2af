"""Runs ordinary torch code in float64, while it sees the dtypes that it expects.

A cast to 16 bits or more changes only what a tensor calls itself. Views and in-place operations are
torch's own, on the float64 tensor inside.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce
from operator import attrgetter
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from hwbench.verify.bounds.operators import aten, by_name, each, leaves, packets
from hwbench.verify.bounds.scaled import SCALED_PRODUCTS

_UNMARKED_VIEWS = packets("_unsafe_view unsafe_split unsafe_split_with_sizes")
# Their third argument asks for float32 from half precision.
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_PROMOTING = packets("cat stack")
_UNINITIALISED = packets("empty empty_like empty_strided new_empty new_empty_strided")
_STORING = packets("_to_copy copy_ fill_ full full_like new_full")
# torch can only view these pairs as bytes, so they stay as they are.
_PACKED_FP4 = getattr(torch, "float4_e2m1fn_x2", None)
_WIDE = attrgetter("wide")


class Widened(Tensor):
    wide: Tensor

    @staticmethod
    def __new__(cls: type[Self], wide: Tensor, dtype: torch.dtype) -> Self:
        tensor = Tensor._make_wrapper_subclass(
            cls, wide.shape, wide.stride(), wide.storage_offset(), dtype=dtype, device=wide.device
        )
        tensor.wide = wide
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """One that outlives its run, in a cache of the function's, is what it calls itself."""
        args, kwargs = each(Widened, lambda t: t.wide.to(t.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)

    def seen_as(self, dtype: torch.dtype) -> Self:
        """The same memory under another dtype's name."""
        return type(self)(self.wide, dtype)

    @property
    def data(self) -> Tensor:
        """torch's own would hide a write from the count that tells which inputs have changed."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        values = values.detach()
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.__dict__ = {"wide": unwrapped(values)}
        torch.autograd.graph.increment_version(self)

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise TypeError("no error bound can be derived through NumPy: write that step in torch")

    def __format__(self, spec: str) -> str:
        with no_dispatch():
            return format(self.wide, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with no_dispatch():
            return f"{self.wide} as {self.dtype}"


def is_inexact(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point and dtype != _PACKED_FP4) or dtype.is_complex


def is_quantised(dtype: torch.dtype | None) -> bool:
    """A cast to 8 bits is part of a function's definition, as one to an integer is. It is made."""
    return dtype is not None and is_inexact(dtype) and dtype.itemsize == 1


def widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if is_inexact(dtype) else dtype


def unwrapped(nested: Any) -> Any:
    return each(Widened, _WIDE, nested)


class Float64Mode(TorchDispatchMode):
    tensor_type = Widened

    def __init__(self) -> None:
        super().__init__()
        self._adopted: dict[tuple[Any, torch.dtype], Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = leaves(Tensor, (*args, *kwargs.values()))
        for tensor in tensors:
            if not isinstance(tensor, Widened) and is_inexact(tensor.dtype):
                args, kwargs, tensors = each(Tensor, self.adopted, (args, kwargs, tensors))
                break
        if func._schema.is_mutable and tensors:
            _require_writable(kwargs.get("out", tensors[0]))
        if _is_ordinary(func):
            return self.computed(func, args, kwargs, tensors)
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.overloadpacket in SCALED_PRODUCTS:
            with self:
                return SCALED_PRODUCTS[func.overloadpacket](by_name(func, args, kwargs))
        if func is aten.view.dtype:
            return self._as_bits(*args)
        if func is aten._efficientzerotensor.default:
            return self.computed(aten.zeros.default, args, kwargs, tensors)
        if func is aten._conj.default:
            return self.computed(aten.conj_physical.default, args, kwargs, tensors)
        if _is_view(func):
            return self.viewed(func, args, kwargs)
        if _draws(func, args, kwargs):
            raise ValueError(f"it is random ({func}), so no kernel can be held to its answer")
        return self.computed(func, args, kwargs, tensors)

    def adopted(self, tensor: Tensor) -> Tensor:
        """A tensor from outside, such as a global constant. Writes reach only our copy of it."""
        if isinstance(tensor, Widened) or not is_inexact(tensor.dtype):
            return tensor
        storage = tensor.untyped_storage()
        if (storage, tensor.dtype) not in self._adopted:
            whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            self._adopted[storage, tensor.dtype] = self.given(whole).wide
        whole = self._adopted[storage, tensor.dtype]
        wide = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return self.tensor_type(wide, tensor.dtype)

    def given(self, values: Tensor, slack: float = 0.0) -> Widened:
        """A copy of floating-point values, for the function to work on."""
        return self.tensor_type(values.detach().to(widest(values.dtype), copy=True), values.dtype)

    def viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        base, result = args[0], func(*unwrapped(args), **kwargs)
        if not isinstance(base, Widened):
            return result
        if torch.Tag.inplace_view in func.tags:
            with no_dispatch():
                return base.as_strided_(result.shape, result.stride(), result.storage_offset())
        if torch.is_inference_mode_enabled() and not base.is_inference():
            with torch.inference_mode(False):
                return each(Tensor, lambda view: self.wrapped(view, base.dtype), result)
        return each(Tensor, lambda view: self.wrapped(view, base.dtype), result)

    def computed(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """`tensors` are all those among the arguments."""
        result, dtype = in_float64(func, args, kwargs)
        if not func._schema.is_mutable:
            return each(Tensor, lambda wide: self.wrapped(wide, dtype), result)
        # An in-place operation hands back the very tensor that it was given.
        given = {id(tensor.wide): tensor for tensor in tensors if isinstance(tensor, Widened)}
        return each(
            Tensor, lambda t: given[id(t)] if id(t) in given else self.wrapped(t, dtype), result
        )

    def wrapped(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        if wide.dtype == torch.float64 and dtype.is_floating_point:
            return self.tensor_type(wide, dtype)
        if not is_inexact(wide.dtype):
            return wide
        if wide.is_complex() != dtype.is_complex:
            dtype = dtype.to_real() if dtype.is_complex else dtype.to_complex()
        return self.tensor_type(wide.to(widest(wide.dtype)), dtype)

    def reinterpreted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The bits that `tensor` would have, read as `dtype`."""
        narrow = unwrapped(tensor).to(tensor.dtype).view(dtype)
        return self.given(narrow) if is_inexact(dtype) else narrow

    def _as_bits(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == tensor.dtype:
            return self.viewed(aten.alias.default, [tensor], {})
        if not is_inexact(dtype) and not is_inexact(tensor.dtype):
            return tensor.view(dtype)
        result = self.reinterpreted(tensor, dtype)
        unwrapped(result).untyped_storage().is_copy_of_bits = True
        return result


def _require_writable(tensor: Tensor) -> None:
    if hasattr(unwrapped(tensor).untyped_storage(), "is_copy_of_bits"):
        raise TypeError(
            "no error bound can be derived through a write to a view of another dtype: "
            "clone the view first"
        )


def in_float64(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, torch.dtype]:
    """The operation's result, and the dtype that torch would have given it."""
    dtype = result_dtype(func, args, kwargs, leaves(Widened, (*args, *kwargs.values())))
    args, kwargs = widened_options(func, unwrapped(args), unwrapped(kwargs))
    result = func(*args, **kwargs)
    if dtype is None and isinstance(result, Tensor) and is_inexact(result.dtype):
        # Made from numbers or integers alone, in torch's default dtype.
        dtype = result.dtype
        if any(parameter.name == "dtype" for parameter in func._schema.arguments):
            result = func(*args, **{**kwargs, "dtype": widest(dtype)})
        else:
            result = func(*each(Tensor, Tensor.double, args), **kwargs)
    if func.overloadpacket in _UNINITIALISED:
        result.zero_()
    if func.overloadpacket in _STORING and is_quantised(dtype):
        result.copy_(result.to(dtype))
    return result, dtype or torch.float32


def widened_options(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if func in _SOFTMAXES:
        return (*args[:2], False), kwargs
    return (
        each(torch.dtype, widest, (args, kwargs)) if named_dtype(args, kwargs) else (args, kwargs)
    )


def named_dtype(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """The dtype that a call asks for, if it does."""
    for argument in (*args, *kwargs.values()):
        if type(argument) is torch.dtype:
            return argument
    return None


def result_dtype(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Widened]
) -> torch.dtype | None:
    """That of any floating-point result. None if nothing in the call is floating-point."""
    if (named := named_dtype(args, kwargs)) and is_inexact(named):
        return named
    if func in _SOFTMAXES and args[2]:
        return torch.float32
    if len({tensor.dtype for tensor in tensors}) < 2:
        return tensors[0].dtype if tensors else None
    if torch.Tag.pointwise not in func.tags and func.overloadpacket not in _PROMOTING:
        return tensors[0].dtype
    # A tensor with no axes counts as a Python number does. Nothing is computed in 8 bits.
    deciding = [tensor.dtype for tensor in tensors if tensor.dim()] or [t.dtype for t in tensors]
    return reduce(torch.promote_types, [d if d.itemsize > 1 else torch.float32 for d in deciding])


@cache
def _is_ordinary(func: Any) -> bool:
    apart = _is_composite(func) or _is_view(func) or func.overloadpacket in SCALED_PRODUCTS
    apart = apart or func is aten._efficientzerotensor.default
    return not apart and torch.Tag.nondeterministic_seeded not in func.tags


@cache
def _is_composite(func: Any) -> bool:
    """Whether torch defines it in other operators. Autograd, where it is on, has done that."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return (
        func.namespace == "aten"
        and func.has_kernel_for_dispatch_key(key)
        and (torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))
    )


@cache
def _is_view(func: Any) -> bool:
    in_place = torch.Tag.inplace_view in func.tags
    return func.is_view or in_place or func.overloadpacket in _UNMARKED_VIEWS


def _draws(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    named = by_name(func, args, kwargs)
    return all(named.get(switch, True) for switch in ("train", "training", "dropout_p"))
