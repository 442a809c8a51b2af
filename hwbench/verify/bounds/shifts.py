"""Errors that many elements share, because one number was added to them all.

Noise and drift take a sum's errors to cancel as its terms do. The error of a mean that was taken
off every term does not: it is all that is left when the terms are averaged again. So it is carried
as a signed shift through the steps that keep it whole, and added to the drift of the next sum.
"""

from dataclasses import replace

from torch import Tensor

from hwbench.verify.bounds.operators import Call, leaves, packets
from hwbench.verify.bounds.rounding import Estimate, finite, half_step, plus

_ADDING = packets("add sub rsub")
_SCALING = packets("mul div")
_KEEPING = packets("neg tanh clamp hardtanh clone cat stack")
_SUMMING = packets(
    "sum mean cumsum avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d mm bmm "
    "convolution"
)
CARRYING = _ADDING | _SCALING | _KEEPING | _SUMMING


def with_shift(call: Call, result: Estimate) -> Estimate:
    packet, value = call.func.overloadpacket, result.value
    parts = leaves(Estimate, call.args)
    whole = [part for part in parts if part.value.numel() == value.numel()]
    shift = None
    if any(part.shift is not None for part in parts) and (packet not in _SCALING or len(whole) < 2):
        shift = finite(call.on(_shifted).sub_(value))
    if packet in _SUMMING:
        return result if shift is None else replace(result, drift=plus(result.drift, shift.abs_()))
    if packet in _ADDING and len(whole) == 1:
        for part in parts:
            if part is not whole[0] and not part.is_exact:
                shift = plus(shift, part.reach().expand_as(value))
        if call.dtype.itemsize < 4:
            # Numbers on one grid, plus one number, all round the same way within a binade.
            shift = plus(shift, finite(half_step(value.abs(), call.dtype)))
    return result if shift is None else replace(result, shift=shift)


def _shifted(part: Estimate) -> Tensor:
    return part.value if part.shift is None else part.value + part.shift
