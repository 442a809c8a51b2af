"""cross_entropy(logits, targets) -> loss"""

from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import (
    LOG2_E,
    drawn_below,
    padded,
    running_sum,
    very_low,
    with_backward,
)
from hwbench_references._models import MODELS, QWEN3_8B, TRAINING, TRAINING_TOKENS

IGNORED = -100


def reference(logits: Tensor, targets: Tensor, *, count: Tensor | None = None) -> Tensor:
    """`count` is that of the whole case, when these rows are a chunk of it."""
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    # A loss scale is there to save small probabilities, so none may underflow before it meets
    # that. The product with 1 stands for rounding their sum.
    totals = Op.in_float32(shifted).exp().sum(-1) * logits.new_ones(())
    losses = totals.log() - _picked(shifted, targets)
    return _mean(Op.in_float32(losses), targets, count)


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]


def _mean(losses: Tensor, targets: Tensor, count: Tensor | None = None) -> Tensor:
    kept = targets != IGNORED
    return losses.masked_fill(~kept, 0).sum() / (kept.sum() if count is None else count)


def arguments(case: Case) -> dict[str, Any]:
    rows, vocab = case["rows"], case["vocab"]
    # With `masked`, the first three quarters of each row are -inf, and no target is among them.
    hidden = vocab * 3 // 4 if case["values"] == "masked" else 0

    def masked(normal: Tensor, index: Tensor) -> Tensor:
        return normal.masked_fill(index % vocab < hidden, -torch.inf)

    def one_nan(normal: Tensor, index: Tensor) -> Tensor:
        return normal.masked_fill(index == vocab // 2, torch.nan)

    def targets(normal: Tensor, index: Tensor) -> Tensor:
        drawn = drawn_below(normal, vocab - hidden).masked_fill(index == 1, 0) + hidden
        drawn = drawn.masked_fill(index == 0, vocab - 1)
        return drawn.masked_fill(index % 3 == 2, IGNORED) if case["ignored"] else drawn

    patterns = {"masked": masked, "low": very_low, "nan": one_nan}
    values = patterns.get(case["values"], case["values"])
    kept = rows - case["ignored"] * (rows // 3)
    return {
        "logits": Input((rows, vocab), case["dtype"], values, elements_read=kept * vocab),
        "targets": Input((rows,), "int64", targets, domain="indices"),
    }


def recorded(input: Tensor, target: Tensor, *_: Any, **options: Any) -> dict[str, Any]:
    if input.dim() != 2 or target.is_floating_point():
        raise NotImplementedError("only logits [rows, vocab] with integer targets are a case")
    ignored = bool((target == options.get("ignore_index", IGNORED)).any())
    return {"rows": len(input), "vocab": input.shape[1], "dtype": input.dtype, "ignored": ignored}


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().logsumexp(-1) - _picked(logits.float(), targets)


# Mutants


def mean_over_the_ignored_rows_too(logits: Tensor, targets: Tensor) -> Tensor:
    return _mean(_losses(logits, targets), targets, targets.new_tensor(len(targets)))


def ignored_rows_counted_as_class_zero(logits: Tensor, targets: Tensor) -> Tensor:
    return _losses(logits, targets).mean()


def maximum_not_subtracted(logits: Tensor, targets: Tensor) -> Tensor:
    return _mean(logits.float().exp().sum(-1).log() - _picked(logits, targets), targets)


def padding_holds_zero(logits: Tensor, targets: Tensor) -> Tensor:
    return _mean(_losses(padded(logits, 32), targets), targets)


def probability_underflows_before_its_log(logits: Tensor, targets: Tensor) -> Tensor:
    return _mean(-_picked(logits.float().softmax(-1), targets).log(), targets)


def backward_ignores_the_incoming_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    loss = _mean(_losses(logits, targets), targets)
    if loss.requires_grad:
        loss.register_hook(torch.ones_like)
    return loss


def backward_leaves_out_the_target(logits: Tensor, targets: Tensor) -> Tensor:
    return _mean(logits.float().logsumexp(-1) - _picked(logits.detach(), targets), targets)


def all_ignored_taken_for_none_ignored(logits: Tensor, targets: Tensor) -> Tensor:
    return rounded_once(logits, targets if (targets != IGNORED).any() else targets.clamp(min=0))


def gradient_stored_before_the_loss_scale(logits: Tensor, targets: Tensor) -> Tensor:
    own = logits.detach().requires_grad_()
    with torch.enable_grad():
        loss = rounded_once(own, targets)
    (stored,) = torch.autograd.grad(loss, own)
    return with_backward(loss, lambda scale: [stored.float() * scale], logits)


# Honest variants


def rounded_once(logits: Tensor, targets: Tensor) -> Tensor:
    return reference(logits.double(), targets).float()


def log_softmax_rounded(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.float()
    logs = wide.log_softmax(-1)
    rounded = logs + (logs.to(logits.dtype) - logs).detach().nan_to_num()
    return _mean(-_picked(rounded, targets), targets)


def exp2_and_running_totals(logits: Tensor, targets: Tensor) -> Tensor:
    scaled = logits.float() * LOG2_E
    highest = scaled.detach().amax(-1, keepdim=True)
    totals = running_sum((scaled - highest).exp2()).log2() + highest
    losses = (totals[:, 0] - _picked(scaled, targets)) / LOG2_E
    kept = targets != IGNORED
    return running_sum(losses.masked_fill(~kept, 0) / kept.sum()).sum()


OP = Op(
    name="cross_entropy",
    summary="The float32 mean of −log softmax(logits)[target] over the rows of logits "
    "[rows, vocab] whose int64 target is not −100",
    sizes={"rows": 32, "vocab": 4096},
    options={"ignored": True},
    extra_values=["masked", "low"],
    arguments=arguments,
    outputs=lambda case: {"loss": Output((), "float32")},
    reference=reference,
    differentiable=True,
    independent_axes=[{"logits": 0, "targets": 0}],
    shared_by_chunks=lambda logits, targets: {"count": (targets != IGNORED).sum()},
    flops=lambda case: (8 if case["grad"] else 4) * case["rows"] * case["vocab"],
    suites={
        "smoke": [
            {},
            {"rows": 8, "vocab": 1000, "dtype": "bfloat16"},
            {"rows": 5, "vocab": 257, "dtype": "float32", "grad": True},
        ],
        "typical": [
            {"rows": TRAINING_TOKENS, "vocab": QWEN3_8B.vocab, "ignored": False, **TRAINING}
        ],
        "models": [
            {"rows": TRAINING_TOKENS, "vocab": m.vocab, "ignored": False, **TRAINING}
            for m in MODELS
        ],
        "edge": [
            {"ignored": False},
            {"ignored": False, "grad": True},
            {"rows": 2, "vocab": 65537, "dtype": "float16"},
            {"rows": 2, "vocab": 65537, "dtype": "bfloat16", "grad": True},
            {"rows": 4, "vocab": 65537, "dtype": "float32", "grad": True},
            {"rows": 521, "vocab": 5, "dtype": "bfloat16"},
            {"rows": 263, "vocab": 5, "dtype": "float32", "grad": True},
            {"rows": 3, "vocab": 17, "values": "offset"},
            {"rows": 2, "vocab": 32771, "dtype": "float32", "values": "masked", "grad": True},
            {"rows": 4, "vocab": 67, "dtype": "float32", "values": "large", "grad": True},
            # Probabilities that float16 holds only once they are scaled.
            {"rows": 38, "vocab": 67, "special": "spread", "grad": True, "incoming": "scaled"},
        ],
    },
    edge_sizes={
        "rows": [7, 1, 31, 33, 129],
        "vocab": [251, 1, 2, 31, 33, 127, 129, 1023, 1025, 4095, 4097, 8191, 8193],
    },
    empty_sizes=["rows"],
    mutants=[
        mean_over_the_ignored_rows_too,
        ignored_rows_counted_as_class_zero,
        maximum_not_subtracted,
        padding_holds_zero,
        probability_underflows_before_its_log,
        backward_ignores_the_incoming_gradient,
        backward_leaves_out_the_target,
        all_ignored_taken_for_none_ignored,
        gradient_stored_before_the_loss_scale,
    ],
    variants=[rounded_once, log_softmax_rounded, exp2_and_running_totals],
    recorded_from=dict.fromkeys(
        [torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss], recorded
    ),
)
