"""The errors that a chip's declared arithmetic adds. With nothing declared there are none.

Each counts as drift and as noise: an approximation may lean one way, and where the terms of a sum
cancel, their errors need not.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench.core.arithmetic import Arithmetic, SpecialFunction
from hwbench.verify.bounds.operators import Call, aten, packets
from hwbench.verify.bounds.rounding import Estimate, finite, plus

_STEPS: dict[str, tuple[SpecialFunction, ...]] = {
    "exp exp2": ("exp",),
    "log log2 log10 log1p xlogy": ("log",),
    "div reciprocal mean avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
    "_adaptive_avg_pool3d_backward": ("division",),
    "sqrt hypot": ("sqrt",),
    "rsqrt": ("sqrt", "division"),
    "sigmoid": ("exp", "division"),
}
# What kernels build each operation from, where that leaves its result with a relative error.
_BUILT_FROM = {packet: steps for names, steps in _STEPS.items() for packet in packets(names)}
_LOGS_OF_SUMS = packets("logaddexp logaddexp2 logcumsumexp")


def flushed(estimate: Estimate, dtype: torch.dtype, arithmetic: Arithmetic) -> Estimate:
    """Where a value that is held in `dtype` may be subnormal, it may be zero instead."""
    least = arithmetic.flushed_subnormals and arithmetic.flushed_below(dtype)
    if not least or not estimate.value.is_floating_point():
        return estimate
    size = estimate.value.abs()
    lost = size.clamp(max=least).where(size - estimate.reach() < least, 0.0)
    if not lost.any():
        return estimate
    # A zero takes the place of the earlier errors, and is not added to them.
    noise, drift = estimate.errors()
    return replace(estimate, noise=noise.maximum(lost.square()), drift=drift.maximum(lost))


def approximated(call: Call, estimate: Any) -> Any:
    """With the error of the exponentials, logarithms, divisions and roots inside the operation."""
    if not isinstance(estimate, Estimate) or not estimate.value.is_floating_point():
        return estimate
    error = _error_of(call, estimate.value)
    if error is None or not finite(error).any():
        return estimate
    noise, drift = plus(estimate.noise, error.square()), plus(estimate.drift, error)
    return replace(estimate, noise=noise, drift=drift)


def _error_of(call: Call, result: Tensor) -> Tensor | None:
    packet, extra = call.func.overloadpacket, call.arithmetic.extra_error
    if packet in _BUILT_FROM and not call.kwargs.get("rounding_mode"):
        return result.abs() * extra(*_BUILT_FROM[packet])
    if packet is aten.pow:
        return _error_of_power(call, result.abs())
    if packet is aten.expm1:
        return (result + 1) * extra("exp")
    if packet is aten.tanh:
        # As 1 − 2 / (exp(2x) + 1).
        return (1 - result.square()) * (extra("exp") / 2) + 2 * extra("division")
    if packet is aten.erf:
        # As 1 − p(t)·exp(−x²), for a polynomial in t = 1 / (1 + c·|x|).
        return (1 - result.abs()) * (extra("exp") + 4 * extra("division"))
    if packet in (aten.sinh, aten.cosh):
        return (result.abs() + 1) * extra("exp", "division")
    if packet in _LOGS_OF_SUMS:
        return (result.abs() + 1) * extra("log") + extra("exp")
    return None


def _error_of_power(call: Call, size: Tensor) -> Tensor:
    exponent, extra = call.args[1], call.arithmetic.extra_error
    if isinstance(exponent, int | float) and 2 * exponent % 1 == 0:
        return size * (extra("sqrt") * (exponent % 1 != 0) + extra("division") * (exponent < 0))
    # As exp(y·log x).
    return size * (extra("exp") + size.log().abs() * extra("log"))
