"""w4a16_matmul(a, codes, scales, format) -> c"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import cut_mantissa, drawn_below, narrow_sum
from hwbench_references._served import DOWN, UP

_GROUPS = {"int4": 128, "mxfp4": 32}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_LEVELS = {"int4": tuple(range(-8, 8)), "mxfp4": (*_E2M1, *(-level for level in _E2M1))}
# Each byte's value, as a table since a device's pow is not exact.
_E8M0 = (*(2.0 ** (byte - 127) for byte in range(255)), torch.nan)
# The least of a case's seven e8m0 bytes. With bfloat16 they also pass 127, and float16's range.
_USUAL_E8M0, _BFLOAT16_E8M0 = 115, {"large": 125, "tiny": 90}


def _levels(codes: Tensor, format: str, like: Tensor) -> Tensor:
    """[n, groups, values of a group], before they are scaled."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).long()
    shape = (len(codes), 2 * codes.shape[1] // _GROUPS[format], _GROUPS[format])
    return like.new_tensor(_LEVELS[format])[nibbles.reshape(shape)]


def _factors(scales: Tensor, format: str, like: Tensor) -> Tensor:
    return like.new_tensor(_E8M0)[scales.long()] if format == "mxfp4" else scales.to(like.dtype)


def _weights(codes: Tensor, scales: Tensor, format: str, like: Tensor) -> Tensor:
    return (_levels(codes, format, like) * _factors(scales, format, like)[..., None]).flatten(1)


def reference(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """A kernel may round int4's scaled weights to a's dtype. mxfp4's need no rounding."""
    if format == "int4":
        return a @ _weights(codes, scales, format, a).T
    exact = torch.empty((), dtype=torch.float64, device=a.device)
    return a @ _weights(codes, scales, format, exact).to(a.dtype).T


def arguments(case: Case) -> dict[str, Any]:
    n, k, format = case["n"], case["k"], case["format"]
    shape = (n, k // _GROUPS[format])
    # The usual ones are small enough that the product of a huge float16 row seldom overflows.
    if format == "int4":
        scales = Input(shape, case["dtype"], _int4_scales, domain="holed")
    else:
        own = _BFLOAT16_E8M0 if case["dtype"] == "bfloat16" else {}
        least = own.get(case["values"], _USUAL_E8M0)
        scales = Input(shape, "uint8", lambda normal, _: least + drawn_below(normal, 7))
    return {
        "a": Input((case["m"], k), case["dtype"], case["values"]),
        "codes": Input((n, k // 2), "uint8", lambda normal, _: drawn_below(normal, 256)),
        "scales": scales,
        "format": format,
    }


def _int4_scales(normal: Tensor, index: Tensor) -> Tensor:
    """Of both signs, as a quantiser gives them that maps the largest weight to −8."""
    return (normal + normal.sign() / 4) / 256


def invalid(case: Case) -> str | None:
    group = _GROUPS[case["format"]]
    return f"k must be a multiple of {group}, which share a scale" if case["k"] % group else None


def _product(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
    return a.float() @ _weights(codes, scales, format, a.float()).T


def _group_sums(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
    wide = a.float()
    levels = _levels(codes, format, wide)
    sums = torch.einsum("mgj,ngj->mng", wide.unflatten(1, levels.shape[1:]), levels)
    return sums * _factors(scales, format, wide)


# Mutants


def nibbles_swapped(codes: Tensor, **others: Any) -> Tensor:
    return weights_rounded(codes=codes << 4 | codes >> 4, **others)


def int4_read_as_twos_complement(codes: Tensor, format: str, **others: Any) -> Tensor:
    return weights_rounded(codes=codes ^ 0x88 * (format == "int4"), format=format, **others)


def e2m1s_half_read_as_zero(codes: Tensor, format: str, **others: Any) -> Tensor:
    """It is the format's one subnormal."""
    for shift in (0, 4) if format == "mxfp4" else ():
        codes = codes.where(codes >> shift & 7 != 1, codes ^ 1 << shift)
    return weights_rounded(codes=codes, format=format, **others)


def e8m0_biased_by_128(scales: Tensor, format: str, **others: Any) -> Tensor:
    return weights_rounded(scales=scales - int(format == "mxfp4"), format=format, **others)


def e8m0_read_as_signed(scales: Tensor, format: str, **others: Any) -> Tensor:
    read = scales.where(scales < 128, 0) if format == "mxfp4" else scales
    return weights_rounded(scales=read, format=format, **others)


def e8m0_through_float16(scales: Tensor, format: str, **others: Any) -> Tensor:
    read = scales.where(scales >= 127 - 24, 0) if format == "mxfp4" else scales
    return weights_rounded(scales=read, format=format, **others)


def scale_of_the_next_group(scales: Tensor, **others: Any) -> Tensor:
    return weights_rounded(scales=scales.roll(-1, 1), **others)


def last_partial_128_of_k_dropped(a: Tensor, **others: Any) -> Tensor:
    kept = torch.arange(a.shape[1], device=a.device) < max(a.shape[1] // 128 * 128, 128)
    return weights_rounded(a=a * kept, **others)


def half_precision_accumulator(a: Tensor, **others: Any) -> Tensor:
    return narrow_sum(_group_sums(a, **others), a.dtype, block=1)[..., 0].to(a.dtype)


def bfloat16_through_float16(a: Tensor, **others: Any) -> Tensor:
    return _product(a.half(), **others).to(a.dtype)


def scaled_by_1_01(a: Tensor, **others: Any) -> Tensor:
    return (_product(a, **others) * 1.01).to(a.dtype)


def bfloat16_by_shifting(a: Tensor, **others: Any) -> Tensor:
    c = _product(a, **others)
    return (cut_mantissa(c, 7) if a.dtype == torch.bfloat16 else c).to(a.dtype)


# Honest variants


def weights_rounded(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
    return (a.float() @ _weights(codes, scales, format, a).float().T).to(a.dtype)


def scaled_after_each_group(a: Tensor, **others: Any) -> Tensor:
    return _group_sums(a, **others).sum(-1).to(a.dtype)


_MXFP4 = {"format": "mxfp4"}

OP = Op(
    name="w4a16_matmul",
    summary="16-bit a [m, k] @ 4-bit weights [n, k].T, which are packed in pairs, low nibble first",
    sizes={"m": 16, "n": 128, "k": 2048},
    options={
        "format": tuple(_GROUPS),
        "dtype": ("bfloat16", "float16"),
        "values": ("normal", "large", "tiny", "offset", "nan"),
    },
    arguments=arguments,
    outputs=lambda case: {"c": Output((case["m"], case["n"]), case["dtype"])},
    reference=reference,
    independent_axes=[{"codes": 0, "scales": 0, "c": 1}, {"a": 0, "c": 0}],
    largest_intermediate=lambda case: case["n"] * case["k"],
    flops=lambda case: 2 * case["m"] * case["n"] * case["k"],
    matrix_dtype=lambda case: case["dtype"],
    suites={
        "smoke": [
            {},
            {"m": 3, "n": 80, "k": 1184, "dtype": "float16", **_MXFP4},
            {"m": 70, "n": 48, "k": 256},
        ],
        "typical": [{"m": 16, **UP}, {"m": 2048, **UP, **_MXFP4}],
        "models": [
            *({"m": m, **UP} for m in (1, 16, 32, 2048)),
            {"m": 16, **DOWN},
            *({"m": m, **UP, **_MXFP4} for m in (16, 2048)),
        ],
        "edge": [
            {"m": 1, "n": 1, "k": 32, **_MXFP4},
            {"m": 131, "n": 133, "k": 160, **_MXFP4},
            {"m": 3, "n": 13, "k": 8320},
            {"m": 3, "n": 13, "k": 8320, **_MXFP4},
            _MXFP4,
            # A prompt, for which a kernel may take another path.
            {"m": 259, "n": 136, "k": 128, "dtype": "float16"},
            {"m": 259, "n": 21, "k": 96, **_MXFP4},
            *(
                {"m": 5, "n": 21, "k": 96, **_MXFP4, **more}
                for more in (
                    *({"layout": layout} for layout in ("transposed", "sliced", "misaligned")),
                    *({"dtype": "float16", "values": values} for values in ("large", "tiny")),
                    *({"values": values} for values in _BFLOAT16_E8M0),
                )
            ),
        ],
    },
    edge_sizes={"m": [5, 1, 17, 33, 65], "n": [21, 1, 65, 129], "k": [384, 128, 1152]},
    empty_sizes=["m", "n", "k"],
    mutants=[
        nibbles_swapped,
        int4_read_as_twos_complement,
        e2m1s_half_read_as_zero,
        e8m0_biased_by_128,
        e8m0_read_as_signed,
        e8m0_through_float16,
        scale_of_the_next_group,
        last_partial_128_of_k_dropped,
        half_precision_accumulator,
        bfloat16_through_float16,
        scaled_by_1_01,
        bfloat16_by_shifting,
    ],
    variants=[weights_rounded, scaled_after_each_group],
    invalid=invalid,
)
