"""Drives Triton's interpreter, and mends the places where it differs from a device.

All use of Triton's private API is here, in `type_cache` and in `recipes`. It is known to work from
Triton 3.2 to 3.9, and `canary` refuses a release on which the mending has stopped working.

TRITON_INTERPRET is not used. It takes effect only before Triton's first import and cannot be
undone, whereas these patches let simulated and compiled kernels share a process.
"""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from hwbench_portable.simulator.launches import redirect_launches
from hwbench_portable.simulator.monitor import Monitor
from hwbench_portable.simulator.patching import ImportedNames, restored, wrap
from hwbench_portable.simulator.recipes import use_recipes
from hwbench_portable.simulator.type_cache import cache_types

Handle = interpreter.TensorHandle
_BUILDER = interpreter.InterpreterBuilder
_TF32_BITS = np.uint32(0xFFFFE000)
_ASCEND_MAXIMA = ("_elementwise_max_default", "_elementwise_max_propagate_nan")
_LIBDEVICES = [libdevice] + [
    vendor.libdevice for vendor in vars(tl.extra).values() if hasattr(vendor, "libdevice")
]


@contextmanager
def interpreting(monitor: Monitor) -> Iterator[None]:
    """Within this, every Triton launch is interpreted and reported to `monitor`."""
    language = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.block_type, *_LIBDEVICES]
    language += [
        getattr(tl.core, n) for n in ("tensor_descriptor_base", "condition") if hasattr(tl.core, n)
    ]
    machinery = [interpreter, interpreter.interpreter_builder, _BUILDER]
    machinery += [interpreter.ReduceOps, interpreter.ScanOps]
    launchers = [JITFunction, Autotuner, interpreter.InterpretedFunction, interpreter.GridExecutor]
    with (
        restored(*language, *machinery, *launchers),
        ImportedNames([tl, tl.core, tl.math, *_LIBDEVICES]) as imported,
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        cache_types()
        _mend_language(monitor)
        _mend_arithmetic(monitor)
        use_recipes(monitor.chip.missing_dtypes)
        _watch_memory(monitor)
        _redirect_launches(monitor, imported)
        yield


def _mend_language(monitor: Monitor) -> None:
    # Triton would patch the language again for each helper call, which is most of its run time.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    # Older releases call int() on an array, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())

    def convert(original: Callable[..., Any], argument: Any) -> Any:
        # A device gets a float32. Left as a Python float, it would take its partner's dtype.
        if isinstance(argument, float):
            return tl.tensor(Handle(np.array([argument], np.float32), tl.float32), tl.float32)
        return original(argument)

    wrap(interpreter, "_implicit_cvt", convert)
    for module in _LIBDEVICES:
        for name in [name for name, member in vars(module).items() if inspect.isfunction(member)]:
            setattr(module, name, getattr(tl.math, name, None) or partial(_lacking, name))

    def excused(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Triton builds these for floats out of unsigned integers, which a chip need not do.
        with monitor.any_dtype():
            return original(*args, **kwargs)

    wrap(tl, "atomic_max", excused)
    wrap(tl, "atomic_min", excused)
    builder, precisions = interpreter.interpreter_builder, monitor.chip.dot_precisions
    builder.options = dataclasses.replace(
        builder.options,
        default_dot_input_precision=precisions[0],
        allowed_dot_input_precisions=precisions,
        # It only feeds assertions that are compiled in debug builds, and it doubles the run time.
        sanitize_overflow=False,
    )


def _lacking(name: str, *_: Any, **__: Any) -> None:
    raise NotImplementedError(f"Triton's interpreter lacks libdevice's {name}")


def _wide(handle: Any) -> Any:
    """The interpreter keeps bfloat16 as raw 16-bit patterns, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle((np.asarray(handle.data).astype(np.uint32) << 16).view(np.float32), tl.float32)


def _bfloat16(values: Any) -> Any:
    """Rounded to nearest, ties to even."""
    wide = np.asarray(values, np.float32)
    pattern = wide.view(np.uint32)
    rounded = (pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16
    return Handle(np.where(np.isnan(wide), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _mend_arithmetic(monitor: Monitor) -> None:
    def in_float32(original: Callable[..., Any], builder: Any, *arguments: Any) -> Any:
        if not any(isinstance(a, Handle) and a.dtype is tl.bfloat16 for a in arguments):
            return original(builder, *arguments)
        result = original(builder, *(_wide(a) if isinstance(a, Handle) else a for a in arguments))
        return _bfloat16(result.data) if result.data.dtype.kind == "f" else result

    def cast(original: Callable[..., Any], builder: Any, source: Any, to: Any, *mode: Any) -> Any:
        monitor.use_dtype(str(to.scalar))
        if "RTZ" in str(mode):
            return original(builder, source, to, *mode)
        source = _wide(source)
        if to.scalar == tl.bfloat16:
            return _bfloat16(source.data)
        return Handle(source.data.astype(interpreter._get_np_dtype(to.scalar)), to.scalar)

    def dot(original: Callable[..., Any], builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.float32 and str(rest[1]).endswith("TF32"):
            a, b = (
                Handle((x.data.view(np.uint32) & _TF32_BITS).view(np.float32), x.dtype)
                for x in (a, b)
            )
        return original(builder, _wide(a), _wide(b), *rest)

    def splat(original: Callable[..., Any], builder: Any, *arguments: Any) -> Any:
        result = original(builder, *arguments)
        monitor.use_dtype(result.dtype.name)
        return result

    def total(original: Callable[..., Any], reduction: Any, block: Any) -> Any:
        if block.dtype not in (tl.float16, tl.bfloat16):
            return original(reduction, block)
        # NumPy would add in float32. A device rounds at each level of a tree.
        data, axis = block.handle.data, reduction.axis
        shape = np.sum(data, axis=axis, keepdims=reduction.keep_dims).shape
        data = data.reshape(-1) if axis is None else np.moveaxis(data, axis, 0)
        while len(data) > 1:
            halves = (Handle(half, block.dtype) for half in np.split(data, 2))
            data = interpreter.interpreter_builder.create_fadd(*halves).data
        return reduction.to_tensor(data.reshape(shape), block.dtype)

    def widened(original: Callable[..., Any], scan: Any, block: Any, *args: Any, **kw: Any) -> Any:
        if getattr(block, "dtype", None) != tl.bfloat16:
            return original(scan, block, *args, **kw)
        results = original(scan, block.to(tl.float32), *args, **kw)
        return tree_map(lambda r: r.to(tl.bfloat16) if r.dtype == tl.float32 else r, results)

    def folded(original: Callable[..., Any], reduction: Any, blocks: Any) -> Any:
        # triton-ascend's interpreter does not know its own `tl.max`, and loops over the elements.
        combine = reduction.combine_fn.fn
        if combine.__module__.startswith("triton.") and combine.__name__ in _ASCEND_MAXIMA:
            return reduction.min_max(blocks[0], np.max)
        return original(reduction, blocks)

    def atomic(original: Callable[..., Any], builder: Any, *arguments: Any) -> Any:
        if arguments[2].dtype.scalar == tl.bfloat16:
            raise NotImplementedError("Triton's interpreter lacks bfloat16 atomics")
        return original(builder, *arguments)

    wrap(interpreter.ReduceOps, "min_max", widened)
    wrap(interpreter.ReduceOps, "generic_reduce", folded)
    wrap(interpreter.ScanOps, "cumsum", widened)
    wrap(interpreter.ScanOps, "cumprod", widened)
    wrap(_BUILDER, "create_atomic_rmw", atomic)
    for name in ("binary_op", "ternary_op", "unary_op", "create_fma"):
        wrap(_BUILDER, name, in_float32)
    for name in ("cast_impl", "create_fp_to_fp"):
        wrap(_BUILDER, name, cast)
    wrap(_BUILDER, "create_dot", dot)
    wrap(_BUILDER, "create_splat", splat)
    wrap(interpreter.ReduceOps, "sum", total)
    # Triton 3.2 lacks these two.
    _BUILDER.get_int1_ty = lambda _: tl.int1
    _BUILDER.get_bf16 = lambda _, value: _bfloat16([value])


def _watch_memory(monitor: Monitor) -> None:
    def watch(name: str, loads: bool, stores: bool, pointers_at: int, mask_at: int | None) -> None:
        def access(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
            pointers = args[pointers_at]
            addresses = np.asarray(pointers.data)
            if mask_at is not None:
                addresses = addresses[np.broadcast_to(args[mask_at].data, addresses.shape) != 0]
            itemsize = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            monitor.access(addresses.reshape(-1), itemsize, loads, stores, builder.grid_idx)
            return original(builder, *args, **kwargs)

        wrap(_BUILDER, name, access)

    watch("create_masked_load", loads=True, stores=False, pointers_at=0, mask_at=1)
    watch("create_masked_store", loads=False, stores=True, pointers_at=0, mask_at=2)
    watch("create_atomic_rmw", loads=True, stores=True, pointers_at=1, mask_at=3)
    watch("create_atomic_cas", loads=True, stores=True, pointers_at=0, mask_at=None)


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _redirect_launches(monitor: Monitor, imported: ImportedNames) -> None:
    def rewritten(kernel: Any) -> Callable[..., Any]:
        imported.follow_patches(kernel.fn.__globals__)
        return _rewritten(kernel.fn)

    def execute(kernel: Any, arguments: dict[str, Any], sides: tuple[int, ...]) -> None:
        try:
            executor = interpreter.GridExecutor(rewritten(kernel), list(arguments), sides)
            # As the JIT reads them. The interpreter misses those that are spelled as strings.
            annotations = kernel.fn.__annotations__.items()
            executor.constexprs = [name for name, kind in annotations if "constexpr" in str(kind)]
            with torch._C._DisableTorchDispatch():
                executor(**arguments)
        except triton.runtime.errors.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, type(error)) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    redirect_launches(monitor, execute, imported.origin)
    for kind in (JITFunction, interpreter.InterpretedFunction):
        kind.__call__ = lambda kernel, *args, **kwargs: rewritten(kernel)(*args, **kwargs)
    # So that `x.sum()` binds, as it does in the compiler.
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            setattr(
                tl.tensor, name, lambda *args, _member=member, **kwargs: _member(*args, **kwargs)
            )
    # The tensors are on the host already, and bounds are checked at their own addresses.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
