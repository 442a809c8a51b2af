"""quant_matvec(weights, x, format) -> y"""

import math
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Op, Output
from hwbench_references import _formats, _q8_1
from hwbench_references._arithmetic import FLUSHED
from hwbench_references._formats import FORMATS, decoded, factored

_DEVIATIONS = 4
_GGML_DISTANCE = 4e-5
# Sub-block scales are eighths, so cutting a product with one to an integer loses at most this.
_MOST_CUT = 7 / 8


def reference(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _q8_1.dequantised(x).double() @ decoded(weights, format).double().T


class Product:
    """A matrix, decoded once, that gives products and how far an honest kernel's may be off."""

    def __init__(self, weights: Tensor, format: str) -> None:
        scales, steps = factored(weights, format)
        self.values = (scales * steps).flatten(1).double().T
        self._scales = scales[..., 0].abs().double().T if FORMATS[format].truncated else None

    def __call__(self, d: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        x = (d.double() * codes).flatten(1)
        y = x @ self.values
        size = y.abs() + (x.square() @ self.values.square()).sqrt()
        # A float32 sum in any order, as for every other op, and four roundings of each term.
        roundings = _DEVIATIONS * math.sqrt(x.shape[1]) + 4
        summing = size * roundings * _q8_1.FLOAT32_STEP / 2
        cutting = size * _GGML_DISTANCE
        if self._scales is not None:
            # Each sub-block may lose part of a unit, which is the product of the two scales.
            units = d[..., 0].abs().double() * _MOST_CUT
            wandering = _DEVIATIONS * (units.square() @ self._scales.square()).sqrt()
            cutting = cutting.maximum(wandering.minimum(units @ self._scales))
        return y, summing + cutting + FLUSHED


def answer(weights: Tensor, x: Tensor, format: str) -> dict[str, tuple[Tensor, Tensor]]:
    d, _, codes = _q8_1.unpacked(x)
    return {"y": Product(weights, format)(d, codes)}


def arguments(case: Case) -> dict[str, Any]:
    format, k, subnormal = case["format"], case["k"], case["values"] == "subnormal"
    scales = _formats.SUBNORMAL_SCALES if subnormal else _formats.USUAL_SCALES
    return {
        "weights": _formats.weights_input(format, case["rows"], k, scales),
        "x": _q8_1.activations_input(case["cols"], k, "normal" if subnormal else case["values"]),
        "format": format,
    }


def _sub_blocks(weights: Tensor, x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Both [cols, rows, k/32]: the product of the scales, and the sum that it multiplies."""
    (scales, steps), (d, _, codes) = factored(weights, format), _q8_1.unpacked(x)
    sums = torch.einsum("cbj,rbj->crb", codes.double(), steps.double())
    return d[:, None, :, 0] * scales[..., 0], sums


# Mutants


def weights_rounded_to_float16(weights: Tensor, x: Tensor, format: str) -> Tensor:
    return _q8_1.dequantised(x) @ decoded(weights, format).half().float().T


def sub_block_results_rounded_to_11_bits(weights: Tensor, x: Tensor, format: str) -> Tensor:
    scales, sums = _sub_blocks(weights, x, format)
    return (scales * (sums / 1024).half() * 1024).sum(-1)


def subnormal_scales_flushed(weights: Tensor, x: Tensor, format: str) -> Tensor:
    scales, steps = factored(weights, format)
    return _q8_1.dequantised(x) @ (scales * (scales.abs() >= 2**-14) * steps).flatten(1).T


def eighths_cut_in_every_format(weights: Tensor, x: Tensor, format: str) -> Tensor:
    scales, sums = _sub_blocks(weights, x, format)
    return (scales * sums.trunc().float()).sum(-1)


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


def truncated_as_in_ggml(weights: Tensor, x: Tensor, format: str) -> Tensor:
    scales, sums = _sub_blocks(weights, x, format)
    return (scales * (sums.trunc() if FORMATS[format].truncated else sums).float()).sum(-1)


_COLS = (*range(1, 9), 11)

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
            {"format": format, "rows": 5, "k": 1024, "cols": cols}
            for format, cols in zip(FORMATS, _COLS, strict=True)
        ],
        "models": [
            *(
                {"format": format, "rows": rows, "k": k, "cols": cols}
                for rows, k in ((67, 2560), (5, 1024), (8192, 2560))
                for format in FORMATS
                for cols in _COLS
            ),
            *(
                {"format": format, "rows": 28672, "k": 8192, "cols": cols}
                for format in FORMATS
                for cols in (1, 8)
            ),
        ],
        "edge": [
            *({"format": format, "rows": 67, "k": 2560, "cols": 11} for format in FORMATS),
            *(
                {"format": name, "rows": rows, "k": blocks * format.block_values, **more}
                for name, format in FORMATS.items()
                for rows, blocks, more in (
                    (1, 1, {"cols": 1}),
                    (33, 1, {"cols": 8}),
                    (9, 9, {"cols": 2, "values": "subnormal"}),
                    (3, 3, {"cols": 1, "layout": "misaligned"}),
                )
            ),
        ],
    },
    edge_sizes={
        "rows": [7, 1, 31, 33, 257],
        "k": [768, 256, 2304, 8448],
        "cols": [3, 1, 2, 4, 5, 6, 7, 8, 9, 17, 33],
    },
    mutants=[
        weights_rounded_to_float16,
        sub_block_results_rounded_to_11_bits,
        subnormal_scales_flushed,
        eighths_cut_in_every_format,
        last_partial_256_of_k_dropped,
        columns_past_8_skipped,
        row_stride_ignored,
    ],
    variants=[decoded_first, truncated_as_in_ggml],
    from_gguf=_formats.stored_matrix,
    invalid=lambda case: _formats.misfit("k", case["k"], case["format"]),
)
