"""quantize_fp8(x) -> codes, scales"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references import _fp8
from hwbench_references._arithmetic import cut_mantissa
from hwbench_references._fp8 import BLOCK, E4M3, LARGEST_CODE, grouped, in_codes
from hwbench_references._q8_1 import FLOAT32_STEP
from hwbench_references._served import LATENT, UP

Quantised = tuple[Tensor, Tensor]

# Kernels avoid 0 / 0 by a least scale, which is 2e-13 in vLLM and SGLang. Zeros stay zeros.
_MOST_SCALE_OF_ZEROS = 1e-5


def reference(x: Tensor) -> Quantised:
    codes, scales = in_codes(x.double())
    return _fp8.rounded(codes, E4M3).flatten(1), scales[..., 0]


def answer(
    x: Tensor, got: Mapping[str, Tensor] | None, arithmetic: Arithmetic
) -> dict[str, tuple[Tensor, Tensor | float]]:
    """A code is the kernel's own where that is right: beside a tie, or a zero of either sign."""
    exact, scales = (part.flatten(1) for part in in_codes(x.double()))
    right, least = _fp8.rounded(exact, E4M3), arithmetic.flushed_below(x.dtype)
    dividing = 3 * FLOAT32_STEP + arithmetic.extra_error("division")
    if got:
        own, slack = got["codes"].double(), 2 * dividing * exact.abs()
        low, high = (_fp8.rounded(exact + sign * slack, E4M3) for sign in (-1, 1))
        right = own.where((own == low) | (own == high) | ((own == 0) & (x.abs() < least)), right)
    scale_error = scales.where(scales * LARGEST_CODE < least, scales * dividing)
    scale_error = scale_error.masked_fill(scales == 0, _MOST_SCALE_OF_ZEROS)
    return {"codes": (right, 0.0), "scales": (scales, scale_error)}


def _zero_groups(normal: Tensor, index: Tensor) -> Tensor:
    return normal.masked_fill(index // BLOCK % 3 == 1, 0)


def _halfway(normal: Tensor, index: Tensor) -> Tensor:
    """The scale is a 64th, and all but the largest value of a group lie between two codes."""
    codes = _fp8.rounded(normal * 100, E4M3)
    between = codes + _fp8.step_at(codes, E4M3) * codes.sign() / 2
    return between.masked_fill(index % BLOCK == index // BLOCK % BLOCK, LARGEST_CODE) / 64


def _outliers(normal: Tensor, index: Tensor) -> Tensor:
    """The other values of a group become subnormal codes."""
    return normal * torch.where(index % BLOCK == 77, 1000, 0.02)


def arguments(case: Case) -> dict[str, Any]:
    own = {"zeros": _zero_groups, "halfway": _halfway, "outliers": _outliers}
    values = own.get(case["values"], case["values"])
    return {"x": Input((case["rows"], case["k"]), case["dtype"], values, domain="real")}


def _packed(codes: Tensor, scales: Tensor) -> Quantised:
    return codes.clamp(-LARGEST_CODE, LARGEST_CODE).flatten(1).to(E4M3), scales[..., 0]


def _by(x: Tensor, scales: Tensor) -> Quantised:
    return _packed(grouped(x.float()) / scales.where(scales != 0, 1), scales)


def _largest(x: Tensor) -> Tensor:
    return grouped(x.float()).abs().amax(-1, keepdim=True)


# Mutants


def codes_truncated(x: Tensor) -> Quantised:
    codes, scales = in_codes(x.float())
    return _packed(cut_mantissa(codes, 3), scales)


def codes_through_float16(x: Tensor) -> Quantised:
    codes, scales = in_codes(x.float())
    return _packed(codes.half(), scales)


def subnormal_codes_flushed(x: Tensor) -> Quantised:
    codes, scales = in_codes(x.float())
    return _packed(codes * (codes.abs() >= torch.finfo(E4M3).tiny), scales)


def largest_code_taken_for_240(x: Tensor) -> Quantised:
    return _by(x, _largest(x) / 240)


def maximum_without_abs(x: Tensor) -> Quantised:
    return _by(x, grouped(x.float()).amax(-1, keepdim=True).abs() / LARGEST_CODE)


def scale_in_the_inputs_dtype(x: Tensor) -> Quantised:
    return _by(x, (_largest(x) / LARGEST_CODE).to(x.dtype).float())


def maximum_at_least_1e_minus_4(x: Tensor) -> Quantised:
    return _by(x, _largest(x).clamp(min=1e-4) / LARGEST_CODE)


def zero_group_divided_by_zero(x: Tensor) -> Quantised:
    scales = _largest(x) / LARGEST_CODE
    return _packed(grouped(x.float()) / scales, scales)


def row_stride_ignored(x: Tensor) -> Quantised:
    return _fp8.quantised(x.as_strided(x.shape, (x.shape[1], 1)))


# Honest variants


def by_division(x: Tensor) -> Quantised:
    return _fp8.quantised(x)


def by_reciprocals(x: Tensor) -> Quantised:
    """With vLLM's least maximum."""
    scales = _largest(x).clamp(min=1e-10) * (1 / LARGEST_CODE)
    return _packed(grouped(x.float()) * scales.reciprocal(), scales)


OP = Op(
    name="quantize_fp8",
    summary="[rows, k] as e4m3 codes, with a float32 scale of max|x| / 448 for each 128 of a row",
    sizes={"rows": 8, "k": 1024},
    options={
        "dtype": ("bfloat16", "float16", "float32"),
        # Not NaN, whose group has no scale.
        "values": ("normal", "large", "tiny", "offset", "zeros", "halfway", "outliers"),
    },
    arguments=arguments,
    outputs=lambda case: {
        "codes": Output((case["rows"], case["k"]), _fp8.E4M3_NAME),
        "scales": Output((case["rows"], case["k"] // BLOCK), "float32"),
    },
    reference=reference,
    answer=answer,
    independent_axes=[{"x": 0, "codes": 0, "scales": 0}],
    flops=lambda case: 3 * case["rows"] * case["k"],
    suites={
        "smoke": [{}, {"rows": 3, "k": 384, "values": "halfway"}, {"rows": 5, "values": "zeros"}],
        "typical": [{"rows": 4096, "k": UP["k"]}],
        "models": [{"rows": rows, "k": at["k"]} for rows in (1, 128, 4096) for at in (UP, LATENT)],
        "edge": [{"rows": 1, "k": BLOCK}],
    },
    edge_sizes={"rows": [3, 1, 33], "k": [384, 128, 2176]},
    mutants=[
        codes_truncated,
        codes_through_float16,
        subnormal_codes_flushed,
        largest_code_taken_for_240,
        maximum_without_abs,
        scale_in_the_inputs_dtype,
        maximum_at_least_1e_minus_4,
        zero_group_divided_by_zero,
        row_stride_ignored,
    ],
    variants=[by_division, by_reciprocals],
    invalid=lambda case: _fp8.misfit("k", case["k"]),
)
