"""The transformer as a server runs it: only new tokens are computed, over a paged cache."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hwbench import UsageError
from hwbench_models.transformer import Transformer


class PagedDecoder:
    """Holds `sequences` of up to `longest` tokens each. The model's `ops` must be a backend's."""

    def __init__(
        self, model: Transformer, sequences: int, longest: int, page_size: int = 16
    ) -> None:
        if min(sequences, longest, page_size) < 1:
            raise UsageError("sequences, longest and page_size must each be at least 1")
        config, like = model.config, model.weights["embed"]
        self.model, self.longest, self.page_size = model, longest, page_size
        self.lengths = [0] * sequences
        pages = sequences * -(-longest // page_size)
        # The sequences take pages in turn, as they would if they grew together.
        self._pages = [range(sequence, pages, sequences) for sequence in range(sequences)]
        self._page_table = self._indices([list(own) for own in self._pages])
        shape = (config.n_layers, 2, pages, page_size, config.num_kv_heads, config.head_dim)
        self._caches = like.new_empty(shape)
        # rope starts at position 0. What it makes of the pair (1, 0) is (cos, sin) at any position.
        pairs = like.new_zeros((1, longest, 1, config.head_dim))
        pairs[..., : config.head_dim // 2] = 1
        self._turns = model.ops.rope(x=pairs, theta=config.rope_theta)[0]

    @torch.no_grad()
    def step(self, chunks: Sequence[Sequence[int]]) -> Tensor:
        """Each sequence gains a chunk of any length, or none. Gives the new tokens' logits."""
        if len(chunks) != len(self.lengths) or not any(chunks):
            raise UsageError(f"give {len(self.lengths)} chunks, with at least one token in all")
        spans = [range(n, n + len(chunk)) for n, chunk in zip(self.lengths, chunks, strict=True)]
        lengths = [span.stop for span in spans]
        if max(lengths) > self.longest:
            raise UsageError(f"a sequence would have {max(lengths)} tokens, of {self.longest}")
        model, size = self.model, self.page_size
        places = [(own, at) for own, span in zip(self._pages, spans, strict=True) for at in span]
        slots = self._indices([own[at // size] * size + at % size for own, at in places])
        turns = self._turns[self._indices([at for _, at in places])]
        batch = {
            "page_table": self._page_table,
            "kv_lengths": self._indices(lengths),
            "q_starts": self._indices([0, *accumulate(map(len, chunks))]),
        }

        ids = self._indices([token for chunk in chunks for token in chunk]).long()
        x = model.ops.embedding(table=model.weights["embed"], ids=ids)
        residual = torch.zeros_like(x)
        for number, (k_cache, v_cache) in enumerate(self._caches):
            layer, cache = f"l{number}_", {"k_cache": k_cache, "v_cache": v_cache}
            self._add_and_norm(x, residual, f"{layer}attn_norm")
            q, k = (_turned(model.normed_heads(x, layer, name), turns) for name in "qk")
            v = model.projected(x, f"{layer}wv").view(k.shape)
            model.ops.append_kv(k=k, v=v, slots=slots, k_scale=1.0, v_scale=1.0, **cache)
            o, _ = model.ops.paged_attention(
                q=q, scale=q.shape[2] ** -0.5, k_scale=1.0, v_scale=1.0, window=0, **cache, **batch
            )
            x = model.projected(o.flatten(1), f"{layer}wo")
            self._add_and_norm(x, residual, f"{layer}ffn_norm")
            x = model.feed_forward(x, layer)
        self._add_and_norm(x, residual, "final_norm")
        self.lengths = lengths
        return model.projected(x, "lm_head")

    def _add_and_norm(self, x: Tensor, residual: Tensor, weight: str) -> None:
        model = self.model
        model.ops.add_rms_norm(
            x=x, residual=residual, weight=model.weights[weight], eps=model.config.eps
        )

    def _indices(self, numbers: Sequence[object]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.model.weights["embed"].device)


def _turned(heads: Tensor, turns: Tensor) -> Tensor:
    """RoPE at each token's own position. The result is [tokens, heads, head_dim]."""
    u, v = heads.view(len(turns), -1, turns.shape[-1]).chunk(2, -1)
    cos, sin = turns.chunk(2, -1)
    return torch.cat([u * cos - v * sin, v * cos + u * sin], -1)
