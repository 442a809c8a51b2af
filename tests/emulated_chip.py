"""Runs torch code as a chip with some declared arithmetic would, using up all of each error."""

from functools import wraps

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def truncated_sum(terms):
    """Along the first axis, term after term. float32 keeps 29 bits fewer than float64."""
    total = np.zeros(terms.shape[1:])
    bits = total.view(np.int64)
    for term in terms.numpy(force=True):
        total += term
        bits &= -1 << 29
    return torch.tensor(total).float()


class EmulatedChip(TorchDispatchMode):
    def __init__(self, arithmetic, error="wavy"):
        super().__init__()
        self.arithmetic, self.error = arithmetic, error
        self.ulps = {
            **dict.fromkeys([aten.exp, aten.exp2], arithmetic.exp_ulps),
            **dict.fromkeys([aten.div, aten.reciprocal], arithmetic.division_ulps),
            **dict.fromkeys([aten.sqrt, aten.rsqrt], arithmetic.sqrt_ulps),
            aten.log: arithmetic.log_ulps,
        }

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view or func._schema.is_mutable or "empty" in func.__name__:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self.flushed, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, self.flushed, self.computed(func, args, kwargs))

    def flushed(self, x):
        least = self.arithmetic.flushed_below(x.dtype)
        return x.where(~(x.abs() < least), x * 0) if least else x

    def computed(self, func, args, kwargs):
        result, packet = func(*args, **kwargs), func.overloadpacket
        if getattr(result, "dtype", None) != torch.float32 or not result.numel():
            return result
        if packet is aten.sigmoid:
            return self.computed(aten.reciprocal.default, [1 + self.exp(-args[0])], {})
        if packet is aten.mm and self.arithmetic.truncation(1, matmul=True):
            return truncated_sum(args[0].double().T[:, :, None] * args[1].double()[:, None])
        if func is aten.sum.dim_IntList and self.arithmetic.truncation(1) and len(args[1]) == 1:
            return truncated_sum(args[0].movedim(args[1][0], 0)).view(result.shape)
        if (ulps := self.ulps.get(packet, 2) - 2) <= 0:
            return result
        # A polynomial's error swings between its limits, and a cut result's has one sign.
        share = -1 if self.error == "low" else (result.double().frexp()[0] * 1e4).cos().nan_to_num()
        return (result.double() * (1 + share * ulps * 2.0**-23)).float()

    def exp(self, x):
        return self.computed(aten.exp.default, [x], {})


def on_chip(kernel, arithmetic, error="wavy"):
    @wraps(kernel)
    def emulated(*positional, **arguments):
        with EmulatedChip(arithmetic, error):
            return kernel(*positional, **arguments)

    return emulated
