"""layer_norm(x, weight, bias, eps) -> y"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    y = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return y if bias is None else y + bias


def arguments(case: Case) -> dict[str, Any]:
    vector = Input((case["cols"],), case["dtype"])
    return {
        "x": Input((case["rows"], case["cols"]), case["dtype"], case["values"]),
        "weight": vector,
        "bias": vector if case["bias"] else None,
        "eps": case["eps"],
    }


def recorded(
    input: Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> dict[str, Any]:
    cols = input.shape[-len(shape) :].numel()
    return {"rows": input.numel() // cols, "cols": cols, "bias": bias is not None, "eps": eps}


def _with(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool = True, fewer: int = 0
) -> Tensor:
    wide = x.float() - (x.float().mean(-1, keepdim=True) if centre else 0)
    variance = wide.square().sum(-1, keepdim=True) / (x.shape[1] - fewer)
    return (wide / (variance + eps).sqrt() * weight + (0 if bias is None else bias)).to(x.dtype)


# Mutants


def mean_not_subtracted(**given: Any) -> Tensor:
    return _with(**given, centre=False)


def sample_variance(**given: Any) -> Tensor:
    return _with(**given, fewer=1)


def bias_dropped(bias: Tensor | None, **given: Any) -> Tensor:
    return _with(**given, bias=None)


def eps_hard_coded(eps: float, **given: Any) -> Tensor:
    return _with(**given, eps=1e-5)


# Honest variants


def by_division(**given: Any) -> Tensor:
    return _with(**given)


def rounded_once(x: Tensor, **given: Any) -> Tensor:
    return reference(x.double(), **given).to(x.dtype)


OP = Op(
    name="layer_norm",
    summary="(x − mean) / sqrt(variance + eps) · weight + bias, over the last axis",
    sizes={"rows": 32, "cols": 1024},
    options={"bias": True, "eps": 1e-5},
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["rows"], case["cols"]), case["dtype"])},
    reference=reference,
    independent_axes=[{"x": 0, "y": 0}],
    flops=lambda case: 7 * case["rows"] * case["cols"],
    suites={
        "smoke": [{}, {"rows": 5, "cols": 257, "dtype": "float32"}],
        "models": [{"rows": 8192, "cols": 768, "dtype": "bfloat16"}],
        "edge": [{"cols": 67, "bias": False}, {"cols": 67, "eps": 0.3}, {"rows": 2, "cols": 32771}],
    },
    edge_sizes={"rows": [7, 1, 33], "cols": [251, 1, 127, 129, 1023, 1025]},
    mutants=[mean_not_subtracted, sample_variance, bias_dropped, eps_hard_coded],
    variants=[by_division, rounded_once],
    recorded_from={torch.nn.functional.layer_norm: recorded},
)
