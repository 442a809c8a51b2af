"""Checks on the arguments of the serving ops. They come before anything is changed.

They read no tensor's values, which would wait for the device: the kernels guard the indices.
"""

import math
from collections.abc import Sequence
from numbers import Real
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from hwbench import Device, UsageError
from hwbench_portable.operands import aligned

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_CACHE = ("pages", "page_size", "kv_heads", "head_dim")


class Operands:
    """Tensors whose axes have names. One name is one size, in all of them."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._sized_by: dict[str, str] = {}
        self._tensors: dict[str, Tensor] = {}

    def add(
        self, name: str, tensor: Tensor, axes: Sequence[str], dtypes: Sequence[torch.dtype]
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != len(axes):
            raise UsageError(f"{name} must be [{', '.join(axes)}], not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise UsageError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        for other, given in self._tensors.items():
            if tensor.device != given.device:
                raise UsageError(f"{name} is on {tensor.device}, and {other} on {given.device}")
        self._tensors[name] = tensor
        for axis, size in zip(axes, tensor.shape, strict=True):
            source = self._sized_by.setdefault(axis, name)
            if self.sizes.setdefault(axis, size) != size:
                raise UsageError(f"{axis} is {size} in {name}, and {self.sizes[axis]} in {source}")

    def add_caches(
        self, k_cache: Tensor, v_cache: Tensor, dtype: torch.dtype, **scales: float
    ) -> None:
        self.add("k_cache", k_cache, _CACHE, (dtype, FP8))
        self.add("v_cache", v_cache, _CACHE, (k_cache.dtype,))
        if not k_cache.numel():
            raise UsageError(f"the caches must not be empty, and are {list(k_cache.shape)}")
        for name, scale in scales.items():
            if not 0 < _number(name, scale) < math.inf:
                raise UsageError(f"{name} must be a positive number, not {scale!r}")
            if scale != 1 and k_cache.dtype != FP8:
                raise UsageError(f"{name} must be 1 for a cache that is not FP8, not {scale!r}")

    def require_writable(self, first: str, second: str) -> None:
        if torch.compiler.is_compiling():
            return
        one, other = self._tensors[first], self._tensors[second]
        for name, tensor in ((first, one), (second, other)):
            if not tensor.is_contiguous() and _folds_onto_itself(tensor):
                raise UsageError(
                    f"{name} is changed in place, so it must not be expanded or overlap itself"
                )
        if one.numel() and not one.is_meta and _overlap(one, other):
            raise UsageError(f"{first} and {second} are changed in place, so they must be apart")


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        advice = ": keep its `.item()`" * isinstance(value, Tensor)
        raise UsageError(f"{name} must be a Python number, not a {type(value).__name__}{advice}")
    return float(value)


def _folds_onto_itself(x: Tensor) -> bool:
    """In any slice or permutation, an axis steps over all that the finer ones span."""
    span = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= span:
            return True
        span += (size - 1) * stride
    return False


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Views of one storage may interleave, as k and v often do. NumPy only compares addresses."""

    def placed(x: Tensor) -> np.ndarray:
        strides = tuple(stride * x.itemsize for stride in x.stride())
        layout = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
        interface = {"version": 3, "data": (x.data_ptr(), True), **layout}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    is_shared = one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    return is_shared and np.shares_memory(placed(one), placed(other))


def require_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    operands = Operands()
    operands.add("x", x, ("rows", "cols"), FLOATS)
    operands.add("residual", residual, ("rows", "cols"), (x.dtype,))
    operands.add("weight", weight, ("cols",), (x.dtype,))
    operands.require_writable("x", "residual")
    if not 0 <= _number("eps", eps) < math.inf:
        raise UsageError(f"eps must be a number that is not negative, not {eps!r}")


def require_append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    operands, rows = Operands(), ("tokens", *_CACHE[2:])
    operands.add("k", k, rows, FLOATS)
    operands.add("v", v, rows, (k.dtype,))
    operands.add_caches(k_cache, v_cache, k.dtype, k_scale=k_scale, v_scale=v_scale)
    operands.add("slots", slots, ("tokens",), (torch.int32,))
    operands.require_writable("k_cache", "v_cache")


def require_paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    q_starts: Tensor,
    scale: float,
    k_scale: float,
    v_scale: float,
    window: int,
) -> None:
    operands = Operands()
    operands.add("q", q, ("tokens", "heads", "head_dim"), FLOATS)
    operands.add_caches(k_cache, v_cache, q.dtype, k_scale=k_scale, v_scale=v_scale)
    operands.add("page_table", page_table, ("sequences", "columns"), (torch.int32,))
    operands.add("kv_lengths", kv_lengths, ("sequences",), (torch.int32,))
    operands.add("q_starts", q_starts, ("sequences + 1",), (torch.int32,))
    heads, kv_heads = q.shape[1], k_cache.shape[2]
    if not heads or heads % kv_heads:
        raise UsageError(f"q's {heads} heads are no multiple of the caches' {kv_heads}")
    if len(q_starts) != len(kv_lengths) + 1:
        raise UsageError(f"q_starts must have {len(kv_lengths) + 1} entries, not {len(q_starts)}")
    if len(q) and not page_table.numel():
        raise UsageError(f"page_table must not be empty, and is {list(page_table.shape)}")
    if not -math.inf < _number("scale", scale) < math.inf:
        raise UsageError(f"scale must be a finite number, not {scale!r}")
    if not isinstance(window, int) or isinstance(window, bool) or not 0 <= window < 2**31:
        raise UsageError(f"window must be a whole number under 2^31, or 0 for none, not {window!r}")


def decline_fp8(device: Device, cache: Tensor) -> None:
    if cache.dtype == FP8 and not device.limits["converts_e4m3"]:
        raise NotImplementedError(f"Triton has no float8_e4m3fn on {device.name}")


def vectorisable(*tensors: Tensor) -> tuple[Tensor, ...]:
    """With the same strides, and heads that can be loaded as whole vectors.

    Slices of a fused projection, halves of one cache and head-major pages are not copied.
    """
    *outer, last = strides = tensors[0].stride()
    fits = last == 1 and not any(stride % 16 for stride in outer)
    if fits and all(x.stride() == strides and x.data_ptr() % 16 == 0 for x in tensors):
        return tensors
    return tuple(map(aligned, tensors))
