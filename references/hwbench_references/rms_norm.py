"""rms_norm(x, weight, eps) -> y"""

import math
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import (
    cut_mantissa,
    narrow_sum,
    padded,
    running_sum,
    with_backward,
)
from hwbench_references._models import MODELS, QWEN3_8B, STEPS, TRAINING, TRAINING_TOKENS


def rms(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms(x, eps) * weight


def arguments(case: Case) -> dict[str, Any]:
    return {
        "x": Input((case["rows"], case["cols"]), case["dtype"], case["values"]),
        "weight": Input((case["cols"],), case["dtype"]),
        "eps": case["eps"],
    }


def recorded(
    input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> dict[str, Any]:
    cols = math.prod(normalized_shape)
    return {"rows": input.numel() // cols, "cols": cols, **({} if eps is None else {"eps": eps})}


def recorded_module(module: torch.nn.Module, y: Tensor) -> dict[str, Any]:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    return recorded(y, y.shape[-1:], eps=eps)


def _finish(x: Tensor, mean_square: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x.float() * (mean_square + eps).rsqrt() * weight).to(x.dtype)


# Mutants


def eps_outside_the_root(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    root = x.float().square().mean(-1, keepdim=True).sqrt()
    return (x / (root + eps) * weight).to(x.dtype)


def eps_hard_coded(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return reference(x.float(), weight, 1e-6).to(x.dtype)


def mean_over_the_padded_width(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _finish(x, padded(x.float(), 32).square().mean(-1, keepdim=True), weight, eps)


def squares_in_the_storage_dtype(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _finish(x, x.square().float().mean(-1, keepdim=True), weight, eps)


def half_precision_accumulator(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _finish(x, narrow_sum(x.float().square() / x.shape[1], x.dtype), weight, eps)


def bfloat16_by_shifting(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = reference(x.float(), weight, eps)
    return (cut_mantissa(y, 7) if x.dtype == torch.bfloat16 else y).to(x.dtype)


def row_stride_ignored(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return reference(x.as_strided(x.shape, (x.shape[1], 1)).float(), weight, eps).to(x.dtype)


def backward_treats_the_norm_as_constant(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _finish(x, x.detach().float().square().mean(-1, keepdim=True), weight, eps)


def weight_gradient_summed_in_half_precision(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # Autograd adds up the pieces' gradients in the weight's own dtype.
    return torch.cat([rounded_once(piece, weight, eps) for piece in x.split(4)])


def rescaled_by_the_rows_maximum(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    highest = wide.detach().abs().amax(-1, keepdim=True)
    return _finish(x, (wide / highest).square().mean(-1, keepdim=True) * highest**2, weight, eps)


def grid_cut_at_65535_rows(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.cat([rounded_once(x[:65535], weight, eps), x[65535:]])


_WORKSPACE: dict[str, Tensor] = {}


def calls_share_a_workspace(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _WORKSPACE["scales"] = (x.detach().float().square().mean(-1, keepdim=True) + eps).rsqrt()

    def backward(dy: Tensor) -> list[Tensor]:
        scales = _WORKSPACE["scales"]
        normed, weighted = x * scales, dy.float() * weight
        dx = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * scales
        return [dx, (dy * normed).sum(0)]

    return with_backward(rounded_once(x, weight, eps), backward, x, weight)


# Honest variants


def rounded_once(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return reference(x.double(), weight.double(), eps).to(x.dtype)


def rounded_before_the_weight(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms(x.float(), eps).to(x.dtype) * weight


def running_total_and_division(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * weight / (running_sum(wide * wide) / x.shape[1] + eps).sqrt()).to(x.dtype)


OP = Op(
    name="rms_norm",
    summary="x / sqrt(mean(x²) + eps) · weight, over the last axis of x [rows, cols]",
    sizes={"rows": 32, "cols": 4096},
    options={"eps": 1e-6},
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["rows"], case["cols"]), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[{"x": 0, "y": 0}],
    flops=lambda case: (12 if case["grad"] else 4) * case["rows"] * case["cols"],
    suites={
        "smoke": [
            {},
            {"rows": 8, "cols": 1000, "dtype": "bfloat16"},
            {"rows": 5, "cols": 257, "dtype": "float32"},
        ],
        "typical": [{"rows": TRAINING_TOKENS, "cols": QWEN3_8B.dim, **TRAINING}],
        "models": [
            *({"rows": rows, "cols": m.dim, **step} for m in MODELS for rows, step in STEPS),
            {"rows": TRAINING_TOKENS * QWEN3_8B.heads, "cols": QWEN3_8B.head_dim, **TRAINING},
            {"rows": 8192, "cols": 4096, "dtype": "bfloat16"},
        ],
        "edge": [
            {"rows": 2, "cols": 65537, "dtype": "float16"},
            {"rows": 2, "cols": 65537, "dtype": "bfloat16"},
            {"rows": 2, "cols": 65537, "dtype": "float32"},
            {"rows": 2, "cols": 16411, "dtype": "float32", "values": "constant"},
            {"rows": 521, "cols": 5, "dtype": "bfloat16"},
            {"rows": 3, "cols": 17, "values": "offset"},
            {"values": "tiny", "dtype": "float32", "eps": 3e-5},
            {"eps": 0.25},
            {"eps": 0.25, "grad": True},
            {"rows": 1031, "cols": 33, "dtype": "bfloat16", "grad": True},
            {"rows": 1024, "cols": 128, "dtype": "float16", "grad": True},
            {"rows": 2, "cols": 16411, "dtype": "float32", "grad": True},
        ],
    },
    edge_sizes={
        "rows": [7, 1, 31, 33, 129],
        "cols": [251, 1, 2, 31, 33, 127, 129, 1023, 1025, 4095, 4097, 8191, 8193],
    },
    mutants=[
        eps_outside_the_root,
        eps_hard_coded,
        mean_over_the_padded_width,
        squares_in_the_storage_dtype,
        half_precision_accumulator,
        bfloat16_by_shifting,
        row_stride_ignored,
        backward_treats_the_norm_as_constant,
        weight_gradient_summed_in_half_precision,
        rescaled_by_the_rows_maximum,
        grid_cut_at_65535_rows,
        calls_share_a_workspace,
    ],
    variants=[rounded_once, rounded_before_the_weight, running_total_and_division],
    recorded_from={
        torch.rms_norm: recorded,
        torch.nn.functional.rms_norm: recorded,
        "RMSNorm": recorded_module,
    },
)
