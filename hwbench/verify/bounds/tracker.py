"""Carries the rounding error of every tensor through ordinary torch code, autograd included.

An operation is bounded by its rule. One that has none is taken apart into operations that do, and
one that cannot be taken apart is bounded by perturbation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch

from hwbench.core.arithmetic import USUAL, Arithmetic
from hwbench.verify.bounds import pointwise, precision, products, shifts
from hwbench.verify.bounds.decisions import Lean
from hwbench.verify.bounds.declared import approximated, flushed
from hwbench.verify.bounds.formulas import FORMULAS
from hwbench.verify.bounds.integers import carries_doubt, doubt_after, doubt_of, is_in_doubt
from hwbench.verify.bounds.memory import Memory, memory_of
from hwbench.verify.bounds.methods import methods_for
from hwbench.verify.bounds.operators import Call, aten, by_name, each, leaves, packets
from hwbench.verify.bounds.perturbed import perturbed
from hwbench.verify.bounds.rankings import Ranking
from hwbench.verify.bounds.rounding import FLOAT32_STEP, Estimate, converted, plus, stored
from hwbench.verify.bounds.sampled import Jitter
from hwbench.verify.bounds.scalars import Scalars
from hwbench.verify.bounds.selections import MOVES
from hwbench.verify.bounds.tracked import Tracked, estimate_of, held_by, write
from hwbench.verify.bounds.widened import (
    Float64Mode,
    Widened,
    in_float64,
    is_inexact,
    is_quantised,
    named_dtype,
    result_dtype,
    unwrapped,
    widened_options,
    widest,
)

_Args = Sequence[Any]
_Kwargs = dict[str, Any]

_MOVES = packets(MOVES)
_CHOICES = packets("where masked_fill")
_ARITHMETIC = packets("add sub mul div")
_CASTS = {aten._to_copy, torch.ops.prims.convert_element_type}
# These take only a shape and a dtype from the tensor that they are given.
_CREATORS = packets(
    "ones_like zeros_like full_like empty_like new_zeros new_ones new_full new_empty "
    "new_empty_strided zero"
)
_FILLED = packets("full full_like new_full scalar_tensor")
# Inside ELU, softplus and the like, kernels write these as exp(x) − 1 and log(1 + x).
_NEAR_ONE = packets("expm1 log1p")


class Tracker(Float64Mode):
    tensor_type = Tracked

    def __init__(
        self,
        tf32: bool = False,
        arithmetic: Arithmetic = USUAL,
        lean: Lean | None = None,
        jitter: Jitter | None = None,
    ) -> None:
        """With `tf32`, a product may read its float32 operands as TF32."""
        super().__init__()
        self.tf32, self.arithmetic, self.lean, self.jitter = tf32, arithmetic, lean, jitter
        self._approximates = bool(arithmetic.extra_error("exp", "log", "division", "sqrt"))
        self.deciding: set[str] = set()
        """The operations that acted on a close decision, and could not carry its doubt along."""
        self.quantises = False
        """Whether it has rounded anything to 8 bits or to whole numbers."""
        self._scalars = Scalars()
        self.perturbed: set[str] = set()
        """The operations that had no rule."""
        self.rankings: list[Ranking] = []
        """Those that left a position in doubt."""
        self.only_float64 = True
        """Whether it has made no float tensor of any other dtype."""
        self._being_taken_apart: list[Any] = []

    def given(self, values: Tensor, slack: float = 0.0) -> Widened:
        tensor = super().given(values)
        estimate = precision.with_slack(Estimate(tensor.wide), slack)
        precision.of_input(values.dtype).attach(flushed(estimate, values.dtype, self.arithmetic))
        return tensor

    def wrapped(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype is not torch.float64 and is_inexact(wide.dtype):
            self.only_float64 = False
        return super().wrapped(wide, dtype)

    def read_by_python(self, operation: str, tensor: Tensor) -> None:
        with no_dispatch():
            if type(tensor) is Tracked:
                self._scalars.note(estimate_of(tensor))
            elif not isinstance(tensor, Widened) and is_in_doubt(tensor):
                self.deciding.add(operation)

    def reinterpreted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Rounding to the bits is a decision."""
        estimate = estimate_of(tensor)
        if not estimate.is_exact and not tensor.dtype.is_complex:
            self.deciding.add("view")
            if self.lean and type(tensor) is Tracked:
                tensor = Tracked(self.lean.moved(estimate), tensor.dtype)
        return super().reinterpreted(tensor, dtype)

    def viewed(self, func: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if func is aten.lift_fresh.default and isinstance(args[0], Tracked):
            return self._literal(args[0])
        return super().viewed(func, args, kwargs)

    def computed(self, func: Any, args: _Args, kwargs: _Kwargs, tensors: list[Tensor]) -> Any:
        packet, floats, doubtful, exact = func.overloadpacket, [], False, True
        for tensor in tensors:
            if type(tensor) is Tracked:
                floats.append(tensor)
                exact = exact and tensor.memory.stored_as == torch.float64
            elif memory_of(tensor):
                doubtful, exact = True, False
        if func._schema.is_mutable and (floats or doubtful):
            return self._in_place(func, args, kwargs)
        if packet in _CASTS:
            return self._cast(func, args, kwargs)
        if func is aten._local_scalar_dense.default:
            self.read_by_python("item", args[0])
            return unwrapped(args[0]).item()
        if exact or packet in _CREATORS:
            return self._created(func, args, kwargs)
        loses_doubt = doubtful and not carries_doubt(func, bool(floats))
        if loses_doubt and any(is_in_doubt(t) for t in tensors if type(t) is not Tracked):
            self.deciding.add(packet.__name__)
        if not floats:
            return self._of_doubtful_integers(func, args, kwargs)
        return self._bounded(func, args, kwargs, floats, precision.decodes_integers(func, tensors))

    def _bounded(
        self, func: Any, args: _Args, kwargs: _Kwargs, floats: list[Tracked], decodes: bool
    ) -> Any:
        packet, held = func.overloadpacket, [tensor.memory for tensor in floats]
        dtype = result_dtype(func, args, kwargs, floats) or torch.float32
        if dtype.itemsize == 1 and packet not in _MOVES and packet is not aten.index_put:
            dtype = torch.float32
        is_set = dtype == torch.float32 or named_dtype(args, kwargs) == dtype != torch.float64
        memory = precision.of_result(held, dtype if is_set else None, packet in _MOVES)
        memory.coarse |= decodes or packet in pointwise.ROUNDINGS
        memory.coarse &= packet not in products.PRODUCTS

        self.quantises |= packet in pointwise.ROUNDINGS
        estimates: Any = NotImplemented
        if self.lean:
            estimates = self.lean.decided(self._call(func, args, kwargs, memory))
        is_complex = dtype.is_complex or any(tensor.dtype.is_complex for tensor in floats)
        if estimates is NotImplemented and not is_complex:
            rule, steps = methods_for(func)
            if steps and (packet in FORMULAS or func not in self._being_taken_apart):
                result = self._taken_apart(func, args, kwargs, dtype, steps)
                if result is not NotImplemented:
                    return result
            if rule:
                estimates = rule(call := self._call(func, args, kwargs, memory))
                if self._approximates:
                    estimates = approximated(call, estimates)
                if packet in shifts.CARRYING and isinstance(estimates, Estimate):
                    estimates = shifts.with_shift(call, estimates)
                if packet in _NEAR_ONE and self._being_taken_apart:
                    more = torch.full_like(estimates.value, 4 * FLOAT32_STEP)
                    estimates = replace(estimates, drift=plus(estimates.drift, more))
        if estimates is NotImplemented:
            estimates = perturbed(self._call(func, args, kwargs, memory))
            if leaves(Estimate, estimates):
                self.perturbed.add(packet.__name__)
        # A rule may hand on an argument's errors, which a later write to it must not reach.
        shared = any(argument.written for argument in held)
        if self.jitter and (kept := self.jitter.kept(packet, estimates)):
            memory.attach(self._flushed(kept, memory.stored_as))
            return self.wrapped(kept.value, dtype)
        if type(estimates) is Estimate:
            return self._made(estimates, dtype, memory, shared)
        return each(Estimate, lambda e: self._made(e, dtype, memory.blank(), shared), estimates)

    def _call(self, func: Any, args: _Args, kwargs: _Kwargs, memory: Memory) -> Call:
        packet = func.overloadpacket

        def argument(tensor: Tensor) -> Any:
            if type(tensor) is not Tracked:
                is_number = torch.Tag.pointwise in func.tags and packet not in _CHOICES
                doubt = doubt_of(tensor) if is_number else None
                return tensor if doubt is None else Estimate(tensor.double(), None, doubt)
            held = tensor.memory
            if held.stored_as == torch.float64 and packet in _ARITHMETIC:
                return tensor.wide
            if packet in products.PRODUCTS:
                read = precision.operand(held.read(tensor.wide), held, memory.origins, self.tf32)
                narrowed = held.computed and torch.float16 in memory.origins
                return self._flushed(read, torch.float16) if narrowed else read
            return held.read(tensor.wide)

        in_fp8 = packet in products.PRODUCTS and any(o.itemsize == 1 for o in memory.origins)
        in_fp8 = in_fp8 and sum(tensor.memory.coarse for tensor in leaves(Tracked, args)) > 1
        args, kwargs = widened_options(func, args, kwargs)
        args, kwargs = each(Tensor, argument, args), each(Tensor, argument, kwargs)
        if self._scalars and packet in _ARITHMETIC and func._overloadname == "Tensor":
            beside = leaves(Estimate, args)
            args = [self._number(beside, part) if type(part) is float else part for part in args]
        return Call(
            func,
            args,
            kwargs,
            memory.stored_as,
            memory.origins,
            doubt_of,
            self.rankings,
            self.arithmetic,
            in_fp8,
        )

    def _flushed(self, estimate: Estimate, dtype: torch.dtype) -> Estimate:
        """Of a result. The rules allow for flushing at the far smaller limit of other dtypes."""
        return flushed(estimate, dtype, self.arithmetic) if dtype == torch.float16 else estimate

    def _number(self, beside: list[Estimate], number: float) -> Any:
        if not beside or not (error := self._scalars.error_of(number)):
            return number
        made = partial(beside[0].value.new_full, ())
        return Estimate(made(number), None, made(error))

    def _made(
        self, estimate: Estimate, dtype: torch.dtype, memory: Memory, copy: bool = False
    ) -> Tensor:
        if copy:
            estimate = estimate.map(Tensor.clone)
        estimate = self._flushed(estimate, memory.stored_as)
        if self.jitter:
            estimate = self.jitter.applied(estimate)
        value, drift = estimate.value, estimate.drift
        if is_inexact(value.dtype) or (drift is not None and drift.any()):
            memory.attach(estimate)
            if ranking := estimate.ranking:
                # An earlier decision that went the other way may have changed any key.
                reach = ranking.reach + torch.inf if self.deciding else ranking.reach
                self.rankings.append(replace(ranking, reach=reach))
        return self.wrapped(value, dtype)

    def _literal(self, literal: Tracked) -> Tensor:
        """torch has already rounded what `torch.tensor` was given. A kernel need not."""
        estimate, dtype = Estimate(literal.wide.clone()), literal.dtype
        if dtype.is_floating_point and dtype != torch.float64:
            fractional = estimate.value != estimate.value.round()
            rounded = stored(estimate, dtype)
            noise, drift = (e if e is None else e * fractional for e in rounded.parts()[:2])
            estimate = Estimate(estimate.value, noise, drift) if fractional.any() else estimate
        memory = Memory(precision.computed_in(dtype), computed=True, coarse=True)
        return self._made(self._scalars.in_tensor(estimate), dtype, memory)

    def _created(self, func: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """A tensor that owes nothing to the values of the inputs. In float64 it is exact."""
        result, dtype = in_float64(func, args, kwargs)
        stored_as = precision.computed_in(dtype)
        if args and isinstance(args[0], Tracked) and args[0].dtype == dtype:
            stored_as = args[0].memory.stored_as

        def made(value: Tensor) -> Tensor:
            if not is_inexact(value.dtype):
                return value
            estimate = Estimate(value.to(widest(value.dtype)))
            estimate = estimate if value.is_complex() else converted(estimate, stored_as)
            if func.overloadpacket in (aten.linspace, aten.arange) and estimate.drift is not None:
                # Each element is a start plus a multiple of a step.
                estimate.drift.add_(FLOAT32_STEP * value.abs().max())
            if func.overloadpacket in _FILLED:
                estimate = self._scalars.in_tensor(estimate)
            return self._made(estimate, dtype, Memory(stored_as, computed=True, coarse=True))

        return each(Tensor, made, result)

    def _cast(self, func: Any, args: _Args, kwargs: _Kwargs) -> Any:
        source, target = args[0], named_dtype(args, kwargs) or args[0].dtype
        value, held = in_float64(func, args, kwargs)[0], held_by(source)
        before = estimate_of(source).map(lambda part: part.to(value.device))
        self.quantises |= not before.is_exact and (is_quantised(target) or not is_inexact(target))
        if self.lean and is_inexact(source.dtype) and precision.truncates(before, target):
            return self.lean.moved(before).to(target)
        estimate = precision.cast(before, value, held, target)
        memory = precision.of_cast(held, source.dtype, target)
        return self._made(estimate, target, memory, held.written)

    def _of_doubtful_integers(self, func: Any, args: _Args, kwargs: _Kwargs) -> Any:
        result, dtype = in_float64(func, args, kwargs)
        if not isinstance(result, Tensor):
            return self._created(func, args, kwargs)
        if result.is_floating_point():
            with self:
                return func(*each(Tensor, lambda tensor: tensor.to(dtype), args), **kwargs)
        estimate = Estimate(result, None, doubt_after(func, args, kwargs, result))
        return self._made(estimate, dtype, Memory(torch.float32))

    def _in_place(self, func: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """The result of the operation's plain form, written over its target."""
        outs = [parameter.name for parameter in func._schema.arguments if parameter.is_out]
        name = func.overloadpacket.__name__
        plain_name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
        if func.namespace != "aten" or not (outs or plain_name != name):
            if func not in decomposition_table:
                return self._in_place_with_no_rule(func, args, kwargs)
            with self:
                return decomposition_table[func](*args, **kwargs)
        targets = [kwargs[out] for out in outs] or [args[0]]
        options = {key: option for key, option in kwargs.items() if key not in outs}
        with self:
            results = args[1] if name == "copy_" else getattr(aten, plain_name)(*args, **options)
        for target, result in zip(leaves(Tensor, targets), leaves(Tensor, results), strict=True):
            write(target, result, self.arithmetic)
        if not func._schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _in_place_with_no_rule(self, func: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """As a custom op that fills its `out`."""
        named = by_name(func, args, kwargs)
        written = [p.name for p in func._schema.arguments if p.alias_info and p.alias_info.is_write]

        def on_copies(*args: Any, **kwargs: Any) -> Any:
            given = by_name(func, args, kwargs)
            given.update({name: each(Tensor, Tensor.clone, given[name]) for name in written})
            return func(**given), [given[name] for name in written]

        floats = leaves(Tracked, list(named.values()))
        dtype = result_dtype(func, args, kwargs, floats) or torch.float32
        memory = precision.of_result([tensor.memory for tensor in floats], None, False)
        estimates = perturbed(replace(self._call(func, args, kwargs, memory), func=on_copies))
        returned, results = each(
            Estimate, lambda e: self._made(e, dtype, memory.blank()), estimates
        )
        targets = leaves(Tensor, [named[name] for name in written])
        for target, result in zip(targets, leaves(Tensor, results), strict=True):
            write(target, result, self.arithmetic)
        self.perturbed.add(func.overloadpacket.__name__)
        return returned

    def _taken_apart(
        self, func: Any, args: _Args, kwargs: _Kwargs, dtype: torch.dtype, steps: Callable[..., Any]
    ) -> Any:
        # Seeing float64, torch's definitions cast nothing, and so every step may be rounded.
        inner = each(Tracked, lambda t: Tracked(t.wide, widest(t.dtype)), (args, kwargs))
        inner_args, inner_kwargs = widened_options(func, *inner)
        self._being_taken_apart.append(func)
        try:
            with self:
                results = steps(*inner_args, **inner_kwargs)
        finally:
            self._being_taken_apart.pop()
        given = [tensor.memory for tensor in leaves(Tracked, (*args, *kwargs.values()))]

        def finished(result: Any) -> Tensor:
            if result.dtype.is_floating_point and dtype.itemsize < result.memory.stored_as.itemsize:
                if named_dtype(args, kwargs) or result.memory.stored_as == torch.float64:
                    with self:
                        return result.to(dtype)
            elif any(result.memory is memory for memory in given):
                with self:
                    result = result.clone()
            return self.wrapped(result.wide, dtype)

        results = each(Tracked, finished, results)
        # Batch norm would update its running statistics a second time.
        if func.namespace == "aten" and "batch_norm" not in func.__name__:
            _take_special_values(func, args, kwargs, results)
        return results


def _take_special_values(func: Any, args: _Args, kwargs: _Kwargs, results: Any) -> None:
    """A definition may make NaN of an infinity where torch's kernel does not. The kernel rules."""
    for first in leaves(Tracked, results)[:1]:
        if first.wide.sum().isfinite():
            return
        natives = leaves(Tensor, in_float64(func, args, kwargs)[0])
        native = next(tensor for tensor in natives if tensor.is_floating_point())
        first.wide.copy_(first.wide.where(first.wide.isfinite(), native))
