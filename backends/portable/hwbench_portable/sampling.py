"""Checks on the arguments of argmax and sample, shared by all their kernels."""

import math
from numbers import Integral, Real

from torch import Tensor

from hwbench import UsageError


def require_logits(logits: Tensor) -> None:
    if logits.dim() != 2 or not logits.shape[1]:
        raise UsageError(f"logits must be [rows, vocab], not {list(logits.shape)}")


def require_settings(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> None:
    require_logits(logits)
    if uniform.shape != logits.shape[:1]:
        raise UsageError(
            f"uniform must be [{len(logits)}], a number for each row, not {list(uniform.shape)}"
        )
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        raise UsageError(f"temperature must be finite and 0 or more, not {temperature!r}")
    if not isinstance(top_k, Integral) or top_k < 0:
        raise UsageError(f"top_k must be a whole number, 0 (keep all) or more, not {top_k!r}")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise UsageError(f"top_p must be above 0 and at most 1 (keep all), not {top_p!r}")


def in_float32_range(factor: float) -> float:
    """Neither 0 nor infinite in float32, where its product with -inf or 0 would be NaN."""
    return min(max(float(factor), 1e-37), 1e37)
