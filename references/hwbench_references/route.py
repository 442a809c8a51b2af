"""route(logits, top_k, renormalise) -> weights, ids"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Input, Op, Output
from hwbench_references._arithmetic import FLUSHED, LOG2_E, padded, running_sum
from hwbench_references._q8_1 import FLOAT32_STEP
from hwbench_references._served import DEEPSEEK_V3, QWEN3_30B_A3B

Routed = tuple[Tensor, Tensor]

_MOST_EXPERTS = 1024


def _ranked(values: Tensor) -> Tensor:
    # Adding 0 makes −0 equal to 0, which a device's radix sort might tell apart.
    return (values + 0).argsort(dim=1, descending=True, stable=True)


def _chosen(shares: Tensor, ids: Tensor, renormalise: bool) -> Routed:
    weights = shares.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if renormalise else weights, ids.int()


def reference(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    return _chosen(logits.softmax(1), _ranked(logits)[:, :top_k], renormalise)


def answer(
    logits: Tensor,
    top_k: int,
    renormalise: bool,
    got: Mapping[str, Tensor] | None,
    arithmetic: Arithmetic,
) -> dict[str, tuple[Tensor, Tensor | float]]:
    """A token's ids are the kernel's own where float32 cannot tell them from the right ones."""
    wide, experts = logits.double(), logits.shape[1]
    shares, order = wide.softmax(1), _ranked(wide)
    # Each error is relative. An exponential's follows the size of what was subtracted to make it.
    sizes = wide.abs().nan_to_num(posinf=0) + wide.amax(1, keepdim=True).abs()
    errors = (2 * sizes + 4) * FLOAT32_STEP + arithmetic.extra_error("exp", "division")
    errors += arithmetic.flushed_below(logits.dtype)
    right = order[:, :top_k]
    if got:
        given = got["ids"].long().clamp(0, experts - 1)
        reach = shares * errors + FLUSHED
        apart = (shares.gather(1, given) - shares.gather(1, right)).abs()
        near = (apart <= reach.gather(1, given) + reach.gather(1, right)).all(1, keepdim=True)
        right = given.where(near & _keeps_ties_in_order(wide, order, given), right)
    weights, right_ids = _chosen(shares, right, renormalise)
    own = errors.gather(1, right)
    summed, terms = (weights * own, top_k) if renormalise else (shares * errors, experts)
    summing = 4 * math.sqrt(terms) * FLOAT32_STEP + arithmetic.truncation(terms)
    error = weights * (own + summed.sum(1, keepdim=True) + summing) + FLUSHED * experts
    return {"weights": (weights, error), "ids": (right_ids, 0.0)}


def _keeps_ties_in_order(logits: Tensor, order: Tensor, ids: Tensor) -> Tensor:
    """For each token: whether no id comes twice, or before a lower one that has the same logit."""
    top_k = ids.shape[1]
    turns = torch.arange(top_k, device=ids.device).expand_as(ids)
    turn = torch.full_like(order, top_k).scatter_(1, ids, turns).gather(1, order)
    ranked = logits.gather(1, order)
    jumped = (ranked[:, 1:] == ranked[:, :-1]) & (turn[:, 1:] < turn[:, :-1])
    return ((turn < top_k).sum(1, keepdim=True) == top_k) & ~jumped.any(1, keepdim=True)


def arguments(case: Case) -> dict[str, Any]:
    experts = case["experts"]

    def masked(normal: Tensor, index: Tensor) -> Tensor:
        # Tokens take turns to show every other expert, and fewer than they take.
        hidden = torch.where(
            index // experts % 2 == 0, index % 2 == 1, index % experts < experts - 3
        )
        return normal.masked_fill(hidden & (index % experts != experts - 1), -torch.inf)

    values = masked if case["values"] == "masked" else case["values"]
    return {
        "logits": Input((case["tokens"], experts), case["dtype"], values, domain="real"),
        "top_k": case["top_k"],
        "renormalise": case["renormalise"],
    }


def outputs(case: Case) -> dict[str, Output]:
    shape = (case["tokens"], case["top_k"])
    return {"weights": Output(shape, "float32"), "ids": Output(shape, "int32")}


def invalid(case: Case) -> str | None:
    if case["experts"] > _MOST_EXPERTS:
        return f"experts must be at most {_MOST_EXPERTS}"
    return None if 1 <= case["top_k"] <= case["experts"] else "top_k must be from 1 to experts"


def _by_share(shares: Tensor, top_k: int, renormalise: bool) -> Routed:
    return _chosen(shares, _ranked(shares)[:, :top_k], renormalise)


# Mutants


def higher_index_wins_a_tie(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    weights, ids = logits_ranked(logits.flip(1), top_k, renormalise)
    return weights, logits.shape[1] - 1 - ids


def always_renormalised(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    return logits_ranked(logits, top_k, True)


def softmax_in_the_logits_dtype(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    return _by_share(logits.softmax(1).float(), top_k, renormalise)


def maximum_not_subtracted(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    powers = logits.float().exp()
    return _by_share(powers / powers.sum(1, keepdim=True), top_k, renormalise)


def padding_holds_zero(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    return logits_ranked(padded(logits, 32), top_k, renormalise)


def ids_in_order_of_index(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    ids = _ranked(logits)[:, :top_k].sort(1).values
    return _chosen(logits.float().softmax(1), ids, renormalise)


def winner_struck_out_with_zero(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    """It wins again once the shares that are left are zero too."""
    shares = logits.float().softmax(1)
    ids = _ranked(shares)[:, :top_k]
    weights, _ = _chosen(shares, ids, renormalise)
    return weights, ids.where(weights > 0, 0).int()


# Honest variants


def logits_ranked(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    return reference(logits.float(), top_k, renormalise)


def shares_ranked(logits: Tensor, top_k: int, renormalise: bool) -> Routed:
    scaled = logits.float() * LOG2_E
    # Through float64, since torch's float32 exp2 may give equal arguments unequal results.
    powers = (scaled - scaled.amax(1, keepdim=True)).double().exp2().float()
    return _by_share(powers * running_sum(powers).reciprocal(), top_k, renormalise)


OP = Op(
    name="route",
    summary="Softmax over experts, then the top_k in order; the lower index wins a tie",
    sizes={"tokens": 16, "experts": 128},
    options={
        "top_k": 8,
        "renormalise": True,
        "dtype": ("bfloat16", "float16", "float32"),
        # Not NaN, which has no rank.
        "values": ("normal", "large", "offset", "constant", "tied", "masked"),
    },
    arguments=arguments,
    outputs=outputs,
    reference=reference,
    answer=answer,
    independent_axes=[{"logits": 0, "weights": 0, "ids": 0}],
    flops=lambda case: (4 + case["top_k"]) * case["tokens"] * case["experts"],
    suites={
        "smoke": [
            {},
            {"tokens": 5, "experts": 60, "top_k": 6, "renormalise": False, "values": "tied"},
        ],
        "typical": [{"tokens": 2048, "experts": QWEN3_30B_A3B["experts"], "dtype": "bfloat16"}],
        "models": [
            {"tokens": tokens, "experts": model["experts"], "top_k": model["top_k"], "dtype": dtype}
            for model, dtype in ((QWEN3_30B_A3B, "bfloat16"), (DEEPSEEK_V3, "float32"))
            for tokens in (1, 16, 2048)
        ],
        "edge": [
            {"tokens": 1, "experts": 1, "top_k": 1},
            {"tokens": 8209, "experts": 3, "top_k": 2},
            {"tokens": 3, "experts": 33, "top_k": 33, "values": "tied"},
            {"renormalise": False},
            *(
                {"tokens": 5, "experts": 61, "renormalise": False, "values": values}
                for values in ("large", "offset", "masked")
            ),
        ],
    },
    edge_sizes={"tokens": [5, 1, 33], "experts": [61, 8, 129, 513]},
    mutants=[
        higher_index_wins_a_tie,
        always_renormalised,
        softmax_in_the_logits_dtype,
        maximum_not_subtracted,
        padding_holds_zero,
        ids_in_order_of_index,
        winner_struck_out_with_zero,
    ],
    variants=[logits_ranked, shares_ranked],
    invalid=invalid,
)
