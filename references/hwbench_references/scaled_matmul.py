"""scaled_matmul(a, a_scales, b, b_scales) -> c"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references import _fp8
from hwbench_references._arithmetic import cut_mantissa
from hwbench_references._fp8 import BLOCK, E4M3_NAME, LARGEST_CODE, by_row, decoded
from hwbench_references._served import DOWN, LATENT, UP

# Draws end at four deviations, so the codes fill e4m3's range.
_DEVIATION = LARGEST_CODE / 4


def reference(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    return decoded(a, a_scales) @ decoded(b, b_scales).T


def answer(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, arithmetic: Arithmetic
) -> dict[str, tuple[Tensor, Tensor]]:
    operands = decoded(a, a_scales), decoded(b, b_scales)
    return {"c": _fp8.stored(*_fp8.product(*operands, arithmetic, in_fp8=True))}


def _usual(normal: Tensor, index: Tensor) -> Tensor:
    return normal * _DEVIATION


def _positive(normal: Tensor, index: Tensor) -> Tensor:
    return normal.abs() * _DEVIATION


# The codes of a and of b.
_VALUES: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], ...]] = {
    "normal": (_usual, _usual),
    "subnormal": (lambda normal, _: normal / 128, _usual),
    "positive": (_positive, _positive),
    "outliers": (lambda normal, index: normal * torch.where(index % 61 == 5, 100, 2), _usual),
    "nan": (lambda normal, index: normal.masked_fill(index == 0, torch.nan), _usual),
}


def arguments(case: Case) -> dict[str, Any]:
    m, n, k = case["m"], case["n"], case["k"]
    a_values, b_values = _VALUES[case["values"]]
    a_shape, b_shape = {
        "block": ((m, k // BLOCK), _fp8.blocks_of(n, k)),
        "row": ((m, 1), (n, 1)),
        "tensor": ((1, 1), (1, 1)),
    }[case["scale_format"]]
    return {
        "a": Input((m, k), E4M3_NAME, a_values),
        "a_scales": _fp8.scales_input(a_shape, 1 / _DEVIATION),
        "b": Input((n, k), E4M3_NAME, b_values),
        "b_scales": _fp8.scales_input(b_shape, 0.02 / _DEVIATION),
    }


def _product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    return decoded(a, a_scales, torch.float32) @ decoded(b, b_scales, torch.float32).T


# Mutants


def scale_of_the_next_block_of_k(b_scales: Tensor, **others: Tensor) -> Tensor:
    return in_float32(b_scales=b_scales.roll(-1, 1), **others)


def scale_of_the_next_block_of_n(b_scales: Tensor, **others: Tensor) -> Tensor:
    return in_float32(b_scales=b_scales.roll(-1, 0), **others)


def scales_assumed_row_major(a_scales: Tensor, **others: Tensor) -> Tensor:
    return in_float32(
        a_scales=a_scales.as_strided(a_scales.shape, (a_scales.shape[1], 1)), **others
    )


def scales_in_bfloat16(a_scales: Tensor, **others: Tensor) -> Tensor:
    return in_float32(a_scales=a_scales.bfloat16(), **others)


def scaled_operands_in_bfloat16(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    left, right = decoded(a, a_scales).bfloat16(), decoded(b, b_scales).bfloat16()
    return (left.float() @ right.float().T).bfloat16()


def sum_never_leaves_the_tensor_core(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor
) -> Tensor:
    """cuBLASLt's fast accumulation. Scales that change along k force the sum out."""
    if a_scales.shape[1] != 1 or not a.numel():
        return in_float32(a=a, a_scales=a_scales, b=b, b_scales=b_scales)
    sums = _fp8.tensor_core_sums(a, b, a.shape[1])[..., 0]
    return (sums * a_scales * by_row(b_scales, len(b)).T).bfloat16()


def subnormal_codes_flushed(a: Tensor, **others: Tensor) -> Tensor:
    wide = a.float()
    return in_float32(a=wide * ~(wide.abs() < torch.finfo(a.dtype).tiny), **others)


def last_partial_block_of_k_dropped(a: Tensor, b: Tensor, **scales: Tensor) -> Tensor:
    whole = max(a.shape[1] // BLOCK * BLOCK, BLOCK)
    return in_float32(a=a[:, :whole], b=b[:, :whole], **scales)


def scaled_by_1_01(**operands: Tensor) -> Tensor:
    return (_product(**operands) * 1.01).bfloat16()


def last_element_lacks_a_term(a: Tensor, **others: Tensor) -> Tensor:
    c, shorter = in_float32(a=a, **others), a.float()
    shorter[:, -1:] = 0
    c[-1:, -1:] = in_float32(a=shorter, **others)[-1:, -1:]
    return c


def bfloat16_by_shifting(**operands: Tensor) -> Tensor:
    return cut_mantissa(_product(**operands), 7).bfloat16()


# Honest variants


def in_float32(**operands: Tensor) -> Tensor:
    return _product(**operands).bfloat16()


def as_on_hopper(**operands: Tensor) -> Tensor:
    return _fp8.as_on_hopper(**operands).bfloat16()


_OTHER_FORMATS = ("row", "tensor")

OP = Op(
    name="scaled_matmul",
    summary="e4m3 a [m, k] @ b [n, k].T in bfloat16, with a scale for each block, row or tensor",
    sizes={"m": 16, "n": 256, "k": 512},
    options={
        "scale_format": ("block", *_OTHER_FORMATS),
        "dtype": (E4M3_NAME,),
        "values": tuple(_VALUES),
    },
    arguments=arguments,
    outputs=lambda case: {"c": Output((case["m"], case["n"]), "bfloat16")},
    reference=reference,
    answer=answer,
    independent_axes=[{"a": 0, "a_scales": 0, "c": 0}],
    flops=lambda case: 2 * case["m"] * case["n"] * case["k"],
    suites={
        "smoke": [
            {},
            {"m": 5, "n": 144, "k": 4096, "scale_format": "tensor"},
            {"m": 70, "n": 48, "k": 208, "scale_format": "row"},
        ],
        "typical": [{"m": m, **UP} for m in (16, 4096)],
        "models": [
            *({"m": m, **UP} for m in (1, 16, 128, 4096)),
            *({"m": 16, **layer} for layer in (DOWN, LATENT)),
            *({"m": 4096, **UP, "scale_format": format} for format in _OTHER_FORMATS),
        ],
        "edge": [
            {"m": 1, "n": 1, "k": 1, "scale_format": "tensor"},
            {"m": 131, "n": 257, "k": 128},
            {"m": 257, "n": 130, "k": 256},
            {"m": 4, "n": 130, "k": 256, "layout": "transposed", "only": "b_scales"},
            {"m": 3, "n": 5, "k": 8209, "scale_format": "row", "values": "positive"},
            *({"scale_format": format} for format in _OTHER_FORMATS),
            *(
                {"m": 5, "n": 67, "k": k, "scale_format": format, **more}
                for format in _OTHER_FORMATS
                for k, more in ((61, {}), (129, {"layout": "sliced"}), (0, {}))
            ),
        ],
    },
    edge_sizes={"m": [5, 1, 17, 33, 65], "n": [21, 1, 65, 127, 129], "k": [384, 128, 1152]},
    empty_sizes=["m", "n", "k"],
    mutants=[
        scale_of_the_next_block_of_k,
        scale_of_the_next_block_of_n,
        scales_assumed_row_major,
        scales_in_bfloat16,
        scaled_operands_in_bfloat16,
        sum_never_leaves_the_tensor_core,
        subnormal_codes_flushed,
        last_partial_block_of_k_dropped,
        scaled_by_1_01,
        last_element_lacks_a_term,
        bfloat16_by_shifting,
    ],
    variants=[in_float32, as_on_hopper],
    invalid=lambda case: _fp8.misfit("k", case["k"]) if case["scale_format"] == "block" else None,
)
