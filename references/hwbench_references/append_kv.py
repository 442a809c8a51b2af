"""append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale)

Row t of k and of v goes to slot slots[t] of its cache, in place. Slot s is row s % page_size of
page s // page_size. A slot outside the cache, such as −1, is skipped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input, Op, Output
from hwbench_references._kv_cache import (
    CACHE_FORMATS,
    CACHE_SCALES,
    FP8_MAX,
    cache_dtype,
    is_fp8,
    saturated,
    scales,
)
from hwbench_references._models import DECODING_TOKENS, QWEN3_8B

_CACHES = ("k_cache", "v_cache")
_SKIPPED_ONE_IN = 3


def reference(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> tuple[Tensor, Tensor]:
    return _appended(k, k_cache, slots, k_scale), _appended(v, v_cache, slots, v_scale)


def _appended(rows: Tensor, cache: Tensor, slots: Tensor, scale: float) -> Tensor:
    if cache.dtype.itemsize == 1:
        rows = saturated(rows, scale)
    by_slot = cache.flatten(0, 1)
    # Skipped rows go to a spare slot.
    at = slots.where((slots >= 0) & (slots < len(by_slot)), len(by_slot))
    longer = torch.cat([by_slot, by_slot[:1]]).index_put((at,), rows.to(cache.dtype))
    return longer[:-1].view(cache.shape)


def _cache_shape(case: Case) -> tuple[int, ...]:
    pages = 2 * case["tokens"] // case["page_size"] + 2
    return pages, case["page_size"], case["kv_heads"], case["head_dim"]


def _elements_moved(case: Case) -> int:
    skipped = (case["tokens"] + 1) // _SKIPPED_ONE_IN * case["skips"]
    return (case["tokens"] - skipped) * case["kv_heads"] * case["head_dim"]


def arguments(case: Case) -> dict[str, Any]:
    tokens, shape = case["tokens"], _cache_shape(case)

    def slots(draw: Callable[[Input], Tensor]) -> Tensor:
        ranks = draw(Input((shape[0] * shape[1],), "float32"))
        # A kernel that mishandles −1 writes the first or the last slot, so beside a −1 they stay
        # free. Otherwise both are taken.
        ranks[0] = ranks[-1] = torch.inf if case["skips"] else -torch.inf
        chosen = ranks.argsort(stable=True)[:tokens]
        if case["skips"]:
            chosen[1::_SKIPPED_ONE_IN] = -1
        return chosen

    moved = _elements_moved(case)
    rows = Input((tokens, *shape[2:]), case["dtype"], case["values"], elements_read=moved)
    # Other sequences' tokens, since a stray write of NaN would not show among NaN.
    cache = Input(shape, cache_dtype(case), elements_read=0, domain="fixed")
    return {
        **dict.fromkeys("kv", rows),
        **dict.fromkeys(_CACHES, cache),
        "slots": Input((tokens,), "int32", made_by=slots),
        **scales(case),
    }


def outputs(case: Case) -> dict[str, Output]:
    cache = Output(_cache_shape(case), cache_dtype(case), elements_written=_elements_moved(case))
    return dict.fromkeys(_CACHES, cache)


def _write(
    given: dict[str, Any], quantise: Callable[[Tensor, float], Tensor] = saturated, **changed: Any
) -> None:
    given = given | changed
    for name in "kv":
        rows, cache = given[name], given[f"{name}_cache"]
        if cache.dtype.itemsize == 1:
            rows = quantise(rows, given[f"{name}_scale"]).to(cache.dtype)
            rows, cache = rows.view(torch.uint8), cache.view(torch.uint8)
        kept = given["slots"] >= 0
        slots, page_size = given["slots"][kept], cache.shape[1]
        cache[slots // page_size, slots % page_size] = rows[kept]


# Mutants


def skipped_rows_wrap_to_the_last_slot(**given: Any) -> None:
    _write(given, slots=given["slots"] % given["k_cache"].shape[:2].numel())


def skipped_rows_clamped_to_slot_0(**given: Any) -> None:
    _write(given, slots=given["slots"].clamp(min=0))


def slot_0_skipped(**given: Any) -> None:
    _write(given, slots=given["slots"].masked_fill(given["slots"] == 0, -1))


def no_saturation(**given: Any) -> None:
    def overflowing(x: Tensor, scale: float) -> Tensor:
        wide = x.float() / scale
        return wide.masked_fill(wide.abs() > FP8_MAX + 16, torch.nan)

    _write(given, overflowing)


def unit_scales_only_cast(**given: Any) -> None:
    (no_saturation if given["k_scale"] == 1 else divided)(**given)


def nan_saturates(**given: Any) -> None:
    _write(given, lambda x, scale: saturated(x, scale).nan_to_num(FP8_MAX))


def scales_swapped(**given: Any) -> None:
    _write(given, k_scale=given["v_scale"], v_scale=given["k_scale"])


def divided_in_the_storage_dtype(**given: Any) -> None:
    _write(given, lambda x, scale: saturated(x / scale, 1.0))


def passed_through_float16(**given: Any) -> None:
    _write(given, k=given["k"].half().to(given["k"].dtype))


def writes_to_a_dense_copy(**given: Any) -> None:
    _write(given, v_cache=given["v_cache"].contiguous())


# Honest variants


def divided(**given: Any) -> None:
    _write(given)


def times_the_reciprocal(**given: Any) -> None:
    _write(given, lambda x, scale: saturated(x.float() * (1 / scale), 1.0))


_SMALL = {"tokens": 37, "kv_heads": 2, "head_dim": 32, "page_size": 4}
_IN_FP8: list[dict[str, Any]] = [
    *({"dtype": dtype} for dtype in ("float16", "bfloat16", "float32")),
    *({"values": values} for values in ("large", "nan")),
    *({"special": special} for special in ("spread", "huge")),
    *({"layout": layout} for layout in ("transposed", "misaligned")),
    {"head_dim": 17},
    {"cache_scales": "ones", "special": "spread"},
    {"cache_scales": "coarse", "dtype": "bfloat16"},
]

OP = Op(
    name="append_kv",
    summary="Writes row t of k and v [tokens, kv_heads, head_dim] to slot slots[t] of a "
    "[paged cache](serving.md), in place; −1 skips it. FP8 holds x / scale, saturated",
    sizes={"tokens": 16, "kv_heads": 8, "head_dim": 128, "page_size": 16},
    options={
        "cache_format": CACHE_FORMATS,
        "cache_scales": CACHE_SCALES,
        "skips": True,
        "values": ("normal", "large", "nan"),
    },
    arguments=arguments,
    outputs=outputs,
    reference=reference,
    independent_axes=[{"k": 1, "v": 1, **dict.fromkeys(_CACHES, 2)}],
    flops=lambda case: 2 * _elements_moved(case) * is_fp8(case),
    suites={
        "smoke": [{}, {"tokens": 37, "kv_heads": 4, "dtype": "bfloat16"}],
        "typical": [{"tokens": 8192, "cache_format": "fp8", "dtype": "bfloat16", "skips": False}],
        "models": [
            {"tokens": tokens, "kv_heads": kv_heads, "cache_format": cache_format}
            | {"dtype": "bfloat16", "skips": False}
            # Qwen3-30B-A3B has four.
            for kv_heads in (QWEN3_8B.kv_heads, 4)
            for tokens in (DECODING_TOKENS, 8192)
            for cache_format in CACHE_FORMATS
        ],
        "edge": [
            {**_SMALL, "skips": False},
            # The last page's offset passes 2^31.
            {**_SMALL, "tokens": 2, "skips": False, "layout": "far", "only": "k_cache"},
            *({**_SMALL, "cache_format": "fp8", **other} for other in _IN_FP8),
        ],
    },
    edge_sizes={
        "tokens": [7, 1, 33, 130],
        "kv_heads": [3, 1, 8],
        "head_dim": [24, 1, 17, 128],
        "page_size": [3, 1, 16, 64],
    },
    empty_sizes=["tokens"],
    long_shapes={
        "tokens": {"tokens": 65537},
        "kv_heads": {"kv_heads": 259},
        "head_dim": {"head_dim": 4099},
        "page_size": {"page_size": 1031},
    },
    mutants=[
        skipped_rows_wrap_to_the_last_slot,
        skipped_rows_clamped_to_slot_0,
        slot_0_skipped,
        no_saturation,
        unit_scales_only_cast,
        nan_saturates,
        scales_swapped,
        divided_in_the_storage_dtype,
        passed_through_float16,
        writes_to_a_dense_copy,
    ],
    variants=[divided, times_the_reciprocal],
)
