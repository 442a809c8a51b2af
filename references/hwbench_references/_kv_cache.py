"""What the ops on a paged cache share. One is [pages, page_size, kv_heads, head_dim]."""

import torch
from torch import Tensor

from hwbench import Case

CACHE_FORMATS = ("plain", "fp8")
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_NAMES = ("k_scale", "v_scale")
# With the fitted ones, standard normal values use most of FP8's range. A model with no calibration
# has ones. The others are unlike each other, and no powers of two.
_FP8_SCALES = {"fitted": (0.0137, 0.0211), "ones": (1.0, 1.0), "coarse": (1.7, 0.29)}
CACHE_SCALES = tuple(_FP8_SCALES)


def is_fp8(case: Case) -> bool:
    return case["cache_format"] == "fp8"


def cache_dtype(case: Case) -> str:
    return "float8_e4m3fn" if is_fp8(case) else case["dtype"]


def scales(case: Case) -> dict[str, float]:
    chosen = case["cache_scales"] if is_fp8(case) else "ones"
    return dict(zip(_NAMES, _FP8_SCALES[chosen], strict=True))


def saturated(x: Tensor, scale: float) -> Tensor:
    """What an FP8 cache holds for x, before it is rounded."""
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX)
