"""quant_matvec(weights, x, format) -> y"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Op, Output
from hwbench_references import _formats, _q8_1
from hwbench_references._formats import COMMON_FORMATS, FORMATS, RARE_FORMATS, decoded, factored
from hwbench_references._product import Activations, Answer, DecodedMatrix, nearest


def reference(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _q8_1.dequantised(x).double() @ decoded(weights, format).double().T


def answer(
    weights: Tensor, x: Tensor, format: str, y: Tensor | None, arithmetic: Arithmetic
) -> dict[str, Answer]:
    return {"y": nearest(DecodedMatrix(weights, format, arithmetic).answers(Activations.of(x)), y)}


def arguments(case: Case) -> dict[str, Any]:
    format, k, subnormal = case["format"], case["k"], case["values"] == "subnormal"
    scales = _formats.SUBNORMAL_SCALES if subnormal else None
    return {
        "weights": _formats.weights_input(format, case["rows"], k, scales),
        "x": _q8_1.activations_input(case["cols"], k, "normal" if subnormal else case["values"]),
        "format": format,
    }


def _by_sub_blocks(
    weights: Tensor, x: Tensor, format: str, kept: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each 32 values give a sum in units of the two scales, of which `kept` is used."""
    own, (d, _, codes) = factored(weights, format), _q8_1.unpacked(x)
    sums = torch.einsum("cbj,rbj->crb", codes.double(), own.steps.double())
    y = (d[:, None, :, 0] * own.scales[..., 0] * kept(sums).float()).sum(-1)
    if own.minimums is None:
        return y
    shares = (d * codes).unflatten(2, (own.minimums.shape[2], -1)).sum(-1)
    return y + shares.flatten(1) @ own.minimums.flatten(1).T


def _moved_by_sums(weights: Tensor, x: Tensor, format: str, s: Tensor) -> Tensor | float:
    """What changes when the offsets are multiplied by s, and not by the decoded x."""
    if not FORMATS[format].uses_sums:
        return 0.0
    offsets, (d, _, codes) = factored(weights, format).offsets, _q8_1.unpacked(x)
    assert offsets is not None
    return (s - d * codes.sum(-1, keepdim=True))[..., 0] @ offsets[..., 0].T


# Mutants


def weights_rounded_to_float16(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _q8_1.dequantised(x) @ decoded(weights, format).half().float().T


def sub_block_results_rounded_to_11_bits(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _by_sub_blocks(weights, x, format, lambda sums: (sums / 1024).half().float() * 1024)


def subnormal_scales_flushed(weights: Tensor, x: Tensor, format: str) -> Tensor:
    own = factored(weights, format)
    flushed = replace(own, scales=own.scales * (own.scales.abs() >= 2**-14))
    return _q8_1.dequantised(x) @ flushed.values().T


def eighths_cut_in_every_format(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _by_sub_blocks(weights, x, format, torch.trunc)


def sums_through_bfloat16(weights: Tensor, x: Tensor, format: str) -> Tensor:
    s = _q8_1.unpacked(x)[1].bfloat16().float()
    return decoded_first(weights, x, format) + _moved_by_sums(weights, x, format, s)


def one_minimum_for_32_values(weights: Tensor, x: Tensor, format: str) -> Tensor:
    own = factored(weights, format)
    first = None if own.minimums is None else own.minimums[..., :1]
    return _q8_1.dequantised(x) @ replace(own, minimums=first).values().T


def last_partial_256_of_k_dropped(weights: Tensor, x: Tensor, format: str) -> Tensor:
    values = decoded(weights, format)
    whole = max(values.shape[1] // 256 * 256, 256)
    return _q8_1.dequantised(x)[:, :whole] @ values[:, :whole].T


def columns_past_8_skipped(weights: Tensor, x: Tensor, format: str) -> Tensor:
    y = torch.empty((len(x), len(weights)), device=x.device)
    y[:8] = decoded_first(weights, x[:8], format)
    return y


def row_stride_ignored(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return decoded_first(weights.as_strided(weights.shape, (weights.shape[1], 1)), x, format)


# Honest variants


def decoded_first(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _q8_1.dequantised(x) @ decoded(weights, format).T


def as_in_ggml(weights: Tensor, x: Tensor, format: str) -> Tensor:
    y = _by_sub_blocks(
        weights, x, format, torch.trunc if FORMATS[format].truncated else torch.clone
    )
    return y + _moved_by_sums(weights, x, format, _q8_1.unpacked(x)[1])


_COLS = (*range(1, 9), 11)
_MIDDLE, _LARGE = {"rows": 12288, "k": 4096}, {"rows": 28672, "k": 8192}

OP = Op(
    name="quant_matvec",
    summary="ggml blocks [rows, k] times cols rows of q8_1 blocks, as float32 [cols, rows]",
    sizes={"rows": 67, "k": 2560, "cols": 1},
    options={"format": tuple(FORMATS), "dtype": ("float32",)},
    extra_values=["zeros", "subnormal"],
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["cols"], case["rows"]), "float32")},
    reference=reference,
    answer=answer,
    independent_axes=[{"weights": 0, "y": 1}],
    flops=lambda case: 2 * case["rows"] * case["k"] * case["cols"],
    suites={
        "smoke": [
            *(
                {"format": format, "rows": 5, "k": 1024, "cols": cols}
                for format, cols in zip(RARE_FORMATS, _COLS, strict=True)
            ),
            *(
                {"format": format, "rows": 5, "k": 1024, "cols": cols}
                for format, cols in (("Q4_K", 1), ("Q6_K", 8), ("Q8_0", 3))
            ),
        ],
        # One token in the formats that most models use, and in one with a codebook. Then a large
        # model, a batch and a prompt.
        "typical": [
            *({"format": format, **_MIDDLE} for format in ("Q4_K", "Q8_0", "IQ4_XS")),
            {"format": "Q6_K", **_LARGE, "cols": 8},
            {"format": "Q4_K", **_MIDDLE, "cols": 128},
        ],
        "models": [
            *(
                {"format": format, **_MIDDLE}
                for format in ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "MXFP4", "IQ4_XS", "IQ2_XXS")
            ),
            {"format": "Q4_K", **_LARGE},
            {"format": "Q6_K", **_LARGE, "cols": 8},
            {"format": "Q4_K", **_MIDDLE, "cols": 128},
        ],
        "sweep": [
            *(
                {"format": format, "rows": rows, "k": k, "cols": cols}
                for rows, k in ((67, 2560), (5, 1024), (8192, 2560))
                for format in FORMATS
                for cols in _COLS
            ),
            *({"format": format, **_LARGE, "cols": cols} for format in FORMATS for cols in (1, 8)),
            *({"format": format, **_MIDDLE, "cols": n} for format in FORMATS for n in (1, 32, 512)),
        ],
        "edge": [
            *({"format": format, "rows": 67, "k": 2560, "cols": 11} for format in RARE_FORMATS),
            {"format": "IQ4_NL", "rows": 131, "k": 544, "cols": 70, "layout": "misaligned"},
            *(
                {"format": name, "rows": rows, "k": blocks * format.block_values, **more}
                for name, format in RARE_FORMATS.items()
                for rows, blocks, more in (
                    (1, 1, {"cols": 1}),
                    (33, 1, {"cols": 8}),
                    (9, 9, {"cols": 2, "values": "subnormal"}),
                    (3, 3, {"cols": 1, "layout": "misaligned"}),
                )
            ),
            *(
                {"format": name, "rows": rows, "k": k + format.block_values, **more}
                for name, format in COMMON_FORMATS.items()
                for rows, k, more in (
                    (19, 512, {"cols": 11}),
                    (35, 256, {"cols": 27}),
                    (3, 1024, {"cols": 1, "values": "subnormal", "layout": "misaligned"}),
                )
            ),
        ],
    },
    edge_sizes={
        "rows": [7, 1, 31, 33, 257],
        "k": [768, 256, 2304, 8448],
        "cols": [3, 1, 2, 4, 5, 6, 7, 8, 9, 17, 33],
    },
    long_shapes={"rows": {"rows": 65537, "k": 32, "format": "IQ4_NL"}},
    mutants=[
        weights_rounded_to_float16,
        sub_block_results_rounded_to_11_bits,
        subnormal_scales_flushed,
        eighths_cut_in_every_format,
        sums_through_bfloat16,
        one_minimum_for_32_values,
        last_partial_256_of_k_dropped,
        columns_past_8_skipped,
        row_stride_ignored,
    ],
    variants=[decoded_first, as_in_ggml],
    from_gguf=_formats.stored_matrix,
    invalid=lambda case: _formats.misfit("k", case["k"], case["format"]),
)
