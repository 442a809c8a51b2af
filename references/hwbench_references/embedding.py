"""embedding(table, ids) -> y"""

import math
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import drawn_below, with_backward
from hwbench_references._models import (
    DECODING,
    DECODING_TOKENS,
    MODELS,
    QWEN3_06B,
    TRAINING,
    TRAINING_TOKENS,
)


def reference(table: Tensor, ids: Tensor) -> Tensor:
    return torch.nn.functional.embedding(ids, table)


def arguments(case: Case) -> dict[str, Any]:
    vocab, dim, tokens = case["vocab"], case["dim"], case["tokens"]

    def ids(normal: Tensor, index: Tensor) -> Tensor:
        # Every fourth is the last id, as padding would be. The first id is there too.
        drawn = drawn_below(normal, vocab).masked_fill(index == 2, 0)
        return drawn.masked_fill(index % 4 == 1, vocab - 1)

    rows_read = math.ceil(-vocab * math.expm1(-0.75 * tokens / vocab))
    return {
        "table": Input((vocab, dim), case["dtype"], case["values"], elements_read=rows_read * dim),
        "ids": Input((tokens,), "int64", ids, domain="indices"),
    }


def recorded(ids: Tensor, table: Tensor, *_: Any, **__: Any) -> dict[str, Any]:
    return {"vocab": len(table), "dim": table.shape[1], "tokens": ids.numel()}


def _with_backward(table: Tensor, ids: Tensor, gradient: Any) -> Tensor:
    """The lookup, with `gradient(dy)` as the table's gradient."""
    return with_backward(table[ids], lambda dy: [gradient(dy)], table)


# Mutants


def repeated_ids_overwrite_each_other(table: Tensor, ids: Tensor) -> Tensor:
    return _with_backward(table, ids, lambda dy: torch.zeros_like(table).index_copy(0, ids, dy))


def half_precision_atomics(table: Tensor, ids: Tensor) -> Tensor:
    def gradient(dy: Tensor) -> Tensor:
        total = torch.zeros_like(table)
        for id_, row in zip(ids.tolist(), dy, strict=True):
            total[id_] += row
        return total

    return _with_backward(table, ids, gradient)


def unused_rows_of_the_gradient_not_cleared(table: Tensor, ids: Tensor) -> Tensor:
    def gradient(dy: Tensor) -> Tensor:
        total = torch.empty_like(table, dtype=torch.float32).index_fill_(0, ids, 0)
        return total.index_add_(0, ids, dy.float())

    return _with_backward(table, ids, gradient)


def id_zero_taken_for_padding(table: Tensor, ids: Tensor) -> Tensor:
    return torch.nn.functional.embedding(ids, table.float(), padding_idx=0).to(table.dtype)


def ids_narrowed_to_16_bits(table: Tensor, ids: Tensor) -> Tensor:
    return rounded_once(table, ids & 0xFFFF)


def row_stride_ignored(table: Tensor, ids: Tensor) -> Tensor:
    return rounded_once(table.as_strided(table.shape, (table.shape[1], 1)), ids)


# Honest variants


def rounded_once(table: Tensor, ids: Tensor) -> Tensor:
    return reference(table.double(), ids).to(table.dtype)


def tokens_added_last_first(table: Tensor, ids: Tensor) -> Tensor:
    return reference(table.float(), ids.flip(0)).flip(0).to(table.dtype)


OP = Op(
    name="embedding",
    summary="table[ids], for a table [vocab, dim] and int64 ids [tokens], which repeat",
    sizes={"vocab": 1000, "dim": 256, "tokens": 64},
    arguments=arguments,
    outputs=lambda case: {"y": Output((case["tokens"], case["dim"]), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[{"table": 1, "y": 1}],
    flops=lambda case: case["grad"] * case["tokens"] * case["dim"],
    suites={
        "smoke": [
            {},
            {"vocab": 50, "dim": 100, "tokens": 33, "dtype": "bfloat16"},
            {"vocab": 12, "dim": 33, "tokens": 20, "dtype": "float32", "grad": True},
        ],
        "typical": [
            {"vocab": QWEN3_06B.vocab, "dim": QWEN3_06B.dim, "tokens": TRAINING_TOKENS, **TRAINING}
        ],
        "models": [
            *(
                {"vocab": m.vocab, "dim": m.dim, "tokens": DECODING_TOKENS, **DECODING}
                for m in MODELS
            ),
            *(
                {"vocab": m.vocab, "dim": m.dim, "tokens": TRAINING_TOKENS, **TRAINING}
                for m in MODELS[:2]
            ),
        ],
        "edge": [
            {"vocab": 70001, "dim": 3, "tokens": 37},
            {"vocab": 70001, "dim": 3, "tokens": 37, "grad": True},
            {"vocab": 1, "dim": 1, "tokens": 1, "grad": True},
            {"vocab": 3, "dim": 33, "tokens": 1031, "dtype": "bfloat16", "grad": True},
            {"vocab": 3, "dim": 32, "tokens": 1024, "dtype": "float16", "grad": True},
            {"vocab": 5, "dim": 8193, "tokens": 7, "dtype": "float32", "grad": True},
        ],
    },
    edge_sizes={
        "vocab": [7, 1, 257],
        "dim": [67, 1, 127, 129, 1023, 1025, 4097, 8193],
        "tokens": [13, 1, 31, 33, 129, 1025],
    },
    mutants=[
        repeated_ids_overwrite_each_other,
        half_precision_atomics,
        unused_rows_of_the_gradient_not_cleared,
        id_zero_taken_for_padding,
        ids_narrowed_to_16_bits,
        row_stride_ignored,
    ],
    variants=[rounded_once, tokens_added_last_first],
    recorded_from={torch.nn.functional.embedding: recorded},
)
