"""The inputs of paged_attention: a batch of sequences, and the cache that holds their tokens.

The inputs are drawn one by one, and yet must agree. So which slots hold tokens follows from the
case alone. The values, and the order of the full pages, change with each draw. With `varying`, so
do the lengths, within what the cache holds, and which sequence owns how many rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hwbench import Case, Input
from hwbench_references._kv_cache import cache_dtype, is_fp8, saturated, scales

# In a ragged batch, the longest sequence over the shortest.
_SPREAD = 128
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SPARE_PAGES = 2
# With `varying`, the most tokens that a sequence may have beyond the case's length.
_GROWTH = 40

_Draw = Callable[[Input], Tensor]


@dataclass(frozen=True)
class PagedBatch:
    lengths: list[int]
    queries: list[int]
    """How many rows of q each sequence owns."""
    page_size: int
    shared: int
    """Sequences have up to this many of their first pages in common, if those are full."""
    window: int

    @property
    def width(self) -> int:
        """Of the page table."""
        return max(self.lengths, default=0) // self.page_size + 1

    @property
    def pages(self) -> int:
        size = self.page_size
        common = [min(length // size, self.shared) for length in self.lengths]
        held = sum(-(-length // size) for length in self.lengths)
        return held - sum(common) + max(common, default=0) + _SPARE_PAGES

    def grown(self, tokens: int) -> "PagedBatch":
        return replace(self, lengths=[length and length + tokens for length in self.lengths])

    def placement(self) -> tuple[Tensor, Tensor]:
        """A page table, and how many tokens each page holds. Unused entries name an empty page."""
        column = torch.arange(self.width)
        held = torch.tensor(self.lengths)[:, None] - column * self.page_size
        held = held.clamp(0, self.page_size)
        common = (held == self.page_size) & (column < self.shared)
        own = (held > 0) & ~common
        numbers = own.flatten().cumsum(0).view(own.shape) + int(common.any(0).sum()) - 1
        numbers = column.where(common, numbers.where(own, self.pages - 1))
        table = (torch.arange(self.pages).double() * _GOLDEN_RATIO % 1).argsort()[numbers]
        return table, held.new_zeros(self.pages).index_put((table,), held)

    def keys_read(self) -> int:
        """The slots that some query sees. A shared one counts once."""
        own, common, reached = 0, 0, 0
        for first, length in sorted(self._spans()):
            prefix = min(length // self.page_size, self.shared) * self.page_size
            own += length - max(first, prefix)
            common += max(0, prefix - max(first, reached))
            reached = max(reached, prefix)
        return own + common

    def pairs(self) -> int:
        """Of a query and a key that it sees."""

        def up_to(length: int) -> int:
            rising = min(length, self.window or length)
            return rising * (rising + 1) // 2 + (length - rising) * rising

        both = zip(self.lengths, self.queries, strict=True)
        return sum(up_to(length) - up_to(max(length - count, 0)) for length, count in both)

    def _spans(self) -> list[tuple[int, int]]:
        return [
            (max(0, length - count + 1 - self.window) if self.window else 0, length)
            for length, count in zip(self.lengths, self.queries, strict=True)
            if count
        ]


def batch_of(case: Case) -> PagedBatch:
    names = ("batch", "length", "queries", "page_size", "window", "ragged", "mixed", "idle")
    return _batch(*(case[name] for name in names), case["shared"], case["uneven"])


@lru_cache(maxsize=16)
def _batch(
    count: int,
    longest: int,
    chunk: int,
    page_size: int,
    window: int,
    ragged: bool,
    mixed: bool,
    idle: bool,
    shared: bool,
    uneven: bool,
) -> PagedBatch:
    # Rank 0 is the longest, and lies in the middle.
    ranks = sorted(range(count), key=lambda rank: (rank * _GOLDEN_RATIO + 0.5) % 1)
    lengths, queries = [], []
    for rank in ranks:
        rows = 1 if mixed and rank else chunk
        if uneven:
            rows = math.ceil(rows * (1 - rank * _GOLDEN_RATIO % 1))
        length = max(rows, round(longest / _SPREAD ** (ragged * rank / max(count - 1, 1))))
        lengths.append(0 if idle and rank % 4 == 1 else length)
        queries.append(0 if idle and rank % 4 == 2 else rows)
    return PagedBatch(lengths, queries, page_size, shared * (longest // page_size // 2), window)


def _random(draw: _Draw, count: int) -> Tensor:
    return draw(Input((count,), "float32")).cpu()


def arguments(case: Case) -> dict[str, Any]:
    batch, kv_heads, width = batch_of(case), case["kv_heads"], case["head_dim"]
    # The floor is that of `batch`, which no draw is shorter than.
    stored = batch.grown(_GROWTH) if case["varying"] else batch
    shape = (stored.pages, batch.page_size, kv_heads, width)

    def cache(values: Any, scale: float, domain: Any) -> Input:
        def made(draw: _Draw) -> Tensor:
            drawn = draw(Input(shape, case["dtype"], values))
            held = stored.placement()[1] if batch.lengths else torch.zeros(stored.pages)
            unused = torch.arange(batch.page_size) >= held[:, None]
            drawn.masked_fill_(unused.to(drawn.device)[..., None, None], torch.nan)
            return saturated(drawn, scale) if is_fp8(case) else drawn

        read = batch.keys_read() * kv_heads * width
        return Input(shape, cache_dtype(case), elements_read=read, made_by=made, domain=domain)

    def page_table(draw: _Draw) -> Tensor:
        table, held = stored.placement()
        ranks, moved = _random(draw, stored.pages), torch.arange(stored.pages)
        full = moved[held == batch.page_size]
        moved[full] = full[ranks[full].argsort(stable=True)]
        if case["freed"]:
            # Whichever sequence gets the longest chunk, it sees none of these.
            first = torch.tensor(batch.lengths) - max(batch.queries, default=0) + 1 - batch.window
            is_freed = (torch.arange(stored.width) + 1) * batch.page_size <= first[:, None]
            table = table.masked_fill(is_freed, held.argmin())
        return moved[table]

    def kv_lengths(draw: _Draw) -> Tensor:
        lengths = torch.tensor(batch.lengths)
        if case["varying"]:
            more = (_random(draw, len(lengths)) * 1e4).long() % (_GROWTH + 1)
            lengths += more * (lengths > 0)
        return lengths

    def q_starts(draw: _Draw) -> Tensor:
        counts = torch.tensor([0, *batch.queries])
        if case["varying"]:
            # Only sequences of one length swap, so the work stays the same.
            lengths = torch.tensor([-1, *batch.lengths])
            order = _random(draw, len(lengths)).argsort(stable=True)
            counts[lengths.argsort(stable=True)] = counts[
                order[lengths[order].argsort(stable=True)]
            ]
        return counts.cumsum(0)

    def scaled(factor: float, shift: float = 0.0) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda normal, _: normal * factor + shift

    low = 12 / width**0.25
    patterns: dict[str, tuple[Any, Any, Any]] = {
        # Scores whose exponentials overflow float32, and scores whose exponentials are all 0.
        "large": (scaled(8), scaled(8), "large"),
        "low": (scaled(0.1, low), scaled(0.1, -low), "normal"),
        # Whether a masked key's NaN spreads depends on the tiling, so only q has one.
        "nan": ("nan", "normal", "normal"),
    }
    q, k, v = patterns.get(case["values"], [case["values"]] * 3)
    count, (k_scale, v_scale) = len(batch.lengths), scales(case).values()
    entries = -(-batch.keys_read() // batch.page_size)
    return {
        "q": Input((sum(batch.queries), case["heads"], width), case["dtype"], q, domain="holed"),
        "k_cache": cache(k, k_scale, "moderate"),
        "v_cache": cache(v, v_scale, "real"),
        "page_table": Input(
            (count, stored.width), "int32", elements_read=entries, made_by=page_table
        ),
        "kv_lengths": Input((count,), "int32", made_by=kv_lengths),
        "q_starts": Input((count + 1,), "int32", made_by=q_starts),
        "scale": case["gain"] / math.sqrt(width),
        **scales(case),
        "window": case["window"],
    }
