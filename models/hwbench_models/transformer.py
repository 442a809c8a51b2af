"""Qwen3's architecture, over the common op interface: the references, or any backend's kernels."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import hwbench
from hwbench_models.config import Config


class References:
    """The op interface in float64."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(hwbench.reference, op)


@dataclass(frozen=True)
class Transformer:
    config: Config
    weights: Mapping[str, Tensor]
    ops: Any
    """`References()`, or a backend's `ops`."""
    fused: bool = True
    """Whether attention is one op, or is built from matmul and softmax."""

    def logits(self, ids: Tensor) -> Tensor:
        """[batch · seq, vocab], for ids [batch, seq]."""
        x = self.ops.embedding(table=self.weights["embed"], ids=ids.flatten())
        for layer in range(self.config.n_layers):
            x = x + self._attention_block(x, f"l{layer}_", len(ids))
            x = x + self.feed_forward(self.normed(x, f"l{layer}_ffn_norm"), f"l{layer}_")
        return self.projected(self.normed(x, "final_norm"), "lm_head")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.ops.cross_entropy(logits=logits, targets=targets.flatten())

    def _attention_block(self, x: Tensor, layer: str, batch: int) -> Tensor:
        config, h = self.config, self.normed(x, f"{layer}attn_norm")
        by_head = (batch, len(x) // batch, -1, config.head_dim)

        def turned(name: str) -> Tensor:
            heads = self.normed_heads(h, layer, name).reshape(by_head)
            return self.ops.rope(x=heads, theta=config.rope_theta)

        q, k, v = turned("q"), turned("k"), self.projected(h, f"{layer}wv").reshape(by_head)
        o = self.ops.attention(q=q, k=k, v=v, causal=True) if self.fused else self._unfused(q, k, v)
        return self.projected(o.reshape(len(x), -1), f"{layer}wo")

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, seq, heads, width = q.shape
        future = torch.ones(seq, seq, dtype=torch.bool, device=q.device).triu(1)
        outputs = []
        for sequence, head in product(range(batch), range(heads)):
            keys, values = (x[sequence, :, head // (heads // x.shape[2])] for x in (k, v))
            scores = self.ops.matmul(a=q[sequence, :, head], b=keys.T) / math.sqrt(width)
            shares = self.ops.softmax(x=scores.masked_fill(future, -math.inf))
            outputs.append(self.ops.matmul(a=shares, b=values))
        return torch.stack(outputs).view(batch, heads, seq, width).transpose(1, 2)

    def feed_forward(self, h: Tensor, layer: str) -> Tensor:
        gate, up = self.projected(h, f"{layer}w_gate"), self.projected(h, f"{layer}w_up")
        return self.projected(self.ops.swiglu(gate=gate, up=up), f"{layer}w_down")

    def normed_heads(self, h: Tensor, layer: str, name: str) -> Tensor:
        """q or k before RoPE, with a row for each head of each token."""
        heads = self.projected(h, f"{layer}w{name}").reshape(-1, self.config.head_dim)
        return self.normed(heads, f"{layer}{name}_norm")

    def normed(self, x: Tensor, weight: str) -> Tensor:
        return self.ops.rms_norm(x=x, weight=self.weights[weight], eps=self.config.eps)

    def projected(self, x: Tensor, weight: str) -> Tensor:
        return self.ops.matmul(a=x, b=self.weights[weight])


def random_weights(config: Config, generator: torch.Generator) -> dict[str, Tensor]:
    """float32. Norm weights are away from 1, so that leaving one out shows."""
    weights = {}
    for name, shape in config.weight_shapes():
        normal = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            weights[name] = 1 + 0.2 * normal
        else:
            weights[name] = normal if name == "embed" else normal / math.sqrt(shape[0])
    return weights
