"""Harder values, made from those that a user's `inputs` gave.

Each new value is a function of the old one, and zeros and infinities stay. So a matrix stays
symmetric or triangular, and a mask stays a mask. Only a tensor that holds one value throughout is
drawn anew: a kernel that ignores a weight of ones, or a bias of zeros, would else pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hwbench.core.dtypes import FLOAT_DTYPES, dtype_name
from hwbench.core.op import MADE
from hwbench.core.specials import Domain

KEPT = "hwbench_as_made"
"""The attribute with which `hwbench.as_made` marks a tensor."""

# Of values that have been shifted and scaled to a mean of 0 and a deviation of 1.
_PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "signed": lambda standard: standard,
    "large": lambda standard: standard * 300,
    "tiny": lambda standard: standard * 1e-3,
    "offset": lambda standard: standard - 10,
    "constant": lambda standard: torch.full_like(standard, 1.375),
    "tied": lambda standard: standard.round().clamp(-2, 2) * 0.75,
}
CHOICES = (MADE, *_PATTERNS, "nan")
_MANY_ZEROS = 0.1


def may_vary(tensor: Tensor) -> bool:
    is_plain_float = dtype_name(tensor.dtype) in (*FLOAT_DTYPES, "float64")
    return is_plain_float and not hasattr(tensor, KEPT)


def with_pattern(made: Tensor, pattern: str, seed: int) -> Tensor:
    if pattern == MADE or not may_vary(made) or not made.numel():
        return made
    if pattern == "nan":
        index = torch.arange(made.numel(), device=made.device).view(made.shape)
        return made.masked_fill(index == seed % made.numel(), torch.nan)
    wide = made.float()
    if made.numel() > 1 and wide.min() == wide.max() and wide.isfinite().all():
        return _around(wide, seed).to(made.dtype) if 0 not in made.stride() else made
    free = wide.isfinite() & (wide != 0)
    if (drawn := wide[free]).numel() < 2 or not (deviation := drawn.std()):
        return made
    return _PATTERNS[pattern]((wide - drawn.mean()) / deviation).where(free, wide).to(made.dtype)


def _around(constant: Tensor, seed: int) -> Tensor:
    """It keeps its sign, if it has one, as a variance must."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(constant.shape, generator=generator, device="cpu").to(constant) / 2
    return constant * drawn.exp() if constant.any() else drawn


def jittered(made: Tensor, seed: int) -> Tensor:
    """For inputs that cannot be drawn again: each value shrinks by up to a quarter."""
    if not may_vary(made):
        return made
    wide = made.float()
    wave = (wide * (100 + seed % 997) + seed % 991).sin().nan_to_num(0.0)
    return (wide * (0.875 + wave / 8)).to(made.dtype)


def domain_of(made: Tensor) -> Domain:
    if not may_vary(made) or not made.numel() or not made.isfinite().all():
        return "fixed"
    is_dense = (made == 0).float().mean() < _MANY_ZEROS
    return "real" if is_dense and made.min() < 0 < made.max() else "moderate"
