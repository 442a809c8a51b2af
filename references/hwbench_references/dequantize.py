"""dequantize(blocks, format) -> values"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Op, Output
from hwbench_references import _formats
from hwbench_references._formats import COMMON_FORMATS, FORMATS, RARE_FORMATS, decoded, factored

_SCALES = {
    "normal": None,
    "subnormal": _formats.SUBNORMAL_SCALES,
    "any": _formats.ANY_SCALES,
}


def reference(blocks: Tensor, format: str) -> Tensor:
    return decoded(blocks, format).double()


def answer(blocks: Tensor, format: str) -> dict[str, tuple[Tensor, Tensor]]:
    values = decoded(blocks, format)
    # A damaged file may hold a scale that is not finite, and devices differ on a NaN's bits.
    return {"values": (values, values.isnan())}


def arguments(case: Case) -> dict[str, Any]:
    format, scales = case["format"], _SCALES[case["values"]]
    blocks = _formats.weights_input(format, case["rows"], case["k"], scales)
    return {"blocks": blocks, "format": format}


# Mutants


def through_float16(blocks: Tensor, format: str) -> Tensor:
    return decoded(blocks, format).half().float()


def sign_of_zero_lost(blocks: Tensor, format: str) -> Tensor:
    return decoded(blocks, format) + 0.0


def subnormal_scales_flushed(blocks: Tensor, format: str) -> Tensor:
    own = factored(blocks, format)
    return replace(own, scales=own.scales * (own.scales.abs() >= 2**-14)).values()


def scales_assumed_positive(blocks: Tensor, format: str) -> Tensor:
    own = factored(blocks, format)
    return replace(own, scales=own.scales.abs()).values()


def minimums_rounded_to_float16(blocks: Tensor, format: str) -> Tensor:
    own = factored(blocks, format)
    minimums = None if own.minimums is None else own.minimums.half().float()
    return replace(own, minimums=minimums).values()


def e8m0_shifted_into_a_float(blocks: Tensor, format: str) -> Tensor:
    """The byte 0 then gives 0."""
    own = factored(blocks, format)
    return replace(own, scales=own.scales.masked_fill(own.scales == 2**-128, 0)).values()


def nibbles_interleaved(blocks: Tensor, format: str) -> Tensor:
    values = decoded(blocks, format)
    if format.startswith("IQ4"):
        return values.unflatten(1, (-1, 2, 16)).transpose(2, 3).flatten(1)
    return values


def row_stride_ignored(blocks: Tensor, format: str) -> Tensor:
    return decoded(blocks.as_strided(blocks.shape, (blocks.shape[1], 1)), format)


# Honest variants


def in_float32(blocks: Tensor, format: str) -> Tensor:
    return decoded(blocks, format)


def signs_applied_last(blocks: Tensor, format: str) -> Tensor:
    own = factored(blocks, format)
    sizes = (own.scales.double() * own.steps.abs()).float()
    signed = torch.where(own.steps.signbit(), -sizes, sizes)
    return replace(own, scales=torch.ones_like(own.scales), steps=signed).values()


OP = Op(
    name="dequantize",
    summary="ggml blocks [rows, k] as float32, bit for bit",
    sizes={"rows": 67, "k": 2560},
    options={"format": tuple(FORMATS), "dtype": ("float32",), "values": tuple(_SCALES)},
    arguments=arguments,
    outputs=lambda case: {"values": Output((case["rows"], case["k"]), "float32")},
    reference=reference,
    answer=answer,
    independent_axes=[{"blocks": 0, "values": 0}],
    flops=lambda case: case["rows"] * case["k"],
    suites={
        "smoke": [{"format": format, "rows": 5, "k": 1024} for format in FORMATS],
        "models": [{"format": format, "rows": 8192, "k": 2560} for format in ("Q4_K", "IQ2_XXS")],
        "sweep": [{"format": format, "rows": 8192, "k": 2560} for format in FORMATS],
        "edge": [
            *(
                {"format": name, "rows": rows, "k": k, **more}
                for name, format in RARE_FORMATS.items()
                for rows, k, more in (
                    (1, format.block_values, {}),
                    # Enough blocks to reach every entry of the largest codebook.
                    (67, 2560, {"values": "any"}),
                    (9, 9 * format.block_values, {"values": "subnormal", "layout": "misaligned"}),
                )
            ),
            # Enough blocks for each kind of scale, in rows that end at awkward addresses.
            *(
                {"format": name, "rows": rows, "k": k, "values": "any", "layout": "misaligned"}
                for name, format in COMMON_FORMATS.items()
                for rows in [67 if name in ("IQ1_S", "MXFP4") else 11]
                for k in [2560 + format.block_values]
            ),
        ],
    },
    edge_sizes={"rows": [7, 1, 33, 257], "k": [768, 256, 8448]},
    long_shapes={"rows": {"rows": 65537, "k": 32, "format": "IQ4_NL"}},
    mutants=[
        through_float16,
        sign_of_zero_lost,
        subnormal_scales_flushed,
        scales_assumed_positive,
        minimums_rounded_to_float16,
        e8m0_shifted_into_a_float,
        nibbles_interleaved,
        row_stride_ignored,
    ],
    variants=[in_float32, signs_applied_last],
    from_gguf=_formats.stored_matrix,
    invalid=lambda case: _formats.misfit("k", case["k"], case["format"]),
)
