"""e4m3 codes with float32 scales: quantising, and how far an honest product of them may be off."""

import math

import torch
from torch import Tensor

from hwbench import Arithmetic, Input
from hwbench_references._arithmetic import FLUSHED, cut_mantissa
from hwbench_references._q8_1 import FLOAT32_STEP

E4M3 = torch.float8_e4m3fn
E4M3_NAME = "float8_e4m3fn"
LARGEST_CODE = 448.0
BLOCK = 128
"""Values that share a scale, and the most products that a kernel may add up in the tensor core."""

# Hopper's FP8 tensor cores add this many products at once, and keep this many bits after the point.
_PRODUCTS_AT_ONCE, _KEPT_BITS = 32, 13
# The most that this loses of √Σt² where the terms have both signs, and of Σt where they have one.
# The first is about 20 times cuBLASLt's root-mean-square error.
_WANDERING, _LEANING = 2.5e-3, 2.0**-7


def step_at(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between the values of `dtype` on either side of float64 x."""
    info = torch.finfo(dtype)
    binade = (x.view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return binade.clamp(min=info.tiny) * info.eps


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """float64 x in one rounding, where a cast would go through float32."""
    step = step_at(x, dtype)
    return (x / step).round() * step


def stored(value: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """A result and its largest error, once it has been rounded to bfloat16."""
    return value, error + step_at(value.abs() + error, torch.bfloat16) / 2


def grouped(x: Tensor) -> Tensor:
    return x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))


def in_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The groups of x, each over its scale and not yet rounded, and the scales."""
    groups = grouped(x)
    scales = groups.abs().amax(-1, keepdim=True) / LARGEST_CODE
    return groups / scales.where(scales != 0, 1), scales


def quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales, as a float32 kernel makes them."""
    codes, scales = in_codes(x.float())
    return codes.flatten(-2).to(E4M3), scales[..., 0]


def by_row(scales: Tensor, rows: int) -> Tensor:
    """Scales with a row for each of the matrix's, from those of its rows, blocks or whole."""
    if len(scales) in (1, rows):
        return scales.expand(rows, -1)
    return scales.repeat_interleave(BLOCK, 0)[:rows]


def decoded(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    rows, k = codes.shape
    parts = max(scales.shape[1], 1)
    values = codes.to(dtype).reshape(rows, parts, k // parts)
    return (values * by_row(scales, rows).to(dtype)[..., None]).flatten(1)


def product(a: Tensor, b: Tensor, arithmetic: Arithmetic, in_fp8: bool) -> tuple[Tensor, Tensor]:
    """a @ b.T of float64 operands, and its largest error before it is stored."""
    total, k = a @ b.T, a.shape[1]
    size, spread = total.abs(), (a.square() @ b.square().T).sqrt()
    # As for any matmul on tensor cores, and four roundings of each term.
    summing = (4 * math.sqrt(k) + k / 8 + 4) * FLOAT32_STEP / 2 + arithmetic.truncation(k, True)
    error = (size + spread) * summing + FLUSHED
    if in_fp8:
        # Each term is cut towards zero, so the losses add up as far as the terms share a sign.
        shared = (size / (a.abs() @ b.abs().T)).nan_to_num()
        error += spread * _WANDERING + size * shared * _LEANING
    return total, error


def sums_are_exact(a: Tensor, b: Tensor) -> bool:
    """Whether the codes are whole, and so small that no block's sum outgrows the tensor core."""
    blocks = [grouped(codes.float()) for codes in (a, b)]
    largest = math.prod(float(x.norm(dim=-1).nan_to_num().max()) for x in blocks)
    return largest < 2**_KEPT_BITS and not any(x.frac().nan_to_num().any() for x in blocks)


def tensor_core_sums(a: Tensor, b: Tensor, length: int) -> Tensor:
    """[m, n, k / length]: the sum of each `length` products of codes, as Hopper adds them.

    It aligns 32 products and the total to the largest exponent among them, cuts each towards zero,
    and cuts their sum likewise. A product's exponent is the sum of its factors'.
    """
    padding = (0, -a.shape[1] % length)
    a, b = (torch.nn.functional.pad(x.float(), padding).unflatten(1, (-1, length)) for x in (a, b))
    total = a.new_zeros((len(a), *b.shape[:2]))
    for left, right in zip(
        a.split(_PRODUCTS_AT_ONCE, 2), b.split(_PRODUCTS_AT_ONCE, 2), strict=True
    ):
        largest = (_binade(left)[:, None] * _binade(right)).amax(-1).maximum(_binade(total))
        unit = (largest * 2.0**-_KEPT_BITS).clamp(min=FLUSHED)
        units = (left[:, None] * right).div_(unit[..., None]).trunc_().sum(-1)
        total = cut_mantissa((units + (total / unit).trunc()) * unit, _KEPT_BITS)
    return total


def _binade(x: Tensor) -> Tensor:
    return cut_mantissa(x.abs(), 0)


def as_on_hopper(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    """The scaled product in float32, from sums that leave the tensor core after each block."""
    scales = by_row(a_scales, len(a))[:, None] * by_row(b_scales, len(b))
    return (tensor_core_sums(a, b, BLOCK) * scales).sum(-1)


def scales_input(shape: tuple[int, ...], usual: float, read: int | None = None) -> Input:
    """Positive, no powers of two, and far enough apart that a neighbour's does not do."""
    return Input(
        shape,
        "float32",
        lambda normal, _: (normal.abs() + 0.25) * usual,
        elements_read=read,
        domain="moderate",
    )


def blocks_of(rows: int, k: int) -> tuple[int, int]:
    """The shape of a weight matrix's scales."""
    return -(-rows // BLOCK), k // BLOCK


def misfit(name: str, size: int) -> str | None:
    return f"{name} must be a multiple of {BLOCK}, which share a scale" if size % BLOCK else None
