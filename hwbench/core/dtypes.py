"""The one table of dtypes. Reading it does not load torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Dtype:
    name: str
    """As torch spells it."""
    itemsize: int
    in_safetensors: str
    in_numpy: bool = True
    other_spellings: tuple[str, ...] = ()


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("float16", 2, "F16", other_spellings=("fp16", "f16", "half")),
        Dtype("float32", 4, "F32", other_spellings=("fp32", "f32", "float")),
        Dtype("float64", 8, "F64"),
        Dtype("bfloat16", 2, "BF16", in_numpy=False, other_spellings=("bf16",)),
        Dtype("float8_e4m3fn", 1, "F8_E4M3", in_numpy=False),
        Dtype("float8_e5m2", 1, "F8_E5M2", in_numpy=False),
        Dtype("float8_e8m0fnu", 1, "F8_E8M0", in_numpy=False),
        *(Dtype(f"int{bits}", bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)),
        *(Dtype(f"uint{bits}", bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)),
        Dtype("bool", 1, "BOOL"),
    )
}
FLOAT_DTYPES = ("float16", "bfloat16", "float32")
"""The choices of a case's `dtype`, unless its op gives others. The first is the default."""


def torch_dtype(name: str) -> torch.dtype:
    import torch

    return getattr(torch, name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
