"""Gathers a paged batch into dense, padded tensors, and puts the answers back in q's order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Sequences are padded to one size and taken together, unless that makes a larger tensor than this.
# A host wants what fits its cache, and an accelerator what outlasts a launch.
_MOST_PADDED, _MOST_PADDED_ON_AN_ACCELERATOR = 1 << 19, 1 << 24
_FP8_VALUES = torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float().tolist()


@dataclass(frozen=True)
class PaddedSequences:
    """Sequences side by side. A kv head's queries are one matrix, token after token."""

    q: Tensor
    """[sequences, kv_heads, tokens · group, head_dim]"""
    k: Tensor
    v: Tensor
    """[sequences, kv_heads, keys, head_dim]: the slots as they are, past a sequence's end too."""
    position: Tensor
    """[sequences, 1, tokens · group, 1]"""
    first: Tensor
    length: Tensor
    """[sequences, 1, 1, 1]: where the keys that some query sees begin and end."""
    owned: Tensor
    """[sequences, tokens]: which tokens are no padding."""

    @property
    def key(self) -> Tensor:
        return torch.arange(self.k.shape[2], device=self.k.device)

    def visible(self, window: int) -> Tensor:
        behind = self.position - self.key
        return (behind >= 0) & (behind < window) if window else behind >= 0

    def cleared(self, x: Tensor) -> Tensor:
        """Keys or values, with zeros where no query sees them."""
        key = self.key[:, None]
        return x.masked_fill((key < self.first) | (key >= self.length), 0)

    def by_token(self, x: Tensor) -> Tensor:
        by_head = x.unflatten(2, (self.owned.shape[1], -1)).transpose(1, 2)
        return by_head[self.owned].flatten(1, 2)


def _decoded(cache: Tensor, q: Tensor) -> Tensor:
    """FP8 is looked up. After a cast, the bound would let a float32 kernel round to 16 bits."""
    if cache.dtype != torch.float8_e4m3fn:
        return cache.to(q.dtype)
    return q.new_tensor(_FP8_VALUES)[cache.view(torch.uint8).int()]


def _in_groups(sequences: Tensor, fit: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    if len(sequences) > 1 and not fit(sequences):
        for half in sequences.chunk(2):
            yield from _in_groups(half, fit)
    elif len(sequences):
        yield sequences


def over_sequences(
    attend: Callable[[PaddedSequences], tuple[Tensor, Tensor]],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    q_starts: Tensor,
    window: int,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if q.is_meta or not len(q):
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    heads, (page_size, kv_heads, width) = q.shape[1], k_cache.shape[1:]
    counts, caches = q_starts.diff(), [_decoded(k_cache, q), _decoded(v_cache, q)]
    most = _MOST_PADDED if q.is_cpu else _MOST_PADDED_ON_AN_ACCELERATOR

    def fit(chosen: Tensor) -> bool:
        for_a_key = max(int(counts[chosen].max()) * heads, kv_heads * width)
        return len(chosen) * int(kv_lengths[chosen].max()) * for_a_key <= most

    results = []
    for chosen in _in_groups(counts.nonzero()[:, 0], fit):
        count, length = counts[chosen, None], kv_lengths[chosen, None]
        token = torch.arange(int(count.max()), device=q.device)
        # Padding repeats a sequence's last token.
        own = token.minimum(count - 1)
        queries = q[q_starts[chosen, None] + own].unflatten(2, (kv_heads, -1))
        position = (length - count + own).repeat_interleave(heads // kv_heads, 1)
        column = torch.arange(max(1, -(-int(length.max()) // page_size)), device=q.device)
        first = length - count + 1 - window if window else torch.zeros_like(length)
        is_seen = ((column + 1) * page_size > first) & (column * page_size < length)
        pages = page_table[chosen, : len(column)].where(is_seen, 0)
        k, v = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in caches)
        part = PaddedSequences(
            queries.transpose(1, 2).flatten(2, 3),
            *(k, v, position[:, None, :, None]),
            *(first[..., None, None], length[..., None, None], token < count),
        )
        results.append([part.by_token(x) for x in attend(part)])

    def unowned(rows: int) -> list[list[Tensor]]:
        if not rows:
            return []
        o = q.new_zeros((rows, heads, width))
        return [[o, q.new_full((rows, heads, 1), -torch.inf, dtype=torch.float32)]]

    results = unowned(int(q_starts[0])) + results + unowned(len(q) - int(q_starts[-1]))
    o, lse = map(torch.cat, zip(*results, strict=True))
    return o.to(q.dtype), lse[..., 0]
