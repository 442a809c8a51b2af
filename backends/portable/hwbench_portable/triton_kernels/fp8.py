"""Casts to FP8 that round once on every chip."""

import triton
import triton.language as tl

# The bits of float32's mantissa that float16 does not have.
_PAST_FLOAT16 = tl.constexpr(0x1FFF)


@triton.jit
def as_e4m3(x: tl.tensor) -> tl.tensor:
    """On sm_89, Triton 3.3 cuts float32 to float16 first, which would make ties of values just past
    one. So what float16 lacks is gathered in its last bit: rounding to odd."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits | ((bits & _PAST_FLOAT16) + _PAST_FLOAT16)) & -(_PAST_FLOAT16 + 1)
    return bits.to(tl.float32, bitcast=True).to(tl.float8e4nv)
