"""Input values, as a function of a key and an element's index alone.

Integer hashing and exactly rounded arithmetic give the same bits on every device and in every torch
release, which torch's own generators do not. Those are many times faster, so timed calls use them.
"""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from itertools import count

import torch
from torch import Tensor

from hwbench.core.dtypes import torch_dtype
from hwbench.core.op import MADE, Input

_CHUNK = 1 << 20
_ACCELERATOR_CHUNK = 1 << 24
_MOST_DEVIATIONS = 4
_TABLE_BITS = 14
_FRACTION_BITS = 24
# Odd multipliers of the SplitMix64 generator, as signed 64-bit numbers.
_GAMMA, _FIRST_MIX, _SECOND_MIX = (
    number - (1 << 64) for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def generate(
    spec: Input, key: str, device: str, portable: bool = True, given: Tensor | None = None
) -> Tensor:
    """`given` is what a user's input maker gave for it."""
    if not spec.numel:
        return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)
    if spec.made_by:
        turns = count()
        made = spec.made_by(
            lambda part: generate(part, f"{key}/{next(turns)}", device, portable, given)
        )
        return made.to(device, torch_dtype(spec.dtype)).reshape(spec.shape)
    if spec.values == MADE and given is not None:
        return given.to(device)
    start = seed_of(key)
    shaped = spec.values if callable(spec.values) else _pattern(spec.values, spec.numel, start)
    flat = torch.empty(spec.numel, dtype=torch_dtype(spec.dtype), device=device)
    normal: Callable[[Tensor], Tensor] = partial(_hashed_normal, start)
    if not portable:
        normal = partial(_native_normal, torch.Generator(device).manual_seed(start))
    chunk = _CHUNK if flat.is_cpu else _ACCELERATOR_CHUNK
    for first in range(0, spec.numel, chunk):
        index = torch.arange(first, min(first + chunk, spec.numel), device=device)
        values = shaped(normal(index), index)
        # Devices disagree on whether float64 narrows to a half type in one rounding or two.
        flat[first : first + chunk] = values.float() if flat.is_floating_point() else values
    return flat.view(spec.shape)


def seed_of(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])


def _pattern(name: str, size: int, start: int) -> Callable[[Tensor, Tensor], Tensor]:
    patterns: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "normal": lambda normal, _: normal,
        # Squares overflow float16, and exponentials overflow float32.
        "large": lambda normal, _: normal * 300,
        # Squares are the size of a usual eps.
        "tiny": lambda normal, _: normal * 1e-3,
        # Far from the zeros that padding lanes hold, and below them, so that they win a maximum.
        "offset": lambda normal, _: normal - 10,
        "constant": lambda normal, _: torch.full_like(normal, 0.5 + start % 9973 / 3989),
        "tied": lambda normal, _: normal.round().clamp(-2, 2) * 0.75,
        "nan": lambda normal, index: normal.masked_fill(index == start % size, torch.nan),
    }
    return patterns[name]


def _native_normal(generator: torch.Generator, index: Tensor) -> Tensor:
    drawn = torch.randn(len(index), generator=generator, dtype=torch.float32, device=index.device)
    return drawn.clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).double()


def _hashed_normal(start: int, index: Tensor) -> Tensor:
    bits = (index + start) * _GAMMA
    for shift, multiplier in ((30, _FIRST_MIX), (27, _SECOND_MIX)):
        bits ^= (bits >> shift) & ((1 << (64 - shift)) - 1)
        bits *= multiplier
    cell = (bits >> (64 - _TABLE_BITS)) & ((1 << _TABLE_BITS) - 1)
    fraction = (bits >> (64 - _TABLE_BITS - _FRACTION_BITS)) & ((1 << _FRACTION_BITS) - 1)
    edges, slopes = _quantiles(index.device)
    return slopes.index_select(0, cell).mul_(fraction).add_(edges.index_select(0, cell))


@cache
def _quantiles(device: torch.device) -> tuple[Tensor, Tensor]:
    """The normal distribution's inverse, as straight pieces. It ends near 4 deviations."""
    cells = 1 << _TABLE_BITS
    levels = (torch.arange(cells + 1, dtype=torch.float64, device="cpu") + 0.5) / (cells + 1)
    # Rounding to float32 hides the last-digit differences between maths libraries.
    edges = torch.special.ndtri(levels).float().double()
    return edges[:-1].to(device), (edges.diff() / (1 << _FRACTION_BITS)).to(device)
