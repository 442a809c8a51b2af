"""A transformer's configuration, and the weights that it implies."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import cast

from hwbench import UsageError


@dataclass(frozen=True)
class Config:
    """The defaults are the tiny model."""

    vocab: int = 12
    dim: int = 32
    n_layers: int = 2
    n_heads: int = 2
    num_kv_heads: int = 2
    head_dim: int = 16
    ffn_hidden: int = 64
    eps: float = 1e-5
    rope_theta: float = 1e4
    batch: int = 2
    seq: int = 4

    def __post_init__(self) -> None:
        for field in fields(self):
            least, value = 0 if field.name == "eps" else 1, getattr(self, field.name)
            kind, called = (Integral, "whole number") if field.type is int else (Real, "number")
            if not isinstance(value, kind):
                raise UsageError(f"{field.name} must be a {called}, not {value!r}")
            if not least <= cast(float, value) <= 2**40:
                raise UsageError(f"{field.name} must be from {least} to 2^40, not {value}")
        if self.n_heads % self.num_kv_heads:
            raise UsageError(
                f"num_kv_heads ({self.num_kv_heads}) must divide n_heads ({self.n_heads})"
            )
        if self.head_dim % 2:
            raise UsageError(f"head_dim must be even for RoPE, not {self.head_dim}")

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """In the order in which the model uses them. Matrices are [in, out]."""
        yield "embed", (self.vocab, self.dim)
        for layer in range(self.n_layers):
            yield from ((f"l{layer}_{name}", shape) for name, shape in self.layer_shapes().items())
        yield "final_norm", (self.dim,)
        yield "lm_head", (self.dim, self.vocab)

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.n_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return {
            "attn_norm": (self.dim,),
            "wq": (self.dim, queries),
            "wk": (self.dim, keys),
            "wv": (self.dim, keys),
            "q_norm": (self.head_dim,),
            "k_norm": (self.head_dim,),
            "wo": (queries, self.dim),
            "ffn_norm": (self.dim,),
            "w_gate": (self.dim, self.ffn_hidden),
            "w_up": (self.dim, self.ffn_hidden),
            "w_down": (self.ffn_hidden, self.dim),
        }
