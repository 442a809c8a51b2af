"""attention(q, k, v, causal) -> o"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import LOG2_E, cut_mantissa, matrix_dtype, with_backward
from hwbench_references._models import DECODING, MODELS, TRAINING, TRAINING_TOKENS


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = _by_head(q, k, v)
    scores = _masked(q @ k.mT / math.sqrt(q.shape[-1]), causal)
    highest = scores.detach().amax(-1, keepdim=True)
    if _each_query_has_one_key(scores.detach(), highest):
        # Its weight is then 1 however the scores round, in both passes: only float32 can err.
        q, k = Op.in_float32(q), Op.in_float32(k)
        scores = _masked(q @ k.mT / math.sqrt(q.shape[-1]), causal)
        highest = scores.detach().amax(-1, keepdim=True)
    powers = (scores - highest).exp()
    # Dividing last gives the gradient the terms that a fused kernel's has, and so their errors.
    return (powers @ v / powers.sum(-1, keepdim=True)).transpose(1, 2)


def _each_query_has_one_key(scores: Tensor, highest: Tensor) -> bool:
    """Whether all other scores are so far below the best that no rounding gives them any weight."""
    if scores.is_meta:
        return False
    contenders = scores > highest - highest.abs() / 8 - 128
    return int(contenders.sum()) == highest.numel()


def _by_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each as [batch, heads, seq, head_dim], with kv heads repeated."""
    group = q.shape[2] // k.shape[2]
    k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _masked(scores: Tensor, causal: bool, ahead: int = 0) -> Tensor:
    at = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(at > at[:, None] + ahead, -torch.inf) if causal else scores


def _shape(case: Case, heads: str) -> tuple[int, ...]:
    return case["batch"], case["seq"], case[heads], case["head_dim"]


def arguments(case: Case) -> dict[str, Any]:
    def scaled(factor: float, shift: float = 0.0) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda normal, _: normal * factor + shift

    def code_of_the_position(heads: int) -> Callable[[Tensor, Tensor], Tensor]:
        def values(normal: Tensor, index: Tensor) -> Tensor:
            width = case["head_dim"]
            cell = index // (heads * width) * width + index % width
            signs = (cell * cell % 1_000_003 * 7919 % 1_000_003 % 2) * 2 - 1
            return (normal / 8 + signs) * (128 / math.sqrt(width))

        return values

    name, low = case["values"], 12 / case["head_dim"] ** 0.25
    # Scores near −30,000, below a mask's usual stand-in for −∞. Only float32 still resolves those.
    lowest = 14.5 * low if case["causal"] and case["dtype"] == "float32" else low
    patterns: dict[str, tuple[Any, Any, Any]] = {
        # Scores whose exponentials overflow float32, and scores whose exponentials are all 0.
        "large": (scaled(8), scaled(8), "large"),
        "low": (scaled(0.1, lowest), scaled(0.1, -lowest), "normal"),
        # Scores below the zero that a masked load gives.
        "offset": (scaled(0.3, low / 4), scaled(0.3, -low / 4), "offset"),
        # Each query matches its own key, with a score in the thousands.
        "peaked": (*map(code_of_the_position, (case["heads"], case["kv_heads"])), "normal"),
        # Whether a masked key's NaN spreads depends on the tiling, so only q has one.
        "nan": ("nan", "normal", "normal"),
    }
    q, k, v = patterns.get(name, (name, name, name))
    dtype = case["dtype"]
    return {
        # Huge scores would leave the choice of key to their rounding. A tiny query has powers just
        # under 1, which round more finely than the probabilities that some kernels store.
        "q": Input(_shape(case, "heads"), dtype, q, domain="holed"),
        "k": Input(_shape(case, "kv_heads"), dtype, k, domain="moderate"),
        "v": Input(_shape(case, "kv_heads"), dtype, v),
        "causal": case["causal"],
    }


def flops(case: Case) -> int:
    seq = case["seq"]
    pairs = seq * (seq + 1) // 2 if case["causal"] else seq * seq
    products = 7 if case["grad"] else 2
    return 2 * products * pairs * case["batch"] * case["heads"] * case["head_dim"]


def recorded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> dict[str, Any]:
    if query.dim() == 3:
        query, key, value = query[None], key[None], value[None]
    if query.dim() != 4:
        raise NotImplementedError(f"its queries have {query.dim()} axes")
    if query.shape[2:] != value.shape[2:]:
        raise NotImplementedError("its keys are not as many as its queries, as with a kv cache")
    batch, heads, seq, head_dim = query.shape
    if attn_mask is not None and attn_mask.shape[-2:] == (seq, seq):
        visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -1e4
        is_causal = not visible.triu(1).any()
    sizes = {"batch": batch, "seq": seq, "heads": heads, "head_dim": head_dim}
    return {**sizes, "kv_heads": key.shape[1], "causal": is_causal}


def recorded_layer(
    query: Tensor, key: Tensor, _: Tensor, width: int, heads: int, *__: Any, **options: Any
) -> dict[str, Any]:
    """Of torch.nn.MultiheadAttention, which passes [seq, batch, width]."""
    q, k = (x.reshape(len(x), -1, heads, width // heads).permute(1, 2, 0, 3) for x in (query, key))
    return recorded(q, k, k, options.get("attn_mask"), is_causal=bool(options.get("is_causal")))


def _plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    weights: Callable[[Tensor], Tensor] = lambda scores: scores.softmax(-1),
    ahead: int = 0,
) -> Tensor:
    queries, keys, values = _by_head(q.float(), k.float(), v.float())
    scores = _masked(queries @ keys.mT / math.sqrt(q.shape[-1]), causal, ahead)
    return (weights(scores) @ values).transpose(1, 2).to(q.dtype)


def _log2_scores(queries: Tensor, keys: Tensor, causal: bool) -> Tensor:
    return _masked(queries @ keys.mT * (LOG2_E / math.sqrt(queries.shape[-1])), causal)


def _online(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, rescale: bool = True, lag: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Tile after tile of keys. By head: the weighted values, the weights' sum and their shift."""
    queries, keys, values = _by_head(q.float(), k.float(), v.float())
    scores = _log2_scores(queries, keys, causal)
    highest, total, o = scores[..., :1].detach(), scores.new_zeros(()), scores.new_zeros(())
    for tile, part in zip(scores.split(64, -1), values.split(64, -2), strict=True):
        best = tile.detach().amax(-1, keepdim=True)
        raised = best.where(best > highest + lag, highest)
        powers, fade = (tile - raised).exp2(), (highest - raised).exp2()
        o = (o * fade if rescale else o) + powers.to(q.dtype).float() @ part
        total, highest = total * fade + powers.sum(-1, keepdim=True), raised
    return o, total, highest


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    lag: float = 0.0,
    scores_again: Callable[[Tensor, Tensor, bool], Tensor] = _log2_scores,
) -> Tensor:
    """The roundings of a fused kernel, whose backward pass starts from the rounded output."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(q.dtype).float()

    queries, keys, values = _by_head(q.float(), k.float(), v.float())
    with torch.no_grad():
        mixed, total, highest = _online(q, k, v, causal, lag=lag)
        o = rounded(mixed / total)

    def backward(do: Tensor) -> list[Tensor]:
        shares = (scores_again(queries, keys, causal) - (highest + total.log2())).exp2()
        mean = (do * o).sum(-1, keepdim=True)
        ds = rounded(shares * (do @ values.mT - mean)) / math.sqrt(q.shape[-1])
        return [ds @ keys, ds.mT @ queries, rounded(shares).mT @ do]

    return with_backward(o, backward, queries, keys, values).transpose(1, 2).to(q.dtype)


# Mutants


def kv_heads_tiled(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    k, v = (x.repeat(1, 1, q.shape[2] // k.shape[2], 1) for x in (k, v))
    return _plain(q, k, v, causal)


def mask_lets_the_next_key_through(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _plain(q, k, v, causal, ahead=1)


def mask_is_minus_10000(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _plain(q, k, v, causal, lambda s: s.masked_fill(s == -torch.inf, -1e4).softmax(-1))


def scale_from_the_padded_width(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    width = q.shape[-1]
    shrunk = math.sqrt(width / (1 << (width - 1).bit_length()))
    return _plain(q, k, v, causal, lambda scores: (scores * shrunk).softmax(-1))


def padding_keys_score_zero(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    def weights(scores: Tensor) -> Tensor:
        seq = scores.shape[-1]
        wider = torch.nn.functional.pad(scores, (0, 0 if causal else -seq % 32))
        return wider.softmax(-1)[..., :seq]

    return _plain(q, k, v, causal, weights)


def running_maximum_starts_at_zero(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    def weights(scores: Tensor) -> Tensor:
        powers = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=0)).exp()
        return powers / powers.sum(-1, keepdim=True)

    return _plain(q, k, v, causal, weights)


def tf32_for_float32(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k = (x + (cut_mantissa(x.float(), 10).to(x.dtype) - x).detach() for x in (q, k))
    return _plain(q, k, v, causal)


def output_not_rescaled(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    mixed, total, _ = _online(q, k, v, causal, rescale=False)
    return (mixed / total).transpose(1, 2).to(q.dtype)


def kv_gradient_from_one_head_of_a_group(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    group = q.shape[2] // k.shape[2]
    k, v = (torch.stack([x] + [x.detach()] * (group - 1), 3).flatten(2, 3) for x in (k, v))
    return _plain(q, k, v, causal)


def columns_past_128_never_computed(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _plain(q, k, v, causal) * (torch.arange(q.shape[-1], device=q.device) < 128)


def output_stored_before_the_division(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    mixed, total, _ = _online(q, k, v, causal)
    return (mixed.to(q.dtype) / total).transpose(1, 2).to(q.dtype)


def backward_rounds_the_scaled_keys(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    def scores(queries: Tensor, keys: Tensor, causal: bool) -> Tensor:
        scaled = (keys * (LOG2_E / math.sqrt(q.shape[-1]))).to(q.dtype).float()
        return _masked(queries @ scaled.mT, causal)

    return _fused(q, k, v, causal, scores_again=scores)


# Honest variants


def rounded_once(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return reference(q.double(), k.double(), v.double(), causal).to(q.dtype)


def scores_and_weights_rounded(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    def weights(scores: Tensor) -> Tensor:
        return scores.to(q.dtype).float().softmax(-1).to(q.dtype).float()

    return _plain(q, k, v, causal, weights)


def fused(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return _fused(q, k, v, causal)


def rescaled_lazily(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """As in FlashAttention-4: the running maximum moves only when it is passed 256 times over."""
    return _fused(q, k, v, causal, lag=8)


def _sized(*sizes: int, **options: Any) -> dict[str, Any]:
    names = ("batch", "seq", "heads", "kv_heads", "head_dim")
    return {**dict(zip(names, sizes, strict=True)), **options}


OP = Op(
    name="attention",
    summary="softmax(q·kᵀ / √head_dim)·v for q [batch, seq, heads, head_dim]; query head h reads "
    "head h // (heads / kv_heads) of k and v",
    sizes={"batch": 1, "seq": 128, "heads": 4, "kv_heads": 2, "head_dim": 64},
    options={"causal": True, "tf32": False},
    extra_values=["low", "peaked"],
    arguments=arguments,
    outputs=lambda case: {"o": Output(_shape(case, "heads"), case["dtype"])},
    reference=reference,
    differentiable=True,
    independent_axes=[dict.fromkeys("qkvo", 0), dict.fromkeys("qkvo", 2)],
    largest_intermediate=lambda case: case["batch"] * case["heads"] * case["seq"] ** 2,
    flops=flops,
    matrix_dtype=matrix_dtype,
    suites={
        "smoke": [
            {},
            _sized(2, 37, 2, 2, 128, dtype="bfloat16", causal=False),
            _sized(2, 19, 2, 1, 16, dtype="float32", grad=True),
        ],
        "typical": [
            _sized(4, 512, 32, 8, 128, **DECODING),
            _sized(1, TRAINING_TOKENS, 16, 8, 128, **TRAINING),
        ],
        "models": [
            _sized(batch, seq, m.heads, m.kv_heads, m.head_dim, **step)
            for m in MODELS
            # The op has no kv cache, so decoding is represented by its prompt.
            for batch, seq, step in ((4, 512, DECODING), (1, TRAINING_TOKENS, TRAINING))
        ],
        "edge": [
            {"causal": False},
            {"causal": False, "values": "offset", "dtype": "float32"},
            {"causal": False, "grad": True},
            _sized(1, 1, 1, 1, 16, grad=True),
            _sized(1, 64, 2, 2, 64, dtype="float32", tf32=True, grad=True),
            _sized(1, 128, 1, 1, 128, dtype="bfloat16", values="peaked", grad=True),
            _sized(1, 128, 1, 1, 128, values="peaked", grad=True),
            _sized(1, 2, 131, 131, 16),
            _sized(1, 67, 6, 2, 80, dtype="bfloat16", grad=True),
            _sized(2, 129, 2, 1, 128, dtype="bfloat16", grad=True),
            _sized(1, 259, 1, 1, 128, causal=False, grad=True),
            _sized(1, 256, 2, 2, 64, grad=True),
            _sized(1, 67, 2, 1, 16, dtype="float32", values="large", grad=True),
            _sized(1, 67, 2, 1, 16, dtype="float32", values="low", causal=False, grad=True),
            _sized(1, 1031, 1, 1, 16, causal=False),
            _sized(1, 1031, 1, 1, 16, dtype="bfloat16"),
            _sized(1, 1031, 1, 1, 16, grad=True),
            _sized(1, 19, 8, 1, 16, grad=True),
            _sized(1, 5, 34, 2, 16, dtype="float32", grad=True),
        ],
    },
    edge_sizes={
        "batch": [1, 3],
        "seq": [37, 1, 2, 31, 33, 63, 65, 127, 129, 257],
        "heads": [4, 2, 6],
        "kv_heads": [2, 1, 4],
        "head_dim": [48, 16, 17, 32, 64, 96, 127, 128, 129, 256],
    },
    long_shapes={
        # Kernels often put batch × heads on an axis of the grid that ends at 65,535.
        "batch": {"batch": 65537, "heads": 1},
        # No model has thousands of heads in a group, and torch adds theirs up in half precision.
        "heads": {"heads": 1031, "kv_heads": 1031},
        "head_dim": {"head_dim": 257},
    },
    mutants=[
        kv_heads_tiled,
        mask_lets_the_next_key_through,
        mask_is_minus_10000,
        scale_from_the_padded_width,
        padding_keys_score_zero,
        running_maximum_starts_at_zero,
        tf32_for_float32,
        output_not_rescaled,
        kv_gradient_from_one_head_of_a_group,
        columns_past_128_never_computed,
        output_stored_before_the_division,
        backward_rounds_the_scaled_keys,
    ],
    variants=[rounded_once, scores_and_weights_rounded, fused, rescaled_lazily],
    invalid=lambda case: "kv_heads must divide heads" if case["heads"] % case["kv_heads"] else None,
    recorded_from={
        torch.nn.functional.scaled_dot_product_attention: recorded,
        torch.nn.functional.multi_head_attention_forward: recorded_layer,
    },
)
