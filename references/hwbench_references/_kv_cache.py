"""What the ops on a paged cache share. One is [pages, page_size, kv_heads, head_dim]."""

import torch
from torch import Tensor

from hwbench import Case

CACHE_FORMATS = ("plain", "fp8")
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# Unlike each other, and no powers of two. Standard normal values then use most of FP8's range.
_FP8_SCALES = {"k_scale": 0.0137, "v_scale": 0.0211}


def is_fp8(case: Case) -> bool:
    return case["cache_format"] == "fp8"


def cache_dtype(case: Case) -> str:
    return "float8_e4m3fn" if is_fp8(case) else case["dtype"]


def scales(case: Case) -> dict[str, float]:
    return _FP8_SCALES if is_fp8(case) else dict.fromkeys(_FP8_SCALES, 1.0)


def saturated(x: Tensor, scale: float) -> Tensor:
    """What an FP8 cache holds for x, before it is rounded."""
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX)
