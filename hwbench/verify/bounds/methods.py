"""Which way each of torch's operations is bounded: by a rule, or taken apart into simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

# Importing these registers their rules.
from hwbench.verify.bounds import pointwise, pooling, products, selections, sums  # noqa: F401
from hwbench.verify.bounds.formulas import FORMULAS
from hwbench.verify.bounds.operators import RULES, Rule, aten, by_name, packets

# torch's definitions would make the coordinates in float64, where kernels have only float32.
_RESAMPLING = packets(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa affine_grid_generator"
)
# torch calls these pointwise, but kernels build them from several steps, or they have a jump.
_COMPOSITE = packets(
    "gelu gelu_backward silu silu_backward mish mish_backward softplus softplus_backward elu celu "
    "elu_backward hardsigmoid leaky_relu threshold threshold_backward softshrink hardshrink "
    "addcmul addcdiv lerp nan_to_num logit_backward"
)


@cache
def methods_for(func: Any) -> tuple[Rule | None, Callable[..., Any] | None]:
    """The operation's rule, and its definition in simpler ones, which is tried first."""
    packet = func.overloadpacket
    if packet in FORMULAS:
        return RULES.get(packet), partial(_by_formula, func)
    if packet in RULES:
        return RULES[packet], None
    if packet in _RESAMPLING:
        return None, None
    if func.namespace == "prims" and hasattr(aten, packet.__name__):
        return None, getattr(aten, packet.__name__)
    if torch.Tag.pointwise in func.tags and packet not in _COMPOSITE:
        return pointwise.smooth, None
    return None, decomposition_table.get(func)


def _by_formula(func: Any, *args: Any, **kwargs: Any) -> Any:
    result = FORMULAS[func.overloadpacket](by_name(func, args, kwargs))
    if result is NotImplemented and func.overloadpacket not in RULES:
        return decomposition_table[func](*args, **kwargs)
    return result
