"""add_rms_norm(x, residual, weight, eps)

In place: residual += x, and then x = rms_norm(residual, weight, eps).
"""

from typing import Any

from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references import rms_norm
from hwbench_references._models import DECODING_TOKENS, QWEN3_8B

# Of Qwen3-30B-A3B, of Qwen3-8B and Llama-3-8B, and of DeepSeek-V3.
_WIDTHS = (2048, QWEN3_8B.dim, 7168)
_CHANGED = ("x", "residual")


def reference(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = residual + x
    return rms_norm.reference(total, weight, eps), total


def arguments(case: Case) -> dict[str, Any]:
    x, weight, eps = rms_norm.arguments(case).values()
    return {"x": x, "residual": Input(x.shape, x.dtype, x.values), "weight": weight, "eps": eps}


def _store(x: Tensor, residual: Tensor, normed: Tensor, total: Tensor) -> None:
    residual.copy_(total)
    x.copy_(normed)


# Mutants


def residual_not_written(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    x.copy_(reference(x.float(), residual, weight, eps)[0])


def normed_before_the_sum(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _store(x, residual, rms_norm.reference(x.float(), weight, eps), residual + x)


def second_pass_adds_again(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """A long row is read twice, and the first pass has already stored the sum."""
    total = residual.add_(x).float()
    scale = (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    x.copy_((total + x if x.shape[1] > 8192 else total) * scale * weight)


def squares_in_the_storage_dtype(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    x.copy_(rms_norm.squares_in_the_storage_dtype(residual.add_(x), weight, eps))


def mean_over_the_padded_width(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    x.copy_(rms_norm.mean_over_the_padded_width(residual.add_(x), weight, eps))


def eps_hard_coded(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    rounded_once(x, residual, weight, 1e-6)


def writes_to_a_dense_copy(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    rounded_once(x, residual.contiguous(), weight, eps)


# Honest variants


def rounded_once(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _store(x, residual, *reference(x.float(), residual, weight, eps))


def normed_from_the_stored_sum(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    x.copy_(rms_norm.rounded_before_the_weight(residual.add_(x), weight, eps))


OP = Op(
    name="add_rms_norm",
    summary="In place, for x and residual [rows, cols]: residual += x, and then "
    "x = rms_norm(residual, weight, eps)",
    sizes={"rows": 16, "cols": 4096},
    options={"eps": 1e-6, "values": ("normal", "large", "tiny", "constant", "nan")},
    arguments=arguments,
    outputs=lambda case: dict.fromkeys(
        _CHANGED, Output((case["rows"], case["cols"]), case["dtype"])
    ),
    reference=reference,
    independent_axes=[dict.fromkeys(_CHANGED, 0)],
    flops=lambda case: 5 * case["rows"] * case["cols"],
    suites={
        "smoke": [
            {},
            {"rows": 5, "cols": 2048, "dtype": "bfloat16"},
            {"rows": 5, "cols": 257, "dtype": "float32"},
        ],
        "typical": [{"rows": 8192, "cols": 4096, "dtype": "bfloat16"}],
        "models": [
            {"rows": rows, "cols": cols, "dtype": "bfloat16"}
            for cols in _WIDTHS
            for rows in (DECODING_TOKENS, 8192)
        ],
        "edge": [
            {"rows": 2, "cols": 7168, "dtype": "bfloat16"},
            {"rows": 2, "cols": 16411, "dtype": "bfloat16", "layout": "sliced"},
            {"rows": 3, "cols": 251, "values": "tiny", "dtype": "float32", "eps": 3e-5},
            {"rows": 4, "cols": 256, "eps": 0.25},
        ],
    },
    edge_sizes={"rows": [3, 1, 33], "cols": [251, 1, 33, 1023, 2049]},
    long_shapes={"rows": {"rows": 65537}, "cols": {"cols": 65537}},
    mutants=[
        residual_not_written,
        normed_before_the_sum,
        second_pass_adds_again,
        squares_in_the_storage_dtype,
        mean_over_the_padded_width,
        eps_hard_coded,
        writes_to_a_dense_copy,
    ],
    variants=[rounded_once, normed_from_the_stored_sum],
)
