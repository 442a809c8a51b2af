"""paged_attention(q, k_cache, v_cache, page_table, kv_lengths, q_starts, scale, k_scale, v_scale,
window) -> o, lse

Sequence s owns rows q_starts[s] to q_starts[s + 1] of q, which are the last of its kv_lengths[s]
tokens. Each sees the keys up to itself, or the last `window` of those if that is not 0.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Op, Output
from hwbench_references._arithmetic import LOG2_E, cut_mantissa
from hwbench_references._kv_cache import CACHE_FORMATS, CACHE_SCALES, is_fp8
from hwbench_references._models import QWEN3_8B
from hwbench_references._padded_sequences import PaddedSequences, over_sequences
from hwbench_references._paged_batch import arguments, batch_of


def reference(
    scale: float, k_scale: float, v_scale: float, window: int, **tensors: Tensor
) -> tuple[Tensor, Tensor]:
    def attend(part: PaddedSequences) -> tuple[Tensor, Tensor]:
        k, v = part.cleared(part.k), part.cleared(part.v)
        k, v = k if k_scale == 1 else k * k_scale, v if v_scale == 1 else v * v_scale
        scores = (part.q * scale @ k.mT).masked_fill(~part.visible(window), -torch.inf)
        sees_nothing = part.position < 0
        highest = scores.amax(-1, keepdim=True).masked_fill(sees_nothing, 0)
        powers = (scores - highest).exp()
        wide = torch.promote_types(powers.dtype, torch.float32)
        total = powers.sum(-1, keepdim=True, dtype=wide)
        return powers @ v / total.masked_fill(sees_nothing, 1), highest + total.log()

    return over_sequences(attend, window=window, **tensors)


def outputs(case: Case) -> dict[str, Output]:
    shape = (sum(batch_of(case).queries), case["heads"], case["head_dim"])
    return {"o": Output(shape, case["dtype"]), "lse": Output(shape[:2], "float32")}


def largest_intermediate(case: Case) -> int:
    batch = batch_of(case)
    return case["heads"] * max(batch.queries, default=0) * max(batch.lengths, default=0)


def invalid(case: Case) -> str | None:
    rules = {
        "kv_heads must divide heads": case["heads"] % case["kv_heads"],
        "queries must be at most length": case["queries"] > case["length"],
        "window must not be negative": case["window"] < 0,
        "freed needs a window": case["freed"] and not case["window"],
        "batch must be at most 2^20": case["batch"] > 1 << 20,
        "special values need cache_format=plain": is_fp8(case) and case["special"] != "none",
    }
    return next((rule for rule, broken in rules.items() if broken), None)


def _softmax_times(scores: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In float32, but for probabilities that are rounded to `dtype`."""
    highest = scores.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    powers = (scores - highest).exp()
    total = powers.sum(-1, keepdim=True)
    return powers.to(dtype).float() @ v / total.masked_fill(total == 0, 1), highest + total.log()


def _plain(
    given: dict[str, Any],
    change: Callable[[PaddedSequences], PaddedSequences] = lambda part: part,
    mix: Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, Tensor]] = _softmax_times,
    **changed: Any,
) -> tuple[Tensor, Tensor]:
    given = given | changed

    def attend(part: PaddedSequences) -> tuple[Tensor, Tensor]:
        part = change(part)
        scores = part.q.float() @ part.k.float().mT * (given["scale"] * given["k_scale"])
        scores = scores.masked_fill(~part.visible(given["window"]), -torch.inf)
        o, lse = mix(scores, part.cleared(part.v).float(), part.q.dtype)
        return o * given["v_scale"], lse

    return over_sequences(attend, **given)


def _split(
    scores: Tensor, v: Tensor, dtype: torch.dtype, weigh: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Up to four runs of keys, each with a softmax of its own."""
    runs = zip(scores.chunk(4, -1), v.chunk(4, -2), strict=True)
    o, lse = map(torch.stack, zip(*(_softmax_times(*run, dtype) for run in runs), strict=True))
    return (o * weigh(lse).nan_to_num()).sum(0), lse.logsumexp(0)


def _longest_chunk(given: dict[str, Any]) -> int:
    return max(given["q_starts"].diff().tolist(), default=0)


# Mutants


def last_page_read_whole(**given: Any) -> tuple[Tensor, Tensor]:
    size = given["k_cache"].shape[1]
    return _plain(given, kv_lengths=(given["kv_lengths"] + size - 1) // size * size)


def unused_slots_times_zero(**given: Any) -> tuple[Tensor, Tensor]:
    """The scores are masked, and the values are not."""
    return _plain(given, lambda part: replace(part, length=part.length + part.k.shape[2]))


def window_one_too_long(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, window=given["window"] and given["window"] + 1)


def window_one_too_short(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, window=max(given["window"] - 1, 0))


def mask_ignores_the_cached_prefix(**given: Any) -> tuple[Tensor, Tensor]:
    def from_zero(part: PaddedSequences) -> PaddedSequences:
        is_chunk = part.owned.sum(1).view(-1, 1, 1, 1) > 1
        return replace(part, position=part.position - part.position[:, :, :1] * is_chunk)

    return _plain(given, from_zero)


def chunk_not_causal(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, lambda p: replace(p, position=(p.length - 1).expand_as(p.position)))


def chunks_placed_by_the_longest(**given: Any) -> tuple[Tensor, Tensor]:
    longest = _longest_chunk(given)

    def misplaced(part: PaddedSequences) -> PaddedSequences:
        count = part.owned.sum(1).view(-1, 1, 1, 1)
        return replace(part, position=part.position - (longest - count) * (count > 1))

    return _plain(given, misplaced)


def as_many_rows_as_sequences_taken_for_decoding(**given: Any) -> tuple[Tensor, Tensor]:
    starts = given["q_starts"]
    if len(given["q"]) == len(given["kv_lengths"]):
        starts = torch.arange(len(starts)).to(starts)
    return _plain(given, q_starts=starts)


def split_prefill_not_causal(**given: Any) -> tuple[Tensor, Tensor]:
    is_split = bool((given["kv_lengths"] > 2048).any())
    return chunk_not_causal(**given) if is_split else _plain(given)


def prefill_scale_from_head_dim(**given: Any) -> tuple[Tensor, Tensor]:
    return scale_from_head_dim(**given) if _longest_chunk(given) > 16 else _plain(given)


def fp8_prefill_has_no_window(**given: Any) -> tuple[Tensor, Tensor]:
    is_lost = given["k_cache"].itemsize == 1 and _longest_chunk(given) > 16
    return _plain(given, window=0 if is_lost else given["window"])


def pages_behind_the_window_times_zero(**given: Any) -> tuple[Tensor, Tensor]:
    o, lse = _plain(given)
    return o + 0 * _plain(given, window=0)[0].where(lse.isfinite()[..., None], 0), lse


def group_rounded_up_to_a_power_of_two(**given: Any) -> tuple[Tensor, Tensor]:
    heads, kv_heads = given["q"].shape[1], given["k_cache"].shape[2]
    read = torch.arange(heads, device=given["q"].device)
    read >>= (heads // kv_heads - 1).bit_length()
    k, v = (given[name].float()[:, :, read] for name in ("k_cache", "v_cache"))
    return _plain(given, k_cache=k, v_cache=v)


def pages_taken_for_consecutive(**given: Any) -> tuple[Tensor, Tensor]:
    table = given["page_table"]
    following = table[:, :1] + torch.arange(table.shape[1], device=table.device)
    return _plain(given, page_table=following % len(given["k_cache"]))


def v_scale_forgotten(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, v_scale=1.0)


def scales_swapped(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, k_scale=given["v_scale"], v_scale=given["k_scale"])


def scale_from_head_dim(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, scale=1 / math.sqrt(given["q"].shape[2]))


def probabilities_rounded_to_fp8(**given: Any) -> tuple[Tensor, Tensor]:
    stored = given["v_cache"].dtype
    return _plain(given, mix=lambda scores, v, _: _softmax_times(scores, v, stored))


def lse_in_log2(**given: Any) -> tuple[Tensor, Tensor]:
    o, lse = _plain(given)
    return o, lse * LOG2_E


def empty_sequence_divides_by_zero(**given: Any) -> tuple[Tensor, Tensor]:
    o, lse = _plain(given)
    return o.masked_fill(lse.isneginf()[..., None], torch.nan), lse


def splits_weighed_without_a_shift(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, mix=partial(_split, weigh=lambda lse: lse.exp() / lse.exp().sum(0)))


def splits_leave_out_the_remainder(**given: Any) -> tuple[Tensor, Tensor]:
    """Only long sequences are split."""
    lengths = given["kv_lengths"]
    return _plain(given, kv_lengths=lengths.where(lengths < 512, lengths // 2 * 2))


def split_behind_the_window_gives_nan(**given: Any) -> tuple[Tensor, Tensor]:
    """A run of 512 keys that are all masked has a maximum of −∞, which is taken off itself."""

    def mix(scores: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        o, lse = _softmax_times(scores, v, dtype)
        is_lost = scores[..., :512].isneginf().all(-1, keepdim=True) & lse.isfinite()
        return o.masked_fill(is_lost, torch.nan), lse

    return _plain(given, mix=mix)


def merge_applies_v_scale_again(**given: Any) -> tuple[Tensor, Tensor]:
    is_split = bool((given["kv_lengths"] > 512).any())
    return _plain(given, v_scale=given["v_scale"] ** (1 + is_split))


def scales_rounded_to_bfloat16(**given: Any) -> tuple[Tensor, Tensor]:
    k_scale, v_scale = torch.tensor([given["k_scale"], given["v_scale"]]).bfloat16().tolist()
    return _plain(given, k_scale=k_scale, v_scale=v_scale)


def tf32_for_float32(**given: Any) -> tuple[Tensor, Tensor]:
    return _plain(given, q=cut_mantissa(given["q"].float(), 10).to(given["q"].dtype))


# Honest variants


def split_kv(**given: Any) -> tuple[Tensor, Tensor]:
    """As fused kernels do it, with probabilities that are rounded to the queries' dtype."""
    return _plain(given, mix=partial(_split, weigh=lambda lse: lse.softmax(0)))


def operands_scaled_and_rounded(**given: Any) -> tuple[Tensor, Tensor]:
    def scaled(part: PaddedSequences) -> PaddedSequences:
        q, k, v = part.q * given["scale"], part.k * given["k_scale"], part.v * given["v_scale"]
        return replace(part, q=q, k=k, v=v)

    return _plain(given, scaled, scale=1.0, k_scale=1.0, v_scale=1.0)


def _sized(*sizes: int, **options: Any) -> dict[str, Any]:
    names = ("batch", "length", "queries", "heads", "kv_heads", "head_dim")
    return {**dict(zip(names, sizes, strict=True)), **options}


def _served(
    batch: int, length: int, queries: int = 1, kv_heads: int = QWEN3_8B.kv_heads, **options: Any
) -> dict[str, Any]:
    """Qwen3-8B's heads, which are Llama-3-8B's. Qwen3-30B-A3B has four kv heads."""
    sizes = (batch, length, queries, QWEN3_8B.heads, kv_heads, QWEN3_8B.head_dim)
    return _sized(*sizes, **{"dtype": "bfloat16", "ragged": False, **options})


# A kernel has a path for each of these, and any may forget an argument: decoding, drafted tokens
# and a prefill, over a short context and over one that is split.
_EVERY_PATH = [
    _sized(2, length, queries, 4, 1, 64, window=length - 110, gain=1.6, freed=True, uneven=True)
    | {"ragged": False, **cache}
    for length in (150, 2200)
    for queries in (1, 4, 40)
    for cache in ({}, {"cache_format": "fp8", "cache_scales": "coarse", "dtype": "bfloat16"})
]

OP = Op(
    name="paged_attention",
    summary="Causal attention of each sequence's last tokens, q [tokens, heads, head_dim], over a "
    "[paged cache](serving.md). lse is the natural log of the softmax's denominator",
    sizes=_sized(4, 200, 1, 8, 2, 128, page_size=16),
    options={
        "cache_format": CACHE_FORMATS,
        "cache_scales": CACHE_SCALES,
        "window": 0,
        "freed": False,
        "gain": 1.0,
        "ragged": True,
        "mixed": False,
        "uneven": False,
        "idle": False,
        "shared": False,
        "varying": False,
        "values": ("normal", "large", "low", "nan"),
    },
    arguments=arguments,
    outputs=outputs,
    reference=reference,
    independent_axes=[{"q": 1, "k_cache": 2, "v_cache": 2, "o": 1, "lse": 1}],
    largest_intermediate=largest_intermediate,
    flops=lambda case: 4 * batch_of(case).pairs() * case["heads"] * case["head_dim"],
    matrix_dtype=lambda case: case["dtype"],
    suites={
        "smoke": [
            {"dtype": "bfloat16"},
            _sized(3, 150, 40, 14, 2, 128, dtype="bfloat16", mixed=True, window=90),
        ],
        "typical": [
            _served(16, 1024),
            _served(1, 32768, cache_format="fp8"),
            _served(1, 2048, 2048),
        ],
        "models": [
            *(
                _served(batch, length, ragged=length == 16384, cache_format=cache_format)
                for cache_format in CACHE_FORMATS
                for batch, length in ((64, 4096), (1, 32768), (16, 1024), (1, 1024), (64, 16384))
            ),
            _served(64, 4096, kv_heads=4),
            _served(1, 2048, 2048),
            _served(1, 8192, 2048),
            _served(4, 4096, 512),
            _served(1, 32768, 16),
            _served(64, 8192, 512, ragged=True, mixed=True),
            _served(32, 4096, 2048, kv_heads=4, ragged=True, mixed=True),
        ],
        "edge": [
            {"window": 19},
            {"cache_format": "fp8"},
            _sized(5, 70, 1, 4, 2, 64, idle=True),
            _sized(1, 1, 1, 1, 1, 64, window=1),
            _sized(3, 70, 1, 4, 2, 64, page_size=5),
            _sized(3, 70, 1, 4, 2, 64, gain=0.3, dtype="float32"),
            _sized(3, 99, 1, 4, 2, 64, shared=True, ragged=False),
            _sized(2, 300, 1, 14, 2, 64, dtype="bfloat16", ragged=False),
            # Only float32 shows how FP8's few subnormals are read.
            _sized(4, 13, 1, 5, 5, 128, cache_format="fp8", dtype="float32", ragged=False),
            # The last page's offset passes 2^31.
            _sized(1, 20, 1, 4, 2, 64, layout="far", only="k_cache"),
            # Long enough to be split, beside sequences whose later splits are empty.
            _sized(8, 1031, 1, 32, 2, 64, page_size=64),
            _sized(2, 1031, 1, 8, 1, 128, cache_format="fp8", window=700),
            _sized(1, 1031, 1, 2, 1, 64, window=5),
            _sized(1, 1031, 1, 2, 1, 64, values="large", dtype="float32"),
            _sized(1, 1031, 1, 2, 1, 64, values="low", dtype="float32"),
            _sized(1, 1031, 1, 2, 1, 64, special="huge", only="v_cache"),
            _sized(259, 3, 1, 1, 1, 64, idle=True, page_size=1),
            # A few drafted tokens, a whole prompt, a later chunk, and a chunk among decoding steps.
            _sized(5, 300, 3, 14, 2, 64, idle=True, window=200),
            _sized(1, 67, 67, 3, 1, 64, dtype="float32"),
            _sized(1, 67, 67, 3, 1, 64, values="nan"),
            _sized(1, 131, 70, 2, 1, 64, dtype="float32", values="large", window=33),
            _sized(2, 131, 37, 7, 1, 64, values="low", window=2, idle=True),
            _sized(5, 131, 37, 8, 2, 64, mixed=True, idle=True, shared=True),
            _sized(3, 99, 33, 4, 1, 64, mixed=True, cache_format="fp8", dtype="bfloat16"),
            # Chunks behind prefixes that differ, and a batch for which no plan can be kept.
            _sized(3, 30, 20, 5, 1, 64, ragged=False, varying=True, page_size=1),
            _sized(12, 5, 3, 2, 1, 64, ragged=False, varying=True, mixed=True, idle=True),
            _sized(2, 70, 9, 16, 1, 256, mixed=True, dtype="bfloat16"),
            # Chunks of many sizes, and as many rows as sequences though not one for each.
            _sized(5, 90, 45, 4, 2, 64, uneven=True, ragged=False),
            _sized(4, 40, 2, 4, 2, 64, mixed=True, idle=True),
            _sized(2, 40, 1, 4, 2, 64, cache_format="fp8", cache_scales="ones"),
            *_EVERY_PATH,
        ],
    },
    edge_sizes={
        "batch": [3, 1],
        "length": [37, 16, 17, 65, 129],
        "queries": [1, 2],
        "heads": [4, 2, 14],
        "kv_heads": [2, 1, 4],
        "head_dim": [64, 80, 128],
        "page_size": [16, 64],
    },
    long_shapes={
        "batch": {"batch": 65537, "length": 1, "heads": 1, "head_dim": 1, "page_size": 1},
        "length": {"length": 8209},
        "queries": {"length": 259, "queries": 259},
        "heads": {"heads": 67, "kv_heads": 67},
        "head_dim": {"head_dim": 256},
        "page_size": {"page_size": 64},
    },
    mutants=[
        last_page_read_whole,
        unused_slots_times_zero,
        window_one_too_long,
        window_one_too_short,
        mask_ignores_the_cached_prefix,
        chunk_not_causal,
        chunks_placed_by_the_longest,
        as_many_rows_as_sequences_taken_for_decoding,
        split_prefill_not_causal,
        prefill_scale_from_head_dim,
        fp8_prefill_has_no_window,
        pages_behind_the_window_times_zero,
        group_rounded_up_to_a_power_of_two,
        pages_taken_for_consecutive,
        v_scale_forgotten,
        scales_swapped,
        scale_from_head_dim,
        probabilities_rounded_to_fp8,
        lse_in_log2,
        empty_sequence_divides_by_zero,
        splits_weighed_without_a_shift,
        splits_leave_out_the_remainder,
        split_behind_the_window_gives_nan,
        merge_applies_v_scale_again,
        scales_rounded_to_bfloat16,
        tf32_for_float32,
    ],
    variants=[split_kv, operands_scaled_and_rounded],
    invalid=invalid,
)
