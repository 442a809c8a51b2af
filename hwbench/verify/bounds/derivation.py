"""The entry point: a function and its inputs in, a value and a bound for each output out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

from hwbench.core.arithmetic import USUAL, Arithmetic
from hwbench.verify.bounds.decisions import LEANS, covering
from hwbench.verify.bounds.declared import flushed
from hwbench.verify.bounds.formulas import attention
from hwbench.verify.bounds.memory import memory_of
from hwbench.verify.bounds.operators import leaves
from hwbench.verify.bounds.rounding import Estimate, comparable, converted, finite
from hwbench.verify.bounds.sampled import is_loose, tightened
from hwbench.verify.bounds.tracked import estimate_of
from hwbench.verify.bounds.tracker import Tracker
from hwbench.verify.bounds.widened import Float64Mode, Widened, is_inexact, unwrapped

Function = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]

# How much of the bound may lie between two float64 runs. Some of torch's float64 kernels have
# float32 constants, which count for more against a float32 bound.
_SHARE_OF_HALF_BOUND, _SHARE_OF_FLOAT32_BOUND = 1e-3, 0.25
# What a function may raise on values that have been moved. Such a run then counts for nothing.
_REFUSALS = (AssertionError, IndexError, RuntimeError)

# The rules are for float32, whose errors are 2²⁹ times float64's. This leaves the reference room.
_SHARE_FOR_FLOAT64 = 2.0**-16
# A wider bound than this share of the value comes from a jump or a cancellation.
_SMOOTH = 2.0**-10


class TrackingFault(Exception):
    """The tracked value is not the function's value. That is a fault in hwbench."""


@dataclass
class Operand:
    """An input. Its float64 copy serves one call after another, until a call changes it."""

    values: Tensor
    slack: float = 0.0
    """The relative error with which a kernel may read it."""
    differentiated: bool = False
    _kept: Tensor | None = field(default=None, init=False)

    def copy_for(self, mode: Float64Mode) -> Tensor:
        if not is_inexact(self.values.dtype):
            return self.values.clone()
        return mode.given(self.values, self.slack).requires_grad_(self.differentiated)

    def holds_nan(self) -> bool:
        return is_inexact(self.values.dtype) and bool(self.values.isnan().any())

    def tracked(self, tracker: Tracker) -> Tensor:
        if self._kept is None or self._kept._version:
            self._kept = self.copy_for(tracker)
        return self._kept


@dataclass(frozen=True)
class Derivation:
    estimates: dict[str, Estimate]
    perturbed: frozenset[str]
    """What was bounded by perturbation: the names of operations, or "the whole function"."""
    arithmetic: Arithmetic


def derive(
    function: Function,
    inputs: Mapping[str, Operand],
    dtypes: Mapping[str, torch.dtype],
    tf32: bool = False,
    sampled: bool = False,
    arithmetic: Arithmetic = USUAL,
) -> Derivation:
    """What `function` gives for each name in `dtypes`, and how far off a kernel's may be.

    With `sampled`, a bound that the rules leave loose is tightened by many more runs.
    """
    floats = {
        d for d in (*dtypes.values(), *(x.values.dtype for x in inputs.values())) if is_inexact(d)
    }
    if floats == {torch.float64}:
        # A chip declares nothing of float64.
        arithmetic = USUAL
    tracking = partial(Tracker, tf32, arithmetic)

    def run(tracker: Tracker) -> dict[str, Estimate]:
        tensors = {name: operand.tracked(tracker) for name, operand in inputs.items()}
        results = _run(function, tensors, tracker)
        return {
            name: flushed(_as_output(results[name], dtype), dtype, arithmetic)
            for name, dtype in dtypes.items()
        }

    estimates = run(tracker := tracking())
    perturbed = tracker.perturbed | tracker.deciding
    # Behind a quantiser errors are no longer in proportion to their causes, as sampling assumes.
    sampled &= not tracker.quantises
    if loose := {n: e for n, e in estimates.items() if sampled and is_loose(e, dtypes[n])}:
        with suppress(*_REFUSALS):
            if tighter := tightened(loose, lambda jitter: run(tracking(jitter=jitter))):
                estimates.update(tighter)
                perturbed.add("the whole function")
    if tracker.deciding:
        others = []
        for lean in LEANS:
            with suppress(*_REFUSALS):
                others.append(run(tracking(lean)))
        estimates = {n: covering(e, [other[n] for other in others]) for n, e in estimates.items()}
    elif tracker.only_float64 and torch.float64 in dtypes.values():
        narrow = (x.values.dtype for x in inputs.values() if x.values.dtype != torch.float64)
        if not any(map(is_inexact, narrow)):
            plain = in_plain_float64(function, inputs)
            estimates = {n: _held_to_float64(e, plain[n]) for n, e in estimates.items()}
    for name, estimate in estimates.items():
        if estimate.drift is not None and not is_inexact(dtypes[name]):
            found = (ranking for ranking in tracker.rankings[::-1] if ranking.gave(estimate.value))
            estimates[name] = replace(estimate, ranking=next(found, None))
    return Derivation(estimates, frozenset(perturbed), arithmetic)


def _held_to_float64(estimate: Estimate, plain: Tensor) -> Estimate:
    """For a function that has no other floats. Some of torch's kernels have float32 constants."""
    if not plain.is_floating_point() or plain.shape != estimate.value.shape:
        return estimate
    value, reach = estimate.value, estimate.reach()
    tight = reach * _SHARE_FOR_FLOAT64 + 4 * finite((value - plain).abs())
    return Estimate(value, None, tight.minimum(reach).where(reach < value.abs() * _SMOOTH, reach))


def in_plain_float64(function: Function, inputs: Mapping[str, Operand]) -> dict[str, Tensor]:
    """By torch's own kernels, with no rule, formula or error bound."""
    mode = Float64Mode()
    tensors = {name: operand.copy_for(mode) for name, operand in inputs.items()}
    return unwrapped(_run(function, tensors, mode))


def require_same_values(
    derived: Derivation, plain: Mapping[str, Tensor], inputs: Mapping[str, Operand]
) -> None:
    for name, estimate in derived.estimates.items():
        value, other = estimate.value.double(), plain[name].double()
        if value.shape != other.shape:
            raise TrackingFault(f"{name} has shape {list(value.shape)}, not {list(other.shape)}")
        # Declared errors are noise even in float32.
        may_be_float32 = estimate.noise is None or derived.arithmetic != USUAL
        share = _SHARE_OF_FLOAT32_BOUND if may_be_float32 else _SHARE_OF_HALF_BOUND
        if not plain[name].is_floating_point():
            # An integer that is in doubt may fall either way in float64 too.
            share = 1.0
        allowed = estimate.reach() * share + other.abs() * 1e-12
        agree = ((value - other).abs() <= allowed) | (value == other)
        agree |= value.isnan() & other.isnan()
        if not agree.all() and any(operand.holds_nan() for operand in inputs.values()):
            # How far a NaN spreads depends on the algorithm, as it does behind attention's mask.
            agree |= other.isnan()
        if not agree.all():
            at = tuple((~agree).nonzero()[0].tolist())
            raise TrackingFault(
                f"{name}{list(at)} is {value[at].item():.12g} with its error tracked, "
                f"and {other[at].item():.12g} in a plain float64 run"
            )


def incoming_gradient(gradient: Tensor, output: Tensor) -> Tensor:
    """Under the output's dtype, so that autograd adds no cast that no kernel makes."""
    assert isinstance(gradient, Widened)
    return gradient if gradient.dtype == output.dtype else gradient.seen_as(output.dtype)


def _run(function: Function, tensors: Mapping[str, Tensor], mode: Float64Mode) -> dict[str, Tensor]:
    with torch.enable_grad(), _own_kernels(), _PythonCalls(mode), mode:
        results = function(tensors)
    return {name: mode.adopted(result) for name, result in results.items()}


@contextmanager
def _own_kernels() -> Iterator[None]:
    """A vendor's fused kernels are chosen by the dtype that a tensor shows. Few take float64."""
    libraries: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
    with ExitStack() as restore, sdpa_kernel(SDPBackend.MATH):
        for library in libraries:
            restore.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield


def _as_output(result: Tensor, dtype: torch.dtype) -> Estimate:
    estimate, memory = estimate_of(result), memory_of(unwrapped(result))
    estimate = Estimate(comparable(estimate.value), estimate.noise, estimate.drift)
    by_a_cast = result.dtype == dtype and dtype.itemsize == 1
    rounded = memory is not None and (memory.stored_as == dtype or by_a_cast)
    return converted(estimate, dtype) if dtype.is_floating_point and not rounded else estimate


class _PythonCalls(TorchFunctionMode):
    """Those that torch would take apart, or answer, before a dispatch mode sees them."""

    def __init__(self, mode: Float64Mode) -> None:
        super().__init__()
        self.tracker = mode if isinstance(mode, Tracker) else None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._nn.scaled_dot_product_attention and self.tracker:
            func = attention
        elif func is Tensor.tolist:
            if self.tracker:
                self.tracker.read_by_python("tolist", args[0])
            with no_dispatch():
                return unwrapped(args[0]).tolist()
        elif func is torch.tensor and args and leaves(Widened, args[:1]):
            func, args = torch.as_tensor, [_stacked(args[0]).detach().clone()]
        return func(*args, **kwargs)


def _stacked(data: Any) -> Tensor:
    """Nested lists of tensors and numbers."""
    if isinstance(data, list | tuple):
        return torch.stack([p.squeeze() if isinstance(p, Tensor) else _stacked(p) for p in data])
    return torch.as_tensor(data)
