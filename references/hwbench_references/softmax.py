"""softmax(x) -> y"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import (
    LOG2_E,
    narrow_sum,
    padded,
    running_sum,
    very_low,
    with_backward,
)
from hwbench_references._models import DECODING_TOKENS, MODELS, QWEN3_8B, TRAINING, TRAINING_TOKENS


def reference(x: Tensor) -> Tensor:
    return x.softmax(-1)


def arguments(case: Case) -> dict[str, Any]:
    cols = case["cols"]

    def masked(normal: Tensor, index: Tensor) -> Tensor:
        # Even rows hide all but their last quarter, so that a whole first tile is -inf.
        row, column = index // cols, index % cols
        hidden = torch.where(row % 2 == 0, column < cols * 3 // 4, column > cols // 2)
        return normal.masked_fill(hidden, -torch.inf)

    values = {"masked": masked, "low": very_low}.get(case["values"], case["values"])
    return {"x": Input((case["rows"], cols), case["dtype"], values, domain="logits")}


def recorded(input: Tensor, dim: int = -1, *_: Any, **__: Any) -> dict[str, Any]:
    if dim not in (-1, input.dim() - 1):
        raise NotImplementedError("it is not over the last axis")
    return {"rows": input.shape[:-1].numel(), "cols": input.shape[-1]}


def _exponentials(x: Tensor) -> Tensor:
    return (x.float() - x.detach().amax(-1, keepdim=True)).exp()


def _online(x: Tensor, first_maximum: float, rescale: bool = True) -> Tensor:
    """Online softmax: a running maximum and total, tile after tile."""
    wide = x.float()
    highest = wide.new_full((len(x), 1), first_maximum)
    total = torch.zeros_like(highest)
    for tile in wide.split(1024, -1):
        raised = torch.maximum(highest, tile.detach().amax(-1, keepdim=True))
        total = total * (highest - raised).exp() if rescale else total
        total, highest = total + (tile - raised).exp().sum(-1, keepdim=True), raised
    return ((wide - highest).exp() / total).to(x.dtype)


# Mutants


def maximum_not_subtracted(x: Tensor) -> Tensor:
    powers = x.float().exp()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def padding_holds_zero(x: Tensor) -> Tensor:
    return padded(x.float(), 32).softmax(-1)[:, : x.shape[1]].to(x.dtype)


def last_partial_tile_left_out_of_the_sum(x: Tensor) -> Tensor:
    powers = _exponentials(x)
    whole = max(x.shape[1] // 1024 * 1024, 1024)
    return (powers / powers[:, :whole].sum(-1, keepdim=True)).to(x.dtype)


def running_total_not_rescaled(x: Tensor) -> Tensor:
    return _online(x, -3e38, rescale=False)


def first_tile_of_minus_infinity_gives_nan(x: Tensor) -> Tensor:
    return _online(x, -torch.inf)


def running_maximum_starts_at_minus_10000(x: Tensor) -> Tensor:
    return _online(x, -1e4)


def half_precision_accumulator(x: Tensor) -> Tensor:
    powers = _exponentials(x)
    return (powers / narrow_sum(powers, x.dtype)).to(x.dtype)


def backward_leaves_out_the_sum(x: Tensor) -> Tensor:
    powers = _exponentials(x)
    return (powers / powers.sum(-1, keepdim=True).detach()).to(x.dtype)


def expanded_gradient_read_as_dense(x: Tensor) -> Tensor:
    y = x.float().softmax(-1)

    def backward(dy: Tensor) -> list[Tensor]:
        dy = dy.as_strided(dy.shape, y.contiguous().stride()) if 0 in dy.stride() else dy
        return [y * (dy - (y * dy).sum(-1, keepdim=True))]

    return with_backward(y.to(x.dtype), backward, x)


# Honest variants


def rounded_once(x: Tensor) -> Tensor:
    return reference(x.double()).to(x.dtype)


def online(x: Tensor) -> Tensor:
    return _online(x, -3e38)


def exp2_and_running_total(x: Tensor) -> Tensor:
    scaled = x.float() * LOG2_E
    powers = (scaled - scaled.detach().amax(-1, keepdim=True)).exp2()
    return (powers * running_sum(powers).reciprocal()).to(x.dtype)


def exponentials_rounded(x: Tensor) -> Tensor:
    powers = (x - x.detach().amax(-1, keepdim=True)).exp().float()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


OP = Op(
    name="softmax",
    summary="exp(x) / Σ exp(x), over the last axis of x [rows, cols]; entries may be -inf",
    sizes={"rows": 32, "cols": 4096},
    extra_values=["masked", "low"],
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["rows"], case["cols"]), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[{"x": 0, "y": 0}],
    flops=lambda case: (9 if case["grad"] else 5) * case["rows"] * case["cols"],
    suites={
        "smoke": [
            {},
            {"rows": 8, "cols": 1000, "dtype": "bfloat16"},
            {"rows": 5, "cols": 257, "dtype": "float32"},
        ],
        "typical": [
            {"rows": DECODING_TOKENS, "cols": QWEN3_8B.vocab, "dtype": "float32"},
            {"rows": 4 * TRAINING_TOKENS, "cols": TRAINING_TOKENS, **TRAINING},
        ],
        "models": [
            {"rows": 4096, "cols": 4096, "dtype": "bfloat16"},
            *({"rows": DECODING_TOKENS, "cols": m.vocab, "dtype": "float32"} for m in MODELS),
            {"rows": 4 * TRAINING_TOKENS, "cols": TRAINING_TOKENS, **TRAINING},
        ],
        "edge": [
            {"rows": 2, "cols": 65537, "dtype": "float16"},
            {"rows": 2, "cols": 65537, "dtype": "bfloat16"},
            {"rows": 2, "cols": 65537, "dtype": "float32"},
            {"rows": 2, "cols": 16411, "dtype": "float32", "values": "tied"},
            {"rows": 521, "cols": 5, "dtype": "bfloat16"},
            {"rows": 3, "cols": 17, "values": "offset"},
            {"rows": 2, "cols": 32771, "dtype": "float32", "values": "masked"},
            {"rows": 4, "cols": 67, "dtype": "bfloat16", "values": "masked", "grad": True},
            {"rows": 2, "cols": 16411, "dtype": "float16", "grad": True},
        ],
    },
    edge_sizes={
        "rows": [7, 1, 31, 33, 129],
        "cols": [251, 1, 2, 31, 33, 127, 129, 1023, 1025, 4095, 4097, 8191, 8193],
    },
    mutants=[
        maximum_not_subtracted,
        padding_holds_zero,
        last_partial_tile_left_out_of_the_sum,
        running_total_not_rescaled,
        first_tile_of_minus_infinity_gives_nan,
        running_maximum_starts_at_minus_10000,
        half_precision_accumulator,
        backward_leaves_out_the_sum,
        expanded_gradient_read_as_dense,
    ],
    variants=[rounded_once, online, exp2_and_running_total, exponentials_rounded],
    recorded_from=dict.fromkeys(
        [torch.softmax, Tensor.softmax, torch.nn.functional.softmax], recorded
    ),
)
